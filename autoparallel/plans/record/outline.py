"""The module tree with each module's layouts and costs, and its repeated blocks folded."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from autoparallel.cost.memory import local_nbytes
from autoparallel.plans.details import Decision, Module
from autoparallel.plans.record.alternatives import Alternatives
from autoparallel.plans.record.decisions import KeyOp, describe, key_ops
from autoparallel.plans.report.reading import join
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.restrictions import pinned

_GRACE = 0.1  # the share of the time limit that pricing alternatives may take after the search's deadline


class Outline:
    def __init__(
        self,
        planner: Planner,
        priced: PricedPlan,
        axis_names: Sequence[str],
        costs: Mapping[str, Mapping[str, float]],
    ) -> None:
        workload, placed = planner.workload, priced.placed
        self.placed, self.axis_names, self.bindings = placed, axis_names, planner.variables.bindings
        self.alternatives = Alternatives(planner, priced, axis_names)
        self.deadline = planner.deadline + _GRACE * planner.settings.time_limit
        self.pinned = pinned(workload, planner.constraints)
        self.kinds = {path: type(module).__name__ for path, module in workload.model.named_modules(None, "", False)}
        self.ops: dict[str, list[KeyOp]] = defaultdict(list)
        for op in key_ops(workload.graph):
            self.ops[op.module].append(op)
        self.copies = Counter(self.bindings[op.node].variable for ops in self.ops.values() for op in ops)
        self.totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.children: dict[str, dict[str, None]] = defaultdict(dict)
        in_running_order = sorted(placed.graph.nodes, key=lambda node: node.op is None)
        for path in dict.fromkeys(node.module for node in in_running_order):
            self._add(path, costs.get(path, {}))
        for node in placed.graph.of_kind("parameter"):
            nbytes = local_nbytes(node.result, placed.layout(node.result), placed.mesh)
            path = node.module
            self._add(path, {"parameter_nbytes": nbytes, **({} if path in self.totals else costs.get(path, {}))})

    def _add(self, path: str, amounts: Mapping[str, float]) -> None:
        while True:
            totals = self.totals[path]
            for key, amount in amounts.items():
                totals[key] += amount
            if not path:
                return
            path, _, name = path.rpartition(".")
            self.children[path][name] = None

    def module(self, paths: Sequence[str] = ("",), names: Sequence[str] = ("",)) -> Module:
        """Return one entry of the tree for all the modules at `paths`, which are alike."""
        first = paths[0]
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name in self.children[first]:
            groups[self._likeness(join(first, name)) if name.isdecimal() else name].append(name)

        def total(key: str) -> float:
            return round(float(sum(self.totals[path][key] for path in paths)), 9)

        distinct = {self._sameness(op): op for op in self.ops[first]}
        return Module(
            names=list(names),
            kind=self.kinds.get(first, ""),
            decisions=[self._decision(op) for op in distinct.values()],
            parameter_nbytes=int(total("parameter_nbytes")),
            compute_seconds=total("compute_seconds"),
            collective_seconds=total("collective_seconds"),
            waiting_seconds=total("waiting_seconds"),
            recomputed_copies=sum(self.totals[path]["recomputations"] > 0 for path in paths),
            regathered_copies=sum(self.totals[path]["regathers"] > 0 for path in paths),
            children=[
                self.module([join(path, name) for path in paths for name in group], group) for group in groups.values()
            ],
        )

    def _likeness(self, path: str) -> Hashable:
        children = frozenset((name, self._likeness(join(path, name))) for name in self.children[path])
        return self.kinds.get(path), tuple(map(self._sameness, self.ops[path])), children

    def _sameness(self, op: KeyOp) -> Hashable:
        weight = op.parameter and (_weight_name(op), op.parameter.result.shape, self.placed.choices[op.parameter])
        return op.node.kind, self.placed.strategy_sets[op.node], self.placed.choices[op.node], weight

    def _decision(self, op: KeyOp) -> Decision:
        placed, is_late = self.placed, time.monotonic() > self.deadline
        stored = placed.codes(op.parameter) if op.parameter else ()
        return Decision(
            op=op.node.kind.rpartition("::")[2],
            weight=_weight_name(op),
            layout=describe(
                op,
                placed.strategy_sets[op.node],
                placed.choices[op.node],
                placed.sub_axes.spread(stored) if stored else (),
                self.axis_names,
                placed,
            ),
            stored=list(stored),
            pinned=op.parameter in self.pinned,
            copies=self.copies[self.bindings[op.node].variable],
            alternatives=[] if is_late else self.alternatives.of(op),
            unpriced=is_late,
        )


def _weight_name(op: KeyOp) -> str:
    return str(op.parameter.key).removeprefix(f"{op.module}.") if op.parameter else ""
