"""Capture one model on this rank, and turn the numbers that keep changing into inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autoparallel import driver
from autoparallel.ir.names import argument_names, input_names
from autoparallel.ir.sharding.layout import MeshShape
from autoparallel.ops.scope import mesh_scope
from autoparallel.runtime.churn import Churn, Facts
from autoparallel.runtime.inputs import Mode
from autoparallel.search.settings import Settings
from autoparallel.search.workload import Workload
from compat import CaptureError, JointGraph
from compat.capture.sizes import Names
from compat.python.guards import differences
from compat.trees import Tree, Varying


class Tracer:
    """Captures one model on this rank, with no collective. `samples` are a call's leaves, with tensors on `meta`."""

    def __init__(self, model: nn.Module, settings: Settings, mesh: MeshShape, axis_names: Any) -> None:
        self.settings, self.churn = settings, Churn()
        self._model, self._mesh = model, (mesh, axis_names)

    def trace(self, mode: Mode, tree: Tree, samples: list[Any], varying: frozenset[str] = frozenset()) -> Workload:
        settings = replace(self.settings, autocast=mode.autocast)
        with mesh_scope(*self._mesh):
            return driver.capture(self._model, *_arguments(tree, samples, varying), settings, mode.grad, varying)

    def for_proof(self, mode: Mode, tree: Tree, samples: list[Any], dynamic: bool | Names) -> JointGraph:
        """Capture the model for the proof that a call may be padded."""
        settings, varying = replace(self.settings, autocast=mode.autocast), self.churn.varying
        with mesh_scope(*self._mesh):
            return driver.trace(self._model, *_arguments(tree, samples, varying), settings, mode.grad, varying, dynamic)

    def capture(self, mode: Mode, tree: Tree, samples: list[Any]) -> Workload:
        return self.with_varying(self.trace(mode, tree, samples), mode, tree, samples)

    def with_varying(self, plain: Workload, mode: Mode, tree: Tree, samples: list[Any]) -> Workload:
        """Return a capture in which the numbers that keep changing are inputs, or else `plain`.

        A number becomes an input only if the model then makes the same calls as it does with the number itself.
        """
        churn, facts, best, accepted = self.churn, facts_of(plain), plain, frozenset[str]()
        churn.note(facts)
        for names in churn.candidates(facts):
            try:
                tried = self.trace(mode, tree, samples, accepted | names)
            except CaptureError:
                tried = plain
            left = facts_of(tried)
            still_guarded = names & left.keys() - set(differences(facts, left))
            vary = _course(tried) == _course(plain) and not still_guarded
            churn.settle(names, vary)
            if vary:
                best, accepted = tried, accepted | names
        return best


def _argument(name: str) -> str:
    return f"the argument {name}"


def _arguments(tree: Tree, samples: list[Any], varying: frozenset[str]) -> tuple[Any, Any]:
    pairs = zip(argument_names(tree), samples, strict=True)
    return tree.unflatten(
        Varying(type(x)) if _argument(name) in varying and type(x) in (int, float) else x for name, x in pairs
    )


def facts_of(workload: Workload) -> Facts:
    pairs = zip(input_names(workload.joint), workload.joint.input_leaves, strict=True)
    return workload.guards.facts | {_argument(name): [leaf] for name, leaf in pairs if not torch.is_tensor(leaf)}


def _course(workload: Workload) -> tuple[int, bool]:
    return workload.joint.python.calls, any(value.ragged for value in workload.graph.users)
