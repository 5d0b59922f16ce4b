"""A model's step in eager mode in one process, which every other way of running it must equal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autoparallel.cli.checks.draws import quieten_modules, quieten_program, random_state
from autoparallel.cli.checks.step import (
    GRADIENT,
    OUTPUT,
    ROUNDING_FLOOR,
    Item,
    Results,
    map_inputs,
    relative_error,
    run_step,
)
from autoparallel.ops.oracle import magnitude
from autoparallel.plans.report.failures import describe_error
from autoparallel.plans.report.reading import fold_paths
from autoparallel.plans.report.text import abridge
from autoparallel.search.request import ForwardInputs
from compat.capture import module_of

_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
_RANDOM_TRIALS = 12


class Reference:
    """The results of a model's step in one process, with its dropout turned off.

    Results that still depend on random numbers are left out of comparisons.
    """

    def __init__(
        self, model: Any, inputs: ForwardInputs, tolerance: float | None = None, outputs: Sequence[Any] | None = None
    ) -> None:
        self.outputs = outputs
        exported = isinstance(model, torch.export.ExportedProgram)
        self.quietened = quieten_program(model) if exported else []
        self.model, self.inputs = module_of(model), inputs
        if not exported:
            self.quietened = quieten_modules(self.model, self.run)
        state = random_state()
        self.expected = self.run()
        self.random: set[Item] = set()
        for _ in range(0 if torch.equal(state, random_state()) else _RANDOM_TRIALS):
            again = self.run()
            self.random |= {
                item for item in again | self.expected if relative_error(again.get(item), self.expected.get(item))
            }
        if all(item in self.random for item in self.expected if item.kind == OUTPUT):
            raise ValueError(
                "Nothing can be compared: every output depends on random numbers other than dropout. "
                "Pass the noise to the model as an input."
                if self.random
                else "Nothing can be compared: the model returns no tensor."
            )
        half = any(value.is_floating_point() and value.itemsize <= 2 for value in self.expected.values())
        self.tolerance = (HALF_TOLERANCE if half else _TOLERANCE) if tolerance is None else tolerance

    def run(self) -> Results:
        """Run one step and return its results. The buffers are restored afterwards, and the gradients cleared."""
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        self.model.zero_grad()
        try:
            results, self.tangents = run_step(self.model, map_inputs(self.inputs), self.outputs)
            return results
        except Exception as error:
            raise ValueError(f"The model fails in one process: {describe_error(error, located=True)}") from error
        finally:
            self.model.zero_grad()
            for name, buffer in self.model.named_buffers():
                buffer.data = buffers.get(name, buffer)

    def errors(self, actual: Results) -> dict[Item, float]:
        gradients = [magnitude(value) for item, value in self.expected.items() if item.kind == GRADIENT]
        floor = ROUNDING_FLOOR * max(gradients, default=0)
        return {
            item: relative_error(actual.get(item), self.expected.get(item), floor * (item.kind == GRADIENT))
            for item in self.expected | actual
            if item not in self.random
        }

    def wrong(self, errors: dict[Item, float]) -> list[Item]:
        return [item for item, error in errors.items() if error > self.tolerance]

    def tally(self, errors: dict[Item, float]) -> str:
        if wrong := self.wrong(errors):
            first = f"first {wrong[0]} (relative error {errors[wrong[0]]:.1e})"
            return f"{len(wrong)} of {len(errors)} results differ, {first}"
        return f"{len(errors)} outputs, gradients and buffers agree (largest relative error {max(errors.values()):.1e})"

    def notes(self) -> list[str]:
        quietened = fold_paths([name or "the model itself" for name in self.quietened])
        random = sorted(map(str, self.random))
        return [
            *[f"Randomness was turned off on both sides in: {abridge(quietened, 70)[0]}."] * bool(quietened),
            *[f"Not compared, because they are random: {abridge(random, 70)[0]}."] * bool(random),
        ]
