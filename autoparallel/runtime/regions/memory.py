"""Share one device's memory among the models of a process, their regions, and their Python."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.runtime.python.saved import Activations
from autoparallel.runtime.python.units import nbytes_of
from autoparallel.search.settings import Settings
from compat.distributed.dtensors import shards_of
from compat.trees import tensors_in

_ROOMS: weakref.WeakSet[Room] = weakref.WeakSet()
_BLOCK_PER_INPUT = 40  # until one is measured, a transformer block is taken to save this many times its input
_IN_BACKWARD = 3  # during its backward, the last part holds its activations and about twice as much in gradients
_FROZEN_SHARE = 1 / 4  # a frozen model is expected to need this fraction of what one that trains does


def state_nbytes(parameters: Iterable[Tensor], settings: Settings) -> int:
    """Return this rank's bytes of some parameters, their gradients and their optimizer's state."""
    parameters = list(parameters)
    states = sum(map(OPTIMIZERS[settings.optimizer].state_nbytes, trained_shards(parameters)))
    return nbytes_of(shards_of(parameters)) + _trained_nbytes(parameters) + states


def trained_shards(parameters: Iterable[Tensor]) -> list[Shard]:
    trained = [each for each in parameters if each.requires_grad]
    pairs = zip(trained, shards_of(trained), strict=True)
    return [Shard(tuple(each.shape), tuple(local.shape), each.itemsize) for each, local in pairs]


def _trained_nbytes(parameters: Iterable[Tensor]) -> int:
    return nbytes_of(shards_of(each for each in parameters if each.requires_grad))


def tensors_of_models(new: nn.Module) -> list[Tensor]:
    """Return the local tensors of a new model and of those already parallelized, which the budget counts by itself."""
    if _ROOMS:
        gc.collect()  # a model and its runtime refer to each other, so one that was dropped may still hold memory
    models = [new, *(room.model for room in _ROOMS)]
    return shards_of(tensor for model in models for tensor in (*model.parameters(), *model.buffers()))


class Room:
    """One model's view of the device's memory. `budget` bounds all live tensors, those of other models included."""

    def __init__(self, model: nn.Module, settings: Settings, budget: int, activations: Activations) -> None:
        self.model, self._settings, self.budget, self._activations = model, settings, budget, activations
        self.own_nbytes = self.transient_nbytes = 0
        self.accumulates = False  # whether a call has come while gradients were held
        self.has_stepped = False  # whether a backward has run, after which every model of the step has been called
        self._needs: dict[bool, int] = {}  # what the latest calls took beyond the state, with gradients and without
        self._block_nbytes: dict[type, float] = {}  # what a block of each class saves, for a byte of its input
        self._tail_nbytes: int | None = None  # what the last call saved after its last block or region
        self._at_last_part, self._largest_block, self._share = 0, 0, 1.0
        _ROOMS.add(self)

    def close(self) -> None:
        _ROOMS.discard(self)

    def count(self, parameters: Sequence[Tensor], transient_nbytes: int) -> None:
        self.own_nbytes = state_nbytes(parameters, self._settings) + nbytes_of(self.model.buffers())
        self.transient_nbytes = transient_nbytes
        self._share = 1 if any(each.requires_grad for each in parameters) else _FROZEN_SHARE

    @property
    def free_nbytes(self) -> int:
        """The bytes left after all models' state, this model's activations, and what the other models' calls take."""
        rooms = list(_ROOMS)
        pool = self.budget - sum(room.own_nbytes for room in rooms)
        free = pool - self._activations.nbytes
        for other in (room for room in rooms if room is not self):
            # A call that has yet to come is planned for what is left, so it need not be left more than a fair share.
            fair = int(pool * other._share / sum(room._share for room in rooms))
            need = max(other._needs.values(), default=0 if self.has_stepped else fair)
            free -= max(other._activations.nbytes, min(need, pool // len(rooms)))
        return free

    def _reserve(self) -> int:
        """Return the bytes to leave for the rest of a call that runs Python.

        It is a guess until one such call has run.
        """
        later = self.free_nbytes // 4 if self._tail_nbytes is None else _IN_BACKWARD * self._tail_nbytes
        return self.transient_nbytes + later

    def for_region(self, parameters: Sequence[Tensor], is_whole: bool, later_share: float) -> int:
        """Return a region's budget. `later_share` is the fraction of the weights that may still run after it."""
        free = self.free_nbytes if is_whole else int((self.free_nbytes - self._reserve()) * (1 - later_share))
        # A backward makes all of its gradients before they are added to those that accumulation keeps.
        return state_nbytes(parameters, self._settings) + free - _trained_nbytes(parameters) * self.accumulates

    def can_keep(self, block: nn.Module, arguments: object) -> bool:
        """Return whether there is room for a block's activations, and still for recomputing a later one."""
        nbytes = self._block_nbytes.get(type(block), _BLOCK_PER_INPUT) * _input_nbytes(arguments)
        self._largest_block = max(self._largest_block, int(nbytes))
        return (1 + _IN_BACKWARD) * nbytes <= self.free_nbytes - self._reserve()

    def note_block(self, block: nn.Module, arguments: object, saved_nbytes: int) -> None:
        self._block_nbytes[type(block)] = saved_nbytes / max(_input_nbytes(arguments), 1)

    def note_part(self) -> None:
        self._at_last_part = self._activations.nbytes

    def note_python(self, trains: bool) -> None:
        """Note the end of a call that ran as Python."""
        if trains:
            self._tail_nbytes = max(self._activations.nbytes - self._at_last_part, self._tail_nbytes or 0)
        last, self._largest_block = max(self._tail_nbytes or 0, self._largest_block), 0
        self._needs[trains] = self._activations.nbytes + self.transient_nbytes + _IN_BACKWARD * last

    def note_graph(self, trains: bool, peak_nbytes: int) -> None:
        """Note the predicted peak of a call that ran as one graph."""
        self._needs[trains] = max(peak_nbytes - self.own_nbytes, 0)


def _input_nbytes(arguments: object) -> int:
    return max((nbytes_of([each]) for each in tensors_in(arguments) if each.is_floating_point()), default=0)
