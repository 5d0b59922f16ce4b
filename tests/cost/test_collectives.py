from dataclasses import replace

import pytest

from autoparallel.cost.moves import MoveTables, collective_cost
from autoparallel.ir.sharding.layout import PENDING, Split
from autoparallel.ir.sharding.route import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from tests.cost.paper import MB, PAPER, US


@pytest.mark.parametrize(
    ("kind", "mesh", "axis", "latency_us", "us_per_mb"),
    [
        # Inside a node: n - 1 hops of 2 us, and (n - 1) / n of the bytes over a link.
        (ALL_GATHER, (8,), 0, 10 + 7 * 2, 7 / 8 * 10),
        (REDUCE_SCATTER, (2, 4), 0, 10 + 2, 1 / 2 * 10),
        (ALL_REDUCE, (8,), 0, 10 + 14 * 2, 14 / 8 * 10),
        (ALL_GATHER, (4, 8), 1, 10 + 7 * 2, 7 / 8 * 10),
        (ALL_GATHER, (4, 2, 4), 1, 10 + 2, 1 / 2 * 10),
        # One member per node: every hop crosses the network, through one card.
        (ALL_GATHER, (4, 8), 0, 10 + 3 * 10, 3 / 4 * 100),
        # Two or eight members per node share their cards, and one hop in two or eight leaves the node.
        (ALL_GATHER, (4, 4), 0, 10 + 3 * (2 + 10) / 2, 3 / 4 * 100 / 2),
        (ALL_GATHER, (16,), 0, 10 + 15 * (7 * 2 + 10) / 8, 15 / 16 * 100 / 8),
        # In an all-to-all each member has bytes of its own to send out. Those for the other node take its card.
        (ALL_TO_ALL, (16,), 0, 10 + 15 * 3, 8 / 16 * 100),
        # The third group of three straddles two nodes, and one member is alone on the second.
        (ALL_GATHER, (4, 3), 1, 10 + 2 * 10, 2 / 3 * 100),
        # The last node has three devices, and so three cards.
        (ALL_GATHER, (11,), 0, 10 + 10 * (2 * 2 + 10) / 3, 10 / 11 * 100 / 3),
    ],
)
def test_a_ring_costs_its_hops_and_its_slowest_link(kind, mesh, axis, latency_us, us_per_mb):
    latency, per_byte = collective_cost(kind, (axis,), mesh, PAPER)
    assert (latency / US, per_byte * MB / US) == pytest.approx((latency_us, us_per_mb))


def all_reduce_us(megabytes, mesh, cluster=PAPER):
    latency, per_byte = collective_cost(ALL_REDUCE, (0,), mesh, cluster, megabytes * MB)
    return (latency + megabytes * MB * per_byte) / US


def test_a_small_sum_takes_a_tree_and_a_large_one_a_ring():
    assert all_reduce_us(1, (64, 8)) == pytest.approx(10 + 2 * 6 * 10 + 2 * 100 / 0.92)
    assert all_reduce_us(1000, (64, 8)) == pytest.approx(10 + 2 * 63 * 10 + 1000 * 2 * 63 / 64 * 100)


def test_a_switch_that_reduces_takes_the_bytes_only_once():
    switched = replace(PAPER, switch_reduces=True)
    assert all_reduce_us(100, (8,), switched) == pytest.approx(10 + 4 * 2 + 100 * 9 / 8 * 10 / 0.85)
    assert all_reduce_us(100, (2,), switched) == all_reduce_us(100, (2,))
    assert collective_cost(ALL_GATHER, (0,), (8,), switched) == collective_cost(ALL_GATHER, (0,), (8,), PAPER)


def route_us(source, target, mesh):
    """For a tensor of one megabyte."""
    latency, launches, wire, copy = MoveTables(mesh, PAPER).between((source,), (target,))[:4, 0, 0]
    return (latency + launches + (wire + copy) * MB) / US


def test_gathering_columns_costs_a_copy_more_than_gathering_rows():
    assert route_us((Split(0, 1, 4),), (None,), (4,)) == pytest.approx(16 + 7.5)
    assert route_us((Split(1, 1, 4),), (None,), (4,)) == pytest.approx(16 + 7.5 + 1 + 2)


def test_a_sum_over_both_axes_crosses_the_network_with_an_eighth_of_the_bytes():
    scatter_inside, reduce_across, copy = 24 + 8.75, 30 + 100 / 8, 1 + 2 / 8
    seconds = route_us((PENDING, PENDING), (None, Split(0, 1, 8)), (2, 8))
    assert seconds == pytest.approx(scatter_inside + reduce_across + copy)
