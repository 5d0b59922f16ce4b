import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import autoparallel
from autoparallel.cli.checks import doctor
from autoparallel.cli.checks.mesh import examine_mesh
from autoparallel.cost import calibrate
from compat.distributed import functional as collectives
from tests.paths import ROOT


@pytest.mark.quick
def test_this_installation_works(cli):
    code, out, _ = cli("doctor")
    assert code == 0, out
    assert torch.__version__ in out
    for part in ("route functorch", "route exported", "solver", "backend gloo"):
        assert re.search(f"^ok +{part} ", out, re.MULTILINE), out


def test_a_broken_solver_fails_and_a_missing_route_does_not(cli, monkeypatch):
    monkeypatch.setattr(doctor, "_backend", lambda device_type: "left out")
    for name in ("autoparallel.search.solver.ilp", "compat.capture.routes.descriptors"):
        monkeypatch.setitem(sys.modules, name, None)
    code, out, _ = cli("doctor")
    assert code == 1
    assert re.findall(r"^(FAILED|absent) +(\w+)", out, re.MULTILINE) == [("absent", "route"), ("FAILED", "solver")]
    recommended = re.search(r'pip install "(torch==[\d.]+)"', out)[1]
    assert recommended in [path.read_text().strip() for path in (ROOT / "constraints").glob("*.txt")]


def test_under_torchrun_it_tries_the_jobs_kernels_collectives_and_step():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4", "-m", "autoparallel"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([*launch, "doctor", "--no-compile"], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    parts = [
        "torch",
        "cluster",
        "attention cpu",
        "masks cpu",
        "variable lengths",
        "RMSNorm",
        "grouped matmul",
        "collectives dp",
        "collectives tp",
    ]
    assert re.findall(r"^ok +(.*?)  ", run.stdout, re.MULTILINE) == [*parts, "bf16 step eager"]
    assert run.stdout.endswith("This cluster works.\n")


def _with_a_faulty_rank(mesh):
    right = collectives.all_reduce

    def faulty(tensors, *args):
        return right([tensor + (mesh.get_rank() == 1) for tensor in tensors], *args)

    with mock.patch.object(collectives, "all_reduce", faulty):
        return [str(finding) for finding in examine_mesh(mesh, torch.device("cpu"), False) if finding.failed]


def test_every_rank_learns_which_axis_and_rank_is_faulty(ranks):
    first, *others = ranks.run(_with_a_faulty_rank, (2, 2))
    assert others == [first] * 3
    assert re.match(
        r"FAILED +collectives dp +on 2 of 4 ranks, first on rank 1: wrong numbers from all-reduce", first[0]
    )
    assert "collectives tp" in first[1]


def test_a_mesh_without_a_job_and_gpus_without_a_gpu_are_refused(refuses, monkeypatch):
    refuses("doctor --mesh 2,2", "torchrun")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    refuses("verify tests.cli.targets:mlp --device cuda", "needs a GPU")


def test_an_old_torch_gets_one_message_at_first_use(cli, refuses, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    message = "needs torch 2.6 or newer, but torch 2.5.1+cpu is installed"
    with pytest.raises(RuntimeError, match=re.escape(message)):
        autoparallel.AutoParallel  # noqa: B018
    refuses("plan tests.cli.targets:mlp --mesh 2", message)
    code, out, _ = cli("doctor")
    assert (code, out.count(message)) == (1, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "autoparallel", "capture", "a:b"],
        ["-m", "autoparallel", "doctor"],
        ["-c", "from autoparallel import plan"],
    ],
)
def test_a_compat_file_that_shadows_ours_is_named(tmp_path, arguments):
    (tmp_path / "compat.py").write_text("raise SystemExit('the shadowing file ran')\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode
    assert f"{tmp_path / 'compat.py'} first, which shadows it. Rename" in result.stdout + result.stderr
    assert "-c" in arguments or "Traceback" not in result.stderr


def test_calibrate_prints_the_file_that_it_wrote(cli, refuses, monkeypatch):
    monkeypatch.setattr(calibrate, "calibrate", lambda path: path.write_text("half_flops = 1e12\n"))
    assert cli("calibrate --out here.toml")[:2] == (0, "half_flops = 1e12\n")
    refuses("calibrate --out nowhere/here.toml", "folder does not exist")
