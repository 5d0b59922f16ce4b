"""How each op may be split. Importing the package registers every family of rules."""

from autoparallel.rules import (  # noqa: F401
    attention,
    convolution,
    flex,
    groups,
    indexing,
    linalg,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    regions,
    seams,
    views,
)
