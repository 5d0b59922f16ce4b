"""Whole weights into shards, and back."""

import warnings
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from autoparallel import full_state_dict, load_safetensors
from autoparallel.checkpoint import stored
from autoparallel.runtime.state.entries import State
from tests import models, zoo
from tests.parity import assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel


def tied_llama():
    torch.manual_seed(0)
    return models.llama(tie_word_embeddings=True, num_hidden_layers=1)


def _pretrained(mesh, folder):
    model, inputs = tied_llama()
    if not mesh.get_rank():
        model.save_pretrained(folder, max_shard_size="10KB")
    with torch.device("meta"):
        empty = tied_llama()[0]
    module = parallel(empty, inputs, mesh)
    load_safetensors(module, folder)
    assert_same(step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh))), step(model, inputs))
    weights = full_state_dict(module)
    if mesh.get_rank():
        assert not weights
    else:
        assert_same(weights, model.state_dict(), tolerance=0)


def test_an_index_of_files_loads_into_a_meta_model_whose_rotary_table_is_recomputed(ranks, tmp_path):
    ranks.run(_pretrained, (2, 2), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def _one_file(mesh, folder):
    module, expected = parallel(small(), (torch.ones(6, 2),), mesh), small().state_dict()
    for name, error, message in [
        ("absent.safetensors", FileNotFoundError, "absent"),
        ("", FileNotFoundError, "one safetensors file or one index"),
        ("cut.safetensors", ValueError, "not a whole safetensors file"),
        ("wide.safetensors", ValueError, r"1\.bias has shape \(3,\)"),
        ("prefixed.safetensors", ValueError, r"lacks 0\.bias.* has net\.0\.bias"),
        ("part.safetensors", ValueError, r"lacks 0\.weight"),
    ]:
        with pytest.raises(error, match=message):
            load_safetensors(module, folder / name)
    assert_same(full_state_dict(module, every_rank=True), expected, tolerance=0)
    load_safetensors(module, folder / "prefixed.safetensors", rename=lambda name: name.removeprefix("net."))
    load_safetensors(module, folder / "part.safetensors", strict=False)
    expected = {name: value + 1 for name, value in expected.items()} | {"0.bias": torch.tensor([5.0, 6.0])}
    assert_same(full_state_dict(module, every_rank=True), expected, tolerance=0)


def test_one_file_loads_and_a_wrong_one_changes_nothing(ranks, tmp_path):
    weights = {name: value + 1 for name, value in small().state_dict().items()}
    save_file({f"net.{name}": value for name, value in weights.items()}, tmp_path / "prefixed.safetensors")
    save_file(weights | {"1.bias": torch.ones(3)}, tmp_path / "wide.safetensors")
    save_file({"0.bias": torch.tensor([5.0, 6.0]).bfloat16()}, tmp_path / "part.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "wide.safetensors").read_bytes()[:-4])
    ranks.run(_one_file, (3,), tmp_path)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("order", torch.arange(4))
        self.register_state_dict_post_hook(self.shorten)
        self.scale = torch.ones(())

    @staticmethod
    def shorten(module, state_dict, *_):
        state_dict["o"] = state_dict.pop("order")

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def forward(self, ids):
        return self.head(self.embed(ids))[..., self.order]


WEIGHT, FP8 = torch.arange(16.0).view(4, 4), torch.float8_e4m3fn
LAST_DIFFERS = torch.cat([WEIGHT.flatten()[:-1], torch.zeros(1)]).view(4, 4)
REFUSED = {
    "fp8": ({"embed.weight": WEIGHT.to(FP8), "embed.weight_scale_inv": torch.ones(1)}, "float8_e4m3fn beside embed"),
    "int8": ({"embed.weight": WEIGHT.char(), "embed.SCB": torch.ones(4)}, "int8 beside embed.SCB"),
    "scaled": ({"embed.weight": WEIGHT, "embed.weight_scale": torch.ones(1)}, "beside embed.weight_scale"),
    "skipped": ({"embed.weight": WEIGHT.to(FP8), "skip.scale": torch.ones(1)}, "beside skip.scale"),
    "untied": ({"embed.weight": WEIGHT, "head.weight": LAST_DIFFERS}, "embed.weight and head.weight are one tied"),
    "twice": ({"embed.weight": WEIGHT, "old.embed.weight": -WEIGHT}, "both be loaded as embed.weight"),
    "fractions": ({"embed.weight": WEIGHT, "o": torch.rand(4)}, "int64 cannot hold"),
}


def _as_stored(mesh, folder):
    def rename(name):
        return None if name.startswith("skip.") else name.removeprefix("old.")

    module = parallel(Tied(), (torch.zeros(2, 3, dtype=torch.long),), mesh)
    before = full_state_dict(module, every_rank=True)
    for name, (_, message) in REFUSED.items():
        with pytest.raises(ValueError, match=message):
            load_safetensors(module, folder / f"{name}.safetensors", rename=rename)
    with pytest.raises(FileNotFoundError, match=r"has model\.safetensors, model\.safetensors\.index\.json"):
        load_safetensors(module, folder / "stale")
    assert_same(full_state_dict(module, every_rank=True), before, tolerance=0)
    load_safetensors(module, folder / "right.safetensors")
    found = full_state_dict(module, every_rank=True)
    assert torch.equal(found["head.weight"], WEIGHT) and found["o"].tolist() == [3, 2, 1, 0] and module.scale == 3


def test_files_whose_numbers_are_not_the_models_values_are_refused(ranks, tmp_path):
    rest = {"o": torch.arange(4).flip(0), "_extra_state": torch.tensor(3.0)}
    for name, (tensors, _) in REFUSED.items():
        save_file(rest | tensors, tmp_path / f"{name}.safetensors")
    save_file(rest | {"embed.weight": WEIGHT.to(FP8), "head.weight": WEIGHT}, tmp_path / "right.safetensors")
    (tmp_path / "stale").mkdir()
    save_file(rest | {"embed.weight": WEIGHT}, tmp_path / "stale/model.safetensors")
    (tmp_path / "stale/model.safetensors.index.json").write_text('{"weight_map": {"o": "../right.safetensors"}}')
    ranks.run(_as_stored, (2,), tmp_path)


def _both_ways(mesh, name, folder):
    torch.manual_seed(0)
    (model, inputs), (other, _) = zoo.build(name), zoo.build(name)
    if not mesh.get_rank():
        model.save_pretrained(folder / "stock", max_shard_size="5KB")
    module = parallel(other, inputs, mesh, seed=0)
    load_safetensors(module, folder / "stock")
    assert_same(full_state_dict(module, every_rank=True), model.state_dict(), tolerance=0)
    module.save_pretrained(folder / "ours")
    module.save_pretrained(folder / "ours", max_shard_size="5KB")
    assert len(list((folder / "ours").glob("*.safetensors"))) > 1 and not (folder / "ours/model.safetensors").exists()
    ours, stock = (
        {k: v for file in (folder / each).glob("*.safetensors") for k, v in load_file(file).items()}
        for each in ("ours", "stock")
    )
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)
    assert_same(type(model).from_pretrained(folder / "ours").state_dict(), model.state_dict(), tolerance=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sweep] * (name not in ("mixtral", "gpt_neox", "gpt2")))
        for name in zoo.MODELS
        if name not in ("transformer", "unet")
    ],
)
def test_pretrained_files_load_and_are_written_as_transformers_does(ranks, name, tmp_path):
    ranks.run(_both_ways, (3,), name, tmp_path)


