import linecache
from contextlib import closing

import pytest
import torch
from torch import nn

from compat import capture_joint
from compat.capture import ROUTES, capture_portable
from compat.capture.environment import capture_environment
from compat.capture.front.forward import Forward, Options
from compat.capture.normalize import normalize
from compat.capture.tracer import one_pass
from tests.compat.cases import CASES, Cast, Net, ReverseGradient, rows
from tests.compat.checks import TOLERANCE, calls_of, error_against_eager, require


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.cast = nn.Linear(6, 6, bias=False), Cast()

    def forward(self, x):
        h = self.cast(self.linear(x))
        return h.tanh() + h


class Reverse(nn.Module):
    def forward(self, x):
        return ReverseGradient.apply(x)


def line_of(node):
    filename, _, line = node.meta["source"].rpartition(":")
    return linecache.getline(filename, int(line)).strip()


@pytest.mark.parametrize("route", ROUTES)
def test_forward_and_backward_nodes_know_their_module_and_line(route):
    require(route)
    joint = capture_joint(nn.Sequential(Block(), Block()), (torch.randn(4, 6),), route=route)
    products = [(node.meta["module_path"], node.meta["backward"]) for node in calls_of(joint, "mm")]
    assert products == [("0.linear", False), ("1.linear", False), *[("1.linear", True)] * 2, ("0.linear", True)]
    assert {line_of(node) for node in calls_of(joint, "mm")} == {"h = self.cast(self.linear(x))"}
    assert [node.meta["module_path"] for node in calls_of(joint, "tanh_backward")] == ["1", "0"]
    assert {line_of(node) for node in calls_of(joint, "tanh_backward")} == {"return h.tanh() + h"}
    assert [node.meta["module_path"] for node in calls_of(joint, "add")] == ["0", "1", "1", "0"]
    assert joint.module_outputs["0.linear"] == joint.module_outputs["0.cast"] == calls_of(joint, "mm")[:1]
    assert joint.module_outputs["1"] == calls_of(joint, "add")[1:2]


def test_custom_backward_belongs_to_the_module_that_applied_it():
    joint = capture_joint(nn.Sequential(Block(), Reverse(), Block()), (torch.randn(4, 6),))
    (scaling,) = calls_of(joint, "mul")
    assert (scaling.meta["module_path"], scaling.meta["backward"]) == ("1", True)


def test_quick_tracer_and_make_fx_give_the_same_graph():
    def describe(tracer):
        with capture_environment(True), closing(Forward(model, *arguments(2), Options(portable=True))) as forward:
            joint = normalize(tracer(forward, forward), forward, "functorch", {})
        return [
            (node.target, node.meta.get("module_path"), node.meta.get("source"), value.shape, value.dtype)
            for node in joint.graph_module.graph.nodes
            if isinstance(value := node.meta.get("val"), torch.Tensor)
        ]

    model, arguments = CASES["attention_and_rms_norm"]()
    quick = describe(one_pass.trace_quickly)
    assert len(quick) > 20
    assert quick == describe(one_pass.trace_fully)


def test_models_are_told_that_they_are_being_compiled():
    joint = capture_joint(Net(lambda m, x: (m.a(x), torch.compiler.is_compiling())), *rows(4))
    assert joint.output_leaves[1] is True


def test_llama_needs_only_the_quick_tracer():
    model, arguments = CASES["llama"]()
    assert capture_portable(model, *arguments(2)).tracer == "recorder"


def writes_to_its_own(m, x):
    y = m.a(x) * 2
    y += 1
    y.relu_()
    mask = torch.zeros_like(y).scatter_(1, y.argmax(1, keepdim=True), 1.0)
    return y * mask


def writes_behind_a_view(m, x):
    y = m.a(x) * 2
    view = y[1:]
    y += 1
    return view.sum()


def writes_to_slices(m, x):
    y = m.a(x)
    joined = y.new_empty(len(y), 2, y.shape[1])
    first = joined[:, 0]
    joined[:, 0], joined[:, 1, :1], joined[:, 1, 1:] = y.sin(), 3.0, y[:, 1:]
    joined[1:] *= 2
    return joined.cos().sum(1) + first


def writes_through_a_view(m, x):
    y = m.a(x) * 2
    y.detach().view(-1).add_(1)
    return y


def writes_another_dtype(m, x):
    y = m.a(x) * 2
    return y.add_(y.detach().double())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("forward", "tracer"),
    [
        (writes_to_its_own, "recorder"),
        (writes_behind_a_view, "recorder"),
        (writes_to_slices, "recorder"),
        (writes_through_a_view, "make_fx"),
        (writes_another_dtype, "make_fx"),
    ],
)
def test_the_recorder_follows_plain_writes_and_leaves_the_rest(forward, tracer):
    model = Net(forward)
    joint = capture_joint(model, *rows(4))
    assert joint.tracer == tracer, joint.passed_over
    assert error_against_eager(joint, model, *rows(4)) < TOLERANCE
