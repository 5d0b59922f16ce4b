"""Decide whether a call may be padded, from a capture of the model whose sizes are symbols."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoparallel.ir.names import input_names
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import Shape
from autoparallel.passes.padding import Proof
from autoparallel.passes.premises import Premises
from autoparallel.runtime.inputs import Mode, sample_of
from compat import CaptureError, JointGraph
from compat.capture.growth import Growth, at_sizes
from compat.capture.sizes import Names
from compat.distributed.dtensors import shards_of
from compat.python.watch import Watch
from compat.trees import Tree

Dim = tuple[str, int]  # an input's name, and one of its dimensions
Shapes = Mapping[str, Shape]  # of the whole inputs, by name
# Captures the model on some leaves, with the symbolic sizes that the last argument names.
Trace = Callable[[Mode, Tree, list[Any], bool | Names], JointGraph]
# Yields the sets of fill values to try for a capture. Each maps an input leaf's index to its value.
Proposals = Callable[[JointGraph], Iterable[dict[int, Any]]]
_MAX_KEPT, _MAX_SHAPES = 8, 1 << 12


class Verdict(NamedTuple):
    """The result of trying to prove that some dimensions of a call may be padded."""

    failure: str = ""  # why no call may be padded there
    from_the_end: str = ""
    outputs: Mapping[int, set[int]] = {}  # the dimensions of each output that then have added entries


class _Axis(NamedTuple):
    proof: Proof
    growth: Growth
    premises: Premises


class GeneralCapture:
    """A capture with symbolic sizes, valid for all sizes at which the model's Python takes the same path."""

    def __init__(self, joint: JointGraph, mode: Mode, model: nn.Module, fills: Proposals, symbolic: set[Dim]) -> None:
        self.joint, self.mode, self._model, self.symbolic = joint, mode, model, symbolic
        self._watch, leaves = Watch(joint.python.guards({}), model), joint.input_leaves
        named = [(name, at) for at, name in enumerate(input_names(joint)) if torch.is_tensor(leaves[at])]
        self._leaves, self._tensors = dict(named), {name: number for number, (name, _) in enumerate(named)}
        self._fills, *self._untried = fills(joint)
        self._axes: dict[Any, _Axis] = {}
        self._covered: dict[tuple[Shape, ...], bool] = {}
        self.at_size_one: dict[frozenset[Dim], bool] = {}

    def serves(self, mode: Mode, tree: Tree, leaves: Sequence[Any]) -> bool:
        """Return whether the model, and all of a call but its sizes, are as they were captured."""
        try:
            ordered = self.joint.flatten_inputs(*tree.unflatten(leaves))
        except ValueError:
            return False
        pairs = ((ordered[at], self.joint.input_leaves[at]) for at in self._leaves.values())
        is_alike = all(
            new.ndim == old.ndim and (mode.grad and new.requires_grad) == old.requires_grad for new, old in pairs
        )
        return mode == self.mode and is_alike and self._watch() is not None

    def covers(self, shapes: Shapes) -> bool:
        """Return whether the graph holds for these sizes, with 2 in the place of a symbol that is 1."""
        ones = self.symbols_at_one(shapes)
        key = tuple(
            tuple(size + ((name, dim) in ones) for dim, size in enumerate(shapes[name])) for name in self._tensors
        )
        if key not in self._covered:
            if len(self._covered) > _MAX_SHAPES:
                self._covered.clear()
            values = self.joint.symbols.values(key)
            holds = self.joint.symbols.evaluator(key) is not None
            self._covered[key] = holds and all(axis.growth.holds(values) for axis in self._axes.values())
        return self._covered[key]

    def symbols_at_one(self, shapes: Shapes) -> frozenset[Dim]:
        return frozenset(dim for dim in self.symbolic if shapes[dim[0]][dim[1]] == 1)

    def _axis(self, dim: Dim, is_rows: bool) -> _Axis | None:
        symbols = self.joint.symbols
        if (symbol := symbols.symbol(self._tensors[dim[0]], dim[1])) is None:
            return None
        if symbol not in self._axes:
            growth = Growth(symbol, symbols.values(symbols.sample))
            proof = Proof(self.joint, growth, self._fills, is_rows)
            self._axes[symbol] = _Axis(proof, growth, Premises(proof.premises))
            self._covered.clear()
        return self._axes[symbol]

    def fill(self, name: str) -> Any:
        return self._fills[self._leaves[name]]

    def has_premises(self, dim: Dim) -> bool:
        return bool((axis := self._axis(dim, False)) and axis.premises)

    def verdict(self, dims: Collection[Dim], is_rows: bool) -> Verdict:
        """Prove that `dims` may be padded, trying each proposed set of fill values until one passes.

        All later proofs must use the set that has passed.
        """
        first, tried = self._verdict(dims, is_rows), [self._fills]
        found = first
        while found.failure and self._untried:
            self._fills, self._axes = self._untried.pop(0), {}
            tried.append(self._fills)
            found = self._verdict(dims, is_rows)
        if not found.failure:
            self._untried = []
            return found
        if len(tried) > 1:
            (self._fills, *self._untried), self._axes = tried, {}
        return first

    def _verdict(self, dims: Collection[Dim], is_rows: bool) -> Verdict:
        axes = [self._axis(dim, is_rows) for dim in dims]
        proofs = [axis.proof for axis in axes if axis]
        fixed = "the model loops over that dimension, or turns its size into a Python number" * (None in axes)
        outputs = {
            at: {dim for proof in proofs for dim in proof.outputs.get(at, ())} for x in proofs for at in x.outputs
        }
        failure = next((proof.failure for proof in proofs if proof.failure), fixed)
        return Verdict(failure, next((proof.from_the_end for proof in proofs if proof.from_the_end), ""), outputs)

    def allows(self, dims: Collection[Dim], local: Callable[[], Mapping[str, Tensor]], shapes: Shapes) -> bool:
        """Return whether what the proofs of some lengths assume is true of one call, which is padded to `shapes`.

        `local` gives this rank's own rows of the inputs, at those lengths.
        """
        axes = {id(axis): axis for dim in dims if (axis := self._axis(dim, False))}.values()
        values = self.joint.symbols.values(tuple(shapes[name] for name in self._tensors))
        if any(axis.growth.size(values) > axis.proof.largest for axis in axes):
            return False
        premises = [axis.premises for axis in axes if axis.premises]
        if not premises:
            return True
        tensors = local()
        if tensors.keys() != self._tensors.keys():
            return False
        if not all(tensor.numel() for tensor in tensors.values()):
            return True
        values = self.joint.symbols.values(tuple(tuple(tensors[name].shape) for name in self._tensors))
        by_leaf: dict[Any, Tensor] = {self._leaves[name]: tensor for name, tensor in tensors.items()}

        def source(node: Node) -> Tensor:
            if node.kind == "buffer":
                return shards_of([self._model.get_buffer(str(node.key))])[0]
            live, held = self._watch() or [], self.joint.python.constants
            if node.kind == "constant":
                return (
                    torch.as_tensor(live[held[node.key]]) if node.key in held else self.joint.constants[str(node.key)]
                )
            return by_leaf[node.key]

        device = next(iter(tensors.values())).device
        return all(each.hold(source, lambda argument: at_sizes(argument, values), device) for each in premises)


