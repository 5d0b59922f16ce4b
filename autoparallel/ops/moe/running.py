"""Run one rank's forward or backward of routed experts: in each round, rows arrive, are computed on and leave."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autoparallel.ir.nodes import Value
from autoparallel.ops.moe.interpreter import Interpreter
from autoparallel.ops.moe.program import Half, Program
from autoparallel.ops.moe.routing import Arrived, Round, Travelling
from autoparallel.ops.moe.steps import Steps, inputs_of_rest, sums_once

Kept = list[list[Tensor]]  # what one round saves for backward, for each run of the program
Batches = Sequence[tuple[slice, slice, int]]


def _batches(program: Program, arrived: Arrived) -> Batches:
    """Return the rows, the experts and the number of rows of each run of the program. No run is empty."""
    if not program.one_by_one:
        return [(slice(None), slice(None), len(arrived.keys))] * bool(len(arrived.keys))
    spans = enumerate(itertools.pairwise(itertools.accumulate(arrived.sizes(), initial=0)))
    return [(slice(start, stop), slice(at, at + 1), stop - start) for at, (start, stop) in spans if stop > start]


def _joined(parts: Sequence[list[Tensor]]) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else list(map(torch.cat, zip(*parts, strict=True)))


class Routes(NamedTuple):
    """The rounds of a layer's routing. If the first round's tokens have left already, `started` has them."""

    rounds: Sequence[Round]
    started: list[Travelling] | None = None

    def dispatch(self, at: int, tokens: Sequence[Tensor], half: Half) -> list[Travelling]:
        if at == 0 and self.started is not None:
            return [self.started.pop(0) for _ in tokens]
        return list(map(self.rounds[at].dispatch, tokens, half.tokens.values())) if at < len(self.rounds) else []


class _AllRows:
    """A copy of what the weights' gradients read, with the rows of all rounds sorted by expert."""

    def __init__(self, program: Program, steps: Steps, rounds: Sequence[Round]) -> None:
        self._program, self._inputs, arrivals = program, inputs_of_rest(program, steps), [x.arrived for x in rounds]
        self._others = {value for step in steps.rest for value in step.reads if not program.has_rows(value)}
        keys, order = torch.cat([each.keys for each in arrivals]).sort(stable=True)
        self._places = order.argsort().split([len(each.keys) for each in arrivals])
        ends = functools.reduce(torch.add, (each.ends for each in arrivals))
        sizes = functools.cache(lambda: np.sum([each.sizes() for each in arrivals], 0).tolist())
        self.arrived, self.held = Arrived(keys, ends, arrivals[0].first, sizes, {}), dict[Value, Tensor]()

    def add(self, at: int, helds: Sequence[Mapping[Value, Tensor]]) -> None:
        """Copy the rows of one round, which has one run of the program, or none if no row came."""
        for held in helds:
            self.held |= {value: held[value] for value in self._others & held.keys()}
            for value in self._inputs:
                extent = self._program.extents[value]
                if value not in self.held:
                    self.held[value] = held[value].new_empty(extent.of(len(self.arrived.keys)))
                self.held[value].index_copy_(extent.dim or 0, self._places[at], held[value])


