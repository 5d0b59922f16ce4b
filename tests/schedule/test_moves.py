"""What the schedule lists is what a rank sends, and a move over several axes is one collective."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from autoparallel import AutoParallel
from autoparallel.cli.checks.launch import on_local_ranks
from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.moves import pays_to_flatten
from autoparallel.ir.sharding.layout import layout_of
from autoparallel.ir.sharding.route import route
from autoparallel.runtime.module import runner_of
from autoparallel.schedule.collectives import Start
from tests.parity import as_inputs, assert_same, by_batch, mapped, placed, step


@pytest.mark.parametrize(
    ("source", "target", "size", "moves"),
    [
        ("S0 S0 S0", "R R R", 16, [("all_gather", (0, 1, 2))]),
        ("P P P", "S0 S0 S0", 16, [("reduce_scatter", (0, 1, 2))]),
        ("P P S1", "R R S1", 16, [("all_reduce", (0, 1))]),
        ("S0 S0 S1", "R R R", 16, [("all_gather", (0, 1)), ("all_gather", (2,))]),
        ("S0 S0 R", "R R R", 6, [("all_gather", (0,)), ("all_gather", (1,))]),
        ("P R P", "R R R", 16, [("all_reduce", (2,)), ("all_reduce", (0,))]),
    ],
)
def test_even_splits_of_one_dimension_on_neighbouring_axes_move_together(source, target, size, moves):
    source, target = (layout_of(tuple(codes.split()), (size, 8), (2, 2, 2)) for codes in (source, target))
    assert [(move.kind, move.axes) for move in route(source, target, (2, 2, 2), True)] == moves
    assert all(len(move.axes) == 1 for move in route(source, target, (2, 2, 2)))


def test_one_ring_over_many_nodes_pays_only_for_large_weights():
    assert pays_to_flatten(400e6, (8, 8), PRESETS["h100"])
    assert not pays_to_flatten(1e5, (256, 8), PRESETS["h100"])


def model_and_inputs():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 8)), (torch.randn(16, 8),)


def _sent(mesh, flattens, transposed=False):
    """The collectives of a step, and those that the plan lists."""
    mesh = DeviceMesh("cpu", mesh.mesh.T) if transposed else mesh
    model, inputs = model_and_inputs()
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.pin("*", ("S0",) * mesh.ndim)
        for name in "012":
            autop.pin(name, ("S0",) * mesh.ndim)
        plan = autop.optimize_placement()
        module = autop.apply_placement(replace(plan, flattens=flattens))
    given = mapped(as_inputs(inputs), lambda x: by_batch(x, mesh))
    assert_same(step(module, given), step(model, as_inputs(inputs)))
    x = given.args[0].to_local().requires_grad_(False)
    with torch.profiler.profile() as profile:
        module(x).sum().backward()
    calls = Counter(event.name for event in profile.events() if event.name.startswith("_c10d_functional::all"))
    listed = plan.details["collectives"]
    return plan.flattens, calls.total(), sum(each["calls"] for each in listed), {each["axis"] for each in listed}


@pytest.mark.quick
def test_the_plan_lists_every_collective_of_a_step_even_those_inside_batch_norm(ranks):
    for (flattens, sent, listed, axes), (_, apart, *_) in zip(
        ranks.run(_sent, (2, 2), True), ranks.run(_sent, (2, 2), False), strict=True
    ):
        assert flattens and sent == listed < apart
        assert any(" + " in name for name in axes)


def test_a_mesh_whose_ranks_are_not_in_order_moves_axis_by_axis(ranks):
    assert ranks.run(_sent, (2, 2), True, True)[0][1] == ranks.run(_sent, (2, 2), False)[0][1]


def _on_two_of_three_axes(mesh):
    model, inputs = model_and_inputs()
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.add_input_constraints([("S0", "S0", "S0")])
        autop.pin("0.weight", ("S0", "S0", "R"))
        autop.pin("2.weight", ("R", "S1", "S1"))
        for name in "012":
            autop.pin(name, ("S0",) * 3)
        module = autop.apply_placement(replace(autop.optimize_placement(), flattens=True))
    given = mapped(as_inputs(inputs), lambda x: placed(x, mesh, [Shard(0)] * 3))
    assert_same(step(module, given), step(model, as_inputs(inputs)))
    program = next(iter(runner_of(module).captures.first.wirings.values())).program
    return {each.transfer.axes for each in program.schedule.forward.instructions if isinstance(each, Start)}


@pytest.mark.sweep
def test_a_flattened_group_of_some_of_the_ranks_carries_the_right_numbers():
    assert {(0, 1), (1, 2)} <= on_local_ranks(_on_two_of_three_axes, (2, 2, 2), ())
