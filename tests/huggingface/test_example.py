"""The examples of fine-tuning, under torchrun, with a pretrained model from the hub."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.paths import ROOT

EXAMPLE = ROOT / "examples" / "finetune.py"
LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
OPTIONS = ["--steps=4", "--every=2", "--optim=sgd", "--lr=0.05", "--no-dropout", "--length=48"]


def finished(command):
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def kill_after(command, path):
    """The launcher and its ranks, at once."""
    import psutil

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while not (path.exists() and path.stat().st_size):
            assert job.poll() is None
            time.sleep(0.1)
        for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
            os.kill(process.pid, signal.SIGKILL)


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_it_is_killed_resumes_and_equals_the_stock_trainer(lora, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, EXAMPLE.parent))))
    stock = tmp_path / "stock.py"
    script = EXAMPLE.read_text().replace("from autoparallel.huggingface import", "from transformers import")
    stock.write_text(script.replace('trainer.evaluate()["eval_loss"]', "0.0"))  # or it would not average its gradients
    expected = finished([*LAUNCH, stock, *OPTIONS, *lora, "--batch=2", f"--out={tmp_path / 'stock'}"])
    command = [*LAUNCH, EXAMPLE, *OPTIONS, *lora, "--batch=2", f"--out={tmp_path / 'ours'}"]
    kill_after(command, tmp_path / "ours/checkpoint-2/trainer_state.json")
    printed = finished(command)

    assert printed.count("'grad_norm'") == 2 and expected.count("'grad_norm'") == 4
    assert re.findall("Generated: .+", printed) == re.findall("Generated: .+", expected) != []
    ours, theirs = (AutoModelForCausalLM.from_pretrained(tmp_path / each / "trained") for each in ("ours", "stock"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sft_lora", "qlora", "dpo", "grpo", "finetune_vision"])
def test_it_learns_and_saves(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    printed = finished([*LAUNCH, EXAMPLE.with_stem(name), "--steps=6", f"--out={tmp_path}"])
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", printed).groups())
    assert printed.count("'grad_norm'") == 6 and list(tmp_path.glob("*.safetensors"))
    assert after != before if name == "grpo" else after < before  # six steps of sampling prove no gain
