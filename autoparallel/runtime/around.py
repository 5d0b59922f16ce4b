"""The Python work that surrounds a call's graphs: after forward, and before and after backward."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import Node
from autoparallel.ops.step_cache import StepCache
from autoparallel.runtime.accumulation import reduce_pending
from autoparallel.runtime.base_program import BaseProgram, Gradients, Leaves
from autoparallel.runtime.captured import Match
from autoparallel.runtime.eager import Eager
from autoparallel.runtime.headroom import require_room
from autoparallel.runtime.program import Program
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.peers import Peers, Purpose, stable_hash
from autoparallel.runtime.ranks.replicas import (
    FIRST_CALLS,
    Replicated,
    has_replicas,
    quick_digest,
    require_alike,
    start_comparing,
)
from autoparallel.schedule.writer import NOTHING_CARRIED, Carrying
from compat.distributed.dtensors import shards_of
from compat.python.effects import replay
from compat.python.follower import Aftermath, changed_since_forward
from compat.python.watch import Watch

_ADVICE = (
    "They hold the same output, and their losses use it differently. Compute the loss inside the model or on "
    "DTensors, or have the output split."
)


@dataclass
class Backwards:
    """The state that one module keeps across its backward passes."""

    counts: Counter[Any] = field(default_factory=Counter)  # how often each kind has run
    wait: bool = False  # inside `no_sync`
    have_waited: bool = False  # whether a gradient may be a pending sum


class Effects:
    """Repeats the Python side effects of a captured call. Subclasses add a consistency check before backward."""

    def __init__(self, match: Match, watch: Watch, peers: Peers) -> None:
        self.match, self.watch, self.peers = match, watch, peers
        self.cache: StepCache = {}  # what the step's cache starts with
        self.handed: Callable[[dict[int, Tensor]], dict[int, Tensor]] = dict  # gives the outputs that the caller gets

    def keep(self, anchor: Tensor) -> None:
        """Receive the empty output through which a backward can reach the call even if no result gets a gradient."""

    def for_hooks(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which hooks that need real values are called."""
        raise NotImplementedError

    def before_backward(
        self, tangents: dict[Node, Tensor], program: BaseProgram, leaves: Leaves
    ) -> tuple[Carrying, dict[Node, Tensor]]:
        raise NotImplementedError

    def differentiable(self, gradients: Gradients, tangents: Gradients) -> Mapping[Node, Tensor]:
        """Return those of the sources' gradients that can be differentiated again, given those of the sinks."""
        return {}

    def require_unchanged(self) -> None:
        with self.peers.propagate_errors():
            for name in changed_since_forward(self.match.capture.joint.python, self.match.live):
                raise RuntimeError(f"Backward reads {name}, which has changed since forward. Change it after backward.")

    def after_forward(self, outputs: Mapping[int, Tensor]) -> None:
        python = self.match.capture.joint.python
        if self._replay(python.forward, outputs) and python.steady and self.watch() is None:
            with self.peers.propagate_errors():
                raise RuntimeError(
                    "A hook that needs real values has changed something that forward reads. It runs after the whole "
                    "forward, which has missed that change. Write the hook with tensor operations alone."
                )

    def after_backward(self, observed: Mapping[int, Tensor | None]) -> None:
        self._replay(self.match.capture.joint.python.backward, observed)

    def _replay(self, phase: Aftermath, tensors: Mapping[int, Tensor | None]) -> bool:
        """Repeat the side effects of forward or backward, and return whether any of them called a hook."""
        has_hooks = any(effect.hook for effect in phase.effects)
        with self.around_hooks() if has_hooks else contextlib.nullcontext():
            replay(phase.effects, self.match.live, tensors, self.for_hooks)
        return has_hooks

    def around_hooks(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class WholeEffects(Effects):
    """The side effects of a module from `auto_parallel`, whose ranks all run one graph.

    `number` counts the calls of its capture.
    """

    def __init__(self, match: Match, watch: Watch, number: int, backwards: Backwards, eager: Eager, job: Job) -> None:
        super().__init__(match, watch, job.peers)
        self.number, self.backwards, self.eager, self.job = number, backwards, eager, job

    def after_backward(self, observed: Mapping[int, Tensor | None]) -> None:
        self._finish_comparing()
        super().after_backward(observed)

    def around_hooks(self) -> contextlib.AbstractContextManager[None]:
        return self.eager.block(is_ready=True)

    def for_hooks(self) -> contextlib.AbstractContextManager[None]:
        return self.eager.for_hooks()

    def before_backward(
        self, tangents: dict[Node, Tensor], program: BaseProgram, leaves: Leaves
    ) -> tuple[Carrying, dict[Node, Tensor]]:
        """Check that the ranks run the same backward, and return how it carries unreduced gradients.

        The second result has the earlier gradients that this backward adds to. They are removed from `.grad`.
        """
        backwards = self.backwards
        with self.job.peers.propagate_errors():
            require_room(self.match)
        if not (isinstance(program, Program) and (backwards.wait or backwards.have_waited)):
            self._agree(tangents, program, ())
            return NOTHING_CARRIED, {}
        found, reached = leaves(), program.backward(frozenset(tangents)).reached
        carrying = program.accumulation.carrying(found, reached, backwards.wait)
        self._agree(tangents, program, [backwards.wait, *(sorted(node.name for node in each) for each in carrying)])
        earlier = {}
        for node in carrying.resumed:
            leaf: Any = found[node.leader or node]
            (earlier[node],), leaf.grad = shards_of([leaf.grad]), None
        reduce_pending([x for x in self.match.live[: len(self.match.capture.state)] if x.requires_grad and x.is_leaf])
        backwards.have_waited = bool(carrying.held)
        return carrying, earlier

    def _agree(self, tangents: Mapping[Node, Tensor], program: BaseProgram, carried: Sequence[Any]) -> None:
        capture, job = self.match.capture, self.job
        self.require_unchanged()
        codes = {node: program.shardings[node].codes for node in tangents}
        replicated = [
            Replicated(f"The gradient of {capture.output_name(node)}", tangent, codes[node])
            for node, tangent in tangents.items()
            if has_replicas(codes[node], job.mesh.shape) and not isinstance(tangent, DTensor)
        ]
        kind, digest = (capture.serial, *(node.number for node in tangents)), quick_digest(replicated)
        subject = stable_hash(job.identity, self.number, kind, carried)
        highest, lowest = job.peers.agree([digest, -digest], Purpose.BACKWARD, subject)
        if highest != -lowest or self.backwards.counts[kind] < FIRST_CALLS:
            require_alike(replicated, job, _ADVICE)
            replicated = []
        self._finish_comparing = start_comparing(replicated, job, _ADVICE)
        self.backwards.counts[kind] += 1
