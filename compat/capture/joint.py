"""What a capture returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compat.capture.execute import execute
from compat.capture.normal_form import NormalForm
from compat.capture.slots import Slot
from compat.capture.unseen import check_arguments


class JointGraph(NormalForm):
    """A model's forward and backward as one graph of functional ATen ops, traced on contiguous tensors."""

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        tangents: Sequence[torch.Tensor | None] | None = None,
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Run one step on the model's current weights. Returns its output and each parameter's gradient.

        `tangents` has one entry per differentiable output, None where no gradient arrives; the default is all ones.
        Buffers and inputs are updated in place, as the model would update them.
        """
        results = self.run_slots(args, kwargs, tangents)
        leaves = [results.get(Slot("output", index=index), leaf) for index, leaf in enumerate(self.output_leaves)]
        grads = {str(slot.name): value for slot, value in results.items() if slot.role == "parameter_gradient"}
        return self.output_tree.unflatten(leaves), grads

    def run_slots(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        tangents: Sequence[torch.Tensor | None] | None = None,
    ) -> dict[Slot, torch.Tensor]:
        """As `run`, but returns the value of each output slot, the inputs' gradients among them."""
        leaves = self.flatten_inputs(as_arguments(args), kwargs)
        check_arguments(self, self._model, as_arguments(args), kwargs or {})
        return execute(self, self._model, leaves, tangents)


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Positional arguments as a tuple; a lone tensor is one argument."""
    return tuple(args) if isinstance(args, (tuple, list)) else (args,)
