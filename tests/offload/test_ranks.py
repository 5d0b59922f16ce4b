"""Plans that offload equal eager mode on real ranks, whose copies finish late."""

import copy
import importlib.util
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

import autoparallel
from autoparallel import AutoParallel
from autoparallel.cost.cluster import PRESETS
from autoparallel.runtime.offload import residence
from autoparallel.runtime.regions import plans
from autoparallel.schedule.offload import link
from compat.distributed.dtensors import shards_of
from compat.patching import without_collecting
from tests import models
from tests.offload.late import late_link, offloading_at_random
from tests.parity import assert_same, by_batch, check_parity, mapped
from tests.quantized import models as quantized
from tests.search.planning import LiveBytes

sweep = pytest.mark.sweep


def half_frozen(build=models.llama, **changes):
    model, inputs = build(use_cache=False, **changes)
    for parameter in list(model.parameters())[::2]:
        parameter.requires_grad_(False)
    return model, inputs


def three_blocks():
    return half_frozen(num_hidden_layers=3)


def tied():
    return half_frozen(models.gpt2)


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    return models.causal_lm(
        "mixtral", **sizes, num_hidden_layers=2, vocab_size=67, num_local_experts=4, use_cache=False
    )


def _random_plans(mesh, build, seeds, **options):
    with late_link() as own, offloading_at_random(seeds[0]):
        check_parity(mesh, build, seeds=seeds, optimal=False, **options)
    return own.streams.nbytes


@pytest.mark.parametrize(
    ("shape", "build", "seeds", "options"),
    [
        ((2,), three_blocks, (0, 1), {}),
        ((2,), half_frozen, (2,), {"microbatches": 3, "roles": ("pipeline",)}),
        pytest.param((2, 2), three_blocks, range(2, 5), {}, marks=sweep),
        pytest.param((2,), tied, range(8, 14), {"microbatches": "auto"}, marks=sweep),
        pytest.param((2, 2), half_frozen, range(14, 16), {"microbatches": "auto"}, marks=sweep),
        pytest.param((1,), half_frozen, (1,), {"compile": True}, marks=sweep),
        pytest.param((2,), experts, range(22, 24), {}, marks=sweep),
    ],
)
def test_random_plans_equal_eager(ranks, shape, build, seeds, options):
    copied = ranks.run(_random_plans, shape, build, seeds, **options, timeout=95)
    assert all(map(sum, zip(*copied, strict=True)))


def _quantised(mesh):
    reference, model = (quantized.qlora("bnb_nf4") for _ in range(2))
    with late_link() as own, offloading_at_random(shares=(1.0,)):
        autoparallel.parallelize(model, mesh, fullgraph=True)
        for each in (reference, model):
            each(**quantized.batch(0)).loss.backward()
    trained = [name for name, each in reference.named_parameters() if each.requires_grad]
    assert_same(*({f"grad {name}": each.get_parameter(name).grad for name in trained} for each in (model, reference)))
    packed = shards_of(each for each in model.parameters() if each.dtype == torch.uint8)
    assert packed and all(map(own.is_mapped, packed))


@sweep
def test_quantised_weights_come_from_the_host_while_packed(ranks):
    ranks.run(_quantised, (2,), timeout=95)


def _without_waits(mesh):
    skipping = mock.patch.object(link.Copying, "wait", lambda copying: None)
    with skipping, pytest.raises(AssertionError, match="grad"), late_link(), offloading_at_random(shares=(1.0,)):
        check_parity(mesh, models.mlp, seeds=())


def test_a_missing_wait_shows_as_a_wrong_number(ranks):
    ranks.run(_without_waits, (1,), timeout=95)


class Sign(torch.optim.Optimizer):
    """It counts its steps in its group, which a step for each few parameters would get wrong."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for parameter in group["params"]:
            parameter.sub_(parameter.grad / group["count"], alpha=0.1)


def adamw(parameters):
    groups = [{"params": parameters[::2], "weight_decay": 0.3}, {"params": parameters[1::2], "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3, foreach=True)


def _momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def _train(model, inputs, make, steps=3):
    """With a closure, a schedule, and hooks before and after the step."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, found = make(trained), {}
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: found.update({f"seen {len(found)}": trained[0].detach().clone()}))

    def closure():
        (loss := model(**inputs.kwargs).loss).backward()
        return loss

    for step in range(steps):
        optimizer.zero_grad()
        if step % 2:
            found[f"loss {step}"] = optimizer.step(closure)
        else:
            closure()
            with optimizer.register_step_pre_hook(lambda *_: [x.grad.mul_(0.5) for x in trained] and None):
                optimizer.step()
        schedule.step()
    states = optimizer.state_dict()["state"]
    found |= {f"{key} of {at}": value for at in sorted(states) for key, value in states[at].items()}
    return found | dict(model.named_parameters()), optimizer


