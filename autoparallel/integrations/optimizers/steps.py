"""Step into `optimizer.step()` for the optimizers that need it, by a hook that torch calls for every optimizer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autoparallel.integrations.optimizers import adafactor, bnb, torchao_adam
from autoparallel.integrations.optimizers.packed import tensors_of_state
from compat.dtensor import ExactDTensor, step_muon
from compat.eager.moved import successor_of


class _Known(NamedTuple):
    run: Callable[[Any], None]
    replaces_step: bool  # otherwise it prepares the state, and the stock step follows


# By the package and the name of the function that is the optimizer's step.
_KNOWN = {
    ("torch", "Muon.step"): _Known(step_muon, True),
    ("torch", "Adafactor.step"): _Known(adafactor.shard_torch_factors, False),
    ("transformers", "Adafactor.step"): _Known(adafactor.shard_transformers_factors, False),
    ("torchao", "_AdamBase.step"): _Known(torchao_adam.step, True),
    ("bitsandbytes", "Optimizer8bit.step"): _Known(bnb.step, True),
}
# These hand their kernels pointers or local tensors, so a step that is not known cannot be trusted on DTensors.
_UNSAFE = ("bitsandbytes", "torchao")


@functools.cache
def watch_optimizers() -> None:
    """Register the hook, once. It leaves alone every optimizer that holds no tensor of a parallel module."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _package(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _is_sharded(optimizer: Optimizer) -> bool:
    parameters = (successor_of(each) for group in optimizer.param_groups for each in group["params"])
    states = (each for state in optimizer.state.values() for each in tensors_of_state(state))
    return any(isinstance(each, ExactDTensor) for tensors in (parameters, states) for each in tensors)


def _work_for(optimizer: Optimizer) -> _Known | None:
    """Return what we do in an optimizer's step, or None if its own step is all that it needs."""
    cls = type(optimizer)
    step = inspect.unwrap(cls.step)
    known = _KNOWN.get((_package(step), getattr(step, "__qualname__", "")))
    library = next((name for name in map(_package, cls.__mro__) if name in _UNSAFE), None)
    if not (known or library) or not _is_sharded(optimizer):
        return None
    if known is None:
        raise NotImplementedError(
            f"{cls.__name__} has a step of its own, which is not known to be right on sharded parameters. Use "
            f"AdamW8bit of {library} itself, or an optimizer that is written in torch's ops."
        )
    return known


class _Closure(NamedTuple):
    """A closure that calls the user's and then does our work, which thus follows all hooks that precede the step."""

    given: Callable[[], Any] | None
    work: Callable[[], None]

    def __call__(self) -> Any:
        loss = None if self.given is None else self.given()
        torch.compiler.disable(torch.no_grad()(self.work))()
        return loss


def _arguments(optimizer: Optimizer, known: _Known, closure: Callable[[], Any] | None) -> tuple[Optimizer, _Closure]:
    """Return the arguments of the stock step. One that is replaced gets a copy of the optimizer with no parameters."""
    stepped = optimizer
    if known.replaces_step:
        stepped = object.__new__(type(optimizer))
        vars(stepped).update(vars(optimizer), param_groups=[])
    return stepped, _Closure(closure, lambda: known.run(optimizer))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if known := _work_for(optimizer):
        closure = inspect.signature(type(optimizer).step).bind(*args, **kwargs).arguments.get("closure")
        return _arguments(optimizer, known, closure), {}
    return None


def users_closure(closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
    """Return the closure that the user passed. It is for a later hook that takes the step itself, by `step_alone`."""
    return closure.given if isinstance(closure, _Closure) else closure


def step_alone(optimizer: Optimizer) -> None:
    """Take an optimizer's step without its hooks."""
    known, hooked = _work_for(optimizer), type(optimizer).step
    step: Any = getattr(hooked, "__wrapped__", hooked)
    step(*(_arguments(optimizer, known, None) if known else (optimizer,)))
