"""Turn off a model's dropout: a parallel run draws other numbers than one process, and both are right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compat import ops


def random_state() -> torch.Tensor:
    """Return the state of the CPU's generator, joined with that of the current GPU's once one is in use."""
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])])


def quieten_modules(model: nn.Module, run: Callable[[], Any]) -> list[str]:
    """Take out of training mode just the modules whose own code draws random numbers in `run`. Return their names."""
    running, drawing = [model], set()
    state = random_state()

    def settle() -> None:
        nonlocal state
        before, state = state, random_state()
        if not torch.equal(before, state):
            drawing.add(running[-1])

    def enter(module: nn.Module, *_: Any) -> None:
        settle()
        running.append(module)

    def leave(*_: Any) -> None:
        settle()
        running.pop()

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        run()
    names = [name for name, module in model.named_modules() if module in drawing and module.training]
    for name in names:
        model.get_submodule(name).training = False
    return names


def quieten_program(program: torch.export.ExportedProgram) -> list[str]:
    """Set the dropout rates of an exported program, which has no modes, to zero. Return the names of those nodes."""
    names = []
    for node in program.graph.nodes:
        rate = "p" if ops.takes_argument(node.target, "train") else "dropout_p"
        named = ops.name_arguments(node.target, node.args, node.kwargs) if ops.takes_argument(node.target, rate) else {}
        if named.get(rate):
            node.args, node.kwargs = ops.call_arguments(node.target, named | {rate: 0.0})
            names.append(node.name)
    program.graph_module.recompile()
    return names
