"""The time and the workspace of routed experts on the busiest rank, for the calls that `running.py` makes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import Cost, Interlude
from autoparallel.ir.nodes import Value
from autoparallel.ir.sharding.route import ALL_TO_ALL
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import VECTOR_NBYTES, pass_of
from autoparallel.ops.moe.kinds import ROUTE
from autoparallel.ops.moe.program import GROUPED, LOOKUP, PLAIN, TOTAL, Half, Line, Program
from autoparallel.ops.moe.rules import IMBALANCE, half_of, line_flops, rounds_of

# The kernel launches to sort and count a round's slots, and to find where each token goes and what arrives.
_SORTING_LAUNCHES, _SENDING_LAUNCHES = 16, 48
_READ_SECONDS = 1e-4  # the device idles while the host reads from it and launches the next kernel


class Load(NamedTuple):
    slots: int
    rows: float  # the rows that come to the rank
    experts: int
    rounds: int
    ranks: int  # the size of the process group
    distinct: float  # tokens sent per slot, if any set of experts is as likely as another

    @staticmethod
    def of(op: ShardedOp) -> Load:
        node = op.node
        slots, ranks, experts = op.operand_shapes()[0][0], op.group_size, node["experts"]
        own, per_token = experts, node["per_token"]
        for axis in op.group_axes:
            own = -(-own // op.strategies.mesh[axis])
        rows = slots * ranks * min(IMBALANCE * own / experts, 1)
        missed = math.comb(experts - own, per_token) / math.comb(experts, per_token) if per_token <= experts else 0
        distinct = (1 - missed) * experts / (own * per_token)
        return Load(slots, rows, own, rounds_of(node, slots, ranks > 1), ranks, distinct)

    def travelling(self, repeats: int) -> float:
        """Return how many elements the rank sends or receives, if each serves `repeats` slots."""
        return max(self.rows, self.slots) * (self.distinct if repeats > 1 else 1)

    def copied(self, repeats: int) -> float:
        """Return how many elements are copied by index to make the rows, at the sender and the receiver."""
        return self.rows + (self.travelling(repeats) if self.ranks > 1 else 0)


def _is_looped(line: Line, cluster: Cluster) -> bool:
    """Return whether a GPU has no kernel for this grouped product, and so runs one product for each expert."""
    has_kernel = cluster.grouped_matmul and line.writes[0].dtype == torch.bfloat16
    return line.role in GROUPED and cluster.is_gpu and not has_kernel


def _line_seconds(line: Line, program: Program, rows: float, experts: int, cluster: Cluster) -> float:
    def numel(value: Value) -> float:
        if extent := program.extents.get(value):
            return math.prod(extent.shape) * (1 if extent.dim is None else rows)
        return value.numel if line.role == PLAIN else experts * math.prod(value.shape[1:])

    if program.is_view(line):
        return 0.0
    values = [*line.reads[line.role == LOOKUP :], *line.writes]
    nbytes, result = sum(numel(value) * value.itemsize for value in values), line.writes[0]
    if flops := line_flops(line, program) * rows:
        outputs, is_looped = max(numel(result), 1), _is_looped(line, cluster)
        calls, depth = experts if is_looped else 1, flops / (2 * outputs)
        each = kernels.matmul_seconds(outputs / calls, depth, nbytes / calls, result.itemsize, VECTOR_NBYTES, cluster)
        if not is_looped:
            return each
        zeroing = kernels.pass_seconds(kernels.STREAM, outputs * result.itemsize, outputs, 0, cluster)
        return zeroing + calls * max(each, cluster.host_seconds)
    kind = pass_of(line.node) if line.role == PLAIN else kernels.REDUCTION if line.role == TOTAL else kernels.STRIDED
    return kernels.pass_seconds(kind, nbytes, max(map(numel, values)), rows, cluster)


@functools.lru_cache(maxsize=1 << 10)
def _work_seconds(program: Program, half: Half, load: Load, cluster: Cluster) -> tuple[float, float]:
    """Return the compute time of one round, as the seconds until its rows can leave and the seconds after that."""
    runs = load.experts if program.one_by_one else 1
    rows, experts = load.rows / (load.rounds * runs), load.experts // runs
    urgent, rest = (runs * sum(_line_seconds(x, program, rows, experts, cluster) for x in xs) for xs in half.in_turn)
    for value, repeats in (*half.tokens.items(), *half.rows.items()):
        # The rows of several rounds or experts are joined again.
        joined = (value in half.rows) * (load.slots / repeats * (load.rounds > 1) + load.rows * program.one_by_one)
        nbytes = (load.copied(repeats) + joined) / load.rounds * program.row_nbytes([value])
        urgent += 3 * cluster.launch_seconds + copy_seconds(nbytes, cluster)
    additions = (load.rounds - 1) / load.rounds + program.one_by_one
    return urgent, rest + additions * kernels.stream_seconds(3 * _sums_nbytes(half, load), cluster)


def _sums_nbytes(half: Half, load: Load) -> int:
    return sum(load.experts * math.prod(value.shape[1:]) * value.itemsize for value in half.stack_sums)


def routed_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of routing, or of the experts' forward or backward, with its all-to-alls.

    No compute overlaps the first round's dispatch, and only the weights' gradients overlap the last round's return.
    """
    node, only_state = op.node, op.only_state
    load, axes = Load.of(op), op.group_axes
    if node.kind == ROUTE:
        launches = load.rounds * (_SORTING_LAUNCHES + _SENDING_LAUNCHES * bool(axes))
        seconds = launches * cluster.launch_seconds + copy_seconds(8 * launches * load.slots / load.rounds, cluster)
        seconds += _READ_SECONDS * (cluster.is_gpu and bool(axes))
        sizes = [
            8 * node["experts"] * load.rounds,
            *[8 * load.slots // load.rounds] * load.rounds * (node["per_token"] > 1),
        ]
        return Cost(seconds, [Interlude(ALL_TO_ALL, axes, nbytes) for nbytes in sizes if axes])
    program, half = node["program"], half_of(node)
    urgent, rest = _work_seconds(program, half, load, cluster)
    out, back = (
        [int(load.travelling(repeats) * program.row_nbytes([value]) / load.rounds) for value, repeats in way.items()]
        for way in (half.tokens, {} if only_state else half.rows)
    )
    per_byte, interludes = (urgent + rest) / max(1, sum(out + back)), []
    for at in range(load.rounds) if axes else ():
        hiding = per_byte * (at > 0), per_byte if at < load.rounds - 1 else rest / max(1, sum(back))
        for way, beside in zip((out, back), hiding, strict=True):
            interludes += [Interlude(ALL_TO_ALL, axes, nbytes, beside * nbytes * cluster.overlaps) for nbytes in way]
    needs_sizes = program.one_by_one or any(_is_looped(line, cluster) for line in half.lines)
    # The host waits for the sizes once, unless routing has already read them to send the tokens.
    reads = needs_sizes and cluster.is_gpu and not (axes or node.backward or only_state)
    return Cost(load.rounds * (urgent + rest) + _READ_SECONDS * reads, interludes)


@functools.lru_cache(maxsize=256)
def _row_workspace_nbytes(program: Program, half: Half) -> tuple[int, int]:
    """Return the workspace bytes per row: while it is computed on, and while it travels in both directions."""
    return program.most_row_nbytes(half), program.row_nbytes(half.tokens) + program.row_nbytes(half.rows)


def routed_workspace(op: ShardedOp, cluster: Cluster) -> int:
    """Return the workspace bytes of routing, or of the experts' forward or backward.

    One round is computed while the next arrives and the previous one leaves. Each has a buffer at both ends.
    """
    node, load = op.node, Load.of(op)
    if node.kind == ROUTE:
        return int(64 * (load.slots + load.rows) + 24 * load.ranks * load.slots / node["per_token"])
    program, half = node["program"], half_of(node)
    working, travelling = _row_workspace_nbytes(program, half)
    buffers = (load.slots + load.rows) * (load.ranks > 1) * min(load.rounds, 2) + load.rows * program.one_by_one
    joining = sum(load.slots // repeats * program.row_nbytes([value]) for value, repeats in half.rows.items())
    rounding = (joining + _sums_nbytes(half, load)) * (load.rounds > 1)
    return int((load.rows * working + buffers * travelling) / load.rounds) + rounding
