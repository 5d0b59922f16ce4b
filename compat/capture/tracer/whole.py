"""Keep some backward ops from being decomposed, which some torch releases do when they functionalize.

Each is traced as a stand-in op, which has no decomposition, and gets its own name back in the normal form.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("autoparallel", "FRAGMENT")
_BY_AUTOGRAD_NODE: dict[str, Any] = {}
ORIGINALS: dict[Any, Any] = {}


def _register(name: str, autograd_node: str) -> None:
    original = getattr(torch.ops.aten, name).default
    _library.define(f"{name}(Tensor grad, Tensor x) -> Tensor")
    torch.library.register_fake(f"autoparallel::{name}", lambda grad, x: original(grad, x), lib=_library)
    stand_in = _BY_AUTOGRAD_NODE[autograd_node] = getattr(torch.ops.autoparallel, name).default
    ORIGINALS[stand_in] = original


def keep_whole(function: Any) -> None:
    """Replace the result of an autograd node with that of the stand-in op, if it runs an op that must stay whole.

    The decomposed ops are left in the graph as dead nodes.
    """
    if stand_in := _BY_AUTOGRAD_NODE.get(type(function).__name__):
        function.register_hook(functools.partial(_replace, stand_in, function._saved_self))


def _replace(stand_in: Any, x: Tensor, grad_inputs: Any, grad_outputs: Any) -> tuple[Tensor] | None:
    return None if grad_inputs[0] is None else (stand_in(grad_outputs[0], x),)


_register("silu_backward", "SiluBackward0")
_register("mish_backward", "MishBackward0")
