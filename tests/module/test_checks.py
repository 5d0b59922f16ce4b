"""A check that fails raises on every rank, whatever the plan, and leaves the module as it was."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from autoparallel import CaptureError, ForwardInputs, auto_parallel, plan
from autoparallel.collectives import local_map
from autoparallel.ir.nodes import PUT_PART
from autoparallel.microbatches.loop import Loop
from autoparallel.microbatches.workload import looped
from autoparallel.runtime.module import runner_of
from autoparallel.schedule.compute import Compute
from tests.module.telling import Net, gradients
from tests.parity import as_inputs, assert_same, by_batch, step, whole
from tests.runtime.tools import parallel, seeded_step, state_of
from tests.search.planning import collectives, planner_for

CLASSES, WIDTH = 12, 8


class Block(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        if not torch.isfinite(h).all():
            raise FloatingPointError("A block's output is not finite.")
        return h.tanh()


class Tagger(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(WIDTH, WIDTH) for _ in range(4)), nn.Linear(WIDTH, CLASSES)
        self.calls, self.checkpoints = nn.Buffer(torch.zeros(())), checkpoints

    def forward(self, x, labels):
        if labels is not None and labels.max() >= self.head.out_features:
            raise ValueError(f"Labels must be below {self.head.out_features}.")
        if x.min().item() < -100:
            raise OverflowError("An input is too small.")
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        self.calls += 1
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def tagger(rows=8, length=6, checkpoints=False):
    return Tagger(checkpoints), (torch.randn(rows, length, WIDTH), torch.randint(CLASSES, (rows, length)))


def spoiled(x, labels):
    """Yield batches whose last row alone is bad, and what each raises."""

    def with_last(tensor, value):
        tensor = tensor.clone()
        tensor.view(-1)[-1] = value
        return tensor

    line = Tagger.forward.__code__.co_firstlineno + 2
    yield (x, with_last(labels, CLASSES)), ValueError, f"^Labels must be below 12.\n.* {__file__}:{line} "
    yield (with_last(x, -101), labels), OverflowError, "An input is too small."
    yield (with_last(x, math.inf), labels), FloatingPointError, "A block's output is not finite."
    yield (x, with_last(labels, -1)), IndexError, "nll_loss_forward got an index that is out of range"


def fails_everywhere(mesh, seed, backend=None, checkpoints=False, **options):
    torch.manual_seed(0)
    model, inputs = tagger(checkpoints=checkpoints)
    module = parallel(copy.deepcopy(model), inputs, mesh, seed, **options)
    run = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    for bad, kind, text in spoiled(*inputs):
        assert_same(seeded_step(module, inputs, mesh, run), step(model, as_inputs(inputs)))
        model.zero_grad()
        before = {name: whole(value).clone() for name, value in state_of(module).items()}
        with pytest.raises(kind, match=text):
            run(*(by_batch(each, mesh).to_local() for each in bad))
        assert_same(state_of(module), before, tolerance=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "seed", "options"),
    [
        pytest.param((2,), None, {"recompute": "full", "checkpoints": True}, marks=pytest.mark.quick),
        ((2, 2), 0, {}),
        ((3,), 1, {"microbatches": 2}),
        ((2, 2), None, {"microbatches": 4, "roles": ("pipeline", None)}),
        ((2,), None, {"backend": "aot_eager"}),
        pytest.param((2,), None, {"backend": "inductor", "microbatches": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_check_that_one_row_fails_raises_on_every_rank_and_changes_nothing(ranks, shape, seed, options):
    ranks.run(fails_everywhere, shape, seed, **options, timeout=300)


def test_checks_gather_nothing_and_are_not_recomputed():
    with torch.device("meta"):
        model, inputs = tagger(1024, 16384)
    best = planner_for(model, inputs, (4,), settings={"recompute": "full", "roles": ("data",)}).best()
    assert max(nbytes for _, _, nbytes in collectives(best, backward=False)) == 4
    assert best.placed.recomputed
    backward = best.simulation.events[best.simulation.forward_instructions :]
    assert "aten::abs" not in {
        event.instruction.node.kind for event in backward if isinstance(event.instruction, Compute)
    }


def test_checks_keep_no_microbatchs_activations():
    planner = planner_for(*tagger(), (1,))
    assert plan(*tagger(), (1,), microbatches=4).microbatches == 4
    assert not looped(planner.workload, Loop(4)).graph.of_kind(PUT_PART)


def _padded(mesh, body, is_rounded):
    torch.manual_seed(0)
    model, sample = tagger(8, 32)
    model = Net(body, tagger=model) if body else model
    with warnings.catch_warnings(action="ignore"):
        module = parallel(copy.deepcopy(model), sample, mesh, pad={"x": 0, "labels": -100})
        x, labels = sample[0][:5, :11], sample[1][:5, :11]
        own = slice(3) if mesh.get_local_rank() == 0 else slice(3, 5)
        found = []
        for each, rows in ((module, own), (model, slice(None))):
            (loss := each(x=x[rows], labels=labels[rows])).backward()
            found.append(gradients(each) | {"loss": loss})
        assert_same(*found)
        assert len(runner_of(module)._padder.exact) == (0 if is_rounded else 2)
        with pytest.raises(ValueError, match="Labels must"):
            module(x=x[own], labels=labels[own] + CLASSES * mesh.get_local_rank())


def rejects_the_padding(self, x, labels):
    if labels.min() < 0:
        raise ValueError("Labels must not be negative.")
    return self.tagger(x, labels)


@pytest.mark.parametrize(("body", "is_rounded"), [(None, True), (rejects_the_padding, False)])
def test_sizes_are_rounded_up_only_where_the_padding_passes_the_checks(ranks, body, is_rounded):
    ranks.run(_padded, (2,), body, is_rounded)


def _by_hand(mesh):
    @local_map(out_placements=(Shard(0),), in_placements=((Shard(0),),))
    def region(h):
        if h.isnan().any():
            raise ValueError("NaN.")
        return h * 2

    with pytest.raises(CaptureError, match="control flow depends on a tensor's value"):
        auto_parallel(Net(lambda self, x: region(self.first(x))), mesh, torch.randn(4, 8))


def test_a_branch_in_a_hand_sharded_region_is_refused(ranks):
    ranks.run(_by_hand, (2,))


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes),
        image_token_index=31,
        vision_feature_layer=-1,
    )
    ids = torch.randint(31, (2, 7)).index_fill(1, torch.arange(4), 31)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8), "labels": ids.clone()}
    return transformers.LlavaForConditionalGeneration(config), ForwardInputs((), inputs)


def _llava(mesh):
    torch.manual_seed(0)
    model, inputs = llava()
    module = parallel(copy.deepcopy(model), inputs, mesh)
    assert_same(seeded_step(module, inputs, mesh), step(model, inputs))
    for position, token in ((0, 1), (6, 31)):  # one too few, and one too many
        ids = inputs.kwargs["input_ids"].clone()
        ids[1, position] = token
        with pytest.raises(ValueError, match=r"(?s)image tokens do not match.*modeling_llava\.py"):
            module(**{name: by_batch(x, mesh) for name, x in (inputs.kwargs | {"input_ids": ids}).items()})


def test_llava_raises_if_its_image_tokens_do_not_match_its_images(ranks):
    ranks.run(_llava, (2,))
