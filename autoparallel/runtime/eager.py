"""Run the model's own Python on each rank, with each submodule's weights gathered as it is called."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.lower.seeding import default_generators
from autoparallel.ranks.job import EQUAL, SUM, Job
from autoparallel.runtime.gathering import Gatherer
from autoparallel.state.entries import State
from autoparallel.state.initialise import Initialiser
from compat.dtensor import FromWhole, ToWhole
from compat.eager.autograd import Trappings, in_backward
from compat.eager.modules import intercept_parts, lending
from compat.frames import is_user_file
from compat.python.guards import checksum
from compat.python.hooks import versions
from compat.python.redirection import redirected
from compat.trees import map_tensors, tensors_in


class Eager:
    def __init__(self, state: State, initialiser: Initialiser, job: Job) -> None:
        self._state, self._initialiser, self._job = state, initialiser, job
        self._gatherer: Gatherer | None = None
        self._calls: list[dict[tuple[int, bool], tuple[Tensor, list[int]]]] = []  # what each running call has gathered
        self._weight = 1.0  # of this rank's gradients, in the running call or the last one
        self._scopes: set[int] = set()
        self.find_parts()

    @property
    def is_open(self) -> bool:
        return self._gatherer is not None

    def find_parts(self) -> None:
        intercept_parts(self._state.model, self.call)

    @contextlib.contextmanager
    def opened(self, part: nn.Module | None = None, is_ready: bool = False) -> Iterator[None]:
        """Every rank enters, and leaves once all have. `part` may have been taken out of the model."""
        if self.is_open:
            yield
            return
        state = self._state
        if not is_ready:
            state.refresh()
            state.require_memory()
            if state.unfilled:
                self._initialiser.complete()
            self.find_parts()
        modules = list(dict.fromkeys([*state.model.modules(), *(() if part is None else part.modules())]))
        self._scopes = {id(vars(module)) for module in modules}
        self._gatherer = gatherer = Gatherer(modules, self._job)
        try:
            with self._job.peers.telling(), lending(modules, self._lend):
                yield
            gatherer.finish()
        except BaseException:
            gatherer.restore_buffers()
            raise
        finally:
            self._gatherer = None

    @contextlib.contextmanager
    def for_hooks(self) -> Iterator[None]:
        """They get whole tensors."""
        self._weight = 1 / self._job.mesh.size()
        with self._calling():
            yield

    def call(
        self, part: nn.Module, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Local tensors are this rank's own rows. DTensors are gathered, and every rank computes all."""
        if self._calls:
            with self._calling():
                return function(*args, **kwargs)
        if part is not self._state.model and next(part.parameters(), next(part.buffers(), None)) is None:
            return function(*args, **kwargs)
        job, settings = self._job, self._job.settings
        is_global = any(isinstance(tensor, DTensor) for tensor in tensors_in((args, kwargs)))
        with self.opened(part), self._calling(), self._drawing_alike() if is_global else contextlib.nullcontext():
            if not in_backward():  # a checkpoint repeats a part of the last call
                self._weight = 1 / job.mesh.size() if is_global else self._local_weight(_rows(part, args, kwargs))
            if is_global or settings.param_dtype:
                args, kwargs = map_tensors(self._taken, (tuple(args), dict(kwargs)))
            result = function(*args, **kwargs)
        if settings.output_dtype and part is self._state.model:
            result = map_tensors(lambda tensor: _cast(tensor, settings.output_dtype), result)
        if is_global:
            result = map_tensors(lambda tensor: FromWhole.apply(tensor, job.whole(tensor.shape).layout, None), result)
        return result

    def _local_weight(self, rows: int | None) -> float:
        """Return this rank's weight in the gradients of a call on local tensors. Every rank calls this."""
        job = self._job
        if job.local_loss == SUM:  # the ranks that hold the same rows count as one
            codes = zip(*(each.placements for each in job.plan.inputs.values()), strict=True)
            split = [ranks for ranks, each in zip(job.mesh.shape, codes, strict=False) if set(each) != {"R"}]
            return math.prod(split) / job.mesh.size()
        if job.local_loss == EQUAL or rows is None:
            return 1 / job.mesh.size()
        assert self._gatherer is not None
        return rows / max(self._gatherer.total(rows), 1)

    def _taken(self, tensor: Tensor) -> Tensor:
        settings = self._job.settings
        tensor = ToWhole.apply(tensor, None) if isinstance(tensor, DTensor) else tensor
        return _cast(tensor, settings.param_dtype) if settings.cast_inputs and not in_backward() else tensor

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._calls.append({})
        try:
            with redirected(self._state.model) if len(self._calls) == 1 else contextlib.nullcontext():
                yield
        finally:
            gathered = self._calls.pop()
        if any(versions([whole]) != before for whole, before in gathered.values()):
            raise RuntimeError("The model's code changes a parameter in place, but it has only a gathered copy.")

    @contextlib.contextmanager
    def _drawing_alike(self) -> Iterator[None]:
        peers, generators = self._job.peers, default_generators(self._job.rank.device)
        with contextlib.ExitStack() as stack:
            if not peers.are_alike([checksum(generator.get_state()) for generator in generators]):
                (seed,) = peers.agree([int(torch.randint(1 << 62, (), device="cpu"))])
                for generator in generators:
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
            yield

    def _lend(self, tensor: Any, reader: FrameType) -> Any:
        """Outside a call, only the model's own methods get whole tensors. The training loop keeps its DTensors."""
        if tensor is None or self._gatherer is None or not (self._calls or self._is_method(reader)):
            return tensor
        if not self._gatherer.is_parameter(tensor):
            return self._gatherer.buffer(tensor)
        key = (id(tensor), torch.is_grad_enabled())
        if found := next((each[key] for each in self._calls if key in each), None):
            return found[0]
        weight = self._weight if self._calls else self._local_weight(None)
        whole = _cast(self._gatherer.parameter(tensor, weight), self._job.settings.param_dtype)
        vars(whole).update(Trappings(tensor).attributes)
        if tensor.is_leaf and tensor.dtype == whole.dtype:
            whole.grad = tensor.grad
        if self._calls:
            self._calls[-1][key] = whole, versions([whole])
        return whole

    def _is_method(self, frame: FrameType) -> bool:
        owner = frame.f_locals.get("self") if is_user_file(frame.f_code.co_filename) else None
        return isinstance(owner, nn.Module) and id(vars(owner)) in self._scopes


def _rows(part: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """Return the number of rows in a call's first tensor, or None if the call gives no parameter a gradient."""
    if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in part.parameters())):
        return None
    return next((len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim), None)


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
