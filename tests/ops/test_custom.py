"""Ops without a rule of ours: a user's rule, a decomposition, or whole tensors and a warning."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import autoparallel
from autoparallel import register_rule
from autoparallel.ops.registry import SPECS
from tests.ir.graphs import workload_of
from tests.models import Function, Pinned
from tests.parity import check_pinned

aten = torch.ops.aten
SEEN_SHAPES = set()
RAMP = torch.arange(4.0)


@torch.library.custom_op("tests::product", mutates_args=())
def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    SEEN_SHAPES.add(tuple(left.shape))
    return left @ right


product.register_fake(lambda left, right: left @ right)
product.register_autograd(
    lambda ctx, grad: (product(grad, ctx.saved_tensors[1].T), product(ctx.saved_tensors[0].T, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.fixture(autouse=True)
def forget_rule():
    yield
    SPECS.pop("tests::product", None)


def twice():
    inputs = torch.randn(64, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)
    return Function(lambda x, weight: product(product(x, weight).tanh(), weight)), inputs


def shapes_seen(mesh, notation):
    torch.manual_seed(0)
    SPECS.pop("tests::product", None)
    SEEN_SHAPES.clear()
    if notation:
        register_rule(product, notation, linear_in_each=(0, 1))
    check_pinned(mesh, *twice(), {}, seeds=range(2))
    return SEEN_SHAPES


def test_a_registered_op_runs_on_shards_and_any_other_on_whole_tensors(ranks):
    wholes = {(64, 6), (6, 64)}
    assert ranks.run(shapes_seen, (2, 2), None)[0] == wholes
    assert ranks.run(shapes_seen, (2, 2), "i k, k j -> i j")[0] > wholes


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    """Reads its memory as if it were contiguous, as hand-written kernels do."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride()) * 2


doubled.register_fake(lambda x: x.new_empty(x.shape))


def check_strides(mesh):
    register_rule(doubled, "... -> ...", check=[torch.randn(4, 6)])
    module = autoparallel.auto_parallel(Function(doubled), mesh, torch.randn(4, 6), out_shardings=(Shard(0),))
    transposed = torch.randn(6, 2).T
    assert torch.equal(module(transposed), transposed * 2)


def test_a_registered_op_gets_its_shards_with_the_strides_that_it_was_traced_with(ranks):
    ranks.run(check_strides, (2,))


def fallback_warnings(model, inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        autoparallel.plan(model, inputs, (2,))
    return [str(warning.message) for warning in caught if "no sharding rule" in str(warning.message)]


def test_an_op_without_a_rule_is_named_in_one_warning():
    (message,) = fallback_warnings(*twice())
    assert "tests::product" in message and "test_custom.py" in message
    register_rule(product, "i k, k j -> i j", check=[torch.randn(4, 5), torch.randn(5, 3)])
    assert not fallback_warnings(*twice())


@pytest.mark.parametrize(
    ("op", "notation", "error", "message"),
    [
        (product, "i k, j k -> i j", ValueError, "is wrong when"),
        (product, "i k, k j", ValueError, "one arrow"),
        (product, "i k -> i j", ValueError, "does not fit tests::product"),
        (product, "b i k, k j -> i j", ValueError, "does not fit tests::product"),
        (product, "(a b) k, k j -> (a b) j", ValueError, "does not fit tests::product"),
        (print, "i -> i", TypeError, "not a torch operator"),
    ],
)
def test_a_bad_rule_is_refused_and_not_registered(op, notation, error, message):
    with pytest.raises(error, match=message):
        register_rule(op, notation, check=[torch.randn(4, 4), torch.randn(4, 4)])
    assert "tests::product" not in SPECS


def test_an_unchecked_rule_that_does_not_fit_is_an_error_when_the_op_is_met():
    register_rule(product, "b i k, k j -> b i j")
    with pytest.raises(ValueError, match="does not fit tests::product"):
        workload_of(*twice())


@pytest.mark.quick
def test_an_op_without_a_rule_is_decomposed():
    workload = workload_of(F.logsigmoid, (torch.randn(4, 4, requires_grad=True),))
    assert not any("log_sigmoid" in node.kind for node in workload.graph.nodes)
    assert not workload.analysis.fallbacks()


def first(layer, *args):
    return Pinned(layer(*args), lambda results: results[0])


UNUSUAL = {
    "lstm": lambda: (first(nn.LSTM, 4, 6), [(3, 2, 4)]),
    "gru": lambda: (first(nn.GRU, 4, 6), [(2, 2, 4)]),
    "linear algebra": lambda: (Function(lambda x: torch.linalg.inv(x.mT @ x + torch.eye(4)).det()), [(3, 4, 4)]),
    "pixels": lambda: (Function(lambda x: F.unfold(F.pixel_shuffle(x, 2), 2)), [(2, 4, 2, 2)]),
    "instance norm": lambda: (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), [(4, 3, 5)]),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2)), [(4, 3, 5)]),
    "distances": lambda: (Function(lambda x, y: torch.cdist(x, y) + torch.einsum("id,jd->ij", x, y)), [(4, 3), (5, 3)]),
    "channels last": lambda: (
        Function(lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last) * 2, 1)),
        [(4, 3, 2, 2)],
    ),
    "write to a result of constants": lambda: (Function(lambda x: (RAMP * 2).add_(x[0]) * x), [(3, 4)]),
    "attention over selected rows": lambda: (
        Function(lambda x: F.scaled_dot_product_attention(*[x[x.sum((1, 2, 3)) > 0]] * 3).sum(0)),
        [(5, 2, 3, 4)],
    ),
    "named kernel": lambda: (
        Function(lambda q, k: aten._scaled_dot_product_flash_attention_for_cpu(q, k, k * 2, 0.0, True)[0]),
        [(2, 4, 5, 8)] * 2,
    ),
}


def check_unusual(mesh, name):
    torch.manual_seed(0)
    model, shapes = UNUSUAL[name]()
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    check_pinned(mesh, model, inputs, {}, [(Shard(0), Shard(1))] * len(inputs), seeds=range(2))


LONG = ("lstm", "gru", "pixels", "weight norm", "distances")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in LONG)) for name in UNUSUAL])
def test_unusual_ops_equal_one_process(ranks, name):
    ranks.run(check_unusual, (2, 2), name)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))],
)
def test_a_cuda_kernel_that_the_model_names_splits_by_batch_and_head(name, extra):
    kernel = getattr(aten, f"_scaled_dot_product_{name}_attention")
    workload = workload_of(lambda q: kernel(q, q, q, *extra)[0], (torch.randn(2, 4, 16, 8, requires_grad=True),))
    forward, backward = (node for node in workload.graph.nodes if "attention" in node.kind)
    strategy_sets = workload.analysis.strategy_sets((2,))
    assert backward.leader is forward
    assert set(strategy_sets[forward].by_text) == set(strategy_sets[backward].by_text) == {"-", "b", "h"}


def test_the_cuda_norms_that_a_model_names_need_no_fallback():
    def norms(x, weight):
        y = aten.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)[0]
        return aten._fused_rms_norm(y, [4], weight, 1e-5)[0] if hasattr(aten, "_fused_rms_norm_backward") else y

    workload = workload_of(norms, (torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)))
    assert not workload.analysis.fallbacks()
