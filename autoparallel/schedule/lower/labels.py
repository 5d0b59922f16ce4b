"""Name the user's modules in profiler traces, and in errors from inside a step."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from autoparallel.schedule.instructions import Instruction
from compat.compile.boxes import tensors_of
from compat.compile.pieces import PieceCode
from compat.eager.autograd import is_profiling


class AnnotatedCode:
    """The code of a piece, which names the user's modules in profiler traces and errors.

    It serves every copy of a piece, so each call says which instructions it runs.
    """

    def __init__(
        self, emitted: fx.GraphModule, functional: Callable[[], fx.GraphModule], is_deterministic: bool
    ) -> None:
        """Wrap the `emitted` graph. `functional` emits it without in-place ops, which torch 2.6 cannot compile."""
        self._emitted, self._functional, self._is_deterministic = emitted, functional, is_deterministic
        self.compiled: dict[Hashable, PieceCode] = {}

    def to_compile(self, values: list[Any]) -> PieceCode:
        """Return the code that a compiler gets for values of these sizes, which vary on a list of tokens."""
        sizes = tuple(tensor.shape for tensor in tensors_of(values))
        if sizes not in self.compiled:
            self.compiled[sizes] = PieceCode(self._functional().forward, self._is_deterministic)
        return self.compiled[sizes]

    def run_eagerly(
        self, seed: torch.Tensor | None, values: list[Any], instructions: list[Instruction], is_backward: bool
    ) -> Any:
        profiled = _Profiled(self._emitted, instructions, " (backward)" * is_backward) if is_profiling() else None
        try:
            return profiled.run(seed, values) if profiled else self._emitted.forward(seed, values)
        except Exception as error:
            node = profiled.node if profiled else self._failed_node(error)
            if node is not None and "instruction" in node.meta and error.args and isinstance(error.args[0], str):
                origin = instructions[node.meta["instruction"]].node
                where = f"{'the backward of ' * is_backward}{origin.module or 'the model'}"
                source = f", at {origin.source}" if origin.source else ""
                error.args = (f"{error.args[0]}\nIn {where}{source}", *error.args[1:])
            raise
        finally:
            if profiled:
                profiled.enter(None)

    def _failed_node(self, error: Exception) -> fx.Node | None:
        """Return the node that raised the error. Each line of the generated code assigns to one node's name."""
        lines = self._emitted.code.splitlines()
        for frame, number in traceback.walk_tb(error.__traceback__):
            if frame.f_code is self._emitted.forward.__code__:
                name = lines[number - 1].partition("=")[0].strip()
                return next((node for node in self._emitted.graph.nodes if node.name == name), None)
        return None


class _Profiled(fx.Interpreter):
    """An interpreter that records each run of ops from one module as a profiler range with that module's path."""

    def __init__(self, emitted: fx.GraphModule, instructions: list[Instruction], suffix: str) -> None:
        super().__init__(emitted)
        self.extra_traceback, self._instructions, self._suffix = False, instructions, suffix
        self.node: fx.Node | None = None
        self._path: str | None = None
        self._range: Any = None

    def enter(self, path: str | None) -> None:
        if path != self._path:
            if self._range:
                self._range.__exit__(None, None, None)
            self._path, self._range = path, path and torch.profiler.record_function(path + self._suffix).__enter__()

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        self.enter(self._instructions[n.meta["instruction"]].node.module if "instruction" in n.meta else self._path)
        return super().run_node(n)
