"""Hand vLLM whole weights, one at a time, when TRL sends it those of a sharded model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

Named = Iterator[tuple[str, Tensor]]


def send_whole_weights(generation: Any) -> None:
    """Make a trainer's `VLLMGeneration`, if it has one, send whole weights. Older ones gather only those of FSDP."""
    if generation is not None and "_iter_named_params" not in vars(generation):
        generation._iter_named_params = functools.partial(_whole, generation._iter_named_params)


def _whole(weights: Callable[[], Named]) -> Named:
    for name, weight in weights():
        yield name, weight.full_tensor() if isinstance(weight, DTensor) else weight
