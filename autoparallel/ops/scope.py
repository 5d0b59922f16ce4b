"""The mesh that a model is being captured for, which hand-sharded regions need to know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from autoparallel.ir.sharding.layout import MeshShape


@dataclass
class Scope:
    shape: MeshShape
    names: tuple[str, ...]
    anchors: list[Any] = field(default_factory=list)  # a shard from each `local_map` region that is open
    used: bool = False  # whether the model asked for the mesh, so that its graph holds for this mesh only


_SCOPES: list[Scope] = []


@contextmanager
def mesh_scope(shape: MeshShape, names: Sequence[str] | None) -> Iterator[Scope]:
    _SCOPES.append(Scope(shape, tuple(names or ())))
    try:
        yield _SCOPES[-1]
    finally:
        _SCOPES.pop()


def current_scope() -> Scope | None:
    """Return the innermost mesh scope and mark it as used, or return None if the model runs on one device."""
    if not _SCOPES:
        return None
    _SCOPES[-1].used = True
    return _SCOPES[-1]
