"""Say why no plan exists, and what would save the memory that it lacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from autoparallel.cost.memory import local_nbytes
from autoparallel.cost.optimizer import OPTIMIZERS, Shard, update_of
from autoparallel.ir.nodes import Node, Value
from autoparallel.ir.sharding.layout import layout_of
from autoparallel.ir.sharding.placements import at_home, spell
from autoparallel.options import AUTO
from autoparallel.schedule.placed import Placed
from autoparallel.search.on_host import host_budget
from autoparallel.search.restrictions import pinned
from autoparallel.search.settings import Constraints, InfeasibleError, Settings
from autoparallel.search.simulation import Prediction
from autoparallel.search.solver.problem import Problem
from autoparallel.search.usage import MOST_STORED
from autoparallel.search.workload import Workload
from autoparallel.units import format_nbytes

# The shares of the budget from which the outputs are mentioned, in an error and in a plan that fits.
_NOTABLE_SHARE, _COSTLY_SHARE = 0.05, 0.1
_SMALL_OPTIMIZERS = ("adamw8bit", "adafactor", "muon")
_FOUR_BIT_NBYTES = 0.52  # for each weight, with its share of the scales
# A feature that saves memory adds a function here, which returns advice to use it, or "" if it would not help.
REMEDIES: list[Callable[[Workload, Settings], str]] = []


def out_of_time(failures: Iterable[Exception] = ()) -> TimeoutError:
    """Return the error for a search that was cut short. It repeats what the leanest of its failures so far advises."""
    message = "No plan that fits was found within the time limit, though there may be one. Raise time_limit."
    too_large = (each for each in failures if isinstance(each, InfeasibleError) and each.smallest_nbytes < math.inf)
    leanest = min(too_large, key=lambda error: error.smallest_nbytes, default=None)
    return TimeoutError(f"{message} Among those that were tried: {leanest}" if leanest else message)


def share_out_of_reach(workload: Workload, problem: Problem, constraints: Constraints) -> InfeasibleError:
    low, high = constraints.parameter_share or (None, None)
    total = workload.graph.parameter_nbytes or 1
    least, most = (sum(pick(rows[0, MOST_STORED]) for rows in problem.usage) / total for pick in (min, max))
    limiter = f"The shapes and the pins on {', '.join(constraints.pins)}" if constraints.pins else "The shapes"
    return InfeasibleError(
        f"No plan meets the parameter memory constraint (low={low}, high={high}). {limiter} let a rank hold from "
        f"{least:.4g} to {most:.4g} of the parameter bytes, in steps of whole tensors."
    )


def no_fit(
    workload: Workload,
    settings: Settings,
    constraints: Constraints,
    budget: int,
    leanest: Placed,
    simulation: Prediction,
) -> InfeasibleError:
    kind, nbytes = max(simulation.peak_by_kind.items(), key=lambda item: item[1])
    message = (
        f"No plan fits in {format_nbytes(budget)} per device; the smallest budget that fits is "
        f"{format_nbytes(simulation.peak_memory, round_up=True)} ({simulation.peak_memory} bytes). "
        f"The largest share is {kind} ({format_nbytes(nbytes)})."
    )
    if settings.held_nbytes and not constraints.budget_nbytes:
        message += (
            f" Other tensors hold {format_nbytes(settings.held_nbytes)} of the device: keep the original model on the "
            "CPU or on meta, or give a memory budget if they are freed before the first step."
        )
    held = []
    for item, codes in pinned(workload, constraints).items():
        if isinstance(item, Value) or item.kind == "parameter":
            value = item.result if isinstance(item, Node) else item
            layout = layout_of(leanest.sub_axes.spread(at_home(codes)), value.shape, leanest.mesh)
            name = str(item.key) if isinstance(item, Node) else f"the output of {value.node.module}"
            held.append((local_nbytes(value, layout, leanest.mesh), name, codes))
    if held:
        nbytes, name, codes = max(held)
        message += f" The largest pinned item is {name} ({format_nbytes(nbytes)}), pinned to {spell(codes)}. Unpin it."
    remedies = _remedies(workload, settings, budget, leanest, simulation.peak_by_kind)
    if leanest.offloaded:
        message += " That is with offloading."
    elif settings.cluster.is_gpu and settings.offload != AUTO:
        message += ' Offloading is off; offload="auto" allows it.'
    changes = _what_would_fit(settings, leanest, simulation, 0, budget)
    return InfeasibleError(f"{message} {remedies[:1].upper()}{remedies[1:]} {changes}", simulation.peak_memory)


def no_room_on_host(
    settings: Settings, budget: int, placed: Placed, simulation: Prediction, needed: Mapping[str, int]
) -> InfeasibleError:
    """Return the error for a plan that fits the device only by offloading more than the host has room for."""
    total, room = sum(needed.values()), host_budget(settings.cluster)
    kinds = ", ".join(f"{kind} {format_nbytes(nbytes)}" for kind, nbytes in needed.items())
    changes = _what_would_fit(settings, placed, simulation, total, budget + room)
    return InfeasibleError(
        f"No plan fits in {format_nbytes(budget)} per device without more of the host's memory than there is. Each "
        f"device would offload {format_nbytes(total)} ({kinds}), and may use {format_nbytes(room)} of its share of "
        f"{format_nbytes(settings.cluster.host_memory_nbytes)}. {changes}"
    )


def _what_would_fit(settings: Settings, placed: Placed, simulation: Prediction, on_host: int, room: int) -> str:
    """Return a sentence with the devices, optimizers and quantisation that are estimated to save enough memory.

    If `on_host` gives the bytes that are offloaded, `room` is that of a device and its host together.
    """
    graph, cluster, mesh = placed.graph, settings.cluster, placed.mesh
    shards = {node: Shard.of(node.result, placed.layout(node.result), mesh) for node in graph.of_kind("parameter")}
    shards = {node: shards[node] for node in placed.on_fullest_stage({node: x.nbytes for node, x in shards.items()})}
    counted = {node: shard for node, shard in shards.items() if on_host or node not in placed.offloaded}
    updated = [shard for node, shard in counted.items() if node in graph.trained]
    needed, peak = simulation.peak_memory + on_host, simulation.peak_by_kind
    is_at_update = not placed.offloaded and peak["gradients"] >= sum(shard.nbytes for shard in updated)
    updates = {name: update_of(each, updated, mesh, cluster) for name, each in OPTIMIZERS.items()}
    states = {
        name: each.state_nbytes + min(each.scratch_nbytes, peak["temporaries"] * is_at_update)
        for name, each in updates.items()
    }
    saved = {f'optimizer="{name}"': states[settings.optimizer] - states[name] for name in _SMALL_OPTIMIZERS}
    trained, frozen = (
        [shards[x] for x in graph.trained if x in shards],
        [counted[x] for x in counted.keys() - graph.trained],
    )
    packing = sum(x.nbytes - _FOUR_BIT_NBYTES * x.numel for x in frozen if x.itemsize > 1)
    training = states[settings.optimizer] + sum(2 * x.nbytes - _FOUR_BIT_NBYTES * x.numel for x in trained)
    if 2 * sum(x.numel for x in trained) > sum(x.numel for x in shards.values()):
        saved["LoRA on weights quantised to 4 bits"] = int(packing + training)
    else:
        saved["the frozen weights quantised to 4 bits"] = int(packing)
    devices, node = math.ceil(math.prod(mesh) * needed / room), cluster.devices_per_node
    devices = -(-devices // node) * node if devices > node else 1 << (devices - 1).bit_length()
    found = [f"{devices} devices", *(text for text, nbytes in saved.items() if needed - nbytes <= room)]
    return f"It is estimated to fit with{' any of' * (len(found) > 1)}: {'; '.join(found)}."


def _remedies(workload: Workload, settings: Settings, budget: int, leanest: Placed, peak: dict[str, int]) -> str:
    """Return the advice that applies to this model and to what takes its memory, as text for the error."""
    state = sum(peak[kind] for kind in ("parameters", "optimizer", "gradients"))
    if state > budget:
        return f"add devices: the parameters, their gradients and the optimizer alone take {format_nbytes(state)}."
    found = [_loss_only(workload, settings)] if _returned_nbytes(leanest) > _NOTABLE_SHARE * budget else []
    found = [text for text in (*found, *(remedy(workload, settings) for remedy in REMEDIES)) if text]
    return (
        f"{'; '.join([*found, 'add devices'])}; or shrink the batch." if found else "add devices, or shrink the batch."
    )


def advice_on_outputs(workload: Workload, settings: Settings, budget: int, placed: Placed) -> str:
    """Return advice for a plan that fits, if it gives much of its memory to outputs that training may not need."""
    returned = _returned_nbytes(placed)
    if workload.per_rank or returned <= _COSTLY_SHARE * budget or not (remedy := _loss_only(workload, settings)):
        return ""
    held = format_nbytes(returned * (1 + settings.keeps_outputs))
    return f"The model's outputs take {held} of each device. If training does not read them, {remedy}."


def _returned_nbytes(placed: Placed) -> int:
    sinks = placed.graph.of_kind("output")
    return sum(local_nbytes(node.operands[0], placed.operand_layout(node, 0), placed.mesh) for node in sinks)


def _loss_only(workload: Workload, settings: Settings) -> str:
    """Return the advice to compute no other output, or "" if the user has chosen them or there is no loss."""
    tangent, tree = workload.whole.loss_tangent, workload.whole.joint.output_tree
    if settings.outputs is not None or not tangent:
        return ""
    keys = [key for key, child in zip(tree.keys, tree.children, strict=True) for _ in child.paths]
    return next((f"compute only the loss, with outputs=({key!r},)" for key in keys[int(tangent.key or 0) :]), "")
