"""The unpadding pass, and what it leaves for the runtime."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autoparallel.ir.nodes import Node, Value, without_dead
from autoparallel.ops.attention.varlen import Listed
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.unpadding.demands import ByFormula, Keys, Shifted, TokenSet
from autoparallel.passes.unpadding.flatten import Feed, Flattener
from autoparallel.passes.unpadding.lists import bucket
from autoparallel.passes.unpadding.mobility import Mobility, mobility_of
from autoparallel.passes.unpadding.needs import Listing, prove, sight_of
from autoparallel.passes.unpadding.places import Places
from autoparallel.passes.unpadding.selection import Pattern, Selection
from autoparallel.passes.weightless import Sources, Weightless

_ATTEMPTS = 4
_FREE_SHARE = 0.05  # padding counts as free if the values that keep it have under this share of all values' bytes


class Unpadding:
    """Unpads one graph, if that can be proved, and then describes its lists. Until then `sets` is empty.

    The graph runs on lists of any length. It is priced for those of the call whose tensors `sources` gives, or for
    `counts` if they are given. `trusts_backward` says that autograd's own formulas made all of backward.
    """

    def __init__(
        self, sources: Sources, device: torch.device, counts: Sequence[int], trusts_backward: bool, is_compiled: bool
    ) -> None:
        self._call: tuple[Sources, torch.device] | None = sources, device
        self._trusts_backward, self._is_compiled = trusts_backward, is_compiled
        self._asked, self.counts, self.masks = tuple(counts), tuple[int, ...](), Weightless()
        self.sets: list[TokenSet] = []
        self.patterns: list[Pattern] = []
        self.feeds: dict[str, Feed] = {}
        self.mobility: Mobility | None = None
        self.is_free = False  # whether a longer padded batch would cost next to nothing

    def __bool__(self) -> bool:
        return bool(self.sets)

    def run(self, nodes: list[Node], replaced: dict[Value, Value]) -> list[Node]:
        nodes = without_dead(nodes)
        self.masks = Weightless({node.key for node in nodes if node.kind == "input_gradient"})
        for node in nodes:  # in order, so that nothing recurses through the whole model
            self.masks.carries_mask(node)
        places = Places(nodes, self.masks.is_known)
        whole, flat = set[Value](), None
        for _ in range(_ATTEMPTS):
            listed = prove(nodes, places, self.masks, whole, self._is_compiled)
            self.sets = _sets_of(list(listed.values()))
            if not (any(map(is_heavy, listed)) and any(map(_depends_on_data, self.sets))):
                break
            if flat := self._flattened(nodes, places, listed, whole, replaced):
                break
        self.sets, self._call = self.sets if flat else [], None
        return flat or nodes

    def _flattened(
        self,
        nodes: list[Node],
        places: Places,
        listed: dict[Node, Listing],
        whole: set[Value],
        replaced: dict[Value, Value],
    ) -> list[Node] | None:
        """Return the flat graph, or else None, and add to `whole` the values that stood in its way."""
        patterns = {
            node: Pattern(sight_of(node, self.masks), self.sets.index(each.tokens), self.sets.index(each.keys))
            for node, each in listed.items()
            if each.keys
        }
        self.patterns = list(dict.fromkeys(patterns.values()))
        counts, sizes = self._measure()
        self.counts = self._asked if len(self._asked) == len(counts) else tuple(map(bucket, counts))
        # An op from outside torch may have any backward.
        is_usual = all(node.op is None or node.kind.startswith(("aten::", "autoparallel::")) for node in nodes)
        is_trusted = self._trusts_backward and is_usual
        flattener = Flattener(
            places,
            self.masks,
            listed,
            self.sets,
            self.counts,
            lambda node: sizes[self.patterns.index(patterns[node])],
            is_trusted,
        )
        for node in nodes:
            flattener.add(node)
        if flattener.needed_whole:
            whole |= flattener.needed_whole
            return None
        flat, self.feeds = without_dead(flattener.nodes), flattener.feeds
        replaced.update({value: flattener.version(value) for node in nodes for value in node.values})
        if is_trusted:  # any other backward may depend on which rank has summed which rows, as one that clips does
            lists = [pattern[1:] for pattern in self.patterns]
            self.mobility = mobility_of(flat, flattener.flat, self.sets, self.counts, lists, self.masks, places.rule)
        self.is_free = _padded_share(nodes, listed, places) < _FREE_SHARE
        return flat

    def _measure(self) -> tuple[Sequence[int], list[Listed]]:
        """Return the lengths of the lists and the sizes of the patterns. A call with no data counts as unpadded."""
        assert self._call is not None
        try:
            selection = Selection(self, *self._call)
        except NotImplementedError:  # from reading a tensor on `meta`
            lengths = [self.sets[pattern.keys].grid[1] for pattern in self.patterns]
            pairs = enumerate(zip(self.patterns, lengths, strict=True))
            sizes = [Listed(at, n // (1 + pattern.sight.is_causal), n, n, True) for at, (pattern, n) in pairs]
            return [each.grid[0] * each.grid[1] for each in self.sets], sizes
        return selection.counts, list(map(selection.listed, range(len(self.patterns))))


def _sets_of(listings: Sequence[Listing]) -> list[TokenSet]:
    """Return the sets that nodes run on and those that they are made from, each with its demands settled."""
    found = list(dict.fromkeys(each for listing in listings for each in (listing.tokens, listing.keys) if each))
    for each in found:
        each.demands = list(dict.fromkeys(demand.settled() for demand in each.demands))
        others = (x for demand in each.demands for x in vars(demand).values() if isinstance(x, TokenSet))
        found += [other for other in dict.fromkeys(others) if other not in found]
    return found


def _depends_on_data(tokens: TokenSet) -> bool:
    def is_fixed(demand: object) -> bool:
        is_unmasked = isinstance(demand, Keys) and isinstance(demand.sight, ByFormula) and not demand.sight.vectors
        return is_unmasked or isinstance(demand, Shifted)

    return not all(map(is_fixed, tokens.demands))


def _padded_share(nodes: Sequence[Node], listed: dict[Node, Listing], places: Places) -> float:
    """Return the share of forward's bytes that still has the padded batch's size, or 1 if any heavy op has."""
    made = [node for node in nodes if not (node.backward or node.is_view) and any(places[x] for x in node.values)]
    padded = [node for node in made if node not in listed]
    if any(map(is_heavy, padded)):
        return 1.0
    return sum(node.result.nbytes for node in padded) / max(sum(node.result.nbytes for node in made), 1)
