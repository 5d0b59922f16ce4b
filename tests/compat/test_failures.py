import gc
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import compat
from compat import CaptureError, capture_joint
from compat.capture import ROUTES
from tests.compat.cases import CASES, Net, rows
from tests.compat.checks import TOLERANCE, error_against_eager
from tests.paths import ROOT


def branching(m, x):
    m.steps += 1
    m.history.append(x)
    if x.sum() > 0:
        return m.a(x)
    return m.b(x)


def branching_model():
    return Net(branching, {"steps": torch.tensor(0)}, history=[])


def test_branch_on_data_names_the_version_the_routes_the_line_and_the_way_out():
    with pytest.raises(CaptureError) as raised:
        capture_joint(branching_model(), *rows(4))
    line = f"{__file__}:{branching.__code__.co_firstlineno + 3}\n    if x.sum() > 0:"
    for part in (torch.__version__, *(f"  {route}: " for route in ROUTES), line, "torch.where"):
        assert part in str(raised.value)


def snapshot(model):
    modules = [
        {name: (id(value), [id(item) for item in value.values()] if isinstance(value, dict) else repr(value))}
        for module in model.modules()
        for name, value in vars(module).items()
    ]
    return (
        modules,
        [(tensor.tolist(), tensor._version, tensor.grad) for tensor in (*model.parameters(), *model.buffers())],
        torch.get_rng_state().tolist(),
        random.getstate(),
        (torch.is_grad_enabled(), torch.compiler.is_compiling(), torch.backends.mkldnn.enabled, gc.isenabled()),
        (torch.backends.mha.get_fastpath_enabled(), torch.autograd.is_multithreading_enabled()),
        (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), type(torch.ones(1))),
    )


def test_model_and_torch_are_untouched_by_success_and_by_failure():
    model, arguments = CASES["mutated_input_and_buffers"]()
    failing, (args, _) = branching_model(), arguments(4)
    with torch.no_grad():
        before = snapshot(model), snapshot(failing), args[0].tolist()
        assert capture_joint(model, args).outputs[-1].role == "input_gradient"
        with pytest.raises(CaptureError):
            capture_joint(failing, args)
        assert (snapshot(model), snapshot(failing), args[0].tolist()) == before


def clamp_weight(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    return m.a(x)


def rebind_table(m, x):
    m.table = m.table + 1
    return m.a(x) * m.table


def grow_buffer(m, x):
    m.seen = torch.cat([m.seen, x])
    return m.a(x)


def count_in_backward(m, x):
    h = m.a(x)
    h.register_hook(lambda grad: (m.seen.add_(grad[:1]), grad)[1])
    return h


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (count_in_backward, "backward mutates"),
        (clamp_weight, "mutates the parameter a.weight"),
        (rebind_table, "rebinds the tensor attribute table"),
        (lambda m, x: m.a(x) * m.table.add_(1), "neither a buffer nor an input"),
        (lambda m, x: m.a(x) + m.table.add_(x[0]), "neither a buffer nor an input"),
        (lambda m, x: (m.table.add_(1), m.a(x))[1], "neither a buffer nor an input"),
        (lambda m, x: m.a(x.unsqueeze_(0)), "changes the shape"),
        (grow_buffer, "buffer seen another shape"),
        (lambda m, x: m.hidden[0](x), "neither a registered parameter nor an input"),
    ],
)
def test_what_a_graph_cannot_honour_is_refused(forward, message):
    model = Net(forward, {"seen": torch.zeros(1, 6)}, table=torch.ones(6), hidden=[nn.Linear(6, 6)])
    with pytest.raises(CaptureError, match=message):
        capture_joint(model, *rows(4))
    assert model.table.tolist() == [1] * 6


def test_changing_a_given_container_is_refused():
    given = []
    with pytest.raises(CaptureError, match="changes a list, dict or object"):
        capture_joint(Net(lambda m, x, log: log.append(m.a(x))), (torch.randn(4, 6), given))
    assert given == []


def test_python_state_that_the_graph_freezes_is_reported():
    def forward(m, x):
        m.calls += 1
        return m.a(x) * random.random()

    with pytest.warns(UserWarning, match="random module"), pytest.warns(UserWarning, match="attribute calls"):
        capture_joint(Net(forward, calls=0), *rows(4))


def test_a_hidden_private_name_loses_one_route(monkeypatch):
    monkeypatch.delattr("torch._functorch.aot_autograd.aot_export_joint_with_descriptors", raising=False)
    model = nn.Linear(6, 2)
    with pytest.raises(CaptureError, match="descriptors: not available in this torch"):
        capture_joint(model, *rows(4), route="descriptors")
    for route in ("auto", "exported"):
        assert error_against_eager(capture_joint(model, *rows(4), route=route), model, *rows(4)) < TOLERANCE


def test_auto_falls_through_to_the_next_route(monkeypatch):
    model = nn.Linear(6, 2)
    monkeypatch.setitem(sys.modules, "compat.capture.routes.functorch", None)
    joint = capture_joint(model, *rows(4))
    assert joint.route != "functorch"
    assert "not available" in joint.passed_over["functorch"]
    assert error_against_eager(joint, model, *rows(4)) < TOLERANCE


@pytest.mark.parametrize(
    ("broken", "route", "tracer"),
    [
        ("compat.capture.tracer.recorder.Recorder.placeholder", "auto", "make_fx"),
        ("compat.capture.tracer.recorder.Recorder.placeholder", "exported", "make_fx"),
        ("compat.capture.tracer.one_pass.make_fx", "auto", "recorder"),
        ("torch.export.export", "auto", "recorder"),
    ],
)
def test_a_capture_survives_a_broken_tracer_and_says_what_ran(monkeypatch, broken, route, tracer):
    monkeypatch.setattr(broken, None)
    model = nn.Linear(6, 2)
    joint = capture_joint(model, *rows(4), route=route)
    assert joint.tracer == tracer
    assert list(joint.passed_over) == ["recorder"] * ((route, tracer) == ("auto", "make_fx"))
    assert error_against_eager(joint, model, *rows(4)) < TOLERANCE


def test_old_torch_gets_one_clear_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    with pytest.raises(CaptureError, match=r"needs torch 2.6 or newer, but torch 2.5.1\+cpu is installed"):
        capture_joint(nn.Linear(6, 2), *rows(4))
    monkeypatch.setattr(torch, "__version__", "2.6.0.dev20241001")
    compat.version.require_supported_torch()


def test_unknown_route_and_model_are_refused():
    with pytest.raises(ValueError, match="Unknown route 'dynamo'"):
        capture_joint(nn.Linear(6, 2), *rows(4), route="dynamo")
    with pytest.raises(TypeError, match="Module or an ExportedProgram"):
        capture_joint(torch.sin, *rows(4))


def test_importing_compat_does_not_import_torch():
    code = "import sys; from compat import CaptureError, capture_joint; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
