"""Our training step against torch's own `fully_shard` and `parallelize_module`, on the same model in the same run.

python benchmarks/step.py cpu      # whole steps on two gloo ranks
python benchmarks/step.py apply    # apply_placement against capture: Llama-3-8B on a fake (8, 8) mesh
python benchmarks/step.py gpu      # Llama-3-8B as rank 0 of a fake group of 64, eager and compiled
"""

from __future__ import annotations

import argparse
import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from harness import print_header, print_row
from llama import BF16, SEQUENCE, llama, tokens
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autoparallel import AutoParallel, autoparallel_backend
from compat.distributed.fake_collectives import one_copy_per_tensor
from compat.distributed.groups import init_fake_group

SMALL = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 2048}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 4}
CASES = {"large batch": (16, 128), "tiny batch": (2, 16)}


def with_fsdp(model: Any, mesh: DeviceMesh, **options: Any) -> nn.Module:
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options | {"reshard_after_forward": False})


def with_tensor_parallelism(model: Any, mesh: DeviceMesh) -> nn.Module:
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles: dict[str, Any] = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    styles |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, mesh, styles)


def compile_layers_and_loss(model: Any) -> None:
    model.loss_function = torch.compile(model.loss_function)
    for layer in model.model.layers:
        layer.compile()


def stepper(module: nn.Module, ids: torch.Tensor) -> Callable[[], None]:
    """As a usual loop, it holds the outputs until it has the next ones."""
    optimizer, outputs = torch.optim.AdamW(module.parameters(), lr=1e-4), None

    def step() -> None:
        nonlocal outputs
        outputs = module(input_ids=ids, labels=ids)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def count_collectives(step: Callable[[], None]) -> int:
    """As the backend sees them, so that every caller's count alike."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def in_turn(steps: Mapping[str, Callable[[], Any]], rounds: int, warmups: int) -> dict[str, float]:
    """Each step's median seconds on all ranks."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(warmups + rounds):
        for name, step in steps.items():
            dist.barrier()
            began = time.perf_counter()
            step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times[warmups:]) for name, times in seconds.items()}


def seconds_and_peak(
    step: Callable[[], None], rounds: int, device: str, before: Callable[[], None] = lambda: None
) -> tuple[float, float]:
    """The median after two warm-ups, and the last round's peak on a GPU. `before` is not timed."""
    accelerator, seconds = torch.get_device_module(device), []
    for _ in range(2 + rounds):
        before()
        accelerator.synchronize()
        if device == "cuda":
            accelerator.reset_peak_memory_stats()
        began = time.perf_counter()
        step()
        accelerator.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[2:]), accelerator.max_memory_allocated() if device == "cuda" else float("nan")


