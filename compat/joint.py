"""The normal form that every route ends in."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

if TYPE_CHECKING:
    from compat.arguments import Arguments
    from compat.outputs import Relations
    from compat.python.follower import Python
    from compat.sizes import Evaluator, Sizes
    from compat.trees import Tree


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one input or output of the graph is. State has a `name`; the rest has an `index` into the leaves.

    Input roles: parameter, buffer, constant, input, tangent.
    Output roles: output, buffer_update, input_update, parameter_gradient, input_gradient.

    A graph whose effects are replayed also has outputs past the last leaf, and the role observed_gradient.
    """

    role: str
    name: str | None = None
    index: int | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class JointGraph:
    """A model's forward and backward as one graph of functional ATen ops, traced on contiguous tensors."""

    graph_module: fx.GraphModule
    route: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    constants: dict[str, torch.Tensor]
    input_tree: Tree
    output_tree: Tree
    input_leaves: list[Any]
    output_leaves: list[Any]
    input_dtypes: list[torch.dtype | None]  # of each sample leaf before any cast; None for a constant
    module_outputs: dict[str, list[fx.Node]]
    python: Python
    relations: Relations
    number_inputs: dict[str, int]  # the constants that hold a varying argument, and its leaf
    _model: torch.nn.Module
    _arguments: Arguments
    _sizes: Sizes

    def __repr__(self) -> str:
        return f"JointGraph({type(self._model).__name__}, {self.route}, {len(self.graph_module.graph.nodes)} nodes)"

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """A call's leaves in the captured order. Raises ValueError if its structure or a constant differs."""
        return self._arguments.flatten(args, kwargs or {})

    def respell(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Any call, spelled like the captured one, so that the inputs that they share have one name."""
        return self._arguments.respell(args, kwargs)

    def sizes(self, leaves: Sequence[Any] | None = None) -> Evaluator | None:
        """An evaluator of symbolic values under the shapes of `leaves`; None if the graph does not hold for them.

        The evaluator gives None for a value that depends on data.
        """
        if leaves is None:
            return self._sizes.evaluator(self._sizes.sample)
        return self._sizes.evaluator(tuple(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)))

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
        from compat.execute import execute

        return execute(self, self._model, self.flatten_inputs(as_arguments(args), kwargs), tangents)


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Positional arguments as a tuple; a lone tensor is one argument."""
    return tuple(args) if isinstance(args, (tuple, list)) else (args,)
