"""Read the user's arguments into settings and constraints, refusing bad ones at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import Placement

from autoparallel import limits
from autoparallel.ir.names import argument_names, input_names, output_names
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes, encode, for_ndim
from autoparallel.options import REWRITES, with_defaults
from autoparallel.search.roles import PIPELINE, ROLES
from autoparallel.search.settings import Settings
from compat import JointGraph
from compat.trees import Tree, flatten

MAX_MESH_AXES = 4
MAX_DEVICES = 1 << 20


@dataclass(frozen=True)
class ForwardInputs:
    """Sample inputs for a model whose `forward` takes keyword arguments.

    Pass it wherever sample inputs are expected. The model is called as `model(*args, **kwargs)`.

    Args:
        args: The positional arguments, as a tuple or a list. Anything else is taken as the only one.
        kwargs: The keyword arguments, by name.

    Example:
        >>> sample = autoparallel.ForwardInputs(kwargs={"input_ids": ids, "labels": ids})
        >>> module = autoparallel.auto_parallel(model, mesh, sample)
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword arguments that sample inputs stand for.

    A tuple or list holds positional arguments; anything else but `ForwardInputs` is the only argument.
    """
    if isinstance(inputs, ForwardInputs):
        return split_inputs(inputs.args)[0], dict(inputs.kwargs or {})
    return (tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)), {}


def precision(mp_policy: Any) -> dict[str, Any]:
    """Return the settings that a `MixedPrecisionPolicy` stands for."""
    if mp_policy is None:
        return {}
    if not hasattr(mp_policy, "param_dtype"):
        raise TypeError(f"mp_policy must be a torch.distributed.fsdp.MixedPrecisionPolicy, not {mp_policy!r}.")
    dtypes = {name: getattr(mp_policy, name, None) for name in ("param_dtype", "reduce_dtype", "output_dtype")}
    return dtypes | {"cast_inputs": getattr(mp_policy, "cast_forward_inputs", True)}


def settings_for(options: Mapping[str, Any], mp_policy: Any, mesh: MeshShape | None, **others: Any) -> Settings:
    """Return the settings that the user's `PlanOptions` stand for. `mesh` is None where the shape is searched."""
    given = with_defaults(options)
    roles, outputs = given["roles"], given["outputs"]
    roles = () if roles is None else tuple(roles) if isinstance(roles, list | tuple) else (roles,)
    for role in (role for role in roles if role is not None and role not in ROLES):
        raise ValueError(f"Unknown role {role!r}; choose from {', '.join(ROLES)}, or None.")
    if roles and len(roles) != len(mesh or ()):
        shape = f"the mesh {mesh} has {len(mesh)}" if mesh else "the mesh's shape is not given"
        raise ValueError(f"roles has {len(roles)} entries, one for each axis, but {shape}.")
    if roles.count(PIPELINE) > 1:
        raise ValueError('Only one axis can have the role "pipeline".')
    if mesh and PIPELINE in roles:
        limits.require_within(mesh[roles.index(PIPELINE)], limits.MAX_STAGES, "The pipeline", "stages")
    if outputs is not None:
        outputs = tuple(outputs) if isinstance(outputs, list | tuple | set | frozenset) else (outputs,)
        if not outputs:
            raise ValueError("outputs must name at least one output, or be None for all.")
    given |= {"roles": roles, "outputs": outputs}
    without = () if given.pop("rewrites") else REWRITES
    return Settings(**given, without=without, **precision(mp_policy), **others)


def check_sizes(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise if an input or the model is past the limits. Layers are the children of one module that have parameters."""
    leaves, tree = flatten((tuple(args), dict(kwargs)))
    for name, leaf in zip(argument_names(tree), leaves, strict=True):
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            limits.check_input_shape(leaf.shape, f"The input {name}")
    for name, module in model.named_modules():
        if len(children := list(module.children())) > limits.MAX_LAYERS:
            layers = sum(next(child.parameters(), None) is not None for child in children)
            limits.require_within(layers, limits.MAX_LAYERS, name or "The model", "layers")


def require_outputs(outputs: Sequence[Any], tree: Tree) -> None:
    for wanted in outputs:
        if not any(tree.selects(wanted, at) for at in range(len(tree.keys))) and (tree.keys or wanted != 0):
            has = f"has {list(tree.keys)}" if tree.keys else "is a single value"
            raise ValueError(f"outputs names {wanted!r}, but the model's output {has}.")


def check_mesh_shape(shape: Sequence[int]) -> MeshShape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 1:
        raise ValueError(f"A mesh's shape is one or more positive whole numbers, not {shape!r}.")
    if sum(size > 1 for size in sizes) > MAX_MESH_AXES or math.prod(sizes) > MAX_DEVICES:
        raise ValueError(f"The mesh {sizes} is past the limit of {MAX_MESH_AXES} axes and {MAX_DEVICES} devices.")
    return sizes


def leaf_constraints(constraints: Sequence[Any], joint: JointGraph, mesh_ndim: int, kind: str) -> dict[int, Codes]:
    """Return the placements that the user gave for the inputs or the outputs, by leaf index.

    `constraints` has one entry per leaf. Non-tensors may be left out, as may the tensors inside a plain object such as
    a cache.
    """
    if kind == "input":
        leaves, tree, names = joint.input_leaves, joint.input_tree, input_names(joint)
    else:
        leaves, tree, names = joint.output_leaves, joint.output_tree, output_names(joint)
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    options = [range(len(leaves)), tensors]
    options += [[at for at in option if at not in tree.inside_objects] for option in options]
    if not isinstance(constraints, list | tuple):
        raise ValueError(f"The {kind} constraints must be a list with one entry per {kind}, not {constraints!r}.")
    positions = next((option for option in options if len(option) == len(constraints)), None)
    if positions is None:
        raise ValueError(
            f"Got {len(constraints)} {kind} constraints for {len(leaves)} {kind}s ({', '.join(names)}). "
            "Give one tuple of placements for each, or None."
        )
    found = {}
    for at, placements in zip(positions, constraints, strict=True):
        what = f"The {kind} {names[at]!r}"
        if placements is not None:
            if at not in tensors:
                raise ValueError(f"{what} is not a tensor, so its constraint must be None.")
            found[at] = for_ndim(encode(placements, mesh_ndim, what), leaves[at].ndim, what)
    return found


def check_share(low: float | None, high: float | None) -> tuple[float | None, float | None]:
    if not 0 <= (low or 0) <= (1 if high is None else high) or (low or 0) > 1:
        raise ValueError(f"A share of the parameters needs 0 <= low <= high and low <= 1, not low={low}, high={high}.")
    return low, high


def flatten_placements(shardings: Any, tree: Tree) -> list[Any]:
    """Flatten a structure that mirrors an output, with placements at its tensors, into one entry per leaf."""
    if shardings is None:
        return [None] * len(tree.paths)
    if isinstance(shardings, list | tuple) and shardings and all(isinstance(item, Placement) for item in shardings):
        return [tuple(shardings)]
    if not tree.children:
        return list(shardings) if isinstance(shardings, list | tuple) else [shardings]
    children = dict(zip(tree.keys, tree.children, strict=True))
    given = dict(shardings) if isinstance(shardings, Mapping) else dict(zip(tree.keys, shardings, strict=False))
    if len(given) != len(shardings) or not given.keys() <= children.keys():
        raise ValueError(f"out_shardings must mirror the model's output, which holds {list(tree.keys)}.")
    if not isinstance(shardings, Mapping) and len(given) < len(children):
        return list(shardings)
    return [entry for key, child in children.items() for entry in flatten_placements(given.get(key), child)]
