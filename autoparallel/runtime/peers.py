"""Keep the ranks of a mesh in step, so that a failure on one raises on all and none hangs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.planner.settings import InfeasibleError
from compat import CaptureError
from compat.groups import gloo_group, is_fake

T = TypeVar("T")
_NUMBERS, _MESSAGE_WORDS = 8, 384
_ERRORS = (RuntimeError, ValueError, TypeError, OSError, FileNotFoundError, CaptureError, InfeasibleError)
_KNOWN = "_autoparallel_known_to_peers"
_GROUPS: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


class Peers:
    """Every meeting is the same small all-reduce on a gloo group of its own, so any two pair up and no GPU waits.

    Its maximum carries a few numbers, and the message of the lowest rank that failed.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.ranks: list[int] = mesh.mesh.flatten().tolist()
        self.group, self.is_fake = None, is_fake()
        if len(self.ranks) > 1 and not self.is_fake:
            groups, key = _GROUPS.setdefault(dist.group.WORLD, {}), tuple(sorted(self.ranks))
            if key not in groups:
                groups[key] = gloo_group(key)
            self.group = groups[key]
        self.is_first = self.group is None or dist.get_rank() == self.ranks[0]

    def agree(self, numbers: Sequence[int] = ()) -> list[int]:
        """The largest of each number over the ranks. Raises if a rank has failed instead of coming here."""
        if self.group is None:
            return list(numbers)
        words = np.zeros(_NUMBERS + _MESSAGE_WORDS, dtype=np.int64)
        words[: len(numbers)] = numbers
        dist.all_reduce(torch.from_numpy(words), dist.ReduceOp.MAX, self.group)
        if words[-1]:
            text = words[_NUMBERS:].astype(np.uint32).tobytes().rstrip(b"\0")
            error = _ERRORS[text[0]](text[1:].decode(errors="ignore"))
            setattr(error, _KNOWN, True)
            raise error
        return words[: len(numbers)].tolist()

    def fail(self, error: BaseException, wait: bool = False) -> None:
        """Make the other ranks raise at their next meeting. Only wait where they are sure to come to one."""
        if self.group is None or getattr(error, _KNOWN, False):
            return
        setattr(error, _KNOWN, True)
        kind = max((at for at, cls in enumerate(_ERRORS) if isinstance(error, cls)), default=0)
        text = bytes([kind]) + f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}".encode()
        words = np.zeros(_NUMBERS + _MESSAGE_WORDS, dtype=np.int64)
        words[_NUMBERS:] = np.frombuffer(text[: 4 * _MESSAGE_WORDS].ljust(4 * _MESSAGE_WORDS, b"\0"), dtype=np.uint32)
        words[_NUMBERS:] += (dist.get_world_size() - dist.get_rank()) << 32
        dist.all_reduce(torch.from_numpy(words), dist.ReduceOp.MAX, self.group, async_op=not wait)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.fail(error, wait=True)
            raise
        self.agree()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the mesh's order."""
        if self.group is None:
            return [value] * len(self.ranks)
        values: list[Any] = [None] * len(self.ranks)
        dist.all_gather_object(values, value, self.group)
        by_rank = dict(zip(sorted(self.ranks), values, strict=True))
        return [by_rank[rank] for rank in self.ranks]

    def from_first(self, compute: Callable[[], T]) -> T:
        """The first rank computes, and all get its result or its error."""
        with self.together():
            box: list[Any] = [compute() if self.is_first else None]
        if self.group is not None:
            dist.broadcast_object_list(box, self.ranks[0], self.group)
        return box[0]

    def require_same(self, facts: dict[str, Any], what: str) -> None:
        """Raise on every rank, naming the first difference, unless all hold the same facts."""
        first = self.from_first(lambda: facts)
        with self.together():
            for name in {**first, **facts}:
                if first.get(name) != facts.get(name):
                    raise ValueError(
                        f"The ranks hold different {what}: {name} is {first.get(name, 'absent')} on rank "
                        f"{self.ranks[0]} and {facts.get(name, 'absent')} on rank {dist.get_rank()}."
                    )
