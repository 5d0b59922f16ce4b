"""Our Trainer on two ranks gives the losses and weights of transformers' in one process."""

import copy
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from autoparallel.huggingface import Trainer
from tests.huggingface.jobs import RANKS, arguments, assert_same_history, build, collate, history, next_token_loss, rows
from tests.parity import assert_same
from tests.paths import ROOT


class Stream(torch.utils.data.IterableDataset):
    """It goes on where it stopped."""

    def __init__(self):
        self.left = rows(13)

    def __iter__(self):
        while self.left:
            yield self.left.pop()


def accuracy(prediction):
    predicted, labels = prediction.predictions.argmax(-1), prediction.label_ids
    return {"accuracy": (predicted == labels)[labels != -100].mean()}


def train(mesh, folder, name="llama", lora=False, options=None, resume=None, streams=False, **changes):
    """The last batch of 13 rows leaves one rank empty."""
    model, options, classes = build(name, lora), dict(options or {}), name == "roberta"
    if options.pop("own_optimizer", False):
        options["optimizers"] = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), None
    timing = options.pop("timing", {})
    options |= timing if mesh else {}
    args = arguments(folder, RANKS if mesh else 1, **changes)
    data = Stream() if streams else rows(13, classes=classes), rows(5, 1, classes)
    trainer = (Trainer if mesh else transformers.Trainer)(model, args, collate, *data, **options)
    trainer.train(resume)
    trainer.save_model(str(folder / "final"))
    assert isinstance(next(trainer.model.parameters()), DTensor) == bool(mesh)
    return history(trainer), copy.deepcopy(model.state_dict())


EVALUATES = {"eval_strategy": "steps", "eval_steps": 2, "options": {"compute_metrics": accuracy}}
JOBS = {
    "accumulation": {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "max_grad_norm": 0.5} | EVALUATES,
    "lora with checkpointing": {"lora": True, "gradient_checkpointing": True, "options": {"own_optimizer": True}},
    "classes": {"name": "roberta", "gradient_accumulation_steps": 3, "num_train_epochs": 2} | EVALUATES,
    "a loss outside": {"options": {"compute_loss_func": next_token_loss}, "streams": True, "max_steps": 4},
    "a pipeline": EVALUATES
    | {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
    | {"options": {"compute_metrics": accuracy, "timing": {"microbatches": 3, "roles": ("pipeline",)}}},
    "smoothing": {"label_smoothing_factor": 0.1},
    "experts": {"name": "mixtral", "gradient_accumulation_steps": 2, "num_train_epochs": 2},
    "t5": {"name": "t5", "eval_on_start": True, "eval_strategy": "epoch"},
    "the best model": EVALUATES
    | {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True, "learning_rate": 5.0},
}
LONG = ("smoothing", "experts", "t5", "the best model")


@pytest.mark.parametrize("job", [pytest.param(job, marks=[pytest.mark.sweep] * (job in LONG)) for job in JOBS])
def test_it_equals_the_stock_trainer_in_one_process(launched, tmp_path, job):
    expected, weights = train(None, tmp_path / "stock", **JOBS[job])
    for logs, held in launched.run(train, (RANKS,), tmp_path / "ours", **JOBS[job]):
        assert_same_history(logs, expected)
        torch.testing.assert_close(held, weights, atol=1e-5, rtol=1e-4)
    ours, stock = (load_file(next((tmp_path / each / "final").glob("*.safetensors"))) for each in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)


def test_bf16_follows_the_stock_trainer(launched, tmp_path):
    job = {"bf16": True, "max_steps": 3}
    expected, _ = train(None, tmp_path, **job)
    logs, _ = launched.run(train, (RANKS,), tmp_path, **job)[0]
    assert_same_history(logs, expected, 2e-2)


@pytest.mark.quick
def test_either_trainer_resumes_from_the_others_checkpoint(launched, tmp_path):
    job = {
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "save_strategy": "steps",
        "save_steps": 1,
        "max_steps": 3,
    }
    expected, weights = train(None, tmp_path, **job)
    shutil.rmtree(tmp_path / "checkpoint-3")
    (tmp_path / "checkpoint-2" / "trainer_state.json").unlink()  # as if it was killed there
    logs, resumed = launched.run(train, (RANKS,), tmp_path, resume=True, **job)[0]
    assert_same_history(logs, expected)
    assert_same(resumed, weights)
    assert_same(train(None, tmp_path, resume=str(tmp_path / "checkpoint-2"), **job)[1], weights)


def _refusals(mesh, folder):
    def trainer(model=None, options=None, **changes):
        return Trainer(
            model or build(), arguments(folder, RANKS, max_steps=1, **changes), collate, rows(4), **options or {}
        )

    for changes in (
        {"neftune_noise_alpha": 5.0},
        {"auto_find_batch_size": True},
        {"average_tokens_across_devices": False},
    ):
        with pytest.raises(ValueError, match=f"cannot honour {next(iter(changes))}"):
            trainer(**changes)
    with pytest.raises(ValueError, match="cannot honour model_init"):
        Trainer(args=arguments(folder, RANKS), model_init=build)
    with pytest.raises(ValueError, match="cannot honour the optimizer Adafactor"):
        trainer(optim="adafactor").train()

    class Peeks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(RuntimeError, match="only when training ends"):
                model(**collate(rows(1)))

    model = build()
    trained = trainer(model, {"callbacks": [Peeks()]})
    trained.train()
    model(**collate(rows(1)))
    with pytest.raises(TypeError, match="recipes for accelerate"):
        torch.nn.parallel.DistributedDataParallel(trained.model)
    model.lm_head.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"lm_head\.weight has changed"):
        trained.train()


def test_what_it_cannot_honour_is_refused_by_name(launched, tmp_path):
    launched.run(_refusals, (RANKS,), tmp_path)


def test_the_packages_are_optional():
    hidden = ("transformers", "accelerate", "peft", "trl", "lightning_fabric", "safetensors", "huggingface_hub")
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    code = f"{hide}; from autoparallel import *; import autoparallel.huggingface"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert "autoparallel.huggingface needs transformers and accelerate: pip install" in run.stderr


def predict_with_fnet(mesh, folder):
    """FNet mixes all positions, so a batch of length 5 cannot be rounded up to the length of the first."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.FNetForSequenceClassification(transformers.FNetConfig(**sizes))
    data = [{"input_ids": torch.randint(4, 16, (length,))} for length in (8, 8, 8, 8, 5, 5, 5)]
    trainer = (Trainer if mesh else transformers.Trainer)(model, arguments(folder, RANKS if mesh else 1))
    return torch.from_numpy(trainer.predict(data).predictions)


def test_a_model_that_mixes_positions_gets_no_added_ones(launched, tmp_path):
    for logits in launched.run(predict_with_fnet, (RANKS,), tmp_path):
        torch.testing.assert_close(logits, predict_with_fnet(None, tmp_path))
