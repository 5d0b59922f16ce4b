"""What a loop may do with a module that has microbatches, and what is refused."""

import copy
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from autoparallel import AutoParallel, auto_parallel, plan
from tests import models, zoo
from tests.module.telling import Net, gradients
from tests.parity import assert_same, by_batch, mapped, whole
from tests.ranks import Ranks
from tests.search.planning import LiveBytes

P = "pipeline"


def _any_loop(mesh, roles):
    torch.manual_seed(0)
    model = Net(lambda self, x: {"scores": (y := self.head(self.first(x).tanh())), "loss": y.square().mean()})
    x, found = torch.randn(6, 8), []
    module = auto_parallel(copy.deepcopy(model), mesh, x, microbatches=3, roles=roles)
    for each, given in ((module, x.chunk(2)[mesh.get_local_rank()]), (model, x)):
        first, second = each(given)["loss"], each(given * 2)["loss"]
        with getattr(each, "no_sync", torch.enable_grad)():
            (second / 4).backward(retain_graph=True)
        (first.exp() + second).backward()
        each(given)
        with torch.no_grad():
            found.append(gradients(each) | {"loss": each.eval()(given)["loss"]})
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
    assert_same(*found)
    with pytest.raises(RuntimeError, match="backward can start from no other output"):
        module.train()(x.chunk(2)[mesh.get_local_rank()])["scores"].sum().backward()


@pytest.mark.quick
@pytest.mark.parametrize("roles", [None, (P,)], ids=str)
def test_the_loss_may_be_scaled_accumulated_or_dropped(roles):
    pool = Ranks(world=2)  # of its own, since the refusal is left for a meeting that never comes
    try:
        pool.run(_any_loop, (2,), roles)
    finally:
        pool.close()


class Clips(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class AddsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient + 1)


def contrastive(self, x):
    return F.cross_entropy(self.first(x) @ self.first(x.flip(1)).T, torch.arange(len(x)))


INEXACT = {
    "BatchNorm": (lambda: zoo.build("resnet"), "batch_norm.* in resnet.embedder.* pass microbatch_statistics=True"),
    "a balancing loss": (lambda: zoo.build("mixtral"), "aten::.* in the model .*mixtral.py.* mixes the samples"),
    "a contrastive loss": (lambda: (Net(contrastive), torch.randn(4, 8)), "aten::mm in .* mixes the samples"),
    "a root of a mean": (
        lambda: (Net(lambda self, x: self.head(self.first(x)).square().mean().sqrt()), torch.randn(4, 8)),
        "aten::mean",
    ),
    "no loss": (models.mlp, "must return its loss"),
    "a clipped gradient": (
        lambda: (Net(lambda self, x: Clips.apply(self.first(x)).sum()), torch.randn(4, 8)),
        "aten::clamp in the backward .* not proportional",
    ),
    "an added gradient": (
        lambda: (Net(lambda self, x: AddsGradient.apply(self.first(x)).sum()), torch.randn(4, 8)),
        "aten::add in the backward .* not proportional",
    ),
}


