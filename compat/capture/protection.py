"""Let a graph run to its end after one of its checks has failed, since the flags are only read then.

In eager mode a check keeps bad values from the ops after it. An index out of range would raise on one rank while the
others wait for it, and on CUDA it would be a device-side assert. So such an op gets a harmless operand in the place of
a bad one, and a check of its own. A model is refused if an op that may fail in another way follows its branch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compat import ops
from compat.capture.counting import holds_anywhere
from compat.capture.graph_edits import Inserter, value_of
from compat.capture.sizes import SYMBOLIC
from compat.errors import UnsupportedError
from compat.python.raising import Failure

aten = torch.ops.aten


def _names(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These ops return positions or sizes, which are valid whatever their operands hold.
_GIVE_POSITIONS = _names("argmax argmin argsort nonzero sym_size sym_numel sym_stride")
_GIVE_VALUES_AND_POSITIONS = _names("topk sort max min cummax cummin kthvalue median mode max_pool2d_with_indices")
# An integer operand with another name, such as `index` or `offsets`, says where to read or write.
_DATA_ARGUMENTS = {"self", "input", "other", "tensors", "src", "source", "values", "value", "condition", "mask"}
_DATA_ARGUMENTS |= {"min", "max", "test_elements", "fill_value", "s", "mat2", "boundaries", "sorted_sequence"}
_DIVISIONS = _names("div floor_divide remainder fmod")
_NEED_VALID_NUMBERS = _names(
    "multinomial poisson binomial normal _standard_gamma _sample_dirichlet bincount one_hot cholesky "
    "_linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_lstsq linalg_pinv"
)
_TOTAL_OPS = {"higher_order::flex_attention", "transformers::grouped_mm_fallback"}


class _Operand(NamedTuple):
    """An operand whose values may make an op fail.

    `mend` returns a harmless replacement, and a flag that is set if the replacement differs from the operand.
    """

    node: Any
    mend: Callable[[fx.Node, Inserter], tuple[fx.Node, fx.Node]]
    kind: type[Exception] = IndexError
    complaint: str = "an index that is out of range"


def protect(checks: Mapping[fx.Node, Failure], forward: Collection[fx.Node], fake_mode: Any) -> dict[fx.Node, Failure]:
    """Protect the ops that follow the checks, and return the flags of both with their failures, in graph order.

    Raises:
        UnsupportedError: If a branch keeps values from an op that cannot be protected.
    """
    nodes = [node for node in next(iter(checks)).graph.nodes if node in forward]
    suspect, found, mended = _suspects(nodes, checks), dict[fx.Node, Failure](), dict[fx.Node, fx.Node]()
    branch: Failure | None = None
    for node in nodes:
        if node in checks:
            found[node] = checks[node]
            branch = checks[node] if checks[node].is_branch else branch
        if not found or node.op != "call_function" or suspect.isdisjoint(node.all_input_nodes):
            continue
        name, insert = ops.operator_name(node.target), Inserter(node, fake_mode)
        arguments = ops.name_arguments(node.target, node.args, node.kwargs)
        operands = list(_operands(name.removeprefix("aten::"), arguments, insert))
        if branch and not operands and _may_fail(node, name, arguments, suspect):
            raise UnsupportedError(
                f"{name} at {node.meta.get('source')} may fail on the values that the check at {branch.place} "
                "rejects, and a graph reads its checks only after forward",
                "Make that check before the call.",
                final=True,
            )
        for operand in (each for each in operands if each.node in suspect):
            mended[operand.node], flag = operand.mend(mended.get(operand.node, operand.node), insert)
            node.replace_input_with(operand.node, mended[operand.node])
            text = f"{name} got {operand.complaint}."
            found[flag] = Failure(operand.kind, (text,), node.meta.get("source", ""))
    for old, new in mended.items():  # microbatches run backward before the flags are read
        for user in [user for user in old.users if user not in forward and user.meta.get("backward")]:
            user.replace_input_with(old, new)
    return found


def _is_float(node: Any) -> bool:
    value = value_of(node)
    value = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _gives_positions(node: Any) -> bool:
    if node.target is operator.getitem:
        return node.args[1] == 1 and ops.operator_name(node.args[0].target) in _GIVE_VALUES_AND_POSITIONS
    return node.op == "call_function" and ops.operator_name(node.target) in _GIVE_POSITIONS


def _suspects(nodes: list[fx.Node], flags: Collection[fx.Node]) -> set[fx.Node]:
    """Return the values that may be bad if a check fails: those that it tests, their sources, and what follows them."""
    varying: set[fx.Node] = set()
    for node in nodes:
        is_source = node.op != "call_function" or ops.has_tag(node.target, "nondeterministic_seeded")
        is_size = isinstance(value_of(node), SYMBOLIC) and _gives_positions(node)
        if is_source or (not is_size and not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)
    found = set(flags)
    for node in reversed(nodes):
        if node in found and not _gives_positions(node):
            # A test of floats says nothing about the indices that picked them.
            is_arithmetic = node.target is aten._to_copy.default or ops.has_tag(node.target, "pointwise")
            takes_all = is_arithmetic or not _is_float(node)
            found.update(each for each in node.all_input_nodes if each in varying and (takes_all or _is_float(each)))
    for node in nodes:
        if not found.isdisjoint(node.all_input_nodes) and not _gives_positions(node):
            found.add(node)
    return found


def _may_fail(node: fx.Node, name: str, arguments: Mapping[str, Any], suspect: Collection[fx.Node]) -> bool:
    if name in _TOTAL_OPS or name.startswith(("autoparallel::", "python::")) or name in _GIVE_POSITIONS:
        return False
    takes_probabilities = name == "aten::bernoulli" and type(arguments.get("p")) is not float
    finds_its_bounds = name == "aten::histc" and arguments["min"] == arguments["max"]
    if not name.startswith("aten::") or name in _NEED_VALID_NUMBERS or takes_probabilities or finds_its_bounds:
        return True
    if name in _DIVISIONS and not _is_float(node):
        return arguments["other"] in suspect
    others = [argument for key, argument in arguments.items() if key not in _DATA_ARGUMENTS]
    found: list[fx.Node] = []
    fx.map_arg(others, found.append)
    return any(each in suspect and not _is_float(each) and not _is_mask(each) for each in found)


def _is_mask(node: Any) -> bool:
    return getattr(value_of(node), "dtype", None) == torch.bool


def _operands(name: str, given: Mapping[str, Any], insert: Inserter) -> Iterator[_Operand]:
    """Yield the operands of a call that can be protected. Yield none unless they are the only ones it can fail on."""

    def size(tensor: fx.Node, dim: int) -> Any:
        length = value_of(tensor).shape[dim] if value_of(tensor).ndim else 1
        return length if type(length) is int else insert(aten.sym_size.int, tensor, dim % value_of(tensor).ndim)

    def numel(tensor: fx.Node) -> Any:
        return count if type(count := value_of(tensor).numel()) is int else insert(aten.sym_numel.default, tensor)

    if name == "embedding":
        yield _Operand(given["indices"], _indices(size(given["weight"], 0)))
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        classes = size(given["self"], min(1, value_of(given["self"]).ndim - 1))
        yield _Operand(given["target"], _indices(classes, ignored=given["ignore_index"]))
    elif name.startswith(("gather", "scatter", "index_")) and "dim" in given:
        yield _Operand(given["index"], _indices(size(given["self"], given["dim"]), wraps=name == "index_fill"))
    elif name in ("index", "index_put", "_unsafe_index", "_unsafe_index_put"):
        dim = 0
        for index in given["indices"]:
            if index is not None and not _is_mask(index):
                yield _Operand(index, _indices(size(given["self"], dim), wraps=True))
            dim += value_of(index).ndim if _is_mask(index) else 1
        mask, values = given["indices"][0], value_of(given.get("values"))
        if _is_mask(mask) and len(given["indices"]) == 1 and values is not None:
            rows = values.shape[0] if values.ndim > value_of(given["self"]).ndim - dim else 1
            if not isinstance(rows, int) or rows != 1:
                shape = [size(mask, at) for at in range(dim)]
                mend = _mask_for_rows(size(given["values"], 0), numel(mask), shape)
                yield _Operand(mask, mend, RuntimeError, "a mask that does not match its values")
    elif name == "masked_scatter":
        shape = [size(given["self"], dim) for dim in range(value_of(given["self"]).ndim)]
        mend = _mask_for_source(numel(given["source"]), shape)
        yield _Operand(given["mask"], mend, RuntimeError, "a mask with more elements than its source")
    elif name == "binary_cross_entropy":
        for operand in (given["self"], given["target"]):
            yield _Operand(operand, _probabilities, RuntimeError, "a value that is not between 0 and 1")


def _zero_unless(tensor: fx.Node, is_valid: fx.Node, insert: Inserter) -> tuple[fx.Node, fx.Node]:
    is_bad = insert(aten.logical_not.default, is_valid)
    return insert(aten.masked_fill.Scalar, tensor, is_bad, 0), holds_anywhere(is_bad, insert)


def _indices(size: Any, wraps: bool = False, ignored: int | None = None) -> Callable[..., tuple[fx.Node, fx.Node]]:
    def mend(index: fx.Node, insert: Inserter) -> tuple[fx.Node, fx.Node]:
        first = 0 if not wraps else -size if type(size) is int else insert(operator.neg, size)
        bounds = insert(aten.ge.Scalar, index, first), insert(aten.lt.Scalar, index, size)
        is_valid = insert(aten.logical_and.default, *bounds)
        if ignored is not None:
            is_valid = insert(aten.logical_or.default, is_valid, insert(aten.eq.Scalar, index, ignored))
        return _zero_unless(index, is_valid, insert)

    return mend


def _probabilities(tensor: fx.Node, insert: Inserter) -> tuple[fx.Node, fx.Node]:
    bounds = insert(aten.ge.Scalar, tensor, 0), insert(aten.le.Scalar, tensor, 1)
    return _zero_unless(tensor, insert(aten.logical_and.default, *bounds), insert)


def _mask_for_source(available: Any, shape: list[Any]) -> Callable[..., tuple[fx.Node, fx.Node]]:
    def mend(mask: fx.Node, insert: Inserter) -> tuple[fx.Node, fx.Node]:
        is_bad = insert(aten.gt.Scalar, insert(aten.sum.default, insert(aten.expand.default, mask, shape)), available)
        return insert(aten.logical_and.default, mask, insert(aten.logical_not.default, is_bad)), is_bad

    return mend


def _mask_for_rows(rows: Any, numel: Any, shape: list[Any]) -> Callable[..., tuple[fx.Node, fx.Node]]:
    def mend(mask: fx.Node, insert: Inserter) -> tuple[fx.Node, fx.Node]:
        is_bad = insert(aten.ne.Scalar, insert(aten.sum.default, mask), rows)
        positions = insert(aten.arange.default, numel, device=value_of(mask).device)
        fitting = insert(aten.view.default, insert(aten.lt.Scalar, positions, rows), shape)
        return insert(aten.where.self, is_bad, fitting, mask), is_bad

    return mend
