"""What a plan would cost if one op had another layout.

The op's weight and the light ops around it, forward and backward, adapt. Other weights and heavy ops stay as planned.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autoparallel.ops.choices import choice_codes
from autoparallel.ops.registry import is_heavy
from autoparallel.plans.details import Alternative
from autoparallel.plans.record.decisions import KeyOp, describe
from autoparallel.search.planner import Planner, PricedPlan
from autoparallel.search.solver.eliminate import Elimination
from autoparallel.search.solver.problem import FORBIDDEN, Field, at_level
from autoparallel.search.usage import EARLY, LATE

_MAX_ADAPTING = 24
_MAX_LISTED = 4


class Alternatives:
    def __init__(self, planner: Planner, priced: PricedPlan, axis_names: Sequence[str]) -> None:
        self.problem, self.bindings, self.axis_names = planner.problem, planner.variables.bindings, axis_names
        self.sub_axes, self.placed = planner.sub_axes, priced.placed
        self.candidates, self.peaks = priced.solution.candidates, priced.simulation.peaks
        self.level = self.problem.levels[priced.solution.level]
        self.neighbours: dict[int, list[int]] = defaultdict(list)
        for u, v in self.problem.pairs:
            self.neighbours[u].append(v)
            self.neighbours[v].append(u)
        self.anchors: set[int] = set()
        self.backward: dict[str, dict[int, None]] = defaultdict(dict)
        for node, binding in self.bindings.items():
            if node.kind == "parameter" or is_heavy(node):
                self.anchors.add(binding.variable)
                if node.differentiates:
                    self.backward[node.module][binding.variable] = None

    def of(self, op: KeyOp) -> list[Alternative]:
        """Return the cheapest few layouts of an op whose descriptions differ from the chosen layout's."""
        run, store = self.bindings[op.node], self.bindings[op.parameter or op.node]
        asked = list(dict.fromkeys([run.variable, store.variable]))
        elimination = self._adapt(asked, self._nearby([*asked, *self.backward[op.node.module]]))
        core = elimination.core
        costs = core.unary[asked[0]]
        if len(asked) == 2:
            joint = core.pairs.get((min(asked), max(asked)), np.zeros((1, 1)))
            costs = costs[:, None] + core.unary[asked[1]] + (joint if asked[0] < asked[1] else joint.T)

        def words(candidates: Sequence[int]) -> tuple[str, list[str]]:
            stored = (
                choice_codes(store.strategies.choices[store.choices[candidates[-1]]], store.strategies.rule)
                if op.parameter
                else ()
            )
            return describe(op, run.strategies, run.choices[candidates[0]], stored, self.axis_names, self.placed), list(
                stored and self.sub_axes.gathered(stored)
            )

        def peak(candidates: Sequence[int]) -> float:
            adapted = elimination.expand(dict(zip(asked, candidates, strict=True)))
            usage = self.problem.usage
            change = sum(
                usage[u][..., candidate] - usage[u][..., self.candidates[u]] for u, candidate in adapted.items()
            )
            return float((self.peaks + at_level(np.asarray(change), self.level)[[EARLY, LATE]]).max())

        chosen = tuple(self.candidates[variable] for variable in asked)
        seen, chosen_peak = {words(chosen)[0]}, peak(chosen)
        found: list[Alternative] = []
        for candidates in zip(*np.unravel_index(costs.argsort(axis=None, kind="stable"), costs.shape), strict=True):
            extra = float(costs[candidates] - costs[chosen])
            if len(found) == _MAX_LISTED or extra > FORBIDDEN / 2:
                break
            layout, stored = words(candidates)
            if layout not in seen:
                seen.add(layout)
                seconds, nbytes = round(extra, 9) + 0.0, round(peak(candidates) - chosen_peak)
                found.append(Alternative(layout=layout, stored=stored, extra_seconds=seconds, extra_nbytes=nbytes))
        return found

    def _nearby(self, own: list[int]) -> list[int]:
        """Return `own`, then the nearest variables that are reached without crossing a weight or a heavy op."""
        found = list(dict.fromkeys(own))
        for variable in found:
            fresh = [other for other in self.neighbours[variable] if other not in self.anchors and other not in found]
            found += fresh[: max(0, _MAX_ADAPTING - len(found))]
        return found

    def _adapt(self, asked: list[int], free: list[int]) -> Elimination:
        """Minimise exactly over all variables of `free` except `asked`.

        While some of them cannot be eliminated, the farthest of those is held at its planned candidate.
        """
        while True:
            elimination = Elimination(self._field(free), keep=asked)
            tangled = [variable for variable in free if variable in elimination.core.unary and variable not in asked]
            if not tangled:
                return elimination
            free.remove(tangled[-1])

    def _field(self, free: list[int]) -> Field:
        unary, pairs = {}, {}
        for u in free:
            costs = self.problem.unary[u]
            for v in self.neighbours[u]:
                table = self.problem.pairs[u, v] if u < v else self.problem.pairs[v, u].transpose(0, 2, 1)
                if v not in free:
                    costs = costs + table[:, :, self.candidates[v]]
                elif u < v:
                    pairs[u, v] = at_level(table, self.level)
            unary[u] = at_level(costs, self.level)
        return Field(unary, pairs)
