"""Capture a model or a function with no mesh."""

from torch import nn

from autoparallel.planner.request import split_inputs
from autoparallel.planner.workload import Workload
from compat.capture import capture_portable
from tests.models import Function


def workload_of(model, inputs):
    model = model if isinstance(model, nn.Module) else Function(model)
    return Workload(model, capture_portable(model, *split_inputs(inputs)))
