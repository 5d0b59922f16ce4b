"""The ops that mark hand-sharded regions in a captured graph. They exist only to be traced."""

from __future__ import annotations

from typing import Any

import torch

_LIBRARY = torch.library.Library("autoparallel", "FRAGMENT")
_TRANSPOSES = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
}
ops = torch.ops.autoparallel


def _define(schema: str, fake: Any, backward: Any = None) -> None:
    name = f"autoparallel::{schema.partition('(')[0]}"
    _LIBRARY.define(schema)
    torch.library.register_fake(name, fake, lib=_LIBRARY)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shape, ctx.rest = inputs[0].shape, inputs[1:]

    def differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return backward(gradient, list(ctx.shape), *ctx.rest), *[None] * len(ctx.rest)

    if backward:
        torch.library.register_autograd(name, differentiate, setup_context=remember, lib=_LIBRARY)


def _collective_result(x: torch.Tensor, kind: str, axis: int, ranks: int, received: list[int], sent: list[int]) -> Any:
    if kind == "all_reduce":
        return x.new_empty(x.shape)
    rows = {"all_gather": x.shape[0] * ranks, "reduce_scatter": x.shape[0] // ranks}.get(kind, sum(received))
    return x.new_empty(rows, *x.shape[1:])


_define(
    "constrain(Tensor x, str placements) -> Tensor",
    lambda x, placements: torch.empty_like(x),
    lambda gradient, shape, placements: ops.constrain(gradient, placements.replace("P", "R")),
)
_define(
    "enter_local(Tensor x, SymInt[] size, str placements, str gradient_placements) -> Tensor",
    lambda x, size, *_: x.new_empty(size),
    lambda gradient, shape, size, forward, backward: ops.leave_local(gradient, shape, backward, forward),
)
_define(
    "leave_local(Tensor x, SymInt[] size, str placements, str gradient_placements) -> Tensor",
    lambda x, size, *_: x.new_empty(size),
    lambda gradient, shape, size, forward, backward: ops.enter_local(gradient, shape, backward, forward),
)
_define(
    "collective(Tensor x, str kind, int axis, int ranks, SymInt[] received, SymInt[] sent) -> Tensor",
    _collective_result,
    lambda gradient, shape, kind, axis, ranks, received, sent: ops.collective(
        gradient, _TRANSPOSES[kind], axis, ranks, sent, received
    ),
)
_define("axis_index(Tensor anchor, int axis) -> Tensor", lambda anchor, axis: anchor.new_empty((), dtype=torch.int64))
