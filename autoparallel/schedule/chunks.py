"""Run a head in chunks of its tokens. The chunks are one more axis of the mesh, so the rules say how each op runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import networkx as nx

from autoparallel.graph.nodes import Node
from autoparallel.rules.choices import Menu, Part
from autoparallel.rules.slots import Slot, may_split, shrinking, slot_of
from autoparallel.schedule.phases import CHUNKS, COMPUTE, Buffer, Chunking, Phase, Step
from autoparallel.schedule.placed import Placed
from autoparallel.schedule.sums import can_add_product, sum_dtype
from autoparallel.sharding.layout import PENDING, Layout, local_shape, span
from autoparallel.sharding.sub_axes import SubAxes

# A chunk's logits have at least this many elements, on a CPU and on a GPU, and half as many as the weight, whose
# gradient each chunk adds to.
LEAST_NUMEL = (8_000_000, 64_000_000)


def run_in_chunks(phase: Phase, wanted: Collection[Buffer], placed: Placed) -> None:
    """`wanted` is what later phases read. A head whose logits leave it, or are moved, stays as it is."""
    own = [step for step in phase.steps if step.kind == COMPUTE and step.node.in_head]
    links: nx.Graph = nx.Graph([(step, buffer) for step in own for buffer in step.outputs])
    links.add_edges_from([(step, buffer) for step in own for buffer in step.inputs if buffer in links])
    read_later = {*wanted, *filter(None, phase.sinks.values())}
    groups = [[step for step in own if step in group] for group in nx.connected_components(links)]
    for steps in groups:
        options = (_rearranged(phase.steps, parts, count, read_later, placed) for parts, count in _ways(steps, placed))
        phase.steps = next(filter(None, options), phase.steps)


def _ways(steps: Sequence[Step], placed: Placed) -> Iterator[tuple[dict[Step, Part], int]]:
    """The part that each step would split, and the number of chunks. Those that give enough chunks come first."""
    products = [step for step in steps if placed.menus[step.node].rule.flops]
    if not products:
        return
    first = products[0]
    menu, sizes = placed.menus[first.node], sorted(each.numel for each in first.inputs[-2:] + first.outputs)
    wanted = round(sizes[-1] / max(LEAST_NUMEL[placed.for_gpu], sizes[-2] / 2))
    own = menu.choices[placed.choices[first.node]]
    offered = dict.fromkeys(part for choice in menu.choices for part in choice if isinstance(part, Part))
    counts = {}
    for part in offered if wanted > 1 else ():
        held = span(part.size, [axis for axis, each in enumerate(own) if each == part], placed.mesh, (0,) * len(own))[1]
        counts[part] = math.ceil(held / math.ceil(held / wanted))
    for part in sorted(counts, key=lambda part: -min(counts[part], 0.7 * wanted)):
        if counts[part] > 1:
            yield _spread(first, part, steps, placed), counts[part]


def _spread(first: Step, start: Part, steps: Sequence[Step], placed: Placed) -> dict[Step, Part]:
    """From one step to its neighbours, as far as their rules let them split the same elements."""
    touching: dict[Buffer, list[tuple[Step, int]]] = defaultdict(list)
    for step in steps:
        for at, buffer in enumerate(step.inputs + step.outputs):
            touching[buffer].append((step, at))
    parts, waiting = dict[Step, Part](), [(first, Slot(start.factor, start.outer))]
    for step, slot in waiting:
        if step in parts or not (part := _part_of(step.node, slot, start.size, placed)):
            continue
        parts[step], found = part, shrinking(step.node, placed.menus[step.node].rule, slot, start.size)
        for buffer, stretch in zip(step.inputs + step.outputs, found.operands + found.values, strict=True):
            for other, at in touching[buffer] if stretch else ():
                rule = placed.menus[other.node].rule
                dims = [*rule.operands, *(rule.results[value.index] for value in other.node.values)][at]
                waiting += [(other, each) for each in [stretch and slot_of(rule, dims, stretch)] if each]
    return parts


def _part_of(node: Node, slot: Slot, size: int, placed: Placed) -> Part | None:
    """An axis may already split the same part, but no other that overlaps it."""
    menu = placed.menus[node]
    if not may_split(node, menu.rule, slot):
        return None
    for other in menu.choices[placed.choices[node]]:
        if isinstance(other, Part) and other.factor == slot.factor:
            if (other.outer, other.size) == (slot.outer, size):
                return other
            if slot.outer % (other.outer * other.size) and other.outer % (slot.outer * size):
                return None
    return Part(slot.factor, slot.outer, size)


def _rearranged(
    steps: list[Step], parts: dict[Step, Part], count: int, read_later: Collection[Buffer], placed: Placed
) -> list[Step] | None:
    """With one step in the place of those of `parts`. None if it would need its own results, or would save little."""
    if not parts:
        return None
    end = 1 + max(map(steps.index, parts))
    before, members, after, made, late = list[Step](), list[Step](), list[Step](), set[Buffer](), set[Buffer]()
    for step in steps[:end]:
        if step in parts:
            if not late.isdisjoint(step.inputs):
                return None
            members.append(step)
            made.update(step.outputs)
        elif made.isdisjoint(step.inputs) and late.isdisjoint(step.inputs):
            before.append(step)
        else:
            after.append(step)
            late.update(step.outputs)
    after += steps[end:]
    read = {*read_later, *(buffer for step in after for buffer in step.inputs)}
    for step in reversed(members):  # a view is taken again, of the whole
        if step.node.is_view and not read.isdisjoint(step.outputs):
            after.insert(0, step)
            read = {*step.inputs, *read} - {*step.outputs}
    outputs = [buffer for step in members for buffer in step.outputs if buffer in read]
    chunking = _chunking(members, parts, count, outputs, placed)
    if chunking is None:
        return None
    pairs = zip(outputs, chunking[0].outputs, strict=True)
    gathered = [whole for whole, own in pairs if own.layout[-1] != PENDING]
    spared = max((buffer.numel for buffer in made - {*outputs} if buffer.base is None), default=0)
    if not spared or any(5 * buffer.numel > 2 * spared for buffer in gathered):
        return None
    main = next((step for step in members if placed.menus[step.node].rule.flops), members[0])
    return [*before, Step(CHUNKS, main.node, chunking[1], outputs, chunks=chunking[0]), *after]


def _chunking(
    members: list[Step], parts: dict[Step, Part], count: int, outputs: list[Buffer], placed: Placed
) -> tuple[Chunking, list[Buffer]] | None:
    """With the whole buffers that it reads. None if one op's chunks are not what the next one takes."""
    mesh, menus = (*placed.mesh, count), dict[Node, Menu]()
    for step in members:
        menu = placed.menus[step.node]
        menus[step.node] = Menu(menu.rule, [(*menu.choices[placed.choices[step.node]], parts[step])], mesh)
    inner = replace(placed, sub_axes=SubAxes.of(mesh, ()), menus=menus, choices=dict.fromkeys(menus, 0), timing=None)

    def chunk_of(buffer: Buffer, layout: Layout, base: Buffer | None = None) -> Buffer:
        nbytes = math.prod(local_shape(buffer.value.shape, layout, mesh)) * buffer.value.itemsize
        return Buffer(buffer.value, layout, buffer.dtype, nbytes, base)

    own, given, steps = dict[Buffer, Buffer](), dict[tuple[Buffer, Layout], Buffer](), list[Step]()
    for step in members:
        node, inputs = step.node, []
        for at, buffer in enumerate(step.inputs):
            layout = inner.operand_layout(node, at)
            inputs.append(own.get(buffer) or given.setdefault((buffer, layout), chunk_of(buffer, layout)))
            if inputs[-1].layout != layout or (buffer not in own and layout[-1] == PENDING):
                return None
        for buffer in step.outputs:
            own[buffer] = chunk_of(buffer, inner.layout(buffer.value), inputs[0].root if node.is_view else None)
        steps.append(Step(COMPUTE, node, inputs, [own[buffer] for buffer in step.outputs]))
    results, read = [own[buffer] for buffer in outputs], {buffer for step in steps for buffer in step.inputs}
    products = {
        result: step
        for step in steps
        if step.node.kind == "aten::mm" and (result := step.outputs[0]) not in read
        if result.layout[-1] == PENDING and result.dtype
        if can_add_product(result.dtype, sum_dtype(result.dtype), placed.for_gpu)
    }
    rest = [step for step in steps if step not in products.values()]
    return Chunking(inner, rest, list(given.values()), results, products), [buffer for buffer, _ in given]
