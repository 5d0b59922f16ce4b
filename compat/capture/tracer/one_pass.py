"""Trace a forward and its `torch.autograd.grad` in one pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from compat.capture.front.forward import Forward, Trace
from compat.capture.tracer.annotate import Origin, autograd_nodes, unwrap
from compat.capture.tracer.gradients import refuse_sparse_gradients, sparse_gradient
from compat.capture.tracer.recorder import Recorder
from compat.eager.autograd import in_backward
from compat.errors import UnsupportedError
from compat.python.profiling import paused
from compat.python.randomness import note_op

Function = Callable[..., list[Tensor]]


def trace_quickly(forward: Forward, function: Function) -> Trace:
    step, recorder = _Step(forward, function), Recorder(forward.fake_mode, forward.sizes.are_named)
    tensors = [recorder.placeholder(primal) for primal in forward.primals]
    shape_env: Any = forward.fake_mode.shape_env
    # Many of the C++ functions that work out a result's shape would turn a symbol into its value.
    in_python = enable_python_dispatcher() if forward.sizes.are_named else contextlib.nullcontext()
    with forward.fake_mode, shape_env.ignore_fresh_unbacked_symbols(), in_python, recorder:
        results = [recorder.node_of(result) for result in step.run(tensors)]
    if recorder.gave_up or None in results:
        raise NotImplementedError("the recorder missed part of the model")
    recorder.graph.output(results)
    return step.read("recorder", recorder.root, recorder.graph)


def trace_fully(forward: Forward, function: Function) -> Trace:
    step = _Step(forward, function)

    def functionalized(primals: list[Tensor]) -> list[Tensor]:
        with _functionalize(forward):
            pairs = zip(primals, forward.primals, strict=True)
            return step.run([FunctionalTensor.to_functional(x).requires_grad_(like.requires_grad) for x, like in pairs])

    with forward.fake_mode, enable_python_dispatcher():
        module = make_fx(functionalized)([primal.detach() for primal in forward.primals])
    return step.read("make_fx", module, module.graph)


def _functionalize(forward: Forward) -> FunctionalTensorMode:
    """Return a `FunctionalTensorMode` that also reports random ops, evaluated numbers and linalg's checks.

    This patches the instance. A subclass would not work, because `cond` and flex attention look up what to do by the
    mode's exact type.
    """

    def dispatch(mode: FunctionalTensorMode, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._linalg_check_errors.default:  # it only raises, which a graph cannot
            return None if in_backward() else forward.follower.repeat(_check_linalg, *args, kwargs["is_matrix"])
        note_op(func, args)
        with paused():
            result = FunctionalTensorMode.__torch_dispatch__(mode, func, types, args, kwargs)
        if isinstance(result, bool | int | float | complex) and torch.Tag.data_dependent_output in func.tags:
            forward.follower.note_evaluation(*args)
        # Torch does not wrap a result that is computed from constants alone, and would then miss a write to it.
        is_fresh = type(result) is FakeTensor and not func.is_view and not func._schema.is_mutable
        if is_fresh and any(map(forward.constants.is_stand_in, args)):
            return FunctionalTensor(torch._to_functional_tensor(result), mode)
        return result

    mode = FunctionalTensorMode()
    vars(mode)["__torch_dispatch__"] = MethodType(dispatch, mode)
    return mode


def _check_linalg(info: Tensor, function: str, is_matrix: bool) -> None:
    torch.ops.aten._linalg_check_errors(getattr(info, "_local_tensor", info), function, is_matrix=is_matrix)


class _Step:
    """Forward and backward as one function. Its tangents are empty tensors, which become placeholders afterwards."""

    def __init__(self, forward: Forward, function: Function) -> None:
        self._forward, self._function = forward, function
        self._tangents: dict[int, Any] = {}

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Run forward and backward, and return a flat list of their results.

        It holds the outputs, the mutated primals, the gradients, and the tensors that backward's effects need.
        """
        given = self._forward.writable(tensors)
        before = [unwrap(tensor) for tensor in given]
        outputs = self._function(*given)
        results = [unwrap(output) for output in outputs]
        after = [unwrap(tensor) for tensor in given]
        with self._forward.follower.reader.listening():
            gradients = self._backward(outputs, tensors)
        observed = [unwrap(tensor) for tensor in self._forward.follower.end_backward()]
        if any(unwrap(tensor) is not value for tensor, value in zip(given, after, strict=True)):
            raise UnsupportedError("backward mutates a parameter, a buffer or an input", "Move that into forward.")
        updates = {position: value for position, value in enumerate(after) if value is not before[position]}
        self._count, self._updated, self._differentiated = len(results), list(updates), list(gradients)
        return [*results, *updates.values(), *gradients.values(), *observed]

    def _backward(self, outputs: list[Tensor], tensors: list[Tensor]) -> dict[int, Tensor]:
        roots = {position: output for position, output in enumerate(outputs) if output.requires_grad}
        leaves = {position: tensor for position, tensor in enumerate(tensors) if tensor.requires_grad}
        if not roots or not leaves:
            return {}
        annotator = self._forward.annotator
        annotator.follow_backward(roots.values())
        if self._forward.options.portable:
            refuse_sparse_gradients(autograd_nodes(roots.values()), self._describe)
        tangents = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots.values()]
        self._tangents = dict(zip(roots, map(annotator.node_of, tangents), strict=True))
        with torch.autocast(tangents[0].device.type, enabled=False):
            grads = torch.autograd.grad(list(roots.values()), list(leaves.values()), tangents, allow_unused=True)
        gradients = {position: unwrap(grad) for position, grad in zip(leaves, grads, strict=True) if grad is not None}
        for position, gradient in gradients.items() if self._forward.options.portable else ():
            if gradient.layout != torch.strided:
                raise sparse_gradient(self._forward.slots[position].name or "an input")
        annotator.stamp()
        return gradients

    def _describe(self, function: Any) -> str:
        origin = self._forward.annotator.origin_of(function) or Origin()
        op = type(function).__name__.partition("Backward")[0]
        return f"the {op} in {origin.module_path or 'the model'}{origin.source and f' ({origin.source})'}"

    def read(self, tracer: str, root: torch.nn.Module, graph: fx.Graph) -> Trace:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            for position, node in self._tangents.items():
                tangent = graph.placeholder(f"tangent_{position}")
                tangent.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(tangent)
        nodes = iter(graph.find_nodes(op="output")[0].args[0])
        outputs = [next(nodes) for _ in range(self._count)]
        updates = {position: next(nodes) for position in self._updated}
        gradients = {position: next(nodes) for position in self._differentiated}
        return Trace(tracer, root, graph, list(self._tangents), outputs, updates, gradients, list(nodes))
