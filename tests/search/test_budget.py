"""Memory budgets, recomputation, pins and saved plans."""

import contextlib
import copy
import re

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel, InfeasibleError, Plan, auto_parallel, plan
from autoparallel.runtime.module import runner_of
from autoparallel.schedule.collectives import Wait
from autoparallel.search.planner import Planner
from autoparallel.search.randomise import random_plan
from autoparallel.search.settings import Constraints
from tests import models
from tests.module.telling import gradients
from tests.parity import TOLERANCE, assert_same, by_batch, check_parity, mapped
from tests.search.planning import LiveBytes, collectives, planner_for, stored


def deep_llama():
    return models.llama(batch=8, length=64, num_hidden_layers=4, use_cache=False)


@pytest.fixture(scope="module")
def roomy():
    with torch.device("meta"):
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 4096}
        model, inputs = models.llama(16, 2048, num_hidden_layers=6, use_cache=False, **sizes)
    return planner_for(model, inputs, (2, 4), settings={"param_dtype": torch.bfloat16, "keeps_outputs": False})


def within(planner, **constraints):
    return Planner(planner.workload, planner.mesh, planner.settings, Constraints(**constraints))


def test_a_tighter_budget_recomputes_more_and_is_never_exceeded(roomy):
    free = within(roomy).best()
    assert not free.placed.recomputed
    times = [free.simulation.step_time]
    for share in (0.8, 0.55, 0.35):
        budget = int(free.simulation.peak_memory * share)
        planner = within(roomy, budget_nbytes=budget)
        best = planner.best()
        assert 0.85 * budget < best.simulation.peak_memory <= budget
        assert best.solution.gap <= 0.02
        assert all(best.seconds <= c.seconds for c in planner.styled.values() if c)
        times.append(best.simulation.step_time)
    assert times == sorted(set(times))


@pytest.mark.parametrize("out_of_time", [False, True])
def test_a_standard_layout_is_said_not_to_fit_only_if_its_search_had_the_time(roomy, monkeypatch, out_of_time):
    planner = within(roomy)

    def find_nothing(name):
        planner.deadline = -1 if out_of_time else planner.deadline

    monkeypatch.setattr(planner, "in_style", find_nothing)
    planner.best()
    assert list(planner.styled) == ([] if out_of_time else list(planner.styles))


def test_an_impossible_budget_names_the_pin_and_a_budget_that_fits(roomy):
    pins = {"lm_head.weight": ("R", "R")}
    with pytest.raises(InfeasibleError, match=r"No plan fits in 1.0 MiB.*lm_head.weight.*Replicate") as caught:
        within(roomy, budget_nbytes=1 << 20, pins=pins).best()
    smallest = int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])
    assert within(roomy, budget_nbytes=smallest, pins=pins).best().simulation.peak_memory <= smallest
    with pytest.raises(InfeasibleError):
        within(roomy, budget_nbytes=int(smallest * 0.9), pins=pins).best()


def test_collectives_of_weights_are_bucketed_per_block_and_hidden_behind_compute(roomy):
    flat = Planner(roomy.workload, (8,), roomy.settings, Constraints(pins={"*": ("S0",)})).best()
    kinds = [[kind for kind, _, nbytes in collectives(flat, phase) if nbytes > 1e6] for phase in (False, True)]
    assert 6 <= kinds[0].count("all_gather") <= 8
    assert 6 <= kinds[1].count("reduce_scatter") <= 8
    waiting = sum(event.end - event.start for event in flat.simulation.events if isinstance(event.instruction, Wait))
    assert waiting < 0.4 * sum(event.end - event.start for event in flat.simulation.transfers)


def test_pins_bind_parameters_and_module_outputs(roomy):
    pins = {"layers.*.mlp.up_proj.weight": ("S1", "S0"), "layers.1.input_layernorm": ("S0", "S1")}
    best = within(roomy, pins=pins).best()
    assert {codes for name, codes in stored(best).items() if "up_proj" in name} == {("S1", "S0")}
    (shared,) = roomy.workload.graph.users[roomy.workload.graph.module_outputs["model.layers.1.input_layernorm"][0]]
    assert [split.dim for split in best.placed.layout(shared.result)] == [0, 1]


