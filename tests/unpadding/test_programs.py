"""Random programs train as under DDP, whichever of their padding can be proved not to matter."""

import functools
import operator
from collections import Counter

import pytest

from autoparallel import plan_of
from tests.unpadding import programs
from tests.unpadding.tools import train_beside_ddp


def _train(mesh, seed):
    batch = functools.partial(programs.batch, 1 if seed % 7 == 6 else 4, (12, 4, 16)[seed % 3])
    build, recompute = functools.partial(programs.Program, seed), "full" if seed % 5 == 4 else "auto"
    model, _ = train_beside_ddp(mesh, build, batch, 4, operator.itemgetter("loss"), recompute=recompute, fullgraph=True)
    return "unpadded" if plan_of(model).padding else "padded"


@pytest.mark.parametrize(
    "seeds",
    [range(6), *(pytest.param(range(first, first + 49), marks=pytest.mark.sweep) for first in range(6, 300, 49))],
    ids=str,
)
def test_each_equals_ddp(ranks, seeds, capsys):
    counts = Counter(ranks.run(_train, (2,), seed)[0] for seed in seeds)
    with capsys.disabled():
        print(f"\n{len(seeds)} programs with padding equal DDP: {dict(counts)}")
    assert counts["unpadded"] > len(seeds) / 2
