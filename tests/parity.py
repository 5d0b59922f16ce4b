"""Compare a parallel module on real ranks with the same model in one process."""

import copy
from unittest import mock

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

from autoparallel import AutoParallel, ForwardInputs
from autoparallel.cli.checks.step import whole as gathered
from autoparallel.runtime.captures import Captures
from compat.trees import flatten

TOLERANCE = 1e-4


def whole(tensor):
    if isinstance(tensor, DTensor) and tensor.is_complex():  # gloo rejects complex numbers
        parts = (tensor.to_local().real, tensor.to_local().imag)
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        wrapped = (DTensor.from_local(p.contiguous(), tensor.device_mesh, tensor.placements, **layout) for p in parts)
        return torch.complex(*map(whole, wrapped))
    return gathered(tensor)


def relative_error(actual, expected, floor=0.0):
    """The largest difference over the largest expected value, or over `floor` where that is larger."""
    actual, expected = whole(actual).detach().cpu(), expected.detach().cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual, expected) else float("inf")
    if not expected.numel():
        return 0.0
    difference = torch.where(actual == expected, 0, actual - expected).abs().max().nan_to_num(float("inf"))
    return float(difference / max(float(expected.abs().nan_to_num(posinf=0).max()), floor, 1e-30))


def placed(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements).requires_grad_(tensor.requires_grad)


def by_batch(tensor, mesh):
    """As an input with no constraint is expected."""
    return placed(tensor, mesh, [Shard(0) if tensor.ndim else Replicate()] + [Replicate()] * (mesh.ndim - 1))


def objective(output):
    """The model's loss if it returns one; otherwise a fixed random projection of its outputs."""
    leaves = [leaf for leaf in flatten(output)[0] if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    generator = torch.Generator().manual_seed(0)
    total = 0
    for leaf in [leaf for leaf in leaves if not leaf.ndim] or leaves:
        weights = torch.rand(leaf.shape, generator=generator).to(leaf.device) + 0.5
        total = total + (whole(leaf) * weights).real.sum()
    return total


def step(model, inputs):
    """Outputs, buffers and gradients after one forward and backward, by name."""
    output = model(*inputs.args, **inputs.kwargs)
    objective(output).backward()
    leaves, tree = flatten(output)
    found = {f"output{path}": leaf for path, leaf in zip(tree.paths, leaves, strict=True)}
    found |= {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    found |= {f"grad {name}": parameter.grad for name, parameter in model.named_parameters()}
    tensors = [leaf for leaf in flatten((inputs.args, inputs.kwargs))[0] if isinstance(leaf, torch.Tensor)]
    found |= {f"input {at}": leaf for at, leaf in enumerate(tensors)}
    return found | {f"grad of input {at}": leaf.grad for at, leaf in enumerate(tensors)}


def assert_same(actual, expected, tolerance=TOLERANCE, note=""):
    """A gradient that is zero but for rounding, such as a key bias's, is held to a thousandth of the largest."""
    assert list(actual) == list(expected)
    gradients = [value for name, value in expected.items() if name.startswith("grad") and value is not None]
    floor = 1e-3 * max((float(gradient.abs().max()) for gradient in gradients if gradient.numel()), default=0)
    errors = {}
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[name] is not None, f"{note}: {name} is missing"
            errors[name] = relative_error(actual[name], value, floor * name.startswith("grad"))
        else:
            assert actual[name] == value, f"{note}: {name} is {actual[name]}, not {value}"
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{note}: {wrong}"
    return max(errors.values(), default=0.0)


def as_inputs(inputs):
    return inputs if isinstance(inputs, ForwardInputs) else ForwardInputs(tuple(inputs))


def mapped(inputs, convert):
    return ForwardInputs(*tree_map_only(torch.Tensor, convert, (inputs.args, dict(inputs.kwargs))))


def check_parity(mesh, build, *args, seeds=(0, 1, 2), optimal=True, constrain=None, tolerance=TOLERANCE, **options):
    """`build(*args)` returns (model, inputs). Checks the optimal plan and random ones; returns the largest error."""
    torch.manual_seed(0)
    model, inputs = build(*args)
    inputs, device = as_inputs(inputs), mesh.device_type
    fresh = mapped(inputs, lambda tensor: tensor.detach().clone().to(device).requires_grad_(tensor.requires_grad))
    expected = step(copy.deepcopy(model).to(device), fresh)
    worst = 0.0
    with AutoParallel(model, lambda: inputs, mesh, **options) as autop:
        if constrain:
            constrain(autop)
        for seed in [None] * optimal + list(seeds):
            plan = autop.optimize_placement() if seed is None else autop.random_placement(seed)
            module = autop.apply_placement(plan)
            with mock.patch.object(Captures, "settle", side_effect=AssertionError("the first call captures again")):
                actual = step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh)))
            worst = max(worst, assert_same(actual, expected, tolerance, f"seed {seed}"))
    return worst


def check_pinned(mesh, model, tensors, pins, placements=None, seeds=(0,)):
    """Checks the optimal plan and random ones under `pins`, with the inputs placed as given or else by batch."""
    inputs = as_inputs(tensors)
    expected = step(copy.deepcopy(model), copy.deepcopy(inputs))
    placements = placements or [by_batch(tensor, mesh).placements for tensor in tensors]
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.add_input_constraints(placements)
        for name, layout in pins.items():
            autop.pin(name, layout)
        for seed in (None, *seeds):
            plan = autop.optimize_placement() if seed is None else autop.random_placement(seed)
            given = as_inputs(placed(tensor, mesh, where) for tensor, where in zip(tensors, placements, strict=True))
            assert_same(step(autop.apply_placement(plan), given), expected, note=f"{pins}, seed {seed}")
