"""Stock models equal one process, and none of their main ops runs replicated for want of a rule."""

import re

import pytest

from tests import zoo
from tests.ir.graphs import workload_of
from tests.parity import check_parity
from tests.paths import ROOT

TABLE = ROOT / "docs" / "models.md"
IN_CI = {"gpt2": (2, 2), "mixtral": (2, 2), "bert": (3,), "resnet": (2, 2)}


def fallbacks(name):
    return set(workload_of(*zoo.build(name)).analysis.fallbacks())


def documented_fallbacks(name):
    (row,) = [line for line in TABLE.read_text(encoding="utf-8").splitlines() if line.startswith(f"| `{name}` ")]
    return set(re.findall(r"`(\w+::\w+)`", row))


@pytest.mark.parametrize("name", IN_CI)
def test_a_few_models_equal_one_process(ranks, name):
    ranks.run(check_parity, IN_CI[name], zoo.build, name, seeds=(3,), optimal=False)


@pytest.mark.sweep
@pytest.mark.parametrize("mesh", [(2, 2), (3,)], ids=["2x2", "3"])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_model_equals_one_process(ranks, name, mesh, record_property):
    record_property("error", max(ranks.run(check_parity, mesh, zoo.build, name)))


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.sweep) for name in zoo.MODELS]
)
def test_no_op_falls_back_but_those_in_the_docs(name):
    assert fallbacks(name) == documented_fallbacks(name)
