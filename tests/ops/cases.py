"""Calls that between them reach every op with a rule. A case runs in eager mode, and its backward too."""

import functools

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from compat.ops.neutral import ops as neutral
from tests.gpu.stand_ins import cuda_kernels

aten = torch.ops.aten
CASES = {}


def real(*shape):
    return torch.randn(shape).requires_grad_()


def plain(*shape):
    return torch.randn(shape)


def whole_numbers(limit, *shape):
    return torch.randint(limit, shape)


def case(function):
    """`function` yields results."""
    CASES[function.__name__] = function
    return function


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs or {}))
        shapes = tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), call)
        self.calls.setdefault(f"{op}{shapes}", (op, *call))
        return op(*args, **(kwargs or {}))


@functools.cache
def calls_of(name):
    """The distinct (op, args, kwargs) of one case."""
    torch.manual_seed(0)
    with cuda_kernels(any_dtype=True), _Calls() as recorder:
        for results in CASES[name]():
            results = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
            torch.autograd.backward(results, [torch.randn_like(result) for result in results])
    return list(recorder.calls.values())


@case
def pointwise():
    mask = plain(4, 1) > 0
    yield real(4, 5) * real(5) + real(4, 1) / (real(4, 5).abs() + 1) - real(4, 5) + 3
    yield torch.where(mask, -real(4, 5), real(5)), real(4, 5).masked_fill(mask, 0), real(4, 5).masked_fill(mask, 2)
    yield real(4, 5).double(), real(4, 5).bfloat16(), (plain(4, 5) * 3).long(), real(4, 5).clone()
    yield aten.copy(plain(4, 5), plain(5)), aten.fill(plain(4, 5), 2.0), aten.lift_fresh_copy(plain(4, 5))
    yield (
        torch.complex(real(4, 5), real(5)).conj() * torch.polar(real(4, 5).abs(), real(4, 5)),
        aten._neg_view(plain(4)),
    )
    yield 3 - real(4, 5), plain(4, 5) // 0.3, torch.div(plain(4, 5), 0.3, rounding_mode="floor")
    yield aten.__lshift__(whole_numbers(9, 4, 5), 1), aten.__rshift__(whole_numbers(9, 4, 5), 1)
    yield F.prelu(real(4, 5), real(5)), F.threshold(real(4, 5), 0.1, 2)
    for function in (F.gelu, F.silu, F.elu, F.celu, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.mish):
        yield function(real(4, 5))
    yield F.softplus(real(4, 5)), real(4, 5).sigmoid(), real(4, 5).tanh()
    yield F.hardshrink(real(4, 5)), F.softshrink(real(4, 5))


@case
def arithmetic():
    """Ops that need no rule of their own, but whose linearity or range is stated."""
    x, y, positive, mask = real(4, 5), real(4, 5), (torch.rand(4, 5) * 0.8 + 0.1).requires_grad_(), plain(4, 5) > 0
    yield x.addcmul(y, real(5)), x.addcdiv(y, positive), x.lerp(y, 0.3), x.maximum(y), x.minimum(y), x**2, x**3, 2**x
    yield (
        x.clamp(-0.5, 0.5),
        x.clamp_min(0.1),
        x.clamp_max(0.1),
        x.relu(),
        x.exp(),
        x.expm1(),
        x.sin(),
        x.erf(),
        x.sign(),
        x.atan(),
    )
    yield positive.sqrt(), positive.rsqrt(), positive.log(), positive.log2(), positive.log10(), positive.log1p()
    yield positive.logit(), positive.reciprocal(), F.logsigmoid(x), x.floor(), x.ceil(), x.round(), x.trunc(), x * x
    yield x < y, x <= 0, x == y, x != 1, x >= y, x > 1, mask.logical_and(x), mask.logical_or(x), mask.logical_not()
    yield x.isnan(), x.isinf(), x.isfinite()
    yield mask & mask[0], mask | mask[0], ~mask, mask + mask[0], aten.alias(x), x.trace(), torch.scalar_tensor(2.0)
    yield x.masked_select(mask), x.masked_scatter(mask, y), torch.complex(x, y).conj_physical(), torch.pdist(x)
    yield F.pixel_shuffle(real(1, 4, 2, 2), 2), F.unfold(real(1, 2, 3, 3), 2), torch.cdist(x, y, p=1)
    yield F.embedding_bag(whole_numbers(4, 2, 3), x), F.ctc_loss(real(5, 1, 4), torch.tensor([[1, 2]]), [5], [2])


@case
def composites():
    """Without autograd, these arrive whole."""
    with torch.inference_mode():
        bits = whole_numbers(9, 4, 5)
        results = aten.reshape(bits, [20]), aten.__and__(bits, 3), aten.__or__(bits, 3), aten.__xor__(bits, bits[0])
    yield results


