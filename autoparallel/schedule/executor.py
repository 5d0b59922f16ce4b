"""The executor: it runs the instructions of one phase on one rank, piece by piece."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch

from autoparallel.ops.step_cache import StepCache, running
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.lower.emit import emit
from autoparallel.schedule.lower.in_place import overwritten
from autoparallel.schedule.lower.labels import AnnotatedCode
from autoparallel.schedule.lower.pieces import Piece, cut, has_replicas_to_keep_equal, likeness
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.placed import Placed
from compat.compile.pieces import PieceCode

# Runs the code of a piece through a compiler, given the seed and the piece's inputs.
Compiled = Callable[[PieceCode, torch.Tensor | None, list[Any]], Any]


class Looped(Protocol):
    """The interface of an object that runs a loop instruction, such as a chunked loss."""

    code_caches: list[CodeCache]

    def run(self, inputs: list[Any], compiled: Compiled | None) -> list[Any]: ...


class CodeCache:
    """A cache of the emitted code of a program, with one entry for each distinct piece."""

    def __init__(self, placed: Placed, rank: MeshRank) -> None:
        self.placed, self._rank = placed, rank
        self._known: dict[Hashable, AnnotatedCode] = {}
        self._loops: dict[Instruction, Looped] = {}

    def of(self, piece: Piece) -> AnnotatedCode:
        key = likeness(piece, self.placed)
        if key not in self._known:
            functional, spent = functools.partial(emit, piece, self.placed, self._rank), overwritten(piece, self.placed)
            must_agree = has_replicas_to_keep_equal(piece, self.placed)
            self._known[key] = AnnotatedCode(functional(spent), functional, must_agree)
        return self._known[key]

    def of_loop(self, instr: Instruction, is_backward: bool) -> Looped:
        if instr not in self._loops:
            self._loops[instr] = instr.looped(self._rank, is_backward)
        return self._loops[instr]

    @property
    def met_inductor_backend(self) -> bool:
        inner = (cache.met_inductor_backend for loop in self._loops.values() for cache in loop.code_caches)
        return any(x.met_inductor_backend for each in self._known.values() for x in each.compiled.values()) or any(
            inner
        )


class Routine:
    """The code of one phase on one rank. It runs the pieces in order, and frees each tensor after its last use."""

    def __init__(
        self,
        phase: Phase,
        received: Sequence[Buffer],
        saved: Sequence[Buffer],
        code_cache: CodeCache,
        is_backward: bool,
    ) -> None:
        self._given, self._is_backward = [*received, *phase.sources.values()], is_backward
        self._sinks, self._saved = list(phase.sinks.values()), saved
        self._needed = {*filter(None, self._sinks), *saved}
        pieces = cut(phase, list(self._needed), code_cache.placed)
        last_reads = []
        for piece in reversed(pieces):
            last_reads.append({*piece.inputs} - self._needed)
            self._needed.update(piece.inputs)
        codes = (
            code_cache.of_loop(piece.instructions[0], is_backward)
            if piece.instructions[0].is_loop
            else code_cache.of(piece)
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
        cache: StepCache | None = None,
    ) -> tuple[list[Any], ...]:
        """Run the phase, and return the sinks' tensors and the saved tensors.

        `values` holds the received tensors and then the sources' tensors. It is emptied, so that they can be freed.
        """
        held = {buffer: value for buffer, value in zip(self._given, values, strict=True) if buffer in self._needed}
        values.clear()
        for piece, code, computes, last_read in self._runs:
            inputs = [held[buffer] for buffer in piece.inputs]
            for buffer in last_read:
                del held[buffer]
            own_seed = seed + piece.first_draw if piece.first_draw and seed is not None else seed
            with running(piece.instructions, cache):
                if not isinstance(code, AnnotatedCode):
                    results = code.run(inputs, compiled)
                elif compiled and computes:
                    results = compiled(code.to_compile(inputs), own_seed, inputs)
                else:
                    results = code.run_eagerly(own_seed, inputs, piece.instructions, self._is_backward)
            held.update(zip(piece.outputs, results, strict=True))
            del results  # or they would outlive their last reader
        return [buffer and held[buffer] for buffer in self._sinks], [held[buffer] for buffer in self._saved]
