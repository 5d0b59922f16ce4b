"""A captured model, and everything about it that no mesh changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from autoparallel.graph.blocks import find_segments
from autoparallel.graph.bodies import Bodies
from autoparallel.graph.build import build_graph
from autoparallel.graph.names import node_names
from autoparallel.graph.nodes import Node, Value
from autoparallel.graph.tangents import expected_tangents, idle_nodes
from autoparallel.planner.settings import Settings
from autoparallel.rules.menus import Analysis
from autoparallel.rules.registry import has_rule, is_heavy
from compat import JointGraph
from compat.capture import capture_portable
from compat.eager.autocast import without_autocast
from compat.patching import without_collecting
from compat.python.guards import Guards


class Workload:
    """`evaluate` fixes the sizes of a dynamic capture; by default they are the sample's."""

    @without_collecting()
    def __init__(self, model: torch.nn.Module, joint: JointGraph, evaluate: Callable[[Any], Any] | None = None) -> None:
        self.model, self.joint = model, joint
        dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        evaluate = evaluate or joint.sizes()
        assert evaluate is not None
        with torch.device("cpu"), without_autocast():  # masks are evaluated, whatever the caller has set
            self.graph = build_graph(joint, dtypes, evaluate, has_rule, is_heavy)
        self.segments = find_segments(self.graph, is_heavy)
        self.bodies = Bodies(self.graph, self.segments)
        self.analysis = Analysis(self.graph, self.bodies.shortened(self.bodies.repeats()))

    @staticmethod
    def capture(
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        settings: Settings,
        grad: bool = True,
        varying: frozenset[str] = frozenset(),
    ) -> Workload:
        joint = capture_portable(
            model,
            args,
            kwargs,
            param_dtype=settings.param_dtype,
            cast_inputs=settings.cast_inputs,
            dynamic=settings.dynamic,
            grad=grad,
            autocast=settings.autocast,
            for_gpu=settings.for_gpu,
            replays=True,
            varying=varying,
        )
        workload = Workload(model, joint)
        for kind, (node, *_) in workload.analysis.fallbacks().items():
            warnings.warn(
                f"{kind} (in {node.module or 'the model'}, {node.source}) has no sharding rule, so every rank runs it "
                "on whole tensors. autoparallel.register_rule can give it one.",
                stacklevel=2,
            )
        return workload

    @cached_property
    def names(self) -> dict[Node, str]:
        return dict(zip(self.graph.nodes, node_names(self.graph, self.joint), strict=True))

    @cached_property
    def guards(self) -> Guards:
        return self.joint.python.guards({name: self.joint.constants[name] for name in self.graph.evaluated})

    @cached_property
    def idle(self) -> set[Node]:
        """The part of backward that training is not expected to run."""
        return idle_nodes(self.graph, expected_tangents(self.graph))

    @cached_property
    def gradients(self) -> dict[Value, int]:
        """The values from which only sums, casts and views lead to parameters' gradients, and the itemsize of those."""
        found: dict[Value, int] = {}
        tail = {node: node.operands[0].itemsize for node in self.graph.of_kind("parameter_gradient")}
        for node in reversed(self.graph.nodes):
            if node.backward and node.kind != "tangent":
                for value in node.values:
                    if all(user in tail for user in self.graph.users[value]):
                        found[value] = max((tail[user] for user in self.graph.users[value]), default=0)
                linear = tuple(range(len(node.operands))) in self.analysis.rules[node].linear
                if linear and all(value in found for value in node.values):
                    tail[node] = max(found[value] for value in node.values)
        return found
