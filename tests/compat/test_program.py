import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compat import CaptureError, capture_joint
from compat.capture import ROUTES, capture_portable, module_of
from tests.compat.checks import TOLERANCE, assert_normal_form, calls_of, error_against_eager, require


class Model(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(6, 6, bias=False), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.second.weight, self.p, self.table = self.first.weight, p, torch.randn(6)
        self.register_buffer("offset", torch.randn(6), persistent=False)

    def forward(self, x, scale, *, shift):
        with torch.no_grad():
            target = F.scaled_dot_product_attention(x, x, self.second(x))
        h = F.dropout(F.rms_norm(self.norm(self.first(x)), (6,)), self.p)
        h = F.scaled_dot_product_attention(h, h, self.second(h))
        return {"out": h * scale * target + shift * self.table + self.offset}


def arguments(batch):
    return (torch.randn(batch, 6), 2), {"shift": torch.randn(6)}


@pytest.mark.parametrize("route", ROUTES)
def test_exported_program_equals_its_model(route):
    require(route)
    model = Model()
    joint = capture_joint(torch.export.export(model, *arguments(4), strict=False), *arguments(4), route=route)
    assert_normal_form(joint)
    assert error_against_eager(joint, model, *arguments(4)) < TOLERANCE


def test_loaded_program_keeps_names_ties_and_neutral_ops(tmp_path):
    model = Model(p=0.5)
    torch.export.save(torch.export.export(model, *arguments(4), strict=False), tmp_path / "model.pt2")
    module = module_of(torch.export.load(tmp_path / "model.pt2"))
    assert dict(module.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert module.state_dict().keys() == model.state_dict().keys()

    memo = {id(value): nn.Parameter(value.to("meta")) for value in module.parameters()}
    memo |= {id(value): value.to("meta") for value in module.buffers()}
    (x, scale), kwargs = arguments(4)
    joint = capture_portable(copy.deepcopy(module, memo), (x, scale), kwargs)
    counts = [len(calls_of(joint, name)) for name in ("attention", "attention_backward", "rms_norm", "native_dropout")]
    assert counts == [2, 1, 1, 1]
    assert {node.meta["module_path"] for node in calls_of(joint, "mm")} == {"first", "second"}
    assert joint.module_outputs["first"] == calls_of(joint, "mm")[:1]


def test_program_refuses_what_it_was_not_exported_for():
    program = torch.export.export(Model(), *arguments(4), strict=False)
    (x, _), kwargs = arguments(4)
    with pytest.raises(CaptureError, match="exported with another value or rank of scale"):
        capture_joint(program, (x, 3), kwargs, route="functorch")
    with pytest.raises(CaptureError, match=r"exported for x.shape\[0\] = 4, not 5"):
        capture_joint(program, *arguments(5), route="functorch")
    assert capture_joint(program, (x, 2), kwargs, dynamic=True).sizes([torch.empty(5, 6), torch.empty(6)]) is None


def test_dynamic_program_serves_the_sizes_in_its_range():
    model = nn.Linear(6, 2)
    program = torch.export.export(model, (torch.randn(4, 6),), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    joint = capture_joint(program, (torch.randn(5, 6),), dynamic=True)
    assert error_against_eager(joint, model, (torch.randn(9, 6),)) < TOLERANCE
    assert joint.sizes([torch.empty(10, 6)]) is None
