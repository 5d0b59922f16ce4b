"""A model that loops over a set runs in another order in each process. That is no difference between ranks or plans."""

import copy
import warnings
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoparallel import AutoParallel, Plan, auto_parallel, plan
from autoparallel.ir.names import node_names
from autoparallel.runtime.module import runner_of
from autoparallel.schedule.instructions import move_of
from autoparallel.search.matching import mismatch, read_plan
from autoparallel.search.planner import Planner
from tests import zoo
from tests.parity import assert_same, by_batch, check_parity, objective, whole

NAMES = {"a", "b", "c", "d"}
WIDTH = 8


class Branches(nn.Module):
    """`body(self, h, x)` loops over `names`, which stands for a set."""

    def __init__(self, body, names, registered=("a", "b", "c", "d")):
        super().__init__()
        torch.manual_seed(0)
        self.stem, layers = nn.Linear(WIDTH, WIDTH), {name: nn.Linear(WIDTH, WIDTH) for name in sorted(NAMES)}
        self.heads = nn.ModuleDict([(name, layers[name]) for name in registered])
        self.conv, self.tables = nn.Conv1d(WIDTH, WIDTH, 1), {name: torch.randn(WIDTH) for name in sorted(NAMES)}
        self.body, self.names, self.kept = body, names, {}

    def forward(self, x):
        return self.body(self, self.stem(x), x)


def independent(self, h, x):
    y = {name: self.heads[name](h).tanh() for name in self.names}
    return y["a"] * y["b"] - y["c"] / (2 + y["d"])


def summed(self, h, x):
    return sum(self.heads[name](h * ord(name)).sin() for name in self.names)


def accumulated(self, h, x):
    total = torch.zeros_like(h)
    for name in self.names:
        total += h.cos() if name == "a" else self.heads[name](h)
    return total


def stacked(self, h, x):
    losses = [self.heads[name](h).square().mean() for name in self.names]
    return torch.stack(losses).mean(), torch.stack([self.heads[name](x) for name in self.names], 1).sum(1)


def masked(self, h, x):
    keep = torch.ones_like(x, dtype=torch.bool)
    for name in self.names:
        keep = keep & (x.roll(ord(name), -1) > -1)
    return h * keep


def with_constants(self, h, x):
    return sum((h * self.tables[name]).sin() + h.pow(2) * torch.tensor(ord(name) / 99) for name in self.names)


def with_other_strides(self, h, x):
    """The gradient of `h` has the strides of its first term, so only some ranks copy it for the stem's backward."""
    return sum(self.conv(h.mT).mT if name < "c" else self.heads[name](h) for name in self.names)


def in_a_dict(self, h, x):
    return {name: self.heads[name](h).sum() for name in self.names}


def stored(self, h, x):
    self.kept = {name: self.heads[name](h).square().sum() for name in self.names}
    return h


BODIES = [independent, summed, accumulated, stacked, masked, with_constants, with_other_strides, in_a_dict, stored]


def sample():
    return torch.randn(4, 3, WIDTH, generator=torch.Generator().manual_seed(0))


def own_order():
    return ["abcd", "dcba", "cadb", "bdac"][dist.get_rank()]


def _train(model, x):
    output = model(x)
    results = (output if isinstance(output, dict) else {"output": output}) | model.kept
    results = {name: results[name] for name in sorted(results)}
    objective(results).backward()
    results = {name: value[0] if isinstance(value, tuple) else value for name, value in results.items()}
    return results | {f"grad {name}": each.grad for name, each in sorted(model.named_parameters())}


def _code(module):
    """The ops and collectives that this rank runs in forward and in backward, in order."""
    program = next(iter(runner_of(module).captures.latest.wirings.values())).program
    phases = program.schedule.forward, program.schedule.backward(frozenset(program.tangents.values()))
    positions = program.placed.graph.position
    return [(type(x).__name__, positions.get(x.node), repr(move_of(x))) for phase in phases for x in phase.instructions]


def _agree(mesh, body, dynamic=False):
    model, x = Branches(body, own_order()), sample()
    with AutoParallel(model, lambda: x, mesh, dynamic=dynamic) as autop:
        module = autop.apply_placement(autop.random_placement(1))
    assert_same(_train(module, by_batch(x, mesh)), _train(model, x))
    code = _code(module)
    with torch.no_grad():  # this captures again
        module(by_batch(x, mesh))
    assert len(runner_of(module).captures) == 2
    return code


@pytest.mark.parametrize(
    "body", [pytest.param(b, marks=[pytest.mark.quick] * (b is with_other_strides)) for b in BODIES]
)
def test_ranks_that_loop_in_different_orders_run_one_schedule(ranks, body):
    first, *others = ranks.run(_agree, (2, 2), body, timeout=120)
    assert all(code == first for code in others)


@pytest.mark.quick
def test_sizes_may_be_symbolic(ranks):
    ranks.run(_agree, (2,), summed, dynamic=True, timeout=120)


