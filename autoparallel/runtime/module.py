"""The module that trains on a mesh."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import nn

from autoparallel.integrations.weights.adapters import merging
from autoparallel.integrations.weights.conversions import is_from
from autoparallel.integrations.weights.pretrained import intercept_save_pretrained, save_pretrained
from autoparallel.plans.report.plan import Plan
from autoparallel.runtime.patches import as_patch, bound_to_module, patched_method, patched_names
from autoparallel.runtime.ranks.blanks import blank_
from autoparallel.runtime.ranks.peers import stable_hash
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.runtime.regions.summary import LAST_PLANS, plan_in_use
from autoparallel.runtime.runner import Runner
from autoparallel.runtime.state.copying import copy_model, dress
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.rebinding import Rebinder
from compat.compile.pieces import Compiler, untraced
from compat.eager.autograd import AttributesAndHooks
from compat.eager.facade import Facade, Patchable, facade_class
from compat.eager.modules import uncompiled
from compat.patching import setting
from compat.python.hooks import has_hooks


class ParallelModule(Facade):
    """A copy of a model with DTensor state, whose call runs a plan. This class is mixed into the model's own."""

    __slots__ = ()
    _runner: Runner

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        runner, state = self._runner, self._runner.state
        other = memo[id(self)] = object.__new__(type(self))
        state.reread()
        clones = {id(e.tensor): e.holding(e.shard.clone()) for e in state.entries}
        model = copy_model(state.model, clones | {key: memo[key] for key in clones.keys() & memo.keys()}, memo)
        for parameter in state.model.parameters():
            dress(memo[id(parameter)], parameter, memo)
        job = replace(runner.job, identity=stable_hash(runner.job.identity, next(runner.copies)))
        other._start(Runner(model, job, runner.captures.for_a_copy), like=self)
        other._patch_like(self, memo)
        other._runner.state.unfilled = set(state.unfilled)
        return other

    def __copy__(self) -> nn.Module:
        other = object.__new__(type(self))._start(self._runner, like=self)
        other._patch_like(self, {id(self): other})
        return other

    def _patch_like(self, other: Facade, memo: dict[int, Any]) -> None:
        self._patches.update({name: Rebinder(memo)(patch) for name, patch in other._patches.items()})

    def _as_patch(self, name: str, function: Callable[..., Any], value: Any) -> Any:
        return as_patch(self, name, function, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A parallel module cannot be pickled. Use save_checkpoint, or save its full_state_dict.")

    def _start(self, runner: Runner, like: Facade | None = None) -> Self:
        self._face(runner.state.model, like)
        object.__setattr__(self, "_runner", runner)
        intercept_save_pretrained(runner.state)
        return self

    def to_empty(self, *, device: Any = None, recurse: bool = True) -> Self:
        """Allocate memory for the shards that are on `meta`. The others keep their values.

        The new memory has no values. Call `init_weights` or load weights next, or the first forward raises.

        Args:
            device: A device of the mesh's type, or None. The shards go to this rank's device either way.
            recurse: Whether to include the parameters and buffers of submodules.

        Returns:
            This module.

        Raises:
            ValueError: If `device` is of another type than the mesh.

        Example:
            >>> module.to_empty(device=mesh.device_type).init_weights()
        """
        self._runner.state.to_empty(device, recurse)
        return self

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Defer the gradient reductions of each backward in a `with` block to the next backward outside it.

        They are deferred only if the memory budget has room for the unreduced gradients. Until they are reduced, a
        `.grad` may be a `Partial` DTensor.

        Returns:
            A context manager, which every rank must enter.

        Example:
            >>> with module.no_sync():
            ...     module(**first).loss.backward()
            >>> module(**second).loss.backward()
        """
        with setting(self._runner.backwards, "wait", True):
            yield

    @Patchable
    def init_weights(self, *args: Any, **kwargs: Any) -> None:
        """Initialise the weights to the values that the model gets on one device. Every rank calls this.

        The first rank runs the model's own `init_weights`, or those of its submodules, and `reset_parameters` for what
        they leave out. That code must start no collective. Only a few parameters are whole at any time.

        Args:
            *args: Positional arguments for the model's `init_weights`.
            **kwargs: Keyword arguments for the model's `init_weights`.

        Raises:
            TypeError: If there are arguments, but no module has an `init_weights` that could take them.
            ValueError: If the model's code ties parameters, changes a shape or a dtype, or adds or removes a parameter,
                a buffer or a submodule.

        Example:
            >>> module.to_empty(device=mesh.device_type)
            >>> module.init_weights()
        """
        self._runner.initialiser.init_weights(args, kwargs)

    @Patchable
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = self._runner.state
        state.reread()
        result = self._behind.load_state_dict(*args, **kwargs)
        state.tie()
        return result

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        state = self._runner.state
        with contextlib.suppress(RuntimeError):  # this may be the conversion that mends it
            state.reread()
        on_meta = [entry for entry in state.entries if entry.tensor.is_meta]
        extras = {entry: AttributesAndHooks(entry.tensor) for entry in state.entries if entry.is_parameter}
        yield
        state.tie()
        for entry, each in extras.items():
            each.put_on(entry.tensor)
        for entry in on_meta:
            blank_(entry.shard)


def _forward(module: ParallelModule, compiler: Compiler | None, /, *args: Any, **kwargs: Any) -> Any:
    runner, model = module._runner, module._runner.state.model
    if not (runner.eager.is_open or torch.compiler.is_compiling()):
        return runner.call(compiler, args, kwargs)
    # Global hooks have run for the module already.
    python = model if has_hooks(model) or type(model).__call__ is not nn.Module.__call__ else model.forward
    return runner.eager.call(model, python, args, kwargs) if runner.eager.is_open else python(*args, **kwargs)


def _generate(module: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model's `generate` as Python, since its lengths grow and its loop looks at values."""
    return module._runner.eager.call(
        module._behind, bound_to_module(module, "generate"), args, kwargs, keeps_weights=True
    )


def _save_pretrained(module: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
    model: Any = module._behind
    return save_pretrained(module._runner.state, types.MethodType(type(model).save_pretrained, model), *args, **kwargs)


def _merged(name: str, module: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of peft's methods that merge or unload adapters. A model that it returns is made parallel too."""
    runner = module._runner
    with merging(runner.state):
        result = getattr(runner.state.model, name)(*args, **kwargs)
    return parallel_module(runner.for_part(result)) if isinstance(result, nn.Module) else result


def _as_method(function: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(own)(lambda self, /, *args, **kwargs: function(self, *args, **kwargs))


@functools.cache
def _class_for(base: Any, patched: tuple[str, ...]) -> Any:
    """Return the parallel subclass of `base`, for a model that has the functions `patched` set on the instance."""
    members: dict[str, Any] = {}
    if isinstance(own := getattr(base, "generate", None), types.FunctionType) or "generate" in patched:
        members["generate"] = Patchable(_as_method(_generate, own or _generate))
    if isinstance(own := getattr(base, "save_pretrained", None), types.FunctionType):
        members["save_pretrained"] = _as_method(_save_pretrained, own)
    for name in (
        ("merge_adapter", "unmerge_adapter", "merge_and_unload", "unload") if is_from("peft", "PeftModel", base) else ()
    ):
        members[name] = Patchable(_as_method(functools.partial(_merged, name), _merged))
    ours = {"forward", "save_pretrained", *members, *vars(ParallelModule), *vars(Facade)}
    members |= {name: patched_method(name) for name in patched if name not in ours}
    return facade_class(ParallelModule, base, untraced(_forward), ("_runner",), **members)


def parallel_module(runner: Runner) -> nn.Module:
    model = runner.state.model
    base: Any = type(model)
    return object.__new__(_class_for(base, patched_names(model)))._start(runner)


def runner_of(module: nn.Module) -> Runner:
    """Return the runner of a parallel module, compiled or not."""
    inner = module if isinstance(module, ParallelModule) else uncompiled(module)
    if not isinstance(inner, ParallelModule):
        raise TypeError(
            f"Expected a module made by parallelize, auto_parallel or apply_placement, not a {type(module).__name__}."
        )
    return inner._runner


def current_state(module: nn.Module) -> State:
    """Return the up-to-date parameters and buffers of a parallel model. Every rank calls this."""
    runtime = in_place_of(module)
    state = (runtime or runner_of(module)).state
    state.refresh()
    if runtime is None:
        return state
    runtime.buffers.level(runtime.team)  # as the next call would
    return state if uncompiled(module) is runtime.model else state.of_part(uncompiled(module))


def eager(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Run a parallel model's own Python in a `with` block, in place of its planned graphs.

    Each rank computes on its own inputs, and the weights are gathered as they are read. Every rank enters the block.

    Args:
        module: What `parallelize`, `auto_parallel` or `apply_placement` returned.

    Returns:
        A context manager.

    Raises:
        TypeError: If `module` is not a parallel module.

    Example:
        >>> with autoparallel.eager(module), torch.no_grad():
        ...     logits = module(prompt)
    """
    runtime = in_place_of(module)
    return setting(runtime, "is_eager", True) if runtime else runner_of(module).eager.block()


def plan_of(model: nn.Module) -> Plan:
    """Return the plan that a parallel model runs. It can be passed back as `plan=`.

    Args:
        model: What `parallelize` or `auto_parallel` returned, or a model that one of our trainers has run. A model
            that `parallelize` got no sample for is planned at its first call.

    Returns:
        The plan. If parts of the model run as Python, `python` says why, and `regions` has the plans of the others.

    Raises:
        TypeError: If `model` is none of those.

    Example:
        >>> print(autoparallel.plan_of(model))
    """
    runtime = in_place_of(model)
    if runtime:
        return plan_in_use(runtime)
    return LAST_PLANS[model] if model in LAST_PLANS else runner_of(model).job.plan
