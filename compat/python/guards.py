"""Guards on the values that a capture read, each given as a path from the model.

A path holds for any model of the same structure, so a copy of the model, or an equal submodule, passes the same guards.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from compat.trees import reachable, same

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()

# How a value is reached from its parent `p` with a key `k`.
MODEL, CONSTANT, ITSELF = "{p}", "{k}", "{p}"
ITEM, ENTRY, FIELD, CALL = "{p}[{k}]", "{p}.get({k}, ABSENT)", "field({p}, {k})", "{k}({p})"
BASE_ITEM, VARS = "dict.__getitem__({p}, {k})", "{p}.__dict__"
# What a value `v` must be, given what was expected `e`.
IDENTICAL, EQUAL, OF_TYPE = "{v} is {e}", "({v} is {e} or same({v}, {e}))", "type({v}) is {e}"
KEYS, LENGTH, CONTENT, CODE = "[*{v}] == {e}", "len({v}) == {e}", "{v} == {e}", "{v}.__code__ is {e}"
TENSOR, PASSES = "({v}.shape, {v}.dtype, {v}.requires_grad) == {e} and isinstance({v}, Tensor)", "{e}({v})"
EMPTY, NEVER = "not {v}", "False"

_numbers = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Read:
    """One step of a path from the model to a value, with the test that the value must pass.

    Code that has the value may also look at the reads in `implied`, without our seeing it.
    """

    name: str
    parent: Read | None
    access: str
    key: Any = None
    test: str = ""
    expected: Any = None
    same_as: Read | None = None
    implied: list[Read] = dataclasses.field(default_factory=list)
    assigned: list[Read] = dataclasses.field(default_factory=list)  # variables that a function assigns but never loads
    distinct: bool = False  # its value must not be the same object as that of another distinct read
    outside: bool = False  # using it may act on something that is not followed, such as a file
    number: int = dataclasses.field(default_factory=_numbers.__next__)

    def expecting(self, test: str, expected: Any) -> Read:
        self.test, self.expected = test, expected
        return self


def closure(reads: Iterable[Read], written: Collection[Read] = ()) -> set[Read]:
    """Return `reads` and all the reads that they imply.

    An assigned variable that is not in `written` counts as a read. An assignment that changed nothing cannot be seen,
    and only a different old value would reveal it.
    """
    return set(reachable(reads, lambda read: (*read.implied, *(x for x in read.assigned if x not in written))))


def _leaves_model(read: Read) -> bool:
    return any(step.access == CONSTANT or step.key == "__closure__" for step in reachable([read], lambda r: [r.parent]))


def field(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return ABSENT


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def checksum(value: torch.Tensor | np.ndarray) -> int:
    return zlib.crc32((_bytes_of(value.cpu()).numpy() if isinstance(value, torch.Tensor) else value).tobytes())


class SameValues:
    """A test that a tensor still has the values that the graph depends on.

    It compares bytes, because the version counter would miss a write through `.data` or numpy.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes = _bytes_of(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SameValues) and self(other._bytes)

    def __call__(self, tensor: torch.Tensor) -> bool:
        self._bytes = self._bytes.to(tensor.device)
        return torch.equal(_bytes_of(tensor), self._bytes)


@functools.cache
def _function(template: str) -> Callable[..., Any]:
    """Compile one of this module's access or test templates into a function. They hold only our own names."""
    scope = {"ABSENT": ABSENT, "Tensor": torch.Tensor, "field": field, "same": same}
    return eval(f"lambda a, b: {template.format(p='a', k='b', v='a', e='b')}", scope)


def first_failure(reads: Iterable[Read], values: dict[Read | None, Any]) -> Read | None:
    """Follow `reads`, and return the first one that fails, or None if all pass.

    Their values are added to `values`, in which the key None stands for the model.
    """
    for read in reads:
        try:
            value = values[read] = _function(read.access)(values[read.parent], read.key)
            if read.same_as and value is not values[read.same_as]:
                return read
            if read.test and not read.same_as and not _function(read.test)(value, read.expected):
                return read
        except (LookupError, AttributeError, TypeError, ValueError):  # the path has ended early
            return read
    return None


def with_paths(reads: Iterable[Read]) -> list[Read]:
    """Return `reads` and all the reads that they start from, in an order in which they can be followed."""
    return sorted(reachable(reads, lambda read: (read.parent, read.same_as)), key=lambda read: read.number)


class Guards:
    """The guards of a capture.

    Calling them with a model returns the current values of the `wanted` reads, or None if any read has changed.
    """

    def __init__(self, guarded: Iterable[Read], wanted: Sequence[Read]) -> None:
        self.reads, self.wanted = with_paths([*guarded, *wanted]), wanted
        self._suspect: list[Read] = []  # what failed last is likely to fail next

    def __call__(self, model: torch.nn.Module) -> list[Any] | None:
        values = self.follow(model)
        return values and [values[read] for read in self.wanted]

    def follow(self, model: torch.nn.Module) -> Any:
        """Return the value of every read for `model`, or None if a guard fails."""
        values: dict[Read | None, Any] = {None: model}
        if failed := first_failure(self._suspect, values) or first_failure(self.reads, values):
            self._suspect = with_paths([failed])
            return None
        distinct = [id(values[read]) for read in self.reads if read.distinct]
        return values if len(set(distinct)) == len(distinct) else None

    def for_a_copy(self) -> Guards:
        """Return guards for a copy of the model.

        They omit the checks that a global or a closure holds a part of the model, which a copy cannot pass.
        """
        return Guards([read for read in self.reads if not (read.same_as and _leaves_model(read))], self.wanted)

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The expected values by name. Two captures' facts differ in what made the second capture necessary."""
        facts: dict[str, Any] = defaultdict(list)
        for read in self.reads:
            facts[read.name].append(read.same_as.name if read.same_as else read.expected)
        return dict(facts)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Return the names that are in both sets of `Guards.facts` with different values."""
    return [
        name
        for name, values in new.items()
        if name in old and not (len(values) == len(old[name]) and all(map(same, values, old[name])))
    ]
