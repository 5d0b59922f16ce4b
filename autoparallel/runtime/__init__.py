"""The module that `apply_placement` returns, and what happens in each call of it."""
