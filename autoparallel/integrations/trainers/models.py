"""The models of one trainer, which are sharded while it works and may be whole in between."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from autoparallel.in_place import parallelize
from autoparallel.integrations.trainers.optimizers import point_at
from autoparallel.integrations.trainers.trl_losses import reading_labelled_positions
from autoparallel.options import OF_WHOLE_MODEL
from autoparallel.runtime.module import ParallelModule
from autoparallel.runtime.python.units import nbytes_of
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.regions.model import InPlace, in_place_of
from autoparallel.runtime.regions.summary import keep_plan
from autoparallel.torchrun import join
from compat.eager.modules import uncompiled
from compat.eager.moved import successor_of

OPTIONS = frozenset(inspect.signature(parallelize).parameters) - {"model"}
# These options describe the main model. A reference model or a teacher gets the others.
_OF_ONE_MODEL = {"weights", "plan", "pins", "sample_inputs", "fullgraph", *OF_WHOLE_MODEL}
_WHOLE_SHARE = 0.5  # whole models are kept on a GPU if they take at most this fraction of its memory


def take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove `parallelize`'s keywords from those of a constructor, and return them."""
    return {name: kwargs.pop(name) for name in OPTIONS.intersection(kwargs)}


def require_options(names: Iterable[str]) -> None:
    if unknown := set(names) - OPTIONS:
        raise TypeError(f"parallelize has no keyword {min(unknown)!r}. It has {', '.join(sorted(OPTIONS))}.")


def is_on_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in model.parameters())


def fits_whole(models: Iterable[nn.Module], device: torch.device) -> bool:
    """Return whether unsharded models would leave plenty of room on a device."""
    nbytes = sum(nbytes_of(each.parameters()) for each in models)
    return device.type != "cuda" or nbytes <= _WHOLE_SHARE * torch.cuda.get_device_properties(device).total_memory


class Models:
    """Shards a trainer's models on one mesh, and makes them whole again. Every rank calls the same methods.

    `optimizers` returns the optimizers that must be pointed at the models' new parameters.
    """

    def __init__(
        self, device: torch.device, options: Mapping[str, Any], optimizers: Callable[[], Iterable[Optimizer]] = tuple
    ) -> None:
        self._device, self._options, self._optimizers = device, dict(options), optimizers
        # These two hold the models weakly, so that one which the script drops frees its memory.
        self._main: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # at most one
        self._others: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()  # in order
        self._to_gather: list[nn.Module] = []  # those that were whole, and will be so again
        self._has_main = self._stays = False
        self._mesh: DeviceMesh | None = None
        self._depth, self._is_sharding, self._patches = 0, False, contextlib.ExitStack()

    def set_default(self, name: str, value: Any) -> None:
        """Set one of `parallelize`'s keywords, unless the user has."""
        self._options.setdefault(name, value)

    @functools.cached_property
    def peers(self) -> Peers:
        """The peers of all ranks of the job, whether or not a model is sharded."""
        join(wants_gpu=self._device.type != "cpu")
        return Peers(init_device_mesh(self._device.type, (dist.get_world_size(),)))

    @property
    def _all(self) -> list[nn.Module]:
        return [*self._main, *self._others]

    def adopt(self, model: nn.Module, is_main: bool | None = None) -> None:
        """Put a model on the device: whole if there is room, or else sharded. By default the first is the main one."""
        model = uncompiled(model)
        if isinstance(model, ParallelModule):
            raise ValueError("This trainer shards the model itself. Give it the original, or one from parallelize.")
        if is_main or (is_main is None and not self._has_main):
            self._main, self._has_main = weakref.WeakSet([model]), True
        elif any(model in each.modules() for each in self._all):
            return
        else:
            self._others[model] = None
        if self._is_sharding or self._loads(model) or not fits_whole(self._all, self._device):
            self._shard(model)
        elif not (in_place_of(model) or is_on_meta(model)):
            model.to(self._device)

    def _loads(self, model: nn.Module) -> bool:
        return model in self._main and self._options.get("weights") is not None

    def _shard(self, model: nn.Module) -> InPlace:
        if runtime := in_place_of(model):
            self._mesh = self._mesh or runtime.team.mesh
            return runtime
        options = {name: x for name, x in self._options.items() if model in self._main or name not in _OF_ONE_MODEL}
        if self._mesh:  # so that the models' tensors can be combined
            options |= {"mesh": self._mesh, "mesh_shape": None}
        was_whole = not (self._loads(model) or is_on_meta(model))
        self.peers.agree()  # it joins the process group on the trainer's kind of device
        runtime = in_place_of(parallelize(model, **options))
        assert runtime is not None
        self._mesh = runtime.team.mesh
        self._to_gather += [model] * (was_whole and not self._stays)
        self._point_optimizers(successor_of)
        return runtime

    def _point_optimizers(self, replacement: Callable[[Tensor], Tensor]) -> None:
        for optimizer in self._optimizers():
            point_at(optimizer, replacement)

    def shard(self, stays: bool = False) -> InPlace:
        """Shard all models, and any that are adopted before `restore`, and return the runtime of the main one.

        With `stays`, outside a `working` block, they are never restored.
        """
        self._is_sharding = True
        if stays and not self._depth:
            self._stays, self._to_gather = True, []
        runtimes = [self._shard(each) for each in self._all]
        for each in self._all:
            self._patches.enter_context(reading_labelled_positions(each))
        return runtimes[0]

    def restore(self, device: torch.device | None = None) -> None:
        """Make whole again the models that were whole before: by default on the trainer's device, if there is room."""
        device = device or (self._device if fits_whole(self._all, self._device) else torch.device("cpu"))
        self._patches.close()
        while self._to_gather:
            if runtime := in_place_of(self._to_gather.pop()):
                keep_plan(runtime)
                self._point_optimizers(functools.partial(_replaced, runtime.stop(device)))
        self._is_sharding, self._mesh = self._stays, None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Restore the models when the outermost block of this kind ends.

        If it raises they stay sharded, since the other ranks may not be there to gather them.
        """
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if not self._depth:
            self.restore()


def _replaced(by_id: Mapping[int, Tensor], tensor: Tensor) -> Tensor:
    return by_id.get(id(tensor), tensor)
