"""The keywords of `parallelize`, its plans, and its errors."""

import contextlib
import copy
import datetime
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

import autoparallel
from autoparallel import CaptureError, Plan, auto_parallel, capture_joint, parallelize, plan_of
from autoparallel.cost.cluster import resolve_cluster
from autoparallel.microbatches.configs import MicrobatchConfigs
from autoparallel.runtime.regions import plans
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.search.fastest import View
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.workload import Workload
from tests.in_place import stock
from tests.in_place.test_loops import GRAPH, KINDS, PYTHON, REGIONS, WIDTH, Net
from tests.in_place.tools import call, check_as_ddp, pair, planned_calls, train_both
from tests.module.telling import Stories
from tests.paths import ROOT
from tests.ranks import Ranks

case = Stories()


def rows():
    return (torch.randn(3 + dist.get_rank(), WIDTH),)


@case.quick
def parameters_keep_their_identity_and_placements(mesh, folder):
    model = parallelize(Net(REGIONS), mesh)
    before = [(each, each.placements) for each in model.parameters()]
    assert all(isinstance(each, DTensor) and each.device_mesh == mesh for each, _ in before)
    assert "Nothing is planned yet" in str(plan_of(model))
    for count in (1, 50):
        model(torch.randn(count, WIDTH)).sum().backward()
    assert all(x is y and x.placements == was for x, (y, was) in zip(model.parameters(), before, strict=True))
    assert type(model) is Net
    with pytest.raises(ValueError, match="already a DTensor"):
        parallelize(model, mesh)


@case
def a_plan_is_stored_and_taken_back(mesh, folder):
    for kind in KINDS:
        model = check_as_ddp(mesh, lambda kind=kind: Net(kind), rows, 1, pins={"head.weight": (Shard(-1),)})
        plan_of(model).save(path := folder / f"{dist.get_rank()}.json")
        assert Plan.load(path) == plan_of(model)
        with mock.patch.object(plans, "solve", side_effect=AssertionError("it plans again")):
            again = check_as_ddp(mesh, lambda kind=kind: Net(kind), rows, 1, plan=path)
        assert again.head.weight.placements == (Shard(1),)
        assert plan_of(again).digest() == plan_of(model).digest()
    with pytest.raises(ValueError, match="The plan is for another model"):
        parallelize(nn.Linear(2, 2), mesh, plan=path)


@case
def a_plan_for_the_whole_batch_gives_its_placements(mesh, folder):
    plan = autoparallel.plan(Net(GRAPH), torch.zeros(8, WIDTH), (2,), "cpu", pins={"head.weight": (Shard(1),)})
    assert check_as_ddp(mesh, lambda: Net(GRAPH), rows, 1, plan=plan).head.weight.placements == (Shard(1),)


@case
def the_report_says_what_runs_as_python_and_why(mesh, folder):
    with mock.patch("sys.stderr") as stderr:
        plan = plan_of(check_as_ddp(mesh, lambda: Net(REGIONS), rows, 1))
    said = "".join(each.args[0] for each in stderr.write.call_args_list)
    assert ("Capturing Net" in said and "Planning blocks.0" in said) == (dist.get_rank() == 0)
    assert sorted(plan.regions) == ["blocks.0", "blocks.1"]
    assert "Runs as Python" in str(plan) and "test_loops.py:" in str(plan)
    assert "FSDP" in plan.explain("blocks.0.up")
    assert "depends on a tensor's value" in plan.explain("head")


@case
def fullgraph_raises_and_auto_parallel_points_here(mesh, folder):
    check_as_ddp(mesh, lambda: Net(GRAPH), rows, 1, fullgraph=True)
    with pytest.raises(CaptureError, match=r"fullgraph=True.*test_loops\.py"):
        parallelize(Net(REGIONS), mesh, fullgraph=True)(*rows())
    with pytest.raises(CaptureError, match=r"autoparallel\.parallelize"):
        auto_parallel(Net(REGIONS), mesh, (torch.zeros(4, WIDTH),))


@case
def a_short_first_call_is_outgrown(mesh, folder):
    model, reference = pair(mesh, lambda: Net(GRAPH))
    for count in (2, 40):
        train_both(model, reference, lambda count=count: (torch.randn(count, WIDTH),), 1)
        assert plan_of(model).inputs["args[0]"].shape == (count, WIDTH)


@case
def a_sample_is_planned_at_once(mesh, folder):
    model, reference = pair(mesh, lambda: Net(GRAPH), sample_inputs=torch.zeros(4, WIDTH))
    assert plan_of(model).step_time > 0
    with mock.patch.object(plans, "solve", side_effect=AssertionError("it plans again")):
        train_both(model, reference, rows, 1)


@case
def lengths_are_rounded_up_to_few_graphs(mesh, folder):
    build, _ = stock.llama(num_hidden_layers=1)
    model = check_as_ddp(mesh, build, lambda: stock.text_batch(9, 32, rows=2), 10)
    assert planned_calls(model) == {"": 10}
    assert in_place_of(model).regions[model].graphs.count <= 4


