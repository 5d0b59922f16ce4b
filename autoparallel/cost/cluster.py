"""The hardware that a plan is priced for."""

from __future__ import annotations

import math
import os
import re
import warnings
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path

import torch

from autoparallel.cost.cluster_file import nearest, read_fields
from autoparallel.cost.links import PCIE_LANE, gpu_link_rate

GIB = 1 << 30
_NVLINK = 25e9  # one link of an A100 or an H100; a B200's carry twice that


@dataclass(frozen=True)
class Cluster:
    """One device and the links between devices. Rates are per second; link bandwidths are one way, per device."""

    name: str
    memory_nbytes: int
    half_flops: float
    float_flops: float
    memory_bandwidth: float
    node_bandwidth: float
    network_bandwidth: float = 50e9
    devices_per_node: int = 8
    launch_seconds: float = 4.5e-6
    collective_seconds: float = 14e-6
    node_hop_seconds: float = 1.9e-6
    network_hop_seconds: float = 4e-6
    overlaps: bool = True  # whether collectives run beside compute
    element_rate: float = 354e9  # elements through a kernel that is not vectorised
    matmul_efficiency: float = 0.76
    attention_efficiency: float = 0.65
    memory_efficiency: float = 0.88
    tensor_cores: bool = True  # whether half precision is slower on unaligned rows and under a dense mask
    native_reduce_scatter: bool = True  # otherwise a rank receives every term of its shard and adds them itself
    # For one real mesh: per axis, the fewest members of a group that share a node. Otherwise ranks fill nodes in order.
    neighbours: tuple[int, ...] | None = None
    # These are of GPUs alone.
    host_seconds: float = 10e-6  # that the host takes to issue a kernel
    overlap_slowdown: float = 0.15  # the share of a device that a collective takes from the compute beside it
    clock_spread: float = 0.04  # the standard deviation of the devices' rates of arithmetic, over their mean
    flash_speed: float = 0.55  # the rate of flash attention, over that of the device's fastest attention
    grouped_matmul: bool = True  # whether torch has a grouped matmul kernel for bf16 on the device

    @property
    def is_gpu(self) -> bool:
        """A CPU has no tensor cores, and gloo no reduce-scatter."""
        return self.tensor_cores or self.native_reduce_scatter

    @property
    def slowdown(self) -> float:
        """The share of its rate that compute loses beside a collective."""
        return self.overlap_slowdown * self.is_gpu

    def together(self, work: float, flight: float) -> float:
        """The seconds that work takes, if a collective is on its way for the first `flight` of them."""
        return work + self.slowdown * min(work / (1 - self.slowdown), flight)

    def pace(self, devices: int) -> float:
        """Collectives hold all devices to the slowest, which is expected the root of 2 ln n deviations behind."""
        return 1 / (1 + self.is_gpu * self.clock_spread * math.sqrt(2 * math.log(devices)))

    def peak_flops(self, itemsize: int) -> float:
        return self.half_flops if itemsize <= 2 else self.float_flops * 4 / itemsize


# Memory is what CUDA reports, which is less than the name of the card says.
PRESETS = {
    "a100": Cluster(
        "a100",
        79 * GIB,
        312e12,
        19.5e12,
        2.0e12,
        300e9,
        element_rate=206e9,
        matmul_efficiency=0.82,
        flash_speed=1.0,
        grouped_matmul=False,
    ),
    "h100": Cluster("h100", 79 * GIB, 989e12, 67e12, 3.35e12, 450e9),
    "h200": Cluster("h200", 139 * GIB, 989e12, 67e12, 4.8e12, 450e9),
    "b200": Cluster(
        "b200",
        178 * GIB,
        2250e12,
        75e12,
        8e12,
        900e9,
        element_rate=394e9,
        matmul_efficiency=0.65,
        attention_efficiency=0.55,
    ),
    "cpu": Cluster(
        "cpu",
        16 * GIB,
        half_flops=1e10,
        float_flops=8.5e10,
        memory_bandwidth=1.4e10,
        node_bandwidth=1e9,
        network_bandwidth=1e9,
        devices_per_node=64,
        launch_seconds=3e-6,
        collective_seconds=1e-3,  # inside a step, where a rank also waits for the slowest one
        node_hop_seconds=1e-4,
        network_hop_seconds=2e-4,
        overlaps=False,
        element_rate=1.6e9,
        attention_efficiency=0.6,
        tensor_cores=False,
        native_reduce_scatter=False,
    ),
}


def resolve_cluster(cluster: Cluster | str | os.PathLike[str]) -> Cluster:
    """A preset by its name, or a TOML file by its path."""
    if isinstance(cluster, Cluster):
        return cluster
    if not isinstance(cluster, str | os.PathLike):
        raise ValueError(f"A cluster is a preset ({', '.join(PRESETS)}) or the path of a TOML file, not {cluster!r}.")
    if isinstance(cluster, str):
        if cluster.lower() in PRESETS:
            return PRESETS[cluster.lower()]
        if cluster == Path(cluster).stem and not os.path.exists(cluster):
            raise ValueError(
                f"Unknown cluster {cluster!r}; the nearest preset is {nearest(cluster, PRESETS)!r}. "
                f"Give one of {', '.join(PRESETS)}, or the path of a TOML file."
            )
    required = [field.name for field in fields(Cluster) if field.default is MISSING]
    return Cluster(**read_fields(cluster, {name: asdict(preset) for name, preset in PRESETS.items()}, required))


def detect_cluster(device_type: str, warn: bool = True) -> Cluster:
    """The preset nearest to this process's device, with a GPU's real memory and links, and torchrun's node size."""
    cluster = _detect_card(warn) if device_type == "cuda" else PRESETS["cpu"]
    return replace(cluster, devices_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", cluster.devices_per_node)))


def _detect_card(warn: bool) -> Cluster:
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    known = next((name for name in PRESETS if re.search(rf"{name}(?!\d)", card.name.lower())), None)
    generation = {9: "h100", 10: "b200"}.get(card.major)
    preset = PRESETS[known or generation or "a100"]
    uuid = getattr(card, "uuid", None)
    link = gpu_link_rate(f"GPU-{uuid}", _NVLINK * (1 + (card.major == 10))) if uuid else None
    if link is None:
        has_nvlink = (known or generation) and "pcie" not in card.name.lower()
        link = preset.node_bandwidth if has_nvlink else 16 * 2 * PCIE_LANE
    if warn and not known:
        warnings.warn(
            f"AutoParallel does not know the {card.name}, and prices it as the {preset.name} preset with links of "
            f"{link / 1e9:.0f} GB/s. For plans that suit it, run `autoparallel calibrate --out cluster.toml` under "
            'torchrun, and pass cluster="cluster.toml".',
            stacklevel=1,
        )
    return replace(preset, memory_nbytes=card.total_memory, node_bandwidth=link)


def host_nbytes() -> int:
    """The memory of this machine."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
