"""What one rank runs for one node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import Coords, MeshShape, Shape, extent, local_shape, span
from autoparallel.ir.strides import dense_order
from autoparallel.ops.choices import ShardedOp
from compat import ops


class RankGroup(Protocol):
    """A process group within which an op sends rows: the ranks that differ only on some mesh axes.

    `place` is this rank's index in `members`.
    """

    members: Sequence[Coords]
    place: int

    def send(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], torch.Tensor]:
        """Start an all-to-all with a count of rows for each member, and return a function that waits for it."""


class Rank(Protocol):
    """One rank's coordinates in the mesh, its device, and its means of communicating with the others."""

    coords: Coords
    device: torch.device

    def all_reduce(self, tensor: torch.Tensor, reduction: str, axis: int) -> torch.Tensor: ...

    def rank_group(self, axes: tuple[int, ...]) -> RankGroup: ...

    @property
    def collective(self) -> Callable[..., torch.Tensor]: ...


class LocalOp:
    """The view that a rule's `adapt` and `local` functions get of one rank's shard of a node."""

    def __init__(self, op: ShardedOp, rank: Rank, position: int = 0) -> None:
        node, strategies, choice, self.only_state, self.options, *_ = op
        self.position = position  # its index among the instructions that are emitted together
        self.rank, self.rule, self.manual = rank, strategies.rule, node.manual
        self.mesh: MeshShape = strategies.mesh
        self.splits, self._synced_axes = strategies.splits[choice], list(dict.fromkeys(strategies.exchanges[choice]))
        self._group_axes = strategies.group_axes[choice]
        self.group = rank.rank_group(self._group_axes) if self._group_axes else None
        self._op, self.relay_size = op, op.relay_size
        self.result_shapes: list[Shape] = [
            local_shape(value.shape, layouts[choice], self.mesh, rank.coords) if value else ()
            for value, layouts in zip(node.results, strategies.result_layouts, strict=True)
        ]
        if (dim := node.elastic_dim) is not None and node.kind.startswith("aten::"):
            self.result_shapes[0] = (*self.result_shapes[0][:dim], -1, *self.result_shapes[0][dim + 1 :])

    def blank_operands(self) -> dict[str, torch.Tensor]:
        """Return `meta` tensors shaped like this rank's operand shards, keyed by argument name."""
        node, shapes = self._op.node, self._op.operand_shapes(self.rank.coords)
        named = zip(node.operand_names, node.operands, shapes, strict=True)
        return {name: torch.empty(shape, dtype=value.dtype, device="meta") for name, value, shape in named}

    def is_split(self, factor: str) -> bool:
        return any(name == factor for name, _ in self.splits.values())

    @property
    def is_empty(self) -> bool:
        return any(self.size(factor) == 0 for factor, _ in self.splits.values() if factor != self.rule.sends)

    def held_in_group(self, factor: str) -> tuple[range, ...]:
        """Return the range that each member of the process group holds of an `indexed` factor or the rule's `homes`."""
        members = self.group.members if self.group else [self.rank.coords]
        if factor == self.rule.homes:
            spans = [span(self.rule.sizes[factor], self._group_axes, self.mesh, coords) for coords in members]
        else:
            spans = [(self.offset(factor, coords), self.size(factor, coords)) for coords in members]
        return tuple(range(start, start + length) for start, length in spans)

    def size(self, factor: str, coords: Coords = ()) -> int:
        splits = [(axis, split) for axis, (name, split) in self.splits.items() if name == factor]
        return extent(self.rule.sizes[factor], splits, self.mesh, coords or self.rank.coords)

    def whole_size(self, factor: str) -> int:
        return self.rule.sizes[factor]

    def scaled(self, position: int, factor: str) -> int:
        """Convert a position that is a multiple of the whole size of `factor` to a position in the local shard."""
        return position // self.rule.sizes[factor] * self.size(factor)

    def offset(self, factor: str, coords: Coords = ()) -> int:
        """Return where the piece of an `indexed` factor starts on this rank, or on the rank at `coords`."""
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
        """Return global indices as local ones, and a mask of those held elsewhere or ignored, which become 0.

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
        """A number that is equal on the ranks that repeat each other's work, and different on all others."""
        axes = range(len(self.mesh)) if self.manual else self.splits
        return sum(self.rank.coords[axis] * math.prod(self.mesh[axis + 1 :]) for axis in axes)


@dataclass(frozen=True)
class KernelCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def bind(node: Node, here: LocalOp, args: dict[str, Any]) -> KernelCall:
    """Return the call that one rank makes for a node.

    `args` are the node's arguments, with each value replaced by what stands for its shard.
    """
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
    if -1 in args.get("input_sizes", ()):
        op = functools.partial(_with_all_tokens, op)
    local = rule.local
    if local and (rule.special is None or split & rule.special):
        names = list(args)

        def on_shard(*values: Any) -> Any:
            return local(here, **dict(zip(names, values, strict=True)))

        return KernelCall(on_shard, tuple(args.values()), {})
    return KernelCall(op, *ops.call_arguments(op, args))


def _with_all_tokens(op: Any, grad_output: torch.Tensor, input_sizes: Sequence[int], dim: int, **args: Any) -> Any:
    """Run the backward of a slice or a select, with the gradient's count of tokens for the -1 in `input_sizes`."""
    at = input_sizes.index(-1)
    count = grad_output.shape[at - (grad_output.ndim < len(input_sizes) and dim % len(input_sizes) < at)]
    return op(grad_output, [count if size == -1 else size for size in input_sizes], dim, *args.values())


def zeros_for(node: Node, here: LocalOp) -> Any:
    """Return zeros as the results of an op on an empty shard, since many kernels reject empty tensors.

    With nothing to work on, each result is empty or an empty sum.
    """
    results = [
        torch.zeros(shape, dtype=value.dtype, device=here.rank.device) if value else None
        for value, shape in zip(node.results, here.result_shapes, strict=True)
    ]
    return results if node.packed else results[0]


def contiguous_call(op: Any) -> Callable[..., Any]:
    """Return a `local` that makes its tensors contiguous, for kernels that assume the strides of eager mode."""

    def local(here: LocalOp, **args: Any) -> Any:
        return op(*(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args.values()))

    return local


def laid_out_as(shard: torch.Tensor, shape: Shape, stride: Shape | None) -> torch.Tensor:
    """Return `shard` with the memory order of a traced tensor, and with no gaps if that tensor had none."""
    if not stride:
        return shard
    order = sorted(range(len(shape)), key=lambda dim: -(stride[dim] or math.inf))
    if dense_order(shape, stride) is None and shard.stride(order[-1]) == stride[order[-1]]:
        return shard
    return in_memory_order(shard, order)


def in_memory_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Return the tensor laid out densely in memory, with its dimensions in `order` from the outermost in."""
    return tensor.permute(*order).contiguous().permute([order.index(dim) for dim in range(len(order))])
