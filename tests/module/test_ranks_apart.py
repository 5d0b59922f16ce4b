"""Ranks that disagree all raise, and can go on afterwards."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel, Plan, auto_parallel
from autoparallel.runtime.ranks import replicas
from autoparallel.runtime.ranks.replicas import FIRST_CALLS
from tests.module.telling import WIDTH, Net, Stories, X

case = Stories()


def rows(mesh):
    return X.chunk(2)[mesh.get_coordinate()[0]]


@case.quick
def a_replicated_number(mesh, last):
    m = auto_parallel(Net(lambda self, x, count: self.first(x).sum() / count), mesh, (X, torch.tensor(1)))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Input args\[1\] is 21 on rank 0 and 15 on rank 3"):
            m(rows(mesh), torch.tensor(15 if last else 21))
        for _ in range(FIRST_CALLS):
            m(rows(mesh), torch.tensor(36))
    with pytest.raises(ValueError, match=r"different models.*args\[1\] is 21 on rank 0 and 15 on rank 3"):
        m(rows(mesh), 15 if last else 21)


@case
def another_batch_on_the_axis_that_shares_one(mesh, last):
    m = auto_parallel(Net(), mesh, (X,))
    with pytest.raises(ValueError, match=r"Input args\[0\] differs between rank 2 and rank 3"):
        m(rows(mesh).flip(0) if last else rows(mesh))
    for _ in range(FIRST_CALLS + 1):
        m(rows(mesh) * (1 + 1e-7 * last)).sum().backward()
    # On a GPU they are compared once the step's work is queued.
    for device in (None, torch.device("cpu")):
        with mock.patch.object(replicas, "_accelerator_of", lambda tensors, device=device: device):
            with pytest.raises(ValueError, match=r"Input args\[0\] differs between rank 2 and rank 3"):
                m(rows(mesh).flip(0) if last else rows(mesh))
            with pytest.raises(ValueError, match="The gradient of output differs between rank 2 and rank 3"):
                (m(rows(mesh)) * (1 + last)).sum().backward()


@case
def an_attribute(mesh, last):
    m = auto_parallel(
        Net(lambda self, x: self.first(x) * self.t * self.gains, t=1, gains=torch.rand(WIDTH)), mesh, (X,)
    )
    m(rows(mesh))
    m.gains += last
    with pytest.raises(ValueError, match="The value of gains differs between rank 0 and rank 3"):
        m(rows(mesh))
    m.t = 1 + last
    with pytest.raises(ValueError, match="t is 1 on rank 0 and 2 on rank 3"):
        m(rows(mesh))


@case.quick
def the_module_called(mesh, last):
    one, other = (auto_parallel(Net(), mesh, (X,)) for _ in range(2))
    for pair in ((one, other), (one, copy.deepcopy(one))):
        with pytest.raises(RuntimeError, match="call different modules"):
            pair[last](rows(mesh))
    one(rows(mesh))


@case.quick
def the_outputs_differentiated(mesh, last):
    m = auto_parallel(Net(lambda self, x: (self.first(x).sum(), self.head(x).sum())), mesh, (X,))
    with pytest.raises(RuntimeError, match="backward from different outputs"):
        m(rows(mesh))[last].backward()
    with pytest.raises(RuntimeError, match="of different calls"):
        [m(rows(mesh))[0], m(rows(mesh))[0]][last].backward()
    with pytest.raises(ValueError, match=r"gradient of output\[0\] is 1.0 on rank 0 and 2.0 on rank 3"):
        (m(rows(mesh))[0] * (1 + last)).backward()
    assert m.first.weight.grad is None


@case
def a_skipped_backward(mesh, last):
    m = auto_parallel(Net(), mesh, (X,))
    y = m(rows(mesh))
    with pytest.raises(RuntimeError, match="one runs a backward while another calls the module"):
        m(rows(mesh)) if last else y.sum().backward()
    m(rows(mesh)).sum().backward()


@case
def a_submodule_swapped(mesh, last):
    m = auto_parallel(Net(), mesh, (X,))
    torch.manual_seed(dist.get_rank())
    m.head = nn.Linear(WIDTH, WIDTH)
    m(rows(mesh))
    torch.manual_seed(0)
    assert torch.equal(m.head.weight, nn.Linear(WIDTH, WIDTH).weight)
    m.head = nn.Identity() if last else m.head
    with pytest.raises(ValueError, match=r"different models: head\.weight is .* absent on rank 3"):
        m(rows(mesh))


def _with_last(mesh, case):
    case(mesh, dist.get_rank() == 3)


@pytest.mark.parametrize("case", case)
def test_every_rank_raises(ranks, case):
    ranks.run(_with_last, (2, 2), case, timeout=120)


def _edited(mesh, folder):
    path = folder / f"{dist.get_rank()}.json"
    with AutoParallel(Net(), lambda: X, mesh) as autop:
        autop.pin("first.weight", (Shard(0),))
        autop.add_input_constraints([(Replicate(),)])
        plan = autop.optimize_placement()
        for kind, name in (("parameters", "first.weight"), ("inputs", "args[0]"), ("outputs", "output")):
            plan.save(path)
            fields = json.loads(path.read_text())
            fields[kind][name]["placements"] = ["S1"]
            path.write_text(json.dumps(fields))
            with pytest.raises(
                ValueError, match=rf"contradicts itself: it lists the {kind[:-1]} .* as \(Shard\(1\),\)"
            ):
                autop.apply_placement(Plan.load(path))


def test_a_plan_file_that_contradicts_itself_is_refused(ranks, tmp_path):
    ranks.run(_edited, (2,), tmp_path)
