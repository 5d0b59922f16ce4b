"""Where programs written for meta-pytorch/autoparallel import the backend from."""

from autoparallel import autoparallel_backend

__all__ = ["autoparallel_backend"]
