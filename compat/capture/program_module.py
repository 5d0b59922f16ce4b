"""An ExportedProgram as an ordinary module."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from compat.capture.replay import Replay


class ProgramModule(nn.Module):
    """Holds the program's parameters, buffers and constants under their original names, and runs its graph."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        super().__init__()
        self._program = Replay(exported)
        self._call = _Call(exported)
        self.forward_signature = self._call.signature
        tied: dict[Any, Any] = {}
        for spec in exported.graph_signature.input_specs:
            if spec.target is None:
                continue
            owner, name = self._owner(spec.target)
            value: Any = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
            if spec.kind == InputKind.PARAMETER:
                parameter = value if isinstance(value, nn.Parameter) else nn.Parameter(value, value.requires_grad)
                owner.register_parameter(name, tied.setdefault(_identity(value), parameter))
            elif spec.kind == InputKind.BUFFER:
                owner.register_buffer(name, tied.setdefault(_identity(value), value), bool(spec.persistent))
            else:
                setattr(owner, name, value)

    def _owner(self, target: str) -> tuple[nn.Module, str]:
        *path, name = target.split(".")
        owner: Any = self
        for step in path:
            if step not in owner._modules:
                owner._modules[step] = nn.Module()
            owner = owner._modules[step]
        return owner, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._call.flatten(args, kwargs)
        return self._call.unflatten(self._program.run(lambda target: getattr(*self._owner(target)), leaves))


class _Call:
    """The structure of the program's arguments and result. Copies of a module share one instance."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        self._in_spec, self._out_spec = exported.call_spec.in_spec, exported.call_spec.out_spec
        args, kwargs = self._in_spec.unflatten([None] * self._in_spec.num_leaves)
        self._count, self._keywords = len(args), list(kwargs)
        recorded = getattr(exported.module_call_graph[0].signature, "forward_arg_names", None) or []
        names = [*recorded[: len(args)], *(f"arg{index}" for index in range(len(recorded), len(args))), *kwargs]
        self.signature = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        )

    def __deepcopy__(self, memo: Any) -> _Call:
        return self

    def flatten(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        values = self.signature.bind(*args, **kwargs).args
        call = values[: self._count], dict(zip(self._keywords, values[self._count :], strict=True))
        return self._in_spec.flatten_up_to(call)

    def unflatten(self, leaves: list[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self._out_spec)


def _identity(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for tied tensors.

    Loading a program makes tied tensors separate objects that share their storage.
    """
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
