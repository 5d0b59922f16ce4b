"""The checks that come before anything else is imported."""

from __future__ import annotations

import contextlib
import importlib.util
from pathlib import Path


def _foreign_compat() -> str | None:
    """What Python finds in place of our `compat`. Importing that would run it."""
    spec = importlib.util.find_spec("compat")
    origin = Path(spec.origin) if spec and spec.origin else None
    return None if origin and (origin.parent / "capture" / "joint.py").exists() else str(origin or "no such package")


def prepare_process() -> None:
    """What must come before a process group is made. It imports no torch, and leaves all errors to later."""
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
