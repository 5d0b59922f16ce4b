"""The bytes that are alive on one rank at each step of a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.memory import optimizer_scratch_nbytes, workspace_nbytes
from autoparallel.graph.nodes import Node
from autoparallel.schedule.fusion import Group, fusion_groups
from autoparallel.schedule.phases import COMPUTE, START, WAIT, Buffer, Chunking, Phase, Step, Transfer
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.staging import Staging, staging_of
from autoparallel.schedule.sums import sum_dtype
from autoparallel.sharding.layout import PENDING

KINDS = ("parameters", "optimizer", "gradients", "activations", "gathered weights", "temporaries")


class Training(NamedTuple):
    """What the training loop around forward and backward holds."""

    optimizer_states: int
    steps_optimizer: bool
    keeps_outputs: bool
    keeps_gradients: bool  # backward's own are added to those, and freed before the optimizer's step


class Lifetimes:
    """The first and the last step at which each allocation is in use, and the spans of those that no buffer names."""

    def __init__(
        self,
        steps: Sequence[Step],
        given: Iterable[Buffer],
        staging: Mapping[Transfer, Staging],
        placed: Placed,
        cluster: Cluster,
        groups: Sequence[Group] = (),
    ) -> None:
        born, dies = self.born, self.dies = dict.fromkeys(given, 0), defaultdict[Buffer, int](int)
        self.spans: list[tuple[str, int, int, int]] = []
        started: dict[Transfer, int] = {}
        for at, step in enumerate(steps):
            for buffer in step.outputs:
                born.setdefault(buffer.root, at)
            for buffer in step.inputs + step.outputs:
                dies[buffer.root] = at
            if step.kind == COMPUTE:
                if nbytes := workspace_nbytes(step.node, placed.menus[step.node], placed.choices[step.node], cluster):
                    self.spans.append(("temporaries", nbytes, at, at))
            elif step.product and step.product.outputs[0].dtype != step.node.result.dtype:  # for an older torch
                self.spans.append(("temporaries", step.product.outputs[0].nbytes, at, at))
            elif step.chunks:
                self.spans.append(("temporaries", _chunk_nbytes(step.chunks, cluster), at, at))
            elif step.strips:  # every strip may be on its way at once, and they are joined when all have arrived
                (move,), staged = step.strips.transfer.moves, staging_of(step.strips.transfer, placed.mesh, cluster)
                nbytes = move.inputs[0].nbytes + move.outputs[0].nbytes + staged.scratch
                self.spans.append(("temporaries", step.strips.count * nbytes, at, at))
            elif step.handover:
                largest = max((parcel.step.moved_nbytes for parcel in step.handover.parcels), default=0)
                self.spans.append(("temporaries", sum(step.handover.nbytes(placed.stages)) + largest, at, at))
            elif step.transfer and step.kind == START:
                started[step.transfer] = at
            elif step.transfer and step.kind == WAIT:
                staged, began = staging[step.transfer], started[step.transfer]
                self.spans.append(("temporaries", staged.scratch, began, at))
                born |= dict.fromkeys(staged.filled, began)
                dies |= dict.fromkeys(staged.lent, at)
        self.unwritten = {buffer for group in groups for buffer in group.unwritten}
        for group in groups:
            born |= dict.fromkeys(group.written, group.steps[0])
            dies |= {buffer: max(dies[buffer], group.steps[-1]) for buffer in group.read}
        for buffer in self.unwritten:
            del born[buffer], dies[buffer]


def _chunk_nbytes(chunks: Chunking, cluster: Cluster) -> int:
    """The most that one chunk holds, and the sums that are kept in float32 until the last."""
    steps, taken = chunks.all_steps, [buffer for buffer in chunks.inputs if buffer.layout[-1]]
    groups = fusion_groups(steps, chunks.outputs.__contains__, chunks.placed)
    lives, changes = Lifetimes(steps, taken, {}, chunks.placed, cluster, groups), np.zeros(len(steps) + 1, dtype=int)
    sums = [each for each in chunks.outputs if each.layout[-1] == PENDING]
    widened = {each: wide for each in sums if each.dtype and (wide := sum_dtype(each.dtype)) != each.dtype}
    for buffer in lives.born.keys() - {*chunks.inputs, *(chunks.products.keys() - widened.keys())} | {*taken}:
        changes[lives.born[buffer]] += buffer.nbytes
        changes[len(steps) if buffer in chunks.outputs else lives.dies[buffer] + 1] -= buffer.nbytes
    return int(changes.cumsum().max()) + sum(each.numel * wide.itemsize for each, wide in widened.items())


def optimizer_nbytes(shards: Sequence[int], loop: Training, cluster: Cluster) -> tuple[int, int]:
    """Its state, and what its step takes besides."""
    return loop.optimizer_states * sum(shards), optimizer_scratch_nbytes(shards, cluster) * loop.steps_optimizer


def memory_changes(
    schedule: Schedule,
    backward: Phase,
    staging: Mapping[Transfer, Staging],
    cluster: Cluster,
    loop: Training,
    counts: Mapping[Node, int],
    groups: Sequence[Group],
) -> np.ndarray:
    """The bytes taken before, and freed after, each step: (2, kinds, steps). One more step is the optimizer's.

    State that is there from the start is taken as many times as `counts` says.
    """
    forward = schedule.forward
    steps, turn = forward.steps + backward.steps, len(forward.steps)
    end = len(steps)
    lives = Lifetimes(steps, forward.sources.values(), staging, schedule.placed, cluster, groups)
    born, dies, spans = lives.born | dict.fromkeys(backward.sources.values(), turn), lives.dies, lives.spans
    dies |= dict.fromkeys([*forward.sources.values(), *backward.sources.values()], end)
    saved = {buffer.root for buffer in schedule.saved}
    differentiated = {node.leader for node in backward.sources}
    for buffer in saved:
        dies[buffer] = max(dies[buffer], turn)
    for node, sink in (forward.sinks | backward.sinks).items():
        if sink is not None:
            dies[sink.root] = max(dies[sink.root], end if node.backward or node in differentiated else turn - 1)
    outputs = {sink.root for node, sink in forward.sinks.items() if sink and node.kind == "output"}
    outputs = outputs - set(forward.sources.values()) if loop.keeps_outputs else set()
    dies |= dict.fromkeys(outputs, end)
    spans.append(("activations", sum(buffer.nbytes for buffer in outputs), 0, max(turn - 1, 0)))  # the last step's
    gradients = {sink.root for sink in backward.sinks.values() if sink}
    stored = {buffer for node, buffer in forward.sources.items() if node.kind in ("parameter", "buffer")}
    copies = {buffer: counts.get(node, 1) for node, buffer in forward.sources.items()}
    for buffer, birth in born.items():
        kind = "activations" if buffer in saved or buffer in outputs else "temporaries"
        kind = "gathered weights" if buffer.is_weight else kind
        kind = "parameters" if buffer in stored else "gradients" if buffer in gradients else kind
        spans.append((kind, buffer.nbytes * copies.get(buffer, 1), birth, dies[buffer]))
    trained = [forward.sources[n.leader] for n in backward.sinks if n.kind == "parameter_gradient" and n.leader]
    trained = [buffer for buffer in trained for _ in range(copies[buffer])]
    states, scratch = optimizer_nbytes([buffer.nbytes for buffer in trained], loop, cluster)
    spans += [("optimizer", states, 0, end), ("temporaries", scratch, end, end)]
    spans.append(("gradients", sum(buffer.nbytes for buffer in trained) * loop.keeps_gradients, 0, max(end - 1, 0)))
    changes = np.zeros((2, len(KINDS), end + 1), dtype=np.int64)
    rows, nbytes, births, deaths = zip(*((KINDS.index(kind), *rest) for kind, *rest in spans), strict=True)
    np.add.at(changes[0], (rows, births), nbytes)
    np.add.at(changes[1], (rows, deaths), nbytes)
    return changes
