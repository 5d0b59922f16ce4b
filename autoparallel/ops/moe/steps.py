"""Cut one half of a program into steps. A step is one line, or a run of light lines that a compiler fuses."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autoparallel.ir.nodes import Value
from autoparallel.ops.fusible import is_fusible
from autoparallel.ops.moe.program import PLAIN, PUT, TAKE, Half, Line, Program
from autoparallel.ops.registry import rule_of

_LEAST_GAIN = 3


class Step(NamedTuple):
    lines: Sequence[Line]
    reads: Sequence[Value]  # the values that it reads and does not make
    writes: Sequence[Value]  # those that it makes and that outlive it
    done: Sequence[Value]  # those of both that can be freed after it

    @property
    def is_fused(self) -> bool:
        return len(self.lines) > 1


class Steps(NamedTuple):
    """The steps of a half. The `urgent` ones turn the elements that are `arriving` into those that are `leaving`.

    Both map to how many slots one element serves. A program that runs one expert at a time takes and returns rows.
    """

    arriving: dict[Value, int]
    urgent: list[Step]
    leaving: dict[Value, int]
    rest: list[Step]  # these run while the results travel

    def repeats(self, line: Line) -> int:
        return self.arriving[line.reads[0]] if line.role == TAKE else self.leaving[line.writes[0]]


@functools.lru_cache(maxsize=256)
def steps_of(program: Program, half: Half, fuses: bool, only_state: bool) -> Steps:
    """Return the steps of a half. With `only_state`, they end as soon as all that backward reads is made."""
    (urgent, rest), arriving, leaving = half.in_turn, half.tokens, {} if only_state else half.rows
    kept = program.kept if half is program.forward else []
    if only_state:
        lines = [*urgent, *rest]
        urgent, rest = lines[: max((at for at, x in enumerate(lines, 1) if {*x.writes} & {*kept}), default=0)], []
    if not program.one_by_one:
        takes = [Line(TAKE, value.node, [replace(value)], [value]) for value in arriving]
        puts = [Line(PUT, value.node, [value], [replace(value)]) for value in leaving]
        arriving = {line.reads[0]: arriving[line.writes[0]] for line in takes}
        leaving = {line.writes[0]: leaving[line.reads[0]] for line in puts}
        urgent = [*takes, *urgent, *puts]
    first, second = (list(_fused(x, program)) if fuses else [[line] for line in x] for x in (urgent, rest))
    needed, steps = {*kept, *(() if only_state else half.sums)}, list[Step]()
    for at, run in reversed(list(enumerate([*first, *second], 1))):
        needed.update(leaving if at == len(first) else ())
        made = [value for line in run for value in line.writes]
        reads = list(dict.fromkeys(value for line in run for value in line.reads if value not in made))
        writes = [value for value in made if value in needed or len(run) == 1]
        steps.insert(0, Step(run, reads, writes, [value for value in (*reads, *writes) if value not in needed]))
        needed.update(reads)
    return Steps(arriving, steps[: len(first)], leaving, steps[len(first) :])


def _fused(lines: Sequence[Line], program: Program) -> Iterator[list[Line]]:
    """Yield the lines in runs that a compiler fuses. A view of what a run does not make goes before the run."""

    def is_light(line: Line) -> bool:
        if line.role != PLAIN or program.is_view(line):
            return line.role in (PLAIN, TAKE, PUT)
        return is_fusible(line.node, rule_of(line.node))

    for are_light, group in itertools.groupby(lines, is_light):
        run, made = list[Line](), set[Value]()
        for line in group:
            if not are_light or (program.is_view(line) and made.isdisjoint(line.reads)):
                yield [line]
            else:
                run.append(line)
                made.update(line.writes)
        works = [line for line in run if not program.is_view(line)]
        gains = len(works) > 1 and any(line.role == PLAIN for line in works)
        yield from [run] if gains else ([line] for line in run)


def inputs_of_rest(program: Program, steps: Steps) -> list[Value]:
    """Return the values with rows that the steps after the urgent ones read, and do not make."""
    made = {value for step in steps.rest for value in step.writes}
    read = dict.fromkeys(value for step in steps.rest for value in step.reads)
    return [value for value in read if value not in made and program.has_rows(value)]


def sums_once(program: Program, half: Half, steps: Steps, rounds: int, rows: float, experts: int) -> bool:
    """Return whether the weights' gradients are computed once for all rounds, from a copy of all their rows.

    Otherwise each round's are added to the earlier ones, which is slow for few rows of large experts, but hides more of
    the all-to-alls. So the copy must move far fewer bytes.
    """
    inputs = inputs_of_rest(program, steps)
    if (
        program.one_by_one
        or half is program.forward
        or any(program.extents[x].of(1)[program.row_dim(x) or 0] > 1 for x in inputs)
    ):
        return False
    adding = 3 * (rounds - 1) * experts * sum(program.expert_numel(value) * value.itemsize for value in half.stack_sums)
    return adding > _LEAST_GAIN * 2 * rows * program.row_nbytes(inputs) > 0


def most_row_nbytes(program: Program, steps: Steps) -> int:
    """Return the most bytes per row that are alive at once, besides those that are kept for backward or travel."""
    alive, kept, most = {*steps.arriving}, program.row_nbytes(program.kept), 0
    for step in (*steps.urgent, *steps.rest):
        alive.update(step.writes)
        most = max(most, program.row_nbytes([*alive, *program.kept]) - kept)
        alive.difference_update(step.done)
    return most
