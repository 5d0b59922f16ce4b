"""The NF4 and int8 tensors of torchao, as the weights of `nn.Linear`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from autoparallel.integrations.quantized.library import Scheme
from autoparallel.integrations.quantized.rows import TORCHAO_INT8, TORCHAO_NF4, Format, in_blocks, looked_up, scaled_


@functools.cache
def _small_nf4(dtype: torch.dtype, device: torch.device) -> Any:
    """Return a tiny NF4 tensor, for its table and its classes."""
    from torchao.quantization import to_nf4

    return to_nf4(torch.arange(4, dtype=dtype, device=device), 2, 2)


class NF4(Scheme):
    """NF4 codes in blocks, whose scales are quantised in turn."""

    package, weight_class = "torchao", "NF4Tensor"

    def format_of(self, layer: Any) -> Format:
        weight = layer.weight
        if not weight.is_contiguous():
            raise ValueError("a transposed weight")
        outer = weight.block_size * weight.scaler_block_size
        return Format(TORCHAO_NF4, layer.in_features, weight.block_size, outer, weight.dtype)

    def tensors_of(self, layer: Any, device: torch.device) -> list[Tensor]:
        return self._listed(layer.weight)

    def _listed(self, weight: Any) -> list[Tensor]:
        return [weight.quantized_data, weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean]

    def quantize(self, values: Tensor, form: Format) -> list[Tensor]:
        from torchao.quantization import to_nf4

        return self._listed(to_nf4(values.contiguous(), form.block, form.outer_block // form.block))

    def weight_for(self, layer: Any, tensors: list[Tensor], form: Format) -> Tensor:
        (codes, scales, factors, mean), shape = tensors, torch.Size((layer.out_features, form.columns))
        like = _small_nf4(form.dtype, codes.device)
        facts = type(like.__tensor_flatten__()[1]["tensor_meta"])
        meta = facts(shape, (form.columns, 1), 0, form.dtype, codes.device, False)
        sizes = form.block, len(scales), form.outer_block // form.block
        inner = scales, factors.to(form.dtype), mean.to(form.dtype), codes, like.nf4.clone()
        return nn.Parameter(type(like)(meta, *sizes, *inner), requires_grad=False)

    def dequantize(self, sections: list[Tensor], form: Format, dtype: torch.dtype) -> Tensor:
        codes, scales, factors, mean = sections
        scales = torch.div(*in_blocks(scales, factors.to(form.dtype))).flatten(1) + mean.to(form.dtype)
        return scaled_(looked_up(codes, _small_nf4(form.dtype, codes.device).nf4), scales).to(dtype)


class Int8(Scheme):
    """Symmetric int8 codes, with a scale for each row or for each group of a row's columns."""

    package, weight_class = "torchao", "Int8Tensor"

    def format_of(self, layer: Any) -> Format:
        weight = layer.weight
        if weight.act_quant_kwargs is not None or weight.act_pre_scale is not None:
            raise ValueError("quantised or scaled activations")
        if weight.block_size[0] != 1:
            raise ValueError("one scale for several rows")
        is_shifted = weight.zero_point is not None and not weight.is_meta and bool(weight.zero_point.any())
        if is_shifted or getattr(weight, "reduce_range", False):
            raise ValueError("an asymmetric or reduced range")
        return Format(TORCHAO_INT8, layer.in_features, weight.block_size[1], 0, weight.dtype)

    def tensors_of(self, layer: Any, device: torch.device) -> list[Tensor]:
        return [layer.weight.qdata, layer.weight.scale]

    def quantize(self, values: Tensor, form: Format) -> list[Tensor]:
        from torchao.quantization import Int8Tensor, PerGroup

        weight = Int8Tensor.from_hp(values, PerGroup(form.block))
        return [weight.qdata, weight.scale]

    def weight_for(self, layer: Any, tensors: list[Tensor], form: Format) -> Tensor:
        from torchao.quantization import Int8Tensor

        codes, scales = (each.view(layer.out_features, -1) for each in tensors)
        zeros = torch.zeros_like(scales, dtype=torch.int8)
        return nn.Parameter(Int8Tensor(codes, scales, [1, form.block], form.dtype, zeros), requires_grad=False)

    def dequantize(self, sections: list[Tensor], form: Format, dtype: torch.dtype) -> Tensor:
        return scaled_(sections[0].to(dtype), sections[1])
