"""Capture a model or a function with no mesh."""

from torch import nn

from autoparallel.cost.cluster import PRESETS
from autoparallel.search.request import split_inputs
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from compat.capture import capture_portable
from tests.models import Function


def workload_of(model, inputs):
    model = model if isinstance(model, nn.Module) else Function(model)
    return Workload(model, capture_portable(model, *split_inputs(inputs)), Settings(PRESETS["cpu"]))
