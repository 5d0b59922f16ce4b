"""The rules of ATen's ops, by family."""

from autoparallel.ops.aten import (  # noqa: F401
    convolution,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    views,
)
