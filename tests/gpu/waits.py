"""Find where the host waits for the device. CPU ranks count the calls that would wait on a GPU."""

import contextlib
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from tests.paths import ROOT

READS = ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__")


@contextlib.contextmanager
def host_waits(device_type="cpu"):
    """Yields a count of the waits by the name of the file that causes them. It is complete after the block."""
    waits = Counter()
    with _reported(waits) if device_type == "cuda" else _noticed(waits):
        yield waits


@contextlib.contextmanager
def _reported(waits):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.update(Path(each.filename).name for each in caught if "called a synchronizing" in str(each.message))


def _noticed(waits):
    """Reads that the tests and the stand-ins make for themselves do not count."""

    def noticing(read):
        def call(*args, **kwargs):
            paths = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
            parts = (path.relative_to(ROOT).parts for path in paths if path.is_relative_to(ROOT))
            ours = (each for each in parts if each[0] in ("autoparallel", "compat", "tests") and each[-1] != "waits.py")
            if (caller := next(ours))[0] != "tests":
                waits[caller[-1]] += 1
            return read(*args, **kwargs)

        return call

    return mock.patch.multiple(torch.Tensor, **{name: noticing(getattr(torch.Tensor, name)) for name in READS})
