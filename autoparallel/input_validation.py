"""The path from which programs written for meta-pytorch/autoparallel import `ForwardInputs`."""

from autoparallel import ForwardInputs

__all__ = ["ForwardInputs"]
