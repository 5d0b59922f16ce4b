import gc
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.gpu.fake_cuda import start
from tests.ranks import Ranks, forking_context


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all of torch


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def cuda_ranks():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pool = Ranks("cuda")
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def fake_cuda(tmp_path_factory):
    """`fake_cuda(function, *args)` runs in a process that can index fake CUDA tensors."""
    folder = tmp_path_factory.mktemp("guard")
    with ProcessPoolExecutor(1, forking_context(), start, (folder,)) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