@case
def sizes_that_cannot_be_rounded_up_end_in_python(mesh, folder):
    counts = iter(range(2 + dist.get_rank(), 99))
    model = check_as_ddp(mesh, lambda: nn.BatchNorm1d(WIDTH), lambda: (torch.randn(next(counts), WIDTH),), 10)
    assert "sizes keep changing" in plan_of(model).python[""]


def test_no_pipeline_is_searched_for_batches_of_each_ranks_own():
    build, _ = stock.llama(use_cache=False)
    model, batch = build(), dict.fromkeys(("input_ids", "labels"), torch.zeros(8, 8, dtype=torch.int64))
    joint, found = capture_joint(model, (), batch), []
    for per_rank in (False, True):
        settings = Settings(resolve_cluster("cpu"), microbatches="auto", per_rank=per_rank)
        configs = MicrobatchConfigs([View(Workload(model, joint, settings), (2,))], settings, Constraints())
        found.append({each.config.loop.stage_axis for each in configs.ranking(math.inf).ranked})
    assert found == [{None, 0}, {None}]


@case
def microbatches_and_outputs(mesh, folder):
    build, batch = stock.llama(num_hidden_layers=1, use_cache=False)
    model, reference = pair(mesh, build, microbatches=2)
    ids = lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(3, 90, (3 + dist.get_rank(), 8)))  # noqa: E731
    train_both(model, reference, ids, 2)
    assert (plan_of(model).microbatches, planned_calls(model)) == (2, {"": 2})
    train_both(model, reference, batch, 3)
    assert call(parallelize(build(), mesh, outputs=["loss"]), ids()).logits is None


@case.sweep
def mixed_precision(mesh, folder):
    for kind in KINDS:
        model, reference = pair(mesh, lambda kind=kind: Net(kind))
        run = torch.autocast("cpu", torch.bfloat16)(call)
        train_both(model, reference, rows, 1, tolerance=0.04, run=run)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model, reference = pair(mesh, lambda kind=kind: Net(kind), mp_policy=policy)
        (x,) = rows()
        (output := model(x)).sum().backward()
        torch.testing.assert_close(output, reference.module.bfloat16()(x.bfloat16()), atol=0.04, rtol=0.04)
        assert all(each.dtype == each.grad.dtype == torch.float32 for each in model.parameters())


@case.sweep
def batch_norm_has_each_ranks_statistics_and_the_first_ranks_buffers(mesh, folder):
    for kind in KINDS:
        for recompute in ("auto", "full"):
            check_as_ddp(mesh, lambda kind=kind: Net(kind, nn.BatchNorm1d), rows, recompute=recompute)


@case
def generate_stops_at_each_ranks_own_time(mesh, folder):
    build, batch = stock.llama()
    model, reference = pair(mesh, build)
    prompt = torch.randint(3, 90, (1 + dist.get_rank(), 4))
    options = {"max_new_tokens": 3 + 4 * dist.get_rank(), "do_sample": False, "eos_token_id": None}
    server = in_place_of(model).gatherer.server
    with mock.patch.object(server, "_start_gather", wraps=server._start_gather) as gathers:
        assert torch.equal(model.generate(prompt, **options), reference.module.generate(prompt, **options))
    assert gathers.call_count == len(server.units)
    train_both(model, reference, batch, 1)


@case.quick
def ranks_that_differ_are_told_how(mesh, folder):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"different models: weight is .*\[2, 2\].* on rank 0 and .*\[3, 2\]"):
        parallelize(nn.Linear(2, 2 + rank), mesh)
    with pytest.raises(ValueError, match="different options: recompute is 'auto' on rank 0 and 'full' on rank 1"):
        parallelize(nn.Linear(2, 2), mesh, recompute=("auto", "full")[rank])
    for kind in (GRAPH, PYTHON):
        one, other = (parallelize(Net(kind), mesh) for _ in range(2))
        with pytest.raises(RuntimeError, match=r"rank 0 makes a call of Net with .* rank 1 makes a call of head with"):
            (one, one.head)[rank](*rows())
        with pytest.raises(RuntimeError, match=r"Net with gradients.* Net without"), torch.set_grad_enabled(not rank):
            one(*rows())
        with pytest.raises(RuntimeError, match=r"out of step.*Net number.*Net number"):
            (one, other)[rank](*rows())
        loss = one(*rows()).sum()
        with pytest.raises(RuntimeError, match=r"out of step.*backward"):
            one(*rows()) if rank else loss.backward()
        one.head.requires_grad_(not rank)
        with pytest.raises(ValueError, match=r"requires_grad of head\.weight is True on rank 0 and False on rank 1"):
            one(*rows())


@case
def an_error_on_one_rank_reaches_all_and_training_goes_on(mesh, folder):
    for kind in KINDS:
        model, reference = pair(mesh, lambda kind=kind: Net(kind))
        train_both(model, reference, rows, 1)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(3, WIDTH + dist.get_rank()))
        train_both(model, reference, rows, 1)
        assert ("" in plan_of(model).python) == (kind != GRAPH)


