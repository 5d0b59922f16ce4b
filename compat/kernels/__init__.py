"""The kernels that a rank runs for ops whose implementation depends on the device or on torch's version."""

from compat.kernels.alignment import packed
from compat.kernels.backends import FUSED, choose_attention, is_safe_for_cudnn, kernel_flags
from compat.kernels.flex_attention import flex_attention_backward, flex_options
from compat.kernels.grouped import grouped_mm_kernel, looped_mm
from compat.kernels.ordered import in_fixed_order
from compat.kernels.products import add_product
from compat.kernels.rms_norm import rms_norm, rms_norm_backward
from compat.kernels.scale import scale
from compat.kernels.scaled import FLOAT8_ALIGNMENT, add_scaled_product, can_add_scaled_product, fused, scaled_mm
from compat.kernels.sdpa import attention, attention_backward, call_named_kernel, logsumexp_in
from compat.kernels.varlen import Lengths, varlen_attention, varlen_attention_backward

__all__ = [
    "FLOAT8_ALIGNMENT",
    "FUSED",
    "Lengths",
    "add_product",
    "add_scaled_product",
    "attention",
    "attention_backward",
    "call_named_kernel",
    "can_add_scaled_product",
    "choose_attention",
    "flex_attention_backward",
    "flex_options",
    "fused",
    "grouped_mm_kernel",
    "in_fixed_order",
    "is_safe_for_cudnn",
    "kernel_flags",
    "logsumexp_in",
    "looped_mm",
    "packed",
    "rms_norm",
    "rms_norm_backward",
    "scale",
    "scaled_mm",
    "varlen_attention",
    "varlen_attention_backward",
]
