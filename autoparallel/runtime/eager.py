"""Run the Python of a module from `auto_parallel`, on each rank's own rows or on the whole batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.runtime.python.calls import Calls
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.ranks.job import EQUAL, SUM, Job
from autoparallel.runtime.replicated_buffers import ReplicatedBuffers
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.initialise import Initialiser
from autoparallel.schedule.lower.seeding import default_generators, draw_seed
from compat.dtensor import FromWhole, ToWhole
from compat.eager.autograd import in_backward
from compat.eager.modules import intercept_parts
from compat.patching import setting
from compat.python.code import is_user_file
from compat.python.guards import checksum
from compat.python.redirection import redirected
from compat.trees import map_tensors, tensors_in


class Eager(Calls):
    def __init__(self, state: State, initialiser: Initialiser, job: Job) -> None:
        super().__init__(state, job)
        self._initialiser, self._job = initialiser, job
        self._replicated: ReplicatedBuffers | None = None
        self._scopes: set[int] = set()
        self.find_parts()

    def find_parts(self) -> None:
        intercept_parts(self.state.model, self.call)
        if self.tables.install(self.state.model):
            self.state.reread()

    @contextlib.contextmanager
    def block(self, part: nn.Module | None = None, is_ready: bool = False) -> Iterator[None]:
        """Run the block with the model's Python enabled. Every rank enters it, and leaves once all have finished.

        `part` is the submodule that is called, which may have been taken out of the model.
        """
        if self.is_open or self.gatherer.server.is_backward:
            yield
            return
        state = self.state
        if not is_ready:
            state.refresh()
            state.require_memory()
            if state.unfilled:
                self._initialiser.complete()
            self.find_parts()
        self.follow(part)
        modules = list(dict.fromkeys([*state.model.modules(), *(() if part is None else part.modules())]))
        self._scopes, buffers = {id(vars(module)) for module in modules}, ReplicatedBuffers(modules)
        try:
            with (
                setting(self, "_replicated", buffers),
                self.opened("a call of the model's Python"),
                redirected(state.model),
            ):
                self.tables.intercept(True)
                yield
            buffers.require_alike(self._job.peers)
        except BaseException:
            buffers.restore()
            raise

    @contextlib.contextmanager
    def for_hooks(self) -> Iterator[None]:
        """Run hooks that need real values in this block. They get whole tensors, which are the same on every rank."""
        with self.outermost(1.0), setting(self, "depth", 1):
            yield

    def call(
        self,
        part: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        keeps_weights: bool = False,
    ) -> Any:
        """Call `function`, which belongs to the module `part`, as Python on gathered weights.

        Local tensors are this rank's own rows. DTensors are gathered, and every rank then computes the whole batch.

        With `keeps_weights`, each weight is gathered once for the whole call, as far as the budget allows.
        """
        is_bare = part is not self.state.model and next(part.parameters(), next(part.buffers(), None)) is None
        if self.depth or is_bare:
            return function(*args, **kwargs)
        job, settings, is_alone = self._job, self._job.settings, not self.is_open
        is_global = any(isinstance(tensor, DTensor) for tensor in tensors_in((args, kwargs)))
        with self.block(part), self._drawing_alike() if is_global else contextlib.nullcontext():
            # Between the calls of one block the weights may change, which would outdate a prefetched unit.
            self.gatherer.server.prefetches = is_alone
            self.gatherer.room = self._room() if keeps_weights else 0
            if is_global or settings.param_dtype:
                args, kwargs = map_tensors(self._taken, (tuple(args), dict(kwargs)))
            trains = torch.is_grad_enabled() and not self.gatherer.server.is_backward
            weight = 1.0 if is_global else self._weight(_rows(part, args, kwargs) if trains else None)
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad and trains]
            with self.outermost(weight, inputs):
                result = self.run(function, args, kwargs)
        if settings.output_dtype and part is self.state.model:
            result = map_tensors(lambda tensor: cast(tensor, settings.output_dtype), result)
        if is_global:
            result = map_tensors(lambda tensor: FromWhole.apply(tensor, job.whole(tensor.shape).layout, None), result)
        return result

    def _room(self) -> int:
        """Return how many bytes of gathered weights a call may keep."""
        plan = self._job.plan
        kinds = plan.details.get("peak_nbytes", {})
        return (plan.memory_budget - sum(kinds.get(kind, 0) for kind in ("parameters", "gradients", "optimizer"))) // 2

    def _weight(self, rows: int | None) -> float:
        """Return what this rank's gradients are multiplied by, before they are averaged. Every rank calls this."""
        job = self._job
        if job.local_loss == SUM:  # the ranks that hold the same rows count as one
            codes = zip(*(each.placements for each in job.plan.inputs.values()), strict=True)
            return math.prod(ranks for ranks, each in zip(job.mesh.shape, codes, strict=False) if set(each) != {"R"})
        if job.local_loss == EQUAL or rows is None:
            return 1.0
        self.gatherer.server.wait(Point("a call that computes gradients"))
        return rows * job.mesh.size() / max(sum(each["rows"][0] for each in job.peers.shapes({"rows": (rows,)})), 1)

    def _taken(self, tensor: Tensor) -> Tensor:
        settings = self._job.settings
        tensor = ToWhole.apply(tensor, None) if isinstance(tensor, DTensor) else tensor
        return cast(tensor, settings.param_dtype) if settings.cast_inputs and not in_backward() else tensor

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        peers, generators = self._job.peers, default_generators(self._job.rank.device)
        with contextlib.ExitStack() as stack:
            if not peers.are_alike([checksum(generator.get_state()) for generator in generators]):
                (seed,) = peers.agree([draw_seed()])
                for generator in generators:
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
            yield

    def _read(self, tensor: Any, reader: FrameType) -> Any:
        """Return what reading a parameter or a buffer as an attribute gives.

        Outside a call, only the model's own methods get whole tensors. The training loop keeps its DTensors.
        """
        if self.is_open and not self.depth and not in_backward() and self._is_method(reader):
            with self.outermost(self._weight(None)):
                return self.gathered(tensor)
        return super()._read(tensor, reader)

    def gathered(self, tensor: Any) -> Any:
        if tensor is None or id(tensor) in self.gatherer.places:
            return super().gathered(tensor)
        if isinstance(tensor, nn.Parameter):
            raise RuntimeError("A parameter was added while the model's Python runs. Add it before.")
        return (
            self._replicated.replica(tensor)
            if self._replicated
            else tensor.to_local()
            if isinstance(tensor, DTensor)
            else tensor
        )

    def _is_method(self, frame: FrameType) -> bool:
        owner = frame.f_locals.get("self") if is_user_file(frame.f_code.co_filename) else None
        return isinstance(owner, nn.Module) and id(vars(owner)) in self._scopes


def _rows(part: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """Return the number of rows in a call's first tensor, or None if the call gives no parameter a gradient."""
    if not any(parameter.requires_grad for parameter in part.parameters()):
        return None
    return next((len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim), None)


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
