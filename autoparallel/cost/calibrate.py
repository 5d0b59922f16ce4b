"""Measure the hardware at hand, and write it down as a cluster file."""

from __future__ import annotations

import os
import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from autoparallel.cost import probes
from autoparallel.cost.cluster import Cluster, detect_cluster, host_nbytes, resolve_cluster
from autoparallel.cost.cluster_file import write_fields
from autoparallel.torchrun import joined


def calibrate(path: str | os.PathLike[str]) -> Cluster:
    """Measure the hardware at hand, and write it to a cluster file.

    It times a few kernels on a GPU if there is one, and otherwise on the CPU. It also times a copy to the host, and
    Adam on the host. The file holds the rates at which the cost model predicts those times, so they differ from the
    vendor's peaks.

    Under `torchrun`, or in a process group, every rank calls this. The ranks then measure their links too, and rank 0
    writes the file. Links that are not measured keep the values of the nearest preset.

    Args:
        path: The TOML file to write. Its name without the suffix becomes the cluster's name.

    Returns:
        The `Cluster` that the file holds, which is the same on every rank.

    Raises:
        ValueError: If the nodes do not all run the same number of consecutive ranks, or a measured value is outside
            the range that a cluster file allows.
        OSError: If the file cannot be written.

    Example:
        >>> from autoparallel.cost.calibrate import calibrate
        >>> cluster = calibrate("lab.toml")
        >>> plan = autoparallel.plan(model, sample_inputs, mesh_shape=(8,), cluster=cluster)
    """
    with joined() as device:
        preset = detect_cluster(device.type, warn=False)
        cluster = probes.measure_arithmetic(device, probes.measure_memory(device, preset))
        cluster, links = _with_links(device, cluster)
        sharing = cluster.devices_per_node if _world_size() > 1 or any(links) else 1
        cluster = replace(probes.measure_host(device, cluster), host_memory_nbytes=host_nbytes() // sharing)
        if device.type == "cpu":
            cluster = replace(cluster, memory_nbytes=cluster.host_memory_nbytes)
        notes = [f"Measured on {_describe(device)}.", *_link_notes(links, preset.name)]
        return _write(path, replace(cluster, name=Path(path).stem), notes)


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} thread(s) of a CPU ({platform.machine()})"


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _with_links(device: torch.device, cluster: Cluster) -> tuple[Cluster, tuple[str | None, str | None]]:
    """Return the cluster with its links measured, and how those inside and between nodes were, or None if not."""
    if _world_size() > 1:
        hosts: list[Any] = [None] * _world_size()
        dist.all_gather_object(hosts, platform.node())
        per_node = hosts.count(hosts[0])
        if hosts != [host for host in dict.fromkeys(hosts) for _ in range(per_node)]:
            raise ValueError("To measure links, every node must run the same number of consecutive ranks.")
        mesh = init_device_mesh(device.type, (len(hosts) // per_node, per_node))
        between, inside = (f"an all-gather over {ranks} ranks" if ranks > 1 else None for ranks in mesh.shape)
        return probes.measure_links(mesh, device, cluster), (inside, between)
    if device.type == "cuda" and (count := torch.cuda.device_count()) > 1:
        peer = torch.device("cuda", (device.index + 1) % count)
        cluster = probes.measure_peer_copy(device, peer, replace(cluster, devices_per_node=count))
        return cluster, ("a copy between two GPUs, which gives their bandwidth but not their latency", None)
    return cluster, (None, None)


def _link_notes(methods: tuple[str | None, str | None], preset: str) -> list[str]:
    kept = f"not measured, but those of the {preset} preset. Run under torchrun to measure them"
    return [
        f"Links {place} are {f'measured by {method}' if method else kept}."
        for place, method in zip(("inside a node", "between nodes"), methods, strict=True)
    ]


def _write(path: str | os.PathLike[str], cluster: Cluster, notes: list[str]) -> Cluster:
    """Write the cluster file on rank 0. Every rank returns the cluster that it holds, or raises rank 0's error."""
    outcome: list[Any] = [None]
    if _world_size() == 1 or dist.get_rank() == 0:
        try:
            write_fields(path, asdict(cluster), notes)
            outcome = [resolve_cluster(Path(path))]
        except (OSError, ValueError) as error:
            outcome = [error]
    if _world_size() > 1:
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
