"""Keep a step within its budget when it starts while `.grad` is still held, as under gradient accumulation.

A plan does not count those gradients, so that a loop which frees them pays nothing. The first call that finds them, and
has no room for them, plans again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from autoparallel.runtime.accumulation import gradient_nbytes
from autoparallel.runtime.captured import Capture, Headroom, Match
from autoparallel.runtime.captures import plan_again
from autoparallel.runtime.ranks.job import Job
from autoparallel.search.matching import stored_layouts
from autoparallel.search.settings import InfeasibleError
from autoparallel.search.workload import Workload
from autoparallel.units import format_nbytes


def _holds_gradients(match: Match) -> bool:
    pairs = zip(match.capture.state, match.live, strict=False)
    return any(role == "parameter" and tensor.grad is not None for (role, _), tensor in pairs)


def needs_room(match: Match) -> bool:
    """Return whether this rank holds gradients that the plan of a call may have no room for."""
    return not match.capture.headroom.is_settled and _holds_gradients(match)


def make_room(capture: Capture, model: nn.Module, constants: Mapping[str, Tensor], job: Job) -> None:
    """Give a capture a plan that counts the held gradients, and stores everything as before. Every rank calls this."""
    old = capture.plan
    settings = replace(job.settings, autocast=capture.mode.autocast, keeps_gradients=True)
    with job.peers.together():
        workload = Workload(model, replace(capture.joint, constants=dict(constants)), settings)
    inputs = {at: each.sharding.codes for at, each in capture.inputs.items()}
    constraints = replace(stored_layouts(old, workload), inputs=inputs, parameters=capture.storage)
    try:
        plan, placed = plan_again(old, workload, settings, constraints, job.peers)
    except InfeasibleError as error:  # the loop may yet free them between forward and backward
        nbytes = gradient_nbytes(capture.placed)
        refusal = (
            f"Backward adds to gradients from an earlier backward, which take {format_nbytes(nbytes)} of each device, "
            "and the budget has no room for them with the parameters stored as they are. Use microbatches in place of "
            f"accumulation, shard the parameters more, or call zero_grad() before forward. {error}"
        )
        capture.headroom = Headroom(True, refusal)
        return
    with job.peers.together():
        capture.adopt(plan, placed)


def require_room(match: Match) -> None:
    """Raise before a backward that would add to held gradients beyond the budget."""
    if (refusal := match.capture.headroom.refusal) and _holds_gradients(match):
        raise InfeasibleError(refusal)
