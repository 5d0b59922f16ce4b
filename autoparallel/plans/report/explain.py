"""Why a module has its layout."""

from __future__ import annotations

import contextlib
import fnmatch
import textwrap

from autoparallel.ir.sharding.placements import spell
from autoparallel.plans.data import PlanData
from autoparallel.plans.details import Decision
from autoparallel.plans.report import phrases
from autoparallel.plans.report.reading import Row, details_of, join
from autoparallel.plans.report.text import columns, printable, suggestion
from autoparallel.units import format_nbytes, format_seconds


def explain(plan: PlanData, name: str) -> str:
    if plan.is_in_parts:
        return _in_parts(plan, name)
    rows = _match(plan, Row(details_of(plan)["model"]), name)
    lines = []
    for row in rows:
        lines += [*_module(plan, row), ""]
    if any(decision["alternatives"] for row in rows for decision in row.module["decisions"]):
        lines += textwrap.wrap(f"Figures are predicted, for one device and one step. {phrases.HELD_FIXED}", 100)
    return printable(lines).rstrip()


def _in_parts(plan: PlanData, name: str) -> str:
    for path, region in plan.regions.items():
        with contextlib.suppress(ValueError):
            return f"In the region {path}:\n{explain(region, '*' if name == path else name.removeprefix(f'{path}.'))}"
    globs = (name, f"{name}.*", f"*.{name}", f"*.{name}.*")
    if not any(fnmatch.fnmatchcase(each, glob) for each in plan.parameters for glob in globs):
        raise ValueError(f"{name!r} matches no module and no parameter.{suggestion(name, plan.parameters)}")
    around = [path for path in plan.python if f"{name}.".startswith(f"{path}." * bool(path))]
    reason = (
        f" {max(around, key=len) or 'The model'} could not be planned: {plan.python[max(around, key=len)]}"
        if around
        else ""
    )
    return printable([f"{name} runs as Python, which gathers its weights as it reads them.{reason}"])


def _match(plan: PlanData, root: Row, pattern: str) -> list[Row]:
    """Return the rows that a name or glob matches, and the rows inside them that have a decision.

    The pattern may leave out the leading parts of a path.
    """
    rows = list(root.walk())
    by_name = {path: row for row in rows for path in (row.name, *row.paths)}
    by_name |= {name: by_name[owner] for name in plan.parameters if (owner := name.rpartition(".")[0]) in by_name}
    for row in rows:  # a tied weight is listed under its first name only
        tied = [decision["weight"] for decision in row.module["decisions"] if decision["weight"] in plan.parameters]
        by_name |= {join(path, weight.rpartition(".")[2]): row for path in row.paths for weight in tied}
    for glob in (pattern, f"*.{pattern}"):
        names = [pattern] if pattern in by_name else [name for name in by_name if fnmatch.fnmatchcase(name, glob)]
        if names:
            named = {by_name[name].name for name in names}
            whole = {by_name[name].name: by_name[name] for name in names if name not in plan.parameters}
            named |= {inner.name for row in whole.values() for inner in row.walk() if inner.module["decisions"]}
            return [row for row in rows if row.name in named]
    raise ValueError(f"{pattern!r} matches no module and no parameter of the plan.{suggestion(pattern, by_name)}")


def _module(plan: PlanData, row: Row) -> list[str]:
    module, paths = row.module, row.paths
    costs = [
        f"parameters {format_nbytes(module['parameter_nbytes'])}",
        f"compute {format_seconds(module['compute_seconds'])}",
        f"collectives {format_seconds(module['collective_seconds'])}",
        f"waiting {format_seconds(module['waiting_seconds'])}",
        phrases.redone(row),
    ]
    lines = [
        f"{row.name or 'The model'}: {f'{len(paths)} x ' * (len(paths) > 1)}{module['kind']}",
        f"  {', '.join(filter(None, costs))}",
    ]
    for name, tensor in plan.parameters.items():
        owner, _, short = name.rpartition(".")
        if owner in paths[:1]:
            lines.append(f"  {short}: {tensor.dtype} {list(tensor.shape)}, stored as {spell(tensor.placements)}")
    for decision in module["decisions"]:
        reads = f" with {decision['weight']}" if decision["weight"] else ""
        lines += [f"  {decision['op']}{reads}: {decision['layout']}", f"    Why: {why(plan, decision)}"]
        if decision["alternatives"]:
            heading = "Next best" + f", in all {decision['copies']} copies" * (decision["copies"] > 1)
            table = [(other["layout"], *phrases.extras(plan, other)) for other in decision["alternatives"]]
            lines += columns([(heading, "step time", "peak memory"), *table], "    ")
    return lines


def why(plan: PlanData, decision: Decision) -> str:
    others = decision["alternatives"]
    pin = f"the weight is pinned to {spell(tuple(decision['stored']))}, and " if decision["pinned"] else ""
    faster = [other for other in others if other["extra_seconds"] < 0]
    fitting = [other for other in faster if phrases.fits(plan, other)]
    if decision.get("unpriced"):
        return f"{pin}the time limit left no time to price other layouts."
    if not others:
        return f"{pin}the mesh, the shapes and the constraints leave no other layout."
    if not faster:
        return f"{pin}no other layout is faster in the solver's cost model."
    if not fitting:
        return f"{pin}the faster layouts listed are over the memory budget."
    saving = format_seconds(-fitting[0]["extra_seconds"])
    return (
        f"{pin}it was chosen with the whole plan. Taken alone, another layout that fits looks {saving} faster, "
        "but that leaves out overlap and constraints on the whole."
    )
