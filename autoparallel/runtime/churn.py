"""Notice what keeps causing new captures."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from compat.python.guards import differences

Facts = dict[str, list[Any]]
_KEEPS_CHANGING, _CONSTANTLY = 2, 4


class Churn:
    """Counts the causes of new captures.

    `varying` names the values that graphs take as inputs in each step, so that a change of one needs no capture.
    """

    def __init__(self) -> None:
        self.varying: frozenset[str] = frozenset()
        self._fixed: set[str] = set()
        self._changes: Counter[str] = Counter()
        self._earlier: deque[Facts] = deque(maxlen=8)
        self._has_warned = False

    def note(self, facts: Facts) -> None:
        """Record the causes of a new capture: the facts in which it differs from the most similar earlier one.

        Guards whose value is a boolean or None are ignored, since such a switch causes at most one more capture.
        """
        changes = [(differences(old, facts), old.keys() ^ facts.keys()) for old in reversed(self._earlier)]
        causes, _ = min(changes, key=lambda pair: sum(map(len, pair)), default=([], set()))
        self._changes.update(name for name in causes if not isinstance(facts[name][-1], bool | None))
        self._earlier.append(facts)

    def candidates(self, facts: Facts) -> Iterator[frozenset[str]]:
        """Yield groups of values that change often and might become inputs.

        One attribute of many layers is one group.
        """
        often = {name for name, count in self._changes.items() if count >= _KEEPS_CHANGING}
        names = sorted((often - self._fixed) & facts.keys(), key=lambda name: (_attribute(name), name))
        return (frozenset(group) for _, group in itertools.groupby(names, _attribute))

    def settle(self, names: frozenset[str], vary: bool) -> None:
        self.varying = self.varying | names if vary else self.varying - names
        self._fixed.update(() if vary else names)

    @property
    def cause(self) -> str:
        """A sentence that names what has caused the most captures."""
        names = (name for name, _ in self._changes.most_common() if name not in self.varying)
        return f"Its graph keeps changing, with {next(names, 'its arguments')}."

    def warn(self) -> None:
        causes = [name for name, count in self._changes.items() if count >= _CONSTANTLY and name not in self.varying]
        if causes and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The model is captured again and again, which is slow, because {causes[0]} keeps changing. "
                "If you can, make it a tensor, or draw it with torch's random functions.",
                stacklevel=2,
            )


def _attribute(name: str) -> str:
    return name.rpartition(".")[2]
