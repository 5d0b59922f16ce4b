"""The checks of torch's version number. All other code probes for features."""

from __future__ import annotations

import functools
import importlib.metadata

from packaging.version import Version

from compat.errors import CaptureError

OLDEST_TORCH = (2, 6)


def require_supported_torch() -> None:
    """Raise `CaptureError` if the installed torch is too old. Nightlies of a supported release pass."""
    import torch

    if Version(str(torch.__version__)).release[:2] < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise CaptureError(
            f"AutoParallel needs torch {oldest} or newer, but torch {torch.__version__} is installed. "
            f'Upgrade it: pip install --upgrade "torch>={oldest}"'
        )


@functools.cache
def inductor_overwrites_sums() -> bool:
    """Return whether a scatter-add that Inductor compiles for one CPU thread keeps only its last term.

    Probing for this would take a C++ build.
    """
    import torch

    return Version(str(torch.__version__)) < Version("2.7")


def grouped_mm_hangs_on_empty_groups() -> bool:
    """Return whether CUDA's grouped matmul hangs on an empty group, as it does with a CUTLASS before 4.0.

    A probe would hang too.
    """
    import torch

    return Version(str(torch.__version__)).release[:2] < (2, 9)


@functools.cache
def nccl_records_streams() -> bool:
    """Return whether NCCL's process groups call `record_stream` by default, without importing torch.

    Later releases do not, and warn if they are told not to.
    """
    return Version(importlib.metadata.version("torch")).release[:2] < (2, 8)


def describe_torch() -> str:
    import torch

    return f"{torch.__version__}, {f'built for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"
