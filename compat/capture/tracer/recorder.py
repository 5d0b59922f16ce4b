"""A quick tracer for the common model: static shapes, plain ops, and writes only to tensors that it has made itself.

It works out the result of each distinct call once, so a model's repeated blocks cost little. It gives up on anything
else, and the caller then traces with `make_fx`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from compat.capture.sizes import SYMBOLIC, symbolic_size
from compat.eager.autograd import in_backward
from compat.python.profiling import paused
from compat.python.randomness import note_op

aten = torch.ops.aten
_SECRETLY_MUTATING = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm, aten._cudnn_rnn)
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_DEVICE, _META = torch.ops.prim.device.default, torch.device("meta")
_SCALARS = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    key: Hashable  # equal for equal layouts, since a symbolic size cannot be hashed or compared without a guard


@dataclasses.dataclass(slots=True)
class _Memory:
    owner: Tensor  # the tensor that is not a view
    phase: bool | None  # whether backward made it; only that phase may write. None if the caller or model owns it.
    writes: int = 0


@dataclasses.dataclass(slots=True)
class _Tracked:
    tensor: Tensor  # kept alive, so that its id stays its own
    node: fx.Node
    layout: _Layout
    memory: _Memory
    writes: int  # how many of the memory's writes `node` reflects
    view: tuple[Any, Any] | None = None  # the op and the arguments that recreate this view


class Recorder(TorchDispatchMode):
    """Records the ops on fake tensors into `graph`. `root` holds the real tensors that the graph reads.

    With `takes_symbols`, a symbolic size is a node that only names it. Such a graph can be read, not run.
    """

    def __init__(self, fake_mode: Any, takes_symbols: bool) -> None:
        super().__init__()
        self._takes_symbols, self._symbols = takes_symbols, dict[Any, fx.Node]()
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.gave_up = False
        self._fake_mode, self._op = fake_mode, "the model"
        self._tracked: dict[int, _Tracked] = {}
        self._results: dict[Any, Any] = {}
        self._samples: dict[Hashable, Tensor] = {}
        self._numbers = itertools.count()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled during a capture, and hiding from Dynamo would slow every op

    def placeholder(self, sample: Tensor) -> Tensor:
        tracked = self._track(self.graph.placeholder(f"primal_{len(self._tracked)}"), self._layout(sample))
        tracked.memory.phase = None
        return tracked.tensor.requires_grad_(sample.requires_grad)

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        tracked = self._tracked.get(id(tensor))
        return tracked.node if tracked and tracked.writes == tracked.memory.writes else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        self._require(not any(hasattr(each, "__tensor_flatten__") for each in types))  # a wrapper has ops of its own
        with paused():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._op = func
        if not _is_pure(func):
            twin = _functional_twin(func)
            self._require(twin is not None and id(args[0]) in self._tracked)
            self._write(self._tracked[id(args[0])], self._record(twin, args, kwargs or {}))
            return args[0]
        return self._record(
            aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func, args, kwargs or {}
        )

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        note_op(func, args)
        key: list[Any] = [func, torch.get_default_dtype(), *kwargs]
        node_args = self._arguments(args, key)
        node_kwargs = dict(zip(kwargs, self._arguments(kwargs.values(), key), strict=True)) if kwargs else {}
        layouts = self._results.get(tuple(key))
        if layouts is None:
            result = func(*args, **kwargs)
            if type(result) in (bool, int):  # a question about metadata
                return result
            many = isinstance(result, (tuple, list))
            layouts = type(result)(map(self._layout, result)) if many else self._layout(result)
            self._results[tuple(key)] = layouts

        node = self.graph.create_node("call_function", func, node_args, node_kwargs, name=f"op_{next(self._numbers)}")
        base = self._tracked[id(args[0])] if func.is_view else None
        if isinstance(layouts, _Layout):
            tracked = self._track(node, layouts, base)
            tracked.view = (func, args) if base and not kwargs else None
            if func is aten.clone.default and node_args[0].op == "placeholder":  # how an input reaches the model
                tracked.memory.phase = None
            return tracked.tensor
        items = [self.graph.call_function(operator.getitem, (node, index)) for index in range(len(layouts))]
        results = [each and self._track(item, each, base).tensor for item, each in zip(items, layouts, strict=True)]
        node.meta["val"] = type(layouts)(item.meta.get("val") for item in items)
        return type(layouts)(results)

    def _write(self, target: _Tracked, result: Tensor) -> None:
        """Record that `target`, and the part of its base that it views, hold the values of `result` from now on."""
        new, memory = self._tracked[id(result)], target.memory
        self._require(memory.phase is in_backward())
        self._require(
            _plain(new.layout.shape) == _plain(target.layout.shape) and new.layout.dtype == target.layout.dtype
        )
        if target.view:
            func, (base, *where) = target.view
            if func is not aten.detach.default:
                self._require(func in _SCATTERS)
                result = self._record(_SCATTERS[func], (base, result, *where), {})
            self._write(self._tracked[id(base)], result)
        else:
            self._require(new.layout.key == target.layout.key and target.tensor is memory.owner)
            memory.writes += 1
            target.node, target.writes = new.node, memory.writes

    def _require(self, condition: bool) -> None:
        if not condition:
            self.gave_up = True  # the model may swallow the exception
            raise NotImplementedError(f"the recorder does not handle this call of {self._op}")

    def _arguments(self, values: Any, key: list[Any]) -> tuple[Any, ...]:
        """Return `values` as a node's arguments, and append to `key` all that the result's layout can depend on."""
        arguments = []
        for value in values:
            if type(value) in _SCALARS:
                key.append((type(value), value))
            elif isinstance(value, SYMBOLIC):
                self._require(self._takes_symbols)
                key.append((type(value), value.node.expr))
                value = self._symbol(value)
            elif isinstance(value, Tensor):
                tracked = self._tracked.get(id(value)) or self._constant(value)
                if tracked.writes != tracked.memory.writes:
                    self._view_again(tracked)
                key.append(tracked.layout.key)
                value = tracked.node
            else:
                self._require(isinstance(value, (tuple, list)))
                key.append(("items", len(value)))
                value = list(self._arguments(value, key))
            arguments.append(value)
        return tuple(arguments)

    def _symbol(self, value: Any) -> fx.Node:
        if (expression := value.node.expr) not in self._symbols:
            self._symbols[expression] = self.graph.call_function(symbolic_size, (str(expression),))
            self._symbols[expression].meta["val"] = value
        return self._symbols[expression]

    def _view_again(self, stale: _Tracked) -> None:
        self._require(stale.view is not None)
        assert stale.view is not None
        stale.node, stale.writes = self._tracked[id(self._record(*stale.view, {}))].node, stale.memory.writes

    def _constant(self, tensor: Tensor) -> _Tracked:
        name = f"constant_{len(self._tracked)}"
        setattr(self.root, name, tensor)
        node = self.graph.create_node("get_attr", name)
        self._tracked[id(tensor)] = _Tracked(tensor, node, self._layout(tensor), _Memory(tensor, None), 0)
        return self._tracked[id(tensor)]

    def _layout(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        self._require(isinstance(tensor, Tensor) and tensor.layout == torch.strided)
        self._require(not (tensor.is_conj() or tensor.is_neg()))
        found = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        key: Hashable = found
        if tensor._has_symbolic_sizes_strides:
            self._require(self._takes_symbols and not has_free_unbacked_symbols(tensor))
            key = _plain(found[0]), _plain(found[1]), *_plain(found[2:])
        return _Layout(*found, key)

    def _track(self, node: fx.Node, layout: _Layout, base: _Tracked | None = None) -> _Tracked:
        """Create and track a new fake tensor for `node`.

        The node's `val` is another tensor with the same layout, which autograd never touches.
        """
        with torch._C._DisableTorchDispatch():
            data = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=_META)
            owner = base.tensor if base and isinstance(base.tensor, FakeTensor) else data
            if owner is not data or _plain([layout.offset]) != (0,):
                data.set_(owner.untyped_storage(), layout.offset, layout.shape, layout.stride)
            if layout.key not in self._samples:
                self._samples[layout.key] = FakeTensor(self._fake_mode, data, layout.device)
            sample = node.meta["val"] = self._samples[layout.key]
            # This does what FakeTensor's constructor does, without its checks, which would take a fifth of the trace.
            tensor = Tensor._make_subclass(
                FakeTensor, data, dispatch_device=True, device_for_backend_keys=layout.device
            )
            vars(tensor).update(vars(sample))
        memory = base.memory if base else _Memory(tensor, in_backward())
        tracked = self._tracked[id(tensor)] = _Tracked(tensor, node, layout, memory, memory.writes)
        return tracked


def _plain(sizes: Any) -> tuple[Any, ...]:
    return tuple(size.node.expr if isinstance(size, SYMBOLIC) else size for size in sizes)


@functools.cache
def _is_pure(op: Any) -> bool:
    """Return whether `op` mutates nothing, declared in its schema or not, and returns no data-dependent number."""
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    return torch.Tag.data_dependent_output not in op.tags and op.overloadpacket not in _SECRETLY_MUTATING


@functools.cache
def _functional_twin(op: Any) -> Any:
    """Return the functional op that computes what `op` writes to its first argument.

    Return None unless there is one that takes the same arguments.
    """
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    twin: Any = getattr(getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None), op._overloadname, None)
    if not _is_pure(twin) or twin.is_view or twin.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return None
    ours, theirs = ([(a.name, a.type, a.default_value) for a in each._schema.arguments] for each in (op, twin))
    written = [bool(argument.alias_info and argument.alias_info.is_write) for argument in op._schema.arguments]
    is_steady = torch.Tag.nondeterministic_seeded not in op.tags
    return twin if ours == theirs and is_steady and written[0] and not any(written[1:]) else None
