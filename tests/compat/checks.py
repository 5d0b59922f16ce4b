"""Comparing a joint graph with eager mode, and checking its normal form."""

import copy

import pytest
import torch
from torch._functorch import aot_autograd

from compat import Slot
from compat.trees import flatten

TOLERANCE = 1e-5


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def error_against_eager(joint, model, args, kwargs=None):
    """The largest relative error in outputs, gradients, buffers and mutated inputs. Advances the model's buffers."""
    reference = copy.deepcopy(model)
    leaves, tree = flatten((args, kwargs or {}))
    tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    roots = {index: leaf.detach().clone().requires_grad_(leaf.requires_grad) for index, leaf in tensors.items()}
    copies = {index: root.clone() for index, root in roots.items()}
    eager_args, eager_kwargs = tree.unflatten([copies.get(index, leaf) for index, leaf in enumerate(leaves)])
    expected, expected_tree = flatten(reference(*eager_args, **eager_kwargs))
    differentiable = [leaf for leaf in expected if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    tangents = [torch.randn_like(leaf) for leaf in differentiable]
    if differentiable:
        torch.autograd.backward(differentiable, tangents)

    results = joint.run_slots(args, kwargs, tangents)
    output = [results.get(Slot("output", index=index), leaf) for index, leaf in enumerate(joint.output_leaves)]
    actual = []
    expected_tree.match(joint.output_tree.unflatten(output), "output", actual)
    grads = {Slot("parameter_gradient", name): value.grad for name, value in reference.named_parameters()}
    grads |= {Slot("input_gradient", index=index): root.grad for index, root in roots.items()}
    grads = {slot: grad for slot, grad in grads.items() if grad is not None}
    assert {slot for slot in results if slot.role.endswith("_gradient")} == grads.keys()
    pairs = [pair for pair in zip(actual, expected, strict=True) if isinstance(pair[1], torch.Tensor)]
    pairs += [(results[slot], grad) for slot, grad in grads.items()]
    pairs += zip(model.buffers(), reference.buffers(), strict=True)
    pairs += zip(tensors.values(), copies.values(), strict=True)
    return torch.tensor([relative_error(*pair) for pair in pairs]).max().item()  # unlike max(), this keeps a NaN


def assert_normal_form(joint):
    assert isinstance(joint.graph_module, torch.fx.GraphModule)
    *nodes, output = joint.graph_module.graph.nodes
    inputs, calls = nodes[: len(joint.inputs)], nodes[len(joint.inputs) :]
    assert all(node.op == "placeholder" for node in inputs)
    assert len(output.args[0]) == len(joint.outputs)
    assert all(isinstance(node.meta["val"], torch.Tensor) for node in [*inputs, *output.args[0]])
    for node in calls:
        assert node.users, f"{node} is dead"
        if node.op == "get_attr":
            assert isinstance(getattr(joint.graph_module, node.target), torch.fx.GraphModule)
            continue
        assert node.op == "call_function"
        assert {"val", "module_path", "source", "backward", "checkpointed"} <= node.meta.keys(), node
        assert not (hasattr(node.target, "_schema") and node.target._schema.is_mutable), node
    phases = [node.meta["backward"] for node in calls]
    assert phases == sorted(phases)


def calls_of(joint, name):
    """The nodes that call the op with this name, such as "mm" or "attention"."""
    nodes = joint.graph_module.graph.nodes
    return [node for node in nodes if getattr(node.target, "__name__", "").partition(".")[0] == name]


def require(route):
    if route == "descriptors" and not hasattr(aot_autograd, "aot_export_joint_with_descriptors"):
        pytest.skip("this torch has no joint export with descriptors")
