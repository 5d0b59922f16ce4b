"""Turn a model's quantised layers into packed ones, and back. Each layer stays the same object."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel.integrations.quantized import rows
from autoparallel.integrations.quantized.ao_float8 import is_wrapped, plain_weights, unwrap_weights
from autoparallel.integrations.quantized.library import Scheme
from autoparallel.integrations.quantized.linear import PackedLinear, Packing
from autoparallel.integrations.quantized.ops import SCHEMES
from autoparallel.runtime.state.copying import copy_model

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SUPPORTED = (
    "The frozen weights of bitsandbytes' Linear4bit and Linear8bitLt can be sharded, and torchao's NF4Tensor and "
    "weight-only Int8Tensor in an nn.Linear."
)


def _package_of(tensor: Tensor) -> str:
    return type(tensor).__module__.partition(".")[0]


def is_quantized(parameter: Tensor) -> bool:
    """Return whether a parameter is of one of the libraries' classes, supported or not."""
    return type(parameter) is not nn.Parameter and any(_package_of(parameter) == x.package for x in SCHEMES.values())


def _quantized_weights(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the name of each quantised parameter, with the module that holds it."""
    return [
        (name, module)
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(path, recurse=False)
        if is_quantized(parameter) and not is_wrapped(parameter)
    ]


def _scheme_of(weight: Tensor) -> Scheme | None:
    named = _package_of(weight), type(weight).__name__
    return next((each for each in SCHEMES.values() if (each.package, each.weight_class) == named), None)


def _packing_of(name: str, layer: Any, device_type: str) -> Packing:
    """Return how a layer is packed, or raise if a packed layer might not compute what this one does."""
    key = name.rpartition(".")[2]
    weight = getattr(layer, key)
    scheme = _scheme_of(weight)
    usual = getattr(sys.modules[scheme.package].nn, scheme.layer_class) if scheme and scheme.layer_class else nn.Linear
    own = {name for cls in type(layer).__mro__ if cls not in usual.__mro__ for name in vars(cls) if name[:2] != "__"}
    is_usual = issubclass(type(layer), usual) and not own and "forward" not in vars(layer)
    if not (scheme and key == "weight" and is_usual):
        where = f"a {type(layer).__name__}{' whose forward is patched' * ('forward' in vars(layer))}"
        raise TypeError(f"{name} is a {type(weight).__name__} in {where}. {_SUPPORTED}")
    try:
        form = scheme.format_of(layer)
        if weight.requires_grad:
            raise ValueError("requires_grad=True")
        if form.is_4bit and form.columns % 2:
            raise ValueError("an odd number of columns")
        if form.dtype not in _FLOATS:
            raise ValueError(f"the dtype {form.dtype}")
    except ValueError as error:
        raise ValueError(f"{name} is a {type(weight).__name__} with {error}, so it cannot be sharded.") from None
    if form.kind == rows.BNB_INT8:
        return Packing(form, type(layer), None, float(layer.state.threshold), device_type not in ("cpu", "xpu"))
    return Packing(form, type(layer), layer.compute_dtype if scheme.layer_class else None)


def _replace_weight(layer: Any, cls: type, old: str, new: str, weight: Any) -> None:
    """Give a layer another class and weight, and keep the weight before the bias."""
    bias = layer.bias
    delattr(layer, old)
    del layer.bias
    layer.__class__ = nn.Linear
    layer.register_parameter(new, weight)
    layer.register_parameter("bias", bias)
    layer.__class__ = cls


def _make_packed(layer: Any, packing: Packing, packed: Tensor | None) -> None:
    if packed is None:
        packed = torch.empty(layer.out_features, packing.form.row_nbytes, dtype=torch.uint8, device="meta")
    _replace_weight(layer, PackedLinear, "weight", packing.key, nn.Parameter(packed, requires_grad=False))
    layer.packing = packing


def blank_layer(rows_out: int, form: rows.Format, has_bias: bool) -> nn.Module:
    """Return a frozen packed layer on `meta`, which can be planned without any library."""
    layer = nn.Linear(form.columns, rows_out, has_bias, "meta", form.dtype).requires_grad_(False)
    _make_packed(layer, Packing(form, nn.Linear), None)
    return layer


def pack_layers(model: nn.Module, device: torch.device, device_type: str | None = None) -> None:
    """Pack a model's quantised layers, one at a time. Nothing is changed if one of them is not supported.

    A weight that bitsandbytes has yet to quantise is quantised on `device`. The layers will compute as their libraries
    do on `device_type`, which is by default that device's.
    """
    layers: list[tuple[Any, Packing]] = [
        (layer, _packing_of(name, layer, device_type or device.type)) for name, layer in _quantized_weights(model)
    ]
    unwrap_weights(model)
    for layer, packing in layers:
        scheme, weight, packed = SCHEMES[packing.form.kind], layer.weight, None
        if not weight.is_meta:
            packed = rows.pack(packing.form, layer.out_features, *scheme.tensors_of(layer, device)).to(weight.device)
        scheme.release(layer)
        _make_packed(layer, packing, packed)


def with_packed_layers(model: nn.Module, device_type: str) -> nn.Module:
    """Return the model if it has no quantised layer, or else a packed copy that shares all its other tensors."""
    found, plain = _quantized_weights(model), plain_weights(model)
    if not (found or plain):
        return model
    states = (vars(layer).get(name) for _, layer in found for name in ("quant_state", "state"))
    shared = {id(each): each for each in (*model.parameters(), *model.buffers(), *states)}
    replica = copy_model(model, shared | {id(weight): each for weight, each in plain.items()})
    pack_layers(replica, torch.device("cpu"), device_type)
    return replica


def packed_layers(model: nn.Module) -> dict[str, PackedLinear]:
    """Return the packed layers by the prefixes of their keys in a state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.".lstrip("."): each for path, each in modules if isinstance(each, PackedLinear)}


def _unpack(layer: Any, packed: Tensor) -> None:
    packing = vars(layer).pop("packing")
    weight = SCHEMES[packing.form.kind].weight_for(layer, rows.unpack(packed.detach(), packing.form), packing.form)
    _replace_weight(layer, packing.original, packing.key, "weight", weight)


def unpack_layers(model: nn.Module) -> None:
    """Undo `pack_layers` for the layers whose weights are whole and have values."""
    for layer in dict.fromkeys(packed_layers(model).values()):
        if not layer.packed.is_meta:
            _unpack(layer, layer.packed)


def unpacked_state_dict(model: nn.Module, state_dict: Mapping[str, Any]) -> Any:
    """Return a state dict of whole tensors with the libraries' own entries in place of the packed weights."""
    layers = {prefix + layer.packing.key: (prefix, layer) for prefix, layer in packed_layers(model).items()}
    found: dict[str, Any] = {}
    for key, value in state_dict.items():
        if key not in layers or value.is_meta:
            found[key] = value
            continue
        prefix, layer = layers[key]
        other = blank_layer(layer.out_features, layer.packing.form, has_bias=False)
        vars(other).update({name: x for name, x in vars(layer).items() if name[0] != "_"})
        _unpack(other, value)
        found |= other.state_dict(prefix=prefix)
    return found if layers else state_dict
