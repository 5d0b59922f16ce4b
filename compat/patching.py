"""Change one of torch's or Python's settings temporarily."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of `owner` for the length of a block. Do nothing if it lacks one, as an older torch may."""
    if not hasattr(owner, name):
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Turn off garbage collection for the length of a block.

    Nearly all that a trace or a plan allocates stays alive, so collecting meanwhile only costs time.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield
