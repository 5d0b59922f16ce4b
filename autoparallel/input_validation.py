"""Where programs written for meta-pytorch/autoparallel import `ForwardInputs` from."""

from autoparallel import ForwardInputs

__all__ = ["ForwardInputs"]
