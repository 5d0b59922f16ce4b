"""What an op's results can be, given the ranges of its operands.

An op may give NaN or infinity unless a table here says otherwise. Ranges hold in exact arithmetic: a finite number that
depends on weights or data is assumed not to overflow, and a positive one not to round to zero.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from autoparallel.ir.evaluate import call, is_elementwise
from autoparallel.ir.kinds import aten_names
from autoparallel.ir.nodes import Node, Value, is_inexact, map_args
from autoparallel.ops.linearity import gives_zeros
from autoparallel.ops.registry import qualified
from compat import ops
from compat.capture.growth import OtherFloat, OtherInt

LARGE, TINY = 1e300, 1e-300  # the bounds of a number that is only known to be finite, or to be positive
HIDDEN = -1e4  # a softmax gives no weight to a score that is lowered by this much, the least that masks use


class Range(NamedTuple):
    """Bounds on a tensor's elements.

    `bias` bounds them with all unknown terms dropped, which leaves what a mask adds.
    """

    low: float
    high: float
    nan: bool = False
    bias: tuple[float, float] = (0.0, 0.0)

    @property
    def is_finite(self) -> bool:
        return not self.nan and -math.inf < self.low and self.high < math.inf

    @property
    def is_constant(self) -> bool:
        return self.low == self.high and not self.nan

    def equals(self, number: float) -> bool:
        return self.is_constant and self.low == number

    @property
    def hides(self) -> bool:
        """Whether a softmax gives these scores no weight, if their row has a score that is not hidden."""
        return not self.nan and self.high < math.inf and (self.high == -math.inf or self.bias[1] <= HIDDEN)


def between(low: float, high: float) -> Range:
    if math.isnan(low) or math.isnan(high):
        return ANYTHING
    is_known = (low == high and abs(low) != LARGE) or -1 <= low <= high <= 1  # a constant, or a mask of flags
    return Range(low, high, False, (low, high) if is_known else (0.0, 0.0))


def exactly(number: float) -> Range:
    return between(float(number), float(number))


ANYTHING = Range(-math.inf, math.inf, True)
FINITE, ZERO, NON_NEGATIVE, POSITIVE = between(-LARGE, LARGE), exactly(0), between(0, LARGE), between(TINY, LARGE)
BOOLEAN = between(0, 1)


def joined(ranges: Iterable[Range]) -> Range:
    lows, highs, nans, biases = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), any(nans), (min(low for low, _ in biases), max(high for _, high in biases)))


def summed(terms: Range) -> Range:
    """Return the range of a sum of one or more terms that each lie in `terms`."""
    if not terms.is_finite:
        return ANYTHING
    return between(terms.low if terms.low >= 0 else -LARGE, terms.high if terms.high <= 0 else LARGE)


def _saturated(number: float) -> float:
    """Clamp a huge number to `LARGE` and a tiny one to `TINY`, so that they still mean "finite" and "positive"."""
    if abs(number) > 1e100:
        return math.copysign(LARGE, number)
    return math.copysign(TINY, number) if 0 < abs(number) < 1e-100 else number


def _add(left: Range, right: Range) -> Range:
    if left.nan or right.nan or math.isnan(left.low + right.high) or math.isnan(left.high + right.low):
        return ANYTHING
    low, high = (x + y if math.isinf(x) or math.isinf(y) else _saturated(x + y) for x, y in zip(left[:2], right[:2]))  # noqa: B905
    return Range(low, high, False, (left.bias[0] + right.bias[0], left.bias[1] + right.bias[1]))


def _times(x: float, y: float) -> float:
    if x and y and not (TINY < abs(x) < LARGE and TINY < abs(y) < LARGE):
        return math.copysign(LARGE if LARGE in (abs(x), abs(y)) else TINY, x) * math.copysign(1, y)
    return _saturated(x * y)


def _mul(left: Range, right: Range) -> Range:
    for factor, other in ((left, right), (right, left)):
        if factor.is_constant and factor.is_finite and factor.low and not other.nan:
            low, high = sorted(x * factor.low if math.isinf(x) else _times(x, factor.low) for x in other[:2])
            return Range(low, high, False, tuple(sorted(x * factor.low for x in other.bias)))  # type: ignore[arg-type]
    if not (left.is_finite and right.is_finite):
        return ANYTHING
    corners = [_times(x, y) for x in left[:2] for y in right[:2]]
    return between(min(corners), max(corners))


def _reciprocal(x: Range) -> Range:
    if not x.is_finite or x.low <= 0 <= x.high:
        return ANYTHING
    return between(_saturated(1 / x.high), _saturated(1 / x.low))


def _maximum(left: Range, right: Range) -> Range:
    if left.nan or right.nan:
        return ANYTHING
    bias = max(left.bias[0], right.bias[0]), max(left.bias[1], right.bias[1])
    return Range(max(left.low, right.low), max(left.high, right.high), False, bias)


def _neg(x: Range) -> Range:
    return _mul(x, exactly(-1))


def _minimum(left: Range, right: Range) -> Range:
    return _neg(_maximum(_neg(left), _neg(right)))


def _clamp(x: Range, low: Range | None = None, high: Range | None = None) -> Range:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _pow(base: Range, exponent: Range) -> Range:
    if not (base.is_finite and exponent.is_finite):
        return ANYTHING
    if base.low > 0:
        return POSITIVE
    if exponent.is_constant and exponent.low >= 0 and (base.low == 0 or exponent.low % 1 == 0):
        return NON_NEGATIVE if base.low == 0 or exponent.low % 2 == 0 else FINITE
    return ANYTHING


def either(condition: Range, chosen: Range, other: Range) -> Range:
    return joined([chosen] * (not condition.equals(0)) + [other] * (condition.low <= 0 <= condition.high))


def compared(relation: str, difference: Range) -> Range:
    """Return the range of a comparison, from that of its left side minus its right side."""
    signs = {-1: difference.low < 0, 0: difference.low <= 0 <= difference.high, 1: difference.high > 0}
    true = {"lt": (-1,), "le": (-1, 0), "eq": (0,), "ne": (-1, 1), "ge": (0, 1), "gt": (1,)}[relation]
    answers = {sign in true for sign, is_possible in signs.items() if is_possible}
    return BOOLEAN if difference.nan else between(min(answers), max(answers))


def _truth(x: Range) -> Range:
    return compared("ne", x)


def _finite_then(result: Range, is_allowed: Callable[[Range], bool] = lambda x: True) -> Callable[..., Range]:
    def transfer(first: Range, *others: Range | None) -> Range:
        is_finite = all(each.is_finite for each in (first, *others) if each is not None)
        return result if is_finite and is_allowed(first) else ANYTHING

    return transfer


def _exp(x: Range) -> Range:
    if x.nan or x.high == math.inf or x.bias[1] >= -HIDDEN:
        return ANYTHING
    return POSITIVE if x.bias[0] > HIDDEN and x.is_finite else NON_NEGATIVE


def _rounded(x: Range) -> Range:
    return between(float(math.floor(x.low)), float(math.ceil(x.high))) if x.is_finite else ANYTHING


def _probability(x: Range) -> Range:
    return between(TINY if x.bias[0] > HIDDEN else 0, 1) if x.is_finite else ANYTHING


# For each op, the names of the arguments that decide the range of its first result, and a function of their ranges.
TRANSFERS: dict[str, tuple[list[str], Callable[..., Range]]] = {}


def _transfer(names: str, arguments: str, function: Callable[..., Range]) -> None:
    TRANSFERS.update(dict.fromkeys(qualified(names), (arguments.split(), function)))


def _any_of(*ranges: Range | None) -> Range:
    return joined(each for each in ranges if each is not None)


RELATIONS = ("lt", "le", "eq", "ne", "ge", "gt")
COPIES = "view _unsafe_view reshape squeeze unsqueeze expand t transpose permute clone alias detach lift_fresh_copy"
_transfer(f"{COPIES} _to_copy slice select split split_with_sizes unbind flip roll repeat unfold", "self", _any_of)
_transfer("gather index index_select amax amin topk sort", "self", _any_of)
_transfer("max", "self other", lambda x, y: x if y is None else _maximum(x, y))
_transfer("min", "self other", lambda x, y: x if y is None else _minimum(x, y))
_transfer("embedding", "weight", _any_of)
_transfer("copy", "src", _any_of)
_transfer("cat stack", "tensors", _any_of)
_transfer("slice_scatter select_scatter", "self src", _any_of)
_transfer("constant_pad_nd", "self value", _any_of)
_transfer("fill", "value", _any_of)
_transfer("full", "fill_value", _any_of)
_transfer("scalar_tensor", "s", _any_of)
_transfer("zeros", "", lambda: ZERO)
_transfer("ones", "", lambda: exactly(1))
_transfer("rand", "", lambda: BOOLEAN)
_transfer("bernoulli", "", lambda: BOOLEAN)
_transfer("randn", "", lambda: FINITE)
_transfer("tril triu", "self", lambda x: joined([x, ZERO]))
_transfer("mean", "self", lambda x: x if x.is_finite else ANYTHING)
_transfer("sum cumsum", "self", summed)
_transfer("add", "self other alpha", lambda x, y, alpha: _add(x, y if alpha is None else _mul(y, alpha)))
_transfer("sub", "self other alpha", lambda x, y, alpha: _add(x, _neg(y if alpha is None else _mul(y, alpha))))
_transfer("rsub", "self other alpha", lambda x, y, alpha: _add(y, _neg(x if alpha is None else _mul(x, alpha))))
_transfer("neg", "self", _neg)
_transfer("mul", "self other", _mul)
_transfer("div", "self other", lambda x, y: _mul(x, _reciprocal(y)))
_transfer("reciprocal", "self", _reciprocal)
_transfer("pow", "self exponent", _pow)
_transfer("maximum", "self other", _maximum)
_transfer("minimum", "self other", _minimum)
_transfer("clamp", "self min max", _clamp)
_transfer("clamp_min", "self min", _clamp)
_transfer("clamp_max", "self max", lambda x, high: _clamp(x, None, high))
_transfer("relu", "self", lambda x: _maximum(x, ZERO))
_transfer("where", "condition self other", either)
_transfer("masked_fill", "mask value self", either)
_transfer("logical_and", "self other", lambda x, y: _minimum(_truth(x), _truth(y)))
_transfer("logical_or", "self other", lambda x, y: _maximum(_truth(x), _truth(y)))
_transfer("logical_not", "self", lambda x: compared("eq", x))
_transfer("isnan", "self", lambda x: BOOLEAN if x.nan else ZERO)
_transfer("isinf", "self", lambda x: ZERO if x.is_finite else BOOLEAN)
_transfer("any all", "self", _truth)
_transfer("abs linalg_vector_norm", "self", _finite_then(NON_NEGATIVE))
_transfer("sqrt", "self", lambda x: _pow(x, exactly(0.5)))
_transfer("rsqrt", "self", lambda x: _pow(x, exactly(-0.5)))
_transfer("log log2 log10", "self", _finite_then(FINITE, lambda x: x.low > 0))
_transfer("log1p", "self", _finite_then(FINITE, lambda x: x.low > -1))
_transfer("floor ceil round trunc", "self", _rounded)
_transfer("exp", "self", _exp)
_transfer("expm1", "self", lambda x: _add(_exp(x), exactly(-1)))
_transfer("sigmoid _softmax _safe_softmax", "self", _probability)
_transfer("softplus", "self", _finite_then(NON_NEGATIVE))
_transfer("tanh sin cos erf sgn sign", "self", _finite_then(between(-1, 1)))
for _relation in RELATIONS:
    _transfer(_relation, "self other", functools.partial(lambda r, x, y: compared(r, _add(x, _neg(y))), _relation))

# All results of these ops are finite if all their operands are.
KEEPS_FINITE = frozenset(
    qualified(
        "autoparallel::float8_mm autoparallel::abs_max autoparallel::float8_scale "
        "mm addmm bmm baddbmm mv dot convolution convolution_backward addcmul lerp atan "
        "_log_softmax _softmax_backward_data _log_softmax_backward_data logsumexp glu glu_backward celu "
        "native_dropout native_dropout_backward embedding_dense_backward slice_backward select_backward "
        "scatter scatter_add index_put index_add index_copy complex polar view_as_real view_as_complex _conj "
        "native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward "
        "autoparallel::rms_norm autoparallel::rms_norm_backward nll_loss_backward nll_loss2d_backward "
        "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward "
        "binary_cross_entropy_with_logits max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d "
        "avg_pool2d_backward sigmoid_backward tanh_backward softplus_backward "
        + " ".join(
            f"{name} {name}_backward"
            for name in "gelu silu elu leaky_relu hardtanh hardswish hardsigmoid mish threshold _prelu_kernel".split()  # noqa: SIM905
        )
    )
)
_ON_BOOLEANS = {"aten::bitwise_and": "aten::logical_and", "aten::bitwise_or": "aten::logical_or"}
_ON_BOOLEANS |= {"aten::bitwise_not": "aten::logical_not", "aten::add": "aten::logical_or"}
_INDICES = aten_names("argmax argmin topk sort max min")


def of_number(number: Any) -> Range:
    if isinstance(number, OtherInt | OtherFloat):
        return POSITIVE if number > 0 else FINITE
    return exactly(number) if isinstance(number, int | float) else FINITE


def result_ranges(node: Node, operands: Sequence[Range]) -> list[Range]:
    """Return a range for each of a node's values, given one for each of its operands."""
    if constant := _constant(node, operands):
        return [constant]
    is_finite = all(each.is_finite for each in operands) and node.args.get("eps", 1) != 0
    if is_finite and node.kind in KEEPS_FINITE and any(each.equals(0) for each in operands):
        zeros = {value for value, each in zip(node.operands, operands, strict=True) if each.equals(0)}
        if gives_zeros(node, zeros):
            return [ZERO] * len(node.values)
    found = [FINITE if is_finite and node.kind in KEEPS_FINITE else ANYTHING] * len(node.values)
    kind = _ON_BOOLEANS.get(node.kind, node.kind) if node.result.dtype == torch.bool else node.kind
    if kind in TRANSFERS and not _reads_otherwise(node):
        names, function = TRANSFERS[kind]
        first = function(*(_argument(node, name, operands) for name in names))
        if kind == "aten::mul" and node["self"] is node["other"] and first.is_finite and not first.is_constant:
            first = NON_NEGATIVE
        if kind in ("aten::eq", "aten::ne") and node["self"] is node["other"] and not operands[0].nan:
            first = exactly(kind == "aten::eq")  # `isfinite` compares a tensor with itself
        found = [NON_NEGATIVE if at and kind in _INDICES else first for at in range(len(found))]
    elif kind in _INDICES:
        found = [NON_NEGATIVE] * len(found)
    return [in_dtype(each, value) for each, value in zip(found, node.values, strict=True)]


