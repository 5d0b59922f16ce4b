"""Cut the graph into segments, and find the blocks that are copies of each other."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from autoparallel.ir.nodes import SHARE, Graph, Node


@dataclass(frozen=True)
class Segments:
    """The model cut into segments, in forward order. Recomputation, prefetching and bucketing work on segments."""

    names: list[str]  # a block's module path, or "" for a segment outside the blocks
    index: dict[Node, int]
    twins: dict[Node, Hashable]  # equal for the nodes that play the same part in copies of a block

    @functools.cached_property
    def most_copies(self) -> int:
        return max(Counter(self.twins.values()).values(), default=1)

    @functools.cached_property
    def members(self) -> list[list[Node]]:
        """The nodes of each segment, in the graph's order."""
        members: list[list[Node]] = [[] for _ in self.names]
        for node, segment in self.index.items():
            members[segment].append(node)
        return members


@functools.lru_cache(maxsize=1 << 16)
def _numbered_prefixes(path: str) -> tuple[str, ...]:
    parts = path.split(".")
    return tuple(".".join(parts[: depth + 1]) for depth, part in enumerate(parts) if part.isdigit())


def _blocks_by_module(graph: Graph, heavy: list[Node]) -> dict[str, str]:
    """Map each module path to the path of its block, or to "" if it is in none.

    A block is the outermost numbered module that has several heavy ops and numbered siblings. If no such module has
    siblings, it is the outermost one with several heavy ops.
    """
    weight = Counter(prefix for node in heavy for prefix in _numbered_prefixes(node.module))
    siblings = Counter(prefix.rpartition(".")[0] for prefix in weight)
    blocks = {}
    for path in {node.module for node in graph.nodes}:
        candidates = [prefix for prefix in _numbered_prefixes(path) if weight[prefix] > 1]
        repeated = [prefix for prefix in candidates if siblings[prefix.rpartition(".")[0]] > 1]
        blocks[path] = next(iter(repeated or candidates), "")
    return blocks


def find_segments(graph: Graph, is_heavy: Callable[[Node], bool]) -> Segments:
    heavy = [node for node in graph.nodes if not node.differentiates and is_heavy(node)]
    blocks = _blocks_by_module(graph, heavy)
    run_length = max(2, math.isqrt(sum(not blocks[node.module] for node in heavy)))
    names: list[str] = []
    index: dict[Node, int] = {}
    by_block: dict[str, int] = {}
    by_module: dict[str, int] = {}
    heavy_in_run = 0
    for node in graph.nodes:
        block = blocks[node.module]
        if node.backward:
            neighbour = next((index[value.node] for value in node.inputs), len(names) - 1)
            index[node] = by_block.get(block, by_module.get(node.module, neighbour) if node.module else neighbour)
        elif node.hoisted:
            index[node] = max(
                (index[value.node] for value in node.inputs if value.node.runs_in_chunks), default=len(names) - 1
            )
        elif block and not node.is_boundary:
            if block not in by_block:
                by_block[block] = len(names)
                names.append(block)
            index[node] = by_block[block]
        elif names and (node.is_boundary or node.kind == SHARE):
            index[node] = len(names) - 1
        else:
            if not names or names[-1] or (is_heavy(node) and heavy_in_run == run_length):
                names.append("")
                heavy_in_run = 0
            heavy_in_run += is_heavy(node)
            index[node] = by_module[node.module] = len(names) - 1
    _move_to_users(graph, index)
    return Segments(names, index, _find_twins(graph, names, index))


def _move_to_users(graph: Graph, index: dict[Node, int]) -> None:
    """Move parameters, buffers, constants, their casts and `share` nodes to the segment that first reads them.

    A `share` node moves only if all its readers in the same phase are in one segment.
    """
    for node in reversed(graph.nodes):
        if node.kind in (SHARE, "parameter", "buffer", "constant") or node.is_parameter_cast or node.prepares_weight:
            readers = [index[user] for user in graph.users[node.result] if user.backward == node.backward]
            if readers and (node.kind != SHARE or len(set(readers)) == 1):
                index[node] = readers[0]


def _find_twins(graph: Graph, names: list[str], index: dict[Node, int]) -> dict[Node, Hashable]:
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if names[index[node]]:
            members[index[node]].append(node)
    families: dict[Hashable, int] = {}
    twins: dict[Node, Hashable] = {}
    for segment, nodes in members.items():
        body = tuple(
            (graph.signatures[node], node in graph.trained)
            for node in nodes
            if not node.backward and (node.kind == "parameter" or (node.op is not None and not node.is_view))
        )
        family = families.setdefault(body, len(families))
        seen: Counter[Hashable] = Counter()
        for node in nodes:
            place = node.module.removeprefix(names[segment]) if node.module.startswith(names[segment]) else None
            part = (place, node.backward, graph.signatures[node])
            twins[node] = (family, part, seen[part])
            seen[part] += 1
    return twins
