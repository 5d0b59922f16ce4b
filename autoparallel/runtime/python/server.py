"""Serve a model's shards to ranks whose Python may take different paths through it.

Whenever a rank needs the others, it joins a consistency check and says what for: to gather a unit, to reduce a unit's
gradients, or to wait at some point, such as the end of the call. One request is served by all, and the ranks whose turn
it was not ask again. So a rank that skips a submodule, or leaves early, still gives its shards, and adds zeros to the
gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoparallel.runtime.python import transfers
from autoparallel.runtime.python.units import Unit
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import Purpose, stable_hash
from compat.distributed.dtensors import shards_of

_GATHER, _REDUCE = 1, 2
_MOST = 1 << 40  # more than any model has units or submodules
_PAYLOAD = 8


class Point(NamedTuple):
    """A place at which a rank waits for the others. Errors say that a rank "waits at" its `description`."""

    description: str
    number: int = 0  # if it is above 0, the ranks that wait here may go on alone when the others are elsewhere


class _Running(NamedTuple):
    unit: Unit
    finish: Callable[[], list[Tensor]]


class Server:
    """Serves the ranks' requests to gather and reduce units. Every rank holds one per model, in the same state."""

    def __init__(self, team: Team, units: Sequence[Unit]) -> None:
        self._team, self.units = team, units
        self.is_backward, self.prefetches = False, True
        self.unreduced: dict[Unit, dict[int, Tensor]] = {}  # this rank's whole gradients, by their index in the unit
        self.reduced: dict[int, Tensor] = {}  # this rank's shards of the sums, by the id of the parameter
        self._ready: Unit | None = None  # the unit whose gradients are complete, and wait to be reduced
        self._gathering: _Running | None = None
        self._reducing: _Running | None = None
        self._reduced_places: list[int] = []
        self._last: int | None = None  # the unit that was gathered last, unless all ranks have reached a point since
        self._followers: dict[tuple[bool, int], int | None] = {}

    def gather(self, unit: Unit) -> list[Tensor]:
        wanted = self._request(_GATHER, unit)
        while True:
            gathered, wholes = self._ask(wanted)
            if gathered == wanted:
                return wholes
            del wholes

    def reduce(self, unit: Unit) -> None:
        """Queue the reduction of a unit's gradients in `unreduced`.

        The request is sent with the next, which comes soon.
        """
        if unit in self.unreduced and unit is not self._ready:
            self._flush()
            self._ready = unit if unit in self.unreduced else None

    def _flush(self) -> None:
        while self._ready:
            self._ask(0)

    def _request(self, kind: int, unit: Unit) -> int:
        # Serving the earliest unit first lets the ranks that are behind catch up with those that have skipped it.
        return 2 * (1 + unit.number if self.is_backward else _MOST - unit.number) + (kind == _GATHER)

    def _ask(self, wanted: int) -> tuple[int, list[Tensor]]:
        ready = self._request(_REDUCE, self._ready) if self._ready else 0
        first, gathered, *_ = self._agree([max(ready, wanted), wanted, *[-_MOST << 20] * (3 + _PAYLOAD)])
        return gathered, self._serve(first, gathered)

    def wait(self, point: Point, payload: Sequence[int] = ()) -> list[int] | None:
        """Serve the others until all wait here, and return the largest of each number in the ranks' `payload`.

        Returns None if the others wait elsewhere, and this rank is to go on alone.
        """
        self._flush()
        tag, order = stable_hash(point), _MOST - point.number if point.number else 0
        while True:
            served, gathered, highest, lowest, first, *found = self._agree(
                [0, 0, tag, -tag, order, *payload, *[0] * _PAYLOAD][: 5 + _PAYLOAD]
            )
            if served:
                self._serve(served, gathered)
            elif highest == -lowest:
                self._forget_prefetch()
                return found[: len(payload)]
            elif not first:
                raise self._team.peers.out_of_step(f"waits at {point.description}")
            elif first == order:
                return None

    def _agree(self, numbers: Sequence[int]) -> list[int]:
        purpose = Purpose.REDUCE if self.is_backward else Purpose.GATHER
        return self._team.peers.agree(numbers, purpose, self._team.identity)

    def _serve(self, first: int, gathered: int) -> list[Tensor]:
        """Serve the most urgent request if it is a reduction, and then the most urgent gather, if there is one."""
        with torch.no_grad():
            if first != gathered:
                self._reduce(self._unit_of(first))
            return self._gather(self._unit_of(gathered)) if gathered else []

    def _unit_of(self, request: int) -> Unit:
        return self.units[request // 2 - 1 if self.is_backward else _MOST - request // 2]

    def _start_gather(self, unit: Unit) -> _Running:
        dtype = self._team.settings.param_dtype
        shards = [
            x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype) for x in shards_of(unit.parameters)
        ]
        return _Running(unit, transfers.started(transfers.gather, shards, unit.shardings, self._team.rank))

    def _gather(self, unit: Unit) -> list[Tensor]:
        if self._last is not None:
            self._followers[self.is_backward, self._last] = unit.number
        running, self._gathering, self._last = self._gathering, None, unit.number
        if running and running.unit is not unit:
            running.finish()
        wholes = (running if running and running.unit is unit else self._start_gather(unit)).finish()
        following = self._followers.get((self.is_backward, unit.number), unit.number + (-1 if self.is_backward else 1))
        if self.prefetches and following is not None and 0 <= following < len(self.units):
            self._gathering = self._start_gather(self.units[following])
        return wholes

    def _forget_prefetch(self) -> None:
        if self._last is not None:
            self._followers[self.is_backward, self._last] = None
        if self._gathering:
            self._gathering.finish()
        self._gathering = self._last = None

    def _reduce(self, unit: Unit) -> None:
        self.finish_reducing()
        settings, own = self._team.settings, self.unreduced.pop(unit, {})
        self._ready = None if unit is self._ready else self._ready
        self._reduced_places = [at for at, parameter in enumerate(unit.parameters) if parameter.requires_grad]
        gradients = []
        for at in self._reduced_places:
            parameter = unit.parameters[at]
            dtype = (settings.reduce_dtype or settings.param_dtype) if parameter.is_floating_point() else None
            if at in own:
                gradients.append(own.pop(at).to(dtype or parameter.dtype))
            else:
                gradients.append(
                    torch.zeros(parameter.shape, dtype=dtype or parameter.dtype, device=self._team.rank.device)
                )
        shardings = [unit.shardings[at] for at in self._reduced_places]
        self._reducing = _Running(unit, transfers.started(transfers.reduce, gradients, shardings, self._team.rank))

    def finish_reducing(self) -> None:
        """Wait for the running reduction, and add its shards to `reduced`. Every rank calls this at the same point."""
        running, self._reducing = self._reducing, None
        for at, shard in zip(self._reduced_places, running.finish(), strict=True) if running else ():
            parameter = running.unit.parameters[at]  # type: ignore[union-attr]
            shard = shard.to(parameter.dtype)
            if (earlier := self.reduced.get(id(parameter))) is not None:
                shard = shard + earlier
            self.reduced[id(parameter)] = shard

    def abandon(self) -> None:
        """Drop what a call or a backward has left behind when it raised."""
        self._ready = self._gathering = self._reducing = self._last = None
        self.is_backward = False
        self.unreduced.clear()
        self.reduced.clear()
