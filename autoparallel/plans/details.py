"""What a plan records for people to read: `Plan.details`. Bytes and seconds are those of one device in one step."""

from typing import NotRequired, TypedDict

from autoparallel.plans.data import Real, Whole

# A timeline's lane has one of these letters for each slice of the step.
ACTIVITIES = {
    "f": "forward",
    "r": "recomputation",
    "b": "backward",
    "d": "deferred weight gradients",
    "w": "waiting for collectives",
    "h": "waiting for host copies",
    "g": "all-gather",
    "s": "reduce-scatter",
    "a": "all-reduce",
    "t": "all-to-all",
}
IDLE = "."


class Alternative(TypedDict):
    """Another layout of one op, with its extra time and memory over the chosen layout. Either may be negative."""

    layout: str
    stored: list[str]
    extra_seconds: Real
    extra_nbytes: Whole


class Decision(TypedDict):
    """How one op that reads a weight, or is bound by arithmetic, is split."""

    op: str
    weight: str  # its name, relative to the module if it lies inside; "" if the op reads no weight
    layout: str
    stored: list[str]  # the weight's placement codes
    pinned: bool
    copies: Whole  # how many ops change together with this one in `alternatives`
    alternatives: list[Alternative]  # fastest first
    unpriced: NotRequired[bool]  # whether the time ran out before its alternatives were priced


class Module(TypedDict):
    """An entry of the module tree.

    Numbered siblings that are alike share one entry, whose costs are summed over them and over their children.
    """

    names: list[str]
    kind: str
    decisions: list[Decision]
    parameter_nbytes: Whole
    compute_seconds: Real
    collective_seconds: Real
    waiting_seconds: Real
    recomputed_copies: Whole  # how many of the siblings run something again in backward
    regathered_copies: Whole  # how many of the siblings gather a weight again in backward
    children: list["Module"]


class Collective(TypedDict):
    kind: str
    axis: str
    calls: Whole
    nbytes: Whole
    seconds: Real


class Lane(TypedDict):
    name: str
    samples: str  # the letter of the activity in each of the step's equal slices


class Baseline(TypedDict):
    """The best plan in a standard style, such as FSDP. Its figures are None if it does not fit."""

    name: str
    step_time: Real | None
    peak_memory: Whole | None


class Fallback(TypedDict):
    op: str
    module: str
    source: str
    count: Whole


class Stage(TypedDict):
    modules: list[str]
    peak_memory: Whole
    bubble_seconds: Real


class Imbalance(TypedDict):
    """Ratios of the rows that the busiest rank's experts get to their even share."""

    priced: Real
    room: Real  # the largest ratio that the memory budget has room for
    worst: Real  # the largest ratio that any routing gives


class Details(TypedDict):
    settings: dict[str, str]
    batch_size: Whole
    batch_unit: str  # "tokens" or "samples"
    utilisation: Real
    seconds: dict[str, Real]  # the step's time, by the compute stream's activity
    peak_nbytes: dict[str, Whole]  # the memory at the peak, by kind
    # By kind, thousandths of the peak at the highest point of each of the step's equal slices.
    memory: dict[str, list[Whole]]
    timeline: list[Lane]
    collectives: list[Collective]
    baselines: list[Baseline]
    fallbacks: list[Fallback]
    model: Module
    # Only a pipeline has stages. The other figures are then those of the average stage, or of the fullest.
    stages: NotRequired[list[Stage]]
    quantized: NotRequired[dict[str, Whole]]  # the "weights" that packed parameters stand for, and their "nbytes"
    imbalance: NotRequired[Imbalance]  # present only where tokens are sent to experts
