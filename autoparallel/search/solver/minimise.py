"""Minimise one field: eliminate, pass messages, drop what cannot win, and give the rest to the ILP."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

import numpy as np

from autoparallel.search.solver.eliminate import Elimination
from autoparallel.search.solver.ilp import Outcome, solve_ilp
from autoparallel.search.solver.messages import Beliefs, Messages
from autoparallel.search.solver.problem import Field

_SWEEPS_PER_ROUND = 5
_MAX_ROUNDS = 20
_LEAST_PROGRESS = 0.08  # a round must close this share of the remaining gap
_ROUNDING = 1e-9


def _pass_messages(messages: Messages, tolerance: float, deadline: float) -> tuple[dict[int, int], float, float]:
    """Pass messages until the gap closes or stalls, and return the best assignment seen, its value and the bound."""
    best, value, bound = {}, math.inf, -math.inf
    for _ in range(_MAX_ROUNDS):
        for sweep in range(2 * _SWEEPS_PER_ROUND):
            messages.sweep(forward=sweep % 2 == 0)
            if sweep >= 2 * _SWEEPS_PER_ROUND - 2:
                candidates = messages.decode(forward=sweep % 2 == 1)
                if (found := messages.field.value(candidates)) < value:
                    best, value = candidates, found
        previous, bound = bound, messages.bound()
        stalled = bound - previous < _LEAST_PROGRESS * (value - bound)
        if value - bound <= (tolerance + _ROUNDING) * abs(value) or stalled or time.monotonic() > deadline:
            break
    return best, value, bound


def _survivors(messages: Messages, slack: float, scale: float) -> dict[int, np.ndarray]:
    limit = slack + 1e-7 * abs(scale)
    return {u: np.flatnonzero(costs <= max(limit, costs.min())) for u, costs in messages.reduced_costs().items()}


def minimise(
    field: Field, tolerance: float, deadline: float, max_pairs: float, beliefs: Beliefs | None = None
) -> Outcome:
    """Return an assignment and a lower bound, within `tolerance` unless the ILP would be too large or too late."""
    elimination = Elimination(field)
    core, messages = elimination.core, Messages(elimination.core, beliefs)
    candidates, value, bound = _pass_messages(messages, tolerance, deadline)
    outcome = Outcome(None, bound)
    if value - bound > (tolerance + _ROUNDING) * abs(value) and time.monotonic() < deadline:
        kept = _survivors(messages, value - bound, value)
        pruned = core.restricted(kept)
        if pruned.pair_count < 0.7 * core.pair_count:
            outcome = minimise(pruned, tolerance, deadline, max_pairs)
        elif pruned.pair_count <= max_pairs:
            outcome = solve_ilp(pruned, deadline - time.monotonic(), tolerance=tolerance)
        if outcome.candidates is not None and pruned.value(outcome.candidates) < value:
            candidates = {u: int(kept[u][candidate]) for u, candidate in outcome.candidates.items()}
        bound = max(bound, min(outcome.bound, value))
    return Outcome(elimination.expand(candidates), bound, outcome.by_ilp)


def minimise_within(
    field: Field,
    usage: Mapping[int, np.ndarray],
    limits: np.ndarray,
    prices: np.ndarray,
    ceiling: float,
    tolerance: float,
    deadline: float,
    max_pairs: float,
) -> Outcome:
    """Minimise `field` with its rows enforced, among assignments that cost less than `ceiling`.

    Only variables that no row mentions can be eliminated. Pricing the rows still bounds each candidate's cost.
    """
    mentioned = {u: rows for u, rows in usage.items() if np.ptp(rows, axis=1).any()}
    limits = limits - sum(rows[:, 0] for u, rows in usage.items() if u not in mentioned)
    outer = Elimination(field, keep=mentioned)
    core = outer.core
    charged = {u: costs + prices @ mentioned[u] if u in mentioned else costs for u, costs in core.unary.items()}
    messages = Messages(Field(charged, core.pairs, core.constant - float(prices @ limits)))
    *_, bound = _pass_messages(messages, tolerance, deadline)
    if bound >= ceiling:
        return Outcome(None, bound)
    kept = _survivors(messages, ceiling - bound, bound)
    rows = {u: amounts[:, kept[u]] for u, amounts in mentioned.items()}
    varying = {u: amounts for u, amounts in rows.items() if np.ptp(amounts, axis=1).any()}
    limits = limits - sum(amounts[:, 0] for u, amounts in rows.items() if u not in varying)
    inner = Elimination(core.restricted(kept), keep=varying)
    if inner.core.pair_count > max_pairs or time.monotonic() > deadline:
        return Outcome(None, bound)
    if (sum(amounts.min(1) for amounts in varying.values()) > limits + _ROUNDING).any():
        return Outcome(None, ceiling)
    outcome = solve_ilp(inner.core, deadline - time.monotonic(), varying, limits, tolerance)
    bound = max(bound, min(outcome.bound, ceiling))
    if outcome.candidates is None:
        return outcome._replace(bound=bound)
    candidates = {u: int(kept[u][candidate]) for u, candidate in inner.expand(outcome.candidates).items()}
    return Outcome(outer.expand(candidates), bound, outcome.by_ilp)
