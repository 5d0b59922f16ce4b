"""Divide a mesh axis in two, so that it can split two factors, such as the batch between nodes and heads inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autoparallel.ir.sharding.layout import MeshShape, Shape
from autoparallel.ir.sharding.placements import Codes


@dataclass(frozen=True)
class SubAxes:
    """The sub-axes of a mesh. Ops are split over the sub-axes, while users see only the axes.

    `sizes` has the sizes of each axis's sub-axes, the outermost first.
    """

    sizes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(mesh: MeshShape, sizes: Sequence[Sequence[int]] = ()) -> SubAxes:
        return SubAxes(tuple(map(tuple, sizes)) or tuple((ranks,) for ranks in mesh))

    @cached_property
    def mesh(self) -> MeshShape:
        return tuple(map(math.prod, self.sizes))

    @cached_property
    def shape(self) -> MeshShape:
        return tuple(ranks for sizes in self.sizes for ranks in sizes)

    @cached_property
    def parents(self) -> tuple[int, ...]:
        return tuple(axis for axis, sizes in enumerate(self.sizes) for _ in sizes)

    @property
    def divides(self) -> bool:
        return self.shape != self.mesh

    def spread(self, codes: Codes) -> Codes:
        return tuple(codes[axis] for axis in self.parents)

    def gathered(self, codes: Codes) -> Codes:
        return tuple(codes[self.parents.index(axis)] for axis in range(len(self.sizes)))

    def names(self, axis_names: Sequence[str]) -> list[str]:
        pairs = zip(axis_names, self.sizes, strict=True)
        return [name + f"[{at}]" * (len(sizes) > 1) for name, sizes in pairs for at in range(len(sizes))]

    def admits(self, codes: Codes, shape: Shape) -> bool:
        """Return whether placements on the sub-axes can be those of a DTensor on the user's mesh.

        They must divide evenly, since uneven chunks of chunks are not the chunks of the whole axis.
        """
        if not self.divides:
            return True
        ranks = [
            math.prod(n for n, code in zip(self.shape, codes, strict=True) if code == f"S{d}")
            for d in range(len(shape))
        ]
        return self.spread(self.gathered(codes)) == codes and not any(map(int.__mod__, shape, ranks))
