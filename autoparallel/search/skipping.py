"""Leave most copies of a repeated block out of a trace, where they are seen to be equal and to be called alike."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from autoparallel.ir.bodies import LONGEST_PERIOD
from compat import JointGraph
from compat.eager.autograd import AttributesAndHooks
from compat.python.guards import field

_ATOMS = (type(None), bool, int, float, str)
_ATYPICAL = 2  # the blocks at each end of a run, whose graphs differ because of their neighbours


class NotRepeated(BaseException):
    """The blocks must all be traced. It is no `Exception`, so that neither the model nor a tracer catches it."""


class Run(NamedTuple):
    """The blocks of a list that are `skipped`. They equal the `period` blocks before them, over and over."""

    path: str
    period: int
    skipped: range
    positions: frozenset[str]  # the attributes in which each block holds its own position, such as `layer_idx`

    def name(self, at: int) -> str:
        return f"{self.path}.{at}".lstrip(".")

    def is_read(self, joint: JointGraph) -> bool:
        """Return whether a traced block has read its own position, and so may differ from a skipped one."""
        traced = tuple(f"{self.name(at)}." for at in range(self.skipped.start - self.period, self.skipped.start))
        reads = joint.python.guards({}).facts
        return any(name.startswith(traced) and name.rpartition(".")[2] in self.positions for name in reads)


def longest_run(model: nn.Module) -> Run | None:
    """Return the run that skips the most blocks of the model's longest list, if that saves at least half of them."""
    lists = {
        path: list(each) for path, each in model.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)
    }
    path, blocks = max(lists.items(), key=lambda pair: len(pair[1]), default=("", []))
    if blocks and list(dict(model.get_submodule(path).named_children())) != list(map(str, range(len(blocks)))):
        return None
    for period in range(1, min(LONGEST_PERIOD, len(blocks) // 6) + 1):
        positions, start = set[str](), len(blocks) // 2
        stop = start + period
        while start > 0 and _Comparison(start - 1, start - 1 + period, positions).finds_equal(blocks):
            start -= 1
        while stop < len(blocks) and _Comparison(stop - period, stop, positions).finds_equal(blocks):
            stop += 1
        # Two periods before the gap and one after it are traced, to see that their graphs repeat.
        first, last = start + _ATYPICAL + 2 * period, stop - _ATYPICAL - period
        skipped = range(first, last - (last - first) % period)
        if 2 * len(skipped) >= len(blocks):
            return (
                None
                if _shares_state(model, [blocks[at] for at in skipped])
                else Run(path, period, skipped, frozenset(positions))
            )
    return None


def _shares_state(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    state = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    uses = Counter(id(tensor) for _, tensor in state)
    return any(uses[id(tensor)] > 1 for block in blocks for tensor in (*block.parameters(), *block.buffers()))


class _Comparison:
    """Compares all that two blocks hold, but for their tensors' values. Each may hold its own position."""

    def __init__(self, one: int, other: int, positions: set[str]) -> None:
        self._places, self._positions, self._seen = (one, other), positions, dict[tuple[int, int], Any]()

    def finds_equal(self, blocks: Sequence[nn.Module]) -> bool:
        return self._equal(*(blocks[at] for at in self._places))

    def _equal(self, one: Any, other: Any) -> bool:
        if one is other or (id(one), id(other)) in self._seen:
            return True
        if not self._equal(type(one), type(other)):
            return False
        if isinstance(one, _ATOMS):
            return one == other
        if isinstance(one, dict | list | tuple | set) and not (one or other):
            return True
        self._seen[id(one), id(other)] = one, other  # kept alive, so that their ids stay theirs
        if isinstance(one, nn.Module):
            ours, theirs = vars(one), vars(other)
            own = {name for name, x in ours.items() if type(x) is int and (x, theirs.get(name)) == self._places}
            self._positions |= own
            return list(ours) == list(theirs) and all(self._equal(ours[x], theirs[x]) for x in ours if x not in own)
        parts, others = _parts(one), _parts(other)
        return parts is not None and len(parts) == len(others or ()) and all(map(self._equal, parts, others or ()))


def _parts(value: Any) -> Sequence[Any] | None:
    """Return all that a value consists of, or None if that is unknown."""
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.requires_grad,
            vars(value),
            AttributesAndHooks(value).hooks,
        )
    if isinstance(value, FunctionType):
        cells = [field(cell, "cell_contents") for cell in value.__closure__ or ()]
        return value.__code__, id(value.__globals__), value.__defaults__, value.__kwdefaults__, vars(value), cells
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):  # a constructor may define a class anew for each block
        return (value.__qualname__, value.__bases__, vars(value)) if "<locals>" in value.__qualname__ else None
    return None


@contextlib.contextmanager
def skipping(model: nn.Module, run: Run) -> Iterator[None]:
    """Replace the skipped blocks by stand-ins that pass their first argument on.

    Raises:
        NotRepeated: If the model calls a stand-in otherwise than the block one period before it.
    """
    blocks: Any = model.get_submodule(run.path)
    originals, calls = list(blocks), _Calls(run)
    watched = [*range(run.skipped.start - run.period, run.skipped.start), run.skipped.stop]
    if any("forward" in vars(originals[at]) for at in watched):
        raise NotRepeated
    try:
        for at in watched:
            vars(originals[at])["forward"] = calls.watching(at, originals[at].forward)
        for at in run.skipped:
            blocks[at] = _stand_in(originals[at], calls.watching(at, None))
        yield
    finally:
        for at in watched:
            vars(originals[at]).pop("forward", None)
        for at in run.skipped:
            blocks[at] = originals[at]
    if calls.last != run.skipped.stop:
        raise NotRepeated


def _stand_in(block: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    class Skipped(nn.Module):
        def __getattr__(self, name: str) -> Any:
            if isinstance(value := getattr(block, name), Tensor | nn.Module):
                raise NotRepeated
            return value

    Skipped.forward = staticmethod(forward)
    return Skipped().train(block.training)


class _Calls:
    """Checks that the blocks form a chain, in which each gets the same other arguments as the one a period before."""

    def __init__(self, run: Run) -> None:
        self._run, self.last = run, -1
        self._arguments: dict[int, list[Any]] = {}
        self._lengths: dict[int, int] = {}  # of the tuple that a block returns, or 0 for a tensor
        self._output: Any = None

    def watching(self, at: int, forward: Callable[..., Any] | None) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            place = self._enter(at, args, kwargs)
            if forward is None:
                length = self._lengths[place]
                return (args[0], *[None] * (length - 1)) if length else args[0]
            result = forward(*args, **kwargs)
            self._output, *others = result if type(result) is tuple and result else (result,)
            self._lengths[place] = len(result) if type(result) is tuple else 0
            if not isinstance(self._output, Tensor) or any(each is not None for each in others):
                raise NotRepeated
            return result

        return call

    def _enter(self, at: int, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        others, place = [*args[1:], *kwargs.items()], at % self._run.period
        if not (
            args and all(isinstance(each, (*_ATOMS, Tensor)) for each in _leaves(others))
        ):  # such as a key-value cache, which each block changes
            raise NotRepeated
        if at < self._run.skipped.start:
            self._arguments[place] = _leaves(others)
        elif self.last != at - 1 or args[0] is not self._output or not _same(self._arguments[place], _leaves(others)):
            raise NotRepeated
        self.last = at
        return place


def _leaves(value: Any) -> list[Any]:
    return [len(value), *(x for each in value for x in _leaves(each))] if isinstance(value, list | tuple) else [value]


def _same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(x is y or (type(x) is type(y) in _ATOMS and x == y) for x, y in pairs)
