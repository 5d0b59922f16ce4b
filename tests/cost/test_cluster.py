from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from autoparallel.cost.cluster import GIB, PRESETS, Cluster, detect_cluster, resolve_cluster
from autoparallel.cost.cluster_file import write_fields

FROM_PRESET = '# Büro\npreset = "H100"\nmemory_gib = 40\nnetwork_gb_per_s = 12.5\noverlaps = false\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_changes_a_preset_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "lab.toml"
    path.write_text(FROM_PRESET, encoding=encoding, newline=newline)
    expected = replace(PRESETS["h100"], name="lab", memory_nbytes=40 * GIB, network_bandwidth=12.5e9, overlaps=False)
    assert resolve_cluster(path) == resolve_cluster(str(path)) == expected


def test_a_file_needs_no_preset_and_no_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rates = "half_tflops = 100\nfloat_tflops = 10\nmemory_gb_per_s = 900\nnode_gb_per_s = 32"
    (tmp_path / "lab").write_text(f'name = "ours"\nmemory_gib = 0.5\nlaunch_us = 2\n{rates}')
    assert resolve_cluster("lab") == Cluster("ours", 1 << 29, 1e14, 1e13, 9e11, 32e9, launch_seconds=2e-6)


def test_every_field_survives_writing_and_reading(tmp_path):
    fields = asdict(PRESETS["cpu"]) | {"name": 'the "big" one\\', "matmul_efficiency": 0.5, "memory_efficiency": 0.4}
    write_fields(tmp_path / "out.toml", fields, ["A note."])
    assert asdict(resolve_cluster(tmp_path / "out.toml")) == pytest.approx(fields)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("memroy_gib = 80", "unknown key 'memroy_gib'; the nearest is 'memory_gib'"),
        ("network_gbps = 50", "the nearest is 'network_gb_per_s'"),
        ('memory_gib = "80GiB"', "memory_gib must be a positive number up to .*, not '80GiB'"),
        ("memory_gib = true", "memory_gib must be a positive number"),
        ("devices_per_node = 2.5", "devices_per_node must be a positive whole number"),
        ("overlaps = 1", "overlaps must be true or false"),
        ("name = 3", "name must be text"),
        ("half_tflops = 0", "half_tflops must be a positive number.*, not 0"),
        ("launch_us = -1", "launch_us must be a positive"),
        ("launch_us = nan", "launch_us must be a positive"),
        ("node_gb_per_s = inf", "node_gb_per_s must be a positive number up to"),
        ("matmul_efficiency = 76", "matmul_efficiency must be a positive number up to 1, not 76"),
        ("[cluster]\nmemory_gib = 80", "'cluster' is a table"),
        ("memory_gib: 80", "not valid TOML.*line 1"),
        ('preset = "h1000"', "unknown preset 'h1000'; the presets are a100, h100"),
        ("memory_gib = 80\nhalf_tflops = 1", "lacks float_tflops, memory_gb_per_s, node_gb_per_s; add them"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, line, cause):
    path = tmp_path / "lab.toml"
    path.write_text(line)
    with pytest.raises(ValueError, match=rf"\A.*lab\.toml.*{cause}.*\Z"):
        resolve_cluster(path)


def test_what_is_neither_a_preset_nor_a_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"gone\.toml': no such file"):
        resolve_cluster(str(tmp_path / "gone.toml"))
    with pytest.raises(ValueError, match="is a directory"):
        resolve_cluster(tmp_path)
    with pytest.raises(ValueError, match="Unknown cluster 'H20'; the nearest preset is 'h200'"):
        resolve_cluster("H20")
    with pytest.raises(ValueError, match="not 8"):
        resolve_cluster(8)


@pytest.mark.filterwarnings("ignore:AutoParallel does not know")
@pytest.mark.parametrize(
    ("name", "major", "preset"), [("NVIDIA H200", 9, "h200"), ("NVIDIA H800", 9, "h100"), ("NVIDIA B300", 10, "b200")]
)
def test_a_gpu_gets_the_preset_of_its_name_or_generation_and_its_own_memory(monkeypatch, name, major, preset):
    gpu = SimpleNamespace(name=name, major=major, total_memory=12345)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert detect_cluster("cuda") == replace(PRESETS[preset], memory_nbytes=12345)
