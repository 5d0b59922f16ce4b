"""Hand the model's code whole weights, and carry their gradients back to the shards."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.runtime.function import FirstOnly
from autoparallel.runtime.python.parameter_hooks import ParameterHooks
from autoparallel.runtime.python.server import Point, Server
from autoparallel.runtime.python.units import Unit, nbytes_of
from autoparallel.runtime.ranks.job import SUM, Team
from autoparallel.runtime.ranks.peers import stable_hash
from compat.distributed.dtensors import shards_of
from compat.eager.autograd import AttributesAndHooks, accumulating_leaves, will_run
from compat.eager.gathered import as_gathered
from compat.eager.leaf_hooks import spare_hooks
from compat.python.guards import checksum
from compat.python.hooks import versions

_KEPT_UNITS = 2  # the one in use, and the one before it, which often belongs to an enclosing module
END_OF_BACKWARD = Point("the end of a backward")


class Place(NamedTuple):
    unit: Unit
    at: int


class _Resident:
    """A unit's whole parameters, and the tensors that stand for them in the running call."""

    def __init__(self, unit: Unit, wholes: list[Tensor]) -> None:
        self.unit, self.wholes, self.versions = unit, wholes, versions(wholes)
        self.gathered: dict[Pass | None, Sequence[Tensor]] = {}

    def written(self) -> list[int]:
        """Return the indices of the gathered copies that the model's code has changed."""
        now = versions(self.wholes)
        return [] if now == self.versions else [at for at, each in enumerate(self.versions) if each != now[at]]

    def shard_and_piece(self, at: int) -> tuple[Tensor, Tensor]:
        """Return this rank's shard of a parameter, and the same elements of its gathered copy."""
        return shards_of([self.unit.parameters[at]])[0].data, self.wholes[at].detach()[self.unit.shardings[at].piece]


class Pass:
    """The autograd state of one outermost call. Everything in it depends on `token`, whose backward thus runs last.

    `weight` multiplies this rank's gradients before they are averaged. `begin` is called when backward reaches it.
    """

    def __init__(self, gatherer: Gatherer, weight: float, begin: Callable[[], None], end: Callable[[], None]) -> None:
        self.gatherer, self.weight, self.begin, self.end = gatherer, weight, begin, end
        self.parameters = [each for unit in gatherer.server.units for each in unit.parameters if each.requires_grad]
        self.gathers: dict[Unit, list[Any]] = defaultdict(list)  # the autograd nodes whose backward has yet to run
        self.kept: _Resident | None = None

    def token(self, is_detached: bool = False) -> Tensor:
        """Return an empty tensor whose backward gives the parameters their gradients.

        A detached token has no such backward. It serves a recomputation, whose gradients the running backward delivers.
        """
        device = self.gatherer.team.rank.device
        if is_detached or not self.parameters:
            return torch.empty(0, device=device, requires_grad=bool(self.parameters))
        return _Deliver.apply(self, *self.parameters)


