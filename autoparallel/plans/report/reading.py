"""Validate a plan's details, and present its folded module tree as rows."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from autoparallel.plans.data import PlanData
from autoparallel.plans.details import Decision, Details, Module


def details_of(plan: PlanData) -> Details:
    if plan.is_in_parts:
        raise ValueError("This plan is of a model that runs partly as Python. Print it, or use one of its `regions`.")
    try:
        return msgspec.convert(plan.details, Details)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The plan's details are damaged: {error}. It still applies; plan again to read it.") from None


class Row(NamedTuple):
    """An entry of the module tree. `steps` holds, for each depth down to it, the names of the siblings folded there."""

    module: Module
    steps: tuple[Sequence[str], ...] = ()

    @property
    def name(self) -> str:
        """The entry's path with its numbered siblings folded, as in `model.layers.0-31.mlp`."""
        return ".".join(map(fold_names, self.steps))

    @property
    def paths(self) -> list[str]:
        return [".".join(path) for path in itertools.product(*self.steps)]

    @property
    def children(self) -> list[Row]:
        return [Row(child, (*self.steps, child["names"])) for child in self.module["children"]]

    def walk(self) -> Iterator[Row]:
        yield self
        for child in self.children:
            yield from child.walk()

    def label(self, decision: Decision) -> str:
        """Return the name under which a decision is listed: the module's, with the weight or the op where needed."""
        if self.name and decision["weight"] and len(self.module["decisions"]) == 1:
            return self.name
        if decision["weight"]:
            return join(self.name, decision["weight"])
        return f"{self.name}({decision['op']})"


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def fold_names(names: Sequence[str]) -> str:
    """Join names and fold runs of numbers, so that 0, 1, 2 and 5 become `0-2,5`."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name.isdecimal() and runs[-1][-1] == str(int(name) - 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def fold_paths(paths: Sequence[str]) -> list[str]:
    """Fold the paths that differ only in their first number into one, as in `layers.0-31.mlp`."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in paths:
        match = re.search(r"(?<![^.])[0-9]+(?![^.(])", path)
        before, number, after = (path[: match.start()], match[0], path[match.end() :]) if match else (path, "", "")
        numbers[before, after].append(number)
    return [before + fold_names(found) + after for (before, after), found in numbers.items()]