@case
def filled_and_random():
    yield torch.zeros(4, 5), torch.ones(4, 5), torch.full((4, 5), 2.0), torch.empty(4, 5), torch.rand(4, 5)
    yield torch.randint(9, (4, 5)), torch.randint_like(plain(4, 5), 9), torch.native_dropout(real(4, 5), 0.5, True)
    yield aten.bernoulli.p(plain(4, 5), 0.5), aten.uniform(plain(4, 5)), aten.normal_functional(plain(4, 5))
    yield aten.exponential(plain(4, 5))


@case
def products():
    yield real(4, 5) @ real(5, 6), torch.bmm(real(3, 4, 5), real(3, 5, 2)), real(4, 5) @ real(5), real(4) @ real(4)
    yield torch.addmm(real(6), real(4, 5), real(5, 6)), torch.addmm(real(4, 1), real(4, 2), real(2, 6), beta=2, alpha=3)
    yield torch.baddbmm(real(3, 1, 2), real(3, 4, 5), real(3, 5, 2)), torch.addmv(real(4), real(4, 5), real(5))


@case
def linear_algebra():
    def definite(*batch):
        return (torch.eye(4) * 4 + 0.5 * plain(*batch, 1, 1).tanh()).requires_grad_()

    yield torch.linalg.solve_triangular(definite(3, 1), real(4, 4, 2), upper=True), torch.linalg.inv_ex(definite(3))
    yield torch.cholesky_solve(real(3, 4, 2), torch.linalg.cholesky_ex(definite(3)).L)


@case
def experts():
    import transformers.integrations.moe  # noqa: F401

    for ends in ([2, 2, 7, 9, 11], [0, 11, 11, 11, 11]):
        offs = torch.tensor(ends, dtype=torch.int32)
        width = 8 if ends[0] else 4
        yield torch.ops.transformers.grouped_mm_fallback(real(11, width), real(5, width, 12), offs)
        if has_kernel("_grouped_mm"):
            yield aten._grouped_mm(real(11, width), real(5, 12, width).mT, offs)
            yield aten._grouped_mm(real(11, width), real(5, width, 4), offs)


def has_kernel(name):
    return hasattr(aten, name) and getattr(aten, name).default.has_kernel_for_any_dispatch_key(
        torch.DispatchKeySet(torch.DispatchKey.CPU).add(torch.DispatchKey.CompositeExplicitAutograd)
    )


@case
def reductions():
    yield real(4, 5).sum(), real(4, 5, 2).sum((0, 2)), real(4, 1).mean(), real(4, 5, 2).mean(1, keepdim=True)
    yield (plain(4, 5) > 0).sum(0), real(4, 5).nansum(0), torch.count_nonzero(plain(4, 5).relu(), 1)
    yield torch.histc(plain(4, 5), 6, -1, 1), torch.histc(plain(4, 5), 6)
    yield real(4, 5).logsumexp(1), plain(4, 6).masked_fill(torch.arange(6) < 3, -torch.inf).logsumexp(1, True)
    for function in (torch.amax, torch.amin, torch.argmax, torch.argmin, torch.prod, torch.var, torch.std, torch.max):
        yield function(real(4, 5), 1)
    for function in (torch.var_mean, torch.std_mean, torch.min, torch.median, torch.nanmedian, torch.mode):
        yield function(plain(4, 5), 0)
    yield (plain(4, 5) > 1).any(1), (plain(4, 5) < 1).all(0), plain(4, 5).aminmax(dim=1), plain(4, 5).kthvalue(2, 0)
    yield torch.linalg.vector_norm(real(4, 5), dim=1), plain(4, 5).max()


@case
def along_a_dimension():
    for function in (torch.cumsum, torch.softmax, torch.log_softmax, torch.sort, F.glu, aten._safe_softmax):
        yield function(real(5, 4), 1), function(real(4, 5), 0)
    for function in (torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp):
        yield function(plain(4, 5), 0)
    yield real(4, 5).topk(2, 0), plain(4, 6).masked_fill(torch.arange(6) < 3, -torch.inf).softmax(1)
    yield (plain(4, 6) * 30 + 1e3).masked_fill(torch.arange(6) < 3, -torch.inf).log_softmax(1)


