"""Put copies of a traced period of blocks into a graph, where the trace has skipped them."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from autoparallel.ir.bodies import Bodies
from autoparallel.ir.names import name_family
from autoparallel.ir.nodes import SHARE, Graph, Node, Value

_STATE = ("parameter", "buffer", "parameter_gradient", "buffer_update")


def unroll(graph: Graph, bodies: Bodies, segments: range, paths: Sequence[str]) -> Graph | None:
    """Return the graph that tracing every block would give, or None if the traced blocks do not show what that is.

    `segments` are one period of blocks, which the skipped ones follow. `paths` names the block before that period,
    the period's own, the skipped ones, and the block after those.
    """
    period, members = len(segments), bodies.members
    kinds = bodies.of_segment[segments.start - period : segments.stop + period]
    if kinds != kinds[:period] * 3:
        return None
    earlier = {node: twin for at in segments for node, twin in zip(members[at], members[at - period], strict=True)}
    own = tuple(f"{path}." for path in paths[1 : 1 + period])
    for node in (node for node in graph.nodes if node.is_boundary):
        if (node in earlier) != (node.kind in _STATE and str(node.key).startswith(own)):
            return None
    # The period's own nodes come first, and are renamed too, since their next block is no longer the traced one.
    periods = [{node: node for node in earlier}]
    periods += [{node: node.copy() for node in earlier} for _ in paths[1 + period : -1 : period]]
    traced = [*paths[: 1 + period], paths[-1]]
    renamings = [dict(zip(traced, paths[at * period :], strict=False)) for at in range(len(periods))]
    nodes = _spliced(graph.nodes, earlier, periods[1:])
    if nodes is None or not _renumber(graph, earlier, periods[1:], own):
        return None
    later = {twin: node for node, twin in earlier.items()}
    previous = {node: later[node] for node in members[segments.start - 1]}
    following = dict(zip(members[segments.stop], members[segments.start], strict=True))

    def source(value: Value, at: int) -> Value:
        """Return what a node of period number `at` reads in the place of a value that the traced period reads."""
        node = value.node
        if node in earlier:
            node = periods[at][node]
        elif node in previous and at:
            node = periods[at - 1][previous[node]]
        elif node in following and at + 1 < len(periods):
            node = periods[at + 1][following[node]]
        return node.results[value.index] or value

    outputs = dict(graph.module_outputs)
    returned = {path: values for path, values in outputs.items() if f"{path}.".startswith(own)}
    for at, (copies, renaming) in enumerate(zip(periods, renamings, strict=True)):
        rename = functools.cache(functools.partial(_renamed, renaming))
        outputs |= {rename(path): [source(value, at) for value in values] for path, values in returned.items()}
        for node in copies.values():
            node.substitute({value: source(value, at) for value in node.inputs})
            node.name, node.module = f"{node.name}@{at}", rename(node.module)
            node.key = rename(node.key) if isinstance(node.key, str) else node.key
            node.leader = node.leader and copies.get(node.leader, node.leader)
    for node in following:
        node.substitute({value: source(value, len(periods) - 1) for value in node.inputs if value.node in earlier})
        node.module = _renamed(renamings[-1], node.module)
    signatures = {**graph.signatures, **{new: graph.signatures[old] for each in periods for old, new in each.items()}}
    return Graph(nodes, outputs, graph.evaluated, {node: signatures[node] for node in nodes})


def _renamed(renaming: Mapping[str, str], name: str) -> str:
    old = next((old for old in renaming if f"{name}.".startswith(f"{old}.")), None)
    return name if old is None else renaming[old] + name[len(old) :]


def _spliced(
    order: Sequence[Node], earlier: Mapping[Node, Node], copies: Sequence[dict[Node, Node]]
) -> list[Node] | None:
    """Return `order` with each run of the period's nodes repeated, or None if one does not adjoin its earlier twin."""
    found, position = list[Node](), {node: at for at, node in enumerate(order)}
    for is_inside, group in itertools.groupby(order, earlier.__contains__):
        run = list(group)
        runs = [run, *([copy[node] for node in run] for copy in copies if is_inside)]
        strides = {position[node] - position.get(earlier[node], position[node]) for node in run if is_inside}
        if is_inside and strides not in ({len(run)}, {-len(run)}):
            return None
        found += itertools.chain(*(runs[::-1] if strides == {-len(run)} else runs))
    return found


def _renumber(
    graph: Graph, earlier: Mapping[Node, Node], copies: Sequence[dict[Node, Node]], own: tuple[str, ...]
) -> bool:
    """Order the ops whose names count through all blocks, as sums of gradients do. Return whether that is possible."""
    families: dict[str, list[Node]] = defaultdict(list)
    for node in sorted(graph.nodes, key=lambda node: node.number):
        if not (node.is_boundary or node.kind == SHARE):
            families[name_family(node)].append(node)
    for family, nodes in families.items():
        if not f"{family.partition(' ')[0]}.".startswith(own) and not earlier.keys().isdisjoint(nodes):
            if (spliced := _spliced(nodes, earlier, copies)) is None:
                return False
            for number, node in enumerate(spliced):
                node.number = number
    return True
