"""Run an ExportedProgram's graph op by op, so that it can be traced like any other forward."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from compat.capture.tracer.annotate import RETURNED_BY, Origin, active_annotator
from compat.errors import UnsupportedError
from compat.python.code import is_user_file

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ADVICE = "Pass inputs like those it was exported with, or export it again with dynamic_shapes."


class Replay:
    """An exported graph without its weights. It never changes, so copies of a module share it."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        self._module = exported.graph_module
        self._signature = exported.graph_signature
        self._ranges = exported.range_constraints

    def __deepcopy__(self, memo: Any) -> Replay:
        return self

    def run(self, state: Callable[[str], Any], leaves: list[Any]) -> list[Any]:
        """Run the graph on input leaves, and return its output leaves.

        `state` returns a parameter, a buffer or a constant by name.
        """
        specs = self._signature.input_specs
        nodes = zip(specs, self._module.graph.find_nodes(op="placeholder"), strict=True)
        user = [(spec, node) for spec, node in nodes if spec.kind == InputKind.USER_INPUT]
        self._check_inputs(user, leaves)
        given = {node.name: leaf for (_, node), leaf in zip(user, leaves, strict=True)}
        remaining = iter(leaves)
        values = [next(remaining) if spec.kind == InputKind.USER_INPUT else state(str(spec.target)) for spec in specs]
        outputs = []
        for spec, value in zip(self._signature.output_specs, _Replay(self._module).run(*values), strict=True):
            if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT):
                outputs.append(value)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                given[spec.target].copy_(value)
            elif spec.kind.name.endswith("_MUTATION"):
                state(str(spec.target)).detach().copy_(value.detach())
            else:
                raise UnsupportedError(f"the program has a {spec.kind.name} output", "Pass the module instead.")
        return outputs

    def _check_inputs(self, user: list[tuple[Any, fx.Node]], leaves: list[Any]) -> None:
        """Raise if the inputs differ from the constants and sizes baked into the graph, which would ignore them."""
        pairs: list[tuple[str, Any, Any]] = []
        for (spec, node), leaf in zip(user, leaves, strict=True):
            traced = getattr(spec.arg, "value", node.meta.get("val"))
            if isinstance(traced, torch.Tensor) and isinstance(leaf, torch.Tensor) and traced.dim() == leaf.dim():
                sizes = enumerate(zip(traced.shape, leaf.shape, strict=True))
                pairs += [(f"{node.name}.shape[{dim}]", *pair) for dim, pair in sizes]
            elif isinstance(traced, torch.SymInt):
                pairs.append((node.name, traced, leaf))
            elif isinstance(traced, torch.Tensor) or isinstance(leaf, torch.Tensor) or traced != leaf:
                raise UnsupportedError(f"the program was exported with another value or rank of {node.name}", _ADVICE)
        symbols: dict[Any, Any] = {}
        for _, traced, size in pairs:
            if isinstance(_expression(traced), sympy.Symbol):
                symbols.setdefault(_expression(traced), size)
        for name, traced, size in pairs:
            expression = _expression(traced)
            bounds = self._ranges.get(expression)
            fits = bounds is None or not bounds.upper.is_Integer or size <= int(bounds.upper)
            fits = fits and (bounds is None or bounds.lower <= 2 or size >= int(bounds.lower))
            if not fits or (expression.free_symbols <= symbols.keys() and size != _evaluate(expression, symbols)):
                raise UnsupportedError(f"the program was exported for {name} = {traced}, not {size}", _ADVICE)


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _evaluate(expression: Any, symbols: dict[Any, Any]) -> Any:
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


class _Replay(fx.Interpreter):
    """An interpreter that tells the annotator where in the model each node came from.

    It inlines the regions that only set grad mode or autocast.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return super().run(*args, enable_io_processing=False)

    def run_node(self, n: fx.Node) -> Any:
        annotator = active_annotator.get()
        with annotator.replaying(_place(n)) if annotator and n.op == "call_function" else contextlib.nullcontext():
            value = self._run(n)
        for path in _returned_by(n) if annotator else ():
            annotator.note_returned(path, [value])  # type: ignore[union-attr]
        return value

    def _run(self, node: fx.Node) -> Any:
        if node.op in ("placeholder", "output", "get_attr"):
            return getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))
        args: Any
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = getattr(node.target, "__name__", "")
        if name == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(args[0]):
                return _Replay(args[1]).run(*args[2:])
        if name == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return _Replay(args[4]).run(*args[5:])
        if name.startswith("_assert_tensor_metadata"):  # the dtype and device may differ from the exported ones
            return None
        return getattr(self, node.op)(node.target, args, kwargs)


def _module_paths(node: fx.Node) -> list[str]:
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]


def _place(node: fx.Node) -> Origin:
    if "module_path" in node.meta:
        return Origin(*(node.meta[field] for field in Origin._fields))
    frames = [":".join(frame) for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_user_file(frame[0])]
    return Origin((_module_paths(node) or [""])[-1], frames[-1] if frames else "")


def _returned_by(node: fx.Node) -> list[str]:
    """Return the paths of the modules that returned this node's value.

    If the node has no record of them, they are the enclosing modules outside which the value is used.
    """
    if "module_path" in node.meta:
        return [path for _, path in node.meta.get(RETURNED_BY, ())]
    return [path for path in _module_paths(node) if any(path not in _module_paths(user) for user in node.users)]
