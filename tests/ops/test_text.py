"""A rule is a printable value about factors."""

import pytest
import torch

from autoparallel.ops.oracle import sample_node
from autoparallel.ops.registry import rule_of

aten = torch.ops.aten
pytestmark = pytest.mark.quick
DTYPES = (torch.float64, torch.bfloat16, torch.int64)


def of(*shape):
    return torch.zeros(shape)


def rule_for(op, *args):
    return rule_of(sample_node(op, args, {})[0])


@pytest.mark.parametrize(
    ("op", "args", "text"),
    [
        (aten.mm.default, [of(2, 3), of(3, 4)], "i k, k j -> i j"),
        (aten.addmm.default, [of(4), of(2, 3), of(3, 4)], "j, i k, k j -> i j"),
        (aten.mul.Tensor, [of(2, 1), of(3)], "d0 1, d1 -> d0 d1"),
        (aten.view.default, [of(6, 4), [2, 3, 4]], "(f1_2 f2_6) f6_24 -> f1_2 f2_6 f6_24"),
        (aten.view.default, [of(6, 10), [4, 15]], "(f1_2 _) (_ f12_60) -> (f1_2 _) (_ f12_60)"),
        (aten.split.Tensor, [of(2, 12), 4, 1], "d0 (_ unit) -> d0 unit, d0 unit, d0 unit"),
        (aten.sum.dim_IntList, [of(2, 3), [1]], "d0 d1 -> d0"),
        (aten.cumsum.default, [of(2, 3), 1], "d0 _ -> d0 _"),
        (aten.embedding.default, [of(5, 3), of(2).long()], "v d, e0 -> e0 d"),
    ],
)
def test_text(op, args, text):
    assert str(rule_for(op, *args)) == text


def test_a_pending_sum_passes_only_where_the_op_is_linear():
    assert rule_for(aten.mul.Tensor, of(2), of(2)).linear == ((0,), (1,))
    assert rule_for(aten.add.Tensor, of(2), of(2)).linear == ((0, 1),)
    assert rule_for(aten.div.Tensor, of(2), of(2)).linear == ((0,),)
    assert rule_for(aten.add.Tensor, of(2), 3).linear == ()
    casts = {dtype: sample_node(aten._to_copy.default, [of(2)], {"dtype": dtype})[0] for dtype in DTYPES}
    assert [dtype for dtype, node in casts.items() if rule_of(node).linear] == [torch.float64]
