"""Plan with no ranks, and look at the schedule."""

import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoparallel import driver
from autoparallel.cost.cluster import resolve_cluster
from autoparallel.ops.scope import mesh_scope
from autoparallel.schedule.collectives import Start
from autoparallel.search.planner import Planner
from autoparallel.search.request import split_inputs
from autoparallel.search.settings import Constraints, Settings


def planner_for(model, sample, mesh, cluster="h100", settings=None, **constraints):
    chosen = Settings(resolve_cluster(cluster), **settings or {})
    with mesh_scope(mesh, None):
        workload = driver.capture(model, *split_inputs(sample), chosen)
    return Planner(workload, mesh, chosen, Constraints(**constraints))


def collectives(candidate, backward):
    """(kind, first axis, bytes of the larger side) of each collective call in one phase."""
    simulation = candidate.simulation
    events = (
        simulation.events[simulation.forward_instructions :]
        if backward
        else simulation.events[: simulation.forward_instructions]
    )
    transfers = [event.instruction.transfer for event in events if isinstance(event.instruction, Start)]
    return [(t.kind, t.axes[0], sum(move.moved_nbytes for move in t.moves)) for t in transfers]


def stored(candidate):
    placed = candidate.placed
    return {node.key: placed.codes(node) for node in placed.graph.of_kind("parameter")}


class LiveBytes(TorchDispatchMode):
    """The peak of the storage that ops return, for as long as something holds it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def add(self, tensor):
        storage = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
        if id(storage) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:  # so that the ops on its shards come here
            return NotImplemented
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and not leaf.is_meta:
                self.add(leaf)
        return result