class Prover:
    """Makes and caches the symbolic captures for padding proofs. Each rank uses it alone, with no collective."""

    def __init__(self, model: nn.Module, fills: Proposals, trace: Trace) -> None:
        self._model, self._fills, self._trace = model, fills, trace
        self._kept: list[GeneralCapture] = []

    def general(
        self,
        mode: Mode,
        tree: Tree,
        leaves: Mapping[str, Any],
        real: Shapes,
        padded: Shapes,
        names: Mapping[Dim, Hashable],
    ) -> GeneralCapture:
        """Return a capture that holds for the `real` shapes and has the symbols `names`, or raise `CaptureError`."""
        # A size of 1 gets no symbol, so it is captured at the size that it is padded to.
        hints = {
            name: tuple(max(pair) if pair[0] < 2 else pair[0] for pair in zip(real[name], padded[name], strict=True))
            for name in real
        }
        symbolic = {dim for dim in names if hints[dim[0]][dim[1]] > 1}
        for each in self._kept:
            if symbolic <= each.symbolic and each.serves(mode, tree, list(leaves.values())) and each.covers(real):
                return each
        dynamic = tuple(
            tuple(names.get((name, dim)) for dim in range(len(hints[name]))) for name in leaves if name in hints
        )
        found = GeneralCapture(
            self._traced(mode, tree, leaves, hints, dynamic), mode, self._model, self._fills, symbolic
        )
        self._kept = [found, *self._kept[: _MAX_KEPT - 1]]
        return found

    def holds_for(self, general: GeneralCapture, tree: Tree, leaves: Mapping[str, Any], shapes: Shapes) -> bool:
        """Return whether a general capture is what the model does at these sizes.

        Tracing assumes that no symbol is 1, and records no guard for that. So the model is run at such sizes once.
        """
        ones = general.symbols_at_one(shapes)
        if not general.covers(shapes):
            return False
        if ones and ones not in general.at_size_one:
            try:
                general.at_size_one[ones] = _course(self._traced(general.mode, tree, leaves, shapes, False)) == _course(
                    general.joint
                )
            except CaptureError:
                general.at_size_one[ones] = False
        return not ones or general.at_size_one[ones]

    def _traced(
        self, mode: Mode, tree: Tree, leaves: Mapping[str, Any], shapes: Shapes, dynamic: bool | Names
    ) -> JointGraph:
        with warnings.catch_warnings(action="ignore"):
            return self._trace(
                mode, tree, [sample_of(leaf, shapes.get(name)) for name, leaf in leaves.items()], dynamic
            )


def _course(joint: JointGraph) -> tuple[int, list[int]]:
    return joint.python.calls, [leaf.ndim for leaf in joint.output_leaves if torch.is_tensor(leaf)]
