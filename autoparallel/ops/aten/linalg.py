"""Rules for solves and factorisations, which split by batch. Each matrix stays whole."""

from __future__ import annotations

from autoparallel.ops.registry import table

table("linalg_solve_triangular cholesky_solve", "... _ _, ... _ _ -> ... _ _")
table("linalg_cholesky_ex linalg_inv_ex", "... _ _ -> ... _ _, ...")
