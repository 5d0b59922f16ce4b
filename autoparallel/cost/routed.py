"""The time and the workspace of routed experts on the busiest rank: those of the calls that `experts/` makes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.compute import VECTOR_NBYTES, copy_seconds, pass_of
from autoparallel.cost.masked import READ_SECONDS
from autoparallel.cost.moves import Interlude
from autoparallel.experts.program import LOOKUP, PLAIN, TOTAL, Half, Line, Program
from autoparallel.experts.splits import IMBALANCE, half_of, line_flops, rounds_of
from autoparallel.graph.kinds import ROUTE
from autoparallel.graph.nodes import Node, Value
from autoparallel.rules.choices import Menu
from autoparallel.sharding.route import ALL_TO_ALL

_ROUND_LAUNCHES = 20  # to sort a round's slots, count them, and regroup what arrives


class Load(NamedTuple):
    slots: int
    rows: float  # that come to the rank
    experts: int
    rounds: int
    ranks: int  # of the circle

    @staticmethod
    def of(node: Node, menu: Menu, choice: int) -> Load:
        slots, ranks, experts = menu.operand_shapes(node, choice)[0][0], menu.circle_size(choice), node["experts"]
        own = experts
        for axis in menu.circles[choice]:
            own = -(-own // menu.mesh[axis])
        rows = slots * ranks * min(IMBALANCE * own / experts, 1)
        return Load(slots, rows, own, rounds_of(node, slots, ranks > 1), ranks)

    @property
    def regroups(self) -> bool:
        return self.ranks > 1 and self.experts > 1


def _line_seconds(line: Line, program: Program, rows: float, experts: int, cluster: Cluster) -> float:
    def numel(value: Value) -> float:
        if extent := program.extents.get(value):
            return math.prod(extent.shape) * (1 if extent.dim is None else rows)
        return value.numel if line.role == PLAIN else experts * math.prod(value.shape[1:])

    if line.role == PLAIN and line.node.is_view:
        return 0.0
    values = [*line.reads[line.role == LOOKUP :], *line.writes]
    nbytes, result = sum(numel(value) * value.itemsize for value in values), line.writes[0]
    if flops := line_flops(line, program) * rows:
        outputs = max(numel(result), 1)
        return kernels.matmul_seconds(outputs, flops / (2 * outputs), nbytes, result.itemsize, VECTOR_NBYTES, cluster)
    kind = pass_of(line.node) if line.role == PLAIN else kernels.SORTED if line.role == TOTAL else kernels.STRIDED
    return kernels.pass_seconds(kind, nbytes, max(map(numel, values)), rows, cluster)


@functools.lru_cache(maxsize=1 << 10)
def _work_seconds(program: Program, half: Half, load: Load, cluster: Cluster) -> tuple[float, float]:
    """Of one round: until its rows can leave, and after that."""
    runs = load.experts if program.one_by_one else 1
    rows, experts = load.rows / (load.rounds * runs), load.experts // runs
    urgent, rest = (runs * sum(_line_seconds(x, program, rows, experts, cluster) for x in xs) for xs in half.in_turn)
    passes = (load.slots + load.rows * (load.regroups + program.one_by_one)) / load.rounds
    for value in (*half.tokens, *half.rows):
        nbytes = passes * program.row_nbytes([value])
        urgent += 3 * cluster.launch_seconds + copy_seconds(nbytes, cluster)
    additions = (load.rounds - 1) / load.rounds + program.one_by_one
    return urgent, rest + additions * kernels.stream_seconds(3 * _sums_nbytes(half, load), cluster)


def _sums_nbytes(half: Half, load: Load) -> int:
    return sum(load.experts * math.prod(value.shape[1:]) * value.itemsize for value in half.stack_sums)


def routed_price(node: Node, menu: Menu, choice: int, cluster: Cluster) -> tuple[float, list[Interlude]]:
    """Nothing hides the first round's way out, and only the weights' gradients hide the last one's way back."""
    load, axes = Load.of(node, menu, choice), menu.circles[choice]
    if node.kind == ROUTE:
        seconds = load.rounds * _ROUND_LAUNCHES * cluster.launch_seconds + copy_seconds(64 * load.slots, cluster)
        seconds += READ_SECONDS * (cluster.is_gpu and bool(axes or node["one_by_one"]))
        return seconds, [Interlude(ALL_TO_ALL, axes, 8 * node["experts"] * load.rounds)] * bool(axes)
    program, half = node["program"], half_of(node)
    urgent, rest = _work_seconds(program, half, load, cluster)
    widths = [[program.row_nbytes([value]) for value in values] for values in (half.tokens, half.rows)]
    rows, interludes = max(load.rows, load.slots) / load.rounds, []
    for at in range(load.rounds) if axes else ():
        per_byte = (urgent + rest) / max(1, sum(widths[0] + widths[1]))
        hiding = per_byte * (at > 0), per_byte if at < load.rounds - 1 else rest / max(1, sum(widths[1]))
        for way, beside in zip(widths, hiding, strict=True):
            interludes += [Interlude(ALL_TO_ALL, axes, int(rows * n), beside * n * cluster.overlaps) for n in way]
    return load.rounds * (urgent + rest), interludes


@functools.lru_cache(maxsize=256)
def _row_workspace_nbytes(program: Program, half: Half) -> tuple[int, int]:
    """For one row: while it is worked on, and while it travels both ways."""
    return program.most_row_nbytes(half), program.row_nbytes(half.tokens) + program.row_nbytes(half.rows)


def routed_workspace_nbytes(node: Node, menu: Menu, choice: int) -> int:
    """One round is worked on, while the next arrives and the last leaves. Each has a buffer at both ends."""
    load = Load.of(node, menu, choice)
    if node.kind == ROUTE:
        return int(32 * (load.slots + load.rows))
    program, half = node["program"], half_of(node)
    working, travelling = _row_workspace_nbytes(program, half)
    buffers = (load.slots + load.rows) * (load.ranks > 1) * min(load.rounds, 2) + load.rows * program.one_by_one
    return int((load.rows * working + buffers * travelling) / load.rounds) + _sums_nbytes(half, load) * (
        load.rounds > 1
    )
