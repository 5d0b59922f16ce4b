"""The entry points that capture a model's forward and backward as one graph."""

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
    from compat.capture.sizes import Names

ROUTES = ("functorch", "descriptors", "exported")  # fastest first


def capture_joint(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    route: str = "auto",
    dynamic: bool = False,
) -> JointGraph:
    """Capture a model's forward and backward as one graph, with the ops of the model's own device.

    The `meta` device counts as the CPU. Only the shapes and dtypes of the sample tensors matter, not their values.

    Args:
        model: An `nn.Module` or an `ExportedProgram`.
        args: The positional arguments of a sample call.
        kwargs: The keyword arguments of that call.
        route: How to trace: "functorch", "descriptors" or "exported". "auto" tries them in that order.
        dynamic: Whether the sizes of the input tensors are symbolic. Sizes of 0 and 1 stay static.

    Returns:
        The `JointGraph` of the call.

    Raises:
        CaptureError: If no route can capture the model, or the installed torch is too old.
        TypeError: If `model` is neither an `nn.Module` nor an `ExportedProgram`.
        ValueError: If `route` is unknown.

    Example:
        >>> import torch
        >>> from compat import capture_joint
        >>> x = torch.randn(4, 6)
        >>> joint = capture_joint(torch.nn.Linear(6, 2), (x,))
        >>> output, grads = joint.run((x,))
        >>> sorted(grads)
        ['bias', 'weight']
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
    """Capture a model's forward and backward as one graph that is the same on every device.

    The graph is traced on fake CPU tensors, and uses the ops of `compat.ops.neutral` for attention and RMSNorm.

    Args:
        model: An `nn.Module` or an `ExportedProgram`.
        args: The positional arguments of a sample call. The values of its tensors do not matter.
        kwargs: The keyword arguments of that call.
        param_dtype: The dtype in which floating-point parameters enter the graph. None keeps their own.
        cast_inputs: Whether floating-point inputs also enter the graph as `param_dtype`.
        dynamic: Whether the sizes of the input tensors are symbolic. It may instead give a name to each dimension of
            each input tensor: equal names share a symbol, and None is a fixed size. The graph may then be one that
            can be read but not run.
        grad: Whether to capture backward too. If false, the graph is the forward under `torch.no_grad`.
        route: How to trace: "functorch", "descriptors" or "exported". "auto" tries them in that order.
        autocast: The dtype of the `torch.autocast` to trace forward under, or None. The caller's own autocast state
            is ignored.
        for_gpu: Whether autocast follows CUDA's policy instead of the CPU's.
        replays: Whether the caller checks the guards and repeats the effects in `JointGraph.python` around each step.
            The graph then also returns the tensors that the effects need.
        varying: With `replays`, the names of the Python numbers that are read anew in each step.
        outputs: The names, keys or positions of the top-level outputs to compute. The others become None. By default
            all are computed.

    Returns:
        The `JointGraph` of the call.

    Raises:
        CaptureError: If no route can capture the model, or the installed torch is too old.
        TypeError: If `model` is neither an `nn.Module` nor an `ExportedProgram`.
        ValueError: If `route` is unknown.

    Example:
        >>> import torch
        >>> from compat.capture import capture_portable
        >>> model = torch.nn.Linear(6, 2, device="meta")
        >>> joint = capture_portable(model, (torch.randn(4, 6),), param_dtype=torch.bfloat16)
        >>> joint.output_leaves[0].dtype
        torch.bfloat16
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
    if joint.python.containers:  # forward writes to these; only a stand-in can tell whether they are read too
        return _capture(model, args, kwargs, route, watched=joint.python.containers, **settings)
    return joint


def capture_again(joint: JointGraph, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JointGraph:
    """Capture a call with the route and the options that `joint` was captured with."""
    with warnings.catch_warnings(action="ignore"):
        return _capture(model, args, kwargs, joint.route, **vars(joint._options))


def module_of(model: Any) -> torch.nn.Module:
    """Return an `nn.Module` as it is, and wrap an `ExportedProgram` in a module that runs it.

    The wrapper holds the program's state under the original names.
    """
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
