"""Stock models skip their padding, and train as under DDP."""

import functools

import pytest
import torch
import torch.distributed as dist

from autoparallel import parallelize, plan_of
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.runtime.regions.planning import all_collectives
from tests.in_place.tools import planned_calls
from tests.passes.losses import small_heads
from tests.unpadding.tools import SIZES, VOCABULARY, llama, random_rows, rows, tiny, train_beside_ddp


def _with_lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama()(), config)


def _classified():
    return random_rows() | {"labels": torch.randint(2, (4,))}


def _translated():
    return random_rows() | {"labels": random_rows(longest=20, prompt=0)["labels"]}


def _packed():
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(24 - n)]) for n in torch.randint(3, 20, (2,))])
    ids = torch.randint(3, VOCABULARY, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions < 2, -100)}


def _without(name):
    return lambda: {key: value for key, value in random_rows().items() if key != name}


def _labelled_padding():
    batch = random_rows()
    return batch | {"labels": batch["input_ids"]}


_LEFT = functools.partial(random_rows, left=True)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
# Each with the largest share of DDP's products that it may compute.
CASES = {
    "right": (llama(), random_rows, 0.75),
    "left": (llama(), _LEFT, 0.75),
    "left, all labelled": (llama(), functools.partial(_LEFT, prompt=0), 0.85),
    "no mask": (llama(), _without("attention_mask"), 0.75),
    "labelled padding": (llama(), _labelled_padding, 1.1),
    "packed": (llama(use_cache=False), _packed, 1.0),
    "one row": (llama(), functools.partial(random_rows, 1), 1.2),
    "window": (tiny("mistral", **SIZES, num_key_value_heads=2, sliding_window=5), _LEFT, 0.75),
    "eager attention": (llama(attention="eager"), random_rows, 0.85),
    "eager attention, left": (llama(attention="eager"), functools.partial(_LEFT, prompt=0), 1.1),
    "learned positions": (tiny("gpt2", **SIZES), random_rows, 0.75),
    "lora": (_with_lora, random_rows, 0.75),
    "experts": (tiny("qwen3_moe", **SIZES, **_EXPERTS), random_rows, 0.75),
    "encoder": (tiny("bert", "AutoModelForSequenceClassification", **SIZES), _classified, 0.85),
    "masked words": (tiny("roberta", "AutoModelForMaskedLM", **SIZES), random_rows, 0.8),
    "last token": (llama(kind="AutoModelForSequenceClassification"), _classified, 0.85),
    "t5": (tiny("t5", "AutoModelForSeq2SeqLM", **_T5), _translated, 0.85),
    "bart": (tiny("bart", "AutoModelForSeq2SeqLM", **_BART), _translated, 0.8),
}
_IN_CI = ("left, all labelled", "packed", "experts")


def _train(mesh, name):
    build, batch, _ = CASES[name]
    model, products = train_beside_ddp(mesh, build, batch)
    flops = torch.tensor([each.flops for each in products])
    dist.all_reduce(flops, group=mesh.get_group())
    return planned_calls(model), plan_of(model).padding, float(flops[0] / flops[1])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in _IN_CI else pytest.mark.quick if x == "right" else pytest.mark.sweep)
        for x in CASES
    ],
)
def test_a_model_computes_only_the_tokens_that_it_needs(ranks, name):
    calls, padding, share = ranks.run(_train, (2,), name)[0]
    assert calls == {"": 4}
    assert padding and share < CASES[name][2]


class _ChangesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


class _Activation(torch.nn.Module):
    def __init__(self, leak):
        super().__init__()
        self.leak = leak

    def forward(self, x):
        return _ChangesGradient.apply(x, lambda gradient: gradient + self.leak if self.leak else 2 * gradient)


def _experts_with_a_backward(mesh, leak):
    def build():
        model = tiny("qwen3_moe", **SIZES | {"num_hidden_layers": 1}, **_EXPERTS)()
        model.model.layers[0].mlp.experts.act_fn = _Activation(leak)
        return model

    _, (ours, ddp) = train_beside_ddp(mesh, build, random_rows, steps=2)
    return ours.flops / ddp.flops


