"""Random models whose Python branches and loops on values, so that each rank goes its own way through them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 5


def _coin(x, salt):
    """Return a choice that depends on the values, and that rounding does not change."""
    return int(x.detach()[0, salt % WIDTH].sign().item() > 0)


class Program(nn.Module):
    """A list of statements over its parts, which are layers or smaller programs. Half of those never branch."""

    def __init__(self, rng, depth=0, branches=True):
        super().__init__()
        self.parts = nn.ModuleList(self._part(rng, depth, branches) for _ in range(rng.randint(2, 4 - depth)))
        self.gain, self.table = nn.Parameter(torch.rand(WIDTH) + 0.5), nn.Embedding(7, WIDTH)
        kinds = STRAIGHT + BRANCHING * 2 * branches
        picks = lambda: (rng.randrange(len(self.parts)), rng.randrange(len(self.parts)), rng.randrange(WIDTH))  # noqa: E731
        self.statements = [(rng.choice(kinds), *picks()) for _ in range(rng.randint(2, 5))]

    @staticmethod
    def _part(rng, depth, branches):
        if depth < 2 and rng.random() < 0.4:
            return Program(rng, depth + 1, branches and rng.random() < 0.5)
        hidden = rng.choice([1, 3, 8])
        middle = rng.choice([nn.Tanh(), nn.GELU(), nn.PReLU(), Centred(hidden)])
        return nn.Sequential(nn.Linear(WIDTH, hidden, bias=rng.random() < 0.7), middle, nn.Linear(hidden, WIDTH))

    def forward(self, x):
        x = x * self.gain
        for statement, one, other, salt in self.statements:
            if statement is leave and _coin(x, salt):
                return x
            x = statement(self, x, self.parts[one], self.parts[other], salt)
        return x


class Centred(nn.Module):
    """It uses statistics of its batch, and keeps a running one in a buffer."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.3)
        return (x - 0.5 * x.mean(0) - self.mean.clone()).tanh()


def residual(self, x, one, other, salt):
    return (x + one(x)).tanh()


def both(self, x, one, other, salt):
    return one(x) * other(x).sigmoid() + x


def tied(self, x, one, other, salt):
    return x + F.linear(x, self.table.weight).softmax(-1) @ self.table.weight


def target(self, x, one, other, salt):
    with torch.no_grad():
        fixed = other(x)
    return x + one(x) * fixed.tanh()


def leave(self, x, one, other, salt):
    return x + one(x)


def either(self, x, one, other, salt):
    return x + (one, other)[_coin(x, salt)](x)


def in_either_order(self, x, one, other, salt):
    return x + (one(other(x)) if _coin(x, salt) else other(one(x)))


def repeat(self, x, one, other, salt):
    for _ in range(3):
        if _coin(x, salt):
            break
        x = (x + one(x)).roll(1, 1).tanh()
    return x


def route(self, x, one, other, salt):
    chosen, y = x[:, salt] > 0, x.clone()
    for part, rows in ((one, chosen), (other, ~chosen)):
        if rows.any():
            y[rows] = y[rows] + part(x[rows])
    return y


def discard(self, x, one, other, salt):
    y = one(x)
    return x + y if _coin(x, salt) else x


def look_up(self, x, one, other, salt):
    return x + self.table(torch.tensor(int((x[0] > 0).sum()), device=x.device))


def read_a_weight(self, x, one, other, salt):
    return x + (one.gain if isinstance(one, Program) else one[2].bias) if _coin(x, salt) else x


STRAIGHT = [residual, residual, both, tied, target]
BRANCHING = [leave, either, in_either_order, repeat, route, discard, look_up, read_a_weight]


def build(seed):
    rng = random.Random(seed)
    model = Program(rng)
    layers = [each for each in model.modules() if isinstance(each, nn.Sequential)]
    for layer in layers:
        if rng.random() < 0.15:
            layer.requires_grad_(False)
    if layers and rng.random() < 0.3:
        rng.choice(layers)[2].bias = rng.choice(layers)[2].bias
    return model.double()


def batch():
    return (torch.randn(int(torch.randint(1, 5, ())), WIDTH, dtype=torch.float64),)