class Experts:
    """Runs the forward or the backward of routed experts on one rank. `shapes` are those of its results there."""

    def __init__(
        self,
        program: Program,
        half: Half,
        steps: Steps,
        shapes: Sequence[Sequence[int]],
        device: torch.device,
        interpreter: Interpreter,
        only_state: bool,
    ) -> None:
        self._is_for_state, self._interpreter = only_state, interpreter
        self._program, self._half, self._steps, self._device = program, half, steps, device
        self._shapes = dict(zip(half.rows, shapes, strict=False)), shapes[len(half.rows) :]

    def run(
        self, routes: Routes, tokens: Sequence[Tensor], given: Sequence[Tensor], kept: Sequence[Kept] = ()
    ) -> tuple[list[Tensor], list[Kept]]:
        """Run all rounds, and return the results and, in forward, what backward needs.

        `given` has the stacks, followed by the shared values.
        """
        half, keeping = self._half, list[Kept]()
        returned: list[list[Tensor]] = []  # one list per round
        totals: dict[int, Tensor] = {}
        rows, experts = sum(len(each.arrived.keys) for each in routes.rounds), len(routes.rounds[0].arrived.ends)
        is_once = sums_once(self._program, half, self._steps, len(routes.rounds), rows, experts)
        joined = _AllRows(self._program, self._steps, routes.rounds) if is_once else None
        arriving, leaving = routes.dispatch(0, tokens, half), list[Callable[[], Tensor]]()
        for at, each in enumerate(routes.rounds):
            batches = _batches(self._program, each.arrived)
            helds = self._inputs(arriving, each.arrived, given, batches, kept[at] if kept else None)
            arriving = routes.dispatch(at + 1, tokens, half)
            results = self._results(helds, each.arrived, batches)
            # The next round's leg inside the node must not queue behind these results' leg between nodes.
            arriving = [coming.relayed() for coming in arriving]
            left, leaving = leaving, list(map(each.collect, results, half.rows.values()))
            del results
            if joined:
                joined.add(at, helds)
            else:
                self._sums(helds, each.arrived, batches, totals)
            keeping.append([[held[value] for value in self._program.kept] for held in helds if not kept])
            helds.clear()
            returned += [[wait() for wait in left]] if left else []
            del left
        if joined:
            self._sums([joined.held], joined.arrived, _batches(self._program, joined.arrived), totals)
        returned += [[wait() for wait in leaving]] if leaving else []
        results = _joined(returned) if returned else [self._unread(value) for value in half.rows]
        sums = [totals[at].to(value.dtype) if at in totals else self._zeros(at) for at, value in enumerate(half.sums)]
        return results + sums, keeping

    def _inputs(
        self, arriving: Sequence[Travelling], arrived: Arrived, given: Sequence[Tensor], batches: Batches, kept: Any
    ) -> list[dict[Value, Tensor]]:
        half, elements = self._half, [each.wait() for each in arriving]
        if self._program.one_by_one:
            pairs = zip(elements, half.tokens.values(), strict=True)
            elements = [arrived.pickings[repeats].take(tensor) for tensor, repeats in pairs]
        return [
            {value: tensor[own] for value, tensor in zip(self._steps.arriving, elements, strict=True)}
            | {value: tensor[experts] for value, tensor in zip(half.stacks, given, strict=False)}
            | dict(zip(half.shared, given[len(half.stacks) :], strict=True))
            | dict(zip(self._program.kept, kept[at] if kept else (), strict=False))
            for at, (own, experts, _) in enumerate(batches)
        ]

    def _results(self, helds: Sequence[dict[Value, Tensor]], arrived: Arrived, batches: Batches) -> Sequence[Tensor]:
        """Run the urgent steps, and return the elements that are sent back."""
        found, leaving = [], self._steps.leaving
        for held, (*_, count) in zip(helds, batches, strict=True):
            self._interpreter.run(self._steps.urgent, held, arrived, count)
            found.append([held[value] for value in leaving])
        if not found:
            return self._no_rows()[: len(leaving)]
        if not self._program.one_by_one:
            return found[0]
        return [
            arrived.pickings[repeats].put_back(x) for x, repeats in zip(_joined(found), leaving.values(), strict=True)
        ]

    def _sums(
        self, helds: Sequence[dict[Value, Tensor]], arrived: Arrived, batches: Batches, totals: dict[int, Tensor]
    ) -> None:
        """Run the other steps, and add the sums that they make to `totals`."""
        for held, (_, experts, count) in zip(helds, batches, strict=True):
            self._interpreter.run(self._steps.rest, held, arrived, count)
            self._add(totals, [] if self._is_for_state else [held[value] for value in self._half.sums], experts)

    def _no_rows(self) -> list[Tensor]:
        shapes: Mapping[Value, Sequence[int]] = self._shapes[0]
        return [torch.empty((0, *shapes[v][1:]), dtype=v.dtype, device=self._device) for v in self._half.rows]

    def _unread(self, value: Value) -> Tensor:
        return torch.empty(self._shapes[0][value], dtype=value.dtype, device=self._device)

    def _zeros(self, at: int) -> Tensor:
        return torch.zeros(self._shapes[1][at], dtype=self._half.sums[at].dtype, device=self._device)

    def _add(self, totals: dict[int, Tensor], terms: Sequence[Tensor], experts: slice) -> None:
        for at, term in enumerate(terms):
            if at >= len(self._half.stack_sums):  # a shared sum has too many terms for half precision
                wide = term.to(torch.promote_types(term.dtype, torch.float32))
                totals[at] = totals[at] + wide if at in totals else wide
            elif self._program.one_by_one:
                totals[at] = totals[at] if at in totals else self._zeros(at)
                totals[at][experts].add_(term)
            else:
                totals[at] = totals[at].add_(term) if at in totals else term
