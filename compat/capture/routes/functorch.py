"""The fastest route: the model's own forward and backward, traced together in one pass."""

from __future__ import annotations

from dataclasses import replace

from compat.capture.front.forward import Forward, Trace
from compat.capture.tracer.one_pass import trace_fully, trace_quickly


def trace(forward: Forward) -> Trace:
    try:
        return trace_quickly(forward, forward)
    except Exception as error:  # if the model is at fault, make_fx fails too
        passed_over = {"recorder": error.with_traceback(None)}
    return replace(trace_fully(forward, forward), passed_over=passed_over)