def check_training(mesh, make, in_place):
    torch.manual_seed(0)
    model, inputs = half_frozen()
    inputs = mapped(inputs, lambda tensor: tensor.to(mesh.device_type))
    expected, _ = _train(copy.deepcopy(model).to(mesh.device_type), inputs, make)
    with late_link(mesh.device_type) as own, offloading_at_random(shares=(0.7,)):
        if in_place:
            module = autoparallel.parallelize(model, mesh, fullgraph=True)
        else:
            with AutoParallel(model, lambda: inputs, mesh) as autop:
                module, inputs = (
                    autop.apply_placement(autop.random_placement(0)),
                    mapped(inputs, lambda x: by_batch(x, mesh)),
                )
        actual, optimizer = _train(module, inputs, make)
    assert_same(actual, expected)
    plan = autoparallel.plan_of(module)
    away = {plan.ops[at] for at in plan.offload.nodes}
    held = {
        name: [value for value in optimizer.state[x].values() if value.ndim] if x.requires_grad else [x]
        for name, x in module.named_parameters()
    }
    places = {name: {own.is_mapped(shard) for shard in shards_of(tensors)} for name, tensors in held.items()}
    assert places == {name: {f"parameter {name}" in away} for name in held}, away
    assert set.union(*places.values()) == {False, True}


@pytest.mark.parametrize(
    ("make", "in_place"),
    [(adamw, True), pytest.param(adamw, False, marks=sweep), pytest.param(_momentum, False, marks=sweep)],
)
def test_training_equals_eager_with_each_state_and_weight_where_the_plan_has_it(ranks, make, in_place):
    ranks.run(check_training, (2,), make, in_place, timeout=95)


def _small(name):
    if name == "bitsandbytes":
        return lambda x: pytest.importorskip(name).optim.AdamW8bit(x, min_8bit_size=256)
    if name == "torchao":
        return importlib.import_module("torchao.optim").AdamW8bit
    return lambda x: getattr(torch.optim, name)([each for each in x if each.ndim == 2])


def _small_optimizer(mesh, name):
    """The reference is the same optimizer under the same plan, with all its state on the device."""
    found = []
    for share in (0.0, 0.8):
        torch.manual_seed(0)
        model, inputs = models.mlp(8, 64, 128)
        with late_link() as own, offloading_at_random(shares=(share,)), torch.compiler.set_stance("force_eager"):
            module = autoparallel.parallelize(model, mesh, fullgraph=True)
            optimizer = _small(name)(list(module.parameters()))
            for _ in range(3):
                optimizer.zero_grad()
                module(*inputs).square().sum().backward()
                optimizer.step()
        found.append({name: each.full_tensor() for name, each in module.named_parameters()})
    assert own.has_mapped
    assert_same(*found, tolerance=0)


@sweep
@pytest.mark.parametrize("name", ["bitsandbytes", "torchao", "Adafactor", "Muon"])
def test_small_optimizers_take_the_same_steps_from_the_host(ranks, name):
    if not (hasattr(torch.optim, name) or importlib.util.find_spec(name)):
        pytest.skip(f"this torch has no {name}")
    ranks.run(_small_optimizer, (2,), name, timeout=95)


def _resumed(mesh, folder, has_room):
    """Without room on its device, the second model loads straight to the host."""
    found = []
    for resumes in (False, True):
        torch.manual_seed(0)
        model, inputs = half_frozen(num_hidden_layers=1)
        full = mock.patch.object(residence, "_is_nearly_full", lambda device: resumes and not has_room)  # noqa: B023
        one_plan = mock.patch.object(plans, "recomputes", lambda plan: False)  # or a second step tries microbatches
        with late_link() as own, offloading_at_random(shares=(1.0,)), full, one_plan:
            autoparallel.parallelize(model, mesh, fullgraph=True, outputs=["loss"])
            assert own.has_mapped == (resumes and not has_room)
            optimizer = adamw([each for each in model.parameters() if each.requires_grad])
            if resumes:
                autoparallel.load_checkpoint(folder, model, optimizer)
            for step in range(resumes, 2):
                model(**inputs.kwargs).loss.backward()
                assert all(own.is_mapped(*shards_of([each["exp_avg"]])) for each in optimizer.state.values())
                optimizer.step()
                optimizer.zero_grad()
                if not step:
                    autoparallel.save_checkpoint(folder, step, model, optimizer)
        found.append({name: each.full_tensor() for name, each in model.named_parameters()})
    assert_same(*found, tolerance=0)


@pytest.mark.parametrize("has_room", [False, pytest.param(True, marks=sweep)])
def test_a_resumed_run_has_its_state_on_the_host_before_its_first_step(ranks, tmp_path, has_room):
    ranks.run(_resumed, (1,), tmp_path / "checkpoint", has_room, timeout=95)


