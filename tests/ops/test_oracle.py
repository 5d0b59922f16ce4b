"""Every rule is right by the oracle, and the oracle can tell."""

from dataclasses import replace

import pytest
import torch

from autoparallel.ir.kinds import ABS_MAX, ATTENTION, ATTENTION_BACKWARD, FLOAT8_PRODUCTS, OWN_TERM, TO_FLOAT8
from autoparallel.ir.nodes import ACCUMULATORS, SHARE, SINKS, SOURCES, TAKE_PART
from autoparallel.ops import claims, custom, linearity, ranges, regions
from autoparallel.ops.moe.kinds import EXPERTS, EXPERTS_BACKWARD, ROUTE
from autoparallel.ops.oracle import MESHES, check_rule, sample_node
from autoparallel.ops.registry import POINTWISE, SPECS, builder_of, rule_of
from autoparallel.ops.rule import from_notation
from compat import kernels, ops
from tests.gpu.stand_ins import cuda_kernels
from tests.ops.cases import CASES, calls_of, has_kernel

aten = torch.ops.aten
# These compute nothing, or take functions, and are tested on real ranks.
WITHOUT_ORACLE = {
    ROUTE,
    EXPERTS,
    EXPERTS_BACKWARD,
    SHARE,
    POINTWISE,
    TAKE_PART,
    OWN_TERM,
    *ACCUMULATORS,
    *SOURCES,
    *SINKS,
}
WITHOUT_ORACLE |= {regions.CONSTRAIN, regions.COLLECTIVE, regions.ENTER, regions.LEAVE, regions.AXIS_INDEX}
WITHOUT_ORACLE |= {"autoparallel::dequantize", "autoparallel::int8_product"}  # tests/quantized/ has their oracle
# tests/float8/ checks these, since rounding to float8 is too coarse for the oracle.
WITHOUT_ORACLE |= {*FLOAT8_PRODUCTS, ABS_MAX, TO_FLOAT8, "autoparallel::float8_scale"}
WITHOUT_ORACLE |= {"higher_order::flex_attention", "higher_order::flex_attention_backward"}


def check_call(op, args, kwargs, meshes):
    node, operands, results = sample_node(op, args, kwargs)
    if builder_of(node) is None or op._schema.is_mutable:
        return
    rule = rule_of(node)
    assert not rule.fallback, node
    if node.kind == ATTENTION:
        results[1] = None
    elif node.kind == ATTENTION_BACKWARD:
        node.leader = sample_node(torch.ops.autoparallel.attention.default, (*args[1:5], *args[7:10]), {})[0]
    elif "empty" in node.kind or (ops.has_tag(op, "nondeterministic_seeded") and "attention" not in node.kind):
        results = [result.to("meta") for result in results]
    check_rule(node, rule, operands, results, meshes)


@pytest.mark.parametrize(
    "meshes", [[(2,), (3,)], pytest.param(MESHES, marks=pytest.mark.sweep)], ids=["one_axis", "all"]
)
@pytest.mark.parametrize("name", CASES)
def test_every_split_gives_the_whole_result(name, meshes):
    for call in calls_of(name):
        with cuda_kernels(any_dtype=True) if name == "attention_kernels" else torch.no_grad():
            check_call(*call, meshes)


@pytest.mark.parametrize("name", CASES)
def test_linearity_ranges_and_averages_are_as_stated(name):
    for op, args, kwargs in calls_of(name):
        with cuda_kernels(any_dtype=True) if name == "attention_kernels" else torch.no_grad():
            node, operands, results = sample_node(op, args, kwargs)
            if op._schema.is_mutable or not node.values:
                continue
            claims.check_ranges(node, operands)
            if "attention" in node.kind or not ops.has_tag(op, "nondeterministic_seeded"):
                claims.check_linearity(node, operands, linearity.linear_groups(node))
                claims.check_smaller_calls(node, rule_of(node), operands, results)


