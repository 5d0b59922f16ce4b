"""Our Trainer gives the logs and the weights of transformers' under DDP, on data that does not divide evenly."""

import functools
import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

import autoparallel
from autoparallel.huggingface import Trainer, parallel
from autoparallel.integrations import versions
from tests.huggingface import jobs
from tests.huggingface.jobs import NO_CHECKPOINTS, arguments, build, collate, rows
from tests.in_place import stock as models
from tests.paths import ROOT

ONLY_TRAINS = NO_CHECKPOINTS | {"max_steps": -1, "num_train_epochs": 1}


def accuracy(prediction):
    predicted, labels = prediction.predictions.argmax(-1), prediction.label_ids
    return {"accuracy": (predicted == labels)[labels != -100].mean(), "rows": len(labels)}


def job(wrap, folder, name="llama", lora=False, options=None, cls=transformers.Trainer, parallel=None, **changes):
    model, classes = build(name, lora), name == "roberta"
    if wrap is jobs.stock and name in ("roberta", "t5"):  # it would multiply their losses by the number of ranks
        model.accepts_loss_kwargs = False
    given = {"train_dataset": rows(13, classes=classes), "eval_dataset": rows(5, 1, classes), "data_collator": collate}
    given |= {"model": model} | (options(model) if options else {})
    given |= parallel if parallel and wrap is not jobs.stock else {}
    return wrap(cls)(args=arguments(folder, **changes), **given)


def seq2seq(wrap, folder):
    def score(prediction):
        return {"sum": int(prediction.predictions.clip(0).sum())}

    options = {"kind": transformers.Seq2SeqTrainingArguments, "predict_with_generate": True, "generation_max_length": 9}
    return job(
        wrap, folder, "t5", options=lambda _: {"compute_metrics": score}, cls=transformers.Seq2SeqTrainer, **options
    )


def with_metrics(model):
    return {"compute_metrics": accuracy}


LIVES = {
    "llama": functools.partial(job, options=with_metrics, gradient_accumulation_steps=2, max_grad_norm=0.5),
    "lora": functools.partial(job, lora=True, gradient_checkpointing=True),
    "classes": functools.partial(job, name="roberta", options=with_metrics),
    "seq2seq": seq2seq,
}


def _life(name, folder):
    jobs.check_life(LIVES[name], folder, jobs.is_planned)


@pytest.mark.parametrize(("name", "ranks"), jobs.on_ranks(LIVES, {"llama": 3}))
def test_it_trains_evaluates_saves_resumes_and_loads_the_best(launch, tmp_path, name, ranks):
    launch(_life, name, tmp_path, ranks=ranks)


class Pairs(nn.Module):
    """It has no config, pads with the id 1, and ignores the label 0."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(67, 16), nn.Linear(16, 67)

    def forward(self, input_ids, labels, targets):
        x, mask = self.embed(input_ids), (input_ids != 1)[..., None]
        pooled = (x * mask).sum(1) / mask.sum(1)
        negatives = F.cross_entropy(pooled @ pooled.tanh().T, labels)
        return {"loss": negatives + F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten(), ignore_index=0)}


def own_indices(_):
    def collator(features):
        ids = collate(features)["input_ids"]
        return {"input_ids": ids, "labels": torch.arange(len(ids)), "targets": ids.masked_fill(ids == 1, 0)}

    torch.manual_seed(0)
    return {"model": Pairs(), "data_collator": collator}


def short_rows(count, seed=0):
    """accelerate joins a stream's batches, so they need one length."""
    return [{name: each[:2] for name, each in row.items()} for row in rows(count, seed)]


class ByEpoch(torch.utils.data.IterableDataset):
    def set_epoch(self, epoch):
        self.rows = short_rows(5, epoch)

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(self.rows)


class Stream(torch.utils.data.IterableDataset):
    """It cannot restart, and it shuffles with no seed of its own."""

    def __init__(self, count):
        self.left = short_rows(count)

    def __iter__(self):
        while self.left:
            yield self.left.pop(int(torch.randint(len(self.left), ())))


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        each = model(inputs["input_ids"]).logits.logsumexp(-1).mean(1)
        self.log({"gathered": float(self.accelerator.gather_for_metrics(each.detach()).sum())})
        return each.mean()