def cpu_rank(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for case, (batch, sequence) in CASES.items():
        torch.manual_seed(0)
        model, ids = llama("8B", "cpu", **SMALL), torch.randint(SMALL["vocab_size"], (batch, sequence))
        with AutoParallel(model, lambda: tokens(batch, sequence), mesh) as autop:  # noqa: B023
            autop.add_parameter_memory_constraint()
            ours = autop.apply_placement()
            autop.pin("*", (Shard(0),))
            autop.pin("layers.?", (Shard(0),))
            ours_as_fsdp = autop.apply_placement(autop.optimize_placement())
        local = ids.chunk(2)[rank]
        steps = {
            "AutoParallel": stepper(ours, local),
            "AutoParallel, pinned to FSDP": stepper(ours_as_fsdp, local),
            "fully_shard": stepper(with_fsdp(copy.deepcopy(model), mesh), local),
            "fully_shard, no reshard": stepper(
                with_fsdp(copy.deepcopy(model), mesh, reshard_after_forward=False), local
            ),
            "parallelize_module": stepper(with_tensor_parallelism(copy.deepcopy(model), mesh), ids),
        }
        medians = in_turn(steps, rounds, warmups=2)
        for name, step in steps.items():
            count, ratio = count_collectives(step), medians[name] / medians["AutoParallel"]
            if rank == 0:
                print_row(f"{case}, {batch} x {sequence}", name, f"{medians[name] * 1e3:.0f}", f"{ratio:.2f}", count)
    dist.destroy_process_group()


def on_cpu(options: argparse.Namespace) -> None:
    print_header("case", "module", "median ms", "time over ours", "collectives")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(cpu_rank, (f"{folder}/store", options.rounds), 2)


def applying(options: argparse.Namespace) -> None:
    init_fake_group(64)
    mesh, model = init_device_mesh("cpu", (8, 8)), llama("8B")
    with AutoParallel(llama("8B", num_hidden_layers=1), lambda: tokens(128, 64), mesh, BF16, cluster="h100") as warm:
        warm.apply_placement()
    began = time.process_time()
    with AutoParallel(model, lambda: tokens(128), mesh, BF16, cluster="h100") as autop:
        capture = time.process_time() - began
        plan = autop.optimize_placement()
        began = time.process_time()
        autop.apply_placement(plan)
        apply = time.process_time() - began
    print(f"capture {capture:.1f} s, apply_placement {apply:.1f} s: {apply / capture:.2f} of capture")


def on_gpu(options: argparse.Namespace) -> None:
    """Two modules do not fit at once, so they take turns, each built anew. Both recompute every block in full."""
    init_fake_group(64)
    device = options.device
    mesh, sizes = init_device_mesh(device, (64,)), SMALL if options.small else {}
    sequence = 64 if options.small else SEQUENCE
    ids = torch.randint(SMALL["vocab_size"], (2, sequence), device=device)
    with AutoParallel(llama("8B", **sizes), lambda: tokens(128, sequence), mesh, BF16, recompute="full") as autop:
        autop.pin("*", (Shard(0),))
        plan = autop.optimize_placement()

    def ours(compiled: bool) -> Any:
        module: Any = autop.apply_placement(plan).to_empty(device=device)
        module.init_weights()
        return torch.compile(module, backend=autoparallel_backend()) if compiled else module

    def fsdp(compiled: bool) -> nn.Module:
        model = llama("8B", **sizes)
        model.gradient_checkpointing_enable()
        if compiled:
            compile_layers_and_loss(model)
        with_fsdp(model, mesh, mp_policy=BF16).to_empty(device=device)
        for tensor in (*model.parameters(), *model.buffers()):
            nn.init.constant_(tensor, 0.01)
        return model

    print_header("mode", "time over FSDP2's", "peak over FSDP2's", "peak over the plan's")
    for compiled in [False] * (not options.compiled_only) + [True] * (not options.eager_only):
        results: dict[Any, list[tuple[float, float]]] = {ours: [], fsdp: []}
        for build in (ours, fsdp) if compiled else (ours, fsdp, fsdp, ours):  # each build compiles anew
            with one_copy_per_tensor(device):
                results[build].append(seconds_and_peak(stepper(build(compiled), ids), options.rounds, device))
            gc.collect()
        (seconds, peak), (their_seconds, their_peak) = min(results[ours]), min(results[fsdp])
        ratios = seconds / their_seconds, peak / their_peak, peak / plan.peak_memory
        print_row("compiled" if compiled else "eager", *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    modes = {"cpu": on_cpu, "apply": applying, "gpu": on_gpu}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cuda", help="gpu mode: cpu checks that the mode runs")
    parser.add_argument("--small", action="store_true", help="gpu mode: a small Llama")
    parser.add_argument("--eager-only", action="store_true", help="gpu mode: skip the compiled half")
    parser.add_argument("--compiled-only", action="store_true", help="gpu mode: skip the eager half")
    options = parser.parse_args()
    if options.mode == "gpu" and options.device == "cuda" and not torch.cuda.is_available():
        parser.error("the gpu mode needs a GPU")
    modes[options.mode](options)


if __name__ == "__main__":
    main()
