"""torch.compile changes no number and undoes nothing that was planned."""

import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from autoparallel import AutoParallel, autoparallel_backend
from autoparallel.schedule.lower.transfer import viewed_as
from compat.compile.opaque import Opaque
from compat.compile.pieces import PieceCode
from tests import models
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel, seeded_step


def small(batch=5):
    layers = [nn.Linear(6, 9), nn.Dropout(0.5), nn.GELU(), nn.Linear(9, 6)]
    return nn.Sequential(*layers), (torch.randn(batch, 6),)


def _same_numbers(mesh, build, args, backend, seed, in_place=False, **options):
    torch.manual_seed(0)
    model, inputs = build(*args)
    module = parallel(model, inputs, mesh, seed)
    expected = seeded_step(module, inputs, mesh)
    options |= {"backend": autoparallel_backend() if backend == "ours" else backend, "fullgraph": True}
    compiled = module.compile(**options) if in_place else torch.compile(module, **options)
    assert_same(seeded_step(module, inputs, mesh, compiled), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(seeded_step(module, inputs, mesh, compiled), expected)


@pytest.mark.quick
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_dropout_draws_the_same_masks(ranks, in_place):
    ranks.run(_same_numbers, (2,), small, (), "aot_eager", 0, in_place, dynamic=in_place or None)


def gpt2():
    return models.gpt2(3, 6, 0.2, n_layer=1)


def llama():
    return models.llama(3, 6, num_hidden_layers=1)


def test_gpt2_with_dropout_compiles_whole(ranks):
    ranks.run(_same_numbers, (2,), gpt2, (), "aot_eager", None)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("build", "args", "backend"),
    [(small, (1,), "ours"), (small, (), "inductor"), (llama, (), "ours"), (gpt2, (), "ours")],
)
def test_inductor_gives_the_same_numbers(ranks, build, args, backend):
    ranks.run(_same_numbers, (2,), build, args, backend, 2, timeout=1200)


def _counts(mesh):
    model, inputs = models.mlp()
    module, graphs = parallel(model, inputs, mesh, recompute="full"), []

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    def counts(names):
        return [sum(part in name for name in names) for part in ("mm", "wait_tensor")]

    with torch.profiler.profile() as profile:
        step(module, as_inputs([inputs[0].chunk(2)[0]]))
    eager = [event.name for event in profile.events() if event.name.startswith(("aten::", "_c10d_functional::"))]
    compiled = torch.compile(module, backend=aot_autograd(fw_compiler=record), fullgraph=True)
    step(compiled, as_inputs([inputs[0].chunk(2)[0]]))
    forward, backward = graphs
    assert counts(forward + backward) == counts(eager) and all(counts(forward)) and all(counts(backward))


def test_the_compiler_gets_the_planned_matmuls_and_collectives(ranks):
    ranks.run(_counts, (2,))


def matmuls_beside_a_collective(profile):
    in_flight = beside = 0
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.name.startswith("_c10d_functional::"):
            in_flight += -1 if event.name.endswith("wait_tensor") else 1
        beside += in_flight > 0 and event.name in ("aten::mm", "aten::addmm")
    return beside


def overlapped_by_phase(module, inputs):
    with torch.profiler.profile() as forward:
        loss = module(**inputs).loss
    with torch.profiler.profile() as backward:
        loss.backward()
    return matmuls_beside_a_collective(forward), matmuls_beside_a_collective(backward)


def _overlap(mesh):
    model, inputs = models.llama(4, 16, use_cache=False)
    with AutoParallel(model, lambda: inputs, mesh) as autop:
        autop.pin("*", ("S0",))
        autop.pin("layers.?", ("S0",))
        module = autop.apply_placement(dataclasses.replace(autop.optimize_placement(), bucket_nbytes=0))
    local = mapped(inputs, lambda ids: by_batch(ids, mesh).to_local()).kwargs
    compiled = torch.compile(module, backend=autoparallel_backend())
    compiled(**local).loss.backward()
    return [overlapped_by_phase(each, local) for each in (module, compiled)]


@pytest.mark.sweep
def test_inductor_keeps_the_matmuls_beside_the_collectives(ranks):
    for eager, compiled in ranks.run(_overlap, (2,), timeout=1200):
        assert min(eager) > 10
        assert all(ours >= 0.9 * planned for ours, planned in zip(compiled, eager, strict=True)), (compiled, eager)


def _modes(mesh):
    torch.manual_seed(0)
    model, (x,) = small(4)
    module = parallel(model, (x,), mesh)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_same({"out": compiled.eval()(by_batch(x, mesh))}, {"out": copy.deepcopy(model).eval()(x)})
    with pytest.raises(ValueError, match="has shape"):
        compiled(x[: 2 + mesh.get_rank()])
    enclosing = torch.compile(lambda x: module(x * 2).sin(), backend="aot_eager")
    assert_same({"out": enclosing(by_batch(x, mesh))}, {"out": model.eval()(x * 2).sin()})


def test_a_compiled_module_changes_mode_checks_inputs_and_nests(ranks):
    ranks.run(_modes, (2,))


class Picks(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        return out[out > 0].sum()


def _reads_data(mesh):
    torch.manual_seed(0)
    model, x = Picks(4, 4), torch.randn(4, 4)
    with pytest.warns(match="runs uncompiled"):
        out = torch.compile(parallel(model, (x,), mesh), backend="aot_eager")(by_batch(x, mesh))
    assert_same({"out": out}, {"out": model(x)})


def test_sizes_from_data_run_uncompiled(ranks):
    ranks.run(_reads_data, (2,))


@pytest.mark.sweep
def test_our_backend_frees_an_argument_after_its_last_use():
    values, alive = [torch.ones(8, 8)], []
    first = weakref.ref(values[0])
    probe = Opaque(lambda x: alive.append(first() is not None) or x + 1, lambda x: x + 1)
    result = PieceCode(lambda _, values: [probe(values[0] @ values[0])]).run_freeing(None, values)
    assert alive == [False] and result[0].eq(9).all()


@pytest.mark.sweep
def test_inductor_takes_a_mask_that_travels_as_bytes():
    def sends_and_receives(_, values):
        x, arrived = values
        return [viewed_as(x > 0, torch.uint8), x * viewed_as(arrived, torch.bool)]

    x, mask = torch.randn(256), torch.rand(256) > 0.5
    sent, masked = PieceCode(sends_and_receives).run_freeing(None, [x, mask.to(torch.uint8)])
    assert torch.equal(sent, (x > 0).to(torch.uint8)) and torch.equal(masked, x * mask)
