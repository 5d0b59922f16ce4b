"""Prove at which tokens each forward value is needed, by walking back from the graph's outputs.

A value is needed everywhere unless all that reads it is known to leave some tokens out: a loss with ignored labels, a
mask, an index, or attention that hides keys. An op passes that on to its operands where its rule treats each token by
itself. The proof takes the model's values to be finite, and its scores to be far smaller than a mask's penalty.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from autoparallel.ir.kinds import ATTENTION, NLL_LOSSES, aten_names
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.attention.formula import TRUE
from autoparallel.ops.padding.by_rule import COPIES
from autoparallel.ops.padding.scores import SOFTMAXES
from autoparallel.ops.registry import is_heavy
from autoparallel.passes.unpadding.demands import (
    ByFormula,
    ByPenalty,
    Keys,
    Leading,
    Marked,
    Picked,
    Shifted,
    TokenSet,
)
from autoparallel.passes.unpadding.places import Passage, Place, Places, resized, slice_start
from autoparallel.passes.weightless import Weightless

# A value is needed only where each of these places has a token of its set. With none, it is needed everywhere.
Need: TypeAlias = dict[Place, TokenSet]
_KEEP_ZEROS = COPIES | aten_names("native_dropout slice")
_IGNORE_HIDDEN = SOFTMAXES | aten_names("amax max logsumexp")  # along their dimension
# These give finite results where the tokens that are left out hold zeros, so they may run on whole scores.
_FINITE = (
    _KEEP_ZEROS
    | _IGNORE_HIDDEN
    | aten_names("add sub cat mul tanh where masked_fill maximum clamp clamp_min bmm baddbmm gather")
)
# For each operand that an op can mask: the operand that is the mask, and the value at which that hides it.
_MASKS = {
    "aten::mul": {"self": ("other", 0), "other": ("self", 0)},
    "aten::masked_fill": {"self": ("mask", 1)},
    "aten::where": {"self": ("condition", 0), "other": ("condition", 1)},
}


class Listing(NamedTuple):
    """The set of tokens that a node runs on, and where they lie in its first result, or in a loss's scores."""

    tokens: TokenSet
    place: Place
    keys: TokenSet | None = None  # for attention, the set that its keys and values are on


def prove(
    nodes: Sequence[Node], places: Places, masks: Weightless, whole: Collection[Value], is_compiled: bool
) -> dict[Node, Listing]:
    """Return the forward nodes that may run on a list of tokens, each with its set. `whole` is needed everywhere."""
    proof = _Proof(places, masks, is_compiled)
    for value in whole:
        proof.ask(value, {})
    for node in reversed(nodes):
        if not (node.backward or masks.is_known(node)):
            for value, need in zip(node.operands, proof.needs_of_operands(node), strict=True):
                proof.ask(value, need)
    return {node: Listing(x.tokens.root, x.place, x.keys and x.keys.root) for node, x in proof.listed.items()}


def sight_of(attention: Node, masks: Weightless) -> ByFormula:
    vectors = tuple(map(masks.number, attention.args.get("vectors", ())))
    return ByFormula(attention.args.get("formula", TRUE), vectors, attention["is_causal"])


