"""The main job, on its tuned path as far as a CPU can take it. It downloads distilgpt2."""

import re
import subprocess
import sys

import pytest

from tests.paths import ROOT


@pytest.mark.sweep
@pytest.mark.parametrize(("kernel", "options"), [("flash", []), ("cudnn", ["--compile"])])
def test_distilgpt2_learns_in_bf16_through_the_stand_ins(kernel, options):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"]
    script = ["examples/train_gpt2.py", "--dtype=bfloat16", "--cluster=h100", "--steps=4", "--batch=4", "--seq=32"]
    run = subprocess.run(
        [*launch, "tests.gpu.launch", kernel, *script, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    before, after = map(float, re.findall(r"held out, \w+ +loss (\S+)", run.stdout))
    assert after < before - 0.05
    assert f"'{kernel}_backward': 24" in run.stdout, "six layers, four steps"
