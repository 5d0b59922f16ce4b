"""The memory that a shard and its optimizer state take."""

from __future__ import annotations

import math

from autoparallel.ir.graph import Value
from autoparallel.ir.layout import Layout, MeshShape, local_shape

# Tensors of a parameter's size and dtype that the optimizer keeps for each trained parameter.
OPTIMIZER_STATES = {"adam": 2, "adamw": 2, "momentum": 1, "sgd": 0, None: 0}


def local_nbytes(value: Value, layout: Layout, mesh: MeshShape) -> int:
    return math.prod(local_shape(value.shape, layout, mesh)) * value.dtype.itemsize if value.dtype else 0
