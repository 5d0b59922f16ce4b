"""What differs between two plans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from autoparallel.ir.sharding.placements import spell
from autoparallel.plans.data import PlanData
from autoparallel.plans.details import Details
from autoparallel.plans.report import phrases
from autoparallel.plans.report.reading import Row, details_of, fold_paths
from autoparallel.plans.report.text import columns, printable
from autoparallel.units import format_nbytes, format_seconds

_CLEARLY_FASTER = 0.995


def compare(first: PlanData, second: PlanData, names: tuple[str, str]) -> str:
    if first == second:
        return "The plans are identical."
    lines = _figures(first, second, names)
    for title, old, new in (
        ("Layouts", _layouts(details_of(first)), _layouts(details_of(second))),
        ("Stored placements", _placements(first), _placements(second)),
    ):
        lines += ["", *_section(title, old, new)]
    return printable(lines)


def beside(theirs: PlanData, ours: PlanData) -> str:
    """Return a text that compares a plan held to the user's layout with the best plan found without it."""
    if ours.total_time >= _CLEARLY_FASTER * theirs.total_time:
        return "No other layout was found that is predicted faster."
    old, new = details_of(theirs)["seconds"], details_of(ours)["seconds"]
    gains = {name: old.get(name, 0) - new.get(name, 0) for name in {**old, **new}}
    gains["the optimizer's update"] = theirs.optimizer_time - ours.optimizer_time
    most = max(gains, key=gains.__getitem__)
    verdict = (
        f"Without your layout, the step is predicted {theirs.total_time / ours.total_time:.2f} times as fast. "
        f"The largest gain is {format_seconds(gains[most])} less of {most}."
    )
    return printable([verdict, "", *_figures(theirs, ours, ("yours", "ours"))])


def _figures(first: PlanData, second: PlanData, names: tuple[str, str]) -> list[str]:
    a, b = details_of(first), details_of(second)
    rows: list[Sequence[str]] = [("", f"A: {names[0]}", f"B: {names[1]}", "")]
    facts = _facts(first, a), _facts(second, b)
    rows += [(name, old, new, "") for name, old, new in _changes(*facts)]
    rows += _amounts(
        {"predicted step time": first.step_time}, {"predicted step time": second.step_time}, format_seconds
    )
    rows += _amounts(a["seconds"], b["seconds"], format_seconds, "  ")
    if first.optimizer_time or second.optimizer_time:
        updates = ({"predicted optimizer update": plan.optimizer_time} for plan in (first, second))
        rows += _amounts(next(updates), next(updates), format_seconds)
    rows.append(("predicted throughput", phrases.throughput(first, a), phrases.throughput(second, b), ""))
    peaks = ({"predicted peak memory": plan.peak_memory} for plan in (first, second))
    rows += _amounts(next(peaks), next(peaks), format_nbytes)
    rows += _amounts(a["peak_nbytes"], b["peak_nbytes"], format_nbytes, "  ")
    return columns(rows, "")


def _facts(plan: PlanData, details: Details) -> dict[str, str]:
    return {
        "model": f"{plan.model}, {phrases.parameter_count(plan)} parameters",
        "devices": phrases.devices(plan),
        "mesh": phrases.mesh(plan),
        "roles": ", ".join(plan.roles) or "not recorded",
        "memory budget": format_nbytes(plan.memory_budget),
        "batch": f"{details['batch_size']:,} {details['batch_unit']}",
        **phrases.execution(plan),
        **phrases.offloading(plan),
        **details["settings"],
    }


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[tuple[str, str, str]]:
    triples = [(name, old.get(name, "absent"), new.get(name, "absent")) for name in {**old, **new}]
    return [triple for triple in triples if triple[1] != triple[2]]


def _amounts(
    old: Mapping[str, float], new: Mapping[str, float], show: Callable[[float], str], indent: str = ""
) -> list[Sequence[str]]:
    return [
        (indent + name, show(a), show(b), f"{phrases.ratio(b - a, a):+.1%}" if a and a != b else "")
        for name in {**old, **new}
        for a, b in [(old.get(name, 0), new.get(name, 0))]
        if a or b
    ]


def _layouts(details: Details) -> dict[str, str]:
    found: dict[str, list[str]] = defaultdict(list)
    for row in Row(details["model"]).walk():
        for decision in row.module["decisions"]:
            for path in row.paths:
                found[path + row.label(decision).removeprefix(row.name)].append(decision["layout"])
    return {name: "; ".join(layouts) for name, layouts in found.items()}


def _placements(plan: PlanData) -> dict[str, str]:
    return {name: spell(tensor.placements) for name, tensor in (plan.parameters | plan.inputs | plan.outputs).items()}


def _section(title: str, old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, a, b in _changes(old, new):
        groups[a, b].append(name)
    lines = [f"{title} that differ" if groups else f"{title} are the same."]
    for (a, b), names in groups.items():
        lines += [*(f"  {name}" for name in fold_paths(names)), f"    A: {a}", f"    B: {b}"]
    return lines
