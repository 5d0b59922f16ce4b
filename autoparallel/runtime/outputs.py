"""Give a program's outputs the aliasing and autograd relations of eager mode, or make their misuse raise."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import HANDED, Node
from autoparallel.ir.sharding.placements import Codes
from autoparallel.runtime.base_program import BaseProgram
from autoparallel.runtime.ranks.peers import Peers, Purpose, stable_hash
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.trimming import Trim
from autoparallel.schedule.instructions import Phase
from compat import JointGraph, Slot
from compat.distributed.dtensors import shards_of
from compat.distributed.functional import wait
from compat.dtensor import read_only
from compat.eager.autograd import gradient_watcher
from compat.eager.deferred import Deferred
from compat.eager.subclasses import change_watcher
from compat.python.effects import Computed
from compat.python.follower import Python


def _slot(node: Node) -> Slot:
    return Slot(node.kind, node.key) if isinstance(node.key, str) else Slot(node.kind, index=node.key)


def _output(at: int) -> Slot:
    return Slot("output", index=at)


def _for_hooks(python: Python) -> set[tuple[bool, int]]:
    """Return the tensors that go to hooks that need real values, each as (is it in backward, its number)."""
    return {
        (phase is python.backward, leaf.number)
        for phase in (python.forward, python.backward)
        for effect in phase.effects
        for leaf in effect.leaves
        if effect.hook and type(leaf) is Computed
    }


class Delivery:
    """Turns the results of one program into the outputs that the caller of one capture gets."""

    def __init__(
        self, joint: JointGraph, program: BaseProgram, delivered: Mapping[str, Codes], name_of: Callable[[Node], str]
    ) -> None:
        relations, shardings = joint.relations, program.shardings
        outputs = {int(node.key or 0): node for node in program.sinks if node.kind == "output"}
        relations = relations.among(outputs)
        codes = {_slot(node): sharding.codes for node, sharding in shardings.items()}
        self._relations, self._sources = relations, {_slot(node): at for node, at in program.positions.items()}
        self._codes = codes
        self._names = {at: name_of(node) for at, node in outputs.items()}
        wanted = {at: delivered[name] for at, name in self._names.items() if name in delivered}
        self._later = {at: rows for at, rows in wanted.items() if rows != codes[_output(at)]}
        # These are the outputs' shardings for a caller that passes local tensors.
        self.shardings = {
            at: replace(shardings[node], codes=self._later.get(at, codes[_output(at)])) for at, node in outputs.items()
        }
        self.split = {outputs[at]: each for at, each in self.shardings.items() if each.pieces > 1}
        same = relations.same.items()
        self._same = {at: slot for at, slot in same if slot.role != "parameter" and codes[slot] == codes[_output(at)]}
        self._partners: dict[Slot, set[Slot]] = defaultdict(set)
        for at in relations.aliases.keys() - self._same.keys():
            for slot in relations.aliases[at]:
                self._partners[_output(at)].add(slot)
                self._partners[slot].add(_output(at))
        earlier = {at: relations.upstream.get(at, []) for at in outputs}
        earlier |= {at: [int(slot.index or 0)] for at, slot in self._same.items() if slot.role == "output"}
        self._order = list(graphlib.TopologicalSorter(earlier).static_order())
        self.copied = self._shared_by_accident(program.ends, outputs)
        plain = _for_hooks(joint.python)
        handed = {node for node in shardings if node.kind in HANDED and (node.backward, node.key) not in plain}
        self.wrapped = {True: handed, False: {outputs[at] for at in self._later}}  # by whether DTensors came in

    def _shared_by_accident(self, forward: Phase, outputs: Mapping[int, Node]) -> set[Node]:
        """Return the outputs that share memory here but not in eager mode, and so have to be cloned.

        The graph has dropped copies that only matter to a caller who writes to an output.
        """
        owners, found = {buffer: _slot(node) for node, buffer in forward.sources.items()}, set()
        for at, node in outputs.items():
            buffer, slot = forward.sinks[node], _output(at)
            owner = owners.setdefault(buffer.root, slot) if buffer and at not in self._same else slot
            if owner != slot and owner not in self._partners[slot]:
                found.add(node)
        return found

    def finish(
        self,
        results: Mapping[int, Tensor],
        sources: list[Tensor],
        trims: Mapping[int, Trim],
        as_dtensors: bool,
        peers: Peers,
    ) -> dict[int, Tensor]:
        """Return the final outputs by index, with the padding cut and their aliases and autograd ties restored.

        `results` are by output index, and `sources` are the caller's and the model's own tensors.
        """

        def tensor_in(slot: Slot, outputs: Mapping[int, Tensor]) -> Tensor:
            return outputs[int(slot.index or 0)] if slot.role == "output" else sources[self._sources[slot]]

        results = {at: x if at in self._later or at not in trims else trims[at].cut(x) for at, x in results.items()}
        done: dict[int, Tensor] = {}
        for at in self._order:
            tensor = results[at]
            if slot := self._same.get(at):
                done[at] = _itself(tensor_in(slot, done), tensor, slot, as_dtensors)
                continue
            partners = {slot: tensor_in(slot, results) for slot in self._partners[_output(at)]}
            is_copy = not all(self._shares(at, tensor, slot, other, as_dtensors) for slot, other in partners.items())
            earlier = [each for each in self._relations.upstream.get(at, ()) if done[each].requires_grad]
            if earlier and tensor.requires_grad:
                watchers = [(self._names[each], gradient_watcher(done[each])) for each in earlier]
                tensor = _Through.apply(tensor, watchers, peers, *[done[each] for each in earlier])
            if at in self._later and not as_dtensors:
                tensor = _Later.apply(tensor, self._later[at], trims.get(at, Trim()), peers, self._names[at])
            if is_copy:
                changing = [other for slot, other in partners.items() if slot.role != "output"]
                tensor = _Copy.apply(tensor, self._names[at], [*changing, *shards_of(changing)])
            # An in-place write to it would not reach its alias's autograd history.
            if tensor.requires_grad and (is_copy or any(other.requires_grad for other in partners.values())):
                tensor = OutputThatSharesMemory.apply(tensor)
            if at in self._relations.retained and tensor.requires_grad:
                tensor.retain_grad()
            done[at] = tensor
        return done

    def _shares(self, at: int, tensor: Tensor, slot: Slot, other: Tensor, as_dtensors: bool) -> bool:
        """Return whether a write to an output reaches its alias `other` on every rank, as it does in eager mode."""
        if not as_dtensors and (at in self._later or (slot.role == "output" and slot.index in self._later)):
            return False
        ours, theirs = (shard.untyped_storage() for shard in shards_of([tensor, other]))
        pairs = zip(self._codes[_output(at)], self._codes[slot], self.shardings[at].mesh.shape, strict=True)
        return ours is theirs and all(one[0] == another[0] or ranks == 1 for one, another, ranks in pairs)


def _itself(first: Tensor, result: Tensor, slot: Slot, as_dtensors: bool) -> Tensor:
    """Return `first` for an output that is that very tensor in eager mode, or a clone if its dtype or type differs."""
    if slot.role == "buffer" and not as_dtensors:
        (first,) = shards_of([first])
    is_wrapped = as_dtensors and isinstance(result, DTensor)
    return first if first.dtype == result.dtype and isinstance(first, DTensor) == is_wrapped else result.clone()


class _Copy(torch.autograd.Function):
    """Marks an output that shares memory in eager mode but is a copy here. It raises where that would show."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str, changing: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        watchers = list(map(change_watcher, changing))
        complaint = (
            f"In eager mode {name} shares memory with another tensor, but here it is a copy. It cannot be changed in "
            "place, or read after the other has changed. Clone it first."
        )
        return read_only(tensor, complaint, lambda: any(has_changed() for has_changed in watchers))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return gradient, None, None


