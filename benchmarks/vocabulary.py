"""Whole steps of a Llama with a vocabulary of 32,000, against torch's own ways to shard it, on two gloo ranks.

All modules take turns, so that a change in the machine's speed meets them alike. Each returns only its loss.

python benchmarks/vocabulary.py [eager] [compiled] [memory]
"""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from harness import chosen_parts, print_header, print_row
from llama import llama, tokens
from step import SMALL, compile_layers_and_loss, in_turn, with_fsdp, with_tensor_parallelism
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.profiler import ProfilerActivity, profile

from autoparallel import auto_parallel

BATCH, LENGTH, VOCABULARY, ROUNDS = 16, 128, 32000, 7
Step = Callable[[], None]


def stepping(module: Any, ids: torch.Tensor) -> Step:
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)

    def step() -> None:
        module(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_nbytes(step: Step) -> int:
    """The most that the allocator holds over what it held before the step."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def compare(steps: Mapping[str, Step]) -> None:
    medians = in_turn(steps, ROUNDS, warmups=1)
    for name, step in steps.items():
        ratio, peak = medians[name] / medians["AutoParallel"], peak_nbytes(step)
        if dist.get_rank() == 0:
            print_row(name, f"{medians[name] * 1e3:.0f}", f"{ratio:.2f}", f"{peak / 2**20:.0f}")


def ours(model: Any, mesh: DeviceMesh, **options: Any) -> Any:
    options |= {"outputs": ("loss",), "parameter_memory_budget": (None, None)}
    return auto_parallel(model, mesh, tokens(BATCH, LENGTH), **options)


def against_both(model: Any, mesh: DeviceMesh, ids: torch.Tensor, compiles: bool) -> None:
    local, sharded, split = ids.chunk(2)[dist.get_rank()], copy.deepcopy(model), copy.deepcopy(model)
    with_tensor_parallelism(split, mesh)
    if compiles:  # a compiled function's backward fails on an input whose collective is still pending
        for module in (split.model.embed_tokens, split.lm_head):
            module.register_forward_hook(lambda module, args, output: output.clone())
    for other in (sharded, split) if compiles else ():
        compile_layers_and_loss(other)
    compare(
        {
            "AutoParallel": stepping(ours(model, mesh, compile=compiles), local),
            "fully_shard": stepping(with_fsdp(sharded, mesh, reshard_after_forward=False), local),
            "parallelize_module": stepping(split, ids),
        }
    )


def against_checkpointing(model: Any, mesh: DeviceMesh, ids: torch.Tensor) -> None:
    local, other = ids.chunk(2)[dist.get_rank()], copy.deepcopy(model)
    other.gradient_checkpointing_enable()
    theirs = stepping(with_fsdp(other, mesh), local)
    theirs()
    budget = [peak_nbytes(theirs) + 3 * sum(each.nbytes for each in model.parameters()) // 2]  # with Adam's state
    dist.broadcast_object_list(budget)
    module = ours(model, mesh, memory_budget=budget[0])
    compare({"AutoParallel": stepping(module, local), "fully_shard with checkpointing": theirs})


def on_rank(rank: int, store: str, case: Callable[..., None]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = llama("8B", "cpu", **SMALL | {"vocab_size": VOCABULARY})
    case(model, init_device_mesh("cpu", (2,)), torch.randint(VOCABULARY, (BATCH, LENGTH)))
    dist.destroy_process_group()


def run(case: Callable[..., None]) -> None:
    print_header("module", "median ms", "time over ours", "peak MiB over the state")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", case), 2)


def eager() -> None:
    run(functools.partial(against_both, compiles=False))


def compiled() -> None:
    run(functools.partial(against_both, compiles=True))


def memory() -> None:
    """Our budget is the measured peak of `fully_shard` with checkpointing."""
    run(against_checkpointing)


if __name__ == "__main__":
    for part in chosen_parts(__doc__, eager, compiled, memory):
        part()
