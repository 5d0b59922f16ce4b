"""`no_sync` saves reductions, and changes no gradient."""

import contextlib
from dataclasses import replace

import pytest
import torch

from autoparallel import AutoParallel
from tests import models
from tests.module.telling import Net, X, gradients, tell
from tests.parity import assert_same, whole
from tests.runtime.tools import parallel


def waiting(module):
    return getattr(module, "no_sync", contextlib.nullcontext)()


def accumulates(t):
    m = t.module(Net(lambda self, x, both=True: self.head(self.first(x).tanh()) if both else self.first(x)))

    def loss(gain, **kwargs):
        return whole(m(t.given(X * gain), **kwargs).square().sum())

    for last in ({}, {"both": False}):  # which leaves the head's gradient to be reduced by itself
        with waiting(m):
            loss(1).backward()
            (loss(2) + loss(3)).backward()
        yield {"asked": torch.autograd.grad(loss(4), m.first.weight)[0]} if last else {}
        loss(5, **last).backward()
        yield gradients(m)
        assert not t.is_parallel or all(p.grad.placements == p.placements for p in m.parameters())
    m.zero_grad()
    with waiting(m):
        loss(6).backward()
    m.first.zero_grad()
    m.head.weight.register_hook(lambda gradient: gradient * 2)
    loss(7).backward()
    yield gradients(m)


@pytest.mark.parametrize(("shape", "seed"), [pytest.param((2,), None, marks=pytest.mark.quick), ((2, 2), 1), ((4,), 1)])
def test_the_gradients_are_the_accumulated_ones(ranks, shape, seed):
    ranks.run(tell, shape, accumulates, True, seed)


def _collectives(mesh, has_room):
    torch.manual_seed(0)
    model, inputs = models.gpt2(n_layer=3, use_cache=False)
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.pin("*", ("S0",))
        for name in ("wte", "c_attn", "c_proj", "c_fc", "lm_head"):
            autop.pin(name, ("S0",))
        plan = autop.optimize_placement()
        tight = plan.peak_memory + sum(each.nbytes for each in model.parameters()) * 3 // 4  # room for reduced ones
        module = autop.apply_placement(plan if has_room else replace(plan, memory_budget=tight))
    rows = {name: ids.chunk(2)[mesh.get_local_rank()] for name, ids in inputs.kwargs.items()}
    counts = []
    for context in (module.no_sync, module.no_sync, contextlib.nullcontext):
        loss = module(**rows).loss
        with context(), torch.profiler.profile() as profile:
            loss.backward()
        counts.append(sum(event.name.startswith("_c10d_functional::all") for event in profile.events()))
        model(**inputs.kwargs).loss.backward()
    assert_same(gradients(module), gradients(model))
    return counts


def test_reductions_are_skipped_only_where_the_budget_has_room(ranks):
    roomy, tight = (ranks.run(_collectives, (2,), has_room)[0] for has_room in (True, False))
    assert roomy[0] == roomy[1] < roomy[2] == tight[0] == tight[2]


def _one_rank_waits(mesh):
    module = parallel(Net(), (X,), mesh)
    context = module.no_sync() if mesh.get_local_rank() else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match="out of step"), context:
        module(X[:2]).sum().backward()


def test_every_rank_must_wait_alike(ranks):
    ranks.run(_one_rank_waits, (2,))
