"""The parallel module is an instance of the model's class."""

import copy
import gc
import importlib
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import autoparallel
from autoparallel import auto_parallel, full_state_dict, load_checkpoint, save_checkpoint
from tests.module.telling import WIDTH, Net, Stories, X, tell

story = Stories()


class Rich(nn.Linear):
    """Has what a view of its state would lack."""

    def __init__(self, device=None):
        super().__init__(WIDTH, WIDTH, device=device)
        self.epoch, self.weight.lr_scale = 0, 0.1

    def forward(self, x, *, gain: float = 1.0):
        return super().forward(x) * gain * self.weight.lr_scale

    @property
    def width(self):
        return self.weight.shape[1]

    def twice(self, x):
        return self(self(x))

    def get_extra_state(self):
        return {"epoch": self.epoch}

    def set_extra_state(self, state):
        self.epoch = state["epoch"]


@story.quick
def methods_properties_and_signature(t):
    m = t.module(Rich())
    assert isinstance(m, Rich) and type(m).__name__ == "Rich"
    yield {"width": m.width, "twice": t.rows(m.twice(t.given(X))), "scale": m.weight.lr_scale, "text": repr(m)}
    yield {"bound": inspect.signature(m.forward), "plain": inspect.signature(type(m).forward), "names": list(vars(m))}
    m.weight.lr_scale = 0.5
    yield t.step(m)
    assert not t.is_parallel or copy.deepcopy(m).weight.lr_scale == 0.5


@story
def indexing(t):
    m = t.module(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)))
    yield {"length": len(m), "last": m[-1].out_features, "front": t.rows(m[:2](t.given(X)))}
    m.append(nn.Sigmoid())
    yield t.step(m)


@story
def a_wrapped_forward_runs_once(t):
    m = t.module(Net())
    inner = m.forward
    m.forward = lambda x: inner(x) * 2
    yield t.step(m.eval())


@story
def a_class_with_its_own_call(t):
    class Called(Net):
        def __call__(self, x):
            return super().__call__(x) * 2

    yield t.step(t.module(Called()))


@story
def a_copy_with_its_optimizer(t):
    m = t.module(Net())
    other, optimizer = copy.deepcopy((m, torch.optim.SGD(m.parameters(), 0.1)))
    t.step(other)
    optimizer.step()
    yield t.step(other)
    yield t.step(m)


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


def _extra_state(mesh, folder):
    model = Rich()
    m, fresh = auto_parallel(model, mesh, (X,)), auto_parallel(Rich("meta"), mesh, (X,))
    m.epoch = 7
    assert m.state_dict()["_extra_state"] == full_state_dict(m, every_rank=True)["_extra_state"] == {"epoch": 7}
    save_checkpoint(folder, 1, m)
    load_checkpoint(folder, fresh)
    assert (fresh.epoch, model.epoch, fresh.weight.lr_scale) == (7, 0, 0.1)
    assert isinstance(fresh.weight, DTensor) and type(model.weight) is nn.Parameter
    with pytest.raises(TypeError, match="save_checkpoint"):
        pickle.dumps(m)


def test_extra_state_and_the_parameters_attributes_are_kept(ranks, tmp_path):
    ranks.run(_extra_state, (2,), tmp_path)


def _is_freed(mesh):
    m = auto_parallel(Net(), mesh, (X,))
    m(X).sum().backward()
    shard = weakref.ref(m.first.weight)
    gc.disable()
    try:
        del m
        return shard() is None
    finally:
        gc.enable()


def test_deleting_the_module_frees_its_shards_at_once(ranks):
    assert ranks.run(_is_freed, (1,)) == [True]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("api", "AutoParallel"),
        ("api", "auto_parallel"),
        ("collectives", "with_sharding_constraint"),
        ("compile", "autoparallel_backend"),
        ("input_validation", "ForwardInputs"),
    ],
)
def test_the_import_paths_of_the_existing_tool(path, name):
    assert getattr(importlib.import_module(f"autoparallel.{path}"), name) is getattr(autoparallel, name)
