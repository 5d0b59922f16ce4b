"""Attention under a mask that is a formula over vectors, run as tiles of the ordinary kernels."""
