"""Run one phase on one rank, piece by piece."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autoparallel.lower.chunks import ChunkLoop, results_of
from autoparallel.lower.emit import emit
from autoparallel.lower.in_place import overwritten
from autoparallel.lower.pieces import Piece, cut, has_replicas_to_keep_equal, likeness
from autoparallel.lower.rank import MeshRank
from autoparallel.lower.surveys import StepSurveys, running
from autoparallel.runtime.labels import LabelledStage
from autoparallel.schedule.phases import Buffer, Chunking, Phase
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import local_shape
from compat.compile.stages import Stage

# Runs a stage through a compiler, given the seed and the stage's inputs.
Compiled = Callable[[Stage, torch.Tensor | None, list[Any]], Any]


class Stages:
    """One for each distinct piece of a program."""

    def __init__(self, placed: Placed, rank: MeshRank) -> None:
        self.placed, self._rank = placed, rank
        self._known: dict[Hashable, LabelledStage] = {}
        self._chunked: dict[Chunking, _Chunked] = {}

    def of(self, piece: Piece) -> LabelledStage:
        key = likeness(piece, self.placed)
        if key not in self._known:
            functional, spent = functools.partial(emit, piece, self.placed, self._rank), overwritten(piece, self.placed)
            must_agree = has_replicas_to_keep_equal(piece, self.placed)
            self._known[key] = LabelledStage(functional(spent), functional if spent else None, must_agree)
        return self._known[key]

    def of_chunks(self, chunks: Chunking, is_backward: bool) -> _Chunked:
        if chunks not in self._chunked:
            self._chunked[chunks] = _Chunked(chunks, self._rank, is_backward)
        return self._chunked[chunks]

    @property
    def met_inductor_backend(self) -> bool:
        inner = (stages.met_inductor_backend for chunked in self._chunked.values() for stages in chunked.stages)
        return any(each.met_inductor_backend for each in self._known.values()) or any(inner)


class _Chunked:
    """Chunks of one size run the same code."""

    def __init__(self, chunks: Chunking, rank: MeshRank, is_backward: bool) -> None:
        self._loop, self.stages, self._routines = ChunkLoop(chunks, rank.coords), list[Stages](), list[Routine]()
        phase, known = Phase(steps=chunks.steps), dict[Hashable, Routine]()
        for own in map(rank.in_chunk, range(chunks.count)):
            sizes = tuple(local_shape(b.value.shape, b.layout, chunks.placed.mesh, own.coords) for b in phase.made())
            if sizes not in known:
                self.stages.append(Stages(chunks.placed, own))
                known[sizes] = Routine(phase, chunks.inputs, results_of(chunks), self.stages[-1], is_backward)
            self._routines.append(known[sizes])

    def run(self, inputs: list[Any], compiled: Compiled | None) -> list[Any]:
        return self._loop.run(inputs, lambda chunk, pieces: self._routines[chunk].run(None, pieces, compiled)[1])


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
            last_reads.append({*piece.inputs} - self._needed)
            self._needed.update(piece.inputs)
        codes = (
            stages.of_chunks(chunks, is_backward) if (chunks := piece.steps[0].chunks) else stages.of(piece)
            for piece in pieces
        )
        self._runs = [
            (piece, code, piece.computes, last_reads.pop()) for piece, code in zip(pieces, codes, strict=True)
        ]

    def run(
        self,
        seed: torch.Tensor | None,
        values: list[Any],
        compiled: Compiled | None,
        surveys: StepSurveys | None = None,
    ) -> tuple[list[Any], ...]:
        """The sinks' tensors and the saved ones. `values` holds the received ones and the sources, and is emptied."""
        held = {buffer: value for buffer, value in zip(self._given, values, strict=True) if buffer in self._needed}
        values.clear()
        for piece, stage, computes, last_read in self._runs:
            inputs = [held[buffer] for buffer in piece.inputs]
            for buffer in last_read:
                del held[buffer]
            own_seed = seed + piece.first_draw if piece.first_draw and seed is not None else seed
            with running(piece.steps, surveys):
                if isinstance(stage, _Chunked):
                    results = stage.run(inputs, compiled)
                elif compiled and computes:
                    results = compiled(stage, own_seed, inputs)
                else:
                    results = stage.run_eagerly(own_seed, inputs, piece.steps, self._is_backward)
            held.update(zip(piece.outputs, results, strict=True))
            del results  # or they would outlive their last reader
        return [buffer and held[buffer] for buffer in self._sinks], [held[buffer] for buffer in self._saved]
