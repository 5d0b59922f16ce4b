"""Distinguish the user's stack frames from those of torch and of this package."""

from __future__ import annotations

import contextlib
import functools
import os

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    "<eval_with_key>",
    "<frozen ",
)


@functools.cache
def is_user_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)