def test_blocks_are_tied_so_depth_adds_no_variables():
    with torch.device("meta"):
        planners = [planner_for(*models.llama(num_hidden_layers=n, use_cache=False), (2, 2)) for n in (3, 6)]
        untied = planner_for(
            *models.llama(num_hidden_layers=3, use_cache=False), (2, 2), settings={"tie_blocks": False}
        )
    assert len(planners[0].variables.sizes) == len(planners[1].variables.sizes) < len(untied.variables.sizes)
    assert planners[0].best().solution.cost == pytest.approx(untied.best().solution.cost, rel=0.02)


def test_random_plans_draw_widely_and_respect_constraints():
    planner = planner_for(*deep_llama(), (2, 2), parameter_share=(None, 0.4), pins={"lm_head.weight": ("R", "S1")})
    drawn = [random_plan(planner, seed) for seed in range(5)]
    assert len({str(stored(candidate)) for candidate in drawn}) == 5
    assert all(stored(candidate)["lm_head.weight"] == ("R", "S1") for candidate in drawn)
    assert all(candidate.solution.usage[2] <= planner.limits(0)[2] for candidate in drawn)
    assert any(node.kind == "aten::mm" for candidate in drawn for node in candidate.placed.recomputed)
    kinds = {kind for candidate in drawn for kind, _, _ in collectives(candidate, backward=False)}
    assert kinds == {"all_gather", "reduce_scatter", "all_reduce", "all_to_all"}


def test_recompute_modes_trade_time_for_memory():
    model, inputs = deep_llama()
    plans = [plan(model, inputs, (1,), recompute=mode) for mode in ("none", "selective", "full")]
    assert plans[0].step_time < plans[1].step_time < plans[2].step_time
    assert plans[0].peak_memory > plans[1].peak_memory > plans[2].peak_memory


def test_a_device_count_searches_mesh_shapes_and_the_same_inputs_give_the_same_plan():
    with torch.device("meta"):
        model, args = models.mlp(64, 4096, 16384)
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    searched = plan(model, args, 16, **options)
    assert searched == plan(model, args, 16, **options)
    assert searched.total_time == min(
        plan(model, args, m, **options).total_time for m in [(16,), (2, 8), (4, 4), (8, 2)]
    )


def apply_loaded(mesh, path):
    def load_instead(autop):
        autop.optimize_placement = lambda: Plan.load(path)

    return check_parity(mesh, models.gpt2, seeds=(), constrain=load_instead)


def test_a_plan_made_offline_for_gpus_applies_from_its_file(ranks, tmp_path):
    offline = plan(*models.gpt2(), (2, 2), "h100", pins={"*.c_fc.weight": (Replicate(), Shard(1))}, recompute="full")
    offline.save(tmp_path / "plan.json")
    assert max(ranks.run(apply_loaded, (2, 2), tmp_path / "plan.json")) <= TOLERANCE


def measured_under_budget(mesh, share):
    torch.manual_seed(0)
    model, inputs = deep_llama()
    with AutoParallel(model, lambda: inputs, mesh, optimizer=None) as autop:
        budget = int(autop.optimize_placement().peak_memory * share)
        autop.add_memory_budget(budget)
        tight = autop.optimize_placement()
        module = autop.apply_placement(tight)
    local = mapped(inputs, lambda ids: by_batch(ids, mesh).to_local())
    tracker = LiveBytes()
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers(), *local.kwargs.values()):
            tracker.add(tensor)
    with tracker:
        outputs = module(**local.kwargs)
        outputs.loss.backward()
    constrain = lambda autop: autop.add_memory_budget(budget)  # noqa: E731
    error = check_parity(mesh, deep_llama, seeds=(), constrain=constrain, optimizer=None)
    return len(tight.recomputed), tracker.peak / budget, tracker.peak / tight.peak_memory, error


