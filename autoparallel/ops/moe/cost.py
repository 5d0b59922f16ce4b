"""The time and the workspace of routed experts on the busiest rank, for the calls that `running.py` makes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import BETWEEN_NODES, INSIDE_NODES, Cost, Interlude
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.route import ALL_TO_ALL
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import VECTOR_NBYTES, pass_of
from autoparallel.ops.fusible import REDUCING
from autoparallel.ops.moe.kinds import ROUTE
from autoparallel.ops.moe.program import GROUPED, LOOKUP, PLAIN, PUT, TAKE, TOTAL, Half, Line, Program
from autoparallel.ops.moe.rules import IMBALANCE, half_of, line_flops, rounds_of
from autoparallel.ops.moe.steps import Step, Steps, inputs_of_rest, most_row_nbytes, steps_of, sums_once

# The kernel launches to sort and count a round's slots, to find where each token goes and what arrives, to find what
# a rank relays, and to list the rows of each token for a fused sum.
_SORTING_LAUNCHES, _SENDING_LAUNCHES, _RELAYING_LAUNCHES, _TABLE_LAUNCHES = 16, 48, 20, 8
_READ_SECONDS = 1e-4  # the device idles while the host reads from it and launches the next kernel


def _copies(node: Node, own: int) -> float:
    """Return how many copies of a token are sent, if one goes to each run of `own` experts that has any of its own.

    Any set of groups is taken to be as likely as another, and so is any set of experts in those groups.
    """
    experts, per_token = node["experts"], node["per_token"]
    groups, picked = node["groups"] or (1, 1)
    spanned, eligible = -(-own * groups // experts), experts // groups * picked
    if per_token > eligible:
        return min(per_token, experts / own)
    missed = sum(
        math.comb(spanned, hit)
        * math.comb(groups - spanned, picked - hit)
        * math.comb(eligible - own * hit // spanned, per_token)
        for hit in range(min(spanned, picked) + 1)
    )
    return (1 - missed / (math.comb(groups, picked) * math.comb(eligible, per_token))) * experts / own


class Load(NamedTuple):
    slots: int
    rows: float  # the rows that come to the rank
    experts: int
    rounds: int
    ranks: int  # the size of the process group
    distinct: float  # the tokens that are sent to ranks, per slot
    relayed: float  # the tokens that are sent to nodes, per slot, or 0 if they go straight to their ranks

    @staticmethod
    def of(op: ShardedOp) -> Load:
        node = op.node
        slots, ranks, experts = op.operand_shapes()[0][0], op.group_size, node["experts"]
        own, per_token = experts, node["per_token"]
        for axis in op.group_axes:
            own = -(-own // op.strategies.mesh[axis])
        rows = slots * ranks * min(IMBALANCE * own / experts, 1)
        relayed = _copies(node, min(own * op.relay_size, experts)) * (op.relay_size > 1 and per_token > 1)
        rounds = rounds_of(node, slots, ranks > 1)
        return Load(slots, rows, own, rounds, ranks, _copies(node, own) / per_token, relayed / per_token)

    def legs(self, repeats: int) -> list[tuple[str, float]]:
        """Return each all-to-all's kind and its elements in one round, for elements that serve `repeats` slots."""
        most = max(self.rows, self.slots) / self.rounds
        if self.ranks == 1 or repeats == 1:
            return [(ALL_TO_ALL, most)] * (self.ranks > 1)
        if self.relayed:
            return [(BETWEEN_NODES, most * self.relayed), (INSIDE_NODES, most * self.distinct)]
        return [(ALL_TO_ALL, most * self.distinct)]

    def arriving(self, repeats: int) -> float:
        """Return how many elements the rows of one round are made of."""
        return self.rows / self.rounds * (self.distinct if repeats > 1 else 1)


