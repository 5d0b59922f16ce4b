"""What the solver makes of time, and what a plan says of it."""

import json
import statistics
from dataclasses import replace
from unittest import mock

import pytest
import torch

from autoparallel import AutoParallel, InfeasibleError, Plan, auto_parallel, plan
from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.moves import send_cost
from autoparallel.microbatches import search
from autoparallel.microbatches.guess import Guess
from autoparallel.microbatches.loop import Order
from autoparallel.plans.record.writing import write_plan
from autoparallel.plans.report.html import render
from autoparallel.search.clock import Clock
from autoparallel.search.fastest import Fastest
from autoparallel.search.infeasible import out_of_time
from tests import models
from tests.models import BF16
from tests.parity import assert_same, step
from tests.runtime.tools import seeded_step

P = "pipeline"
SLOW_NETWORK = replace(PRESETS["h100"], network_bandwidth=4e8)


def large(batch=32, length=1024, layers=8, vocabulary=32_000):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        return models.llama(batch, length, num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **sizes)


def calls(found, kind):
    return sum(each["calls"] for each in found.details["collectives"] if each["kind"] == kind)


def test_a_job_that_does_not_fit_says_what_would_and_then_does():
    job = (*large(256, 2048, layers=2), (8,), "h100", BF16, "6GiB")
    with pytest.raises(
        InfeasibleError, match=r"""outputs=\('loss',\); split the batch, with microbatches="auto"; add"""
    ):
        plan(*job)
    found = plan(*job, microbatches="auto", outputs=("loss",))
    assert found.microbatches > 1 and found.peak_memory <= 6 << 30 and not found.advice
    with pytest.raises(InfeasibleError, match="Add devices: the parameters"):
        plan(*job[:-1], "100MiB", microbatches=2)


def test_more_microbatches_are_tried_when_the_guess_misses_memory():
    job = (*large(256, 2048, layers=2), (8,), "h100", BF16, "2GiB")
    with (
        mock.patch.object(Guess, "of", lambda self, config, budget: (config.loop.count, 1 / config.loop.count)),
        mock.patch.object(search, "_MOST_CONFIGS", 1),
    ):
        found = plan(*job, microbatches="auto", outputs=("loss",), roles=("fsdp",))
    assert found.microbatches >= 8 and found.peak_memory <= 2 << 30


@pytest.mark.parametrize("role", ["fsdp", P])
def test_returned_logits_are_in_the_guess_and_in_the_advice(role):
    job, options = (*large(128, 512, 4, 64_000), (4,), "h100", BF16), {"microbatches": 32, "roles": (role,)}
    with (
        mock.patch.object(search, "_solve_configs", wraps=search._solve_configs) as solve,
        pytest.raises(InfeasibleError) as error,
    ):
        plan(*job, "1GiB", offload="none", **options)
    guesses, needed = [each.least_nbytes for each in solve.call_args.args[0]], error.value.smallest_nbytes
    assert min(guesses) == pytest.approx(needed, rel=0.1)
    found = plan(*job, 3 * needed // 2, **options)
    assert found.advice.endswith("with outputs=('loss',).") and found.advice in str(found)


def test_a_search_that_runs_out_of_time_repeats_the_advice_so_far():
    def solve_one(ranked, fastest, *args):
        fastest.solve(ranked[0].config, 0)
        with mock.patch.object(Clock, "check", side_effect=out_of_time()):
            fastest.solve(ranked[1].config, 0)

    with (
        mock.patch.object(search, "_solve_configs", solve_one),
        pytest.raises(TimeoutError, match=r"Raise time_limit. .* No plan fits in 2.0 GiB .*outputs=\('loss',\)"),
    ):
        plan(*large(256, 2048, layers=2), (8,), "h100", BF16, "2GiB", microbatches="auto")


def test_a_wrong_guess_is_not_followed_by_the_same_pipeline_on_other_axes():
    def guessed(self, config, budget):
        is_favoured = config.loop.stage_axis == 0 and config.mesh[0] == 2 and config.order == Order()
        is_favoured &= config.loop.count == 2 and config.tensor_axis is config.context_axis is None
        return (1e-6 * len(config.mesh) if is_favoured else 1e-4), 0

    with (
        mock.patch.object(Guess, "of", guessed),
        mock.patch.object(search, "_MOST_CONFIGS", 2),
        mock.patch.object(Fastest, "solve", autospec=True, side_effect=Fastest.solve) as solve,
    ):
        plan(*large(layers=2), 8, "h100", BF16, microbatches="auto", outputs=("loss",))
    first, second = (call.args[1] for call in solve.call_args_list if not call.args[1].is_plain)
    assert first.mesh == (2, 4) and guessed(None, second, 0)[0] == 1e-4


def test_weights_travel_once_a_step_unless_memory_is_short():
    job, options = (*large(32, 128), (8,), "h100", BF16), {"microbatches": 4, "roles": ("fsdp",), "outputs": ("loss",)}
    roomy, tight = plan(*job, **options), plan(*job, "2.2GiB", **options)
    assert 2 * calls(roomy, "reduce-scatter") < calls(tight, "reduce-scatter")
    assert roomy.step_time < tight.step_time and roomy.details["peak_nbytes"]["gradients"] > 2 << 30


def on_four_nodes(mesh_shape, **options):
    job = large(128, 1024, 16, 4096)
    return plan(*job, mesh_shape, SLOW_NETWORK, BF16, microbatches="auto", outputs=("loss",), **options)


@pytest.fixture(scope="module")
def pipelined():
    return on_four_nodes(32)


def test_a_slow_network_gets_a_pipeline(pipelined):
    assert (pipelined.mesh_shape[0], pipelined.roles[0], pipelined.axis_names[0]) == (4, P, "pp")
    hsdp = on_four_nodes((4, 8), roles=("data", "fsdp"))
    assert hsdp.roles == ("data", "fsdp") and pipelined.step_time < hsdp.step_time


def test_a_tensor_axis_sends_shards_between_stages():
    with mock.patch("autoparallel.driver.write_plan", wraps=write_plan) as written:
        on_four_nodes((4, 8), roles=(P, "tensor"))
    simulation = written.call_args.args[1].simulation
    rows = simulation.schedule.microbatching.parts.sizes[0]
    assert statistics.median(nbytes for nbytes, _ in simulation.sends.values()) == rows * 1024 * 2048 * 2 // 8


def test_only_the_stages_in_different_nodes_send_over_the_network():
    inside, across, unknown = (send_cost(0, (4, 4), SLOW_NETWORK, ends)[1] for ends in ((0, 1), (1, 2), None))
    assert 100 * inside < across == unknown


def test_the_summary_and_the_report_show_the_stages(pipelined):
    first, *_, last = stages = pipelined.details["stages"]
    assert "model.embed_tokens" in first["modules"] and "lm_head" in last["modules"]
    assert pipelined.peak_memory == max(each["peak_memory"] for each in stages)
    assert sum(pipelined.details["seconds"].values()) == pytest.approx(pipelined.step_time)
    for text in (str(pipelined), render(pipelined)):
        assert "through 4 stages over pp" in text and "Stages" in text and "ubbles" in text
    assert "over pp" not in pipelined.explain("model.layers.3.mlp.up_proj")


@pytest.mark.parametrize("changes", [{"stage_axis": 7}, {"cuts": [5, 9]}, {"cuts": [9, 5, 1]}, {"lead": 0}], ids=str)
def test_a_damaged_pipeline_does_not_open(pipelined, tmp_path, changes):
    pipelined.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == pipelined
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields | {"loop": fields["loop"] | changes}))
    with pytest.raises(ValueError, match="is a damaged plan"):
        Plan.load(path)


