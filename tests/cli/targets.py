"""Functions that return (model, args), as users write them."""

from collections import OrderedDict

import torch
from torch import nn

from autoparallel import ForwardInputs, register_rule
from tests.models import Function, mlp  # noqa: F401


def _centring_op(name, dim=0):
    @torch.library.custom_op(f"cli_tests::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(dim, keepdim=True)

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: op(grad))
    return op


centre, centre_without_rule = _centring_op("centre"), _centring_op("centre_without_rule")
register_rule(centre, "i _ -> i _")  # wrong: the rows are mixed
centre_rows = _centring_op("centre_rows", dim=1)
register_rule(centre_rows, "i j -> i j")  # right for a split batch only
centre_by_rule = _centring_op("centre_by_rule")
register_rule(centre_by_rule, "_ j -> _ j")


class CentreGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return centre(grad)


def _around(middle):
    layers = OrderedDict(first=nn.Linear(6, 8), middle=middle, squash=nn.Tanh(), last=nn.Linear(8, 4))
    return nn.Sequential(layers), (torch.randn(8, 6),)


def wrong_rule():
    return _around(Function(lambda x: centre(x)))


def wrong_backward_rule():
    return _around(Function(CentreGradient.apply))


def rarely_wrong_rule():
    return _around(Function(lambda x: centre_rows(x)))


def right_rule():
    return _around(Function(lambda x: centre_by_rule(x)))


def no_rule():
    return _around(Function(centre_without_rule))


def other_when_traced():
    return _around(Function(lambda x: x * (2 if torch.compiler.is_compiling() else 3)))


def branching():
    return _around(Function(lambda x: x if x.sum() > 0 else -x))


def dropout_and_statistics():
    return _around(nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(8)))


def all_noise():
    return _around(Function(lambda x: x + torch.randn_like(x)))


class Sampler(nn.Linear):
    def forward(self, x, *, scale):
        mean = super().forward(x) * scale
        return {"mean": mean, "sample": mean.detach() + torch.randn_like(mean)}


def some_noise():
    return Sampler(6, 4), ForwardInputs((torch.randn(8, 6, requires_grad=True),), {"scale": 2.0})


def on_meta():
    with torch.device("meta"):
        return _around(nn.ReLU())


def chatty():
    print("building")
    return _around(nn.ReLU())


def wrong_width():
    return nn.Linear(3, 3), (torch.randn(4, 5),)


def raising():
    raise KeyError("width")


def only_a_model():
    return nn.Linear(2, 2)
