"""Write a file so that a failure leaves the old one intact."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafting(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path of a temporary file, which replaces `path` if the block ends without an error."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    is_special = os.path.exists(path) and not Path(path).resolve().is_file()  # a device or a pipe must not be replaced
    with contextlib.nullcontext(Path(path)) if is_special else drafting(path) as file:
        file.write_text(text, encoding="utf-8")
