"""The hardware that a plan is priced for."""

from __future__ import annotations

import os
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path

import torch

from autoparallel.cost.cluster_file import nearest, read_fields

GIB = 1 << 30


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
    overlaps: bool = True  # whether collectives run beside compute without slowing it
    element_rate: float = 354e9  # elements through a kernel that is not vectorised
    matmul_efficiency: float = 0.76
    attention_efficiency: float = 0.65
    memory_efficiency: float = 0.88
    tensor_cores: bool = True  # whether half precision is slower on unaligned rows and under a dense mask
    native_reduce_scatter: bool = True  # otherwise a rank receives every term of its shard and adds them itself

    def peak_flops(self, itemsize: int) -> float:
        return self.half_flops if itemsize <= 2 else self.float_flops * 4 / itemsize


# Memory is what CUDA reports, which is less than the name of the card says.
PRESETS = {
    "a100": Cluster("a100", 79 * GIB, 312e12, 19.5e12, 2.0e12, 300e9, element_rate=206e9, matmul_efficiency=0.82),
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


def detect_cluster(device_type: str) -> Cluster:
    """The preset nearest to the hardware at hand, with a GPU's real memory."""
    if device_type != "cuda":
        return PRESETS["cpu"]
    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    generation = "b200" if found.major >= 10 else "h100" if found.major == 9 else "a100"
    preset = next((name for name in PRESETS if name in found.name.lower()), generation)
    return replace(PRESETS[preset], memory_nbytes=found.total_memory)


def host_nbytes() -> int:
    """The memory of this machine."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
