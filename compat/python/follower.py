"""Follow one traced run of a model through Python, and work out what a later call must check and repeat."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import random
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from compat.capture.front.constants import Constants
from compat.capture.sizes import SYMBOLIC
from compat.errors import UnsupportedError
from compat.python import guards as g
from compat.python.calls import function_modes
from compat.python.effects import Computed, Effect, Live
from compat.python.guards import Guards, Read, SameValues, closure
from compat.python.holders import Change, Container, Holder, Namespace, Watched, get, put, set_state
from compat.python.hooks import HookCall, find_hooks, probe, read_of_new_hook
from compat.python.paths import is_atom
from compat.python.raising import Failure
from compat.python.randomness import Draws
from compat.python.reader import Actor, Reader
from compat.trees import flatten, same

_PLAIN = (Tensor, nn.Parameter)


class _Write(NamedTuple):
    actor: Actor
    holder: Holder
    change: Change
    is_checkpointed: bool = False

    @property
    def place(self) -> Read | None:
        """The read of the value that this write changes, if any. It may have been read only after the write."""
        if isinstance(self.holder, Namespace):
            return self.holder.reads.get(self.change.arguments[0])
        return self.change.place


class _Repeated(NamedTuple):
    """A call that each step repeats: one of our functions, followed by its arguments."""

    call: tuple[Any, ...]


class Aftermath:
    """The effects of forward or of backward, and the tensors that they need from the graph."""

    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self.tensors: list[Tensor] = []  # only until the capture ends
        self.indices: list[int] = []
        self.whole: set[int] = set()  # the indices of the tensors that every rank needs unsharded
        self.checks: dict[int, Failure] = {}  # by the index of a flag, what to raise if it is set, in the model's order


@dataclasses.dataclass(frozen=True, eq=False)
class Python:
    """The guards and effects of the Python code around a graph.

    The guards return the parameters and buffers first, in the graph's order.
    """

    guarded: Collection[Read]
    wanted: Sequence[Read]
    constants: dict[str, int]  # for each constant that the model holds, its position among the guards' values
    forward: Aftermath
    backward: Aftermath
    read_in_backward: list[tuple[int, Read]]  # a namespace's position, and a plain value in it
    steady: bool  # whether the guards still hold after the effects
    containers: frozenset[str]  # the names of the containers that were written, and could be watched
    calls: int  # a digest of the torch functions that the model called
    frozen: Sequence[str]  # without replays: what forward does that makes its next call differ
    asked_of_inputs: Sequence[tuple[int, str]]  # each input leaf with an attribute that forward asks it for

    def guards(self, evaluated: Mapping[str, Tensor]) -> Guards:
        """Return the guards that a later call must pass.

        `evaluated` holds the constants whose values, and not only shapes, the graph depends on.
        """
        reads = {name: self.wanted[self.constants[name]] for name in evaluated.keys() & self.constants.keys()}
        return Guards([*self.guarded, *(_by_value(read, evaluated[name]) for name, read in reads.items())], self.wanted)

    def values(self) -> Guards:
        """Return guards that only fetch the wanted values, for the captured call itself, which needs no check."""
        return Guards((), self.wanted)


def _by_value(read: Read, tensor: Tensor) -> Read:
    return Read(read.name, read, g.ITSELF).expecting(g.PASSES, SameValues(tensor))


def _counts(write: _Write) -> bool:
    """Return whether a write replaces a number with a different one, as a counter does."""
    if not (write.change.apply is put and isinstance(write.holder, Namespace)):
        return False
    key, new = write.change.arguments
    old = write.holder.hold(key)
    return type(old) in (int, float) and (isinstance(new, SYMBOLIC) or (type(new) in (int, float) and new != old))


def _changes_items(write: _Write) -> bool:
    """Return whether a write to an array or a container changes what was there, and does not only add to it."""
    if not isinstance(write.holder, Container):
        return write.change.apply is set_state
    (_, before), (_, after) = write.holder.before, write.change.arguments
    return len(after) < len(before) or any(map(operator.is_not, before, after))


def _holds_objects(value: Any, depth: int = 3) -> bool:
    if not isinstance(value, types.FunctionType) or not depth:
        return not is_atom(value)
    return any(_holds_objects(g.field(cell, "cell_contents"), depth - 1) for cell in value.__closure__ or ())


class Follower:
    """Follows the Python side of one traced run, and collects its guards and effects.

    Without `replays`, the caller will not check or repeat them: hooks are only traced, and effects get a warning.
    """

    def __init__(
        self, model: nn.Module, constants: Constants, replays: bool, varying: Collection[str], watched: Collection[str]
    ) -> None:
        self._model, self._constants, self._replays, self._varying = model, constants, replays, varying
        self.reader, self.draws = Reader(varying, self._lift, watched), Draws()
        self.forward, self.backward = Aftermath(), Aftermath()
        self.sources: dict[int, Tensor] = {}  # by its id, the tensor that a hook's argument is a copy of
        self._own, self._log = self.reader.actor, list[_Write | HookCall | _Repeated]()
        self.reader.calls.before_region_edge = self._commit
        self._checks: list[tuple[Tensor, Failure]] = []
        self._guarded: set[Read] = set()
        self._wanted: dict[Read, int] = {}
        self._numbers: dict[int, Read] = {}
        self._written: set[Read] = set()
        self._containers: set[str] = set()
        self._shaped_by_hooks = self._trains = False
        self._frozen: list[str] = []
        self._stored: list[tuple[Any, Any, int]] = []
        self._stand_ins: Sequence[Tensor] = ()
        self._exits = contextlib.ExitStack()

    def begin(self, state: Sequence[Tensor], stand_ins: Sequence[Tensor], arguments: Iterable[tuple[str, Any]]) -> None:
        """Start following a run of forward.

        `stand_ins` holds the traced tensors that stand for `state`, the model's parameters and buffers. `arguments`
        holds the call's constants, each with its path.
        """
        reader, paths, self._stand_ins = self.reader, self.reader.paths, stand_ins
        self._trains = any(tensor.requires_grad for tensor in stand_ins)
        self._exits.callback(reader.close)
        with torch._C.DisableTorchFunction():
            modules = reader.open_model(self._model)
        reader.originals = {id(stand_in): tensor for tensor, stand_in in zip(state, stand_ins, strict=True)}
        for tensor in state:
            self._live(paths.read_of(tensor))
        for name, generator in (("Python's random module", random.random), ("numpy.random", np.random.random)):
            paths.visit(Read(name, None, g.CONSTANT, owner := generator.__self__), owner)  # type: ignore[attr-defined]
        for table, key, read, shared in list(find_hooks(reader, modules)):
            if self._replays:
                table.substitute(key, functools.partial(self._module_hook, read, table.before[key], shared))
        for path, value in arguments:
            if not is_atom(value):
                reader.note(paths.visit(Read(f"the arguments{path}", None, g.CONSTANT, value), value))
        reader.note(function_modes())
        self._exits.enter_context(self.draws.following())
        self._exits.enter_context(reader.following_environment())

    def close(self) -> None:
        self._exits.close()

    def settle(self) -> None:
        """Finish the guards, once the capture has put torch's settings back."""
        self.reader.calls.settle(self._guarded)

    def ignore_changes(self) -> None:
        """Discard the changes made since the last look, which the capture itself has just made."""
        self.reader.changes()

    def name_of(self, value: Any) -> str | None:
        read = self.reader.paths.read_of(value)
        return read.name if read else None

    def note_values(self, tensor: Tensor) -> None:
        """Guard the values of a tensor that is not traced, because the model has looked at them."""
        if (read := self.reader.paths.read_of(tensor)) and type(tensor) in _PLAIN and not tensor.is_meta:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self.reader.note(_by_value(read, tensor))

    def note_evaluation(self, *given: Any) -> None:
        """Guard the values of `given` and of every constant used so far, because the tracer has computed a number.

        It can only do that from the tensors that are not traced.
        """
        for tensor in (*given, *self._constants.used()):
            self.note_values(tensor)

    def note_freezing(self, tensor: Tensor, wanted: bool) -> None:
        """Record as an effect that the model sets a parameter's `requires_grad`. Raise if it unfreezes one."""
        original = self.reader.originals.get(id(tensor))
        if original is None or not self._replays:
            return
        holder = Holder()
        holder.read = read = cast(Read, self.reader.paths.read_of(original))
        if wanted and not original.requires_grad:
            raise UnsupportedError(f"forward unfreezes {read.name}", "Do that before the call.", final=True)
        self._log.append(_Write(self.reader.actor, holder, Change(setattr, ("requires_grad", wanted), read)))

    def _lift(self, read: Read, number: Any) -> Any:
        source, symbol = self._constants.number(type(number))
        self._numbers[id(source)] = read
        return symbol

    def _commit(self) -> None:
        reader = self.reader
        self._log += [_Write(reader.actor, *pair, reader.calls.regions > 0) for pair in reader.changes()]

    def repeat(self, function: Callable[..., None], *args: Any) -> None:
        """Have each step call `function` at the end of this phase, with the whole values of traced tensors."""
        self._log.append(_Repeated((function, *args)))

    def check(self, flag: Tensor, failure: Failure) -> None:
        """Have each step raise after forward, and before any of its effects, if a traced flag is set."""
        self._checks.append((flag, failure))

    def _module_hook(self, read: Read, hook: Callable[..., Any], shared: bool, *args: Any) -> Any:
        if shared and args[0] is self._model:  # the parallel module's own call runs it
            return None
        return self._run_hook(read, read, hook, args)

    def tensor_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        if not self._replays:
            return hook
        with self.reader.listening(False):
            known = self.reader.paths.read_of(hook)
            read = known or read_of_new_hook(self.reader, hook)
        return lambda *args: self._run_hook(read, known or hook, hook, args)

    def _run_hook(self, read: Read, path: Any, hook: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        reader, outer = self.reader, self.reader.actor
        self._commit()
        with reader.listening(False):
            given, tree = flatten((path, *args), self._is_old)
            copies = [leaf.clone() if self._is_computed(leaf) else leaf for leaf in given]
        self.sources |= {id(copy): leaf for copy, leaf in zip(copies, given, strict=True) if copy is not leaf}
        name = read.name if read.parent else f"hook {read.name} of a tensor"
        reader.actor = call = HookCall(name=name, hook=path, tree=tree, leaves=copies)
        self._log.append(call)
        reader.note(read)
        try:
            return probe(call, hook, args, given, self._stand_ins)
        finally:
            self._commit()
            reader.actor = outer

    def _is_old(self, value: Any) -> bool:
        return isinstance(value, Read) or self.reader.paths.read_of(value) is not None

    def _is_computed(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._constants.is_traced(value) and id(value) not in self.reader.originals

    def _live(self, read: Read | None) -> int:
        assert read is not None
        return self._wanted.setdefault(read, len(self._wanted))

    def end_forward(self, returned: Sequence[Any], swap: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """End forward, and return the tensors that its effects need besides the leaves in `returned`."""
        self._end(self.forward, returned, swap)
        self._own.seen.clear()
        return self.forward.tensors

    def end_backward(self) -> list[Tensor]:
        with self.reader.listening(False):
            for arguments, name, count in self._stored:
                if len(flatten(arguments, self._is_old)[0]) != count:
                    raise UnsupportedError(
                        f"backward adds to {name}, which forward has made", "Make it in the constructor.", final=True
                    )
        self._end(self.backward, (), lambda tensor: tensor)
        return self.backward.tensors

    def _end(self, phase: Aftermath, returned: Sequence[Any], swap: Callable[[Tensor], Tensor]) -> None:
        self.draws.check(drawing=False)
        self._commit()
        with self.reader.listening(False):
            self.reader.paths.follow_imports()
        log, self._log = self._log, []
        writes = [event for event in log if isinstance(event, _Write)]
        self._written |= {write.place for write in writes if write.place}
        shaping, again = self._judge([event for event in log if isinstance(event, HookCall)], writes)
        if self._trains:
            self._refuse_repeated_writes(writes, again)
        if not self._replays:
            self._report(writes)
            self._guarded -= self._written
            log = [event for event in log if isinstance(event, _Repeated)]
        indices = {(id(leaf), False): at for at, leaf in reversed(list(enumerate(returned)))}

        def leaf_for(value: Any, whole: bool) -> Any:
            value = self.reader.originals.get(id(value), value)
            if read := value if isinstance(value, Read) else self.reader.paths.read_of(value):
                return Live(self._live(read))
            if not self._is_computed(value):
                self._check_constant(value)
                return value
            if (id(value), whole) not in indices:
                indices[id(value), whole] = index = len(returned) + len(phase.tensors)
                phase.tensors.append(swap(value))
                phase.indices.append(index)
                phase.whole.update([index] * whole)
            return Computed(indices[id(value), whole])

        with self.reader.listening(False):
            for event in log:
                if isinstance(event, HookCall) and event in again:
                    leaves = [leaf_for(leaf, whole=True) for leaf in event.leaves]
                    failure = f"{type(event.failure).__name__}: {event.failure}".partition("\n")[0][:200]
                    observes = not event.replaced
                    phase.effects.append(
                        Effect(event.tree, leaves, event.name, observes, failure * bool(event.failure))
                    )
                elif isinstance(event, _Repeated):
                    given, tree = flatten(event.call)
                    phase.effects.append(Effect(tree, [leaf_for(leaf, whole=True) for leaf in given]))
                elif isinstance(event, _Write) and event.actor not in again:
                    apply, arguments, _ = event.change
                    given, tree = flatten((apply, event.holder.read, *arguments), self._is_old)
                    leaves = [leaf_for(leaf, whole=event.place in self._guarded) for leaf in given]
                    phase.effects.append(Effect(tree, leaves))
                    self._stored.append((arguments, event.holder.read.name or "the model", len(given) - 2))
                    if type(event.holder) is Container:
                        self._containers.add(event.holder.read.name)
            phase.checks = {leaf_for(flag, whole=True).number: failure for flag, failure in self._checks}
        self._checks = []
        self._shaped_by_hooks |= bool(shaping & again)

    def _refuse_repeated_writes(self, writes: list[_Write], again: Collection[Actor]) -> None:
        """Raise if a checkpointed region advances a guarded counter or random number generator.

        Eager mode runs the region again in backward, so it would count or draw twice.
        """
        for write in (write for write in writes if write.is_checkpointed and write.actor not in again):
            place = write.place
            if place and place in self._guarded and (place in self.reader.paths.generators or _counts(write)):
                raise UnsupportedError(
                    f"forward advances {place.name} in a checkpointed region, and eager mode would do so again in "
                    "backward",
                    "Move that out of the region, or remove the checkpoint.",
                    final=True,
                )

    def _check_constant(self, value: Any) -> None:
        """Check an object that forward has made and stored, since every later step will get that same object."""
        if isinstance(value, nn.Module) and [*value.parameters(), *value.buffers()]:
            raise UnsupportedError(
                f"forward creates and keeps a {type(value).__name__} with state",
                "Create it before capture.",
                final=True,
            )
        if isinstance(value, types.MethodType | functools.partial | types.FunctionType) and _holds_objects(value):
            # It may hold this very model, so a copy must make its own.
            self._guarded.add(Read("the model", None, g.MODEL).expecting(g.IDENTICAL, self._model))

    def _judge(self, calls: list[HookCall], writes: list[_Write]) -> tuple[set[HookCall], set[HookCall]]:
        """Return the hook calls that the graph depends on, and those that each step must repeat.

        This also adds the guards that the model and its hooks need.
        """
        places: dict[Actor, list[_Write]] = {call: [] for call in calls}
        for write in writes:
            places.setdefault(write.actor, []).append(write)
        shaping = {call for call in calls if call.replaced or call.unrepeatable}
        feeding: set[HookCall] = set()
        while True:
            seen = closure([read for actor in (self._own, *shaping) for read in actor.seen], self._written)
            found = {call for call in calls if call not in shaping and any(w.place in seen for w in places[call])}
            if not found:
                break
            shaping, feeding = shaping | found, feeding | found
        again = {call for call in calls if self._needs_calling(call, places[call], call in shaping, call in feeding)}
        traced = [self._own, *(call for call in calls if call in shaping or call not in again)]
        self._guarded |= closure([read for actor in traced for read in actor.read], self._written)
        drawn = {write.place for write in writes if write.place and write.actor in traced}
        self._guarded |= drawn.intersection(self.reader.paths.generators)
        for call in again - shaping:  # a flag may turn the hook into one that changes the graph
            reads = (read for read in closure(call.read) - self._written if read.test == g.IDENTICAL)
            self._guarded |= {read for read in reads if isinstance(read.expected, bool | None)}
        self._refuse_unfollowable()
        return shaping, again

    def _refuse_unfollowable(self) -> None:
        for read, error in self.reader.paths.refusals.items():
            if read in self._guarded:
                raise error

    def _needs_calling(self, call: HookCall, writes: list[_Write], shapes: bool, feeds: bool) -> bool:
        if call.failure and (call.unrepeatable or feeds):
            raise call.failure
        if call.failure or feeds:
            return not feeds
        if call.unrepeatable:
            return False
        reads = closure(call.read)
        if call.looked or any(read.outside for read in reads):
            return True
        with self.reader.listening(False):
            stored = flatten([write.change.arguments for write in writes], self._is_old)[0]
        counts = bool(writes) and not any(map(self._is_computed, stored))
        return not shapes and (counts or any(read.name in self._varying and read.test != g.OF_TYPE for read in reads))

    def _report(self, writes: list[_Write]) -> None:
        """Note the state that forward advances, and that a graph by itself does not."""
        for write in writes:
            if write.place in self.reader.paths.generators:
                self._freeze(f"draws from {write.holder.read.name}")
            elif write.change.apply is put and isinstance(write.holder, Namespace):
                key, new = write.change.arguments
                old, name = write.holder.hold(key), f"{write.holder.read.name}.{key}".lstrip(".")
                if isinstance(old, Tensor) and new is not old and self._constants.was_used(old):
                    raise UnsupportedError(
                        f"forward reads and then rebinds the tensor attribute {name}",
                        "Make it a buffer with register_buffer.",
                    )
                is_switched = (type(old) is type(new) is bool and new != old) or (old is None and torch.is_tensor(new))
                if write.place in self._own.read and (_counts(write) or is_switched):
                    self._freeze(f"sets the attribute {name}")
            elif write.place in self._guarded and _changes_items(write):
                self._frozen.append(f"changes {write.holder.read.name}")

    def _freeze(self, what: str) -> None:
        self._frozen.append(what)
        warnings.warn(
            f"forward {what}. The captured graph is that of this one call, so it can be run only once. Keep state that "
            "must advance in a buffer, and draw with torch's random functions.",
            stacklevel=1,
        )

    def result(self, constants: Mapping[str, Tensor], calls: int, tells_evaluations: bool) -> Python:
        """Return the guards and effects of the run. `constants` holds the graph's constants by name."""
        if not tells_evaluations:
            self.note_evaluation()
            self._guarded |= {read for read in self._own.read if read.test == g.PASSES}
        is_left = any(isinstance(event, _Repeated) for event in self._log)
        if is_left or (self._replays and (self._log or self.reader.changes())):
            raise UnsupportedError(
                "this route cannot follow what backward does in Python, or a check of an op's result",
                'Use route="auto".',
            )
        paths = self.reader.paths
        found = {name: self._numbers.get(id(value)) or paths.read_of(value) for name, value in constants.items()}
        if self.draws.took_entropy:
            self._guarded.add(Read("a random seed from the system", None, g.CONSTANT).expecting(g.NEVER, object()))
        late = [
            (self._live(holder.read), read)
            for holder in paths.holders
            if isinstance(holder, Namespace)
            for read in holder.reads.values()
            if read in self._own.seen and read not in self._written and read.test in (g.EQUAL, g.IDENTICAL)
        ]
        self.forward.tensors, self.backward.tensors = [], []
        held = {name: self._live(read) for name, read in found.items() if read}
        put_back = {
            read
            for holder in paths.holders
            if isinstance(holder, Namespace)
            for key, read in holder.reads.items()
            if holder.holds(key, holder.hold(key))
        }
        steady = (
            self._guarded.isdisjoint(self._written - put_back)
            and not self._shaped_by_hooks
            and all(read.test != g.NEVER for read in self._guarded)
        )
        watched = {holder.read.name for holder in paths.holders if isinstance(holder, Watched)}
        containers = frozenset(self._containers - watched)
        return Python(
            guarded=self._guarded,
            wanted=list(self._wanted),
            constants=held,
            forward=self.forward,
            backward=self.backward,
            read_in_backward=late,
            steady=steady,
            containers=containers,
            calls=calls,
            frozen=self._frozen,
            asked_of_inputs=sorted(self.reader.asked_of_inputs),
        )


def changed_since_forward(python: Python, live: Sequence[Any]) -> Iterable[str]:
    """Return the names of the attributes that backward reads, and that no longer have the values that forward saw."""
    return (read.name for at, read in python.read_in_backward if not same(get(live[at], read.key), read.expected))
