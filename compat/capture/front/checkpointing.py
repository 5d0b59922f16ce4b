"""Make `torch.utils.checkpoint` regions trace as plain code.

The graph then holds each region once, and backward uses the forward's own values and random masks. Torch's
functions stay as they are: only the thread's autograd state is changed, and the region's exit restores it.
"""

from __future__ import annotations

import inspect
from types import FrameType

import torch
import torch.utils.checkpoint

from compat.trees import tensors_in

FILE = torch.utils.checkpoint.__file__
_REENTRANT = torch.utils.checkpoint.CheckpointFunction.forward.__code__


def runs_region(frame: FrameType) -> bool:
    """Return whether `frame`, which is in `FILE`, is running the user's function and not checkpoint's own code."""
    if frame.f_code is _REENTRANT:
        return True
    generators = [value for value in frame.f_locals.values() if inspect.isgenerator(value)]
    return any(each.gi_code.co_filename == FILE and not each.gi_running for each in generators)


class Checkpoints:
    """The checkpointed regions of one run of forward.

    `redirects` maps tensors, by id, to the ones to use in their place.
    """

    def __init__(self, redirects: dict[int, torch.Tensor]) -> None:
        self._redirects = redirects
        self._seen: set[FrameType] = set()
        self._replaced: list[torch.Tensor] = []  # kept alive, so that their ids stay theirs

    def enter(self, frame: FrameType) -> None:
        """Keep the activations of the region that `frame` runs. This is called for each op in a region.

        A non-reentrant region drops activations through saved-tensor hooks, so those hooks are replaced.
        """
        if frame.f_code is not _REENTRANT and frame not in self._seen:
            self._seen.add(frame)
            if _has_saved_tensor_hooks():
                torch._C._autograd._pop_saved_tensors_default_hooks()
                torch._C._autograd._push_saved_tensors_default_hooks(torch.Tensor.detach, lambda saved: saved)

    def grad_mode(self, frame: FrameType, enabled: bool) -> bool:
        """Return the grad mode to set when `frame` asks for `enabled`.

        A reentrant region runs under no_grad, and its Function then overwrites the history of its outputs. So it
        runs with grad instead, and later ops get copies of the outputs that were taken before the overwrite.
        """
        if frame.f_code is not _REENTRANT or not frame.f_locals["ctx"].next_functions:
            return enabled
        if frame not in self._seen:
            self._seen.add(frame)
            return True
        for output in tensors_in(frame.f_locals.get("outputs")):
            if output.requires_grad and id(output) not in self._redirects:
                self._replaced.append(output)
                self._redirects[id(output)] = output.clone()
        return enabled


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("probing"):
            return False
    except RuntimeError:
        return True