class Gatherer:
    """Gathers units of weights on demand, and keeps the last few that were used, or as many as fit in `room` bytes."""

    def __init__(self, team: Team, units: Sequence[Unit], hooks: ParameterHooks) -> None:
        self.team, self.server, self.hooks, self.room = team, Server(team, units), hooks, 0
        self.places = {id(each): Place(unit, at) for unit in units for at, each in enumerate(unit.parameters)}
        self.used: set[int] = set()  # the ids of the parameters that have got a gradient on this rank
        self._resident: OrderedDict[Unit, _Resident] = OrderedDict()
        self._written: dict[Unit, _Resident] = {}
        self._keeper: weakref.ref[Pass] | None = None

    def whole(self, place: Place, during: Pass) -> Tensor:
        if during.kept:
            self._resident.setdefault(during.kept.unit, during.kept)
            during.kept = None
        return self._fetch(place.unit).wholes[place.at]

    def _fetch(self, unit: Unit) -> _Resident:
        if unit in self._resident:
            self._resident.move_to_end(unit)
            return self._resident[unit]
        kept = 1 if self.server.is_backward else _KEPT_UNITS
        while len(self._resident) >= kept and unit.nbytes + sum(each.nbytes for each in self._resident) > self.room:
            self._release(self._resident.popitem(last=False)[1])
        with torch.inference_mode(False):
            found = self._written.pop(unit) if unit in self._written else _Resident(unit, self.server.gather(unit))
        self._resident[unit] = found
        return found

    def _release(self, resident: _Resident) -> None:
        """Drop a gathered unit. One that forward has changed is kept until `end_call`."""
        unit, wholes = resident.unit, resident.wholes
        written = [at for at in resident.written() if not self._is_own(unit, at, wholes[at])]
        if not written:
            return
        if not self.team.settings.per_rank:
            raise RuntimeError("The model's code changes a parameter in place, but it has only a gathered copy.")
        if not self.server.is_backward:
            self._written[unit] = resident
        elif not all(torch.equal(x.to(new.dtype), new) for x, new in map(resident.shard_and_piece, written)):
            with self.team.peers.propagate_errors():
                raise RuntimeError('A block changes a parameter again as it is recomputed. Pass recompute="none".')

    def _is_own(self, unit: Unit, at: int, whole: Tensor) -> bool:
        return self.team.mesh.size() == 1 and whole.data_ptr() == shards_of([unit.parameters[at]])[0].data_ptr()

    def has_written(self, module: nn.Module) -> bool:
        """Return whether this call has changed one of a module's parameters, whose shards are outdated meanwhile."""
        residents = *self._written.values(), *self._resident.values()
        changed = {id(each.unit.parameters[at]) for each in residents for at in each.written()}
        return bool(changed) and not changed.isdisjoint(map(id, module.parameters()))

    def keep_last(self, during: Pass) -> None:
        """Keep the unit that a forward used last for its backward, which starts there. Only one pass keeps a unit."""
        if earlier := self._keeper and self._keeper():
            earlier.kept = None
        last = next(reversed(self._resident.values()), None)
        if last and during in last.gathered and not last.written():
            during.kept, self._keeper = _Resident(last.unit, last.wholes), weakref.ref(during)

    def release_all(self, is_checked: bool = True) -> None:
        resident, self._resident = self._resident, OrderedDict()
        for each in resident.values() if is_checked else ():
            self._release(each)
        if not is_checked:
            self._written.clear()

    def end_call(self, point: Point | None) -> None:
        """Wait at `point` for all ranks, and copy their writes to gathered weights, which must agree, to the shards."""
        self.release_all()
        changes = [(each, at) for each in self._written.values() for at in each.written()]
        own = stable_hash(sorted((x.unit.number, at, checksum(x.wholes[at])) for x, at in changes)) if changes else 0
        highest, lowest = (point and self.server.wait(point, [own, -own])) or (own, 0)
        if highest != -lowest:
            raise RuntimeError(
                "The model's code changes a parameter in place, and not in the same way on every rank. Each rank has "
                "only a gathered copy of it."
            )
        for shard, piece in (each.shard_and_piece(at) for each, at in changes):
            # The copy may have a narrower dtype, so the elements that have not changed keep their own precision.
            shard.copy_(torch.where(shard.to(piece.dtype) == piece, shard, piece))

    def read(self, place: Place, during: Pass | None, token: Tensor | None) -> Tensor:
        """Return the whole value of a parameter, for the model's code. If `during` is None, it gets no gradient."""
        resident, unit = self._fetch(place.unit), place.unit
        if during not in resident.gathered:
            with torch.inference_mode(False):
                gathered = [whole.detach() for whole in resident.wholes]
                trained = [at for at, each in enumerate(unit.parameters) if each.requires_grad]
                if during and trained:
                    tracked = _Gather.apply(token, during, unit, trained, [gathered[at] for at in trained])
                    gathered = list((dict(enumerate(gathered)) | dict(zip(trained, tracked, strict=True))).values())
            for at, (tensor, parameter) in enumerate(zip(gathered, unit.parameters, strict=True)):
                vars(tensor).update(AttributesAndHooks(parameter).attributes)
                is_copy = tensor.data_ptr() != shards_of([parameter])[0].data_ptr()
                as_gathered(tensor, parameter, Place(unit, at) if is_copy else None)
            resident.gathered[during] = gathered
        return resident.gathered[during][place.at]

    @functools.cached_property
    def transient_nbytes(self) -> int:
        """The most that gathered weights, their gradients and the buffers of both take at once."""
        largest = sorted(self.server.units, key=lambda unit: unit.nbytes)[-1:]
        trained = [each for unit in largest for each in unit.parameters if each.requires_grad]
        return (_KEPT_UNITS + 1) * sum(unit.nbytes for unit in largest) + 2 * nbytes_of(trained)


