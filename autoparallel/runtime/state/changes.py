"""Find what `init_weights` changes in its copy of the model besides values, and repeat that on the parallel module."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.values import fingerprint, pickled, unpickled
from compat.eager.autograd import AttributesAndHooks
from compat.eager.modules import plain_attributes

_UNPICKLABLE = (pickle.PickleError, TypeError, AttributeError, RuntimeError, ValueError)
_ADVICE = "Do that in the constructor, or before the model is parallelized."
_HOOKS = "gradient hooks"
# transformers marks what it has initialised, and would skip it in a later call.
INITIALISED = "_is_hf_initialized"


def _parts(model: nn.Module) -> dict[str, Any]:
    """Return the model, its submodules, its parameters and its buffers, under all their names."""
    kinds = (model.named_modules, model.named_parameters, model.named_buffers)
    return {name: part for named in kinds for name, part in named(remove_duplicate=False)}


def _kind(part: Any) -> str:
    if isinstance(part, Tensor):
        return "parameter" if isinstance(part, nn.Parameter) else "buffer"
    return type(part).__name__


def _attributes(part: Any) -> dict[str, Any]:
    if isinstance(part, nn.Module):
        found = plain_attributes(part)
    else:
        extras = AttributesAndHooks(part)
        hooks = [*(extras.hooks or {}).values(), *(extras.later_hooks or {}).values()]
        found = extras.attributes | {"requires_grad": part.requires_grad, _HOOKS: hooks}
    return {name: value for name, value in found.items() if name != INITIALISED}


class Changes:
    """Finds what `init_weights` changes in a copy of the model.

    `is_paged` returns whether a tensor shares a parameter's memory, which may have been freed.
    """

    def __init__(self, model: nn.Module, state: State, is_paged: Callable[[Tensor], bool]) -> None:
        self._model, self._is_paged = model, is_paged
        self._first_names = {name: entry.name for entry in state.entries for name in entry.names}
        self._kinds = {name: _kind(part) for name, part in _parts(model).items()}
        self._before = self._fingerprints(_parts(model))

    def _names(self, parts: Mapping[str, Any]) -> dict[int, str]:
        return {id(part): self._first_names.get(name, name) for name, part in reversed(list(parts.items()))}

    def _is_local(self, value: Any) -> bool:
        """Return whether a value has a meaning only on this rank, or only in the copy."""
        if isinstance(value, Tensor):
            return isinstance(value, DTensor) or self._is_paged(value)
        return callable(value) and not isinstance(value, type)

    def _fingerprints(self, parts: Mapping[str, Any]) -> dict[tuple[str, str], str]:
        names, known, found = self._names(parts), dict[int, tuple[Any, str]](), {}

        def name_of(each: Any) -> str | None:
            return names.get(id(each), str(id(each)) if self._is_local(each) else None)

        for owner, part in parts.items():
            for key, value in _attributes(part).items():
                if id(value) not in known:
                    known[id(value)] = value, str(id(value))
                    with contextlib.suppress(*_UNPICKLABLE):
                        known[id(value)] = value, fingerprint(value, name_of)
                found[owner, key] = known[id(value)][1]
        return found

    def record(self) -> bytes:
        """Return the changed attributes for `repeat`. Raise for a change that cannot be repeated."""
        parts = _parts(self._model)
        kinds = {name: _kind(part) for name, part in parts.items()}
        for name in (name for name in self._kinds | kinds if self._kinds.get(name) != kinds.get(name)):
            before, after = self._kinds.get(name), kinds.get(name)
            what = f"replaces the {before} {name} by a {after}" if after else f"removes the {before} {name}"
            raise ValueError(f"init_weights {what if before else f'adds the {after} {name}'}. {_ADVICE}")
        now, names = self._fingerprints(parts), self._names(parts)

        def reference_to(each: Any) -> Any:
            if id(each) in names:
                return names[id(each)]
            if self._is_local(each) and not isinstance(each, FunctionType | BuiltinFunctionType):  # those go by name
                raise TypeError(f"it holds a {type(each).__name__}")
            if not isinstance(each, Tensor):
                return None
            is_on_accelerator = not (each.is_cpu or each.is_meta)
            return pickle.dumps(each.cpu() if is_on_accelerator else each), is_on_accelerator

        changed = {at: _attributes(parts[at[0]])[at[1]] for at in now if now[at] != self._before.get(at)}
        for (owner, key), value in changed.items():
            if key == _HOOKS:
                raise ValueError(f"init_weights changes {key} of {owner}. {_ADVICE}")
            try:
                pickled(value, reference_to)
            except _UNPICKLABLE as error:
                raise ValueError(
                    f"init_weights changes {key} of {owner or 'the model'}, which cannot be sent to the other ranks: "
                    f"{error}. {_ADVICE}"
                ) from error
        removed = [(owner, key) for owner, key in self._before.keys() - now if isinstance(parts[owner], nn.Module)]
        return pickled((changed, removed), reference_to)


def repeat(record: bytes, state: State) -> None:
    """Make the changes that `Changes.record` found on the parallel module."""
    parts = _parts(state.model)

    def resolve(reference: Any) -> Any:
        if isinstance(reference, str):
            return parts[reference]
        tensor, is_on_accelerator = pickle.loads(reference[0]), reference[1]
        return tensor.to(state.device) if is_on_accelerator else tensor

    with torch.inference_mode(False):
        changed, removed = unpickled(record, resolve)
    for (owner, key), value in changed.items():
        if isinstance(parts[owner], nn.Module):
            vars(parts[owner])[key] = value
        else:
            setattr(parts[owner], key, value)
    for owner, key in removed:
        vars(parts[owner]).pop(key, None)
