"""RMSNorms that are written out by hand."""

import pytest
import torch
from torch import nn

from tests import zoo
from tests.ir.graphs import workload_of
from tests.parity import check_parity


def scale_of(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


def llama(x, weight):
    wide = x.float()
    return weight * (wide * scale_of(wide)).to(x.dtype)


def gemma(x, weight):
    wide = x.float()
    return (wide * scale_of(wide) * (1 + weight.float())).type_as(x)


def scale_read_too(x, weight):
    scale = scale_of(x)
    return x * scale * weight + scale


def normed_read_too(x, weight):
    normed = x * scale_of(x)
    return normed * weight + normed.sin()


def hooked(x, weight):
    scale = scale_of(x)
    scale.register_hook(lambda gradient: gradient * 3)
    return x * scale * weight


# How many norms each is, and how many of them take the weight in.
FORMS = {
    "llama": (llama, 1, 1),
    "gemma": (gemma, 1, 1),
    "bare": (lambda x, weight: scale_of(x) * x + weight, 1, 0),
    "twice of one input": (lambda x, weight: llama(x, weight) * llama(x, weight + 1), 2, 2),
    "in a row": (lambda x, weight: llama(llama(x, weight), weight), 2, 2),
    "frozen input": (lambda x, weight: llama(x.detach(), weight), 1, 0),
    "frozen weight": (lambda x, weight: llama(x, weight.detach()) + weight, 1, 1),
    "a weight for each row": (lambda x, weight: x * scale_of(x) * weight[:5, None], 1, 0),
    "normed read too": (normed_read_too, 1, 0),
    "scale read too": (scale_read_too, 0, 0),
    "hooked": (hooked, 0, 0),
    "constant scale": (lambda x, weight: x * scale_of(x).detach() * weight, 0, 0),
    "of another tensor": (lambda x, weight: x.sin() * scale_of(x) * weight, 0, 0),
    "over rows": (lambda x, weight: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1) * weight, 0, 0),
}


class Normed(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.first, self.weight = FORMS[form][0], nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        x = self.first(x)
        return x + self.form(x, self.weight)


def normed(form, dtype=torch.float32):
    return Normed(form).to(dtype), (torch.randn(4, 5, 8, dtype=dtype),)


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_only_what_is_a_norm_op_for_op_becomes_one(form):
    norms = workload_of(*normed(form)).graph.of_kind("autoparallel::rms_norm")
    assert (len(norms), sum(node["weight"] is not None for node in norms)) == FORMS[form][1:]


def _all_forms(mesh):
    for form in FORMS:
        check_parity(mesh, normed, form, seeds=(0,))
    for form in ("llama", "gemma", "twice of one input"):
        check_parity(mesh, normed, form, torch.bfloat16, seeds=(), tolerance=3e-2)


def test_each_equals_one_process(ranks):
    ranks.run(_all_forms, (3,))


def test_a_norm_in_half_precision_keeps_nothing_wide_for_backward():
    graph = workload_of(*normed("llama", torch.bfloat16)).graph
    assert not [value for node in graph.nodes for value in node.values if value.itemsize == 4 and value.shape[-1] > 1]


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "olmo2"])
def test_every_norm_of_a_stock_model_is_found(name):
    model, inputs = zoo.build(name)
    graph, count = workload_of(model, inputs).graph, sum("RMSNorm" in type(each).__name__ for each in model.modules())
    assert len(graph.of_kind("autoparallel::rms_norm_backward")) == count and not graph.of_kind("aten::rsqrt")
