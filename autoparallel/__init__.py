"""Train a single-device PyTorch model on a device mesh. Names load on first use, so importing this imports no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autoparallel import preflight

if TYPE_CHECKING:
    from autoparallel.api import AutoParallel, auto_parallel, plan
    from autoparallel.checkpoint.api import full_state_dict, load_checkpoint, load_safetensors, save_checkpoint
    from autoparallel.collectives import with_sharding_constraint
    from autoparallel.in_place import parallelize
    from autoparallel.ops.custom import register_rule
    from autoparallel.plans.report.plan import Plan
    from autoparallel.runtime.backend import autoparallel_backend
    from autoparallel.runtime.measuring import measure
    from autoparallel.runtime.module import eager, plan_of
    from autoparallel.search.request import ForwardInputs
    from autoparallel.search.settings import InfeasibleError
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
    "ForwardInputs": "autoparallel.search.request",
    "InfeasibleError": "autoparallel.search.settings",
    "Plan": "autoparallel.plans.report.plan",
    "auto_parallel": "autoparallel.api",
    "autoparallel_backend": "autoparallel.runtime.backend",
    "capture_joint": "compat",
    "eager": "autoparallel.runtime.module",
    "full_state_dict": "autoparallel.checkpoint.api",
    "load_checkpoint": "autoparallel.checkpoint.api",
    "load_safetensors": "autoparallel.checkpoint.api",
    "measure": "autoparallel.runtime.measuring",
    "parallelize": "autoparallel.in_place",
    "plan": "autoparallel.api",
    "plan_of": "autoparallel.runtime.module",
    "register_rule": "autoparallel.ops.custom",
    "save_checkpoint": "autoparallel.checkpoint.api",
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
