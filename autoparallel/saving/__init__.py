"""Weights and checkpoints, to and from files."""
