"""Under `pad`, any model equals one process on the joined batch, or raises."""

import random
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autoparallel import ForwardInputs, auto_parallel
from autoparallel.runtime.runner import Runner
from tests.module.telling import gradients
from tests.padding import programs
from tests.padding.programs import PAD, Sequences, random_batch
from tests.parity import assert_same


def joined(batches):
    length = max(batch["ids"].shape[1] for batch in batches)
    return {
        name: torch.cat([F.pad(batch[name], (0, length - batch[name].shape[1]), value=fill) for batch in batches])
        for name, fill in PAD.items()
    }


def check_call(mesh, module, model, batches):
    """Returns what was rounded up. Without a loss inside the model, each rank takes a mean over its rows."""
    own, found = mesh.get_local_rank(0), []
    with mock.patch.object(Runner, "_run", autospec=True, side_effect=Runner._run) as run:
        for each, given in ((module, batches[own]), (model, joined(batches))):
            each.zero_grad()
            y, loss = each(**given)
            (((y.sin().sum(-1) * given["mask"]).sum(1)).mean() if loss is None else loss).backward()
            found.append({"y": y, "loss": loss} | gradients(each))
    start, (rows, length) = sum(len(batch["ids"]) for batch in batches[:own]), batches[own]["ids"].shape
    found[1]["y"] = found[1]["y"][start : start + rows, :length]
    assert all(x.isfinite().all() for x in found[1].values() if x is not None), "the reference is not finite"
    note = f"{model.steps}, {model.loss}, {[batch['ids'].shape for batch in batches]}"
    assert found[0]["y"].shape == found[1]["y"].shape, note
    assert_same(*found, tolerance=1e-7, note=note)
    return set(run.call_args.args[-1].rounded)


def parallel(mesh, model, length=32):
    sample = random_batch(3 * mesh.size(0), length, torch.Generator())
    return auto_parallel(model, mesh, ForwardInputs((), sample), pad=PAD, time_limit=5)


def _random_programs(mesh, seeds):
    counts = Counter()
    for seed in seeds:
        torch.manual_seed(seed)
        model, sizes, generator = programs.random_model(seed), random.Random(seed), torch.Generator().manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            module = parallel(mesh, model)
            for _ in range(2):
                rows = [sizes.randint(0, 4) for _ in range(mesh.size(0) - 1)] + [sizes.randint(1, 3)]
                lengths = [sizes.randint(2, 14) for _ in rows] if sizes.random() < 0.6 else [sizes.randint(2, 35)] * 4
                is_left = sizes.random() < 0.3
                batches = [random_batch(*size, generator, is_left) for size in zip(rows, lengths, strict=False)]
                try:
                    rounded = check_call(mesh, module, model, batches)
                    counts[f"equal, with {' and '.join(sorted(rounded)) or 'nothing'} rounded up"] += 1
                except ValueError as error:
                    assert "cannot be padded" in str(error)
                    counts["refused"] += 1
    return counts


@pytest.mark.parametrize(
    ("shape", "seeds"),
    [
        ((2,), range(8)),
        *(
            pytest.param((3,) if start % 250 == 200 else (2,), range(start, start + 50), marks=pytest.mark.sweep)
            for start in range(0, 1000, 50)
        ),
    ],
    ids=str,
)
def test_random_programs_equal_eager_or_raise(ranks, shape, seeds, capsys):
    counts = ranks.run(_random_programs, shape, seeds, timeout=3600)[0]
    with capsys.disabled():
        print(f"\n{len(seeds)} programs under pad, called twice: {dict(counts)}")
    assert counts["refused"] < sum(counts.values()) / 4


def _steps(mesh, steps, loss, sizes, is_left=False):
    torch.manual_seed(0)
    model, generator = Sequences(steps, loss), torch.Generator().manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        module = parallel(mesh, model)
        calls = [[random_batch(*size, generator, is_left) for size in each] for each in sizes]
        return [check_call(mesh, module, model, batches) for batches in calls]


def test_harmless_steps_have_their_rows_and_lengths_rounded_up(ranks):
    assert ranks.run(_steps, (2,), list(programs.HARMLESS), "tokens", [[(1, 11), (2, 9)]])[0] == [{"rows", "lengths"}]


@pytest.mark.quick
def test_pooling_by_the_mask_gets_no_added_row_that_would_give_nan(ranks):
    sizes = [[(2, 11), (1, 11)], [(1, 11), (3, 6)], [(0, 4), (3, 11)]]
    assert ranks.run(_steps, (2,), ["masked mean"], "outside", sizes)[0] == [{"lengths"}] * 3


@pytest.mark.parametrize(
    "step", ["last position", "convolution", "softmax pooling", "odd lengths", "counts in backward"]
)
def test_positions_that_would_change_a_result_are_not_added(ranks, step):
    assert ranks.run(_steps, (2,), [step], "tokens", [[(3, 11), (3, 11)]])[0] == [set()]


@pytest.mark.parametrize(("is_left", "rounded"), [(False, {"lengths"}), (True, set())])
def test_a_finite_mask_is_rounded_up_unless_it_hides_every_key_of_a_query(ranks, is_left, rounded):
    assert ranks.run(_steps, (2,), ["causal lowest"], "tokens", [[(3, 11), (3, 11)]], is_left)[0] == [rounded]


def test_no_row_is_added_whose_index_would_be_out_of_range(ranks):
    assert "rows" not in ranks.run(_steps, (2,), ["last by gather"], "tokens", [[(2, 11), (1, 11)]], timeout=60)[0][0]


def test_a_branch_on_a_single_row_is_seen(ranks):
    assert ranks.run(_steps, (2,), ["one row"], "tokens", [[(0, 8), (1, 8)], [(1, 8), (1, 8)]])[0] == [set(), {"rows"}]


@pytest.mark.sweep
@pytest.mark.parametrize("step", programs.OTHERS)
def test_each_step_equals_eager(ranks, step):
    ranks.run(_steps, (2,), ["linear", step, "gelu"], "tokens", [[(1, 5), (2, 5)], [(3, 11), (2, 11)]])
