"""Runs the real noxfile on a toy project, whose torch wheels hold only a version."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from packaging.version import Version

from constraints import table
from constraints.pins import read_pins, write_pin
from tests.paths import ROOT
from tests.tooling.wheels import write_wheel

TOY_FILES = {
    "pyproject.toml": """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[tool.pytest.ini_options]
junit_family = "xunit1"
markers = ["quick"]
""",
    "backend.py": """
import os, shutil
def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy("toy-1-py3-none-any.whl", folder))
""",
    "docs/compatibility.md": table.START + table.END,
    "tests/compat/test_routes.py": """
import pytest, torch
@pytest.mark.parametrize("case", ["mlp", "no-op"])
@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("route", ["descriptors", "functorch", "exported"])
def test_capture_equals_eager(route, mode, case, record_property):
    if torch.__version__ == "2.6.0":
        if route == "descriptors" or (route, mode, case) == ("exported", "static", "mlp"):
            pytest.skip()
        assert (route, mode, case) != ("exported", "dynamic", "no-op")
    record_property("error", 3e-7 if case == "mlp" else 1e-8)
""",
    "tests/test_training.py": """
import pytest
@pytest.mark.quick
def test_llama(record_property):
    record_property("error", 2e-6)
def test_slow():
    assert False
""",
    "tests/test_rest.py": """
import pytest, torch
@pytest.mark.quick
@pytest.mark.xfail(torch.__version__ == "2.6.0", reason="")
def test_known_fault():
    print("running on", torch.__version__)
    assert torch.__version__ != "2.6.0"
""",
}


@pytest.fixture
def project(tmp_path, serve, monkeypatch):
    root = tmp_path / "project"
    shutil.copytree(ROOT / "constraints", root / "constraints", ignore=shutil.ignore_patterns("*.txt"))
    shutil.copy(ROOT / "noxfile.py", root)
    for name, text in TOY_FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    # The toy lends its environments this one's pytest, so that nothing is downloaded.
    entry_point = "[console_scripts]\npytest = pytest:console_main\n"
    files = {"outer.pth": sysconfig.get_path("purelib"), "toy-1.dist-info/entry_points.txt": entry_point}
    write_wheel(root, "toy", "1", files)
    for version in ("2.6.0", "2.8.0.dev20250506", "2.9.1"):
        write_pin(root / "constraints", Version(version))
    serve("2.6.0", "2.9.1", "2.9.0.dev20250901+cpu")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "releases"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return root


def nox(project, *args, succeeds=True):
    command = [sys.executable, "-m", "nox", "-s", *args]
    done = subprocess.run(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


def test_pin_adds_the_newest_release_and_nightly_and_the_nightly_runs(project, serve):
    serve("2.10.0", "2.11.0rc1", "2.11.0.dev20260101+cpu")
    nox(project, "pin")
    pinned = [str(pin.version) for pin in read_pins(project / "constraints")]
    assert pinned == ["2.6.0", "2.8.0.dev20250506", "2.9.1", "2.10.0", "2.11.0.dev20260101"]
    output = nox(project, "tests(2.11.0.dev20260101)", "--", "-s", "tests/test_rest.py")
    assert "running on 2.11.0.dev20260101+cpu" in output


def test_vanished_nightly_is_reported_and_is_no_failure(project):
    output = nox(project, "tests(2.8.0.dev20250506)")
    assert "torch 2.8.0.dev20250506 has vanished" in output
    assert "nearest nightly there is 2.9.0.dev20250901" in output


def test_matrix_writes_the_table_and_then_notices_a_change(project):
    page = project / "docs" / "compatibility.md"
    nox(project, "matrix")
    written = page.read_text()
    assert written.splitlines()[3:-1] == [
        "| 2.6.0 | absent | absent | pass | pass | pass, 1 skipped | **1 failed**: no-op | pass "
        "| **1 failed**: test_known_fault | 3e-07 | 2e-06 |",
        "| 2.8.0.dev20250506 | vanished |  |  |  |  |  |  |  |  |  |",
        "| 2.9.1 | pass | pass | pass | pass | pass | pass | pass | pass | 3e-07 | 2e-06 |",
    ]
    assert not (project / ".nox" / "matrix").exists()

    (project / "tests" / "test_broken.py").write_text("import missing")
    output = nox(project, "matrix", "--", "--check", "2.9", succeeds=False)
    assert output.count(": expected ") == 1
    assert "torch 2.9.1, other: expected pass, found **1 failed**: tests.test_broken" in output
    assert page.read_text() == written


def test_matrix_goes_on_after_a_crash_and_a_failed_install(project):
    write_pin(project / "constraints", Version("2.7.1"))
    (project / "conftest.py").write_text("import os\nos._exit(1)")
    nox(project, "matrix", "--", "2.6", "2.7")
    rows = table.read_table(project / "docs" / "compatibility.md").values()
    assert [row["descriptors static"] for row in rows] == ["**pytest crashed**", "**not installed**"]
