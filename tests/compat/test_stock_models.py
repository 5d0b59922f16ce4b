"""Hugging Face models as their users call them. Llama and GPT-2 are among the cases of every route."""

import subprocess
import sys

import pytest
import torch
import transformers as hf

from compat import CaptureError, capture_joint
from compat.capture import capture_portable
from compat.trees import flatten
from tests.compat.cases import CASES, tokens
from tests.compat.checks import TOLERANCE, assert_normal_form, calls_of, relative_error
from tests.paths import ROOT

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
GROUPED = {**SIZES, "num_key_value_heads": 1}
MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)).eval(),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    ).eval(),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**GROUPED, num_local_experts=4)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=4)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)),
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])),
}


def images(batch):
    return (), {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.arange(batch) % 2}


@pytest.mark.parametrize("name", MODELS)
def test_stock_model_equals_eager(name):
    torch.manual_seed(0)
    model = MODELS[name]()
    args, kwargs = (images if name in ("vit", "resnet") else tokens)(3)
    joint = capture_portable(model, args, kwargs)
    assert_normal_form(joint)
    others = sum(slot.role == "tangent" for slot in joint.inputs) - 1
    output, grads = joint.run(args, kwargs, [torch.tensor(1.0)] + [None] * others)
    expected = model(**kwargs)
    expected.loss.backward()
    flatten(expected)[1].match(output, "output", [])
    assert relative_error(output.logits, expected.logits) < TOLERANCE
    # One vector for all: the gradient of a key's bias is zero but for rounding.
    pairs = [(grads[name].flatten(), value.grad.flatten()) for name, value in model.named_parameters()]
    assert relative_error(*map(torch.cat, zip(*pairs, strict=True))) < TOLERANCE


def test_attention_dropout_stays_inside_the_attention_op():
    model, arguments = CASES["gpt2"]()
    joint = capture_portable(model.train(), *arguments(2), param_dtype=torch.bfloat16)
    assert [node.args[4] for node in calls_of(joint, "attention")] == [0.1]
    assert len(calls_of(joint, "native_dropout")) == 3


def test_layer_drop_is_refused_at_its_line():
    config = hf.OPTConfig(**SIZES, ffn_dim=16, word_embed_proj_dim=16, layerdrop=0.5)
    with pytest.raises(CaptureError, match=r"modeling_opt\.py:\d+\n.*layerdrop"):
        capture_joint(hf.OPTForCausalLM(config), *tokens(2), route="functorch")


LLAMA_8B = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from compat import capture_joint

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, use_cache=False)
with torch.device("meta"):
    model, ids = LlamaForCausalLM(config), torch.zeros(2, 8192, dtype=torch.long)
joint = capture_joint(model, (ids,), {"labels": ids})
assert sum(slot.role == "parameter_gradient" for slot in joint.outputs) == 291
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.sweep
def test_meta_llama_8b_needs_under_2_gb():
    result = subprocess.run([sys.executable, "-c", LLAMA_8B], check=True, cwd=ROOT, stdout=subprocess.PIPE)
    assert int(result.stdout) * 1024 < 2e9
