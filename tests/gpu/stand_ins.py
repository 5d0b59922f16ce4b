"""CUDA's kernels for CPU tensors: the real schemas and result strides, with plain arithmetic behind them.

Each asserts what the real kernel takes on trust, and has the faults that are reported of it. They are in the
dispatcher, so compiled graphs reach them. `index_put_` needs none: the CPU's rounds its sums after each row too.
"""

import contextlib
import functools
from collections import Counter
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend
from torch.utils._pytree import tree_map_only

from compat import ops
from compat.kernels import backends, grouped

aten = torch.ops.aten
KERNELS = ("flash", "efficient", "cudnn")
HALF = (torch.float16, torch.bfloat16)
# Each piece of the forward's state is filled with a mark, which the backward's argument for it must carry.
MARKS = {"philox_offset": 12, "unused": 12, "cum_seq_q": 13, "cum_seq_k": 14}


class Calls(Counter):
    """Counts the calls of each kernel. `cudnn_shapes` has the sizes for which cuDNN would build a plan."""

    def __init__(self, *args):
        super().__init__(*args)
        self.cudnn_shapes = set()


@contextlib.contextmanager
def cuda_kernels(preferred=None, any_dtype=False, capability=None):
    """Yields a count of the calls. With `preferred`, CPU ranks choose among these kernels as a GPU would.

    With `capability`, grouped products are those of such a GPU. Otherwise they are fused in every dtype.
    """
    calls = Calls()
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for kernel in KERNELS:
            for suffix, function in (("", _forward), ("_backward", _backward)):
                op = getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
                library.impl(op, functools.partial(_attention, function, kernel, op, calls, any_dtype), "CPU")
        for op in (aten._flash_attention_forward.default, aten._flash_attention_backward.default):
            library.impl(op, functools.partial(_varlen, op, calls), "CPU")
        if preferred:
            stack.enter_context(mock.patch.dict(backends._ASKERS, cpu=backends._ASKERS["cuda"]))
            stack.enter_context(mock.patch.object(torch, "_fused_sdp_choice", functools.partial(choice, preferred)))
            stack.enter_context(_grouped_products(calls, capability))
        yield calls


@contextlib.contextmanager
def _grouped_products(calls, capability):
    on_gpu = functools.partial(grouped._has_kernel, torch.device("cuda", 0))
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        mock.patch.multiple(
            grouped,
            _has_kernel=lambda device, dtype: not capability or on_gpu(dtype),
            _op_runs=lambda device, dtype: True,
            grouped_mm_hangs_on_empty_groups=lambda: False,
            aten=mock.Mock(_grouped_mm=functools.partial(_grouped_mm, calls, capability)),
        ),
    ):
        yield


def choice(preferred, q, k, v, mask, dropout_p, is_causal, *, enable_gqa, sees_fakes=False):
    """As `sdp_utils.cpp` decides, on a GPU that has `preferred` and the efficient kernel.

    Inside a kernel a fake tensor says that it is on `meta`, which rules them all out.
    """
    widths = {x.shape[3] for x in (q, k, v)}
    square = not is_causal or q.shape[2] == k.shape[2]
    fits_cudnn = max(widths) <= 128 and k.shape[2] > 1 and (q.shape[2] > 1 or not dropout_p)
    able = {
        "flash": q.dtype in HALF and mask is None and len(widths) == 1 and max(widths) <= 256 and square,
        "efficient": q.dtype in (*HALF, torch.float32) and not enable_gqa and all(width % 8 == 0 for width in widths),
        "cudnn": q.dtype in HALF and not (mask is not None and mask.requires_grad) and fits_cudnn,
    }
    for kernel in (preferred, "efficient"):
        backend, is_enabled = backends._BACKENDS[kernel]
        if able[kernel] and is_enabled() and (sees_fakes or not isinstance(q, FakeTensor)):
            return backend.value
    return SDPBackend.MATH.value


def _assert_aligned(name, x, dense_dim=-1):
    unit, strides = 16 // x.element_size(), list(x.stride())
    assert strides.pop(dense_dim) == 1, f"{name} has strides {x.stride()}"
    assert x.data_ptr() % 16 == 0, f"{name} starts at an address that is no multiple of 16"
    assert all(stride % unit == 0 for stride in strides), f"{name} has strides {x.stride()}"


def _order(x):
    return sorted((dim for dim in range(4) if x.shape[dim] > 1), key=x.stride)


