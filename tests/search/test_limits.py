"""Past the limits a job is refused before it is captured. Below them, planning does not grow with the job."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from autoparallel import AutoParallel, ForwardInputs, auto_parallel, driver, limits, plan
from autoparallel.microbatches import schedule, simulation
from autoparallel.microbatches.guess import Guess
from autoparallel.microbatches.loop import Loop, Order
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.search import clock
from autoparallel.search.settings import Constraints
from tests.paths import ROOT
from tests.search.planning import planner_for


class Stack(nn.Module):
    def __init__(self, layers=4, width=512):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(layers)))

    def forward(self, x):
        return self.layers(x).square().mean()


def rows(*shape):
    return torch.empty(*shape, 512, device="meta")


def _refusals(mesh):
    def entered(model, inputs, **options):
        with AutoParallel(model, lambda: inputs, mesh, **options):
            pass

    entry_points = [
        lambda model, inputs, **options: plan(model, inputs, (2,), **options),
        lambda model, inputs, **options: auto_parallel(model, mesh, inputs, **options),
        entered,
    ]
    jobs = [
        (Stack(), rows(10**10), {}, r"args\[0\] has 10,000,000,000 rows, which is past the limit of 1,073,741,824"),
        (Stack(), ForwardInputs((), {"x": rows(2, limits.MAX_LENGTH + 1)}), {}, "x has 16,777,217 positions in a row"),
        (Stack(), rows(1 << 20, 1 << 20), {}, "positions in all its rows"),
        (Stack(limits.MAX_LAYERS + 1), rows(2), {}, "layers has 1,025 layers"),
        (Stack(), rows(10**6), {"microbatches": 10**6}, "1,000,000 microbatches"),
    ]
    with mock.patch.object(driver, "capture_portable", side_effect=AssertionError("captured")):
        for enter in entry_points:
            for model, inputs, options, message in jobs:
                with pytest.raises(ValueError, match=message):
                    enter(model, inputs, **options)
        with pytest.raises(ValueError, match="4,096 stages"):
            plan(Stack(), rows(2), (4096,), roles=("pipeline",))


def test_every_entry_point_refuses_before_it_captures(ranks):
    ranks.run(_refusals, (2,))


@pytest.mark.parametrize(
    ("line", "layers", "cause"),
    [
        (f"plan . --mesh 2 --batch {'9' * 20} --seq 8", 2, "99,999,999,999,999,999,999 rows"),
        ("plan . --mesh 2 --batch 8 --seq 8 --microbatches 1000000", 2, "1,000,000 microbatches"),
        ("verify . --batch 8 --seq 1000000000", 2, "positions in a row"),
        ("capture . --batch 8 --seq 8", 10**9, "num_hidden_layers in . has 1,000,000,000 layers"),
    ],
)
def test_the_command_line_refuses_before_it_imports_torch(tmp_path, line, layers, cause):
    config = {"model_type": "gemma3", "text_config": {"num_hidden_layers": layers, "vocab_size_per_layer": 10**6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules['torch'] = None; import autoparallel.cli as cli"
    command = [sys.executable, "-c", f"{code}; sys.exit(cli.main())", *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and cause in result.stderr and "past the limit" in result.stderr


def test_the_manual_states_each_limit():
    manual = (ROOT / "docs/limits.md").read_text()
    stated = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert all(f"{value:,}" in manual or f"2^{value.bit_length() - 1}" in manual for value in stated)


def test_a_step_whose_bytes_would_overflow_is_refused():
    with pytest.raises(ValueError, match="bytes in its tensors"):
        plan(Stack(), rows(1 << 12, 1 << 24, 1 << 12), (1,))


def test_the_work_does_not_grow_with_rows_or_microbatches():
    def timetable(stages, count, *rest, real=schedule.timetable):
        assert count < 4000
        return real(stages, count, *rest)

    with (
        mock.patch.object(schedule, "timetable", timetable),
        mock.patch.object(Guess, "of", autospec=True, side_effect=Guess.of) as guessed,
    ):
        plan(Stack(4, 8), torch.empty(735_134_400, 8, device="meta"), (2,), microbatches="auto")
        assert 1 < len({call.args[1].loop.count for call in guessed.call_args_list}) < 50  # of the rows' 1,344 divisors
        most = limits.MAX_MICROBATCHES
        found = plan(Stack(), rows(most), (2,), microbatches=most, roles=("pipeline",))
    assert found.microbatches == most and sum(found.details["seconds"].values()) == pytest.approx(found.step_time)


@pytest.mark.parametrize(
    ("stages", "count", "order"), [(2, 64, Order()), (4, 101, Order(2, 2, True)), (3, 70, Order(1, 2, True))]
)
def test_a_long_pipeline_is_priced_as_if_every_microbatch_were_played(stages, count, order):
    whole = planner_for(Stack(8), rows(64 * count), (stages,))
    config = MicrobatchConfig(whole.workload, (stages,), loop=Loop(count, 0), order=order)
    planner = config.planner(whole.settings, Constraints())
    best = planner.best()
    with mock.patch.object(simulation, "_MOST_TURNS", 1):
        assert len(simulation.counts_to_play(count, stages, order.rounds)) == 2
        shortened = planner.simulate(best.placed)
    assert shortened.stage_peaks == best.simulation.stage_peaks
    assert shortened.step_time == pytest.approx(best.simulation.step_time, rel=0.005)
    for ours, exact in zip(shortened.busy, best.simulation.busy, strict=True):
        assert sum(each.end - each.start for each in ours) == pytest.approx(
            sum(each.end - each.start for each in exact)
        )


def test_a_search_that_has_no_plan_long_after_its_limit_gives_up():
    assert plan(Stack(), rows(8), (2,), time_limit=1e-6).step_time > 0
    with mock.patch.object(clock, "_LEAST_CPU_SECONDS", 0), pytest.raises(TimeoutError, match="Raise time_limit"):
        plan(Stack(), rows(8), (2,), time_limit=1e-6)
