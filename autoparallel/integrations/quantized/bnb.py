"""The 4-bit and 8-bit layers of bitsandbytes."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoparallel.integrations.quantized.library import Scheme
from autoparallel.integrations.quantized.rows import BNB_INT8, Format, looked_up, scaled_

SCALES_PER_OUTER_SCALE = 256
_SMALLEST_BLOCK = 32  # that the library's kernels take


@functools.cache
def _table(name: str, device: torch.device) -> Tensor:
    """Return the numbers that the codes of "nf4" or "fp4" stand for, or with "scales" those of quantised scales."""
    from bitsandbytes.functional import create_dynamic_map, get_4bit_type

    return create_dynamic_map().to(device) if name == "scales" else get_4bit_type(name, device=device)


def _type_of(form: Format) -> str:
    return form.kind.removeprefix("bnb_")


def _listed(codes: Tensor, state: Any) -> list[Tensor]:
    return [codes, state.absmax, *([state.state2.absmax, state.offset] if state.nested else [])]


class FourBits(Scheme):
    """NF4 or FP4 codes in blocks, whose scales may be quantised in turn."""

    package, weight_class, layer_class = "bitsandbytes", "Params4bit", "Linear4bit"

    def format_of(self, layer: Any) -> Format:
        weight, columns = layer.weight, layer.in_features
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # it undoes the order that inference on a CPU has put the codes in
        if (state := weight.quant_state) is None:
            if weight.bnb_quantized or not weight.is_floating_point():
                raise ValueError("codes but no quant_state")
            outer = weight.blocksize * SCALES_PER_OUTER_SCALE * bool(weight.compress_statistics)
            return Format(f"bnb_{weight.quant_type}", columns, weight.blocksize, outer, weight.dtype)
        if tuple(state.shape) != (layer.out_features, columns):
            raise ValueError(f"a quant_state of shape {tuple(state.shape)}")
        table = state.state2.code if state.nested else None
        if not (table is None or table.is_meta or torch.equal(table.float(), _table("scales", table.device))):
            raise ValueError("a table of its own for its quantised scales")
        outer = state.blocksize * state.state2.blocksize if state.nested else 0
        return Format(f"bnb_{state.quant_type}", columns, state.blocksize, outer, state.dtype)

    def tensors_of(self, layer: Any, device: torch.device) -> list[Tensor]:
        if layer.weight.quant_state is None:
            return self.quantize(layer.weight.data.to(device), self.format_of(layer))
        return _listed(layer.weight.data, layer.weight.quant_state)

    def quantize(self, values: Tensor, form: Format) -> list[Tensor]:
        from bitsandbytes.functional import quantize_4bit

        options = {"blocksize": form.block, "compress_statistics": bool(form.outer_block), "quant_type": _type_of(form)}
        return _listed(*quantize_4bit(values.contiguous(), **options))

    def weight_for(self, layer: Any, tensors: list[Tensor], form: Format) -> Tensor:
        from bitsandbytes.functional import QuantState
        from bitsandbytes.nn import Params4bit

        (codes, scales, *outer), name, storage = tensors, _type_of(form), layer.quant_storage
        nested: dict[str, Any] = {}
        if outer:
            table, block = _table("scales", codes.device).clone(), form.outer_block // form.block
            nested = {"state2": QuantState(outer[0], None, table, block, dtype=torch.float32), "offset": outer[1]}
        shape, table = torch.Size((layer.out_features, form.columns)), _table(name, codes.device).clone()
        layer.quant_state = state = QuantState(scales, shape, table, form.block, name, form.dtype, **nested)
        data = F.pad(codes, (0, -len(codes) % storage.itemsize)).view(storage).unsqueeze(1)
        return Params4bit(data, False, state, form.block, bool(outer), name, storage, layer, bnb_quantized=True)

    def dequantize(self, sections: list[Tensor], form: Format, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        (codes, scales, *outer), block = sections, math.gcd(form.columns, form.block)
        if outer:
            scales = scaled_(_table("scales", codes.device)[scales.int()], outer[0]).add_(outer[1])
        if block < _SMALLEST_BLOCK:
            return scaled_(looked_up(codes, _table(_type_of(form), codes.device)), scales).to(dtype)
        state = QuantState(scales.view(-1), (len(codes), form.columns), None, block, _type_of(form), dtype)
        return dequantize_4bit(codes.view(-1, 1), state)

    def release(self, layer: Any) -> None:
        layer.quant_state = None


class EightBits(Scheme):
    """The weights of LLM.int8, which have one scale for each row."""

    package, weight_class, layer_class = "bitsandbytes", "Int8Params", "Linear8bitLt"

    def format_of(self, layer: Any) -> Format:
        weight = layer.weight
        if layer.state.has_fp16_weights:
            raise ValueError("has_fp16_weights=True")
        if not weight.is_floating_point() and weight.SCB is None and layer.state.SCB is None:
            raise ValueError("codes but no scales")
        dtype = weight.dtype if weight.is_floating_point() else torch.float32
        return Format(BNB_INT8, layer.in_features, layer.in_features, 0, dtype)

    def tensors_of(self, layer: Any, device: torch.device) -> list[Tensor]:
        weight = layer.weight
        if weight.is_floating_point():
            return self.quantize(weight.data.to(device), self.format_of(layer))
        return [weight.data, (layer.state.SCB if weight.SCB is None else weight.SCB).to(weight.device)]

    def quantize(self, values: Tensor, form: Format) -> list[Tensor]:
        from bitsandbytes.functional import int8_vectorwise_quant

        return list(int8_vectorwise_quant(values.contiguous().half())[:2])

    def weight_for(self, layer: Any, tensors: list[Tensor], form: Format) -> Tensor:
        from bitsandbytes.nn import Int8Params

        self.release(layer)  # a copy of a layer may share its state
        codes = tensors[0].view(-1, form.columns)
        return Int8Params(codes, requires_grad=False, CB=codes, SCB=tensors[1])

    def dequantize(self, sections: list[Tensor], form: Format, dtype: torch.dtype) -> Tensor:
        return scaled_(sections[0].to(dtype), sections[1] * (1 / 127))

    def release(self, layer: Any) -> None:
        layer.state = copy.copy(layer.state)
        layer.state.CB = layer.state.SCB = layer.state.idx = None


def int8_product(x: Tensor, codes: Tensor, scales: Tensor, outliers: Tensor | None, threshold: float) -> Tensor:
    """Return the product of LLM.int8, which quantises `x` too, except in the columns that `outliers` marks."""
    from bitsandbytes.functional import int8_vectorwise_quant

    ops, scales = torch.ops.bitsandbytes, scales.view(-1)
    quantized, row_scales, _ = int8_vectorwise_quant(x.to(torch.float16, copy=True).contiguous(), threshold)
    if outliers is None:
        return ops.int8_scaled_mm(quantized, codes, row_scales, scales, dtype=x.dtype)
    quantized.masked_fill_(outliers, 0)  # other ranks' rows may have marked more columns than these rows do
    return ops.int8_mixed_scaled_mm(x, quantized, codes, row_scales, scales, outliers.nonzero().view(-1))[0]
