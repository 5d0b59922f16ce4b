"""Raise for the first of the model's checks that a call has failed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autoparallel.ir.nodes import Node
from autoparallel.runtime.ranks.peers import Peers
from compat import JointGraph
from compat.distributed.dtensors import shards_of
from compat.python.effects import raise_first_failure


def require_checks_passed(
    joint: JointGraph, sinks: Sequence[Node], results: Sequence[torch.Tensor], peers: Peers
) -> None:
    """Raise if a flag among a program's results reports a failed check. Call this before any other result is used."""
    checks = joint.python.forward.checks
    if checks and not peers.is_fake:  # a fake process group's sums are not real
        outputs = {node.key: result for node, result in zip(sinks, results, strict=True) if node.kind == "output"}
        with peers.propagate_errors():
            raise_first_failure(list(checks.values()), shards_of([outputs[index] for index in checks]))
