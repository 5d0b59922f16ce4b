"""Put a model's frozen weights, and its optimizer's state, where a plan has them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoparallel.ir.nodes import Node
from autoparallel.options import AUTO
from autoparallel.runtime.offload.optimizers import keep_state_on_host
from autoparallel.schedule.offload import link
from autoparallel.schedule.placed import Placed
from autoparallel.search.on_host import host_budget
from autoparallel.search.settings import InfeasibleError, Settings
from autoparallel.units import format_nbytes
from compat.distributed.dtensors import shards_of

_FULL_SHARE = 0.75  # the rest leaves room for the largest tensor that has yet to be loaded


def settle(placed: Placed, sources: Sequence[Node], tensors: Sequence[Tensor], device: torch.device) -> None:
    """Move the weights that are not yet where a program expects them. It takes one tensor for each source."""
    own, trained = link.link_of(device), placed.graph.trained
    if not (placed.offloaded or own.has_mapped):
        return
    given = {node: tensor for node, tensor in zip(sources, tensors, strict=True) if node.kind == "parameter"}
    keep_state_on_host([(tensor, node in placed.offloaded) for node, tensor in given.items() if node in trained])
    shards = zip(given, shards_of(given.values()), strict=True)
    wanted = [(placed.is_weight_on_host(node), shard) for node, shard in shards if not shard.is_meta]
    for is_away, shard in sorted(wanted, key=lambda each: not each[0]):  # those that leave make room for the others
        own.move(shard, is_away)


def spill(tensor: Tensor, settings: Settings | None = None) -> None:
    """Move a frozen weight or a state that has just been loaded to the host, if the device is nearly full.

    So a model may be larger than its devices. The plan that follows then puts each tensor in its place. Without
    `settings`, checking the host's memory is left to that plan.
    """
    (shard,) = shards_of([tensor])
    if (settings and settings.offload != AUTO) or not _is_nearly_full(shard.device):
        return
    own = link.link_of(shard.device)
    if settings and own.mapped_nbytes + link.pinned_nbytes(shard.nbytes) > (room := host_budget(settings.cluster)):
        raise InfeasibleError(
            f"What is being loaded fits neither this rank's device nor the {format_nbytes(room)} of the host's memory "
            "that it may use. Add devices, quantise the frozen weights, or use an optimizer with a smaller state."
        )
    own.move(shard, outward=True)


def _is_nearly_full(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.memory_allocated(device) > _FULL_SHARE * torch.cuda.get_device_properties(device).total_memory