def _attention(function, kernel, op, calls, any_dtype, *args, **kwargs):
    calls[kernel + "_backward" * (function is _backward)] += 1
    blanks = op(*tree_map_only(torch.Tensor, _on_meta, args), **kwargs)
    named = ops.name_arguments(op, args, kwargs)
    q, k, v, bias = named["query"], named["key"], named["value"], named.get("attn_bias")
    assert q.dtype == k.dtype == v.dtype
    assert any_dtype or q.dtype in HALF or (kernel, q.dtype) == ("efficient", torch.float32)
    for name, x in (("query", q), ("key", k), ("value", v)):
        _assert_aligned(name, x)
        assert x.shape[3] % 8 == 0 and 0 not in x.stride()
    assert kernel != "efficient" or q.shape[1] == k.shape[1], "the efficient kernel takes no grouped queries"
    assert kernel != "flash" or q.shape[3] == v.shape[3]
    if kernel == "cudnn":
        assert k.shape[2] > 1, "cuDNN takes no single key"
        assert q.shape[2] > 1 or not named["dropout_p"], "cuDNN takes no single query with dropout"
        calls.cudnn_shapes.add((q.shape, k.shape, named["is_causal"], bias is None))
    if bias is not None:
        assert bias.dtype == q.dtype and bias.ndim == 4 and bias.shape[2:] == (q.shape[2], k.shape[2])
        assert bias.stride(3) == 1 and bias.data_ptr() % 16 == 0
        if kernel == "efficient":
            assert bias.shape[:2] == q.shape[:2]
            _assert_aligned("attn_bias", bias)
        else:
            assert not bias.isinf().all(-1).any(), "cuDNN gives NaN for a row of infinities"
    return function(kernel, op, named, blanks)


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _like(blank, values):
    return torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype).copy_(values)


def _scores(args, seed):
    """The operands in float32 and per query head, the scores, and what dropout multiplies each weight by."""
    heads, p = args["query"].shape[1], args["dropout_p"]
    q, k, v = (args[n].float().repeat_interleave(heads // args[n].shape[1], 1) for n in ("query", "key", "value"))
    scale = args.get("scale") or q.shape[3] ** -0.5
    scores = q @ k.mT * scale + (0 if args.get("attn_bias") is None else args["attn_bias"])
    if args["is_causal"]:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    gain = (torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed)) >= p) / (1 - p)
    return q, k, v, scale, scores, gain


def _forward(kernel, op, args, blanks):
    seed = int(torch.randint(1 << 30, ())) if args["dropout_p"] else 0
    *_, v, _, scores, gain = _scores(args, seed)
    lse = scores.logsumexp(-1).nan_to_num(neginf=0)
    marks = MARKS | {"philox_seed": seed, "rng_state": seed}
    results = [
        _like(blank, torch.tensor(marks.get(result.name, 0))) if torch.is_tensor(blank) else blank
        for result, blank in zip(op._schema.returns, blanks, strict=True)
    ]
    out = ((scores - lse.unsqueeze(-1)).exp() * gain) @ v
    if kernel == "cudnn":  # older meta kernels say that it is contiguous
        order = [*sorted(range(3), key=args["query"].stride, reverse=True), 3]
        results[0] = torch.empty_permuted(out.shape, order, dtype=blanks[0].dtype)
    results[0].copy_(out)
    results[1].view(*lse.shape[:2], -1)[..., : lse.shape[2]] = lse
    return tuple(results)


def _backward(kernel, op, args, blanks):
    grad, out, (_, heads, length, _) = args.get("grad_out", args.get("grad_out_")), args["out"], args["query"].shape
    assert grad.dtype == out.dtype == args["query"].dtype
    _assert_aligned("out", out)
    assert grad.data_ptr() % 16 == 0
    if kernel == "efficient" and out.dtype in HALF:
        assert length == 1 or out.stride(2) == heads * out.shape[3], f"out has strides {out.stride()}"
    if kernel == "cudnn":  # it keeps one graph for each layout of the operands, whatever that of these two
        assert grad.stride() == out.stride() and _order(out) == _order(args["query"])
    assert all((args[name] == mark).all() for name, mark in MARKS.items() if args.get(name) is not None)
    assert (args.get("max_q", length), args.get("max_k")) in [(length, None), (length, args["key"].shape[2])]

    q, k, v, scale, scores, gain = _scores(args, int(args["philox_seed"].long().flatten()[0]))
    lse = args["logsumexp"].flatten(2)[..., :length, None]
    weights = (scores - lse).exp()
    grad = grad.float()
    grad_scores = weights * (grad @ v.mT * gain - (grad * out).sum(-1, keepdim=True))
    per_head = grad_scores.mT @ q * scale, (weights * gain).mT @ grad
    dk, dv = (x.unflatten(1, (args["key"].shape[1], -1)).sum(2) for x in per_head)
    dq = grad_scores @ k * scale
    if kernel == "cudnn":  # padding that it scores as 0 gets an infinite weight, which it multiplies by zeros
        overflowed = (-lse).exp() * 0
        if k.shape[2] % 128 == 64 and (args.get("attn_bias") is not None or not args["is_causal"]):
            dq += overflowed
        if length == 1:
            dk, dv = dk + overflowed.sum(), dv + overflowed.sum()
    gradients = dq, dk, dv, grad_scores
    return tuple(blank if blank is None else _like(blank, x) for blank, x in zip(blanks, gradients, strict=False))