def _reads_otherwise(node: Node) -> bool:
    """Return whether a node rounds, reinterprets bytes or works on complex numbers, which the transfers ignore."""
    dtypes = [value.dtype for value in (*node.operands, *node.values) if value.dtype]
    reinterprets = node.kind == "aten::view" and len(set(dtypes)) > 1
    is_ordered = node.kind.removeprefix("aten::") in (*COPIES.split(), "mul", "add", "sub", "slice")
    rounds = node.args.get("rounding_mode") or node.args.get("decimals")
    return reinterprets or bool(rounds) or any(x.is_complex and not is_ordered for x in dtypes)


def _argument(node: Node, name: str, given: Sequence[Range]) -> Range | None:
    tensors = [given[at] for at, own in enumerate(node.operand_names) if own == name]
    argument = node.args.get(name)
    return joined(tensors) if tensors else None if argument is None else of_number(argument)


def _constant(node: Node, operands: Sequence[Range]) -> Range | None:
    """Run an elementwise op whose operands are all constants, so that torch's own rounding decides its result."""
    if not (operands and all(each.is_constant for each in operands) and is_elementwise(node)):
        return None
    is_varying = any(isinstance(arg, OtherInt | OtherFloat) for arg in node.args.values())
    if is_varying or node.scalars or ops.has_tag(node.op, "nondeterministic_seeded"):
        return None
    numbers = iter(operands)
    with contextlib.suppress(RuntimeError, TypeError):  # it is complex, or does not fit its dtype
        args = map_args(node.args, lambda value: torch.tensor(next(numbers).low, dtype=torch.float64).to(value.dtype))
        return exactly(float(call(node, args).to(node.result.dtype)))
    return None


def in_dtype(found: Range, value: Value) -> Range:
    if value.dtype == torch.bool:
        return _truth(found)
    if not is_inexact(value.dtype):
        if not found.is_finite or value.dtype is None:
            return FINITE
        limits = torch.iinfo(value.dtype)
        low, high = (bound if abs(bound) == LARGE else math.trunc(bound) for bound in found[:2])
        may_wrap = value.itemsize < 4 and not limits.min <= low <= high <= limits.max
        return FINITE if may_wrap else between(low, high)
    assert value.dtype is not None
    if value.dtype.is_complex and not found.equals(0):
        return FINITE if found.is_finite else ANYTHING
    largest = torch.finfo(value.dtype).max
    low, high = (
        -math.inf if found.bias[0] < -largest else found.low,
        math.inf if found.bias[1] > largest else found.high,
    )
    return found._replace(low=low, high=high)
