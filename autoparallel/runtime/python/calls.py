"""The calls of a model and of its submodules, inside which reading a parameter gives its whole value."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel.runtime.python.gatherer import Boundary, Gatherer, Pass, Tie
from autoparallel.runtime.python.parameter_hooks import ParameterHooks
from autoparallel.runtime.python.saved import Activations, saving
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.python.units import units_of
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.state.entries import State
from compat.eager.autograd import after_backward, in_backward, in_checkpoint
from compat.eager.modules import Tables
from compat.patching import setting
from compat.trees import map_tensors, tensors_in


class Calls:
    """Runs one model's Python on sharded weights.

    Every rank opens a call, and leaves it once all have finished. In between, the ranks may run different code.

    Subclasses say what happens as it opens, and what each rank's gradients weigh.
    """

    frees_weights = True  # whether backward gathers them again

    def __init__(self, state: State, team: Team) -> None:
        self.state, self.team = state, team
        self.is_open, self.depth = False, 0
        self.tables, self.activations = Tables(self._read), Activations()
        self.anchors: list[Tensor] = []  # what a backward from the running call's outputs must reach
        self.during: Pass | None = None
        self.token: Tensor | None = None
        self._parameter_ids: list[int] = []
        self.hooks = ParameterHooks(team)
        self.gatherer = Gatherer(team, (), self.hooks)

    def follow(self, extra: nn.Module | None = None) -> None:
        """Track the parameters that the model has now, and those of `extra`, a submodule that was taken out of it."""
        model = self.state.model
        root = model if extra is None or extra in model.modules() else nn.ModuleList([model, extra])
        if self.tables.install(root):
            self.state.reread()
        parameters = list(root.parameters())
        if self._parameter_ids != list(map(id, parameters)):
            shardings = {id(each): self.state.sharding_of(each) for each in parameters}
            self._parameter_ids = list(map(id, parameters))
            self.gatherer = Gatherer(self.team, units_of(root, shardings), self.hooks)
            self.hooks.follow(root)

    @contextlib.contextmanager
    def opened(self, what: str | None) -> Iterator[None]:
        """Open a call for the length of the block, and wait for the other ranks at its end.

        `what` names the call, for the error that ranks in different calls get. If it is None, this rank calls alone.
        """
        server, peers = self.gatherer.server, self.team.peers
        if what and not in_backward():
            server.abandon()
            self.hooks.begin_call()
        self.is_open = True
        try:
            with peers.propagate_errors():
                yield
            self.gatherer.end_call(Point(f"the end of {what}") if what else None)
        finally:
            self.is_open = False
            self.gatherer.release_all(is_checked=False)
            self.tables.intercept(server.is_backward)

    @contextlib.contextmanager
    def outermost(self, weight: float, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
        """Give a call its own pass through autograd. `inputs` are those that need a gradient on any rank."""
        if self.gatherer.server.is_backward:  # a checkpoint repeats a part of an earlier call
            during = Pass(self.gatherer, self.during.weight if self.during else weight, self._begin, self._end)
            with setting(self, "during", during), setting(self, "token", during.token(is_detached=True)):
                yield
            return
        self.during = during = Pass(self.gatherer, weight, self._begin, self._end)
        try:
            with torch.enable_grad() if not torch.is_inference_mode_enabled() else contextlib.nullcontext():
                self.anchors = [Boundary.apply(during, *inputs)] if inputs else []
                self.token = during.token()
            self.anchors.append(self.token)
            yield
            self.gatherer.keep_last(during)
        finally:
            self.token, self.anchors = None, []
            self.gatherer.release_all()

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call `function` with whole weights, inside an `outermost` block or inside another such call."""
        if self.depth:
            return function(*args, **kwargs)
        during, is_repeated = self.during, self.gatherer.server.is_backward
        assert during is not None
        # A checkpoint around the call saves nothing, and must see the same tensors when it runs the call again.
        hooks = (
            contextlib.nullcontext()
            if is_repeated or in_checkpoint()
            else saving(during, self.frees_weights, self.activations)
        )
        self.tables.intercept(True)
        with hooks, setting(self, "depth", 1):
            result = function(*args, **kwargs)
        anchors = [anchor for anchor in self.anchors if anchor.requires_grad]
        if is_repeated or not anchors or not any(tensor.requires_grad for tensor in tensors_in(result)):
            return result
        tied: dict[int, Tensor] = {}

        def tie(output: Tensor) -> Tensor:
            if output.grad_fn is not None and id(output) not in tied:
                tied[id(output)] = Tie.apply(during, output, *anchors)
            return tied.get(id(output), output)

        return map_tensors(tie, result)

    def _begin(self) -> None:
        """Switch to backward mode, unless it is the model's own forward that is differentiating something."""
        server = self.gatherer.server
        if not (self.depth or server.is_backward):
            server.is_backward = True
            self.hooks.refresh()
            self.tables.intercept(True)
            after_backward(self._end)

    def _end(self) -> None:
        if not self.depth:
            self.gatherer.server.is_backward = False
            self.gatherer.release_all(is_checked=False)
            self.tables.intercept(self.is_open)

    def _read(self, tensor: Any, reader: FrameType) -> Any:
        """Return what reading a parameter or a buffer as an attribute gives."""
        if self.depth or (self.gatherer.server.is_backward and in_backward() and self.is_model_code(reader)):
            return self.gathered(tensor)
        return tensor

    def is_model_code(self, frame: FrameType) -> bool:
        return in_checkpoint()

    def gathered(self, tensor: Any) -> Any:
        place = self.gatherer.places.get(id(tensor))
        if place is None:
            return tensor
        if not torch.is_grad_enabled() or self.during is None:
            return self.gatherer.read(place, None, None)
        token = self.token if self.token is not None else self.during.token(is_detached=True)
        return self.gatherer.read(place, self.during, token)
