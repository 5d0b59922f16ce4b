"""The backend for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compat.compile.pieces import inductor_backend


def autoparallel_backend(
    *, enable_ac: bool = True, ac_stage_size_in_GiB: float | str | None = "auto", overlap_scheduling: bool = True
) -> Callable[..., Any]:
    """Return the `torch.compile` backend for a parallel module.

    It is Inductor, with a backward that frees each saved activation after its last use, as the plan's peak assumes.
    The arguments are those of meta-pytorch/autoparallel. They change nothing: the plan decides recomputation and
    overlap.

    Args:
        enable_ac: Ignored.
        ac_stage_size_in_GiB: Ignored.
        overlap_scheduling: Ignored.

    Returns:
        The value to pass as `backend`.

    Example:
        >>> module = torch.compile(module, backend=autoparallel.autoparallel_backend(), fullgraph=True)
    """
    return inductor_backend
