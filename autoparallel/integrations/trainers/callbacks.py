"""Let a Trainer's callbacks generate or save on one rank, as they can under DDP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerCallback

from autoparallel.runtime.regions.model import InPlace
from compat.patching import setting

# One rank may get these events by itself, so the others cannot serve their shards during them.
_LONE_EVENTS = {"on_prediction_step", "on_push_begin"}
_EVENTS = {name for name in vars(TrainerCallback) if name.startswith("on_")} - _LONE_EVENTS


@contextlib.contextmanager
def standing_by(handler: Any, runtime: InPlace | None) -> Iterator[None]:
    """Make each rank serve its shards until all have handled a callback event, for the length of the block.

    That makes them wait for each other, so it is left out for the events that only the basic callbacks handle.
    """
    if runtime is None:
        yield
        return
    added = [each for each in handler.callbacks if type(each).__module__ != TrainerCallback.__module__]
    own = {name for name in _EVENTS for each in added if _handles(each, name)}

    def stand_by(
        event: str, handle: Callable[..., Any], args: Any, state: Any, control: Any, *more: Any, **named: Any
    ) -> Any:
        run = functools.partial(handle, args, state, control, *more, **named)
        is_lone = event == "on_log" and not control.should_log  # the script logs, perhaps on one rank
        return run() if is_lone else runtime.apart.run(run)[0]

    with contextlib.ExitStack() as stack:
        for event in set().union(*runtime.team.peers.gather(own)):
            stack.enter_context(setting(handler, event, functools.partial(stand_by, event, getattr(handler, event))))
        yield


def _handles(callback: Any, event: str) -> bool:
    return getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event)
