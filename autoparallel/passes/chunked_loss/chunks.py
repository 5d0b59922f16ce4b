"""Rewrite a schedule so that a vocabulary projection and its loss run in chunks of tokens.

The chunks are treated as one more axis of the mesh, so the sharding rules say how each op runs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import networkx as nx

from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import PENDING, Layout, local_shape, span
from autoparallel.ir.sharding.sub_axes import SubAxes
from autoparallel.ops.aten.matmul import can_add_product, sum_dtype
from autoparallel.ops.choices import Part, StrategySet
from autoparallel.ops.slots import Slot, may_split, shrinking, slot_of
from autoparallel.passes.chunked_loss.loop import ChunkedLoss, Chunking
from autoparallel.passes.chunked_loss.region import is_like_logits
from autoparallel.schedule.compute import Compute
from autoparallel.schedule.instructions import Buffer, Instruction, Phase
from autoparallel.schedule.placed import Execution, Placed

# A chunk's logits have at least this many elements, on a CPU and on a GPU, and half as many as the weight, whose
# gradient each chunk adds to. A plan with memory to spare has a multiple of that.
LEAST_NUMEL = (8_000_000, 64_000_000)


def run_in_chunks(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """Replace the instructions of each loss region with one `ChunkedLoss` loop.

    `wanted` holds the buffers that later phases read. A region whose logits are read outside it, or are redistributed,
    stays as it is.
    """
    own = [instr for instr in phase.instructions if isinstance(instr, Compute) and instr.node.runs_in_chunks]
    links: nx.Graph = nx.Graph([(instr, buffer) for instr in own for buffer in instr.outputs])
    links.add_edges_from([(instr, buffer) for instr in own for buffer in instr.inputs if buffer in links])
    read_later = {*wanted, *filter(None, phase.sinks.values())}
    groups = [[instr for instr in own if instr in group] for group in nx.connected_components(links)]
    for instructions in groups:
        options = (
            _rearranged(phase.instructions, parts, count, read_later, placed)
            for parts, count in _splits(instructions, placed)
        )
        phase.instructions = next(filter(None, options), phase.instructions)


def _splits(instructions: Sequence[Instruction], placed: Placed) -> Iterator[tuple[dict[Instruction, Part], int]]:
    """Yield each possible chunking, as the part that each instruction splits and the number of chunks.

    Those that give enough chunks come first.
    """
    products = [instr for instr in instructions if placed.strategy_sets[instr.node].rule.flops]
    if not products:
        return
    first = products[0]
    strategies, sizes = (
        placed.strategy_sets[first.node],
        sorted(each.numel for each in first.inputs[-2:] + first.outputs),
    )
    wanted = round(sizes[-1] / max(LEAST_NUMEL[placed.for_gpu], sizes[-2] / 2) / placed.loss_chunk_scale)
    own = strategies.choices[placed.choices[first.node]]
    offered = strategies.parts
    if (dim := first.node.elastic_dim) is not None:
        offered = [Part(strategies.rule.results[0][dim][0], 1, first.node.result.shape[dim])]
    counts = {}
    for part in offered if wanted > 1 else ():
        held = span(part.size, [axis for axis, each in enumerate(own) if each == part], placed.mesh, (0,) * len(own))[1]
        counts[part] = math.ceil(held / math.ceil(held / wanted))
    for part in sorted(counts, key=lambda part: -min(counts[part], 0.7 * wanted)):
        if counts[part] > 1:
            yield _spread(first, part, instructions, placed), counts[part]


def _spread(
    first: Instruction, start: Part, instructions: Sequence[Instruction], placed: Placed
) -> dict[Instruction, Part]:
    """Return the part that each instruction splits, given that `first` splits `start`.

    The split spreads from neighbour to neighbour, as far as their rules let them split the same elements.
    """
    touching: dict[Buffer, list[tuple[Instruction, int]]] = defaultdict(list)
    for instr in instructions:
        for at, buffer in enumerate(instr.inputs + instr.outputs):
            touching[buffer].append((instr, at))
    parts, waiting = dict[Instruction, Part](), [(first, Slot(start.factor, start.outer))]
    for instr, slot in waiting:
        if instr in parts or not (part := _part_of(instr.node, slot, start.size, placed)):
            continue
        parts[instr], found = part, shrinking(instr.node, placed.strategy_sets[instr.node].rule, slot, start.size)
        for buffer, stretch in zip(instr.inputs + instr.outputs, found.operands + found.values, strict=True):
            for other, at in touching[buffer] if stretch else ():
                rule = placed.strategy_sets[other.node].rule
                dims = [*rule.operands, *(rule.results[value.index] for value in other.node.values)][at]
                waiting += [(other, each) for each in [stretch and slot_of(rule, dims, stretch)] if each]
    return parts


def _part_of(node: Node, slot: Slot, size: int, placed: Placed) -> Part | None:
    """Return the part of the node that chunks would split at `slot`, or None if they cannot.

    A mesh axis may already split the same part, but not another part that overlaps it.
    """
    strategies = placed.strategy_sets[node]
    if not may_split(node, strategies.rule, slot):
        return None
    for other in strategies.choices[placed.choices[node]]:
        if isinstance(other, Part) and other.factor == slot.factor:
            if (other.outer, other.size) == (slot.outer, size):
                return other
            if slot.outer % (other.outer * other.size) and other.outer % (slot.outer * size):
                return None
    return Part(slot.factor, slot.outer, size)


def _rearranged(
    instructions: list[Instruction],
    parts: dict[Instruction, Part],
    count: int,
    read_later: Collection[Buffer],
    placed: Placed,
) -> list[Instruction] | None:
    """Return the instructions with one `ChunkedLoss` in the place of those in `parts`.

    Return None if the loop would need its own results, cannot be built, or would save little memory.
    """
    if not parts:
        return None
    end = 1 + max(map(instructions.index, parts))
    before, members, after, made, late = (
        list[Instruction](),
        list[Instruction](),
        list[Instruction](),
        set[Buffer](),
        set[Buffer](),
    )
    for instr in instructions[:end]:
        if instr in parts:
            if not late.isdisjoint(instr.inputs):
                return None
            members.append(instr)
            made.update(instr.outputs)
        elif made.isdisjoint(instr.inputs) and late.isdisjoint(instr.inputs):
            before.append(instr)
        else:
            after.append(instr)
            late.update(instr.outputs)
    after += instructions[end:]
    read = {*read_later, *(buffer for instr in after for buffer in instr.inputs)}
    for instr in reversed(members):  # a view that is read after the loop is taken again, of the whole
        if instr.node.is_view and not read.isdisjoint(instr.outputs):
            after.insert(0, instr)
            read = {*instr.inputs, *read} - {*instr.outputs}
    outputs = [buffer for instr in members for buffer in instr.outputs if buffer in read]
    chunking = _chunking(members, parts, count, outputs, placed)
    if chunking is None:
        return None
    pairs = zip(outputs, chunking[0].outputs, strict=True)
    gathered = [whole for whole, own in pairs if own.layout[-1] != PENDING]
    spared = max((buffer.numel for buffer in made - {*outputs} if buffer.base is None), default=0)
    if not spared or any(is_like_logits(buffer.numel, spared) for buffer in gathered):
        return None
    main = next((instr for instr in members if placed.strategy_sets[instr.node].rule.flops), members[0])
    return [*before, ChunkedLoss(main.node, chunking[1], outputs, chunking[0]), *after]


def _chunking(
    members: list[Instruction], parts: dict[Instruction, Part], count: int, outputs: list[Buffer], placed: Placed
) -> tuple[Chunking, list[Buffer]] | None:
    """Return the loop's body and the whole buffers that it reads.

    Return None if the chunks that one op produces are not those that the next op takes.
    """
    mesh, strategy_sets = (*placed.mesh, count), dict[Node, StrategySet]()
    for instr in members:
        strategies = placed.strategy_sets[instr.node]
        strategy_sets[instr.node] = StrategySet(
            strategies.rule, [(*strategies.choices[placed.choices[instr.node]], parts[instr])], mesh
        )
    inner = replace(
        placed,
        sub_axes=SubAxes.of(mesh, ()),
        strategy_sets=strategy_sets,
        choices=dict.fromkeys(strategy_sets, 0),
        execution=Execution(),
    )

    def chunk_of(buffer: Buffer, layout: Layout, base: Buffer | None = None) -> Buffer:
        nbytes = math.prod(local_shape(buffer.value.shape, layout, mesh)) * buffer.value.itemsize
        return Buffer(buffer.value, layout, buffer.dtype, nbytes, base)

    own, given, instructions = dict[Buffer, Buffer](), dict[tuple[Buffer, Layout], Buffer](), list[Instruction]()
    for instr in members:
        node, inputs = instr.node, []
        for at, buffer in enumerate(instr.inputs):
            layout = inner.operand_layout(node, at)
            inputs.append(own.get(buffer) or given.setdefault((buffer, layout), chunk_of(buffer, layout)))
            if inputs[-1].layout != layout or (buffer not in own and layout[-1] == PENDING):
                return None
        for buffer in instr.outputs:
            own[buffer] = chunk_of(buffer, inner.layout(buffer.value), inputs[0].root if node.is_view else None)
        instructions.append(Compute(node, inputs, [own[buffer] for buffer in instr.outputs]))
    results, read = [own[buffer] for buffer in outputs], {buffer for instr in instructions for buffer in instr.inputs}
    products = {
        result: instr
        for instr in instructions
        if instr.node.kind == "aten::mm" and (result := instr.outputs[0]) not in read
        if result.layout[-1] == PENDING and result.dtype
        if can_add_product(result.dtype, sum_dtype(result.dtype), placed.for_gpu)
    }
    rest = [instr for instr in instructions if instr not in products.values()]
    return Chunking(inner, rest, list(given.values()), results, products), [buffer for buffer, _ in given]
