"""Put a model's frozen weights, and its optimizer's state, where a plan has them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoparallel.ir.nodes import Node
from autoparallel.schedule.offload import link
from autoparallel.schedule.offload.optimizers import keep_state_on_host
from autoparallel.schedule.placed import Placed
from compat.distributed.dtensors import shards_of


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
        if is_away != own.is_mapped(shard) and shard.is_contiguous():
            with torch.inference_mode(False):
                memory = own.mapped(shard.shape, shard.dtype) if is_away else torch.empty_like(shard.data)
                own.start([(memory, shard.data)], is_away).wait()
                shard.data = memory
