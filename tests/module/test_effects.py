"""What forward writes is written in every step, and hooks of every kind fire."""

import logging
import math

import pytest
import torch
from torch import nn

from autoparallel import auto_parallel
from tests.module.telling import WIDTH, Net, OnMesh, Stories, X, gradients, tell
from tests.parity import whole

story = Stories()


class Router(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.aux, self.history = 0.0, []

    def forward(self, x):
        hidden = super().forward(x)
        self.aux = hidden.square().mean()
        self.history.append(hidden.detach())
        return hidden


@story.quick
def a_side_output(t):
    m = t.module(Net(first=Router()))
    assert m.first.aux == 0.0 and not m.first.history
    for x in (X, 2 * X):
        yield t.step(m, lambda: 5 * m.first.aux, x) | {"aux": m.first.aux, "last": t.rows(m.first.history[-1])}
    yield t.step(m) | {"calls": len(m.first.history)}


@story
def a_list_of_losses_that_forward_clears(t):
    def body(self, x):
        self.losses.clear()
        for layer in (self.first, self.head):
            x = layer(x)
            self.losses.append(x.abs().mean())
        return x

    m = t.module(Net(body, losses=[]))
    for _ in range(2):
        yield t.step(m, lambda: sum(m.losses))


@story.quick
def an_observing_hook_on_the_original(t):
    model, seen = Net(), []
    model.first.register_forward_hook(lambda module, args, output: seen.append(output))
    m = t.module(model)
    assert not seen
    for _ in range(2):
        yield t.step(m, lambda: seen[-1].sin().sum()) | {"count": len(seen), "seen": t.rows(seen[-1])}


@story
def a_recorder_object(t):
    class Recorder:
        def __init__(self):
            self.by_name = {}

        def hook(self, module, args, output):
            self.by_name[type(module).__name__] = output.detach().mean()

    model, recorder = Net(), Recorder()
    model.head.register_forward_hook(recorder.hook)
    m = t.module(model)
    for x in (X, -X):
        yield t.step(m, x=x) | recorder.by_name


@story.quick
def later_hooks(t):
    m = t.module(Net())
    doubling = m.head.register_forward_hook(lambda _, i, o: o * 2)
    yield t.step(m)
    m.first.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    doubling.remove()
    yield t.step(m)


@story
def hooks_of_the_root_keep_their_order(t):
    model = Net()
    model.register_forward_pre_hook(lambda _, args: args[0] + 1)
    m = t.module(model)
    m.register_forward_pre_hook(lambda _, args: args[0] * 3)
    m.register_forward_hook(lambda _, args, output: output.sin())
    yield t.step(m)


@story
def a_global_hook(t):
    m = t.module(Net())
    with nn.modules.module.register_module_forward_hook(lambda _, args, output: output + 1):
        yield t.step(m)
    yield t.step(m)


@story.quick
def a_hook_that_needs_real_values(t):
    m, log = t.module(Net()), []

    def note(module, args, output):
        if output.abs().max() > 0:
            log.append(round(output.norm().item() * module.weight.norm().item(), 3))

    m.head.register_forward_hook(note)
    for x in (X, 2 * X):
        yield t.step(m, x=x) | {"log": torch.tensor(log)}


@story
def backward_hooks(t):
    m, seen, norms = t.module(Net()), [], []
    m.head.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    m.head.register_full_backward_hook(lambda _, inputs, outputs: norms.append(inputs[0].norm().item()))
    m.first.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))
    for _ in range(2):
        yield t.step(m) | {"seen": t.rows(seen[-1]), "norms": torch.tensor(norms)}


@story
def a_tensor_hook_in_forward(t):
    def body(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda gradient: setattr(self, "gradient", gradient))
        return self.head(hidden)

    m = t.module(Net(body))
    yield t.step(m) | {"kept": t.rows(m.gradient)}


@story.quick
def parameter_hooks(t):
    model, mask, calls = Net(), torch.eye(WIDTH), []
    model.first.weight.register_hook(lambda gradient: gradient * 0)
    model.head.weight.register_hook(lambda gradient: gradient * mask)
    model.head.bias.register_post_accumulate_grad_hook(lambda parameter: calls.append(parameter.shape))
    m = t.module(model)
    yield t.step(m.eval())
    m.first.bias.register_hook(lambda gradient: gradient * 2)
    yield t.step(m.to("cpu").train()) | {"calls": len(calls)}


