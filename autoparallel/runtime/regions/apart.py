"""Let one rank use a sharded model by itself, in code that was written for DDP, such as a trainer's callbacks.

The other ranks wait at the end of that code. They serve their shards meanwhile, and join what needs all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import nn

from autoparallel.checkpoint.wholes import gather_state_dict
from autoparallel.runtime.python.server import Point
from autoparallel.runtime.ranks.peers import stable_hash
from compat.patching import setting

if TYPE_CHECKING:
    from autoparallel.runtime.regions.model import InPlace

T = TypeVar("T")
_POINT, _STATE_DICT = Point("the end of code that one rank may run alone"), "state_dict"


class _Errand(NamedTuple):
    """A call of a submodule's method that every rank has to make."""

    path: str
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Apart:
    """Lets a single rank, inside `run`, call the model with no backward, `save_pretrained` or take a state dict."""

    def __init__(self, runtime: InPlace) -> None:
        self._runtime, self.depth = runtime, 0

    def run(self, function: Callable[[], T]) -> tuple[T, bool]:
        """Call `function`, and return its result and whether all ranks have run it.

        All must make the outermost call.
        """
        runtime, peers = self._runtime, self._runtime.team.peers
        with (
            setting(self, "depth", self.depth + 1),
            setting(peers, "recruit", self._recruit),
            runtime.model.register_state_dict_post_hook(_Hook(runtime.model, self._fill)),
        ):
            with peers.propagate_errors():
                result = function()
            return result, self._wait(self.depth, 0)

    def is_together(self, doing: str) -> bool:
        """Return whether all ranks are about to do `doing`. It waits until each is here, or at the end of `run`."""
        return not self.depth or self._wait(self.depth + 1, stable_hash(doing))

    def _wait(self, depth: int, key: int, errand: _Errand | None = None) -> Any:
        """Serve the other ranks until this one may go on, and return whether all wait at the same depth and key.

        The ranks that are deepest inside `run` go on first. Given an errand, it returns the errand's result instead.
        """
        server, peers = self._runtime.gatherer.server, self._runtime.team.peers
        while True:
            answer = server.wait(_POINT, [errand is not None, depth, -depth, key, -key])
            assert answer is not None
            has_errand, deepest, shallowest, highest, lowest = answer
            if has_errand:
                errands = peers.gather(errand)
                first = next(each for each in errands if each)
                result = self._do(first, first == errand, all(each == first for each in errands))
                if first == errand:
                    return result
            elif depth == deepest:
                return (deepest, highest) == (-shallowest, -lowest)

    def _recruit(self, module: nn.Module, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        path = next(path for path, each in self._runtime.model.named_modules() if each is module)
        return self._wait(0, 0, _Errand(path, method, args, kwargs))

    def _do(self, errand: _Errand, has_asked: bool, all_have_asked: bool) -> Any:
        runtime = self._runtime
        with setting(runtime.team.peers, "recruit", None):
            if errand.method == _STATE_DICT:
                return {} if all_have_asked else gather_state_dict(runtime.state, has_asked)
            return getattr(runtime.model.get_submodule(errand.path), errand.method)(*errand.args, **errand.kwargs)

    def _fill(self, state_dict: dict[str, Any]) -> None:
        """Put whole tensors into a state dict that not all ranks take, since shards would be of no use to one rank."""
        if self._runtime.team.peers.recruit and self._runtime.team.peers.group:
            state_dict.update(self._recruit(self._runtime.model, _STATE_DICT, (), {}))


class _Hook:
    """Calls `fill` for the state dicts of one model, and not for those of its copies."""

    def __init__(self, model: nn.Module, fill: Callable[[dict[str, Any]], None]) -> None:
        self._model, self._fill = id(model), fill

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
        if id(module) == self._model and not prefix:
            self._fill(state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hook:
        return self
