import itertools
import os

import pytest
import torch

from tests.ranks import Ranks

_PRIORITIES = itertools.count(1000)  # torch cannot order two that are equal


def _quiet(mesh):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", CI="1")
    # On CPU ranks, the oldest stock Trainer loads its optimizer to "cpu:0", which torch does not know.
    torch.serialization.register_package(next(_PRIORITIES), lambda _: None, lambda x, to: x if to == "cpu:0" else None)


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
