"""With `pad`, the ranks' batches may differ in size, and the numbers are those of one process on all their rows."""

import contextlib
import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate

from autoparallel import ForwardInputs, auto_parallel
from autoparallel.runtime.module import runner_of
from autoparallel.runtime.program import Program
from autoparallel.search import rows
from tests import models, zoo
from tests.module.telling import Net, gradients
from tests.parity import assert_same
from tests.runtime.tools import parallel

PAD = {"input_ids": 1, "attention_mask": 0, "labels": -100}


def batch(count, length, generator):
    """As a collator pads it: to its longest row."""
    lengths = torch.randint(1, length + 1, (count,), generator=generator).index_fill(0, torch.arange(count)[:1], length)
    mask = torch.arange(length) < lengths[:, None]
    ids = torch.randint(3, zoo.VOCABULARY, (count, length), generator=generator).masked_fill(~mask, 1)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def joined(batches):
    widths = {name: max(each[name].shape[1] for each in batches) for name in PAD}
    return {
        name: torch.cat([F.pad(each[name], (0, widths[name] - each[name].shape[1]), value=fill) for each in batches])
        for name, fill in PAD.items()
    }


def check_step(module, model, batches, own):
    """A loss inside the model, and one outside it on the logits of real tokens."""
    found = []
    for each, given in ((module, batches[own]), (model, joined(batches))):
        each.zero_grad()
        output = each(**given)
        (output.loss + (output.logits.sin().mean(-1) * (given["labels"] != -100)).sum()).backward()
        found.append({"loss": output.loss, "logits": output.logits} | gradients(each))
    start, (count, length) = sum(len(each["labels"]) for each in batches[:own]), batches[own]["labels"].shape
    found[1]["logits"] = found[1]["logits"][start : start + count, :length]
    assert_same(*found)


def _uneven(mesh, name, seed, steps):
    torch.manual_seed(0)
    model, generator = zoo.build(name)[0], torch.Generator().manual_seed(0)
    model.config.use_cache = False
    sample = ForwardInputs((), batch(3 * mesh.size(0), 24, generator))
    module = parallel(model, sample, mesh, seed, pad=PAD)
    for sizes in steps:
        batches = [batch(*size, generator) for size in sizes[: mesh.size(0)]]
        if model.config.is_encoder_decoder:
            batches = [each | {"labels": each["labels"][:, :-2]} for each in batches]
        check_step(module, model, batches, mesh.get_local_rank(0))
    assert bool(runner_of(module)._padder.exact) == (name == "mamba")  # it has a graph of its own for each length


STEPS = [[(3, 7), (2, 5), (1, 6)], [(0, 4), (3, 6), (0, 3)]]


@pytest.mark.parametrize(
    ("name", "shape", "seed", "steps"),
    [
        pytest.param("llama", (2,), None, STEPS, marks=pytest.mark.quick),
        ("gpt2", (2, 2), 1, [[(5, 9), (2, 27)]]),
        pytest.param("bert", (3,), None, STEPS, marks=pytest.mark.sweep),
        pytest.param("t5", (2,), None, STEPS, marks=pytest.mark.sweep),
        pytest.param("mixtral", (2,), None, STEPS, marks=pytest.mark.sweep),
        *(
            pytest.param(name, (2, 2), 0, STEPS, marks=pytest.mark.sweep)
            for name in ("mistral", "gemma2", "falcon", "bloom", "gpt_oss", "deepseek_v3", "mamba")
        ),
    ],
)
def test_ranks_may_differ_in_rows_and_length(ranks, name, shape, seed, steps):
    ranks.run(_uneven, shape, name, seed, steps)


def _fetched_later(mesh):
    with mock.patch.object(rows, "_DEFERRED_NBYTES", 0):
        torch.manual_seed(0)
        model, generator = zoo.build("gpt2")[0], torch.Generator().manual_seed(0)
        module = auto_parallel(
            model, mesh, ForwardInputs((), batch(4, 8, generator)), pad=PAD, pins={"lm_head": ("S2",)}, local_loss="sum"
        )
        batches, own = [batch(1, 5, generator), batch(2, 7, generator)], mesh.get_local_rank()
        output = module(**batches[own])
        assert type(output.logits).__name__ == "Deferred"
        assert output.past_key_values.layers[0].keys.shape == model(**batches[own]).past_key_values.layers[0].keys.shape
        check_step(module, model, batches, own)


