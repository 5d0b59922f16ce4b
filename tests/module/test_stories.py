"""Seeded stories give equal numbers or a clear error, and under 5% end in an error."""

import pytest

from tests.module.stories import check_stories


def errors_of(ranks, mesh, seeds):
    first, *others = ranks.run(check_stories, mesh, seeds, timeout=7200)
    assert all(len(errors) == len(first) for errors in others)
    return first


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(2), marks=pytest.mark.quick), range(2, 5), pytest.param(range(5, 12), marks=pytest.mark.sweep)],
    ids=str,
)
def test_a_share_of_the_stories(ranks, seeds):
    assert errors_of(ranks, (2,), seeds) == []


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("mesh", "seeds"), [((2,), range(300)), ((2, 2), range(300, 330)), ((1,), range(330, 1000))], ids=str
)
def test_a_thousand_stories(ranks, mesh, seeds):
    errors = errors_of(ranks, mesh, seeds)
    print(*errors, sep="\n")
    assert len(errors) < 0.05 * len(seeds)
