"""Bring the ranks' inputs to common sizes, and round those up to a few buckets where that provably changes nothing."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from autoparallel.ir.sharding.layout import Shape
from autoparallel.runtime.averaging import GivenRows
from autoparallel.runtime.inputs import Mode
from autoparallel.runtime.proofs import Dim, Prover, Verdict
from autoparallel.runtime.ragged import RaggedCall, Sizes
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import Purpose
from autoparallel.runtime.regrouping import RowMove
from autoparallel.search.fills import Fills
from compat import CaptureError, JointGraph
from compat.trees import flatten

# The lengths of the size buckets, as fractions of the sample's.
_BUCKETS = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 13 / 16, 7 / 8, 15 / 16, 1)
_LENGTH_UNIT = 8  # tensor cores like it
ROWS, LENGTHS = "rows", "lengths"


class Padded(NamedTuple):
    """A call after padding, in which the local inputs are valid shards of global tensors."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: Mapping[str, Sequence[Shape]] = {}  # each local input's shape on each rank, before it was padded
    sizes: Mapping[Dim, int] = {}  # the local size of each dimension that some rank has padded
    originals: Mapping[int, Tensor] = {}  # the unpadded tensors, by the id of the padded ones
    moves: Mapping[str, RowMove] = {}  # for the inputs whose rows were moved between ranks
    rows: GivenRows = MappingProxyType({})
    # For the rows and for the lengths, if they were rounded up: those dimensions, and the proof's verdict.
    rounded: Mapping[str, tuple[Sequence[Dim], Verdict]] = {}
    kind: Hashable = None


