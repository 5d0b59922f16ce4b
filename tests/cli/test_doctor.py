import os
import re
import subprocess
import sys

import pytest
import torch

import autoparallel
from autoparallel.checks import doctor
from autoparallel.cost import calibrate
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
    for name in ("autoparallel.solve.ilp", "compat.routes.descriptors"):
        monkeypatch.setitem(sys.modules, name, None)
    code, out, _ = cli("doctor")
    assert code == 1
    assert re.findall(r"^(FAILED|absent) +(\w+)", out, re.MULTILINE) == [("absent", "route"), ("FAILED", "solver")]
    recommended = re.search(r'pip install "(torch==[\d.]+)"', out)[1]
    assert recommended in [path.read_text().strip() for path in (ROOT / "constraints").glob("*.txt")]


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
