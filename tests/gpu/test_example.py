"""The main job, on its tuned path as far as a CPU can take it. It downloads distilgpt2."""

import re
import subprocess
import sys

import pytest

from tests.paths import ROOT


def learn(kernel, script, *options):
    """Returns what two ranks print, after checking that the held-out loss falls."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"]
    command = [*launch, "tests.gpu.launch", kernel, f"examples/{script}", "--dtype=bfloat16", "--steps=4", *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    before, after = map(float, re.findall(r"held out, \w+ +loss (\S+)", run.stdout))
    print(f"{script} {' '.join(options)}: the held-out loss went from {before} to {after}")
    assert after < before - 0.05
    return run.stdout


@pytest.mark.sweep
@pytest.mark.parametrize(("kernel", "options"), [("flash", []), ("cudnn", ["--compile"])])
def test_distilgpt2_learns_in_bf16_through_the_stand_ins(kernel, options):
    printed = learn(kernel, "train_gpt2.py", "--cluster=h100", "--batch=4", "--seq=32", *options)
    assert f"'{kernel}_backward': 24" in printed, "six layers, four steps"


@pytest.mark.sweep
@pytest.mark.parametrize("options", [[], ["--compile"]], ids=["eager", "compiled"])
def test_the_trainer_learns_in_bf16_through_the_stand_ins(options, tmp_path, monkeypatch):
    """Without flash attention, each unpadded row goes to the efficient kernel, also on a GPU that prefers cuDNN."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    printed = learn("cudnn", "finetune.py", f"--out={tmp_path / 'out'}", "--batch=2", "--length=32", *options)
    assert "'efficient_backward': 48" in printed, "two rows, six layers, four steps"
    assert any((tmp_path / "inductor").rglob("*.so")) == bool(options)
