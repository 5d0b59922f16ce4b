"""8-bit Adam, Adafactor and Muon train a parallel module, and resume under another plan."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

from autoparallel import auto_parallel, load_checkpoint, parallelize, save_checkpoint
from tests.optimizers import assert_same_optimizers, make, require, uncompiled
from tests.parity import by_batch


class Net(nn.Module):
    """On two ranks, a shard of `gate` has the shape of an 8-bit optimizer's table."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(64, 100), nn.Linear(100, 67), nn.Parameter(torch.randn(512))

    def forward(self, x):
        return (self.down(self.up(x).tanh()) * self.gate[:67]).square().mean()


def _options(name):
    return {"min_8bit_size": 512} if name == "bnb" else {}


def _train(module, optimizer, model, reference, mesh, steps, is_global):
    """The reference is given the module's own gradients, since their rounding errors would change some codes."""
    for step in steps:
        rows = torch.randn(6, 64, generator=torch.Generator().manual_seed(step))
        module.zero_grad()
        module(by_batch(rows, mesh) if is_global else rows.chunk(mesh.size())[mesh.get_local_rank()]).backward()
        model.zero_grad()
        model(rows).backward()
        for ours, theirs in zip(module.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
            theirs.grad = ours.grad.full_tensor()
        optimizer.step()
        reference.step()


@uncompiled
def _saves(mesh, name, folder):
    torch.manual_seed(0)
    model = Net()
    module = copy.deepcopy(model)
    optimizer, reference = (make(name, each.parameters(), **_options(name)) for each in (module, model))
    parallelize(module, mesh)  # after the optimizer was made
    _train(module, optimizer, model, reference, mesh, range(2), is_global=False)
    save_checkpoint(folder, 2, module, optimizer)
    assert_same_optimizers(name, optimizer, reference)
    if mesh.get_rank() == 0:
        torch.save((model.state_dict(), reference.state_dict()), folder / "reference.pt")


@uncompiled
def _resumes(mesh, name, folder):
    model, pins = Net(), {"up.weight": [Shard(1)], "down.weight": [Shard(1)]}
    module = auto_parallel(model, mesh, (torch.empty(6, 64),), pins=pins)
    optimizer, reference = (make(name, each.parameters(), **_options(name)) for each in (module, model))
    for each, state in zip((model, reference), torch.load(folder / "reference.pt"), strict=True):
        each.load_state_dict(state)
    assert load_checkpoint(folder, module, optimizer).step == 2
    _train(module, optimizer, model, reference, mesh, range(2, 4), is_global=True)
    assert_same_optimizers(name, optimizer, reference)


@pytest.mark.parametrize(
    "name",
    ["bnb", "torchao", "adafactor", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("muon", "adafactor hf"))],
)
def test_a_loop_equals_one_process_across_a_checkpoint_and_a_change_of_plan(ranks, tmp_path, name):
    require(name)
    ranks.run(_saves, (2,), name, tmp_path, timeout=90)
    ranks.run(_resumes, (3,), name, tmp_path, timeout=90)
