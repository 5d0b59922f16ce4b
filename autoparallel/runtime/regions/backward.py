"""The Python work around a region's graphs. Before backward, the ranks agree on which outputs get a gradient."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from autoparallel.ir.nodes import Node
from autoparallel.runtime.around import Effects
from autoparallel.runtime.base_program import BaseProgram, Gradients, Leaves
from autoparallel.runtime.captured import Match
from autoparallel.runtime.program import Program
from autoparallel.runtime.python.recompute import as_it_was
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.regions.planning import collectives_of
from autoparallel.runtime.regions.second_order import InputGradients
from autoparallel.schedule.writer import NOTHING_CARRIED, Carrying
from compat.patching import setting
from compat.python.watch import Watch
from compat.trees import flatten

if TYPE_CHECKING:
    from autoparallel.runtime.regions.model import InPlace

_SIGNATURES: weakref.WeakKeyDictionary[Program, dict[Hashable, int]] = weakref.WeakKeyDictionary()


class RegionEffects(Effects):
    def __init__(self, match: Match, watch: Watch, owner: InPlace, module: nn.Module, point: Point) -> None:
        super().__init__(match, watch, owner.team.peers)
        self.moves_rows = False  # whether the ranks may have exchanged rows
        # This is told whether all ranks start from one loss alone, and scale it alike.
        self.tell_scales: Callable[[bool], None] | None = None
        self._owner, self._during, self._where = owner, owner.during, point.description
        self._module, self._token, self._autocast = module, owner.token, match.capture.mode.autocast
        needs_gradient = any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in match.leaves)
        changes_buffers = needs_gradient and match.capture.placed.graph.of_kind("buffer_update")
        self._buffers_before = [(each, each.clone()) for each in module.buffers()] if changes_buffers else []

    def keep(self, anchor: Tensor) -> None:
        self._owner.anchors.append(anchor)

    @contextlib.contextmanager
    def for_hooks(self) -> Iterator[None]:
        with self._owner.in_python():
            yield

    def before_backward(
        self, tangents: dict[Node, Tensor], program: BaseProgram, leaves: Leaves
    ) -> tuple[Carrying, dict[Node, Tensor]]:
        """Check that the ranks run the same backward. An output that gets a gradient only elsewhere gets zeros here."""
        assert self._during is not None
        self._during.begin()
        self.require_unchanged()
        server, point = self._during.gatherer.server, Point(f"the backward of {self._where}")
        own = self._signature(tangents, program)
        is_from_loss = self.tell_scales and [each.ndim for each in tangents.values()] == [0]
        scale = stable_hash(*map(float, tangents.values())) if is_from_loss else 0
        highest, lowest, *scaled = server.wait(point, [own, -own, scale, -scale, not is_from_loss]) or (0, 0, 1)
        if self.tell_scales:
            self.tell_scales(not sum(scaled))
        if highest != -lowest:
            self._complete(tangents, program)
        return NOTHING_CARRIED, {}

    def differentiable(self, gradients: Gradients, tangents: Gradients) -> Mapping[Node, Tensor]:
        leaves, joint, owner = self.match.leaves, self.match.capture.joint, self._owner
        inputs = {node: each for node, each in gradients.items() if node.kind == "input" and each is not None}
        outputs = {int(node.key or 0): each for node, each in tangents.items() if each is not None}
        places = [int(node.key or 0) for node in inputs]

        def rerun(tensors: Sequence[Tensor]) -> list[Tensor]:
            assert self._during is not None
            self._during.begin()
            if self.match.capture.is_random or self.watch() is None:
                with self.peers.propagate_errors():
                    raise RuntimeError(
                        f"A second derivative has to repeat {self._where}, which has drawn random numbers or has "
                        "changed since. Run that forward inside `with autoparallel.eager(model):`."
                    )
            given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            args, kwargs = owner.cast_inputs(*joint.input_tree.unflatten(given.values()))
            casting = torch.autocast(owner.state.device.type, self._autocast, self._autocast is not None)
            with as_it_was(self._module, self._buffers_before), casting, setting(owner, "is_eager", True):
                found = flatten(owner.again(self._module, *args, **kwargs))[0]
            return [found[at] for at in outputs]

        if not (inputs and outputs):
            return {}
        causes = *(leaves[at] for at in places), *outputs.values()
        return dict(zip(inputs, InputGradients.apply(rerun, list(inputs.values()), self._token, *causes), strict=True))

    def _signature(self, tangents: Mapping[Node, Tensor], program: BaseProgram) -> int:
        if isinstance(program, Program):
            known, present = _SIGNATURES.setdefault(program, {}), frozenset(tangents)
            if (key := (present, self.moves_rows)) not in known:
                known[key] = stable_hash(
                    collectives_of(program.backward(present).phase, program.placed, self.moves_rows)
                )
            return known[key]
        # Forward has already reduced the gradients, so every rank must scale them alike.
        return stable_hash([float(each) for each in tangents.values()])

    def _complete(self, tangents: dict[Node, Tensor], program: BaseProgram) -> None:
        capture, peers = self.match.capture, self.peers
        names = {node: capture.output_name(node) for node in program.tangents.values()}
        present = set().union(*peers.gather({names[node] for node in tangents}))
        if isinstance(program, Program):
            for node in (node for node, name in names.items() if name in present and node not in tangents):
                if not node.result.ragged:
                    tangents[node] = torch.zeros(node.result.shape, dtype=node.result.dtype, device=program.rank.device)
        if not peers.are_alike(self._signature(tangents, program)):
            raise RuntimeError(
                f"The ranks' backwards through {self._where} differ: they reach other parameters, or with microbatches "
                "they scale the loss differently. Run it under `autoparallel.eager`."
            )
