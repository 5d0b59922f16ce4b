"""Keep the ranks of a mesh in step, so that a failure on one raises on all and none hangs."""

from __future__ import annotations

import copy
import enum
import hashlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autoparallel.runtime.ranks.consistency import ConsistencyCheck, GlooConsistencyCheck
from autoparallel.schedule.lower.rank import device_of
from autoparallel.search.settings import InfeasibleError
from compat import CaptureError
from compat.distributed.alone import default_store
from compat.distributed.groups import backend_of, is_fake, own_group, timeout_of

T = TypeVar("T")
_NUMBERS, _MESSAGE_WORDS = 16, 384
_SUBJECT_BITS = 56
_ERRORS = (RuntimeError, ValueError, TypeError, OSError, FileNotFoundError, TimeoutError, CaptureError, InfeasibleError)
_KNOWN = "_autoparallel_known_to_peers"
_IDENTITIES = itertools.count()
_CHECKS: weakref.WeakKeyDictionary[Any, dict[Hashable, ConsistencyCheck]] = weakref.WeakKeyDictionary()


class Purpose(enum.Enum):
    """What a rank is doing at a consistency check, and how ranks with the same purpose can still differ."""

    OTHER = "plans, saves, loads or captures", "do different things"
    CALL = "calls the module", "call different modules"
    BACKWARD = "runs a backward", "run backward from different outputs, or of different calls"
    GATHER = "runs the model's Python", "run the Python of different modules"
    REDUCE = "runs the backward of the model's Python", "compute the gradients of different parameters"
    OUTPUT = "uses a large output", "use different outputs"


_PURPOSES = list(Purpose)


def stable_hash(*values: Any) -> int:
    """Return a hash that is the same in every process, and small enough for a consistency check to carry."""
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=_SUBJECT_BITS // 8).digest())


def _out_of_step(one: int, other: int, here: str) -> RuntimeError:
    (doing, differently), (else_doing, _) = (_PURPOSES[tag >> _SUBJECT_BITS].value for tag in (one, other))
    what = f"they {differently}" if doing == else_doing else f"one {doing} while another {else_doing}"
    return RuntimeError(
        f"The ranks are out of step: {what}. Every rank must make the same calls in the same order. {here}."
    )


def _encoded(error: BaseException) -> bytes:
    kind = max((at for at, cls in enumerate(_ERRORS) if isinstance(error, cls)), default=0)
    return bytes([kind]) + f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}".encode()


def _decoded(text: bytes) -> Exception:
    return _ERRORS[text[0]](text[1:].decode(errors="ignore"))


def _check_of(mesh: DeviceMesh, ranks: Sequence[int]) -> ConsistencyCheck:
    """Return the consistency check of some ranks, on the mesh's backend and with its timeout.

    It has a process group of its own, so that the report of a failure cannot pair up with a collective on data.
    """
    groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
    backend, timeout = backend_of(groups[0], mesh.device_type), timeout_of(groups, mesh.device_type)
    known, key = _CHECKS.setdefault(dist.group.WORLD, {}), (*ranks, backend, timeout)
    if key not in known:
        kind, device = (
            (GlooConsistencyCheck, torch.device("cpu")) if backend == "gloo" else (ConsistencyCheck, device_of(mesh))
        )
        known[key] = kind(own_group(ranks, backend, timeout, device), device)
    return known[key]


