"""What makes experts cheaper: relays inside a node, fused light ops, a head start, and split hidden units."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from autoparallel import AutoParallel, Plan, plan
from autoparallel.cost.cluster import PRESETS
from autoparallel.cost.moves import NETWORK_EFFICIENCY, NODE_EFFICIENCY, collective_cost
from autoparallel.ir.sharding.route import ALL_TO_ALL
from autoparallel.microbatches import configs, search
from autoparallel.ops.moe import cost, interpreter, routing, rules, running
from autoparallel.ops.moe.kinds import EXPERTS
from autoparallel.passes import order, overlap
from autoparallel.passes.head_start import start_early
from autoparallel.schedule.lower.rank import ProcessRankGroup
from autoparallel.search import roles as search_roles
from tests import zoo
from tests.ir.graphs import workload_of
from tests.models import BF16
from tests.ops.moe import forms
from tests.ops.moe.forms import mixture
from tests.ops.moe.test_forms import EDGES, in_rounds, require_sent
from tests.ops.moe.test_models import _rehearsed, plain
from tests.parity import assert_same, check_parity
from tests.runtime.tools import parallel, seeded_step

SWEEP = pytest.mark.sweep
PAIRS = replace(PRESETS["cpu"], devices_per_node=2, overlaps=True)
ROUTINGS = {"uneven": {"experts": 7, "k": 3, "rows": 7}} | EDGES


def some(cases, *default):
    return [pytest.param(case, marks=[SWEEP] * (case not in default)) for case in cases]


def _check(mesh, form, sizes, constrain=require_sent, **options):
    options = {"roles": ("expert",) * mesh.ndim, "cluster": PAIRS, "seeds": ()} | options
    with in_rounds():
        check_parity(mesh, functools.partial(mixture, form, **sizes), constrain=constrain, **options)


def _relayed(mesh, form, sizes):
    with (
        mock.patch.object(routing.Round, "relay", autospec=True, side_effect=routing.Round.relay) as relay,
        mock.patch.object(rules.Experts, "run", autospec=True, side_effect=rules.Experts.run) as run,
    ):
        _check(mesh, form, sizes)
    assert relay.called == (sizes.get("k", 2) > 1)
    assert form != "joined" or all(call.args[1].started is not None for call in run.call_args_list)


@pytest.mark.parametrize("edge", some(ROUTINGS, "uneven", "a rank has no expert", "a rank has no token"))
@pytest.mark.parametrize("form", some(["joined", "gathered", "inverted", "einsum"], "joined"))
@pytest.mark.parametrize("mesh", some([(4,), (2, 2)], (4,)), ids=str)
def test_relayed_tokens_that_leave_before_the_shared_expert_equal_one_process(ranks, mesh, form, edge):
    ranks.run(_relayed, mesh, form, ROUTINGS[edge])


def _sent_across(mesh, rewrites):
    """Return the tokens that forward sends to the other node and gets back from it, and how many need that node."""
    torch.manual_seed(0)
    model, inputs = mixture("joined", 8, 4, 8, width=12)
    node = mesh.get_rank() // 2
    choices = model.router(model.first(inputs.args[0].chunk(4)[mesh.get_rank()])).topk(4).indices
    module = parallel(model, inputs, mesh, roles=("expert",), cluster=PAIRS, rewrites=rewrites)
    with mock.patch.object(ProcessRankGroup, "send", autospec=True, side_effect=ProcessRankGroup.send) as send:
        seeded_step(module, inputs, mesh)
    wide = [call.args[2:] for call in send.call_args_list if call.args[1].shape[1:] == (12,)]
    forward, far = wide[: len(wide) // 2], slice(2 - 2 * node, 4 - 2 * node)
    return sum(forward[0][0][far]), sum(forward[-1][1][far]), int((choices // 4 != node).any(-1).sum())


def test_a_token_crosses_the_network_once_for_each_node_and_so_does_its_result(ranks):
    assert all(out == back == needed for out, back, needed in ranks.run(_sent_across, (4,), True))
    assert all(out == back > needed for out, back, needed in ranks.run(_sent_across, (4,), False))


def _rehearsed_fused(roles):
    """Inductor needs a GPU, so the fused steps run as they are traced."""
    with mock.patch.object(interpreter, "AnyLength", lambda function, _: lambda tensors, dims: function(*tensors)):
        steps_of = rules.steps_of
        with mock.patch.object(rules, "steps_of", lambda *args: steps_of(*args[:2], True, args[3])):
            return _rehearsed(mixture, ("joined",), roles, cluster=replace(PRESETS["h100"], devices_per_node=2))


def test_relays_and_fused_steps_run_on_fake_cuda_tensors(fake_cuda):
    (names,) = fake_cuda(_rehearsed_fused, ("expert", "expert"))
    assert {"aten::amax", "aten::clamp"} <= set(names)


def _fused(mesh, form, sizes, role, is_compiled):
    traced = []

    def as_traced(function, _):
        return lambda tensors, dims: traced.append(dims) or function(*tensors)

    steps_of = rules.steps_of
    options = {"roles": (role,), "recompute": "full", "constrain": None}
    if is_compiled:
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        _check(mesh, form, sizes, compile=True, **options)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before
    with (
        mock.patch.object(interpreter, "AnyLength", as_traced),
        mock.patch.object(rules, "steps_of", lambda *args: steps_of(*args[:2], True, args[3])),
    ):
        _check(mesh, form, sizes, **options)
    return len(traced)


@pytest.mark.parametrize("edge", some(ROUTINGS, "uneven"))
@pytest.mark.parametrize("form", some([*forms.ROUTED, "joined"], "unsorted"))
def test_the_code_that_is_fused_equals_one_process(ranks, form, edge):
    calls = ranks.run(_fused, (4,), form, ROUTINGS[edge], "expert", False)
    assert edge != "uneven" or all(calls)


@SWEEP
@pytest.mark.parametrize("role", ["expert", "fsdp"])
def test_inductor_compiles_each_run_of_light_ops_once_for_any_number_of_rows(ranks, role):
    counts = ranks.run(_fused, (2,), "joined", ROUTINGS["uneven"], role, True, timeout=1200)
    assert all(4 <= count <= 5 for count in counts)


def _summed_once(mesh, form, sizes):
    with mock.patch.object(running._AllRows, "add", autospec=True, side_effect=running._AllRows.add) as add:
        _check(mesh, form, {"width": 32, "hidden": 64} | sizes)
    return add.called


@pytest.mark.parametrize("edge", some(ROUTINGS, "uneven"))
@pytest.mark.parametrize("form", some(["inverted", "joined", "added"], "inverted"))
def test_the_gradients_of_large_experts_are_computed_once_for_all_rounds(ranks, form, edge):
    assert any(ranks.run(_summed_once, (4,), form, ROUTINGS[edge]))


def _hidden(mesh, build, roles):
    """The solver would not pay a reduction for so little work, so its other choices are taken away."""

    def only_hidden(role, node, strategies, axis, *rest):
        if role == "tensor" and strategies.rule.homes:
            return torch.tensor([str(choice[axis]) == "f" for choice in strategies.choices]).numpy()
        return fits(role, node, strategies, axis, *rest)

    fits = search_roles._fits
    with (
        in_rounds(),
        mock.patch.object(search_roles, "_fits", only_hidden),
        mock.patch.object(rules.Experts, "run", autospec=True, side_effect=rules.Experts.run) as run,
    ):
        check_parity(mesh, build, seeds=(), roles=roles, cluster=PAIRS)
    assert run.called and all(call.args[0]._program.shapes for call in run.call_args_list)


HIDDEN = {
    "joined": functools.partial(mixture, "joined", 5, hidden=11),
    "gathered": functools.partial(mixture, "gathered", 3, 1, favourite=0, hidden=11),
    "unsorted": functools.partial(mixture, "unsorted", 5, rows=1, hidden=11),
    "added": functools.partial(mixture, "added", 5, hidden=11),
    "mixtral": functools.partial(plain, "mixtral"),
    "deepseek_v3": functools.partial(plain, "deepseek_v3"),
}


@pytest.mark.parametrize("name", some(HIDDEN, "joined"))
@pytest.mark.parametrize("mesh", some([(2, 2), (3,)], (2, 2)), ids=str)
def test_experts_that_are_split_by_hidden_units_equal_one_process(ranks, mesh, name):
    ranks.run(_hidden, mesh, HIDDEN[name], ("expert", "tensor")[-len(mesh) :])


def _with(first=F.relu, last=lambda rows, layer, keys: rows):
    def form(layer, x, choices, gates):
        keys, order = choices.flatten().sort()
        hidden = first(forms.grouped(x[order // layer.k], layer.up, forms.ends_of(layer, keys)))
        rows = last(forms.grouped(hidden, layer.down, forms.ends_of(layer, keys)), layer, keys)
        return torch.zeros_like(x).index_add(0, order // layer.k, rows)

    return form


@pytest.mark.parametrize(
    ("form", "units"),
    [
        (_with(), 16),
        (_with(first=lambda hidden: F.dropout(hidden)), 16),
        (_with(first=lambda hidden: hidden.softmax(-1)), 1),
        (_with(first=lambda hidden: hidden.flip(-1)), 1),
        (_with(first=lambda hidden: hidden / hidden.sum(-1, keepdim=True)), 1),
        (_with(last=lambda rows, layer, keys: rows.tanh()), 1),
        (_with(last=lambda rows, layer, keys: rows + layer.bias[keys]), 1),
        (_with(last=lambda rows, layer, keys: F.dropout(rows)), 1),
    ],
)
def test_hidden_units_are_split_only_where_that_is_proved(form, units):
    import transformers.integrations.moe  # noqa: F401  Importing it in forward would run pytest's import hook there.

    model, inputs = mixture("added")
    model.form = form
    (node,) = workload_of(model, inputs).graph.of_kind(EXPERTS)
    assert node["hidden"] == units


def test_a_token_that_picks_groups_first_is_priced_as_going_to_fewer_nodes():
    (node, *_) = workload_of(*zoo.MODELS["deepseek_v3"]()).graph.of_kind(EXPERTS)
    assert node["groups"] == (2, 1)
    scores = torch.rand(20000, 8, 32, generator=torch.Generator().manual_seed(0))
    choices = scores.masked_fill(scores[..., 0].argsort(1)[..., None] > 3, 0)[..., 1:].flatten(1).topk(8).indices
    for own in (31, 62):
        counted = F.one_hot(choices // own).amax(1).sum(1).float().mean().item()
        assert cost._copies({"experts": 248, "per_token": 8, "groups": (8, 4)}, own) == pytest.approx(counted, 0.01)


def test_an_all_to_all_sends_only_the_other_nodes_shares_over_the_network():
    h100 = PRESETS["h100"]
    assert collective_cost(ALL_TO_ALL, (0,), (16,), h100)[1] == pytest.approx(8 / 16 / (50e9 * NETWORK_EFFICIENCY))
    fast = replace(h100, network_bandwidth=1e12, devices_per_node=12)
    assert collective_cost(ALL_TO_ALL, (0,), (24,), fast)[1] == pytest.approx(12 / 24 / (450e9 * NODE_EFFICIENCY))


def test_each_saving_is_priced_and_a_plan_keeps_its_relays(tmp_path):
    with torch.device("meta"):
        model, inputs = mixture("joined", 32, 8, 32, 4096, width=4096, hidden=1024)

    def planned(**options):
        return plan(model, inputs, (32,), "h100", BF16, roles=("expert",), recompute="none", **options)

    usual = planned()
    with mock.patch.object(order, "SCHEDULE_PASSES", [x for x in order.SCHEDULE_PASSES if x is not start_early]):
        waiting = planned()
    assert planned(compile=True).step_time < usual.step_time < waiting.step_time
    assert waiting.step_time < planned(rewrites=False).step_time / 1.2
    usual.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").neighbours == (8,)


def test_the_gradient_of_a_router_that_is_widened_is_reduced_with_the_other_gradients():
    """Waiting for it at once would mean waiting for the next block's weights, which are gathered on the same axis."""
    with torch.device("meta"):
        model, inputs = plain("deepseek_v3")
    with mock.patch.object(overlap, "_with_early_starts", side_effect=overlap._with_early_starts) as body:
        plan(model, inputs, (2,), "h100", BF16, roles=("fsdp",))
    reduced = [x for call in body.call_args_list for x in call.args[0] if x.is_collective and x.node.backward]
    assert body.called and not [x for x in reduced if x.inputs[0].value.ndim == 2]


def _recast(mesh):
    """With no room to spare, and a guess that sees no other cost, each microbatch casts the weights again."""
    torch.manual_seed(0)
    model, inputs = mixture("joined", 5, rows=6)
    options = {"mp_policy": BF16, "roles": ("expert",), "microbatches": 2}
    expected = seeded_step(parallel(model, inputs, mesh, **options), inputs, mesh)
    with (
        mock.patch.object(configs, "_TIGHT", 0),
        mock.patch.object(configs.Guess, "of", lambda self, config, budget: (1e-9 * (2 - config.loop.recasts), 1)),
        mock.patch.object(search, "_MOST_CONFIGS", 1),
        AutoParallel(model, lambda: inputs, mesh, **options) as autop,
    ):
        planned = autop.optimize_placement()
        module = autop.apply_placement(planned)
    assert planned.loop.recasts
    assert_same(seeded_step(module, inputs, mesh), expected, 5e-2)


@SWEEP
def test_microbatches_may_cast_the_experts_again_to_leave_room_for_prefetching(ranks):
    ranks.run(_recast, (2,))
