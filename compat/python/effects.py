"""The changes that forward or backward made to Python state, which each step repeats with its real tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat.python.holders import put
from compat.python.hooks import versions
from compat.python.raising import Failure
from compat.trees import Tree


class Live(NamedTuple):
    """A reference to one of the values that the guards return."""

    position: int


class Computed(NamedTuple):
    """A reference to one of the graph's outputs, or in backward to one of its observed gradients."""

    number: int


@dataclasses.dataclass(frozen=True)
class Effect:
    """One call that each step repeats: a write to Python state, or a call of the hook that `hook` names.

    `tree` builds the function and its arguments from `leaves`.
    """

    tree: Tree
    leaves: list[Any]
    hook: str = ""
    observes: bool = False  # the graph assumes that the hook changes nothing
    failure: str = ""  # why the hook could not be traced

    @property
    def is_repeatable(self) -> bool:
        """Whether it only assigns something that was not computed, so that doing it twice is as doing it once."""
        return self.leaves[0] is put and not any(type(leaf) is Computed for leaf in self.leaves)


def raise_first_failure(failures: Sequence[Failure], flags: Sequence[Tensor]) -> None:
    """Raise the failure of the first flag that is set. However many there are, the host waits for the device once."""
    for failure, is_set in zip(failures, torch.stack(list(flags)).tolist() if flags else (), strict=True):
        if is_set:
            raise failure.error()


def replay(
    effects: Sequence[Effect],
    live: Sequence[Any],
    tensors: Mapping[int, Tensor | None],
    around_hooks: Callable[[], contextlib.AbstractContextManager[Any]],
) -> None:
    """Repeat `effects` with the guards' `live` values and this step's `tensors`.

    A gradient that this backward does not compute is None. A write is skipped if any of its tensors is None, and a hook
    if all of them are.
    """
    for effect in effects:
        given = [tensors[leaf.number] for leaf in effect.leaves if type(leaf) is Computed]
        if given and (all if effect.hook else any)(tensor is None for tensor in given):
            continue
        function, *args = effect.tree.unflatten(
            live[leaf.position] if type(leaf) is Live else tensors[leaf.number] if type(leaf) is Computed else leaf
            for leaf in effect.leaves
        )
        before = versions(given)
        with around_hooks() if effect.hook else contextlib.nullcontext():
            result = function(*args)
        if effect.observes and (result is not None or versions(given) != before):
            why = f"it could not be traced ({effect.failure})" if effect.failure else "it did not when it was traced"
            raise RuntimeError(
                f"The {effect.hook} returns a value or changes its arguments, but {why}, so the step has run without "
                "that. Write the change with tensor operations alone, such as torch.where, in a hook of its own."
            )
