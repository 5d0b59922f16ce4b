"""Random programs with branches and loops on values train as under DDP."""

import functools
from collections import Counter

import pytest

from tests.in_place import programs
from tests.in_place.tools import check_as_ddp, loss_of, planned_calls

MESHES = [(2,), (2,), (3,), (2,), (2, 2)]


def _tame_loss(output):
    """A plain square would drive some programs to NaN within three steps, under DDP too."""
    return loss_of(output).log1p()


def _train(mesh, seed):
    recompute = "full" if seed % 3 == 2 else "auto"
    model = check_as_ddp(
        mesh, functools.partial(programs.build, seed), programs.batch, loss=_tame_loss, recompute=recompute
    )
    planned = planned_calls(model)
    return "one graph" if "" in planned else "regions" if planned else "Python"


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(1), marks=pytest.mark.quick),
        range(1, 3),
        pytest.param(range(3, 10), marks=pytest.mark.sweep),
        *(pytest.param(range(first, first + 70), marks=pytest.mark.sweep) for first in range(10, 500, 70)),
    ],
    ids=str,
)
def test_each_equals_ddp(ranks, seeds, capsys):
    counts = Counter(ranks.run(_train, MESHES[seed % len(MESHES)], seed, timeout=300)[0] for seed in seeds)
    with capsys.disabled():
        print(f"\n{len(seeds)} programs that branch on values equal DDP: {dict(counts)}")
    assert counts["regions"] + counts["Python"]
