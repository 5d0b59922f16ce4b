"""The settings and the constraints that the user gives for a plan, and the error for those that no plan meets."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.memory import default_budget
from autoparallel.cost.optimizer import OPTIMIZERS
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ir.sharding.placements import Codes
from autoparallel.options import CheckedOptions

RECOMPUTE_MODES = ("auto", "none", "selective", "full")
OFFLOAD_MODES = ("auto", "none")


@dataclass(frozen=True)
class Settings(CheckedOptions):
    cluster: Cluster
    reshard_after_forward: bool = True
    tie_blocks: bool = True
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_inputs: bool = True
    dynamic: bool = False
    tolerance: float = 0.004  # the gap at which the search stops
    device_type: str = "cpu"  # of the mesh, if there is one
    autocast: torch.dtype | None = None  # that the module is called under
    expandable_segments: bool = True
    can_flatten: bool = True  # whether the order of the mesh's ranks lets several axes form one process group
    held_nbytes: int = 0  # of the tensors that are on a device before the plan is made
    keeps_outputs: bool = True  # whether the caller holds a step's outputs until it has the next step's
    keeps_gradients: bool = False  # whether a step starts with the gradients of an earlier one in `.grad`
    per_rank: bool = False  # whether the graph is of each rank's own batch, and not of all ranks' together
    without: tuple[str, ...] = ()  # the rewrites that are left out, of `options.REWRITES`
    float8_shapes: tuple[tuple[int, ...], ...] | None = None  # of the weights that a plan has chosen for float8
    offloads_to_fit: bool = field(default=True, compare=False)  # if not, it offloads only where that is faster
    # The kinds of tensors that one search keeps off the device, of those in `on_host.py`.
    on_host: tuple[str, ...] = field(default=(), compare=False)

    @property
    def for_gpu(self) -> bool:
        return self.device_type != "cpu" or self.cluster.is_gpu

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"Unknown optimizer {self.optimizer!r}; choose from {list(OPTIMIZERS)}.")
        if self.recompute not in RECOMPUTE_MODES:
            raise ValueError(f"Unknown recompute mode {self.recompute!r}; choose from {list(RECOMPUTE_MODES)}.")
        if self.offload not in OFFLOAD_MODES:
            raise ValueError(f"Unknown offload mode {self.offload!r}; choose from {list(OFFLOAD_MODES)}.")
        if not self.time_limit > 0:
            raise ValueError(f"time_limit must be a positive number of seconds, not {self.time_limit!r}.")


@dataclass(frozen=True)
class Constraints:
    inputs: dict[int, Codes] = field(default_factory=dict)  # by leaf
    outputs: dict[int, Codes] = field(default_factory=dict)
    pins: dict[str, Codes] = field(default_factory=dict)  # by pattern; a later pin overrides an earlier one
    parameters: dict[str, Codes] = field(default_factory=dict)  # by exact name
    # Bounds on the share of all parameter bytes that one rank holds. (None, None) asks for the least there can be.
    parameter_share: tuple[float | None, float | None] | None = None
    budget_nbytes: int | None = None
    kept: dict[str, str] = field(default_factory=dict)  # an earlier plan's choices, by the names of their ops

    @property
    def placements(self) -> list[Codes]:
        return [*self.inputs.values(), *self.outputs.values(), *self.pins.values(), *self.parameters.values()]

    def budget(self, settings: Settings, mesh: MeshShape, stages: int) -> int:
        """Return the bytes that a step may take on one device: those given, or else all that it has room for."""
        room = default_budget(settings.cluster, mesh, settings.expandable_segments, stages, settings.held_nbytes)
        return self.budget_nbytes or room


class InfeasibleError(ValueError):
    """Raised when no plan satisfies the constraints, such as the memory budget or the pins.

    It is a `ValueError`. Its message says which constraint cannot be met.

    Attributes:
        smallest_nbytes: If memory is the cause, the smallest budget per device, in bytes, for which the search found a
            plan. It is `math.inf` where no such budget is known.

    Example:
        >>> try:
        ...     plan = autoparallel.plan(model, global_batch, (8,), "h100", memory_budget="1GiB")
        ... except autoparallel.InfeasibleError as error:
        ...     print(f"The model needs {error.smallest_nbytes} bytes per device.")
    """

    def __init__(self, message: str, smallest_nbytes: float = math.inf) -> None:
        super().__init__(message)
        self.smallest_nbytes = smallest_nbytes