def _spilled_for_nothing(mesh):
    model, (x,) = models.mlp()
    model[0].requires_grad_(False)
    with late_link() as own, mock.patch.object(residence, "_is_nearly_full", lambda device: True):
        module = autoparallel.auto_parallel(model, mesh, x)
        optimizer = torch.optim.AdamW(module[2].parameters())
        assert own.has_mapped
        optimizer.state.update({each: {"exp_avg": torch.zeros_like(each)} for each in module[2].parameters()})
        for state in optimizer.state.values():
            residence.spill(state["exp_avg"])
        module(x)
        assert not own.has_mapped
        small = replace(PRESETS["h100"], host_memory_nbytes=1000)
        with pytest.raises(autoparallel.InfeasibleError, match="fits neither this rank's device nor the 900 B"):
            autoparallel.auto_parallel(model, mesh, x, cluster=small)


def test_what_was_loaded_to_the_host_returns_if_the_plan_has_room_and_a_small_host_refuses_it(ranks):
    ranks.run(_spilled_for_nothing, (1,), timeout=95)


def _unknown_optimizer(mesh):
    model, (x,) = models.mlp()
    reference = copy.deepcopy(model)
    with offloading_at_random(shares=(1.0,)):
        module = autoparallel.auto_parallel(model, mesh, x)
    for each in (reference, module):
        each(x).sum().backward()
    Sign(reference.parameters()).step()
    with pytest.warns(match="Sign is not known to update each parameter by itself"):
        Sign(module.parameters()).step()
    assert_same(dict(module.named_parameters()), dict(reference.named_parameters()))


def test_an_unknown_optimizer_steps_whole_and_with_a_warning(ranks):
    ranks.run(_unknown_optimizer, (1,), timeout=95)


def _other_lengths(mesh):
    torch.manual_seed(0)
    model, inputs = half_frozen(length=32)
    reference, copied = copy.deepcopy(model), []
    with late_link() as own, offloading_at_random(shares=(1.0,)):
        autoparallel.parallelize(model, mesh, fullgraph=True)
        for lengths in ((32, 9, 5, 12), (32, 9, 5, 12), (32, 8, 3, 7)):
            mask = (torch.arange(32) < torch.tensor(lengths)[:, None]).long()
            ids, before = inputs.kwargs["input_ids"], own.streams.nbytes[1]
            for each in (reference, model):
                each.zero_grad()
                each(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
            assert_same(
                *({f"grad {name}": x.grad for name, x in each.named_parameters()} for each in (model, reference))
            )
            copied.append(own.streams.nbytes[1] - before)
    assert autoparallel.plan_of(model).padding and 0 < copied[2] < copied[1]


@sweep
def test_lists_of_tokens_are_copied_at_their_own_lengths(ranks):
    ranks.run(_other_lengths, (1,), timeout=95)


class OnDevice(LiveBytes):
    """It leaves out what `Link.on_host` allocates."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.empty.memory_format and self.is_on_host:
            self.live[id((result := func(*args, **kwargs)).untyped_storage())] = 0
            weakref.finalize(result.untyped_storage(), self.live.pop, id(result.untyped_storage()))
            return result
        return super().__torch_dispatch__(func, types, args, kwargs)


def _peak_of_a_loop(mesh, sizes, share):
    torch.manual_seed(0)
    model, inputs = models.llama(num_hidden_layers=4, use_cache=False, **sizes)
    options = {"cluster": "h100", "outputs": ["loss"], "recompute": "none"}
    budget = int(share * autoparallel.plan(model, inputs, (1,), **options).peak_memory)
    module = autoparallel.auto_parallel(model, mesh, inputs, memory_budget=budget, **options)
    plan, tracker, allocate = autoparallel.plan_of(module), OnDevice(), link.Link.on_host
    optimizer, tracker.is_on_host = torch.optim.AdamW(module.parameters(), foreach=True), False

    def on_host(*args):
        with mock.patch.object(tracker, "is_on_host", True):
            return allocate(*args)

    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers(), *inputs.kwargs.values()):
            tracker.add(tensor)
    with tracker, without_collecting(), mock.patch.object(link.Link, "on_host", on_host):
        for _ in range(2):
            module(**inputs.kwargs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert plan.peak_memory <= budget
    return tracker.peak / plan.peak_memory, list(plan.offload.host_nbytes)


@pytest.mark.parametrize(
    ("sizes", "share", "kind"),
    [
        ({"batch": 2, "length": 4, "hidden_size": 128, "intermediate_size": 256}, 0.6, "optimizer state"),
        pytest.param({"batch": 8, "length": 64}, 0.8, "activations", marks=sweep),
    ],
)
def test_a_loop_stays_within_the_predicted_peak(ranks, sizes, share, kind):
    ((reached, kinds),) = ranks.run(_peak_of_a_loop, (1,), sizes, share, timeout=95)
    assert 0.9 < reached <= 1.001 and kind in kinds
