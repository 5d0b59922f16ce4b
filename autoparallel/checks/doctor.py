"""Try each part of the installation. A part is imported only when its check runs, since it may be broken."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from autoparallel.preflight import require_environment
from autoparallel.report.errors import describe_error

_KNOWN_GOOD_TORCH = "torch==2.13.0"
_LIBRARIES = ("pulp", "highspy", "networkx", "numpy")


class Finding(NamedTuple):
    name: str
    status: str
    text: str

    @property
    def failed(self) -> bool:
        return self.status == "FAILED"

    def __str__(self) -> str:
        return f"{self.status:7} {self.name:18} {self.text}"


class _Absent(Exception):
    """A part that a working installation may lack."""


def examine() -> Iterator[Finding]:
    yield _try("python", lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _try("libraries", lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES))
    yield (torch := _try("torch", _torch))
    if torch.failed:
        return
    from compat.capture import ROUTES

    for route in ROUTES:
        yield _try(f"route {route}", functools.partial(_route, route))
    yield _try("solver", _solver)
    yield _try("backend gloo", functools.partial(_backend, "cpu"))
    yield _try("backend nccl", functools.partial(_backend, "cuda"))


def advice() -> str:
    return (
        "These versions are known to work, best in a new virtual environment:\n"
        f'  pip install "{_KNOWN_GOOD_TORCH}" "pulp>=3.3.2" highspy networkx numpy packaging'
    )


def _try(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _Absent as absent:
        return Finding(name, "absent", str(absent))
    except Exception as error:  # a broken installation may raise anything
        return Finding(name, "FAILED", describe_error(error))


def _torch() -> str:
    require_environment()
    from compat.version import describe_torch

    return describe_torch()


def _tiny_model() -> tuple[Any, Any]:
    import torch
    from torch import nn

    from autoparallel.planner.request import ForwardInputs

    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8))
    return model, ForwardInputs((torch.randn(4, 8),))


def _route(route: str) -> str:
    from autoparallel.checks.eager import check_capture
    from compat import CaptureError

    try:
        verdict = check_capture(*_tiny_model(), route)
    except CaptureError as error:
        reason = error.reasons.get(route, str(error))
        raise (_Absent if isinstance(error.__cause__, ImportError) else ValueError)(reason) from None
    if not verdict.passed:
        raise ValueError(verdict)
    return "outputs and gradients equal eager"


def _solver() -> str:
    import numpy as np

    from autoparallel.solve.ilp import solve_ilp
    from autoparallel.solve.problem import Field

    disagreeing = np.array([[0.0, 9.0], [9.0, 0.0]])
    outcome = solve_ilp(Field({0: np.array([1.0, 2.0]), 1: np.array([4.0, 1.0])}, {(0, 1): disagreeing}), 30)
    if outcome.labels != {0: 1, 1: 1}:
        raise ValueError(f"PuLP and HiGHS miss the optimum of a small problem: {outcome}")
    return "PuLP and HiGHS find a known optimum"


def _backend(device_type: str) -> str:
    import torch

    from autoparallel.checks.launch import on_local_ranks
    from autoparallel.checks.parallel import check_plans

    ranks = 2 if device_type == "cpu" else min(2, torch.cuda.device_count())
    if not ranks:
        raise _Absent("no GPU; planning needs none")
    verdict = on_local_ranks(check_plans, (ranks,), (_tiny_model, {}, 1), device_type)
    if not verdict.passed:
        raise ValueError(verdict)
    return f"a training step on a mesh of {ranks} equals one process"
