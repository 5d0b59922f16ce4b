"""The bytes that are alive on one rank at each step of a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.memory import optimizer_scratch_nbytes, workspace_nbytes
from autoparallel.graph.kinds import ATTENTION, ATTENTION_BACKWARD
from autoparallel.graph.nodes import Node
from autoparallel.schedule.phases import COMPUTE, START, WAIT, Buffer, Phase, Transfer
from autoparallel.schedule.schedule import Schedule
from autoparallel.schedule.staging import Staging
from autoparallel.sharding.layout import local_shape

KINDS = ("parameters", "optimizer", "gradients", "activations", "gathered weights", "temporaries")


class Loop(NamedTuple):
    """What the training loop around forward and backward holds."""

    optimizer_states: int
    steps_optimizer: bool
    keeps_outputs: bool


def memory_changes(
    schedule: Schedule,
    backward: Phase,
    staging: Mapping[Transfer, Staging],
    cluster: Cluster,
    loop: Loop,
    counts: Mapping[Node, int],
) -> np.ndarray:
    """The bytes taken before, and freed after, each step: (2, kinds, steps). One more step is the optimizer's.

    State that is there from the start is taken as many times as `counts` says.
    """
    forward = schedule.forward
    steps, turn = forward.steps + backward.steps, len(forward.steps)
    end = len(steps)
    born: dict[Buffer, int] = dict.fromkeys(forward.sources.values(), 0)
    born |= dict.fromkeys(backward.sources.values(), turn)
    dies: dict[Buffer, int] = defaultdict(int, dict.fromkeys(born, end))
    spans: list[tuple[str, int, int, int]] = []
    started: dict[Transfer, int] = {}
    for at, step in enumerate(steps):
        for buffer in step.outputs:
            born.setdefault(buffer.root, at)
        for buffer in step.inputs + step.outputs:
            dies[buffer.root] = max(dies[buffer.root], at)
        if step.kind == COMPUTE and step.node.kind in (ATTENTION, ATTENTION_BACKWARD):
            shapes = [local_shape(b.value.shape, b.layout, schedule.placed.mesh) for b in step.inputs if b.dtype]
            spans.append(("temporaries", workspace_nbytes(step.node, shapes, cluster), at, at))
        elif step.transfer and step.kind == START:
            started[step.transfer] = at
        elif step.transfer and step.kind == WAIT:
            staged, began = staging[step.transfer], started[step.transfer]
            spans.append(("temporaries", staged.scratch, began, at))
            born |= dict.fromkeys(staged.filled, began)
            dies |= {buffer: max(dies[buffer], at) for buffer in staged.lent}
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
    spans.append(("optimizer", loop.optimizer_states * sum(buffer.nbytes for buffer in trained), 0, end))
    if loop.steps_optimizer:
        spans.append(("temporaries", optimizer_scratch_nbytes([b.nbytes for b in trained], cluster), end, end))
    changes = np.zeros((2, len(KINDS), end + 1), dtype=np.int64)
    rows, nbytes, births, deaths = zip(*((KINDS.index(kind), *rest) for kind, *rest in spans), strict=True)
    np.add.at(changes[0], (rows, births), nbytes)
    np.add.at(changes[1], (rows, deaths), nbytes)
    return changes
