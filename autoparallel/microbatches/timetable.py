"""The order in which each stage computes, sends and receives, and the proof that it cannot deadlock."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from autoparallel.microbatches.loop import Order

FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"
RUN, POST, SEND, SETTLE = "run", "post", "send", "settle"
# The order of sends and receives assumes that a send takes this share of a forward. With none, each receive would be
# posted just as its tensor is needed, and a stage could not use its lead to get ahead of the next.
_SEND_SHARE = 0.125


class Turn(NamedTuple):
    """One of a chunk's phases. `Order.stage_of` says which stage has the chunk."""

    kind: str
    chunk: int


class Link(NamedTuple):
    """The tensors that one turn sends to another."""

    source: Turn
    target: Turn


class Action(NamedTuple):
    """One thing that a stage does: run a turn, or post a link's receive, send its tensors or wait for that send."""

    verb: str
    what: Turn | Link
    microbatch: int


class Timetable(NamedTuple):
    by_stage: list[list[Action]]
    sequence: list[tuple[int, Action]]  # all stages' actions, in an order in which they can happen


def _turns_of(stage: int, stages: int, count: int, order: Order, turns: Set[Turn]) -> Iterator[tuple[Turn, int]]:
    """Yield a stage's turns, each with its microbatch: some forwards, then one forward and one backward in turn.

    A stage with several chunks runs a group of microbatches through each chunk in turn.
    """
    if order.folds:
        yield from _turns_in_a_v(stage, stages, count, turns)
        return
    groups = max(1, count // stages)
    edges = [-(-count * at // groups) for at in range(groups + 1)]
    chunks = range(stage, stages * order.rounds, stages)
    forwards, backwards = (
        [(Turn(kind, chunk), at) for group in itertools.pairwise(edges) for chunk in way for at in range(*group)]
        for kind, way in ((FORWARD, chunks), (BACKWARD, chunks[::-1]))
    )
    ahead = order.lead * (stages - 1 - stage) + (order.rounds - 1) * edges[1]
    yield from forwards[:ahead]
    # A later stage has more time to fill at the end, so it leaves more of its weights' gradients until then.
    lagging = [None] * stage + [(turn._replace(kind=WEIGHTS), at) for turn, at in backwards]
    for each in itertools.chain.from_iterable(itertools.zip_longest(forwards[ahead:], backwards, lagging)):
        if each and each[0] in turns:
            yield each


def _turns_in_a_v(stage: int, stages: int, count: int, turns: Set[Turn]) -> Iterator[tuple[Turn, int]]:
    """Yield the turns of a stage that has one chunk on the way down and one on the way back, as in ZBV.

    The first stage also has the last chunk, so a microbatch's backward starts there as soon as its forward ends. With
    deferred gradients of weights no stage waits in between, and none holds more than the first does under 1F1B.
    """
    kinds, near = (FORWARD, BACKWARD, WEIGHTS), stages - stage
    (f0, b0, w0), (f1, b1, w1) = ([Turn(kind, chunk) for kind in kinds] for chunk in (stage, 2 * stages - 1 - stage))
    steady = max(count, 2 * stages - 1) - stages
    filling = [f0] * (2 * near - 1) + [f1, f0] * stage + [f1, b1, w1] * near
    draining = [b0, b1] * stage + [b0, w0] * near + [w1] * stage + [w0] * stage
    done: Counter[Turn] = Counter()
    for turn in (*filling, *[f0, b0, w0, f1, b1, w1] * steady, *draining):
        if done[turn] < count and turn in turns:
            yield turn, done[turn]
        done[turn] += 1


def _ends(
    runs: list[list[tuple[Turn, int]]], turns: Sequence[Turn], costs: Mapping[int, float], delay: float = 0.0
) -> dict[tuple[Turn, int], float]:
    """Return when each turn of each microbatch ends, if forward and either half of backward take their chunk's cost.

    What a turn sends to another stage arrives after `delay`.
    """
    chain = [turn for turn in turns if turn.kind != WEIGHTS]
    before = dict(zip(chain[1:], chain, strict=False))
    units = {turn: 1 + (turn.kind == BACKWARD and turn._replace(kind=WEIGHTS) not in turns) for turn in turns}
    ends: dict[tuple[Turn, int], float] = {}
    stage_of = {turn: stage for stage, own in enumerate(runs) for turn, _ in own}
    done, clocks = [0] * len(runs), [0.0] * len(runs)
    while len(ends) < sum(map(len, runs)):
        known = len(ends)
        for stage, own in enumerate(runs):
            while done[stage] < len(own):
                turn, at = own[done[stage]]
                ready = ends.get((before[turn], at)) if turn in before else 0
                if ready is None:
                    break
                ready += delay * (turn in before and stage_of[before[turn]] != stage)
                clocks[stage] = ends[turn, at] = max(clocks[stage], ready) + units[turn] * costs[turn.chunk]
                done[stage] += 1
        if len(ends) == known:
            raise _deadlock([own[at : at + 1] for own, at in zip(runs, done, strict=True)])
    return ends


@functools.lru_cache(maxsize=8)
def _played(costs: tuple[float, ...], stages: int, order: Order, count: int) -> float:
    chunks = range(len(costs))
    turns = [*(Turn(FORWARD, chunk) for chunk in chunks), *(Turn(BACKWARD, chunk) for chunk in reversed(chunks))]
    turns += [Turn(WEIGHTS, chunk) for chunk in chunks if order.splits_backward(chunk, stages)]
    runs = [list(_turns_of(stage, stages, count, order, set(turns))) for stage in range(stages)]
    return max(_ends(runs, turns, {chunk: cost / 3 for chunk, cost in enumerate(costs)}).values())


def pace(costs: Sequence[float], stages: int, order: Order) -> float:
    """Return the time that one more microbatch adds to a step, if the chunks have these costs and sends are free.

    It is that of the busiest stage, or more where uneven chunks make the stages wait for each other.
    """
    once, twice = (_played(tuple(costs), stages, order, count) for count in (stages, 2 * stages))
    loads = (sum(x for at, x in enumerate(costs) if order.stage_of(at, stages) == stage) for stage in range(stages))
    return max((twice - once) / stages, *loads)


def duration(costs: Sequence[float], stages: int, order: Order, count: int) -> float:
    """Return the time of `count` microbatches, if the chunks have these costs and sends are free."""
    played = min(count, 2 * stages)
    more = (count - played) * pace(costs, stages, order) if count > played else 0.0
    return _played(tuple(costs), stages, order, played) + more


@functools.lru_cache(maxsize=8)
def timetable(stages: int, count: int, order: Order, turns: tuple[Turn, ...], links: tuple[Link, ...]) -> Timetable:
    """Return each stage's actions for `count` microbatches, checked not to deadlock.

    All ranks issue their sends and receives in one order, that of the times at which they are sent.
    """
    known = frozenset(turns)
    runs = [list(_turns_of(stage, stages, count, order, known)) for stage in range(stages)]
    ends = _ends(runs, turns, {turn.chunk: 1 for turn in turns}, _SEND_SHARE)
    outgoing: dict[Turn, list[Link]] = defaultdict(list)
    incoming: list[list[tuple[tuple[float, int], int, Action]]] = [[] for _ in range(stages)]
    for number, link in enumerate(links):
        source, target = (order.stage_of(turn.chunk, stages) for turn in link)
        outgoing[link.source].append(link)
        if source != target:
            incoming[target] += [
                ((ends[link.source, at], source), number, Action(POST, link, at)) for at in range(count)
            ]
    by_stage = []
    for stage, own in enumerate(runs):
        posts, actions, unsettled = sorted(incoming[stage], reverse=True), list[Action](), list[Action]()
        for turn, at in own:
            while posts and posts[-1][0] < (ends[turn, at], stage):
                actions.append(posts.pop()[2])
            sends = [Action(SEND, link, at) for link in outgoing[turn]]
            actions += [Action(RUN, turn, at), *sends, *unsettled]
            unsettled = [send._replace(verb=SETTLE) for send in sends]
        by_stage.append(actions + unsettled)
    return Timetable(by_stage, played_in_lockstep(by_stage, links, order))


def played_in_lockstep(
    by_stage: Sequence[Sequence[Action]], links: Sequence[Link], order: Order
) -> list[tuple[int, Action]]:
    """Return all actions in an order that works even if sends and receives block until matched, or raise.

    NCCL may be that strict: it runs a communicator's calls in order, and connects two ranks at their first.
    """
    stages, done, sequence = len(by_stage), [0] * len(by_stage), list[tuple[int, Action]]()
    needs: dict[Turn | Link, list[Link]] = defaultdict(list)
    for link in links:
        needs[link.target].append(link)
    delivered: set[tuple[Turn | Link, int]] = set()
    waiting = list(range(stages))
    while waiting:
        stage = waiting.pop()
        while done[stage] < len(by_stage[stage]):
            verb, what, at = action = by_stage[stage][done[stage]]
            if verb == RUN and not all((link, at) in delivered for link in needs[what]):
                break
            if isinstance(what, Link) and verb != SETTLE:
                peer = order.stage_of((what.source if verb == POST else what.target).chunk, stages)
                answer = action._replace(verb=SEND if verb == POST else POST)
                if peer != stage:
                    if answer not in by_stage[peer][done[peer] : done[peer] + 1]:
                        break
                    done[peer] += 1
                    sequence.append((peer, answer))
                    waiting.append(peer)
                delivered.add((what, at))
            sequence.append((stage, action))
            done[stage] += 1
    if len(sequence) < sum(map(len, by_stage)):
        raise _deadlock([own[at : at + 1] for own, at in zip(by_stage, done, strict=True)])
    return sequence


def _deadlock(stuck: Sequence[Sequence[object]]) -> RuntimeError:
    where = "; ".join(f"stage {stage} at {own[0]}" for stage, own in enumerate(stuck) if own)
    return RuntimeError(f"The pipeline's order would deadlock: {where}.")
