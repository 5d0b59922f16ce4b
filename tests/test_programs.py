"""Random programs under random plans, and every layout to every other, on real ranks."""

import copy
import itertools
import math
import random

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from autoparallel import AutoParallel
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import PENDING, nest
from autoparallel.ir.sharding.route import LOCAL_MOVES, route
from autoparallel.ops.oracle import shard
from autoparallel.schedule.collectives import Transfer
from autoparallel.schedule.instructions import Buffer, Redistribute
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.lower.transfer import Exchange, local_move
from tests import programs
from tests.parity import whole

MESHES = [(2, 2), (3,), (2, 1, 2), (4,), (2, 2), (1, 3), (2, 2), (2, 1), (3,), (1,), (2, 2), (2,), (1, 4)]
CI_SEEDS, SWEEP_SEEDS, SEEDS_PER_TEST = 18, 2000, 50


def results(model, inputs, seed):
    """Some outputs get no gradient."""
    outputs, generator = model(*inputs), torch.Generator().manual_seed(seed)
    used = [output for at, output in enumerate(outputs) if output.requires_grad and (seed + at) % 5]
    projections = [(whole(y) * torch.randn(y.shape, generator=generator, dtype=y.dtype)).sum() for y in used]
    if projections:
        sum(projections).backward()
    found = {f"output {at}": output for at, output in enumerate(outputs)} | dict(model.named_buffers())
    found |= {f"grad {name}": tensor.grad for name, tensor in model.named_parameters()}
    found |= {f"grad {at}": joined(x.grad) for at, x in enumerate(inputs)}
    return {name: whole(tensor) for name, tensor in found.items()}


def placed(x, mesh, placements):
    """Not by `distribute_tensor`, which on torch 2.6 cannot split a shard that is already empty."""
    local = x.detach()
    for placement, ranks, at in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard():
            chunks = local.chunk(ranks, placement.dim)
            local = chunks[at] if at < len(chunks) else local.narrow(placement.dim, 0, 0)
    tensor = DTensor.from_local(local.contiguous().clone(), mesh, placements, shape=x.shape, stride=x.stride())
    return tensor.requires_grad_(x.requires_grad)


def joined(x):
    """The inverse of `placed`, since `full_tensor` has the same fault."""
    if not isinstance(x, DTensor) or any(placement.is_partial() for placement in x.placements):
        return x
    local = x.to_local()
    for axis, placement in reversed(list(enumerate(x.placements))):
        if placement.is_shard():
            pieces = [None] * x.device_mesh.size(axis)
            torch.distributed.all_gather_object(pieces, local, x.device_mesh.get_group(axis))
            local = torch.cat(pieces, placement.dim)
    return local


def check_program(mesh, seed):
    model, inputs = programs.build(seed)
    draw = random.Random(seed)
    placements = [[draw.choice([Replicate(), *map(Shard, range(x.ndim))]) for _ in mesh.shape] for x in inputs]
    expected = results(copy.deepcopy(model), copy.deepcopy(inputs), seed)
    try:
        with AutoParallel(model, lambda: inputs, mesh) as autop:
            autop.add_input_constraints(placements)
            if draw.random() < 0.3:
                autop.add_parameter_memory_constraint()
            module = autop.apply_placement(autop.random_placement(seed) if seed % 10 else autop.optimize_placement())
        actual = results(module, [placed(x, mesh, where) for x, where in zip(inputs, placements, strict=True)], seed)
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}: {[list(x.shape) for x in inputs]} as {placements}", *model.text]))
        raise


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.quick] * (seed < 6)) for seed in range(CI_SEEDS)]
)
def test_a_random_program_equals_eager(ranks, seed):
    ranks.run(check_program, MESHES[seed % len(MESHES)], seed)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, SWEEP_SEEDS, SEEDS_PER_TEST))
