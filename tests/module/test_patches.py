"""A method that is set on an instance runs on the parallel module's weights, however it holds the model."""

import copy
import functools
import types
import weakref

import pytest
import torch
from torch import nn

from autoparallel import auto_parallel, eager
from tests import models
from tests.module.telling import WIDTH, Net, OnMesh, Stories, X, tell
from tests.parity import whole

patch, story = Stories(), Stories()
HELD = {}  # stands for a script's globals


@patch
def a_method_with_a_closure(model):
    inner = model.forward
    model.forward = types.MethodType(lambda self, x: inner(x) * 2, model)


@patch
def a_partial_with_a_closure(model):
    inner = model.forward
    model.forward = functools.update_wrapper(functools.partial(lambda gain, x: inner(x) * gain, 2), inner)


@patch
def a_keyword_default(model):
    model.forward = lambda x, *, inner=model.forward: inner(x) * 2


@patch
def a_function_that_reads_its_wrapped(model):
    @functools.wraps(model.head.forward)
    def forward(x):
        return forward.__wrapped__(x) * 2

    model.head.forward = forward


@patch
def a_decorated_method(model):
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    a_method_with_a_closure(model)


@patch
def a_weak_reference(model):
    model.head.parent, first = weakref.ref(model), weakref.proxy(model.first)
    model.head.forward = types.MethodType(lambda self, x: self.parent().first(first(x)) * self.bias, model.head)


@patch
def a_method_of_a_container(model):
    model.head.forward = types.MethodType(lambda self, x: x * self.bias * self.lookup("gain"), model.head)
    model.head.lookup = vars(model).get


@patch
def an_object_in_a_closure(model):
    owner = types.SimpleNamespace(parts={"inner": [model.forward]})
    model.forward = lambda x: owner.parts["inner"][0](x) * 2


@patch
def a_global(model):
    HELD["inner"] = model.forward
    model.forward = lambda x: HELD["inner"](x) * 2


@patch
def a_class_that_holds_its_instance(model):
    model.__class__ = type("Patched", (Net,), {"forward": lambda self, x: model.body(model, x) * 2})


@patch
def accelerates_hook(model):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return output * 2

    a_method_with_a_closure(model)
    for module in (model, model.head):
        add_hook_to_module(module, Doubling())


def gated():
    return Net(lambda self, x: self.head(self.first(x).tanh()) * (self.gain if self.training else 3), gain=1.0)


def _changed_after(patch, t):
    model = gated()
    patch(model)
    m = t.module(model)
    yield t.step(m)
    torch.optim.SGD(m.parameters(), 0.1).step()
    m.gain = 2.0
    with torch.no_grad():
        yield t.rows(m(t.given(X)))
        yield t.rows(m.eval()(t.given(X)))
        with eager(m) if t.is_parallel else torch.no_grad():
            y = m.train()(t.given(X))
    yield t.rows(y)
    yield t.step(m)
    assert not t.is_parallel or (model.gain == 1.0 and all(each.grad is None for each in model.parameters()))


@pytest.mark.parametrize("patch", patch)
def test_a_patch_from_before_follows_the_copy(ranks, patch):
    ranks.run(tell, (2,), functools.partial(_changed_after, patch))


def averaging():
    return Net(lambda self, x: self.first(x).square().mean())


@story
def another_method_runs_the_plan(t):
    model = averaging()
    model.loss, model.again = types.MethodType(lambda self, x: self(x), model), lambda x: model(x)
    m = t.module(model)
    yield {"loss": m.loss(t.given(X)), "again": m.again(t.given(X))}


@story
def a_wrapped_train_acts_on_the_copy(t):
    model = gated()
    HELD["train"] = model.train
    model.train = lambda mode=True: HELD["train"](mode)
    m = t.module(model)
    m.eval()
    yield t.step(m) | {"training": m.training}


@story.quick
def a_later_forward_that_replaces_the_models_is_captured(t):
    m = t.module(averaging())
    before = m.forward
    m.forward = types.MethodType(lambda self, x: (x @ self.head.weight).square().mean(), m)
    yield m(t.given(X))
    yield copy.deepcopy(m)(t.given(X))
    m.forward = before
    yield m(t.given(X))


@story
def accelerates_hook_is_removed_and_added_later(t):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    model = averaging()
    accelerates_hook(model)
    m = t.module(model)
    yield remove_hook_from_module(m, recurse=True)(t.given(X))
    yield add_hook_to_module(m, ModelHook())(t.given(X))


class Generating(Net):
    def generate(self, x):
        while x.norm() > 1e9 or not hasattr(x, "done"):
            x = self(x)
            x.done = True
        return x


@story
def generate_goes_through_the_patches(t):
    model = Generating()
    first = model.generate
    model.generate = lambda x: first(x) + 1
    m = t.module(model)
    second, inner = m.generate, m.forward
    m.generate, m.forward = lambda x: second(x) * 2, lambda x: inner(x).cos()
    m.register_forward_hook(lambda module, args, output: output - 3)
    with torch.no_grad():
        y = m.generate(t.given(X))
    yield t.rows(y)


@story
def a_copy_of_the_module_keeps_a_later_wrapper(t):
    m = t.module(Net())
    inner = m.forward.__func__
    m.forward = types.MethodType(lambda self, x: inner(self, x) * 2, m)
    yield t.step(copy.deepcopy(m))


@story.quick
def trls_patch_with_adapters(t):
    from peft import LoraConfig, get_peft_model

    model, inputs = models.llama(num_hidden_layers=1)
    inner = model.forward
    model.forward = types.MethodType(functools.wraps(inner.__func__)(lambda self, *a, **k: inner(*a, **k)), model)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    m, ids = auto_parallel(model, t.mesh, inputs) if t.is_parallel else model, t.given(inputs.kwargs["input_ids"])
    with m.disable_adapter():
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        logits = m.generate(ids, attention_mask=torch.ones_like(ids), **options).logits[0]
    yield t.rows(logits)


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


def _initialises_the_copy(mesh):
    model = Net()
    HELD["model"], before = model, model.first.weight.clone()
    model.init_weights = lambda: nn.init.ones_(HELD["model"].first.weight)
    m = auto_parallel(model, mesh, (X,))
    m.init_weights()
    assert whole(m.first.weight).eq(1).all() and torch.equal(model.first.weight, before)


def test_a_patched_init_weights_initialises_the_copy(ranks):
    ranks.run(_initialises_the_copy, (2,))


def _holds_a_parameter(mesh):
    model = Net(lambda self, x: self.first(x) * HELD["bias"])
    HELD["bias"], t = model.head.bias, OnMesh(mesh, True, 0)
    m = t.module(model)
    assert t.step(m)["grad head.bias"].shape == (WIDTH,) and model.head.bias.grad is None
    with pytest.raises(ValueError, match=r"reaches head\.bias of the original"), torch.no_grad():
        m(X)
    with pytest.raises(ValueError, match=r"reaches head\.bias of the original"), eager(m):
        m(X)


def test_a_parameter_in_a_global_trains_but_its_originals_values_are_never_used(ranks):
    ranks.run(_holds_a_parameter, (1,))
