import pytest
import torch

from compat import CaptureError, capture_joint
from compat.capture import ROUTES
from tests.compat.cases import CASES, HAND_WRITTEN_BACKWARD
from tests.compat.checks import TOLERANCE, assert_normal_form, error_against_eager, require

SLOW = {("exported", "dynamic", "llama"), ("exported", "dynamic", "gpt2"), ("descriptors", "dynamic", "gpt2")}


@pytest.mark.parametrize(
    ("route", "shapes", "case"),
    [
        pytest.param(route, shapes, case, marks=[pytest.mark.sweep] * ((route, shapes, case) in SLOW))
        for route in ROUTES
        for shapes in ("static", "dynamic")
        for case in CASES
        if not (route == "exported" and case in HAND_WRITTEN_BACKWARD)
    ],
)
def test_capture_equals_eager(route, shapes, case, record_property):
    require(route)
    torch.manual_seed(0)
    model, arguments = CASES[case]()
    joint = capture_joint(model, *arguments(4), route=route, dynamic=shapes == "dynamic")
    assert joint.route == route
    assert_normal_form(joint)
    error = error_against_eager(joint, model, *arguments(7 if shapes == "dynamic" else 4))
    record_property("error", error)
    assert error < TOLERANCE


@pytest.mark.parametrize("case", sorted(HAND_WRITTEN_BACKWARD))
def test_exported_route_refuses_a_backward_that_it_would_drop(case):
    model, arguments = CASES[case]()
    with pytest.raises(CaptureError, match="export would silently drop"):
        capture_joint(model, *arguments(4), route="exported")
