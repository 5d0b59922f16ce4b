"""Train a single-device PyTorch model on a device mesh. Names load on first use, so importing this imports no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autoparallel import preflight

if TYPE_CHECKING:
    from autoparallel.api import AutoParallel, auto_parallel, plan
    from autoparallel.collectives import with_sharding_constraint
    from autoparallel.in_place import parallelize
    from autoparallel.planner.request import ForwardInputs
    from autoparallel.planner.settings import InfeasibleError
    from autoparallel.report.plan import Plan
    from autoparallel.rules.custom import register_rule
    from autoparallel.runtime.backend import autoparallel_backend
    from autoparallel.runtime.measuring import measure
    from autoparallel.runtime.module import eager, plan_of
    from autoparallel.saving.checkpoints import load_checkpoint, save_checkpoint
    from autoparallel.saving.weights import full_state_dict, load_safetensors
    from compat import CaptureError, capture_joint

__all__ = [
    "AutoParallel",
    "CaptureError",
    "ForwardInputs",
    "InfeasibleError",
    "Plan",
    "auto_parallel",
    "autoparallel_backend",
    "capture_joint",
    "eager",
    "full_state_dict",
    "load_checkpoint",
    "load_safetensors",
    "measure",
    "parallelize",
    "plan",
    "plan_of",
    "register_rule",
    "save_checkpoint",
    "with_sharding_constraint",
]

_HOMES = {
    "AutoParallel": "autoparallel.api",
    "CaptureError": "compat",
    "ForwardInputs": "autoparallel.planner.request",
    "InfeasibleError": "autoparallel.planner.settings",
    "Plan": "autoparallel.report.plan",
    "auto_parallel": "autoparallel.api",
    "autoparallel_backend": "autoparallel.runtime.backend",
    "capture_joint": "compat",
    "eager": "autoparallel.runtime.module",
    "full_state_dict": "autoparallel.saving.weights",
    "load_checkpoint": "autoparallel.saving.checkpoints",
    "load_safetensors": "autoparallel.saving.weights",
    "measure": "autoparallel.runtime.measuring",
    "parallelize": "autoparallel.in_place",
    "plan": "autoparallel.api",
    "plan_of": "autoparallel.runtime.module",
    "register_rule": "autoparallel.rules.custom",
    "save_checkpoint": "autoparallel.saving.checkpoints",
    "with_sharding_constraint": "autoparallel.collectives",
}

preflight.prepare_process()


def __getattr__(name: str) -> Any:
    if name in ("accelerate", "collectives", "huggingface", "lightning"):
        return importlib.import_module(f"autoparallel.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    preflight.require_environment()
    return getattr(importlib.import_module(_HOMES[name]), name)
