import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat import CaptureError, Slot, capture_joint
from compat.capture import capture_portable
from tests.compat.cases import CASES, Net, rows
from tests.compat.checks import TOLERANCE, assert_normal_form, calls_of, error_against_eager, relative_error

ATTENTION = {
    "causal": ((2, 4, 5, 6), (2, 4, 5, 6), None, {"is_causal": True}),
    "grouped": ((2, 4, 5, 6), (2, 2, 7, 6), (2, 1, 5, 7), {"enable_gqa": True, "scale": 0.3}),
    "two_dims": ((5, 6), (7, 6), (5, 7), {}),
    "three_dims": ((2, 5, 6), (2, 7, 6), (2, 1, 7), {}),
    "five_dims": ((2, 3, 4, 5, 6), (2, 3, 4, 7, 6), (3, 1, 5, 7), {}),
    "broadcast": ((2, 4, 5, 6), (1, 1, 7, 6), (5, 7), {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_of_any_rank_is_one_op_and_equals_eager(name):
    q_shape, kv_shape, mask_shape, options = ATTENTION[name]
    model = Net(lambda m, q, kv, mask: F.scaled_dot_product_attention(m.a(q), kv, m.b(kv)[..., :3], mask, **options))
    mask = torch.randn(mask_shape, requires_grad=True) if mask_shape else None
    args = (torch.randn(q_shape), torch.randn(kv_shape), mask)
    joint = capture_portable(model, args)
    (forward,), (_,) = calls_of(joint, "attention"), calls_of(joint, "attention_backward")
    assert {node.meta["val"].dim() for node in forward.all_input_nodes} == {4}
    assert error_against_eager(joint, model, args) < TOLERANCE


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_output_has_the_stride_order_of_its_query(dynamic):
    model, arguments = CASES["attention_and_rms_norm"]()
    joint = capture_portable(model, *arguments(4), dynamic=dynamic)
    out, lse = calls_of(joint, "attention")[0].meta["val"]
    assert [joint.sizes()(stride) for stride in out.stride()] == [30, 3, 6, 1]
    assert lse.dtype == torch.float32
    assert len(calls_of(joint, "rms_norm")) == len(calls_of(joint, "rms_norm_backward")) == 1
    assert error_against_eager(joint, model, *arguments(4)) < TOLERANCE


def test_attention_refuses_a_mask_that_eager_refuses():
    model = Net(lambda m, x: F.scaled_dot_product_attention(m.a(x), x, x, torch.zeros(3, 3)))
    with pytest.raises(CaptureError, match="mask does not broadcast"):
        capture_portable(model, *rows(4), route="functorch")


def test_rms_norm_over_several_dims_without_a_weight():
    model = Net(lambda m, x: F.rms_norm(m.a(x), (3, 6)))
    args = (torch.randn(2, 3, 6),)
    joint = capture_portable(model, args)
    assert calls_of(joint, "rms_norm")[0].meta["val"][1].shape == (2, 1)
    assert error_against_eager(joint, model, args) < TOLERANCE


def test_rms_norm_of_complex_numbers_equals_eager():
    model = Net(lambda m, x: F.rms_norm(torch.complex(m.a(x), x), (6,), eps=0.1).imag)
    assert error_against_eager(capture_portable(model, *rows(4)), model, *rows(4)) < TOLERANCE


@pytest.mark.parametrize("training", [True, False])
def test_transformer_keeps_its_attention_ops(training):
    model = nn.Transformer(8, 2, 1, 1, 8, dropout=0.25, batch_first=True).train(training)
    args = (torch.randn(2, 5, 8), torch.randn(2, 3, 8))
    padding = torch.tensor([[False] * 5, [False] * 4 + [True]])
    kwargs = {"tgt_mask": model.generate_square_subsequent_mask(3), "src_key_padding_mask": padding}
    joint = capture_portable(model, args, kwargs, grad=training)
    assert [node.args[4] for node in calls_of(joint, "attention")] == [0.25 if training else 0.0] * 3
    assert len(calls_of(joint, "native_dropout")) == len(calls_of(joint, "native_dropout_backward")) == 7 * training
    if not training:
        assert {slot.role for slot in joint.outputs} == {"output"}
        assert relative_error(joint.run(args, kwargs)[0], model(*args, **kwargs)) < TOLERANCE


def test_in_place_dropout_is_native_dropout():
    joint = capture_portable(Net(lambda m, x: F.dropout(m.a(x), 0.5, inplace=True)), *rows(4))
    assert len(calls_of(joint, "native_dropout")) == len(calls_of(joint, "native_dropout_backward")) == 1


@pytest.mark.quick
def test_a_capture_that_fails_inside_a_checkpoint_leaves_no_saved_tensor_hooks():
    def forward(m, x):
        return checkpoint(lambda h: h * 2 if m.a(h).sum() > 0 else h, x, use_reentrant=False)

    with pytest.raises(CaptureError) as kept:
        capture_joint(Net(forward), (torch.randn(5, 6),))
    x = torch.ones(2, requires_grad=True)
    y = x * x
    assert y.grad_fn._saved_self is x, kept


@pytest.mark.parametrize("capture", [capture_joint, capture_portable])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_runs_once_and_backward_uses_its_mask(capture, reentrant):
    def forward(m, x):
        return checkpoint(lambda h: F.dropout(h * m.a.bias, 0.5), x, use_reentrant=reentrant) + 0

    model, x = Net(forward), torch.randn(50, 6, requires_grad=True)
    joint = capture(model, (x,))
    (dropout,) = calls_of(joint, "native_dropout")
    assert dropout.meta["checkpointed"]
    assert not calls_of(joint, "add")[0].meta["checkpointed"]
    output, grads = joint.run((x,))
    assert relative_error(grads["a.bias"], (output / model.a.bias).sum(0)) < TOLERANCE


@pytest.mark.parametrize("reentrant", [False, True])
def test_hugging_face_checkpointing_only_tags_the_graph(reentrant):
    model, arguments = CASES["llama"]()
    model.config.use_cache = False
    plain = capture_portable(model, *arguments(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    joint = capture_portable(model, *arguments(2))
    assert len(calls_of(joint, "mm")) == len(calls_of(plain, "mm"))
    tagged = [node for node in calls_of(joint, "mm") + calls_of(joint, "attention") if node.meta["checkpointed"]]
    assert len(tagged) == 8
    assert error_against_eager(joint, model, *arguments(2)) < TOLERANCE


@pytest.mark.parametrize("cast_inputs", [True, False])
def test_param_dtype_casts_parameters_and_inputs_but_not_buffers(cast_inputs):
    model = Net(lambda m, x, ids: m.a(x.to(m.a.weight.dtype))[ids] * m.scale, {"scale": torch.ones(6)})
    args = (torch.randn(4, 6), torch.tensor([1]))
    joint = capture_portable(model, args, param_dtype=torch.bfloat16, cast_inputs=cast_inputs)
    dtypes = {slot: node.meta["val"].dtype for slot, node in zip(joint.inputs, joint.graph_module.graph.nodes)}  # noqa: B905
    assert dtypes[Slot("parameter", "a.weight")] == torch.bfloat16
    assert dtypes[Slot("buffer", "scale")] == torch.float32
    assert dtypes[Slot("input", index=0)] == (torch.bfloat16 if cast_inputs else torch.float32)
    assert dtypes[Slot("input", index=1)] == torch.int64


def test_graph_is_the_same_on_every_device():
    def code(device, named):
        with torch.device(device):
            model = Net(lambda m, x: m.a(x.to(named)) * torch.arange(6, device=named) * m.table, table=torch.ones(6))
            return capture_portable(model, *rows(4)).graph_module.code

    assert code("meta", "meta") == code("cpu", "cuda") == code("cpu", "cpu")


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_use_no_device_library(layer):
    model, args = layer(3, 4), (torch.randn(2, 2, 3),)
    joint = capture_portable(model, args)
    assert "mkldnn" not in joint.graph_module.code
    assert error_against_eager(joint, model, args) < TOLERANCE


def test_backward_ops_are_not_decomposed():
    model, arguments = CASES["convolution_and_batch_norm"]()
    joint = capture_portable(model.append(nn.SiLU()), *arguments(2))
    assert_normal_form(joint)
    for name in ("native_batch_norm_backward", "silu_backward", "upsample_nearest2d_backward", "convolution_backward"):
        assert len(calls_of(joint, name)) == 1, name
    assert len(calls_of(joint, "_native_batch_norm_legit_functional")) == 1
