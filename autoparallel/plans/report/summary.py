"""Summarise a plan as text that fits on one screen."""

from __future__ import annotations

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.plans.data import PlanData
from autoparallel.plans.details import Details
from autoparallel.plans.report import phrases
from autoparallel.plans.report.reading import Row, details_of
from autoparallel.plans.report.text import abridge, columns, printable
from autoparallel.units import format_nbytes, format_seconds

_MAX_LAYOUT_ROWS = 20
_NAMES_WIDTH, _STAGE_WIDTH, _MAX_STAGE_ROWS = 44, 70, 8
_PROOFS = {"ilp": ", by the ILP", "reductions": ", with no ILP"}


def summarise(plan: PlanData) -> str:
    verdict = "Fits" if plan.peak_memory <= plan.memory_budget else "Does not fit"
    title = (
        f"{plan.model}, {phrases.parameter_count(plan)} parameters, on {phrases.devices(plan)} ({phrases.mesh(plan)})"
    )
    memory = (
        f"{verdict}: predicted peak {format_nbytes(plan.peak_memory)} per device, "
        f"of a budget of {format_nbytes(plan.memory_budget)}"
    )
    time = f"Predicted step: {format_seconds(plan.step_time)} forward and backward"
    if plan.is_in_parts:
        return printable([title, "", memory, *_parts(plan)])
    names, proof = SubAxes.of(plan.mesh_shape, plan.sub_axes).names(plan.axis_names), _PROOFS.get(plan.solver, "")
    try:
        details = details_of(plan)
    except ValueError as error:
        return printable([title, memory, time, str(error)])
    return printable(
        [
            title,
            f"  {phrases.setup(details)}",
            *(f"  {line}" for line in phrases.savings(plan)),
            *(f"  {text}" for text in phrases.execution(plan).values()),
            "",
            memory,
            "  " + ", ".join(f"{kind} {format_nbytes(n)}" for kind, n in details["peak_nbytes"].items() if n),
            *(f"  {title}, for each device: {text}" for title, text in phrases.offloading(plan).items()),
            *[f"  {phrases.imbalance(details)}"] * ("imbalance" in details),
            f"{time}, {phrases.throughput(plan, details)}, {details['utilisation']:.0%} utilisation",
            "  " + ", ".join(f"{kind} {format_seconds(s)}" for kind, s in details["seconds"].items() if s),
            f"  proven within {plan.gap:.1%} of the cheapest plan in the solver's cost model{proof}",
            *(f"  among those in which {names[axis]} does what {names[axis - 1]} does" for axis in plan.joined_axes),
            *(f"  plain {style['name']}: {phrases.versus(plan, style)}" for style in details["baselines"][:1]),
            *[f"Predicted optimizer update: {format_seconds(plan.optimizer_time)}"] * bool(plan.optimizer_time),
            *_stages(plan, details),
            "",
            "Layout"
            + "".join(
                f", with {name} as {' x '.join(map(str, sizes))}"
                for name, sizes in zip(plan.axis_names, plan.sub_axes, strict=False)
                if len(sizes) > 1
            ),
            *_layout(details),
            *_fallbacks(details),
            *["", plan.advice] * bool(plan.advice),
        ]
    )


def _parts(plan: PlanData) -> list[str]:
    if not (plan.regions or plan.python):
        return ["Nothing is planned yet: the first call does that."]
    rows = [
        row
        for path, each in plan.regions.items()
        for row in (
            (path, f"{phrases.parameter_count(each)} parameters", f"predicted step {format_seconds(each.step_time)}"),
            *((f"  {line}",) for line in phrases.savings(each)),
        )
    ]
    paths = defaultdict(list)
    for path, reason in plan.python.items():
        paths[reason].append(path or plan.model)
    reasons = (f"{abridge(names, 70)[0]}: {reason}" for reason, names in paths.items())
    return [
        *["", "Planned regions, each with its own plan in `regions`", *columns(rows)] * bool(rows),
        "",
        "Runs as Python, with sharded weights. The predictions leave out its time and its activations.",
        *(
            line
            for reason in reasons
            for line in textwrap.wrap(
                reason,
                116,
                initial_indent="  ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        ),
    ]


def _stages(plan: PlanData, details: Details) -> list[str]:
    rows: list[tuple[str, ...]] = [
        (
            str(at),
            format_nbytes(stage["peak_memory"]),
            f"{phrases.ratio(stage['bubble_seconds'], plan.step_time):.0%} idle",
            abridge(stage["modules"], _STAGE_WIDTH)[0] if stage["modules"] else "no weights",
        )
        for at, stage in enumerate(details.get("stages", ()))
    ]
    if len(rows) > _MAX_STAGE_ROWS:
        rows[_MAX_STAGE_ROWS - 2 : -1] = [(f"... and {len(rows) - _MAX_STAGE_ROWS + 1} more",)]
    return ["", "Stages, with their predicted peaks", *columns(rows)] if rows else []


def _layout(details: Details) -> list[str]:
    rows: list[tuple[str, ...]] = []
    for block, items in itertools.groupby(_decisions(Row(details["model"])), key=lambda item: item[0]):
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for _, name, layout in items:
            names[layout][name] = None
        if block:
            copies = f"{len(block.paths)} x {block.module['kind']}"
            rows.append((f"{block.name}: {'; '.join(filter(None, [copies, phrases.redone(block)]))}",))
        for layout in names:
            lines = abridge(list(names[layout]), _NAMES_WIDTH, max_lines=3)
            rows += [("  " * bool(block) + lines[0], layout), *(("  " * bool(block) + f"  {n}", "") for n in lines[1:])]
    if len(rows) > _MAX_LAYOUT_ROWS:
        rows[_MAX_LAYOUT_ROWS - 1 :] = [(f"... and {len(rows) - _MAX_LAYOUT_ROWS + 1} more rows; see explain",)]
    return columns(rows or [("no weights and no heavy ops",)])


def _decisions(row: Row, block: Row | None = None) -> Iterator[tuple[Row | None, str, str]]:
    """Yield each decision as its outermost folded block, its name within that block, and its layout."""
    block = block or (row if len(row.module["names"]) > 1 and row.children else None)
    for decision in row.module["decisions"]:
        label = row.label(decision)
        yield block, label.removeprefix(block.name).lstrip(".") or label if block else label, decision["layout"]
    for child in row.children:
        yield from _decisions(child, block)


def _fallbacks(details: Details) -> list[str]:
    ops = [fallback["op"] for fallback in details["fallbacks"]]
    return ["", f"Replicated for lack of a sharding rule: {abridge(ops, 70)[0]}"] if ops else []
