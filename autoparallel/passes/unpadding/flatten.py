"""Rewrite a graph so that the nodes that are needed at only some tokens run on flat lists of those.

A node that cannot do so gets its operands back at their padded shape, with zeros for the tokens that were left out.
Autograd's own formulas give those tokens no gradient, so backward can leave them out too. Where the model has a
backward of its own, that is checked op by op.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from autoparallel.ir.kinds import ATTENTION, ATTENTION_BACKWARD, NLL_LOSSES, aten_names
from autoparallel.ir.nodes import Node, Value, is_plain_sum
from autoparallel.ops.attention.varlen import Listed
from autoparallel.ops.linearity import gives_zeros, is_proportional
from autoparallel.ops.registry import is_heavy, is_kernel_state
from autoparallel.passes.unpadding.demands import TokenSet
from autoparallel.passes.unpadding.needs import Listing, mask_on
from autoparallel.passes.unpadding.places import Passage, Place, Places, resized, slice_start
from autoparallel.passes.unpadding.take import TAKE, Form, Take
from autoparallel.passes.weightless import Weightless

_LOSSES_BACKWARD = aten_names("nll_loss_backward nll_loss2d_backward")

_TO_PRODUCTS = aten_names("mm add view _unsafe_view _to_copy")


class Feed(NamedTuple):
    """A flat value that depends on no weight, and so is computed before the graph runs."""

    number: int  # in `Weightless`
    take: Take


class Flattener:
    """Rewrites a graph node by node.

    `sets` are the sets of tokens, in the order of their lists, and `counts` the lengths that the lists are priced at.
    """

    def __init__(
        self,
        places: Places,
        masks: Weightless,
        listed: Mapping[Node, Listing],
        sets: Sequence[TokenSet],
        counts: Sequence[int],
        attention: Callable[[Node], Listed],
        trusts_backward: bool,
    ) -> None:
        self._places, self._masks, self._listed, self._sets, self._counts = places, masks, listed, sets, counts
        self._attention, self._trusts_backward = attention, trusts_backward
        self._forms: dict[Value, Form] = {}  # of the values that were computed flat
        self._versions: dict[tuple[Value, Form | None], Value] = {}
        self._fed: dict[Feed, Value] = {}
        self._copies: dict[Node, Node] = {}
        self._gradients, self._zeros = set[Value](), set[Value]()
        # The result is wrong unless this stays empty. It has flat forward values that backward needs at every token.
        self.needed_whole: set[Value] = set()
        self._wanted_whole = set[Value]()  # by the node that is being added
        self._spoiled = set[Value]()  # these follow from such a need, so what they need in turn says nothing
        self.nodes: list[Node] = []
        self.flat: dict[Node, int] = {}  # the new nodes that run on a list, each with that list

    @property
    def feeds(self) -> dict[str, Feed]:
        return {str(value.node.key): feed for feed, value in self._fed.items()}

    def version(self, value: Value) -> Value:
        """Return what has become of a value of the old graph."""
        return self._versions.get((value, self._forms.get(value)), value)

    def add(self, node: Node) -> None:
        self._wanted_whole = set[Value]()
        self._add(node)
        if self._spoiled.isdisjoint(node.inputs):
            self._need_whole(self._wanted_whole)
        if self._wanted_whole or not self._spoiled.isdisjoint(node.inputs):
            self._spoiled.update(node.values)

    def _need_whole(self, values: Iterable[Value]) -> None:
        """Note the values, and the flat ones from which backward has computed any of them."""
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) not in self.needed_whole:
                self.needed_whole.add(value)
                waiting += [x for x in value.node.operands if value.node.backward and x in self._forms]

    def _add(self, node: Node) -> None:
        if node.kind == "tangent" or not self._gradients.isdisjoint(node.inputs):
            self._gradients.update(node.values)
        elif node.backward and gives_zeros(node, self._zeros):
            self._zeros.update(node.values)
        listing = self._listed.get(node.leader if node.kind == ATTENTION_BACKWARD and node.leader else node)
        if listing and listing.keys:
            self._add_attention(node, listing)
        elif listing:
            self._add_flat(node, Form(self._sets.index(listing.tokens), listing.place))
        elif not (node.backward and self._add_backward(node)):
            if node.backward and not self._trusts_backward:
                self._wanted_whole.update(x for x in node.operands if x in self._forms and x not in self._gradients)
            copy = self._copy(node, [self._as(value, None, node) for value in node.operands])
            self._versions.update({(old, None): new for old, new in zip(node.values, copy.values, strict=True)})

    def _copy(self, node: Node, operands: Sequence[Value]) -> Node:
        self._copies[node] = copy = node.copy()
        copy.leader = node.leader and self._copies[node.leader]
        copy.replace_inputs(operands, [self.version(value) for value in node.scalars])
        self.nodes.append(copy)
        return copy

    def _finish(self, node: Node, copy: Node, forms: Sequence[Form | None]) -> None:
        """Give the copy of a node the flat shapes of its results."""
        for old, new, form in zip(node.values, copy.values, forms, strict=True):
            self._versions[old, form] = new
            if form:
                self._forms[old], new.shape = form, form.place.flat_shape(old.shape, self._counts[form.tokens])
        if forms[0]:
            copy.elastic_dim = dim = forms[0].place.positions.dim
            sizes = [-1 if at == dim else size for at, size in enumerate(copy.result.shape)]
            copy.set_args(copy.args | dict.fromkeys(copy.args.keys() & {"size", "shape", "input_sizes"}, sizes))

    def _add_flat(self, node: Node, form: Form, passage: Passage | None = None) -> None:
        if passage is None and (start := slice_start(node, form.place)) is not None and node.kind == "aten::slice":
            operand = Form(form.tokens, resized(form.place, node.operands[0], start))
            self._forms[node.result], self._versions[node.result, form] = (
                form,
                self._as(node.operands[0], operand, node),
            )
            return
        passage = passage or self._places.passage(node, 0 if node.kind in NLL_LOSSES else node.result, form.place)
        assert passage is not None
        wanted = [(x := passage.broadcast_place(at)) and Form(form.tokens, x) for at in range(len(node.operands))]
        fills = [
            node["ignore_index"] if name == "target" and "ignore_index" in node.args else None
            for name in node.operand_names
        ]
        copy = self._copy(node, list(map(self._as, node.operands, wanted, [node] * len(wanted), fills)))
        self._finish(node, copy, [(x := passage.place(value)) and Form(form.tokens, x) for value in node.values])
        self.flat[copy] = form.tokens

    def _add_attention(self, node: Node, listing: Listing) -> None:
        assert listing.keys is not None
        queries = Form(self._sets.index(listing.tokens), listing.place)
        keys = Form(self._sets.index(listing.keys), Place.at(node["k"], 0, 2))
        listed = self._attention(node.leader or node)
        plain = node.copy()
        plain.set_args({name: x for name, x in node.args.items() if name not in ("formula", "vectors")})
        plain.results, named = node.results, zip(plain.operand_names, plain.operands, strict=True)
        if node.kind == ATTENTION_BACKWARD and not self._vanishes(node["grad"], queries):
            self._wanted_whole.add(node["out"])
        copy = self._copy(plain, [self._as(x, keys if name in ("k", "v") else queries, node) for name, x in named])
        self._copies[node] = copy
        copy.set_args(copy.args | {"listed": listed})
        self._finish(node, copy, [queries] * 2 if node.kind == ATTENTION else [queries, keys, keys, None])
        self.flat[copy] = queries.tokens

    def _vanishes(self, gradient: Value, form: Form) -> bool:
        """Return whether a gradient is zero outside the list of a forward value that its node reads."""
        own, node, tokens = self._forms.get(gradient), gradient.node, self._sets[form.tokens]
        if self._trusts_backward or own:
            return self._trusts_backward or bool(own and tokens.includes(self._sets[own.tokens]))
        passage = self._places.passage(node, gradient, form.place) if node.operands else None
        given = [at for at, value in enumerate(node.operands) if value in self._gradients]
        is_linear = len(given) == 1 and is_proportional(node, self._gradients, self._zeros)
        return bool(is_linear and passage and mask_on(given[0], passage, self._masks) in tokens.demands)

    def _is_exact(self, value: Value, form: Form) -> bool:
        """Return whether a forward value was computed for all tokens of a list."""
        return value not in self._forms or self._sets[self._forms[value].tokens].includes(self._sets[form.tokens])

    def _add_backward(self, node: Node) -> bool:
        """Add a backward node on the list that takes the fewest copies, or return False if it can run on none."""
        flat = [] if node.is_boundary else [(at, x) for at, x in enumerate(node.operands) if x in self._forms]
        if flat and node.kind == "aten::slice_backward":
            (tokens, place), gradient = self._forms[flat[0][1]], self.version(flat[0][1])
            if (start := slice_start(node, place)) is not None and place.is_along(flat[0][1], node["dim"]):
                self._forms[node.result] = form = Form(tokens, resized(place, node.result, start))
                self._versions[node.result, form] = gradient
                return True
        options = []
        for at, value in flat:
            form = self._forms[value]
            passage = self._places.passage(node, at, form.place)
            if passage and (copied := self._copied(node, passage, form, value in self._gradients)) is not None:
                options.append((copied, value in self._gradients, at, form, passage))
        if options:
            self._add_flat(node, *min(options)[3:])
        return bool(options)

    def _copied(self, node: Node, passage: Passage, form: Form, is_of_gradient: bool) -> int | None:
        """Return how many elements have to be copied for a node to run on a list, or None if it cannot."""
        results = [passage.place(value) for value in node.values]
        is_whole = (place or passage.lacks_tokens(value) for place, value in zip(results, node.values, strict=True))
        if not (passage.takes_any_count and all(is_whole) and all(value.is_static for value in node.values)):
            return None
        copied, gradients = 0, 0
        for at, value in enumerate(node.operands):
            wanted = (place := passage.broadcast_place(at)) and Form(form.tokens, place)
            if value in self._gradients and node.kind not in _LOSSES_BACKWARD:
                is_there = wanted is not None and self._forms.get(value) == wanted
                may_narrow = wanted and not (is_of_gradient or is_plain_sum(node)) and self._vanishes(value, wanted)
                if not (passage.place(at) and (is_there or may_narrow)):
                    return None
                gradients += 1
            elif wanted and not (self._trusts_backward or self._is_exact(value, wanted)):
                return None
            if wanted and (value, wanted) not in self._versions:
                copied += value.numel
        if not (all(results) or gradients):  # a sum over the tokens, of something that is not zero at the others
            return None
        if not self._trusts_backward and not self._gradients.isdisjoint(node.inputs):
            is_linear = is_proportional(node, self._gradients, self._zeros)
            if not (is_linear and (gradients or self._sets[form.tokens].is_loss)):
                return None
        return copied

    def _is_product(self, gradient: Value, place: Place) -> bool:
        """Return whether a gradient that has its padded shape is a product with a weight, or a sum with one in it."""
        node = gradient.node
        if gradient not in self._gradients or gradient in self._forms or node.kind not in _TO_PRODUCTS:
            return False
        if not ((passage := self._places.passage(node, gradient, place)) and passage.takes_any_count):
            return False
        places = {at: passage.place(at) for at in range(len(node.operands)) if not passage.lacks_tokens(at)}
        if not all(there and node.operands[at] in self._gradients for at, there in places.items()):
            return False
        return is_heavy(node) or any(x and self._is_product(node.operands[at], x) for at, x in places.items())

    def _multiplied_again(self, gradient: Value, form: Form) -> Value:
        """Compute such a gradient on a list. Unless something else needs it whole, the padded product is then dead."""
        node, padded = gradient.node, self._copies[gradient.node]
        self._add_flat(node, form)
        del self._forms[gradient]
        self._copies[node] = padded
        return self._versions[gradient, form]

    def _as(self, value: Value, form: Form | None, user: Node, fill: int | None = None) -> Value:
        """Return a value on a list, or with None at its padded shape. `fill` is for the list's spare places."""
        source = self._forms.get(value)
        if form is None and source is None:
            return self.version(value)
        if fill is None and (value, form) in self._versions:
            return self._versions[value, form]
        if form and source is None and self._is_product(value, form.place):
            return self._multiplied_again(value, form)
        if is_kernel_state(value):
            self._wanted_whole.add(value)
        fill = 0 if value in self._gradients else fill
        take = Take(source, form, value.shape, fill)
        shape = form.place.flat_shape(value.shape, self._counts[form.tokens]) if form else value.shape
        if form and self._masks.is_known(value.node):
            feed = Feed(self._masks.number(value), take)
            if feed not in self._fed:
                key = f"tokens {len(self._fed)}"
                self.nodes.insert(0, Node(f"constant:{key}", "constant", key=key))
                self._fed[feed] = self.nodes[0].add_result(shape, value.dtype)
            return self._fed[feed]
        origin = value.node if user.is_boundary and user.backward == value.node.backward else user
        node = origin.sibling(f"take{len(self.nodes)}", TAKE, None, {"x": self.version(value), "take": take})
        self.nodes.append(node)
        self._versions[value, form] = node.add_result(shape, value.dtype, value.stride)
        return node.result
