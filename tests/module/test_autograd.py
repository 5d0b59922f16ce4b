"""Autograd's rules hold around the parallel module: each use is right, or raises."""

import itertools

import pytest
import torch

from autoparallel import eager
from compat.capture.relations import _apart
from tests.module.telling import Net, OnMesh, Stories, X, gradients, tell
from tests.parity import whole
from tests.runtime.tools import parallel

story, refusal = Stories(), Stories()


def with_loss(self, x):
    logits = self.first(x)
    return (logits * 3).square().mean(), logits


def penalised(t, m):
    x = t.given(X).requires_grad_()
    y = m(x)
    (gradient,) = torch.autograd.grad(whole(y.sum()), x, create_graph=True)
    return whole(y.sum()) + whole(gradient.square().sum()), gradient


@story
def a_gradient_with_a_graph_that_nobody_uses(t):
    yield t.rows(penalised(t, t.module(Net()))[1])


@story
def a_penalty_in_the_models_own_python(t):
    m = t.module(Net())
    with eager(m) if t.is_parallel else torch.enable_grad():
        penalised(t, m)[0].backward()
    yield gradients(m)


@story
def the_same_tensor_twice(t):
    m = t.module(Net(lambda self, x: (self.first(x),) * 2 + (x,)))
    one, other, third = m(x := t.given(X))
    assert one is other and third is x
    one.mul_(2)
    whole(other.square().sum()).backward()
    yield {"y": t.rows(other)} | gradients(m)


@story
def equal_outputs_share_no_memory(t):
    def body(self, x):
        y = self.first(x)
        return y, torch.cat([y[:, :0], y], 1), y.clone(), x.clone()

    x = t.given(X)
    with torch.no_grad():
        outputs = t.module(Net(body))(x)
    for gain, output in enumerate(outputs, 2):
        output.mul_(gain)
    yield {at: t.rows(output) for at, output in zip("abcde", (*outputs, x), strict=True)}


@story
def parts_of_one_tensor_are_free(t):
    with torch.no_grad():
        mean, spread = t.module(Net(lambda self, x: self.first(x).chunk(2, 1)))(t.given(X))
    mean.mul_(2)
    yield {"mean": t.rows(mean), "spread": t.rows(spread * torch.ones_like(spread, requires_grad=True))}


@story
def a_loss_changed_in_place_beside_its_detached_copy(t):
    def body(self, x):
        loss, _ = with_loss(self, x)
        self.last = loss.detach()
        return loss

    m = t.module(Net(body))
    loss = m(t.given(X))
    loss /= 4
    loss.backward()
    yield {"last": m.last} | gradients(m)


@story
def retain_grad_on_a_last_output(t):
    y = t.module(Net())(t.given(X))
    y.retain_grad()
    whole(y.square().sum()).backward()
    yield t.rows(y.grad)


@story
def gradients_by_autograd_grad(t):
    m = t.module(Net(with_loss))
    loss, logits = m(t.given(X))
    yield torch.autograd.grad(whole(loss) + whole(logits.sum()), m.first.weight)[0]


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story, local):
    ranks.run(tell, (2,), story, local)


@refusal.quick
def a_second_derivative(t):
    m = t.module(Net())
    yield "no second derivative", penalised(t, m)[0].backward
    yield "no second derivative", lambda: torch.autograd.grad(penalised(t, m)[0], [m.head.weight], allow_unused=True)


@refusal.quick
def a_saved_output_changed(t):
    for t.seed in range(3):
        y = t.module(Net(lambda self, x: self.first(x).exp()))(t.given(X))
        y.sub_(0.5)
        yield "modified by an inplace operation", whole(y.sum()).backward


@refusal
def a_view_of_another_output_changed(t):
    def body(self, x):
        y = self.first(x)
        return y, y[:, :2], x.t()

    base, view, of_input = t.module(Net(body))(t.given(X))
    yield "OutputThatSharesMemory", lambda: view.mul_(2)
    yield "OutputThatSharesMemory", lambda: base.mul_(2)
    if not t.local:
        yield "shares memory", lambda: of_input.mul_(2)


@refusal.quick
def the_gradient_of_an_output_that_the_loss_came_from(t):
    m, message = t.module(Net(with_loss)), r"gradient of output\[1\] is asked for"
    loss, logits = m(t.given(X))
    logits.retain_grad()
    yield message, loss.backward
    loss, logits = m(t.given(X))
    yield message, lambda: torch.autograd.grad(loss, logits, allow_unused=True)
    loss, logits = m(t.given(X))
    yield message, lambda: torch.autograd.grad(whole(loss) + whole(logits.sum()), [logits, m.first.weight])
    loss, logits = m(t.given(X))
    logits.register_hook(lambda gradient: gradient * 0)
    logits = None
    yield message, loss.backward


@refusal
def an_attribute_that_backward_reads_changed(t):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner = owner
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -ctx.owner.strength, None

    m = t.module(Net(lambda self, x: Reverse.apply(self.first(x), self), strength=1.0))
    y = m(t.given(X))
    m.strength = 2.0
    yield "Backward reads strength", whole(y.sum()).backward


def _refuses(mesh, story, local):
    count = 0
    for message, action in story(OnMesh(mesh, local, 0)):
        with pytest.raises(RuntimeError, match=message):
            action()
        count += 1
    return count


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("story", refusal)
def test_raises(ranks, story, local):
    assert min(ranks.run(_refuses, (2,), story, local)) > 0


def test_views_count_as_apart_only_if_they_share_no_element():
    base = torch.arange(24).view(2, 3, 4)
    cuts = [slice(None), slice(1), slice(1, None), slice(None, None, 2), 1]
    views = [base[index] for index in itertools.product(cuts, repeat=3)]
    views += [base.as_strided((3, 2), (4, 1), start) for start in range(8)]
    apart = [(one, other) for one, other in itertools.combinations(views, 2) if _apart(one, other)]
    assert len(apart) > 300
    assert all(set(one.flatten().tolist()).isdisjoint(other.flatten().tolist()) for one, other in apart)


class TwoWays(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x.clone(), x * 2))
    backward = staticmethod(lambda ctx, first, second: first * second.exp())


def _one_of_two(mesh):
    model, x = Net(lambda self, x: TwoWays.apply(self.first(x))), torch.ones(4, 8)
    with pytest.raises(RuntimeError, match="not linear in the gradient of an output that gets none"):
        parallel(model, (x,), mesh)(x)[0].sum().backward()


def test_a_missing_gradient_is_not_taken_to_make_any_backward_zero(ranks):
    ranks.run(_one_of_two, (1,))


def _loss_beside_a_slice(self, x):
    hidden = self.first(x)
    return hidden.square().mean(), hidden.unbind(1)[0]


def _only_the_loss(mesh):
    model, x = Net(_loss_beside_a_slice), torch.linspace(-1, 1, 32).view(4, 8)
    module = parallel(model, (x,), mesh)
    for each in (module, model):
        each(x)[0].backward()
    torch.testing.assert_close(whole(module.first.weight.grad), model.first.weight.grad)


def test_the_zeros_that_autograd_fills_in_for_unused_results_count_as_zeros(ranks):
    ranks.run(_only_the_loss, (1,))
