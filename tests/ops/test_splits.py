"""The splits that people write by hand are within the solver's reach, and give the right numbers."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from autoparallel import AutoParallel
from autoparallel.ir.kinds import ATTENTION
from autoparallel.ir.sharding.layout import Split
from autoparallel.ops.choices import choice_text
from autoparallel.passes.scheduling import Schedule
from autoparallel.schedule.collectives import Start
from tests import models, zoo
from tests.ir.graphs import workload_of
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.search.planning import planner_for

VOCABULARY = 32768
WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
GROUPED = WIDE | {"num_key_value_heads": 8, "intermediate_size": 14336, "use_cache": False}
MEGATRON = {
    "[qkv]_proj.weight": ("S0",),
    "o_proj.weight": ("S1",),
    "embed_tokens.weight": ("S0",),
    "lm_head.weight": ("S0",),
}


def best_on_four(model_type, pins, **config):
    """One short sequence through wide layers, so that moving weights costs more than moving activations."""
    with torch.device("meta"):
        model, inputs = models.causal_lm(model_type, 1, 512, **config)
    return (
        planner_for(model, inputs, (4,), pins=pins, inputs={0: ("R",), 1: ("R",)}, outputs={1: ("S2",)}).best().placed
    )


@functools.cache
def sequence_parallel_llama():
    return best_on_four("llama", MEGATRON | {"*layernorm": ("S1",)}, **GROUPED)


def choices(placed, kind, module=""):
    nodes = [node for node in placed.graph.of_kind(kind) if node.module.endswith(module)]
    return {choice_text(placed.strategy_sets[node].choices[placed.choices[node]]) for node in nodes}


def transfers(placed):
    """The kind of each collective of a step on the loss, with each value that it moves."""
    schedule = Schedule(placed)
    loss = frozenset(node for node in placed.graph.of_kind("tangent") if not node.result.ndim)
    started = [
        step.transfer
        for step in schedule.forward.instructions + schedule.backward(loss).instructions
        if isinstance(step, Start)
    ]
    return [(transfer.kind, move.inputs[0].value) for transfer in started for move in transfer.moves]


def test_grouped_queries_split_by_key_head():
    placed = sequence_parallel_llama()
    assert choices(placed, ATTENTION) == {"h"}
    assert placed.graph.of_kind(ATTENTION)[0]["k"].shape[1] == 8


def test_norms_split_by_sequence_between_a_scatter_and_a_gather():
    placed = sequence_parallel_llama()
    assert choices(placed, "autoparallel::rms_norm", "layernorm") == {"d1"}
    assert {"reduce_scatter", "all_gather"} <= {kind for kind, value in transfers(placed) if value.numel == 512 * 4096}


def test_a_split_vocabulary_moves_neither_the_table_nor_the_logits():
    placed = sequence_parallel_llama()
    assert choices(placed, "aten::embedding") == choices(placed, "aten::nll_loss_forward") == {"v"}
    assert not [value for _, value in transfers(placed) if VOCABULARY in value.shape]


@pytest.mark.parametrize(
    ("build", "args", "path"),
    [(models.gpt2, (), "c_attn"), (zoo.build, ("phi3",), "qkv_proj"), (zoo.build, ("gpt_neox",), "query_key_value")],
)
def test_a_fused_projection_can_give_each_rank_its_own_heads_with_no_move(build, args, path):
    workload = workload_of(*build(*args))
    strategy_sets, node = workload.analysis.strategy_sets((2,)), workload.graph.of_kind(ATTENTION)[0]
    choice, value = strategy_sets[node].by_text["h"], node["v"]
    while not (node.kind in ("aten::mm", "aten::addmm") and node.module.endswith(path)):
        wanted = strategy_sets[node].operand_layouts[node.operands.index(value)][choice]
        node, choice = value.node, strategy_sets[value.node].result_layouts[value.index].index(wanted)
        value = node.operands[0]
    assert strategy_sets[node].choices[choice][0].factor == "j"


def test_an_output_can_be_pinned_across_the_parts_of_a_fused_projection():
    placed = planner_for(*models.gpt2(n_layer=1), (2,), pins={"c_attn": ("S2",)}).best().placed
    (value,) = placed.graph.module_outputs["transformer.h.0.attn.c_attn"]
    assert placed.layout(value) == (Split(dim=2, outer=1, size=2),)


def test_experts_stay_where_they_are_stored():
    placed = best_on_four("mixtral", MEGATRON | {"experts.*_proj": ("S0",)}, **GROUPED)
    assert all(placed.group_axes(node) == (0,) for node in placed.graph.of_kind("autoparallel::experts"))
    assert not [value for _, value in transfers(placed) if value.ndim == 3 and value.shape[0] == 8]


def check_forced(mesh, build, args, alternatives, reference=copy.deepcopy):
    """The optimal plan, but with the given choice for every op whose name holds one of the given words."""
    torch.manual_seed(0)
    model, inputs = build(*args)
    inputs = as_inputs(inputs)
    expected = step(reference(model), copy.deepcopy(inputs))
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        plan, nodes = autop.optimize_placement(), autop._workload.graph.nodes
        for forced in alternatives:
            texts = list(plan.choices)
            for word, text in forced.items():
                matches = [at for at, node in enumerate(nodes) if word in node.kind]
                assert matches, word
                for at in matches:
                    texts[at] = text
            module = autop.apply_placement(replace(plan, choices=tuple(texts)))
            assert_same(step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh))), expected, note=forced)


def one_layer(model_type, config):
    return zoo.text("CausalLM", model_type, num_hidden_layers=1, num_key_value_heads=2, **config)


def routed(text):
    return {"::route": text, "::experts": text}


def test_split_heads_vocabulary_and_experts_equal_one_process(ranks):
    alternatives = [
        {"attention": "h g", "embedding": "v v", "nll_loss": "d0 v", "_log_softmax": "d0 d1", **routed("t t/1>")},
        {"attention": "b h", "nll_loss": "v v", "_log_softmax": "d1 d1", **routed("t> t>")},
    ]
    ranks.run(check_forced, (2, 2), one_layer, ("mixtral", {"num_local_experts": 5}), alternatives)


class Flex(nn.Module):
    """The mask differs by row of the batch and by head, and the score has a learned slope for each head."""

    def __init__(self, dense=False):
        super().__init__()
        self.slopes, self.dense = nn.Parameter(torch.rand(4) / 4), dense

    def forward(self, q, k, documents):
        def allowed(b, h, i, j):
            return (documents[b, i] == documents[b, j]) & (i - j <= 3 + h)

        def score(value, b, h, i, j):
            return value * (1 + b) + self.slopes[h] * (j - i)

        if not self.dense:
            mask = create_block_mask(allowed, *q.shape[:3], k.shape[2], q.device)
            return flex_attention(q, k, k.sin(), score, mask, enable_gqa=True)
        grid = torch.meshgrid(*(torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])), indexing="ij")
        k = k.repeat_interleave(4 // k.shape[1], 1)
        return score(q @ k.mT / 4, *grid).masked_fill(~allowed(*grid), -torch.inf).softmax(-1) @ k.sin()


def flex(key_heads):
    q, k = (torch.randn(3, heads, 12, 16, requires_grad=True) for heads in (4, key_heads))
    return Flex(), (q, k, torch.arange(12) // torch.tensor([[3], [5], [12]]))


def densely(model):
    twin = copy.deepcopy(model)
    twin.dense = True
    return twin


@pytest.mark.parametrize(("key_heads", "splits"), [(2, ["b h", "b b"]), (1, ["g b", "g g"])])
def test_flex_attention_splits_by_batch_and_head(ranks, key_heads, splits):
    ranks.run(check_forced, (2, 2), flex, (key_heads,), [{"flex_attention": text} for text in splits], densely)
