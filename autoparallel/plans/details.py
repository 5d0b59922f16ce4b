"""What a plan records for people to read: `Plan.details`. Bytes and seconds are those of one device in one step."""

from __future__ import annotations

from typing import TypedDict

# One letter per slice of a timeline's lane.
ACTIVITIES = {
    "f": "forward",
    "r": "recomputation",
    "b": "backward",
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
    extra_seconds: float
    extra_nbytes: int


class Decision(TypedDict):
    """How one op that reads a weight, or is bound by arithmetic, is split."""

    op: str
    weight: str  # relative to the module where it lies inside it; "" if the op reads none
    layout: str
    stored: list[str]  # the weight's placement codes
    pinned: bool
    copies: int  # how many ops change together with this one in `alternatives`
    alternatives: list[Alternative]  # fastest first


class Module(TypedDict):
    """Numbered siblings that are alike share one entry, whose costs are summed over them and over their children."""

    names: list[str]
    kind: str
    decisions: list[Decision]
    parameter_nbytes: int
    compute_seconds: float
    collective_seconds: float
    waiting_seconds: float
    recomputed_copies: int  # how many of the siblings run something again in backward
    regathered_copies: int  # and how many gather a weight again
    children: list[Module]


class Collective(TypedDict):
    kind: str
    axis: str
    calls: int
    nbytes: int
    seconds: float


class Lane(TypedDict):
    name: str
    samples: str  # the activity in each of the step's even slices


class Baseline(TypedDict):
    """The best plan in a standard style. Its figures are None if it does not fit."""

    name: str
    step_time: float | None
    peak_memory: int | None


class Fallback(TypedDict):
    op: str
    module: str
    source: str
    count: int


class Details(TypedDict):
    settings: dict[str, str]
    batch_size: int
    batch_unit: str  # "tokens" or "samples"
    utilisation: float
    seconds: dict[str, float]  # of the step, by the compute stream's activity
    peak_nbytes: dict[str, int]  # at the peak, by kind
    memory: dict[str, list[int]]  # thousandths of the peak by kind, at the highest point of even slices of the step
    timeline: list[Lane]
    collectives: list[Collective]
    baselines: list[Baseline]
    fallbacks: list[Fallback]
    model: Module
