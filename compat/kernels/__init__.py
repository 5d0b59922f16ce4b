"""What a rank runs for the ops whose kernel depends on the device or on torch's version."""

from compat.kernels.grouped import grouped_mm
from compat.kernels.norms import rms_norm, rms_norm_backward
from compat.kernels.sdpa import attention, attention_backward, call_with_dense_rows, flex_attention_backward

__all__ = [
    "attention",
    "attention_backward",
    "call_with_dense_rows",
    "flex_attention_backward",
    "grouped_mm",
    "rms_norm",
    "rms_norm_backward",
]
