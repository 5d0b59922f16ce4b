"""Run a call of a parallel module: find its capture, check the ranks agree, run the program, repeat side effects."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel import driver
from autoparallel.ir.names import input_names
from autoparallel.ops.scope import mesh_scope
from autoparallel.runtime.around import Backwards, WholeEffects
from autoparallel.runtime.averaging import Averaging, comes_from_averaging, weight_of
from autoparallel.runtime.captured import Match, Shapes, Wiring, shapes_of
from autoparallel.runtime.captures import Captures, plan_again
from autoparallel.runtime.eager import Eager
from autoparallel.runtime.headroom import make_room, needs_room
from autoparallel.runtime.inputs import (
    Mode,
    check_input,
    check_updates,
    current_mode,
    meta_constant,
    sample_of,
    whole_shapes,
)
from autoparallel.runtime.padding import Padded, Padder
from autoparallel.runtime.proofs import Prover
from autoparallel.runtime.ranks.job import SUM, Job
from autoparallel.runtime.ranks.peers import Purpose
from autoparallel.runtime.ranks.replicas import (
    FIRST_CALLS,
    Replicated,
    has_replicas,
    quick_digest,
    require_alike,
    start_comparing,
)
from autoparallel.runtime.ranks.sameness import different_ways, same_on_every_rank
from autoparallel.runtime.running import run_wired, usable_constants
from autoparallel.runtime.state.entries import State
from autoparallel.runtime.state.initialise import Initialiser
from autoparallel.schedule.lower.seeding import draw_seed
from autoparallel.search.matching import stored_layouts
from compat.capture.unseen import check_arguments, needs_checks
from compat.compile.pieces import INDUCTOR, Compiler
from compat.distributed.dtensors import shards_of
from compat.eager.autocast import without_autocast
from compat.kernels import kernel_flags

_ADVICE = "Give these ranks the same data, all-reduce it first, or declare it split in the input constraints."


class _Agreed(NamedTuple):
    match: Match
    wiring: Wiring
    constants: dict[str, Tensor]
    seed: int
    finish_comparing: Callable[[], None]


class Runner:
    def __init__(self, model: nn.Module, job: Job, captures: Callable[[State, Job], Captures]) -> None:
        self.job, self.state = job, State(model, job)
        self.initialiser = Initialiser(self.state, job.rank, job.peers)
        self.eager = Eager(self.state, self.initialiser, job)
        self.captures = captures(self.state, job)
        self._padder = job.fills and Padder(
            job, job.fills, self.captures.first.joint, Prover(model, job.fills.by_leaf, self.captures.tracer.for_proof)
        )
        self.copies = itertools.count()
        self._calls: Counter[int] = Counter()  # by capture
        self.backwards = Backwards()
        self._checked: tuple[object, list[Tensor]] = None, []  # a capture's `stored`, and the shards that it found

    def for_part(self, part: nn.Module) -> Runner:
        """Return a runner for a submodule that takes the same arguments, and keep its shards. Every rank calls this."""
        job, first = self.job, self.captures.first
        with job.peers.together(), mesh_scope(job.plan.mesh_shape, job.mesh.mesh_dim_names):
            args, kwargs = first.joint.input_tree.unflatten(first.samples())
            workload = driver.capture(part, args, kwargs, job.settings)
        workload = same_on_every_rank(workload, job.peers, job.settings)
        constraints = replace(stored_layouts(job.plan, workload), parameters=State(part, job).storage())
        plan, placed = plan_again(job.plan, workload, job.settings, constraints, job.peers)
        captures = functools.partial(Captures, mode=first.mode, workload=workload, placed=placed)
        return Runner(part, replace(job, plan=plan, identity=job.peers.new_identity()), captures)

    def call(self, compiler: Compiler | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        mode = current_mode(self.state.device)
        compiler = compiler or (INDUCTOR if self.job.settings.compile else None)
        with without_autocast():  # its casts are in the graph
            while True:
                padded = self._padder(mode, args, kwargs) if self._padder else Padded(args, kwargs)
                agreed = self._agree(mode, padded.args, padded.kwargs, (args, kwargs))
                if not self._has_too_much(agreed, padded):
                    return self._run(agreed, compiler, padded)

    def _has_too_much(self, agreed: _Agreed, padded: Padded) -> bool:
        """Return whether some padding cannot be cut from the outputs, so that the call must be padded again."""
        trimmer = agreed.wiring.trimmer
        return bool(self._padder and trimmer and self._padder.learns(trimmer.uncut(padded), padded))

    def _agree(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any], unpadded: Any) -> _Agreed:
        with self.job.peers.propagate_errors():
            match = self._vetted(self.captures.find(mode, args, kwargs), unpadded)
        if agreed := self._agree_on(match):
            return agreed
        match = self.captures.settle(mode, args, kwargs)
        with self.job.peers.propagate_errors():
            match = self._vetted(match, unpadded)
        agreed = self._agree_on(match)
        assert agreed is not None
        return agreed

    def _vetted(self, match: Match | None, unpadded: Any) -> Match | None:
        """Check a call's inputs and return the match, or None if the parameters are stored otherwise than captured."""
        if match is None:
            return None
        capture, leaves, live = match
        state, shards = self.state, shards_of(live[: len(capture.state)])
        if self._checked[0] != capture.stored or any(map(operator.is_not, shards, self._checked[1])):
            state.reread()
            state.require_memory()
            self.eager.find_parts()
            if state.newcomers() or state.storage() != capture.storage:
                return None
            self._checked = capture.stored, shards
        for at, expected in capture.inputs.items():
            check_input(leaves[at], expected, state.device, self.job.resizes)
        if needs_checks(capture.joint):
            with mesh_scope(self.job.plan.mesh_shape, self.job.mesh.mesh_dim_names):
                check_arguments(capture.joint, state.model, *unpadded)
        if capture.updated_inputs:
            check_updates(capture.updated_inputs, leaves, input_names(capture.joint))
        for name, at in capture.joint.python.constants.items():
            if getattr(live[at], "is_meta", False) and not self.job.peers.is_fake:
                raise meta_constant(name)
        return match

    def _replicated(self, match: Match, changeable: Mapping[str, Tensor]) -> list[Replicated]:
        """Return the tensors that several ranks must hold alike: replicated inputs, plain state and constants."""
        (capture, leaves, live), job = match, self.job
        if job.peers.group is None:
            return []
        state = zip(capture.state, live, strict=False)
        own = {f"The {role} {name}": x for (role, name), x in state if not isinstance(x, DTensor) and not x.is_meta}
        own |= {capture.describe(name): x for name, x in changeable.items() if not isinstance(x, DTensor)}
        inputs = [
            Replicated(f"Input {name}", shards_of([leaves[at]])[0], sharding.codes)
            for at, (name, sharding, _) in capture.inputs.items()
            if has_replicas(sharding.codes, job.mesh.shape)
        ]
        return inputs + [Replicated(name, tensor, job.replicated) for name, tensor in own.items()]

    def _agree_on(self, match: Match | None) -> _Agreed | None:
        """Check that every rank's call is valid and the same. Return None if the ranks have no capture in common."""
        job, peers = self.job, self.job.peers
        if match is None:
            peers.agree((), Purpose.CALL, job.identity)
            return None
        capture, leaves, _ = match
        shapes, changeable = list(shapes_of(leaves)), capture.changeable(match)
        local = {at: each for at, each in capture.inputs.items() if not isinstance(leaves[at], DTensor)}
        held = {each.name: tuple(leaves[at].shape) for at, each in local.items()}
        replicated = self._replicated(match, changeable)
        flags = kernel_flags()
        way = hash((flags, *[(-1,) if at in local else shapes[at] for at in capture.inputs])) >> 2
        alike = (capture.serial, way, hash(tuple(held.values())) >> 2, quick_digest(replicated))
        # Every rank draws, so that generators that were alike stay so. The first rank's number counts.
        draw = draw_seed() * peers.is_first if capture.is_random else 0
        numbers = [draw, bool(self.state.unfilled), needs_room(match), *alike, *(-number for number in alike)]
        seed, unfilled, is_crowded, *bounds = peers.agree(numbers, Purpose.CALL, job.identity)
        same_capture, same_way, same_sizes, same_values = (
            high == -low for high, low in zip(bounds[:4], bounds[4:], strict=True)
        )
        if not same_capture:
            return None
        if not same_way:
            raise different_ways()
        if unfilled:
            self.initialiser.complete()
        whole = {each.name: each.sharding.shape for each in local.values()}
        if job.resizes and local:
            codes = {each.name: each.sharding.codes for each in local.values()}
            whole = whole_shapes([held] if same_sizes else peers.shapes(held), codes, job.mesh.shape)
        for at, each in local.items():
            shapes[at] = whole[each.name]
        if not same_values or self._calls[capture.serial] < FIRST_CALLS:
            require_alike(replicated, job, _ADVICE)
            replicated = []
        finish_comparing = start_comparing(replicated, job, _ADVICE)
        constants = usable_constants(capture, changeable, self.state.device)
        if is_crowded:
            make_room(capture, self.state.model, constants, job)
        wiring = capture.wiring(tuple(shapes), flags) or self._resize(match, tuple(shapes), constants)
        return wiring and _Agreed(match, wiring, constants, seed, finish_comparing)

    def _resize(self, match: Match, shapes: Shapes, constants: dict[str, Tensor]) -> Wiring | None:
        capture = match.capture
        evaluate = capture.joint.sizes(list(map(sample_of, match.leaves, shapes)))
        if evaluate is None:
            return None
        with self.job.peers.together():
            workload, placed = capture.resized(self.state.model, evaluate, constants)
            return capture.bind(shapes, workload, placed, self.captures.programs)

    def _averaging(self, match: Match, wiring: Wiring, padded: Padded) -> Averaging:
        job, program = self.job, wiring.program
        if not program.tangents:
            return Averaging()
        inputs = {}
        for at, _ in wiring.input_dtypes:
            node, tensor = program.sources[at], match.leaves[int(program.sources[at].key or 0)]
            if tensor.requires_grad and not isinstance(tensor, DTensor) and program.shardings[node].pieces > 1:
                with job.peers.propagate_errors():
                    is_averaged = comes_from_averaging(tensor)
                inputs[node] = weight_of(program.shardings[node], job, padded.rows), is_averaged
        if any(isinstance(leaf, DTensor) for leaf in match.leaves) or job.local_loss == SUM:
            return Averaging(inputs=inputs)
        outputs = {node: weight_of(each, job, padded.rows) for node, each in wiring.delivery.split.items()}
        return Averaging(True, outputs, inputs)

    def _run(self, agreed: _Agreed, compiler: Compiler | None, padded: Padded) -> Any:
        match, wiring, constants, seed, finish_comparing = agreed
        capture, job = match.capture, self.job
        self.captures.note_use(match)
        self._calls[capture.serial] += 1
        averaging = self._averaging(match, wiring, padded)
        effects = WholeEffects(
            match, self.captures.watch(capture), self._calls[capture.serial], self.backwards, self.eager, job
        )
        result = run_wired(match, wiring, constants, seed, compiler, padded, averaging, effects, job.peers)
        finish_comparing()
        return result
