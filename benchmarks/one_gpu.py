"""Whole steps of Llama-2-7B on one GPU, as rank 0 of a fake group of 64, against `fully_shard`.

The kernels and allocations are real, and each collective is a local copy. So ours is held to FSDP's layout too.

python benchmarks/one_gpu.py [eager] [compiled] [memory]
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from harness import chosen_parts, print_header, print_row
from llama import BF16, llama, tokens
from step import compile_layers_and_loss, seconds_and_peak, with_fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from autoparallel import auto_parallel, measure
from autoparallel.cost.cluster import GIB
from compat.distributed.fake_collectives import one_copy_per_tensor
from compat.distributed.groups import init_fake_group

RANKS, ROWS, LENGTH, ROUNDS, DEVICE = 64, 2, 4096, 4, "cuda"
SIZES = {"vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": 32}


class Result(NamedTuple):
    seconds: float
    peak_nbytes: float
    against_plan: str


def ours(mesh: DeviceMesh, **options: Any) -> Any:
    options |= {"mp_policy": BF16, "outputs": ("loss",), "roles": ("fsdp",)}
    return auto_parallel(llama("8B", **SIZES), mesh, tokens(RANKS * ROWS, LENGTH), **options)


def theirs(mesh: DeviceMesh, compiles: bool = False, checkpoints: bool = False) -> Any:
    model = llama("8B", **SIZES)
    if checkpoints:
        model.gradient_checkpointing_enable()
    if compiles:
        compile_layers_and_loss(model)
    return with_fsdp(model, mesh, mp_policy=BF16)


def timed(module: Any, is_ours: bool) -> Result:
    optimizer = torch.optim.AdamW(module.to_empty(device=DEVICE).parameters(), fused=True)
    ids = torch.randint(SIZES["vocab_size"], (ROWS, LENGTH), device=DEVICE)

    def step() -> None:
        module(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def refill() -> None:
        """A fake reduction leaves garbage in the weights, and a GPU is faster on zeros and NaNs than on numbers."""
        for name, tensor in module.state_dict().items():
            tensor.to_local().normal_(float("norm" in name), 0.02)
        for buffer in module.buffers():
            buffer.fill_(0.1)

    median, peak = seconds_and_peak(step, ROUNDS, DEVICE, before=refill)
    if not is_ours:
        return Result(median, peak, "")
    with measure(module) as found:
        step()
    return Result(median, peak, str(found).replace("\n", "; "))


def compare(their_options: dict[str, bool], our_options: Callable[[Result], dict[str, Any]]) -> None:
    """Two modules do not fit at once."""
    mesh = init_device_mesh(DEVICE, (RANKS,))
    other = timed(theirs(mesh, **their_options), is_ours=False)
    gc.collect()
    own = timed(ours(mesh, **our_options(other)), is_ours=True)
    gc.collect()
    print_header("module", "median ms", "time over ours", "peak GiB", "against the plan")
    for name, (seconds, peak, against_plan) in {"AutoParallel": own, "fully_shard": other}.items():
        print_row(name, f"{seconds * 1e3:.0f}", f"{seconds / own.seconds:.2f}", f"{peak / GIB:.1f}", against_plan)


def eager() -> None:
    compare({}, lambda other: {})


def compiled() -> None:
    compare({"compiles": True}, lambda other: {"compile": True})


def memory() -> None:
    """Our budget is the measured peak of `fully_shard` with checkpointing."""
    compare({"checkpoints": True}, lambda other: {"memory_budget": other.peak_nbytes})


if __name__ == "__main__":
    parts = chosen_parts(__doc__, eager, compiled, memory)
    init_fake_group(RANKS)
    print(torch.cuda.get_device_name())
    with one_copy_per_tensor(DEVICE):
        for part in parts:
            part()
