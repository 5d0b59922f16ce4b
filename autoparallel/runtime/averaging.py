"""Average the losses that the ranks take on their local outputs.

Each rank calls backward on a loss of its own. To train on their average, the gradient of a local output is multiplied
by its rank's weight as it enters the step. The gradient of a local input is divided by that weight as it leaves, so
that it is again the gradient of the rank's own loss, which is what an earlier parallel module expects.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.placements import axes_of
from autoparallel.runtime.ranks.job import EQUAL, Job
from autoparallel.runtime.ranks.shards import Sharding
from compat.distributed.dtensors import shards_of
from compat.eager.autograd import is_to_local

Weight: TypeAlias = float | Tensor  # one number, or one for each row where the rows have come from several ranks
# For the mesh axes that split the inputs' rows: how many each rank gave, and this rank's own count, or None if
# the rows were moved between the ranks.
GivenRows = Mapping[tuple[int, ...], tuple[Sequence[int], int | None]]


def weight_of(sharding: Sharding, job: Job, rows: GivenRows) -> Weight:
    """Return the weight of this rank's shard, in an average over the ranks that split a tensor."""
    if job.local_loss == EQUAL:
        return 1 / sharding.pieces
    weight: Weight = 1.0
    for dim, (own, size) in enumerate(zip(sharding.local_shape, sharding.shape, strict=True)):
        counts, count = rows.get(tuple(axes_of(sharding.codes, dim)), ((size,), own))
        total = max(sum(counts), 1)
        if count is not None or size % total:
            weight = weight * (own / size if count is None else count / total)
        else:
            givers = torch.tensor(counts, dtype=torch.float64, device="cpu")
            by_row = (givers / total).repeat_interleave(givers.long() * (size // total))[sharding.piece[dim]]
            weight = weight * by_row.view(-1, *[1] * (len(sharding.shape) - 1 - dim))
    return weight


def _times(gradient: Tensor, weight: Weight) -> Tensor:
    if isinstance(gradient, DTensor):
        return Sharding.of(gradient).wrap(_times(shards_of([gradient])[0], weight))
    return gradient * (weight.to(gradient) if isinstance(weight, Tensor) else weight)


class Averaging(NamedTuple):
    """The factors by which one call scales the gradients of its local outputs and inputs."""

    is_on: bool = False
    outputs: Mapping[Node, Weight] = {}
    # Each input's weight, and whether the code that made it averages. None means that nothing says either way.
    inputs: Mapping[Node, tuple[Weight, bool | None]] = {}
    parameters: float = 1.0  # what the sum of the ranks' gradients is multiplied by

    def entering(self, output: Node | None, gradient: Tensor) -> Tensor:
        return _times(gradient, self.outputs[output]) if output and output in self.outputs else gradient

    def leaving(self, source: Node, gradient: Tensor, tangents: Collection[Node]) -> Tensor:
        if source.kind == "parameter":
            return gradient if self.parameters == 1 else gradient.mul_(self.parameters)
        weight, is_averaged = self.inputs.get(source, (1.0, False))
        if is_averaged is None:
            is_averaged = any(tangent.leader in self.outputs for tangent in tangents)
        return _times(gradient, 1 / weight) if is_averaged and (isinstance(weight, Tensor) or weight) else gradient


def comes_from_averaging(tensor: Tensor) -> bool | None:
    """Return whether the parallel code that computed a local tensor averages the ranks' gradients of it.

    Our autograd functions say so in `averages`, and `DTensor.to_local` sums. Returns None if there is no such code.
    """
    found = set(_conventions(tensor.grad_fn))
    if len(found) > 1:
        raise ValueError(
            "An input is computed both from the local output of a parallel module that averages the ranks' "
            'gradients, and from one with local_loss="sum" or from DTensor.to_local, which sum them. Pass DTensors.'
        )
    return next(iter(found), None)


def _conventions(first: Any) -> Iterator[bool]:
    waiting, seen = [first], {first, None}
    while first is not None and waiting:
        function = waiting.pop()
        if hasattr(function, "averages") or is_to_local(function):
            yield getattr(function, "averages", False)
            continue
        earlier = {each for each, _ in function.next_functions} - seen
        seen |= earlier
        waiting += earlier
