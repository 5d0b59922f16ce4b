"""A change to anything that forward read takes effect in the next call."""

import copy
import os
import random
import types
import warnings
from math import sqrt
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autoparallel import CaptureError, ForwardInputs, auto_parallel
from autoparallel.search.planner import Planner
from autoparallel.search.workload import Workload
from tests import models
from tests.module.telling import ROWS, WIDTH, Net, OnMesh, Stories, X, gradients, tell
from tests.parity import whole

story = Stories()
SETTINGS = {"gain": 1.0}


def counting(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, autospec=True, side_effect=original)


@story.quick
def an_attribute(t):
    m = t.module(Net(lambda self, x: self.first(x) / self.t, t=1.0))
    yield t.step(m)
    m.t = 4.0
    yield t.step(m)


@story.quick
def an_object_of_an_extensions_class(t):
    class Options(torch.distributed.ReduceOp):
        gain = 1.0

    options = Options(torch.distributed.ReduceOp.SUM)
    m = t.module(Net(lambda self, x: self.first(x) * options.gain))
    yield t.step(m)
    Options.gain = 3.0
    yield t.step(m)
    options.gain = 2.0
    yield t.step(m)


@story
def attributes_at_any_depth(t):
    class Deep(Net):
        power = 1

        @property
        def shift(self):
            return self.config.inner["shifts"][1]

    def body(self, x):
        return (self.first(x) * float(self.table[1]) * SETTINGS["gain"] + self.shift) ** type(self).power

    SETTINGS["gain"] = 1.0
    m = t.module(Deep(body, config=types.SimpleNamespace(inner={"shifts": [0, 1]}), table=np.ones(3)))
    yield t.step(m)
    m.config.inner["shifts"][1] = 2
    yield t.step(m)
    m.table[1] = 0.5
    yield t.step(m)
    SETTINGS["gain"] = 3.0
    yield t.step(m)
    type(m).power = 2
    yield t.step(m)


@story
def an_attribute_that_was_absent(t):
    m = t.module(Net(lambda self, x: self.first(x) * getattr(self.first, "gain", 1)))
    m.first.gain = 2
    yield t.step(m)
    del m.first.gain
    yield t.step(m)


@story
def dropout_turned_off(t):
    m = t.module(Net(lambda self, x: self.drop(self.first(x)), drop=nn.Dropout(0.5)))
    m.drop.p = 0.0
    yield t.step(m)


@story.quick
def submodules_swapped(t):
    m = t.module(Net())
    m.head = nn.Identity()
    yield t.step(m)
    m.head = nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3), nn.Softplus())
    optimizer = torch.optim.SGD(m.parameters(), 0.1)
    for _ in range(2):
        yield t.step(m, lambda: 0) | {"grad head.0.bias": None} | dict(m.named_buffers())
        optimizer.step()
    m.first = nn.Linear(WIDTH, WIDTH)
    yield {"y": t.step(m)["y"]}


@story
def ties_made_and_undone(t):
    m = t.module(Net())
    m.head.weight = m.first.weight
    yield t.step(m)
    m.head.weight = nn.Parameter(whole(m.first.weight).detach() * 2)
    yield t.step(m)
    m.head.bias = None
    yield t.step(m)


@story
def a_plain_tensor_is_an_input(t):
    m = t.module(Net(lambda self, x: self.first(x) * self.gains, gains=torch.ones(WIDTH)))
    with counting(Workload, "__init__") as captures:
        m.gains.mul_(2)
        yield t.step(m)
        m.gains = torch.arange(WIDTH).float()
        yield t.step(m)
    assert not captures.called


@story
def a_plain_tensor_whose_values_shaped_the_graph(t):
    uses = [
        lambda self, y: y * (2 if self.n - 1 else 1),
        lambda self, y: y * (self.n + 1).tolist(),
        lambda self, y: y[:, : self.n],
        lambda self, y: y * torch.tensor([self.n, 1]).sum(),
    ]
    for use in uses:
        m = t.module(Net(lambda self, x: self.use(self, self.first(x)), use=use, n=torch.tensor(1)))
        m.n.fill_(3)
        yield t.step(m)


