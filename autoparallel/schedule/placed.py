"""A graph with every decision made."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from autoparallel.ir.blocks import Segments
from autoparallel.ir.bodies import Shortened
from autoparallel.ir.nodes import Graph, Node, Value
from autoparallel.ir.sharding.layout import Layout, MeshShape
from autoparallel.ir.sharding.placements import Codes, on_stage
from autoparallel.ir.sharding.route import Move, route
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.ops.choices import OpOptions, ShardedOp, StrategySet, choice_codes


@dataclass(frozen=True)
class Execution:
    """How a step runs its graph. This base class runs forward once and then backward once, on every rank."""

    @property
    def stage_axis(self) -> int | None:
        """The mesh axis whose ranks each run only a part of the graph."""
        return None

    @property
    def iterations(self) -> int | None:
        """How often a step runs the graph's loop, or None if the graph has none."""
        return None

    def home_of(self, parameter: str) -> int | None:
        """Return the one stage that holds the parameter of this name, or None if every stage has a part of it."""
        return None

    def last_segments(self, placed: Placed) -> set[int]:
        """Return the segments that a phase's forward ends in. No compute runs beside their copies to the host."""
        return {len(placed.segments.names) - 1}

    def stored(self) -> dict[str, Any]:
        """Return the fields in which a plan stores this."""
        return {}

    def program_class(self) -> type[Any] | None:
        """Return the subclass of the runtime's `BaseProgram` that runs the graph, or None for the usual one."""
        return None


@dataclass(frozen=True, kw_only=True)
class Placed:
    """A graph with a strategy for every node, and every other decision of a plan.

    No field has a default, so that the planner cannot price an option that reading a plan leaves out.
    """

    graph: Graph
    segments: Segments
    sub_axes: SubAxes
    strategy_sets: Mapping[Node, StrategySet]
    choices: Mapping[Node, int]
    recomputed: Set[Node]
    # The saved activations and frozen parameters that are on the host, and the trained parameters whose state is.
    offloaded: Set[Node]
    execution: Execution
    reduce_dtype: torch.dtype | None
    for_gpu: bool
    # A plan stores each field from here on under the same name.
    prefetch: bool
    bucket_nbytes: int  # neighbouring segments share their collectives up to this size
    joined_axes: tuple[int, ...]  # the joined axes that the strategies were listed with
    flattens: bool  # whether a move over several axes is one collective
    overlaps_products: bool  # whether products run beside the collectives of activations
    loss_chunk_scale: int  # how many times as large as the least the chunks of a loss are
    compiles: bool  # whether kernels are fused
    neighbours: tuple[int, ...]  # as in `OpOptions`
    per_rank: bool  # whether each rank runs the graph on a batch of its own

    @property
    def replicas_drift(self) -> bool:
        """Whether two devices may round the same work differently."""
        return self.for_gpu and not self.per_rank

    @property
    def stage_axis(self) -> int | None:
        return self.execution.stage_axis

    @property
    def stages(self) -> int:
        return 1 if self.stage_axis is None else self.mesh[self.stage_axis]

    @property
    def mesh(self) -> MeshShape:
        """The mesh's shape as ops see it, with any divided axis as its sub-axes."""
        return self.sub_axes.shape

    def shortened(self, short: Shortened) -> Placed:
        pairs = short.originals.items()
        return replace(
            self,
            graph=short.graph,
            segments=short.segments,
            strategy_sets={node: self.strategy_sets[original] for node, original in pairs},
            choices={node: self.choices[original] for node, original in pairs},
            recomputed={node for node, original in pairs if original in self.recomputed},
            offloaded={node for node, original in pairs if original in self.offloaded},
        )

    def home(self, node: Node) -> int | None:
        """Return the one stage that holds a parameter, its gradient or its update, or None if there is no such stage.

        The node's layout shows it whole on the stages' axis.
        """
        source = node.leader or node
        return self.execution.home_of(str(source.key)) if source.kind == "parameter" and node.is_boundary else None

    def on_fullest_stage(self, nbytes: Mapping[Node, int]) -> dict[Node, int]:
        """Return those of these sizes that the stage with the most of them holds."""
        homes = {node: self.home(node) for node in nbytes}
        held = ({x: nbytes[x] for x in nbytes if homes[x] in (None, stage)} for stage in range(self.stages))
        return max(held, key=lambda own: sum(own.values()))

    def is_weight_on_host(self, node: Node) -> bool:
        return node in self.offloaded and node.kind == "parameter" and node not in self.graph.trained

    def route(self, source: Layout, target: Layout) -> tuple[Move, ...]:
        return route(source, target, self.mesh, self.flattens, self.stage_axis)

    def op(self, node: Node, only_state: bool = False, is_started: bool = False) -> ShardedOp:
        options = OpOptions(self.compiles, self.neighbours)
        return ShardedOp(node, self.strategy_sets[node], self.choices[node], only_state, options, is_started)

    def group_axes(self, node: Node) -> tuple[int, ...]:
        return self.strategy_sets[node].group_axes[self.choices[node]]

    def must_round_alike(self, node: Node) -> bool:
        """Return whether several GPUs repeat the node in forward, and so must get the same result to the bit.

        Replicas that differ by a rounding there could go on to pick different experts. Backward decides nothing.
        """
        if not self.replicas_drift or node.backward or node.manual or node.is_view:
            return False
        parts = zip(self.strategy_sets[node].choices[self.choices[node]], self.mesh, strict=True)
        return any(part is None and ranks > 1 for part, ranks in parts)

    def operand_layout(self, node: Node, position: int) -> Layout:
        return self.strategy_sets[node].operand_layouts[position][self.choices[node]]

    def layout(self, value: Value) -> Layout:
        return self.strategy_sets[value.node].result_layouts[value.index][self.choices[value.node]]

    def codes(self, node: Node) -> Codes:
        """Return the placements of a source or a sink on the user's mesh."""
        strategies, home = self.strategy_sets[node], self.home(node)
        codes = self.sub_axes.gathered(choice_codes(strategies.choices[self.choices[node]], strategies.rule))
        if home is None:
            return codes
        return tuple(on_stage(home) if axis == self.stage_axis else code for axis, code in enumerate(codes))


def stored_options(source: Any) -> dict[str, Any]:
    """Return the options that a `Placed` and its plan share, from either, as keywords for the other."""
    names = [each.name for each in fields(Placed)]
    return {name: getattr(source, name) for name in names[names.index("prefetch") :]}
