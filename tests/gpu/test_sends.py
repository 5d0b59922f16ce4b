"""NCCL makes a communicator at the first unbatched send between two ranks, outside the allocator's memory."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from autoparallel.microbatches import handover
from autoparallel.schedule.executor import Routine
from tests.parity import as_inputs, assert_same, step
from tests.runtime.tools import parallel, seeded_step


class Nccl:
    """Stands for `torch.distributed`, and notes each connection and communicator that its sends would make."""

    def __init__(self):
        self.communicators, self.connections = set(), set()

    def __getattr__(self, name):
        return getattr(dist, name)

    def isend(self, tensor, peer, group):
        return self._unbatched("isend", tensor, peer, group)

    def irecv(self, tensor, peer, group):
        return self._unbatched("irecv", tensor, peer, group)

    def P2POp(self, operation, tensor, peer, group):
        self.connections.add((operation.__name__, peer))
        return dist.P2POp(getattr(dist, operation.__name__), tensor, peer, group)

    def _unbatched(self, name, tensor, peer, group):
        self.communicators.add(peer)
        self.connections.add((name, peer))
        return getattr(dist, name)(tensor, peer, group)


class Dense(nn.Module):
    """Every layer reads the first one's output, as a decoder's read the encoder's."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))

    def forward(self, x):
        x = first = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x * first).tanh()
        return x.square().mean()


def _connections(mesh):
    torch.manual_seed(0)
    model, inputs, nccl = Dense(), as_inputs([torch.randn(16, 16)]), Nccl()
    module, before_each, run = parallel(model, inputs, mesh, microbatches=4, roles=("pipeline",)), [], Routine.run

    def computing(*args):
        before_each.append(set(nccl.connections))
        return run(*args)

    with mock.patch.object(handover, "dist", nccl), mock.patch.object(Routine, "run", computing):
        assert_same(seeded_step(module, inputs, mesh), step(copy.deepcopy(model), inputs))
    return len(nccl.communicators), len({peer for _, peer in nccl.connections}), before_each[0] == nccl.connections


def test_a_stage_has_two_communicators_at_most_and_connects_before_it_computes(ranks):
    communicators, peers, are_early = zip(*ranks.run(_connections, (4,)), strict=True)
    assert max(communicators) == 2 and max(peers) == 3 and all(are_early)
