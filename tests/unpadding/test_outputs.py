"""An output that nobody reads is left out, and whatever is read of it later equals eager or raises."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autoparallel
from autoparallel import plan_of
from tests.in_place.tools import assert_alike, pair, sgd, snapshot
from tests.parity import assert_same
from tests.unpadding.tools import Products


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20)
        self.extra, self.drop = nn.Linear(8, 13), nn.Dropout(dropout)

    def forward(self, ids, labels):
        hidden = self.drop(self.mix(self.words(ids)).tanh())
        logits = self.head(hidden)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits, "again": logits, "extra": self.extra(hidden)}


def _batch(length=12):
    ids = torch.randint(20, (3, length))
    return ids, ids.masked_fill(torch.arange(length) >= torch.tensor([[2], [5], [1 + dist.get_rank()]]), -100)


def _warm(mesh, build=Tagger, **options):
    model, reference = pair(mesh, build, **options)
    for each in (model, reference):
        torch.manual_seed(dist.get_rank())
        for length in (12, 16):
            each(*_batch(length))["loss"].backward()
        each.zero_grad()
    return model, reference


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def _read_late(mesh):
    model, reference = _warm(mesh)
    plans = [plan_of(model).left_out]
    with Products() as products:
        model(*_batch(9))
    assert all(13 not in shape for shape in products.shapes)
    for length in (9, 10):
        batch, found = _batch(length), []
        for each in (model, reference):
            output = each(ids := batch[0].clone(), batch[1])
            if each is model and length == 9:
                ids.numpy().fill(0)  # as a loader does that reuses its buffers
            assert output["logits"].shape == (3, length, 20) and output["logits"].requires_grad
            assert output["again"] is output["logits"] or each is reference
            (output["loss"] + output["logits"].square().mean()).backward()
            sgd(each).step()
            found.append({"logits": output["logits"].detach()} | snapshot(each))
            each.zero_grad()
        assert_alike(*found)
        plans.append(plan_of(model).left_out)
    return plans


@pytest.mark.quick
def test_a_late_read_is_right_at_every_position_and_is_kept_from_then_on(ranks):
    everything = ("output['again']", "output['extra']", "output['logits']")
    first, second, third = ranks.run(_read_late, (2,))[0]
    assert first == second == everything
    assert "output['logits']" not in third or "output['again']" not in third


def _read_from_the_start(mesh):
    model, reference = pair(mesh, Tagger)
    for _ in range(3):
        batch, found = _batch(), []
        for each in (model, reference):
            output = each(*batch)
            (output["loss"] + Doubled.apply(output["extra"]).sum()).backward()
            sgd(each).step()
            found.append(snapshot(each) | ({} if dist.get_rank() else {"logits": output["logits"].detach()}))
            each.zero_grad()
        assert_alike(*found)
    return plan_of(model).left_out


def test_what_the_first_step_reads_is_never_left_out_even_by_one_rank_after_the_update(ranks):
    assert "output['extra']" not in ranks.run(_read_from_the_start, (2,))[0]


def _assign(model):
    model.mix.weight.data = model.mix.weight.data + 1


CHANGES = [
    lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    lambda model: model.head.bias.data.add_(1),
    _assign,
    lambda model: model.head.bias.to_local().detach().add_(1),
]


def _refusals(mesh):
    model, _ = _warm(mesh)
    for change in CHANGES:
        batch, other = _batch(), copy.deepcopy(model)
        other(*batch)["loss"].backward()
        (output := other(*batch))["loss"].backward()
        change(other)
        with pytest.raises(RuntimeError, match=r"has changed since.*outputs="):
            output["logits"].sum()
    with pytest.raises(RuntimeError, match=r"does not pass through it.*outputs="):
        model(*_batch())["extra"].retain_grad()
    random, _ = _warm(mesh, lambda: Tagger(0.5))
    with pytest.raises(RuntimeError, match=r"random numbers.*outputs="):
        random(*_batch())["logits"].sum()
    ids, labels = _batch()
    output = random(ids, labels)
    assert_same({"loss": output["loss"]}, {"loss": F.cross_entropy(output["logits"].transpose(1, 2), labels)})


def test_a_read_that_can_no_longer_be_right_raises(ranks):
    ranks.run(_refusals, (2,))


def _read_alone(mesh):
    model, _ = _warm(mesh)
    output = model(*_batch())
    with pytest.raises(RuntimeError, match=r"out of step.*outputs="):
        output["logits"].sum() if dist.get_rank() else model(*_batch())


def test_a_read_by_one_rank_raises_on_all(ranks):
    ranks.run(_read_alone, (2,))


def _options(mesh, path):
    model, _ = _warm(mesh)
    if not dist.get_rank():
        plan_of(model).save(path)
    dist.barrier(mesh.get_group())
    plans = [plan_of(_warm(mesh, **options)[0]) for options in ({"plan": path}, {"rewrites": False})]
    kept, _ = _warm(mesh, outputs=["loss", "logits"])
    sampled = autoparallel.parallelize(Tagger(), mesh, _batch())
    return [(bool(plan.left_out), bool(plan.padding)) for plan in (*plans, plan_of(kept), plan_of(sampled))]


def test_a_stored_plan_and_a_sample_save_as_much_and_two_options_save_nothing(ranks, tmp_path):
    found = ranks.run(_options, (2,), tmp_path / "plan.json")[0]
    assert found == [(True, True), (False, False), (False, False), (True, True)]
