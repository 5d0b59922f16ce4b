"""Prove that the experts' hidden units may be split over ranks, which is tensor parallelism inside an expert.

Those are the units that the last product of forward sums over. Every line must treat them independently or sum over
them, and every line after such a sum must be linear in it, so that the results are the ranks' terms of a sum.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from autoparallel.ir.nodes import Value, is_inexact
from autoparallel.ops.moe.program import (
    LOOKUP,
    PLAIN,
    PRODUCT,
    ROWS_GRADIENT,
    SHAPE_ARGUMENTS,
    SPLITS,
    STACK_GRADIENT,
    TOTAL,
    Hidden,
    Line,
    Program,
)
from autoparallel.ops.registry import is_random, rule_of
from autoparallel.ops.slots import may_split, shrinking, slot_of
from autoparallel.ops.stretches import Stretch


class _NotSplitError(Exception):
    """The hidden units could not be proved independent."""


def _require(condition: object) -> None:
    if not condition:
        raise _NotSplitError


def find_hidden(program: Program) -> Hidden | None:
    """Return where a program of grouped products has its hidden units, or None if they may not be split."""
    products = [line for line in program.forward.lines if line.role == PRODUCT]
    if len(products) > 1 and products[-1].reads[1].ndim == 3:
        with contextlib.suppress(_NotSplitError):
            return _hidden(program, products[-1].reads[0])
    return None


def _hidden(program: Program, seed: Value) -> Hidden:
    halves = program.forward, program.backward
    lines, touching = [line for half in halves for line in half.lines], defaultdict[Value, list[Line]](list)
    for line in lines:
        for value in (*line.reads, *line.writes):
            touching[value].append(line)
    marks, waiting = {seed: Stretch(1, 1, seed.shape[1])}, [seed]
    found: dict[int, Sequence[Stretch | None]] = {}
    while waiting:
        value = waiting.pop()
        for line in touching[value]:
            own = _through(line, value, marks[value])
            _require(found.setdefault(id(line), own) == own)
            for other, mark in zip((*line.reads, *line.writes), own, strict=True):
                if mark and other not in marks:
                    marks[other] = mark
                    waiting.append(other)
    pending: set[Value] = set()
    for line in lines:
        _require([marks.get(x) for x in (*line.reads, *line.writes)] == found[id(line)] if id(line) in found else True)
        sums = [value for value in line.writes if value not in marks]
        # Ranks draw different numbers, which is right only for units of their own.
        _require(not (line.role == PLAIN and sums and is_random(line.node, rule_of(line.node))))
        if not pending.isdisjoint(line.reads):
            _require(id(line) not in found and _is_linear(line, pending, program))
            pending.update(line.writes)
        elif id(line) in found:
            pending.update(sums)
    stacks = {value for half in halves for value in (*half.stacks, *half.stack_sums)}
    edges = {value for half in halves for value in (*half.tokens, *half.rows, *half.shared, *half.shared_sums)}
    _require(edges.isdisjoint(marks))
    _require(all(mark.dim if value in stacks else value in program.extents for value, mark in marks.items()))
    return Hidden(seed.shape[1], marks, frozenset(pending))


def _through(line: Line, value: Value, mark: Stretch) -> list[Stretch | None]:
    """Return where each value that a line reads or writes has the units, given where one of them has."""
    at = [*line.reads, *line.writes].index(value)
    if line.role != PLAIN:
        patterns = _patterns(line)
        _require(at < len(patterns) and (letter := patterns[at][mark.dim]) not in "ne")
        return [mark._replace(dim=each.index(letter)) if letter in each else None for each in patterns]
    node = line.node
    _require(all(x.shape == own.shape for x, own in zip(line.reads, node.operands, strict=True) if x is value))
    rule = rule_of(node)
    is_resized = node.kind in SPLITS or any(node.args.get(name) for name in SHAPE_ARGUMENTS)
    _require(not (rule.local or rule.addends or rule.fallback) and (is_resized or not rule.adapt))
    slot = slot_of(rule, [*rule.operands, *(rule.results[x.index] for x in node.values)][at], mark)
    _require(slot and may_split(node, rule, slot))
    assert slot is not None
    stretches = shrinking(node, rule, slot, mark.size)
    return [*stretches.operands, *stretches.values]


def _patterns(line: Line) -> list[str]:
    """Return a letter for each dimension of a line's values. The rows are `n` and the experts `e`."""
    if line.role == PRODUCT:
        return ["nk", "ekj", "nj"] if line.reads[1].ndim == 3 else ["kn", "nj", "ekj"]
    rest = "".join(map(str, range(line.writes[0].ndim - 1)))
    others = {ROWS_GRADIENT: "nj ekj nk", STACK_GRADIENT: "nk ekj nj ekj"}
    return (others | {LOOKUP: f"e{rest} n{rest}", TOTAL: f"n{rest} e{rest}"}).get(line.role, "").split()


def _is_linear(line: Line, pending: set[Value], program: Program) -> bool:
    """Return whether a line gives terms of its result when it reads the terms of the `pending` sums."""
    places = tuple(at for at, value in enumerate(line.reads) if value in pending)
    if line.role != PLAIN:
        return len(places) == 1
    if program.is_view(line) or line.node.kind == "aten::_to_copy":
        return all(value.dtype and is_inexact(value.dtype) for value in line.writes)
    return places in rule_of(line.node).linear
