"""Check the guards of one model again in a fraction of the time of a full check.

After a full check, nearly all that it found is in dicts. It is then enough that these still hold the same objects,
and only a dict whose version has moved needs a look.
"""

from __future__ import annotations

import collections
import gc
import itertools
import operator
import types
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.distributed.tensor import DTensor

from compat.eager.modules import Table
from compat.python import guards as g
from compat.python.guards import ABSENT, Guards, Read, first_failure

_DICTS = (dict, collections.OrderedDict)
_FIELDS = {g.VARS: "__dict__", g.CODE: "__code__"}
_READ_ONLY = {
    types.FunctionType: ("__closure__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset"),
}
_DESCRIBE = operator.attrgetter("shape", "dtype", "requires_grad")


class Watch:
    """A cached check of one model's guards. Calling it returns what `guards(model)` would."""

    def __init__(self, guards: Guards, model: nn.Module) -> None:
        self._guards, self._model = guards, model
        self._restless: set[Read] = set()  # reads that pass, but give a different object in each call
        self._found: _Found | None = None

    def __call__(self) -> list[Any] | None:
        found = self._found
        if found and found.is_unchanged():
            return found.follow_the_rest()
        values = self._guards.follow(self._model)
        if values is None:
            return None
        if found:
            changed = [read for read, old in found.settled.items() if read and values[read] is not old]
            self._restless.update(read for read in changed if not isinstance(values[read], types.MappingProxyType))
        self._found = _Found(self._guards, values, self._restless)
        return [values[read] for read in self._guards.wanted]


class _Found:
    def __init__(self, guards: Guards, values: dict[Read | None, Any], restless: set[Read]) -> None:
        self.settled: dict[Read | None, Any] = {None: values[None]}
        self._rest: list[Read] = []
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # each with what was read in it
        self._keys: dict[int, list[Any]] = {}  # of the dicts whose keys count
        self._fields: tuple[list[Any], list[str]] = [], []
        self._tested: dict[str, tuple[list[Any], list[Any]]] = collections.defaultdict(lambda: ([], []))
        for read in guards.reads:
            is_fixed = read not in restless and read.parent in self.settled and read.same_as in self.settled
            if is_fixed and self._note_access(read, values[read.parent], values[read]):
                self.settled[read] = values[read]
                if self._note_test(read, values[read]):
                    continue
            self._rest.append(read)
        self._start = {
            each: self.settled[each] for r in self._rest for each in (r.parent, r.same_as) if each in self.settled
        }
        self._wanted = [self.settled.get(read) for read in guards.wanted]
        self._open = [(at, read) for at, read in enumerate(guards.wanted) if read not in self.settled]
        self._taken = {id(value) for read, value in self.settled.items() if read and read.distinct}
        self._distinct = [read for read in self._rest if read.distinct and read not in self.settled]
        self._held = list(map(getattr, *self._fields))
        self._tables = [table for table, _ in self._dicts.values()]
        self._versions = list(map(dict_version, self._tables))

    def _note_access(self, read: Read, parent: Any, value: Any) -> bool:
        """Add a read's access to the quick check, and return whether that check will notice a different object."""
        is_namespace = read.parent and read.parent.access == g.VARS
        if read.access in (g.ITEM, g.ENTRY) and (type(parent) in _DICTS or isinstance(parent, Table) or is_namespace):
            table = gc.get_referents(parent)[0] if type(parent) is types.MappingProxyType else parent
            self._dicts.setdefault(id(table), (table, {}))[1][read.key] = value
        elif read.access == g.VARS and isinstance(parent, type):
            pass  # a class's `__dict__` is a live view
        elif read.access == g.FIELD and read.key in _READ_ONLY.get(type(parent), ()):
            pass
        elif read.access in (g.VARS, g.FIELD) and value is not ABSENT:
            self._note_field(parent, _FIELDS.get(read.access, read.key))
        else:
            return read.access in (g.CONSTANT, g.ITSELF) or (read.access == g.ITEM and type(parent) is tuple)
        return True

    def _note_field(self, owner: Any, name: str) -> None:
        self._fields[0].append(owner)
        self._fields[1].append(name)

    def _note_test(self, read: Read, value: Any) -> bool:
        """Add a read's test to the quick check, and return whether that check will notice the same object failing."""
        test = g.EMPTY if read.test == g.KEYS and not read.expected else read.test
        if test == g.CODE:
            self._note_field(value, _FIELDS[test])
        elif test == g.TENSOR and isinstance(value, DTensor):  # its shape is slow to ask for, and goes with its shard
            self._note_field(value, "_local_tensor")
            self._note_field(value, "requires_grad")
        elif test == g.KEYS and (type(value) is dict or isinstance(value, Table)):
            self._dicts.setdefault(id(value), (value, {}))
            self._keys[id(value)] = list(value)
        elif test in (g.OF_TYPE, g.TENSOR, g.KEYS, g.EMPTY):
            self._tested[test][0].append(value)
            self._tested[test][1].append(read.expected)
        else:
            is_itself = test in (g.IDENTICAL, g.EQUAL) and value is read.expected
            return (
                is_itself or not test or type(value) in (int, float, str) or (test == g.LENGTH and type(value) is tuple)
            )
        return True

    def _dicts_hold(self) -> bool:
        versions = list(map(dict_version, self._tables))
        if versions != self._versions:
            for table, entries in itertools.compress(self._dicts.values(), map(operator.ne, versions, self._versions)):
                if any(table.get(key, ABSENT) is not value for key, value in entries.items()):
                    return False
                if id(table) in self._keys and list(table) != self._keys[id(table)]:
                    return False
            self._versions = versions
        return True

    def _fields_hold(self) -> bool:
        with torch._C.DisableTorchFunction():  # looking for an override takes most of the time of `requires_grad`
            return all(map(operator.is_, map(getattr, *self._fields), self._held))

    def is_unchanged(self) -> bool:
        tested = self._tested
        try:
            return (
                self._dicts_hold()
                and self._fields_hold()
                and not any(tested[g.EMPTY][0])
                and list(map(type, tested[g.OF_TYPE][0])) == tested[g.OF_TYPE][1]
                and list(map(list, tested[g.KEYS][0])) == tested[g.KEYS][1]
                and list(map(_DESCRIBE, tested[g.TENSOR][0])) == tested[g.TENSOR][1]
            )
        except (LookupError, AttributeError, ValueError):
            return False

    def follow_the_rest(self) -> list[Any] | None:
        values, wanted = dict(self._start), list(self._wanted)
        if first_failure(self._rest, values):
            return None
        distinct = {id(values[read]) for read in self._distinct}
        if len(distinct) < len(self._distinct) or not self._taken.isdisjoint(distinct):
            return None
        for at, read in self._open:
            wanted[at] = values[read]
        return wanted
