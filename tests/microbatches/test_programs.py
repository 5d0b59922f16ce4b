"""Random programs that return a loss, under random microbatches, stages and splits, on real ranks."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel
from tests import programs
from tests.parity import whole
from tests.test_programs import joined, placed

P = "pipeline"
MESHES = [
    ((2,), (P,)),
    ((3,), (P,)),
    ((2, 2), (P, None)),
    ((2,), None),
    ((2, 2), (None, P)),
    ((2, 2), None),
    ((3,), None),
]
LOSSES = [
    lambda y: y.square().mean(),
    lambda y: y.sin().sum() / 7,
    lambda y: F.mse_loss(y, torch.ones_like(y)),
    lambda y: F.cross_entropy(y.reshape(len(y), -1), (torch.arange(len(y)) % 3 == 1) * -100),
]


class WithLoss(nn.Module):
    def __init__(self, program, losses):
        super().__init__()
        self.program, self.losses = program, losses

    def forward(self, *inputs):
        outputs = self.program(*inputs)
        return sum(loss(y) for loss, y in zip(self.losses, outputs, strict=True)), *outputs


def results(model, inputs):
    outputs = model(*inputs)
    if outputs[0].requires_grad:
        (whole(outputs[0]) * 0.3).backward()
    found = {f"output {at}": joined(output) for at, output in enumerate(outputs)} | dict(model.named_buffers())
    found |= {f"grad {name}": joined(tensor.grad) for name, tensor in model.named_parameters()}
    found |= {f"grad {at}": joined(x.grad) for at, x in enumerate(inputs)}
    return {name: whole(tensor) for name, tensor in found.items()}


def check_program(mesh, roles, seed):
    """Returns the plan, which has one microbatch where the program mixes its rows."""
    draw = random.Random(seed)
    rows = draw.choice([2, 3, 4, 5, 6, 8, 12])
    program, inputs = programs.build(seed, rows)
    model = WithLoss(program, [draw.choice(LOSSES) for _ in program.returned])
    options = [Shard(0), Shard(0), Replicate(), Shard(1)]
    placements = [[draw.choice(options) for _ in mesh.shape] for _ in inputs]
    expected = results(copy.deepcopy(model), copy.deepcopy(inputs))
    try:
        for count in (draw.randint(2, min(rows, 5)), 1):
            with AutoParallel(model, lambda: inputs, mesh, microbatches=count, roles=roles) as autop:
                autop.add_input_constraints(placements)
                if seed % 4 == 3:  # a bound has the stages share every parameter, or each hold a copy
                    autop.add_parameter_memory_constraint(high=1.0)
                try:
                    plan = autop.random_placement(seed) if seed % 10 else autop.optimize_placement()
                except ValueError as error:
                    assert count > 1 and "mixes the samples" in str(error), error
                    continue
                module = autop.apply_placement(plan)
                break
        actual = results(module, [placed(x, mesh, where) for x, where in zip(inputs, placements, strict=True)])
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}: {[list(x.shape) for x in inputs]} as {placements}", *program.text]))
        raise
    return plan


def plans_of(ranks, seeds):
    meshes = (MESHES[seed % len(MESHES)] for seed in seeds)
    return [ranks.run(check_program, mesh, roles, seed)[0] for seed, (mesh, roles) in zip(seeds, meshes, strict=True)]


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(3), marks=pytest.mark.quick),
        range(3, 7),
        pytest.param(range(7, 21), marks=pytest.mark.sweep),
        *(pytest.param(range(first, first + 50), marks=pytest.mark.sweep) for first in range(21, 521, 50)),
    ],
    ids=str,
)
def test_random_programs_equal_eager(ranks, seeds):
    plans = plans_of(ranks, seeds)
    assert sum(plan.microbatches > 1 for plan in plans) > len(seeds) / 2
    assert len(seeds) < 10 or any(
        "@" in code for plan in plans for each in plan.parameters.values() for code in each.placements
    )
    assert len(seeds) < 50 or any(plan.loop and plan.loop.folds for plan in plans)
