"""Replace each layer of routed experts with three nodes: its routing, its forward and its backward."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from autoparallel.ir.nodes import Node, Value, in_order, users_of, without_dead
from autoparallel.ops.moe.dense_rows import dense_experts
from autoparallel.ops.moe.region import NotExpertsError, Outer, Region, require
from autoparallel.ops.moe.sorted_rows import sorted_experts

_FINDERS = {"aten::sort": sorted_experts} | dict.fromkeys(("aten::topk", "aten::max", "aten::argmax"), dense_experts)


def _regions(nodes: list[Node], outer: Outer) -> Iterator[Region]:
    """Yield the layers of routed experts. No two are interleaved, so that fusing them cannot create a cycle."""
    taken: set[int] = set()
    for node in nodes:
        if node.kind in _FINDERS and not (node.backward or node.manual):
            with contextlib.suppress(NotExpertsError):
                region = _FINDERS[node.kind](node, outer)
                places = {*region.span(outer, False), *region.span(outer, True)}
                require(taken.isdisjoint(places))
                taken |= places
                yield region


def fuse_experts(nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
    """Return `nodes` with each layer of routed experts fused. Layers that cannot be proved such stay as they are."""
    if not any(node.kind in _FINDERS for node in nodes):
        return nodes
    outer = Outer(users_of(nodes), {node: at for at, node in enumerate(nodes)})
    added: dict[int, list[Node]] = defaultdict(list)
    covered: set[Node] = set()
    for region in _regions(nodes, outer):
        replaced |= region.replaced
        covered |= region.covered
        ends = [region.span(outer, backward).stop - 1 for backward in (False, True)]
        for node in region.added:
            added[ends[node.backward]].append(node)
    found = [each for at, node in enumerate(nodes) for each in (node, *added.get(at, ())) if each not in covered]
    for node in found:
        node.substitute(replaced)
    return without_dead(in_order(found)) if covered else nodes
