"""Seeded random programs in float64, so that a difference from eager is a fault and never rounding.

A maker takes a `Draw` and a sample tensor. It returns a function of that tensor and of whatever else it drew, or None
if it does not apply.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

SIZES = (1, 2, 3, 4, 4, 5, 6, 6, 8, 12)
MAX_NUMEL = 4000
MAKERS = {}


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.layers = nn.ParameterList(), nn.ModuleList()
        self.steps, self.returned, self.text = [], [], []

    def forward(self, *inputs):
        pools = {"value": list(inputs), "weight": self.weights, "layer": self.layers}
        for function, sources in self.steps:
            pools["value"].append(function(*(pools[pool][at] for pool, at in sources)))
        return [pools["value"][at] for at in self.returned]


class Draw(random.Random):
    """Draws one program. `weight`, `partner` and `layer` each add an argument to the step that is being made."""

    def size(self):
        return self.choice(SIZES)

    def dim(self, x):
        return self.randrange(-x.ndim, x.ndim)

    def dims(self, x):
        return self.sample(range(x.ndim), self.randint(1, x.ndim))

    def flip(self, chance=0.5):
        return self.random() < chance

    def weight(self, *shape):
        weights = self.weights
        alike = [at for at, weight in enumerate(weights) if weight.shape == shape]
        if not (alike and self.flip(0.3)):
            alike = [len(weights)]
            weights.append(nn.Parameter(torch.randn(shape, dtype=torch.float64) / 2, requires_grad=self.flip(0.9)))
        self.sources.append(("weight", self.choice(alike)))

    def partner(self, *shape):
        alike = [at for at, value in enumerate(self.values) if value.shape == shape]
        if alike and self.flip(0.8):
            self.sources.append(("value", self.choice(alike)))
        else:
            self.weight(*shape)

    def layer(self, module):
        for parameter in module.double().parameters():
            nn.init.normal_(parameter, std=0.5)
        self.sources.append(("layer", len(self.layers)))
        self.layers.append(module)

    def keeps_rows(self, function, arguments, value, rows):
        """Whether the last of `rows` samples is untouched by a change in the first."""
        if not value.ndim or len(value) % rows:
            return False
        changed = [x.clone() if pool == "value" else x for (pool, _), x in zip(self.sources, arguments, strict=True)]
        for (pool, _), x in zip(self.sources, changed, strict=True):
            if pool == "value":
                x[: len(x) // rows] += torch.randn(x[: len(x) // rows].shape, dtype=x.dtype)
        with torch.no_grad():
            return torch.equal(*(y[len(y) // rows :] for y in (value, function(*changed))))

    def program(self, rows=None):
        """With `rows`, the inputs have that many, and most steps treat them apart."""
        program, count = Program(), self.randint(3, 8)
        self.weights, self.layers = program.weights, program.layers
        shapes = [[self.size() for _ in range(self.randint(2, 4))] for _ in range(self.choice([1, 1, 2]))]
        shapes = [shape if math.prod(shape) < MAX_NUMEL / 4 else shape[:2] for shape in shapes]
        shapes = [[rows or shape[0], *shape[1:]] for shape in shapes]
        inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        self.values, unread = list(inputs), set()
        while len(program.steps) < count:
            at = len(self.values) - 1 if self.flip(0.75) else self.randrange(len(self.values))
            self.sources, name = [("value", at)], self.choice(list(MAKERS))
            maker, ranks = MAKERS[name]
            function = self.values[at].ndim in ranks and maker(self, self.values[at])
            if function:
                pools = {"value": self.values, "weight": self.weights, "layer": self.layers}
                arguments = [pools[pool][at] for pool, at in self.sources]
                with torch.no_grad():
                    value = function(*arguments)
                if (
                    rows
                    and not self.keeps_rows(function, arguments, value, rows)
                    and not (value.ndim and self.flip(0.03))
                ):
                    continue
                if 0 < value.numel() <= MAX_NUMEL and value.ndim <= 5 and value.abs().max() < 1e3:
                    unread -= {at for pool, at in self.sources if pool == "value"}
                    unread.add(len(self.values))
                    program.text.append(f"{len(self.values)} = {name}{self.sources} -> {list(value.shape)}")
                    program.steps.append((function, self.sources))
                    self.values.append(value)
        program.returned = sorted(unread | {self.randrange(len(inputs), len(self.values))})
        return program, tuple(tensor.requires_grad_(self.flip(0.8)) for tensor in inputs)


def build(seed, rows=None):
    torch.manual_seed(seed)
    return Draw(seed).program(rows)


def maker(*ranks):
    def register(function):
        MAKERS[function.__name__] = (function, ranks or range(1, 6))
        return function

    return register


def _untied(x):
    """Noise that keeps equal elements apart, so that rounding cannot change their order."""
    return torch.randn(x.shape, dtype=torch.float64)


@maker(*range(6))
def pointwise(draw, x):
    functions = [torch.tanh, F.gelu, F.silu, torch.neg, torch.sigmoid, F.softplus, F.logsigmoid, torch.square]
    return draw.choice([*functions, lambda x: x + 3, lambda x: x / 3, lambda x: 2 - x, lambda x: x.clamp(-0.41, 0.73)])


@maker(*range(6))
def binary(draw, x):
    draw.partner(*(size if draw.flip(0.8) else 1 for size in x.shape[draw.randint(0, x.ndim) * draw.flip() :]))
    mask = torch.rand(x.shape) < 0.5
    functions = [torch.add, torch.add, torch.mul, torch.sub, lambda x, y: torch.add(y, x, alpha=2)]
    return draw.choice([*functions, lambda x, y: x / (y * y + 1), lambda x, y: torch.where(mask, x, y)])


@maker()
def masked(draw, x):
    mask, fill = torch.rand(x.shape[draw.dim(x) :]) < 0.4, draw.choice([0, 2.0])
    return lambda x: x.masked_fill(mask, fill)


@maker()
def linear(draw, x):
    draw.layer(nn.Linear(x.shape[-1], draw.size(), bias=draw.flip()))
    return lambda x, layer: layer(x)


@maker()
def matmul(draw, x):
    draw.partner(*x.shape[draw.randrange(x.ndim) : -2], x.shape[-1], *[draw.size()] * (x.ndim > 2 or draw.flip(0.8)))
    return torch.matmul


@maker(2, 3, 4)
def gram(draw, x):
    return draw.choice([lambda x: x @ x.mT, lambda x: x.mT @ x])


@maker()
def reshape(draw, x):
    shape, left = [], x.numel()
    for _ in range(draw.randint(0, 3)):
        shape.append(draw.choice([size for size in range(1, 25) if left % size == 0]))
        left //= shape[-1]
    shape.insert(draw.randint(0, len(shape)), left)
    return lambda x: x.reshape(shape)


@maker()
def merge_or_cut(draw, x):
    dim = draw.randrange(x.ndim)
    if dim + 1 < x.ndim and draw.flip():
        return lambda x: x.flatten(dim, dim + 1)
    outer = draw.choice([size for size in range(1, x.shape[dim] + 1) if x.shape[dim] % size == 0])
    return lambda x: x.unflatten(dim, (outer, -1))


@maker(2, 3, 4, 5)
def permute(draw, x):
    order = draw.sample(range(x.ndim), x.ndim)
    return lambda x: x.permute(order)


@maker(*range(5))
def broadcast(draw, x):
    dim, times = draw.randint(0, x.ndim), draw.randint(1, 4)
    shape = (*x.shape[:dim], times, *x.shape[dim:])
    repeats = [times if at == dim else 1 for at in range(x.ndim + 1)]
    return draw.choice([lambda x: x.unsqueeze(dim).expand(shape), lambda x: x.repeat(repeats), torch.squeeze])


@maker()
def reduce(draw, x):
    dims, keep, noise = draw.dims(x), draw.flip(), _untied(x)
    functions = [torch.sum, torch.sum, torch.mean, torch.mean, torch.amax, torch.logsumexp]
    function = draw.choice([*functions, lambda x, dims, keep: x.var(dims, correction=0, keepdim=keep)])
    return lambda x: function(x + noise if function is torch.amax else x, dims, keep)


@maker()
def along(draw, x):
    dim, shift = draw.dim(x), draw.randint(-3, 3)
    function = draw.choice([torch.softmax, torch.log_softmax, torch.cumsum, F.normalize, torch.flip, torch.roll])
    extra = {torch.flip: ([dim],), torch.roll: (shift, dim), F.normalize: (2, dim, 0.1)}.get(function, (dim,))
    return lambda x: function(x, *extra)


@maker()
def ordered(draw, x):
    dim, noise = draw.dim(x), _untied(x)
    count = draw.randint(1, x.shape[dim])
    return draw.choice(
        [
            lambda x: (x + noise).topk(count, dim).values,
            lambda x: x.gather(dim, (x + noise).argsort(dim)),
            lambda x: x.gather(dim, (x + noise).argmax(dim, keepdim=True)),
            lambda x: sum((x + noise).max(dim)),
            lambda x: x * (x + noise > 0).sum(dim, keepdim=True),
        ]
    )


@maker()
def cut(draw, x):
    dim = draw.randrange(x.ndim)
    start = draw.randrange(x.shape[dim])
    part = draw.choice([slice(start, draw.randint(start + 1, x.shape[dim]), draw.choice([1, 1, 2])), start, -1])
    return lambda x: x[(slice(None),) * dim + (part,)]


@maker()
def assign(draw, x):
    dim = draw.randrange(x.ndim)
    start = draw.randrange(x.shape[dim])
    part = (slice(None),) * dim + (draw.choice([slice(start, None), slice(None, start + 1), start]),)
    draw.partner(*x[part].shape)
    in_place = draw.choice([torch.Tensor.copy_, torch.Tensor.add_])

    def function(x, y):
        x = x * 2
        in_place(x[part], y)
        return x

    return function


@maker()
def chunks(draw, x):
    dim, count = draw.dim(x), draw.randint(2, 3)
    if x.shape[dim] % count == 0 and draw.flip():
        return lambda x: math.prod(x.chunk(count, dim))
    return draw.choice(
        [lambda x: torch.cat(x.chunk(count, dim)[::-1], dim), lambda x: torch.stack(x.unbind(dim)[::-2], -1)]
    )


@maker()
def join(draw, x):
    dim, stacked = draw.randrange(x.ndim), draw.flip(0.3)
    draw.partner(*x.shape[:dim], x.shape[dim] if stacked or draw.flip() else draw.size(), *x.shape[dim + 1 :])
    return lambda x, y: (torch.stack if stacked else torch.cat)([x, y], dim)


@maker(2, 3, 4, 5)
def positional(draw, x):
    amounts, fill, shift = [draw.randint(0, 2) for _ in range(4)], draw.choice([0, 1.5]), draw.randint(-1, 1)
    return draw.choice(
        [
            lambda x: x.tril(shift),
            lambda x: F.pad(x, amounts, value=fill),
            lambda x: x * torch.arange(x.shape[-2], device=x.device)[:, None],
            lambda x: x.diagonal(shift, -1, 0),
            lambda x: x.unfold(0, min(2, len(x)), 1),
        ]
    )


@maker()
def strided(draw, x):
    order = draw.sample(range(x.ndim), x.ndim)
    shape = [draw.randint(1, 3), draw.randint(1, 3)] if draw.flip() else [x.numel(), 1]
    stride = [draw.randint(0, 3), 1] if shape[0] < 4 else [1, 1]
    spare = x.numel() - 1 - sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    offset = draw.randint(0, max(spare, 0))
    return spare >= 0 and (lambda x: (x.contiguous() * 2).permute(order).as_strided(shape, stride, offset))


@maker()
def pick(draw, x):
    dim = draw.randrange(x.ndim)
    rows, grid = (torch.randint(x.shape[dim], [draw.size() for _ in range(ndim)]) for ndim in (1, 2))
    index = torch.randint(x.shape[dim], (*x.shape[:dim], draw.size(), *x.shape[dim + 1 :]))
    last = torch.randint(x.shape[-1], grid.shape[1:])
    return draw.choice(
        [
            lambda x: x.index_select(dim, rows),
            lambda x: x[(slice(None),) * dim + (grid - 1,)],
            lambda x: x[(slice(None),) * dim + (grid, ..., last)[: 1 + 2 * (dim < x.ndim - 1)]],
            lambda x: x.gather(dim, index),
        ]
    )


@maker()
def put(draw, x):
    dim = draw.randrange(x.ndim)
    distinct, rows = torch.randperm(x.shape[dim])[: draw.size()], torch.randint(x.shape[dim], (draw.size(),))
    adds = draw.flip()
    rows = rows if adds else distinct
    shape = (*x.shape[:dim], len(rows), *x.shape[dim + 1 :])
    index = rows.view(-1, *[1] * (x.ndim - dim - 1)).expand(shape).clone()
    draw.partner(*shape)
    return draw.choice(
        [
            lambda x, y: (torch.index_add if adds else torch.index_copy)(x, dim, rows, y),
            lambda x, y: (torch.scatter_add if adds else torch.scatter)(x, dim, index, y),
            lambda x, y: x.movedim(dim, 0).index_put((rows,), y.movedim(dim, 0), adds),
        ]
    )


@maker(1, 2, 3)
def embed(draw, x):
    count, noise = x.shape[-1], _untied(x)
    draw.layer(nn.Embedding(count, draw.size(), padding_idx=draw.choice([None, draw.randrange(count)])))
    return lambda x, layer: layer((x + noise).argmax(-1))


@maker(2, 3, 4)
def norm(draw, x):
    last, channels = x.shape[-draw.randint(1, 2) :], x.shape[1]
    groups = draw.choice([size for size in range(1, channels + 1) if channels % size == 0])
    layers = [nn.LayerNorm(last, 0.1, draw.flip(0.8)), nn.RMSNorm(last, 0.1, draw.flip(0.8))]
    if x.numel() > channels:
        batch_norm = (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(channels, 0.1, affine=draw.flip(0.8))
        layers += [nn.GroupNorm(groups, channels, 0.1), batch_norm.train(draw.flip(0.8))]
    draw.layer(draw.choice(layers))
    return lambda x, layer: layer(x)


@maker(3, 4)
def convolve(draw, x):
    channels = x.shape[1]
    groups = draw.choice([size for size in range(1, min(channels, 6) + 1) if channels % size == 0])
    kind = getattr(nn, f"Conv{draw.choice(['', 'Transpose'])}{x.ndim - 2}d")
    draw.layer(kind(channels, groups * draw.randint(1, 4), 3, draw.randint(1, 2), 1, groups=groups, bias=draw.flip()))
    return lambda x, layer: layer(x)


@maker(4)
def resample(draw, x):
    noise, mode = _untied(x), draw.choice(["nearest", "bilinear"])
    return draw.choice(
        [
            lambda x: F.max_pool2d(x + noise, 3, 2, 1),
            lambda x: F.adaptive_avg_pool2d(x, (2, 1)),
            lambda x: F.adaptive_avg_pool2d(x, 1),
            lambda x: F.interpolate(x, scale_factor=2, mode=mode),
            lambda x: F.pad(x, (1, 0, 0, 2), mode="replicate"),
        ]
    )


@maker(3, 4)
def attend(draw, x):
    heads = [draw.choice([size for size in (1, 2, 3, 4) if x.shape[1] % size == 0])] if x.ndim == 4 else []
    keys, causal = draw.size(), draw.flip(0.4)
    draw.partner(len(x), *heads, keys, x.shape[-1])
    shape = [size if draw.flip() else 1 for size in x.shape[:-1]]
    mask = None if causal or draw.flip() else torch.randn(*shape, keys, dtype=torch.float64)
    return lambda q, k: F.scaled_dot_product_attention(q, k, k.sin(), mask, is_causal=causal, enable_gqa=bool(heads))


@maker(2, 3, 4)
def loss(draw, x):
    target, reduction = torch.randint(x.shape[1], (len(x), *x.shape[2:])), draw.choice(["mean", "mean", "sum", "none"])
    target.view(-1)[1 : draw.randint(1, target.numel())] = -100
    weight = torch.rand(x.shape[1], dtype=torch.float64) + 0.1 if draw.flip() else None
    smoothing, goal = draw.choice([0, 0, 0.1]), torch.rand(x.shape, dtype=torch.float64)
    elementwise = draw.choice([F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
    if draw.flip(0.3):
        return lambda x: elementwise(x, goal, reduction=reduction)
    return lambda x: F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=smoothing)


@maker(1, 2, 3, 4)
def fourier(draw, x):
    dim = draw.dim(x)
    # Even in one process, the FFT of torch 2.6 rejects an expanded tensor.
    return lambda x: torch.view_as_real(torch.fft.rfft(x.contiguous(), dim=dim) * (1 + 2j))
