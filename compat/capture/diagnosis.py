"""Turn the failures of all capture routes into one error message."""

from __future__ import annotations

import linecache
import os
import traceback

import torch

from compat.errors import CaptureError, UnsupportedError
from compat.python.code import is_user_file

_DATA_DEPENDENT = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
_BRANCH_ADVICE = (
    "Express the branch with tensor operations (torch.where, a mask, or computing every case), or pass the "
    "deciding value as a plain Python argument. If a setting causes it (a layer-drop rate, a loop over the experts "
    "that were hit), change that setting. A branch that does nothing but raise, and whose exception nothing in the "
    "model catches, can be captured."
)
_GENERAL_ADVICE = (
    "Check that the model runs in eager mode on these inputs, and that forward uses only torch operations on its "
    "tensors. Wrap any other code in a torch.library custom op. `autoparallel doctor` tests this installation."
)


def explain(model_name: str, failures: dict[str, Exception]) -> CaptureError:
    """Return the error for a model on which every route that was tried has failed."""
    reasons = {route: reason_of(error) for route, error in failures.items()}
    lines = [f"Could not capture {model_name} on torch {torch.__version__}."]
    lines += [f"  {route}: {reason}" for route, reason in reasons.items()]
    telling = [error for error in failures.values() if not isinstance(error, ImportError)]
    place = next(filter(None, map(_user_line, telling)), None)
    if place:
        lines.append(f"In your model, at {place}")
    advice = _advice(telling[0]) if telling else 'Use route="auto", or run `autoparallel doctor`.'
    lines.append(f"What to try: {advice}")
    lines.append("`autoparallel.parallelize` trains such a model, by running as Python what cannot be captured.")
    cause = f"{reason_of(telling[0]).rstrip('.')}{f', at {place.splitlines()[0]}' if place else ''}." if telling else ""
    return CaptureError("\n".join(lines), reasons, cause)


def is_refusal(error: Exception) -> bool:
    """Return whether the error's message explains it fully, so that a traceback through torch would only hide it."""
    return isinstance(error, UnsupportedError) or _depends_on_data(error)


def _depends_on_data(error: Exception) -> bool:
    first_line = str(error).partition("\n")[0]
    return type(error).__name__ in _DATA_DEPENDENT or any(x in first_line for x in ("_local_scalar_dense", "tolist()"))


def reason_of(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    if _depends_on_data(error):
        return "Python control flow depends on a tensor's value, which a graph cannot follow"
    summary = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, ImportError):
        return f"not available in this torch ({summary.partition(' (')[0]})"
    return f"{type(error).__name__}: {summary}"


def _advice(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return error.advice
    return _BRANCH_ADVICE if _depends_on_data(error) else _GENERAL_ADVICE


def _user_line(error: Exception) -> str | None:
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        filename = frame.f_code.co_filename
        if is_user_file(filename) and f"{os.sep}sympy{os.sep}" not in filename:
            place = f"{filename}:{line}\n    {linecache.getline(filename, line).strip()}".rstrip()
    return place
