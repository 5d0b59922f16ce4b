"""The Trainer with 8-bit Adam, Adafactor and Muon gives the stock one's weights and checkpoints."""

import importlib

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from autoparallel import plan_of
from autoparallel.integrations.optimizers.packed import unpacked
from autoparallel.integrations.trainers.optimizers import priced_as, priced_class
from tests import zoo
from tests.dtensors.placing import assert_holds
from tests.huggingface import jobs
from tests.optimizers import make, require, uncompiled
from tests.parity import whole

# The Trainer's name for each, or None for one that is passed in, and how it is priced.
OPTIMIZERS = {
    "bnb": ("adamw_bnb_8bit", "adamw8bit"),
    "bnb paged": ("paged_adamw_8bit", "adamw8bit"),
    "torchao": ("adamw_torch_8bit", "adamw8bit"),
    "adafactor hf": ("adafactor", "adafactor"),
    "adafactor": (None, "adafactor"),
    "muon": (None, "muon"),
}


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up = nn.Embedding(zoo.VOCABULARY, 64), nn.Linear(64, 100)
        self.head = nn.Linear(100, zoo.VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.up(self.embed(input_ids)).tanh())
        return {"loss": nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


class SameGradients(transformers.TrainerCallback):
    """Later runs are given the first one's gradients, since rounding errors in those would change some codes."""

    def __init__(self):
        self.gradients = {}

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        for name, parameter in model.named_parameters():
            gradient = whole(parameter.grad)
            first = self.gradients.setdefault((state.global_step, name), gradient.clone())
            jobs.assert_close(gradient, first)
            parameter.grad.copy_(first)


def _job(name, callback):
    def build(wrap, folder):
        torch.manual_seed(0)
        if "bnb" in name:  # it remembers, by their ids, the embeddings that earlier trainers kept in 32 bits
            importlib.import_module("bitsandbytes.optim").GlobalOptimManager.get_instance().initialize()
        model, optim = Bigrams(), OPTIMIZERS[name][0]
        changes = {"eval_strategy": "no", "load_best_model_at_end": False, "weight_decay": 0.1, "max_grad_norm": 0}
        args = jobs.arguments(folder, optim=optim or "sgd", **changes)
        optimizers = (None if optim else make(name, model.parameters()), None)
        given = {"train_dataset": jobs.rows(13), "data_collator": jobs.collate, "optimizers": optimizers}
        return wrap(transformers.Trainer)(model, args, callbacks=[callback], **given)

    return build


def _saved_state(folder):
    state = torch.load(folder / "checkpoint-4" / "optimizer.pt")["state"]
    return {at: {key: unpacked(x) for key, x in each.items()} for at, each in state.items()}


def _assert_same(actual, expected, tolerances):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            _assert_same(actual[key], expected[key], tolerances)
    elif torch.is_tensor(expected):
        assert type(actual) is torch.Tensor
        assert_holds(actual, expected, **tolerances)
    else:
        assert actual == expected


@uncompiled
def _life(name, folder):
    def is_priced(trainer, runtime):
        assert plan_of(trainer.model).details["settings"]["optimizer"] == OPTIMIZERS[name][1]

    build = _job(name, SameGradients())
    tolerances = {"rtol": 1e-5, "atol": 1e-6} if "adafactor" in name else {"rtol": 0, "atol": 0}
    _, expected = jobs.trained(build, jobs.stock, folder / "stock")
    _assert_same(jobs.trained(build, jobs.ours, folder / "ours", check=is_priced)[1], expected, tolerances)
    dist.barrier()
    _assert_same(_saved_state(folder / "ours"), _saved_state(folder / "stock"), tolerances)
    _, resumed = jobs.trained(build, jobs.ours, folder / "again", folder / "ours" / "checkpoint-2")
    _assert_same(resumed, expected, tolerances)


@pytest.mark.parametrize(("name", "ranks"), jobs.on_ranks(OPTIMIZERS, {"bnb": 3, "torchao": 2}))
def test_it_trains_saves_and_resumes_as_the_stock_trainer(launch, tmp_path, name, ranks):
    require(name)
    launch(_life, name, tmp_path, ranks=ranks)


def test_an_optimizer_is_never_priced_below_its_state():
    names = "adamw_torch_fused", "adamw_8bit", "paged_adamw_32bit", "ademamix_8bit", "sgd"
    assert list(map(priced_as, names)) == ["adam", "adamw8bit", "adam", "adam", "sgd"]
    assert priced_class(torch.optim.SGD, {"momentum": 0.9}) == "momentum"
    assert priced_class(transformers.Adafactor, {"beta1": 0.9}) == "adam"
