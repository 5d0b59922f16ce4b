"""Each kernel behind the device-neutral ops gets its arguments right, those of CUDA included."""

import pytest
import torch
import torch.nn.functional as F

from compat import kernels
from tests.gpu.stand_ins import cuda_kernels

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("kernel", "masked"),
    [(kernel, False) for kernel in ("cpu", "math", "flash", "cudnn", "efficient")]
    + [(kernel, True) for kernel in ("cpu", "math", "efficient")],
)
def test_attention_with_grouped_queries_equals_torch(kernel, masked):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, *shape, 8, requires_grad=True) for shape in ((4, 5), (2, 6), (2, 6)))
    mask, grad = torch.randn(1, 4, 5, 6, requires_grad=True) if masked else None, torch.randn(2, 4, 5, 8)
    expected = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, scale=0.3, enable_gqa=True)
    gradients = torch.autograd.grad(expected, [q, k, v, mask][: 3 + masked], grad)
    with torch.no_grad(), cuda_kernels(any_dtype=True):
        out, state = kernels.attention(q, k, v, mask, 0.0, not masked, 0.3, kernel)
        actual = kernels.attention_backward(grad, q, k, v, mask, out, state, 0.0, not masked, 0.3, masked)
    torch.testing.assert_close((out, *actual[: 3 + masked]), (expected, *gradients))


def test_attention_backward_drops_what_forward_dropped():
    q, k, v, grad = torch.randn(4, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    out, state = kernels.attention(q, k, v, None, 0.5, True, None)
    assert not state[-1].all()
    with torch.no_grad():
        actual = kernels.attention_backward(grad, q, k, v, None, out, state, 0.5, True, None, False)
    torch.testing.assert_close(actual[:3], torch.autograd.grad(out, leaves, grad))