class Padder:
    """Pads the inputs of each call. Every rank calls it at the same time.

    `exact` says, for each kind of call, why its rows or lengths are not rounded up.
    """

    def __init__(self, job: Job, fills: Fills, joint: JointGraph, prover: Prover) -> None:
        self._job, self._fills, self._joint, self._prover = job, fills, joint, prover
        self.exact: dict[tuple[Hashable, str], Verdict] = {}

    def __call__(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Padded:
        peers = self._job.peers
        with peers.propagate_errors():
            leaves, tree = flatten(self._joint.respell(args, kwargs))
        call = RaggedCall(self._job, self._fills, mode, tree, leaves)
        longest, buckets, rows = *self._lengths(call), self._rows(call)
        rounded: dict[str, tuple[Sequence[Dim], Verdict]] = {}
        if longest or buckets or rows:
            with peers.propagate_errors():
                rounded = self._proved(call, longest, buckets, rows)
            missing = peers.agree([each not in rounded for each in (ROWS, LENGTHS)], Purpose.CALL, self._job.identity)
            rounded = {each: rounded[each] for each, lacks in zip((ROWS, LENGTHS), missing, strict=True) if not lacks}
        sizes = longest | (buckets if LENGTHS in rounded else {}) | (rows if ROWS in rounded else {})
        with peers.propagate_errors():
            padded = {name: call.padded(name, sizes) for name in call.local}
        split = {dim: (axes, call.counts(dim)) for dim, axes in call.split.items() if not dim[1]}
        moves = {
            dim[0]: RowMove(self._job, axes, counts, call.chunks(dim))
            for dim, (axes, counts) in split.items()
            if dim not in sizes and counts != call.chunks(dim)
        }
        padded |= {name: move(padded[name]) for name, move in moves.items()}
        given_rows = {
            axes: (counts, None if dim[0] in moves else len(call.local[dim[0]]))
            for dim, (axes, counts) in split.items()
        }
        originals = {id(padded[name]): x for name, x in call.local.items()}
        args, kwargs = tree.unflatten(padded.get(name, leaf) for name, leaf in call.leaves.items())
        return Padded(args, kwargs, call.given, sizes, originals, moves, given_rows, rounded, call.kind)

    def _unnamed_twin(self, call: RaggedCall, dim: Dim) -> str | None:
        """Return an input that has the same sizes as a dimension, and no fill value."""
        twins = (name for (name, at), each in call.needs.items() if (at, each) == (dim[1], call.needs[dim]))
        return next((name for name in twins if not self._fills.has(name)), None)

    def _lengths(self, call: RaggedCall) -> tuple[Sizes, Sizes]:
        """Return the lengths that are padded to the longest of the ranks', and those that a bucket makes longer."""
        longest, tops = {}, {}
        for dim, each in call.needs.items():
            name, top = dim[0], call.tops.get(dim)
            if not self._fills.has(name) or dim in call.split or not (top or dim[1]):
                continue
            other = self._unnamed_twin(call, dim)
            if len(set(each)) > 1:
                if other:
                    raise ValueError(f"The ranks' {other} differ in size, as their {name} do. Give pad a value for it.")
                longest[dim] = max(each)
            if top and not (other or call.is_features(dim)):
                tops[dim] = top
        needs = {dim: max(call.needs[dim]) for dim in tops}
        share = next(r for r in _BUCKETS if all(_bucket(top, r) >= min(needs[dim], top) for dim, top in tops.items()))
        sizes = {dim: _at_least(needs[dim], _bucket(top, share)) for dim, top in tops.items()}
        return longest, {dim: size for dim, size in sizes.items() if size > needs[dim]}

    def _rows(self, call: RaggedCall) -> Sizes:
        """Return the number of rows that each rank pads its inputs to, where some rank has fewer."""
        dims = [
            dim for dim in call.split if not dim[1] and self._fills.has(dim[0]) and not self._unnamed_twin(call, dim)
        ]
        sizes = {dim: _at_least(max(call.needs[dim]), -(-call.tops[dim] // call.pieces(dim))) for dim in dims}
        return {dim: size for dim, size in sizes.items() if size > min(call.needs[dim])}

    def _proved(
        self, call: RaggedCall, longest: Sizes, buckets: Sizes, rows: Sizes
    ) -> dict[str, tuple[Sequence[Dim], Verdict]]:
        """Return which of the rows and the lengths are proved safe to round up.

        Each is safe with or without the other.
        """
        wanted = {LENGTHS: buckets, ROWS: rows}
        asked = {what: dims for what, dims in {LENGTHS: longest | buckets, ROWS: rows}.items() if dims}
        verdicts = {what: self.exact[call.kind, what] for what in asked if (call.kind, what) in self.exact}
        found: dict[str, tuple[Sequence[Dim], Verdict]] = {}
        if verdicts.keys() != asked.keys():
            real = call.shapes({})
            try:
                general = self._prover.general(
                    call.mode, call.tree, call.leaves, real, call.shapes(buckets | rows), call.symbols()
                )
            except CaptureError as error:
                general, failure = None, f"the model cannot be captured with symbolic sizes: {error}"
            for what in (what for what in asked if what not in verdicts):
                verdicts[what] = verdict = general.verdict(asked[what], what == ROWS) if general else Verdict(failure)
                if verdict.failure:
                    self._leave_exact(call.kind, what, verdict)
                elif general and wanted[what]:
                    both = [wanted[what], *([buckets | rows] if found else [])]
                    if all(
                        self._prover.holds_for(general, call.tree, call.leaves, call.shapes(x)) for x in ({}, *both)
                    ):
                        found[what] = list(wanted[what]), verdict

            def local() -> dict[str, Tensor]:
                return {name: call.padded(name, longest | buckets) for name in call.local}

            if general and LENGTHS in found and not general.allows(buckets, local, call.shapes(buckets)):
                del found[LENGTHS]
        if longest and (cause := verdicts[LENGTHS].from_the_end):
            raise ValueError(f"The ranks' {next(iter(longest))[0]} differ in size, and cannot be padded: {cause}.")
        return found

    def _leave_exact(self, kind: Hashable, what: str, verdict: Verdict) -> None:
        self.exact[kind, what] = verdict
        if what == LENGTHS and self._job.peers.is_first:
            warnings.warn(
                f"Lengths are not rounded up, since that might change the results: {verdict.failure}. Each new length "
                "is captured when it is first used, which is slow. Pad the batches to a few lengths to avoid that.",
                stacklevel=2,
            )

    def learns(self, uncut: Sequence[str], padded: Padded) -> bool:
        """Record which padding cannot be cut from the outputs, and return whether to pad the call again."""
        for what in uncut:
            self._leave_exact(padded.kind, what, Verdict("the padding could not be cut from an output"))
        return bool(uncut)


def _bucket(top: int, share: float) -> int:
    return min(top, _LENGTH_UNIT * math.ceil(top * share / _LENGTH_UNIT))


def _at_least(need: int, size: int) -> int:
    """Return `size` if it covers `need`, or else `need` rounded up to a power of two."""
    return size if need <= size else 1 << (need - 1).bit_length()