class OwnBatches(transformers.Trainer):
    def get_train_dataloader(self):
        batches = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10], [11, 12]]
        loader = torch.utils.data.DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=collate)
        self.accelerator.even_batches = False
        return self.accelerator.prepare(loader)


def freezing(model):
    class Freezes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            model.model.layers[0].requires_grad_(state.global_step != 1)

    return {"callbacks": [Freezes()]}


class Kernel(torch.autograd.Function):
    """Like a Triton kernel of Liger's, or flash attention's, it works on the memory and no tracer can follow it."""

    @staticmethod
    def forward(ctx, x):
        import ctypes

        x = x.contiguous()
        copy = torch.empty_like(x)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), x.nbytes)
        return copy

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def with_kernels(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = lambda x: F.silu(Kernel.apply(x))
    return {}


def of_batches(maker):
    """Each row of the data set is a seed, from which the collator draws a whole batch."""

    def options(_):
        make, batch = maker()

        def collator(seeds):
            with torch.random.fork_rng():
                torch.manual_seed(sum(seeds))
                return batch()

        torch.manual_seed(0)
        model = make()
        model.accepts_loss_kwargs = False
        return {"model": model, "data_collator": collator, "train_dataset": list(range(11))}

    return options


JOBS = {
    "a rank's own indices and fills": {"options": own_indices},
    "epochs": {"options": lambda _: {"train_dataset": ByEpoch()}, "num_train_epochs": 2},
    "a stream": {"options": lambda _: {"train_dataset": Stream(13)}, "max_steps": 3},
    "an own loss": {"cls": OwnLoss, "options": lambda _: {"train_dataset": rows(5)}, "num_train_epochs": 2},
    "a loss function": {"options": lambda _: {"compute_loss_func": jobs.next_token_loss}},
    "a batch sampler": {"cls": OwnBatches},
    "a callback freezes": {"options": freezing},
    "an own optimizer": {
        "options": lambda model: {"optimizers": (torch.optim.SGD(model.parameters(), 0.1, 0.9), None)}
    },
    "model_init": {"options": lambda _: {"model": None, "model_init": lambda: build()}},
    "adafactor": {"optim": "adafactor"},
    "smoothing": {"label_smoothing_factor": 0.1},
    "each rank's own count": {"average_tokens_across_devices": False},
    "split batches": {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 6},
    "experts": {"name": "mixtral", "options": lambda model: setattr(model, "accepts_loss_kwargs", False) or {}},
    "kernels": {"options": with_kernels},
    "qwen2_5_vl": {"options": of_batches(models.qwen2_5_vl)},
    "llava": {"options": of_batches(models.llava)},
    "wav2vec2": {"options": of_batches(models.wav2vec2)},
    "longformer": {"options": of_batches(models.longformer)},
    "microbatches": {"parallel": {"microbatches": 2}, "gradient_accumulation_steps": 2},
    "compiled": {"torch_compile": True, "torch_compile_backend": "aot_eager"},
}
_IN_CI = "a rank's own indices and fills", "epochs", "a stream", "an own loss", "kernels"


def _job(name, folder):
    jobs.check_training(functools.partial(job, **ONLY_TRAINS | JOBS[name]), folder)


@pytest.mark.parametrize(("name", "ranks"), jobs.on_ranks(JOBS, dict.fromkeys(_IN_CI, 2)))
def test_it_equals_the_stock_trainer(launch, tmp_path, name, ranks):
    launch(_job, name, tmp_path, ranks=ranks)


def _flex_attention(folder):
    """Torch has no backward for it on the CPU, so the stock Trainer attends in the usual way."""

    def make(wrap, folder):
        trainer = job(wrap, folder, **ONLY_TRAINS)
        trainer.model.set_attn_implementation("sdpa" if wrap is jobs.stock else "flex_attention")
        return trainer

    jobs.check_training(make, folder)


@pytest.mark.sweep
def test_flex_attention_with_a_padding_mask(launch, tmp_path):
    launch(_flex_attention, tmp_path)


def _bf16(folder):
    jobs.check_training(functools.partial(job, bf16=True, optim="sgd", **ONLY_TRAINS), folder, 2e-2, jobs.is_planned)


def test_bf16_follows_the_stock_trainer(launch, tmp_path):
    launch(_bf16, tmp_path)


def _fp16(folder):
    def make(wrap, folder):
        """accelerate scales the loss only on a GPU, so it is given the CPU's scaler. The first steps overflow."""
        trainer = job(wrap, folder, optim="sgd", **ONLY_TRAINS | {"num_train_epochs": 2})
        accelerator = trainer.accelerator
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2**-15)
        return trainer

    (logs, weights), (expected, stock_weights) = (jobs.trained(make, wrap, folder) for wrap in (jobs.ours, jobs.stock))
    overflows = [[not math.isfinite(each["grad_norm"]) for each in run[:-1]] for run in (logs, expected)]
    assert overflows[0] == overflows[1] and overflows[0][0] and not overflows[0][-1]
    jobs.assert_close(weights, stock_weights, 2e-3)


