"""What the planner offloads, what that costs, and what it says when nothing fits."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from autoparallel import InfeasibleError, Plan, plan
from autoparallel.cost.cluster import GIB, PRESETS
from autoparallel.cost.optimizer import OPTIMIZERS, Shard
from autoparallel.microbatches.guess import Guess
from autoparallel.microbatches.loop import Order
from autoparallel.schedule.offload.update import Verb, actions_of, offloaded_update
from tests.models import BF16

H100, WIDTH, DEPTH = PRESETS["h100"], 8192, 8
WEIGHT = 4 * WIDTH * WIDTH  # the bytes of each of the 16 matrices: a quarter of a GiB


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.GELU(), nn.Linear(WIDTH, WIDTH, False))  # noqa: E731
        self.blocks = nn.Sequential(*(block() for _ in range(DEPTH)))

    def forward(self, x):
        return self.blocks(x).float().square().mean()


def planned(rows, gib=None, cluster=H100, frozen=False, **options):
    with torch.device("meta"):
        model, x = Blocks(), torch.empty(rows, WIDTH)
    model.blocks[1:].requires_grad_(not frozen)
    found = plan(model, x, (1,), cluster, memory_budget=gib and int(gib * GIB), **options)
    assert found.peak_memory <= found.memory_budget
    return found


def test_only_as_much_state_moves_as_must_and_its_copies_are_priced():
    roomy, tight, tighter = (planned(64, gib) for gib in (None, 15, 12))
    assert roomy.offload is None and tight.step_time == pytest.approx(roomy.step_time)
    (less,), (more,) = (each.offload.host_nbytes.values() for each in (tight, tighter))
    assert (less, more - less) == (3 * GIB, 3 * GIB)  # 16 GiB less the budget, and 2 GiB for the update's groups
    assert more / H100.host_bandwidth < tighter.optimizer_time < 1.5 * more / H100.host_bandwidth
    assert "on the host, for each device: optimizer state 6.0 GiB" in str(tighter)


def test_frozen_weights_move_behind_compute_that_is_long_enough():
    roomy, tight = (planned(4096, gib, frozen=True, optimizer="sgd") for gib in (None, 4.5))
    assert "frozen weights" in tight.offload.host_nbytes
    assert tight.details["seconds"]["waiting for host copies"] < 0.01 * roomy.step_time
    brief = planned(64, 3, frozen=True, optimizer="sgd")
    assert brief.step_time > 2 * 0.8 * brief.offload.host_nbytes["frozen weights"] / H100.host_bandwidth


def test_activations_move_in_place_of_recomputation_only_over_a_fast_link():
    slow, job = replace(H100, host_bandwidth=1e8), {"rows": 32768, "gib": 20, "optimizer": None}
    fast, without = planned(**job), planned(**job, offload="none")
    assert list(fast.offload.host_nbytes) == ["activations"] and fast.step_time < 0.95 * without.step_time
    assert planned(**job, cluster=slow).digest() == without.digest()


def test_a_pipeline_offloads_only_what_its_own_chunks_can_hide():
    with torch.device("meta"):
        model, x = Blocks(), torch.empty(8 * 8192, WIDTH)
        model.blocks += Blocks().blocks
    with mock.patch("autoparallel.microbatches.configs._orders", return_value=[Order(2)]):
        found = plan(model, x, (2,), H100, microbatches=8, roles=("pipeline",), optimizer=None, memory_budget=15 * GIB)
    seconds = found.details["seconds"]
    assert found.offload and seconds["recomputation"] + seconds["waiting for host copies"] < 0.012 * found.step_time


@pytest.mark.parametrize("count", [1, 2])
def test_fewer_microbatches_that_fit_only_by_offloading_are_found(count):
    """Each microbatch gathers the weights over a slow link, so it pays to have few, though more would fit."""
    with torch.device("meta"):
        model, x = Blocks(), torch.empty(count * 4 * 32768, WIDTH)
        model.blocks += Blocks().blocks
    job = model, x, (4,), replace(H100, node_bandwidth=8e9), BF16, 12 * GIB
    options = {"roles": ("fsdp",), "optimizer": None}
    found, without = (plan(*job, microbatches="auto", offload=mode, **options) for mode in ("auto", "none"))
    assert count == found.microbatches < without.microbatches and found.step_time < 0.8 * without.step_time
    assert found.peak_memory <= found.memory_budget
    with pytest.raises(InfeasibleError):
        plan(*job, microbatches=count, offload="none", **options)

    def guessed_to_fit(self, config, budget, of=Guess.of):
        if config.loop.count == count and not config.needs_host:
            return 1.1 * found.step_time, budget
        return of(self, config, budget)

    with mock.patch.object(Guess, "of", guessed_to_fit):
        misled = [plan(*job, microbatches="auto", offload=mode, **options) for mode in ("auto", "none")]
    assert [each.step_time for each in misled] == [found.step_time, without.step_time]


def test_microbatches_cast_the_weights_again_where_a_copy_does_not_fit():
    options = {"mp_policy": BF16, "microbatches": 2, "optimizer": "sgd"}
    assert not planned(64, **options).loop.recasts
    assert planned(64, 9.5, **options | {"optimizer": "momentum"}).loop.recasts


def test_a_host_that_is_too_small_is_named_with_what_would_fit():
    with pytest.raises(InfeasibleError, match=r'host\'s memory.*optimizer state.*2 devices; optimizer="adamw8bit"'):
        planned(64, 12, replace(H100, host_memory_nbytes=2 * GIB))


def test_no_plan_fits_lists_changes_that_do_fit():
    with pytest.raises(InfeasibleError, match=r'offload="auto" allows it.*2 devices.*"adafactor".*LoRA') as caught:
        planned(64, 11, offload="none")
    assert "muon" not in str(caught.value)
    planned(64, 11, offload="none", optimizer="adafactor")
    with pytest.raises(InfeasibleError, match="frozen weights quantised to 4 bits"):
        planned(64, 4, frozen=True, offload="none")
    with pytest.raises(InfeasibleError, match="That is with offloading") as caught:
        planned(64, 1)
    assert planned(64, caught.value.smallest_nbytes / GIB).offload


def test_a_cpu_offloads_nothing_and_an_unknown_mode_is_refused():
    with pytest.raises(InfeasibleError):
        planned(64, 15, "cpu")
    with pytest.raises(ValueError, match="Unknown offload mode 'all'"):
        planned(64, offload="all")


def test_the_choice_is_stored(tmp_path):
    found = planned(64, 12)
    found.save(path := tmp_path / "plan.json")
    assert Plan.load(path).offload == found.offload and found.digest() != replace(found, offload=None).digest()
    replace(found, offload=replace(found.offload, nodes=(len(found.ops),))).save(path)
    with pytest.raises(ValueError, match="offloads an op that it does not have"):
        Plan.load(path)


def test_each_group_is_fetched_stepped_and_stored_in_order():
    sizes = [1, 40, 3, 9, 9, 2, 9, 40, 9, 9, 9, 9, 9, 9, 9]
    actions = list(actions_of(sizes, [at % 3 > 0 for at in range(len(sizes))]))
    groups = dict.fromkeys(group for _, group in actions)
    assert sorted(at for group in groups for at in group) == list(range(len(sizes)))
    assert all([verb for verb, own in actions if own == group] == list(Verb) for group in groups)


def test_the_update_copies_both_ways_at_once_and_holds_three_groups():
    shards = [Shard((WIDTH, WIDTH), (WIDTH, WIDTH), 4)] * 100
    update = offloaded_update(OPTIMIZERS["adam"], shards, [True] * 100, (1,), H100)
    assert update[:2] == (0, (3 * 2 + 1) * WEIGHT)
    assert update.seconds == pytest.approx(100 * 2 * WEIGHT / H100.host_bandwidth, rel=0.08)
