"""Hook the step of the user's own optimizer, so that it runs the actions of `update.py`."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoparallel.schedule.offload import link
from autoparallel.schedule.offload.update import Verb, actions_of
from compat.eager.moved import successor_of
from compat.eager.subclasses import plain_tensors_of

_IS_OFFLOADED = WeakIdKeyDictionary()  # for each trained parameter of a plan that offloads state, whether its own is
_HANDLES: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
_PARTS: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# Their steps update each parameter by itself, so that updating a few at a time gives the same numbers. That of L-BFGS
# does not, and nor does one that counts its steps in a group or takes a norm of all gradients.
_LIBRARIES = ("torch.optim.", "torchao.optim.", "torchao.prototype.low_bit_optim.")


def keep_state_on_host(parameters: Sequence[tuple[Tensor, bool]]) -> None:
    """Have any optimizer of these parameters keep the state of those that are marked True on the host."""
    if any(is_offloaded or parameter in _IS_OFFLOADED for parameter, is_offloaded in parameters):
        _watch_optimizers()
        for parameter, is_offloaded in parameters:
            _IS_OFFLOADED[parameter] = is_offloaded


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_hook_last)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _is_offloaded(parameter: Tensor) -> bool:
    return _IS_OFFLOADED.get(successor_of(parameter), False)


def _hook_last(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Put `_step_in_groups` after the optimizer's own hooks, which may change the gradients."""
    if handle := _HANDLES.pop(optimizer, None):
        handle.remove()
    if optimizer in _PARTS or not any(successor_of(each) in _IS_OFFLOADED for each in _parameters(optimizer)):
        return
    if type(optimizer).step.__module__.startswith(_LIBRARIES) and not isinstance(optimizer, torch.optim.LBFGS):
        _HANDLES[optimizer] = optimizer.register_step_pre_hook(_step_in_groups)
    else:
        warnings.warn(
            f"The plan keeps the optimizer's state on the host, but {type(optimizer).__name__} is not known to update "
            "each parameter by itself. So its state stays on the device, which may run out of memory. Use an optimizer "
            'of torch or torchao, or plan with offload="none".',
            stacklevel=3,
        )


def _step_in_groups(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Update all parameters, and return arguments with which the step that follows has nothing left to do."""
    closure, loss = args[1] if args[1:] else kwargs.get("closure"), None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    parameters = [each for each in _parameters(optimizer) if each.grad is not None]
    step = getattr(type(optimizer).step, "__wrapped__")  # noqa: B009  (without the hooks)
    moving: dict[tuple[int, ...], _State] = {}
    try:
        sizes = [each.numel() * each.element_size() for each in parameters]
        for verb, group in actions_of(sizes, list(map(_is_offloaded, parameters))):
            if verb == Verb.FETCH:
                moving[group] = _State(optimizer, [parameters[at] for at in group])
            elif verb == Verb.STEP:
                step(_part_of(optimizer, moving[group].parameters))
            elif verb == Verb.STORE:
                moving[group].store()
            else:
                (moving[group] if verb == Verb.AWAIT_FETCH else moving.pop(group)).finish()
    finally:
        for each in moving.values():
            each.finish()
    return (_part_of(optimizer, ()),), {} if closure is None else {"closure": lambda: loss}


def _part_of(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Optimizer:
    """Return an optimizer of some of the parameters, which shares its state and its settings with the whole one."""
    part, own = object.__new__(type(optimizer)), set(map(id, parameters))
    vars(part).update(vars(optimizer))
    groups = (group | {"params": [x for x in group["params"] if id(x) in own]} for group in optimizer.param_groups)
    part.param_groups = [group for group in groups if group["params"]]
    _PARTS.add(part)
    return part


class _State:
    """The state of a few parameters, on its way to the device from when this is made, and then back.

    Its tensors keep their identity, and only their memory is exchanged.
    """

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._optimizer, self.parameters = optimizer, parameters
        self._link = link.link_of(parameters[0].device)
        away = [each for each in self._tensors(parameters) if self._link.is_mapped(each)]
        self._homes = {id(each): (each, each.data) for each in away}
        self._start([(each, torch.empty_like(each)) for each in away], outward=False)

    def _tensors(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        values = (value for each in parameters for value in self._optimizer.state.get(each, {}).values())
        plain = (each for value in values if isinstance(value, Tensor) for each in plain_tensors_of(value))
        return list(
            {id(x): x for x in plain if x.ndim and x.device == self._link.device and x.is_contiguous()}.values()
        )

    def _start(self, moves: list[tuple[Tensor, Tensor]], outward: bool) -> None:
        self._moves, self._copying = moves, self._link.start([(new, old.data) for old, new in moves], outward)

    def store(self) -> None:
        def home_of(tensor: Tensor) -> Tensor:
            return (
                self._homes[id(tensor)][1]
                if id(tensor) in self._homes
                else self._link.mapped(tensor.shape, tensor.dtype)
            )

        self._start([(each, home_of(each)) for each in self._tensors(filter(_is_offloaded, self.parameters))], True)

    def finish(self) -> None:
        self._copying.wait()
        for tensor, memory in self._moves:
            tensor.data = memory
        self._moves = []
