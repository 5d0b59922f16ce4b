"""Name the module in which a parallel step first goes wrong, and say how."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from autoparallel.cli.checks.draws import random_state
from autoparallel.cli.checks.reference import Reference
from autoparallel.cli.checks.step import BUFFER, GRADIENT, ROUNDING_FLOOR, Item, relative_error
from autoparallel.cli.checks.trace import Activations
from autoparallel.ir.nodes import Node
from autoparallel.ops.custom import register_rule
from autoparallel.ops.oracle import check_rule, magnitude, recombine
from autoparallel.ops.registry import builder_of, is_random
from compat.trees import tensors_in


def first_difference(trace: Activations, wrong: Sequence[Item]) -> str:
    """Describe the first op that differs when split, or the first module that differs from eager mode unsplit."""
    graph, placed, rules = trace.workload.graph, trace.placed, trace.workload.analysis.rules
    wholes, pieces, tolerance = trace.wholes(), trace.pieces(), trace.reference.tolerance
    eager = trace.peers.from_first(lambda: _module_outputs(trace.reference))
    random = graph.downstream([node for node, rule in rules.items() if is_random(node, rule) and not rule.fallback])
    innermost = {value: path for path in sorted(graph.module_outputs, key=len) for value in graph.module_outputs[path]}
    ranks = list(itertools.product(*map(range, placed.mesh)))
    for value in (v for node in graph.nodes if node not in random for v in node.values if v in pieces and v in wholes):
        node, expected = value.node, wholes[value]
        floor = ROUNDING_FLOOR * max((magnitude(wholes[v]) for v in node.operands if v in wholes), default=0)
        held = dict(zip(ranks, trace.peers.gather(pieces[value]), strict=True))
        replicas = recombine(held, tuple(expected.shape), placed.layout(value), placed.mesh)
        if (error := max(relative_error(replica, expected, floor) for replica in replicas)) > tolerance:
            how = f"gives other numbers when it is split (relative error {error:.1e})"
            return f"{_place(node)} {how}. Its sharding rule is `{rules[node]}`."
        alike = [tensor for tensor in eager.get(innermost.get(value), ()) if tensor.shape == expected.shape]
        if alike and (error := min(relative_error(expected, tensor) for tensor in alike)) > tolerance:
            how = f"its captured graph gives another output than eager mode, even unsplit (relative error {error:.1e})"
            return f"{_name(innermost[value])}: {how}."
    item = next((item for item in wrong if item.kind in (BUFFER, GRADIENT)), None)
    return f"{_name(item.name.rpartition('.')[0] if item else '')}: {item or wrong[0]} is wrong."


def first_wrong_rule(trace: Activations) -> str | None:
    """Describe the first split of a user's own rule that gives wrong numbers, or return None.

    Every split that those rules allow is tried, since a few plans may miss the wrong one.
    """
    graph = trace.workload.graph
    own = [node for node in graph.nodes if getattr(builder_of(node), "__module__", "") == register_rule.__module__]
    wholes = {value: tensor.to(trace.rank.device) for value, tensor in trace.wholes().items()} if own else {}
    tried = set()
    for node in own:
        if node.signature in tried or not all(value in wholes for value in (*node.inputs, *node.values)):
            continue
        tried.add(node.signature)
        operands, results = [wholes[value] for value in node.operands], [v and wholes[v] for v in node.results]
        state = random_state()
        try:
            check_rule(node, trace.workload.analysis.rules[node], operands, results)
        except ValueError as error:
            if torch.equal(state, random_state()):  # otherwise the op is random, and is expected to differ
                return f"{_place(node)} has a split that gives other numbers. {str(error).partition(': ')[0]}."
    return None


def _name(module: str) -> str:
    return module or "the model itself"


def _place(node: Node) -> str:
    return f"{_name(node.module)}: in {'backward' if node.backward else 'forward'}, {node.kind} ({node.source})"


def _module_outputs(reference: Reference) -> dict[str | None, list[torch.Tensor]]:
    outputs: dict[str | None, list[torch.Tensor]] = defaultdict(list)

    def note(path: str, module: Any, args: Any, output: Any) -> None:
        outputs[path] += [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(output)]

    with contextlib.ExitStack() as hooks:
        for path, module in reference.model.named_modules():
            hooks.enter_context(module.register_forward_hook(functools.partial(note, path)))
        reference.run()
    return dict(outputs)