@case
def reshapes():
    for shape in ((24,), (2, 12), (6, 4), (3, 8), (2, 2, 3, 2), (4, 1, 6)):
        yield real(4, 6).view(shape)
    yield real(6, 10).view(4, 15), real(4, 1, 5).squeeze(), real(4, 5).unsqueeze(1), plain(4, 6).view(torch.float64)
    yield aten._unsafe_view(plain(4, 6), [24]), aten._reshape_alias(plain(4, 6), [24], [1]), plain(0, 3).view(3, 0)
    yield aten.view_copy(plain(4, 6), [24]), aten.squeeze_copy(plain(4, 1)), aten.unsqueeze_copy(plain(4), 0)
    yield real(4, 5).t(), real(4, 5, 2).transpose(0, -1), real(4, 5, 2).permute(1, 2, 0)
    yield aten.permute_copy(plain(4, 5), [1, 0]), real(4, 1).expand(2, -1, 5), aten.expand_copy(plain(1, 5), [4, 5])
    yield torch.view_as_real(torch.view_as_complex(real(4, 5, 2)))


@case
def parts():
    yield real(4, 12)[:, 4:8], real(4, 12)[:, -6:], real(5, 12)[1::2], aten.slice_copy(plain(4, 12), 1, 0, 8)
    yield torch.slice_scatter(real(4, 12), real(4, 4), 1, 8), real(4, 5)[2], real(4, 5).unbind(1)
    yield torch.select_scatter(real(4, 5), real(4), 1, 2), torch.stack([real(4, 5), real(4, 5)], 1)
    yield real(4, 12).split(4, 1), real(4, 10).split(4, -1), real(4, 16).split([8, 4, 4], 1)
    yield aten.unsafe_split(plain(8, 3), 4), aten.unsafe_split_with_sizes(plain(9), [3, 6])
    yield aten.split_with_sizes_copy(plain(9), [3, 6]), torch.cat([real(4, 3), real(4, 6)], 1)
    yield torch.cat([plain(0), plain(4, 3)], 1)


@case
def positions():
    yield real(4, 5).flip(0), real(4, 5).roll(2, 1), real(4, 5).roll(3), real(3, 4, 5).tril(1), real(3, 4, 5).triu()
    yield F.pad(real(4, 5), (1, -2)), F.pad(real(4, 5), (0, 0, 1, 0), value=2), real(4, 5).repeat(2, 1, 3)
    yield real(4, 5).unfold(1, 2, 2), real(4, 3, 5).diagonal(1, 0, 2), torch.diag_embed(real(4, 3), 1, 0, 2)
    yield torch.diagonal_scatter(plain(4, 3, 5), plain(3, 4), 0, 0, 2)
    yield (
        aten.as_strided(plain(12), [2, 3], [4, 1], 1),
        aten.as_strided_scatter(plain(12), plain(2, 3), [2, 3], [4, 1], 1),
    )
    yield torch.fft.irfft(torch.fft.fft(torch.fft.rfft(real(4, 6)), dim=0))


@case
def indices():
    rows, grid, distinct = whole_numbers(5, 7), whole_numbers(5, 4, 3), torch.randperm(5)[:4]
    yield F.embedding(grid, real(5, 6), padding_idx=3), F.embedding(rows, real(5, 2), scale_grad_by_freq=True)
    yield real(4, 5).gather(1, grid), real(6, 5).gather(1, grid), real(4, 5).scatter_add(1, grid, real(4, 3))
    yield real(4, 5).scatter(1, plain(4, 5).argsort(1)[:, :3], real(4, 3)), plain(4, 5).scatter(1, grid, 2.0)
    yield plain(4, 5).scatter_reduce(1, grid, plain(4, 3), "amax"), (plain(4, 5) > 0).gather(1, grid)
    yield real(5, 4).index_select(0, rows), real(4, 5).index_add(1, rows, real(4, 7), alpha=2)
    yield real(5, 3).index_fill(0, distinct, 2.0), plain(3, 5).index_fill(1, distinct, plain())
    yield real(5, 3).index_copy(0, distinct, real(4, 3)), aten._unsafe_index(plain(5, 4), [grid])
    yield aten.index(real(2, 5, 4), [None, grid]), aten.index(real(5, 2, 5), [grid, None, grid[0]])
    yield aten.index_put(real(5, 3), [distinct], real(3)), aten.index_put(plain(5, 2), [grid], plain(4, 3, 2), True)
    yield aten._unsafe_index_put(plain(5, 4), [rows], plain(7, 4), True)
    yield aten.index_put(plain(5, 4), [plain(5) > 0], plain())
    unsorted = plain(4, 5)
    yield torch.searchsorted(unsorted, plain(4, 3), sorter=unsorted.argsort()), torch.searchsorted(plain(1), 0.5)
    yield torch.searchsorted(plain(5).sort().values, plain(4, 3)), torch.bucketize(plain(4, 3), plain(5).sort().values)


