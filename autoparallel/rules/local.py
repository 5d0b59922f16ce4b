"""What one rank runs for one node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from autoparallel.graph.nodes import Node
from autoparallel.graph.strides import dense_order
from autoparallel.rules.choices import Menu
from autoparallel.sharding.circle import Circle
from autoparallel.sharding.layout import Coords, MeshShape, Shape, extent, local_shape, span
from compat import ops


class Rank(Protocol):
    """One rank's place in the mesh, and its way to reach the others."""

    coords: Coords
    device: torch.device

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor: ...

    def circle(self, axes: tuple[int, ...]) -> Circle: ...

    @property
    def collective(self) -> Callable[..., torch.Tensor]: ...


class Here:
    """A node's shard on one rank, as rules see it."""

    def __init__(self, node: Node, menu: Menu, choice: int, rank: Rank, is_for_state: bool = False) -> None:
        self.is_for_state = is_for_state
        self.rank, self.rule, self.manual = rank, menu.rule, node.manual
        self.mesh: MeshShape = menu.mesh
        self.splits, self._synced_axes = menu.splits[choice], list(dict.fromkeys(menu.exchanges[choice]))
        self._circle_axes = menu.circles[choice]
        self.circle = rank.circle(self._circle_axes) if self._circle_axes else None
        self._node, self._menu, self._choice = node, menu, choice
        self.result_shapes: list[Shape] = [
            local_shape(value.shape, layouts[choice], self.mesh, rank.coords) if value else ()
            for value, layouts in zip(node.results, menu.result_layouts, strict=True)
        ]

    def blank_operands(self) -> dict[str, torch.Tensor]:
        """This rank's shards, on `meta`, by the names of their arguments."""
        node, shapes = self._node, self._menu.operand_shapes(self._node, self._choice, self.rank.coords)
        named = zip(node.operand_names, node.operands, shapes, strict=True)
        return {name: torch.empty(shape, dtype=value.dtype, device="meta") for name, value, shape in named}

    def is_split(self, factor: str) -> bool:
        return any(name == factor for name, _ in self.splits.values())

    @property
    def is_empty(self) -> bool:
        return any(self.size(factor) == 0 for factor, _ in self.splits.values() if factor != self.rule.sends)

    def held_in_circle(self, factor: str) -> tuple[range, ...]:
        """Each member's piece of an `indexed` factor, or of the rule's `homes`."""
        members = self.circle.members if self.circle else [self.rank.coords]
        if factor == self.rule.homes:
            spans = [span(self.rule.sizes[factor], self._circle_axes, self.mesh, coords) for coords in members]
        else:
            spans = [(self.offset(factor, coords), self.size(factor, coords)) for coords in members]
        return tuple(range(start, start + length) for start, length in spans)

    def size(self, factor: str, coords: Coords = ()) -> int:
        splits = [(axis, split) for axis, (name, split) in self.splits.items() if name == factor]
        return extent(self.rule.sizes[factor], splits, self.mesh, coords or self.rank.coords)

    def scaled(self, position: int, factor: str) -> int:
        """A position that is a multiple of `factor`, counted in local elements."""
        return position // self.rule.sizes[factor] * self.size(factor)

    def offset(self, factor: str, coords: Coords = ()) -> int:
        """Where this rank's piece of an `indexed` factor starts, or another's."""
        start, coords = 0, coords or self.rank.coords
        for axis, (name, split) in self.splits.items():
            if name == factor:
                inner = self.rule.sizes[factor] // (split.outer * split.size)
                outer_start = span(split.size, split.within, self.mesh, coords)[0]
                start += (span(split.size, (*split.within, axis), self.mesh, coords)[0] - outer_start) * inner
        return start

    def locate(
        self, indices: torch.Tensor, factor: str, ignored: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Global indices as local ones, and a mask of those held elsewhere or ignored, which become 0.

        An index that no rank holds stays out of range, so that the op rejects it as it would on one device.
        """
        shifted = indices - self.offset(factor)
        elsewhere = (shifted < 0) | (shifted >= self.size(factor))
        invalid = (indices < 0) | (indices >= self.rule.sizes[factor])
        if ignored is not None:
            elsewhere, invalid = elsewhere | (indices == ignored), invalid & (indices != ignored)
        return shifted.masked_fill(elsewhere, 0).masked_fill(invalid, self.rule.sizes[factor]), elsewhere & ~invalid

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> torch.Tensor:
        """Combine `tensor` over the axes that split a `synced` factor."""
        for axis in self._synced_axes:
            tensor = self.rank.all_reduce(tensor, reduction, axis)
        return tensor

    @property
    def shard_number(self) -> int:
        """Equal on the ranks that repeat each other's work, and different on all others."""
        axes = range(len(self.mesh)) if self.manual else self.splits
        return sum(self.rank.coords[axis] * math.prod(self.mesh[axis + 1 :]) for axis in axes)


@dataclass(frozen=True)
class KernelCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def bind(node: Node, here: Here, args: dict[str, Any]) -> KernelCall:
    """`args` are the node's, with each value replaced by what stands for its shard."""
    rule, op = here.rule, node.op
    split = {factor for factor, _ in here.splits.values()}
    if here.is_empty:
        return KernelCall(functools.partial(zeros_for, node, here), (), {})
    if "device" in args or (not node.operands and ops.takes_argument(op, "device")):
        args["device"] = here.rank.device
    if rule.adapt:
        changes = rule.adapt(here, args)
        op, args = (changes.pop("op"), changes) if "op" in changes else (op, args | changes)
    elif node.kind in ("aten::view", "aten::_unsafe_view") and "size" in args:
        op, args = torch.ops.aten.reshape.default, {"self": args["self"], "shape": args["size"]}
    local = rule.local
    if local and (rule.special is None or split & rule.special):
        names = list(args)

        def on_shard(*values: Any) -> Any:
            return local(here, **dict(zip(names, values, strict=True)))

        return KernelCall(on_shard, tuple(args.values()), {})
    return KernelCall(op, *ops.call_arguments(op, args))


def zeros_for(node: Node, here: Here) -> Any:
    """Many kernels reject empty tensors. With nothing to work on, each result is empty or an empty sum."""
    results = [
        torch.zeros(shape, dtype=value.dtype, device=here.rank.device) if value else None
        for value, shape in zip(node.results, here.result_shapes, strict=True)
    ]
    return results if node.packed else results[0]


def contiguous_call(op: Any) -> Callable[..., Any]:
    """A `local` for kernels that assume the strides that eager mode would have given them."""

    def local(here: Here, **args: Any) -> Any:
        return op(*(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args.values()))

    return local


def laid_out_as(shard: torch.Tensor, shape: Shape, stride: Shape | None) -> torch.Tensor:
    """`shard` with its dimensions ordered in memory as those of a traced tensor, and with no gaps if that had none."""
    if not stride:
        return shard
    order = sorted(range(len(shape)), key=lambda dim: -(stride[dim] or math.inf))
    if dense_order(shape, stride) is None and shard.stride(order[-1]) == stride[order[-1]]:
        return shard
    return in_memory_order(shard, order)


def in_memory_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Dense, with the dimensions in `order` from the outermost in."""
    return tensor.permute(*order).contiguous().permute([order.index(dim) for dim in range(len(order))])