@pytest.mark.parametrize("name", INEXACT)
def test_a_count_is_refused_by_its_cause_and_auto_stays_at_one(name):
    build, cause = INEXACT[name]
    with pytest.raises(ValueError, match=cause):
        plan(*build(), (2,), microbatches=2)
    assert plan(*build(), (2,), microbatches="auto").loop is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"microbatches": 0}, "positive whole number"),
        ({"microbatches": 2.5}, "positive whole number"),
        ({"microbatches": 5}, "4 rows, too few for 5"),
        ({"roles": ("pipe", None)}, "Unknown role 'pipe'"),
        ({"roles": (P,)}, r"1 entries, one for each axis, but the mesh \(2, 2\) has 2"),
        ({"roles": (P, P)}, "Only one axis"),
        ({"outputs": ("los",)}, r"outputs names 'los', but the model's output has \['loss', 'logits'"),
        ({"microbatches": 2, "mp_policy": MixedPrecisionPolicy(torch.float16)}, "In float16"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        plan(*models.gpt2(n_layer=1), (2, 2), **options)


def _statistics(mesh, name):
    """It equals plain accumulation over the same rows, with each loss weighed by its rows."""
    torch.manual_seed(0)
    model, inputs = zoo.build(name)
    inputs = mapped(inputs, lambda x: x if x.ndim != 2 else torch.randint(3, 60, x.shape) if x.max() > 1 else x * 0 + 1)
    module = auto_parallel(
        model, mesh, inputs, microbatches=2, microbatch_statistics=True, roles=(P,), outputs=["loss"]
    )
    loss = whole(module(**mapped(inputs, lambda x: by_batch(x, mesh)).kwargs).loss)
    loss.backward()
    halves = [model(**mapped(inputs, lambda x: x.chunk(2)[half]).kwargs).loss for half in range(2)]  # noqa: B023
    (sum(halves) / 2).backward()
    assert_same(gradients(module) | {"loss": loss}, gradients(model) | {"loss": sum(halves) / 2})


@pytest.mark.parametrize("name", ["resnet", "mixtral"])
def test_statistics_may_be_those_of_a_microbatch(ranks, name):
    ranks.run(_statistics, (2,), name)


def _only_the_loss(mesh):
    torch.manual_seed(0)
    model, inputs = models.gpt2(n_layer=1)
    local, expected = mapped(inputs, lambda ids: ids.chunk(2)[mesh.get_local_rank()]), model(**inputs.kwargs)
    output = auto_parallel(model, mesh, inputs, outputs=("loss",))(**local.kwargs)
    assert output.logits is output.past_key_values is None
    torch.testing.assert_close(output.loss, expected.loss)
    three = Net(lambda self, x: (self.first(x), x + 1, [self.head(x)]))
    first, second, third = auto_parallel(three, mesh, torch.ones(4, 8), outputs=(-1,))(torch.ones(2, 8))
    assert first is second is None and third[0].shape[0] == 2


@pytest.mark.quick
def test_outputs_that_are_not_named_come_back_as_none(ranks):
    ranks.run(_only_the_loss, (2,))


def _peaks(mesh, count, roles, seed):
    torch.manual_seed(0)
    model, inputs = models.llama(2 * count, 128, num_hidden_layers=4, vocab_size=256, use_cache=False)
    with AutoParallel(model, lambda: inputs, mesh, microbatches=count, roles=roles, outputs=("loss",)) as autop:
        planned = autop.optimize_placement() if seed is None else autop.random_placement(seed)
        module = autop.apply_placement(planned)
    local, tracker = mapped(inputs, lambda ids: by_batch(ids, mesh).to_local()).kwargs, LiveBytes()
    optimizer = torch.optim.AdamW(module.parameters())
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers(), *local.values()):
            tracker.add(tensor)
    with tracker:
        for _ in range(2):
            module(**local).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    stages = planned.details.get("stages", [{"peak_memory": planned.peak_memory}] * 2)
    return tracker.peak, stages[mesh.get_local_rank(0)]["peak_memory"]


@pytest.mark.parametrize("roles", [(P,), ("fsdp",)], ids=str)
def test_the_peak_is_within_the_plans_and_does_not_grow_with_the_count(ranks, roles):
    few, many = (ranks.run(_peaks, (2,), count, roles, None) for count in (6, 12))
    for (peak, predicted), (later, later_predicted) in zip(few, many, strict=True):
        assert 0.8 * predicted < peak <= 1.001 * predicted and later <= 1.001 * later_predicted  # Adam counts steps
    assert max(many)[0] < 1.05 * max(few)[0]  # the inputs do grow


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_the_peak_is_within_a_random_plans(ranks, seed):
    assert all(peak <= 1.02 * predicted for peak, predicted in ranks.run(_peaks, (2, 2), 4, (P, None), seed))


class Fails(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(5, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, ids, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        return F.cross_entropy(x, labels)


def _one_fails(mesh):
    mesh = DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=8)), "cpu")
    ids = torch.zeros(6, dtype=torch.long)
    module = auto_parallel(Fails(), mesh, (ids, ids), microbatches=3, roles=(P,))
    began = time.monotonic()
    with pytest.raises((RuntimeError, IndexError)) as caught:
        module(ids[:2], torch.tensor([0, 99]))
    return str(caught.value), time.monotonic() - began


def test_a_stage_that_fails_stops_the_others():
    pool = Ranks(world=3)  # of its own, since a timeout breaks a group
    try:
        *others, (last, _) = pool.run(_one_fails, (3,), timeout=180)
    finally:
        pool.close()
    assert "Target 99 is out of bounds" in last
    assert all(message and seconds < 60 for message, seconds in others)
