import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autoparallel import driver
from autoparallel.cost.cluster import PRESETS
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import op_cost
from autoparallel.search.settings import Settings
from tests.cost.paper import PAPER, US

H200 = PRESETS["h200"]


class Call(nn.Module):
    def __init__(self, function, shapes, dtype):
        super().__init__()
        self.function = function
        self.operands = nn.ParameterList(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)

    def forward(self):
        return self.function(*self.operands)


def capture(function, *shapes, dtype=torch.bfloat16):
    return driver.capture(Call(function, shapes, dtype), (), {}, Settings(PAPER))


def microseconds(function, *shapes, cluster=PAPER, backward=False, dtype=torch.bfloat16):
    workload = capture(function, *shapes, dtype=dtype)
    strategy_sets = workload.analysis.strategy_sets((1,))
    return (
        sum(
            op_cost(ShardedOp(n, strategy_sets[n], 0), cluster).seconds
            for n in workload.graph.nodes
            if n.backward == backward
        )
        / US
    )


@pytest.mark.parametrize(
    ("function", "shapes", "expected_us"),
    [
        # A million elements: 2 us for each tensor in memory, or 10 us where loads are not vectorised.
        (torch.add, [(1000, 1000)] * 2, 1 + 6),
        (torch.add, [(1000, 1000), (1000,)], 1 + 10),
        (torch.Tensor.float, [(1000, 1000)], 1 + 10),
        (lambda x: x[:, :1000].neg(), [(1000, 3000)], 1 + 10),
        (lambda x: x.t().contiguous(), [(1000, 1000)], 1 + 23),
        (lambda x: x.t().neg(), [(1000, 1000)], 1 + 4),
        (lambda x: x.softmax(-1), [(1000, 1000)], 1 + 2 * 4),
        (lambda x: x.view(-1)[::2], [(1000, 1000)], 0),
    ],
)
def test_a_kernel_bound_by_memory_costs_its_bytes_or_its_indexing(function, shapes, expected_us):
    assert microseconds(function, *shapes) == pytest.approx(expected_us)


def test_a_lookup_does_not_read_the_whole_table():
    def lookup(table):
        return F.embedding(torch.arange(1000), table)

    assert microseconds(lookup, (10**6, 1000)) == microseconds(lookup, (1000, 1000))


def test_a_large_matmul_runs_at_the_peak_of_its_dtype_and_a_thin_one_at_that_of_memory():
    side = 40_000
    assert microseconds(torch.mm, (side, side), (side, side)) == pytest.approx(2 * side**3 / 1e9, rel=0.01)
    in_float = microseconds(torch.mm, (side, side), (side, side), dtype=torch.float32)
    assert in_float == pytest.approx(2 * side**3 / 1e8, rel=0.01)
    assert microseconds(torch.mm, (8, side), (side, side)) == pytest.approx(2 * side**2 / 1e6, rel=0.01)


def test_only_unaligned_rows_slow_a_matmul_and_only_on_tensor_cores():
    def linear(tokens, outputs, cluster=H200):
        return microseconds(F.linear, (tokens, 4096), (outputs, 4096), cluster=cluster)

    aligned = linear(8192, 8192)
    assert linear(8192, 8191) > 3 * aligned
    assert linear(8191, 8192) < aligned
    assert linear(8192, 8191, replace(H200, tensor_cores=False)) < aligned


def test_attention_pays_for_the_scores_it_computes_and_more_with_a_mask_or_dropout():
    shape = (1, 8, 100_000, 128)

    def attention(*mask_shape, backward=False, **options):
        def call(*operands):
            return F.scaled_dot_product_attention(*operands, **options)

        return microseconds(call, shape, shape, shape, *mask_shape, backward=backward)

    full = attention()
    assert full == pytest.approx(4 * 8 * 100_000**2 * 128 / 1e9, rel=0.01)
    assert attention(is_causal=True) == pytest.approx(full / 2, rel=0.01)
    assert 2.5 * full < attention(backward=True) < 3.5 * full
    assert 1.1 * full < attention(dropout_p=0.1) < attention((1, 1, 1, 100_000))


@pytest.mark.parametrize("mesh", [(2, 4), (3, 5)])
def test_splitting_over_one_more_axis_never_costs_more(mesh):
    def block(x, qkv, head):
        q, k, v = F.linear(F.layer_norm(x, (264,)), qkv).view(8, 100, 3, 4, 22).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.linear(F.gelu(mixed), head).float().log_softmax(-1).sum()

    compared = 0
    for node, strategies in capture(block, (8, 100, 264), (264, 264), (1000, 88)).analysis.strategy_sets(mesh).items():
        seconds = {
            choice: op_cost(ShardedOp(node, strategies, at), H200).seconds
            for at, choice in enumerate(strategies.choices)
        }
        for choice, axis in itertools.product(seconds, range(2)):
            coarser = (*choice[:axis], None, *choice[axis + 1 :])
            at = strategies.choices.index(choice)
            # An op that communicates runs other kernels.
            if coarser in seconds and not (strategies.group_axes[at] or strategies.exchanges[at]):
                assert seconds[choice] <= seconds[coarser], (node, choice)
                compared += seconds[choice] < seconds[coarser]
    assert compared > 100
