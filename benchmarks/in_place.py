"""`parallelize` beside torch's own `fully_shard`, on the same model and two gloo ranks, in the same run.

python benchmarks/in_place.py python     # a model of which nothing can be captured: time and peak memory
python benchmarks/in_place.py vision     # a vision-language model, with other images on each rank
python benchmarks/in_place.py generate   # against the unsharded model too
python benchmarks/in_place.py loading    # the peak of `weights=`
python benchmarks/in_place.py defaults   # predicted: Llama-3-8B on H100s, with no option against the best options
"""

from __future__ import annotations

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from harness import chosen_parts, print_header, print_row
from llama import BF16, SEQUENCE, llama
from step import SMALL, in_turn, with_fsdp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile

from autoparallel import ForwardInputs, parallelize, plan, plan_of
from autoparallel.units import format_nbytes, format_seconds
from compat.distributed.groups import init_fake_group

ROUNDS, IMAGE, PATCHES = 15, 1, 16


def report(*cells: Any) -> None:
    if dist.get_rank() == 0:
        print_row(*cells)


def peak_nbytes(action: Callable[[], Any]) -> int:
    """Return the most that the CPU's allocator holds during `action`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        action()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def stepper(model: nn.Module, batches: Iterable[dict[str, Any]]) -> Callable[[], None]:
    optimizer, following = torch.optim.AdamW(model.parameters(), lr=1e-4), itertools.cycle(batches)

    def step() -> None:
        model(**next(following)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(case: str, ours: nn.Module, theirs: nn.Module, batches: list[dict[str, Any]]) -> None:
    """Each timed step goes through all the batches."""
    steps = {"parallelize": stepper(ours, batches), "fully_shard": stepper(theirs, batches)}
    rounds = {name: lambda step=step: [step() for _ in batches] for name, step in steps.items()}
    medians = in_turn(rounds, ROUNDS, warmups=2)
    peaks = {name: peak_nbytes(each) for name, each in rounds.items()}
    for name in steps:
        seconds, ratio = medians[name] / len(batches), medians[name] / medians["parallelize"]
        memory = format_nbytes(peaks[name]), f"{peaks[name] / peaks['parallelize']:.2f}"
        report(case, name, f"{seconds * 1e3:.0f}", f"{ratio:.2f}", *memory)


def python_rank(mesh: DeviceMesh) -> None:
    for rows, length in ((8, 128), (1, 16)):
        torch.manual_seed(0)
        model = llama("8B", "cpu", **SMALL)
        for layer in model.model.layers:
            layer.mlp.act_fn = _BranchingSiLU()
        ids = torch.randint(SMALL["vocab_size"], (2, rows, length))[mesh.get_local_rank()]
        theirs, ours = with_fsdp(copy.deepcopy(model), mesh), parallelize(model, mesh)
        compare(f"{rows} x {length} on a rank", ours, theirs, [{"input_ids": ids, "labels": ids}])
        assert not plan_of(ours).regions


class _BranchingSiLU(nn.SiLU):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x if x[0, 0, 0] > 1e6 else super().forward(x)


def vision_rank(mesh: DeviceMesh) -> None:
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    torch.manual_seed(0)
    tower = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    text = llama("8B", **SMALL | {"vocab_size": 32000}).config
    vision = CLIPVisionConfig(**tower, image_size=56, patch_size=14)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE, image_seq_length=PATCHES)
    model, batches = LlavaForConditionalGeneration(config), []
    for counts in ([[2, 0, 1, 1], [0, 0, 0, 0]], [[0, 1, 0, 0], [1, 2, 2, 0]]):
        own = torch.tensor(counts[mesh.get_local_rank()])
        is_image = torch.arange(128) < PATCHES * own[:, None]
        ids = torch.randint(2, text.vocab_size, is_image.shape).masked_fill(is_image, IMAGE)
        images = {"pixel_values": torch.randn(int(own.sum()), 3, 56, 56)} if own.any() else {}
        batches.append({"input_ids": ids, "labels": ids.masked_fill(is_image, -100), **images})
    # FSDP2 hangs if a rank skips a unit, so the tower stays in the root's.
    theirs = copy.deepcopy(model)
    for layer in theirs.model.language_model.layers:
        fully_shard(layer, mesh=mesh)
    theirs = _WithDummyImage(fully_shard(theirs, mesh=mesh))
    compare("Llava, 4 x 128 on a rank", parallelize(model, mesh), theirs, batches)


class _WithDummyImage(nn.Module):
    """FSDP2 needs gradients for the same parameters on every rank, so one with no image runs the tower on a blank."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.model.register_forward_pre_hook(self._add_blank, with_kwargs=True)

    @staticmethod
    def _add_blank(inner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("pixel_values") is not None:
            return None
        features = inner.get_image_features(pixel_values=torch.zeros(1, 3, 56, 56)).pooler_output
        embedded = inner.get_input_embeddings()(kwargs["input_ids"]) + 0 * features[0].sum()
        return args, kwargs | {"input_ids": None, "inputs_embeds": embedded}

    def forward(self, **batch: Any) -> Any:
        return self.model(**batch)


def generate_rank(mesh: DeviceMesh) -> None:
    torch.manual_seed(0)
    plain = llama("8B", "cpu", **SMALL | {"use_cache": True}).eval()
    prompt = torch.randint(SMALL["vocab_size"], (2, 4, 32))[mesh.get_local_rank()]
    models = {"unsharded": plain, "parallelize": parallelize(copy.deepcopy(plain), mesh)}
    models["fully_shard"] = with_fsdp(copy.deepcopy(plain), mesh)
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    medians = in_turn({n: lambda m=m: m.generate(prompt, **options) for n, m in models.items()}, ROUNDS, warmups=1)
    for name, seconds in medians.items():
        report(name, f"{seconds * 1e3:.0f}", f"{seconds / medians['unsharded']:.2f}")


def loading_rank(mesh: DeviceMesh, folder: str) -> None:
    sizes = SMALL | {"num_hidden_layers": 16, "vocab_size": 8192}
    if dist.get_rank() == 0:
        llama("8B", "cpu", **sizes).save_pretrained(folder)
    dist.barrier()
    model = llama("8B", **sizes)
    peak = peak_nbytes(lambda: parallelize(model, mesh, weights=folder))
    shards, largest = sum(x.to_local().nbytes for x in model.parameters()), max(x.nbytes for x in model.parameters())
    report(*map(format_nbytes, (peak, shards, largest)), f"{peak / (shards + largest):.2f}")


def _on_rank(rank: int, folder: str, function: Callable[..., None], takes_folder: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    function(init_device_mesh("cpu", (2,)), *[f"{folder}/model"] * takes_folder)
    dist.destroy_process_group()


def on_two_ranks(function: Callable[..., None], takes_folder: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (folder, function, takes_folder), 2)


STEP_COLUMNS = "case", "module", "median ms", "time over ours", "peak of a step", "peak over ours"


def python() -> None:
    print_header(*STEP_COLUMNS)
    on_two_ranks(python_rank)


def vision() -> None:
    print_header(*STEP_COLUMNS)
    on_two_ranks(vision_rank)


def generate() -> None:
    print_header("module", "median ms", "time over the unsharded model's")
    on_two_ranks(generate_rank)


def loading() -> None:
    print_header("peak", "a rank's shards", "largest tensor", "peak over their sum")
    on_two_ranks(loading_rank, takes_folder=True)


def defaults() -> None:
    """Both sides have the same precision: a policy of bf16, or autocast, as the Trainer has with `bf16=True`."""
    header = "GPUs", "rows on each", "bf16 by", "default", "with a sample", "`plan`, all searched", "default over best"
    print_header(*header)
    for devices, (rows, policy) in itertools.product((8, 64), ((1, BF16), (4, None))):
        init_fake_group(devices)
        ids = torch.zeros(rows, SEQUENCE, dtype=torch.long, device="meta")
        batch, options = {"input_ids": ids, "labels": ids}, {"cluster": "h100", "mp_policy": policy}
        whole = ForwardInputs((), {name: each.repeat(devices, 1) for name, each in batch.items()})
        with torch.autocast("cpu", torch.bfloat16, enabled=policy is None):
            sampled = default = plan_of(parallelize(llama("8B"), sample_inputs=ForwardInputs((), batch), **options))
            # A sample on the mesh and with the placements that were chosen without one gets the plan of a warm job.
            chosen = plan_of(parallelize(llama("8B"), **options))
            if chosen.parameters != sampled.parameters:
                codes = chosen.parameters["lm_head.weight"].placements
                options |= {
                    "mesh_shape": chosen.mesh_shape,
                    "roles": tuple("data" if x == "R" else "fsdp" for x in codes),
                }
                default = plan_of(parallelize(llama("8B"), sample_inputs=ForwardInputs((), batch), **options))
            free = plan(llama("8B"), whole, devices, "h100", policy, microbatches="auto", outputs=["loss"])
        cells = (f"{format_seconds(each.step_time)} on {each.mesh_shape}" for each in (default, sampled, free))
        ratio = default.step_time / min(sampled.step_time, free.step_time)
        print_row(devices, rows, "a policy" if policy else "autocast", *cells, f"{ratio:.3f}")
        dist.destroy_process_group()


if __name__ == "__main__":
    for part in chosen_parts(__doc__, python, vision, generate, loading, defaults):
        part()
