"""The base class of programs, which knows the tensors that a program takes and returns, and their layouts."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import Node
from autoparallel.ops.step_cache import StepCache
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.averaging import Averaging
from autoparallel.runtime.offload.residence import settle
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.room import check_host_room
from autoparallel.schedule.executor import Compiled
from autoparallel.schedule.instructions import Phase
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.writer import Carrying
from compat.compile.pieces import Compiler
from compat.distributed.dtensors import shards_of

Gradients = Mapping[Node, torch.Tensor | None]
Shards = dict[Node, tuple[torch.Tensor, Sharding]]  # this rank's part of each source's gradient
Observed = dict[Any, torch.Tensor | None]
Leaves = Callable[[], Mapping[Node, torch.Tensor]]


class Around(Protocol):
    """The callbacks that a program's autograd function makes around its backward graph."""

    def before_backward(
        self, tangents: dict[Node, torch.Tensor], program: BaseProgram, leaves: Leaves
    ) -> tuple[Carrying, dict[Node, torch.Tensor]]: ...

    def keep(self, anchor: torch.Tensor) -> None: ...

    def differentiable(self, gradients: Gradients, tangents: Gradients) -> Mapping[Node, torch.Tensor]: ...

    def after_backward(self, observed: Mapping[int, torch.Tensor | None]) -> None: ...


class Call(NamedTuple):
    seed: torch.Tensor | None
    compiler: Compiler | None
    wrapped: Container[Node]  # the sinks that become DTensors
    copied: Container[Node]  # the sinks that are cloned, since they must not share memory
    peers: Peers
    averaging: Averaging
    cache: StepCache | None = None

    @property
    def compiled(self) -> Compiled | None:
        return (lambda code, seed, values: code.run(self.compiler, seed, values)) if self.compiler else None


class BackwardCall(NamedTuple):
    call: Call
    around: Around
    tangents: dict[Node, torch.Tensor]  # the gradients that have arrived for the outputs
    saved: list[Any]
    shapes: Mapping[Node, torch.Size]  # the shapes of the outputs whose sizes depend on data
    leaves: Leaves
    release: Callable[[], bool]  # has autograd drop what was saved, and returns False if the graph is retained


class BaseProgram(ABC):
    """One rank's executable form of a placed graph. A subclass schedules `placed`, and then calls `_connect`.

    Its sources are the tensors that it takes, and its sinks are its outputs and its updates of sources.
    """

    # The positions of the sources and of the sinks that must not change in place before backward.
    watched: Sequence[int] = ()
    watched_outputs: Sequence[int] = ()

    def __init__(
        self, placed: Placed, mesh: DeviceMesh, rank: MeshRank, output_dtype: torch.dtype | None, plan: Plan
    ) -> None:
        rank, graph = rank.divided(placed.sub_axes), placed.graph
        self.placed, self.rank, self.output_dtype, self.plan = placed, rank, output_dtype, plan
        check_host_room(plan, rank.device)
        self.shardings = {
            node: Sharding((node.operands or node.values)[0].shape, placed.codes(node), mesh)
            for node in graph.nodes
            if node.is_boundary
        }
        self.tangents = {node.leader: node for node in graph.of_kind("tangent")}
        self._reads_data = not all(value.is_static for value in graph.users)

    def _connect(self, ends: Phase) -> None:
        self.ends = replace(
            ends,
            sources={node: buffer for node, buffer in ends.sources.items() if not node.backward},
            sinks={node: buffer for node, buffer in ends.sinks.items() if not node.backward},
        )
        self.sources, self.sinks = list(self.ends.sources), list(self.ends.sinks)
        self.positions = {node: at for at, node in enumerate(self.sources)}
        self.updated = [self.positions[node.leader] for node in self.sinks if node.leader]

    def prepare(self, call: Call) -> Call:
        """Return the call with a fresh step cache, and with no compiler if the graph takes sizes from its data."""
        if call.compiler and self._reads_data:
            warnings.warn("The model takes sizes or numbers from its data, so it runs uncompiled.", stacklevel=1)
            call = call._replace(compiler=None)
        return call._replace(cache=dict(call.cache or {}))

    @property
    @abstractmethod
    def phases(self) -> list[Phase]:
        """The phases that a step of training is expected to run."""

    @property
    @abstractmethod
    def saved_nbytes(self) -> int:
        """The bytes of the activations that a forward saves for its backward."""

    @abstractmethod
    def run_forward(self, call: Call, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        """Return one result for each sink, and the values that `run_backward` needs."""

    def check_tangents(self, tangents: Mapping[Node, torch.Tensor]) -> None:  # noqa: B027
        """Raise if a backward cannot start from these gradients of the outputs."""

    @abstractmethod
    def run_backward(self, backward: BackwardCall) -> tuple[Shards, Observed]:
        """Return the gradients of the sources, and those that the model's hooks look at."""

    def shards(self, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        settle(self.placed, self.sources, tensors, self.rank.device)
        shards = shards_of(tensors)
        for at in self.updated:  # it is overwritten before backward reads it
            shards[at] = shards[at].clone()
        return [shard.contiguous() for shard in shards] if call.compiler else shards

    def deliver(self, node: Node, result: torch.Tensor, call: Call) -> torch.Tensor:
        # Detached, so that the caller may change in place an output that happens to be a view.
        result = result.clone() if node in call.copied else result.detach()
        if self.output_dtype and node.kind == "output" and not node.stored and result.is_floating_point():
            result = result.to(self.output_dtype)
        if node not in call.wrapped:
            return result
        sharding = self.shardings[node]
        if node.operands[0].ragged:
            sharding = Sharding(tuple(result.shape), sharding.codes, sharding.mesh)
        return sharding.wrap(result)

    def local_tangent(self, node: Node, tangent: torch.Tensor) -> torch.Tensor:
        if isinstance(tangent, DTensor):
            sharding = self.shardings[node]
            if tangent.placements != sharding.placements:
                tangent = tangent.redistribute(sharding.mesh, sharding.placements)
            (tangent,) = shards_of([tangent])
        return tangent.to(node.result.dtype)