class _Proof:
    def __init__(self, places: Places, masks: Weightless, is_compiled: bool) -> None:
        self._places, self._masks, self._is_compiled = places, masks, is_compiled
        self._needs: dict[Value, Need] = {}
        self._penalised: set[Node] = set()  # these hide keys, also the ones that are left out, so they stay whole
        self.listed: dict[Node, Listing] = {}

    def ask(self, value: Value, need: Need) -> None:
        if self._masks.is_known(value.node):
            return
        earlier = self._needs.setdefault(value, need)
        common = (place for place in earlier if place in need and earlier[place].grid == need[place].grid)
        self._needs[value] = {place: earlier[place].join(need[place]) for place in common}

    def needs_of_operands(self, node: Node) -> list[Need]:
        everywhere: list[Need] = [{} for _ in node.operands]
        read = [value for value in node.values if value in self._needs]
        if (
            not (read and node.operands)
            or node.manual
            or not all(value.is_static and value.numel for value in (*node.inputs, *read))
        ):
            return everywhere
        if node.kind in NLL_LOSSES:
            return self._of_loss(node) or everywhere
        if node.kind == ATTENTION:
            return (read == [node.result] and self._of_attention(node, self._needs[node.result])) or everywhere
        passing = list(self._passing(node, read))
        if node.kind in _MASKS and all(tokens.is_fixed for _, tokens in passing):  # its mask may leave out more
            masked = [self._masked(node, at) for at in range(len(node.operands))]
            if any(masked):
                return masked
        return (self._passed(node, passing) if passing else self._narrowed(node)) or everywhere

    def _passing(self, node: Node, read: Sequence[Value]) -> Iterator[tuple[Passage, TokenSet]]:
        """Yield each restriction that holds for all of the node's results that are read, and passes through it."""
        for place, tokens in self._needs[read[0]].items():
            passage = self._places.passage(node, read[0], place)
            if passage and passage.is_independent:
                others = [(there := passage.place(value)) and self._needs[value].get(there) for value in read[1:]]
                if all(other and other.grid == tokens.grid for other in others):
                    for other in filter(None, others):
                        tokens.join(other)
                    yield passage, tokens

    def _passed(self, node: Node, passing: Sequence[tuple[Passage, TokenSet]]) -> list[Need] | None:
        (passage, tokens), positions = passing[0], range(len(node.operands))
        needs = [{x: each for way, each in passing if (x := way.place(at))} for at in positions]
        has_pairs = any(len(self._places[value]) > 1 for value in (*node.operands, *node.values))
        is_per_token = len(passing) == 1 and not has_pairs and node not in self._penalised
        can_run = passage.takes_any_count and not (self._is_compiled and passage.rule.shapes)
        if is_per_token and can_run and all(map(passage.place, node.values)):
            self.listed[node] = Listing(tokens, passage.place(node.result) or passage.start)
            if is_heavy(node) and tokens.root.is_loss:  # what comes before the projection gets a set of its own
                return [{_unshifted(x): _including(x, tokens) for x in need} for need in needs]
            return needs
        scales = node.kind == "aten::div" and len(node.operands) == 1 and node["other"] != 0
        if node.kind not in _FINITE and not scales:
            return None
        if node.kind in _IGNORE_HIDDEN and (queries := passage.place(0)):
            needs[0] |= self._keys_of(node, queries, tokens)
        for place, keys in self._needs[node.result].items() if node.kind == "aten::cat" else ():
            if place.is_along(node.result, node["dim"]) and not place.shift:
                needs[0] |= _leading(place, keys, node.operands[0])
        if values := self._values_of(node, passage, tokens):
            needs[1] |= values
        return needs

    def _keys_of(self, softmax: Node, queries: Place, tokens: TokenSet) -> Need:
        """Return the keys that a softmax or a maximum looks at, if a mask hides the others."""
        scores, masks, dim = softmax["self"], self._masks, softmax.args.get("dim")
        dims = dim if isinstance(dim, list) else [] if dim is None else [dim]
        found = self._places[scores] if len(dims) == 1 else ()
        along = (place for place in found if place.is_along(scores, dims[0]) and place.rows == queries.rows)
        if queries.shift or not (keys := next(along, None)) or not masks.carries_mask(scores.node):
            return {}
        self._keep_penalties(scores)
        return {keys: TokenSet(keys.grid, Keys(tokens, ByPenalty(masks.number(scores), queries, keys)))}

    def _keep_penalties(self, scores: Value) -> None:
        waiting, masks = [scores.node], self._masks
        while waiting:
            if (node := waiting.pop()) not in self._penalised and masks.carries_mask(node) and not masks.is_known(node):
                self._penalised.add(node)
                waiting += [value.node for value in node.operands]

    def _values_of(self, product: Node, passage: Passage, tokens: TokenSet) -> Need:
        """Return at which keys a product needs its second operand, if the first has the weights of a masked softmax."""
        queries, value, chain = passage.place(0), product.operands[0], [product]
        if product.kind != "aten::bmm":
            return {}
        while queries and value.node.kind in _KEEP_ZEROS and value.index == 0:
            way = self._places.passage(value.node, value, queries)
            chain.append(value.node)
            queries, value = way and way.place(0), value.node.operands[0]
        need = self._keys_of(value.node, queries, tokens) if queries and value.node.kind in SOFTMAXES else {}
        for node in reversed(chain):
            for place, keys in need.items():
                way = self._places.passage(node, 0, place)
                there = way.place(1 if node is product else node.result) if way and way.is_independent else None
                is_cut = slice_start(node, place) == 0 and place.is_along(node.operands[0], node["dim"])
                need = _leading(place, keys, node.result) if is_cut else {there: keys} if there else {}
        return need

    def _of_loss(self, node: Node) -> list[Need] | None:
        place, at = self._places.only(node["self"]), node.operand_names.index("target")
        passage = place and self._places.passage(node, 0, place)
        if not (place and passage and passage.takes_any_count and self._masks.is_known(node["target"].node)):
            return None
        if not (labels := passage.place(at)):
            return None
        demand = Marked(self._masks.number(node["target"]), labels, node["ignore_index"])
        self.listed[node] = Listing(TokenSet(place.grid, demand, is_loss=True), place)
        return [{place: self.listed[node].tokens}, *({} for _ in node.operands[1:])]

    def _of_attention(self, node: Node, need: Need) -> list[Need] | None:
        q, k, mask, masks = node["q"], node["k"], node["mask"], self._masks
        queries, keys = Place.at(q, 0, 2), Place.at(k, 0, 2)
        if queries not in need or need[queries].grid != queries.grid or len({node[x].shape[0] for x in "qkv"}) > 1:
            return None
        tokens, found = need[queries], {"q": {queries: need[queries]}}
        if k.shape[2] > 1 and mask is None and all(masks.is_known(x.node) for x in node.args.get("vectors", ())):
            seen = TokenSet(keys.grid, Keys(tokens, sight_of(node, masks)))
            self.listed[node] = Listing(tokens, queries, seen)
            found |= {name: {keys: seen} for name in "kv"}
        elif k.shape[2] > 1 and mask and mask.ndim == 4 and masks.carries_mask(mask.node) and not node["is_causal"]:
            sight = ByPenalty(masks.number(mask), queries, keys._replace(positions=keys.positions._replace(dim=3)))
            seen = TokenSet(keys.grid, Keys(tokens, sight))
            found |= {name: {keys: seen} for name in "kv"}
            if mask.dtype.is_floating_point and (mask.shape[0], *mask.shape[2:]) == (*queries.grid, keys.grid[1]):
                self._keep_penalties(mask)  # a bias that the model computes from each row's own tokens
                found["mask"] = {queries: tokens, sight.keys: seen}
        return [found.get(name, {}) for name in node.operand_names]

    def _narrowed(self, node: Node) -> list[Need] | None:
        """Return what an op needs that does not pass its result's need on, but reads only some tokens."""
        place = self._places.only(node.operands[0])
        return place and [self._cut(node, place), *({} for _ in node.operands[1:])]

    def _cut(self, node: Node, place: Place) -> Need:
        operand = node.operands[0]
        if node.kind == "aten::select" and place.is_along(operand, node["dim"]):
            return {place: TokenSet(place.grid, Shifted(None, node["index"] % place.grid[1], 1))}
        if (
            node.kind == "aten::index"
            and operand.ndim > 1
            and place == Place.at(operand, 0, 1)
            and len(node["indices"]) == 2
        ):
            is_plain = all(x and self._masks.is_known(x.node) and x.itemsize > 1 for x in node["indices"])
            return {place: TokenSet(place.grid, Picked(*map(self._masks.number, node["indices"])))} if is_plain else {}
        if (start := slice_start(node, place)) is None or not place.is_along(operand, node["dim"]):
            return {}
        later = resized(place, node.result)
        for each, tokens in self._needs[node.result].items():
            if each[:2] == later[:2] and tokens.root.is_loss:  # shifted logits stay on the loss's own list
                self.listed[node] = Listing(tokens, each)
                return {resized(each, operand, start): tokens}
            if each[:2] == later[:2]:
                return {place: _including(resized(each, operand, start), tokens)}
        return {place: TokenSet(place.grid, Shifted(None, start, later.grid[1]))}

    def _masked(self, node: Node, at: int) -> Need:
        """Return the tokens at which a padding mask lets the operand at a position through."""
        place = self._places.only(node.operands[at])
        passage = place and self._places.passage(node, at, place)
        demand = mask_on(at, passage, self._masks) if passage else None
        if not (place and demand and _is_padding_mask(node[_MASKS[node.kind][node.operand_names[at]][0]], place)):
            return {}
        return {place: TokenSet(place.grid, demand)}


