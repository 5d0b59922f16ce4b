"""Run a joint graph on real tensors in one process."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compat.capture.slots import Slot
from compat.eager.autocast import without_autocast
from compat.kernels import flex_attention_backward
from compat.python.effects import raise_first_failure, replay
from compat.python.guards import Read, first_failure

if TYPE_CHECKING:
    from compat.capture.joint import JointGraph

_HAVE_RUN: weakref.WeakSet[JointGraph] = weakref.WeakSet()


def execute(
    joint: JointGraph, model: torch.nn.Module, leaves: list[Any], tangents: Sequence[torch.Tensor | None] | None
) -> dict[Slot, torch.Tensor]:
    """Run the graph, and return the value of each output slot. Updates are also written to the buffers and inputs."""
    _check_inputs(joint, leaves)
    live = _check_python(joint, model)
    values: dict[Slot, Any] = {
        **{Slot("parameter", name): value for name, value in model.named_parameters()},
        **{Slot("buffer", name): value for name, value in model.named_buffers()},
        **{Slot("constant", name): value for name, value in joint.constants.items()},
        **{Slot("input", index=index): leaf for index, leaf in enumerate(leaves)},
    }
    updated = {
        slot: values[Slot(slot.role.removesuffix("_update"), slot.name, slot.index)]
        for slot in joint.outputs
        if slot.role.endswith("_update")
    }
    _check_aliasing(updated, leaves)
    with torch.no_grad(), without_autocast():
        step = _Step(joint, values, _tangents_by_slot(joint, tangents))
        results = dict(zip(joint.outputs, step.run(), strict=True))
        checks = joint.python.forward.checks
        raise_first_failure(list(checks.values()), [results[Slot("output", index=index)] for index in checks])
        if updated:  # a result may be a view of what is about to be overwritten
            results = {slot: value.clone() for slot, value in results.items()}
        for slot, target in updated.items():
            target.copy_(results[slot])
    for slot in step.gradients_not_reached():
        del results[slot]
    for role, phase in (("output", joint.python.forward), ("observed_gradient", joint.python.backward)):
        tensors = {slot.index or 0: results.get(slot) for slot in joint.outputs if slot.role == role}
        replay(phase.effects, live, tensors, contextlib.nullcontext)
    _HAVE_RUN.add(joint)
    return {slot: value for slot, value in results.items() if slot.role != "observed_gradient"}


def _check_python(joint: JointGraph, model: torch.nn.Module) -> list[Any]:
    """Return the objects that the effects need. Raise unless forward would do now what it did when it was captured."""
    python, guards = joint.python, joint.python.guards({})
    if python.frozen and joint in _HAVE_RUN:
        raise RuntimeError(f"Forward {python.frozen[0]}, so its graph holds for one call only. Capture it again.")
    values: dict[Read | None, Any] = {None: model}
    if changed := first_failure(guards.reads, values):
        raise RuntimeError(f"Forward reads {changed.name}, which has changed since it was captured. Capture it again.")
    return [values[read] for read in guards.wanted]


class _Step(fx.Interpreter):
    """An interpreter for one run of a joint graph.

    It makes each tangent once its output has been computed, when the shape is known even if it depends on data.
    """

    def __init__(self, joint: JointGraph, values: dict[Slot, Any], tangents: dict[Slot, Any] | None) -> None:
        super().__init__(joint.graph_module, garbage_collect_values=True)
        self.extra_traceback = False
        self._joint, self._values, self._tangents = joint, values, tangents
        nodes = list(joint.graph_module.graph.nodes)
        self._slots = dict(zip(nodes, joint.inputs, strict=False))
        self._results = dict(zip(joint.outputs, nodes[-1].args[0], strict=True))
        self._waiting: dict[fx.Node, list[fx.Node]] = {}
        for node, slot in self._slots.items():
            if slot.role == "tangent":
                self._waiting.setdefault(self._results[Slot("output", index=slot.index)], []).append(node)

    def run_node(self, n: fx.Node) -> Any:
        if getattr(n.target, "__name__", "") == "flex_attention_backward":
            value = flex_attention_backward(*self.fetch_args_kwargs_from_env(n)[0])
        elif n.op != "placeholder":
            value = super().run_node(n)
        elif self._slots[n].role == "tangent":
            return self.env.get(n)
        else:
            value = _prepare(self._values[self._slots[n]], n.meta["val"].dtype, self._slots[n])
        for node in self._waiting.get(n, ()):
            self.env[node] = self._tangent(self._slots[node], value)
        return value

    def _tangent(self, slot: Slot, output: torch.Tensor) -> torch.Tensor:
        if self._tangents is None:
            return output.new_ones(output.shape)
        tangent = self._tangents[slot]
        if tangent is None:
            return output.new_zeros(output.shape)
        if tangent.shape != output.shape:
            name = f"output{self._joint.output_tree.paths[slot.index or 0]}"
            raise ValueError(f"The tangent of {name} has shape {tuple(tangent.shape)}, not {tuple(output.shape)}.")
        return _prepare(tangent, output.dtype, slot)

    def gradients_not_reached(self) -> list[Slot]:
        """Return the gradient slots that only absent tangents lead to. Eager mode gives None there, not zeros."""
        tangents = self._tangents or {}
        absent = {node for node, slot in self._slots.items() if slot in tangents and tangents[slot] is None}
        present = {node for node, slot in self._slots.items() if slot.role == "tangent"} - absent
        for node in self.graph.nodes if absent else ():
            for reached in (absent, present):
                if not reached.isdisjoint(node.all_input_nodes):
                    reached.add(node)
        return [slot for slot, node in self._results.items() if node in absent and node not in present]


def _prepare(tensor: Any, dtype: torch.dtype, slot: Slot) -> torch.Tensor:
    if tensor.is_meta:
        raise ValueError(f"Cannot run: {slot.role} {slot.name or slot.index} is on the meta device and has no data.")
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    tensor = tensor.detach().to(dtype).contiguous()
    return tensor.clone() if tensor.storage_offset() else tensor


def _tangents_by_slot(joint: JointGraph, tangents: Sequence[Any] | None) -> dict[Slot, Any] | None:
    if tangents is None:
        return None
    tangents = [tangents] if isinstance(tangents, torch.Tensor) else list(tangents)
    slots = [slot for slot in joint.inputs if slot.role == "tangent"]
    visible = [slot for slot in slots if slot.index not in joint.output_tree.inside_objects]
    for given in (slots, visible):
        if len(given) == len(tangents):
            return dict.fromkeys(slots) | dict(zip(given, tangents, strict=True))
    names = ", ".join(f"output{joint.output_tree.paths[slot.index or 0]}" for slot in slots)
    raise ValueError(f"Expected {len(slots)} tangents, one per differentiable output ({names}); got {len(tangents)}.")


def _check_inputs(joint: JointGraph, leaves: list[Any]) -> None:
    pairs = [pair for pair in zip(leaves, joint.input_leaves, strict=True) if isinstance(pair[0], torch.Tensor)]
    if joint.sizes(leaves) is None:
        raise ValueError(
            f"The graph does not hold for inputs of shapes {[tuple(given.shape) for given, _ in pairs]}; it was "
            f"captured for {[tuple(traced.shape) for _, traced in pairs]}. Capture again, or with dynamic=True."
        )
    samples = (leaf for leaf in joint.input_dtypes if leaf is not None)
    for position, ((given, traced), dtype) in enumerate(zip(pairs, samples, strict=True)):
        if given.dtype not in (dtype, traced.dtype):
            raise ValueError(f"Input tensor {position} was {dtype} at capture, but is now {given.dtype}.")


def _shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether the spans of storage that two tensors cover overlap."""
    spans = []
    for tensor in (first, second):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()))
    return min(first.numel(), second.numel()) > 0 and spans[0][0] < spans[1][1] and spans[1][0] < spans[0][1]


def _check_aliasing(updated: dict[Slot, torch.Tensor], leaves: list[Any]) -> None:
    for slot, target in updated.items():
        for index, leaf in enumerate(leaves):
            if index != slot.index and type(leaf) is torch.Tensor and _shares_memory(leaf, target):
                raise ValueError(f"Input {index} shares memory with a tensor that forward mutates. Pass a clone.")
