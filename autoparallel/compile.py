"""The path from which programs written for meta-pytorch/autoparallel import `autoparallel_backend`."""

from autoparallel import autoparallel_backend

__all__ = ["autoparallel_backend"]
