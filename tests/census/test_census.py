"""A few architectures of the census, and whether it notices what it is there to find."""

import contextlib
import json
import os
import time

import pytest
import torch

from tests.census import __main__ as census
from tests.census import trial
from tests.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """A pool of its own, since the census limits each rank's memory."""
    with contextlib.closing(Ranks(world=2)) as pool:
        yield pool


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("causal/olmo3", marks=pytest.mark.sweep),
        "masked/modernbert",
        pytest.param("seq2seq/t5", marks=pytest.mark.sweep),
    ],
)
def test_an_architecture_equals_one_process(ranks, name):
    result = census.examine(ranks, name, "auto_parallel", timeout=300)
    assert result.outcome == trial.EQUAL, result.detail
    assert result.rounds_lengths or not name.startswith("causal")


@pytest.mark.parametrize("name", ["masked/ibert", "masked/longformer"])
@pytest.mark.sweep
def test_an_architecture_that_cannot_be_captured_equals_ddp(ranks, name):
    result = census.examine(ranks, name, "parallelize", timeout=300)
    assert result.outcome == trial.EQUAL, result.detail


def _scales_a_gradient(model, mesh, sample):
    next(model.parameters()).register_hook(lambda gradient: gradient * 1.001)
    return model


_FAULTS = {
    "nothing": lambda model, mesh, sample: model,
    "a gradient": _scales_a_gradient,
    "a bad argument": lambda model, mesh, sample: trial.auto_parallel(model, None, sample),
    "an error of torch": lambda model, mesh, sample: torch.ones(2) + torch.ones(3),
    "a hang": lambda model, mesh, sample: time.sleep(60),
    "a death": lambda model, mesh, sample: os._exit(1),
}


def _add_faults(mesh):
    """Each is an entry point whose reference is the rank's own batch."""
    for name, parallelize in _FAULTS.items():
        trial.ENTRY_POINTS[name] = trial.EntryPoint(
            parallelize, lambda model, by_rank, rank: trial.step(model, by_rank[rank]), lambda module: 0
        )


@pytest.mark.sweep
def test_each_fault_gets_its_outcome(ranks):
    outcomes = []
    for fault in _FAULTS:
        ranks.run(_add_faults, (2,))
        ranks.run(trial.why_not_buildable, (2,), "causal/llama", fault)  # so that no import counts as a hang
        outcomes.append(census.examine(ranks, "causal/llama", fault, 5 if fault == "a hang" else 300).outcome)
    assert outcomes == [trial.EQUAL, trial.WRONG, trial.REFUSED, *[trial.CRASHED] * 3]


def test_a_run_resumes_from_its_results_and_fails_on_a_wrong_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    path = tmp_path / "results.jsonl"
    path.write_text(json.dumps({"name": "causal/llama", "outcome": "wrong", "detail": "", "captures": [2, 3]}) + "\n")
    assert census.main(["llama", "--results", str(path)]) == 1
    assert "0 equal, 0 refused, 0 not buildable, 1 wrong, 0 crashed" in capsys.readouterr().out
    assert census.main(["llama", "--results", str(path), "--again", "wrong", "--eager-only"]) == 0
