"""Flatten a model's arguments and results into leaves and build them again, and walk other linked structures."""

from __future__ import annotations

import dataclasses
import enum
import functools
import reprlib
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

T = TypeVar("T")
_SYMBOLIC_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_ATOMS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class Varying(enum.Enum):
    """A marker, in sample inputs, for a number that may have a different value in each call."""

    INT = int
    FLOAT = float


class StandIn:
    """A container that takes the place of one of the model's while it is traced."""

    __slots__ = ()

    def plain(self) -> Any:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """The structure of a value. Its `kind` is one of:

    - "tensor", "constant": a leaf. A constant that is a mutable object has that object's state as its child.
    - "number": a Python number that a graph computes. Its leaf is a 0-d tensor.
    - "fixed": a non-tensor inside a plain object. It belongs to the structure and is no leaf.
    - "sequence", "mapping", "registered", "dataclass", "object": a container of type `cls`.
    """

    kind: str
    cls: Any = None
    context: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    @functools.cached_property
    def paths(self) -> list[str]:
        """A printable name for each leaf."""
        return [path for path, _ in self._leaves("", False)]

    @functools.cached_property
    def inside_objects(self) -> frozenset[int]:
        """The indices of the leaves that plain objects hold, which torch's own pytrees do not see."""
        return frozenset(index for index, (_, inside) in enumerate(self._leaves("", False)) if inside)

    @property
    def has_dict(self) -> bool:
        """Whether the tree holds a mapping with several entries."""
        return (self.kind == "mapping" and len(self.keys) > 1) or any(child.has_dict for child in self.children)

    def constants(self, path: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the path and value of each constant that every rebuilt value shares with the flattened one."""
        if self.kind in ("constant", "fixed") and not self.children:
            yield path, self.context
        for key, child in zip(self.keys or ("",), self.children, strict=False):
            yield from child.constants(path + self._step(key).rstrip("."))

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """Return a new value with this structure and these leaves."""
        leaves = list(leaves)
        if len(leaves) != len(self.paths):
            raise ValueError(f"Expected {len(self.paths)} leaves, got {len(leaves)}.")
        return self._build(iter(leaves))

    def selects(self, wanted: Any, at: int) -> bool:
        """Return whether `wanted` is the name, the key or the position of the child at index `at`."""
        is_place = type(wanted) is int and not (self.kind == "mapping" and wanted in self.keys)
        return wanted in (at, at - len(self.keys)) if is_place else wanted == self.keys[at]

    def narrowed(self, leaves: list[Any], wanted: Iterable[Any]) -> tuple[list[Any], Tree]:
        """Return the leaves and the tree with None in place of each child that `wanted` does not select."""
        if not self.keys:
            return leaves, self
        supply, kept, children = iter(leaves), list[Any](), []
        for at, child in enumerate(self.children):
            own, stays = [next(supply) for _ in child.paths], any(self.selects(each, at) for each in wanted)
            kept += own if stays else [None]
            children.append(child if stays else Tree("constant"))
        return kept, dataclasses.replace(self, children=tuple(children))

    def match(self, value: Any, name: str, leaves: list[Any]) -> None:
        """Append `value`'s leaves in this tree's order. Raise ValueError if its structure or a constant differs."""
        if self.kind == "tensor":
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"{name} was a tensor at capture, but is now {_show(value)}.")
            leaves.append(value)
        elif self.kind in ("constant", "fixed"):
            if self.children:
                self.children[0].match(value, name, leaves)
            elif not same(value, self.context):
                raise ValueError(
                    f"{name} was {_show(self.context)} at capture, but is now {_show(value)}. A non-tensor input is "
                    "a constant of the graph: pass the same value, make it a tensor, or capture again."
                )
            if self.kind == "constant":
                leaves.append(value)
        else:
            items = self._matching_items(value, name)
            for key, child in zip(self.keys, self.children, strict=True):
                child.match(items[key], name + self._step(key), leaves)

    def _matching_items(self, value: Any, name: str) -> dict[Any, Any]:
        opened = _open(value) if type(value) is self.cls else None
        if opened is None:
            raise ValueError(f"{name} was a {self.cls.__name__} at capture, but is now {_show(value)}.")
        _, context, items = opened
        if items.keys() != set(self.keys):
            raise ValueError(f"{name} had the entries {list(self.keys)} at capture, but now has {list(items)}.")
        if not same(context, self.context):
            raise ValueError(f"{name} had the structure {_show(self.context)} at capture, but now {_show(context)}.")
        return items

    def _step(self, key: Any) -> str:
        return f".{key}" if isinstance(key, str) and self.kind != "mapping" else f"[{key!r}]"

    def _leaves(self, path: str, inside: bool) -> Iterator[tuple[str, bool]]:
        if self.kind in ("tensor", "constant", "number"):
            yield path, inside
            return
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child._leaves(path + self._step(key), inside or self.kind == "object")

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind in ("tensor", "constant"):
            leaf = next(leaves)
            return self.children[0]._build(leaves) if self.children else leaf
        if self.kind == "number":
            number = next(leaves)
            return getattr(number, "_local_tensor", number).item()
        if self.kind == "fixed":
            return self.context
        values = [child._build(leaves) for child in self.children]
        if self.kind == "sequence":
            return self.cls(*values) if hasattr(self.cls, "_fields") else self.cls(values)
        if self.kind == "mapping":
            return self.cls(zip(self.keys, values, strict=True))
        if self.kind == "registered":
            return pytree.SUPPORTED_NODES[self.cls].unflatten_fn(values, self.context)
        built = self.cls.__new__(self.cls)
        for key, value in zip(self.keys, values, strict=True):
            object.__setattr__(built, key, value)
        return built


def flatten(value: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Tree]:
    """Return the tensors and constants in `value`, in pytree order, and its structure.

    A value for which `is_leaf` returns true is treated like a tensor.
    """
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, False, (), is_leaf)


def tensors_in(value: Any, depth: int = 3) -> list[torch.Tensor]:
    """Return the tensors in the top `depth` levels of `value`, outside plain objects.

    This is cheaper than `flatten`, and runs no op.
    """
    if isinstance(value, torch.Tensor):
        return [value]
    opened = _open(value) if depth else None
    if opened is None or opened[0] == "object":
        return []
    return [tensor for item in opened[2].values() for tensor in tensors_in(item, depth - 1)]


def _flatten(value: Any, leaves: list[Any], inside: bool, parents: tuple[int, ...], is_leaf: Any) -> Tree:
    if isinstance(value, torch.Tensor) or (is_leaf and is_leaf(value)):
        leaves.append(value)
        return Tree("tensor")
    if isinstance(value, StandIn):
        value = value.plain()
    if type(value) in _SYMBOLIC_DTYPES:
        leaves.append(torch.scalar_tensor(value, dtype=_SYMBOLIC_DTYPES[type(value)]))
        return Tree("number")
    opened = None if id(value) in parents else _open(value)
    if opened is None:
        if not inside:
            leaves.append(value)
        return Tree("fixed" if inside else "constant", context=value)
    kind, context, items = opened
    before = len(leaves)
    parents = (*parents, id(value))
    children = tuple(_flatten(item, leaves, inside or kind == "object", parents, is_leaf) for item in items.values())
    tree = Tree(kind, type(value), context, tuple(items), children)
    if kind == "object" and not inside and len(leaves) == before:
        leaves.append(value)
        return Tree("constant", context=value, children=(tree,))
    return tree


def _open(value: Any) -> tuple[str, Any, dict[Any, Any]] | None:
    """Return a container's kind, context and items, or None for any other value."""
    cls = type(value)
    if cls in _ATOMS:
        return None
    if cls in (tuple, list, torch.Size):
        return "sequence", None, dict(enumerate(value))
    if cls in (dict, OrderedDict):
        return "mapping", None, value
    if cls in pytree.SUPPORTED_NODES:
        values, context = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
        named = isinstance(context, list) and len(context) == len(values) and all(type(key) is str for key in context)
        return "registered", context, dict(zip(context, values, strict=True) if named else enumerate(values))
    if isinstance(value, (tuple, list)):
        return "sequence", None, dict(zip(getattr(cls, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, dict):
        return "mapping", None, value
    if dataclasses.is_dataclass(cls):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)}
        return "dataclass", None, fields | _attributes(value)
    if callable(value) or isinstance(value, (enum.Enum, types.ModuleType, str, int, float, set)):
        return None
    attributes = _attributes(value)
    return ("object", None, attributes) if attributes else None


def _attributes(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            slots = (name for name, slot in vars(cls).items() if isinstance(slot, types.MemberDescriptorType))
            attributes.update({name: getattr(value, name) for name in slots if hasattr(value, name)})
    return attributes


def same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if isinstance(old, Varying):
        return isinstance(new, (old.value, *_SYMBOLIC_DTYPES)) and not isinstance(new, bool)
    if type(new) is not type(old):
        return False
    if isinstance(new, float):
        return repr(new) == repr(old)  # NaN equals itself, and -0.0 differs from 0.0
    equal = new == old
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _show(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return `value` with `function` applied to its tensors. Plain objects, such as a cache, are left as they are."""
    return pytree.tree_map_only(torch.Tensor, function, value)


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T | None]]) -> dict[T, None]:
    """Return the items in `start` and all that `neighbours` leads to from them, in breadth-first order."""
    found = dict.fromkeys(start)
    waiting = list(found)
    for item in waiting:
        for other in neighbours(item):
            if other is not None and other not in found:
                found[other] = None
                waiting.append(other)
    return found
