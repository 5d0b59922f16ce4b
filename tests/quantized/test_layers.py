"""A packed layer computes what the library's layer does, and turns back into it."""

import pytest
import torch
from torch import nn

import autoparallel
from autoparallel.integrations.quantized.layers import pack_layers, unpack_layers, unpacked_state_dict
from autoparallel.ops.oracle import check_rule, sample_node
from autoparallel.ops.registry import rule_of
from tests.parity import relative_error
from tests.quantized.models import KINDS, assert_same_state, plain_tensors, quantized

CPU = torch.device("cpu")
CASES = [
    *((kind, {}) for kind in KINDS),
    ("bnb_fp4", {"compress_statistics": False}),
    ("bnb_nf4", {"quant_storage": torch.int8, "compute_dtype": torch.float32}),
    ("bnb_int8", {"threshold": 0.0}),
]


def layer_of(kind, columns=128, dtype=torch.float32, rows=14, **options):
    torch.manual_seed(0)
    return quantized(nn.Linear(columns, rows, dtype=dtype), kind, **options)


def step(layer, x):
    x = x.clone().requires_grad_()
    result = layer(x)
    return result, *torch.autograd.grad(result, x, torch.linspace(-1, 1, result.numel()).view_as(result).to(result))


@pytest.mark.parametrize(("rows", "columns"), [(14, 48), (14, 96), (70, 384)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_a_packed_layer_equals_the_librarys_and_unpacks_to_it(kind, options, dtype, rows, columns):
    layer, reference = (layer_of(kind, columns, dtype, rows, **options) for _ in range(2))
    before, x = plain_tensors(reference.state_dict()), torch.randn(3, 5, columns, dtype=dtype)
    pack_layers(layer, CPU)
    assert [type(each) for each in layer.parameters()] == [nn.Parameter] * 2
    for trains in (True, False):
        for actual, expected in zip(*(step(each.train(trains), x) for each in (layer, reference)), strict=True):
            assert relative_error(actual, expected) <= (1e-5 if dtype == torch.float32 else 2**-6)
    assert_same_state(unpacked_state_dict(layer, layer.state_dict()), before)
    unpack_layers(layer)
    assert (type(layer), type(layer.weight)) == (type(reference), type(reference.weight))
    assert_same_state(layer.state_dict(), before)
    assert torch.equal(layer(x), reference(x))


def test_codes_that_are_stored_as_floats_come_back_bit_for_bit():
    layer = layer_of("bnb_nf4", quant_storage=torch.bfloat16)
    before = layer.weight.data.clone()
    pack_layers(layer, CPU)
    layer(torch.randn(2, 3, 128, requires_grad=True)).relu_().sum().backward()  # a model may write to the result
    unpack_layers(layer)
    assert layer.weight.dtype == torch.bfloat16
    assert torch.equal(layer.weight.view(torch.int16), before.view(torch.int16))


def test_nf4_takes_little_more_than_four_bits():
    layer = layer_of("bnb_nf4", 4096, rows=4)
    pack_layers(layer, CPU)
    assert layer.packed.shape == (4, 2048 + 64 + 4 + 4)


def test_int8_on_a_gpu_quantises_the_activations_in_training_too():
    layer, reference, x = layer_of("bnb_int8"), layer_of("bnb_int8"), torch.randn(5, 128)
    pack_layers(layer, CPU, "cuda")
    assert relative_error(layer(x), reference.eval()(x)) < 1e-6 < 1e-3 < relative_error(layer(x), reference.train()(x))


@pytest.mark.parametrize("kind", KINDS)
def test_every_split_of_the_ops_gives_the_whole_result(kind):
    layer, x, ops = layer_of(kind, 96), torch.randn(5, 96), torch.ops.autoparallel
    pack_layers(layer, CPU)
    packed = layer.packed.detach()
    calls = [(ops.dequantize.default, (packed, *layer.packing.form, torch.float32))]
    if kind == "bnb_int8":
        calls.append((ops.int8_product.default, (x, packed, (x.half().abs() >= 2).any(0), 2.0)))
    for op, args in calls:
        node, operands, results = sample_node(op, args, {})
        assert check_rule(node, rule_of(node), operands, results) > 0


def _trained():
    return layer_of("torchao_nf4").requires_grad_()


def _quantised_activations():
    pytest.importorskip("torchao")
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(layer := nn.Linear(32, 4), Int8DynamicActivationInt8WeightConfig())
    return layer


def _own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    return quantized(Doubled(32, 4), "torchao_nf4")


def _embedding():
    import bitsandbytes as bnb

    return bnb.nn.Embedding4bit(8, 64).to("cpu")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (_trained, "requires_grad=True"),
        (_quantised_activations, "quantised or scaled activations"),
        (_own_forward, "NF4Tensor in a Doubled"),
        (_embedding, "Params4bit in a Embedding4bit"),
        (lambda: layer_of("bnb_nf4", 33), "an odd number of columns"),
        (lambda: layer_of("bnb_int8", has_fp16_weights=True), "has_fp16_weights=True"),
    ],
)
def test_what_is_not_known_to_be_right_is_refused_and_nothing_is_changed(build, cause):
    model = nn.Sequential(layer_of("bnb_nf4"), build())
    with pytest.raises((TypeError, ValueError), match=rf"^1\.weight is a .*{cause}"):
        pack_layers(model, CPU)
    assert type(model[0]).__name__ == "Linear4bit"


def test_a_plan_keeps_no_dequantised_weight_for_backward():
    def peak(depth):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(1024, 1024), *(layer_of("bnb_nf4", 1024, rows=1024) for _ in range(depth)))
            inputs = torch.empty(2, 1024)
        return autoparallel.plan(model, inputs, (1,), recompute="none").peak_memory

    assert 4 * 2**19 < peak(7) - peak(3) < 4 * 2**20  # four more weights take 2 MiB when packed, and 16 when not
