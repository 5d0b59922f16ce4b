"""The ways in which a parallelizer gives a wrong number and no error, each on real ranks against one process."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel
from tests import models
from tests.models import NearCopies, Pinned
from tests.parity import assert_same, by_batch, check_parity, check_pinned, placed, relative_error, whole

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)


def scaled(width, after):
    return Pinned(nn.Linear(width, width, bias=False), after)


def replicated_weight(mesh):
    model, inputs = Pinned(nn.Linear(6, 4), torch.tanh), (torch.randn(4, 6, 6),)
    for weight, tokens in [((R, R), (S0, S1)), ((R, R), (S0, R)), ((S0, R), (S0, S0))]:
        check_pinned(mesh, model, inputs, {"source.weight": weight, "source": tokens})


def pending_sum_meets_nonlinear_ops(mesh):
    def after(y):
        return y + 3, F.layer_norm(y, [5]), y.amax(-1), (y * 4).long(), y.half().float(), y * y, 1 / (y + 9)

    # Whole numbers, so that only a term that is rounded by itself can differ.
    model, x = Pinned(nn.Linear(8, 5, bias=False), after), torch.randint(-900, 900, (4, 8)).double()
    model.source.weight.data = torch.randint(-99, 99, (5, 8)).double() / 8
    check_pinned(mesh, model, (x.requires_grad_(),), {"source.weight": (S1, S1)}, [(S1, S1)], seeds=range(4))


def weighted_cross_entropy(mesh):
    weight, target = torch.rand(7) + 0.1, torch.tensor([-100, -100, -100, 6, 0, 3])
    model = scaled(7, lambda scores, target: F.cross_entropy(scores, target, weight))
    for scores in [(S0, S0), (S0, S1), (S1, S1)]:
        check_pinned(mesh, model, (torch.randn(6, 7), target), {"source": scores})


def statistics_of_few_rows(mesh):
    model = scaled(4, lambda y: (y.mean(0), y.var(0, correction=0), y.mean(), y.logsumexp(0), y.softmax(0)))
    for rows in (3, 1):
        check_pinned(mesh, model, (torch.randn(rows, 4),), {}, [(S0, S0)], seeds=range(3))


def opposite_orders(mesh):
    """Merged, the first operand's rows are split by axis 0 and then 1, and the second's by 1 and then 0."""
    model = Pinned(nn.Tanh(), lambda x, y: x.flatten(0, 1) * y.flatten(0, 1))
    inputs = tuple(torch.randn(2, 2, 3).requires_grad_() for _ in range(2))
    check_pinned(mesh, model, inputs, {"source": (S0, S1)}, [(S0, S1), (S1, S0)], seeds=range(3))


def reshapes(mesh):
    model = Pinned(nn.Identity(), lambda y: (y.view(-1), y.view(3, 40), y.view(2, 2, 15, 2), y.mT.reshape(6, 20)))
    for layout in [(S0, S1), (S2, S2), (S1, S0)]:
        check_pinned(mesh, model, (torch.randn(4, 5, 6, requires_grad=True),), {}, [layout], seeds=range(2))


def indices(mesh):
    def after(y, index):
        picked = y.argmax(0), *y.topk(2, 0), y.gather(0, index), F.embedding(index, y, padding_idx=4)
        return *picked, y.scatter_add(0, index, y[:3]), y.index_put((index[:, 0],), y[:3], True)

    inputs = torch.randn(7, 4), torch.tensor([[6, 0, 4, 4], [1, 5, 3, 2], [4, 6, 6, 0]])
    check_pinned(mesh, scaled(4, after), inputs, {"source": (S0, S0)}, seeds=range(3))


def positions(mesh):
    def after(y):
        ramp = torch.arange(len(y), device=y.device)[:, None]
        return y.cumsum(0), y.tril(), y.roll(2, 0), y.flip(0), y * ramp, F.pad(y, (0, 0, 1, 2)), y[2:], y[1::2]

    for rows in (8, 7):
        check_pinned(mesh, scaled(4, after), (torch.randn(rows, 4),), {"source": (S0, S0)})


def strides(mesh):
    def after(y):
        written = torch.as_strided_scatter(y.detach(), y.detach().view(6, 4), (6, 4), (1, 6), 0).as_strided((5,), (2,))
        windows = y.t().as_strided((3, 4), (5, 1), 2), y[1:].as_strided((2, 6), (1, 2)), y.as_strided((6, 4), (1, 6))
        return written, *windows

    for layout in [(S0, S1), (S1, R)]:
        check_pinned(mesh, scaled(6, after), (torch.randn(4, 6),), {"source": layout}, seeds=range(2))


def attention_over_a_split_sequence(mesh):
    model = scaled(8, lambda q, k: F.scaled_dot_product_attention(q, k, k.cos(), is_causal=True, enable_gqa=True))
    for key_heads, layout in [(2, (S2, S2)), (2, (S1, S1)), (1, (S1, S1))]:
        inputs = torch.randn(1, 4, 6, 8), torch.randn(1, key_heads, 6, 8).requires_grad_()
        check_pinned(mesh, model, inputs, {"source": layout}, [layout, layout])


def batch_norm(mesh):
    model = Pinned(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4))
    for layout in [(S0, S0), (S0, S1), (S2, S0)]:
        check_pinned(mesh, model, (torch.randn(7, 3, 4) + torch.arange(7)[:, None, None],), {"after": layout})


def complex_tensors(mesh):
    table = torch.polar(torch.ones(6, 3), torch.randn(6, 3))
    model = scaled(4, lambda y: torch.fft.ifft(torch.fft.rfft(y) * table, dim=0).conj().sum(0).abs())
    check_pinned(mesh, model, (torch.randn(6, 4),), {"source": (S0, S0)}, seeds=range(3))


def blocks_that_only_look_alike(mesh):
    check_pinned(mesh, NearCopies(), (torch.randn(4, 4),), {}, seeds=range(2))


def dropout(mesh):
    model, x = Pinned(nn.Dropout(0.5), nn.Identity()), torch.ones(4, 512)
    with AutoParallel(model, lambda: (x.requires_grad_(),), mesh) as autop:
        autop.pin("source", (S0, R))
        autop.add_output_constraints([(S0, R)])
        module = autop.apply_placement(autop.optimize_placement())
    first, second = (module(by_batch(x, mesh)).to_local().detach() for _ in range(2))
    by_rank = [None] * 4
    torch.distributed.all_gather_object(by_rank, first)
    assert torch.equal(by_rank[0], by_rank[1]) and torch.equal(by_rank[2], by_rank[3])
    assert 0.4 < (by_rank[0] == by_rank[2]).float().mean() < 0.6
    assert 0.4 < (first == second).float().mean() < 0.6


class Dropping(nn.Module):
    def forward(self, x):
        dropped = torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x, 0.5) * 1, x, use_reentrant=False)
        q = torch.zeros(len(x), 1, 8, 8, device=x.device)
        return dropped, torch.utils.checkpoint.checkpoint(self.attend, q, x[:, None] * 1, use_reentrant=False)

    def attend(self, q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5) * 1


def recomputed_dropout(mesh):
    """Both outputs are linear in x, so each equals its gradient's product with x only under the forward's mask."""
    x = torch.randn(4, 8, 8).requires_grad_()
    with AutoParallel(Dropping(), lambda: (x,), mesh) as autop:
        plans = [autop.random_placement(seed) for seed in range(2)]
        for plan, position in itertools.product(plans, range(2)):
            assert plan.recomputed
            given = by_batch(x, mesh)
            total = whole(autop.apply_placement(plan)(given)[position]).sum()
            total.backward()
            assert relative_error((whole(given.grad) * x).sum(), total) < 1e-4


def reduction_in_float32(mesh):
    """The ranks' gradients are 256, 1, 1 and 1 in turn. Any sum in bfloat16 loses the 1 beside the 256."""
    model, policy = nn.Linear(2, 4, bias=False), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    x = torch.ones(4, 4096, 2) / 4096
    x[0] *= 256
    for weight in [(R, R), (S0, S0), (R, S1)]:
        with AutoParallel(Pinned(model, nn.Identity()), lambda: (x,), mesh, policy) as autop:
            autop.add_input_constraints([(S0, S0)])
            autop.add_output_constraints([(S0, S0)])
            autop.pin("source.weight", weight)
            module = autop.apply_placement(autop.optimize_placement())
        module(placed(x, mesh, (S0, S0))).to_local().sum().backward()
        assert torch.equal(whole(module.source.weight.grad), torch.full((4, 2), 259.0))