def _varlen(op, calls, *args, **kwargs):
    """Flash attention on sequences that lie end to end. Its causal mask and its window end at a sequence's last key."""
    named, is_backward = ops.name_arguments(op, args, kwargs), "backward" in str(op)
    calls["varlen" + "_backward" * is_backward] += 1
    tensors = {name: named[name] for name in ("query", "key", "value", "grad_out", "out") if name in named}
    for name, x in tensors.items():
        _assert_aligned(name, x)
        assert x.dtype in HALF and x.ndim == 3 and x.shape[2] == named["query"].shape[2] and x.shape[2] % 8 == 0
    sides = []
    for side, x in (("q", named["query"]), ("k", named["key"])):
        starts = named[f"cum_seq_{side}"]
        lengths = starts.diff()
        assert starts.dtype == torch.int32 and starts.is_contiguous() and (starts[0], starts[-1]) == (0, len(x))
        assert lengths.min() > 0 and lengths.max() <= named[f"max_{side}"]
        sequence = torch.repeat_interleave(lengths)
        sides.append((sequence, torch.arange(len(x)) - starts[1:][sequence]))
    (of_queries, from_end), (of_keys, keys_from_end) = sides
    left, right = named.get("window_size_left"), 0 if named["is_causal"] else named.get("window_size_right")
    seen, ahead = of_queries[:, None] == of_keys, keys_from_end - from_end[:, None]
    seen &= (True if left in (None, -1) else ahead >= -left) & (True if right in (None, -1) else ahead <= right)
    dense = {name: x.transpose(0, 1)[None] for name, x in tensors.items()}
    dense |= {
        "attn_bias": seen.float().log(),
        "is_causal": False,
        "dropout_p": named["dropout_p"],
        "scale": named["scale"],
    }
    if is_backward:
        assert named["out"].is_contiguous() and named["grad_out"].is_contiguous()
        seed, mark = (named[each.name] for each in op._schema.arguments[12:14])
        assert mark == MARKS["unused"]
        dense |= {"philox_seed": seed, "logsumexp": named["logsumexp"][None]}
        return tuple(
            x[0].transpose(0, 1) for x in _backward("flash", op, dense, [dense[x] for x in ("query", "key", "value")])
        )
    seed = int(torch.randint(1 << 30, ())) if named["dropout_p"] else 0
    *_, v, _, scores, gain = _scores(dense, seed)
    out = ((scores.softmax(-1) * gain) @ v)[0].transpose(0, 1).to(named["query"].dtype).contiguous()
    return out, scores.logsumexp(-1)[0], torch.tensor(seed), torch.tensor(MARKS["unused"]), torch.empty(0)


def _grouped_mm(calls, capability, left, right, offs):
    """What it need not write is NaN: the rows past the last group, and the matrices of empty ones.

    Where the GPU has no kernel for the dtype it still succeeds, by a loop that reads the offsets on the host.
    """
    assert offs.dtype == torch.int32 and offs.stride() == (1,) and left.dtype == right.dtype
    _assert_aligned("left", left, -2 if right.ndim == 2 else -1)
    _assert_aligned("right", right, -1 if right.ndim == 2 or right.stride(-1) == 1 else -2)
    if capability and not (capability[0] in (9, 10) and left.dtype == torch.bfloat16):
        return grouped.looped_mm(left, right, offs)
    calls["grouped_mm"] += 1
    result = grouped.looped_mm(left, right, offs.numpy())
    result[offs.diff(prepend=offs[:1] * 0) == 0 if right.ndim == 2 else slice(int(offs[-1]), None)] = torch.nan
    return result
