"""Torch's optimizers, clipping and GradScaler on a parallel module's tensors."""

import inspect
import io
import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode

from autoparallel.integrations.optimizers.steps import watch_optimizers
from tests.dtensors.placing import LAYOUTS, assert_holds, place, values

SHAPES = [(12, 6), (5, 3), (1, 4), (7,), ()]
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"centered": True, "momentum": 0.5}, "Adam": {"amsgrad": True}}


def _optimizers():
    """Yield every optimizer of this torch, in each of its implementations. SparseAdam needs sparse gradients."""
    for name, cls in vars(torch.optim).items():
        if inspect.isclass(cls) and name not in ("Optimizer", "SparseAdam", "LBFGS"):
            parameters = inspect.signature(cls).parameters
            for way in [{}] + [{key: True} for key in ("foreach", "fused") if key in parameters]:
                yield cls, {"lr": 0.05} | OPTIONS.get(name, {}) | way


def _pairs(mesh, shapes=SHAPES, offset=0):
    """Return plain parameters, and the same ones in as many layouts as there are."""
    layouts = [codes for codes in LAYOUTS[mesh.ndim] if "P" not in codes]
    plain = [nn.Parameter(values(shape, at)) for at, shape in enumerate(shapes)]
    codes = [layouts[(at + offset) % len(layouts)] for at in range(len(plain))]
    return plain, [nn.Parameter(place(p, mesh, each)) for p, each in zip(plain, codes, strict=True)], codes


def _give_gradients(mesh, plain, ours, codes, seed, is_pending=False):
    for at, (p, q, each) in enumerate(zip(plain, ours, codes, strict=True)):
        p.grad = values(p.shape, 10 * seed + at)
        q.grad = place(p.grad, mesh, ("P", *each[1:]) if is_pending else each)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _optimize(mesh, offsets):
    watch_optimizers()  # as every parallel module does
    for (cls, options), offset in ((each, offset) for each in _optimizers() for offset in offsets):
        is_muon = cls.__name__ == "Muon"  # it takes matrices only
        plain, ours, codes = _pairs(mesh, SHAPES[:3] if is_muon else SHAPES, offset)
        optimizers, placements = (cls(plain, **options), cls(ours, **options)), [q.placements for q in ours]
        for step in range(3):
            _give_gradients(mesh, plain, ours, codes, step, is_pending=step == offset)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.load_state_dict(reloaded(optimizer.state_dict()) if step == 1 else optimizer.state_dict())
        for p, q in zip(plain, ours, strict=True):
            assert_holds(q, p, f"{cls.__name__} {options} {q.placements}", rtol=1e-5, atol=1e-6)
        assert [q.placements for q in ours] == placements


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        pytest.param((2,), [0], marks=pytest.mark.quick),
        ((2, 2), [1]),
        *(pytest.param(shape, range(5), marks=pytest.mark.sweep) for shape in [(2,), (3,), (2, 2)]),
    ],
)
def test_every_optimizer_takes_the_steps_of_one_process(ranks, shape, offsets):
    ranks.run(_optimize, shape, offsets)


def _search_lines(mesh):
    plain, ours, _ = _pairs(mesh, SHAPES[:2])
    for parameters in (plain, ours):
        optimizer = torch.optim.LBFGS(parameters, max_iter=2, line_search_fn="strong_wolfe")

        def closure(parameters=parameters, optimizer=optimizer):
            optimizer.zero_grad()
            loss = sum((p - 1).pow(4).mean() for p in parameters)
            loss.backward()
            return loss

        optimizer.step(closure)
    for p, q in zip(plain, ours, strict=True):
        assert_holds(q, p, rtol=1e-4, atol=1e-5)


def test_lbfgs_follows_one_process(ranks):
    ranks.run(_search_lines, (2,))


def _count_collectives(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, sum(event.name.startswith("gloo:") for event in profile.events())


def _clip(mesh, foreach):
    plain, ours, codes = _pairs(mesh, SHAPES * 2)
    for order, is_pending in [(2, False), (1, False), (math.inf, False), (2, True)]:
        _give_gradients(mesh, plain, ours, codes, 0, is_pending)
        expected = nn.utils.clip_grad_norm_(plain, 0.5, order)
        norm, count = _count_collectives(lambda o=order: nn.utils.clip_grad_norm_(ours, 0.5, o, True, foreach))
        assert is_pending or count == mesh.ndim
        if mesh.get_rank() == 0:
            assert norm.item() == pytest.approx(expected.item()) and f"{norm:.2f}" == f"{expected:.2f}"
        for p, q in zip(plain, ours, strict=True):
            assert_holds(q.grad, p.grad)
    _give_gradients(mesh, plain, ours, codes, 0)
    for parameters in (plain, ours):
        nn.utils.clip_grad_value_(parameters, 0.1, foreach)
    assert_holds(ours[0].grad, plain[0].grad)
    ours[0].grad[-1, -1] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(ours, 1, error_if_nonfinite=True, foreach=foreach)


@pytest.mark.parametrize(("shape", "foreach"), [((2,), None), ((2,), False), ((2, 2), None), ((3,), False)])
@pytest.mark.quick
def test_clipping_takes_one_collective_for_each_axis_and_one_rank_can_read_the_norm(ranks, shape, foreach):
    ranks.run(_clip, shape, foreach)


def _watch_clipping(mesh):
    plain, ours, codes = _pairs(mesh)
    _give_gradients(mesh, plain, ours, codes, 0)
    with CommDebugMode() as mode, torch.profiler.profile() as profile:
        nn.utils.clip_grad_norm_(ours, 0.5)
    assert mode.get_total_counts() == 1 and "aten::_foreach_norm" in {event.name for event in profile.events()}


@pytest.mark.quick
def test_torch_takes_them_for_dtensors_where_it_compares_types(ranks):
    ranks.run(_watch_clipping, (2,))


def _scale(mesh, fused):
    plain, ours, codes = _pairs(mesh, [(7,), (12, 6)], offset=2)  # the first is replicated, and the second is not
    scalers = [torch.amp.GradScaler("cpu", 4.0) for _ in range(2)]
    optimizers = [torch.optim.AdamW(parameters, 0.1, fused=fused) for parameters in (plain, ours)]
    for step in range(3):
        _give_gradients(mesh, plain, ours, codes, step, is_pending=step == 2)
        for parameters, scaler, optimizer in zip((plain, ours), scalers, optimizers, strict=True):
            scaler.scale(torch.ones(()))
            if step == 1:
                parameters[1].grad[-1, -1] = math.inf
            scaler.step(optimizer)
            scaler.update()
    assert scalers[1].get_scale() == scalers[0].get_scale() == 2
    for p, q in zip(plain, ours, strict=True):
        assert_holds(q, p)


@pytest.mark.parametrize("fused", [False, True])
def test_every_rank_skips_a_step_for_an_infinity_in_one_shard(ranks, fused):
    ranks.run(_scale, (2,), fused)
