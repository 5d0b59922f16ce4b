"""Tell one story to a model in one process and to its parallel module, and compare all that the story yields."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.parity import assert_same, by_batch, whole
from tests.runtime.tools import parallel

ROWS, WIDTH = 4, 8
X = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """`body(self, x)` is its forward, and the keywords are its attributes."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.body = body or (lambda self, x: self.head(self.first(x).tanh()))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.body(self, x, *args, **kwargs)


class Alone:
    """The reference."""

    is_parallel = False

    def module(self, model, *sample):
        return model

    def given(self, x):
        return x.clone()

    def rows(self, y):
        return y

    def step(self, module, extra=lambda: 0, x=X, **kwargs):
        """The output and the gradients, after a backward from the output and from `extra()`."""
        module.zero_grad()
        y = module(self.given(x), **kwargs)
        (whole(y.square().sum()) + whole(extra())).backward()
        return {"y": self.rows(y)} | gradients(module)


class OnMesh(Alone):
    is_parallel = True

    def __init__(self, mesh, local, seed):
        self.mesh, self.local, self.seed = mesh, local, seed

    def module(self, model, *sample):
        return parallel(model, sample or (X,), self.mesh, self.seed)

    def given(self, x):
        return by_batch(x, self.mesh).to_local().detach() if self.local else by_batch(x, self.mesh)

    def rows(self, y):
        """The whole of an output that is split by batch."""
        if self.local:
            y = DTensor.from_local(y.detach(), self.mesh, [Shard(0)] + [Replicate()] * (self.mesh.ndim - 1))
        return whole(y)


def gradients(module):
    return {f"grad {name}": parameter.grad for name, parameter in module.named_parameters()}


def seed_all():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def _heard(story, teller):
    seed_all()
    for told in story(teller):
        told = told if isinstance(told, dict) else {"value": told}
        yield {k: whole(v).detach().clone() if torch.is_tensor(v) else v for k, v in told.items()} | {
            "": torch.ones(())
        }


def tell(mesh, story, local=True, seed=0):
    expected, actual = list(_heard(story, Alone())), list(_heard(story, OnMesh(mesh, local, seed)))
    assert len(actual) == len(expected) > 0
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_same(ours, theirs, note=f"yield {at}")


class Stories(list):
    """Decorates the stories of one test."""

    def __call__(self, story):
        self.append(story)
        return story

    def quick(self, story):
        self.append(pytest.param(story, marks=pytest.mark.quick))
        return story

    def sweep(self, story):
        self.append(pytest.param(story, marks=pytest.mark.sweep))
        return story
