"""What training loops do with a model that is parallelized in place, whether it runs as a graph or as Python.

A story is told once to such a model, and once to plain copies whose gradients the ranks average by hand.
"""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import autoparallel
from tests.in_place.tools import assert_alike, planned_calls, sgd, snapshot
from tests.module.telling import Stories
from tests.parity import whole

WIDTH = 6
GRAPH, REGIONS, PYTHON = KINDS = "graph", "regions", "python"
story = Stories()


class Block(nn.Module):
    def __init__(self, branches, norm):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(WIDTH, 9), norm(9), nn.Linear(9, WIDTH)
        self.branches = branches

    def forward(self, x):
        h = self.down(self.norm(self.up(x)).tanh())
        return x - h if self.branches and x[0, 0] > 0 else x + h


class Net(nn.Module):
    def __init__(self, kind, norm=nn.LayerNorm, around=lambda block, x: block(x)):
        super().__init__()
        self.kind, self.around = kind, around
        self.blocks = nn.ModuleList(Block(kind == PYTHON, norm) for _ in range(2))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = self.around(block, x)
        return self.head(-x if self.kind != GRAPH and x[0, 1] > 0 else x)


class Plain:
    """The reference."""

    def __init__(self, mesh, kind):
        self.mesh, self.kind, self.models = mesh, kind, []
        self._own = torch.Generator().manual_seed(dist.get_rank())

    def batch(self):
        return torch.randn(3 + dist.get_rank(), WIDTH, generator=self._own)

    def wrap(self, model, **options):
        self.models.append(model)
        return model

    def net(self, **changes):
        return self.wrap(Net(self.kind, **changes))

    def backward(self, loss, **options):
        loss.backward(**options)
        for parameter in (each for model in self.models for each in model.parameters() if each.grad is not None):
            dist.all_reduce(parameter.grad.div_(self.mesh.size()), group=self.mesh.get_group())

    def steps(self, model, optimizer=None, count=2, run=None):
        optimizer = optimizer or sgd(model)
        for _ in range(count):
            self.backward((model if run is None else run)(self.batch()).square().mean())
            optimizer.step()
            yield snapshot(model)
            optimizer.zero_grad()


class Parallel(Plain):
    def wrap(self, model, **options):
        return super().wrap(autoparallel.parallelize(model, self.mesh, **options))

    def backward(self, loss, **options):
        loss.backward(**options)


@story.quick
def accumulation_and_clipping(way):
    model = way.net()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    for _ in range(2):
        with getattr(model, "no_sync", torch.enable_grad)():
            way.backward(model(way.batch()).square().mean())
        way.backward(model(way.batch()).square().mean() + model(way.batch()).sum())
        yield {"norm": nn.utils.clip_grad_norm_(model.parameters(), 0.1)} | snapshot(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@story
def an_evaluation_comes_first(way):
    model = way.net()
    with torch.inference_mode():
        yield {"output": model.eval()(way.batch()[:1])}
    yield from way.steps(model.train())
    with torch.no_grad():
        yield {"output": model.eval()(way.batch())}


@story.quick
def an_optimizer_and_a_list_from_before_the_call(way):
    model = Net(way.kind)
    optimizer, parameters = torch.optim.AdamW(model.parameters(), eps=1e-3), list(model.parameters())
    yield from way.steps(way.wrap(model), optimizer)
    parameters[0].data = parameters[0].data * 2
    parameters[1].requires_grad = False
    yield from way.steps(model, optimizer)
    yield {f"weight {at}": each for at, each in enumerate(parameters)}


@story
def moving_averages_from_before_the_call(way):
    from diffusers.training_utils import EMAModel

    model = Net(way.kind)
    averages = [EMAModel(model.parameters(), decay=0.5, foreach=foreach) for foreach in (False, True)]
    averaged = torch.optim.swa_utils.AveragedModel(model)
    quick = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    by_hand = copy.deepcopy(model).requires_grad_(False)
    for _ in way.steps(way.wrap(model), count=3):
        for each in averages:
            each.step(model.parameters())
        averaged.update_parameters(model)
        quick.update_parameters(model)
        for old, new in zip(by_hand.state_dict().values(), model.state_dict().values(), strict=True):
            old.copy_(0.5 * old + 0.5 * new)
    x = way.batch()
    yield {f"output {at}": each(x) for at, each in enumerate((averaged, quick, by_hand))}
    for each in averages:
        each.store(model.parameters())
        each.copy_to(model.parameters())
        yield {"output": model(x)}
        each.restore(model.parameters())
    yield snapshot(model)


@story
def a_copy_from_after_the_call(way):
    model = way.net()
    yield from way.steps(model, count=1)
    way.models.append(other := copy.deepcopy(model))
    yield from way.steps(other)
    yield from way.steps(model, count=1)


@story.quick
def a_generator_and_a_critic_with_a_gradient_penalty(way):
    generator, critic = way.net(), way.net()
    optimizers = sgd(generator), sgd(critic)
    for _ in range(2):
        real, fake = way.batch(), generator(way.batch())
        between = ((real + fake.detach()) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).tanh().sum(), between, create_graph=True)
        way.backward(critic(fake.detach()).mean() - critic(real).mean() + 0.1 * (slope.norm(dim=1) - 1).square().mean())
        optimizers[1].step()
        yield snapshot(critic) | {"grad of the input": between.grad}
        critic.zero_grad()
        critic.requires_grad_(False)
        way.backward(-critic(fake).mean())
        critic.requires_grad_(True)
        optimizers[0].step()
        yield snapshot(generator)
        generator.zero_grad()


