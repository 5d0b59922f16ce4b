"""A checkpoint gives back the optimizer's state and the model's extra state, whatever they hold."""

import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from autoparallel import full_state_dict, load_checkpoint, save_checkpoint
from tests.parity import assert_same, by_batch, whole
from tests.runtime.tools import parallel
from tests.stored.models import NOTES, Classifier, LocalMomentum, Noting, build


def start(mesh, kind, optimizer, seed=None):
    model, inputs = build(kind)
    module = parallel(model, inputs, mesh, seed)
    return module, optimizer(module.parameters())


def train(mesh, module, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        module(by_batch(build(Classifier)[1][0], mesh))[0].backward()
        optimizer.step()
    return full_state_dict(module, every_rank=True)


class LocalNorms(LocalMomentum):
    """Its state is Python numbers: one for each shard in a list, one in each group, and one of its own."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                norms = self.state[parameter].setdefault("norms", [])
                norms.append(float(parameter.grad.to_local().norm()))
                group["lr"] *= 1 - min(norms[-1], 0.1)
                self.state["count"] = self.state.get("count", 0) + 1
                parameter.to_local().sub_(parameter.grad.to_local() * group["lr"] / (sum(norms) + self.state["count"]))


class History(LocalMomentum):
    """It keeps DTensors inside a tuple, and a pending sum."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["past"] = (*state.get("past", ()), parameter.grad.clone())
                total, state["total"] = whole(state.get("total", torch.zeros(()))), parameter.grad.square().sum()
                parameter.sub_(sum(state["past"]), alpha=group["lr"] / (1 + float(total)))


def _save_and_go_on(mesh, folder, optimizer):
    run = start(mesh, Classifier, optimizer)
    train(mesh, *run)
    save_checkpoint(folder, 2, *run)
    return {name: value.tolist() for name, value in train(mesh, *run).items()}


def _resume(mesh, folder, optimizer, expected, seed=None):
    run = start(mesh, Classifier, optimizer, seed)
    load_checkpoint(folder, *run)
    assert_same(train(mesh, *run), {name: torch.tensor(value) for name, value in expected.items()})


def _refused_elsewhere(mesh, folder, optimizer):
    module, optimizer = start(mesh, Classifier, optimizer)
    before = full_state_dict(module, every_rank=True)
    with pytest.raises(ValueError, match=r"its own optimizer\..*only on a mesh of shape \(2,\)"):
        load_checkpoint(folder, module, optimizer)
    assert_same(full_state_dict(module, every_rank=True), before, tolerance=0)
    assert load_checkpoint(folder, module).step == 2


@pytest.mark.parametrize("optimizer", [LocalMomentum, LocalNorms])
def test_each_rank_gets_back_its_own_optimizer_state_and_another_mesh_is_refused(ranks, tmp_path, optimizer):
    expected = ranks.run(_save_and_go_on, (2,), tmp_path, optimizer)[0]
    ranks.run(_resume, (2,), tmp_path, optimizer, expected)
    ranks.run(_refused_elsewhere, (3,), tmp_path, optimizer)


@pytest.mark.quick
def test_dtensors_anywhere_in_an_optimizers_state_load_on_any_mesh(ranks, tmp_path):
    expected = ranks.run(_save_and_go_on, (2,), tmp_path, History)[0]
    ranks.run(_resume, (2,), tmp_path, History, expected)
    ranks.run(_resume, (3,), tmp_path, History, expected)


@dataclasses.dataclass
class Best:
    weight: torch.Tensor
    tags: set


def _save_notes(mesh, folder):
    module, _ = start(mesh, Noting, LocalMomentum)
    module.notes = NOTES | {"empty": {}, "version": None, 7: Best(module.embed.weight.detach() * 2, {"a", "b", "c"})}
    assert not isinstance(full_state_dict(module, every_rank=True)["_extra_state"][7].weight, DTensor)
    save_checkpoint(folder, 1, module)
    module.notes = {"seen": torch.arange(mesh.get_rank() + 1)}
    save_checkpoint(folder, 2, module)
    module.notes = None
    load_checkpoint(folder, module)
    assert module.notes["seen"].tolist() == list(range(mesh.get_rank() + 1))
    with pytest.raises(TypeError, match="holds a DTensor of which that rank has only a part"):
        save_checkpoint(folder, 3, module, extra={"average": module.state_dict()})
    module.register_buffer("own", torch.tensor(mesh.get_rank()))
    with pytest.raises(ValueError, match="own is 0 on rank 0 and 1 on rank 1"):
        save_checkpoint(folder, 3, module)


def _load_notes(mesh, folder):
    module, _ = start(mesh, Noting, LocalMomentum)
    with pytest.raises(ValueError, match=r"its own extra_state\._extra_state"):
        load_checkpoint(folder, module)
    with pytest.raises(ValueError, match="it also has _extra_state"):
        load_checkpoint(folder, start(mesh, Classifier, LocalMomentum)[0], step=1)
    load_checkpoint(folder, module, step=1)
    best = module.notes.pop(7)
    assert best.tags == {"a", "b", "c"} and torch.equal(whole(best.weight), 2 * whole(module.embed.weight))
    assert repr(module.notes) == repr({"version": None} | NOTES | {"empty": {}})


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_extra_state_loads_as_it_was_saved_whatever_the_fresh_model_has(ranks, tmp_path):
    ranks.run(_save_notes, (2,), tmp_path)
    ranks.run(_load_notes, (3,), tmp_path)
    expected, model = build(Noting)[0], Noting()
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "step-00000001")
    assert torch.equal(model.embed.weight, expected.embed.weight)
