"""Capturing a model's forward and backward as one graph."""

from __future__ import annotations

import contextlib
import importlib
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from compat.errors import UnsupportedError
from compat.version import require_supported_torch

if TYPE_CHECKING:
    import torch

    from compat.capture.joint import JointGraph
    from compat.capture.normal_form import NormalForm
    from compat.capture.sizes import Names

ROUTES = ("functorch", "descriptors", "exported")  # fastest first


def capture_joint(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    route: str = "auto",
    dynamic: bool = False,
) -> JointGraph:
    """Capture an nn.Module or ExportedProgram with the ops of its own device; `meta` counts as the CPU.

    Only the shapes and dtypes of the sample inputs matter. With `dynamic`, their sizes are symbolic.
    Raises `CaptureError` if no route can capture the model.
    """
    return _capture(model, args, kwargs, route, dynamic=dynamic)


def capture_portable(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    param_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    dynamic: bool | Names = False,
    grad: bool = True,
    route: str = "auto",
    autocast: torch.dtype | None = None,
    for_gpu: bool = False,
    replays: bool = False,
    varying: frozenset[str] = frozenset(),
    outputs: tuple[Any, ...] | None = None,
) -> JointGraph:
    """Capture a graph that is the same on every device: fake CPU tensors, and the ops of `compat.ops.neutral`.

    Floating parameters, and floating inputs if `cast_inputs`, enter the graph as `param_dtype`.
    Without `grad` it is the forward under no_grad. With `autocast` it is the forward under `torch.autocast` to that
    dtype, whatever the caller is under. With `for_gpu`, autocast has CUDA's policy. With `outputs`, the other
    top-level outputs are None. If `dynamic` names the symbolic dimensions, the graph may be one that cannot be run.

    With `replays`, the caller checks and repeats `JointGraph.python` around each step, and the graph also returns the
    tensors that this needs. The numbers whose names are `varying` are then read in each step.
    """
    settings: dict[str, Any] = {
        "param_dtype": param_dtype,
        "cast_inputs": cast_inputs,
        "dynamic": dynamic,
        "grad": grad,
        "outputs": outputs,
    }
    settings |= {"portable": True, "autocast": autocast, "for_gpu": for_gpu, "replays": replays, "varying": varying}
    joint = _capture(model, args, kwargs, route, **settings)
    if joint.python.containers:  # only a stand-in can tell whether they are read too
        return _capture(model, args, kwargs, route, watched=joint.python.containers, **settings)
    return joint


def capture_again(joint: NormalForm, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JointGraph:
    """Capture a call with the route and the options that `joint` was captured with."""
    with warnings.catch_warnings(action="ignore"):
        return _capture(model, args, kwargs, joint.route, **vars(joint._options))


def module_of(model: Any) -> torch.nn.Module:
    """The model itself, or a module that runs an ExportedProgram and holds its state under the original names."""
    require_supported_torch()
    import torch

    if isinstance(model, torch.nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        from compat.capture.program_module import ProgramModule

        return ProgramModule(model)
    raise TypeError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")


def _capture(model: Any, args: Any, kwargs: Mapping[str, Any] | None, route: str, **settings: Any) -> JointGraph:
    if route != "auto" and route not in ROUTES:
        raise ValueError(f"Unknown route {route!r}; choose auto, {', '.join(ROUTES)}.")
    module = module_of(model)
    failures: dict[str, Exception] = {}
    for name in ROUTES if route == "auto" else (route,):
        try:
            with contextlib.redirect_stderr(io.StringIO()) if failures else contextlib.nullcontext():  # export prints
                return _capture_by(name, module, args, dict(kwargs or {}), settings, failures)
        except Exception as error:  # a route may fail in any way on a torch that it does not know
            failures[name] = error
            if isinstance(error, UnsupportedError) and error.final:
                break
    from compat.capture.diagnosis import explain, is_refusal

    first = next(iter(failures.values()))
    raise explain(type(model).__name__, failures) from (None if is_refusal(first) else first)


def _capture_by(
    route: str, module: Any, args: Any, kwargs: dict[str, Any], settings: dict[str, Any], failures: dict[str, Exception]
) -> JointGraph:
    # These import torch's private names, so a moved one is a route's failure and not an import error.
    from compat.capture.environment import capture_environment
    from compat.capture.front.forward import Forward, Options
    from compat.capture.joint import as_arguments
    from compat.capture.normalize import normalize
    from compat.python.redirection import redirected

    trace = importlib.import_module(f"compat.capture.routes.{route}").trace
    options = Options(**settings)
    with (
        redirected(module),
        capture_environment(options.portable, options.for_gpu),
        contextlib.closing(Forward(module, as_arguments(args), kwargs, options)) as forward,
    ):
        joint = normalize(trace(forward), forward, route, failures)
    forward.follower.settle()
    return joint