class Checked(nn.Linear):
    def forward(self, x):
        if x.max() > 100:
            raise ValueError("An input is too large.")
        return super().forward(x)


@case
def a_branch_that_only_raises_stays_in_the_graph(mesh, folder):
    model, reference = pair(mesh, lambda: Checked(WIDTH, 2), fullgraph=True)
    with pytest.raises(ValueError, match="An input is too large"):
        model(rows()[0] + 200 * dist.get_rank())
    train_both(model, reference, rows, 2)


@pytest.mark.parametrize("case", case)
def test_on_two_ranks(ranks, case, tmp_path):
    ranks.run(case, (2,), tmp_path, timeout=240)


def _without_a_mesh(_, options, shape, placements):
    torch.manual_seed(0)
    model = Net(REGIONS)
    reference = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    weight = parallelize(model, **options).head.weight
    assert (weight.device_mesh.shape, weight.placements) == (shape, placements)
    train_both(model, reference, rows, 2)


@pytest.mark.parametrize(
    ("options", "shape", "placements"),
    [
        ({}, (4,), (Shard(0),)),
        ({"mesh_shape": (2, 2)}, (2, 2), (Replicate(), Shard(0))),
        ({"mesh_shape": (2, 2), "roles": ("fsdp", "fsdp")}, (2, 2), (Shard(0), Shard(0))),
    ],
)
def test_it_makes_a_mesh_of_all_ranks(ranks, options, shape, placements):
    ranks.run(_without_a_mesh, (4,), options, shape, placements)


def _one_rank_stays_away(mesh):
    group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=5), use_local_synchronization=True)
    model = parallelize(nn.Linear(WIDTH, 2), DeviceMesh.from_group(group, "cpu"))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="a call of Linear, but another rank has not come"):
            model(*rows())
    dist.barrier(mesh.get_group())


def test_a_rank_that_waits_in_vain_names_its_call():
    with contextlib.closing(Ranks(world=2)) as own:  # a timeout breaks the connections
        own.run(_one_rank_stays_away, (2,), timeout=120)


def test_outside_torchrun_it_uses_one_device():
    script = """
import copy, torch, autoparallel
model = torch.nn.Linear(3, 2)
plain, x = copy.deepcopy(model), torch.randn(4, 3, device="cuda" if torch.cuda.is_available() else "cpu")
for each in (autoparallel.parallelize(model), plain.to(x.device)):
    each(x).square().sum().backward()
torch.testing.assert_close(model.weight.grad.full_tensor(), plain.weight.grad)
print(autoparallel.plan_of(model).mesh_shape)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.stdout.strip() == "(1,)", done.stderr


def _gradient_cache(mesh):
    torch.manual_seed(0)
    model = autoparallel.parallelize(nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 4)), mesh)
    x = torch.randn(8, 4)
    with torch.random.fork_rng(), torch.no_grad():
        first = model(x)
    torch.testing.assert_close(model(x), first)
    assert not planned_calls(model)
    model(x).sum().backward()
    assert planned_calls(model)


def test_a_call_that_repeats_the_random_state_of_one_without_gradients_draws_the_same_masks(ranks):
    ranks.run(_gradient_cache, (2,))


class Writes(nn.Linear):
    def __init__(self, write):
        super().__init__(5, 5)
        self.write = write

    def forward(self, x):
        self.write(self.weight.data)
        return super().forward(x).tanh()


def _writes(mesh):
    def build(write):
        return lambda: nn.Sequential(*(Writes(write) for _ in range(4)))

    def batch():
        return (torch.randn(3, 5),)

    check_as_ddp(mesh, build(lambda weight: weight.clamp_(-0.2, 0.2)), batch, recompute="full")
    check_as_ddp(mesh, build(lambda weight: weight.mul_(0.9)), batch)
    with pytest.raises(RuntimeError, match="not in the same way on every rank"):
        parallelize(build(lambda weight: weight.add_(dist.get_rank()))(), mesh)(*batch())


def test_what_forward_writes_to_a_parameter_reaches_the_shards_or_raises(ranks):
    ranks.run(_writes, (2, 2))


def _moves_nowhere(mesh):
    model = parallelize(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), mesh)
    expected = model(torch.ones(2))
    with torch.inference_mode():
        torch.testing.assert_close(model.to("cpu")(torch.ones(2)), expected.detach())


def test_a_move_that_changes_nothing_works_in_inference_mode(ranks):
    ranks.run(_moves_nowhere, (2,))


class MovesItsLayer(nn.Linear):
    """Like the router of Switch Transformers, it converts a layer in forward to the dtype that the layer has."""

    def __init__(self):
        super().__init__(4, 4)
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        x = self.inner.to(torch.float32)(self.inner(super().forward(x)))
        return self.inner.float()(x).square().mean()


def _moves_in_forward(mesh):
    torch.manual_seed(0)
    model, x = MovesItsLayer(), torch.randn(3, 4)
    reference = copy.deepcopy(model)
    for each in (parallelize(model, mesh), reference):
        each(x).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.quick
def test_forward_may_move_a_layer_to_where_it_is(ranks):
    ranks.run(_moves_in_forward, (2,))
