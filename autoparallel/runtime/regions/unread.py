"""Leave out the large outputs of a model that nobody reads, such as the logits beside its loss.

The first call computes them all and notes which are read. Later calls return stand-ins for the others. If the ranks
read one of those after all, they run that call again as Python, and compute the output in every call from then on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoparallel.ir.names import output_names
from autoparallel.ir.nodes import is_inexact
from autoparallel.ir.sharding.layout import Shape
from autoparallel.ir.tangents import idle_nodes
from autoparallel.ops.idle import require_idle_zeros
from autoparallel.runtime.regions.buckets import Given
from autoparallel.search.workload import Workload
from compat import JointGraph
from compat.dtensor import write_watcher
from compat.eager.pending import Pending
from compat.patching import setting
from compat.trees import flatten

if TYPE_CHECKING:
    from autoparallel.runtime.regions.graphs import Found
    from autoparallel.runtime.regions.model import InPlace

_SAME_LOSS = 1e-6  # a call whose random numbers move its loss by less than this fraction does not depend on them


def optional_outputs(workload: Workload) -> dict[str, int]:
    """Return the outputs that may be left out, as a map from their names to their indices.

    They are those that are no smaller than the inputs, of a call that also returns a loss and can be made again with
    no effect on anything.
    """
    joint, graph = workload.joint, workload.graph
    outputs = {int(node.key or 0): node.operands[0] for node in graph.of_kind("output") if not node.stored}
    effects = [x for x in (*joint.python.forward.effects, *joint.python.backward.effects) if not x.is_repeatable]
    updates = [*graph.of_kind("buffer_update"), *graph.of_kind("input_update")]
    has_loss = any(not value.ndim and is_inexact(value.dtype) for value in outputs.values())
    if effects or updates or not (has_loss and joint.python.steady):
        return {}
    least = max([2, *(node.result.numel for node in graph.of_kind("input"))])
    large = {at for at, value in outputs.items() if value.is_static and value.numel >= least}
    found = with_their_aliases(large - joint.relations.retained, joint)
    try:
        require_idle_zeros(graph, idle_nodes(graph, [x for x in graph.of_kind("tangent") if x.key not in found]))
    except RuntimeError:
        return {}
    names = output_names(joint)
    return {names[at]: at for at in found}


def with_their_aliases(outputs: Collection[int], joint: JointGraph) -> set[int]:
    """Return those of the outputs that share memory with nothing but others of them."""
    found, relations = set(outputs), joint.relations
    aliases = [(at, slot) for at, slots in relations.aliases.items() for slot in slots]
    pairs = [{at, slot.index if slot.role == "output" else None} for at, slot in (*aliases, *relations.same.items())]
    while parted := [pair for pair in pairs if pair & found and pair - found]:
        found -= set().union(*parted)
    return found


class Reads:
    """What is known of the optional outputs of a region's calls, with gradients or without."""

    def __init__(self) -> None:
        self.seen: set[str] = set()  # those that a call has computed and watched
        self.read: set[str] = set()

    def watching(self, optional: Mapping[str, int], outputs: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return a call's outputs, with wrappers that note the first read of each optional one."""

        def fetch(name: str, tensor: Tensor, wants_gradient: bool) -> Tensor:
            self.read.add(name)
            return tensor

        wrappers: dict[int, Tensor] = {}
        for name, at in optional.items():
            real = outputs[at]
            if name not in self.read and id(real) not in wrappers:
                watched = Pending(real.shape, real.dtype, real.device, functools.partial(fetch, name, real))
                wrappers[id(real)] = _StandIn.apply(real, [watched], None)
        return {at: wrappers.get(id(tensor), tensor) for at, tensor in outputs.items()}


class LeftOut:
    """The outputs that one call has left out, with what it takes to compute them."""

    def __init__(self, owner: InPlace, reads: Reads, given: Given, found: Found) -> None:
        assert found.graph.capture is not None
        self._owner, self._reads, self._graph, self._mode = owner, reads, found.graph, given.mode
        self._is_random, self._leaves = found.graph.capture.is_random, list[Any]()
        self._has_changed = write_watcher([each for each in found.live if torch.is_tensor(each)])
        # A loader may refill its buffers through NumPy, which no version counter sees.
        copies = {id(each): each.clone() for each in given.leaves.values() if torch.is_tensor(each)}
        self._batch = given.tree.unflatten([copies.get(id(each), each) for each in given.leaves.values()])

    def stand_ins(self, shapes: Mapping[int, Shape], outputs: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the call's outputs, with a stand-in of the given shape for each that is missing."""
        joint, device, found = self._graph.workload.joint, self._owner.state.device, dict(outputs)
        names, tangents = output_names(joint), {slot.index for slot in joint.inputs if slot.role == "tangent"}
        anchor, cast = torch.empty(0, device=device, requires_grad=True), self._owner.team.settings.output_dtype
        self._losses = {
            at: x.detach().clone() for at, x in outputs.items() if self._is_random and not x.ndim and at < len(names)
        }
        for at in sorted(shapes):
            dtype, same = joint.output_leaves[at].dtype, joint.relations.same.get(at)
            dtype = cast if cast and dtype.is_floating_point else dtype
            found[at] = Pending(shapes[at], dtype, device, functools.partial(self._fetch, names[at], at))
            if same:
                found[at] = found[int(same.index or 0)]
            elif at in tangents:
                found[at] = _StandIn.apply(anchor, [found[at]], functools.partial(self._refuse_backward, names[at]))
        return found

    def _fetch(self, name: str, at: int, wants_gradient: bool) -> Tensor:
        self._reads.read.add(name)
        if wants_gradient:
            raise _error(name, "The loss's gradient does not pass through it")
        if not self._leaves:
            if self._has_changed() or self._graph.watch() is None:
                raise _error(name, "The model has changed since, so it cannot be computed now")
            leaves = flatten(self._call_again(name))[0]
            if not all(torch.allclose(leaves[at].detach(), loss, _SAME_LOSS, 0) for at, loss in self._losses.items()):
                raise _error(name, "The call's random numbers cannot be drawn again, so it cannot be computed now")
            self._leaves = leaves
        return self._leaves[at]

    def _call_again(self, name: str) -> Any:
        owner, mode, (args, kwargs) = self._owner, self._mode, self._batch
        casting = torch.autocast(owner.state.device.type, mode.autocast, mode.autocast is not None)
        method = f"forward for {name}, which was left out (list it in outputs= to keep it)"
        with torch.inference_mode(False), torch.set_grad_enabled(mode.grad), casting, setting(owner, "is_eager", True):
            return owner.call(owner.model, owner.model, args, kwargs, method=method)

    def _refuse_backward(self, name: str) -> None:
        with self._owner.team.peers.propagate_errors():
            raise _error(name, "A custom autograd function has read it, whose gradient cannot reach the model")


def _error(name: str, cause: str) -> RuntimeError:
    return RuntimeError(
        f"{name} was left out of this call, since no earlier call's was read. {cause}. To compute it in every call, "
        "list it in outputs=, as in outputs=['loss', 'logits']."
    )


class _StandIn(torch.autograd.Function):
    """Gives the stand-in in `box` a history. Its gradient goes on to `source`, unless `refuse` raises."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, box: list[Tensor], refuse: Callable[[], None] | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.refuse = refuse
        return box.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if ctx.refuse and gradient is not None:
            ctx.refuse()
        return gradient, None, None
