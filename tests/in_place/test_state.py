"""Loading, saving and memory of a model that is parallelized in place."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoparallel import full_state_dict, load_checkpoint, parallelize, plan_of, save_checkpoint
from tests.in_place import stock
from tests.in_place.test_loops import REGIONS, WIDTH, Net
from tests.in_place.tools import assert_alike, call, pair, snapshot, train_both, under_ddp
from tests.module.telling import Stories
from tests.runtime import test_save_pretrained as saving
from tests.search.planning import LiveBytes

case = Stories()


@case.quick
def weights_are_loaded_into_a_model_on_meta(mesh, folder):
    build, batch = stock.llama(tie_word_embeddings=True)
    torch.manual_seed(0)
    plain = build()
    if dist.get_rank() == 0:
        plain.save_pretrained(folder, max_shard_size="20KB")
    dist.barrier(mesh.get_group())
    with torch.device("meta"):
        model = build()
    parallelize(model, mesh, weights=folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    train_both(model, under_ddp(plain, mesh), batch, 2)


@case
def a_model_on_meta_is_initialised_as_on_one_device(mesh, folder):
    with torch.device("meta"):
        model = parallelize(Net(REGIONS), mesh)
    with pytest.raises(RuntimeError, match="is on the meta device"):
        model(torch.ones(1, WIDTH))
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    model.init_weights()
    torch.manual_seed(0)
    train_both(model, under_ddp(Net(REGIONS), mesh), lambda: (torch.randn(2, WIDTH),), 1)


@case
def save_pretrained_writes_the_files_of_one_process(mesh, folder):
    for build in (saving.from_transformers, saving.from_peft, saving.from_diffusers, saving.from_the_hub):
        torch.manual_seed(0)
        model, own = build()[0], folder / build.__name__
        if dist.get_rank() == 0:
            model.save_pretrained(own / "stock")
        parallelize(model, mesh).save_pretrained(own / "ours")
        saving.require_same_files(own / "ours", own / "stock")


@case
def adapters_are_merged(mesh, folder):
    torch.manual_seed(0)
    model, inputs = saving.from_peft()
    plain = copy.deepcopy(model).merge_and_unload()
    merged = parallelize(model, mesh).merge_and_unload()
    del model
    gc.collect()
    torch.testing.assert_close(merged(**inputs.kwargs).logits, plain(**inputs.kwargs).logits)
    torch.testing.assert_close(full_state_dict(merged, every_rank=True), plain.state_dict())


@case
def a_checkpoint_resumes_under_another_layout(mesh, folder):
    def start(**options):
        model = Net(REGIONS, nn.BatchNorm1d)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)  # from before the call
        return parallelize(model, mesh, **options), optimizer

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return snapshot(model)

    torch.manual_seed(dist.get_rank())
    first, second, x = start(), start(roles=("data",)), torch.randn(4, WIDTH)
    step(*first, x)
    save_checkpoint(folder / "saved", 1, *first)
    load_checkpoint(folder / "saved", *second)
    assert_alike(step(*second, x), step(*first, x))
    plain = Net(REGIONS, nn.BatchNorm1d)
    plain.load_state_dict(full_state_dict(first[0], every_rank=True))
    second[0].load_state_dict(plain.state_dict())
    torch.testing.assert_close(second[0].eval()(x), plain.eval()(x))


class Deep(nn.Module):
    """Its activations are far larger than its weights. With `branches`, none of it can be captured."""

    def __init__(self, branches):
        super().__init__()
        self.blocks = nn.ModuleList(Wide(branches) for _ in range(12))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


class Wide(nn.Sequential):
    def __init__(self, branches):
        super().__init__(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))
        self.branches = branches

    def forward(self, x):
        return x - super().forward(x) if self.branches and x[0, 0] > 0 else x + super().forward(x)


def _peak(models, batch, steps=3):
    """Return the most bytes that are live at once in some steps with accumulation."""
    optimizers = [torch.optim.AdamW(each.parameters()) for each in models if next(each.parameters()).requires_grad]
    with LiveBytes() as live:
        for parameter in (parameter for model in models for parameter in model.parameters()):
            live.add(parameter.detach())
        for _ in range(steps):
            for _ in range(2):
                sum(call(model, batch()) for model in models).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return live.peak


@case
def the_budget_holds_for_graphs_for_python_and_for_several_models(mesh, folder):
    budget, batch = 7 << 20, lambda: (torch.randn(400, 32),)
    assert _peak([Deep(True)], batch, 1) > 1.5 * budget
    for kinds in ([False], [True], [True, False], [False, True]):
        models = [parallelize(Deep(branches), mesh, memory_budget=budget * len(kinds)) for branches in kinds]
        share = _peak(models, batch) / (budget * len(kinds))
        assert 0.5 < share <= 1, (kinds, share)
        assert [bool(plan_of(each).python) for each in models] == kinds
        del models
    train_both(*pair(mesh, lambda: Deep(True), memory_budget=budget), batch, 2)


@pytest.mark.parametrize("case", case)
def test_on_two_ranks(ranks, case, tmp_path):
    ranks.run(case, (2,), tmp_path, timeout=240)


class WritesACard(nn.Linear):
    """Like sentence-transformers, it tries the model that it knows while it saves, and goes on if that fails."""

    def save_pretrained(self, folder, state_dict=None):
        with contextlib.suppress(RuntimeError):
            self.known[0](torch.ones(2))
        torch.save(self.state_dict(), folder / "weights.pt")


def _saves_twice(mesh, folder):
    model = parallelize(WritesACard(2, 2), mesh)
    model.known = [model]
    for _ in range(2):
        model.save_pretrained(folder, state_dict=None)
    torch.testing.assert_close(torch.load(folder / "weights.pt")["bias"], model.bias.full_tensor())


def test_a_call_that_is_refused_during_a_save_leaves_the_ranks_in_step(ranks, tmp_path):
    ranks.run(_saves_twice, (2,), tmp_path, timeout=60)
