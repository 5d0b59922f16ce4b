"""`parallelize`, the entry point that shards a model in place."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, Unpack

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from autoparallel.checkpoint.weights import load_weights
from autoparallel.cost.cluster import PRESETS, Cluster, resolve_cluster
from autoparallel.cost.memory import default_budget
from autoparallel.integrations.quantized.layers import is_quantized, pack_layers, packed_layers
from autoparallel.integrations.wrappers import refuse_wrappers
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.options import AUTO, PlanOptions, takes_options, with_defaults
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.ranks.job import EQUAL, Team, find_cluster
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.sameness import register_in_first_order
from autoparallel.runtime.regions.layout import Layout, axis_names
from autoparallel.runtime.regions.memory import tensors_of_models
from autoparallel.runtime.regions.model import InPlace, Options
from autoparallel.runtime.regions.storage import shard_in_place
from autoparallel.runtime.room import most_allocated_nbytes
from autoparallel.schedule.lower.rank import MeshRank, device_of
from autoparallel.search import request
from autoparallel.search.matching import settings_under
from autoparallel.search.roles import DATA, FSDP
from autoparallel.torchrun import join
from autoparallel.units import parse_nbytes
from compat.dtensor import with_own_losses
from compat.eager.allocator import expand_segments
from compat.eager.moved import successor_of

Model = TypeVar("Model", bound=nn.Module)


@takes_options
def parallelize(
    model: Model,
    mesh: DeviceMesh | None = None,
    sample_inputs: Any = None,
    *,
    mesh_shape: Sequence[int] | int | None = None,
    weights: str | os.PathLike[str] | None = None,
    fullgraph: bool = False,
    mp_policy: Any = None,
    reshard_after_forward: bool = True,
    cluster: Cluster | str | os.PathLike[str] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    memory_budget: int | str | None = None,
    pins: Mapping[str, Sequence[Any]] | None = None,
    **options: Unpack[PlanOptions],
) -> Model:
    """Shard a model in place, so that it trains on all ranks with the numbers of DDP.

    Each rank then passes its own batch. The largest parts of the model that can be captured are planned at the first
    call, and the rest runs as the model's own Python. The parameters become DTensors at once, and keep their identity
    and placements from then on. Every rank calls this.

    Args:
        model: The model, with real weights on any device, or on `meta`. The first rank's values count. Frozen weights
            that bitsandbytes or torchao has quantised stay packed.
        mesh: The devices. By default it joins the process group, or uses one device outside `torchrun`.
        sample_inputs: One rank's batch, as a tensor, a tuple or `ForwardInputs`, to plan for before the first call.
        mesh_shape: The shape of a mesh over all ranks, in place of `mesh`.
        weights: A folder, a safetensors file or a name on the hub, from which each rank reads its own shards. The
            weights of quantised layers are quantised as they load, and new LoRA adapters are initialised.
        fullgraph: Whether to raise where a part of the model would run as Python.
        mp_policy: An FSDP `MixedPrecisionPolicy`, with the dtypes to compute and to reduce in.
        reshard_after_forward: Whether backward may gather a weight again, so that forward can free it.
        cluster: The hardware to price for: a preset's name, a TOML file or a `Cluster`. By default it is detected.
        plan: What `plan_of` returned, or its file, to apply instead of solving.
        memory_budget: The most that all live tensors on one device may take, such as "70GiB".
        pins: Placements for the parameters whose names match a glob.
        **options: The keywords of `PlanOptions`.

    Returns:
        The model that was given.

    Raises:
        ValueError: If the ranks differ in their models or options, or the model is already parallel.

    Example:
        >>> model = autoparallel.parallelize(model)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(**batch).loss.backward()
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "mesh", "options")}
    given |= with_defaults(options)
    _require_plain(model)
    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {mesh!r}. To give only its shape, use mesh_shape.")
    if mesh is not None and mesh_shape is not None:
        raise ValueError("Give either mesh or mesh_shape, not both.")
    device_type = join().type if mesh is None else mesh.device_type
    everyone = mesh or _new_mesh(device_type, (dist.get_world_size(),))
    peers = Peers(everyone)
    with peers.together():
        pack_layers(model, device_of(everyone))
        stored = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
        if not isinstance(stored, Plan | None):
            raise TypeError(f"A plan must be a Plan or its path, not {type(stored).__name__}.")
        known = None if cluster is None else resolve_cluster(cluster)
        asked = parse_nbytes(memory_budget) if memory_budget is not None else stored and stored.memory_budget
        shape = (
            tuple(mesh.shape) if mesh else _given_shape(mesh_shape, everyone.size(), stored, given["roles"], pins or {})
        )
        settings = request.settings_for(
            options,
            mp_policy,
            shape,
            cluster=PRESETS["cpu"],  # until the ranks have found their cluster
            reshard_after_forward=reshard_after_forward,
            device_type=device_type,
            expandable_segments=device_type != "cuda" or expand_segments(),
            per_rank=True,
        )
        if stored and stored.rewrites and settings.without:
            raise ValueError("The plan rewrites the model's ops. Leave out either the plan or rewrites=False.")
        if stored and stored.offload and settings.offload != AUTO:
            raise ValueError('The plan offloads tensors to the host. Leave out either the plan or offload="none".')
        settings = settings_under(stored, settings) if stored else settings
    for role in set(settings.roles) - {DATA, FSDP, None}:
        warnings.warn(
            f'Under parallelize, an axis with the role "{role}" only shards the weights, since each batch is computed '
            "on its own rank. Use auto_parallel to split the work in that way.",
            stacklevel=2,
        )
    # Each host may have its own copy of a file.
    given |= {"plan": stored and stored.digest(), "weights": bool(weights), "cluster": known}
    _require_same(model, given | {"sample_inputs": sample_inputs is not None}, peers)

    found = find_cluster(known, peers, everyone)
    settings = replace(settings, cluster=found if mesh else replace(found, neighbours=()))  # those suit one shape only
    held = most_allocated_nbytes(device_of(everyone), peers, apart_from=tensors_of_models(model))
    budget = asked or default_budget(settings.cluster, shape or everyone.shape, settings.expandable_segments, 1, held)
    layout = Layout(model, shape, everyone.size(), settings, budget, pins or {})
    sampled = None
    if sample_inputs is not None and stored is None:
        sampled = peers.from_first(lambda: layout.plan_for(sample_inputs, fullgraph))
    with peers.together():
        shape, storage = layout.choose(stored or sampled)

    mesh = with_own_losses(mesh or (everyone if len(shape) == 1 else _new_mesh(device_type, shape)))
    peers = Peers(mesh)
    settings = replace(settings, cluster=find_cluster(known, peers, mesh))
    rank = MeshRank(mesh, peers.agree)
    settings = replace(settings, can_flatten=rank.can_flatten)
    team = Team(settings=settings, mesh=mesh, rank=rank, peers=peers, identity=peers.new_identity(), local_loss=EQUAL)
    refuse_wrappers()
    former = shard_in_place(model, storage, team)
    runtime = InPlace(model, team, Options(budget, bool(fullgraph), stored or sampled, bool(sampled)), former).start()
    if weights is not None:
        runtime.state.to_empty(None, recurse=True)
        load_weights(runtime.state, weights, None, True)
    return model


