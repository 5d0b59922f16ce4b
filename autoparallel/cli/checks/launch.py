"""Run a function on ranks that are processes of this machine."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import ProcessException, spawn

from autoparallel.plans.report.failures import describe_error
from autoparallel.search.meshes import default_axis_names
from autoparallel.torchrun import take_gpu
from compat import CaptureError

T = TypeVar("T")


def on_local_ranks(
    function: Callable[..., T], shape: tuple[int, ...], args: Sequence[Any], device_type: str = "cpu"
) -> T:
    """Run `function(mesh, *args)` in one process for each rank, and return the first rank's result.

    The first error on any rank stops them all, and is raised here.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            spawn(_rank, (folder, function, shape, args, device_type), math.prod(shape))
        except ProcessException as error:
            if not (folder / "error").exists():
                said = (folder / f"log{error.error_index}").read_text(errors="replace").strip().rpartition("\n")[2]
                raise RuntimeError(f"A rank crashed: {error}. {said}") from None
            raise pickle.loads((folder / "error").read_bytes()) from None
        return pickle.loads((folder / "result").read_bytes())


def _rank(
    rank: int, folder: Path, function: Callable[..., Any], shape: tuple[int, ...], args: Any, device_type: str
) -> None:
    with (folder / f"log{rank}").open("w") as log:  # every rank would repeat what the model and the backend print
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // math.prod(shape)))
        if device_type == "cuda":
            take_gpu(rank, math.prod(shape))
            torch.backends.cudnn.allow_tf32 = False  # it rounds convolutions by more than the checks allow
        backend, store = "nccl" if device_type == "cuda" else "gloo", (folder / "store").as_uri()
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=math.prod(shape))
        result = function(init_device_mesh(device_type, shape, mesh_dim_names=default_axis_names(shape)), *args)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        dist.barrier()
    except Exception as error:
        portable = (CaptureError if isinstance(error, CaptureError) else ValueError)(describe_error(error))
        portable.add_note(f"On rank {rank}: {traceback.format_exc()}")
        draft = folder / f"error{rank}"
        draft.write_bytes(pickle.dumps(portable))
        with contextlib.suppress(FileExistsError):
            (folder / "error").hardlink_to(draft)
        os._exit(1)
    os._exit(0)  # tearing down a process group can abort
