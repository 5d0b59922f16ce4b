"""Decide which values are worth recomputing, by the bytes that they free against the seconds that they take.

At any price of a second in bytes, the best set of a segment is a minimum cut. The sets grow as the price falls.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Set
from typing import NamedTuple

import networkx as nx

from autoparallel.ir.nodes import LOOP, SHARE, Node
from autoparallel.ops.registry import is_heavy
from autoparallel.search.workload import Workload

_TRIES = 3  # each may add a tier between the least and the most, and every tier is one more for the solver
_CLEARLY_CHEAPER = 0.97  # a tier must free its bytes for less time than the levels between its neighbours do


class _Item(NamedTuple):
    nbytes: int  # if it is kept
    seconds: float | None  # if it is run again; None if it cannot be
    inputs: tuple[int, ...]
    is_read: bool  # by backward
    must_run: bool
    leaning: int  # in bytes, which decide a tie


class _Tier(NamedTuple):
    nbytes: float
    seconds: float
    runs: dict[int, frozenset[int]]  # by body


@functools.lru_cache(maxsize=256)
def _cut(items: tuple[_Item, ...], price: float) -> tuple[int, float, frozenset[int]]:
    """Return the bytes kept, the seconds spent and the items recomputed in the best trade at `price`.

    This is a minimum cut, in which an edge without a capacity means that taking its start implies taking its end.
    """
    flows: nx.DiGraph = nx.DiGraph([("taken", "left", {"capacity": 0})])
    for at, item in enumerate(items):
        needed, run = ("needed", at), ("run", at)
        flows.add_edge(needed, "left", capacity=item.nbytes)
        flows.add_edges_from([("taken", needed)] * item.is_read)
        if item.seconds is not None:
            cost = round(item.seconds * price) + item.leaning - item.nbytes
            flows.add_edge(*((run, "left") if cost > 0 else ("taken", run)), capacity=abs(cost))
            flows.add_edges_from((run, ("needed", other)) for other in (at, *item.inputs))
            flows.add_edges_from([(needed, run)] * item.must_run)
    taken = nx.minimum_cut(flows, "taken", "left", flow_func=nx.flow.boykov_kolmogorov)[1][0]
    runs = frozenset(at for at in range(len(items)) if ("run", at) in taken)
    kept = sum(item.nbytes for at, item in enumerate(items) if ("needed", at) in taken and at not in runs)
    return kept, sum(items[at].seconds or 0.0 for at in runs), runs


def _items(
    members: list[Node], allowed: Set[Node], forced: Set[Node], seconds: Callable[[Node], float], workload: Workload
) -> tuple[_Item, ...]:
    """Return an item for each of the segment's nodes, and then for each outside node that recomputing may read."""
    graph = workload.graph
    sources = (value.node for node in members if node in allowed for value in node.inputs)
    places = {node: at for at, node in enumerate(dict.fromkeys([*members, *sources]))}

    def item(node: Node) -> _Item:
        is_free = node.backward or node.is_boundary or node.time != LOOP or node in graph.weights
        readers = (user for value in node.values for user in graph.users[value] if user not in workload.idle)
        may_run = node in allowed and places[node] < len(members)
        # A product is better kept after its sum is reduced, and anything else before it is gathered.
        leaning = -1 if node.kind == SHARE and not is_heavy(node.operands[0].node) else 1
        return _Item(
            0 if is_free else sum(value.nbytes for value in node.values),
            seconds(node) if may_run else None,
            tuple(places[value.node] for value in node.inputs) if may_run else (),
            not is_free and any(user.backward for user in readers),
            node.is_view or node in forced,
            leaning,
        )

    return tuple(map(item, places))


def tiers_by_worth(
    workload: Workload, allowed: Set[Node], forced: Set[Node], seconds: Callable[[Node], float]
) -> list[set[Node]]:
    """Return growing sets of nodes to recompute, from `forced` to the set that keeps the fewest bytes."""
    bodies, copies = workload.bodies, Counter(workload.bodies.of_segment)
    members = [[node for node in nodes if not node.backward] for nodes in bodies.members]
    examples = dict(zip(bodies.of_segment, members, strict=True))
    items = {body: _items(nodes, allowed, forced, seconds, workload) for body, nodes in examples.items()}

    def tier(price: float) -> _Tier:
        cuts = {body: _cut(own, price) for body, own in items.items()}
        nbytes = sum(copies[body] * kept for body, (kept, _, _) in cuts.items())
        spent = sum(copies[body] * own for body, (_, own, _) in cuts.items())
        return _Tier(nbytes, spent, {body: runs for body, (*_, runs) in cuts.items()})

    tiers = [tier(1e30), tier(0.0)]
    gaps = [(tiers[0], tiers[1])]
    for _ in range(_TRIES):
        gaps.sort(key=lambda gap: (gap[0].nbytes - gap[1].nbytes) * (gap[1].seconds - gap[0].seconds))
        if not gaps or gaps[-1][1].seconds <= gaps[-1][0].seconds:
            break
        low, high = gaps.pop()
        middle = tier(price := (low.nbytes - high.nbytes) / (high.seconds - low.seconds))
        is_cheaper = (middle.seconds - low.seconds) * price < _CLEARLY_CHEAPER * (low.nbytes - middle.nbytes)
        if high.nbytes < middle.nbytes < low.nbytes and is_cheaper:
            tiers.append(middle)
            gaps += (low, middle), (middle, high)
    found = [set(forced)]
    for each in sorted(tiers, key=lambda each: -each.nbytes):
        pairs = zip(bodies.of_segment, members, strict=True)
        found.append(found[-1] | {nodes[at] for body, nodes in pairs for at in each.runs[body]} & allowed)
    return found
