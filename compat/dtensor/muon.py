"""The step of torch's Muon on sharded matrices, each of which one rank orthogonalises for all."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from compat.dtensor.collectives import wide_axes
from compat.dtensor.dealing import Slab, collect, hand_back, nth_rank
from compat.dtensor.layouts import Home, layout_of
from compat.dtensor.tensor import ExactDTensor, laid_out, wrap
from compat.eager.moved import successor_of


class _Matrix(NamedTuple):
    parameter: Any
    momentum: Tensor
    group: dict[str, Any]

    @property
    def work(self) -> int:
        return self.parameter.numel() * min(self.parameter.shape) * self.group["ns_steps"]

    def direction(self) -> Tensor:
        """Advance the momentum, and return what is to be orthogonalised."""
        gradient, decay = self.parameter.grad, self.group["momentum"]
        self.momentum.lerp_(gradient, 1 - decay)
        direction = gradient.lerp(self.momentum, decay) if self.group["nesterov"] else self.momentum
        return direction.to(torch.bfloat16, copy=True)

    def orthogonalised(self, whole: Tensor) -> Tensor:
        group = self.group
        return _stock()._zeropower_via_newtonschulz(whole, group["ns_coefficients"], group["ns_steps"], group["eps"])

    def descend(self, update: Tensor) -> None:
        rate = self.group["lr"]
        rate = rate.squeeze() if isinstance(rate, Tensor) else rate
        self.parameter.mul_(1 - rate * self.group["weight_decay"])
        self.parameter.add_(update, alpha=-_stock()._adjust_lr(rate, self.group["adjust_lr_fn"], self.parameter.shape))


def _stock() -> Any:
    return importlib.import_module("torch.optim._muon")  # torch has it from 2.9


def step_muon(optimizer: Any) -> None:
    """Update all parameters, in rounds that give each rank at most one matrix. Those of a round are of like size.

    The stages of a pipeline each work on their own matrices.
    """
    by_ranks: dict[tuple[DeviceMesh, Home | None], list[_Matrix]] = {}
    for group in optimizer.param_groups:
        parameters, momenta = list[Tensor](), list[Tensor]()
        optimizer._init_group(group, parameters, [], momenta)
        for parameter, momentum in zip(map(successor_of, parameters), momenta, strict=True):
            if parameter.ndim != 2:
                raise ValueError(f"Muon takes only matrices, but a parameter has the shape {tuple(parameter.shape)}.")
            matrix = _Matrix(parameter, momentum, group)
            if isinstance(parameter, ExactDTensor):
                by_ranks.setdefault((parameter.device_mesh, layout_of(parameter).home), []).append(matrix)
            else:
                matrix.descend(matrix.orthogonalised(matrix.direction()))
    for (mesh, home), matrices in by_ranks.items():
        axes = [axis for axis in wide_axes(mesh) if not (home and home.axis == axis)]
        ranks = math.prod(map(mesh.size, axes))
        matrices.sort(key=lambda matrix: -matrix.work)
        for first in range(0, len(matrices), ranks):
            _round(matrices[first : first + ranks], axes)


def _round(matrices: Sequence[_Matrix], axes: Sequence[int]) -> None:
    layouts = [layout_of(matrix.parameter) for matrix in matrices]
    slabs = [Slab(each.at_home, 0, each.shape[0], nth_rank(each, axes, at)) for at, each in enumerate(layouts)]
    parts = [laid_out(each.direction(), layout)._local_tensor for each, layout in zip(matrices, layouts, strict=True)]
    if layouts[0].is_here:
        like, wholes = parts[0].new_empty(0), collect(slabs, parts, axes)
        del parts
        wholes = {at: matrices[at].orthogonalised(whole) for at, whole in wholes.items()}
        parts = hand_back(slabs, wholes, like, axes)
    for matrix, layout, part in zip(matrices, layouts, parts, strict=True):
        matrix.descend(wrap(part, layout))
