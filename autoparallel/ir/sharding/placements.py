"""DTensor placements as short codes: "R", "P", or "S" and a dimension.

"S0@2" is `OnStage(2)`: the pipeline's stage 2 has all of dimension 0, and the other stages have none of it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

Codes: TypeAlias = tuple[str, ...]


def encode(placements: Sequence[Any], mesh_ndim: int, what: str) -> Codes:
    """Return the codes of DTensor placements, which may be codes already. `what` names the tensor in errors."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    from compat.dtensor import OnStage

    if not isinstance(placements, list | tuple):
        raise ValueError(f"{what} needs a tuple with one placement per mesh axis, but got {placements!r}.")
    if len(placements) != mesh_ndim:
        raise ValueError(
            f"{what} got {len(placements)} placements, {tuple(placements)}, for a mesh of {mesh_ndim} axes."
        )
    codes = []
    for placement in placements:
        if type(placement) is Shard:
            codes.append(f"S{placement.dim}")
        elif type(placement) is OnStage:
            codes.append(on_stage(placement.stage, placement.dim))
        elif type(placement) is Replicate:
            codes.append("R")
        elif type(placement) is Partial and placement.reduce_op == "sum":
            codes.append("P")
        elif isinstance(placement, str) and re.fullmatch("R|P|S?-?[0-9]+", placement):
            codes.append(placement if placement[0] in "RPS" else f"S{placement}")
        else:
            raise ValueError(f"{what} got {placement!r}; a placement is Shard(dim), Replicate() or Partial().")
    return tuple(codes)


def on_stage(stage: int, dim: int = 0) -> str:
    return f"S{dim}@{stage}"


def stage_of(code: str) -> int | None:
    """Return the one stage that holds a tensor with this placement, or None if the placement is of another kind."""
    return int(code.partition("@")[2]) if "@" in code else None


def dim_of(code: str) -> int:
    return int(code[1:].partition("@")[0])


def at_home(codes: Codes) -> Codes:
    """Return placements as the stage that holds the tensor sees them."""
    return tuple(code if stage_of(code) is None else "R" for code in codes)


def for_ndim(codes: Codes, ndim: int, what: str) -> Codes:
    """Return `codes` with negative dimensions normalised, after checking them against a tensor's `ndim`."""
    if at_home(codes) != codes:
        raise ValueError(f"{what} cannot be placed as {spell(codes)}: only a plan chooses the stage of a parameter.")
    if any(code[0] == "S" and not -ndim <= int(code[1:]) < ndim for code in codes):
        raise ValueError(f"{what} has {ndim} dimensions, so it cannot be placed as {spell(codes)}.")
    return tuple(f"S{int(code[1:]) % ndim}" if code[0] == "S" else code for code in codes)


def decode(codes: Codes) -> tuple[Placement, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    from compat.dtensor import OnStage

    def placement(code: str) -> Placement:
        if (stage := stage_of(code)) is not None:
            return OnStage(stage, dim_of(code))
        return Replicate() if code == "R" else Partial() if code == "P" else Shard(dim_of(code))

    return tuple(map(placement, codes))


def spell(codes: Codes) -> str:
    """Return placements as users write them, such as `(Shard(0), Replicate())`."""
    names = {"R": "Replicate()", "P": "Partial()"} | {
        code: f"OnStage({stage_of(code)})" for code in codes if "@" in code
    }
    words = [names.get(code, f"Shard({code[1:]})") for code in codes]
    return f"({', '.join(words)}{',' * (len(words) == 1)})"


def axes_of(codes: Codes, dim: int) -> list[int]:
    """Return the mesh axes that shard dimension `dim`."""
    return [axis for axis, code in enumerate(codes) if code == f"S{dim}"]


def pieces_along(codes: Codes, dim: int, mesh: Sequence[int]) -> int:
    return math.prod(mesh[axis] for axis in axes_of(codes, dim))


def by_batch(ndim: int, mesh_ndim: int) -> Codes:
    """Return the placements of an input that has no constraint: its batch is sharded over the first axis."""
    return ("S0" if ndim else "R", *["R"] * (mesh_ndim - 1))
