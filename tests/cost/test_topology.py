"""The cluster is detected from the GPU, its links, and where the mesh's ranks really are."""

import platform
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch
import torch.distributed as dist

from autoparallel import AutoParallel
from autoparallel.cost import links
from autoparallel.cost.cluster import GIB, PRESETS, detect_cluster
from autoparallel.cost.moves import collective_cost
from autoparallel.cost.topology import Seat, cluster_of_seats, with_ranks
from tests import models
from tests.cost.paper import PAPER


@pytest.fixture
def machine(monkeypatch):
    """Sets up four GPUs. `bridged` lists those that the first reaches by NVLink; None means that NVML is missing."""

    def build(name, major, bridged=None, nvlinks=0, pcie=(4, 16)):
        gpu = SimpleNamespace(name=name, major=major, total_memory=24 * GIB, uuid="0")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)

        def fail(*_):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

        for function, answer in {
            "nvmlInit": fail if bridged is None else lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: 4,
            "nvmlDeviceGetHandleByIndex": int,
            "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid.removeprefix("GPU-")),
            "nvmlDeviceGetUUID": "GPU-{}".format,
            "nvmlDeviceGetP2PStatus": lambda own, other, _: pynvml.NVML_P2P_STATUS_OK + (other not in bridged),
            "nvmlDeviceGetNvLinkState": lambda own, link: link < nvlinks or fail(),
            "nvmlDeviceGetMaxPcieLinkGeneration": lambda own: pcie[0],
            "nvmlDeviceGetMaxPcieLinkWidth": lambda own: pcie[1],
        }.items():
            monkeypatch.setattr(pynvml, function, answer)

    return build


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("gpu", "preset", "gb_per_s"),
    [
        (("NVIDIA H100 80GB HBM3", 9, [1, 2, 3], 18), "h100", 450),
        (("NVIDIA B200", 10, [1, 2, 3], 18), "b200", 900),
        (("NVIDIA L40S", 8, []), "l40s", 31.52),
        (("NVIDIA GeForce RTX 4090", 8, []), "rtx4090", 15.75),
        (("NVIDIA H100 NVL", 9, [1], 12, (5, 16)), "h100", 63.04),
        (("NVIDIA A100-SXM4-80GB", 8), "a100", 300),
        (("NVIDIA A100 80GB PCIe", 8), "a100", 31.52),
    ],
)
def test_a_known_gpu_gets_the_links_that_it_has(machine, gpu, preset, gb_per_s):
    machine(*gpu)
    found = detect_cluster("cuda")
    assert (found.name, found.node_bandwidth) == (preset, pytest.approx(gb_per_s * 1e9))


@pytest.mark.parametrize(
    ("gpu", "preset", "gb_per_s"),
    [
        (("NVIDIA L4", 8, []), "a100", 31.52),
        (("NVIDIA L4", 8), "a100", 31.52),
        (("NVIDIA GeForce RTX 5090", 12, [], 0, (5, 8)), "a100", 31.52),
        (("NVIDIA RTX A1000", 8), "a100", 31.52),
        (("NVIDIA H800", 9, [1, 2, 3], 8), "h100", 200),
    ],
)
def test_an_unknown_gpu_gets_a_warning_that_points_to_calibrate(machine, gpu, preset, gb_per_s):
    machine(*gpu)
    with pytest.warns(match=f"{gpu[0]}.*autoparallel calibrate"):
        found = detect_cluster("cuda")
    assert (found.name, found.node_bandwidth) == (preset, pytest.approx(gb_per_s * 1e9))


def test_torchrun_says_how_many_devices_a_node_has(machine, monkeypatch):
    machine("NVIDIA H200", 9)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert detect_cluster("cuda").devices_per_node == 4


@pytest.mark.parametrize(
    ("files", "gigabits"),
    [
        ({"net/lo/speed": "", "net/eth0/device": "", "net/eth0/speed": "25000\n", "net/eth1/device": ""}, 25),
        ({"net/eth0/device": "", "net/eth0/speed": "-1\n"}, 0),
        (
            {
                f"infiniband/mlx5_{at}/ports/1/{name}": text
                for at, (state, rate) in enumerate([("4: ACTIVE", 400)] * 2 + [("1: DOWN", 400), ("4: ACTIVE", 100)])
                for name, text in (("state", f"{state}\n"), ("rate", f"{rate} Gb/sec (4X NDR)\n"))
            },
            800,
        ),
    ],
)
def test_the_network_is_read_from_the_kernel(tmp_path, monkeypatch, files, gigabits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(links, "_SYS", tmp_path)
    assert links.network_rate() == (gigabits * 1e9 / 8 or None)


def seconds_per_byte(cluster, mesh):
    return [collective_cost("all_gather", (axis,), mesh, cluster)[1] for axis in range(len(mesh))]


def test_a_sub_mesh_across_nodes_costs_what_that_axis_of_the_whole_mesh_does():
    across, inside = seconds_per_byte(PAPER, (8, 8))
    assert across == pytest.approx(10 * inside)
    assert seconds_per_byte(with_ranks(PAPER, range(3, 64, 8), (8,)), (8,)) == [across]
    assert seconds_per_byte(with_ranks(PAPER, range(8, 16), (8,)), (8,)) == [inside]
    transposed = torch.arange(64).view(8, 8).T.flatten().tolist()
    assert seconds_per_byte(with_ranks(PAPER, transposed, (8, 8)), (8, 8)) == [inside, across]


def test_the_weakest_seat_counts_and_ranks_that_share_a_gpu_share_its_memory():
    slow = replace(PRESETS["a100"], memory_nbytes=100 * GIB)
    seats = [Seat("a", "0", PRESETS["h200"], 5e9)] * 2 + [Seat("b", gpu, slow, None) for gpu in "12"]
    found = cluster_of_seats(seats, (2, 2))
    assert (found.name, found.memory_nbytes, found.network_bandwidth) == ("a100", 139 * GIB // 2, 5e9)
    assert (found.devices_per_node, found.neighbours) == (2, (1, 2))
    seats = [seat._replace(host_nbytes=nbytes * GIB) for seat, nbytes in zip(seats, (96, 96, 64, 64), strict=True)]
    assert cluster_of_seats(seats, (2, 2)).host_memory_nbytes == 32 * GIB


def _detected(mesh):
    model, inputs = models.mlp()
    found = []
    with mock.patch.object(platform, "node", lambda: f"node{dist.get_rank() // 2}"):
        for part in (mesh, mesh["dp"], mesh["tp"]):
            with AutoParallel(model, lambda: inputs, part) as autop:
                found.append(autop._settings.cluster.neighbours)
    return found


def test_real_ranks_find_their_nodes_on_a_mesh_and_on_its_axes(ranks):
    assert ranks.run(_detected, (2, 2)) == [[(1, 2), (1,), (2,)]] * 4
