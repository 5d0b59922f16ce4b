"""The optimizers whose steps need more than ops on DTensors, and how their states are compared."""

import functools
import importlib
import importlib.util

import pytest
import torch

from autoparallel.integrations.optimizers.packed import tensors_of_state
from tests.dtensors.placing import assert_holds

# The module, the class and its keywords. All but Adafactor, which sums over shards, equal one process to the bit.
OPTIMIZERS = {
    "bnb": ("bitsandbytes.optim", "AdamW8bit", {}),
    "bnb paged": ("bitsandbytes.optim", "PagedAdamW8bit", {}),
    "bnb lion": ("bitsandbytes.optim", "Lion8bit", {}),
    "torchao": ("torchao.optim", "AdamW8bit", {}),
    "torchao adam": ("torchao.optim", "Adam8bit", {"block_size": 128}),
    "muon": ("torch.optim", "Muon", {}),
    "muon plain": ("torch.optim", "Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2}),
    "adafactor": ("torch.optim", "Adafactor", {}),
    "adafactor foreach": ("torch.optim", "Adafactor", {"foreach": True}),
    "adafactor hf": ("transformers.optimization", "Adafactor", {"relative_step": False, "beta1": 0.9}),
}


def require(name):
    module, cls, _ = OPTIMIZERS[name]
    if not importlib.util.find_spec(module.partition(".")[0]) or (cls == "Muon" and not hasattr(torch.optim, cls)):
        pytest.skip(f"{module}.{cls} is not installed")


def make(name, parameters, **changes):
    module, cls, options = OPTIMIZERS[name]
    parameters = [each for each in parameters if each.ndim == 2 or cls != "Muon"]
    return getattr(importlib.import_module(module), cls)(
        parameters, **{"lr": 0.02, "weight_decay": 0.1} | options | changes
    )


def uncompiled(function):
    """torchao compiles its kernel for each shape, which takes seconds."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        with torch.compiler.set_stance("force_eager"):
            return function(*args, **kwargs)

    return run


def parameters_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def assert_same_optimizers(name, ours, expected):
    """Compare this rank's parts of the parameters and of all state."""
    tolerances = {"rtol": 1e-5, "atol": 1e-6} if "adafactor" in name else {"rtol": 0, "atol": 0}
    for at, (q, p) in enumerate(zip(parameters_of(ours), parameters_of(expected), strict=True)):
        note = f"{name}, parameter {at}, {tuple(p.shape)} under {getattr(q, 'placements', None)}"
        # In bf16, torch's own `add_` rounds its scaled operand for some strides, and not for others.
        is_rounded = "muon" in name and p.dtype == torch.bfloat16
        assert_holds(q, p, note, **({"rtol": 2**-6, "atol": 2**-13} if is_rounded else tolerances))
        assert ours.state[q].keys() == expected.state[p].keys(), note
        for key, value in expected.state[p].items():
            assert torch.is_tensor(value) or ours.state[q][key] == value, note
            for pair in zip(tensors_of_state(ours.state[q][key]), tensors_of_state(value), strict=True):
                assert_holds(*pair, f"{note}, {key}", **tolerances)