@pytest.mark.sweep
def test_fp16_skips_the_steps_that_the_stock_trainer_skips(launch, tmp_path):
    launch(_fp16, tmp_path)


def _neftune(folder):
    """A graph draws other noise than Python does, so the numbers are compared where all runs as Python."""
    make = functools.partial(job, neftune_noise_alpha=5.0, **ONLY_TRAINS)
    expected, plain = (
        jobs.trained(make, jobs.stock, folder),
        jobs.trained(functools.partial(job, **ONLY_TRAINS), jobs.stock, folder),
    )
    planned = jobs.trained(make, jobs.ours, folder, check=jobs.is_planned)
    assert planned[0][0]["loss"] != pytest.approx(plain[0][0]["loss"], rel=1e-4)

    def in_python(wrap, folder):
        trainer = make(wrap, folder)
        compute = trainer.compute_loss

        def compute_loss(model, *args, **kwargs):
            with autoparallel.eager(model):
                return compute(model, *args, **kwargs)

        trainer.compute_loss = compute_loss
        return trainer

    jobs.assert_same_run(jobs.trained(in_python, jobs.ours, folder), expected)


@pytest.mark.sweep
def test_neftune_adds_its_noise(launch, tmp_path):
    launch(_neftune, tmp_path)


def _predictions(folder):
    """FNet mixes all positions, so a batch of length 5 cannot be rounded up to the length of the first."""
    found = []
    for wrap in (jobs.ours, jobs.stock):
        torch.manual_seed(0)
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        model = transformers.FNetForSequenceClassification(transformers.FNetConfig(**sizes))
        data = [{"input_ids": torch.randint(4, 16, (length,))} for length in (8, 8, 8, 8, 5, 5, 5, 5, 3, 3, 3, 3)]
        trainer = wrap(transformers.Trainer)(model, arguments(folder, **NO_CHECKPOINTS))
        found.append([trainer.predict(data).predictions])
        trainer = job(wrap, folder, bf16_full_eval=True)
        found[-1].append(trainer.predict(Stream(11)).label_ids)
        assert next(trainer.model.parameters()).dtype == torch.bfloat16
    jobs.assert_close(*found)


def test_predict_gives_every_row_with_no_added_position(launch, tmp_path):
    launch(_predictions, tmp_path)


def _after_evaluating(folder):
    def make(wrap, folder):
        trainer = job(wrap, folder, **ONLY_TRAINS)
        if wrap is not jobs.stock:  # the stock one would stop reducing its gradients
            trainer.evaluate()
        return trainer

    jobs.check_training(make, folder)


@pytest.mark.sweep
def test_gradients_are_reduced_if_evaluate_came_first(launch, tmp_path):
    launch(_after_evaluating, tmp_path)


