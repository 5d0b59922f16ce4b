"""The normal form to which the trace of every route is converted."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compat.capture.numbering import Numbering

if TYPE_CHECKING:
    from compat.capture.arguments import Arguments
    from compat.capture.front.forward import Options
    from compat.capture.relations import Relations
    from compat.capture.sizes import Evaluator, Sizes
    from compat.capture.slots import Slot
    from compat.python.follower import Python
    from compat.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NormalForm:
    """The data of a `JointGraph`, without the methods that run it."""

    graph: fx.Graph
    root: torch.nn.Module  # holds the functions of higher-order ops
    route: str
    tracer: str
    passed_over: dict[str, str]  # why each route or tracer that was tried first has failed
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    constants: dict[str, torch.Tensor]
    input_tree: Tree
    output_tree: Tree
    input_leaves: list[Any]
    output_leaves: list[Any]
    input_dtypes: list[torch.dtype | None]  # of each sample leaf before any cast; None for a constant
    module_outputs: dict[str, list[fx.Node]]
    python: Python
    relations: Relations
    number_inputs: dict[str, int]  # the leaf index of each varying argument, by the name of its constant
    _options: Options
    _model: torch.nn.Module
    _arguments: Arguments
    _sizes: Sizes

    @functools.cached_property
    def graph_module(self) -> fx.GraphModule:
        return fx.GraphModule(self.root, self.graph, "JointGraphModule")

    @functools.cached_property
    def numbering(self) -> Numbering:
        """Numbers for the nodes that do not depend on the order in which independent ops were traced."""
        return Numbering(self)

    def __repr__(self) -> str:
        return (
            f"JointGraph({type(self._model).__name__}, {self.route} with {self.tracer}, {len(self.graph.nodes)} nodes)"
        )

    def flatten_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """Return a call's leaves in the captured order. Raise `ValueError` if its structure or a constant differs."""
        return self._arguments.flatten(args, kwargs or {})

    def respell(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a call's arguments, passed by position or by keyword as in the captured call.

        An input that both calls have then gets the same name in each.
        """
        return self._arguments.respell(args, kwargs)

    @property
    def symbols(self) -> Sizes:
        """The symbols that stand for the sizes of the input tensors."""
        return self._sizes

    def sizes(self, leaves: Sequence[Any] | None = None) -> Evaluator | None:
        """Return an evaluator of symbolic values for the shapes of `leaves`, which default to the sample's.

        Return None if the graph does not hold for those shapes. The evaluator itself returns None for a value that
        depends on data.
        """
        if leaves is None:
            return self._sizes.evaluator(self._sizes.sample)
        return self._sizes.evaluator(tuple(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)))
