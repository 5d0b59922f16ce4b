import os

import pytest

from tests.ranks import Ranks


def _quiet(mesh):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", CI="1")


@pytest.fixture(scope="package")
def pools():
    """Ranks of their own, since accelerate keeps its state for the life of a process."""
    made = {count: Ranks(world=count, like_torchrun=True) for count in (2, 3)}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture
def launch(pools):
    """`launch(function, *args, ranks=2)` returns each rank's `function(*args)`."""

    def run(function, *args, ranks=2, **kwargs):
        pools[ranks].run(_quiet, (ranks,))
        return pools[ranks].run(_call, (ranks,), function, args, kwargs, timeout=400)

    return run


def _call(mesh, function, args, kwargs):
    return function(*args, **kwargs)
