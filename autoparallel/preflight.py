"""Checks of the environment that run before anything else is imported."""

from __future__ import annotations

import contextlib
import importlib.util
from pathlib import Path


def _foreign_compat() -> str | None:
    """Describe what Python finds in place of our `compat`, or return None if it finds ours.

    The package is not imported, since that would run a foreign one.
    """
    spec = importlib.util.find_spec("compat")
    origin = Path(spec.origin) if spec and spec.origin else None
    return None if origin and (origin.parent / "capture" / "joint.py").exists() else str(origin or "no such package")


def prepare_process() -> None:
    """Configure NCCL before any process group is made. This imports no torch, and leaves all errors for later."""
    if _foreign_compat() is None:
        with contextlib.suppress(ImportError):
            from compat.distributed.nccl import free_buffers_at_wait

            free_buffers_at_wait()


def require_environment() -> None:
    """Raise one clear message if another `compat` hides ours, or if torch is too old."""
    if found := _foreign_compat():
        raise ImportError(
            f"AutoParallel needs its own `compat` package, but Python finds {found} first, which shadows it. "
            "Rename that file or folder."
        )
    from compat.version import require_supported_torch

    require_supported_torch()
