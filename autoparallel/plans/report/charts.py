"""The geometry of the report's charts, in percent of their width and height."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoparallel.plans.details import ACTIVITIES
from autoparallel.plans.report.phrases import ratio


class Span(NamedTuple):
    activity: str
    left: float
    width: float


def spans(samples: str) -> list[Span]:
    found, at = [], 0
    for letter, run in itertools.groupby(samples):
        length = len(list(run))
        if letter in ACTIVITIES:
            found.append(Span(ACTIVITIES[letter], percent(at, len(samples)), percent(length, len(samples))))
        at += length
    return found


def percent(part: float, whole: float) -> float:
    return round(min(max(100 * ratio(part, whole), 0), 100), 3)


def stacked_areas(series: Mapping[str, Sequence[int]], top: float) -> dict[str, str]:
    """Return the points of a polygon for each series, stacked from the bottom, in drawing order: tallest first."""
    areas: dict[str, str] = {}
    heights: list[int] = []
    for kind, values in series.items():
        heights = [a + b for a, b in itertools.zip_longest(heights, values, fillvalue=0)]
        if any(values):
            points = (f"{percent(at, len(heights) - 1):g},{100 - percent(h, top):.2f}" for at, h in enumerate(heights))
            areas[kind] = f"0,100 {' '.join(points)} 100,100"
    return dict(reversed(areas.items()))


def ticks(top: float, unit: float = 1) -> list[float]:
    """Return four to eight round multiples of `unit`, from zero up to `top`."""
    if not top / unit > 1e-30:
        return [0]
    magnitude = 10 ** math.floor(math.log10(top / unit / 4))
    step = unit * magnitude * next(factor for factor in (1, 2, 5, 10) if top / unit / (magnitude * factor) < 8)
    return [step * at for at in range(int(top / step) + 1)]