def clipping(mesh):
    model, (x,) = models.mlp()
    reference = copy.deepcopy(model)
    with AutoParallel(model, lambda: (x,), mesh) as autop:
        for name, layout in {"0.weight": (R, R), "0.bias": (S0, R), "2.weight": (S1, S0), "2.bias": (R, S0)}.items():
            autop.pin(name, layout)
        module = autop.apply_placement(autop.optimize_placement())
    found = []
    for network, given in ((module, by_batch(x, mesh)), (reference, x)):
        whole(network(given)).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        found.append({"norm": norm} | {name: parameter.grad for name, parameter in network.named_parameters()})
    assert_same(*found)


def norms_in_bfloat16(mesh):
    """Statistics and buffers stay in float32 beside bfloat16 weights, wherever they are moved."""
    model = nn.Sequential(nn.LayerNorm(6), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval())
    x, policy = torch.randn(8, 4, 6), MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    grad, reference = torch.rand(8, 4, 6), copy.deepcopy(model)
    (reference(x) * grad).sum().backward()
    with AutoParallel(model, lambda: (x,), mesh, policy) as autop:
        for seed in range(3):
            module = autop.apply_placement(autop.random_placement(seed))
            (whole(module(by_batch(x, mesh))) * grad).sum().backward()
            assert relative_error(module.get_parameter("0.weight").grad, reference[0].weight.grad) < 0.05
            assert relative_error(module.get_buffer("1.running_var"), reference[1].running_var) < 0.01


def seeded(mesh, case):
    torch.manual_seed(0)
    case(mesh)


@pytest.mark.parametrize(
    "case",
    [
        replicated_weight,
        pending_sum_meets_nonlinear_ops,
        weighted_cross_entropy,
        statistics_of_few_rows,
        opposite_orders,
        reshapes,
        indices,
        positions,
        strides,
        attention_over_a_split_sequence,
        pytest.param(batch_norm, marks=pytest.mark.quick),
        complex_tensors,
        blocks_that_only_look_alike,
        dropout,
        recomputed_dropout,
        reduction_in_float32,
        clipping,
        norms_in_bfloat16,
    ],
)
def test_equals_one_process(ranks, case):
    ranks.run(seeded, (2, 2), case)


@pytest.mark.parametrize("mesh", [(1,), (1, 3), (4, 1), (3,)], ids=str)
def test_unusual_meshes(ranks, mesh):
    ranks.run(check_parity, mesh, models.mlp, 5, seeds=(0, 1))