class _Gather(torch.autograd.Function):
    """Attaches a unit's whole parameters to autograd. Its backward hands their gradients to the server."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, during: Pass, unit: Unit, trained: list[int], wholes: list[Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.during, ctx.unit, ctx.trained = during, unit, trained
        ctx.hooked = during.gatherer.hooks.among(unit.parameters)
        for hooked in ctx.hooked.values():
            hooked.own.nodes.add(ctx)
        ctx.averages = during.gatherer.team.local_loss != SUM
        during.gathers[unit].append(weakref.ref(ctx))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        during, unit = ctx.during, ctx.unit
        during.begin()
        gatherer, waiting = during.gatherer, during.gathers[unit]
        for at, gradient in zip(ctx.trained, gradients, strict=True):
            if at in ctx.hooked:
                gradient = ctx.hooked[at].take_own(ctx, unit.parameters[at], gradient)
            if gradient is not None:
                held = gatherer.server.unreduced.setdefault(unit, {})
                term = gradient.detach().to_dense().resolve_conj()
                term = term if during.weight == 1 else term * during.weight
                held[at] = term + held[at] if at in held else term
                gatherer.used.add(id(unit.parameters[at]))
        waiting[:] = [each for each in waiting if each() not in (None, ctx)]
        if not any(will_run(each()) for each in waiting):  # a tied weight is reduced once, after its last gradient
            gatherer.server.reduce(unit)
        return (None,) * 5


class _Anchor(torch.autograd.Function):
    """Returns an empty tensor that depends on the given tensors. Subclasses say what its backward does."""

    @staticmethod
    def forward(ctx: Any, during: Pass, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.during = during
        return torch.empty(0, device=during.gatherer.team.rank.device)


class _Deliver(_Anchor):
    """An anchor whose backward waits for all ranks and all reductions, and gives the parameters their gradients."""

    @staticmethod
    def forward(ctx: Any, during: Pass, *parameters: Tensor) -> Tensor:
        ctx.hooked = during.gatherer.hooks.among(parameters)
        for hooked in ctx.hooked.values():
            hooked.averaged.nodes.add(ctx)
        return _Anchor.forward(ctx, during, *parameters)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        during: Pass = ctx.during
        gatherer, parameters = during.gatherer, during.parameters
        during.begin()
        server, team = gatherer.server, gatherer.team
        for unit in reversed(server.units):
            server.reduce(unit)
        # A parameter that no rank has used gets no gradient, rather than zeros.
        flags = np.array([id(each) in gatherer.used for each in parameters])
        own = stable_hash(flags.tobytes())
        highest, lowest = server.wait(END_OF_BACKWARD, [own, -own]) or (0, 0)
        server.finish_reducing()
        used = flags if highest == -lowest else team.peers.largest(flags)
        gatherer.used.clear()
        during.end()
        adding = accumulating_leaves(ctx, range(len(parameters))) if not torch.is_grad_enabled() else {}
        gradients: list[Tensor | None] = [None] * len(parameters)
        for at, parameter in enumerate(parameters):
            shard = server.reduced.pop(id(parameter), None)
            if shard is not None and used[at]:
                gradient = _as_gradient(shard / team.mesh.size(), parameter, gatherer.places[id(parameter)])
                if at in adding and parameter.grad is not None:  # now, so that only one copy of each is held
                    parameter.grad += gradient
                else:
                    gradients[at] = gradient
        server.reduced.clear()
        for at, parameter in enumerate(parameters):
            if gradients[at] is not None and torch.is_grad_enabled():
                gradients[at] = FirstOnly.apply(gradients[at], parameter)
            if at in ctx.hooked:
                gradients[at] = ctx.hooked[at].take_averaged(ctx, parameter, gradients[at])
        spare_hooks(ctx, gradients)
        return None, *gradients


def _as_gradient(shard: Tensor, parameter: Tensor, place: Place) -> Tensor:
    return place.unit.shardings[place.at].wrap(shard) if isinstance(parameter, DTensor) else shard.contiguous()


class Boundary(_Anchor):
    """An anchor on a call's inputs. Its backward waits for all ranks before the inputs' gradients flow on."""

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[None, ...]:
        ctx.during.begin()
        ctx.during.gatherer.server.wait(Point("the gradients of a call's inputs"))
        ctx.during.end()
        spare_hooks(ctx, [None] * len(ctx.next_functions))
        return (None,) * len(ctx.needs_input_grad)


class Tie(torch.autograd.Function):
    """Makes a backward from an output reach the `anchors`, as it does on ranks whose Python took another path."""

    @staticmethod
    def forward(ctx: Any, during: Pass, output: Tensor, *anchors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.during = during
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.during.begin()
        return None, gradient, *[None] * (len(ctx.needs_input_grad) - 2)
