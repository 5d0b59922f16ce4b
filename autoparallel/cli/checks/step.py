"""Collect one training step's results by name, and measure how far two of them are apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import is_inexact
from autoparallel.ops.oracle import magnitude
from autoparallel.search.request import ForwardInputs
from compat.trees import flatten

OUTPUT, BUFFER, GRADIENT, INPUT_GRADIENT = "output", "buffer", "gradient", "input gradient"
# A gradient that is zero but for rounding, such as a key bias's, is measured against this share of the largest.
ROUNDING_FLOOR = 1e-3


class Item(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == OUTPUT else f"the {self.kind}{' of' * (self.kind != BUFFER)} {self.name}"


Results: TypeAlias = dict[Item, torch.Tensor]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    lines: Sequence[str]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    # torch 2.6 cannot differentiate a `full_tensor` that has nothing to gather.
    replicated = all(placement.is_replicate() for placement in tensor.placements)
    return tensor.to_local() if replicated else tensor.full_tensor()


def map_inputs(
    inputs: ForwardInputs, convert: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> ForwardInputs:
    """Return the inputs with each tensor converted into a new leaf, so that a step changes none of the originals."""
    leaves, tree = flatten((inputs.args, dict(inputs.kwargs)))
    return ForwardInputs(
        *tree.unflatten(
            [
                convert(leaf.detach().clone()).requires_grad_(leaf.requires_grad) if torch.is_tensor(leaf) else leaf
                for leaf in leaves
            ]
        )
    )


def _tangents(leaves: Sequence[Any]) -> dict[int, torch.Tensor]:
    """Return fixed random gradients by output leaf: for the model's loss if it returns one, or else for all outputs."""
    trained = {at: leaf for at, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.requires_grad}
    losses = {at: leaf for at, leaf in trained.items() if not leaf.ndim}
    generator = torch.Generator().manual_seed(0)
    return {
        at: (torch.rand(leaf.shape, generator=generator) + 0.5).to(leaf.device, leaf.dtype)
        for at, leaf in (losses or trained).items()
    }


def run_step(
    model: nn.Module, inputs: ForwardInputs, outputs: Sequence[Any] | None = None
) -> tuple[Results, dict[int, torch.Tensor]]:
    """Run forward and backward, and return the results and the tangents that backward started from."""
    output = model(*inputs.args, **inputs.kwargs)
    if outputs is not None:
        leaves, tree = flatten(output)
        leaves, tree = tree.narrowed(leaves, outputs)
        output = tree.unflatten(leaves)
    leaves = [whole(leaf) for leaf in flatten(output)[0]]
    if tangents := _tangents(leaves):
        torch.autograd.backward([leaves[at] for at in tangents], list(tangents.values()))
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    given = flatten((inputs.args, dict(inputs.kwargs)))[0]
    input_gradients = {at: leaf.grad for at, leaf in enumerate(given) if torch.is_tensor(leaf)}
    return collect(model, output, gradients, input_gradients), tangents


def collect(model: nn.Module, output: Any, gradients: Mapping[str, Any], input_gradients: Mapping[int, Any]) -> Results:
    """Return whole CPU copies of a step's buffers, outputs and gradients, in the order in which it computes them."""
    leaves, tree = flatten(output)
    found: dict[Item, Any] = {Item(BUFFER, name): buffer for name, buffer in model.named_buffers()}
    found |= {Item(OUTPUT, f"output{path}"): leaf for path, leaf in zip(tree.paths, leaves, strict=True)}
    found |= {Item(GRADIENT, name): gradients.get(name) for name, _ in reversed(list(model.named_parameters()))}
    found |= {Item(INPUT_GRADIENT, f"input {at}"): gradient for at, gradient in input_gradients.items()}
    return {
        item: whole(value.detach()).to_dense().to("cpu", copy=True)
        for item, value in found.items()
        if torch.is_tensor(value)
    }


def relative_error(actual: torch.Tensor | None, expected: torch.Tensor | None, floor: float = 0.0) -> float:
    """Return the largest difference divided by the largest expected magnitude, or by `floor` if that is larger."""
    if actual is None or expected is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all() or not is_inexact(expected.dtype):
        return 0.0 if same.all() else math.inf
    difference = (actual - expected)[~same].abs().double().nan_to_num(math.inf, math.inf).max()
    return float(difference) / max(magnitude(expected), floor, 1e-30)
