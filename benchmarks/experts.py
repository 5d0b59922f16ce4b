"""A stock Qwen3-MoE against the same model under `fully_shard`, and with its tokens routed by hand.

Whole steps with AdamW on two gloo ranks, taken by all in turn so that a change in the machine's speed meets them alike.

python benchmarks/experts.py [ROUNDS]
"""

from __future__ import annotations

import copy
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import print_header, print_row
from llama import tokens
from microbatches import stepping
from step import SMALL, in_turn, with_fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from autoparallel import auto_parallel
from autoparallel.collectives import all_to_all, axis_size, local_map

LENGTH, BATCHES, SPLIT = 128, (4, 32), (Shard(0),)
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


@local_map(in_placements=(SPLIT,) * 5, out_placements=SPLIT)
def run_experts(x: Any, chosen: Any, gates: Any, gate_up: Any, down: Any) -> torch.Tensor:
    """As in `examples/moe_all_to_all.py`: every expert has a slot for every token."""
    ranks, (count, width), here = axis_size(0), x.shape, len(down)
    slots = (F.one_hot(chosen, ranks * here).sum(1).cumsum(0) - 1).gather(1, chosen)
    sent = x.new_zeros(ranks * here, count, width).index_put(
        (chosen, slots), x[:, None].expand(-1, chosen.shape[1], -1)
    )
    received = all_to_all(sent, None, None, 0).view(ranks, here, count, width).transpose(0, 1).flatten(1, 2)
    gate, up = (received @ gate_up.mT).chunk(2, -1)
    computed = ((F.silu(gate) * up) @ down.mT).view(here, ranks, count, width).transpose(0, 1)
    return (all_to_all(computed.reshape(sent.shape), None, None, 0)[chosen, slots] * gates[..., None]).sum(1)


class ByHand(nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = experts.gate_up_proj, experts.down_proj

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        return run_experts(x, chosen, gates, self.gate_up_proj, self.down_proj)


def by_hand(model: Any) -> Any:
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        layer.mlp.experts = ByHand(layer.mlp.experts)
    return model


def on_rank(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SMALL | EXPERTS, use_cache=False)).train()
    for batch in BATCHES:
        ids, sample = torch.randint(SMALL["vocab_size"], (batch, LENGTH)).chunk(2)[rank], tokens(batch, LENGTH)
        modules = {
            "AutoParallel": auto_parallel(model, mesh, sample, outputs=("loss",)),
            "AutoParallel, as the role expert": auto_parallel(
                model, mesh, sample, outputs=("loss",), roles=("expert",)
            ),
            "routed by hand": auto_parallel(by_hand(model), mesh, sample, outputs=("loss",)),
            "fully_shard": with_fsdp(copy.deepcopy(model), mesh),
        }
        steps = {
            name: stepping(module, lambda module=module, ids=ids: module(input_ids=ids, labels=ids).loss.backward())
            for name, module in modules.items()
        }
        medians = in_turn(steps, rounds, warmups=1)
        for name, median in medians.items() if rank == 0 else ():
            print_row(f"{batch} x {LENGTH}", name, f"{median * 1e3:.0f}", f"{median / medians['AutoParallel']:.2f}")
    dist.destroy_process_group()


def main() -> None:
    print_header("tokens", "module", "median ms", "time over ours")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"{folder}/store", int(sys.argv[1]) if sys.argv[1:] else 7), 2)


if __name__ == "__main__":
    main()
