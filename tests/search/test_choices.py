"""The solver's choices on a two-layer MLP, against costs worked out on paper.

The paper machine has four devices of 1 TFLOP/s, free memory traffic, and links of 1 GB/s with no latency or overlap.
With T tokens, width D and hidden size H in fp32, a step is five matmuls of 2TDH flops (the input needs no gradient).
A ring all-gather or reduce-scatter of B bytes moves 3B/4, and an all-reduce twice that.
"""

from dataclasses import replace

import pytest
import torch

from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.moves import collective_cost
from tests import models
from tests.search.planning import collectives, planner_for, stored

PAPER = replace(
    PRESETS["h100"],
    float_flops=1e12,
    memory_bandwidth=1e18,
    node_bandwidth=1e9,
    launch_seconds=1e-9,
    collective_seconds=1e-8,
    node_hop_seconds=0.0,
    overlaps=False,
    clock_spread=0.0,
    switch_reduces=False,
)
SECONDS_PER_BYTE = collective_cost("all_gather", (0,), (4,), PAPER)[1] / 0.75


def solve(tokens, width, hidden, mesh=(4,), **constraints):
    with torch.device("meta"):
        model, args = models.mlp(tokens, width, hidden, bias=False)
    return planner_for(model, args, mesh, PAPER, {"tolerance": 0.0}, **constraints).best()


def exposed_seconds(candidate):
    return sum(event.end - event.start for event in candidate.simulation.transfers)


def test_a_large_batch_is_data_parallel():
    # Reducing both gradients moves 1.5 x 8DH = 6.3 MB; any split of H moves at least 0.75 x 4TD = 403 MB.
    best = solve(1 << 18, 512, 1024)
    assert stored(best) == {"0.weight": ("R",), "2.weight": ("R",)}
    assert collectives(best, backward=False) == []
    assert collectives(best, backward=True) == [("all_reduce", 0, 8 * 512 * 1024)]
    assert exposed_seconds(best) == pytest.approx(1.5 * 8 * 512 * 1024 * SECONDS_PER_BYTE, rel=1e-3)
    alone = solve(1 << 18, 512, 1024, mesh=(1,)).simulation.step_time
    assert best.simulation.step_time == pytest.approx(alone / 4 + exposed_seconds(best), rel=0.01)
    assert best.solution.cost == pytest.approx(best.seconds, rel=1e-3)


def test_under_the_parameter_constraint_it_is_fsdp():
    # A gather and a reduce-scatter move what the all-reduce did; with memory to spare nothing is gathered twice.
    best = solve(1 << 18, 512, 1024, parameter_share=(None, None))
    assert all(codes != ("R",) for codes in stored(best).values())
    assert collectives(best, backward=False) == [("all_gather", 0, 8 * 512 * 1024)]
    assert collectives(best, backward=True) == [("reduce_scatter", 0, 8 * 512 * 1024)]
    assert exposed_seconds(best) == pytest.approx(1.5 * 8 * 512 * 1024 * SECONDS_PER_BYTE, rel=1e-3)


def test_wide_layers_and_few_tokens_get_the_megatron_split_with_one_reduction():
    # One all-reduce of the output moves 1.5 x 4TD = 3.1 MB; data parallelism would move 1.5 x 8DH = 805 MB.
    best = solve(128, 4096, 16384, inputs={0: ("R",)}, outputs={0: ("R",)})
    assert stored(best) == {"0.weight": ("S0",), "2.weight": ("S1",)}
    assert collectives(best, backward=False) == [("all_reduce", 0, 128 * 4096 * 4)]
    assert collectives(best, backward=True) == []
    assert exposed_seconds(best) == pytest.approx(1.5 * 4 * 128 * 4096 * SECONDS_PER_BYTE, rel=1e-3)


@pytest.mark.parametrize(("low", "high"), [(None, 0.7), (0.6, 0.65), (None, 0.25)])
def test_parameter_bounds_hold(low, high):
    best = solve(1 << 18, 512, 1024, parameter_share=(low, high))
    share = sum(1 if codes == ("R",) else 0.25 for codes in stored(best).values()) / 2
    assert (low or 0) <= share <= high


def test_across_a_slow_axis_weights_are_replicated_when_memory_allows():
    slow = replace(PAPER, devices_per_node=2, network_bandwidth=1e7, overlaps=True)
    with torch.device("meta"):
        model, args = models.mlp(1 << 18, 512, 1024, bias=False)
    best = planner_for(model, args, (2, 2), slow, parameter_share=(None, 0.5)).best()
    across = sum(nbytes for phase in (False, True) for _, axis, nbytes in collectives(best, phase) if axis == 0)
    # Sharded inside the node first, only half of each gradient crosses the slow axis.
    assert across <= 8 * 512 * 1024


def test_arithmetic_goes_at_the_pace_of_the_slowest_device():
    with torch.device("meta"):
        model, args = models.mlp(1 << 18, 512, 1024, bias=False)

    def working(mesh, spread):
        best = planner_for(model, args, mesh, replace(PAPER, clock_spread=spread)).best()
        return best.simulation.step_time - exposed_seconds(best)

    assert working((1,), 0.1) == working((1,), 0.0)
    assert working((4,), 0.1) / working((4,), 0.0) == pytest.approx(1.1665, rel=0.01)  # the root of 2 ln 4 is 1.665
