"""Write a file so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).resolve()
    if os.path.exists(path) and not target.is_file():  # a device or a pipe must not be replaced
        Path(path).write_text(text, encoding="utf-8")
        return
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
