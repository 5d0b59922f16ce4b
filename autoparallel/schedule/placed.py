"""A graph with every decision made."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import torch

from autoparallel.graph.blocks import Segments
from autoparallel.graph.bodies import Shortened
from autoparallel.graph.nodes import Graph, Node, Value
from autoparallel.rules.choices import Menu, choice_codes
from autoparallel.sharding.layout import Layout, MeshShape
from autoparallel.sharding.placements import Codes
from autoparallel.sharding.route import Move, route
from autoparallel.sharding.sub_axes import SubAxes


@dataclass(frozen=True)
class Placed:
    graph: Graph
    segments: Segments
    sub_axes: SubAxes
    menus: Mapping[Node, Menu]
    choices: Mapping[Node, int]
    recomputed: Set[Node]
    reduce_dtype: torch.dtype | None = None
    prefetch: bool = True
    bucket_nbytes: int = 0  # neighbouring segments share their collectives up to this size
    replicas_drift: bool = False  # whether two devices may round the same work differently
    joined_axes: tuple[int, ...] = ()  # that the menus were made with
    flattens: bool = False  # whether a move over several axes is one collective

    @property
    def mesh(self) -> MeshShape:
        """As ops see it."""
        return self.sub_axes.shape

    def shortened(self, short: Shortened) -> Placed:
        pairs = short.originals.items()
        return replace(
            self,
            graph=short.graph,
            segments=short.segments,
            menus={node: self.menus[original] for node, original in pairs},
            choices={node: self.choices[original] for node, original in pairs},
            recomputed={node for node, original in pairs if original in self.recomputed},
        )

    def route(self, source: Layout, target: Layout) -> tuple[Move, ...]:
        return route(source, target, self.mesh, self.flattens)

    def exchanges(self, node: Node) -> list[int]:
        return self.menus[node].exchanges[self.choices[node]]

    def operand_layout(self, node: Node, position: int) -> Layout:
        return self.menus[node].operand_layouts[position][self.choices[node]]

    def layout(self, value: Value) -> Layout:
        return self.menus[value.node].result_layouts[value.index][self.choices[value.node]]

    def codes(self, node: Node) -> Codes:
        """The placements of a source or a sink."""
        menu = self.menus[node]
        return self.sub_axes.gathered(choice_codes(menu.choices[self.choices[node]], menu.rule))
