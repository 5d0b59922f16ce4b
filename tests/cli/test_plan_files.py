import subprocess
import sys
from pathlib import Path

import pytest

from tests.paths import ROOT, STORED

TEXT = STORED.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_is_the_same_plan(cli, encoding):
    Path("windows.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert cli("diff windows.json", str(STORED)).out == "The plans are identical.\n"


@pytest.mark.parametrize("command", ["show bad.json", "explain bad.json up", "diff good.json bad.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[: len(TEXT) // 2].encode(), "truncated"),
        (b"", "truncated"),
        (b"\x89PNG\xff\xfe", "not a plan"),
        (b'{"model_type": "gpt2"}', "not a plan"),
        (b"[" * 100_000, "not a plan"),
        (TEXT.replace('"version": 1', '"version": 4').encode(), "newer release"),
        (TEXT.replace('"step_time": ', '"time": ').encode(), "missing required field `step_time`"),
        (TEXT.replace('"mesh_shape": [2,2]', '"mesh_shape": [2,0]').encode(), "damaged"),
        (TEXT.replace('"placements":["S0"', '"placements":["Sx"').encode(), "damaged"),
        (None, "bad.json: No such file"),
    ],
    ids=range(10),
)
def test_a_bad_plan_file_gets_one_line(refuses, command, content, cause):
    Path("good.json").write_text(TEXT)
    if content is not None:
        Path("bad.json").write_bytes(content)
    refuses(command, cause)


def test_a_report_of_damaged_details_leaves_the_old_report(refuses):
    Path("plan.json").write_text(TEXT.replace('"timeline"', '"other"'))
    Path("report.html").write_text("old")
    refuses("show plan.json --html report.html", "missing required field `timeline`")
    assert Path("report.html").read_text() == "old"


def test_an_unknown_name_gets_the_nearest(refuses):
    Path("plan.json").write_text(TEXT)
    refuses("explain plan.json blocks.0.dwon", "Did you mean 'blocks.0.down'?")


def test_help_and_reading_a_plan_import_no_torch(tmp_path):
    plan, report = str(STORED), str(tmp_path / "report.html")
    commands = [["--help"], ["plan", "--help"], ["show", plan, "--html", report], ["explain", plan, "up"]]
    script = f"""
import sys, autoparallel.cli
assert not any(map(autoparallel.cli.main, {commands!r}))
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--mesh" in result.stdout
