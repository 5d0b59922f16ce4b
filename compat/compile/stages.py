"""Choosing what `torch.compile` sees of a call."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._subclasses.fake_tensor import FakeTensorMode

from compat.compile.boxes import KNOWN, Hollow, register, tensors_of
from compat.version import inductor_overwrites_sums

Compiler = Any  # Dynamo's hook on new frames, which carries the user's backend and options
INDUCTOR: Compiler = object()  # for a module that compiles itself, and needs no Dynamo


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

    The values are tensors or tuples. Their sizes, and all that is no tensor, are the same in every call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._key = function, register(self)
        self._arguments: Hollow | None = None
        self._results: Hollow | None = None
        self._freeing: dict[Any, Callable[[list[Tensor]], Any]] = {}  # by the arguments' strides
        self.met_inductor_backend = False
        # Dynamo counts recompilations, and makes sizes symbolic, per code object and name.
        code = _frame.__code__.replace(co_name=f"stage_{self._key}")
        self._frame = types.FunctionType(code, globals())

    def run_flat(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        assert self._arguments is not None
        for tensor in tensors:  # under torch.compile(dynamic=True), this fixes the sizes
            list(map(int, tensor.shape))
        results = self.function(*self._arguments.fill(tensors))
        self._results = Hollow(results)
        return tuple(tensors_of(results))

    def _take(self, seed: Tensor | None, values: list[Any]) -> list[Tensor]:
        self._arguments = self._arguments or Hollow((seed, values))
        tensors = tensors_of((seed, values))
        values.clear()
        return tensors

    def run(self, compiler: Compiler, seed: Tensor | None, values: list[Any]) -> Any:
        """Through the user's backend. Its arguments live until it returns."""
        if compiler is INDUCTOR:
            return self.run_freeing(seed, values)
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
        strides = tuple(tensor.stride() for tensor in tensors)
        if strides not in self._freeing:
            self._freeing[strides] = _compile_freeing(self.run_flat, tensors)
        assert self._results is not None
        return self._results.fill(self._freeing[strides](tensors))


@torch.compiler.allow_in_graph
def run_stage(key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    before = set_eval_frame(None)
    try:
        return KNOWN[key].run_flat(*tensors)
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
            KNOWN[node.args[0]].met_inductor_backend = True
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)
