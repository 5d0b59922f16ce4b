import pytest

from tests.huggingface.jobs import RANKS
from tests.ranks import Ranks


@pytest.fixture(scope="package")
def launched():
    """Ranks of their own, since accelerate keeps its state for the life of a process."""
    pool = Ranks(world=RANKS, like_torchrun=True)
    yield pool
    pool.close()
