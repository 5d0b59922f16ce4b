"""The layer that stands for any library's quantised linear layer while its model is sharded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoparallel.integrations.quantized.ops import dequantize, int8_product
from autoparallel.integrations.quantized.rows import BNB_FP4, BNB_INT8, BNB_NF4, TORCHAO_NF4, Format
from compat.eager.autocast import autocast_dtype


class Packing(NamedTuple):
    """What a packed layer knows of the library's layer. All but the first two fields are for bitsandbytes."""

    form: Format
    original: type[nn.Module]
    compute_dtype: torch.dtype | None = None  # by default that of the input
    threshold: float = 0.0  # from which an activation is an outlier
    trains_in_int8: bool = False  # on a CPU, LLM.int8 quantises the activations only outside training

    @property
    def key(self) -> str:
        """The name of the packed parameter. It names the kind, so that a checkpoint of another kind does not load."""
        return f"packed_{self.form.kind}"


class PackedLinear(nn.Linear):
    """A linear layer whose frozen weight is a matrix of bytes. It dequantises that in forward, and again in backward.

    While the model's code runs, `weight` gives the dequantised values.
    """

    packing: Packing

    @property
    def packed(self) -> Tensor:
        return getattr(self, self.packing.key)

    def __getattr__(self, name: str) -> Any:
        if name != "weight":
            return super().__getattr__(name)
        if isinstance(packed := self.packed, DTensor):
            raise AttributeError(
                "A sharded quantised layer has no weight outside the model's calls. Add, merge or read what needs it "
                "before the model is sharded, or on a model that has loaded its full_state_dict."
            )
        return dequantize(packed, self.packing.form, self.packing.form.dtype)

    def reset_parameters(self) -> None:
        """Do nothing, since a frozen weight gets its values by loading them."""

    def forward(self, x: Tensor) -> Tensor:
        packing, bias = self.packing, self.bias
        kind = packing.form.kind
        is_int8 = kind == BNB_INT8 and (packing.trains_in_int8 or not self.training)
        dtype = x.dtype if is_int8 else autocast_dtype(x.device.type) or packing.compute_dtype or x.dtype
        result = _product(x.to(dtype), self.packed, bias if bias is None else bias.to(dtype), packing, is_int8)
        return result if kind in (BNB_INT8, TORCHAO_NF4) else result.to(x.dtype)  # as each library does under autocast

    def __repr__(self) -> str:
        return f"PackedLinear({PackedLinear.extra_repr(self)}, kind={self.packing.form.kind})"


@torch.overrides.wrap_torch_function(lambda x, packed, bias, *_: (x, packed, bias))
def _product(x: Tensor, packed: Tensor, bias: Tensor | None, packing: Packing, is_int8: bool) -> Tensor:
    """Apply `_Product` as one of torch's functions, so that a capture trusts its backward as it does autograd's."""
    return _Product.apply(x, packed, bias, packing, is_int8)


class _Product(torch.autograd.Function):
    """Multiplies by a packed weight, and saves nothing else for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, packing: Packing, is_int8: bool) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.form = packing.form
        if not is_int8:
            return _own(F.linear(x, dequantize(packed, packing.form, x.dtype), bias))
        product = int8_product(x, packed, packing.threshold)
        return _own(product) if bias is None else product + bias

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        form, of_input, of_bias = ctx.form, None, None
        if ctx.needs_input_grad[0]:
            # The backward of bitsandbytes' 4 bits rounds the weight to the dtype that it was quantised from.
            is_rounded = form.kind in (BNB_NF4, BNB_FP4) and form.dtype != torch.float32
            weight = dequantize(ctx.saved_tensors[0], form, form.dtype if is_rounded else gradient.dtype)
            of_input = gradient @ weight.to(gradient.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_input, None, of_bias, None, None


def _own(result: Tensor) -> Tensor:
    """Return a result that is no view, since autograd forbids writing to a view that a `Function` returns."""
    return result.detach()