@story.quick
def parameter_hooks_under_saved_tensor_hooks(t):
    model = Net()
    model.head.weight.register_hook(lambda gradient: gradient * torch.eye(WIDTH))
    m, x = t.module(model), t.given(X).requires_grad_()
    x.register_hook(lambda gradient: gradient * 3)
    for _ in range(2):
        with torch.autograd.graph.save_on_cpu():
            y = m(x)
        whole(y.square().sum()).backward()
        yield gradients(m) | {"x": t.rows(x.grad)}


@story
def a_hook_that_removes_itself(t):
    def once(module, args, output):
        handle.remove()
        return output * 2

    m = t.module(Net())
    handle = m.first.register_forward_hook(once)
    for _ in range(2):
        yield t.step(m)


@story
def forward_freezes_a_layer(t):
    def body(self, x):
        if self.is_new:
            self.is_new = False
            self.first.eval().requires_grad_(False)
        return self.head(self.first(x))

    m = t.module(Net(body, is_new=True))
    for _ in range(2):
        yield t.step(m) | {"training": m.first.training}


@story
def a_buffer_that_is_handed_out(t):
    def body(self, x):
        self.count.add_(1)
        self.last, self.total = self.total, self.total + 1
        return self.first(x), self.count

    model = Net(body)
    model.register_buffer("count", torch.zeros(2))
    model.register_buffer("total", torch.zeros(2))
    m = t.module(model)
    _, count = m(t.given(X))
    m(t.given(X))
    yield {"count": count, "last": m.last, "total": m.total}


@story
def a_hook_that_reads_a_gradient(t):
    m, seen = t.module(Net()), []
    t.step(m)
    m.head.register_forward_hook(lambda module, args, output: seen.append(module.weight.grad))
    m(t.given(X))
    yield seen[0]


@story
def hooks_of_parameters_that_get_no_gradient(t):
    m = t.module(Net(lambda self, x: (self.first(x), self.head(x)), unused=nn.Linear(2, 2)))
    for parameter in m.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)
    m(t.given(X))[0].sum().backward()
    yield gradients(m)


@story
def pruning_and_weight_norm(t):
    from torch.nn.utils import prune

    model = Net()
    prune.l1_unstructured(model.first, "weight", 0.5)
    nn.utils.weight_norm(model.head)
    m = t.module(model)
    yield t.step(m)
    yield t.step(m.eval())


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


@pytest.mark.parametrize(
    "story", [a_side_output, an_observing_hook_on_the_original, a_hook_that_needs_real_values, backward_hooks]
)
def test_follows_one_process_with_dtensors_on_two_axes(ranks, story):
    ranks.run(tell, (2, 2), story, local=False)


def _nan_check(mesh):
    def check(module, args, output):
        if not output.isfinite().all():
            raise FloatingPointError("head is not finite")

    t = OnMesh(mesh, True, 0)
    m = t.module(Net())
    m.head.register_forward_hook(check)
    t.step(m)
    with pytest.raises(FloatingPointError, match="head is not finite"):
        t.step(m, x=torch.cat([X[:3], X[3:] * math.nan]))
    assert whole(t.step(m)["y"]).isfinite().all()


def test_a_hook_that_raises_on_real_values_does_so_on_every_rank(ranks):
    ranks.run(_nan_check, (2,))


def _too_late(mesh):
    def rescale(module, args, output):
        m.gain = output.abs().max().item()

    m = auto_parallel(Net(lambda self, x: self.first(x) * self.gain, gain=1.0), mesh, (X,))
    with (
        m.first.register_forward_hook(lambda _, args, output: output * 2 if output.sum() > -1e9 else None),
        pytest.raises(RuntimeError, match="forward hook 0 of first returns a value"),
    ):
        m(X)
    with m.first.register_forward_hook(rescale):
        torch.testing.assert_close(m(X), m.first(X) * m.first(X).abs().max())


def test_a_hook_that_shapes_the_step_from_real_values_is_right_or_raises(ranks):
    ranks.run(_too_late, (1,))


def _logged_before_a_refusal(mesh):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(handler)
    try:
        with pytest.raises(RuntimeError, match="Could not capture"):
            auto_parallel(Net(lambda self, x: self.first(x[:, :3])), mesh, (X,))
    finally:
        logger.removeHandler(handler)
    return len(records)


def test_a_refusal_is_one_message(ranks):
    assert ranks.run(_logged_before_a_refusal, (1,)) == [0]
