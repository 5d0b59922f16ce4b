import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from compat import Slot, capture_joint
from compat.capture import capture_portable
from compat.trees import flatten
from tests.compat.cases import CASES, Batch, Holder, Net, rows
from tests.compat.checks import TOLERANCE, calls_of, error_against_eager, relative_error


class Scaled(nn.Linear):
    def forward(self, x, scale=1.0, *, shift=None, extra=None):
        return super().forward(x) * scale


def test_slots_name_every_input_and_output():
    model, arguments = CASES["tied_frozen_unused"]()
    joint = capture_joint(model, *arguments(4))
    names = ["a.weight", "a.bias", "b.bias", "unused.weight", "unused.bias"]
    assert joint.inputs == (*(Slot("parameter", n) for n in names), Slot("input", index=0), Slot("tangent", index=0))
    gradients = Slot("parameter_gradient", "a.weight"), Slot("parameter_gradient", "b.bias")
    assert joint.outputs == (Slot("output", index=0), *gradients, Slot("input_gradient", index=0))


def test_constants_are_named_and_real():
    model, arguments = CASES["constants"]()
    constants = capture_portable(model, *arguments(4)).constants
    assert constants.pop("table") is model.table
    assert [type(value) for value in constants.values()] == [torch.Tensor] * 2


def test_arguments_match_by_name_whatever_their_order_or_spelling():
    x, a, b = torch.randn(3, 4, 6)
    joint = capture_joint(Scaled(6, 6), (x, 2.0), {"shift": {"a": a, "b": b}})
    leaves = joint.flatten_inputs((), {"shift": {"b": b, "a": a}, "extra": None, "scale": 2.0, "x": x})
    assert [id(leaf) for leaf in leaves[:1] + leaves[2:]] == [id(x), id(a), id(b)]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"scale": 3.0}, "scale was 2.0 at capture, but is now 3.0"),
        ({"scale": 2}, "scale was 2.0 at capture, but is now 2"),
        ({}, "scale was 2.0 at capture, but is now 1.0"),
        ({"scale": torch.tensor(2.0)}, "scale was 2.0 at capture, but is now a tensor"),
        ({"scale": 2.0, "shift": 1}, "shift was None at capture"),
        ({"scale": 2.0, "unknown": 1}, "unknown was not given at capture"),
    ],
)
def test_a_changed_constant_is_refused(kwargs, message):
    joint = capture_joint(Scaled(6, 6), (torch.randn(4, 6), 2.0))
    with pytest.raises(ValueError, match=message):
        joint.run((torch.randn(4, 6),), kwargs)


def test_a_settings_object_changed_in_place_is_refused():
    class Settings:
        def __init__(self):
            self.scale = 2

    args = (torch.randn(4, 6), Settings())
    joint = capture_joint(Net(lambda m, x, settings: m.a(x) * settings.scale), args)
    assert joint.input_leaves[1] is args[1]
    args[1].scale = 3
    with pytest.raises(ValueError, match=r"\.scale was 2 at capture"):
        joint.run(args)


def test_only_the_tensors_of_a_plain_object_are_leaves():
    x = torch.randn(2)
    leaves, tree = flatten({"batch": Batch(x, 0.5), "held": [Holder(x)]})
    assert tree.paths == ["['batch'].x", "['batch'].scale", "['held'][0].tensors[0]"]
    first, second = (tree.unflatten(leaves)["held"][0] for _ in range(2))
    assert (first.tensors[0] is x, first.length) == (True, 2)
    assert first.tensors is not second.tensors


def test_run_refuses_other_shapes_dtypes_and_tangents():
    joint = capture_joint(nn.Linear(6, 2), *rows(4))
    with pytest.raises(ValueError, match="does not hold for inputs of shapes"):
        joint.run(*rows(5))
    with pytest.raises(ValueError, match=r"is now torch\.float64"):
        joint.run((torch.randn(4, 6).double(),))
    with pytest.raises(ValueError, match="Expected 1 tangents"):
        joint.run(*rows(4), tangents=[])
    with pytest.raises(ValueError, match=r"has shape \(2,\), not \(4, 2\)"):
        joint.run(*rows(4), tangents=[torch.ones(2)])