@pytest.mark.parametrize(("shape", "share"), [pytest.param((2, 2), 0.6, marks=pytest.mark.sweep), ((4,), 0.45)])
def test_a_budget_that_forces_recomputation_holds_on_real_ranks(ranks, shape, share):
    for recomputed, of_budget, of_prediction, error in ranks.run(measured_under_budget, shape, share):
        assert recomputed > 0
        assert of_budget <= 1
        assert of_prediction > 0.8
        assert error <= TOLERANCE


class Residual(torch.nn.Sequential):
    def __init__(self, width=128):
        block = [torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.GELU()]
        super().__init__(*(copy.deepcopy(torch.nn.Sequential(*block)) for _ in range(4)))

    def forward(self, x):
        for block in self:
            x = x + block(x)
        return x.square().mean()


def _under_its_own_peak(mesh, **options):
    """Return a model, its module and a batch. The budget is what the fastest plan needs for a single step."""
    torch.manual_seed(0)
    model, x = Residual(), torch.randn(512, 128)
    options = {"optimizer": None, "parameter_memory_budget": (None, None)} | options
    budget = runner_of(auto_parallel(copy.deepcopy(model), mesh, x, **options)).job.plan.peak_memory
    return model, auto_parallel(copy.deepcopy(model), mesh, x, memory_budget=budget, **options), x


def _plan_in_use(module):
    return runner_of(module).captures.latest.plan


def _accumulated(mesh, waits, options):
    model, module, x = _under_its_own_peak(mesh, **options)
    local, first, tracker = by_batch(x, mesh).to_local(), _plan_in_use(module), LiveBytes()
    for _ in range(2):
        module.zero_grad()
        module(local).backward()
    assert _plan_in_use(module) is first
    module(local).backward()  # it plans, with tensors of its own
    module.zero_grad()
    with torch.no_grad():
        for tensor in (*module.parameters(), local):
            tracker.add(tensor)
    for step in range(3):
        model(x).backward()
        with tracker, module.no_sync() if waits and step < 2 else contextlib.nullcontext():
            module(local).backward()
    assert_same(gradients(module), gradients(model))
    return tracker.peak / first.memory_budget


@pytest.mark.parametrize(
    ("waits", "options"), [(False, {}), (True, {"pad": {"x": 0}}), (False, {"microbatches": 2})], ids=str
)
def test_the_budget_holds_while_gradients_accumulate(ranks, waits, options):
    assert max(ranks.run(_accumulated, (2,), waits, options)) <= 1


def test_held_gradients_count_in_forward_and_backward_but_not_twice_in_the_optimizers_step():
    model, x = Residual(), torch.randn(4, 128)
    plain, held = (
        planner_for(model, x, (1,), settings={"keeps_gradients": keeps}).best().simulation.memory.sum(0)
        for keeps in (False, True)
    )
    assert set((held - plain)[:-1]) == {sum(parameter.nbytes for parameter in model.parameters())}
    assert held[-1] == plain[-1]


def _too_tight(mesh):
    model, x = Residual(), torch.randn(4, 128)
    with pytest.raises(InfeasibleError) as caught:
        auto_parallel(model, mesh, x, optimizer=None, memory_budget=1)
    smallest = int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])
    module = auto_parallel(model, mesh, x, optimizer=None, memory_budget=smallest)
    local = by_batch(x, mesh).to_local()
    for _ in range(2):
        loss = module(local)
        module.zero_grad()
        loss.backward()
    before = {name: gradient.clone() for name, gradient in gradients(module).items()}
    with pytest.raises(InfeasibleError, match=r"gradients from an earlier backward.*smallest budget that fits"):
        module(local).backward()
    assert all(torch.equal(before[name].to_local(), each.to_local()) for name, each in gradients(module).items())


def test_only_a_backward_that_finds_gradients_is_refused_where_nothing_has_room_for_them(ranks):
    ranks.run(_too_tight, (2,))