def _registered_in_set_order(mesh):
    model, x = Branches(summed, own_order(), registered=own_order()), sample()
    reference, module = copy.deepcopy(model), auto_parallel(model, mesh, (x,))
    assert_same(_train(module, by_batch(x, mesh)), _train(reference, x))
    for (name, ours), theirs in zip(module.named_parameters(), model.parameters(), strict=True):
        assert torch.equal(whole(ours), theirs) and torch.equal(theirs, reference.get_parameter(name))
    return list(module.state_dict()), len(runner_of(module).captures)


def test_parameters_are_listed_in_the_first_ranks_order(ranks):
    first, second = ranks.run(_registered_in_set_order, (2,), timeout=120)
    assert first == second == (list(Branches(summed, "").state_dict()), 1)


class ByName(Branches):
    def forward(self, batch):
        return sum(self.heads[name](x) for name, x in batch.items())


def _batch_in_set_order(mesh):
    model, batch = ByName(None, None), {name: sample() * ord(name) / 99 for name in own_order()}
    module = auto_parallel(model, mesh, (batch,), pad={f"args[0]['{name}']": 0 for name in sorted(NAMES)})
    rows = {name: x.chunk(2)[dist.get_rank()] for name, x in batch.items()}
    with torch.no_grad():  # this captures again
        torch.testing.assert_close(module(rows), model(rows))


def test_a_batch_may_list_its_tensors_in_any_order(ranks):
    ranks.run(_batch_in_set_order, (2,), timeout=120)


def chained(self, h, x):
    for name in self.names:
        h = self.heads[name](h)
    return h


def concatenated(self, h, x):
    return torch.cat([self.heads[name](h) for name in self.names], -1)


def weighted_by_place(self, h, x):
    return sum(self.heads[name](h) * at for at, name in enumerate(self.names))


def stacked_and_weighted(self, h, x):
    return (torch.stack([self.heads[name](h) for name in self.names], -1) * torch.arange(4)).sum(-1)


def in_a_list(self, h, x):
    return [self.heads[name](h) for name in self.names]


def _differ(mesh):
    models = [
        Branches(body, own_order())
        for body in (chained, concatenated, weighted_by_place, stacked_and_weighted, in_a_list)
    ]
    for model in [*models, nn.Sequential(OrderedDict((name, nn.Linear(WIDTH, WIDTH)) for name in own_order()))]:
        with pytest.raises(ValueError, match="The ranks hold different models"):
            auto_parallel(model, mesh, (sample(),))


def test_an_order_that_changes_the_result_is_a_difference(ranks):
    ranks.run(_differ, (2,), timeout=120)


def _applies(mesh, body):
    x = sample()
    with AutoParallel(Branches(body, "abcd"), lambda: x, mesh) as autop:
        saved = autop.random_placement(2)
    for order in ("dcba", "cadb"):
        model = Branches(body, order)
        with warnings.catch_warnings(action="error"), pytest.MonkeyPatch.context() as patch:
            patch.delattr(Planner, "best")
            module = auto_parallel(model, mesh, (x,), plan=saved)
        assert_same(_train(module, by_batch(x, mesh)), _train(model, x))
    return sorted(saved.ops), sorted(plan(model, (x,), (2,)).ops)


@pytest.mark.parametrize("body", [independent, accumulated, with_constants, stored])
def test_a_plan_applies_in_any_order(ranks, body):
    (saved, other), _ = ranks.run(_applies, (2,), body, timeout=120)
    assert saved == other


def _named_as_traced(mesh):
    model, inputs = zoo.build("gpt2")
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        new, workload, settings = autop.random_placement(0), autop._workload, autop._settings
    old = replace(new, ops=tuple(node_names(workload.graph, workload.joint, as_traced=True)), ops_as_traced=True)
    assert old.ops != new.ops and not mismatch(old, workload, (2,), settings)
    assert read_plan(old, workload, settings).choices == read_plan(new, workload, settings).choices


def test_a_plan_of_format_2_keeps_each_choice_with_its_op(ranks):
    ranks.run(_named_as_traced, (2,))


def gemma3():
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    return zoo.text("CausalLM", "gemma3_text", num_key_value_heads=2, head_dim=8, **kinds)


def _set_order(mesh):
    return list({"full_attention", "sliding_attention"})


def _saves(mesh, folder):
    """Each rank plans alone, under its own hash seed, and then both apply each of the plans."""
    model, inputs = gemma3()
    plan(model, inputs, (2,)).save(folder / f"{dist.get_rank()}.json")
    dist.barrier(mesh.get_group())
    plans = [Plan.load(folder / f"{rank}.json") for rank in range(2)]
    assert sorted(plans[0].ops) == sorted(plans[1].ops) and plans[0].graph_digest != plans[1].graph_digest
    with warnings.catch_warnings(action="error"):
        auto_parallel(model, mesh, inputs, plan=plans[1])


def test_gemma_3_trains_and_shares_plans_under_different_hash_seeds(ranks, tmp_path):
    one, other = ranks.run(_set_order, (2,))
    assert one != other
    ranks.run(check_parity, (2,), gemma3, seeds=(1,), optimal=False)
    ranks.run(_saves, (2,), tmp_path)