@case
def convolutions():
    yield F.conv2d(real(3, 4, 5, 5), real(6, 4, 3, 3), real(6), 2, 1), F.conv1d(real(2, 4, 5), real(4, 1, 3), groups=4)
    yield F.conv1d(real(2, 4, 5), real(6, 2, 3), real(6), groups=2), F.conv1d(real(2, 2, 5), real(3, 2, 3), real(3))
    yield F.conv_transpose1d(real(2, 4, 5), real(4, 3, 3), real(6), 2, groups=2)


@case
def images():
    for mode in ("nearest", "nearest-exact", "linear"):
        yield F.interpolate(real(3, 4, 3), 5, mode=mode)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        yield F.interpolate(real(3, 4, 3, 3), scale_factor=2, mode=mode)
    for mode in ("bilinear", "bicubic"):
        yield F.interpolate(real(3, 2, 4, 4), 3, mode=mode, antialias=True)
    yield F.grid_sample(real(3, 4, 3, 3), real(3, 2, 2, 2), align_corners=False)
    yield F.grid_sample(real(3, 4, 2, 2, 2), real(3, 2, 1, 2, 3), align_corners=False)
    for mode in ("nearest", "nearest-exact", "trilinear"):
        yield F.interpolate(real(3, 2, 2, 2, 2), scale_factor=2, mode=mode)
    for mode in ("reflect", "replicate"):
        yield F.pad(real(3, 4, 3), (1, 2), mode), F.pad(real(3, 2, 3, 3), (1, 2, 0, 1), mode)
        yield F.pad(real(3, 2, 2, 2, 2), (1, 1, 0, 1, 1, 0), mode)
    for function in (F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
        yield function(real(3, 4, 5, 5), 2)
    for function in (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d):
        yield function(real(3, 2, 3, 3, 3), 2), function(real(2, 3, 3, 3), 2)


@case
def norms():
    yield F.layer_norm(real(3, 4, 5), [5], real(5), real(5)), F.layer_norm(real(4, 2, 5), [2, 5])
    yield neutral.scale(real(3, 4).detach(), real().detach())
    yield neutral.rms_norm(real(3, 4, 5), real(5), 1e-3), neutral.rms_norm(real(4, 5), None, 1e-3)
    yield aten._weight_norm_interface(real(4, 3, 2), real(4, 1, 1), 0)
    yield F.group_norm(real(3, 8, 5), 4, real(8), real(8)), F.group_norm(real(4, 2, 2, 3), 1)


@case
def batch_norms():
    running = plain(4), torch.rand(4) + 0.5
    yield aten.native_batch_norm(real(5, 4, 3), real(4), real(4), None, None, True, 0.1, 1e-3)
    yield aten.native_batch_norm(real(2, 4), real(4), real(4), *running, False, 0.1, 1e-3)
    yield aten._native_batch_norm_legit.no_stats(real(6, 4), None, None, True, 0.1, 1e-3)
    yield aten._native_batch_norm_legit_functional(plain(5, 4, 3), plain(4), plain(4), *running, True, 0.1, 1e-3)
    yield aten._native_batch_norm_legit_no_training(plain(5, 4), plain(4), plain(4), *running, 0.1, 1e-3)


@case
def losses():
    for reduction in ("none", "sum"):
        yield F.nll_loss(real(4, 5), torch.tensor([4, -100, 0, 2]), torch.rand(5), reduction=reduction)
        yield F.nll_loss(real(3, 5, 2, 2), whole_numbers(5, 3, 2, 2), ignore_index=3, reduction=reduction)
    for function in (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits):
        yield function(real(4, 5), torch.rand(4, 5)), function(real(5), torch.rand(5), reduction="none")
    yield F.binary_cross_entropy(torch.rand(4, 5, requires_grad=True), torch.rand(4, 5), torch.rand(5))


@case
def attention():
    yield neutral.attention(real(3, 4, 5, 8), real(3, 2, 5, 8), real(3, 2, 5, 8), None, 0.0, True, None)
    yield neutral.attention(real(2, 4, 3, 8), real(2, 4, 5, 8), real(2, 4, 5, 4), real(1, 4, 3, 5), 0.0, False, 0.5)
    yield neutral.attention(
        real(2, 4, 3, 8), real(2, 1, 5, 8), real(2, 1, 5, 8), plain(2, 1, 3, 5) > -1, 0.0, False, 1.0
    )


@case
def attention_kernels():
    def heads():
        return real(3, 4, 5, 8), real(3, 4, 8, 8), real(3, 4, 8, 8)

    yield aten._scaled_dot_product_flash_attention_for_cpu(*heads(), attn_mask=plain(3, 1, 5, 8))
    yield aten._scaled_dot_product_flash_attention(*heads(), 0.0, True)
    yield aten._scaled_dot_product_efficient_attention(*heads(), real(3, 4, 5, 8), True)
    yield aten._scaled_dot_product_cudnn_attention(*heads(), None, True, 0.0, True)
