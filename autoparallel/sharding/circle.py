"""The ranks between which one op sends rows while it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from autoparallel.sharding.layout import Coords

if TYPE_CHECKING:
    from torch import Tensor


class Circle(Protocol):
    """Those that differ only on some axes. `place` is this rank's among the `members`."""

    members: Sequence[Coords]
    place: int

    def send(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Starts an all-to-all, with a count of rows for each member. The function waits for those that arrive."""
