"""Parameters, gradients and optimizer state stay on their stage, and are used as those of any parallel module are."""

import copy
import io
import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import Replicate, Shard

from autoparallel import Plan, auto_parallel, full_state_dict, load_checkpoint, plan, save_checkpoint
from autoparallel.cost.cluster import PRESETS
from autoparallel.microbatches.handover import HandOver
from autoparallel.microbatches.schedule import LoopSchedule
from compat.dtensor import OnStage
from tests.optimizers import make, require, uncompiled
from tests.parity import assert_same, by_batch, whole

P, SWEEP = "pipeline", pytest.mark.sweep


class Net(nn.Module):
    def __init__(self, is_tied=False, width=67):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.scale = nn.Parameter(torch.tensor(0.7))
        if is_tied:
            self.layers[-1].weight = self.layers[0].weight

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return (x * self.scale - 0.3).square().mean()


def pipelined(mesh, model, **options):
    roles = (P,) if mesh.ndim == 1 else ("fsdp", P)
    return auto_parallel(model, mesh, (torch.empty(12, 67),), microbatches=3, roles=roles, **options)


def batch(seed=0):
    return torch.randn(12, 67, generator=torch.Generator().manual_seed(seed))


def handed_over(monkeypatch, run):
    """Return the result of `run`, and the shapes that its schedule hands between stages around the loop."""
    schedules, start = [], LoopSchedule.__init__
    monkeypatch.setattr(LoopSchedule, "__init__", lambda self, placed: (start(self, placed), schedules.append(self))[0])
    result = run()
    phases = (*schedules[-1].prologues, *schedules[-1].epilogues)
    parcels = (
        parcel for x in phases for instr in x.instructions if isinstance(instr, HandOver) for parcel in instr.parcels
    )
    return result, {parcel.instr.inputs[0].value.shape for parcel in parcels}


def _held(mesh, is_tied):
    torch.manual_seed(0)
    model, stage = Net(is_tied), mesh.get_local_rank(mesh.ndim - 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        module, shapes = handed_over(monkeypatch, lambda: pipelined(mesh, model))
    is_apart = is_tied and module.layers[0].weight.placements != module.layers[3].bias.placements
    assert ((67, 67) in shapes) == is_apart and (67,) not in shapes
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4) for each in (module, model)]
    for seed in range(2):
        found = []
        for each, x, optimizer in zip(
            (module, model), (by_batch(batch(seed), mesh), batch(seed)), optimizers, strict=True
        ):
            optimizer.zero_grad()
            each(x).backward()
            norm = nn.utils.clip_grad_norm_(each.parameters(), 0.01, foreach=bool(seed))
            optimizer.step()
            found.append({"norm": norm, **dict(each.named_parameters())})
        assert_same(*found)
    assert_same(full_state_dict(module, every_rank=True), model.state_dict())
    homes = [each.placements[-1] for each in module.layers.parameters()]
    assert set(homes) == {OnStage(0), OnStage(1)} and module.scale.placements[-1] == Replicate()
    assert all(home != Shard(0) and Shard(0) not in [home] for home in homes)
    for parameter, home in zip(module.layers.parameters(), homes, strict=True):
        for tensor in (parameter, parameter.grad, optimizers[0].state[parameter]["exp_avg"]):
            assert bool(tensor.to_local().numel()) == (stage == home.stage)


@pytest.mark.parametrize(
    ("shape", "is_tied"),
    [pytest.param((2,), False, marks=pytest.mark.quick), ((2, 2), True), pytest.param((2,), True, marks=SWEEP)],
)
def test_only_a_tied_weight_leaves_its_stage(ranks, shape, is_tied):
    ranks.run(_held, shape, is_tied)