def test_large_outputs_and_caches_are_cut_back_too(ranks):
    ranks.run(_fetched_later, (2,))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 7)

    def forward(self, ids, labels):
        return F.cross_entropy(self.embed(ids).flatten(0, 1), labels.flatten())


def _many_steps(mesh):
    torch.manual_seed(0)
    model, own, sizes = Tagger(), mesh.get_local_rank(), random.Random(0)
    with mock.patch.object(Program, "__init__", autospec=True, side_effect=Program.__init__) as built:
        module = auto_parallel(model, mesh, (torch.zeros(8, 200, dtype=torch.int64),) * 2, pad={0: 0, "labels": -100})
        for _ in range(1000):
            ids = [torch.randint(7, (sizes.randint(rank, 4), sizes.randint(1, 200))) for rank in range(2)]
            flat = torch.cat([each.flatten() for each in ids])[None]
            torch.testing.assert_close(module(ids[own], ids[own]), model(flat, flat))
    assert 4 < built.call_count <= 12


def test_a_thousand_steps_of_random_sizes_build_a_dozen_programs(ranks):
    ranks.run(_many_steps, (2,))


def _outputs(mesh):
    torch.manual_seed(0)
    model, own = (
        Net(lambda self, x: (x, self.first(x), self.head(x).flatten(0, 1), self.head(x)[:, 1:])),
        mesh.get_local_rank(),
    )
    given = [torch.randn(1, 3, 8, requires_grad=True), torch.randn(2, 5, 8, requires_grad=True)]
    shardings = (None, (Replicate(),), None, None)
    module = auto_parallel(model, mesh, torch.randn(6, 16, 8, requires_grad=True), shardings, pad={"x": 0})
    (same, everyones, flat, shifted), expected = module(given[own]), model(given[own])
    assert same is given[own]
    torch.testing.assert_close((flat, shifted), expected[2:])
    torch.testing.assert_close(everyones, model.first(torch.cat([F.pad(given[0], (0, 0, 0, 2)), given[1]])))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), given[own]) for y in (flat, expected[2])))


@pytest.mark.quick
def test_outputs_of_any_layout_are_cut_back(ranks):
    ranks.run(_outputs, (2,))


def _sensitive(mesh):
    torch.manual_seed(0)
    own, x = mesh.get_local_rank(), torch.randn(3, 5, 8)

    def built(body, **attributes):
        model = Net(body, **attributes)
        return model, auto_parallel(copy.deepcopy(model), mesh, torch.empty(8, 16, 8), pad={"x": 0})

    for model, module in (
        built(lambda self, x: self.first(x).mean()),
        built(lambda self, x: self.norm(self.first(x).mT).square().mean(), norm=nn.BatchNorm1d(8)),
        built(lambda self, x: (self.first(x) * x).sum() / len(x) / x.shape[1] ** 0.5),
        built(lambda self, x: (self.first(x) * x).sum() * torch.tensor(1 / x.numel())),
    ):
        torch.testing.assert_close(module(x.chunk(2)[own]), model(x))
        torch.testing.assert_close(module(x.split([1, 2])[own]), model(x))
    model, module = built(lambda self, x: self.first(x)[:, -1])
    with pytest.warns(UserWarning, match="Lengths are not rounded up") if own == 0 else contextlib.nullcontext():
        torch.testing.assert_close(module(x[own:][:1]), model(x[own:][:1]))
    with pytest.raises(ValueError, match="counts from its end"):
        module(x[:, own:])


def test_no_padding_is_added_whose_amount_would_change_the_numbers(ranks):
    ranks.run(_sensitive, (2,))


def _refused(mesh):
    own, (model, sample) = mesh.get_local_rank(), models.gpt2()
    ids = sample.kwargs["input_ids"][:2, own:]
    for pad, cause in ((None, "with pad"), ({"input_ids": 0}, "labels differ in size.* Give pad a value")):
        with pytest.raises(ValueError, match=cause):
            auto_parallel(model, mesh, sample, pad=pad)(input_ids=ids, labels=ids)
    with pytest.raises(ValueError, match="pad names input, which is no argument"):
        auto_parallel(model, mesh, sample, pad={"input": 0})
    with pytest.raises(TypeError, match="a number for each input"):
        auto_parallel(model, mesh, sample, pad={"input_ids": None})


def test_what_cannot_be_padded_is_refused_on_every_rank(ranks):
    ranks.run(_refused, (2,))
