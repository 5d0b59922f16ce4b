"""Round up the sizes that keep changing in a region's calls, where that is proved to change nothing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autoparallel.ir.names import argument_names
from autoparallel.ir.sharding.layout import Shape
from autoparallel.runtime.inputs import Mode
from autoparallel.runtime.padding import Padded
from autoparallel.runtime.proofs import Dim, GeneralCapture, Prover, Shapes, Verdict
from autoparallel.runtime.ragged import padded_to
from compat import CaptureError
from compat.trees import Tree, flatten

_BUCKETS_PER_DOUBLING, _UNIT = 8, 8
_NEAR = 1.125  # a size that has been captured serves the calls that are smaller by up to this factor
Sizes = dict[Dim, int]
Rounded = dict[str, tuple[Sequence[Dim], Verdict]]


class Given(NamedTuple):
    """A call as the caller made it."""

    mode: Mode
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tree: Tree
    leaves: dict[str, Any]
    shapes: dict[str, Shape]

    @staticmethod
    def of(mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
        found, tree = flatten((tuple(args), dict(kwargs)))
        leaves = dict(zip(argument_names(tree), found, strict=True))
        shapes = {name: tuple(leaf.shape) for name, leaf in leaves.items() if torch.is_tensor(leaf)}
        return Given(mode, args, kwargs, tree, leaves, shapes)


def numel_of(shapes: Shapes) -> int:
    return max(sum(map(math.prod, shapes.values())), 1)


class _History:
    """The sizes of the calls that have the same arguments."""

    def __init__(self, first: Shapes) -> None:
        self.first = first
        self.varying: set[Dim] = set()
        self.captured: list[Shapes] = []
        self.exact: dict[Dim, str] = {}  # why a dimension is not rounded up


class Buckets:
    """The size buckets of one region. Each rank rounds up its own sizes, once a dimension has had a second size."""

    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._histories: dict[Hashable, _History] = {}
        # Whether padding costs nothing, in calls with gradients and without. One capture then serves all smaller calls.
        self.is_free = {True: False, False: False}

    @property
    def reason(self) -> str:
        """Why some size that changes cannot be rounded up, or "" if all can."""
        return next((reason for each in self._histories.values() for reason in each.exact.values()), "")

    def to_captured(self, given: Given, largest_numel: int = 0) -> Padded | None:
        """Pad a call to captured sizes that are hardly larger than its own or the largest rank's, or return None.

        The ranks wait for the slowest, so work up to that rank's amount costs no time.
        """
        history, real = self._history(given), given.shapes
        if real in history.captured:
            return Padded(given.args, given.kwargs)
        most = _NEAR * max(numel_of(_rounded_up(real, history.varying - history.exact.keys())), largest_numel)
        most = math.inf if self.is_free[given.mode.grad] else most
        for shapes in sorted((each for each in history.captured if numel_of(each) <= most), key=numel_of):
            if padded := self._padded(given, history, shapes):
                return padded
        return None

    def to_new(self, given: Given, largest: Shapes) -> Padded:
        """Pad a call for a new capture, to the `largest` rank's bucket if it can, so that all capture equal sizes."""
        history, real = self._history(given), given.shapes
        if history.captured and _kind(given.mode, largest) == _kind(given.mode, real):
            history.varying |= {dim for dim in _dims(real) if _size(largest, dim) != _size(real, dim)}
            for round_up in (_doubled, _rounded_up)[not self.is_free[given.mode.grad] :]:
                if padded := self._padded(given, history, round_up(largest, history.varying - history.exact.keys())):
                    return padded
        for _ in range(2):  # the first attempt may find a dimension that has to stay exact
            if padded := self._padded(given, history, _rounded_up(real, history.varying - history.exact.keys())):
                return padded
        return Padded(given.args, given.kwargs)

    def note_capture(self, given: Given, padded: Padded) -> None:
        if (shapes := _with(given.shapes, padded.sizes)) not in (captured := self._history(given).captured):
            captured.append(shapes)

    def learns(self, uncut: Sequence[str], padded: Padded) -> bool:
        """Record which padding cannot be cut from the outputs, and return whether to pad the call again."""
        for what in uncut:
            dims = padded.rounded[what][0]
            self._histories[padded.kind].exact |= dict.fromkeys(dims, "the padding could not be cut from an output")
        return bool(uncut)

    def _history(self, given: Given) -> _History:
        real = given.shapes
        history = self._histories.setdefault(_kind(given.mode, real), _History(real))
        history.varying |= {dim for dim in _dims(real) if _size(real, dim) != _size(history.first, dim)}
        return history

    def _padded(self, given: Given, history: _History, shapes: Shapes) -> Padded | None:
        """Return the call at exactly these shapes, or None if that is not proved to change nothing."""
        real = given.shapes
        sizes = {dim: _size(shapes, dim) for dim in _dims(real) if _size(shapes, dim) != _size(real, dim)}
        if not sizes:
            return Padded(given.args, given.kwargs)
        # Dimensions that have always had the same size are padded alike.
        names = {dim: (_size(history.first, dim), _size(real, dim)) for dim in history.varying - history.exact.keys()}
        is_alike = len({(name, _size(shapes, dim)) for dim, name in names.items()}) == len(set(names.values()))
        if not (is_alike and all(dim in names and 0 < _size(real, dim) < size for dim, size in sizes.items())):
            return None
        try:
            general = self._prover.general(given.mode, given.tree, given.leaves, real, shapes, names)
        except CaptureError as error:
            history.exact |= dict.fromkeys(sizes, f"the model cannot be captured with symbolic sizes: {error.cause}")
            return None
        if (rounded := self._proved(given, general, history, sizes, names)) is None:
            return None
        padded = {name: padded_to(given.leaves[name], shapes[name], general.fill(name)) for name in real}
        args, kwargs = given.tree.unflatten((given.leaves | padded).values())
        originals = {id(tensor): given.leaves[name] for name, tensor in padded.items()}
        by_rank = {name: [shape] for name, shape in real.items()}
        return Padded(args, kwargs, by_rank, sizes, originals, rounded=rounded, kind=_kind(given.mode, real))

    def _proved(
        self, given: Given, general: GeneralCapture, history: _History, sizes: Sizes, names: Mapping[Dim, Hashable]
    ) -> Rounded | None:
        groups: dict[Hashable, list[Dim]] = defaultdict(list)
        for dim in sorted(sizes):
            groups[names[dim]].append(dim)
        # The lengths come first, since they vary most, and the fill values are settled by the first proof that passes.
        ordered = sorted(groups.values(), key=lambda dims: -dims[0][1])
        rounded: Rounded = {str(dims): (dims, general.verdict(dims, is_rows=False)) for dims in ordered}
        failures = {dim: verdict.failure for dims, verdict in rounded.values() for dim in dims if verdict.failure}
        history.exact |= failures
        real, leaves, shapes = given.shapes, given.leaves, _with(given.shapes, sizes)
        if failures or not all(self._prover.holds_for(general, given.tree, leaves, each) for each in (real, shapes)):
            return None

        def local() -> dict[str, torch.Tensor]:
            checked = _with(real, {dim: size for dim, size in sizes.items() if general.has_premises(dim)})
            return {name: padded_to(leaves[name], shape, general.fill(name)) for name, shape in checked.items()}

        return rounded if general.allows(sizes, local, shapes) else None