@pytest.mark.parametrize(
    ("roles", "stored", "words"),
    [
        (("data", "fsdp"), "R", "data-parallel over dp, FSDP over tp"),
        (("fsdp", "tensor"), "S0", "FSDP over dp, column-parallel over tp"),
        (("data", "context"), "R", "data-parallel over dp, sequence-parallel with FSDP over tp"),
    ],
    ids=str,
)
def test_roles_hold_the_axes_to_the_usual_layouts(roles, stored, words):
    found = plan(*large(layers=1), (2, 4), "h100", BF16, roles=roles)
    assert found.roles == roles and found.parameters["model.layers.0.mlp.up_proj.weight"].placements[0] == stored
    assert words in found.explain("model.layers.0.mlp.up_proj")


def test_free_axes_are_described():
    assert plan(*large(layers=1), (2, 4), "h100", BF16, pins={"*.weight": ("R", "S0")}).roles[0] == "data"


def _drawn(mesh):
    model, inputs = models.gpt2(6, 4, n_layer=1)
    with AutoParallel(model, lambda: inputs, mesh, microbatches="auto") as autop:
        return [(each.microbatches, P in each.roles) for each in map(autop.random_placement, range(8))]


def test_random_plans_draw_microbatches_and_stages(ranks):
    counts, piped = zip(*ranks.run(_drawn, (2,))[0], strict=True)
    assert len(set(counts)) > 2 and set(piped) == {False, True}


def _from_a_file(mesh, path):
    torch.manual_seed(0)
    model, inputs = models.gpt2(5, 7, use_cache=False)
    with pytest.warns(match="made for another graph"):
        module = auto_parallel(model, mesh, inputs, plan=path)
    assert_same(seeded_step(module, inputs, mesh), step(model, inputs))
    with pytest.raises(ValueError, match="The plan has 4 microbatches"), pytest.warns():
        auto_parallel(model, mesh, inputs, plan=path, microbatches=2)


def test_a_pipelined_plan_applies_to_other_sizes(ranks, tmp_path):
    plan(*models.gpt2(8), (2,), microbatches=4, roles=(P,), outputs=("loss",)).save(tmp_path / "plan.json")
    ranks.run(_from_a_file, (2,), tmp_path / "plan.json")


def test_long_rows_on_many_devices_may_get_four_axes():
    def those_of_four_axes(ranked, *args, solve=search._solve_configs):
        solve([each for each in ranked[:3] if len(each.config.mesh) == 4], *args)

    with mock.patch.object(search, "_solve_configs", those_of_four_axes):  # the best of three axes is as fast
        found = plan(*large(8, 1 << 14, 4, 4096), 128, SLOW_NETWORK, BF16, microbatches="auto", outputs=("loss",))
    assert found.axis_names == ("pp", "dp", "cp", "tp") and found.roles[:3] == ("pipeline", "fsdp", "context")
    # The solver is free to use the last axis otherwise, but only where that beats tensor parallelism.
    (standard,) = found.details["baselines"]
    assert "tensor and context" in standard["name"] and found.step_time <= standard["step_time"]


def test_a_prime_count_of_rows_needs_no_microbatches_of_one_row():
    found = plan(*large(61, 2048, 2), (2,), "h100", BF16, "8GiB", microbatches="auto", outputs=("loss",))
    assert 1 < found.microbatches < 31
