"""Time a few kernels and collectives, and find the fields of a `Cluster` under which the model predicts those times."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.cost import kernels
from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import NETWORK_EFFICIENCY, NODE_EFFICIENCY, collective_cost
from autoparallel.ir.sharding.route import ALL_GATHER
from compat.distributed import functional as collectives

_LONG_SECONDS = 0.02
_SIDES = (256, 512, 1024, 2048, 4096, 8192)
# The elements of a tensor too large for any cache, and of a message long enough to saturate a link.
_STREAM_NUMEL = {"cuda": 1 << 27, "cpu": 1 << 25}
_MESSAGE_NUMEL = {"cuda": 1 << 26, "cpu": 1 << 21}
_HEADS, _HEAD_WIDTH = 16, 128


def _seconds(call: Callable[[], Any], device: torch.device, calls: int = 3, rounds: int = 5) -> float:
    """Return the time of one call in the best round. The counts are fixed, so all ranks make the same collectives."""
    synchronize = torch.get_device_module(device).synchronize
    times = []
    for _ in range(1 + rounds):
        synchronize(device)
        began = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        times.append((time.perf_counter() - began) / calls)
    return min(times[1:])


def _long_run(
    build: Callable[[int], Callable[[], Any]], sizes: Sequence[int], device: torch.device
) -> tuple[int, float]:
    """Return the first of `sizes` at which a call exceeds `_LONG_SECONDS`, or else the last, and that call's time."""
    for size in sizes:
        seconds = _seconds(build(size), device, calls=2, rounds=3)
        if seconds > _LONG_SECONDS:
            break
    return size, seconds


def _matmul_speedup(dtype: torch.dtype, device: torch.device, cluster: Cluster) -> float:
    def build(side: int) -> Callable[[], Any]:
        return functools.partial(F.linear, *_normal((2, side, side), dtype, device))

    side, seconds = _long_run(build, _SIDES, device)
    nbytes = 3 * side**2 * dtype.itemsize
    return kernels.matmul_seconds(side**2, side, nbytes, dtype.itemsize, side, cluster) / seconds


def _attention_speedup(dtype: torch.dtype, device: torch.device, cluster: Cluster) -> float:
    def build(keys: int) -> Callable[[], Any]:
        q, k, v = _normal((3, 1, _HEADS, keys, _HEAD_WIDTH), dtype, device)
        return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)

    keys, seconds = _long_run(build, _SIDES[2:], device)
    call = kernels.Attention(_HEADS * keys, keys, _HEAD_WIDTH, dtype.itemsize, causal=True)
    return kernels.attention_seconds(call, 4 * call.queries * _HEAD_WIDTH * dtype.itemsize, cluster) / seconds


def _normal(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a random tensor, without touching the user's generator.

    A GPU runs hotter and slower on random data than on zeros.
    """
    return torch.randn(shape, dtype=dtype, device=device, generator=torch.Generator(device))


def measure_memory(device: torch.device, cluster: Cluster) -> Cluster:
    tiny, large = torch.ones(8, device=device), torch.ones(_STREAM_NUMEL[device.type], device=device)
    result, half = torch.empty_like(large), large.bfloat16()
    streamed = 2 * large.nbytes / _seconds(lambda: torch.neg(large, out=result), device)
    return replace(
        cluster,
        launch_seconds=_seconds(lambda: tiny + tiny, device, calls=500),
        memory_bandwidth=streamed / cluster.memory_efficiency,
        element_rate=large.numel() / _seconds(lambda: result.copy_(half), device),
    )


def measure_arithmetic(device: torch.device, cluster: Cluster) -> Cluster:
    cluster = replace(
        cluster,
        half_flops=cluster.half_flops * _matmul_speedup(torch.bfloat16, device, cluster),
        float_flops=cluster.float_flops * _matmul_speedup(torch.float32, device, cluster),
    )
    speedup = _attention_speedup(torch.bfloat16 if cluster.tensor_cores else torch.float32, device, cluster)
    return replace(cluster, attention_efficiency=min(1.0, cluster.attention_efficiency * speedup))


def measure_host(device: torch.device, cluster: Cluster) -> Cluster:
    """Return the cluster with the rates of a copy to the host and of Adam on the host.

    Ranks that call this together share the host's links and memory, as they do in a step.
    """
    host, numel = torch.device("cpu"), _STREAM_NUMEL["cpu"]
    weights = torch.ones(numel, device=host, pin_memory=device.type == "cuda")
    message = torch.ones(numel, device=device)
    bandwidth = message.nbytes / _seconds(lambda: weights.copy_(message, non_blocking=True), device)
    weights.grad = torch.ones(numel, device=host)
    adam = torch.optim.AdamW([weights], fused=True)

    def update() -> torch.Tensor:
        adam.step()
        return weights

    rate = numel / _seconds(update, host, calls=1, rounds=3)
    return replace(cluster, host_bandwidth=bandwidth, host_update_rate=rate)


def measure_peer_copy(device: torch.device, peer: torch.device, cluster: Cluster) -> Cluster:
    """Return the cluster with its node bandwidth measured by a copy between two GPUs.

    A ring sends over each link about as fast as one copy does.
    """
    message = torch.ones(_MESSAGE_NUMEL[device.type], device=device)
    received = torch.empty_like(message, device=peer)
    bandwidth = message.nbytes / _seconds(lambda: received.copy_(message), peer)
    return replace(cluster, node_bandwidth=bandwidth / NODE_EFFICIENCY)


def _ring(group: dist.ProcessGroup, device: torch.device) -> tuple[float, float]:
    """Measure and return the latency and the bus bandwidth of an all-gather."""

    def gather(numel: int, calls: int) -> float:
        shard = torch.ones(numel, device=device)
        return _seconds(lambda: collectives.wait(*collectives.all_gather([shard], group)), device, calls, rounds=10)

    numel = _MESSAGE_NUMEL[device.type] // group.size()
    latency, seconds = gather(1, calls=10), gather(numel, calls=2)
    return latency, 4 * numel * (group.size() - 1) / max(seconds - latency, seconds / 2)


def measure_links(mesh: DeviceMesh, device: torch.device, cluster: Cluster) -> Cluster:
    """Return the cluster with its links measured on a mesh of (nodes, devices per node). All ranks must call this."""
    nodes, per_node = mesh.shape
    cluster = replace(cluster, devices_per_node=per_node)
    if per_node > 1:
        latency, bandwidth = _ring(mesh.get_group(1), device)
        slowdown = latency / collective_cost(ALL_GATHER, (0,), (per_node,), cluster)[0]
        cluster = replace(
            cluster,
            node_bandwidth=bandwidth / NODE_EFFICIENCY,
            collective_seconds=cluster.collective_seconds * slowdown,
            node_hop_seconds=cluster.node_hop_seconds * slowdown,
        )
    if nodes > 1:
        latency, bandwidth = _ring(mesh.get_group(0), device)
        hop = max((latency - cluster.collective_seconds) / (nodes - 1), cluster.node_hop_seconds)
        cluster = replace(cluster, network_bandwidth=bandwidth / NETWORK_EFFICIENCY, network_hop_seconds=hop)
    return cluster
