"""How long the first compiled step takes by depth: a narrow Llama under Inductor, as rank 0 of a fake group of two."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import print_table
from llama import llama, tokens
from step import SMALL
from torch.distributed.device_mesh import init_device_mesh

from autoparallel import auto_parallel, autoparallel_backend
from compat.distributed.groups import init_fake_group


def first_step_seconds(layers: int) -> float:
    """With an empty cache. Another function is compiled first, to pay for Inductor's own start."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        torch.compile(lambda x: x.sin().sum())(torch.ones(64))
        init_fake_group(2)
        model, ids = llama("8B", "cpu", **SMALL | {"num_hidden_layers": layers}), torch.zeros(8, 128, dtype=torch.long)
        module = auto_parallel(model, init_device_mesh("cpu", (2,)), tokens(16, 128), parameter_memory_budget=(0, 0.5))
        compiled = torch.compile(module, backend=autoparallel_backend())
        began = time.perf_counter()
        compiled(input_ids=ids, labels=ids).loss.backward()
        return time.perf_counter() - began


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seconds = {layers: pool.submit(first_step_seconds, layers).result() for layers in (4, 32)}
    print_table("blocks, first step s, ratio", [(n, f"{s:.0f}", f"{s / seconds[4]:.2f}") for n, s in seconds.items()])


if __name__ == "__main__":
    main()
