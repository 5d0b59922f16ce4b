"""Turn an exception into the message that a user reads."""

from __future__ import annotations

import os
import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    f"{Path(__file__).parents[2]}{os.sep}",
    "<",
)


def describe_error(error: BaseException, located: bool = False) -> str:
    """Return an error's message, on one line unless it is a `CaptureError`.

    With `located`, the message also gives the error's type and the line of the user's code.
    """
    if type(error).__name__ == "CaptureError":  # by name, since a user's file may shadow `compat`
        return str(error)
    if hasattr(error, "format_message"):  # a misused command-line option
        return error.format_message()
    if isinstance(error, OSError) and error.filename and not located:
        return f"{error.filename}: {error.strerror}."
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    if isinstance(error, ValueError | ImportError | OSError) and not located:
        return text
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames and located else ""
    return f"{type(error).__name__}: {text}{place}"
