"""Make sure that every rank has captured the same model."""

from __future__ import annotations

from typing import Any

from torch import nn

from autoparallel.ir.names import input_names
from autoparallel.runtime.ranks.peers import Peers, stable_hash
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from compat.capture.reordering import order_of, reordered
from compat.eager.modules import registration_order, set_registration_order
from compat.python.guards import checksum


def different_ways() -> RuntimeError:
    return RuntimeError(
        "The ranks call the module in different ways: the arguments given, train or eval mode, grad mode, "
        "requires_grad, autocast, sdpa_kernel, or the shapes of DTensor inputs differ between them."
    )


def same_on_every_rank(workload: Workload, peers: Peers, settings: Settings) -> Workload:
    """Return the workload with its ops in the first rank's order, so that all ranks issue the same collectives.

    Raises:
        ValueError: On every rank, if their graphs differ in more than the order of independent ops.
    """
    if peers.are_alike(sorted(_facts(workload).items())):
        return workload
    order = peers.from_first(lambda: order_of(workload.joint))
    with peers.together():
        if order != order_of(workload.joint):
            workload = Workload(workload.model, reordered(workload.joint, order), settings)
    facts = _facts(workload)
    if not peers.are_alike(sorted(facts.items())):
        joint = workload.joint
        read = workload.guards.facts | {
            name: [x] for name, x in zip(input_names(joint), joint.input_leaves, strict=True)
        }
        plain = {name: repr(x) for name, (x, *_) in read.items() if isinstance(x, int | float | str)}
        peers.require_same(facts, "models", plain)
    return workload


def _facts(workload: Workload) -> dict[str, Any]:
    """Return what the ranks must agree on, with the facts that best explain a difference first."""
    graph, joint, model = workload.graph, workload.joint, workload.model
    python, names = joint.python, input_names(joint)
    state = [*model.named_parameters(), *model.named_buffers()]
    facts: dict[str, Any] = {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in state}
    facts |= {f"input {names[int(node.key or 0)]}": repr(node.result) for node in graph.of_kind("input")}
    hooks = [effect.hook for effect in (*python.forward.effects, *python.backward.effects) if effect.hook]
    held = [python.wanted[at].name for at in python.constants.values()]
    made = [x for name, x in joint.constants.items() if name not in python.constants and not x.is_meta]
    ends = [name for node, name in workload.names.items() if node.is_boundary]
    return facts | {
        "the list of hooks that need real values": sorted(hooks),
        "the digest of the ops and their arguments": f"{stable_hash(graph.arithmetic, ends, held):014x}",
        "the checksum of the tensors that forward makes from Python's values": list(map(checksum, made)),
    }


def register_in_first_order(model: nn.Module, peers: Peers) -> bool:
    """Make the model list its submodules, parameters and buffers in the first rank's order.

    A constructor that loops over a `set` registers them in another order on each rank, and a loop over `parameters()`
    would then exchange the shards of different tensors. Returns whether the order differed on any rank.
    """
    own = registration_order(model)
    if peers.are_alike(own):
        return False
    first = peers.from_first(lambda: own)
    with peers.together():
        set_registration_order(model, first)
    return True
