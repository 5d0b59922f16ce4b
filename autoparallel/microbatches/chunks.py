"""Decide which chunk of a pipeline runs each node of the loop. Forward goes up the chunks, and backward down."""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from autoparallel.ir.nodes import ACCUMULATORS, LOOP, SHARE, Graph, Node, Value
from autoparallel.ops.registry import is_heavy, is_kernel_state
from compat import ops


def is_sendable(value: Value) -> bool:
    return value.is_static and not is_kernel_state(value)


@functools.lru_cache(maxsize=1)
def floating_nodes(graph: Graph) -> set[Node]:
    """Return the nodes that each chunk runs for itself, so that their results are never sent.

    They are masks, views and gathers of weights, and backward nodes that do not depend on the incoming gradient.
    """
    weighted = graph.downstream(graph.of_kind("parameter"))
    scaled = graph.downstream([node for node in graph.nodes if node.kind == "tangent" or node.hoisted])
    floating: set[Node] = set()
    for node in graph.nodes:
        if node.time != LOOP or node.kind in ACCUMULATORS or is_heavy(node):
            continue
        is_plain = not node.operands or node.kind.startswith("aten::") or node.op is None
        if not is_plain or ops.has_tag(node.op, "nondeterministic_seeded"):
            continue
        is_free = all(value.node.time != LOOP or value.node in floating for value in node.inputs)
        is_light = node not in weighted or node.is_view or node.kind == SHARE
        prepares = node not in scaled and all(v.node in floating or not v.node.backward for v in node.inputs)
        if (is_free and is_light) or (node.backward and prepares):
            floating.add(node)
    return floating


class Chunks:
    """The assignment of the loop's nodes to the chunks of a pipeline.

    `cuts` are the positions in the graph at which the forward of each chunk but the first begins.
    """

    def __init__(self, graph: Graph, cuts: Sequence[int]) -> None:
        self.count, self._graph = len(cuts) + 1, graph
        self.floating = floating_nodes(graph) if cuts else set()
        anchored = [node for node in graph.nodes if node.time == LOOP and node not in self.floating]
        self.of = {node: bisect.bisect_right(cuts, graph.position[node]) for node in anchored if not node.backward}
        for node in (node for node in self.of if node.kind in ACCUMULATORS):
            self.of[node] = self.of.get(node.operands[0].node, self.of[node])
        if cuts:
            self._place_backward()
        else:
            self.of = dict.fromkeys(anchored, 0)

    def _last_reads(self) -> dict[Value, float]:
        """Return, for each forward value, the last chunk whose forward has it. No later chunk's backward needs it."""
        last: dict[Value, float] = {}
        for node in reversed(self._graph.nodes):
            for value in () if node.backward else node.values:
                readers = [user for user in self._graph.users[value] if user.time == LOOP and not user.backward]
                chunks: list[float] = [self.of[each] for each in (node, *readers) if each in self.of]
                chunks += [last[result] for user in readers if user not in self.of for result in user.values]
                last[value] = max(chunks, default=math.inf)
        return last

    def _floors(self) -> dict[Node, int]:
        """Return the earliest chunk that each backward node may run in.

        A value that cannot be sent is read in its own chunk, so all that its reader needs of backward must run there or
        in a later chunk.
        """
        floors: dict[Node, int] = defaultdict(int)
        for node in (node for node in reversed(self._graph.nodes) if node.backward):
            held = [self.of.get(value.node, 0) for value in node.inputs if not is_sendable(value)]
            floors[node] = max([floors[node], *held])
            for value in node.inputs:
                floors[value.node] = max(floors[value.node], floors[node])
        return floors

    def _place_backward(self) -> None:
        """Put each backward node in the last chunk that its inputs and its origin in the model allow."""
        origins: dict[tuple[str, str], set[int]] = defaultdict(set)
        for node, chunk in self.of.items():
            origins[node.module, node.source].add(chunk)
        bounds, floors = self._last_reads(), self._floors()
        for node in (node for node in self._graph.nodes if node.backward and node.time == LOOP):
            bound = min((bounds.get(value, math.inf) for value in node.inputs), default=math.inf)
            if node not in self.floating:
                bound = int(min(bound, self.count - 1))
                own = () if node.kind in ACCUMULATORS else origins.get((node.module, node.source), ())
                bound = max((chunk for chunk in own if chunk <= bound), default=bound)
                bound = self.of[node] = max(bound, floors[node])
            bounds.update(dict.fromkeys(node.values, bound))

    def urgent(self) -> set[Node]:
        """Return the backward nodes that another chunk waits for. The others only make gradients of weights."""
        found: set[Node] = set()
        for node in reversed(self._graph.nodes):
            if node.backward and node in self.of:
                users = (user for value in node.values for user in self._graph.users[value] if user in self.of)
                if any(user in found or self.of[user] != self.of[node] for user in users):
                    found.add(node)
        return found
