"""Microbatches run backward before the loss's gradient is known, which is right only for a linear backward."""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from autoparallel import auto_parallel, plan
from tests.module.telling import Net, gradients
from tests.parity import assert_same

aten = torch.ops.aten
# Each takes a gradient, another one, and the value that forward saved.
LINEAR = {
    "sum": lambda g, other, h: g + 2 * other,
    "product": lambda g, other, h: g * h.sin(),
    "quotient": lambda g, other, h: g / (h.square() + 1),
    "addcmul": lambda g, other, h: torch.addcmul(g, other, h),
    "lerp": lambda g, other, h: torch.lerp(g, other, h.sigmoid()),
    "where": lambda g, other, h: torch.where(h > 0, g, 0),
    "masked": lambda g, other, h: g.masked_fill(h > 0, 0),
    "centred": lambda g, other, h: g - g.mean(1, keepdim=True),
    "padded": lambda g, other, h: F.pad(g, (1, 0))[:, :-1],
    "joined": lambda g, other, h: torch.cat([g[:, :3], other[:, 3:]], 1),
    "running sum": lambda g, other, h: g.cumsum(1).flip(1),
    "activation": lambda g, other, h: aten.gelu_backward(g, h),
}
OTHERS = {
    "plus the value": lambda g, other, h: g + h,
    "addcmul of the value": lambda g, other, h: torch.addcmul(g, h, h),
    "addcmul of gradients": lambda g, other, h: torch.addcmul(g, other, other),
    "addcdiv": lambda g, other, h: torch.addcdiv(g, h, h.square() + 1),
    "lerp to the value": lambda g, other, h: torch.lerp(g, h, 0.5),
    "where else one": lambda g, other, h: torch.where(h > 0, g, 1),
    "by its own sign": lambda g, other, h: torch.where(g > 0, g, other * 2),
    "filled with one": lambda g, other, h: g.masked_fill(h > 0, 1),
    "padded with one": lambda g, other, h: F.pad(g, (1, 0), value=1)[:, :-1],
    "joined to the value": lambda g, other, h: torch.cat([g[:, :3], h[:, 3:]], 1),
    "written over": lambda g, other, h: g.slice_scatter(h[:, :2], 1, 0, 2),
    "softmax": lambda g, other, h: g.softmax(1),
    "normalised": lambda g, other, h: F.layer_norm(g, g.shape[1:]),
    "running product": lambda g, other, h: g.cumprod(1),
    "outer product": lambda g, other, h: (g[:, :, None] @ other[:, None]).sum(1),
    "activation at the gradient": lambda g, other, h: aten.gelu_backward(h, g),
    "biased product": lambda g, other, h: torch.addmm(h, g, torch.eye(8, dtype=g.dtype)),
    "rounded": lambda g, other, h: torch.div(g, 0.01, rounding_mode="floor"),
    "whole numbers": lambda g, other, h: (g * 100).long().to(g.dtype),
    "plus zeros plus one": lambda g, other, h: g + (torch.zeros_like(g) + 1),
    "only the value": lambda g, other, h: h * 1,
}


def with_backward(steps):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            found = gradient
            for step in steps:
                found = (LINEAR | OTHERS)[step](found, gradient, *ctx.saved_tensors)
            return found

    return Net(lambda self, x: self.head(Custom.apply(self.first(x)).tanh()).square().mean()).double()


def _random_backwards(mesh, seeds):
    counts = Counter()
    for seed in seeds:
        torch.manual_seed(seed)
        choices = random.Random(seed)
        steps = [
            choices.choice(list(OTHERS if choices.random() < 0.25 else LINEAR)) for _ in range(choices.randint(1, 3))
        ]
        model, x, scale = with_backward(steps), torch.randn(7, 8, dtype=torch.float64), choices.choice([0.25, -3.0])
        try:
            module = auto_parallel(copy.deepcopy(model), mesh, x, microbatches=3, time_limit=5)
        except ValueError as error:
            assert "not proportional" in str(error) and not set(steps) <= LINEAR.keys(), steps
            counts["refused"] += 1
            continue
        for each, given in ((module, x.chunk(2)[mesh.get_local_rank()]), (model, x)):
            (each(given) * scale).backward()
        assert_same(gradients(module), gradients(model), tolerance=1e-7, note=str(steps))
        counts["equal"] += 1
    return counts


@pytest.mark.parametrize(
    "seeds",
    [range(8), *(pytest.param(range(start, start + 100), marks=pytest.mark.sweep) for start in range(0, 300, 100))],
    ids=str,
)
def test_random_custom_backwards_equal_eager_or_raise(ranks, seeds, capsys):
    counts = ranks.run(_random_backwards, (2,), seeds, timeout=3600)[0]
    with capsys.disabled():
        print(f"\n{len(seeds)} custom backwards under microbatches: {dict(counts)}")
    assert counts["equal"]


@pytest.mark.parametrize("step", OTHERS)
def test_a_backward_that_is_not_linear_is_refused(step):
    with pytest.raises(ValueError, match="not proportional to the loss's gradient"):
        plan(with_backward([step]), torch.randn(6, 8, dtype=torch.float64), (2,), microbatches=3)


def _stepped_early(mesh, roles):
    model, x = Net(lambda self, x: self.head(self.first(x).tanh()).square().mean()), torch.ones(6, 8)
    module = auto_parallel(model, mesh, x, microbatches=3, roles=roles)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    module(x[:3]).backward()
    loss = module(x[:3])
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("roles", [None, ("pipeline",)], ids=str)
def test_a_step_between_forward_and_backward_raises_as_in_eager_mode(ranks, roles):
    ranks.run(_stepped_early, (2,), roles)
