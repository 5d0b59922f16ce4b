"""A plan as one HTML page that needs no script, no network and no other file."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

import jinja2

from autoparallel.ir.sharding.placements import spell
from autoparallel.plans.data import PlanData
from autoparallel.plans.details import ACTIVITIES
from autoparallel.plans.report import charts, phrases
from autoparallel.plans.report.explain import why
from autoparallel.plans.report.reading import Row, details_of, fold_names
from autoparallel.plans.report.sizes import Size, efficiency, ideal_rate
from autoparallel.plans.report.text import spell_out
from autoparallel.units import format_count, format_nbytes, format_seconds

# The memory chart reaches up to the budget, unless the step's peak is less than this fraction of the budget.
_LEAST_HEIGHT = 0.2
_HEADROOM = 1.1


def render(plan: PlanData, sizes: Sequence[Size] = ()) -> str:
    """Return the report of a plan. With `sizes`, it starts with a chart that compares them."""
    ideals = [ideal_rate(size, sizes) for size in sizes]
    rate_top = _HEADROOM * max([*ideals, *(size.rate for size in sizes)], default=0)
    details = details_of(plan)
    shows_budget = plan.peak_memory >= _LEAST_HEIGHT * plan.memory_budget
    top = _HEADROOM * max(plan.peak_memory, plan.memory_budget * shows_budget, 1)
    return _template().render(
        plan=plan,
        details=details,
        sizes=[(size, ideal, efficiency(size, sizes)) for size, ideal in zip(sizes, ideals, strict=True)],
        rate_top=rate_top,
        rate_ticks=charts.ticks(rate_top),
        root=Row(details["model"]),
        phrases=phrases,
        why=why,
        fold_names=fold_names,
        activities=[
            name for key, name in ACTIVITIES.items() if any(key in lane["samples"] for lane in details["timeline"])
        ],
        lanes={lane["name"]: charts.spans(lane["samples"]) for lane in details["timeline"]},
        time_ticks=charts.ticks(plan.step_time),
        shows_budget=shows_budget,
        memory_top=top,
        memory_ticks=charts.ticks(top, 1024 ** int(math.log(top, 1024))),
        areas=charts.stacked_areas(details["memory"], phrases.ratio(1000 * top, plan.peak_memory)),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: spell_out(value) if type(value) is str else value,
    )
    environment.filters.update(
        nbytes=format_nbytes,
        seconds=format_seconds,
        count=format_count,
        spell=spell,
        slug=_slug,
        percent=charts.percent,
    )
    return environment.get_template("report.html")


def _slug(text: str) -> str:
    """Return a CSS class name made from a phrase's first word."""
    return re.split("[^a-z-]", text.lower())[0]
