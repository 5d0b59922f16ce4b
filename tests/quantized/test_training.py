"""QLoRA on real ranks gives the numbers of the libraries' own layers."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

import autoparallel
from autoparallel import AutoParallel, ForwardInputs
from autoparallel.integrations.quantized.layers import packed_layers
from autoparallel.runtime.regions.model import in_place_of
from tests.in_place.tools import planned_calls, sgd
from tests.parity import TOLERANCE, assert_same, by_batch, whole
from tests.quantized.models import assert_same_state, batch, kinds, llama, qlora, quantized_llama

LENGTHS = [(11, 4, 7), (3, 9, 9), (10, 2, 5)]


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def own_batch(step):
    return batch(10 * step + dist.get_rank(), LENGTHS[(step + dist.get_rank()) % 3])


def train(model, optimizer, steps, averages_over=None):
    """Return each step's loss and gradients. With a mesh, the gradients are averaged over it as DDP does."""
    found = []
    for step in steps:
        (loss := model(**own_batch(step)).loss).backward()
        for each in trained(model).values() if averages_over else ():
            dist.all_reduce(each.grad.div_(averages_over.size()), group=averages_over.get_group())
        found.append({"loss": loss.detach()} | {f"grad {k}": whole(x.grad).clone() for k, x in trained(model).items()})
        optimizer.step()
        optimizer.zero_grad()
    return found


def assert_same_steps(actual, expected):
    for step, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, note=f"step {step}")


def _loop(mesh, kind, is_eager, folder):
    reference, model = qlora(kind), autoparallel.parallelize(qlora(kind), mesh)
    assert all(len(x.packed.to_local()) <= -(-x.out_features // 3) for x in packed_layers(model).values())
    expected, optimizer = train(reference, sgd(reference), range(3), mesh), sgd(model)
    with autoparallel.eager(model) if is_eager else contextlib.nullcontext():
        found = train(model, optimizer, range(2))
        autoparallel.save_checkpoint(folder, 2, model, optimizer)
        assert_same_steps([*found, *train(model, optimizer, [2])], expected)
        with torch.no_grad():
            assert_same(*({"loss": each.eval()(**own_batch(0)).loss} for each in (model, reference)))
    if not is_eager:
        assert planned_calls(model) == {"": 4}, in_place_of(model).regions[model].reasons
        assert autoparallel.plan_of(model).padding
    state = autoparallel.full_state_dict(model, every_rank=True)
    assert_same_state(state, reference.state_dict(), rtol=1e-4, atol=1e-6)
    model.save_pretrained(folder / "adapter")
    reference.save_pretrained(folder / f"reference{dist.get_rank()}")
    files = (folder / name / "adapter_model.safetensors" for name in ("adapter", f"reference{dist.get_rank()}"))
    torch.testing.assert_close(*map(load_file, files), rtol=1e-4, atol=1e-6)

    resumed = autoparallel.parallelize(qlora(kind, "meta"), mesh)
    autoparallel.load_checkpoint(folder, resumed, optimizer := sgd(resumed))
    with autoparallel.eager(resumed):
        assert_same_steps(train(resumed, optimizer, [2]), expected[2:])


@pytest.mark.parametrize("kind", kinds(in_ci=["bnb_nf4"]))
def test_a_planned_loop_skips_the_padding_equals_ddp_and_resumes(ranks, kind, tmp_path):
    ranks.run(_loop, (3,), kind, False, tmp_path)


@pytest.mark.parametrize("kind", kinds(in_ci=["torchao_nf4", "torchao_int8"]))
def test_a_loop_in_python_equals_ddp_and_resumes(ranks, kind, tmp_path):
    ranks.run(_loop, (3,), kind, True, tmp_path)


def _loading(mesh, kind, folder):
    llama().save_pretrained(folder)
    dist.barrier(mesh.get_group())
    model = qlora(kind, "meta", init_lora_weights=True, modules_to_save=["lm_head"])
    state = autoparallel.full_state_dict(autoparallel.parallelize(model, mesh, weights=folder), every_rank=True)
    reference = qlora(kind, init_lora_weights=True, modules_to_save=["lm_head"])
    for name, each in reference.named_parameters():
        if "lora_A" in name:  # its values are random
            assert 0.5 < state[name].std() / each.std() < 2
            each.data.copy_(state[name])
    assert_same_state(state, reference.state_dict())
    with autoparallel.eager(model):
        assert_same_steps(train(model, sgd(model), range(2)), train(reference, sgd(reference), range(2), mesh))


@pytest.mark.parametrize("kind", kinds(in_ci=["bnb_nf4"]))
def test_weights_are_quantised_as_they_load(ranks, kind, tmp_path):
    ranks.run(_loading, (3,), kind, tmp_path)


def _from_pretrained(mesh, bits, folder):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel

    from autoparallel.huggingface import quantize_on_load

    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    sizes = {"vocab_size": 67, "n_embd": 32, "n_head": 4, "n_layer": 1}

    def load(source="plain"):
        return AutoModelForCausalLM.from_pretrained(folder / source, quantization_config=config, dtype=torch.bfloat16)

    def on_meta():
        with torch.device("meta"):
            return quantize_on_load(AutoModelForCausalLM.from_config(GPT2Config(**sizes), dtype=torch.bfloat16), config)

    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes)).bfloat16().save_pretrained(folder / "plain")
    dist.barrier(mesh.get_group())
    model = autoparallel.parallelize(on_meta(), mesh, weights=folder / "plain")
    assert_same_state(autoparallel.full_state_dict(model, every_rank=True), load().state_dict())
    model.save_pretrained(folder / "quantised")
    assert_same_state(load("quantised").state_dict(), load().state_dict())
    with pytest.raises(ValueError, match="is already quantised in the files"):
        autoparallel.parallelize(on_meta(), mesh, weights=folder / "quantised")
    with pytest.raises(ValueError, match="would drop the weights"):
        quantize_on_load(llama(), config)


