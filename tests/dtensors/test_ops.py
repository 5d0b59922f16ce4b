"""Ops on a parallel module's tensors give what they give on plain ones, in every layout."""

import copy
import itertools
import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from tests.dtensors.cases import EITHER, READS, WRITES
from tests.dtensors.placing import LAYOUTS, assert_holds, place, values

# Even shards, uneven ones, and empty ones.
SHAPES = [(12, 6), (5, 3), (1, 4)]
ERRORS = (RuntimeError, TypeError, BufferError)
NAMES = {"torch": torch, "nn": nn, "F": nn.functional, "copy": copy, "inf": math.inf, "nan": math.nan}


def _plainly(line, a, b, seed):
    torch.manual_seed(seed)
    names = NAMES | {"a": a, "b": b, "r": None}
    with warnings.catch_warnings(action="ignore"):
        exec(line, names)
    return tree_leaves([names["a"], names["b"], names["r"]])


def _with_gradients(line, a, b, seed):
    """Also differentiate each result. Writes go to copies, since autograd refuses them on leaves."""
    leaves = a.requires_grad_(), b.requires_grad_()
    results, gradients = _plainly(line, *(leaves if line in READS else (a.clone(), b.clone())), seed), []
    for result in results:
        if torch.is_tensor(result) and result.grad_fn:
            whole = result.full_tensor() if isinstance(result, DTensor) else result
            total = (whole * values(whole.shape, 2)).real.sum()
            try:
                gradients += torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
            except RuntimeError:
                gradients += ["refused"] * 2
    return [*results, *gradients]


def _for_inference(line, a, b, seed):
    with torch.inference_mode():
        return _plainly(line, a, b, seed)


def _compare(actual, expected, note):
    assert len(actual) == len(expected), note
    for ours, theirs in zip(actual, expected, strict=True):
        if torch.is_tensor(ours) and torch.is_tensor(theirs):
            assert_holds(ours, theirs, note)
        else:
            is_close = isinstance(theirs, float) and ours == pytest.approx(theirs, 1e-5, 1e-6)
            assert type(ours) is type(theirs) and (is_close or ours == theirs), f"{note}: {ours} is not {theirs}"


def _differences(mesh, run, count):
    """Run each line on `count` of the combinations of a shape and two layouts. Returns what was wrong.

    The ranks' seeds differ. Random ops still give what one process gives with the first rank's.
    """
    layouts, wrong = LAYOUTS[mesh.ndim], []
    pairs = [(first, second) for at, first in enumerate(layouts) for second in (first, layouts[at - 1])]
    combinations = list(itertools.product(SHAPES, pairs))
    for line in READS + WRITES + EITHER:
        for shape, codes in random.Random(f"{line}{mesh.shape}").sample(combinations, count or len(combinations)):
            a, b, note = values(shape), values(shape, 1), f"{line} on {shape} {codes}"
            try:
                expected = run(line, a.clone(), b.clone(), 0)
            except ERRORS:
                assert run is not _plainly, note  # autograd and inference mode refuse some lines
                continue
            try:
                _compare(run(line, place(a, mesh, codes[0]), place(b, mesh, codes[1]), mesh.get_rank()), expected, note)
            except AssertionError as error:
                wrong.append(str(error))
            except ERRORS as error:
                wrong += [] if line in EITHER else [f"{note}: {error!r}"]
    return wrong


@pytest.mark.parametrize(
    ("shape", "run", "count"),
    [
        pytest.param((2,), _plainly, 3, marks=pytest.mark.quick),
        ((3,), _plainly, 2),
        pytest.param((2, 2), _plainly, 3, marks=pytest.mark.sweep),
        ((2,), _with_gradients, 1),
        ((2,), _for_inference, 1),
        *(
            pytest.param(shape, run, None, marks=pytest.mark.sweep)
            for shape in [(2,), (3,), (2, 2), (1, 2)]
            for run in (_plainly, _with_gradients, _for_inference)
        ),
    ],
)
def test_ops_give_what_they_give_on_plain_tensors(ranks, shape, run, count):
    for wrong in ranks.run(_differences, shape, run, count, timeout=3600):
        assert not wrong, "\n".join(wrong)
