"""Every order that a plan can have runs each turn once, and cannot deadlock."""

import itertools

import pytest

from autoparallel.microbatches.balance import balanced
from autoparallel.microbatches.loop import Order
from autoparallel.microbatches.timetable import (
    BACKWARD,
    FORWARD,
    POST,
    RUN,
    SEND,
    WEIGHTS,
    Action,
    Link,
    Turn,
    _ends,
    pace,
    played_in_lockstep,
    timetable,
)


def table_of(stages, count, order, skips=False):
    chunks = range(stages * order.rounds)
    turns = [Turn(FORWARD, chunk) for chunk in chunks]
    for chunk in reversed(chunks):
        turns += [Turn(BACKWARD, chunk), *[Turn(WEIGHTS, chunk)] * order.splits_backward(chunk, stages)]
    pairs = itertools.combinations(chunks, 2) if skips else itertools.pairwise(chunks)
    links = [
        link
        for a, b in pairs
        for link in (Link(Turn(FORWARD, a), Turn(FORWARD, b)), Link(Turn(BACKWARD, b), Turn(BACKWARD, a)))
    ]
    return turns, timetable(stages, count, order, tuple(turns), tuple(sorted(links)))


def runs(actions):
    return " ".join(f"{turn.kind[0]}{at}" for verb, turn, at in actions if verb == RUN)


def test_one_forward_and_one_backward_take_turns():
    first, last = map(runs, table_of(2, 4, Order())[1].by_stage)
    assert (first, last) == ("f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3")
    assert runs(table_of(2, 3, Order(defers=True))[1].by_stage[1]) == "f0 b0 f1 b1 w0 f2 b2 w1 w2"


@pytest.mark.parametrize("stages", [1, 2, 3, 5])
def test_every_order_finishes(stages):
    for count, *order, skips in itertools.product([1, 2, 3, 4, 7, 11], [1, 2, 3], [1, 2], *[[False, True]] * 2):
        for folds in {False, order[:2] == [2, 1]}:
            turns, table = table_of(stages, count, Order(*order, folds), skips)
            done = sorted((turn, at) for _, (verb, turn, at) in table.sequence if verb == RUN)
            assert done == sorted(itertools.product(turns, range(count)))


@pytest.mark.parametrize(("stages", "count"), [(2, 3), (2, 8), (3, 7), (5, 12)])
def test_in_a_v_no_stage_waits_once_it_has_started(stages, count):
    order = Order(2, defers=True, folds=True)
    turns, table = table_of(stages, count, order)
    by_stage = [[(turn, at) for verb, turn, at in own if verb == RUN] for own in table.by_stage]
    ends = _ends(by_stage, turns, dict.fromkeys(range(2 * stages), 1))
    assert [ends[own[-1]] for own in by_stage] == [6 * count + stage for stage in range(stages)]
    for own in by_stage:
        frees = ((turn.kind == FORWARD) - (turn.kind == WEIGHTS or turn == (BACKWARD, 0)) for turn, _ in own)
        assert max(itertools.accumulate(frees)) == order.most_in_flight(count, stages)


def test_two_stages_that_both_send_first_are_caught():
    up, down = Link(Turn(FORWARD, 0), Turn(FORWARD, 1)), Link(Turn(BACKWARD, 1), Turn(BACKWARD, 0))
    first = [Action(SEND, up, 1), Action(POST, down, 0)]
    assert len(played_in_lockstep([first, [Action(POST, up, 1), Action(SEND, down, 0)]], [up, down], Order())) == 4
    with pytest.raises(RuntimeError, match="would deadlock: stage 0 at"):
        played_in_lockstep([first, [Action(SEND, down, 0), Action(POST, up, 1)]], [up, down], Order())


def test_cuts_count_the_head():
    assert balanced([0.1, 1, 1, 1, 1, 1, 3], 2, Order()) == [5]
    costs = [0.4, 0.6] * 8 + [0.8]
    chunks = [sum(costs[a:b]) for a, b in itertools.pairwise([0, *balanced(costs, 2, Order(4)), len(costs)])]
    assert abs(sum(chunks[::2]) - sum(chunks[1::2])) < 0.41


def test_chunks_stay_even_where_no_cut_relieves_the_busiest_stage():
    costs = [0.0] * 4 + [0.25] * 60  # the first of sixteen blocks is free
    assert balanced(costs, 8, Order(2), usual=range(0, 64, 4))[1:] == list(range(8, 64, 4))


@pytest.mark.parametrize("order", [Order(2, 2), Order(2, defers=True, folds=True)])
def test_work_passes_along_all_stages_unless_a_cut_costs_too_much(order):
    costs, usual = [0.125] * 8 * 13, range(0, 8 * 13, 8)  # thirteen blocks for twelve chunks

    def busiest(toll):
        cuts = balanced(costs, 6, order, usual=usual, tolls=[toll * (at not in usual) for at in range(len(costs))])
        chunks = [sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)])]
        return max(sum(x for at, x in enumerate(chunks) if order.stage_of(at, 6) == stage) for stage in range(6))

    assert (busiest(0.0), busiest(1.0)) == (2.25, 3)


def test_uneven_chunks_slow_a_pipeline_whose_stages_are_even():
    assert pace([1.0] * 8, 4, Order(2)) == pytest.approx(2)
    assert pace([1.0, 1.0, 3.0, 1.0], 4, Order()) == pytest.approx(3)
    assert pace([2.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0], 4, Order(2)) > 3.1


def test_with_a_second_lead_a_gradient_arrives_while_a_forward_runs():
    actions = table_of(3, 12, Order(lead=2))[1].by_stage[1]
    posted = actions.index(Action(POST, Link(Turn(BACKWARD, 2), Turn(BACKWARD, 1)), 5))
    assert runs(actions[posted : actions.index(Action(RUN, Turn(BACKWARD, 1), 5))]) == "f7"