@story
def nothing_changes_under_the_full_tracer(t):
    m = t.module(Net(lambda self, x: self.head.__call__(self.first(x).mul_(sqrt(2)))))
    with counting(Workload, "__init__") as captures:
        yield t.step(m)
    assert not captures.called


@story
def a_mask_that_was_proved_causal(t):
    def body(self, x):
        q = self.first(x).view(ROWS, 1, 4, 2)
        return F.scaled_dot_product_attention(q, q, q, self.mask).flatten(1)

    m = t.module(Net(body, mask=torch.ones(4, 4, dtype=torch.bool).tril()))
    yield t.step(m)
    m.mask.data[0, 3] = True  # this does not advance the tensor's version
    yield t.step(m)


@story.quick
def a_number_that_keeps_changing_becomes_an_input(t):
    m = t.module(Net(lambda self, x, shift=0: self.first(x).float() / self.t + shift, t=1.0))
    for step in range(8):
        m.t = 1.0 + step
        with counting(Workload, "__init__") as captures:
            yield t.step(m, shift=step)
        assert step < 4 or not captures.called


@story
def a_counter(t):
    def body(self, x):
        self.counts["n"] += 1
        return self.first(x) * self.counts["n"]

    m = t.module(Net(body, counts={"n": 0}))
    for _ in range(5):
        yield t.step(m) | m.counts


@story
def state_carried_between_calls(t):
    def body(self, x):
        hidden = self.first(x) + (0 if self.last is None else self.last.roll(1, 0))
        self.last = hidden.detach()
        return hidden

    m = t.module(Net(body, last=None))
    for _ in range(3):
        yield t.step(m)


@story
def numpy_and_python_draws(t):
    m = t.module(Net(lambda self, x: self.first(x) * np.random.beta(1, 1) + random.random()))
    for _ in range(3):
        yield t.step(m)
    yield {"numpy": np.random.random(), "python": random.random()}


@story
def other_keywords(t):
    def body(self, x, mask=None, gains=None, square=False):
        y = self.first(x) * (1 if mask is None else mask) * (1 if gains is None else gains)
        return y.square() if square else y

    m, mask, gains = t.module(Net(body)), X[:, :1].abs(), torch.arange(WIDTH).float()
    yield t.step(m, mask=t.given(mask), square=True)
    with counting(Workload, "__init__") as captures:
        yield t.step(m, square=True, mask=t.given(mask))
        yield t.step(m)
    assert not captures.called
    yield t.step(m, gains=gains)


@story
def what_is_inside_an_argument(t):
    def body(self, x, table=(1,), finish=torch.sin, names=()):
        return finish(self.first(x)) * float(table[0]) + len(names)

    m, table, finish, names = t.module(Net(body)), np.ones(2), nn.LeakyReLU(0.1), set()
    for change in (list, lambda: table.fill(3), lambda: setattr(finish, "negative_slope", 0.5), lambda: names.add("a")):
        change()
        yield t.step(m, table=table, finish=finish, names=names)


@story
def an_environment_variable(t):
    m = t.module(Net(lambda self, x: self.first(x) * float(os.getenv("GAIN_OF_A_TEST", "1"))))
    with mock.patch.dict(os.environ, GAIN_OF_A_TEST="2"):
        yield t.step(m)


@story
def a_module_that_is_no_submodule(t):
    teacher = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False))
    m = t.module(Net(lambda self, x: self.first(x) - teacher(x)))
    teacher[0].bias = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
    yield t.step(m)
    teacher.append(nn.Tanh())
    yield t.step(m)


@story
def a_hook_that_reads_the_parallel_module_itself(t):
    m = t.module(Net(gain=2.0))
    m.first.register_forward_hook(lambda _, args, output: output * m.gain + m.head.bias)
    yield t.step(m)
    with counting(Workload, "__init__") as captures:
        yield t.step(m)
    assert not captures.called
    m.gain = 3.0
    yield t.step(m)


