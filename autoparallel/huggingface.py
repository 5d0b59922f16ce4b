"""Hugging Face's `Trainer` and its subclasses, with `parallelize` in place of DDP."""

from autoparallel import preflight
from autoparallel.integrations import versions

preflight.require_environment()
versions.require(__name__, "transformers", "accelerate", optional=("peft", "trl", "sentence-transformers"))

from autoparallel.integrations.quantized.on_load import quantize_on_load  # noqa: E402
from autoparallel.integrations.trainers.trainer import Trainer, parallel  # noqa: E402

__all__ = ["Trainer", "parallel", "quantize_on_load"]
