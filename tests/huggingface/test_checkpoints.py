"""The Trainer's checkpoints survive kills, separate disks and earlier releases."""

import functools
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from autoparallel.integrations.trainers import folders
from tests.huggingface import jobs
from tests.huggingface.test_trainer import job
from tests.paths import ROOT


def _resumes_experts(folder):
    """transformers stores experts under other names than the model has, and the stock Trainer skips them."""
    make = functools.partial(job, name="mixtral", load_best_model_at_end=False, eval_strategy="no")
    logs, weights = jobs.trained(make, jobs.ours, folder)
    jobs.on_first(lambda: (folder / "checkpoint-4" / "trainer_state.json").write_text(""))
    trainer = make(jobs.ours, folder)
    trainer.train(resume_from_checkpoint=True)
    jobs.assert_same_run((jobs.history(trainer)[:-1], trainer.model.state_dict()), (logs[:-1], weights))

    def damage():
        with (folder / "checkpoint-4" / "optimizer.pt").open("r+b") as file:
            file.seek(-5000, os.SEEK_END)
            file.write(bytes(100))

    jobs.on_first(damage)
    with pytest.raises(ValueError, match=r"checkpoint-4/optimizer\.pt"):
        make(jobs.ours, folder).train(resume_from_checkpoint=True)


def test_it_goes_on_as_if_never_stopped_and_names_a_damaged_file(launch, tmp_path):
    launch(_resumes_experts, tmp_path)


def _own_disks(folder, on_each_node):
    expected = jobs.trained(job, jobs.stock, folder / "stock")
    own = folder / f"disk{dist.get_rank()}"
    make = functools.partial(job, save_on_each_node=on_each_node)
    with mock.patch.dict(os.environ, {"LOCAL_RANK": "0"} if on_each_node else {}):

        def on_own_node(wrap, folder):
            trainer = make(wrap, folder)
            trainer.args.distributed_state.local_process_index = int(os.environ["LOCAL_RANK"])
            return trainer

        jobs.assert_same_run(jobs.trained(on_own_node, jobs.ours, own), expected)
        if on_each_node:
            jobs.assert_close(*(jobs.files_of(each / "checkpoint-4")[0] for each in (own, folder / "stock")))
        shutil.rmtree(own / "checkpoint-4")
        trainer = on_own_node(jobs.ours, own)
        trainer.train(resume_from_checkpoint=True)
    trainer.args.distributed_state.local_process_index = dist.get_rank()
    jobs.assert_close(trainer.model.state_dict(), expected[1])


@pytest.mark.parametrize("on_each_node", [False, True])
@pytest.mark.sweep
def test_ranks_with_no_shared_disk_load_the_best_model_and_resume(launch, tmp_path, on_each_node):
    launch(_own_disks, tmp_path, on_each_node)


def _killed_anywhere(folder):
    """The folder is copied before each change of a file's name, and each write of the stock Trainer's."""
    copies, run = itertools.count(), folder / "run"
    options = {"save_strategy": "epoch", "save_total_limit": 1, "max_steps": 5, "eval_strategy": "no"}
    trainer = job(jobs.ours, run, load_best_model_at_end=False, **options)

    def copying(function):
        def copy_first(*args, **kwargs):
            if dist.get_rank() == 0 and trainer.state.global_step == 5:
                shutil.copytree(run, folder / f"killed{next(copies)}", ignore=shutil.ignore_patterns("rng_state_1*"))
            return function(*args, **kwargs)

        return copy_first

    with (
        mock.patch("os.rename", copying(os.rename)),
        mock.patch("os.replace", copying(os.replace)),
        mock.patch("os.unlink", copying(os.unlink)),
        mock.patch("torch.save", copying(torch.save)),
    ):
        trainer.train()
    return next(copies)


def test_a_kill_at_any_point_of_a_save_loses_at_most_that_save(launch, tmp_path):
    """The last step is saved twice, and only one checkpoint is kept."""
    count = launch(_killed_anywhere, tmp_path)[0]
    final, found = jobs.files_of(tmp_path / "run" / "checkpoint-5"), []
    for copy in (tmp_path / f"killed{number}" for number in range(count)):
        found.append(folders.last_checkpoint(copy))
        tensors, names = jobs.files_of(copy / found[-1])
        assert names | {"rng_state_1.pth"} == final[1]
        if found[-1] == "checkpoint-5":
            jobs.assert_close(tensors, final[0])
    assert found == sorted(found) and set(found) == {"checkpoint-4", "checkpoint-5"}
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-5"]


def _resumes_stored(folder):
    stored = Path(ROOT, "tests", "stored", "trainer-checkpoint-2")
    jobs.on_first(lambda: shutil.copytree(stored, folder / "checkpoint-2"))
    make = functools.partial(job, **jobs.NO_CHECKPOINTS)
    runs = (jobs.trained(make, wrap, folder, folder / "checkpoint-2") for wrap in (jobs.ours, jobs.stock))
    jobs.assert_same_run(*runs)


def test_a_checkpoint_of_release_0_1_resumes(launch, tmp_path):
    launch(_resumes_stored, tmp_path)