def _used(mesh, folder):
    model = Net(is_tied=True)
    torch.manual_seed(0)
    for layer in model.layers:
        layer.reset_parameters()
    with torch.device("meta"):
        module = pipelined(mesh, Net(is_tied=True))
    module.to_empty(device="cpu")
    torch.manual_seed(0)
    module.init_weights()
    with torch.no_grad():
        module.scale.fill_(0.7)
    assert_same(full_state_dict(module, every_rank=True), model.state_dict())
    assert_same(get_model_state_dict(module, options=StateDictOptions(full_state_dict=True)), model.state_dict())

    for broadcasts in (False, True):
        other, options = Net(is_tied=True), StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
        set_model_state_dict(module, copy.deepcopy(other.state_dict()), options=options)
        assert_same(module.state_dict(), other.state_dict())
    dcp.save(module.state_dict(), checkpoint_id=folder)
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert_same(model.state_dict(), other.state_dict())
    torch.save(module.state_dict(), file := io.BytesIO())
    module.init_weights()
    file.seek(0)
    module.load_state_dict(torch.load(file))
    assert_same(copy.deepcopy(module).state_dict(), other.state_dict())
    weight = module.layers[2].weight
    assert_same({"moved": weight.redistribute(placements=[Shard(1)] * mesh.ndim)}, {"moved": other.layers[2].weight})

    with torch.no_grad():  # another capture, which may be cut elsewhere
        assert_same({"loss": module(by_batch(batch(), mesh))}, {"loss": other(batch())})
    for each in (module, other):  # as Python, with gathered weights
        each.layers[1](batch()).sum().backward()
    assert_same(*({name: x.grad for name, x in each.layers[1].named_parameters()} for each in (module, other)))


@pytest.mark.quick
def test_they_are_initialised_loaded_and_gathered(ranks, tmp_path):
    ranks.run(_used, (2, 2), tmp_path, timeout=90)  # on all ranks, since torch's functions take the default group


@uncompiled
def _resumed(mesh, name, folder):
    """Takes a step in a pipeline, one without, and one in a pipeline again."""
    torch.manual_seed(0)
    model = Net()
    expected = make(name, model.parameters())
    for at in range(3):
        module = auto_parallel(Net(), mesh, (batch(),)) if at == 1 else pipelined(mesh, model if at == 0 else Net())
        optimizer = make(name, module.parameters())
        if at:
            load_checkpoint(folder, module, optimizer)
        module(by_batch(batch(at), mesh)).backward()
        for ours, theirs in zip(module.parameters(), model.parameters(), strict=True):
            theirs.grad = whole(ours.grad)
        optimizer.step()
        expected.step()
        save_checkpoint(folder, at, module, optimizer)
    assert_same(module.state_dict(), model.state_dict())


@SWEEP
@pytest.mark.parametrize("name", ["bnb", "muon", "adafactor", "adafactor hf"])
@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_small_optimizers_resume_under_another_plan(ranks, name, shape, tmp_path):
    require(name)
    ranks.run(_resumed, shape, name, tmp_path)


def planned(**options):
    with torch.device("meta"):
        job = Net(width=4096), (torch.empty(16, 4096),), (4,), replace(PRESETS["h100"], node_bandwidth=1e9)
    return plan(*job, microbatches=4, roles=(P,), **options)


def test_a_stage_holds_one_copy_of_its_weights_and_waits_for_none():
    own, shared = planned(), planned(pins={"*.weight": ("S0",)})
    homes = Counter(each.placements for name, each in own.parameters.items() if name.endswith("weight"))
    peak, nbytes = own.details["peak_nbytes"], 4 * 4096 * 4097 * max(homes.values())
    assert len(homes) > 1 and peak["gathered weights"] == 0
    assert (peak["parameters"], peak["optimizer"]) == (pytest.approx(nbytes, 1e-3), pytest.approx(2 * nbytes, 1e-3))
    assert own.step_time < shared.step_time / 10


def test_a_plan_with_a_parameter_on_no_stage_does_not_open(tmp_path):
    (found := planned()).save(path := tmp_path / "plan.json")
    assert Plan.load(path) == found
    fields = json.loads(path.read_text())
    for code in ("S0@4", "S1@0", "S0@", "S0@-1"):
        fields["parameters"]["layers.0.weight"]["placements"] = [code]
        path.write_text(json.dumps(fields))
        with pytest.raises(ValueError, match="cannot have the placements"):
            Plan.load(path)
