"""Run one call's program: feed it the model's tensors, write back its updates, and hand over its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import Node
from autoparallel.runtime.around import Effects
from autoparallel.runtime.averaging import Averaging
from autoparallel.runtime.base_program import Call
from autoparallel.runtime.captured import Capture, Match, Wiring
from autoparallel.runtime.function import run_program
from autoparallel.runtime.padding import Padded
from autoparallel.runtime.ranks.peers import Peers
from compat import JointGraph
from compat.compile.pieces import Compiler
from compat.distributed.dtensors import shards_of
from compat.dtensor import after_write
from compat.python.effects import raise_first_failure


def usable_constants(capture: Capture, changeable: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Return all of a capture's constants, with those that the model holds whole and on the device."""

    def usable(name: str, constant: Tensor) -> Tensor:
        if capture.is_number(name):
            return constant
        whole = (constant.full_tensor() if isinstance(constant, DTensor) else constant).detach()
        if whole.is_meta:  # on a fake process group
            return torch.empty_like(whole, device=device)
        # A copy from pageable memory is safe without waiting for the device.
        return whole.to(device, non_blocking=device.type != "cpu" and not whole.is_pinned()).contiguous()

    return capture.constants({name: usable(name, constant) for name, constant in changeable.items()})


def run_wired(
    match: Match,
    wiring: Wiring,
    constants: Mapping[str, Tensor],
    seed: int,
    compiler: Compiler | None,
    padded: Padded,
    averaging: Averaging,
    effects: Effects,
    peers: Peers,
) -> Any:
    (capture, leaves, live), (program, delivery, positions, input_dtypes, trimmer) = match, wiring
    changed = {*padded.moves, *(name for name, _ in padded.sizes)}
    for name in changed.intersection(capture.inputs[at].name for at in capture.updated_inputs):
        raise ValueError(f"Forward changes its input {name} in place, so it cannot be padded. Clone it in forward.")
    trims = trimmer.trims(padded, delivery.shardings) if trimmer and changed else {}
    given = [*live[: len(capture.state)], *leaves, *constants.values()]
    targets = [given[at] for at in positions]
    tensors = list(targets)
    for at, dtype in input_dtypes:
        if tensors[at].dtype != dtype:
            tensors[at] = tensors[at].to(dtype)
    as_dtensors = any(isinstance(leaf, DTensor) for leaf in leaves)
    drawn = torch.tensor(seed, device="cpu") if capture.is_random else None
    call = Call(drawn, compiler, delivery.wrapped[as_dtensors], delivery.copied, peers, averaging, effects.cache)
    results, produced = {}, run_program(program, call, effects, tensors)
    _require_checks_passed(capture.joint, program.sinks, produced, peers)
    for node, result in zip(program.sinks, produced, strict=True):
        if node.leader:
            target = targets[program.positions[node.leader]]
            shards_of([target])[0].detach().copy_(result)
            after_write(target)
        else:
            results[int(node.key or 0)] = result
    sources = [padded.originals.get(id(target), target) for target in targets] if trims else targets
    outputs = delivery.finish(results, sources, trims, as_dtensors, peers)
    effects.after_forward(outputs)
    joint, outputs = capture.joint, effects.handed(outputs)
    return joint.output_tree.unflatten(outputs.get(at, leaf) for at, leaf in enumerate(joint.output_leaves))


def _require_checks_passed(joint: JointGraph, sinks: Sequence[Node], results: Sequence[Tensor], peers: Peers) -> None:
    """Raise if a flag among a program's results reports a failed check. Call this before any other result is used."""
    checks = joint.python.forward.checks
    if checks and not peers.is_fake:  # a fake process group's sums are not real
        outputs = {node.key: result for node, result in zip(sinks, results, strict=True) if node.kind == "output"}
        with peers.propagate_errors():
            raise_first_failure(list(checks.values()), shards_of([outputs[index] for index in checks]))