def _kind(mode: Mode, shapes: Shapes) -> Hashable:
    return mode.grad, frozenset((name, len(shape)) for name, shape in shapes.items())


def _dims(shapes: Shapes) -> list[Dim]:
    return [(name, dim) for name, shape in shapes.items() for dim in range(len(shape))]


def _size(shapes: Shapes, dim: Dim) -> int:
    return shapes[dim[0]][dim[1]]


def _with(shapes: Shapes, sizes: Mapping[Dim, int]) -> dict[str, Shape]:
    return {name: tuple(sizes.get((name, dim), n) for dim, n in enumerate(shape)) for name, shape in shapes.items()}


def _doubled(shapes: Shapes, dims: set[Dim]) -> dict[str, Shape]:
    """Round the lengths among `dims` up to powers of two."""
    return _with(shapes, {dim: max(_UNIT, 1 << (_size(shapes, dim) - 1).bit_length()) for dim in dims if dim[1]})


def _rounded_up(shapes: Shapes, dims: set[Dim]) -> dict[str, Shape]:
    """Round `dims` up to their size buckets. A small count of rows stays as it is, since each row is much work."""

    def bucket(size: int) -> int:
        unit = max(_UNIT, (1 << (size - 1).bit_length()) // (2 * _BUCKETS_PER_DOUBLING))
        return -(-size // unit) * unit

    lengths = {_size(shapes, dim) for dim in dims if dim[1] or _size(shapes, dim) >= _UNIT * _BUCKETS_PER_DOUBLING}
    rounded = (dim for dim in dims if _size(shapes, dim) in lengths)
    return _with(shapes, {dim: bucket(_size(shapes, dim)) for dim in rounded})
