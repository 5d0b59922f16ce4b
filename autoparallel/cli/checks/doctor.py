"""Try each part of the installation. A part is imported only when its check runs, since it may be broken."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

from autoparallel.cli.checks.findings import Absent, Finding, attempt
from autoparallel.preflight import require_environment

_KNOWN_GOOD_TORCH = "torch==2.13.0"
_LIBRARIES = ("pulp", "highspy", "networkx", "numpy")


def examine() -> Iterator[Finding]:
    yield attempt("python", lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield attempt("libraries", lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES))
    yield (torch := attempt("torch", _torch))
    if torch.failed:
        return
    from compat.capture import ROUTES

    for route in ROUTES:
        yield attempt(f"route {route}", functools.partial(_route, route))
    yield attempt("solver", _solver)
    yield attempt("backend gloo", functools.partial(_backend, "cpu"))
    yield attempt("backend nccl", functools.partial(_backend, "cuda"))


def advice() -> str:
    return (
        "These versions are known to work, best in a new virtual environment:\n"
        f'  pip install "{_KNOWN_GOOD_TORCH}" "pulp>=3.3.2" highspy networkx numpy nvidia-ml-py packaging'
    )


def _torch() -> str:
    require_environment()
    from compat.version import describe_torch

    return describe_torch()


def _tiny_model() -> tuple[Any, Any]:
    import torch
    from torch import nn

    from autoparallel.search.request import ForwardInputs

    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8))
    return model, ForwardInputs((torch.randn(4, 8),))


def _route(route: str) -> str:
    from autoparallel.cli.checks.one_process import check_capture
    from compat import CaptureError

    try:
        verdict = check_capture(*_tiny_model(), route)
    except CaptureError as error:
        reason = error.reasons.get(route, str(error))
        raise (Absent if isinstance(error.__cause__, ImportError) else ValueError)(reason) from None
    if not verdict.passed:
        raise ValueError(verdict)
    return "outputs and gradients equal eager"


def _solver() -> str:
    import numpy as np

    from autoparallel.search.solver.ilp import solve_ilp
    from autoparallel.search.solver.problem import Field

    disagreeing = np.array([[0.0, 9.0], [9.0, 0.0]])
    outcome = solve_ilp(Field({0: np.array([1.0, 2.0]), 1: np.array([4.0, 1.0])}, {(0, 1): disagreeing}), 30)
    if outcome.candidates != {0: 1, 1: 1}:
        raise ValueError(f"PuLP and HiGHS miss the optimum of a small problem: {outcome}")
    return "PuLP and HiGHS find a known optimum"


def _backend(device_type: str) -> str:
    import torch

    from autoparallel.cli.checks.launch import on_local_ranks
    from autoparallel.cli.checks.parallel import check_plans

    ranks = 2 if device_type == "cpu" else min(2, torch.cuda.device_count())
    if not ranks:
        raise Absent("no GPU; planning needs none")
    verdict = on_local_ranks(check_plans, (ranks,), (_tiny_model, {}, 1), device_type)
    if not verdict.passed:
        raise ValueError(verdict)
    return f"a training step on a mesh of {ranks} equals one process"
