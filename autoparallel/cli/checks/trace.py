"""Run a plan's own schedule on the reference's tensors, and keep every value."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from autoparallel import driver
from autoparallel.cli.checks.reference import Reference
from autoparallel.cost.cluster import PRESETS
from autoparallel.ir.nodes import Node, Value
from autoparallel.ops.oracle import shard
from autoparallel.ops.registry import is_kernel_state
from autoparallel.ops.scope import mesh_scope
from autoparallel.passes.scheduling import Schedule
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Phase
from autoparallel.schedule.lower.emit import emit
from autoparallel.schedule.lower.pieces import Piece
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.placed import Placed
from autoparallel.search.matching import read_plan, settings_under
from autoparallel.search.settings import Settings


class Activations:
    """Computes every op's values, under a plan or unsplit. Every rank makes one, and calls the same methods."""

    def __init__(self, reference: Reference, plan: Plan, mesh: DeviceMesh, peers: Peers) -> None:
        self.reference, self.peers, self.rank = reference, peers, MeshRank(mesh, peers.agree)
        model, inputs = reference.model, reference.inputs
        settings = Settings(
            PRESETS["cpu"], device_type=mesh.device_type, outputs=tuple(reference.outputs or ()) or None
        )
        settings = settings_under(plan, settings)
        with mesh_scope(plan.mesh_shape, plan.axis_names):
            self.workload = driver.capture(model, inputs.args, inputs.kwargs, settings)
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
        """Return this rank's piece of each op's results under the plan."""
        return self._run(self.placed, with_operands=False)

    def wholes(self) -> dict[Value, torch.Tensor]:
        """Return each op's operands and results when nothing is split, which is the first of every op's strategies."""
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
        phase = Phase(
            schedule.forward.sources | backward.sources, schedule.forward.instructions + backward.instructions
        )
        buffers: dict[Value, Buffer] = {}
        for instr in phase.instructions:
            if isinstance(instr, Compute):
                operands = instr.node.operands if with_operands and type(instr) is Compute else ()
                buffers |= dict(zip(operands, instr.inputs, strict=False))
                buffers |= dict(zip(instr.node.values, instr.outputs, strict=True))
        program = emit(Piece(phase.instructions, list(phase.sources.values()), list(buffers.values())), placed, rank)
        with torch.no_grad():
            tensors = program(torch.tensor(0), list(map(source, phase.sources)))
        return {
            value: tensor.cpu()
            for value, tensor in zip(buffers, tensors, strict=True)
            if torch.is_tensor(tensor) and not is_kernel_state(value)
        }