@pytest.mark.sweep
@pytest.mark.parametrize("bits", [4, 8])
def test_loading_and_saving_give_what_from_pretrained_gives(ranks, bits, tmp_path):
    ranks.run(_from_pretrained, (2,), bits, tmp_path)


def _global_batch(mesh, kind, trains):
    model, reference, inputs = qlora(kind).train(trains), qlora(kind).train(trains), batch(0, (11, 4, 7, 9, 2))
    (loss := reference(**inputs).loss).backward()
    expected = {"loss": loss} | {f"grad {name}": each.grad for name, each in trained(reference).items()}
    with AutoParallel(model, lambda: ForwardInputs((), inputs), mesh) as autop:
        assert not autop._workload.analysis.fallbacks()
        for plan in (autop.optimize_placement(), autop.random_placement(1)):
            module = autop.apply_placement(plan)
            (loss := module(**{name: by_batch(x, mesh) for name, x in inputs.items()}).loss).backward()
            assert_same({"loss": loss} | {f"grad {name}": x.grad for name, x in trained(module).items()}, expected)
    assert_same_state(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("kind", kinds(in_ci=["bnb_int8"]))
def test_auto_parallel_equals_one_process_and_leaves_the_original(ranks, kind):
    """Outside training, LLM.int8 finds its outlier columns in the rows of all ranks."""
    ranks.run(_global_batch, (3,), kind, kind != "bnb_int8")


def _refusals(mesh):
    model = autoparallel.parallelize(qlora("bnb_nf4"), mesh)
    with pytest.raises(RuntimeError, match="cannot be merged into quantised weights"):
        model.merge_adapter()
    with pytest.raises(AttributeError, match="no weight outside the model's calls"):
        model.base_model.model.model.layers[0].mlp.up_proj.weight  # noqa: B018
    with pytest.raises(ValueError, match="different models"):
        autoparallel.parallelize(quantized_llama(["bnb_nf4", "bnb_fp4"][dist.get_rank()]), mesh)


def test_what_would_be_lost_or_wrong_raises(ranks):
    ranks.run(_refusals, (2,))


def _setting(mesh, kind, name):
    options = {"use_dora": True} if name == "dora" else {}
    reference, model = qlora(kind, **options), qlora(kind, **options)
    for each in (reference, model) if name == "checkpointing" else ():
        each.gradient_checkpointing_enable({"use_reentrant": False})
    keywords = {"compile": {"compile": True}, "recompute": {"recompute": "full"}}.get(name, {})
    autoparallel.parallelize(model, mesh, **keywords)
    everyone = init_device_mesh("cpu", (mesh.size(),)) if mesh.ndim > 1 else mesh
    with torch.autocast("cpu", enabled=name == "autocast"):
        found, expected = train(model, sgd(model), [0]), train(reference, sgd(reference), [0], everyone)
    assert_same(*found, *expected, tolerance=2**-4 if name == "autocast" else TOLERANCE)
    assert planned_calls(model) == {"": 1}, in_place_of(model).regions[model].reasons
    if name == "generate":
        prompt = {"input_ids": own_batch(0)["input_ids"][:1], "max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(**prompt), reference.generate(**prompt))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["autocast", "checkpointing", "compile", "dora", "generate", "recompute"])
def test_other_settings_equal_ddp(ranks, name):
    ranks.run(_setting, (2, 2) if name == "recompute" else (2,), "bnb_nf4", name)
