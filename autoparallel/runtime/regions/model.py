"""The runtime of a model that is parallelized in place: it sends each call to a region, or runs it as Python."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel.integrations.quantized.layers import unpack_layers
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.eager import cast
from autoparallel.runtime.python.calls import Calls
from autoparallel.runtime.python.recompute import recomputed
from autoparallel.runtime.python.units import blocks_of, nbytes_of
from autoparallel.runtime.ranks.job import Team
from autoparallel.runtime.ranks.peers import Purpose, stable_hash
from autoparallel.runtime.regions.apart import Apart
from autoparallel.runtime.regions.buffers import Buffers
from autoparallel.runtime.regions.draws import Draws
from autoparallel.runtime.regions.layout import axis_names
from autoparallel.runtime.regions.memory import Room
from autoparallel.runtime.regions.methods import ATTRIBUTE, install_methods, remove_methods, without_methods
from autoparallel.runtime.regions.region import NOT_RUN, Region
from autoparallel.runtime.regions.storage import make_whole
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.initialise import Initialiser
from compat.compile.pieces import INDUCTOR, Compiler
from compat.eager.autograd import in_backward, in_checkpoint
from compat.eager.modules import intercept, interceptor_of, stop_intercepting, uncompiled
from compat.eager.pending import Pending, fetched
from compat.patching import setting
from compat.trees import map_tensors, tensors_in

_KEPT_STRUCTURES = 4  # a loop may freeze and unfreeze parts in every step, as a GAN's does
_SMALLEST_REGION = 0.1  # as a fraction of the weights. A smaller part would gain less than its capture costs.


@dataclasses.dataclass(frozen=True)
class Options:
    budget_nbytes: int
    is_fullgraph: bool = False
    plan: Plan | None = None  # the plan to start from
    is_sampled: bool = False  # whether that plan was made for a sample, and not given


class InPlace(Calls):
    """The runtime of one model that `parallelize` has sharded.

    Every rank makes the same outermost calls. Inside one, each rank takes its own path with its own batch.
    """

    def __init__(self, model: nn.Module, team: Team, options: Options, former: Sequence[Tensor] = ()) -> None:
        """Set up the runtime, which does nothing until `start`.

        `former` keeps the parameters from before sharding alive, since some moving averages hold those only weakly.
        """
        self.model, self.options, self._former, self.apart = model, options, former, Apart(self)
        self._team, self._copies, self._has_started = team, itertools.count(), False

    def start(self) -> InPlace:
        """Take over the model's calls. A deep copy does so on first use, when its model has been fully copied."""
        if self._has_started:
            return self
        model, team, self._has_started = self.model, self._team, True
        super().__init__(State(model, team), team)
        self.initialiser = Initialiser(self.state, team.rank, team.peers)
        self.is_fullgraph, self.frees_weights = self.options.is_fullgraph, team.settings.reshard_after_forward
        self.axis_names = team.mesh.mesh_dim_names or axis_names(tuple(team.mesh.shape))
        self.room = Room(model, team.settings, self.options.budget_nbytes, self.activations)
        self.regions: dict[nn.Module, Region] = {}
        self._known: dict[Any, Region] = {}  # also those of earlier structures, the latest last
        self.is_eager = self.skips_sync = self.has_leaf_input = self.repeats_draws = False
        self._draws = Draws(self.state.device)
        self.compiler: Compiler | None = INDUCTOR if team.settings.compile else None
        self._sends_buffers = self.broadcasts_buffers = True
        self.given_up: list[tuple[Region, bool]] = []  # the latest call's new fallbacks, each with its grad mode
        vars(model)[ATTRIBUTE] = self
        self._survey()
        if (plan := self.options.plan) and plan.per_rank:
            plans = plan.regions if plan.is_in_parts else {"": plan}
            for region in (region for region in self.regions.values() if region.path in plans):
                region.planning[True].take(Plan(**vars(plans[region.path])), self.options.is_sampled)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> InPlace:
        team = dataclasses.replace(self._team, identity=stable_hash(self._team.identity, next(self._copies)))
        other = memo[id(self)] = InPlace(self.model, team, self.options)
        other.model = copy.deepcopy(self.model, memo)
        for module in self.model.modules():  # torch leaves their calls out of a copy
            intercept(copy.deepcopy(module, memo), other.call)
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A parallelized model cannot be pickled. Use save_checkpoint, or save its full_state_dict.")

    def stop(self, device: torch.device) -> dict[int, Tensor]:
        """Make the model plain again, whole on `device`, and return the new parameters by the old ones' ids."""
        self.state.refresh()
        self.buffers.level(self.team)
        with torch.no_grad(), torch.inference_mode(False):
            replaced = make_whole(self.state, self._former, device)
        remove_methods(self.model)
        for module in self.model.modules():
            stop_intercepting(module)
        with torch.inference_mode(False):
            unpack_layers(self.model)
        self.room.close()
        return replaced

    def _look(self) -> list[Any]:
        modules = list(self.model.modules())
        return [
            *modules,
            *map(interceptor_of, modules),
            *((id(x), x.requires_grad, x.dtype) for module in modules for x in module.parameters(recurse=False)),
        ]

    def _survey(self) -> None:
        """Read the model's current structure: intercept its modules' calls, and find its blocks and regions."""
        model = self.model
        self.follow()
        self.state.reread()
        for module in model.modules():
            intercept(module, self.call)
        install_methods(model, self)
        self._structure = self._look()
        self._paths = {module: path for path, module in model.named_modules()}
        self._blocks, self.buffers = set(blocks_of(model)), Buffers(model)
        parameters = list(model.parameters())
        self.room.count(parameters, self.gatherer.transient_nbytes)
        self.regions, total = {}, nbytes_of(parameters)
        for number, (module, path) in enumerate(self._paths.items(), 1):
            if module is model or _is_worth_planning(module, total):
                weights = tuple(
                    (name, x.shape, x.dtype, x.requires_grad, type(x)) for name, x in module.named_parameters()
                )
                key = module, path, number, weights
                region = self._known.pop(key) if key in self._known else Region(self, path, module, number)
                self.regions[module] = self._known[key] = region
        for key in list(self._known)[: -_KEPT_STRUCTURES * len(self.regions)]:
            del self._known[key]

    def say(self, message: str) -> None:
        """Tell the user what the first calls are waiting for."""
        if self.team.peers.is_first:
            print(f"autoparallel: {message}", file=sys.stderr, flush=True)

    def budget_of(self, region: Region) -> int:
        parameters = list(region.module.parameters())
        later = [each for each in self.regions.values() if each.point.number > region.point.number and each.plans]
        share = sum(nbytes_of(each.module.parameters()) for each in later) / max(nbytes_of(self.model.parameters()), 1)
        return self.room.for_region(parameters, region.module is self.model, min(share, 0.9))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Make reading a parameter give its DTensor in this block, as a region needs."""
        was_intercepting = self.tables.is_intercepting
        self.tables.intercept(False)
        try:
            yield
        finally:
            self.tables.intercept(was_intercepting)

    @contextlib.contextmanager
    def in_python(self) -> Iterator[None]:
        """Make reading a parameter give its whole value in this block, as a region's hooks need."""
        was_intercepting = self.tables.is_intercepting
        self.tables.intercept(True)
        try:
            with setting(self, "depth", self.depth + 1), setting(self, "is_eager", True):
                yield
        finally:
            self.tables.intercept(was_intercepting)

    def call(
        self,
        part: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        compiler: Compiler | None = None,
        method: str = "",
        loops: bool = False,
    ) -> Any:
        """Make a call of the model or of a submodule, or of a `method` of it, which runs as Python.

        A method that `loops` calls the model often with other sizes, so it plans nothing and keeps what it gathers.
        """
        if (inner := uncompiled(part)) is not part and not method:  # Dynamo cannot trace the gathering of weights
            return inner(*args, **kwargs)
        if self._has_started and self.depth:
            return self._inner(part, function, args, kwargs, compiler) if not method else function(*args, **kwargs)
        self.start()
        if part is not self.model and next(part.parameters(), None) is None:
            return function(*args, **kwargs)
        if self.gatherer.server.is_backward and in_backward():  # a checkpoint repeats a part of an earlier call
            with self.outermost(1.0):
                return self.run(function, *self.cast_inputs(args, kwargs))
        args, kwargs = _read(args, kwargs)
        args, kwargs = on_device(args, kwargs, self.state.device)
        inputs = [x for x in tensors_in((args, kwargs)) if x.requires_grad and torch.is_grad_enabled()]
        what = f"a call of {self._paths.get(part) or type(part).__name__}{'.' * bool(method)}{method}"
        self.gatherer.room = self.room.free_nbytes // 2 if loops else 0
        if not self.apart.is_together(what):
            with self.opened(None), self.outermost(1.0), setting(self, "is_eager", True):
                return self._cast_output(part, self.run(function, *self.cast_inputs(args, kwargs)))
        if self._agree(part, what, inputs) and not inputs:
            inputs = [torch.empty(0, device=self.state.device, requires_grad=True)]
        self.gatherer.room = self.room.free_nbytes // 2 if loops else 0
        with (
            self._retrying(),
            self.opened(what),
            self.outermost(1.0, inputs),
            self._draws.noting(),
            setting(self, "is_eager", self.is_eager or loops),
        ):
            if not method and (result := self._planned(part, args, kwargs, compiler)) is not NOT_RUN:
                return result
            self.room.note_part()
            result = self.run(function, *self.cast_inputs(args, kwargs))
            self.room.note_python(torch.is_grad_enabled())
        return self._cast_output(part, result)

    def _cast_output(self, part: nn.Module, result: Any) -> Any:
        dtype = self.team.settings.output_dtype
        return map_tensors(functools.partial(cast, dtype=dtype), result) if dtype and part is self.model else result

    @contextlib.contextmanager
    def _retrying(self) -> Iterator[None]:
        """Undo the regions' fallbacks to Python in this block if it raises, since the call itself was then at fault."""
        try:
            yield
        except Exception:
            for region, grad in self.given_up:
                del region.reasons[grad]
            raise

    def _end(self) -> None:
        super()._end()
        self.room.has_stepped = True

    def cast_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        settings = self.team.settings
        if not (settings.param_dtype and settings.cast_inputs):
            return args, kwargs
        return map_tensors(functools.partial(cast, dtype=settings.param_dtype), (tuple(args), dict(kwargs)))

    def _agree(self, part: nn.Module, what: str, inputs: Sequence[Tensor]) -> bool:
        """Check that all ranks start the same call of the same model, and return whether an input needs a gradient."""
        state, peers, trains = self.state, self.team.peers, torch.is_grad_enabled()
        with peers.propagate_errors():
            has_changed = self._look() != self._structure or part not in self._paths
        peers.call, self.given_up = what, []
        doing = f"makes {what} {'with' if trains else 'without'} gradients"
        sends = self.broadcasts_buffers and self._sends_buffers and self.buffers.have_changed()
        own, unfilled = stable_hash(self.team.identity, doing), bool(state.unfilled)
        numbers = [own, -own, has_changed, sends, unfilled, bool(inputs), any(x.is_leaf for x in inputs)]
        highest, lowest, *flags = peers.agree([*numbers, trains and self._draws.repeats()], Purpose.CALL)
        has_changed, sends, unfilled, needs_gradient, self.has_leaf_input, self.repeats_draws = map(bool, flags)
        if highest != -lowest:
            raise peers.out_of_step(f"{doing}, on {type(self.model).__name__} number {self.team.identity % 1000}")
        if sends:
            self.buffers.level(self.team)
        if has_changed:
            state.refresh()
            self._survey()
            self.follow(part)
            wants = {name: each.requires_grad for name, each in self.model.named_parameters()}
            peers.require_same({f"requires_grad of {name}": flag for name, flag in wants.items()}, "models")
        if unfilled:
            state.reread()
            state.require_memory()
            with without_methods(self.model):
                self.initialiser.complete()
        self._sends_buffers = trains and not self.skips_sync
        self.room.accumulates |= trains and any(each.grad is not None for each in part.parameters())
        return needs_gradient

    def _planned(self, part: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], compiler: Any) -> Any:
        region = self.regions.get(part)
        if region is None or self.is_eager or self.gatherer.server.is_backward or in_checkpoint():
            return NOT_RUN
        if self.gatherer.has_written(part):
            return NOT_RUN
        return region.call(compiler or self.compiler, args, kwargs)

    def _inner(
        self,
        part: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        compiler: Any,
    ) -> Any:
        if part in self.regions and (result := self._planned(part, args, kwargs, compiler)) is not NOT_RUN:
            self.room.note_part()
            return result
        if part not in self._blocks:
            return function(*args, **kwargs)
        args, kwargs = self.cast_inputs(args, kwargs)
        mode = self.team.settings.recompute
        if not torch.is_grad_enabled() or mode == "none" or in_backward() or in_checkpoint():
            return function(*args, **kwargs)
        if mode == "full" or not self.room.can_keep(part, (args, kwargs)):
            result = recomputed(part, functools.partial(self.again, function), args, kwargs)
        else:
            before, result = self.activations.nbytes, function(*args, **kwargs)
            self.room.note_block(part, (args, kwargs), self.activations.nbytes - before)
        self.room.note_part()
        return result

    def again(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` as Python on gathered weights, also when a backward is repeating it."""
        if self.depth:
            return function(*args, **kwargs)
        with self.outermost(1.0):
            return self.run(function, args, kwargs)


def _read(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Replace the stand-ins for another call's outputs among the arguments with those outputs."""
    if not any(isinstance(tensor, Pending) for tensor in tensors_in((args, kwargs))):
        return args, kwargs
    return map_tensors(fetched, (tuple(args), dict(kwargs)))


def on_device(args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Any:
    """Move a batch that is wholly on the CPU to `device`. If the caller has placed any of it, the rest stays too."""
    if device.type == "cpu" or not all(tensor.is_cpu for tensor in tensors_in((args, kwargs))):
        return args, kwargs
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), (tuple(args), dict(kwargs)))


def _is_worth_planning(module: nn.Module, total_nbytes: int) -> bool:
    layers = sum(next(each.parameters(recurse=False), None) is not None for each in module.modules())
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return layers > 1 and not is_list and nbytes_of(module.parameters()) >= _SMALLEST_REGION * total_nbytes


def in_place_of(module: nn.Module) -> InPlace | None:
    """Return the runtime of a model that `parallelize` was given, or of a submodule of one, compiled or not."""
    through: Any = interceptor_of(uncompiled(module)) if isinstance(module, nn.Module) else None
    return through.__self__.start() if through else None
