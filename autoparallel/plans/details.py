"""What a plan records for people to read: `Plan.details`. Bytes and seconds are those of one device in one step."""

from typing import NotRequired, TypedDict

from autoparallel.plans.data import Real, Whole

# One letter per slice of a timeline's lane.
ACTIVITIES = {
    "f": "forward",
    "r": "recomputation",
    "b": "backward",
    "d": "deferred weight gradients",
    "w": "waiting for collectives",
    "g": "all-gather",
    "s": "reduce-scatter",
    "a": "all-reduce",
    "t": "all-to-all",
}
IDLE = "."


class Alternative(TypedDict):
    """Another layout of one op, against the chosen one. Either extra may be negative."""

    layout: str
    stored: list[str]
    extra_seconds: Real
    extra_nbytes: Whole


class Decision(TypedDict):
    """How one op that reads a weight, or is bound by arithmetic, is split."""

    op: str
    weight: str  # relative to the module where it lies inside it; "" if the op reads none
    layout: str
    stored: list[str]  # the weight's placement codes
    pinned: bool
    copies: Whole  # how many ops change together with this one in `alternatives`
    alternatives: list[Alternative]  # fastest first


class Module(TypedDict):
    """Numbered siblings that are alike share one entry, whose costs are summed over them and over their children."""

    names: list[str]
    kind: str
    decisions: list[Decision]
    parameter_nbytes: Whole
    compute_seconds: Real
    collective_seconds: Real
    waiting_seconds: Real
    recomputed_copies: Whole  # how many of the siblings run something again in backward
    regathered_copies: Whole  # and how many gather a weight again
    children: list["Module"]


class Collective(TypedDict):
    kind: str
    axis: str
    calls: Whole
    nbytes: Whole
    seconds: Real


class Lane(TypedDict):
    name: str
    samples: str  # the activity in each of the step's even slices


class Baseline(TypedDict):
    """The best plan in a standard style. Its figures are None if it does not fit."""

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
    """The rows that the busiest rank's experts get, over their even share."""

    priced: Real
    room: Real  # that the budget has
    worst: Real  # that any routing gives


class Details(TypedDict):
    settings: dict[str, str]
    batch_size: Whole
    batch_unit: str  # "tokens" or "samples"
    utilisation: Real
    seconds: dict[str, Real]  # of the step, by the compute stream's activity
    peak_nbytes: dict[str, Whole]  # at the peak, by kind
    memory: dict[str, list[Whole]]  # thousandths of the peak by kind, at the highest point of even slices of the step
    timeline: list[Lane]
    collectives: list[Collective]
    baselines: list[Baseline]
    fallbacks: list[Fallback]
    model: Module
    stages: NotRequired[list[Stage]]  # of a pipeline. The other figures are then the average stage's, or the fullest's.
    imbalance: NotRequired[Imbalance]  # where tokens are sent to experts