@story
def a_student_and_a_frozen_teacher(way):
    student, teacher = way.net(), way.wrap(Net(way.kind).requires_grad_(False).eval())
    yield from way.steps(student, run=lambda x: student(x) - teacher(x))
    yield from way.steps(student, run=lambda x: teacher(student(x)))


@story.quick
def weights_are_read_outside_the_call(way):
    model = way.net()

    def run(x):
        tied = F.linear(model(x), whole_weight(model.head.weight)) + model.blocks[0].down.bias
        return model.head(tied) * model.head.bias.square().sum()

    def whole_weight(weight):
        return weight.full_tensor() if isinstance(way, Parallel) else weight

    yield from way.steps(model, run=run)
    yield from way.steps(model, run=model.forward, count=1)
    way.backward(model(way.batch()).mean() + 0.1 * sum(each.square().sum() for each in model.parameters()))
    yield snapshot(model)


@story
def the_structure_changes(way):
    model = way.net()
    yield from way.steps(model, count=1)
    model.blocks[0].requires_grad_(False)
    yield from way.steps(model, count=1)
    model.head = nn.Linear(WIDTH, 2)
    model.blocks[0].requires_grad_(True)
    yield from way.steps(model)


@story.quick
def the_model_is_moved_and_converted(way):
    model = way.net()
    yield from way.steps(model.to("cpu").float(), count=1)
    yield from way.steps(model.double(), run=lambda x: model(x.double()), count=1)


@story
def hooks_see_each_ranks_values(way):
    model, seen = way.net(), []
    model.blocks[1].register_forward_hook(lambda module, args, output: seen.append(output))
    model.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    yield from way.steps(model, run=lambda x: model(x) + seen[-1])
    yield {"calls": len(seen)}


def _clip_in_place(gradient):
    gradient.data.clamp_(-0.01, 0.01)


@story.quick
def hooks_on_parameters_get_each_ranks_gradient(way):
    model, seen = Net(way.kind), []
    clipping = model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    yield from way.steps(way.wrap(model), count=1)
    clipping.remove()
    yield from way.steps(model, count=1)
    up, down = model.blocks[0].up, model.blocks[0].down
    up.weight.register_hook(_clip_in_place)
    up.weight.register_hook(lambda gradient: gradient / gradient.norm())
    down.weight.register_hook(lambda gradient: gradient.sign() + 0.1 * down.weight.detach())
    if dist.get_rank():
        model.blocks[1].up.bias.register_hook(lambda gradient: seen.append(gradient.clone()))
    yield from way.steps(model, run=lambda x: model(x) + model(2 * x) + model(model(x)), count=1)
    output = model(way.batch()) * model(way.batch())
    way.backward(output.sum(), retain_graph=True)
    way.backward(output.square().sum())
    yield snapshot(model) | {f"seen {at}": each for at, each in enumerate(seen)}


@story
def hooks_on_parameters_in_checkpoints(way):
    for is_reentrant in (False, True):
        model = way.net(around=functools.partial(checkpoint, use_reentrant=is_reentrant))
        for parameter in model.parameters():
            parameter.register_hook(torch.sign)
        yield from way.steps(model, run=lambda x, model=model: model(model(x.requires_grad_())), count=1)


@story
def the_model_checkpoints_its_blocks(way):
    for is_reentrant in (False, True):
        model = way.net(around=functools.partial(checkpoint, use_reentrant=is_reentrant))
        yield from way.steps(model, run=lambda x, model=model: model(x.requires_grad_()))


@story
def the_loop_checkpoints_the_model(way):
    model = way.net()
    yield from way.steps(model, run=functools.partial(checkpoint, model, use_reentrant=False))


@story
def a_graph_is_retained(way):
    model = way.net()
    output = model(way.batch())
    way.backward(output.sum(), retain_graph=True)
    way.backward(output.square().sum())
    yield snapshot(model)


@story
def compiled(way):
    model = way.net()
    yield from way.steps(model, run=torch.compile(model, backend="aot_eager") if isinstance(way, Parallel) else model)


