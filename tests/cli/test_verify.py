import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from autoparallel import AutoParallel
from autoparallel.cli.checks.parallel import check_plans
from autoparallel.cli.checks.reference import Reference
from autoparallel.cli.checks.step import relative_error
from autoparallel.cli.target import Target
from tests.cli.conftest import TINY_GPT2


def verify(ranks, target, mesh=(2, 2), plans=4):
    target = Target(f"tests.cli.targets:{target}") if isinstance(target, str) else target
    return ranks.run(check_plans, mesh, target.load, {}, plans)[0]


def test_the_command_names_the_module_with_a_wrong_rule(cli):
    code, out, _ = cli("verify tests.cli.targets:wrong_rule --mesh 2 --random 0")
    assert code == 1
    assert "The first module that differs is middle: in forward, cli_tests::centre" in out
    assert "gives other numbers when it is split" in out


def test_an_error_on_the_ranks_gets_one_line(refuses):
    refuses("verify tests.cli.targets:mlp --mesh 1 --pin nothing=R", "'nothing' matches no")


def test_a_wrong_rule_in_backward_is_blamed_and_not_the_gradients_that_it_spoils(ranks):
    verdict = verify(ranks, "wrong_backward_rule")
    assert not verdict.passed
    assert "is middle: in backward, cli_tests::centre" in str(verdict)
    assert "gives other numbers when it is split" in str(verdict)


def _blamed_on_sub_axes(mesh):
    with mock.patch.object(AutoParallel, "optimize_placement", lambda autop: autop.random_placement(1)):
        return check_plans(mesh, Target("tests.cli.targets:other_when_traced").load, {}, 0)


def test_a_difference_is_located_under_a_plan_on_sub_axes(ranks):
    assert "is middle: its captured graph" in str(ranks.run(_blamed_on_sub_axes, (4,))[0])


def test_a_rule_is_tried_on_the_splits_that_no_plan_took(ranks):
    verdict = verify(ranks, "rarely_wrong_rule", (2,), plans=0)
    assert not verdict.passed
    assert "is middle: in forward, cli_tests::centre_rows" in str(verdict)
    assert verify(ranks, "right_rule", (2,), plans=0).passed


def test_a_module_that_is_captured_wrongly_is_named(ranks):
    verdict = verify(ranks, "other_when_traced")
    assert not verdict.passed
    assert "is middle: its captured graph" in str(verdict)


def test_dropout_is_turned_off_and_batch_statistics_stay_on(ranks):
    verdict = verify(ranks, "dropout_and_statistics", plans=2)
    assert verdict.passed, verdict
    assert "turned off on both sides in: middle.0." in str(verdict)
    assert "Not compared" not in str(verdict)


def test_only_random_results_are_left_out(ranks):
    verdict = verify(ranks, "some_noise", (4,), plans=1)
    assert verdict.passed, verdict
    assert "because they are random: output['sample']." in str(verdict)


def test_a_stock_model_with_dropout_verifies(ranks, tmp_path, gpt2):
    verdict = verify(ranks, Target(str(tmp_path / gpt2), 4, 8), plans=1)
    assert verdict.passed, verdict
    assert "Not compared" not in str(verdict)


@pytest.mark.sweep
def test_the_command_tries_a_pipeline_too(cli, gpt2):
    code, out, _ = cli(f"verify {gpt2} --batch 4 --seq 8 --mesh 2 --random 0 --roles pipeline --outputs loss")
    assert code == 0 and "Best plan: " in out and "through 2 stages" in out


def test_a_model_that_is_all_noise_is_not_called_verified():
    with pytest.raises(ValueError, match="Nothing can be compared"):
        Reference(*Target("tests.cli.targets:all_noise").load())


def test_nan_and_missing_results_differ_and_equal_infinities_do_not():
    expected = torch.tensor([1.0, -float("inf"), 4.0])
    assert relative_error(torch.tensor([2.0, -float("inf"), 4.0]), expected) == 0.25
    assert relative_error(torch.tensor([float("nan"), -float("inf"), 4.0]), expected) == float("inf")
    assert relative_error(None, expected) == float("inf")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tests.cli.targets:mlp --mesh 8,8", "limit of 16 ranks"),
        ("tests.cli.targets:mlp --mesh 0", "--mesh takes"),
        ("tests.cli.targets:on_meta", "real weights"),
        ("huge.json --batch 4 --seq 8", "this machine has"),
    ],
)
def test_what_cannot_run_here_is_refused_before_any_rank_starts(refuses, arguments, cause):
    Path("huge.json").write_text(json.dumps(TINY_GPT2 | {"n_embd": 1 << 19}))
    refuses(f"verify {arguments}", cause)
