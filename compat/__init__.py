"""This package holds the only code that uses torch's private names and versions.

Importing it does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compat.capture import capture_joint
    from compat.capture.joint import JointGraph
    from compat.capture.slots import Slot
    from compat.errors import CaptureError

__all__ = ["CaptureError", "JointGraph", "Slot", "capture_joint"]

_HOMES = {"CaptureError": "errors", "JointGraph": "capture.joint", "Slot": "capture.slots", "capture_joint": "capture"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
