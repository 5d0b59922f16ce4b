"""The leaner forms of a captured graph: without the outputs that nobody reads, and without the batch's padding."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoparallel.ir.nodes import Node, is_inexact
from autoparallel.ir.sharding.layout import Shape
from autoparallel.options import UNPADDING
from autoparallel.passes.order import Savings
from autoparallel.passes.unpadding.unpad import Unpadding
from autoparallel.passes.weightless import Sources
from autoparallel.plans.data import PaddingPlan, PlanData
from autoparallel.runtime.regions.unread import optional_outputs, with_their_aliases
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from compat import JointGraph


class Form(NamedTuple):
    """A form of a graph. `unpadding` is None if it runs on the padded batch."""

    workload: Workload
    left_out: Mapping[str, int]
    unpadding: Unpadding | None = None

    def padding(self, given_tokens: int) -> PaddingPlan | None:
        """Return what a plan records of the lists. `given_tokens` counts the batch's positions, padding included."""
        if not (found := self.unpadding):
            return None
        losses = tuple(at for at, each in enumerate(found.sets) if each.is_loss)
        return PaddingPlan(found.counts, losses, given_tokens, found.is_free)


class Forms:
    """Builds the forms of one captured graph. `is_model` says whether the caller gets its outputs."""

    def __init__(self, whole: Workload, settings: Settings, is_model: bool) -> None:
        self.whole, self._settings = whole, settings
        self._built: dict[Any, Form] = {}
        is_lean = UNPADDING not in settings.without
        self.optional = optional_outputs(whole) if is_lean and is_model and settings.outputs is None else {}
        # Tokens come as a matrix of integers, or as vectors with a mask.
        inputs = [node.result for node in whole.graph.of_kind("input")]
        has_vectors = any(value.ndim == 3 for value in inputs)
        self._may_unpad = is_lean and any(x.ndim == 2 and (has_vectors or not is_inexact(x.dtype)) for x in inputs)

    def built_for(self, plan: PlanData) -> Form | None:
        return self._built.get((plan.left_out, plan.padding))

    def under(self, plan: PlanData, sources: Sources, device: torch.device) -> Form:
        """Return the form that a plan is for."""
        if not (form := self.built_for(plan)):
            counts = plan.padding.counts if plan.padding else None
            form = self.unpadded(plan.left_out, sources, device, counts) if counts else self.padded(plan.left_out)
            self._remember(plan, form)
        return form

    def keep(self, plan: PlanData, form: Form) -> None:
        """Remember a form for a plan that leaves the same outputs out, unless that is for other lists of tokens."""
        if (form.unpadding and form.unpadding.counts) == (plan.padding and plan.padding.counts):
            self._remember(plan, form)

    def _remember(self, plan: PlanData, form: Form) -> None:
        self._built = dict([*self._built.items(), ((plan.left_out, plan.padding), form)][-2:])  # one may be a trial's

    def padded(self, left_out: Collection[str]) -> Form:
        outputs = self._left_out(left_out)
        return Form(self._workload(Savings(frozenset(outputs.values()))) if outputs else self.whole, outputs)

    def unpadded(
        self, left_out: Collection[str], sources: Sources, device: torch.device, counts: Sequence[int] = ()
    ) -> Form:
        """Return the form that runs on lists of tokens, or the padded one if there is no proof for that."""
        if not self._may_unpad:
            return self.padded(left_out)
        outputs, trusts = self._left_out(left_out), not self.whole.joint.has_custom_backward
        unpadding = Unpadding(sources, device, counts, trusts, self._settings.compile)
        workload = self._workload(Savings(frozenset(outputs.values()), unpadding))
        return Form(workload if outputs or unpadding else self.whole, outputs, unpadding or None)

    def _left_out(self, names: Collection[str]) -> dict[str, int]:
        found = with_their_aliases([at for name, at in self.optional.items() if name in names], self.whole.joint)
        return {name: at for name, at in self.optional.items() if at in found}

    def _workload(self, savings: Savings) -> Workload:
        return Workload(self.whole.model, self.whole.joint, self._settings, savings=savings)


def sources_of(joint: JointGraph, leaves: Sequence[Any], live: Sequence[Any]) -> Sources:
    """Return the lookup of a call's inputs, buffers and constants. `live` is what the capture's guards have read."""
    state = [slot.name for slot in joint.inputs if slot.role in ("parameter", "buffer")]

    def source(node: Node) -> Tensor:
        name, held = str(node.key), joint.python.constants
        if node.kind != "constant":
            return leaves[int(name)] if node.kind == "input" else live[state.index(name)]
        value = (
            live[held[name]]
            if name in held
            else leaves[joint.number_inputs[name]]
            if name in joint.number_inputs
            else joint.constants[name]
        )
        return value.full_tensor() if isinstance(value, DTensor) else torch.as_tensor(value, dtype=node.result.dtype)

    return source


def positions_in(shapes: Iterable[Shape]) -> int:
    """Return how many positions, padding included, the largest input of a batch has."""
    return max((shape[0] * shape[1] for shape in shapes if len(shape) > 1), default=1)
