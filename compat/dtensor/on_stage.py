"""The placement of a tensor that one stage of a pipeline holds."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard


class OnStage(Shard):
    """The most uneven `Shard`: one rank of a mesh axis holds all of a dimension, and the others hold none of it.

    Files that `torch.save` wrote name this class, so it must keep its name and its module.

    Args:
        stage: The coordinate, on that axis, of the rank that holds the tensor.
        dim: The dimension in which the other ranks' local tensors have length zero.
    """

    stage: int

    def __init__(self, stage: int, dim: int = 0) -> None:
        super().__init__(dim)
        object.__setattr__(self, "stage", stage)  # an older `Shard` is frozen

    def __eq__(self, other: object) -> bool:
        return self._equals(other)

    def __ne__(self, other: object) -> bool:
        return not self._equals(other)

    def _equals(self, other: object) -> bool:
        if type(other) is Shard:
            # A new DTensor's spec asserts that each placement equals a `Shard` of its dimension, to check their order.
            # Any other caller must see the difference, or it would take one layout's shards for the other's.
            return other.dim == self.dim and sys._getframe(2).f_code.co_name == "_verify_shard_order"
        return isinstance(other, OnStage) and (other.stage, other.dim) == (self.stage, self.dim)

    def __hash__(self) -> int:
        return hash((self.stage, self.dim))

    def __repr__(self) -> str:
        return f"OnStage({self.stage}, dim={self.dim})" if self.dim else f"OnStage({self.stage})"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return OnStage, (self.stage, self.dim)

    # Torch calls the rest for tensors of its own class, as in `set_model_state_dict`. Its releases differ in the names.

    def _local_shard_size_and_offset(self, curr_local_size: int, num_chunks: int, rank: Any, **_: Any) -> Any:
        return curr_local_size * (rank == self.stage), curr_local_size * (rank > self.stage)

    _local_shard_size_on_dim = local_shard_size_and_offset = _local_shard_size_and_offset  # type: ignore[assignment]

    def _shard_tensor(self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int, *source: Any, **named: Any) -> Tensor:
        whole = Replicate()._replicate_tensor(tensor, mesh, mesh_dim, *source, **named)
        return self._replicate_to_shard(whole, mesh, mesh_dim, mesh.get_local_rank(mesh_dim))

    def _replicate_to_shard(self, local_tensor: Tensor, mesh: DeviceMesh, mesh_dim: int, shard_index: Any) -> Tensor:
        return local_tensor.narrow(self.dim, 0, local_tensor.shape[self.dim] * (shard_index == self.stage)).clone()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"Torch's own DTensor cannot be moved from or to {self}. Copy it into a tensor that the module has made, "
            "such as torch.empty_like(parameter), and use that."
        )

    _to_replicate_tensor = _to_new_shard_dim = _reduce_shard_tensor = _split_tensor = _refuse  # type: ignore[assignment]


torch.serialization.add_safe_globals([OnStage])
