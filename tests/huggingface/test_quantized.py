"""QLoRA in the Trainer logs, learns, saves and resumes as the stock Trainer does under DDP."""

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.huggingface import jobs
from tests.quantized.models import TARGETS, assert_same_state, kinds, qlora, quantized_llama


def _life(kind, folder, **changes):
    from transformers import Trainer

    def make(wrap, folder):
        data = {"train_dataset": jobs.rows(13), "eval_dataset": jobs.rows(5, seed=1), "data_collator": jobs.collate}
        model = qlora(kind)
        if wrap is jobs.stock:  # DDP's broadcast quantises torchao's NF4 once more, and fails on its int8
            frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, frozen)
        return wrap(Trainer)(model, jobs.arguments(folder, **changes), **data)

    def assert_same_run(actual, expected):
        for logs, _ in (actual, expected):
            logs[-1].pop("total_flos", None)  # it counts the elements of the parameters, which are bytes while packed
        jobs.assert_same_history(actual[0], expected[0])
        assert_same_state(actual[1], expected[1], rtol=2e-4, atol=2e-5)

    expected = jobs.trained(make, jobs.stock, folder / "stock")
    assert_same_run(jobs.trained(make, jobs.ours, folder / "ours", check=jobs.is_planned), expected)
    dist.barrier()
    jobs.assert_close(*(jobs.files_of(folder / each / "checkpoint-2")[0] for each in ("ours", "stock")))
    expected = jobs.trained(make, jobs.stock, folder / "stock again", folder / "ours/checkpoint-2")
    assert_same_run(jobs.trained(make, jobs.ours, folder / "ours again", folder / "stock/checkpoint-2"), expected)


def test_it_trains_and_resumes_without_evaluating(launch, tmp_path):
    launch(_life, "bnb_nf4", tmp_path, eval_strategy="no", load_best_model_at_end=False)


@pytest.mark.parametrize("kind", kinds(in_ci=[]))
def test_it_equals_the_stock_trainer_and_ends_whole(launch, kind, tmp_path):
    launch(_life, kind, tmp_path, ranks=3 if kind.startswith("torchao") else 2)


def _sft(folder):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    def make(wrap, folder):
        args = jobs.arguments(folder, trl.SFTConfig, **jobs.NO_CHECKPOINTS, max_steps=2)
        data = {"train_dataset": Dataset.from_dict({"text": jobs.texts(9)}), "processing_class": jobs.tokenizer()}
        lora = LoraConfig(r=2, target_modules=TARGETS, task_type="CAUSAL_LM")
        trainer = wrap(trl.SFTTrainer)(quantized_llama("bnb_nf4"), args, **data, peft_config=lora)
        # TRL 1.13 makes the adapters bf16 even without `bf16=True`, and bf16 rounds more coarsely than we compare.
        for adapter in (each for each in trainer.model.parameters() if each.requires_grad):
            adapter.data = adapter.data.float()
        return trainer

    jobs.assert_close(*(jobs.trained(make, wrap, folder / wrap.__name__)[1] for wrap in (jobs.ours, jobs.stock)))


@pytest.mark.sweep
def test_trl_adds_the_adapters_and_learns_what_it_does_under_ddp(launch, tmp_path):
    launch(_sft, tmp_path)