def _new_mesh(device_type: str, shape: MeshShape) -> DeviceMesh:
    return init_device_mesh(device_type, shape, mesh_dim_names=axis_names(shape))


def _given_shape(asked: Any, devices: int, plan: Plan | None, roles: Any, pins: Mapping[str, Any]) -> MeshShape | None:
    """Return the mesh's shape if the options determine it, or else None."""
    if isinstance(asked, int) and asked != devices:
        raise ValueError(f"mesh_shape is {asked}, but the job has {devices} ranks.")
    if asked is None or isinstance(asked, int):
        asked = plan.mesh_shape if plan else (devices,) if roles or pins or devices == 1 else None
    if asked is not None and math.prod(request.check_mesh_shape(asked)) != devices:
        raise ValueError(f"A mesh of shape {tuple(asked)} does not have the job's {devices} ranks.")
    return None if asked is None else request.check_mesh_shape(asked)


def _require_same(model: nn.Module, options: Mapping[str, Any], peers: Peers) -> None:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    first_names = {id(each): name for name, each in sorted(tensors, key=lambda pair: pair[0], reverse=True)}
    facts = {"the class": type(model).__qualname__}
    for name, each in tensors:
        tie = f", tied to {first_names[id(each)]}" * (first_names[id(each)] != name)
        facts[name] = f"{each.dtype}{list(each.shape)}{' with requires_grad' * each.requires_grad}{tie}"
    facts |= {f"the format of {prefix}weight": repr(x.packing.form) for prefix, x in packed_layers(model).items()}
    peers.require_same(facts, "models")
    texts = {name: repr(sorted(x, key=repr) if isinstance(x, set | frozenset) else x) for name, x in options.items()}
    peers.require_same(texts, "options")
    register_in_first_order(model, peers)


def _require_plain(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if isinstance(successor_of(parameter), DTensor):
            raise ValueError(f"{name} is already a DTensor. Call parallelize once, on the whole model.")
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is not initialised yet. Run one forward before parallelize.")
        if type(parameter) is not nn.Parameter and not is_quantized(parameter):  # its bytes may not be its values
            raise TypeError(f"{name} is a {type(parameter).__name__}, and only a plain nn.Parameter can be sharded.")
