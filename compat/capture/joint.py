"""`JointGraph`, the result of a capture."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compat.capture.execute import execute
from compat.capture.numbering import Numbering
from compat.capture.slots import Slot
from compat.capture.unseen import check_arguments

if TYPE_CHECKING:
    from compat.capture.arguments import Arguments
    from compat.capture.front.forward import Options
    from compat.capture.relations import Relations
    from compat.capture.sizes import Evaluator, Sizes
    from compat.python.follower import Python
    from compat.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class JointGraph:
    """A model's forward and backward as one graph of functional ATen ops, traced on contiguous tensors.

    `capture_joint` and `capture_portable` return one; it is not meant to be constructed directly. `run` executes it
    on real tensors in one process.

    Attributes:
        graph: The FX graph. All forward nodes come before all backward nodes.
        graph_module: The graph as a module, which takes one tensor per input slot and returns one per output slot.
        inputs: A `Slot` for each input of the graph: parameters, buffers, constants, inputs and tangents.
        outputs: A `Slot` for each output of the graph: outputs, updates and gradients.
        constants: The tensors that forward uses besides its parameters, buffers and inputs, by name.
        input_tree: The structure of the sample call's `(args, kwargs)`.
        output_tree: The structure of the model's output.
        module_outputs: The nodes that each submodule returned, by its path.
        python: The guards on the Python state that forward read, and the effects that repeat what it wrote.
        route: The route that captured the graph.
        tracer: What recorded the ops: "recorder", "make_fx" or "aot_autograd".
        passed_over: Why each route or tracer that was tried first failed.

    Example:
        >>> import torch
        >>> from compat import capture_joint
        >>> x = torch.randn(4, 6)
        >>> joint = capture_joint(torch.nn.Linear(6, 2), (x,))
        >>> [slot.role for slot in joint.inputs]
        ['parameter', 'parameter', 'input', 'tangent']
        >>> output, grads = joint.run((x,), tangents=[torch.ones(4, 2)])
        >>> grads["bias"]
        tensor([4., 4.])
    """

    graph: fx.Graph
    root: torch.nn.Module  # holds the functions of higher-order ops
    route: str
    tracer: str
    passed_over: dict[str, str]  # why each route or tracer that was tried first has failed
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
    has_custom_backward: bool  # whether an autograd.Function or a hook has a part in backward
    number_inputs: dict[str, int]  # the leaf index of each varying argument, by the name of its constant
    _options: Options
    _model: torch.nn.Module
    _arguments: Arguments
    _sizes: Sizes

    @functools.cached_property
    def graph_module(self) -> fx.GraphModule:
        return fx.GraphModule(self.root, self.graph, "JointGraphModule")

    @functools.cached_property
    def numbering(self) -> Numbering:
        """Numbers for the nodes that do not depend on the order in which independent ops were traced."""
        return Numbering(self)

    def __repr__(self) -> str:
        return (
            f"JointGraph({type(self._model).__name__}, {self.route} with {self.tracer}, {len(self.graph.nodes)} nodes)"
        )

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """Return a call's leaves in the captured order. Raise `ValueError` if its structure or a constant differs."""
        return self._arguments.flatten(args, kwargs or {})

    def respell(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a call's arguments, passed by position or by keyword as in the captured call.

        An input that both calls have then gets the same name in each.
        """
        return self._arguments.respell(args, kwargs)

    @property
    def symbols(self) -> Sizes:
        """The symbols that stand for the sizes of the input tensors."""
        return self._sizes

    def sizes(self, leaves: Sequence[Any] | None = None) -> Evaluator | None:
        """Return an evaluator of symbolic values for the shapes of `leaves`, which default to the sample's.

        Return None if the graph does not hold for those shapes. The evaluator itself returns None for a value that
        depends on data.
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
        """Run one step on the model's current weights.

        Buffers and inputs are updated in place, as the model would update them.

        Args:
            args: The positional arguments of the call.
            kwargs: The keyword arguments of the call.
            tangents: The gradient of each differentiable output, or None where none arrives. The default is all ones.

        Returns:
            The model's output, and the parameters' gradients by name.

        Raises:
            ValueError: If the arguments or the tangents do not fit the graph, or a tensor is on the `meta` device.
            RuntimeError: If Python state that forward read has changed since the capture, or the graph holds for one
                call only and has already run.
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
        """Run one step as `run` does, and return the value of each output slot, including the inputs' gradients."""
        leaves = self.flatten_inputs(as_arguments(args), kwargs)
        check_arguments(self, self._model, as_arguments(args), kwargs or {})
        return execute(self, self._model, leaves, tangents)


def as_arguments(args: Any) -> tuple[Any, ...]:
    """Return positional arguments as a tuple. A value that is not a tuple or a list counts as one argument."""
    return tuple(args) if isinstance(args, (tuple, list)) else (args,)
