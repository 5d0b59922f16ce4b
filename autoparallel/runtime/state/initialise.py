"""Run the model's own initialisation on the first rank, and hand each rank its shards as they are finished."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import nn

from autoparallel.runtime.ranks.blanks import blank_, is_blank
from autoparallel.runtime.ranks.peers import Peers
from autoparallel.runtime.ranks.shards import from_first_rank
from autoparallel.runtime.state.changes import INITIALISED, Changes, repeat
from autoparallel.runtime.state.copying import copy_model
from autoparallel.runtime.state.entries import Entry, State
from autoparallel.runtime.state.paging import Pager, check_assigned, release
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.lower.seeding import default_generators
from compat.eager.autograd import AttributesAndHooks
from compat.eager.modules import place_of, reset_parameters

_DONE, _STORE, _FETCH = range(3)


def _init(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Call the outermost `init_weights` on each branch, and `reset_parameters` on the modules outside those."""
    if callable(own := getattr(module, "init_weights", None)):
        own(*args, **kwargs)
        return
    for child in module.children():
        _init(child, args, kwargs)
    reset_parameters(module)


class Initialiser:
    """Gives a sharded model its first values.

    Every rank calls the same methods. The first runs the user's code, and the others serve its requests.
    """

    def __init__(self, state: State, rank: MeshRank, peers: Peers) -> None:
        self._state, self._rank, self._peers = state, rank, peers
        self._generators = default_generators(rank.device)

    def init_weights(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        state = self._state
        state.refresh()
        with self._peers.together():
            if (args or kwargs) and not any(hasattr(module, "init_weights") for module in state.model.modules()):
                raise TypeError(f"{type(state.model).__name__} has no init_weights that could take these arguments.")
            state.allocate(state.entries)
        before = self._random_states()
        record = self._run(lambda model: _init(model, args, kwargs), {entry.name for entry in state.entries})
        if blanks := self._blanks():  # it counts on what the constructors do, which on `meta` was nothing
            self._run(lambda model: _init(model.apply(reset_parameters), args, kwargs), blanks)
        # Ranks that were seeded alike stay alike, as if each had run it.
        first_before, first_after, record = self._peers.from_first(lambda: (before, self._random_states(), record))
        for generator, ours, old, new in zip(self._generators, before, first_before, first_after, strict=True):
            if torch.equal(ours, old):
                generator.set_state(new)
        with self._peers.together():
            repeat(record, state)

    def complete(self) -> None:
        """Recompute the buffers that no checkpoint holds. Raise if anything else has no values."""
        state = self._state
        saved = set(state.saved_entries())
        derived = [entry for entry in state.entries if entry not in saved]
        state.allocate(derived)
        blanks, cause = self._blanks(), None
        if blanks and blanks <= {entry.name for entry in derived}:
            before = self._random_states()
            try:
                self._run(lambda model: _init(model.apply(reset_parameters), (), {}), blanks, with_parameters=False)
            except Exception as error:
                cause = error
            for generator, old in zip(self._generators, before, strict=True):
                generator.set_state(old)
            if blanks := self._blanks():
                raise RuntimeError(
                    f"The buffer {min(blanks)} has no values: the model was built on the meta device, checkpoints "
                    "leave out non-persistent buffers, and the model's init_weights() does not set it by itself. Set "
                    "it in init_weights and call that before loading, or copy values into it."
                ) from cause
        if blanks and not self._peers.is_fake:
            names = [entry.name for entry in state.entries if entry.name in blanks]
            raise RuntimeError(
                f"{names[0]}{f' and {len(names) - 1} more have' if names[1:] else ' has'} no values: the model was "
                "built on the meta device. After to_empty, load a checkpoint or call init_weights, which must set "
                "whatever no reset_parameters does."
            )
        state.unfilled.clear()

    def _random_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _blanks(self) -> set[str]:
        return set().union(*self._peers.gather(self._state.blanks()))

    def _run(self, function: Callable[[nn.Module], None], kept: Set[str], with_parameters: bool = True) -> bytes:
        """Run `function` on a single-device copy of the model, and keep what it leaves in the tensors named `kept`.

        The first rank gets the record of what else it has changed.
        """
        blanks = self._blanks()
        with torch.inference_mode(False), torch.no_grad():
            if not self._peers.is_first:
                while (request := self._peers.agree([_DONE, 0]))[0] != _DONE:
                    self._serve(request[0], self._state.entries[request[1]], None)
                return b""
            with self._peers.together():
                return self._lead(function, kept, blanks, with_parameters)

    def _lead(self, function: Callable[..., None], kept: Set[str], blanks: set[str], with_parameters: bool) -> bytes:
        entries = self._state.entries
        numbers = {entry.name: at for at, entry in enumerate(entries)}

        def ask(request: int, name: str, whole: torch.Tensor) -> None:
            self._peers.agree([request, numbers[name]])
            self._serve(request, entries[numbers[name]], whole)

        def fetch(name: str, whole: torch.Tensor) -> None:
            if name in blanks:
                blank_(whole)
            else:
                ask(_FETCH, name, whole)

        def store(name: str, whole: torch.Tensor) -> None:
            if name in kept:
                ask(_STORE, name, whole)
                blanks.discard(name)

        model = copy_model(self._state.model, {id(e.tensor): self._stand_in(e, with_parameters) for e in entries})
        for module in model.modules():
            vars(module).pop(INITIALISED, None)
        paged = {e.name: [place_of(model, name) for name in e.names] for e in entries if e.is_parameter}
        pager = Pager(paged if with_parameters else {}, fetch, store)
        buffers = [entry for entry in entries if not entry.is_parameter]
        changes = Changes(model, self._state, pager.holds) if with_parameters else None
        try:
            with pager:
                function(model)
            record = changes.record() if changes else b""
            for entry in entries:  # a submodule may have been replaced whole
                for name, (table, key) in zip(entry.names, paged.get(entry.name, ()), strict=False):
                    table[key] = place_of(model, name)[0].get(key)
            for entry in buffers:
                shape, dtype = entry.sharding.shape, entry.dtype if entry.name in kept else None
                with pager:
                    found = [check_assigned(name, model.get_buffer(name), shape, dtype).clone() for name in entry.names]
                if values := [tensor for tensor in found if not is_blank(tensor, False)]:
                    store(entry.name, values[0])
            pager.finish()
        except BaseException:
            pager.discard()
            raise
        return record

    def _stand_in(self, entry: Entry, with_parameters: bool) -> torch.Tensor:
        if not entry.is_parameter:
            return entry.shard.clone()
        whole = torch.empty(
            entry.sharding.shape, dtype=entry.dtype, device=self._rank.device if with_parameters else "meta"
        )
        parameter = nn.Parameter(whole, entry.tensor.requires_grad)
        vars(parameter).update(AttributesAndHooks(entry.tensor).attributes)
        return release(parameter) if with_parameters else parameter

    def _serve(self, request: int, entry: Entry, whole: torch.Tensor | None) -> None:
        if request == _FETCH:
            gathered = self._state.whole(entry)
            if whole is not None:
                whole.copy_(gathered)
            return
        sent = torch.empty(entry.sharding.shape, dtype=entry.dtype, device="meta") if whole is None else whole
        entry.shard.copy_(from_first_rank(sent, self._rank)[entry.sharding.piece])
