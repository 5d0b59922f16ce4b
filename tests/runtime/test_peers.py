"""The check that starts each call, and what else a step asks of the process group."""

import time
from collections import Counter
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from autoparallel import AutoParallel
from autoparallel.runtime.ranks import peers as peers_module
from autoparallel.runtime.ranks.consistency import ConsistencyCheck, GlooConsistencyCheck
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.replicas import FIRST_CALLS
from tests import models
from tests.parity import by_batch, mapped
from tests.ranks import Ranks
from tests.runtime.tools import parallel

CPU = torch.device("cpu")


def _meets(mesh, kind):
    """Rank 1 posts twice and goes on. The others hear it both times, and then all meet as usual."""
    rank, check = dist.get_rank(), kind(Peers(mesh).group, CPU)
    own = np.arange(4) * (np.arange(4) == rank)
    heard = [check.post(own * turn) if rank == 1 else check.largest(own * turn)[1] for turn in (1, 2)]
    return heard, check.largest(own + 1).tolist()


@pytest.mark.parametrize("kind", [ConsistencyCheck, GlooConsistencyCheck])
@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.quick
def test_a_meeting_gives_the_maximum_and_a_rank_may_leave_without_waiting(ranks, kind, count):
    largest = [1, 2, 3, 4 if count == 4 else 1]
    expected = [([None, None] if rank == 1 else [1, 2], largest) for rank in range(count)]
    assert ranks.run(_meets, (count,), kind) == expected


def test_a_meeting_on_gloo_takes_a_round_for_each_doubling_of_the_ranks():
    sizes = (2, 3, 64, 1000, 16384)
    rounds = [len(GlooConsistencyCheck(mock.Mock(size=lambda n=n: n), CPU)._distances()) for n in sizes]
    assert rounds == [1, 2, 6, 10, 14]


def _backend_asked_for(mesh):
    with (
        mock.patch.object(dist, "get_backend_config", lambda group: "cpu:nccl"),
        mock.patch.object(peers_module, "own_group") as own_group,
        mock.patch.dict(peers_module._CHECKS[dist.group.WORLD], clear=True),
    ):
        check = Peers(mesh)._check
    return own_group.call_args.args[1], type(check)


def _on_its_own_backend(mesh):
    Peers(mesh)
    return _backend_asked_for(mesh)


@pytest.mark.quick
def test_a_mesh_on_nccl_makes_no_gloo_group(ranks):
    assert ranks.run(_on_its_own_backend, (2, 2)) == [("nccl", ConsistencyCheck)] * 4


def _left_alone(mesh):
    group = dist.new_group(timeout=timedelta(seconds=2))
    peers = Peers(DeviceMesh.from_group(group, "cpu"))
    if dist.get_rank() == 3:
        return time.sleep(5)
    with pytest.raises(RuntimeError, match=r"Timed out waiting 2000ms|closed|reset by peer") as caught:
        peers.agree([1])
    return "2000ms" in str(caught.value)


@pytest.mark.quick
def test_a_meeting_has_the_timeout_of_the_meshs_group():
    pool = Ranks()  # of its own, since a timeout breaks a group
    try:
        assert any(pool.run(_left_alone, (4,), timeout=120))
    finally:
        pool.close()


def olmoe():
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    return models.causal_lm("olmoe", 4, 8, vocab_size=67, eos_token_id=0, **sizes, **experts)


def _collectives_of_steps(mesh):
    torch.manual_seed(0)
    model, inputs = olmoe()
    names, local = Counter(), mapped(inputs, lambda ids: by_batch(ids, mesh).to_local()).kwargs
    pending = torch._C._distributed_c10d._get_work_registry_size
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        for seed in range(2):
            module, before = autop.apply_placement(autop.random_placement(seed)), pending()
            with torch.profiler.profile() as profile:
                loss = module(**local).loss
                assert pending() == before
                loss.backward()
            assert pending() == before
            names.update(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return names


def test_a_step_leaves_no_collective_pending_and_starts_none_that_corrupts_gloos_heap(ranks):
    for names in ranks.run(_collectives_of_steps, (2, 2)):
        assert names["c10d::alltoall_base_"] > 10
        assert not [name for name in names if "coalesced" in name]


class Counts(nn.Linear):
    def forward(self, x, count):
        count += 1
        return nn.functional.dropout(super().forward(x))


def _meetings_of_a_warm_step(mesh, rows):
    module = parallel(Counts(4, 4), (torch.ones(8, 4), torch.zeros(())), mesh, dynamic=True)
    x, count = torch.ones(rows[dist.get_rank()], 4), torch.zeros(())
    for _ in range(FIRST_CALLS):
        module(x, count).sum().backward()
    with (
        mock.patch.object(
            GlooConsistencyCheck, "largest", autospec=True, side_effect=GlooConsistencyCheck.largest
        ) as largest,
        mock.patch.object(dist, "all_gather_object", None),
    ):
        module(x, count).sum().backward()
    return largest.call_count, int(count)


@pytest.mark.parametrize(("rows", "meetings"), [((4, 4), 2), ((4, 3), 3)])
@pytest.mark.quick
def test_a_warm_step_meets_in_forward_and_backward_and_again_only_for_uneven_dynamic_shapes(ranks, rows, meetings):
    assert ranks.run(_meetings_of_a_warm_step, (2,), rows) == [(meetings, FIRST_CALLS + 1)] * 2
