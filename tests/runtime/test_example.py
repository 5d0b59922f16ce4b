import re
import shutil
import subprocess
import sys

import pytest

from tests.paths import ROOT


def train_llama(ranks, folder):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    options = ["--steps=12", "--every=6", "--dtype=float32", f"--checkpoints={folder}"]
    run = subprocess.run([*launch, ROOT / "examples/train_llama.py", *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"\d  loss (\S+)", run.stdout)]


@pytest.mark.sweep
def test_train_llama_learns_and_resumes_with_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    unbroken = train_llama(2, tmp_path)
    assert unbroken[-1] < 0.85 * unbroken[0]
    shutil.rmtree(tmp_path / "step-00000012")
    assert train_llama(3, tmp_path) == pytest.approx(unbroken[6:], abs=5e-4)