def _one_rank(folder):
    found = {}
    for wrap in (jobs.stock, jobs.ours):
        own, seen = folder / wrap.__name__, found.setdefault(wrap, [])

        class OnOneRank(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, own=own, seen=seen, **_):
                if state.is_world_process_zero and state.global_step == 2:
                    seen.append(model.generate(rows(1)[0]["input_ids"][None], max_new_tokens=3, do_sample=False))
                    seen.append({name: each.clone() for name, each in model.state_dict().items()})
                    model.save_pretrained(own / "callback")

            def on_log(self, args, state, control, model, logs, seen=seen, **_):
                if logs.get("epoch") == 0.5:
                    with torch.no_grad():
                        seen.append(model(rows(1)[0]["input_ids"][None]).logits)

        trainer = job(wrap, own, **ONLY_TRAINS)
        if trainer.is_world_process_zero():
            trainer.add_callback(OnOneRank())
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.save_model(str(own / "final"))
            seen += [jobs.load_file(own / name / "model.safetensors") for name in ("callback", "final")]
    assert len(found[jobs.ours]) == 5 * (dist.get_rank() == 0)
    jobs.assert_close(found[jobs.ours], found[jobs.stock])


def test_one_rank_generates_and_saves_in_a_callback_and_afterwards(launch, tmp_path):
    launch(_one_rank, tmp_path)


def _from_files(folder):
    expected = jobs.trained(functools.partial(job, **ONLY_TRAINS), jobs.stock, folder)
    jobs.on_first(lambda: build().save_pretrained(folder / "weights"))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(build().config)
    trainer = Trainer(model, arguments(folder, **ONLY_TRAINS), collate, rows(13), weights=folder / "weights")
    trainer.train()
    assert isinstance(model.lm_head.weight, DTensor)
    jobs.assert_same_run((jobs.history(trainer), autoparallel.full_state_dict(model, every_rank=True)), expected)
    trainer.save_model(str(folder / "final"))
    dist.barrier()
    jobs.assert_close(jobs.load_file(folder / "final" / "model.safetensors"), expected[1])


@pytest.mark.quick
def test_a_model_on_meta_reads_its_shards_and_stays_sharded(launch, tmp_path):
    launch(_from_files, tmp_path)


def _refusals(folder):
    with pytest.raises(ValueError, match="cannot honour auto_find_batch_size"):
        job(jobs.ours, folder, auto_find_batch_size=True)
    with pytest.raises(TypeError, match="no keyword 'budget'"):
        parallel(transformers.Trainer, budget=1)
    with pytest.raises(TypeError, match=r"takes a subclass of transformers\.Trainer"):
        parallel(dict)
    with pytest.raises(TypeError, match=r"autoparallel\.huggingface\.Trainer"):
        nn.parallel.DistributedDataParallel(nn.Sequential(autoparallel.parallelize(nn.Linear(2, 2))))
    with pytest.raises(autoparallel.CaptureError, match="fullgraph"):
        job(functools.partial(jobs.ours, fullgraph=True), folder, options=with_kernels).train()


def test_what_it_cannot_honour_is_refused_by_name(launch, tmp_path):
    launch(_refusals, tmp_path)


def test_the_libraries_are_optional():
    hidden = "transformers", "accelerate", "peft", "trl", "safetensors", "huggingface_hub"
    hidden += "lightning", "lightning_fabric", "pytorch_lightning"
    code = f"""
import importlib, sys
sys.modules.update(dict.fromkeys({hidden}))
from autoparallel import *
for name in ("huggingface", "accelerate", "lightning"):
    try:
        importlib.import_module(f"autoparallel.{{name}}")
    except ImportError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True).stdout
    assert printed.splitlines() == [
        "autoparallel.huggingface needs transformers and accelerate: "
        'pip install "transformers>=5.17" "accelerate>=1.14"',
        'autoparallel.accelerate needs accelerate: pip install "accelerate>=1.14"',
        'autoparallel.lightning needs lightning: pip install "lightning>=2.6"',
    ]


@pytest.mark.parametrize("supported", [("4.1", "4.2"), ("98.0", "99.1")])
def test_a_release_outside_the_tested_range_is_named(monkeypatch, supported):
    monkeypatch.setitem(versions.SUPPORTED, "transformers", supported)
    with pytest.warns(UserWarning, match=f"supports transformers {' to '.join(supported)}, but 5"):
        versions.require("autoparallel.huggingface", "transformers")
