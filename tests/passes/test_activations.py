"""GELUs and SiLUs that are written out by hand."""

import math

import pytest
import torch
from torch import nn

from tests import zoo
from tests.ir.graphs import workload_of
from tests.models import Function
from tests.parity import check_parity

pytestmark = pytest.mark.quick


def cubic(x, factor=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + factor * torch.pow(x, 3.0))))


def read_inside(x):
    gate = x.sigmoid()
    return torch.cat([x * gate, gate.detach()])


# Each with the kernel that takes its place.
FORMS = {
    "cubic": (cubic, "gelu"),
    "factored": (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu"),
    "erf": (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), "gelu"),
    "swish": (lambda x: x * x.sigmoid(), "silu"),
    "scaled after": (lambda x: 3 * cubic(x) + 1, "gelu"),
    "twice": (lambda x: cubic(cubic(x)), "gelu"),
    "read inside": (read_inside, "silu"),
    "swish by tanh": (lambda x: x / 2 * (1 - torch.tanh(-0.5 * x)), "silu"),
    "a gate that closes far out": (lambda x: x * (x.sigmoid() - (x - 20_000).sigmoid()), None),
    "a small power": (lambda x: x * (x.sigmoid() + (x * 1e-7) ** 3), None),
    "rounded by a large sum": (lambda x: (x + 2**23 - 2**23) * x.sigmoid(), None),
    "another constant": (lambda x: cubic(x, 0.0447), None),
    "quick": (lambda x: x * (1.702 * x).sigmoid(), None),
    "a detached gate": (lambda x: x * x.sigmoid().detach(), None),
    "clamped inside": (lambda x: x.clamp(max=1e6) * x.sigmoid(), None),
}


def activated(form, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(6, 9), Function(FORMS[form][0]), nn.Linear(9, 5))
    return model.to(dtype), (3 * torch.randn(4, 6, dtype=dtype),)


def kernels_in(model, inputs):
    kinds = {node.kind.removeprefix("aten::") for node in workload_of(model, inputs).graph.nodes}
    return {kind for kind in kinds if kind.startswith(("gelu", "silu"))}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_same_function_is_replaced(form):
    name = FORMS[form][1]
    assert kernels_in(*activated(form)) == ({name, f"{name}_backward"} if name else set())


def test_a_constant_of_ten_digits_is_another_in_float64():
    assert kernels_in(*activated("cubic", torch.float64)) and not kernels_in(*activated("factored", torch.float64))


def _all_forms(mesh):
    for form in FORMS:
        check_parity(mesh, activated, form, seeds=())


def test_each_equals_one_process(ranks):
    ranks.run(_all_forms, (2,))


def _far_out(mesh):
    """The first is SiLU up to 10,000, and the second's gradient is."""

    class Steeper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, gate := x.sigmoid())
            return x * gate

        @staticmethod
        def backward(ctx, grad):
            x, gate = ctx.saved_tensors
            return grad * (gate + x * gate * (1 - gate) + (x - 20_000).sigmoid())

    for function in (FORMS["a gate that closes far out"][0], Steeper.apply):
        x = torch.tensor([[-1.0, 2.0], [3e4, 5e4]], requires_grad=True)
        check_parity(mesh, lambda function=function, x=x: (Function(function), (x,)), seeds=())


def test_an_activation_that_differs_only_far_out_keeps_its_own_gradient(ranks):
    ranks.run(_far_out, (2,))


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "gelu_python_tanh"])
def test_transformers_spellings_are_recognised(name):
    from transformers.activations import ACT2FN

    model = nn.Sequential(nn.Linear(6, 9), ACT2FN[name], nn.Linear(9, 5))
    assert kernels_in(model, (torch.randn(4, 6),)) == {"gelu", "gelu_backward"}


def test_nothing_is_left_of_a_stock_models():
    graph = workload_of(*zoo.build("gpt2")).graph
    assert len(graph.of_kind("aten::gelu_backward")) == 2 and not graph.of_kind("aten::tanh")
