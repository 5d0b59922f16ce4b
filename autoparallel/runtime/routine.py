"""Run one phase on one rank, piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autoparallel.lower.emit import emit
from autoparallel.lower.pieces import Piece, cut, likeness
from autoparallel.lower.rank import MeshRank
from autoparallel.runtime.labels import LabelledStage
from autoparallel.schedule.phases import Buffer, Phase
from autoparallel.schedule.placed import Placed
from compat.compile.stages import Stage

# Runs a stage through a compiler, given the seed and the stage's inputs.
Compiled = Callable[[Stage, torch.Tensor | None, list[Any]], Any]


class Stages:
    """One for each distinct piece of a program."""

    def __init__(self, placed: Placed, rank: MeshRank) -> None:
        self.placed, self._rank = placed, rank
        self._known: dict[Hashable, LabelledStage] = {}

    def of(self, piece: Piece) -> LabelledStage:
        key = likeness(piece, self.placed)
        if key not in self._known:
            self._known[key] = LabelledStage(emit(piece, self.placed, self._rank))
        return self._known[key]

    @property
    def met_inductor_backend(self) -> bool:
        return any(stage.met_inductor_backend for stage in self._known.values())


class Routine:
    def __init__(
        self, phase: Phase, received: Sequence[Buffer], saved: Sequence[Buffer], stages: Stages, is_backward: bool
    ) -> None:
        self._given, self._is_backward = [*received, *phase.sources.values()], is_backward
        self._sinks, self._saved = list(phase.sinks.values()), saved
        self._needed = {*filter(None, self._sinks), *saved}
        pieces = cut(phase, list(self._needed), stages.placed)
        last_reads = []
        for piece in reversed(pieces):
            last_reads.append([buffer for buffer in piece.inputs if buffer not in self._needed])
            self._needed.update(piece.inputs)
        self._runs = [(piece, stages.of(piece), piece.computes, last_reads.pop()) for piece in pieces]

    def run(self, seed: torch.Tensor | None, values: list[Any], compiled: Compiled | None) -> tuple[list[Any], ...]:
        """The sinks' tensors and the saved ones. `values` holds the received ones and the sources, and is emptied."""
        held = {buffer: value for buffer, value in zip(self._given, values, strict=True) if buffer in self._needed}
        values.clear()
        for piece, stage, computes, last_read in self._runs:
            inputs = [held[buffer] for buffer in piece.inputs]
            for buffer in last_read:
                del held[buffer]
            own_seed = seed + piece.first_draw if piece.first_draw and seed is not None else seed
            if compiled and computes:
                held.update(zip(piece.outputs, compiled(stage, own_seed, inputs), strict=True))
            else:
                held.update(
                    zip(piece.outputs, stage.run_eagerly(own_seed, inputs, piece.steps, self._is_backward), strict=True)
                )
        return [buffer and held[buffer] for buffer in self._sinks], [held[buffer] for buffer in self._saved]
