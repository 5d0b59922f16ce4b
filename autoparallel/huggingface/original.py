"""Keep the model that a script holds level with the parallel module that its Trainer trains."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from autoparallel.runtime.module import current_state
from compat.python.hooks import versions


class Original:
    """Every rank calls its methods alike."""

    def __init__(self, model: nn.Module, module: nn.Module) -> None:
        self.model, self._module = model, module
        self._seen = self._look()
        self._guards: list[RemovableHandle] = []

    def _tensors(self) -> dict[str, Tensor]:
        return {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}

    def _look(self) -> dict[str, Any]:
        return {name: (id(x), x.requires_grad, versions([x])) for name, x in self.model.named_parameters()}

    def require_unchanged(self) -> None:
        now = self._look()
        for name in (name for name in self._seen | now if self._seen.get(name) != now.get(name)):
            raise RuntimeError(
                f"{name} has changed in the model that the Trainer was given, but it works on a parallel copy. Change "
                "trainer.model, or make a new Trainer."
            )

    def fall_behind(self) -> None:
        """Until the next `pull`, using the model raises."""
        self._guards.append(self.model.register_state_dict_pre_hook(_refuse))
        self._guards += [each.register_forward_pre_hook(_refuse) for each in self.model.modules()]

    @torch.no_grad()
    def pull(self) -> None:
        while self._guards:
            self._guards.pop().remove()
        state, tensors = current_state(self._module), self._tensors()
        for entry in state.entries:
            if entry.name in tensors and not tensors[entry.name].is_meta:
                tensors[entry.name].copy_(state.whole(entry))
        self._seen = self._look()

    @torch.no_grad()
    def push(self) -> None:
        tensors = self._tensors()
        for entry in current_state(self._module).entries:
            entry.shard.copy_(tensors[entry.name][entry.sharding.piece])
        self._seen = self._look()


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "The model that the Trainer was given gets its weights only when training ends. Use trainer.model, or the one "
        "that a callback is passed, on every rank."
    )
