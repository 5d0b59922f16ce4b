"""Check on real tensors what the proofs assume of an op: its linearity, its ranges, and what it averages over."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autoparallel.ir.evaluate import call
from autoparallel.ir.nodes import Node, map_args
from autoparallel.ops.oracle import TOLERANCES, check_rule, compare
from autoparallel.ops.ranges import FINITE, NON_NEGATIVE, POSITIVE, Range, between, result_ranges
from autoparallel.ops.rule import Rule


def check_smaller_calls(node: Node, rule: Rule, operands: Sequence[Any], expected: Sequence[Any]) -> None:
    """Raise ValueError unless the op by itself, on a shard, gives what the rule says of that shard.

    The proof that padding changes nothing relies on this for every factor that is not `averaged`.
    """
    special = rule.averaged | rule.synced | rule.indexed | {rule.sends}
    plain = replace(rule, whole=rule.whole | special, linear=(), local=None)
    if rule.local and any(size > 1 and factor not in plain.whole for factor, size in rule.sizes.items()):
        check_rule(
            node, replace(plain, local=lambda here, **args: call(node, _dense(args))), operands, expected, [(2,)]
        )


def _dense(args: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arg.contiguous() if isinstance(arg, torch.Tensor) else arg for name, arg in args.items()}


def _results(node: Node, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    supply = iter(operands)
    returned = call(node, map_args(node.args, lambda _: next(supply)))
    return [x for x, value in zip(returned if node.packed else [returned], node.results, strict=True) if value]


def check_linearity(node: Node, operands: Sequence[torch.Tensor], groups: Sequence[Sequence[int]]) -> None:
    """Raise ValueError unless scaling each group of operands scales every result alike."""
    expected = _results(node, operands)
    for group, factor in itertools.product(groups, (0.0, -0.5, 1024.0)):
        found = _results(node, [x * factor if at in group else x for at, x in enumerate(operands)])
        try:
            for actual, wanted in zip(found, expected, strict=True):
                compare(actual / (factor or 1), wanted * bool(factor), TOLERANCES.get(wanted.dtype, 1e-4))
        except AssertionError as error:
            raise ValueError(f"{node.kind} is not linear in its operands {tuple(group)}: {error}") from error


def check_ranges(node: Node, operands: Sequence[torch.Tensor]) -> None:
    """Raise ValueError unless the results lie in the ranges that are claimed, also when operands are constants."""
    floats = [at for at, x in enumerate(operands) if x.is_floating_point() or x.dtype == torch.bool]
    changes: list[Callable[..., torch.Tensor]] = [
        torch.clone,
        torch.abs,
        torch.zeros_like,
        torch.ones_like,
        lambda x: torch.full_like(x, -2),
    ]
    changes += [lambda x: x.abs() + 0.5, lambda x: x.masked_fill(x > 0, -math.inf)]
    choices = random.Random(0)
    for _ in range(40):
        picked = {at: choices.choice(changes[: 4 if operands[at].dtype == torch.bool else None]) for at in floats}
        try:
            given = [picked.get(at, torch.clone)(x) for at, x in enumerate(operands)]
            found = _results(node, given)
        except RuntimeError:  # the op rejects these operands
            continue
        claims = result_ranges(node, [_range_of(x, choices.random() < 0.5) for x in given])
        for result, claim in zip(found, claims, strict=True):
            actual = _range_of(result, False)
            slack = 1e-2 * max([0.0, *(abs(bound) for bound in actual[:2] if math.isfinite(bound))])
            is_inside = not actual.nan and claim.low <= actual.low + slack and actual.high - slack <= claim.high
            if result.numel() and not (claim.nan or is_inside):
                taken = [_range_of(x, False) for x in given]
                raise ValueError(f"{node.kind} gives {actual}, outside {claim}, for {taken}")


def _range_of(tensor: torch.Tensor, is_vague: bool) -> Range:
    """Return a tensor's range. With `is_vague`, keep only the sign of a finite tensor that is not constant."""
    real = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
    found = between(float(real.min()), float(real.max())) if real.numel() else FINITE
    if is_vague and found.is_finite and not found.is_constant:
        return POSITIVE if found.low > 0 else NON_NEGATIVE if found.low == 0 else FINITE
    return found
