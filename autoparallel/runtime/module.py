"""The module that trains on a mesh."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autoparallel.ir.layout import Shape
from autoparallel.ir.names import input_names
from autoparallel.runtime.blanks import blank_
from autoparallel.runtime.initialise import Initialiser
from autoparallel.runtime.inputs import check_input, refusal_to_update, whole_shapes
from autoparallel.runtime.program import Call
from autoparallel.runtime.programs import Binding, Mode, Programs, mode_of, shapes_of
from autoparallel.runtime.shards import Sharding
from compat import JointGraph
from compat.autocast import autocast_dtype, without_autocast
from compat.compiling import Compiler, untraced
from compat.dtensors import shards_of
from compat.kernels import kernel_flags
from compat.modules import StateView, uncompiled


class ParallelModule(StateView):
    """Computes what the original model computes on the whole batch. Its parameters and buffers are DTensors.

    It has the original's submodules and names. They hold state only: call the whole module, never a part.
    """

    def __init__(self, programs: Programs, joint: JointGraph) -> None:
        super().__init__(programs.model)
        self._programs, self._joint = programs, joint
        self._initialiser = Initialiser(programs.state, programs.rank, programs.peers)
        self._submodules = list(programs.model.modules())
        self._checked: Sequence[torch.Tensor | None] = [None] * len(programs.state.entries)
        self._inputs = {
            input_names(joint).index(name): (name, Sharding(tensor.shape, tensor.placements, programs.mesh))
            for name, tensor in programs.plan.inputs.items()
        }

    def __getattr__(self, name: str) -> Any:
        """The original's plain attributes, such as `config`, are visible too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_programs" in vars(self) and name in vars(self._programs.model):
                return vars(self._programs.model)[name]
            raise

    def __deepcopy__(self, memo: Any) -> ParallelModule:
        return ParallelModule(self._programs.with_own_state(), self._joint)

    def train(self, mode: bool = True) -> Self:
        """By the original's own `train`, which may keep some submodules in eval mode."""
        self._programs.model.train(mode)
        self.training = self._programs.model.training
        return self

    def to_empty(self, *, device: Any = None, recurse: bool = True) -> Self:
        """Give memory to the shards that are on `meta`. The others keep their values."""
        state = self._programs.state
        if device is not None and torch.device(device).type != state.device.type:
            raise ValueError(f"The mesh is on {state.device.type}, so the module cannot be put on {device}.")
        state.allocate(e for e in state.entries if recurse or any("." not in name for name in e.names))
        return self

    def init_weights(self, *args: Any, **kwargs: Any) -> None:
        """Run the original's `init_weights` as on one device, and `reset_parameters` for what that leaves out."""
        self._initialiser.init_weights(args, kwargs)

    def _convert_state(self, convert: Callable[[], Any]) -> None:
        state = self._programs.state
        on_meta = [entry for entry in state.entries if entry.tensor.is_meta]
        convert()
        state.tie()
        for entry in on_meta:
            blank_(entry.shard)

    @untraced
    def forward(self, compiler: Compiler | None, /, *args: Any, **kwargs: Any) -> Any:
        autocast = autocast_dtype(self._programs.state.device.type)
        with without_autocast():  # its casts are in the graph
            return self._call(compiler, autocast, args, kwargs)

    def _call(self, compiler: Compiler | None, autocast: torch.dtype | None, args: Any, kwargs: Any) -> Any:
        programs, state = self._programs, self._programs.state
        if programs.model.training != self.training:
            programs.model.training = self.training
        try:
            leaves, tensors = self._joint.flatten_inputs(args, kwargs), state.tensors()
            self._check(leaves, tensors)
        except Exception as error:
            programs.peers.fail(error)
            raise
        mode = mode_of(self._submodules, tensors[: state.parameter_count] + leaves, torch.is_grad_enabled(), autocast)
        vetted = programs.updated_inputs
        seed, shapes, suspect = self._meet(mode, leaves, self._refusal(vetted, leaves) is not None)
        binding = programs.get(mode, shapes, leaves)
        if suspect or not binding.updated_inputs <= vetted:
            with programs.peers.together():
                if refusal := self._refusal(binding.updated_inputs, leaves):
                    raise refusal
        program = binding.program
        if program.is_random and seed is None:
            (seed,) = programs.peers.agree([self._draw()])
        as_dtensors = any(isinstance(leaf, DTensor) for leaf in leaves)
        call = Call(torch.tensor(seed, device="cpu") if program.is_random else None, compiler, as_dtensors)
        return self._run(binding, call, tensors, leaves)

    def _refusal(self, updated: frozenset[int], leaves: Sequence[Any]) -> Exception | None:
        return refusal_to_update(sorted(updated), leaves, input_names(self._joint)) if updated else None

    def _check(self, leaves: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        programs, joint, state = self._programs, self._joint, self._programs.state
        shards = shards_of(tensors)
        if any(map(operator.is_not, shards, self._checked)):
            for entry in state.entries:
                entry.check()
                if entry.is_parameter and entry.tensor.is_meta:
                    raise RuntimeError(
                        f"{entry.name} is on the meta device. Call to_empty, then init_weights or load a checkpoint."
                    )
            state.tie()
            self._checked = shards
        for at, (name, sharding) in self._inputs.items():
            dtypes = (joint.input_dtypes[at], joint.input_leaves[at].dtype)
            check_input(name, leaves[at], sharding, dtypes, state.device, programs.settings.dynamic)

    def _draw(self) -> int:
        """Every rank draws, so that generators that were alike stay so. The first rank's number counts."""
        return int(torch.randint(1 << 62, (), device="cpu")) * self._programs.peers.is_first

    def _meet(
        self, mode: Mode, leaves: Sequence[Any], suspect: bool
    ) -> tuple[int | None, tuple[Shape | None, ...], bool]:
        """Make sure that every rank's call is good and alike.

        Returns the shared seed, the global input shapes, and whether any rank's inputs are `suspect`.
        """
        programs, shapes = self._programs, list(shapes_of(leaves))
        local = {at: pair for at, pair in self._inputs.items() if not isinstance(leaves[at], DTensor)}
        held = {name: tuple(leaves[at].shape) for at, (name, _) in local.items()}
        call = hash((mode, kernel_flags(), *[(-1,) if at in local else shapes[at] for at in self._inputs])) >> 2
        sizes, draws = hash(tuple(held.values())) >> 2, mode in programs.random_modes
        numbers = [call, -call, sizes, -sizes, self._draw() if draws else 0, bool(programs.state.unfilled), suspect]
        highest, lowest, most, least, seed, unfilled, any_suspect = programs.peers.agree(numbers)
        if highest != -lowest:
            raise RuntimeError(
                "The ranks call the module in different ways: train or eval mode, grad mode, requires_grad, autocast, "
                "sdpa_kernel, or the shapes of DTensor inputs differ between them."
            )
        if unfilled:
            self._initialiser.complete()
        whole = {name: sharding.shape for name, sharding in local.values()}
        if programs.settings.dynamic and local:
            codes = {name: sharding.codes for name, sharding in local.values()}
            by_rank = [held] if most == -least else self._shapes_by_rank(held)
            whole = whole_shapes(by_rank, codes, programs.mesh.shape)
        for at, (name, _) in local.items():
            shapes[at] = whole[name]
        return seed if draws else None, tuple(shapes), bool(any_suspect)

    def _shapes_by_rank(self, held: dict[str, Shape]) -> list[dict[str, Shape]]:
        rows = map(iter, self._programs.peers.table([size for shape in held.values() for size in shape]))
        return [{name: tuple(itertools.islice(row, len(shape))) for name, shape in held.items()} for row in rows]

    def _run(self, binding: Binding, call: Call, state: list[Any], leaves: list[Any]) -> Any:
        program, joint, given = binding.program, binding.capture.joint, [*state, *leaves, *binding.capture.constants]
        targets = [given[at] for at in binding.positions]
        tensors = list(targets)
        for at, dtype in binding.input_dtypes:
            if tensors[at].dtype != dtype:
                tensors[at] = tensors[at].to(dtype)
        outputs = list(joint.output_leaves)
        for node, result in zip(program.sinks, program.run(call, tensors), strict=True):
            if node.leader:
                shards_of([targets[program.positions[node.leader]]])[0].detach().copy_(result)
            else:
                outputs[int(node.key or 0)] = result
        return joint.output_tree.unflatten(outputs)


def programs_of(module: nn.Module) -> Programs:
    """Of a parallel module, compiled or not."""
    inner = uncompiled(module)
    if not isinstance(inner, ParallelModule):
        raise TypeError(f"Expected a module made by apply_placement or auto_parallel, not a {type(module).__name__}.")
    return inner._programs
