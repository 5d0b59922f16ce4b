"""Hook the step of the user's own optimizer, so that it runs the actions of `schedule/offload/update.py`."""

from __future__ import annotations

import functools
import gc
import itertools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoparallel.integrations.optimizers.packed import map_state
from autoparallel.integrations.optimizers.steps import step_alone, users_closure
from autoparallel.schedule.offload import link
from autoparallel.schedule.offload.update import Verb, actions_of
from compat.distributed.dtensors import shards_of
from compat.eager.moved import successor_of

_IS_OFFLOADED = WeakIdKeyDictionary()  # for each trained parameter of a plan that offloads, whether its state is
_HANDLES: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
_PARTS: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# Their steps update each parameter by itself, so that updating a few at a time gives the same numbers. That of L-BFGS
# does not, and nor does one that counts its steps in a group or takes a norm of all gradients.
_LIBRARIES = ("torch.optim.", "torchao.", "bitsandbytes.", "transformers.optimization")
_TABLES = "qmap"  # the names of an 8-bit optimizer's tables start so. All its parameters share them.


def keep_state_on_host(parameters: Sequence[tuple[Tensor, bool]]) -> None:
    """Have any optimizer of these parameters keep the state of those that are marked True on the host.

    State that exists already, from a checkpoint or under an earlier plan, goes to its place at once.
    """
    if all(_IS_OFFLOADED.get(parameter) == is_offloaded for parameter, is_offloaded in parameters):
        return
    _watch_optimizers()
    for parameter, is_offloaded in parameters:
        _IS_OFFLOADED[parameter] = is_offloaded
    # Nothing leads from a parameter to its optimizer, which may not have taken a step yet.
    optimizers = {*_HANDLES, *(each for each in gc.get_objects() if issubclass(type(each), Optimizer))}
    for outward, optimizer in itertools.product((True, False), filter(_steps_each_alone, optimizers)):
        keys = (each for each in getattr(optimizer, "state", ()) if isinstance(each, Tensor))
        for shard in _state_of(optimizer, [x for x in keys if _IS_OFFLOADED.get(successor_of(x)) == outward]):
            link.link_of(shard.device).move(shard, outward)


def _steps_each_alone(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith(_LIBRARIES) and not isinstance(optimizer, torch.optim.LBFGS)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_hook_last))


def _held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _is_offloaded(parameter: Tensor) -> bool:
    return _IS_OFFLOADED.get(successor_of(parameter), False)


def _hook_last(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Put `_step_in_groups` after the optimizer's own hooks, which may change the gradients."""
    if handle := _HANDLES.pop(optimizer, None):
        handle.remove()
    if optimizer in _PARTS or not any(map(_is_offloaded, _held_by(optimizer))):
        return
    if _steps_each_alone(optimizer):
        _HANDLES[optimizer] = optimizer.register_step_pre_hook(torch.compiler.disable(_step_in_groups))
    else:
        warnings.warn(
            f"The plan keeps the optimizer's state on the host, but {type(optimizer).__name__} is not known to update "
            "each parameter by itself. So its state stays on the device, which may run out of memory. Use an optimizer "
            'of torch, torchao or bitsandbytes, or plan with offload="none".',
            stacklevel=3,
        )


def _step_in_groups(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Update all parameters, and return arguments with which the step that follows has nothing left to do."""
    closure, loss = users_closure(args[1] if args[1:] else kwargs.get("closure")), None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    parameters = [each for each in _held_by(optimizer) if each.grad is not None]
    moving: dict[tuple[int, ...], _State] = {}
    try:
        sizes = [each.numel() * each.element_size() for each in parameters]
        for verb, group in actions_of(sizes, list(map(_is_offloaded, parameters))):
            if verb == Verb.FETCH:
                moving[group] = _State(optimizer, [parameters[at] for at in group])
            elif verb == Verb.STEP:
                step_alone(_part_of(optimizer, moving[group].parameters))
            elif verb == Verb.STORE:
                moving[group].store()
            else:
                (moving[group] if verb == Verb.AWAIT_FETCH else moving.pop(group)).finish()
    finally:
        for each in moving.values():
            each.finish()
    return (_part_of(optimizer, ()),), {} if closure is None else {"closure": lambda: loss}


def _part_of(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Optimizer:
    """Return an optimizer of some of the parameters, which shares its state and its settings with the whole one.

    A tensor with no gradient takes the others' places, since bitsandbytes finds a parameter's settings by its position.
    """
    part, own, blank = object.__new__(type(optimizer)), set(map(id, parameters)), torch.empty(0, 0, device="cpu")
    groups = [g | {"params": [x if id(x) in own else blank for x in g["params"]]} for g in optimizer.param_groups]
    vars(part).update(vars(optimizer), param_groups=groups if parameters else [])
    _PARTS.add(part)
    return part


def _state_of(optimizer: Optimizer, parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return this rank's plain tensors in the parameters' state, apart from counters and shared tables."""
    found: dict[int, Tensor] = {}

    def note(device: torch.device, name: str, tensor: Tensor) -> Tensor:
        (shard,) = shards_of([tensor])
        if shard.ndim and shard.device == device and shard.is_contiguous() and not str(name).startswith(_TABLES):
            found[id(shard)] = shard
        return tensor

    for parameter in parameters:
        map_state(functools.partial(note, parameter.device), optimizer.state.get(parameter, {}))
    return list(found.values())


class _State:
    """The state of a few parameters, on its way to the device from when this is made, and then back.

    Its tensors keep their identity, and only their memory is exchanged.
    """

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._optimizer, self.parameters = optimizer, parameters
        self._link = link.link_of(parameters[0].device)
        away = [each for each in _state_of(optimizer, parameters) if self._link.is_mapped(each)]
        self._homes = {id(each): (each, each.data) for each in away}
        self._start([(each, torch.empty_like(each)) for each in away], outward=False)

    def _start(self, moves: list[tuple[Tensor, Tensor]], outward: bool) -> None:
        self._moves, self._copying = moves, self._link.start([(new, old.data) for old, new in moves], outward)

    def store(self) -> None:
        def home_of(tensor: Tensor) -> Tensor:
            _, home = self._homes.get(id(tensor), (None, None))
            return self._link.mapped(tensor.shape, tensor.dtype) if home is None else home

        leaving = _state_of(self._optimizer, filter(_is_offloaded, self.parameters))
        self._start([(each, home_of(each)) for each in leaving], outward=True)

    def finish(self) -> None:
        self._copying.wait()
        for tensor, memory in self._moves:
            tensor.data = memory
        self._moves = []