def test_strided_and_absent_tangents_give_eager_gradients():
    model = Net(lambda m, x: (m.a(x).view(2, 12), m.b(x)))
    x, tangent = torch.randn(6, 4).t(), torch.randn(12, 2).t()
    _, grads = capture_joint(model, (x,)).run((x,), tangents=[tangent, None])
    model(x)[0].backward(tangent)
    assert grads.keys() == {"a.weight", "a.bias"}
    assert relative_error(grads["a.weight"], model.a.weight.grad) < TOLERANCE


def test_a_hook_on_a_parameter_changes_its_gradient():
    model = nn.Linear(6, 2)
    model.bias.register_hook(lambda grad: grad * 10)
    assert capture_joint(model, *rows(4)).run(*rows(4))[1]["bias"].tolist() == [40, 40]


def test_run_refuses_a_mutated_input_that_is_also_another_input():
    joint = capture_joint(Net(lambda m, x, y: m.a(x.mul_(2)) + y), tuple(torch.randn(2, 4, 6)))
    x = torch.randn(4, 6)
    with pytest.raises(ValueError, match="shares memory"):
        joint.run((x, x))


@pytest.mark.parametrize("sign", [1, -1])
def test_boolean_mask_is_right_when_it_takes_all_rows_or_none(sign):
    model = Net(lambda m, x: m.a(x)[x[:, 0] > 0] * 2)
    joint = capture_joint(model, *rows(4))
    picked = calls_of(joint, "index")[0].meta["val"]
    assert [joint.sizes()(size) for size in picked.shape] == [None, 6]
    assert error_against_eager(joint, model, (sign * (torch.rand(4, 6) + 1),)) < TOLERANCE


def test_a_number_read_from_a_tensor_can_be_returned():
    model = Net(lambda m, x: (m.a(x), (x > 0).sum().item()))
    (_, count), _ = capture_joint(model, *rows(4)).run((torch.ones(4, 6),))
    assert (type(count), count) == (int, 24)


def test_dynamic_sizes_are_independent_and_guarded():
    model = Net(lambda m, x: m.a(x).flatten(0, 1) if x.shape[0] < 10 else x)
    joint = capture_portable(model, (torch.randn(6, 6, 6),), dynamic=True)
    rows_out = joint.output_leaves[0].shape[0]
    assert joint.sizes()(rows_out) == 36
    assert joint.sizes([torch.empty(3, 5, 6)])(rows_out) == 15
    for shape in [(10, 5, 6), (3, 5, 7), (1, 5, 6), (15, 6)]:
        assert joint.sizes([torch.empty(shape)]) is None, shape


@pytest.mark.quick
def test_what_the_process_traced_before_does_not_change_the_strides():
    """Python's kernel gives the last dimension of the expanded scalar a stride of 1, and eager mode's gives it 0."""
    model, x = Net(lambda m, x: m.a(x).sum() + torch.ones(()).expand(13, 1)), torch.randn(4, 6)

    def strides():
        values = (node.meta.get("val") for node in capture_portable(model, (x,)).graph.nodes)
        return [value.stride() for value in values if isinstance(value, torch.Tensor)]

    FakeTensorMode.cache_clear()
    alone = strides()
    FakeTensorMode.cache_clear()
    capture_portable(model, (x,), dynamic=(("rows", None),))
    assert strides() == alone


def test_fake_and_meta_samples_stand_for_real_inputs():
    model = nn.Linear(6, 2)
    with FakeTensorMode():
        joint = capture_joint(model, *rows(4))
    assert error_against_eager(joint, model, *rows(4)) < TOLERANCE
    assert error_against_eager(capture_joint(model, (torch.empty(4, 6, device="meta"),)), model, *rows(4)) < TOLERANCE


def test_dtensor_arguments_have_their_global_shape():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, _ = CASES["boolean_mask"]()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        sample = DTensor.from_local(torch.randn(2, 6), init_device_mesh("cpu", (2,)), [Shard(0)])
        joint = capture_joint(model, (sample,))
    finally:
        dist.destroy_process_group()
    assert error_against_eager(joint, model, *rows(4)) < TOLERANCE