class Peers:
    """The ranks of a mesh, and the consistency checks between them.

    Every check takes the maximum of the same number of words, so any two pair up. The words carry a few numbers, and
    the message of a rank that failed.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.ranks: list[int] = mesh.mesh.flatten().tolist()
        self.is_fake, self.call = is_fake(), ""  # errors name the latest call
        # While the other ranks stand by, this has all of them call a module's method, by its name and arguments.
        self.recruit: Callable[..., Any] | None = None
        self._check = _check_of(mesh, sorted(self.ranks)) if len(self.ranks) > 1 and not self.is_fake else None
        self.group = self._check.group if self._check else None
        self.is_first = self.group is None or dist.get_rank() == self.ranks[0]

    @property
    def index(self) -> int:
        """This rank's place in the mesh's order."""
        return self.ranks.index(dist.get_rank())

    def alone(self) -> Peers:
        """Return the peers of a job that has only this rank."""
        other = copy.copy(self)
        other.ranks, other._check, other.group, other.is_first = [dist.get_rank()], None, None, True
        return other

    def agree(self, numbers: Sequence[int] = (), purpose: Purpose = Purpose.OTHER, subject: int = 0) -> list[int]:
        """Run a consistency check, and return the largest of each number over the ranks.

        It raises if a rank has failed, or has come with another purpose or subject.
        """
        if self._check is None:
            return list(numbers)
        words = np.zeros(_NUMBERS + _MESSAGE_WORDS, dtype=np.int64)
        tag = _PURPOSES.index(purpose) << _SUBJECT_BITS | subject
        words[: 2 + len(numbers)] = tag, -tag, *numbers
        try:
            words = self._check.largest(words)
        except RuntimeError as cause:
            raise self._abandoned(purpose, cause) from cause
        if words[-1]:
            error = _decoded(words[_NUMBERS:].astype(np.uint32).tobytes().rstrip(b"\0"))
        elif words[0] != -words[1]:
            error = _out_of_step(int(words[0]), -int(words[1]), self._doing(purpose))
        else:
            return words[2 : 2 + len(numbers)].tolist()
        setattr(error, _KNOWN, True)
        raise error

    def _doing(self, purpose: Purpose) -> str:
        within = f", for {self.call}" * bool(self.call and purpose is not Purpose.OTHER)
        return f"Rank {dist.get_rank()} {purpose.value[0]}{within}"

    def _abandoned(self, purpose: Purpose, cause: RuntimeError) -> RuntimeError:
        error = RuntimeError(
            f"{self._doing(purpose)}, but another rank has not come, or has died. Every rank must make the same calls "
            f"in the same order. {cause}"
        )
        setattr(error, _KNOWN, True)
        return error

    def largest(self, numbers: np.ndarray) -> np.ndarray:
        """Return the largest of each number over the ranks.

        Call it only right after a consistency check, when no rank can have failed.
        """
        return numbers if self._check is None else self._check.largest(numbers.astype(np.int64))

    def out_of_step(self, doing: str) -> RuntimeError:
        """Return an error that says what each rank is doing. Every rank calls this, once a check shows they differ."""
        ranks = {what: rank for rank, what in reversed(list(zip(self.ranks, self.gather(doing), strict=True)))}
        told = " while ".join(f"rank {rank} {what}" for what, rank in sorted(ranks.items(), key=lambda x: x[1])[:3])
        error = RuntimeError(
            f"The ranks are out of step: {told}. Every rank must make the same calls in the same order."
        )
        setattr(error, _KNOWN, True)
        return error

    def are_alike(self, *values: Any) -> bool:
        number = stable_hash(*values)
        highest, lowest = self.agree([number, -number])
        return highest == -lowest

    def new_identity(self) -> int:
        """Return a number that identifies one new module, and is the same on every rank."""
        return self.from_first(lambda: stable_hash(next(_IDENTITIES)))

    def shapes(self, own: Mapping[str, tuple[int, ...]]) -> list[dict[str, tuple[int, ...]]]:
        """Return every rank's shapes, in the mesh's order.

        Call it only right after a consistency check, when no rank can have failed.
        """
        if self._check is None or not any(own.values()):
            return [dict(own)] * len(self.ranks)
        table = np.zeros((len(self.ranks), sum(map(len, own.values()))), dtype=np.int64)
        table[self.ranks.index(dist.get_rank())] = [size for shape in own.values() for size in shape]
        rows = map(iter, self._check.largest(table).tolist())
        return [{name: tuple(itertools.islice(row, len(shape))) for name, shape in own.items()} for row in rows]

    def fail(self, error: BaseException, wait: bool = False) -> None:
        """Make the other ranks raise at their next consistency check. Set `wait` only if they are sure to reach one."""
        if self._check is None or getattr(error, _KNOWN, False):
            return
        setattr(error, _KNOWN, True)
        text = _encoded(error)
        words = np.zeros(_NUMBERS + _MESSAGE_WORDS, dtype=np.int64)
        words[_NUMBERS:] = np.frombuffer(text[: 4 * _MESSAGE_WORDS].ljust(4 * _MESSAGE_WORDS, b"\0"), dtype=np.uint32)
        words[_NUMBERS:] += (dist.get_world_size() - dist.get_rank()) << 32  # the lowest rank's words are the largest
        (self._check.largest if wait else self._check.post)(words)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Make an error in the block raise on the other ranks too, at their next consistency check."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block on any rank raise on all ranks, which wait for each other at its end."""
        try:
            yield
        except Exception as error:
            self.fail(error, wait=True)
            raise
        self.agree()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the mesh's order."""
        if self.group is None:
            return [value] * len(self.ranks)
        values: list[Any] = [None] * len(self.ranks)
        dist.all_gather_object(values, value, self.group)
        by_rank = dict(zip(sorted(self.ranks), values, strict=True))
        return [by_rank[rank] for rank in self.ranks]

    def from_first(self, compute: Callable[[], T]) -> T:
        return self.from_rank(0, compute)

    def from_rank(self, place: int, compute: Callable[[], T]) -> T:
        """Call `compute` on the rank at this place in the mesh, and give all ranks its result or its error."""
        with self.together():
            box: list[Any] = [compute() if self.group is None or dist.get_rank() == self.ranks[place] else None]
        if self.group is not None:
            dist.broadcast_object_list(box, self.ranks[place], self.group)
        return box[0]

    def from_first_alone(self, compute: Callable[[], bool]) -> bool:
        """Call `compute` on the first rank, and give its result or its error to every rank that calls this.

        Unlike in `from_first`, the first rank waits for no other, so it may also be the only caller.
        """
        if self._check is None:
            return compute()
        store, group = default_store(), self._check.group
        since = f"autoparallel/{group.group_name}/{self._check.count}"
        key = f"{since}/call {store.add(f'{since}/rank {self.index}', 1)}"
        if not self.is_first:
            store.wait([key], timeout_of([group], self._check.device.type))
            if (text := store.get(key)) not in (b"True", b"False"):
                raise _decoded(text)
            return text == b"True"
        try:
            result = compute()
        except Exception as error:
            store.set(key, _encoded(error))  # type: ignore[arg-type]
            raise
        store.set(key, str(result))
        return result

    def require_same(self, facts: dict[str, Any], what: str, causes: dict[str, Any] | None = None) -> None:
        """Raise on every rank, naming the first difference, unless all hold the same facts. `causes` may explain it."""
        first, first_causes = self.from_first(lambda: (facts, causes or {}))
        with self.together():
            if difference := self._difference(first, facts):
                cause = self._difference(first_causes, causes or {})
                raise ValueError(f"The ranks hold different {what}: {difference}{cause and f' Also, {cause}'}")

    def _difference(self, first: dict[str, Any], own: dict[str, Any]) -> str:
        for name in {**first, **own}:
            if first.get(name) != own.get(name):
                theirs, ours = first.get(name, "absent"), own.get(name, "absent")
                return f"{name} is {theirs} on rank {self.ranks[0]} and {ours} on rank {dist.get_rank()}."
        return ""
