"""Routed experts as one op. Importing the package registers its rules."""

from autoparallel.experts import splits  # noqa: F401
