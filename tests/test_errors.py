"""Bad input gets a clear error on every rank, and the ranks can go on afterwards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from autoparallel import AutoParallel, ForwardInputs, InfeasibleError, auto_parallel, plan
from tests import models
from tests.parity import by_batch

S0, R = Shard(0), Replicate()


def session(mesh, model=None):
    torch.manual_seed(0)
    ours, args = models.mlp()
    return AutoParallel(model or ours, lambda: args, mesh)


def bad_constraints(mesh):
    with session(mesh) as autop:
        for message, call in [
            ("2 input constraints for 1 input", lambda: autop.add_input_constraints([(S0, R), (S0, R)])),
            ("1 placements.*mesh of 2 axes", lambda: autop.add_input_constraints([(S0,)])),
            ("has 2 dimensions", lambda: autop.add_output_constraints([(Shard(2), R)])),
            ("tuple with one placement", lambda: autop.add_output_constraints([S0])),
            ("matches no parameter.*'0.weight'", lambda: autop.pin("0.wieght", (S0, R))),
            ("not an amount of memory", lambda: autop.add_memory_budget("lots")),
            ("low <= high", lambda: autop.add_parameter_memory_constraint(0.9, 0.1)),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        earlier = autop.optimize_placement()
        autop.add_parameter_memory_constraint(high=0.1)
        with pytest.raises(InfeasibleError, match=r"high=0.1.*from 0.25 to 1"):
            autop.optimize_placement()
        return autop.apply_placement(earlier)(torch.ones(4, 12)).shape[1]


def test_bad_constraints_are_named_and_earlier_plans_still_apply(ranks):
    assert ranks.run(bad_constraints, (2, 2)) == [12] * 4


def bad_calls(mesh):
    with session(mesh) as autop:
        autop.add_output_constraints([(S0, R)])
        module = autop.apply_placement()
    good = torch.ones(4, 12)
    for message, value in [
        (r"shape \(8, 12\), but the plan expects \(4, 12\)", torch.ones(8, 12)),
        (r"shape \(6, 12\), but the plan expects \(8, 12\)", by_batch(torch.ones(6, 12), mesh)),
        ("dtype torch.float64", good.double()),
        (r"expects \(Shard\(0\), Replicate\(\)\)", distribute_tensor(torch.ones(8, 12), mesh, (R, R))),
        (r"shape \(5, 12\)", torch.ones(5, 12) if dist.get_rank() == 2 else good),
    ]:
        with pytest.raises(ValueError, match=message):
            module(value)
    return module(good).shape


def test_a_wrong_input_on_any_rank_raises_on_all(ranks):
    assert ranks.run(bad_calls, (2, 2)) == [(4, 12)] * 4


class FailsOnRankZero(nn.Linear):
    def forward(self, x):
        if dist.get_rank() == 0:
            raise OSError("the disk is on fire")
        return super().forward(x)


def failures_on_one_rank(mesh):
    with pytest.raises(Exception, match="the disk is on fire"), session(mesh, FailsOnRankZero(12, 3)):
        pass
    with pytest.raises(Exception, match="a typo"), session(mesh) as autop:
        if dist.get_rank() == 0:
            raise KeyError("a typo")
        autop.optimize_placement()
    width = 5 if dist.get_rank() == 3 else 4
    with pytest.raises(ValueError, match=r"different models: weight is .*4, 12.* on rank 0 and .*5, 12.* on rank 3"):
        session(mesh, nn.Linear(12, width)).__enter__()
    with pytest.raises(ValueError, match=r"different models: the digest.*negative_slope is 0.0 on rank 0"):
        session(mesh, nn.LeakyReLU(0.1 * dist.get_rank())).__enter__()
    with session(mesh) as autop:
        return autop.optimize_placement()


def test_a_failure_or_another_model_on_one_rank_raises_on_all(ranks):
    first, *others = ranks.run(failures_on_one_rank, (4,))
    assert others == [first] * 3


def foreign_plans(mesh):
    with session(mesh) as autop:
        for message, foreign in [
            (r"mesh of shape \(4,\), but this mesh has shape \(2, 2\)", plan(*models.mlp(), (4,))),
            (r"parameter 0.weight is float32 of shape \(24, 12\)", plan(*models.mlp(hidden=24), (2, 2))),
            ("model has the parameter 0.bias", plan(*models.mlp(bias=False), (2, 2))),
        ]:
            with pytest.raises(ValueError, match=message):
                autop.apply_placement(foreign)
    return True


def test_a_plan_for_another_model_or_mesh_is_refused_with_the_difference(ranks):
    assert all(ranks.run(foreign_plans, (2, 2)))


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return {"y": super().forward(x) * scale, "scale": scale}


def changed_constant(mesh):
    sample = distribute_tensor(torch.ones(8, 12), mesh, (Shard(1), S0))
    module = auto_parallel(Scaled(12, 6), mesh, ForwardInputs((sample,), {"scale": 2}), {"y": (R, Shard(1))})
    return [(output["y"].placements, output["scale"]) for output in (module(sample, scale=3), module(sample, 2))]


def test_auto_parallel_reads_placements_from_samples_and_keeps_them_when_a_constant_changes(ranks):
    assert ranks.run(changed_constant, (2, 2)) == [[((R, Shard(1)), 3), ((R, Shard(1)), 2)]] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh_shape": (0, 2)}, "positive whole numbers"),
        ({"mesh_shape": (2,) * 5}, "past the limit"),
        ({"cluster": "h1000"}, "h1000"),
        ({"optimizer": "adma"}, "Unknown optimizer"),
        ({"recompute": "some"}, "Unknown recompute"),
        ({"time_limit": 0}, "time_limit"),
        ({"pins": {"nothing.*": (S0, R)}}, "matches no parameter"),
    ],
)
def test_bad_arguments_to_plan_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        plan(*models.mlp(), **{"mesh_shape": (2, 2)} | options)
