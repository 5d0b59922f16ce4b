"""TRL's trainers give the logs and the weights of the stock ones under DDP."""

import copy
import functools
import types
from unittest import mock

import pytest
import torch

from autoparallel import plan_of
from autoparallel.runtime.regions.model import in_place_of
from tests import zoo
from tests.huggingface import jobs
from tests.huggingface.jobs import arguments, build, texts, tokenizer
from tests.in_place import stock as models


def _data(folder, columns):
    """Seven rows to train on and five to evaluate. They are in files, beside which the ranks share TRL's caches."""
    from datasets import Dataset, DatasetDict, load_from_disk

    parts = {"train_dataset": Dataset.from_dict(columns(7, 0)), "eval_dataset": Dataset.from_dict(columns(5, 9))}
    path = folder.parent / f"data of {folder.name}"
    jobs.on_first(lambda: path.exists() or DatasetDict(parts).save_to_disk(path))
    return dict(load_from_disk(path))


def _lora(wanted):
    from peft import LoraConfig

    return (
        {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")} if wanted else {}
    )


def _stored(folder, model):
    """TRL reads a reference model from the folder that the model came from."""
    path = folder.parent / "model"
    jobs.on_first(lambda: path.exists() or model.save_pretrained(path))
    return type(model).from_pretrained(path)


def _trainer(wrap, folder, name, columns, model=None, lora=False, given=None, **changes):
    import trl

    model, args = _stored(folder, model or build()), arguments(folder, getattr(trl, f"{name}Config"), **changes)
    given = {"processing_class": tokenizer()} | _data(folder, columns) | _lora(lora) | (given or {})
    torch.manual_seed(0)
    return wrap(getattr(trl, f"{name}Trainer"))(model=model, args=args, **given)


def sft(wrap, folder, **changes):
    return _trainer(wrap, folder, "SFT", lambda count, seed: {"text": texts(2 * count + 1, seed)}, **changes)


def sft_with_images(wrap, folder):
    import numpy as np
    from PIL import Image
    from transformers import CLIPImageProcessorPil, LlavaProcessor

    def columns(count, seed):
        pixels = np.random.default_rng(seed).integers(255, size=(count, 8, 8, 3), dtype=np.uint8)
        images = [[Image.fromarray(each)] * (1 + at % 2) for at, each in enumerate(pixels)]
        chats = [[{"role": "user", "content": x}, {"role": "assistant", "content": x}] for x in texts(count, seed)]
        return {"images": images, "messages": chats}

    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ 'w66w' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    )
    words = tokenizer(extra_special_tokens={"image_token": "w66w"})
    processor = LlavaProcessor(CLIPImageProcessorPil(size=8, crop_size=8), words, 4, "default", template, "w66w", 1)
    torch.manual_seed(0)
    model = models.llava(models.TEXT | {"pad_token_id": 1, "bos_token_id": 0})[0]()
    model.config.image_token_index = 66
    trainer = _trainer(wrap, folder, "SFT", columns, model, given={"processing_class": processor}, max_length=None)
    if wrap is jobs.stock:  # it skips the weights that Llava's files have under other names

        def load(checkpoint):
            trainer.model.load_state_dict(type(model).from_pretrained(checkpoint).state_dict())

        trainer._load_from_checkpoint = load
        trainer._load_best_model = lambda: load(trainer.state.best_model_checkpoint)
    return trainer


def _pairs(count, seed):
    return {name: texts(count, seed + at) for at, name in enumerate(("prompt", "chosen", "rejected"))}


def dpo(wrap, folder, **changes):
    return _trainer(wrap, folder, "DPO", _pairs, **changes)


def kto(wrap, folder):
    def columns(count, seed):
        labels = [at % 2 == 0 for at in range(count)]
        return {"prompt": texts(count, seed), "completion": texts(count, seed + 1), "label": labels}

    return _trainer(wrap, folder, "KTO", columns)


def _scorer():
    torch.manual_seed(1)
    return zoo.text("SequenceClassification", "llama", num_labels=1, num_hidden_layers=1)[0]


def reward(wrap, folder):
    return _trainer(wrap, folder, "Reward", _pairs, _scorer())


def _prompts(count, seed):
    return {"prompt": texts(count, seed)}


