"""Redirect to a model's copy those references to the original model that cannot be rebound.

A global, or an object that both models share, is the same for the copy's code as for the original's. So while the
copy's code runs, each of the original's modules takes on the attributes of its counterpart.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from compat.python.references import find_reachable

_ATTRIBUTE = "_autoparallel_redirection"


class _Redirection:
    """Pairs each original module with its copy.

    `tensors` holds, by id, the names of the original's tensors that the copy's code reaches directly.
    """

    def __init__(self, pairs: list[tuple[nn.Module, nn.Module]], tensors: dict[int, str]) -> None:
        self.pairs, self.tensors = pairs, tensors

    def __deepcopy__(self, memo: dict[int, Any]) -> _Redirection:
        memo[id(self)] = other = _Redirection([], self.tensors)
        other.pairs += [(original, copy.deepcopy(replica, memo)) for original, replica in self.pairs]
        return other

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = [(original, vars(original), type(original)) for original, _ in self.pairs]
        try:
            for original, replica in self.pairs:
                _become(original, vars(replica), type(replica))
            with _Refusing(self.tensors) if self.tensors else contextlib.nullcontext():
                yield
        finally:
            for each in before:
                _become(*each)


def _become(module: nn.Module, attributes: dict[str, Any], cls: type) -> None:
    object.__setattr__(module, "__dict__", attributes)
    if type(module) is not cls:
        object.__setattr__(module, "__class__", cls)


class _Refusing(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in () if getattr(func, "__name__", "") == "__get__" else tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and id(leaf) in self._names:
                raise foreign_tensor(self._names[id(leaf)])
        return func(*args, **(kwargs or {}))


def foreign_tensor(name: str) -> ValueError:
    return ValueError(
        f"The parallel module's code reaches {name} of the original model through a global or another object, and "
        "would use the original's values. Read it from its module, as `self.weight` does."
    )


def redirect_to_copy(model: nn.Module, replica: nn.Module) -> None:
    """Make the copy's code find the copy wherever it can still reach the original model."""
    modules = dict(model.named_modules())
    tensors = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    originals = tensors.keys() | {id(module) for module in modules.values()}

    def reached_from(start: Any) -> set[int]:
        return {id(each) for each in find_reachable(start, lambda value: id(value) in originals)}

    if not (reached := reached_from(replica)):
        return
    pairs = [(module, replica.get_submodule(path)) for path, module in modules.items()]
    redirection = _Redirection(pairs, {key: tensors[key] for key in reached if key in tensors})
    for _, module in pairs:
        attributes = vars(module)
        # Forward only runs inside `redirected`, but anyone may call the other methods that were set on an instance.
        for name, value in list(attributes.items()):
            is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
            if is_function and name != "forward" and reached_from(value) - tensors.keys():
                wrapper = functools.partial(_call, redirection, value)
                attributes[name] = functools.update_wrapper(wrapper, value, updated=())
        attributes[_ATTRIBUTE] = redirection


def _call(redirection: _Redirection, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with redirection.applied():
        return function(*args, **kwargs)


def redirected(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return the context to run a module's code in. It does nothing unless `redirect_to_copy` found a need."""
    redirection = vars(module).get(_ATTRIBUTE)
    return redirection.applied() if redirection else contextlib.nullcontext()
