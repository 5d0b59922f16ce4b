"""Try the devices and links of a job that torchrun has started. Every rank runs this, and gets the same findings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from autoparallel.api import AutoParallel
from autoparallel.cli.checks import fused as kernels
from autoparallel.cli.checks.findings import Absent, Finding, attempt
from autoparallel.cli.checks.parallel import FREE_LINKS, by_rows
from autoparallel.cli.checks.reference import HALF_TOLERANCE, Reference
from autoparallel.cli.checks.step import map_inputs, run_step
from autoparallel.cost.topology import cluster_of_seats, own_seat
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.runtime.backend import autoparallel_backend
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.search.meshes import default_axis_names
from autoparallel.search.request import ForwardInputs, check_mesh_shape
from autoparallel.torchrun import joined
from autoparallel.units import format_nbytes
from compat.distributed import functional as collectives
from compat.kernels.backends import FUSED
from compat.version import describe_torch

_TIMEOUT = timedelta(minutes=5)
_VOCABULARY, _WIDTH, _HEADS, _LENGTH = 256, 128, 4, 32


def examine_job(shape: MeshShape | None, local_ranks: int, compiled: bool) -> Iterator[Finding]:
    with joined(_TIMEOUT) as device:
        shape = check_mesh_shape(shape or _default_shape(dist.get_world_size(), local_ranks))
        if math.prod(shape) != dist.get_world_size():
            raise ValueError(f"The mesh {shape} needs {math.prod(shape)} ranks; the job has {dist.get_world_size()}.")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=default_axis_names(shape))
        yield from examine_mesh(mesh, device, compiled)


def _default_shape(ranks: int, local_ranks: int) -> MeshShape:
    """Return a mesh shape with one axis across the nodes and one inside them, or with two inside the only node.

    It has a single axis if the ranks do not divide in that way.
    """
    inner = local_ranks if local_ranks < ranks else 2
    return (ranks // inner, inner) if 1 < inner < ranks and ranks % inner == 0 else (ranks,)


def examine_mesh(mesh: DeviceMesh, device: torch.device, compiled: bool) -> Iterator[Finding]:
    peers = Peers(mesh)
    checks: dict[str, Callable[[], str]] = {"torch": describe_torch, "cluster": lambda: _cluster(mesh, peers)}
    for name in FUSED if device.type == "cuda" else ["cpu"]:
        checks[f"attention {name}"] = functools.partial(_kernel, kernels.check_attention, name, device)
        checks[f"masks {name}"] = functools.partial(_kernel, kernels.check_tiles, name, device)
    checks["variable lengths"] = functools.partial(_kernel, kernels.check_sequences, device)
    checks["RMSNorm"] = functools.partial(_kernel, kernels.check_rms_norm, device)
    checks["grouped matmul"] = functools.partial(_kernel, kernels.check_grouped_mm, device)
    for axis, name in enumerate(mesh.mesh_dim_names or ()):
        checks[f"collectives {name}"] = functools.partial(_collectives, mesh.get_group(axis), device)
    for name in ("eager", "compiled")[: 1 + compiled]:
        checks[f"bf16 step {name}"] = functools.partial(_step, mesh, name == "compiled")
    for name, check in checks.items():
        findings = peers.gather(attempt(name, check))
        failed = [(rank, each) for rank, each in zip(peers.ranks, findings, strict=True) if each.failed]
        if failed:
            rank, first = failed[0]
            yield first._replace(text=f"on {len(failed)} of {len(findings)} ranks, first on rank {rank}: {first.text}")
        else:
            yield findings[0]


def _cluster(mesh: DeviceMesh, peers: Peers) -> str:
    with peers.together():
        seat = own_seat(mesh.device_type)
    seats = peers.gather(seat)
    cluster, nodes = cluster_of_seats(seats, tuple(mesh.shape)), len({seat.host for seat in seats})
    inside, between = (f"{rate / 1e9:.3g} GB/s" for rate in (cluster.node_bandwidth, cluster.network_bandwidth))
    links = f"{inside} in one node" if nodes == 1 else f"{inside} inside and {between} between {nodes} nodes"
    return f"mesh {tuple(mesh.shape)}, priced as {cluster.name} with {format_nbytes(cluster.memory_nbytes)}, {links}"


def _kernel(check: Callable[..., int], *args: object) -> str:
    if cases := check(*args):
        return f"forward and backward equal plain arithmetic in {cases} cases"
    raise Absent("this GPU or this torch lacks it")


def _collectives(group: dist.ProcessGroup, device: torch.device) -> str:
    """Check each collective, on one tensor and on several in one call.

    The numbers are zeros and ones, at most 256 to a sum, which bf16 holds exactly.
    """
    ranks, own, wrong = group.size(), group.rank(), []
    for dtype, count in ((torch.float32, 1), (torch.bfloat16, 3)):
        generator = torch.Generator().manual_seed(0)
        density = min(0.5, 64 / ranks)
        sent = (torch.rand(count, ranks, ranks, 5, generator=generator) < density).to(device, dtype)
        ours, sizes = [each.flatten() for each in sent[:, own]], [5] * ranks
        started = {
            "all-gather": (collectives.all_gather(ours, group), sent),
            "reduce-scatter": (collectives.reduce_scatter(ours, group), sent[:, :, own].sum(1)),
            "all-reduce": (collectives.all_reduce(ours, group), sent.sum(1)),
            "all-to-all": ([collectives.all_to_all(each, sizes, sizes, group) for each in ours], sent[:, :, own]),
        }
        for name, (results, expected) in started.items():
            if not torch.equal(torch.cat([collectives.wait(result) for result in results]), expected.flatten()):
                wrong.append(f"{name} in {dtype}")
    if wrong:
        raise ValueError(f"wrong numbers from {', '.join(wrong)}")
    return f"all-gather, reduce-scatter, all-reduce and all-to-all over {ranks} ranks"


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_VOCABULARY, _WIDTH), nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.norm, self.qkv = nn.RMSNorm(_WIDTH, eps=1e-5), nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (_HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(x + self.mlp(x)).flatten(0, 1).float(), ids.roll(-1, 1).flatten())


def _step(mesh: DeviceMesh, compiled: bool) -> str:
    torch.manual_seed(0)
    inputs = ForwardInputs((torch.randint(_VOCABULARY, (2 * mesh.size(0), _LENGTH)).to(mesh.device_type),))
    reference = Reference(_Decoder().to(mesh.device_type), inputs, HALF_TOLERANCE)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with AutoParallel(reference.model, lambda: inputs, mesh, policy, cluster=FREE_LINKS) as autop:
        autop.add_parameter_memory_constraint()
        module = autop.apply_placement()
    if compiled:
        module.compile(backend=autoparallel_backend(), fullgraph=True)
    errors = reference.errors(run_step(module, map_inputs(inputs, functools.partial(by_rows, mesh)))[0])
    if reference.wrong(errors):
        raise ValueError(reference.tally(errors))
    return f"against one process in fp32, {reference.tally(errors)}"
