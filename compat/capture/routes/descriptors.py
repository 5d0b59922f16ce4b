"""The route that uses AOTAutograd's own joint export, whose descriptors name each input and output."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.descriptors import (
    GradAOTOutput,
    InputMutationAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
    TangentAOTInput,
)
from torch.utils._pytree import tree_leaves

from compat.capture.front.forward import Forward, Trace
from compat.errors import UnsupportedError


class _Unaliased(torch.nn.Module):
    """A wrapper of forward that copies each output, so that none is a view.

    AOTAutograd leaves the gradient of an output that is a view to code outside the graph.
    """

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        outputs = [output.clone(memory_format=torch.contiguous_format) for output in self._forward(*tensors)]
        self._forward.annotator.follow_backward(outputs)
        return outputs


def trace(forward: Forward) -> Trace:
    from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

    with forward.fake_mode:
        primals = forward.writable(forward.primals)
    with contextlib.ExitStack() as stack:
        module = aot_export_joint_with_descriptors(stack, _Unaliased(forward), tuple(primals)).graph_module
    tangents = _read_inputs(module.graph)

    (output_node,) = module.graph.find_nodes(op="output")
    outputs, updates, gradients = {}, {}, {}
    for node, descriptor in zip(tree_leaves(output_node.args), tree_leaves(output_node.meta["desc"]), strict=True):
        if node is None:
            continue
        if isinstance(descriptor, PlainAOTOutput):
            outputs[descriptor.idx] = node.args[0]  # before the copy
        elif isinstance(descriptor, InputMutationAOTOutput):
            updates[_position(descriptor.mutated_input)] = node
        elif isinstance(descriptor, GradAOTOutput):
            gradients[_position(descriptor.grad_of)] = node
        else:
            raise _unknown(descriptor)
    returned = [outputs[position] for position in sorted(outputs)]
    return Trace("aot_autograd", module, module.graph, tangents, returned, updates, gradients)


def _read_inputs(graph: fx.Graph) -> list[int]:
    """Return the position of the output that each tangent belongs to.

    The tangent of a mutated input is replaced by zeros, since that input is not an output.
    """
    tangents = []
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        descriptor = node.meta["desc"]
        if not isinstance(descriptor, TangentAOTInput):
            _position(descriptor)
        elif isinstance(descriptor.output, PlainAOTOutput):
            tangents.append(descriptor.output.idx)
        elif isinstance(descriptor.output, InputMutationAOTOutput):
            primal = list(graph.find_nodes(op="placeholder"))[_position(descriptor.output.mutated_input)]
            with graph.inserting_before(first_call):
                zeros = graph.call_function(torch.ops.aten.zeros_like.default, (primal,))
            zeros.meta.update(val=node.meta["val"], backward=True)
            node.replace_all_uses_with(zeros)
            graph.erase_node(node)
        else:
            raise _unknown(descriptor)
    return tangents


def _position(descriptor: Any) -> int:
    if not isinstance(descriptor, PlainAOTInput):
        raise _unknown(descriptor)
    return descriptor.idx


def _unknown(descriptor: Any) -> UnsupportedError:
    return UnsupportedError(f"the joint graph has a slot with no role here: {descriptor}", 'Use route="auto".')