@story
def compiled_in_place_and_inside_a_function(way):
    model, is_parallel = way.net(), isinstance(way, Parallel)
    run = torch.compile(lambda x: model(x) * 2, backend="eager", disable=not is_parallel)
    yield from way.steps(model, run=run, count=1)
    if is_parallel:
        model.compile(backend="eager")
        model.blocks[0].compile(backend="eager")
    yield from way.steps(model, count=1)


@story
def options(way):
    for given in (
        {"recompute": "full"},
        {"reshard_after_forward": False},
        {"roles": ("data",)},
        {"pins": {"up.weight": (Shard(1),)}},
        {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float64)},
        {"sample_inputs": torch.zeros(4, WIDTH)},
    ):
        yield from way.steps(way.wrap(Net(way.kind), **given), count=1)


def _heard(way, story):
    torch.manual_seed(0)
    return [{k: whole(v).detach().clone() if torch.is_tensor(v) else v for k, v in x.items()} for x in story(way)]


def _tell(mesh, story, kind):
    way = Parallel(mesh, kind)
    for at, pair in enumerate(zip(_heard(way, story), _heard(Plain(mesh, kind), story), strict=True)):
        assert_alike(*pair, note=f"yield {at}")
    return set(planned_calls(way.models[0]))


def _cases():
    """CI tells each story as one kind, in turn, and those about checkpoints as all. A quick one runs with regions."""
    for at, each in enumerate(story):
        told, quick = (each, []) if callable(each) else (*each.values, each.marks)
        for kind in KINDS:
            marks = quick if kind == REGIONS else []
            is_in_ci = marks or "checkpoints" in told.__name__ or kind == KINDS[at % len(KINDS)]
            yield pytest.param(told, kind, marks=marks if is_in_ci else pytest.mark.sweep)


@pytest.mark.parametrize(("story", "kind"), list(_cases()))
def test_a_story_ends_as_under_ddp(ranks, story, kind):
    planned, _ = ranks.run(_tell, (2,), story, kind, timeout=120)
    if "checkpoints" not in story.__name__:
        assert ("" in planned, bool(planned)) == (kind == GRAPH, kind != PYTHON)


def _hook_gets_an_average(mesh, hook, is_late):
    model = autoparallel.parallelize(Net(GRAPH), mesh)
    weight, x = model.head.weight, Plain(mesh, GRAPH).batch()
    if not is_late:
        weight.register_hook(hook)
    loss = model(x).square().mean() + (0 if is_late else weight.square().sum())
    if is_late:
        weight.register_hook(hook)
    with pytest.raises(RuntimeError, match=r"A hook changes the gradient of head\.weight"):
        loss.backward()


@pytest.mark.parametrize(("hook", "is_late"), [(torch.sign, False), (_clip_in_place, False), (_clip_in_place, True)])
def test_a_hook_may_not_change_a_gradient_that_is_partly_averaged(ranks, hook, is_late):
    ranks.run(_hook_gets_an_average, (2,), hook, is_late)


def _hooked_plan(mesh):
    model, x, seen = Net(GRAPH), Plain(mesh, GRAPH).batch(), []
    model.head.bias.register_hook(seen.append)
    strict = autoparallel.parallelize(Net(GRAPH), mesh, fullgraph=True)
    (autoparallel.parallelize(model, mesh)(x).sum() + model.head.bias.sum()).backward()
    torch.testing.assert_close(whole(model.head.bias.grad), torch.full((WIDTH,), 3.5 + 1))
    torch.testing.assert_close(whole(seen[-1]), whole(model.head.bias.grad))
    strict.head.bias.register_hook(seen.append)
    with pytest.raises(autoparallel.CaptureError, match=r"head\.bias has a hook"):
        strict(x)
    plan = autoparallel.plan_of(model)
    return plan.python, set(plan.regions)


def test_the_plan_names_the_hook_that_keeps_a_part_in_python(ranks):
    (python, regions), _ = ranks.run(_hooked_plan, (2,))
    assert "head.bias has a hook" in python[""]
    assert regions == {"blocks.0", "blocks.1"}


def _hook_on_one_rank(mesh):
    model = Net(GRAPH)
    model.head.weight.register_hook(torch.sign)
    x = torch.randn(3, WIDTH)
    results = []
    for wrap in (lambda each: each), functools.partial(autoparallel.parallelize, mesh=mesh):
        wrap(model).zero_grad()
        (model(x).square().mean() + model.head.weight.square().sum()).backward()
        results.append({name: whole(each.grad).clone() for name, each in model.named_parameters()})
    torch.testing.assert_close(*results)
    return set(planned_calls(model))


def test_a_hook_costs_a_single_rank_no_region(ranks):
    assert ranks.run(_hook_on_one_rank, (1,))[0] == {""}
