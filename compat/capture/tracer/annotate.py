"""Record on each traced node where in the model it came from."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode

from compat.capture.tracer.gradients import tied_to
from compat.capture.tracer.recorder import Recorder
from compat.capture.tracer.whole import keep_whole
from compat.trees import reachable

RETURNED_BY = "returned_by"


class Origin(NamedTuple):
    """The node metadata that says where an op came from."""

    module_path: str = ""
    source: str = ""
    backward: bool = False
    checkpointed: bool = False


active_annotator: contextvars.ContextVar[Annotator | None] = contextvars.ContextVar("annotator", default=None)


class Annotator:
    """Stamps each node of the graph being traced with its `Origin`.

    It is told whenever the place in the model changes, and so costs little per node.
    """

    def __init__(self) -> None:
        self._tracer = _current_tracer()
        self.replayed: Origin | None = None
        self._place = Origin()
        self._sequence_ends: list[int] = []
        self._places: list[Origin] = []
        self._order = itertools.count()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = active_annotator.set(self)
        try:
            yield
        finally:
            active_annotator.reset(token)

    @contextlib.contextmanager
    def replaying(self, place: Origin) -> Iterator[None]:
        """Use `place` while a node of an exported graph runs. The node knows its origin; the Python stack does not."""
        outer, self.replayed = self.replayed, place
        self.move_to(place)
        try:
            yield
        finally:
            self.replayed = outer
        self.after_call()

    def move_to(self, place: Origin) -> None:
        """Stamp the nodes traced since the last move with the old place; later ones get `place`."""
        if place == self._place:
            return
        self.stamp()
        self._place = place

    def after_call(self) -> None:
        """Give the current place to the autograd nodes made since the last call.

        That includes a custom Function's, which is numbered just before its first op runs.
        """
        self._sequence_ends.append(torch.autograd._get_sequence_nr())
        self._places.append(self._place)

    def stamp(self) -> None:
        if self._tracer is None:
            return
        fields = self._place._asdict()
        for node in reversed(self._tracer.graph.nodes):
            if "module_path" in node.meta:
                break
            node.meta.update(fields)

    def follow_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        """Arrange for each backward op to get the place of the forward op that it differentiates."""
        if self._tracer is None:
            return
        self.after_call()
        for function in autograd_nodes(outputs):
            if function.next_functions and (origin := self.origin_of(function)):
                place = origin._replace(backward=True, checkpointed=False)
                function.register_prehook(functools.partial(self._before_backward, place))
                if not isinstance(self._tracer, Recorder):
                    keep_whole(function)
                if hasattr(function, "_forward_cls"):
                    function.register_hook(self._after_custom_backward)
                function.register_hook(self._after_backward)
        self.move_to(Origin(backward=True))

    def origin_of(self, function: Any) -> Origin | None:
        """Return the place of the forward op that made an autograd node."""
        position = bisect.bisect_right(self._sequence_ends, function._sequence_nr())
        return self._places[position] if position < len(self._places) else None

    def _after_custom_backward(self, grad_inputs: Any, grad_outputs: Any) -> tuple[Any, ...]:
        return tuple(tied_to(each, grad_outputs, self.node_of) for each in grad_inputs)

    def _before_backward(self, place: Origin, grads: Any) -> None:
        self.move_to(place)

    def _after_backward(self, grad_inputs: Any, grad_outputs: Any) -> None:
        self.stamp()

    def note_returned(self, path: str, tensors: Iterable[Any]) -> None:
        """Record that the module at `path` returned `tensors`."""
        for tensor in tensors:
            node = self.node_of(tensor)
            if node is not None:
                node.meta.setdefault(RETURNED_BY, []).append((next(self._order), path))

    def node_of(self, tensor: Any) -> fx.Node | None:
        if self._tracer is None or not isinstance(tensor, torch.Tensor):
            return None
        if isinstance(self._tracer, Recorder):
            return self._tracer.node_of(tensor)
        tracked = self._tracer.tensor_tracker.get(unwrap(tensor))
        return None if tracked is None else tracked.proxy.node


def _current_tracer() -> Any:
    """Return the active tracer, or None if there is none.

    There is none during the runs that AOTAutograd and the exported route make only to inspect the model.
    """
    if (proxy_mode := get_proxy_mode()) is not None:
        return proxy_mode.tracer
    mode = _get_current_dispatch_mode()
    return mode if isinstance(mode, Recorder) else None


def unwrap(tensor: Any) -> torch.Tensor:
    """Return the current value of a tensor that functionalization has wrapped, and any other tensor as it is."""
    return tensor.from_functional() if hasattr(tensor, "from_functional") else tensor


def autograd_nodes(outputs: Iterable[torch.Tensor]) -> list[Any]:
    """Return every autograd node that a backward from `outputs` can reach."""
    roots = [output.grad_fn for output in outputs if output.grad_fn is not None]
    return list(reachable(roots, lambda function: (earlier for earlier, _ in function.next_functions)))
