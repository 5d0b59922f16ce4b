"""Run one rank's part of a step that loops over microbatches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from autoparallel.ir.nodes import ACCUMULATORS, Node
from autoparallel.microbatches.handover import Post, settle
from autoparallel.microbatches.rows import Accumulator, Rows
from autoparallel.microbatches.schedule import LoopSchedule, Microbatch
from autoparallel.microbatches.timetable import FORWARD, POST, RUN, SEND, Link, Turn
from autoparallel.ops.local import LocalOp
from autoparallel.ops.step_cache import StepCache
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.executor import CodeCache, Compiled, Routine
from autoparallel.schedule.instructions import Buffer
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.placed import Placed

_SEEDS_APART = 1 << 32  # more than any graph has nodes


def _key(buffer: Buffer, placed: Placed) -> Hashable:
    """Return a key for a buffer of the prologue that is the same in the graphs of all microbatch sizes."""
    return placed.graph.position[buffer.value.node], buffer.value.index, buffer.layout


def _here(node: Node, placed: Placed, rank: MeshRank) -> LocalOp:
    return LocalOp(placed.op(node), rank)


class _Turn:
    """One turn's code for one size of microbatch. `later` are the buffers that the chunk's later turns read."""

    def __init__(
        self, microbatch: Microbatch, turn: Turn, later: set[Buffer], code_cache: CodeCache, rank: MeshRank
    ) -> None:
        phase, placed = microbatch.body.phases[turn], microbatch.body.placed
        borrowed, self._kept = phase.borrowed(), microbatch.body.kept[turn]
        self._routine = Routine(phase, borrowed, self._kept, code_cache, turn.kind != FORWARD)
        self._reads = [(_key(b, placed) if b in microbatch.early else None, b, b in later) for b in borrowed]
        self._sources = [
            (_key(microbatch.taken[node], placed), Rows(node, _here(node, placed, rank)))
            if node in microbatch.taken
            else (placed.graph.position[node], None)
            for node in phase.sources
        ]
        self.spent = [buffer for buffer in self._kept if buffer not in later]  # freed once they are sent
        later.update(borrowed)

    def run(self, lasting: dict[Any, Any], own: dict[Buffer, Any], rows: range, *how: Any) -> None:
        values = [lasting[key] if key else own[b] if stays else own.pop(b) for key, b, stays in self._reads]
        for key, taken in self._sources:
            if taken is None:
                lasting[key].rows = rows
            values.append(taken.take(lasting[key], rows) if taken else lasting[key])
        seed, compiled, caches = how
        own.update(zip(self._kept, self._routine.run(seed, values, compiled, caches)[1], strict=True))


class Conductor:
    """One rank's executor for a step with microbatches. It runs the prologue, its stage's turns and the epilogue."""

    def __init__(self, placed: Placed, rank: MeshRank) -> None:
        self.schedule = schedule = LoopSchedule(placed)
        self._placed, self._rank, self._parts = placed, rank, schedule.microbatching.parts
        self._stage = stage = 0 if placed.stage_axis is None else rank.coords[placed.stage_axis]
        smaller = {size: Microbatch(each) for size, each in schedule.microbatching.smaller.items()}
        self._bodies = {size: each.body for size, each in {self._parts.sizes[0]: schedule.largest, **smaller}.items()}
        # Stages run different collectives, and all ranks must make their groups together.
        phases = [(phase, body.placed) for body in self._bodies.values() for phase in body.phases.values()]
        phases += [(phase, placed) for phase in (*schedule.prologues, *schedule.epilogues)]
        needed = {
            instr.group_axes(own)
            for phase, own in phases
            for instr in phase.instructions
            if not isinstance(instr, Compute)
        }
        needed |= {body.placed.group_axes(node) for body in self._bodies.values() for node in body.placed.graph.nodes}
        for axes in sorted(needed - {()}):
            rank.group(axes)
        self.code_caches = [CodeCache(body.placed, rank) for body in self._bodies.values()]
        self._turns: dict[tuple[int, Turn], _Turn] = {}
        for size, microbatch, code_cache in zip(
            self._bodies, [schedule.largest, *smaller.values()], self.code_caches, strict=True
        ):
            later: dict[int, set[Buffer]] = defaultdict(set)
            for turn in reversed(microbatch.body.phases):
                if microbatch.body.stage_of(turn.chunk) == stage:
                    self._turns[size, turn] = _Turn(microbatch, turn, later[turn.chunk], code_cache, rank)
        links = {link: None for body in self._bodies.values() for link in body.crossings}
        self._actions, self._post = schedule.timetable(links).by_stage[stage], Post(placed, rank)
        stage_of = schedule.largest.body.stage_of
        self._ends = {link: (stage_of(link.source.chunk), stage_of(link.target.chunk)) for link in links}
        self._unconnected = {(source, target) for source, target in self._ends.values() if source != target}
        self._prologue = Routine(schedule.prologues[stage], [], schedule.lasting[stage], self.code_caches[0], False)
        self._read_last = schedule.epilogues[stage].borrowed()
        self._epilogue = Routine(schedule.epilogues[stage], self._read_last, [], self.code_caches[0], False)
        totals = (total.value.node for total, home in schedule.homes.items() if home == stage)
        self._accumulators = {placed.graph.position[node]: (node, _here(node, placed, rank)) for node in totals}

    def run(self, seed: torch.Tensor | None, sources: list[Any], compiled: Sequence[Compiled | None]) -> list[Any]:
        """Run one step, and return a tensor for each sink, or None for one that another stage holds.

        `compiled` has the compilers of forward and of backward.
        """
        placed, schedule = self._placed, self.schedule
        own = schedule.prologues[self._stage].sources
        sources[:] = [tensor for node, tensor in zip(schedule.ends.sources, sources, strict=True) if node in own]
        if self._unconnected:
            self._post.connect(self._unconnected)
            self._unconnected = set()
        keys = (_key(buffer, placed) for buffer in schedule.lasting[self._stage])
        lasting = dict(zip(keys, self._prologue.run(seed, sources, None)[1], strict=True))
        lasting |= {at: Accumulator(*each) for at, each in self._accumulators.items()}
        self._loop(seed, lasting, compiled)
        values = [
            lasting[placed.graph.position[buffer.value.node]].total
            if buffer.value.node.kind in ACCUMULATORS
            else lasting[_key(buffer, placed)]
            for buffer in self._read_last
        ]
        lasting.clear()
        return self._epilogue.run(seed, values, None)[0]

    def _loop(self, seed: torch.Tensor | None, lasting: dict[Any, Any], compiled: Sequence[Compiled | None]) -> None:
        sizes = self._parts.sizes
        held: list[dict[Buffer, Any]] = [{} for _ in sizes]
        caches: list[StepCache] = [{} for _ in sizes]
        pending: dict[tuple[Turn | Link, int], list[Any]] = defaultdict(list)
        spent: list[tuple[int, Buffer]] = []
        for verb, what, at in self._actions:
            own = held[at]
            if isinstance(what, Turn):
                assert verb == RUN
                self._drop(spent, held)
                settle(pending.pop((what, at), []))
                turn, own_seed = self._turns[sizes[at], what], seed if seed is None else seed + at * _SEEDS_APART
                turn.run(lasting, own, self._parts.ranges[at], own_seed, compiled[what.kind != FORWARD], caches[at])
                spent += [(at, buffer) for buffer in turn.spent]
                continue
            crossings = self._bodies[sizes[at]].crossings.get(what, [])
            source, target = self._ends[what]
            if verb == POST:
                self._receive([each.received for each in crossings], source, own, pending[what.target, at])
            elif verb != SEND:
                settle(pending.pop((what, at), []))
            elif source == target:
                own.update({each.received: own[each.sent] for each in crossings})
            else:
                pending[what, at] = self._post.send([own[each.sent] for each in crossings], target)

    def _receive(self, buffers: list[Buffer], stage: int, own: dict[Buffer, Any], pending: list[Any]) -> None:
        tensors, works = self._post.receive(buffers, stage)
        own.update(zip(buffers, tensors, strict=True))
        pending += works

    @staticmethod
    def _drop(spent: list[tuple[int, Buffer]], held: list[dict[Buffer, Any]]) -> None:
        while spent:
            at, buffer = spent.pop()
            del held[at][buffer]