class OutputThatSharesMemory(torch.autograd.Function):
    """Makes autograd refuse an in-place write to an output. The name of this class appears in torch's error."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Through(torch.autograd.Function):
    """Ties an output to the `earlier` outputs that it was computed from.

    Its gradient bypasses them, so backward raises if a hook, `retain_grad` or `autograd.grad` asks for theirs.
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, watchers: list[tuple[str, Callable[[], bool]]], peers: Peers, *earlier: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.watchers, ctx.peers = watchers, peers
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        for name, is_watched in ctx.watchers:
            if is_watched():
                with ctx.peers.propagate_errors():
                    raise RuntimeError(
                        f"The gradient of {name} is asked for, by retain_grad, a hook or autograd.grad, but part of it "
                        "arises inside the parallel module. Register a backward hook on the submodule that computes it."
                    )
        return gradient, None, None, *[None] * len(ctx.watchers)


class _Later(torch.autograd.Function):
    """Stands for this rank's rows of a DTensor that is laid out otherwise, and fetches them on first use."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, codes: Codes, trim: Trim, peers: Peers, name: str) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.trim = trim
        ctx.rows = rows = Sharding(tuple(tensor.shape), codes, tensor.device_mesh)
        held: Any = tensor.detach()

        def fetch() -> Tensor:
            peers.agree((), Purpose.OUTPUT, stable_hash(name, rows.shape))
            return trim.cut(wait(shards_of([held.redistribute(rows.mesh, rows.placements)])[0].detach()))

        return Deferred(trim.shape(rows.local_shape), shards_of([held])[0], fetch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        whole = None if gradient is None else ctx.rows.wrap(ctx.trim.restore(gradient, ctx.rows.local_shape))
        return whole, None, None, None, None