def _file_by_file(mesh, folder):
    torch.manual_seed(0)
    model, inputs = zoo.build("mixtral")
    module, wholes, held = parallel(model, inputs, mesh), [], []

    def gathering(state, entry, whole_of=State.whole):
        held.append(sum(each().nbytes() for each in wholes if each()))
        whole = whole_of(state, entry)
        wholes.append(weakref.ref(whole.untyped_storage()))
        return whole

    with mock.patch.object(State, "whole", gathering):
        module.save_pretrained(folder, max_shard_size=50_000)
    assert max(held) <= 50_000 + max(p.nbytes for p in model.parameters()) < sum(p.nbytes for p in model.parameters())
    read, reading = [], stored._read
    with mock.patch.object(stored, "_read", lambda *args: read.append(x := reading(*args)) or x):
        load_safetensors(module, folder)
    assert sum(each.numel() for each in read) == sum(p.to_local().numel() for p in module.parameters())


def test_saving_holds_one_file_and_loading_reads_only_a_ranks_shards(ranks, tmp_path):
    ranks.run(_file_by_file, (2,), tmp_path)


def _from_the_hub(mesh):
    import transformers

    name, ids = "distilbert/distilgpt2", torch.zeros(2, 4, dtype=torch.int64)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    module = parallel(empty, (ids,), mesh)
    with warnings.catch_warnings(action="error"):
        load_safetensors(module, name)
    assert_same(full_state_dict(module, every_rank=True), model.state_dict(), tolerance=0)


@pytest.mark.sweep
def test_a_name_on_the_hub_loads(ranks):
    ranks.run(_from_the_hub, (2,))
