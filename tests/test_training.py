"""Stock Llama and GPT-2 on real ranks, against one process."""

import copy

import pytest
import torch

from autoparallel import AutoParallel
from tests import models
from tests.models import BF16
from tests.parity import TOLERANCE, by_batch, check_parity, mapped, relative_error, whole

MODELS = [models.llama, models.gpt2]


@pytest.mark.parametrize("build", [pytest.param(models.llama, marks=pytest.mark.quick), models.gpt2])
def test_loss_and_gradients_equal_one_process_on_two_axes(ranks, build, record_property):
    error = max(ranks.run(check_parity, (2, 2), build, seeds=(0, 1, 2)))
    record_property("error", error)
    assert error <= TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("build", MODELS)
def test_loss_and_gradients_equal_one_process_on_one_axis(ranks, build):
    assert max(ranks.run(check_parity, (4,), build, seeds=(3, 4, 5))) <= TOLERANCE


def ten_steps(model, batches):
    # Adam divides a gradient by its own size, so a large eps keeps it from inflating those that are only rounding.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    history = []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        history.append([whole(loss).item(), whole(norm).item()])
    return torch.tensor(history)


def train_both(mesh, build, seed, policy=None):
    torch.manual_seed(0)
    model, inputs = build()
    batches = torch.randint(20, (10, *inputs.kwargs["input_ids"].shape))
    reference = copy.deepcopy(model).to(mesh.device_type)
    expected = ten_steps(reference, batches.to(mesh.device_type))
    with AutoParallel(model, lambda: inputs, mesh, policy) as autop:
        if seed is None:
            autop.add_parameter_memory_constraint()
        module = autop.apply_placement(autop.optimize_placement() if seed is None else autop.random_placement(seed))
    actual = ten_steps(module, [by_batch(ids, mesh) for ids in batches])
    assert expected[-1, 0] < expected[0, 0]
    assert (expected[:, 1] > 0.5).all(), "the clipping must bind"
    weights = zip(module.parameters(), reference.parameters(), strict=True)
    return {
        "loss": relative_error(actual[:, 0], expected[:, 0]),
        "norm": relative_error(actual[:, 1], expected[:, 1]),
        "weights": max(relative_error(ours, theirs, floor=1e-2) for ours, theirs in weights),
    }


@pytest.mark.parametrize(
    ("build", "shape", "seed"),
    [
        pytest.param(models.llama, (2, 2), None, marks=pytest.mark.quick),
        pytest.param(models.llama, (4,), 1, marks=pytest.mark.sweep),
        pytest.param(models.gpt2, (2, 2), 2, marks=pytest.mark.sweep),
        (models.gpt2, (4,), None),
    ],
)
def test_ten_clipped_adamw_steps_equal_one_process(ranks, build, shape, seed, record_property):
    error = max(max(errors.values()) for errors in ranks.run(train_both, shape, build, seed))
    record_property("error", error)
    assert error <= TOLERANCE


def test_bf16_training_follows_one_process_in_fp32(ranks):
    assert 0 < ranks.run(train_both, (2, 2), models.llama, None, BF16)[0]["loss"] <= 2**-7


@pytest.mark.cuda
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_nccl_ranks_equal_one_process(cuda_ranks, build, shape):
    assert max(cuda_ranks.run(check_parity, shape, build)) <= TOLERANCE


@pytest.mark.cuda
def test_bf16_training_on_nccl_follows_one_process(cuda_ranks):
    assert cuda_ranks.run(train_both, (2, 2), models.llama, None, BF16)[0]["loss"] <= 2**-7


def attention_calls(mesh):
    model, inputs = models.llama(length=32, hidden_size=128)
    with AutoParallel(model, lambda: inputs, mesh, BF16) as autop:
        module = autop.apply_placement()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        module(**mapped(inputs, lambda ids: by_batch(ids, mesh)).kwargs).loss.backward()
    return [(event.name, event.concrete_inputs) for event in profile.events() if "scaled_dot_product" in event.name]


@pytest.mark.parametrize("pool", ["ranks", pytest.param("cuda_ranks", marks=pytest.mark.cuda)])
def test_attention_runs_fused_and_causal(request, pool):
    calls = request.getfixturevalue(pool).run(attention_calls, (2,))[0]
    assert len(calls) == 4
    assert all("math" not in name and any(arg is True for arg in args) for name, args in calls)
