"""Compare a plan's predicted memory with what a real device has."""

from __future__ import annotations

import contextlib
import math
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator

import torch

from autoparallel.cost.cluster import host_nbytes
from autoparallel.cost.memory import room_nbytes
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.search.settings import InfeasibleError
from autoparallel.units import format_nbytes
from compat.distributed.nccl import STASH_VARIABLE, frees_buffers_late
from compat.eager.allocator import expand_segments

_RETRY_SHARE = 0.9


def most_allocated_nbytes(device: torch.device, peers: Peers, apart_from: Iterable[torch.Tensor] = ()) -> int:
    """Return the most bytes that any rank has allocated on its GPU, as for the original model.

    Every rank calls this.
    """
    counted = sum(tensor.nbytes for tensor in apart_from if tensor.device == device)
    return peers.agree([max(_allocated_nbytes(device) - counted, 0)])[0]


def check_room(plan: Plan, device: torch.device, stages: int = 1) -> None:
    """Warn if a plan's predicted peak may not fit this GPU.

    The plan may have been made for another GPU, another allocator or a budget that this GPU does not have.
    """
    if device.type != "cuda":
        return
    total, held = torch.cuda.get_device_properties(device).total_memory, _allocated_nbytes(device)
    room = room_nbytes(total, plan.mesh_shape, expand_segments(), stages, held)
    if plan.peak_memory > room:
        others = f" {format_nbytes(held)} of other tensors," * bool(held)
        warnings.warn(
            f"The plan's predicted peak is {format_nbytes(plan.peak_memory)}, but{others} CUDA, NCCL and the "
            f"allocator's slack leave about {format_nbytes(room)} of this GPU's {format_nbytes(total)}. It may run "
            "out of memory; plan with that budget.",
            stacklevel=3,
        )
    if frees_buffers_late():
        warnings.warn(
            "On this torch NCCL keeps its buffers past the planned peak. Import autoparallel before the process group "
            f"is made, or set {STASH_VARIABLE}=1.",
            stacklevel=3,
        )


def check_host_room(plan: Plan, device: torch.device) -> None:
    """Raise if the ranks on this host would offload more than its memory. Pinned memory cannot be swapped out."""
    if plan.offload is None or device.type == "cpu":
        return
    ranks = min(int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count())), math.prod(plan.mesh_shape))
    needed, total = max(ranks, 1) * sum(plan.offload.host_nbytes.values()), host_nbytes()
    if needed > total:
        raise InfeasibleError(
            f"The plan offloads {format_nbytes(needed)} from the {ranks} rank{'s' * (ranks != 1)} on this host, which "
            f"has {format_nbytes(total)} of memory. It was made for the cluster {plan.cluster!r}. Plan for this "
            "machine, by giving no cluster and no plan, or set host_memory_gib in the cluster's file."
        )


@contextlib.contextmanager
def explaining_exhaustion(plan: Plan, device: torch.device) -> Iterator[None]:
    """Add the plan's predicted peak, and a budget to try, to an out-of-memory error from the block."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        reached = _allocated_nbytes(device) or plan.peak_memory
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        kinds = plan.details.get("peak_nbytes", {})
        unplanned = max(0, _allocated_nbytes(device) - kinds.get("parameters", 0) - kinds.get("optimizer", 0))
        retry = int(_RETRY_SHARE * min(plan.peak_memory, reached - unplanned))
        others = f" Tensors from outside the step, such as earlier gradients, hold {format_nbytes(unplanned)}."
        raise torch.OutOfMemoryError(
            f"The step ran out of memory. The plan's predicted peak is {format_nbytes(plan.peak_memory)}, of a budget "
            f"of {format_nbytes(plan.memory_budget)}.{others * bool(unplanned)} Plan again with "
            f'memory_budget="{format_nbytes(retry)}".\n{error}'
        ).with_traceback(error.__traceback__) from None


def _allocated_nbytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
