"""A copy of the user's model whose parameters and buffers are DTensors."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.runtime.offload.residence import spill
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.shards import Sharding, from_first_rank, whole_of
from autoparallel.runtime.state.rebinding import Rebinder
from autoparallel.schedule.lower.rank import MeshRank
from compat.distributed.dtensors import shards_of
from compat.eager.autograd import AttributesAndHooks
from compat.python.hooks import hook_tables
from compat.python.redirection import redirect_to_copy


def distribute_model(model: nn.Module, constants: Iterable[torch.Tensor], job: Job) -> nn.Module:
    """Return a copy of the model with DTensor state, whose values come from the first rank one tensor at a time.

    What is on `meta` there stays on `meta`. `constants` are the other tensors that forward uses, and those that the
    model holds get the first rank's values too.
    """
    state: dict[str, torch.Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    on_meta = job.peers.from_first(lambda: {name for name, tensor in state.items() if tensor.is_meta})
    shards: dict[int, torch.Tensor] = {}
    for name, tensor in state.items():
        is_meta = name in on_meta
        whole = torch.empty_like(tensor.detach(), device="meta") if is_meta else from_first_rank(tensor, job.rank)
        codes = job.plan.parameters[name].placements if name in job.plan.parameters else job.replicated
        sharded = Sharding(tuple(tensor.shape), codes, job.mesh).shard(whole)
        shards[id(tensor)] = nn.Parameter(sharded, tensor.requires_grad) if name in job.plan.parameters else sharded
        if name in job.plan.parameters and not tensor.requires_grad:
            spill(shards[id(tensor)], job.settings)
    memo: dict[int, Any] = {}
    with job.peers.together():
        replica = copy_model(model, shards, memo)
        for parameter in model.parameters():
            dress(memo[id(parameter)], parameter, memo)
            _shard_hooks(memo[id(parameter)], Sharding.of(memo[id(parameter)]), job.rank)
        redirect_to_copy(model, replica)
    for tensor in constants:
        first = from_first_rank(tensor, job.rank)
        if id(tensor) in memo and not tensor.is_meta and not torch.equal(first, tensor.to(first.device)):
            memo[id(tensor)].detach().copy_(first)
    return replica


def dress(parameter: torch.Tensor, like: torch.Tensor, memo: Mapping[int, Any]) -> None:
    """Give a copy of a parameter the attributes and hooks of the one that it is `like`."""
    extras, rebind = AttributesAndHooks(like), Rebinder(memo)
    extras.attributes = {name: rebind(value) for name, value in extras.attributes.items()}
    extras.hooks, extras.later_hooks = (
        OrderedDict((key, rebind(hook)) for key, hook in hooks.items()) if hooks else None
        for hooks in (extras.hooks, extras.later_hooks)
    )
    extras.put_on(parameter)


def _shard_hooks(parameter: torch.Tensor, sharding: Sharding, rank: MeshRank) -> None:
    """Wrap the hooks that were written for a plain parameter, so that they keep getting its whole gradient."""
    hooks = AttributesAndHooks(parameter).hooks or {}
    hooks.update({key: functools.partial(_on_whole, hook, sharding, rank) for key, hook in hooks.items()})


def _on_whole(hook: Callable[..., Any], sharding: Sharding, rank: MeshRank, gradient: Any) -> Any:
    whole = whole_of(shards_of([gradient])[0].detach(), sharding, rank)
    result = hook(whole)
    return sharding.shard(from_first_rank(whole if result is None else result, rank))  # it may have drawn noise


def copy_model(model: nn.Module, replacements: Mapping[int, Any], memo: dict[int, Any] | None = None) -> nn.Module:
    """Return a deep copy of a model with tensors replaced by id. `memo` is filled as by `copy.deepcopy`.

    What cannot be copied, such as a custom op, is shared. So are hooks, whose owners want to hear of the copy's calls.
    """
    memo = {} if memo is None else memo
    given = memo | dict(replacements)
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tables = [table for module in model.modules() for table in hook_tables(module)]
    given |= {id(table): OrderedDict() for table in tables}
    given |= {id(value): value for value in attributes if isinstance(value, DeviceMesh | ProcessGroup)}
    with _Detaching():
        try:
            replica = copy.deepcopy(model, filled := dict(given))
        except (TypeError, RuntimeError):
            kept = given | {id(module): module for module in model.modules()}
            shared = {id(value): value for value in attributes if not _copies(value, kept)}
            replica = copy.deepcopy(model, filled := given | shared)
    rebind = Rebinder(filled | {id(vars(module)): vars(filled[id(module)]) for module in model.modules()})
    rebind.inside([value for key, value in filled.items() if key not in memo and key not in (id(value), id(filled))])
    for table in tables:
        filled[id(table)].update({key: rebind(hook) for key, hook in table.items()})
    memo.update(filled)
    return replica


class _Detaching(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` copy the non-leaf tensors that a forward may have left on the model, by detaching them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copies(value: Any, memo: Mapping[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except (TypeError, RuntimeError):
        return False
    return True
