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
_NVLINK = 25e9  # bytes per second over one link of an A100 or an H100; a B200's links carry twice that
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Cluster:
    """The hardware that a plan is priced for: one device, and the links between devices.

    Pass it as `cluster`, in place of a preset's name or the path of a TOML file. Rates are per second, and a link's
    bandwidth is one way, for one device.

    Args:
        name: What plans and reports call the cluster.
        memory_nbytes: The memory of one device.
        half_flops: The peak dense FLOPs per second in bf16 and fp16.
        float_flops: The peak FLOPs per second in fp32. Give the TF32 rate if you enable it.
        memory_bandwidth: The peak bandwidth of a device's memory, in bytes per second.
        node_bandwidth: The bandwidth to the other devices of a node, in bytes per second.
        network_bandwidth: The bandwidth to other nodes, in bytes per second.
        devices_per_node: The number of devices in one node.
        launch_seconds: The time of the smallest kernel.
        collective_seconds: A collective's latency before its first hop.
        node_hop_seconds: The latency of one hop of a ring inside a node.
        network_hop_seconds: The latency of one hop of a ring between nodes.
        overlaps: Whether collectives run beside compute.
        element_rate: The elements per second of a kernel that is not vectorised.
        matmul_efficiency: The fraction of the peak FLOPs that a large matrix product reaches.
        attention_efficiency: The fraction of the peak FLOPs that a large attention kernel reaches.
        memory_efficiency: The fraction of `memory_bandwidth` that a large kernel reaches.
        tensor_cores: Whether half precision is slower on unaligned rows and under a dense attention mask.
        native_reduce_scatter: Whether the backend has a reduce-scatter. Otherwise a rank receives every term of its
            shard and adds them itself.
        neighbours: For each axis of one real mesh, the fewest members of a process group that share a node. By
            default, ranks fill the nodes in order.
        host_seconds: The time that a GPU's host takes to issue a kernel.
        overlap_slowdown: The fraction of a GPU that a collective takes from the compute beside it.
        clock_spread: The standard deviation of the GPUs' rates of arithmetic, divided by their mean.
        flash_speed: The rate of flash attention, divided by that of the GPU's fastest attention kernel.
        grouped_matmul: Whether torch has a grouped matmul kernel for bf16 on the GPU.
        host_memory_nbytes: One device's share of its host's memory.
        host_bandwidth: The bytes per second that a large copy reaches between a device and pinned memory on its host.
        host_update_rate: The fp32 parameters per second that one device's share of the host updates with Adam.
        switch_reduces: Whether the switch between a node's GPUs can sum their tensors, which NCCL calls NVLS.
        float8_speed: The rate of a large matrix product in float8, divided by that in bf16. It is 1 for a device that
            has no float8 arithmetic.

    Example:
        >>> import dataclasses
        >>> from autoparallel.cost.cluster import PRESETS
        >>> cluster = dataclasses.replace(PRESETS["h100"], devices_per_node=4, network_bandwidth=25e9)
        >>> plan = autoparallel.plan(model, sample_inputs, mesh_shape=(4, 4), cluster=cluster)
    """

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
    overlaps: bool = True
    element_rate: float = 354e9
    matmul_efficiency: float = 0.76
    attention_efficiency: float = 0.65
    memory_efficiency: float = 0.88
    tensor_cores: bool = True
    native_reduce_scatter: bool = True
    neighbours: tuple[int, ...] | None = None
    # The remaining fields apply only to GPUs.
    host_seconds: float = 10e-6
    overlap_slowdown: float = 0.15
    clock_spread: float = 0.04
    flash_speed: float = 0.55
    grouped_matmul: bool = True
    host_memory_nbytes: int = 128 * GIB
    host_bandwidth: float = 25e9
    host_update_rate: float = 1e9
    switch_reduces: bool = False
    float8_speed: float = 1.0

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU. A CPU is known by having no tensor cores and, on gloo, no reduce-scatter."""
        return self.tensor_cores or self.native_reduce_scatter

    @property
    def slowdown(self) -> float:
        """The fraction of its rate that compute loses while a collective runs beside it."""
        return self.overlap_slowdown * self.is_gpu

    def together(self, work: float, flight: float) -> float:
        """Return how long `work` seconds of compute take if a collective runs during the first `flight` seconds."""
        return work + self.slowdown * min(work / (1 - self.slowdown), flight)

    def pace(self, devices: int) -> float:
        """Return the expected speed of the slowest of `devices` devices, as a fraction of the mean speed.

        Collectives hold all devices to the slowest, which is expected to be sqrt(2 ln n) standard deviations behind.
        """
        return 1 / (1 + self.is_gpu * self.clock_spread * math.sqrt(2 * math.log(devices)))

    @property
    def has_float8(self) -> bool:
        return self.float8_speed > 1

    def peak_flops(self, itemsize: int) -> float:
        if itemsize == 1:
            return self.half_flops * self.float8_speed
        return self.half_flops if itemsize <= 2 else self.float_flops * 4 / itemsize


# Twice bf16's rate on paper. An H100's best shapes reach 1,330 TFLOP/s against 772.
_FLOAT8_SPEED = 1.72
# Memory is what CUDA reports, which is less than the name of the GPU says.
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
    "h100": Cluster(
        "h100",
        79 * GIB,
        989e12,
        67e12,
        3.35e12,
        450e9,
        host_memory_nbytes=256 * GIB,
        host_bandwidth=50e9,
        switch_reduces=True,
        float8_speed=_FLOAT8_SPEED,
    ),
    "h200": Cluster(
        "h200",
        139 * GIB,
        989e12,
        67e12,
        4.8e12,
        450e9,
        host_memory_nbytes=256 * GIB,
        host_bandwidth=50e9,
        switch_reduces=True,
        float8_speed=_FLOAT8_SPEED,
    ),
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
        host_memory_nbytes=256 * GIB,
        host_bandwidth=50e9,
        switch_reduces=True,
        float8_speed=_FLOAT8_SPEED,
    ),
    "l40s": Cluster(
        "l40s",
        44 * GIB,
        362e12,
        91.6e12,
        864e9,
        31.5e9,
        network_bandwidth=12.5e9,
        element_rate=484e9,
        matmul_efficiency=0.65,
        attention_efficiency=0.55,
        flash_speed=1.0,
        grouped_matmul=False,
        float8_speed=_FLOAT8_SPEED,
    ),
    "rtx4090": Cluster(
        "rtx4090",
        47 * GIB // 2,
        165e12,
        82.6e12,
        1008e9,
        15.75e9,  # it has no peer-to-peer copies, so a message crosses PCIe twice
        network_bandwidth=1.25e9,
        element_rate=437e9,
        matmul_efficiency=0.9,
        attention_efficiency=0.8,
        flash_speed=1.0,
        grouped_matmul=False,
        host_memory_nbytes=64 * GIB,
        float8_speed=_FLOAT8_SPEED,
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
    """Return the cluster that a preset's name or a TOML file's path stands for. A `Cluster` is returned as it is."""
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
    """Return the preset nearest to this process's device.

    It gets a GPU's real memory and link rate, and the node size that `torchrun` gives.
    """
    cluster = _detect_gpu(warn) if device_type == "cuda" else PRESETS["cpu"]
    return replace(cluster, devices_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", cluster.devices_per_node)))


def _detect_gpu(warn: bool) -> Cluster:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    model = gpu.name.lower().replace("rtx ", "rtx")
    known = next((name for name in PRESETS if re.search(rf"{name}(?!\d)", model)), None)
    generation = {9: "h100", 10: "b200"}.get(gpu.major)
    preset = PRESETS[known or generation or "a100"]
    uuid = getattr(gpu, "uuid", None)
    link = gpu_link_rate(f"GPU-{uuid}", _NVLINK * (1 + (gpu.major == 10))) if uuid else None
    if link is None:
        has_nvlink = (known or generation) and "pcie" not in gpu.name.lower()
        link = preset.node_bandwidth if has_nvlink else 16 * 2 * PCIE_LANE
    if known == "rtx4090":
        link = min(link, preset.node_bandwidth)
    if warn and not known:
        warnings.warn(
            f"AutoParallel does not know the {gpu.name}, and prices it as the {preset.name} preset with links of "
            f"{link / 1e9:.0f} GB/s. For plans that suit it, run `autoparallel calibrate --out cluster.toml` under "
            'torchrun, and pass cluster="cluster.toml".',
            stacklevel=1,
        )
    has_switch = preset.switch_reduces and link >= preset.node_bandwidth
    return replace(preset, memory_nbytes=gpu.total_memory, node_bandwidth=link, switch_reduces=has_switch)


def host_nbytes() -> int:
    """Return the bytes of physical memory of this machine, or the limit of its container if that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK))
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
