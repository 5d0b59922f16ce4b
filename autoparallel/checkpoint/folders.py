"""A folder of checkpoints. Each gets its final name only once it is complete, and loses it before it is deleted."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

_NAME = re.compile(r"step-(\d+)")
_DRAFT = ".partial"


def whole_checkpoints(folder: Path) -> dict[int, Path]:
    """Return the paths of a folder's complete checkpoints by step, oldest first."""
    paths = folder.iterdir() if folder.exists() else ()
    return dict(sorted((int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))))


def start_draft(folder: Path, step: int) -> Path:
    if (latest := max(whole_checkpoints(folder), default=-1)) >= step:
        raise ValueError(f"{folder} already holds step {latest}. Save a later step, or use another folder.")
    for stale in folder.glob(f"step-*{_DRAFT}"):
        shutil.rmtree(stale)
    draft = folder / f"step-{step:08d}{_DRAFT}"
    draft.mkdir(parents=True)
    return draft


def publish(draft: Path, keep: int | None) -> Path:
    _sync(draft)
    path = draft.rename(draft.with_suffix(""))
    _sync(path.parent)
    for old in list(whole_checkpoints(path.parent).values())[:-keep] if keep else ():
        shutil.rmtree(old.rename(old.with_suffix(_DRAFT)))
    return path


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
