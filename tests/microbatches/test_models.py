"""Stock models with microbatches and pipelines equal one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

from autoparallel import AutoParallel, autoparallel_backend, load_checkpoint, save_checkpoint, with_sharding_constraint
from tests import models, zoo
from tests.models import BF16
from tests.parity import assert_same, by_batch, check_parity, mapped, step, whole
from tests.runtime import test_padding
from tests.runtime.tools import parallel, seeded_step

P, SWEEP = "pipeline", pytest.mark.sweep
WITH_LOSS = [name for name in zoo.MODELS if name != "transformer"]
# Their statistics are of the whole batch, so they go through a pipeline as one microbatch.
MIXING = ("resnet",)


def without_balancing(name):
    model, inputs = zoo.build(name)
    if hasattr(model, "config"):
        model.config.output_router_logits = False
    return model, inputs


@pytest.mark.parametrize(
    ("name", "mesh", "count", "roles"),
    [
        pytest.param("gpt2", (2,), 3, (P,), marks=pytest.mark.quick),
        pytest.param("t5", (3,), 2, (P,), marks=pytest.mark.sweep),
        pytest.param("deepseek_v3", (2, 2), 3, (None, P), marks=pytest.mark.sweep),
        pytest.param("unet", (2, 2), 2, None, marks=pytest.mark.sweep),
        ("resnet", (2,), 1, (P,)),
        *(
            pytest.param(name, mesh, 1 if name in MIXING else count, roles, marks=SWEEP)
            for name in WITH_LOSS
            for mesh, count, roles in [((2,), 3, None), ((3,), 2, (P,)), ((2, 2), 3, (P, None))]
        ),
    ],
    ids=str,
)
def test_the_zoo_equals_one_process(ranks, name, mesh, count, roles):
    is_best = mesh == (3,)
    options = {"microbatches": count, "roles": roles}
    ranks.run(
        check_parity, mesh, without_balancing, name, seeds=[len(name)] * (not is_best), optimal=is_best, **options
    )


def frozen_start():
    model, inputs = models.llama(6, num_hidden_layers=4, tie_word_embeddings=False)
    for part in (model.model.embed_tokens, *model.model.layers[:2]):
        part.requires_grad_(False)
    model.gradient_checkpointing_enable()
    return model, inputs


def test_stages_may_be_frozen(ranks):
    ranks.run(check_parity, (3,), frozen_start, seeds=(0,), microbatches=4, roles=(P,))


class Picks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 5)
        self.register_buffer("weights", torch.rand(5) + 0.5)

    def forward(self, x, last, labels):
        rows = torch.arange(len(x), device=x.device)
        hidden = with_sharding_constraint(self.first(x).tanh(), (Shard(0),))
        scores = self.second(hidden[rows, last] + rows[:, None])
        return F.cross_entropy(scores, labels, self.weights) - scores[rows, labels.clamp(min=0)].mean()


def picks():
    return Picks(), (
        torch.randn(7, 3, 4, requires_grad=True),
        torch.randint(3, (7,)),
        torch.tensor([1, -100, -100, 4, 0, 2, 2]),
    )


@pytest.mark.quick
def test_rows_are_picked_and_weighed_as_in_the_whole_batch(ranks):
    ranks.run(check_parity, (2,), picks, microbatches=3)


def _trained(mesh, source, target, microbatching):
    torch.manual_seed(0)
    model, inputs = models.gpt2(6)
    module = parallel(model, inputs, mesh, **microbatching) if mesh else model
    optimizer = torch.optim.AdamW(module.parameters(), 1e-2, eps=1e-4)
    first = load_checkpoint(source, module, optimizer).step if source else 0
    for at in range(first, first + (2 if mesh else 6)):
        ids = torch.randint(67, (6, 12), generator=torch.Generator().manual_seed(at))
        ids = ids.chunk(mesh.size(0))[mesh.get_local_rank(0)] if mesh else ids
        module(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    if target:
        save_checkpoint(target, first + 2, module, optimizer)
    return {name: whole(parameter).detach().clone() for name, parameter in module.named_parameters()}


def test_a_run_resumes_with_and_without_a_pipeline(ranks, tmp_path):
    ranks.run(_trained, (3,), None, tmp_path, {"microbatches": 2, "roles": (P,)})
    ranks.run(_trained, (2,), tmp_path, tmp_path, {})
    weights = ranks.run(_trained, (2, 2), tmp_path, None, {"microbatches": 3, "roles": (None, P)})[0]
    assert_same(weights, _trained(None, None, None, {}))


def _padded(mesh, roles):
    torch.manual_seed(0)
    model, generator = zoo.build("gpt2")[0], torch.Generator().manual_seed(0)
    model.config.use_cache = False
    sample = test_padding.ForwardInputs((), test_padding.batch(6, 24, generator))
    module = parallel(model, sample, mesh, pad=test_padding.PAD, microbatches=2, roles=roles)
    for sizes in ([(3, 7), (2, 5)], [(0, 4), (5, 20)]):
        batches, own = [test_padding.batch(*size, generator) for size in sizes], mesh.get_local_rank()
        found = []
        for each, given in ((module, batches[own]), (model, test_padding.joined(batches))):
            each.zero_grad()
            (output := each(**given)).loss.backward()
            found.append({"loss": output.loss, "logits": output.logits} | test_padding.gradients(each))
        (count, length), start = batches[own]["labels"].shape, own * sizes[0][0]
        found[1]["logits"] = found[1]["logits"][start : start + count, :length]
        assert_same(*found)


@pytest.mark.parametrize("roles", [(P,), pytest.param(None, marks=SWEEP)], ids=str)
def test_ranks_may_differ_in_rows_and_length(ranks, roles):
    ranks.run(_padded, (2,), roles)


def _resized(mesh):
    torch.manual_seed(0)
    model, inputs = models.llama(8, num_hidden_layers=3, use_cache=False)
    module = parallel(model, inputs, mesh, 0, dynamic=True, microbatches=4, roles=(P,))
    for shape in ((6, 9), (2, 14)):
        other = mapped(inputs, lambda _: torch.randint(67, shape))  # noqa: B023
        model.zero_grad()
        assert_same(seeded_step(module, other, mesh), step(model, other))


@pytest.mark.sweep
def test_other_sizes_take_the_same_plan(ranks):
    ranks.run(_resized, (2,))


def _dropping(mesh, backend):
    """Recomputation and a compiler drop what the first forward did, and each microbatch drops its own."""
    torch.manual_seed(0)
    model, inputs = models.gpt2(4, 6, 0.3, use_cache=False)
    inputs = mapped(inputs, lambda ids: ids[:1].repeat(4, 1))
    module = parallel(model, inputs, mesh, recompute="full", microbatches=4, roles=(P,))
    expected = seeded_step(module, inputs, mesh)
    assert len(expected["output.logits"].unique(dim=0)) == 4
    compiled = torch.compile(module, backend=autoparallel_backend() if backend == "ours" else backend)
    assert_same(seeded_step(module, inputs, mesh, compiled), expected)
    weight, local = module.transformer.h[0].mlp.c_fc.weight, mapped(inputs, lambda ids: by_batch(ids, mesh))
    direction, losses = weight.grad.clone(), []
    with torch.no_grad():
        for sign in (1, -2):
            weight.add_(direction, alpha=sign * 0.1)
            torch.manual_seed(1)
            with torch.enable_grad():
                losses.append(float(whole(module(**local.kwargs).loss.detach())))
    assert (losses[0] - losses[1]) / 0.2 == pytest.approx(float(whole(direction).square().sum()), rel=0.03)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("ours", marks=SWEEP)])
def test_dropout_is_repeated_where_it_must_be(ranks, backend):
    ranks.run(_dropping, (2,), backend, timeout=1200)


def _in_bf16(mesh):
    torch.manual_seed(0)
    model, inputs = models.gpt2(6, use_cache=False)
    expected = step(model, inputs)
    with AutoParallel(model, lambda: inputs, mesh, BF16, cluster="h100", microbatches=3, roles=(P, None)) as autop:
        for seed in range(2):
            actual = seeded_step(autop.apply_placement(autop.random_placement(seed)), inputs, mesh)
            widened = {
                name: x.float() if x is not None and x.dtype == torch.bfloat16 else x for name, x in actual.items()
            }
            assert_same(widened, expected, 5e-2)


def test_mixed_precision_follows_one_process(ranks):
    ranks.run(_in_bf16, (2, 2))
