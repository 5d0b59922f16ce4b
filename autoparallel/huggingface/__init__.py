"""Hugging Face's `Trainer`, on a plan. It needs transformers and accelerate."""

import importlib.util

from autoparallel import preflight

preflight.require_environment()
if _missing := [name for name in ("transformers", "accelerate") if not importlib.util.find_spec(name)]:
    raise ImportError(
        f'autoparallel.huggingface needs {" and ".join(_missing)}: pip install "transformers>=5" accelerate'
    )

from autoparallel.huggingface.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
