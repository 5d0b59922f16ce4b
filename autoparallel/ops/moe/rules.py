"""Rules for routed experts. An axis splits the tokens, and if it splits the experts too, tokens are sent to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoparallel.ir.nodes import Node, Value
from autoparallel.ops import linearity
from autoparallel.ops.local import LocalOp
from autoparallel.ops.moe.interpreter import Interpreter
from autoparallel.ops.moe.program import GROUPED, PLAIN, Half, Line, Program
from autoparallel.ops.moe.routing import count_rounds, route
from autoparallel.ops.moe.running import Experts, Routes
from autoparallel.ops.moe.steps import steps_of
from autoparallel.ops.registry import is_kernel_state, rule_of
from autoparallel.ops.rule import Pattern, Rule, make
from compat import kernels, ops
from compat.compile.boxes import packed_away, unpacked

# Costs assume that the busiest rank gets this many times its even share of the rows.
IMBALANCE = 1.1
_OPERANDS = ("route", "tokens", "stacks", "shared")
_SLOTS, _KEPT = "(t k)", "e t _"


def half_of(node: Node) -> Half:
    return node["program"].backward if node.backward else node["program"].forward


def line_flops(line: Line, program: Program) -> float:
    """Return the FLOPs of a line for one row."""
    if line.role in GROUPED:
        stack = next(value for value in (*line.reads, *line.writes) if not program.has_rows(value))
        return 2.0 * program.expert_numel(stack)
    flops = rule_of(line.node).flops if line.role == PLAIN and len(line.reads) > 1 else 0
    rowed = [value for value in (*line.reads, *line.writes) if flops and program.has_rows(value)]
    return flops * min((math.prod(program.extents[value].shape) / value.numel for value in rowed), default=0.0)


def rounds_of(node: Node, slots: int, sends: bool) -> int:
    """Return the number of rounds in which tokens travel. `slots` is the count on the rank that has the most."""
    return count_rounds(slots * node["row_nbytes"]) if sends else 1


def _rule(node: Node, operands: Sequence[Pattern], results: Sequence[Pattern], **options: Any) -> Rule:
    """Return a rule of the tokens `t`, their choices `k`, the experts `e`, and each expert's hidden units `f`."""
    slots = node.operands[0].numel
    sizes = {"t": slots // node["per_token"], "k": node["per_token"], "e": node["experts"], "f": node["hidden"]}
    sizes |= options.pop("sizes", {})
    options |= {"sends": "t", "homes": "e", "opaque": True, "shapes": functools.partial(_blank_results, node)}
    return make(node, operands, results, sizes=sizes, whole="ke", **options)


def _blank_results(node: Node, here: LocalOp, *_: Any, **__: Any) -> Any:
    """Return empty tensors like the results. The op saves one opaque handle that owns its tensors."""
    results = [
        packed_away(None, here.rank.device)
        if is_kernel_state(value)
        else torch.empty(shape, dtype=value.dtype, device=here.rank.device)
        for value, shape in zip(node.values, here.result_shapes, strict=True)
    ]
    return results if node.packed else results[0]


def routes(node: Node) -> Rule:
    def run(here: LocalOp, choices: Tensor) -> Tensor:
        most = here.size("t", (0,) * len(here.mesh)) * node["per_token"]
        count, homes = rounds_of(node, most, bool(here.group)), here.held_in_group("e")
        rounds = route(choices, node["per_token"], count, homes, here.group, here.relay_size)
        return packed_away(Routes(rounds), choices.device)

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        return {"op": functools.partial(run, here), "choices": args["choices"]}

    return _rule(node, [_SLOTS], [_SLOTS], adapt=adapt, copies=[(0, "f")])


def _leading(first: str, values: Sequence[Value]) -> list[str]:
    return [" ".join([first, *["_"] * (value.ndim - 1)][: value.ndim]) for value in values]


def _by_token_or_slot(values: Sequence[Value], repeats: Mapping[Value, int]) -> list[str]:
    pairs = zip(values, repeats.values(), strict=False)
    return [_leading("t" if count > 1 else _SLOTS, [value])[0] for value, count in pairs]


def _stacked(values: Sequence[Value], program: Program, sizes: dict[str, int]) -> list[Pattern]:
    """Return the patterns of stacks, and add to `sizes` the factors that share a dimension with the hidden units."""
    patterns: list[Pattern] = []
    for value in values:
        pattern: list[str | tuple[str, ...]] = ["e", *["_"] * (value.ndim - 1)]
        if mark := program.hidden and program.hidden.marks.get(value):
            around = mark.outer, value.shape[mark.dim] // (mark.outer * mark.size)
            before, after = ([f"_{side}{size}"] * (size > 1) for side, size in zip("ab", around, strict=True))
            sizes |= dict(zip((*before, *after), (size for size in around if size > 1), strict=True))
            pattern[mark.dim] = (*before, "f", *after)
        patterns.append(pattern)
    return patterns


def experts(node: Node) -> Rule:
    program, half = node["program"], half_of(node)

    def adapt(here: LocalOp, args: Mapping[str, Any]) -> dict[str, Any]:
        device = here.rank.device
        kernel = functools.partial(kernels.grouped_mm_kernel, device)
        own = program.narrowed(here.size("f"))
        steps = steps_of(own, half, here.options.compiles, here.only_state)
        has_replicas = math.prod(here.mesh[axis] for axis in here.splits) < math.prod(here.mesh)
        interpreter = Interpreter(own, steps, device, kernel, has_replicas and device.type != "cpu")
        running = Experts(own, half, steps, here.result_shapes, device, interpreter, here.only_state)

        def run(route: Tensor, tokens: Any, stacks: Any, shared: Any, kept: Tensor | None = None) -> list[Tensor]:
            earlier = () if kept is None else unpacked(kept)
            results, keeping = running.run(unpacked(route), tokens, [*stacks, *shared], earlier)
            return results if node.backward else [*results, packed_away(keeping, device)]

        return {"op": run, **{name: args[name] for name in dict.fromkeys([*_OPERANDS, *node.operand_names])}}

    tokens = _by_token_or_slot(node["tokens"], half.tokens)
    sizes: dict[str, int] = {}
    operands = [_SLOTS, *tokens, *_stacked(half.stacks, program, sizes), *_leading("_", node["shared"])]
    results = [*_by_token_or_slot(node.values, half.rows), *_stacked(half.stack_sums, program, sizes)]
    results += _leading("_", half.shared_sums)
    (operands if node.backward else results).append(_KEPT)
    differing = {*program.hidden.marks, *program.hidden.pending} if program.hidden else set()
    copies = [(at, "f") for at, value in enumerate([*half.rows, *half.sums, None]) if value not in differing]
    flops = node.operands[0].numel * sum(line_flops(line, program) for line in half.lines)
    draws = any(ops.has_tag(line.node.op, "nondeterministic_seeded") for line in half.lines)
    return _rule(node, operands, results, adapt=adapt, flops=flops, draws=draws, copies=copies, sizes=sizes)


def first_dispatch(node: Node) -> Callable[..., Tensor]:
    """Return a function that starts to send the first round's tokens, and returns the routes with those in them."""

    def run(route: Tensor, *tokens: Tensor) -> Tensor:
        routes = unpacked(route)
        return packed_away(routes._replace(started=routes.dispatch(0, tokens, half_of(node))), route.device)

    return run


def find_nonlinear(node: Node, scaled_outside: Container[Value], zeros_outside: Container[Value]) -> Node | None:
    """Return the op that keeps the experts' backward from being proportional to its operands in `scaled_outside`."""
    half, operands = node["program"].backward, [*node["tokens"], *node["stacks"], *node["shared"]]
    pairs = list(zip([*half.tokens, *half.stacks, *half.shared], operands, strict=True))
    scaled = {inner for inner, given in pairs if given in scaled_outside}
    zeros = {inner for inner, given in pairs if given in zeros_outside}
    for line in half.lines:
        if line.role == PLAIN:
            if linearity.gives_zeros(own := line.as_node(), zeros):
                zeros.update(line.writes)
            elif not scaled.isdisjoint(own.inputs):
                if linearity.find_nonlinear(own, scaled, zeros) or any(map(linearity.needs_loss_scale, own.values)):
                    return own
                scaled.update(line.writes)
        elif count := sum(value in scaled for value in line.reads):  # a product, a lookup or a sum
            if count > 1:
                return node
            scaled.update(line.writes)
    return None if {*half.rows, *half.sums} <= scaled | zeros else node
