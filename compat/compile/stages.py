"""Choosing what `torch.compile` sees of a call, and what it may not look into."""

from __future__ import annotations

import types
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from compat.version import inductor_overwrites_sums

Compiler = Any  # Dynamo's hook on new frames, which carries the user's backend and options
_KNOWN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _register(owner: Any) -> str:
    """A graph can hold a key where it cannot hold an object. Processes share compiled graphs, so none share a key."""
    key = uuid.uuid4().hex
    _KNOWN[key] = owner
    return key


def untraced(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method(self, compiler, ...)` as plain Python, also under `torch.compile`. Elsewhere `compiler` is None."""
    leave_enclosing_graph = torch.compiler.disable(lambda: None)

    def call(self: Any, args: Any, kwargs: Any) -> Any:
        compiler = set_eval_frame(None)
        try:
            return method(self, compiler or None, *args, **kwargs)
        finally:
            set_eval_frame(compiler)

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            leave_enclosing_graph()
        return call(self, args, kwargs)

    for code in (call.__code__, forward.__code__, torch.compiler.is_dynamo_compiling.__code__):
        skip_code(code)
    return forward


class _Hollow:
    """A nested value without its tensors."""

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(value)
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        return pytree.tree_unflatten([next(supply) if leaf is Tensor else leaf for leaf in self._leaves], self._spec)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value.wait() if hasattr(value, "trigger_wait") else value]  # type: ignore[attr-defined]
    return [tensor for item in value for tensor in _tensors_in(item)] if isinstance(value, list | tuple) else []


def _inductor_settings() -> Any:
    from torch._inductor import config

    # The first pass may move a collective next to its reader. The ranks' graphs differ, so their orders would too.
    # The second pulls each wait up to its collective, which then overlaps nothing.
    settings = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if inductor_overwrites_sums():
        settings["cpp.dynamic_threads"] = True
    return config.patch(settings)


class Stage:
    """A function of `(seed, values)` that a compiler takes as one graph with no gradient, so it partitions nothing.

    The values are tensors or tuples. Their sizes and strides, and all that is no tensor, are the same in every call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._key = function, _register(self)
        self._arguments: _Hollow | None = None
        self._results: _Hollow | None = None
        self._freeing: Callable[[list[Tensor]], Any] | None = None
        self.met_inductor_backend = False
        # Dynamo counts recompilations, and makes sizes symbolic, per code object and name.
        code = _frame.__code__.replace(co_name=f"stage_{self._key}")
        self._frame = types.FunctionType(code, globals())

    def run_flat(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        assert self._arguments is not None
        for tensor in tensors:  # under torch.compile(dynamic=True), this fixes the sizes
            list(map(int, tensor.shape))
        results = self.function(*self._arguments.fill(tensors))
        self._results = _Hollow(results)
        return tuple(_tensors_in(results))

    def _take(self, seed: Tensor | None, values: list[Any]) -> list[Tensor]:
        self._arguments = self._arguments or _Hollow((seed, values))
        tensors = _tensors_in((seed, values))
        values.clear()
        return tensors

    def run(self, compiler: Compiler, seed: Tensor | None, values: list[Any]) -> Any:
        """Through the user's backend. Its arguments live until it returns."""
        tensors = self._take(seed, values)
        with _inductor_settings():
            before = set_eval_frame(compiler)
            try:
                results = self._frame(self._key, *tensors)
            finally:
                set_eval_frame(before)
        assert self._results is not None
        return self._results.fill(results)

    def run_freeing(self, seed: Tensor | None, values: list[Any]) -> Any:
        """Through Inductor, which drops each argument after its last use."""
        tensors = self._take(seed, values)
        self._freeing = self._freeing or _compile_freeing(self.run_flat, tensors)
        assert self._results is not None
        return self._results.fill(self._freeing(tensors))


@torch.compiler.allow_in_graph
def run_stage(key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    before = set_eval_frame(None)
    try:
        return _KNOWN[key].run_flat(*tensors)
    finally:
        set_eval_frame(before)


def _frame(key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    return run_stage(key, *tensors)


def _compile_freeing(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[[list[Tensor]], Any]:
    from torch._dynamo.utils import GmWrapper
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]
        graph = make_fx(lambda *flat: function(*flat))(*fakes)
    with torch._guards.tracing(torch._guards.TracingContext(mode)), _inductor_settings():
        # Only for this wrapper does AOTAutograd return a function that takes a list and empties it.
        return compile_fx(GmWrapper(graph, list), fakes)  # type: ignore[arg-type, return-value]


def inductor_backend(graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Inductor, as a backend for `torch.compile` that lets the stages in its graph know."""
    for node in graph.graph.nodes:
        if node.target is run_stage:
            _KNOWN[node.args[0]].met_inductor_backend = True
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


_library = torch.library.Library("autoparallel", "FRAGMENT")
_library.define("opaque(str key, Tensor[] tensors) -> Tensor[]")


class Opaque:
    """A pure function that a compiled graph calls as it is. `shapes` does the same to tensors that hold no data.

    It serves one place in a graph: its results have the same sizes in every compiled call.
    """

    def __init__(self, function: Callable[..., Any], shapes: Callable[..., Any]) -> None:
        self._function, self._shapes, self._key = function, shapes, _register(self)
        self._promised: list[tuple[torch.Size, tuple[int, ...], dict[str, Any]]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(tensor, FakeTensor | FunctionalTensor) for tensor in (*args, *kwargs.values())):
            return self._function(*args, **kwargs)
        self._arguments = _Hollow((args, kwargs))
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        results = torch.ops.autoparallel.opaque(self._key, tensors)
        return self._results.fill(results)

    def promise(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A compiler may ask again with other strides, and gets the first answer."""
        if self._promised is None:
            args, kwargs = self._arguments.fill(tensors)
            results = self._shapes(*args, **kwargs)
            self._results = _Hollow(results)
            blanks = map(torch.empty_like, _tensors_in(results))
            self._promised = [(x.shape, x.stride(), {"dtype": x.dtype, "device": x.device}) for x in blanks]
        return [torch.empty_strided(shape, stride, **options) for shape, stride, options in self._promised]

    def run_flat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An operator's results must have the strides that were promised, and share no memory with its arguments."""
        assert self._promised is not None
        args, kwargs = self._arguments.fill(tensors)
        results = []
        for result, (shape, stride, _) in zip(
            _tensors_in(self._function(*args, **kwargs)), self._promised, strict=True
        ):
            moved = any(size > 1 and a != b for size, a, b in zip(shape, stride, result.stride(), strict=False))
            shared = any(result.untyped_storage() is tensor.untyped_storage() for tensor in tensors)
            kept = not (moved or shared or result.storage_offset())
            results.append(result if kept else result.new_empty_strided(shape, stride).copy_(result))
        return results


_library.impl("opaque", lambda key, tensors: _KNOWN[key].run_flat(tensors), "CompositeExplicitAutograd")
torch.library.register_fake("autoparallel::opaque", lambda key, tensors: _KNOWN[key].promise(tensors), lib=_library)
