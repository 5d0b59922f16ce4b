"""Follow padding through the ops that cut, extend or count along a padded dimension."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autoparallel.ir.nodes import Node, Value, is_inexact
from autoparallel.ops import ranges
from autoparallel.ops.padding.facts import Corner, Facts, Positions, corners, facts_of, is_padded, unproved
from autoparallel.ops.ranges import ZERO, Range, joined
from autoparallel.ops.stretches import Stretch
from compat.capture.growth import HUGE, Grown

Ranges = dict[Corner, Range]
FROM_THE_END = "counts from its end"


class Line(NamedTuple):
    """A value seen along one dimension: the ranges of its real and added entries, in each corner of the others."""

    dim: int
    others: tuple[Stretch, ...]
    real: Ranges
    added: Ranges  # the same as `real` where that dimension is not padded
    tail: int = 0

    def facts(self, value: Value) -> Facts:
        """Return the line as the facts about a value with the same dimensions."""
        size = value.shape[self.dim]
        if not is_padded(size):
            return Facts(self.others, self.real)
        stretches = sorted([*self.others, Stretch(self.dim, 1, size)])
        at = [stretch.dim for stretch in stretches].index(self.dim)
        found = facts_of(stretches, lambda own: (self.added if own[at] else self.real)[(*own[:at], *own[at + 1 :])])
        return found._replace(tail=self.tail)

    def shifted(self, by: int) -> Line:
        """Return the line for a value that has lost the dimension (-1), or is about to get it (1)."""
        others = (each._replace(dim=each.dim + by) if each.dim >= self.dim else each for each in self.others)
        return self._replace(others=tuple(others))

    def everywhere(self, entries: Range) -> Ranges:
        return dict.fromkeys(self.real, entries)


def line_of(node: Node, value: Value, facts: Facts, dim: int, is_new: bool = False) -> Line:
    """Return the facts about a value as a line along `dim`. With `is_new`, the value lacks that dimension."""
    own = [] if is_new else [at for at, stretch in enumerate(facts.stretches) if stretch.dim == dim]
    is_last = own == [len(facts.stretches) - 1]
    if [facts.stretches[at].size for at in own] not in ([], list(value.shape[dim : dim + 1])):
        raise unproved(node, "mixes the padded dimension with another")
    if facts.tail and not is_last:
        raise unproved(node, "gets real entries behind the padding")
    if not own:
        return Line(dim, facts.stretches, facts.ranges, facts.ranges).shifted(int(is_new))
    (at,), rest = own, corners(len(facts.stretches) - 1)
    real, added = ({each: facts.ranges[(*each[:at], flag, *each[at:])] for each in rest} for flag in (False, True))
    return Line(dim, (*facts.stretches[:at], *facts.stretches[at + 1 :]), real, added, facts.tail)


def merged(*each: Ranges) -> Ranges:
    return {corner: joined(found[corner] for found in each) for corner in each[0]}


def _resized(node: Node, line: Line, front: int, back: int, before: Ranges, behind: Ranges) -> Line:
    """Add entries at the front and at the back of a padded line, or cut them where the number is negative."""
    real, added, tail = merged(line.real, before) if front > 0 else line.real, line.added, line.tail + back
    if tail < 0:  # the padded model keeps real entries that the unpadded one cuts
        return line._replace(real=real, added=merged(real, added), tail=0)
    if back > 0:
        first, real = next(iter(real)), merged(real, behind)
        if not line.tail and added[first].is_constant and behind[first].equals(added[first].low):
            return line._replace(real=real, added=merged(added, behind), tail=0)
        if any(stretch.dim > line.dim for stretch in line.others):
            raise unproved(node, "puts entries behind the padding")
    return line._replace(real=real, added=added, tail=tail)


def _dim(node: Node, value: Value) -> int:
    return node["dim"] % value.ndim


def _start(node: Node, whole: int, part: int) -> int:
    """Return where a slice starts. Raise UnprovedError if that depends on the padded size, or the step is not 1."""
    start = node["start"] or 0
    if node["step"] != 1 or (whole != part and (start < 0 or isinstance(start, Grown))):
        raise unproved(node, FROM_THE_END if node["step"] == 1 else "takes every few entries of it")
    return 0 if whole == part else start


def _is_tail(node: Node, line: Line, whole: int, part: int) -> bool:
    return isinstance(node["start"], Grown) and whole - line.tail <= node["start"] <= whole - part


def _is_head(node: Node, line: Line, part: int) -> bool:
    if line.tail and not is_padded(part):
        raise unproved(node, "gets real entries behind the padding")
    return not is_padded(part)


def sliced(node: Node, operands: Sequence[Facts]) -> Facts:
    source, (facts,) = node["self"], operands
    line = line_of(node, source, facts, dim := _dim(node, source))
    whole, part = source.shape[dim], node.result.shape[dim]
    if _is_tail(node, line, whole, part):
        return line.facts(node.result)
    start = _start(node, whole, part)
    if not is_padded(whole) or _is_head(node, line, part):  # such as a table of positions, cut to the length
        return line.facts(node.result)
    found = _resized(node, line, -start, start + part - whole, {}, {}).facts(node.result)
    if facts.positions:
        step = facts.positions.steps[[stretch.dim for stretch in facts.stretches].index(dim)]
        return found._replace(positions=facts.positions._replace(start=facts.positions.start + step * start))
    return found


def _written(node: Node, into: Line, source: Line, whole: int, part: int) -> Facts:
    """Return the facts about `into` after a slice of it is overwritten with `source`."""
    start, first = _start(node, whole, part), next(iter(source.real))
    if not is_padded(whole):
        if not (source.added[first].is_constant and into.real[first].equals(source.added[first].low)):
            raise unproved(node, "writes the padding into a tensor of fixed size")
        return source._replace(real=merged(source.real, source.added, into.real)).facts(node.result)
    if _is_head(node, into, part):
        return into._replace(real=merged(into.real, source.real)).facts(node.result)
    if into.tail or (start + part < whole and not into.real[first].equals(into.added[first].low)):
        raise unproved(node, FROM_THE_END)
    return _resized(node, source, start, whole - start - part, into.real, merged(into.real, into.added)).facts(
        node.result
    )


def slice_backward(node: Node, operands: Sequence[Facts]) -> Facts:
    gradient = node.operands[0]
    line = line_of(node, gradient, operands[0], dim := _dim(node, gradient))
    zeros = Line(dim, line.others, line.everywhere(ZERO), line.everywhere(ZERO))
    return _written(node, zeros, line, node.result.shape[dim], gradient.shape[dim])


def _alike(node: Node, lines: Sequence[Line]) -> Sequence[Line]:
    if len({line.others for line in lines}) > 1:
        raise unproved(node, "gets operands that are padded in different places")
    return lines


def _lines(node: Node, operands: Sequence[Facts], dim: int) -> Sequence[Line]:
    pairs = zip(node.operands, operands, strict=True)
    return _alike(node, [line_of(node, value, facts, dim, value.ndim < node.result.ndim) for value, facts in pairs])


def slice_scatter(node: Node, operands: Sequence[Facts]) -> Facts:
    into, source = _lines(node, operands, dim := _dim(node, node.result))
    return _written(node, into, source, node.result.shape[dim], node["src"].shape[dim])


def selected(node: Node, operands: Sequence[Facts]) -> Facts:
    """Return the facts about the result of an op that selects one entry, or writes one."""
    whole = node["self"] if node.kind == "aten::select" else node.result
    dim = _dim(node, whole)
    if node["index"] < 0 or isinstance(node["index"], Grown) or any(facts.tail for facts in operands):
        raise unproved(node, FROM_THE_END)
    if node.kind == "aten::select":
        line = line_of(node, whole, operands[0], dim).shifted(-1)
        return Facts(line.others, line.real)
    *into, source = _lines(node, operands, dim)
    target = into[0] if into else source._replace(real=source.everywhere(ZERO), added=source.everywhere(ZERO))
    return target._replace(real=merged(target.real, source.real)).facts(node.result)


def concatenated(node: Node, operands: Sequence[Facts]) -> Facts:
    lines = _lines(node, operands, dim := _dim(node, node.result))
    sizes = [value.shape[dim] for value in node.operands]
    at, *others = (at for at, size in enumerate(sizes) if is_padded(size))
    if others:
        raise unproved(node, "puts entries behind the padding")
    before, behind = (merged(*(x.real for x in part)) if part else {} for part in (lines[:at], lines[at + 1 :]))
    return _resized(node, lines[at], sum(sizes[:at]), sum(sizes[at + 1 :]), before, behind).facts(node.result)


def padded_dims(node: Node) -> list[int]:
    """Return the dimensions that a call of `constant_pad_nd` changes."""
    return sorted({node.result.ndim - 1 - at // 2 for at, amount in enumerate(node["pad"]) if amount})


def extended(node: Node, operands: Sequence[Facts]) -> Facts:
    dim, *others = padded_dims(node)
    if others or any(isinstance(amount, Grown) for amount in node["pad"]):
        raise unproved(node, "computes with its size")
    line = line_of(node, node["self"], operands[0], dim)
    front, back = node["pad"][2 * (node.result.ndim - 1 - dim) :][:2]
    fill = line.everywhere(ranges.of_number(node["value"]))
    return _resized(node, line, front, back, fill, fill).facts(node.result)


def running_sum(node: Node, operands: Sequence[Facts]) -> Facts:
    line = line_of(node, node["self"], operands[0], _dim(node, node.result))
    if line.tail:
        raise unproved(node, "gets real entries behind the padding")
    real, added = (
        {at: ranges.summed(x) for at, x in each.items()} for each in (line.real, merged(line.real, line.added))
    )
    return line._replace(real=real, added=added).facts(node.result)


def counted(node: Node, operands: Sequence[Facts]) -> Facts:
    start, stretches = node.args.get("start", 0), [Stretch(0, 1, node.result.shape[0])]
    if type(start) is not int or node.args.get("step", 1) != 1 or stretches[0].size > 3 * HUGE // 2:
        raise unproved(node, "computes with its size")
    positions = Positions((1,), start)
    found = facts_of(stretches, lambda corner: positions.range_in(stretches, corner))
    return found if is_inexact(node.result.dtype) else found._replace(positions=positions)


def triangle(node: Node, operands: Sequence[Facts]) -> Facts:
    (facts,), ndim = operands, node.result.ndim
    steps = tuple({ndim - 1: 1, ndim - 2: -1}.get(stretch.dim, 0) for stretch in facts.stretches)
    for dim in (ndim - 2, ndim - 1):
        if line_of(node, node["self"], facts, dim).tail:
            raise unproved(node, "gets real entries behind the padding")

    def range_in(corner: Corner) -> Range:
        is_square = {1, -1} <= set(steps) and type(node["diagonal"]) is int
        above = Positions(steps, -node["diagonal"]).range_in(facts.stretches, corner) if is_square else ranges.FINITE
        return ranges.either(
            ranges.compared("le" if node.kind == "aten::tril" else "ge", above), facts.ranges[corner], ZERO
        )

    return facts_of(facts.stretches, range_in)


HANDLERS: dict[str, Callable[[Node, Sequence[Facts]], Facts]] = {
    "aten::slice": sliced,
    "aten::slice_backward": slice_backward,
    "aten::slice_scatter": slice_scatter,
    "aten::select": selected,
    "aten::select_backward": selected,
    "aten::select_scatter": selected,
    "aten::cat": concatenated,
    "aten::constant_pad_nd": extended,
    "aten::cumsum": running_sum,
    "aten::arange": counted,
    "aten::tril": triangle,
    "aten::triu": triangle,
}


def works_along_padding(node: Node) -> bool:
    """Return whether one of the `HANDLERS` applies: the dimension that the op works along is a padded one."""
    if node.kind not in HANDLERS or not all(value.is_static for value in (*node.operands, node.result)):
        return False
    tensors = [value for value in (*node.operands, node.result) if value.ndim]
    ndim = max((value.ndim for value in tensors), default=0)
    if node.kind == "aten::constant_pad_nd":
        dims = padded_dims(node)
    else:
        dims = [node["dim"]] if "dim" in node.args else [-1] if node.kind == "aten::arange" else [-1, -2]
    return any(is_padded(value.shape[dim]) for value in tensors if value.ndim == ndim for dim in dims)
