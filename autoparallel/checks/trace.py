"""Run a plan's own schedule on the reference's tensors, and keep every value."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.checks.reference import Reference
from autoparallel.cost.cluster import PRESETS
from autoparallel.graph.nodes import Node, Value
from autoparallel.graph.sharing import is_kernel_state
from autoparallel.lower.emit import emit
from autoparallel.lower.pieces import Piece
from autoparallel.lower.rank import MeshRank
from autoparallel.planner.matching import read_plan
from autoparallel.planner.settings import Settings
from autoparallel.planner.workload import Workload
from autoparallel.ranks.peers import Peers
from autoparallel.report.plan import Plan
from autoparallel.rules.oracle import shard
from autoparallel.rules.scope import mesh_scope
from autoparallel.schedule.phases import COMPUTE, Buffer, Phase
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.schedule import Schedule


class Activations:
    """Every rank makes one, and calls its methods alike."""

    def __init__(self, reference: Reference, plan: Plan, mesh: DeviceMesh, peers: Peers) -> None:
        self.reference, self.peers, self.rank = reference, peers, MeshRank(mesh, peers.agree)
        model, inputs = reference.model, reference.inputs
        settings = Settings(
            PRESETS["cpu"], device_type=mesh.device_type, outputs=tuple(reference.outputs or ()) or None
        )
        with mesh_scope(plan.mesh_shape, plan.axis_names):
            self.workload = Workload.capture(model, inputs.args, inputs.kwargs, settings)
        self.placed = replace(
            read_plan(plan, self.workload, settings), flattens=plan.flattens and self.rank.can_flatten
        )
        self.rank = self.rank.divided(self.placed.sub_axes)

    def _sources(self) -> dict[tuple[str, Any], torch.Tensor]:
        reference, joint = self.reference, self.workload.joint
        by_kind: dict[str, Any] = {
            "parameter": reference.model.named_parameters(),
            "buffer": reference.model.named_buffers(),
            "constant": joint.constants.items(),
            "input": enumerate(joint.flatten_inputs(reference.inputs.args, reference.inputs.kwargs)),
            "tangent": reference.tangents.items(),
        }
        return {
            (kind, key): x.detach().cpu() for kind, items in by_kind.items() for key, x in items if torch.is_tensor(x)
        }

    def pieces(self) -> dict[Value, torch.Tensor]:
        """This rank's piece of each op's results under the plan."""
        return self._run(self.placed, with_operands=False)

    def wholes(self) -> dict[Value, torch.Tensor]:
        """Each op's operands and results when nothing is split, which is every menu's first choice."""
        return self._run(replace(self.placed, choices=dict.fromkeys(self.placed.choices, 0)), with_operands=True)

    def _run(self, placed: Placed, with_operands: bool) -> dict[Value, torch.Tensor]:
        sources, rank = self.peers.from_first(self._sources), self.rank

        def source(node: Node) -> torch.Tensor:
            piece = shard(sources[node.kind, node.key], placed.layout(node.result), placed.mesh, rank.coords)
            return piece.to(rank.device)

        schedule = Schedule(placed)
        backward = schedule.backward(
            frozenset(n for n in placed.graph.nodes if n.backward and (n.kind, n.key) in sources)
        )
        phase = Phase(schedule.forward.sources | backward.sources, schedule.forward.steps + backward.steps)
        buffers: dict[Value, Buffer] = {}
        for step in phase.steps:
            if step.kind == COMPUTE:
                buffers |= dict(zip(step.node.operands if with_operands else (), step.inputs, strict=False))
                buffers |= dict(zip(step.node.values, step.outputs, strict=True))
        program = emit(Piece(phase.steps, list(phase.sources.values()), list(buffers.values())), placed, rank)
        with torch.no_grad():
            tensors = program(torch.tensor(0), list(map(source, phase.sources)))
        return {
            value: tensor.cpu()
            for value, tensor in zip(buffers, tensors, strict=True)
            if torch.is_tensor(tensor) and not is_kernel_state(value)
        }
