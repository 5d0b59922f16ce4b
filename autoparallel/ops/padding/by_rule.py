"""Follow padding through an op that treats the padded entries independently, or adds them up, as its rule says."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from autoparallel.ir.kinds import NLL_LOSSES, aten_names
from autoparallel.ir.nodes import Node, Value, is_inexact
from autoparallel.ops import ranges
from autoparallel.ops.padding.facts import Corner, Facts, Positions, corners, facts_of, new_stretches, unproved
from autoparallel.ops.ranges import ANYTHING, FINITE, ZERO, Range
from autoparallel.ops.rule import Rule
from autoparallel.ops.slots import Slot, slot_of, stretch_of

COPIES = aten_names(f"{ranges.COPIES} _to_copy")
_NLL = NLL_LOSSES | aten_names("nll_loss_backward nll_loss2d_backward")
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)} | dict.fromkeys(ranges.RELATIONS, (1, -1))


class Axis(NamedTuple):
    """One padded index that an op runs over, with its place in the op's rule and its size."""

    slot: Slot
    size: int


Added = Mapping[Axis, bool]  # whether each axis is at an added entry or at a real one


class Call:
    """One node, with the padded stretches of its operands matched up by the factors of its rule.

    A result that lacks an axis is a sum over it, to which the added entries must contribute nothing. Subclasses
    describe the ops that combine entries in another way.
    """

    def __init__(self, node: Node, rule: Rule, operands: Sequence[Facts]) -> None:
        self.node, self.rule, self.operands = node, rule, list(operands)
        bound = [facts.without(facts.repeating) for facts in operands]
        self._bound = {axis for at, facts in enumerate(bound) for axis in self._axes_of(at, facts)}
        taken = {axis.slot.factor for axis in self._bound}
        for at, facts in enumerate(operands):  # any layout fits a constant stretch, so it follows the others
            dims = rule.operands[at]
            self.operands[at] = facts.without([each for each in facts.repeating if taken.intersection(dims[each.dim])])
        self.of_operand = [self._axes_of(at, facts) for at, facts in enumerate(self.operands)]
        self.axes = list(dict.fromkeys(axis for axes in self.of_operand for axis in axes))

    def _axes_of(self, at: int, facts: Facts) -> list[Axis]:
        stretches = facts.stretches
        slots = [slot_of(self.rule, self.rule.operands[at], stretch) for stretch in stretches]
        if None in slots:
            raise unproved(self.node, "mixes the padded dimension with another")
        return [Axis(slot, stretch.size) for slot, stretch in zip(slots, stretches, strict=True) if slot]

    def given(self, added: Added) -> list[Range]:
        pairs = zip(self.operands, self.of_operand, strict=True)
        return [facts.ranges[tuple(added[axis] for axis in axes)] for facts, axes in pairs]

    def named(self, name: str, added: Added) -> Range:
        return self.given(added)[self.node.operand_names.index(name)]

    def results(self, handled: Container[str] = ()) -> list[Facts]:
        """Return the facts about each result. `handled` has the factors that the caller has dealt with itself."""
        node, rule = self.node, self.rule
        for axis in self.axes:
            factor = axis.slot.factor
            if factor in rule.averaged:
                raise unproved(node, "averages over it")
            if factor not in handled and (factor in rule.whole | rule.indexed | rule.synced or rule.fixed):
                raise unproved(node, "mixes the entries along it, as far as its rule says")
            if any(axis not in axes and any(each.slot.factor == factor for each in axes) for axes in self.of_operand):
                raise unproved(node, "gets operands that are padded in different places")
        pairs = zip(self.operands, self.of_operand, strict=True)
        tails = {(axis, facts.tail * (axis == axes[-1])) for facts, axes in pairs for axis in axes}
        if len(tails) > len(self.axes):
            raise unproved(node, "gets operands that are padded in different places")
        return [self._result(at, dict(tails)) for at in range(len(node.values))]

    def _result(self, at: int, tails: Mapping[Axis, int]) -> Facts:
        value = self.node.values[at]
        dims = self.rule.results[value.index]
        placed = {axis: own for axis in self.axes if (own := stretch_of(self.rule, dims, axis.slot, axis.size))}
        lost = [axis for axis in self.axes if axis not in placed]
        copied = {factor for result, factor in self.rule.copies if result == value.index}
        is_summed = value.numel and any(axis.slot.factor not in copied for axis in lost)
        stretches = sorted([*placed.values(), *new_stretches(value, list(placed.values()))])
        where = {axis: stretches.index(stretch) for axis, stretch in placed.items()}
        positions, relation = self._positions(where, len(stretches)), self.node.kind.removeprefix("aten::")

        def range_in(corner: Corner) -> Range:
            if positions:
                found = positions.range_in(stretches, corner)
                return ranges.compared(relation, found) if relation in ranges.RELATIONS else found
            own, terms = {axis: corner[index] for axis, index in where.items()}, []
            for others in corners(len(lost)) if is_summed else [(False,) * len(lost)]:
                added = own | dict(zip(lost, others, strict=True))
                if any(others) and self.adds_nothing(at, added):
                    continue
                if any(others) and not any(corner):
                    raise unproved(self.node, self.complaint)
                terms.append(self.transfer(self.given(added), added)[at])
            return self.combined(ranges.joined(terms)) if is_summed else terms[0]

        if any(tails[axis] and index != len(stretches) - 1 for axis, index in where.items()):
            raise unproved(self.node, "gets real entries behind the padding")
        repeated = frozenset(stretches) - {stretch for axis, stretch in placed.items() if axis in self._bound}
        found = facts_of(stretches, range_in)._replace(tail=sum(tails[axis] for axis in placed), repeated=repeated)
        return found if relation in ranges.RELATIONS else found._replace(positions=positions)

    complaint = "sums entries that padding may make other than zero, or NaN"

    def combined(self, terms: Range) -> Range:
        return ranges.summed(terms)

    def adds_nothing(self, at: int, added: Added) -> bool:
        """Return whether the entries at `added` leave the result with index `at` as it is."""
        terms = [ZERO if position in self.rule.addends else each for position, each in enumerate(self.given(added))]
        return self.transfer(terms, added)[at].equals(0)

    def transfer(self, given: Sequence[Range], added: Added) -> list[Range]:
        node = self.node
        if node.kind in _NLL and self.named("target", added).equals(node["ignore_index"]):
            return [ZERO] * len(node.values)
        if node.kind in NLL_LOSSES:
            return [FINITE if all(each.is_finite for each in given) else ANYTHING] * len(node.values)
        # If real entries are divided by the same numbers, the unpadded model already needs those to be nonzero.
        is_shared = node.kind == "aten::div" and len(given) == 2 and not any(added[x] for x in self.of_operand[1])
        if is_shared and given[0].is_finite and given[1].low <= 0 <= given[1].high:
            return [ZERO if given[0].equals(0) else FINITE]
        return ranges.result_ranges(node, given)

    def _positions(self, where: Mapping[Axis, int], count: int) -> Positions | None:
        """Return the result's `Positions`, or None. For a comparison, return those of its left side minus its right."""
        node, signs = self.node, _SIGNS.get(self.node.kind.removeprefix("aten::"))
        if not any(facts.positions for facts in self.operands) or is_inexact(node.result.dtype):
            return None
        if (
            node.kind in COPIES or (node.kind == "aten::index" and self.operands[0].positions)
        ) and node.result.itemsize >= 4:
            signs = (1,)
        elif not signs or node.args.get("alpha", 1) != 1:
            return None
        steps, start, supply = [0] * count, 0.0, iter(zip(self.operands, self.of_operand, strict=True))
        for sign, term in zip(signs, node.args.values(), strict=False):
            facts, axes = next(supply) if isinstance(term, Value) else (Facts((), {(): ranges.of_number(term)}), [])
            if not (facts.positions or facts.uniform):
                return None
            start += sign * (facts.positions.start if facts.positions else facts.real.low)
            for axis, step in zip(axes, facts.positions.steps if facts.positions else (), strict=False):
                steps[where[axis]] += sign * step
        return Positions(tuple(steps), start)
