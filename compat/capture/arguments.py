"""Match the arguments of a later call with those of the captured call."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from compat.trees import Tree, flatten

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Arguments:
    """The captured call's arguments by name, so that it does not matter in what order or how they are passed.

    An argument that was captured by position may later be passed by keyword, and the reverse.
    """

    def __init__(self, signature: inspect.Signature, tree: Tree) -> None:
        parameters = signature.parameters.values()
        self._positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        args, kwargs = tree.children
        self._count, self._keywords = len(args.children), list(kwargs.keys)
        self._by_position_only = sum(each.kind == each.POSITIONAL_ONLY for each in parameters)
        self._captured = self._by_name(args.children, dict(zip(kwargs.keys, kwargs.children, strict=True)))
        self._named = {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
        # Whether forward could tell two orders of the same entries apart.
        self.has_ordered_entries = len(set(self._keywords) - self._named) > 1 or any(
            tree.has_dict for tree in self._captured.values()
        )

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = self._by_name(args, kwargs)
        leaves: list[Any] = []
        for name, tree in self._captured.items():
            if name not in given and name not in self._defaults:
                raise ValueError(f"Argument {name} was given at capture, but is missing now.")
            tree.match(given.pop(name) if name in given else self._defaults[name], f"Argument {name}", leaves)
        for name, value in given.items():
            if name not in self._defaults:
                raise ValueError(f"Argument {name} was not given at capture. Add it to the sample inputs.")
            flatten(self._defaults[name])[1].match(value, f"Argument {name}", [])
        return leaves

    def respell(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return another call's `(args, kwargs)`, split into positional and keyword arguments like the captured call.

        The split is copied as far as the call allows, and the keywords come in a fixed order.
        """
        given = self._by_name(args, kwargs)
        names = list(given)[: len(args)]
        if len(args) <= len(self._positional):
            names = list(itertools.takewhile(given.__contains__, self._positional))
            names = names[: max(self._count, self._by_position_only)]
        keywords = dict.fromkeys([*self._keywords, *sorted(given)])
        return tuple(given[name] for name in names), {k: given[k] for k in keywords if k in given and k not in names}

    def as_seen(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `respell`'s result, but with the keywords that go to `**kwargs` in the order that they were given."""
        args, spelled = self.respell(args, kwargs)
        named = {name: value for name, value in spelled.items() if name in self._named}
        return args, named | {name: value for name, value in kwargs.items() if name not in self._named}

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self._positional
        named = {names[index] if index < len(names) else f"args[{index}]": arg for index, arg in enumerate(args)}
        for name in named.keys() & kwargs.keys():
            raise ValueError(f"Argument {name} is given both by position and by keyword.")
        return {**named, **kwargs}
