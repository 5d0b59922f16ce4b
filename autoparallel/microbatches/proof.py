"""Follow the batch through the rules, as if time were one more axis of the mesh that splits it.

A split is then a loop, and a pending sum an accumulation. The step is exact if nothing in the loop needs such a sum.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence

from autoparallel.ir.kinds import OWN_TERM
from autoparallel.ir.nodes import SHARE, SINKS, Node, Value, is_inexact, is_plain_sum, viewed
from autoparallel.microbatches.loop import NoMicrobatchesError
from autoparallel.ops.registry import is_heavy
from autoparallel.ops.rule import Rule
from autoparallel.ops.slots import BATCH_NORMS, Shrinking, may_split, row_by_row, shrinking, slot_of
from autoparallel.ops.stretches import Stretch, through


class State(enum.Enum):
    EARLY = "known whole before the loop"
    PART = "each microbatch has its rows of it"
    SUM = "each microbatch has a term of it"
    OWN = "each microbatch has an estimate of it"
    LATE = "known whole after the loop"


class Proof:
    """The proof that a step can run in microbatches, with the `State` of each value.

    `looped` has the nodes that run in the loop, and `passes` those of them that take terms of sums as they are. With
    one microbatch nothing is split. With `estimates`, a sum that the loop needs is estimated from the microbatch's own
    term.
    """

    def __init__(self, nodes: Sequence[Node], rules: Mapping[Node, Rule], rows: int | None, estimates: bool) -> None:
        self._rules, self._rows, self._estimates = rules, rows, estimates
        self.states: dict[Value, State] = {}
        self.stretches: dict[Value, Stretch] = {}  # of early values too, as a hint
        self.looped: dict[Node, Shrinking | None] = {}
        self.passes: set[Node] = set()
        self._weighted: set[Node] = set()  # what depends on a parameter
        self._fed: set[Node] = set()  # what depends on an input
        self._causes: dict[Value, Node] = {}  # where a sum or a late value began
        self._mixed: set[Value] = set()  # late values that needed all of an activation's rows at once
        for node in nodes:
            if node.kind not in SINKS:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        for marked, kind in ((self._weighted, "parameter"), (self._fed, "input")):
            if node.kind == kind or any(value.node in marked for value in node.inputs):
                marked.add(node)
        states = {self.states[value] for value in node.inputs} - {State.EARLY}
        has_early_leader = node.leader and not node.leader.is_boundary and node.leader not in self.looped
        if self._rows is None:
            works = is_heavy(node) or (node in self._fed and node in self._weighted)
            self._settle(node, State.OWN if states or works else State.EARLY)
        elif not states:
            self._enter(node)
        elif State.LATE in states or has_early_leader:
            self._postpone(node)
        elif State.PART in states:
            self._split(node, states)
        elif states == {State.SUM} and self._passes_sums(node):
            self.passes.add(node)
            self._settle(node, State.SUM)
        elif self._may_estimate(node):
            self._settle(node, State.OWN)
        else:
            self._postpone(node)

    def _settle(self, node: Node, state: State) -> None:
        self.states.update(dict.fromkeys(node.values, state))
        if state not in (State.EARLY, State.LATE):
            self.looped[node] = None
        if state in (State.SUM, State.LATE):
            cause = next((self._causes[value] for value in node.inputs if value in self._causes), node)
            self._causes.update(dict.fromkeys(node.values, cause))

    def _given(self, node: Node, state: State) -> list[tuple[int, Stretch]]:
        operands = enumerate(node.operands)
        return [(at, self.stretches[x]) for at, x in operands if x in self.stretches and self.states[x] is state]

    def _enter(self, node: Node) -> None:
        """Visit a node whose inputs are all known before the loop.

        The loop begins where the rows of the model's inputs meet a weight or a heavy op.
        """
        rule, hints = self._rules[node], self._given(node, State.EARLY)
        if not node.leader and (node in self._weighted or is_heavy(node)):
            for at, stretch in hints:
                slot = slot_of(rule, rule.operands[at], stretch)
                found = slot and may_split(node, rule, slot) and shrinking(node, rule, slot, stretch.size)
                if found and found.values[0]:
                    return self._run_split(node, found)
        self._settle(node, State.EARLY)
        if node.kind == "input" and node.result.shape[:1] == (self._rows,):
            self.stretches[node.result] = Stretch(0, 1, node.result.shape[0])
        for value in node.values if hints else ():
            if carried := next(filter(None, (through(rule, at, stretch, value) for at, stretch in hints)), None):
                self.stretches[value] = carried

    def _split(self, node: Node, states: set[State]) -> None:
        rule, counter = row_by_row(node, self._rules[node]) or (self._rules[node], None)
        slot, *others = {slot_of(rule, rule.operands[at], stretch) for at, stretch in self._given(node, State.PART)}
        is_estimated = self._estimates and node.kind in BATCH_NORMS
        if others or slot is None or not (is_estimated or may_split(node, rule, slot)):
            return self._postpone(node)
        is_summed = not any(slot.factor in dim for dim in rule.results[0])
        addends = [node.operands[at] for at in rule.addends] if is_summed else []
        if not all(self.states[x] is State.SUM or viewed(x).node.kind == "aten::zeros" for x in addends):
            return self._postpone(node)
        if any(self.states[x] is State.SUM and x not in addends for x in node.inputs):
            if addends or not self._may_estimate(node):
                return self._postpone(node)
        else:
            self.passes.add(node)
        found = shrinking(node, rule, slot, self._rows or 1)
        if counter is not None and found.operands[counter]:
            found = found._replace(counter=counter)
        self._run_split(node, found)

    def _run_split(self, node: Node, found: Shrinking) -> None:
        self.looped[node] = found
        for value, stretch in zip(node.values, found.values, strict=True):
            if stretch:
                self.states[value], self.stretches[value] = State.PART, stretch
            elif node.kind in BATCH_NORMS and not node.backward:
                self.states[value] = State.OWN
            else:
                self.states[value], self._causes[value] = State.SUM, node

    def _passes_sums(self, node: Node) -> bool:
        """Return whether a node that reads only sums runs in the loop, on each microbatch's terms.

        Only ops that save an accumulator or shape it do, since the epilogue does the rest once.
        """
        is_light = node.is_view or node.kind in (SHARE, "aten::_to_copy") or is_plain_sum(node)
        is_linear = node.kind == OWN_TERM or tuple(range(len(node.inputs))) in self._rules[node].linear
        return is_light and is_linear and all(self.states[x] is State.SUM for x in node.inputs)

    def _may_estimate(self, node: Node) -> bool:
        sums = [value for value in node.inputs if self.states[value] is State.SUM]
        if not all(value.is_static for value in node.values):
            return False
        return not sums or (self._estimates and all(is_inexact(value.dtype) for value in sums))

    def _postpone(self, node: Node) -> None:
        has_parts = any(self.states[value] is State.PART for value in node.inputs)
        waiting = [value for value in node.inputs if self.states[value] in (State.LATE, State.SUM)]
        mixed = [value for value in waiting if value in self._mixed]
        if node.differentiates and (culprits := mixed or waiting * has_parts):
            raise mixes_samples(self._causes[culprits[0]])
        self._settle(node, State.LATE)
        if mixed:
            self._causes.update(dict.fromkeys(node.values, self._causes[mixed[0]]))
        if not node.differentiates and (has_parts or mixed):
            self._mixed.update(node.values)


def mixes_samples(node: Node) -> NoMicrobatchesError:
    does = "is sharded by hand" if node.manual else "mixes the samples of the batch"
    return NoMicrobatchesError(
        f"{node.kind} in {node.module or 'the model'} ({node.source}) {does}, so the model has no exact microbatches."
    )


def prove(nodes: Sequence[Node], rules: Mapping[Node, Rule], rows: int | None, estimates: bool) -> Proof:
    """Return the proof for a batch of `rows`, or for one microbatch if that is None, or raise NoMicrobatchesError.

    Statistics are estimated only if they must be, and only if `estimates` allows it.
    """
    try:
        return Proof(nodes, rules, rows, False)
    except NoMicrobatchesError as inexact:
        try:
            found = Proof(nodes, rules, rows, True)
        except NoMicrobatchesError as impossible:
            raise (impossible if estimates else inexact) from None
        if not estimates:
            advice = "To take its statistics over each microbatch, pass microbatch_statistics=True."
            raise NoMicrobatchesError(f"{inexact} {advice}") from None
        return found
