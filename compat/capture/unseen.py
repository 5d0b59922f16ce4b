"""Check what a call's arguments hold besides the values, shapes and structure that a graph takes from them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from compat.capture.entry import capture_again
from compat.trees import flatten

if TYPE_CHECKING:
    from compat.capture.joint import JointGraph

# What a graph assumes of an input, by the name that forward asks for.
_IS_USUAL = {
    "is_contiguous": Tensor.is_contiguous,
    "stride": Tensor.is_contiguous,
    "grad": lambda tensor: not (tensor.is_leaf or tensor.retains_grad) or tensor.grad is None,
}
_ORDERS: weakref.WeakKeyDictionary[JointGraph, set[tuple[str, ...]]] = weakref.WeakKeyDictionary()


def needs_checks(joint: JointGraph) -> bool:
    return bool(joint.python.asked_of_inputs or joint._arguments.has_ordered_entries)


def check_arguments(joint: JointGraph, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise ValueError if forward would see something in these arguments that its graph does not."""
    if joint.python.asked_of_inputs:
        leaves = joint.flatten_inputs(args, kwargs)
        for at, name in joint.python.asked_of_inputs:
            _check_attribute(leaves[at], name)
    if joint._arguments.has_ordered_entries:
        _check_order(joint, model, args, kwargs)


def _check_attribute(tensor: Tensor, name: str) -> None:
    if name in _IS_USUAL and not _IS_USUAL[name](tensor):
        advice = "Set it to None first." if name == "grad" else "Pass a contiguous tensor."
        raise ValueError(f"Forward reads `{name}` of an input, which a graph cannot follow. {advice}")
    is_of_its_class = name not in _IS_USUAL and not isinstance(tensor, DTensor) and hasattr(type(tensor), name)
    if is_of_its_class or name in vars(tensor):
        raise ValueError(f"Forward reads `{name}` of an input, which a graph cannot follow. Pass it as an argument.")


def _check_order(joint: JointGraph, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if this call's order of dict entries or `**kwargs`, which forward can see, gives a different graph."""
    tree, shapes = joint.input_tree, iter(joint._sizes.sample)
    if joint not in _ORDERS:
        _ORDERS[joint] = {tuple(flatten(joint._arguments.as_seen(*tree.unflatten(joint.input_leaves)))[1].paths)}
    leaves, given = flatten(joint._arguments.as_seen(args, kwargs))
    if (order := tuple(path for path in given.paths if path in tree.paths)) in _ORDERS[joint]:
        return
    samples = {
        path: torch.empty(next(shapes), dtype=dtype, device="meta", requires_grad=leaf.requires_grad) if dtype else leaf
        for path, leaf, dtype in zip(tree.paths, joint.input_leaves, joint.input_dtypes, strict=True)
    }
    other = capture_again(joint, model, *given.unflatten(map(samples.get, given.paths, leaves)))
    if other.numbering.digest != joint.numbering.digest:
        raise ValueError(
            "Forward depends on the order of its keywords or of a dict's entries, and this call has another order than "
            "the one that was captured. Give them in the order of the sample, or have forward sort them."
        )
    _ORDERS[joint].add(order)
