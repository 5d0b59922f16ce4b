"""accelerate's `Accelerator`, with `parallelize` in place of DDP."""

from autoparallel import preflight
from autoparallel.integrations import versions

preflight.require_environment()
versions.require(__name__, "accelerate")

from autoparallel.integrations.trainers.accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
