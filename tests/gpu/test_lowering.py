"""What was traced on the CPU becomes what a GPU needs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from autoparallel import plan
from autoparallel.ir.convert import Subgraph
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.local import LocalOp, bind
from autoparallel.ops.oracle import check_rule, sample_node
from autoparallel.ops.registry import rule_of
from compat import CaptureError, capture_joint, ops
from tests.ir.graphs import workload_of

pytestmark = pytest.mark.quick
aten = torch.ops.aten
META = torch.device("meta")


class Elsewhere:
    """A rank whose device is not the CPU."""

    coords, device = (0,), META


def flex(q):
    def score(value, b, h, i, j):
        return value + torch.full((), 0.5, device=value.device) * (i - j)

    return flex_attention(q, q, q, score)


def flex_nodes():
    workload = workload_of(flex, (torch.randn(2, 2, 128, 16, requires_grad=True),))
    return workload, [node for node in workload.graph.nodes if "flex" in node.kind]


def test_flex_attention_stores_the_logsumexp_that_its_backward_reads(monkeypatch):
    workload, (forward, _) = flex_nodes()
    assert forward["6"]["OUTPUT_LOGSUMEXP"] is False, "as torch decides for the CPU"
    monkeypatch.setattr(forward, "op", lambda *args: [args[6]])
    strategies = workload.analysis.strategy_sets((1,))[forward]
    strategies.rule = rule_of(forward)
    call = bind(forward, LocalOp(ShardedOp(forward, strategies, 0), Elsewhere()), dict(forward.args))
    assert call.function(*call.args)[0]["OUTPUT_LOGSUMEXP"] is True


def test_the_functions_of_a_higher_order_op_name_the_ranks_device():
    _, nodes = flex_nodes()
    functions = [
        arg for node in nodes for each in node.args.values() for arg in (each if isinstance(each, tuple) else [each])
    ]
    functions = [function for function in functions if isinstance(function, Subgraph)]
    assert sum("'cpu'" in repr(function) for function in functions) >= 2
    for function in functions:
        moved = function.on(META)
        assert "'cpu'" not in moved.code and moved.code.count("'meta'") >= repr(function).count("'cpu'")
    score, *indices = (torch.empty((), dtype=dtype, device=META) for dtype in (torch.float32, *[torch.int32] * 4))
    assert functions[0].on(META)(score, *indices).is_meta


def test_attention_inside_a_branch_is_refused_with_the_way_out():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    workload = workload_of(lambda x: torch.cond(x.sum() > 0, attend, attend, (x,)), (torch.randn(2, 2, 5, 8),))
    (branches,) = workload.graph.of_kind("higher_order::cond")
    with pytest.raises(ValueError, match=r"Attention inside torch\.cond .* Call it outside the branches"):
        branches["1"].on(META)


class Router(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return scores.softmax(-1).sum(0) * torch.histc(scores.argmax(-1), 4, 0, 4)


def test_a_call_that_only_the_cpu_refuses_is_planned():
    model, x = Router(8, 4), torch.randn(16, 8)
    with pytest.raises(CaptureError, match="histogram_cpu"):
        capture_joint(model, (x,))
    assert plan(model, x, (4,)).outputs["output"].shape == (4,)
    with pytest.raises(CaptureError, match=r"same reduction dim|cannot be multiplied"):
        plan(model, torch.randn(16, 7), (4,))


class OneDtype(TorchDispatchMode):
    """As CUDA's norms demand of an input and its weights."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        named = ops.name_arguments(op, args, kwargs or {})
        if "_norm" in ops.operator_name(op):
            assert len({named[name].dtype for name in ("input", "weight", "grad_out") if name in named}) == 1
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("grouped", [False, True])
def test_a_narrow_input_with_wide_weights_reaches_a_norm_in_one_dtype(grouped):
    torch.manual_seed(0)
    x, grad, weight = torch.randn(4, 6, 6).bfloat16(), torch.randn(4, 6, 6).bfloat16(), torch.randn(6)
    forward = (x, weight, weight, 4, 6, 6, 2, 1e-5) if grouped else (x, [6], weight, weight, 1e-5)
    name = "native_group_norm" if grouped else "native_layer_norm"
    out, *statistics = getattr(aten, name)(*forward)
    torch.testing.assert_close(
        out, F.group_norm(x, 2, weight, weight) if grouped else F.layer_norm(x, [6], weight, weight)
    )
    backward = (grad, x, *statistics, weight, 4, 6, 6, 2) if grouped else (grad, x, [6], *statistics, weight, weight)
    for op, args in ((name, forward), (f"{name}_backward", (*backward, [True] * 3))):
        node, operands, results = sample_node(getattr(aten, op).default, args, {})
        with OneDtype():
            assert check_rule(node, rule_of(node), operands, results, [(2,)]) > 1
