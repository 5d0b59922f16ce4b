"""The instructions that a rank runs. Each knows its buffers, its cost and its code, so what runs is what was priced.

This file has the base class and the instructions that only copy. `compute.py` runs an op, and `collectives.py`
communicates. A pass may add kinds of its own, and the simulator and the executor need not know them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import fx

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.kernels import copy_seconds
from autoparallel.cost.moves import Cost
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.layout import Layout, local_shape
from autoparallel.ir.sharding.route import LOCAL_MOVES, Move
from autoparallel.ops.cost import CostCache
from autoparallel.schedule.lower.transfer import local_move
from autoparallel.schedule.placed import Placed

if TYPE_CHECKING:
    from autoparallel.schedule.executor import Looped
    from autoparallel.schedule.lower.emit import Code
    from autoparallel.schedule.lower.rank import MeshRank

aten = torch.ops.aten


@dataclass(eq=False, slots=True)
class Buffer:
    """A rank's shard of a value. `nbytes` is the size of the largest shard."""

    value: Value
    layout: Layout
    dtype: torch.dtype | None
    nbytes: int
    base: Buffer | None = None  # the buffer whose memory this one views
    is_weight: bool = False  # computed from one parameter alone, by casts, views and moves
    is_on_host: bool = False  # it is in the host's memory, so `nbytes` is 0

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def numel(self) -> int:
        return self.nbytes // self.value.itemsize

    @property
    def form(self) -> Hashable:
        """A key of everything about this buffer that emitted code depends on."""
        return self.value.shape, self.dtype, self.layout


@dataclass(eq=False, slots=True)
class Instruction:
    """One entry of a schedule. `node` is the node that it computes, or that it works for."""

    node: Node
    inputs: list[Buffer]
    outputs: list[Buffer]
    for_gradient: bool = field(default=False, kw_only=True)  # only a parameter's gradient waits for it

    does_arithmetic: ClassVar[bool] = False  # whether it runs the model's own ops
    only_communicates: ClassVar[bool] = False
    waits: ClassVar[bool] = True  # whether it waits for its own collectives. If not, its first output's reader does.
    is_loop: ClassVar[bool] = False  # whether `looped` runs it, in place of `emit`

    @property
    def is_view(self) -> bool:
        return False

    @property
    def is_collective(self) -> bool:
        """Whether it is a change of layout that needs other ranks, and has yet to become a start and a wait."""
        return False

    @property
    def moved_nbytes(self) -> int:
        """The bytes that a change of layout moves: the larger of the first input and the first output."""
        return max(self.inputs[0].nbytes, self.outputs[0].nbytes)

    def group_axes(self, placed: Placed) -> tuple[int, ...]:
        """Return the mesh axes of the process group that it needs, if it communicates."""
        return ()

    # The simulator calls these.

    def cost(self, placed: Placed, costs: CostCache) -> Cost:
        """Return its time and its collectives. By default it is one kernel that copies its first output."""
        return Cost(costs.cluster.launch_seconds + copy_seconds(self.outputs[0].nbytes, costs.cluster))

    def workspace_nbytes(self, placed: Placed, cluster: Cluster) -> int:
        """Return the bytes that it holds while it runs, besides its buffers."""
        return 0

    @property
    def host_calls(self) -> float:
        """How many kernel launches it costs the host."""
        return 1

    def fuses(self, placed: Placed) -> bool:
        """Return whether a compiler fuses it with its neighbours."""
        return False

    # The executor calls these.

    def sends(self, placed: Placed) -> bool:
        """Return whether it communicates between its own kernels. A compiler could reorder those on one rank alone."""
        return False

    @property
    def gains_from_compiling(self) -> bool:
        return not self.is_view

    def piece_key(self, placed: Placed) -> Hashable:
        """Return a key such that neighbouring instructions with equal keys may be emitted as one graph."""
        is_alone = self.only_communicates or self.is_loop or self.sends(placed)
        return self if is_alone else placed.segments.index[self.node]

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        """Return all that `emit` reads besides the buffers, so that the copies of a block can share their code."""
        return None

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        """Append its calls to one rank's graph, and return a node for each output."""
        raise NotImplementedError

    def looped(self, rank: MeshRank, is_backward: bool) -> Looped:
        """Return the object that runs it, for an instruction that loops over other instructions."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class _Light(Instruction):
    def fuses(self, placed: Placed) -> bool:
        return True


@dataclass(eq=False, slots=True)
class Redistribute(_Light):
    """Change a buffer's layout. If that needs other ranks, `passes/overlap.py` turns it into a start and a wait."""

    move: Move

    @property
    def is_collective(self) -> bool:
        return self.move.kind not in LOCAL_MOVES

    def code_key(self, placed: Placed, first_draw: int) -> Hashable:
        return self.move

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        keep_own = local_move(self.outputs[0].value.shape, self.move, code.placed.mesh, code.rank.coords)
        return [code.call(keep_own, "keep_own", inputs)]


def move_of(instr: Instruction) -> Move | None:
    return instr.move if isinstance(instr, Redistribute) else None


@dataclass(eq=False, slots=True)
class Zeros(_Light):
    """Make the gradient of a value that no gradient reaches."""

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        (out,) = self.outputs
        shape = local_shape(out.value.shape, out.layout, code.placed.mesh, code.rank.coords)
        options: dict[str, Any] = {"dtype": out.dtype, "device": code.rank.device}
        return [code.call(aten.zeros.default, "zeros", [list(shape)], options)]


@dataclass(eq=False, slots=True)
class Add(_Light):
    """Add a gradient to the one that an earlier backward has left unreduced."""

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        return [code.call(aten.add.Tensor, "accumulate", inputs)]


@dataclass(eq=False, slots=True)
class Copy(_Light):
    """Give a buffer contiguous memory of its own, in the output's dtype."""

    def emit(self, code: Code, inputs: list[fx.Node]) -> Sequence[fx.Node]:
        options = {"dtype": self.outputs[0].dtype, "memory_format": torch.contiguous_format}
        return [code.call(aten._to_copy.default, "copy", inputs, options)]


@dataclass
class Phase:
    """The instructions of forward or of backward. A sink's buffer is None where no gradient reaches it."""

    sources: dict[Node, Buffer] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    sinks: dict[Node, Buffer | None] = field(default_factory=dict)
    windows: dict[int, range] = field(default_factory=dict)  # instruction ranges, by the segment that opens each

    def made(self) -> list[Buffer]:
        return [*self.sources.values(), *(buffer for instr in self.instructions for buffer in instr.outputs)]

    def borrowed(self) -> list[Buffer]:
        """Return the buffers that it reads and does not make."""
        own = set(self.made())
        read = [*(buffer for instr in self.instructions for buffer in instr.inputs), *filter(None, self.sinks.values())]
        return [buffer for buffer in dict.fromkeys(read) if buffer not in own]