def spread(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo(wrap, folder, scores=False, **changes):
    given = {"reward_funcs": [spread, _scorer()], "reward_processing_classes": [None, tokenizer()]} if scores else {}
    options = {"num_generations": 2, "max_completion_length": 5, "metric_for_best_model": "eval_reward"} | changes
    return _trainer(wrap, folder, "GRPO", _prompts, given={"reward_funcs": spread} | given, **options)


def distillation(wrap, folder):
    torch.manual_seed(2)  # under seed 1, two tokens tie in one draw, and rounding picks between them
    teacher = zoo.text("CausalLM", "llama", num_hidden_layers=1, initializer_range=0.2)[0]
    return _trainer(wrap, folder, "Distillation", _prompts, given={"teacher_model": teacher}, max_completion_length=5)


TRAINERS = {
    "sft": sft,
    "sft with lora": functools.partial(sft, lora=True, gradient_accumulation_steps=2),
    "sft, packed": functools.partial(sft, packing=True, max_length=16),
    "sft, padding-free": functools.partial(sft, padding_free=True, max_length=None),
    "sft with images": sft_with_images,
    "dpo, synced": functools.partial(dpo, sync_ref_model=True, ref_model_sync_steps=1),
    "dpo, precomputed": functools.partial(dpo, precompute_ref_log_probs=True),
    "dpo with lora": functools.partial(dpo, lora=True),
    "kto": kto,
    "reward": reward,
    "grpo": functools.partial(grpo, scores=True, beta=0.1),
    "distillation": distillation,
}


def _all_are_sharded(trainer):
    others = [getattr(trainer, "ref_model", None), getattr(trainer, "teacher_model", None)]
    others += [*getattr(trainer, "teacher_models", {}).values(), *getattr(trainer, "reward_funcs", ())]
    assert all(in_place_of(each) for each in others if isinstance(each, torch.nn.Module))


def _life(name, folder, only_trains):
    def make(wrap, folder):
        trainer = TRAINERS[name](wrap, folder, **jobs.NO_CHECKPOINTS | {"max_steps": 2} if only_trains else {})
        if wrap is jobs.ours:
            step = trainer.training_step
            trainer.training_step = lambda *args: (_all_are_sharded(trainer), step(*args))[1]
        return trainer

    (jobs.check_training if only_trains else jobs.check_life)(make, folder, check=jobs.is_planned)


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", TRAINERS)
def test_it_trains_evaluates_saves_resumes_and_loads_the_best(launch, tmp_path, name, ranks):
    launch(_life, name, tmp_path, False, ranks=ranks)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sft, packed", "dpo, synced"])
def test_it_equals_the_stock_trainer(launch, tmp_path, name):
    launch(_life, name, tmp_path, True)


def _unpadded(name, folder):
    trainers = []

    def make(wrap, folder):
        trainers.append(TRAINERS[name](wrap, folder, **jobs.NO_CHECKPOINTS | {"max_steps": 3}))
        return trainers[-1]

    def check(trainer, runtime):
        plan = plan_of(trainer.model)
        assert any(each.padding for each in (plan, *plan.regions.values())), plan

    jobs.check_training(make, folder, check=check)
    assert all("forward" not in vars(each.model.base_model) for each in trainers)


@pytest.mark.parametrize(
    "name", ["sft", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("dpo with lora", "grpo"))]
)
def test_the_backbone_skips_the_padding(launch, tmp_path, name):
    launch(_unpadded, name, tmp_path)


def _sent_to_vllm(wrap, folder, lora):
    """Return what TRL's own code hands a stand-in for vLLM, after each step."""
    from transformers import TrainerCallback
    from trl.generation import vllm_generation

    sent, engine = [], mock.MagicMock()

    def receive(weights_iterator, **_):
        sent.extend((name, weight.clone()) for name, weight in weights_iterator)

    runner = engine.llm_engine.model_executor.driver_worker.model_runner
    runner.reload_weights, runner.model = receive, types.SimpleNamespace(load_weights=receive)

    class Syncs(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.vllm_generation.sync_weights()

    def start(generation):
        generation.llm = engine

    with mock.patch.object(vllm_generation.VLLMGeneration, "_init_vllm", start):
        trainer = grpo(wrap, folder, lora=lora, use_vllm=True, vllm_mode="colocate", max_steps=2, **jobs.NO_CHECKPOINTS)
    trainer.use_vllm = False  # the stand-in cannot generate
    trainer.generation_config = copy.deepcopy(trainer.model.generation_config)
    trainer.generation_kwargs = {"max_new_tokens": 5, "do_sample": True}
    trainer.generation_config.update(**trainer.generation_kwargs)
    trainer.add_callback(Syncs())
    trainer.train()
    return sent


def _vllm(folder, lora):
    actual, expected = (_sent_to_vllm(wrap, folder / "run", lora) for wrap in (jobs.ours, jobs.stock))
    assert [name for name, _ in actual] == [name for name, _ in expected] != []
    assert {type(weight) for _, weight in actual} == {torch.Tensor}
    jobs.assert_close([weight for _, weight in actual], [weight for _, weight in expected])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.sweep
def test_vllm_gets_whole_weights(launch, tmp_path, lora):
    launch(_vllm, tmp_path, lora)
