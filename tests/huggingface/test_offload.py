"""The Trainer logs, learns, saves and resumes as the stock one does under DDP, under plans that offload."""

import pytest

from tests.huggingface import jobs
from tests.offload.late import late_link, offloading_at_random


def _life(folder):
    from transformers import Trainer

    def make(wrap, folder):
        data = {"train_dataset": jobs.rows(13), "eval_dataset": jobs.rows(5, seed=1), "data_collator": jobs.collate}
        return wrap(Trainer)(jobs.build(lora=True), jobs.arguments(folder, gradient_accumulation_steps=2), **data)

    with late_link() as own, offloading_at_random(shares=(0.7,)):
        jobs.check_life(make, folder, check=jobs.is_planned)
    return own.streams.nbytes


@pytest.mark.sweep
def test_the_trainer_equals_the_stock_one_with_offloading(launch, tmp_path):
    assert all(all(copied) for copied in launch(_life, tmp_path))
