"""Let an elementwise op write over a temporary that nothing reads afterwards."""

from __future__ import annotations

from collections import defaultdict

from autoparallel.ir.kinds import MATRIX_PRODUCTS, aten_names
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction
from autoparallel.schedule.lower.pieces import Piece
from autoparallel.schedule.placed import Placed

_COMMUTING = aten_names("add mul")
_OVERWRITING = _COMMUTING | aten_names(
    "sub div neg exp sqrt rsqrt silu gelu relu tanh sigmoid "
    "silu_backward gelu_backward tanh_backward sigmoid_backward threshold_backward"
)
# Their results are dense, and share no memory with what they read.
_FRESH = _OVERWRITING | MATRIX_PRODUCTS | aten_names("cat slice_backward pow embedding_dense_backward")
_RELABELLING = aten_names("view _unsafe_view t transpose permute squeeze unsqueeze")


def overwritten(piece: Piece, placed: Placed) -> dict[Instruction, int]:
    """Return, for each instruction that may run in place, the position of the operand that it may write over.

    Memory counts only if all of its uses are in this piece, by ops that are known not to keep it.
    """
    readers: dict[Buffer, list[Instruction]] = defaultdict(list)
    fresh, whole = set[Buffer](), set[Buffer]()
    for instr in piece.instructions:
        for buffer in instr.inputs:
            readers[buffer.root].append(instr)
        if _is_plain(instr, placed) and instr.node.kind in _FRESH:
            fresh.update(instr.outputs)
        elif (
            isinstance(instr, Compute)
            and instr.node.kind in _RELABELLING
            and not {*instr.inputs}.isdisjoint(fresh | whole)
        ):
            whole.update(instr.outputs)
    fresh -= {buffer.root for buffer in piece.outputs}

    def is_spent(buffer: Buffer, instr: Instruction) -> bool:
        others = readers[buffer.root]
        if not (buffer.root in fresh and (buffer in fresh or buffer in whole) and others[-1] is instr):
            return False
        is_alike = (buffer.value.shape, buffer.dtype) == (instr.node.result.shape, instr.node.result.dtype)
        is_seen = (_is_plain(each, placed) and (each.node.is_view or each.node.kind in _FRESH) for each in others)
        return is_alike and others.count(instr) == 1 and all(is_seen)

    found = {}
    for instr in piece.instructions:
        if instr.node.kind in _OVERWRITING and _is_plain(instr, placed):
            commutes = instr.node.kind in _COMMUTING and instr.node.args.get("alpha", 1) == 1
            spent = [at for at, buffer in enumerate(instr.inputs[: 1 + commutes]) if is_spent(buffer, instr)]
            if spent:
                found[instr] = spent[0]
    return found


def _is_plain(instr: Instruction, placed: Placed) -> bool:
    if not isinstance(instr, Compute) or instr.node.manual or not all(value.is_static for value in instr.node.values):
        return False
    rule = placed.strategy_sets[instr.node].rule
    return instr.node.is_view or not (rule.foreign or rule.opaque)
