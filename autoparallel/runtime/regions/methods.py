"""The methods that a model gains, or that change, when it is parallelized in place."""

from __future__ import annotations

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from autoparallel.integrations.weights.adapters import merging
from autoparallel.integrations.weights.conversions import is_from
from autoparallel.integrations.weights.pretrained import SavePretrained, intercept_save_pretrained
from compat.compile.pieces import compiler_for
from compat.patching import setting

if TYPE_CHECKING:
    from autoparallel.runtime.regions.model import InPlace

ATTRIBUTE = "_autoparallel"  # the attribute of the model that holds its runtime


class _Method:
    """Replaces a method on one module. `how(self, *args, **kwargs)` runs it, and `own` is the original method."""

    def __init__(self, how: Callable[..., Any], runtime: InPlace, module: nn.Module, name: str, patched: Any) -> None:
        self.how, self.runtime, self.module, self.__name__, self.patched = how, runtime, module, name, patched

    @property
    def own(self) -> Callable[..., Any]:
        return self.patched or types.MethodType(getattr(type(self.module), self.__name__), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.runtime.start()
        return self.how(self, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Method:
        runtime, module, patched = copy.deepcopy((self.runtime, self.module, self.patched), memo)
        return _Method(self.how, runtime, module, self.__name__, patched)


def _generate(method: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run `generate` as Python. The ranks may stop at different times, and each weight is gathered once if it fits."""
    return method.runtime.call(method.module, method.own, args, kwargs, method=method.__name__, loops=True)


def _merge(method: _Method, /, *args: Any, **kwargs: Any) -> Any:
    with merging(method.runtime.state):
        return method.own(*args, **kwargs)


def _init_weights(method: _Method, /, *args: Any, **kwargs: Any) -> None:
    with without_methods(method.module):
        method.runtime.initialiser.init_weights(args, kwargs)


def _to_empty(method: _Method, /, *, device: Any = None, recurse: bool = True) -> nn.Module:
    method.runtime.state.to_empty(device, recurse)
    return method.module


@contextlib.contextmanager
def _no_sync(method: _Method) -> Iterator[None]:
    """Skip the broadcast of buffers in this block, as DDP does. Every backward still reduces, as under FSDP2."""
    with setting(method.runtime, "skips_sync", True):
        yield


def _compile(method: _Method, /, **options: Any) -> None:
    """Have the regions compiled. The Python around them stays as it is."""
    method.runtime.compiler = compiler_for(**options)


def remove_methods(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Give the model its own methods back, and return what was removed as (attribute dict, name, value) triples."""
    before = [(vars(module), name, value) for module in model.modules() for name, value in vars(module).items()]
    ours = [each for each in before if isinstance(each[2], _Method | SavePretrained) or each[1] == ATTRIBUTE]
    for table, name, value in ours:
        del table[name]
        table.update({name: value.patched} if name != ATTRIBUTE and value.patched else {})
    return ours


@contextlib.contextmanager
def without_methods(model: nn.Module) -> Iterator[None]:
    """Remove our methods for the length of the block, so that a copy of the model is a plain model."""
    removed = remove_methods(model)
    try:
        yield
    finally:
        for table, name, value in removed:
            table[name] = value


def install_methods(model: nn.Module, runtime: InPlace) -> None:
    def install(module: nn.Module, name: str, how: Callable[..., Any], is_new: bool = False) -> None:
        patched = vars(module).get(name)
        has_method = patched or isinstance(getattr(type(module), name, None), types.FunctionType)
        if (has_method or is_new) and not (isinstance(patched, _Method) and patched.runtime is runtime):
            patched = patched.patched if isinstance(patched, _Method) else patched
            vars(module)[name] = _Method(how, runtime, module, name, patched)

    for module in model.modules():
        install(module, "generate", _generate)
    intercept_save_pretrained(runtime.state, includes_root=True)
    if is_from("peft", "PeftModel", type(model)):
        for name in ("merge_adapter", "unmerge_adapter", "merge_and_unload", "unload"):
            install(model, name, _merge)
    install(model, "compile", _compile)
    install(model, "to_empty", _to_empty)
    install(model, "init_weights", _init_weights, is_new=True)
    install(model, "no_sync", _no_sync, is_new=True)
