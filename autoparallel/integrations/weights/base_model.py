"""Load the files of a plain pretrained model into one that has adapters, or whose layers are quantised."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel.checkpoint.stored import Piece, Stored, listed
from autoparallel.integrations.quantized import rows
from autoparallel.integrations.quantized.layers import packed_layers
from autoparallel.integrations.quantized.linear import PackedLinear
from autoparallel.integrations.quantized.ops import SCHEMES
from autoparallel.integrations.weights.conversions import converted, is_from
from autoparallel.runtime.ranks.shards import from_first_rank
from autoparallel.runtime.state.entries import State
from compat.eager.modules import place_of

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_LORA = re.compile(r"(.*)\.lora_(?:embedding_)?[AB]\.([^.]+)(?:\.weight|\.bias)?")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Quantizing(Stored):
    """The packed form of a stored matrix. Reading a piece quantises all of it, since its scales share their mean."""


def stored_for(state: State, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Return the files' tensors under the model's keys. Those of quantised layers are quantised when they are read."""
    model: Any = state.model
    keys = model.state_dict()
    layers = {prefix + layer.packing.key: layer for prefix, layer in packed_layers(model).items()}
    is_wrapped = is_from("peft", "PeftModel", type(model)) and not any(x.startswith("base_model.") for x in stored)
    if not (is_wrapped or layers.keys() - stored.keys()):
        return converted(model, stored)
    base = model.get_base_model() if is_wrapped else model
    prefix = next(f"{path}.".lstrip(".") for path, module in model.named_modules() if module is base)
    names = {key: key.removesuffix(layers[key].packing.key) + "weight" if key in layers else key for key in keys}
    if is_wrapped:
        names = {key: _WRAPPERS.sub("", f".{name.removeprefix(prefix)}")[1:] for key, name in names.items()}
    plain = converted(base, stored, {name: keys[key] for key, name in names.items()})
    sources = {key: name for key, name in names.items() if name in plain}
    found = {name: plain[name] for name in plain.keys() - sources.values()}
    return found | {
        key: _quantizing(name, plain[name], found, layers[key], state.device) if key in layers else plain[name]
        for key, name in sources.items()
    }


def _quantizing(name: str, source: Stored, unused: Collection[str], layer: Any, device: torch.device) -> Stored:
    companions = [each for each in unused if each.startswith((f"{name}_", f"{name}."))]
    if source.dtype not in _FLOATS or companions:
        raise ValueError(
            f"{name} is already quantised in the files{f', beside {listed(companions)}' * bool(companions)}. Give the "
            "files of the unquantised model, or load these with their own library and leave out `weights`."
        )
    # transformers replaces GPT-2's Conv1D, whose matrix is transposed, by a linear layer.
    is_transposed = getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D"
    shape = (layer.out_features, layer.in_features)[:: -1 if is_transposed else 1]
    if source.shape != shape:
        raise ValueError(f"{name} has shape {source.shape} in the files, but {shape} in the model.")
    read = functools.partial(_read_packed, source, layer, is_transposed, device)
    return Quantizing(tuple(layer.packed.shape), torch.uint8, read)


def _read_packed(source: Stored, layer: PackedLinear, is_transposed: bool, device: Any, piece: Piece) -> Tensor:
    form = layer.packing.form
    values = source.whole().to(device, form.dtype)
    tensors = SCHEMES[form.kind].quantize(values.T if is_transposed else values, form)
    return rows.pack(form, layer.out_features, *tensors)[piece]


def new_adapters(state: State, missing: Collection[str]) -> set[str]:
    """Return those of the missing tensors that belong to LoRA adapters whose first values depend on no weight."""
    model: Any = state.model
    if not is_from("peft", "PeftModel", type(model)):
        return set()
    configs = {name: model.peft_config[match[2]] for name in missing if (match := _LORA.fullmatch(name))}
    return {name for name, config in configs.items() if config.init_lora_weights in (True, False, "gaussian")}


def initialise_adapters(state: State, names: Collection[str]) -> None:
    """Give those of these adapters that lack values their first ones, as peft does. Every rank calls this."""
    model: Any = state.model
    blanks = set().union(*state.job.peers.gather(state.blanks()))
    adapters: dict[tuple[str, ...], list[Any]] = {}
    for entry in state.entries:
        if entry.name in names and entry.name in blanks and (match := _LORA.fullmatch(entry.name)):
            adapters.setdefault(match.groups(), []).append((entry, place_of(model, entry.name), entry.tensor))
    for (path, adapter), tensors in adapters.items():
        layer = model.get_submodule(path)
        for entry, (table, key), _ in tensors:
            table[key] = nn.Parameter(torch.randn(entry.sharding.shape, dtype=entry.dtype, device="cpu"))
        for linear in (each[adapter] for each in (layer.lora_A, layer.lora_B) if adapter in each):
            linear.reset_parameters()
        layer.reset_lora_parameters(adapter, model.peft_config[adapter].init_lora_weights)
        for entry, (table, key), sharded in tensors:
            whole, table[key] = table[key], sharded
            entry.shard.copy_(from_first_rank(whole, state.job.rank)[entry.sharding.piece])
