"""The phrases that the text and the HTML share."""

from __future__ import annotations

import math

from autoparallel.plans.data import PlanData
from autoparallel.plans.details import Alternative, Baseline, Details
from autoparallel.plans.report.reading import Row
from autoparallel.plans.report.text import abridge
from autoparallel.units import format_count, format_nbytes, format_seconds

HELD_FIXED = (
    "A next best layout changes one op, and is priced without simulating the step again. The op's weight, its backward "
    "and the light ops around it adapt; other modules' weights and heavy ops, and what is recomputed, stay as planned."
)


def ratio(part: float, whole: float) -> float:
    """Return `part / whole`, or zero if `whole` is about zero, as for a step that takes no time."""
    return part / whole if whole > 1e-30 else 0.0


def signed(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"


def mesh(plan: PlanData) -> str:
    return " x ".join(f"{name}={size}" for name, size in zip(plan.axis_names, plan.mesh_shape, strict=True))


def devices(plan: PlanData) -> str:
    return f"{math.prod(plan.mesh_shape)} x {plan.cluster}"


def parameter_count(plan: PlanData) -> str:
    packed = plan.details.get("quantized", {})
    stored = sum(math.prod(tensor.shape) for tensor in plan.parameters.values())
    return format_count(stored + packed.get("weights", 0) - packed.get("nbytes", 0))


def throughput(plan: PlanData, details: Details) -> str:
    return f"{format_count(ratio(details['batch_size'], plan.step_time))} {details['batch_unit']}/s"


def savings(plan: PlanData) -> list[str]:
    """Describe the tokens and the outputs that the plan does not compute."""
    lines = []
    if padding := plan.padding:
        labelled = [count for at, count in enumerate(padding.counts) if at in padding.losses]
        others = [count for at, count in enumerate(padding.counts) if at not in padding.losses]
        computed = min(max(others, default=padding.given), padding.given)
        loss = "".join(f", and the loss on {count:,}" for count in labelled[:1])
        share = f"{1 - computed / padding.given:.0%} padding"
        lines.append(
            f"Unpadded: priced for {share}, with {computed:,} of a rank's {padding.given:,} tokens computed{loss}"
        )
    if plan.left_out:
        lines.append(f"Left out until read: {abridge([name.removeprefix('output.') for name in plan.left_out], 70)[0]}")
    return lines


def setup(details: Details) -> str:
    settings = (f"{name} {value}" for name, value in details["settings"].items())
    return ", ".join([f"{details['batch_size']:,} {details['batch_unit']} a step", *settings])


def execution(plan: PlanData) -> dict[str, str]:
    """Describe the plan's microbatch and pipeline configuration under its title, or return nothing if it has none."""
    if (loop := plan.loop) is None:
        return {}
    words = [f"{plan.microbatches} microbatch{'es' * (plan.microbatches > 1)}"]
    if loop.stage_axis is not None:
        stages = plan.mesh_shape[loop.stage_axis]
        rounds = (len(loop.cuts) + 1) // stages
        words[0] += f" through {stages} stages over {plan.axis_names[loop.stage_axis]}"
        words += [f"{rounds} chunks a stage{' in a V' * loop.folds}"] * (rounds > 1)
        words += ["weight gradients deferred"] * loop.defers
    words += ["weights cast for each"] * loop.recasts
    return {"microbatches": ", ".join(words + ["statistics per microbatch allowed"] * loop.estimates)}


def offloading(plan: PlanData) -> dict[str, str]:
    """Describe what the plan keeps in the host's memory under its title, or return nothing if it offloads nothing."""
    kinds = plan.offload.host_nbytes.items() if plan.offload else ()
    return {"on the host": ", ".join(f"{kind} {format_nbytes(nbytes)}" for kind, nbytes in kinds)} if kinds else {}


def imbalance(details: Details) -> str:
    """Describe the experts' load imbalance that the plan allows, or return "" if no token is sent to an expert."""
    if (found := details.get("imbalance")) is None:
        return ""
    room = "any routing" if found["room"] >= found["worst"] else f"{found['room']:.3g} times"
    return f"the busiest experts are priced at {found['priced']:.3g} times an even load; memory has room for {room}"


def versus(plan: PlanData, baseline: Baseline) -> str:
    if baseline["step_time"] is None:
        return "does not fit"
    excess = round(ratio(baseline["step_time"] - plan.step_time, plan.step_time), 3)
    return (
        f"{abs(excess):.1%} {'slower' if excess > 0 else 'faster'} than this plan" if excess else "as fast as this plan"
    )


def redone(row: Row) -> str:
    """Describe what backward recomputes or gathers again in a module to save memory."""
    copies = len(row.paths)
    counts = {"recomputes": row.module["recomputed_copies"], "regathers weights": row.module["regathered_copies"]}
    return ", ".join(what + f" in {count} of {copies}" * (copies > 1) for what, count in counts.items() if count)


def fits(plan: PlanData, alternative: Alternative) -> bool:
    return plan.peak_memory + alternative["extra_nbytes"] <= plan.memory_budget


def extras(plan: PlanData, alternative: Alternative) -> tuple[str, str]:
    """Return the extra time and the extra memory of an alternative, as texts."""
    seconds = alternative["extra_seconds"]
    return (
        f"{signed(format_seconds(seconds))} ({ratio(seconds, plan.step_time):+.1%})",
        signed(format_nbytes(alternative["extra_nbytes"])) + ("" if fits(plan, alternative) else " (over the budget)"),
    )
