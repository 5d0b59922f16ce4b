"""The groups of arguments in which each op is linear: scaling all of a group scales every result alike.

An op is linear in nothing unless this table or its rule says so. Rounding is ignored here, unlike in `Rule.linear`.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from autoparallel.ir.kinds import OWN_TERM
from autoparallel.ir.nodes import SHARE, Node, Value, is_inexact
from autoparallel.ops.registry import qualified, rule_of, spec_of

GROUPS: dict[str, list[tuple[str, ...]]] = {}
_FILLS = {"aten::scalar_tensor": "s", "aten::full": "fill_value"}


def _linear(names: str, *groups: str) -> None:
    GROUPS.update({name: [tuple(group.split()) for group in groups] for name in qualified(names)})


_linear("view _unsafe_view reshape squeeze unsqueeze expand t transpose permute alias detach clone _to_copy", "self")
_linear("slice select split split_with_sizes unbind flip roll repeat tril triu as_strided", "self")
_linear("neg div sum mean cumsum index index_select gather masked_select trace _conj _conj_physical", "self")
_linear("avg_pool2d _adaptive_avg_pool2d pixel_shuffle pixel_unshuffle im2col col2im", "self")
_linear("view_as_real view_as_complex _fft_r2c _fft_c2r _fft_c2c", "self")
_linear("add sub rsub where", "self other")
_linear("mul", "self", "other")
_linear("mm bmm autoparallel::float8_mm", "self", "mat2")
_linear("addmm", "self mat1", "self mat2")
_linear("addcmul", "self tensor1", "self tensor2")
_linear("addcdiv", "self tensor1")
_linear("lerp", "self end")
_linear("complex", "real imag")
_linear("copy", "src", "self src")  # `self` gives only the shape, and may be a gradient too
_linear("cat stack", "tensors")
_linear("masked_fill index_fill constant_pad_nd", "self value")
_linear("masked_scatter index_add index_copy", "self source")
_linear("index_put _unsafe_index_put", "self values")
_linear("scatter_add slice_scatter select_scatter as_strided_scatter", "self src")
_linear("scatter", "self src value")
_linear("linalg_solve_triangular", "B")
_linear("cholesky_solve", "self")
_linear("_embedding_bag_backward _cdist_backward _pdist_backward _ctc_loss_backward", "grad")
_linear("autoparallel::attention_backward autoparallel::rms_norm_backward", "grad")
_linear("autoparallel::scale", "x", "factor")
_linear("autoparallel::constrain autoparallel::enter_local autoparallel::leave_local autoparallel::collective", "x")
_linear("higher_order::flex_attention_backward", "5 6")  # the gradients of the output and of the logsumexp
_linear("_weight_norm_interface_backward", "grad_w")
_linear("_softmax_backward_data _log_softmax_backward_data transformers::grouped_mm_fallback_backward", "grad_output")
_linear("_scaled_dot_product_efficient_attention_backward", "grad_out_")
for _group, _names in {
    "grad_out": "native_layer_norm native_group_norm native_batch_norm hardshrink _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu",
    "grad_output": "gelu silu elu leaky_relu hardtanh hardswish hardsigmoid mish softplus threshold sigmoid tanh glu "
    "softshrink logit log_sigmoid _prelu_kernel native_dropout slice select masked_scatter embedding_dense "
    "nll_loss nll_loss2d binary_cross_entropy huber_loss mse_loss smooth_l1_loss convolution "
    "grid_sampler_2d grid_sampler_3d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
}.items():
    _linear(" ".join(f"{name}_backward" for name in _names.split()), _group)
GROUPS[SHARE] = GROUPS[OWN_TERM] = [("self",)]


def _is_zero(argument: Any) -> bool:
    return not isinstance(argument, int | float | complex) or argument == 0


def linear_groups(node: Node) -> list[tuple[int, ...]]:
    """Return the groups of operands, by position, in which a node is linear."""
    if node.kind not in GROUPS:
        return list(rule_of(node).linear) if node.operands and not node.is_boundary else []
    changes_meaning = node.kind == "aten::view" and node.result.dtype != node.operands[0].dtype
    if changes_meaning or node.args.get("rounding_mode") or node.args.get("reduce"):
        return []
    if not all(is_inexact(value.dtype) for value in node.values):
        return []
    groups = [
        tuple(at for at, name in enumerate(node.operand_names) if name in group)
        for group in GROUPS[node.kind]
        # A number in the group, as in `gradient + 1`, cannot be scaled with the rest.
        if all(_is_zero(node.args.get(name)) and node.args.get(name) not in node.scalars for name in group)
    ]
    return [group for group in groups if group]


def gives_zeros(node: Node, zeros: Container[Value]) -> bool:
    """Return whether all of a node's results are zero, given the values in `zeros` that are known to be zero."""
    if node.kind in ("aten::zeros", "aten::zeros_like", "aten::new_zeros"):
        return True
    if node.kind in _FILLS:
        return not node.scalars and node[_FILLS[node.kind]] == 0
    if not any(value in zeros for value in node.operands):
        return False
    return any(all(node.operands[at] in zeros for at in group) for group in linear_groups(node))


def find_nonlinear(node: Node, scaled: Container[Value], zeros: Container[Value]) -> Node | None:
    """Return None if multiplying the `scaled` values by a number multiplies a node's results by it.

    Otherwise return the op that prevents it, which is the node itself unless that holds other ops.
    """
    if any(value in scaled for value in node.scalars):
        return node
    if own := spec_of(node).find_nonlinear:
        return own(node, scaled, zeros)
    given = {at for at, value in enumerate(node.operands) if value in scaled}
    vanishing = given | {at for at, value in enumerate(node.operands) if value in zeros}
    return None if any(given <= {*group} <= vanishing for group in linear_groups(node)) else node


def is_proportional(node: Node, scaled: Container[Value], zeros: Container[Value]) -> bool:
    return find_nonlinear(node, scaled, zeros) is None


def needs_loss_scale(value: Value) -> bool:
    """Return whether a gradient's dtype has so small a range that the loss scale decides how much of it underflows."""
    return is_inexact(value.dtype) and value.itemsize <= 2 and value.dtype != torch.bfloat16
