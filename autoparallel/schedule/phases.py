"""The explicit order of work on a rank, which the runtime executes and the simulator prices."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from autoparallel.graph.nodes import Node, Value
from autoparallel.schedule.placed import Placed
from autoparallel.sharding.layout import Layout
from autoparallel.sharding.route import LOCAL_MOVES, Move

COMPUTE, MOVE, ZEROS, COPY, ADD, START, WAIT = "compute", "move", "zeros", "copy", "add", "start", "wait"
ACCUMULATE, HAND_OVER, CHUNKS, STRIPS = "accumulate", "hand over", "chunks", "strips"


@dataclass(eq=False, slots=True)
class Buffer:
    """A rank's piece of a value. `nbytes` is that of the largest piece."""

    value: Value
    layout: Layout
    dtype: torch.dtype | None
    nbytes: int
    base: Buffer | None = None  # the buffer whose memory this one views
    is_weight: bool = False  # computed from one parameter alone, by casts, views and moves

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def numel(self) -> int:
        return self.nbytes // self.value.itemsize


@dataclass(eq=False, slots=True)
class Step:
    """`node` is the node that the step computes, or works for."""

    kind: str
    node: Node
    inputs: list[Buffer]
    outputs: list[Buffer]
    move: Move | None = None
    transfer: Transfer | None = None
    handover: Handover | None = None
    chunks: Chunking | None = None
    strips: Strips | None = None
    product: Step | None = None  # that an accumulating step computes itself
    for_gradient: bool = False  # nothing but a parameter's gradient waits for it
    is_for_state: bool = False  # of routed experts: only what they keep for backward is read

    @property
    def is_collective(self) -> bool:
        return self.move is not None and self.move.kind not in LOCAL_MOVES

    @property
    def is_view(self) -> bool:
        return self.kind == COMPUTE and self.node.is_view

    @property
    def exchange(self) -> Transfer | None:
        """What it starts, waits for, or runs for each strip."""
        return self.strips.transfer if self.strips else self.transfer

    @property
    def moved_nbytes(self) -> int:
        """Of a move: the larger of what it reads and what it writes."""
        return max(self.inputs[0].nbytes, self.outputs[0].nbytes)


@dataclass(eq=False, slots=True)
class Transfer:
    """One collective call. The moves in each packet travel as one flat tensor."""

    kind: str
    axes: tuple[int, ...]
    packets: list[list[Step]]

    @property
    def moves(self) -> list[Step]:
        return [step for packet in self.packets for step in packet]


@dataclass(frozen=True, eq=False)
class Chunking:
    """Steps that run once for each place on the last axis of `placed`, which is laid out in time.

    `inputs` and `outputs` are one chunk's, in the order of the whole step's. An output that is a pending sum on that
    axis is accumulated: by the product itself if it is among `products`, which are not among the steps.
    """

    placed: Placed
    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]
    products: dict[Buffer, Step]

    @property
    def count(self) -> int:
        return self.placed.mesh[-1]

    @property
    def all_steps(self) -> list[Step]:
        return [*self.steps, *self.products.values()]


@dataclass(frozen=True, eq=False)
class Strips:
    """A product in `count` strips of its columns. Each is reduced by `transfer` while the next is computed."""

    transfer: Transfer
    count: int


@dataclass(frozen=True, eq=False)
class Parcel:
    """A move between a pipeline's stages: a gather from all to some, or a slice or a copy from one to all."""

    step: Step
    holder: int | None
    takers: frozenset[int]

    @property
    def dtype(self) -> torch.dtype:
        assert self.step.inputs[0].dtype is not None
        return self.step.inputs[0].dtype

    @property
    def nbytes(self) -> int:
        """From one stage to one other."""
        return min(self.step.inputs[0].nbytes, self.step.outputs[0].nbytes)

    def goes(self, sender: int, receiver: int) -> bool:
        is_kept = sender == receiver and self.step.move is None
        return self.holder in (None, sender) and receiver in self.takers and not is_kept


class Handover:
    """The parcels of one exchange between all stages, as one of them sees it."""

    def __init__(self, stage: int, parcels: list[Parcel]) -> None:
        self.stage, self.parcels = stage, parcels
        self.sent = [parcel for parcel in parcels if parcel.holder in (None, stage)]
        self.received = [parcel for parcel in parcels if parcel.goes(parcel.holder or 0, stage)]

    def nbytes(self, stages: int) -> tuple[int, int]:
        """Sent and received."""
        sent = sum(parcel.nbytes * len(parcel.takers) for parcel in self.sent)
        return sent, sum(parcel.nbytes * (stages if parcel.holder is None else 1) for parcel in self.received)


@dataclass
class Phase:
    """Forward or backward. A sink's buffer is None where no gradient reaches it."""

    sources: dict[Node, Buffer] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    sinks: dict[Node, Buffer | None] = field(default_factory=dict)
    windows: dict[int, range] = field(default_factory=dict)  # the steps of each, by the segment that opens it

    def made(self) -> list[Buffer]:
        return [*self.sources.values(), *(buffer for step in self.steps for buffer in step.outputs)]

    def borrowed(self) -> list[Buffer]:
        """The buffers that it reads and does not make."""
        own = set(self.made())
        read = [*(buffer for step in self.steps for buffer in step.inputs), *filter(None, self.sinks.values())]
        return [buffer for buffer in dict.fromkeys(read) if buffer not in own]