def test_many_random_programs_equal_eager(ranks, first):
    for seed in range(first, first + SEEDS_PER_TEST):
        ranks.run(check_program, MESHES[seed % len(MESHES)], seed)


def all_layouts(stretches, mesh):
    """Each axis replicates, holds a pending sum, or splits one of the (dim, outer, size) stretches."""
    layouts = set()
    for steps in itertools.product([None, PENDING, *stretches], repeat=len(mesh)):
        used = sorted({step for step in steps if step in stretches})
        if any(dim == later[0] and later[1] % (outer * size) for (dim, outer, size), later in itertools.pairwise(used)):
            continue  # they overlap
        spreads = {axis: PENDING for axis, step in enumerate(steps) if step == PENDING and mesh[axis] > 1}
        for stretch in stretches:
            spreads |= nest(*stretch, [axis for axis, step in enumerate(steps) if step == stretch], mesh)
        layouts.add(tuple(spreads.get(axis) for axis in range(len(mesh))))
    return sorted(layouts, key=repr)


def moved(piece, value, source, target, mesh, rank, flattens=False):
    for move in route(source, target, mesh, flattens):
        if move.kind in LOCAL_MOVES:
            piece = local_move(value.shape, move, mesh, rank.coords)(piece)
        else:
            before, after = ([Buffer(value, layout, value.dtype, 0)] for layout in (move.source, move.target))
            transfer = Transfer(move.kind, move.axes, [[Redistribute(value.node, before, after, move)]])
            exchange = Exchange(transfer, mesh, rank.coords, rank.group(move.axes), True)
            (piece,) = exchange.finish(exchange.start(piece))
    return piece


def check_layouts(device_mesh, shape, stretches, dtype, limit):
    mesh, rank = tuple(device_mesh.shape), MeshRank(device_mesh, lambda: None)
    tensor = torch.arange(math.prod(shape)).view(shape)
    tensor = tensor % 3 == 0 if dtype == torch.bool else (tensor * (1 + 2j) if dtype.is_complex else tensor).to(dtype)
    value = Node("sample", "input").add_result(shape, dtype)
    layouts = [layout for layout in all_layouts(stretches, mesh) if dtype != torch.bool or PENDING not in layout]
    pairs = list(itertools.product(layouts, repeat=2))
    drawn = random.Random(0).sample(pairs, min(limit, len(pairs)))
    flat = [pair for pair in pairs if route(*pair, mesh, True) != route(*pair, mesh)]
    flat = random.Random(0).sample(flat, min(limit // 2, len(flat)))
    for flattens, (source, target) in [*((False, pair) for pair in drawn), *((True, pair) for pair in flat)]:
        piece = moved(shard(tensor, source, mesh, rank.coords), value, source, target, mesh, rank, flattens)
        summed = tuple(None if spread == PENDING else spread for spread in target)
        piece = moved(piece, value, target, summed, mesh, rank)
        assert torch.equal(piece, shard(tensor, summed, mesh, rank.coords)), f"{source} to {target}"


TENSORS = {
    "even": ((8, 24), [(0, 1, 8), (1, 1, 24), (1, 2, 12), (1, 6, 4)], torch.float32),
    "uneven": ((5, 1, 21), [(0, 1, 5), (1, 1, 1), (2, 1, 3), (2, 3, 7), (2, 1, 21)], torch.int64),
    "mixed": ((6, 30), [(0, 1, 6), (0, 3, 2), (1, 1, 10), (1, 10, 3), (1, 5, 6)], torch.complex64),
    "bool": ((3, 4), [(0, 1, 3), (1, 1, 4), (1, 2, 2)], torch.bool),
}


@pytest.mark.parametrize(
    "limit", [pytest.param(60, marks=pytest.mark.quick), pytest.param(10_000, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("mesh", [(3,), (2, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("tensor", TENSORS)
def test_any_layout_becomes_any_other(ranks, tensor, mesh, limit):
    ranks.run(check_layouts, mesh, *TENSORS[tensor], limit)
