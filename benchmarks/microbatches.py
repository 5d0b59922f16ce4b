"""Our microbatches against `fully_shard` with accumulation, and our pipeline against torch's schedules.

Whole steps with AdamW on two gloo ranks, taken by all in turn so that a change in the machine's speed meets them alike.

python benchmarks/microbatches.py [ROUNDS]
"""

from __future__ import annotations

import copy
import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import print_header, print_row
from llama import llama, tokens
from step import SMALL, in_turn, with_fsdp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from autoparallel import auto_parallel

BATCH, LENGTH, COUNT, LAYERS = 32, 128, 8, 8
# By torch's name: how many chunks each rank has, and whether they lie in a V.
SCHEDULES = {
    "ScheduleGPipe": (1, False),
    "Schedule1F1B": (1, False),
    "ScheduleInterleaved1F1B": (2, False),
    "ScheduleInterleavedZeroBubble": (2, False),
    "ScheduleZBVZeroBubble": (2, True),
}


class Chunk(nn.Module):
    """An equal share of the layers. The first has the embedding too, and the last the head."""

    def __init__(self, model: Any, at: int, chunks: int) -> None:
        super().__init__()
        body, count = model.model, LAYERS // chunks
        self.layers, self.rotary = body.layers[at * count : (at + 1) * count], body.rotary_emb
        self.first = body.embed_tokens if at == 0 else nn.Identity()
        self.last = nn.Sequential(body.norm, model.lm_head) if at == chunks - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        angles = self.rotary(x, torch.arange(LENGTH)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.last(x)


def next_token_loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def stepping(module: nn.Module, run: Callable[[], Any]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-4)

    def step() -> None:
        run()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(model: Any, mesh: Any, ids: torch.Tensor, roles: Any) -> Callable[[], None]:
    count = COUNT if roles == ("pipeline",) else COUNT // 2
    module = auto_parallel(model, mesh, tokens(BATCH, LENGTH), microbatches=count, roles=roles, outputs=("loss",))
    local = ids.chunk(2)[dist.get_rank()]
    return stepping(module, lambda: module(input_ids=local, labels=local).loss.backward())


def accumulating(model: Any, mesh: Any, ids: torch.Tensor, syncs_once: bool) -> Callable[[], None]:
    module = with_fsdp(copy.deepcopy(model), mesh, reshard_after_forward=not syncs_once)
    parts = ids.chunk(2)[dist.get_rank()].chunk(COUNT // 2)

    def run() -> None:
        for part in parts:
            module.set_requires_gradient_sync(not syncs_once or part is parts[-1])
            module.set_reshard_after_backward(not syncs_once or part is parts[-1])
            (module(input_ids=part, labels=part).loss / len(parts)).backward()

    return stepping(module, run)


def piped(model: Any, ids: torch.Tensor, name: str) -> Callable[[], None]:
    (rounds, is_v), rank, model = SCHEDULES[name], dist.get_rank(), copy.deepcopy(model)
    own = [rank, 3 - rank] if is_v else list(range(rank, 2 * rounds, 2))
    chunks = nn.ModuleList(Chunk(model, at, 2 * rounds) for at in own)
    stages = [
        pipelining.PipelineStage(chunk, at, 2 * rounds, ids.device) for chunk, at in zip(chunks, own, strict=True)
    ]
    schedule = getattr(pipelining, name)(stages if rounds > 1 else stages[0], COUNT, loss_fn=next_token_loss)
    target = {"target": ids, "return_outputs": False} if 2 * rounds - 1 in own else {}
    return stepping(chunks, functools.partial(schedule.step, *[ids] * (0 in own), **target))


def on_rank(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh, model = init_device_mesh("cpu", (2,)), llama("8B", "cpu", **SMALL | {"num_hidden_layers": LAYERS})
    ids = torch.randint(SMALL["vocab_size"], (BATCH, LENGTH))
    contests = {
        "microbatches": {
            "AutoParallel": ours(model, mesh, ids, None),
            "fully_shard": accumulating(model, mesh, ids, syncs_once=False),
            "fully_shard, gathering and reducing once": accumulating(model, mesh, ids, syncs_once=True),
        },
        "pipeline": {"AutoParallel": ours(model, mesh, ids, ("pipeline",))}
        | {name: piped(model, ids, name) for name in SCHEDULES},
    }
    for contest, steps in contests.items():
        medians = in_turn(steps, rounds, warmups=1)
        for name, median in medians.items() if rank == 0 else ():
            print_row(contest, name, f"{median * 1e3:.0f}", f"{median / medians['AutoParallel']:.2f}")
    dist.destroy_process_group()


def main() -> None:
    print_header("case", "module", "median ms", "time over ours")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", int(sys.argv[1]) if sys.argv[1:] else 7), 2)


if __name__ == "__main__":
    main()
