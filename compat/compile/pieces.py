"""Choose which parts of a call `torch.compile` compiles, and which stay plain Python."""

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
# Inductor's settings that pick, by timing them, among kernels that round differently.
_TIMED_BY_DEFAULT = ("triton.autotune_pointwise", "dynamic_scale_rblock", "shape_padding")
_TIMED_ON_REQUEST = (
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
)


def untraced(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method(self, compiler, ...)` so that it runs as plain Python, even under `torch.compile`.

    The wrapper supplies `compiler`: the active compiler under `torch.compile`, and None elsewhere.
    """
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


def compiler_for(**options: Any) -> Compiler:
    """Return the compiler that `torch.compile` would use with these options."""
    holder = types.SimpleNamespace(find=untraced(lambda self, compiler: compiler))
    options["fullgraph"] = False
    return torch.compile(holder.find, **options)(holder)


def _inductor_settings(is_deterministic: bool) -> Any:
    from torch._inductor import config

    # The first pass may move a collective next to its reader. The ranks' graphs differ, so their orders would too.
    # The second pulls each wait up to its collective, which then overlaps nothing.
    settings = {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if inductor_overwrites_sums():
        settings["cpp.dynamic_threads"] = True
    if is_deterministic:
        off = dict.fromkeys(_TIMED_BY_DEFAULT + _TIMED_ON_REQUEST, False)
        settings |= {"deterministic": True} if hasattr(config, "deterministic") else off
    return config.patch(settings)


def _require_no_timing() -> None:
    """Raise if Inductor has been asked to pick kernels by timing them.

    The options of `torch.compile` override our settings, and are in force while it traces a piece.
    """
    from torch._inductor import config

    if not getattr(config, "deterministic", False) and (on := [n for n in _TIMED_ON_REQUEST if getattr(config, n)]):
        raise RuntimeError(
            f"With {on[0]}, each rank picks its kernels by timing them, so the ranks that repeat this plan's work "
            "would round it differently. Compile in the default mode, or upgrade torch."
        )


class PieceCode:
    """A function of `(seed, values)` that a compiler takes as one graph with no gradient, so it partitions nothing.

    The values are tensors or tuples. Their sizes, and all that is no tensor, are the same in every call.
    With `is_deterministic`, every process compiles it to kernels that round alike.
    """

    def __init__(self, function: Callable[..., Any], is_deterministic: bool = False) -> None:
        self.function, self._key, self._is_deterministic = function, register(self), is_deterministic
        self._arguments: Hollow | None = None
        self._results: Hollow | None = None
        self._freeing: dict[Any, Callable[[list[Tensor]], Any]] = {}  # by the arguments' strides
        self.met_inductor_backend = False
        # Dynamo counts recompilations, and makes sizes symbolic, per code object and name.
        code = _frame.__code__.replace(co_name=f"piece_{self._key}")
        self._frame = types.FunctionType(code, globals())

    def run_flat(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        assert self._arguments is not None
        if self._is_deterministic:
            _require_no_timing()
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
        """Run the piece compiled by the user's backend, which keeps the arguments alive until it returns.

        If `compiler` is `INDUCTOR`, this calls `run_freeing` instead.
        """
        if compiler is INDUCTOR:
            return self.run_freeing(seed, values)
        tensors = self._take(seed, values)
        with _inductor_settings(self._is_deterministic):
            before = set_eval_frame(compiler)
            try:
                results = self._frame(self._key, *tensors)
            finally:
                set_eval_frame(before)
        assert self._results is not None
        return self._results.fill(results)

    def run_freeing(self, seed: Tensor | None, values: list[Any]) -> Any:
        """Run the piece compiled by Inductor, which frees each argument after its last use."""
        tensors = self._take(seed, values)
        strides = tuple(tensor.stride() for tensor in tensors)
        if strides not in self._freeing:
            with _inductor_settings(self._is_deterministic):
                self._freeing[strides] = _compile_freeing(self.run_flat, tensors)
        assert self._results is not None
        return self._results.fill(self._freeing[strides](tensors))


class AnyLength:
    """A function of tensors that Inductor compiles once, for any length of one dimension of each tensor.

    With `is_deterministic`, every process compiles it to kernels that round alike.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], is_deterministic: bool = False) -> None:
        self.run_flat, self._key, self._is_deterministic = function, register(self), is_deterministic
        frame = types.FunctionType(_frame.__code__.replace(co_name=f"rows_{self._key}"), globals())
        self._compiled = torch.compile(frame, dynamic=False)

    def __call__(self, tensors: Sequence[Tensor], dims: Sequence[int | None]) -> tuple[Tensor, ...]:
        """Run the function. `dims` has the dimension of each tensor that varies, or None."""
        tensors = [tensor.detach() for tensor in tensors]  # Dynamo would also guard on the tensor that one views
        for tensor, dim in zip(tensors, dims, strict=True):
            if dim is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        with _inductor_settings(self._is_deterministic):
            return self._compiled(self._key, *tensors)


@torch.compiler.allow_in_graph
def run_piece(key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    before = set_eval_frame(None)
    try:
        return KNOWN[key].run_flat(*tensors)
    finally:
        set_eval_frame(before)


def _frame(key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    return run_piece(key, *tensors)


def _compile_freeing(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Callable[[list[Tensor]], Any]:
    from torch._dynamo.utils import GmWrapper
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]
        graph = make_fx(lambda *flat: function(*flat))(*fakes)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        # Only for this wrapper does AOTAutograd return a function that takes a list and empties it.
        return compile_fx(GmWrapper(graph, list), fakes)  # type: ignore[arg-type, return-value]


def inductor_backend(graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Compile a graph with Inductor, as a `torch.compile` backend, and set `met_inductor_backend` on its pieces."""
    for node in graph.graph.nodes:
        if node.target is run_piece:
            KNOWN[node.args[0]].met_inductor_backend = True
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)
