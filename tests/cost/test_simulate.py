"""Schedules written by hand, on four ranks. Copying a megabyte takes 2 us and a launch; a ring's latency is 16 us."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from autoparallel.cost.optimizer import OPTIMIZERS
from autoparallel.ir.bodies import Shortened
from autoparallel.ir.nodes import Graph, Node
from autoparallel.ir.sharding.layout import PENDING, Split
from autoparallel.ir.sharding.route import ALL_GATHER, REDUCE_SCATTER, Move
from autoparallel.schedule.collectives import Start, Transfer, Wait
from autoparallel.schedule.instructions import Buffer, Copy, Phase, Redistribute
from autoparallel.schedule.liveness import Training
from autoparallel.schedule.simulator import Simulator
from autoparallel.search.simulation import simulate_schedule
from tests.cost.paper import MB, PAPER, US

ROWS, COLUMNS, WHOLE = (Split(0, 1, 4),), (Split(1, 1, 4),), (None,)
NODE = Node("op", "aten::clone")


def buffer(megabytes, layout=WHOLE, dtype=torch.float32, kind="aten::clone", shape=(4, 4), **fields):
    return Buffer(Node("x", kind).add_result(shape, dtype), layout, dtype, megabytes * MB, **fields)


def work(result, *inputs):
    return Copy(NODE, list(inputs), [result])


def exchange(kind, *pairs, axis=0):
    moves = [Redistribute(NODE, [a], [b], Move(kind, (axis,), a.layout, b.layout)) for a, b in pairs]
    transfer = Transfer(kind, (axis,), [[move] for move in moves])
    sources, targets = map(list, zip(*pairs, strict=True))
    handle = buffer(0)
    start = Start(NODE, sources, [handle], transfer)
    return start, Wait(NODE, [handle], targets, transfer)


def simulate(forward, backward=None, saved=(), cluster=PAPER, optimizer=None, mesh=(4,)):
    schedule = SimpleNamespace(
        placed=SimpleNamespace(
            graph=Graph([], {}),
            mesh=mesh,
            stage_axis=None,
            home=lambda node: None,
            compiles=False,
            offloaded=(),
            segments=SimpleNamespace(index={NODE: 0}),
        ),
        forward=forward if isinstance(forward, Phase) else Phase(instructions=forward),
        backward=lambda present: backward or Phase(),
        saved=saved,
    )
    simulator = Simulator(cluster, Training(OPTIMIZERS[optimizer], False, False))
    return simulate_schedule(schedule, Shortened(Graph([], {}), None, (), {}, {}), simulator)


def megabytes_by_step(simulation):
    return list(simulation.memory.sum(0)[:-1] / MB)


@pytest.mark.parametrize(
    ("work_mb", "overlaps", "total_us"), [(10, True, 1 + 46), (100, True, 1 + 201), (10, False, 1 + 46 + 21)]
)
def test_a_gather_hides_behind_the_work_before_its_wait(work_mb, overlaps, total_us):
    start, wait = exchange(ALL_GATHER, (buffer(1, ROWS), buffer(4)))  # 16 + 3/4 * 40 us
    simulation = simulate([start, work(buffer(work_mb)), wait], cluster=replace(PAPER, overlaps=overlaps))
    assert simulation.step_time / US == pytest.approx(total_us)


@pytest.mark.parametrize(("work_mb", "total_us"), [(10, 1 + 46), (20, 1 + 41 + 23), (100, 1 + 201 + 23)])
def test_a_gather_slows_the_work_beside_it(work_mb, total_us):
    start, wait = exchange(ALL_GATHER, (buffer(1, ROWS), buffer(4)))
    simulation = simulate([start, work(buffer(work_mb)), wait], cluster=replace(PAPER, overlap_slowdown=0.5))
    assert simulation.step_time / US == pytest.approx(total_us)


@pytest.mark.parametrize(("work_mb", "total_us"), [(1, 3 * 10), (20, 41 + 2 * 3)])
def test_short_kernels_wait_for_the_host_unless_a_long_one_gives_it_time(work_mb, total_us):
    steps = [work(buffer(megabytes)) for megabytes in (work_mb, 1, 1)]
    assert simulate(steps, cluster=replace(PAPER, host_seconds=10 * US)).step_time / US == pytest.approx(total_us)


def test_collectives_on_one_axis_queue():
    first, second = (exchange(ALL_GATHER, (buffer(1, ROWS), buffer(4))) for _ in range(2))
    simulation = simulate([first[0], second[0], first[1], second[1]])
    assert [event.end / US for event in simulation.transfers] == pytest.approx([1 + 46, 1 + 92])


@pytest.mark.parametrize(
    ("layout", "megabytes", "total_us"), [(ROWS, [1, 5, 5, 5], 3 + 47), (COLUMNS, [1, 5, 5, 9], 3 + 47 + 9)]
)
def test_gathered_rows_arrive_in_place_and_columns_are_copied(layout, megabytes, total_us):
    shard = buffer(1, layout)
    start, wait = exchange(ALL_GATHER, (shard, buffer(4)))
    simulation = simulate([work(shard), start, work(buffer(0)), wait])
    assert megabytes_by_step(simulation) == megabytes
    assert simulation.step_time / US == pytest.approx(total_us)


def test_a_source_is_freed_at_the_start_only_if_it_is_itself_copied():
    cast, direct = buffer(8, (PENDING,), torch.bfloat16), buffer(4, (PENDING,))
    start, wait = exchange(REDUCE_SCATTER, (cast, buffer(4, ROWS)), (direct, buffer(1, ROWS)))
    simulation = simulate([work(cast), work(direct), start, wait])
    assert megabytes_by_step(simulation) == [8, 12, 12 + 16 + 5, 4 + 16 + 5]


def test_without_a_native_reduce_scatter_every_term_is_received():
    term = buffer(4, (PENDING,))
    steps = [work(term), *exchange(REDUCE_SCATTER, (term, buffer(1, ROWS)))]
    assert simulate(steps).peak_memory == 5 * MB
    assert simulate(steps, cluster=replace(PAPER, native_reduce_scatter=False)).peak_memory == 9 * MB


def test_the_peak_of_a_step_is_split_by_kind():
    weight, gathered = buffer(1, ROWS, kind="parameter", shape=(4, MB // 4)), buffer(4, is_weight=True)
    kept, dropped, temporary, gradient = buffer(10), buffer(3), buffer(20), buffer(1, ROWS)
    parameter = weight.value.node
    steps = [*exchange(ALL_GATHER, (weight, gathered)), work(kept, gathered), work(dropped, kept)]
    forward = Phase({parameter: weight}, steps)
    sink = Node("grad", "parameter_gradient", backward=True, leader=parameter)
    backward = Phase({}, [work(temporary, kept, gathered), work(gradient, temporary)], {sink: gradient})
    simulation = simulate(forward, backward, saved=[kept, gathered], optimizer="adam")
    assert megabytes_by_step(simulation) == [7, 7, 17, 20, 37, 24]
    assert {kind: nbytes / MB for kind, nbytes in simulation.peak_by_kind.items()} == {
        "parameters": 1,
        "optimizer": 2,
        "gradients": 0,
        "activations": 10,
        "gathered weights": 4,
        "temporaries": 20,
    }


@pytest.mark.parametrize(("devices_per_node", "delay_us"), [(1, 1000), (2, 0)])
def test_collectives_that_leave_a_node_share_its_cards(devices_per_node, delay_us):
    rows, cluster = Split(0, 1, 4), replace(PAPER, devices_per_node=devices_per_node)
    large = exchange(ALL_GATHER, (buffer(100, (rows, None)), buffer(200, (None, None))))
    small = exchange(ALL_GATHER, (buffer(10, (None, rows)), buffer(20, (None, None))), axis=1)
    sources = {start.inputs[0].value.node: start.inputs[0] for start, _ in (large, small)}
    alone, beside = (
        simulate(Phase(sources, instructions=each), cluster=cluster, mesh=(2, 2)).step_time
        for each in (list(large), [large[0], *small, large[1]])
    )
    assert (beside - alone) / US == pytest.approx(delay_us, rel=0.005, abs=1e-6)
