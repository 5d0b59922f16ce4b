"""`JointGraph`, the result of a capture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compat.capture.execute import execute
from compat.capture.normal_form import NormalForm
from compat.capture.slots import Slot
from compat.capture.unseen import check_arguments


class JointGraph(NormalForm):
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
