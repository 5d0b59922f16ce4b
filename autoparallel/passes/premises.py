"""Check, for one call's inputs, that a mask leaves every query a key to see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoparallel.ir.evaluate import shrunk
from autoparallel.ops.padding.scores import Premise
from autoparallel.ops.ranges import HIDDEN
from autoparallel.passes.weightless import Sources, Weightless

SHOWN = HIDDEN / 10  # a key that is lowered by less than this outweighs all hidden ones


class Premises:
    """The masks that each call must check. A model's layers usually share one, so equal ones are computed once."""

    def __init__(self, premises: Sequence[Premise]) -> None:
        self._masks = Weightless()
        self._premises = list(dict.fromkeys((self._masks.number(value), dim) for value, dim in premises))

    def __bool__(self) -> bool:
        return bool(self._premises)

    def hold(self, sources: Sources, sized: Callable[[Any], Any], device: torch.device) -> bool:
        """Return whether every mask leaves each query a key to see. `sized` puts the call's sizes into an argument."""
        evaluate = self._masks.evaluator(sources, device, sized)
        return all(bool((shrunk(evaluate(number)).amax(dim) > SHOWN).all()) for number, dim in self._premises)
