"""`save_pretrained` of any library writes the files that one process writes."""

import copy
import types

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file
from torch import nn

from autoparallel import ForwardInputs, full_state_dict
from tests import models
from tests.huggingface import jobs
from tests.runtime.tools import parallel

BATCH = ForwardInputs((), jobs.collate(jobs.rows(4)))


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=6):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, width), nn.Linear(width, 5)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


def from_transformers():
    return models.llama(tie_word_embeddings=True, num_hidden_layers=1)


def from_peft():
    return jobs.build(lora=True), BATCH


def with_a_prompt():
    import peft

    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return peft.get_peft_model(jobs.build(), config), BATCH


def from_diffusers():
    import diffusers

    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, mid_block_add_attention=False)
    return model, (torch.ones(2, 3, 4, 4),)


def from_the_hub():
    return OnTheHub(), (torch.zeros(2, 3, dtype=torch.long),)


def weights_in(folder):
    files = [file for file in sorted(folder.rglob("*")) if file.suffix in (".safetensors", ".bin")]
    assert files
    load = {".safetensors": load_file, ".bin": torch.load}
    return {f"{file.relative_to(folder)} {k}": v for file in files for k, v in load[file.suffix](file).items()}


def require_same_files(ours, stock):
    assert sorted(each.name for each in ours.iterdir()) == sorted(each.name for each in stock.iterdir())
    torch.testing.assert_close(weights_in(ours), weights_in(stock), atol=0, rtol=0)


def _every_way(mesh, folder, build, options):
    torch.manual_seed(0)
    model, inputs = build()
    module, is_first, stock = parallel(model, inputs, mesh), not mesh.get_local_rank(), folder / "stock"
    if is_first:
        model.save_pretrained(stock, **options)
    ways = {
        "plain": dict,
        "sharded": lambda: {"state_dict": module.state_dict()},
        "in two orders": lambda: {"state_dict": dict(sorted(module.state_dict().items(), reverse=is_first))},
        "whole": lambda: {"state_dict": full_state_dict(module)},
        "whole or none": lambda: {"state_dict": full_state_dict(module) or None, "is_main_process": is_first},
        "none": lambda: {"state_dict": None, "is_main_process": not is_first},
    }
    for name, way in ways.items():
        module.save_pretrained(folder / name, **options, **way())
        require_same_files(folder / name, stock)
    weights = full_state_dict(module)
    if is_first:
        module.save_pretrained(folder / "alone", **options, state_dict=weights)
    dist.barrier(mesh.get_group())
    require_same_files(folder / "alone", stock)
    copy.deepcopy(module).save_pretrained(folder / "copy", **options)
    require_same_files(folder / "copy", stock)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (from_transformers, {}),
        (from_peft, {}),
        pytest.param(from_peft, {"safe_serialization": False, "save_embedding_layers": True}, marks=pytest.mark.sweep),
        (with_a_prompt, {}),
        (from_diffusers, {}),
        pytest.param(from_diffusers, {"safe_serialization": False, "max_shard_size": "2KB"}, marks=pytest.mark.sweep),
        pytest.param(from_the_hub, {}, marks=pytest.mark.quick),
    ],
)
def test_the_files_are_those_of_one_process(ranks, tmp_path, build, options):
    ranks.run(_every_way, (2,), tmp_path, build, options, timeout=240)


class Wrapper(nn.Module):
    """A model of the user's own around one of a library, with a method that takes no `state_dict`."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = OnTheHub(), nn.Linear(5, 4)

    def forward(self, ids):
        return self.head(self.inner(ids))

    def save_pretrained(self, folder, then=lambda: None):
        self.inner.save_pretrained(folder)
        torch.save(self.head.state_dict(), folder / "head.bin")
        then()


def _own_classes(mesh, folder):
    torch.manual_seed(0)
    model, inputs = Wrapper(), from_the_hub()[1]
    module, stock = parallel(model, inputs, mesh), folder / f"stock{mesh.get_rank()}"
    model.save_pretrained(stock)
    module.save_pretrained(folder / "all")
    require_same_files(folder / "all", stock)
    (stock / "head.bin").unlink()
    part = copy.deepcopy(module.inner)
    with torch.no_grad():
        module.inner.embed.weight.zero_()
    part.save_pretrained(folder / "part")
    require_same_files(folder / "part", stock)
    module.inner.save_pretrained(folder / "zeroed")
    assert not weights_in(folder / "zeroed")["model.safetensors embed.weight"].any()
    for needs_the_others in (lambda: dist.barrier(mesh.get_group()), module.head.weight.full_tensor):
        with pytest.raises(RuntimeError, match="save_pretrained runs on one rank"):
            module.save_pretrained(folder / "waits", needs_the_others)

    model.save_pretrained = types.MethodType(lambda self, file: torch.save(self.head.state_dict(), file), model)
    parallel(model, inputs, mesh).save_pretrained(folder / "patched.bin")
    assert torch.equal(torch.load(folder / "patched.bin")["weight"], model.head.weight)


@pytest.mark.quick
def test_a_submodule_and_a_method_of_ones_own_save_too_and_a_collective_there_raises(ranks, tmp_path):
    ranks.run(_own_classes, (2,), tmp_path, timeout=240)


def _other_weights(mesh, folder):
    torch.manual_seed(0)
    model, inputs = from_transformers()
    module = parallel(model, inputs, mesh)
    module.save_pretrained(folder / "doubled", state_dict={k: 2 * v for k, v in module.state_dict().items()})
    assert torch.equal(
        load_file(folder / "doubled/model.safetensors")["model.norm.weight"], 2 * model.model.norm.weight
    )
    model, inputs = from_diffusers()
    module = parallel(model, inputs, mesh)
    for safe in (True, False):
        with pytest.raises((ValueError, RuntimeError), match="a tensor that its state_dict lacks"):
            module.save_pretrained(folder / "part", state_dict={}, safe_serialization=safe)


def test_a_given_state_dict_is_what_is_saved_and_one_that_lacks_weights_raises(ranks, tmp_path):
    ranks.run(_other_weights, (2,), tmp_path, timeout=240)