def mask_on(at: int, passage: Passage, masks: Weightless) -> Marked | None:
    """Return the tokens at which an op lets the operand at a position through, if it applies a known mask to it."""
    node, names = passage.node, passage.node.operand_names
    name, ignored = _MASKS.get(node.kind, {}).get(names[at], ("", 0))
    if name not in names or not (masks.is_known(node[name].node) and passage.is_independent):
        return None
    marks = passage.place(names.index(name))
    return Marked(masks.number(node[name]), marks, ignored) if marks else None


def _leading(place: Place, tokens: TokenSet, value: Value) -> Need:
    """Return the need of a value that has the first of the positions at a place."""
    there = resized(place, value)
    return {there: TokenSet(there.grid, Leading(tokens))} if there.grid[1] > 1 else {}


def _unshifted(place: Place) -> Place:
    return place._replace(shift=0)


def _including(place: Place, tokens: TokenSet) -> TokenSet:
    """Return a new set, in the grid of a value, that has the tokens that another set has at a place in it."""
    return TokenSet(place.grid, Shifted(tokens, place.shift, tokens.grid[1]))


def _is_padding_mask(value: Value, place: Place) -> bool:
    """Return whether a value repeats one number for each token, which comes from the inputs."""
    while value.node.kind in COPIES:
        value = value.node.operands[0]
    waiting, seen = [value.node], set()
    while waiting and waiting[-1].kind != "input":
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [each.node for each in node.operands]
    return bool(waiting) and value.numel == place.grid[0] * place.grid[1]
