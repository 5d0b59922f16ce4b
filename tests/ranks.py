"""Real ranks that many tests share."""

import faulthandler
import functools
import gc
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

WORLD = 4
HASH_SEEDS = (1, 4)  # they order transformers' layer types differently, and alternate along both axes of (2, 2)
_PRELOADED = ["tests", "autoparallel.api", "torch._dynamo", "transformers.models.llama.modeling_llama", "tests.parity"]
_MESHES = {}


def _serve(rank, store, pipe, device_type, world, like_torchrun):
    if sys.platform == "linux":  # with fewer cores than ranks, gloo's thread spins if it may preempt the rank it serves
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import torch
    import torch.distributed as dist

    from autoparallel.torchrun import take_gpu

    gc.freeze()  # or every collection walks all of torch
    torch.set_num_threads(1)
    if device_type == "cuda":
        take_gpu(rank, world)
        torch.backends.cudnn.allow_tf32 = False
    _MESHES["device_type"] = device_type
    if like_torchrun:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world)
    while True:
        try:
            function, shape, args, kwargs, timeout = pipe.recv()
            faulthandler.dump_traceback_later(timeout * 0.95)  # to show where a rank hangs
            if shape not in _MESHES:
                _MESHES[shape] = _make_mesh(device_type, shape)
            mesh = _MESHES[shape]
            pipe.send((True, None if mesh.get_coordinate() is None else function(mesh, *args, **kwargs)))
        except EOFError:
            os._exit(0)
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


def _make_mesh(device_type, shape):
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    ranks = torch.arange(torch.Size(shape).numel()).view(shape)
    return DeviceMesh(device_type, ranks, mesh_dim_names=("dp", "tp", "ep")[: len(shape)])


def forking_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


@functools.cache
def _fork_servers():
    """A forked process has its server's hash seed. Each server imports torch, so there are only two."""
    servers = [forkserver.ForkServer() for _ in HASH_SEEDS]
    for server, seed in zip(servers, HASH_SEEDS, strict=True):
        server.set_forkserver_preload(_PRELOADED)
        with mock.patch.dict(os.environ, PYTHONHASHSEED=str(seed)):
            server.ensure_running()
    return servers


class Ranks:
    """Processes with a process group. They start on first use, and again after a failure.

    Neighbouring ranks have different hash seeds, as under `torchrun`.
    """

    def __init__(self, device_type="cpu", world=WORLD, like_torchrun=False):
        self.device_type, self.world, self.like_torchrun = device_type, world, like_torchrun
        self.workers = []

    def _start(self):
        context = forking_context()
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            args = (rank, f"{self.folder.name}/store", theirs, self.device_type, self.world, self.like_torchrun)
            process = context.Process(target=_serve, args=args)
            server = _fork_servers()[rank.bit_count() % 2]
            with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
                process.start()
            theirs.close()
            self.workers.append((process, ours))

    def run(self, function, mesh_shape, *args, timeout=600, **kwargs):
        """`function(mesh, *args, **kwargs)` on each rank of a mesh of at most four. Returns their results."""
        if not self.workers:
            self._start()
        pipes = [pipe for _, pipe in self.workers]
        results, deadline = {}, time.monotonic() + timeout
        try:
            for pipe in pipes:
                pipe.send((function, tuple(mesh_shape), args, kwargs, timeout))
            while len(results) < self.world:
                ready = wait([pipe for pipe in pipes if pipe not in results], deadline - time.monotonic())
                assert ready, f"the ranks hung for {timeout} s"
                for pipe in ready:
                    passed, results[pipe] = pipe.recv()
                    assert passed, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes][: math.prod(mesh_shape)]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        if self.workers:
            self.folder.cleanup()
        self.workers = []
