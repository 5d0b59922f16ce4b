"""The model's own Python, calls of submodules, and the user's module paths in traces and errors."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoparallel import auto_parallel, eager
from tests import models
from tests.module.telling import WIDTH, Net, OnMesh, Stories, X, gradients, tell
from tests.parity import assert_same, whole

story = Stories()


def in_python(t, m):
    return eager(m) if t.is_parallel else contextlib.nullcontext()


@story.quick
def a_step_in_python(t):
    calls = []

    def body(self, x):
        calls.append(type(x))
        return nn.functional.linear(self.first(x).tanh(), self.head.weight)

    m = t.module(Net(body))
    calls.clear()
    with in_python(t, m):
        yield t.step(m) | {"grad again": m.first.weight.grad, "calls": list(calls)}
    yield t.step(m)


@story.quick
def submodules_and_then_the_whole(t):
    m = t.module(Net())
    y = m(m.head(m.first(t.given(X))))
    whole(y.square().sum()).backward()
    yield {"y": t.rows(y)} | gradients(m)


@story
def a_reentrant_checkpoint(t):
    m = t.module(Net(lambda self, x: checkpoint(self.head, self.first(x), use_reentrant=True)))
    with in_python(t, m):
        y = m(t.given(X))
    whole(y.square().sum()).backward()
    yield gradients(m)


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story, local):
    if story is submodules_and_then_the_whole and not local:
        story = submodules
    ranks.run(tell, (2, 2), story, local)


def submodules(t):
    m = t.module(Net())
    y = m.head(m.first(t.given(X)))
    whole(y.square().sum()).backward()
    yield {"y": y} | gradients(m)


def a_method_that_reads_a_parameter(t):
    class Encoder(Net):
        def encode(self, x):
            return self.first(x) + self.head.bias

    m = t.module(Encoder())
    with in_python(t, m):
        y = m.encode(t.given(X))
    y.square().sum().backward()
    yield {"y": t.rows(y)} | gradients(m)


def test_a_method_may_read_a_parameter(ranks):
    ranks.run(tell, (2, 2), a_method_that_reads_a_parameter)


def _generates(mesh):
    torch.manual_seed(0)
    model, inputs = models.llama(num_hidden_layers=1)
    m, rank = auto_parallel(model, mesh, inputs).eval(), dist.get_rank()
    prompt, options = inputs.kwargs["input_ids"][rank : rank + 1, : 3 + rank], {"max_new_tokens": 2 + 2 * rank}
    assert torch.equal(m.generate(prompt, **options), model.eval().generate(prompt, **options))


def test_generate_with_another_prompt_and_length_on_each_rank(ranks):
    ranks.run(_generates, (2,))


def _branches(mesh):
    torch.manual_seed(0)
    model = Net()
    m, name = auto_parallel(model, mesh, (X,)), ("first", "head")[dist.get_rank()]
    with torch.no_grad():
        assert torch.equal(getattr(m, name)(X), getattr(model, name)(X))
    getattr(m, name)(X).square().mean().backward()
    ((model.first(X).square().mean() + model.head(X).square().mean()) / 2).backward()
    assert_same(gradients(m), gradients(model))


def test_ranks_may_call_different_submodules(ranks):
    ranks.run(_branches, (2,))


def _statistics(mesh):
    model = Net(head=nn.BatchNorm1d(WIDTH))
    reference, local, dtensors = copy.deepcopy(model), OnMesh(mesh, True, 0), OnMesh(mesh, False, 0)
    m = local.module(model)
    with pytest.raises(RuntimeError, match="changed a buffer differently"):
        m.head(local.given(X))
    torch.testing.assert_close(whole(m.head(dtensors.given(X))), reference.head(X))
    torch.testing.assert_close([whole(buffer) for buffer in m.buffers()], list(reference.buffers()))


def test_buffers_advance_alike_on_every_rank_or_not_at_all(ranks):
    ranks.run(_statistics, (2,))


def _dropout(mesh):
    t = OnMesh(mesh, False, 0)
    m = t.module(Net(head=nn.Dropout()))
    torch.manual_seed(dist.get_rank())
    with eager(m):
        return m(t.given(X)).to_local().tolist()


def test_replicas_draw_the_same_mask(ranks):
    first, second = ranks.run(_dropout, (2,))
    assert first == second


def _profiled(mesh):
    m = auto_parallel(nn.Sequential(Net(), nn.Tanh()), mesh, (X,))
    with torch.profiler.profile() as profile:
        m(X).sum().backward()
    parents = {event.cpu_parent.name for event in profile.events() if event.name in ("aten::addmm", "aten::mm")}
    assert parents == {"0.first", "0.head", "0.first (backward)", "0.head (backward)"}


def test_a_profile_has_the_users_module_paths(ranks):
    ranks.run(_profiled, (1,))


def _fails_inside(mesh):
    m = auto_parallel(Net(first=nn.Embedding(5, WIDTH)), mesh, (torch.zeros(4, dtype=torch.long),))
    for around in (contextlib.nullcontext(), torch.profiler.profile()):
        with around, pytest.raises(IndexError, match=r"out of range.*\nIn first, at .*telling\.py:\d+"):
            m(torch.full((4,), 9))


def test_an_error_inside_a_step_names_the_module(ranks):
    ranks.run(_fails_inside, (1,))
