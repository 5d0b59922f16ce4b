"""Divide a model's parameters into units, each of which is gathered and reduced as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from autoparallel.runtime.ranks.shards import Sharding

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# Neighbouring parts are joined while they hold less than this fraction of the model, and less than this many bytes.
_SMALL_SHARE, _SMALL_NBYTES = 1 / 16, 8 << 20
_LARGE_SHARE = 1 / 3  # an item of a list is divided further if it holds more of the model than this


@dataclass(frozen=True, eq=False)
class Unit:
    """Parameters that are gathered and reduced together.

    `number` is the same on every rank, and grows in the order in which the model lists its parameters.
    """

    number: int
    parameters: list[Tensor]
    shardings: list[Sharding]

    @property
    def nbytes(self) -> int:
        return nbytes_of(self.parameters)


def nbytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the outermost items of a model's lists that are small enough to be gathered, or recomputed, as one."""
    largest = _LARGE_SHARE * nbytes_of(model.parameters())

    def walk(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            has_lists = any(isinstance(each, _LISTS) for each in child.modules())
            is_item = isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_item and not (has_lists and nbytes_of(child.parameters()) > largest):
                yield child
            else:
                yield from walk(child)

    return [block for block in dict.fromkeys(walk(model)) if next(block.parameters(), None) is not None]


def units_of(model: nn.Module, shardings: dict[int, Sharding]) -> list[Unit]:
    """Divide a model's parameters into units. `shardings` maps each parameter's id to its sharding."""
    blocks, seen = set(blocks_of(model)), set[int]()
    small = min(_SMALL_SHARE * nbytes_of(model.parameters()), _SMALL_NBYTES)

    def parts(module: nn.Module) -> Iterator[list[Tensor]]:
        yield list(module.parameters(recurse=module in blocks))
        for child in () if module in blocks else module.children():
            yield from parts(child)

    groups: list[list[Tensor]] = []
    for part in parts(model):
        new = [parameter for parameter in part if id(parameter) not in seen]
        seen.update(map(id, new))
        if groups and (nbytes_of(new) <= small / 64 or nbytes_of(groups[-1]) + nbytes_of(new) <= small):
            groups[-1] += new
        elif new:
            groups.append(new)
    return [Unit(number, group, [shardings[id(each)] for each in group]) for number, group in enumerate(groups)]
