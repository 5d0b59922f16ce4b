"""A stand-in for CUDA's streams on the CPU, whose copies finish as late as they may, and random plans that offload."""

import contextlib
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from autoparallel import driver
from autoparallel.schedule.offload import link


def _spoil(tensor):
    tensor.fill_(float("nan") if tensor.is_floating_point() else 1)


class _Memory:
    """A tensor's place. Like a pointer, it does not keep the memory alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self._storage()
        assert storage is not None, "memory was freed while it was being copied"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._geometry)


class _Stream(TorchFunctionMode):
    """A copy spoils its target at once, and reads its source only when compute waits for it."""

    def __init__(self):
        super().__init__()
        self.queue, self.done, self.nbytes, self.follows_compute = [], 0, 0, False

    def wait_stream(self, other):
        self.follows_compute = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return function(*args, **kwargs or {})
        target, source = args
        assert self.follows_compute, "the copy may run before the kernels that make its source, or last use its target"
        assert kwargs == {"non_blocking": True}
        _spoil(target)
        self.queue.append((_Memory(target), _Memory(source)))
        self.nbytes += target.nbytes
        return target

    def record_event(self):
        self.follows_compute = False
        return self, len(self.queue)


class LateStreams:
    """What `Link` uses of `torch.cuda`. It is its own compute stream."""

    def __init__(self):
        self.streams = []

    def Stream(self, device):
        self.streams.append(_Stream())
        return self.streams[-1]

    def stream(self, stream):
        return stream

    def current_stream(self, device):
        return self

    def wait_event(self, event):
        stream, count = event
        for target, source in stream.queue[stream.done : count]:
            target.tensor().copy_(source.tensor())
        stream.done = max(stream.done, count)

    @property
    def nbytes(self):
        """The bytes that have been copied to the device, and from it."""
        return [stream.nbytes for stream in self.streams]


@contextlib.contextmanager
def late_link(device_type="cpu"):
    """On a GPU, it is the real link."""
    if device_type != "cpu":
        yield link.link_of(torch.device(device_type, torch.cuda.current_device()))
        return
    own = link.Link(torch.device("cpu"), LateStreams())
    with mock.patch.object(link, "link_of", lambda device: own):
        yield own
    assert all(stream.done == len(stream.queue) for stream in own.streams.streams), "a copy was never waited for"


@contextlib.contextmanager
def offloading_at_random(seed=0, shares=(0.3, 0.7, 1.0)):
    """Every plan that is searched or drawn offloads a random set of its nodes, whether or not that makes sense."""
    write, rng = driver.write_plan, np.random.default_rng(seed)

    def written(planner, priced, *args):
        nodes = priced.placed.graph.nodes
        drawn = rng.random(len(nodes)) < rng.choice(shares)
        placed = replace(priced.placed, offloaded={node for node, is_away in zip(nodes, drawn, strict=True) if is_away})
        return write(planner, replace(priced, placed=placed, simulation=planner.simulate(placed)), *args)

    with mock.patch.object(driver, "write_plan", written):
        yield
