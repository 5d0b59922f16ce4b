"""Differentiate the gradients of a region's inputs, as a gradient penalty does. The graph has no such derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compat.eager.autograd import SavedValues

# Runs the region again as Python, with these tensors as the inputs that get gradients. Returns the outputs that do.
Rerun = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class InputGradients(torch.autograd.Function):
    """Makes the gradients of a region's inputs differentiable. Its backward computes them again in Python.

    The weights' gradients are reduced like those of any code that runs as Python, and `token` delivers them.
    """

    @staticmethod
    def forward(ctx: Any, rerun: Rerun, gradients: Sequence[Tensor], token: Tensor, *causes: Tensor) -> Any:
        """Return `gradients`. `causes` are one input for each of them, and then the gradients of the outputs."""
        ctx.set_materialize_grads(False)
        ctx.causes, ctx.rerun = SavedValues(ctx, causes), rerun
        return tuple(each.detach() for each in gradients)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        causes = [each.detach().requires_grad_() for each in ctx.causes.unpack(ctx)]
        inputs, tangents = causes[: len(incoming)], causes[len(incoming) :]
        with torch.enable_grad():
            gradients = torch.autograd.grad(ctx.rerun(inputs), inputs, tangents, create_graph=True, allow_unused=True)
        pairs = [(x, y) for x, y in zip(gradients, incoming, strict=True) if x is not None and y is not None]
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [y for _, y in pairs])
        return None, None, None, *(each.grad for each in causes)
