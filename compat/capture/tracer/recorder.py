"""A quick tracer for the common model: static shapes, no mutation, and plain ops only.

It works out the result of each distinct call once, so a model's repeated blocks cost little. It gives up on anything
else, and the caller then traces with `make_fx`.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from compat.python.randomness import note_op

aten = torch.ops.aten
_SECRETLY_MUTATING = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm, aten._cudnn_rnn)
_DEVICE = torch.ops.prim.device.default
_SCALARS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class _Tracked(NamedTuple):
    tensor: Tensor  # kept alive, so that its id stays its own
    node: fx.Node
    layout: _Layout


class Recorder(TorchDispatchMode):
    """Records the ops on fake tensors into `graph`. `root` holds the real tensors that the graph reads."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.gave_up = False
        self._fake_mode = fake_mode
        self._tracked: dict[int, _Tracked] = {}
        self._results: dict[Any, Any] = {}

    def placeholder(self, sample: Tensor) -> Tensor:
        tensor = self._track(self.graph.placeholder(f"primal_{len(self._tracked)}"), self._layout(sample))
        return tensor.requires_grad_(sample.requires_grad)

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        tracked = self._tracked.get(id(tensor))
        return tracked and tracked.node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        self._require(_is_pure(func))
        if func is aten.lift_fresh.default:
            func = aten.lift_fresh_copy.default
        kwargs = kwargs or {}
        note_op(func, args)
        key: list[Any] = [func, torch.get_default_dtype(), *kwargs]
        node_args = self._arguments(args, key)
        node_kwargs = dict(zip(kwargs, self._arguments(kwargs.values(), key), strict=True))
        layouts = self._results.get(tuple(key))
        if layouts is None:
            result = func(*args, **kwargs)
            if type(result) in (bool, int):  # a question about metadata
                return result
            many = isinstance(result, (tuple, list))
            layouts = type(result)(map(self._layout, result)) if many else self._layout(result)
            self._results[tuple(key)] = layouts

        node = self.graph.create_node("call_function", func, node_args, node_kwargs, name="op")
        base = args[0] if func.is_view and isinstance(args[0], FakeTensor) else None
        if isinstance(layouts, _Layout):
            return self._track(node, layouts, base)
        items = [self.graph.call_function(operator.getitem, (node, index)) for index in range(len(layouts))]
        results = [layout and self._track(item, layout, base) for item, layout in zip(items, layouts, strict=True)]
        node.meta["val"] = type(layouts)(item.meta.get("val") for item in items)
        return type(layouts)(results)

    def _require(self, condition: bool) -> None:
        if not condition:
            self.gave_up = True  # the model may swallow the exception
            raise NotImplementedError("The quick tracer does not handle this call.")

    def _arguments(self, values: Any, key: list[Any]) -> tuple[Any, ...]:
        """`values` as a node's arguments. Appends to `key` all that the result's layout can depend on."""
        arguments = []
        for value in values:
            if isinstance(value, Tensor):
                _, value, layout = self._tracked.get(id(value)) or self._constant(value)
                key.append(layout)
            elif isinstance(value, (tuple, list)):
                key.append(("items", len(value)))
                value = list(self._arguments(value, key))
            else:
                self._require(isinstance(value, _SCALARS))
                key.append((type(value), value))
            arguments.append(value)
        return tuple(arguments)

    def _constant(self, tensor: Tensor) -> _Tracked:
        name = f"constant_{len(self._tracked)}"
        setattr(self.root, name, tensor)
        self._tracked[id(tensor)] = _Tracked(tensor, self.graph.create_node("get_attr", name), self._layout(tensor))
        return self._tracked[id(tensor)]

    def _layout(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        self._require(isinstance(tensor, Tensor) and tensor.layout == torch.strided)
        self._require(not (tensor._has_symbolic_sizes_strides or tensor.is_conj() or tensor.is_neg()))
        return _Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)

    def _track(self, node: fx.Node, layout: _Layout, base: Tensor | None = None) -> Tensor:
        """A new fake tensor for `node`. The node keeps a twin of it, which autograd never touches."""
        with torch._C._DisableTorchDispatch():
            data = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
            if base is not None or layout.offset:
                storage = (data if base is None else base).untyped_storage()
                data.set_(storage, layout.offset, layout.shape, layout.stride)
            tensor = FakeTensor(self._fake_mode, data, layout.device)
            node.meta["val"] = FakeTensor(self._fake_mode, data, layout.device)
        self._tracked[id(tensor)] = _Tracked(tensor, node, layout)
        return tensor


@functools.cache
def _is_pure(op: Any) -> bool:
    """Whether `op` mutates nothing, not even behind its schema's back, and its result's layout ignores data."""
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    return torch.Tag.data_dependent_output not in op.tags and op.overloadpacket not in _SECRETLY_MUTATING
