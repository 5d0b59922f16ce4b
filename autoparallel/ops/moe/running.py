"""Run one rank's forward or backward of routed experts: in each round, rows arrive, are computed on and leave."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.nodes import Value
from autoparallel.ops.moe.program import Arrived, Half, Interpreter, Program
from autoparallel.ops.moe.routing import Round

Kept = list[list[Tensor]]  # what one round saves for backward, for each run of the program


def _batches(program: Program, arrived: Arrived) -> list[tuple[slice, slice, int]]:
    """Return the rows, the experts and the number of rows of each run of the program. No run is empty."""
    if not program.one_by_one:
        return [(slice(None), slice(None), len(arrived.keys))] * bool(len(arrived.keys))
    spans = enumerate(itertools.pairwise(itertools.accumulate(arrived.sizes(), initial=0)))
    return [(slice(start, stop), slice(at, at + 1), stop - start) for at, (start, stop) in spans if stop > start]


def _joined(parts: Sequence[list[Tensor]]) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else list(map(torch.cat, zip(*parts, strict=True)))


class Experts:
    """Runs the forward or the backward of routed experts on one rank.

    `shapes` are those of the half's results on this rank. With `only_state`, no rows are sent back.
    """

    def __init__(
        self,
        program: Program,
        half: Half,
        shapes: Sequence[Sequence[int]],
        device: torch.device,
        kernel: Callable[[Any], Any],
        only_state: bool,
    ) -> None:
        self._is_for_state = only_state
        self._program, self._half, self._device = program, half, device
        self._shapes = dict(zip(half.rows, shapes, strict=False)), shapes[len(half.rows) :]
        self._interpreter = Interpreter(program, half, device, kernel)

    def run(
        self, rounds: Sequence[Round], tokens: Sequence[Tensor], given: Sequence[Tensor], kept: Sequence[Kept] = ()
    ) -> tuple[list[Tensor], list[Kept]]:
        """Run all rounds, and return the results and, in forward, what backward needs.

        `given` has the stacks, followed by the shared values.
        """
        half, keeping = self._half, list[Kept]()
        returned: list[list[Tensor]] = []  # one list per round
        totals: dict[int, Tensor] = {}

        def dispatch(at: int) -> list[Callable[[], Tensor]]:
            return list(map(rounds[at].dispatch, tokens, half.tokens.values())) if at < len(rounds) else []

        arriving, leaving = dispatch(0), list[Callable[[], Tensor]]()
        for at, each in enumerate(rounds):
            batches = _batches(self._program, each.arrived)
            helds = self._inputs([wait() for wait in arriving], given, batches, kept[at] if kept else None)
            arriving = dispatch(at + 1)
            rows = self._rows(helds, each.arrived, batches)
            left, leaving = leaving, [] if self._is_for_state else list(map(each.collect, rows, half.rows.values()))
            for held, (_, experts, count) in zip(helds, batches, strict=True):
                self._add(totals, self._interpreter.sums(held, each.arrived, count), experts)
            keeping.append([[held[value] for value in self._program.kept] for held in helds if not kept])
            del helds, rows
            returned += [[wait() for wait in left]] if left else []
            del left
        returned += [[wait() for wait in leaving]] if leaving else []
        results = _joined(returned) if returned else [self._unread(value) for value in half.rows]
        sums = [totals[at].to(value.dtype) if at in totals else self._zeros(at) for at, value in enumerate(half.sums)]
        return results + sums, keeping

    def _inputs(
        self, rows: Sequence[Tensor], given: Sequence[Tensor], batches: Sequence[tuple[slice, slice, int]], kept: Any
    ) -> list[dict[Value, Tensor]]:
        half = self._half
        return [
            {value: tensor[own] for value, tensor in zip(half.tokens, rows, strict=True)}
            | {value: tensor[experts] for value, tensor in zip(half.stacks, given, strict=False)}
            | dict(zip(half.shared, given[len(half.stacks) :], strict=True))
            | dict(zip(self._program.kept, kept[at] if kept else (), strict=False))
            for at, (own, experts, _) in enumerate(batches)
        ]

    def _rows(
        self, helds: Sequence[dict[Value, Tensor]], arrived: Arrived, batches: Sequence[tuple[slice, slice, int]]
    ) -> Sequence[Tensor]:
        found = [self._interpreter.rows(held, arrived, count) for held, (*_, count) in zip(helds, batches, strict=True)]
        return _joined(found) if found else self._no_rows()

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
