"""QLoRA with a small optimizer is killed under torchrun, and a new job goes on as if it had not been."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.huggingface import jobs
from tests.huggingface.test_example import LAUNCH, finished
from tests.huggingface.test_optimizers import OPTIMIZERS
from tests.optimizers import make, require, uncompiled
from tests.paths import ROOT
from tests.quantized.models import assert_same_state, needs, qlora

PAIRS = {"bnb_nf4": "bnb", "bnb_int8": "muon", "torchao_nf4": "torchao", "torchao_int8": "adafactor hf"}


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


@uncompiled
def _job(kind, folder):
    def trained(place, callbacks=(), resume=None):
        def build(wrap, folder):
            # With this rank, the adapters are large enough for their state to be stored in 8 bits.
            model, optim = qlora(kind, r=128), OPTIMIZERS[PAIRS[kind]][0]
            args = jobs.arguments(folder, optim=optim or "sgd", eval_strategy="no", load_best_model_at_end=False)
            given = None if optim else make(PAIRS[kind], [x for x in model.parameters() if x.requires_grad])
            data = {"train_dataset": jobs.rows(13), "data_collator": jobs.collate}
            # Otherwise a job's first step computes the logits too, and Muon magnifies the difference in rounding.
            cls = wrap(transformers.Trainer, outputs=["loss"])
            return cls(model, args, **data, callbacks=callbacks, optimizers=(given, None))

        return jobs.trained(build, jobs.ours, folder / place, resume)[1]

    if (checkpoint := folder / "killed" / "checkpoint-2").exists():
        expected = torch.load(folder / f"{os.environ['RANK']}.pt")
        assert_same_state(trained("killed", [], checkpoint), expected, rtol=1e-5, atol=1e-6)
    else:
        torch.save(trained("whole", []), folder / f"{os.environ['RANK']}.pt")
        trained("killed", [Kill()])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=needs(kind)) for kind in PAIRS])
def test_it_resumes_the_same(kind, tmp_path, monkeypatch):
    require(PAIRS[kind])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [*LAUNCH, "-m", __name__, kind, tmp_path]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert "SIGKILL" in killed.stderr and not (tmp_path / "killed" / "checkpoint-4").exists(), killed.stderr
    finished(command)
    assert (tmp_path / "killed" / "checkpoint-4").exists()


if __name__ == "__main__":
    _job(sys.argv[1], Path(sys.argv[2]))