def test_every_op_with_a_stated_linearity_or_range_has_a_case():
    reached = {ops.operator_name(op) for name in CASES for op, *_ in calls_of(name)}
    stated = {*linearity.GROUPS, *ranges.TRANSFERS, *ranges.KEEPS_FINITE}
    assert not {name for name in stated - WITHOUT_ORACLE - reached if can_run(name)}


def test_wrong_claims_are_rejected(monkeypatch):
    torch.manual_seed(0)
    node, operands, _ = sample_node(aten.addcmul.default, list(torch.randn(3, 4)), {})
    with pytest.raises(ValueError, match="is not linear"):
        claims.check_linearity(node, operands, [(0, 1, 2)])
    node, operands, results = sample_node(aten.mean.dim, [torch.randn(4, 4), [0]], {})
    with pytest.raises(ValueError, match="is wrong when a mesh"):
        claims.check_smaller_calls(node, replace(rule_of(node), averaged=frozenset()), operands, results)
    monkeypatch.setattr(ranges, "KEEPS_FINITE", {"aten::acos"})
    with pytest.raises(ValueError, match="outside"):
        claims.check_ranges(*sample_node(aten.acos.default, [torch.rand(4)], {})[:2])


@pytest.mark.quick
@pytest.mark.parametrize("additive", [False, True])
def test_attention_takes_a_mask_with_any_strides(additive):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    mask = (torch.randn(2, 1, 5, 5) if additive else torch.ones(2, 1, 5, 5, dtype=torch.bool).triu()).mT
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.contiguous())
    torch.testing.assert_close(kernels.attention(q, k, v, mask, 0.0, False, None)[0], expected)


def can_run(name):
    """Whether this torch has the op for the CPU."""
    namespace, _, short = name.partition("::")
    return has_kernel(short) if short == "_grouped_mm" else hasattr(getattr(torch.ops, namespace), short)


def test_every_registered_op_has_a_case():
    reached = {ops.operator_name(op) for name in CASES for op, *_ in calls_of(name)}
    own = {name for name, spec in SPECS.items() if spec.rule and spec.rule.__module__ != custom.__name__}
    assert not {name for name in own - WITHOUT_ORACLE - reached if can_run(name)}


def test_a_right_rule_is_accepted_on_operands_of_very_different_sizes():
    torch.manual_seed(0)
    node, operands, results = sample_node(aten.mm.default, [torch.randn(4, 4) * 1e-6, torch.randn(4, 4) * 1e6], {})
    assert check_rule(node, rule_of(node), operands, results) > 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("op", "shapes", "extra", "notation", "options"),
    [
        (aten.mm.default, [(4, 4), (4, 4)], [], "i k, j k -> i j", {}),
        (aten.addmm.default, [(4,), (4, 4), (4, 4)], [], "j, i k, k j -> i j", {}),
        (aten.cumsum.default, [(4, 4)], [1], "i j -> i j", {}),
        (aten.amax.default, [(4, 4)], [[1]], "i j -> i", {}),
        (aten.t.default, [(4, 4)], [], "i j -> i j", {}),
        (aten.relu.default, [(4, 4)], [], "i j -> i j", {"linear": [(0,)]}),
        (aten.add.Tensor, [(4, 4)], [3], "i j -> i j", {"linear": [(0,)]}),
        (aten.mul.Tensor, [(4,), (4,)], [], "i, i -> i", {"linear": [(0, 1)]}),
        (aten.repeat.default, [(4,)], [[2]], "i -> (i r)", {}),
    ],
)
def test_a_wrong_rule_is_rejected(op, shapes, extra, notation, options):
    torch.manual_seed(0)
    node, operands, results = sample_node(op, [*map(torch.randn, shapes), *extra], {})
    with pytest.raises(ValueError, match="is wrong when a mesh of shape"):
        check_rule(node, from_notation(node, notation, **options), operands, results)
