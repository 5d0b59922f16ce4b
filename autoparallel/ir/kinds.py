"""Names of the ops, and families of ops, that more than one stage treats alike."""

from __future__ import annotations


def aten_names(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


ATTENTION, ATTENTION_BACKWARD = "autoparallel::attention", "autoparallel::attention_backward"
# These enter and leave a region that is sharded by hand, and give a rank's index on a mesh axis inside it.
ENTER, LEAVE = "autoparallel::enter_local", "autoparallel::leave_local"
AXIS_INDEX = "autoparallel::axis_index"
OWN_TERM = "autoparallel::own_term"  # marks a rank's gradient on its own batch as a term of the sum over ranks
SCALE = "autoparallel::scale"  # multiplies a gradient computed in forward by the one that backward is given
DEQUANTIZE = "autoparallel::dequantize"  # gives the values of a packed weight
ABS_MAX, TO_FLOAT8 = "autoparallel::abs_max", "autoparallel::to_float8"
# The first casts the shards that it multiplies. The second is given float8 matrices and their scales.
FLOAT8_PRODUCT, SCALED_PRODUCT = FLOAT8_PRODUCTS = "autoparallel::float8_mm", "aten::_scaled_mm"
KERNELS = tuple(
    f"aten::_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)
GROUPED_PRODUCTS = frozenset({"aten::_grouped_mm", "transformers::grouped_mm_fallback"})
MATRIX_PRODUCTS = aten_names("mm bmm addmm baddbmm addbmm _grouped_mm") | {*FLOAT8_PRODUCTS}
AVERAGES = aten_names("mean var std var_mean std_mean median nanmedian")
NORMS_WITH_STATISTICS = aten_names(
    "native_layer_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training"
)
NLL_LOSSES = aten_names("nll_loss_forward nll_loss2d_forward")
ELEMENTWISE_LOSSES = aten_names(
    "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward "
    "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits"
)