@story
def a_functional_call(t):
    m = t.module(Net())
    y = torch.func.functional_call(m, {name: p * 2 for name, p in m.named_parameters()}, t.given(X))
    y.sum().backward()
    yield {"y": t.rows(y)} | gradients(m)


@story
def a_closure_over_the_model(t):
    model = Net()
    model.body = lambda self, x: model.head(model.first(x)) * (2 if model.training else 3)
    m = t.module(model)
    yield t.step(m)
    yield t.step(m.eval())


@story
def a_parametrization_added_later(t):
    m = t.module(Net())
    nn.utils.parametrize.register_parametrization(m.head, "weight", nn.Tanh())
    yield t.step(m)


@story
def a_copy_has_its_own_attributes(t):
    m = t.module(Net(lambda self, x: self.first(x) * self.gain, gain=1.0))
    other = copy.deepcopy(m)
    other.gain = 2.0
    yield t.step(other)
    yield t.step(m)


@story
def the_same_ops_need_no_solve(t):
    m = t.module(Net(lambda self, x: self.first(x) * self.gain, gain=2.0))
    with counting(Planner, "best") as solves:
        m.gain = 3.0
        yield t.step(m.eval())
    assert not solves.called


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


@pytest.mark.parametrize("story", [submodules_swapped, state_carried_between_calls, other_keywords, a_counter])
def test_follows_one_process_with_dtensors_on_two_axes(ranks, story):
    ranks.run(tell, (2, 2), story, local=False)


def adapters(t):
    from peft import LoraConfig, get_peft_model

    model, inputs = models.llama(num_hidden_layers=1)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    m = auto_parallel(model, t.mesh, inputs) if t.is_parallel else model
    batch = {name: t.given(ids) for name, ids in inputs.kwargs.items()}
    with m.disable_adapter(), torch.no_grad():
        yield t.rows(m(**batch).logits)
    output = m(**batch)
    output.loss.backward()
    yield {"logits": t.rows(output.logits)} | gradients(m)


def test_pefts_adapters_can_be_turned_off(ranks):
    ranks.run(tell, (2,), adapters)


def _warned(mesh):
    t, model = OnMesh(mesh, True, 0), Net(lambda self, x: self.first(x) * (2 if self.head.steps % 2 else 3))
    model.head.steps = 0
    m = t.module(model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for m.head.steps in range(7):
            t.step(m)
    return [str(warning.message) for warning in caught if "captured" in str(warning.message)]


def test_constant_recapturing_gets_one_warning_that_names_the_cause(ranks):
    for (message,) in ranks.run(_warned, (2,)):
        assert "because head.steps keeps changing" in message


def reseeds(self, x):
    torch.manual_seed(3)
    return self.first(x) * torch.rand(WIDTH)


REFUSED = {
    "draws from g, a torch.Generator": lambda self, x: self.first(x) * torch.rand(WIDTH, generator=self.g),
    "manual_seed": reseeds,
    "reads the .grad": lambda self, x: self.first(x) * (1 if self.first.bias.grad is None else 2),
    "the iterator scales": lambda self, x: self.first(x) * next(self.scales),
}


def _refused(mesh, message):
    with pytest.raises(CaptureError, match=message) as caught:
        auto_parallel(Net(REFUSED[message], g=torch.Generator(), scales=iter(range(9))), mesh, ForwardInputs((X,)))
    assert caught.value.__cause__ is None


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_followed_is_refused_by_name(ranks, message):
    ranks.run(_refused, (1,), message)


def _fresh_entropy(mesh):
    m = auto_parallel(Net(lambda self, x: self.first(x) * np.random.default_rng().random()), mesh, (X,))
    assert not torch.equal(m(X), m(X))


def test_a_generator_that_the_system_seeds_draws_in_every_step(ranks):
    ranks.run(_fresh_entropy, (1,))