@pytest.mark.parametrize("leak", [0.01, pytest.param(0, marks=pytest.mark.sweep)])
def test_experts_keep_their_padding_if_their_backward_gives_it_a_gradient(ranks, leak):
    shares = ranks.run(_experts_with_a_backward, (2,), leak)
    assert leak or sum(shares) < 1.5


def _uneven(mesh, **options):
    lengths = [[[24, 22, 23, 21], [3, 2, 4, 5], [9, 2]], [[3, 4, 3, 2], [30, 27, 26, 25], [2, 3]]]
    batches = (rows(each[dist.get_rank() % 3]) for each in lengths * 2)
    model, (ours, _) = train_beside_ddp(mesh, llama(), batches.__next__, **options)
    widths = {width: count for count, depth, width in reversed(ours.shapes) if depth == SIZES["hidden_size"]}
    return widths[SIZES["intermediate_size"]], widths[VOCABULARY], str(plan_of(model))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2,), {}), ((3,), {"recompute": "full"}), pytest.param((2, 2), {}, marks=pytest.mark.sweep)],
    ids=str,
)
def test_rows_move_to_idle_ranks_and_the_loss_runs_on_labelled_tokens(ranks, shape, options):
    (idle, few_labels, _), (busy, many_labels, report), *_ = ranks.run(_uneven, shape, **options)
    # The first two ranks need 8 and 104 tokens, of which 7 and 55 have labels.
    assert idle >= 24 and busy <= 64
    assert (few_labels, many_labels) == (8, 56)
    assert "% padding" in report and "Left out until read: cache" in report


class _Clipped(torch.nn.Linear):
    def forward(self, x):
        weight = _ChangesGradient.apply(self.weight, lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return torch.nn.functional.linear(x, weight)


def _clipped_by_each_rank(mesh):
    def build():
        model = llama(num_hidden_layers=1)()
        model.model.layers[0].mlp.down_proj.__class__ = _Clipped
        return model

    lengths = [[24, 22, 23, 21], [3, 2, 4, 5]][dist.get_rank()]
    model, _ = train_beside_ddp(mesh, build, lambda: rows(lengths), steps=3)
    assert plan_of(model).padding


def test_rows_stay_on_their_rank_if_a_custom_backward_sees_the_ranks_own_sum(ranks):
    ranks.run(_clipped_by_each_rank, (2,))


def _warm(mesh):
    model, _ = train_beside_ddp(mesh, llama(), functools.partial(random_rows, longest=60), steps=10)
    return in_place_of(model).regions[model].graphs.count


def test_one_capture_serves_every_shorter_batch(ranks):
    assert max(ranks.run(_warm, (2,))) <= 3


def _in_chunks(mesh):
    lengths = iter([(32, 32, 32, 4), (20, 9, 30, 3), (7, 5, 3, 11)])
    with small_heads():
        model, _ = train_beside_ddp(mesh, llama(num_hidden_layers=1), lambda: rows(next(lengths), prompt=0), steps=3)
    assert planned_calls(model) == {"": 3} and plan_of(model).padding.counts[-1] % 6 == 0


def test_a_chunked_loss_that_was_planned_in_equal_chunks_takes_lists_of_other_lengths(ranks):
    ranks.run(_in_chunks, (2,))


def _compiled(mesh, backend):
    model, _ = train_beside_ddp(mesh, llama(num_hidden_layers=1), random_rows, backend=backend)
    return planned_calls(model), bool(plan_of(model).padding)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_compiled_model_skips_its_padding(ranks, backend):
    assert ranks.run(_compiled, (2,), backend, timeout=900)[0] == ({"": 4}, True)


def _gathered_dtypes(mesh):
    model = parallelize(llama(num_hidden_layers=1)(), mesh)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**random_rows()).loss
        loss.backward()
    program = in_place_of(model).regions[model].graphs.recent[0].wiring.program
    assert plan_of(model).padding
    moves = (move for *_, packets in all_collectives(program, False)[1] for packet in packets for move in packet)
    return {name: dtype for name, _, dtype, *_ in moves}


def test_weights_are_gathered_in_autocasts_dtype(ranks):
    dtypes = ranks.run(_gathered_dtypes, (2,))[0]
    assert {dtype for name, dtype in dtypes.items() if "proj" in name} == {"torch.bfloat16"}