def _program_of(op: ShardedOp) -> Program:
    """Return the program of the rank that has the most hidden units."""
    units = op.node["hidden"]
    for axis, (factor, _) in sorted(op.strategies.splits[op.choice].items()):
        units = -(-units // op.strategies.mesh[axis]) if factor == "f" else units
    return op.node["program"].narrowed(units)


def _is_looped(line: Line, cluster: Cluster) -> bool:
    """Return whether a GPU has no kernel for this grouped product, and so runs one product for each expert."""
    has_kernel = cluster.grouped_matmul and line.writes[0].dtype == torch.bfloat16
    return line.role in GROUPED and cluster.is_gpu and not has_kernel


class _Work:
    """The time of one run of a program's steps: on one round's rows, or on those of one expert."""

    def __init__(self, program: Program, steps: Steps, load: Load, cluster: Cluster) -> None:
        self._program, self._cluster, self.runs = program, cluster, load.experts if program.one_by_one else 1
        self._rows, self._experts = load.rows / (load.rounds * self.runs), load.experts // self.runs
        lines = [line for step in steps.urgent for line in step.lines]
        # A gather reads an element again for each of its rows.
        self._ends = {x.reads[0]: self._numel(x.writes[0]) for x in lines if x.role == TAKE}
        for line in (line for line in lines if line.role == PUT):
            elements = load.arriving(steps.repeats(line))
            self._ends[line.writes[0]] = elements * math.prod(program.extents[line.reads[0]].shape)

    def _numel(self, value: Value, is_stack: bool = False) -> float:
        if extent := self._program.extents.get(value):
            return math.prod(extent.shape) * (1 if extent.dim is None else self._rows)
        if value in self._ends:
            return self._ends[value]
        return self._experts * self._program.expert_numel(value) if is_stack else value.numel

    def step_seconds(self, step: Step) -> float:
        """Return the time of a step. A fused one reads its inputs once, and writes only what outlives it."""
        cluster = self._cluster
        if not step.is_fused:
            return self._line_seconds(step.lines[0])
        touched = {*step.reads, *map(self._program.base_of, step.writes)}
        works = [line for line in step.lines if not self._program.is_view(line)]
        launches = 1 + sum(line.role == PLAIN and line.node.kind in REDUCING for line in works)
        launches += _TABLE_LAUNCHES * sum(line.role == PUT for line in works)
        nbytes = sum(self._numel(value) * value.itemsize for value in touched)
        return launches * cluster.launch_seconds + kernels.stream_seconds(nbytes, cluster)

    def _line_seconds(self, line: Line) -> float:
        program, cluster = self._program, self._cluster
        if program.is_view(line):
            return 0.0
        numels = {x: self._numel(x, line.role != PLAIN) for x in (*line.reads[line.role == LOOKUP :], *line.writes)}
        nbytes, result = sum(numel * value.itemsize for value, numel in numels.items()), line.writes[0]
        if line.role in (TAKE, PUT):
            return cluster.launch_seconds + kernels.stream_seconds(nbytes, cluster)
        if flops := line_flops(line, program) * self._rows:
            outputs, is_looped = max(numels[result], 1), _is_looped(line, cluster)
            calls, depth = self._experts if is_looped else 1, flops / (2 * outputs)
            each = kernels.matmul_seconds(
                outputs / calls, depth, nbytes / calls, result.itemsize, VECTOR_NBYTES, cluster
            )
            if not is_looped:
                return each
            zeroing = kernels.pass_seconds(kernels.STREAM, outputs * result.itemsize, outputs, 0, cluster)
            return zeroing + calls * max(each, cluster.host_seconds)
        kind = (
            pass_of(line.node) if line.role == PLAIN else kernels.REDUCTION if line.role == TOTAL else kernels.STRIDED
        )
        return kernels.pass_seconds(kind, nbytes, max(numels.values()), self._rows, cluster)


class _Round(NamedTuple):
    """The compute seconds of one round."""

    urgent: float  # until its results can leave
    rest: float  # after that
    relaying: float  # between two legs, while nothing travels
    last: float = 0.0  # after the last round alone


@functools.lru_cache(maxsize=1 << 10)
def _round_seconds(program: Program, half: Half, load: Load, cluster: Cluster, fuses: bool, only_state: bool) -> _Round:
    steps = steps_of(program, half, fuses, only_state)
    work, relaying = _Work(program, steps, load, cluster), 0.0
    urgent, rest = (work.runs * sum(map(work.step_seconds, each)) for each in (steps.urgent, steps.rest))
    for is_back, way in enumerate((half.tokens, {} if only_state else half.rows)):
        for value, repeats in way.items():
            # Each leg's elements are picked from the earlier ones, or summed into them.
            counts = [load.slots / repeats / load.rounds, *(count for _, count in load.legs(repeats))]
            touched = [after + (before if is_back else after) for before, after in itertools.pairwise(counts)]
            # The results of several rounds are joined. Those of single experts are too, besides being picked.
            joined = 2 * (
                is_back * counts[0] * (load.rounds > 1) + (1 + is_back) * program.one_by_one * load.rows / load.rounds
            )
            each = kernels.stream_seconds(program.row_nbytes([value]), cluster)
            urgent += 2 * cluster.launch_seconds + each * (sum(touched[:1]) + joined)
            relaying += sum(2 * cluster.launch_seconds + each * count for count in touched[1:])
    if sums_once(program, half, steps, load.rounds, load.rows, load.experts):
        inputs, whole = inputs_of_rest(program, steps), _Work(program, steps, load._replace(rounds=1), cluster)
        copying = (len(inputs) + _SORTING_LAUNCHES / load.rounds) * cluster.launch_seconds
        copying += copy_seconds(load.rows / load.rounds * program.row_nbytes(inputs), cluster)
        return _Round(urgent, copying, relaying, sum(map(whole.step_seconds, steps.rest)))
    additions = (load.rounds - 1) / load.rounds + program.one_by_one
    return _Round(
        urgent, rest + additions * kernels.stream_seconds(3 * _sums_nbytes(program, half, load), cluster), relaying
    )


def _sums_nbytes(program: Program, half: Half, load: Load) -> int:
    return sum(load.experts * program.expert_numel(value) * value.itemsize for value in half.stack_sums)


def _routing_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    load, axes = Load.of(op), op.group_axes
    launches = _SORTING_LAUNCHES + _SENDING_LAUNCHES * bool(axes) + _RELAYING_LAUNCHES * bool(load.relayed)
    seconds = load.rounds * launches * cluster.launch_seconds + copy_seconds(8 * launches * load.slots, cluster)
    seconds += _READ_SECONDS * (cluster.is_gpu and bool(axes))
    sent = [(ALL_TO_ALL, 8 * op.node["experts"] * load.rounds)]
    sent += [(ALL_TO_ALL, 8 * load.slots // load.rounds)] * load.rounds * (op.node["per_token"] > 1)
    if load.relayed:
        sent += [(BETWEEN_NODES, 8 * load.ranks * load.rounds)]
        sent += [(BETWEEN_NODES, int(op.relay_size * load.legs(2)[0][1]))] * load.rounds
    return Cost(seconds, [Interlude(kind, axes, nbytes) for kind, nbytes in sent if axes])


def _messages(op: ShardedOp, load: Load, way: Mapping[Value, int]) -> list[Interlude]:
    """Return the all-to-alls that carry one round of these values."""
    return [
        Interlude(kind, op.group_axes, int(count * op.node["program"].row_nbytes([value])))
        for value, repeats in way.items()
        for kind, count in load.legs(repeats)
    ]


def _first_legs(op: ShardedOp) -> list[Interlude]:
    return [each for each in _messages(op, Load.of(op), half_of(op.node).tokens) if each.kind != INSIDE_NODES]


def head_start_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of picking the first round's tokens, and of the first leg of their way."""
    legs = _first_legs(op)
    return Cost(sum(2 * cluster.launch_seconds + copy_seconds(each.nbytes, cluster) for each in legs), legs)


def head_start_nbytes(op: ShardedOp) -> int:
    return 2 * sum(each.nbytes for each in _first_legs(op))


def routed_cost(op: ShardedOp, cluster: Cluster) -> Cost:
    """Return the cost of routing, or of the experts' forward or backward, with its all-to-alls.

    No compute overlaps the first round's dispatch, or a leg inside a node. Only the weights' gradients overlap the last
    round's return.
    """
    node, only_state = op.node, op.only_state
    if node.kind == ROUTE:
        return _routing_cost(op, cluster)
    program, half, load = _program_of(op), half_of(node), Load.of(op)
    urgent, rest, relaying, last = _round_seconds(program, half, load, cluster, op.options.compiles, only_state)
    out, back = (_messages(op, load, way) for way in (half.tokens, {} if only_state else half.rows))
    sent, returned = (sum(x.nbytes for x in way if x.kind != INSIDE_NODES) for way in (out, back))
    per_byte, interludes = (urgent + rest) / max(1, sent + returned), []
    for at in range(load.rounds):
        hiding = per_byte * (at > 0), per_byte if at < load.rounds - 1 else (rest + last) / max(1, returned)
        for way, beside in zip((out, back), hiding, strict=True):
            interludes += [
                x._replace(beside=beside * x.nbytes * (cluster.overlaps and x.kind != INSIDE_NODES)) for x in way
            ]
    needs_sizes = program.one_by_one or any(_is_looped(line, cluster) for line in half.lines)
    # The host waits for the sizes once, unless routing has already read them to send the tokens.
    reads = needs_sizes and cluster.is_gpu and not (op.group_axes or node.backward or only_state)
    early = head_start_cost(op, cluster) if op.is_started else Cost(0.0)
    for each in early.collectives:
        interludes.remove(each)
    return Cost(load.rounds * (urgent + rest + relaying) + last + _READ_SECONDS * reads - early.seconds, interludes)


@functools.lru_cache(maxsize=256)
def _working_nbytes(program: Program, half: Half, fuses: bool) -> int:
    return most_row_nbytes(program, steps_of(program, half, fuses, False))


def routed_workspace(op: ShardedOp, cluster: Cluster) -> int:
    """Return the workspace bytes of routing, or of the experts' forward or backward.

    One round is computed while the next arrives and the previous one leaves. Each has a buffer at both ends, and one
    at its relay.
    """
    node, load = op.node, Load.of(op)
    if node.kind == ROUTE:
        return int(64 * (load.slots + load.rows) + 24 * load.ranks * load.slots / node["per_token"])
    program, half = _program_of(op), half_of(node)
    working = _working_nbytes(program, half, op.options.compiles)
    working += (program.row_nbytes(half.tokens) + program.row_nbytes(half.rows)) * program.one_by_one
    messages = [*_messages(op, load, half.tokens), *_messages(op, load, half.rows)]
    buffers = 2 * min(load.rounds, 2) * sum(each.nbytes for each in messages if each.kind != BETWEEN_NODES)
    buffers += 2 * sum(each.nbytes for each in messages if each.kind == BETWEEN_NODES)
    joining = sum(load.slots // repeats * program.row_nbytes([value]) for value, repeats in half.rows.items())
    steps, summing = steps_of(program, half, op.options.compiles, False), _sums_nbytes(program, half, load)
    if sums_once(program, half, steps, load.rounds, load.rows, load.experts):
        summing = int(load.rows * program.row_nbytes(inputs_of_rest(program, steps)))
    rounding = (joining + summing) * (load.rounds > 1)
    held = head_start_nbytes(op) if op.is_started else 0
    return int(load.rows * working / load.rounds) + buffers + rounding - held
