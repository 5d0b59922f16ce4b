"""Trace hooks like the rest of the model. A hook that needs real values is also called again in every step."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compat.eager.autograd import TRACKERS
from compat.python import guards as g
from compat.python.guards import Read
from compat.python.holders import Namespace
from compat.python.paths import Instance
from compat.python.reader import Actor, Reader
from compat.trees import Tree

HOOK_TABLES = {
    "_forward_pre_hooks": "forward pre-hook",
    "_forward_hooks": "forward hook",
    "_backward_pre_hooks": "backward pre-hook",
    "_backward_hooks": "backward hook",
}
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_LOOKS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__}
_LOOKS |= {Tensor.__bool__, Tensor.__float__, Tensor.__int__}


@dataclasses.dataclass(eq=False, kw_only=True)
class HookCall(Actor):
    name: str
    hook: Read | Callable[..., Any]  # a tensor's hook is made by forward, so no path leads to it
    tree: Tree
    leaves: list[Any]  # the leaves of its arguments
    failure: Exception | None = None
    looked: bool = False  # it looked at a tensor's values
    replaced: bool = False  # it replaced its arguments, by its result or in place
    unrepeatable: bool = False  # it changed a buffer, or hooked a tensor


class _Probe(TorchFunctionMode):
    def __init__(self, call: HookCall) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._call.looked |= func in _LOOKS
        self._call.unrepeatable |= func in (Tensor.register_hook, Tensor.retain_grad)
        return func(*args, **(kwargs or {}))


def versions(values: Any) -> list[int]:
    return [value._version for value in values if isinstance(value, Tensor) and not value.is_inference()]


def probe(call: HookCall, hook: Callable[..., Any], args: tuple[Any, ...], given: Any, state: Any) -> Any:
    """Run a hook on traced tensors, note in `call` what it did, and return its result.

    If it fails, it is assumed only to observe, which its real call then checks.
    """
    before, result = (versions(given), versions(state)), None
    try:
        with _Probe(call), contextlib.redirect_stdout(io.StringIO()):
            result = hook(*args)
    except Exception as error:  # if the hook itself is at fault, its real call raises again
        call.failure = error
    call.replaced = result is not None or versions(given) != before[0]
    call.unrepeatable |= versions(state) != before[1]
    return result


def find_hooks(reader: Reader, modules: dict[str, Instance]) -> Iterator[tuple[Namespace, int, Read, bool]]:
    """Guard the tables of hooks, and yield each hook's table, key and read, and whether it is a global hook."""
    paths = reader.paths
    for path, instance in modules.items():
        assert instance.vars is not None
        scope, owner = instance.vars, f"of {path or 'the model'}"
        for name in (*HOOK_TABLES, *HOOK_OPTIONS):
            table = Namespace(Read(path, scope.read, g.ITEM, name), scope.before[name], whole=True)
            paths.hold(table)
            if name in HOOK_TABLES:
                yield from _hooks_in(reader, table, table.read, f"{HOOK_TABLES[name]} {{}} {owner}", False)
        if any(scope.before[name] for name in HOOK_TABLES):
            summary = Read(f"the hooks {owner}", scope.read, g.CALL, _summary)
            reader.note(summary.expecting(g.CONTENT, _summary(scope.before)))
        else:
            for name in HOOK_TABLES:
                reader.note(Read(f"the hooks {owner}", scope.read, g.ITEM, name).expecting(g.EMPTY, None))
    for name, kind in HOOK_TABLES.items():
        hooks = getattr(nn.modules.module, f"_global{name}")
        table = Namespace(Read(f"the global {kind}s", None, g.CONSTANT, hooks), hooks, whole=True)
        paths.hold(table)
        for key in [key for key, hook in hooks.items() if _is_tracker(hook)]:
            table.substitute(key, lambda *args: None)
        followed = Read(table.read.name, table.read, g.CALL, _without_trackers)
        reader.note(followed.expecting(g.LENGTH, len(_without_trackers(table.before))))
        yield from _hooks_in(reader, table, followed, f"global {kind} {{}}", True)


def _hooks_in(reader: Reader, table: Namespace, followed: Read, label: str, shared: bool) -> Iterator[Any]:
    """Yield the hooks of one table as `find_hooks` does.

    They are read by position, since a hook that is removed and registered again has another key.
    """
    for at, (key, hook) in enumerate((_without_trackers(table.before) if shared else table.before).items()):
        read = Read(label.replace("{}", str(at), 1), followed, "[*{p}.values()][{k}]", at)
        yield table, key, reader.paths.visit(read, hook), shared


def _is_tracker(hook: Any) -> bool:
    """Return whether a hook only tracks which module runs, as those of `FlopCounterMode` and `CommDebugMode` do."""
    return any(cls.__module__ in TRACKERS for cls in type(getattr(hook, "__self__", None)).__mro__)


def _without_trackers(hooks: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in hooks.items() if not _is_tracker(hook)} if hooks else hooks


def _summary(attributes: dict[str, Any]) -> Any:
    hooks = [
        [[key in attributes[option] for option in HOOK_OPTIONS] for key in attributes[name]] for name in HOOK_TABLES
    ]
    return hooks, attributes["_is_full_backward_hook"]


def read_of_new_hook(reader: Reader, hook: Callable[..., Any]) -> Read:
    """Return a read for a hook that forward has created.

    Its closure holds only what forward already had, so only its globals are followed.
    """
    function = getattr(hook, "__func__", None) or getattr(hook, "func", hook)
    read = Read(getattr(function, "__qualname__", "a hook"), None, g.CONSTANT)
    if isinstance(function, types.FunctionType):
        reader.paths.open_globals(read, function)
    else:
        read.outside = function is print
    return read


def has_hooks(module: nn.Module) -> bool:
    return any(hook_tables(module))


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in HOOK_TABLES]
