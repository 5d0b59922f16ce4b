"""Microbatches and pipelines: the proof that they are exact, their graph, their schedule and their runtime."""

from autoparallel.microbatches import rules  # noqa: F401
