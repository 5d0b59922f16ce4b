"""Make sure that every rank has captured the same model."""

from __future__ import annotations

from autoparallel.graph.names import input_names
from autoparallel.planner.workload import Workload
from autoparallel.ranks.peers import Peers
from compat.python.guards import checksum


def different_ways() -> RuntimeError:
    return RuntimeError(
        "The ranks call the module in different ways: the arguments given, train or eval mode, grad mode, "
        "requires_grad, autocast, sdpa_kernel, or the shapes of DTensor inputs differ between them."
    )


def require_same_model(workload: Workload, peers: Peers) -> None:
    """The error names the most telling difference."""
    graph, joint, model = workload.graph, workload.joint, workload.model
    python, names = joint.python, input_names(joint)
    state = [*model.named_parameters(), *model.named_buffers()]
    shapes = {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in state}
    shapes |= {f"input {names[int(node.key or 0)]}": repr(node.result) for node in graph.of_kind("input")}
    hooks = [effect.hook for effect in (*python.forward.effects, *python.backward.effects) if effect.hook]
    made = [x for name, x in joint.constants.items() if name not in python.constants and not x.is_meta]
    results = {
        "the list of hooks that need real values": hooks,
        "the digest of the ops and their arguments": graph.fingerprint[:12],
        "the checksum of the tensors that forward makes from Python's values": list(map(checksum, made)),
    }
    if not peers.are_alike(shapes, results):
        read = workload.guards.facts | {name: [x] for name, x in zip(names, joint.input_leaves, strict=True)}
        plain = {name: repr(x) for name, (x, *_) in read.items() if isinstance(x, int | float | str)}
        peers.require_same(shapes | results, "models", plain)
