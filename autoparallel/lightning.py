"""A strategy for Lightning's `Trainer` and for `Fabric`, with `parallelize` in place of DDP."""

from autoparallel import preflight
from autoparallel.integrations import versions

preflight.require_environment()
_PACKAGES = "lightning", "pytorch-lightning", "lightning-fabric"
versions.require(__name__, next(filter(versions.is_installed, _PACKAGES), "lightning"))

from autoparallel.integrations.trainers.strategy import AutoParallelStrategy  # noqa: E402

__all__ = ["AutoParallelStrategy"]
