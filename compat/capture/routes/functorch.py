"""The fastest route: the model's own forward and backward, traced together in one pass."""

from __future__ import annotations

from compat.capture.front.forward import Forward, Trace
from compat.capture.tracer.one_pass import trace_step


def trace(forward: Forward) -> Trace:
    return trace_step(forward, forward)
