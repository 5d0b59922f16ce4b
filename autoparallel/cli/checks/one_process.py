"""Check a captured graph against eager mode."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from autoparallel.cli.checks.reference import Reference
from autoparallel.cli.checks.step import Verdict, collect, map_inputs
from autoparallel.cost.cluster import host_nbytes
from autoparallel.search.request import ForwardInputs
from autoparallel.units import format_nbytes
from compat.capture import capture_joint, module_of


def obstacle(model: Any, copies: int, will_build: bool, device_type: str = "cpu") -> str | None:
    """Return why `copies` of the model's weights cannot run here, or None if they can.

    With `will_build`, a `meta` model stands for a real one.
    """
    parameters = list(module_of(model).parameters())
    if not will_build and any(parameter.device.type not in ("cpu", device_type) for parameter in parameters):
        return "the model needs real weights on the CPU."
    needed = copies * sum(parameter.nbytes for parameter in parameters)
    present = host_nbytes()
    if needed > present:
        return (
            f"it needs about {format_nbytes(needed)} and this machine has {format_nbytes(present)}. Use fewer layers."
        )
    return None


def check_capture(model: Any, inputs: ForwardInputs, route: str, dynamic: bool = False) -> Verdict:
    reference = Reference(model, inputs)
    joint = capture_joint(reference.model, inputs.args, inputs.kwargs, route, dynamic)
    tangents = [reference.tangents.get(slot.index or 0) for slot in joint.inputs if slot.role == "tangent"]
    fresh = map_inputs(inputs)
    by_role: dict[str, dict[Any, Any]] = defaultdict(dict)
    for slot, value in joint.run_slots(fresh.args, fresh.kwargs, tangents).items():
        by_role[slot.role][slot.name or slot.index] = value
    output = joint.output_tree.unflatten([by_role["output"].get(at, x) for at, x in enumerate(joint.output_leaves)])
    errors = reference.errors(
        collect(reference.model, output, by_role["parameter_gradient"], by_role["input_gradient"])
    )
    passed = not reference.wrong(errors)
    return Verdict(
        passed, [f"{'Equals' if passed else 'Differs from'} eager: {reference.tally(errors)}.", *reference.notes()]
    )
