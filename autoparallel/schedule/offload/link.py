"""Copy tensors between a device and pinned memory on its host, on streams that run beside compute."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Copying:
    """Copies that have been started. It holds their sources and targets, so that no other tensor gets their memory."""

    def __init__(self, link: Link, event: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._link, self._event, self._pairs = link, event, pairs

    def wait(self) -> None:
        """Make the kernels that are issued from now on run after the copies. The host does not wait."""
        if self._event is not None:
            self._link.streams.current_stream(self._link.device).wait_event(self._event)
        self._event, self._pairs = None, ()

    def __del__(self) -> None:
        self.wait()  # an error may have ended the step early


class Link:
    """The link between a device and its host, with a stream for each direction.

    `streams` is the device's module, such as `torch.cuda`. It is None for a CPU, whose copies finish at once.
    """

    def __init__(self, device: torch.device, streams: Any) -> None:
        self.device, self.streams = device, streams
        self._by_direction = {outward: streams.Stream(device) for outward in (False, True)} if streams else {}
        self._pinned: weakref.WeakKeyDictionary[Any, Tensor | None] = weakref.WeakKeyDictionary()

    def start(self, pairs: Sequence[tuple[Tensor, Tensor]], outward: bool) -> Copying:
        """Start to copy each (target, source) pair, once the kernels that have been issued so far have run."""
        if not self.streams:
            for target, source in pairs:
                target.copy_(source)
            return Copying(self, None, pairs)
        stream = self._by_direction[outward]
        stream.wait_stream(self.streams.current_stream(self.device))
        with self.streams.stream(stream):
            for target, source in pairs:
                self._direct(target).copy_(self._direct(source), non_blocking=True)
        return Copying(self, stream.record_event(), pairs)

    def on_host(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Return an empty vector in the host's memory."""
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=self.device.type != "cpu")

    def mapped(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an empty tensor of the device whose memory is the host's.

        Any kernel can use it, at the link's rate. So checkpoints, `generate` and the user's own code need not know that
        a weight or a state is offloaded.
        """
        pinned = self.on_host(max(torch.Size(shape).numel(), 1) * dtype.itemsize, torch.uint8)
        alias = pinned if pinned.device == self.device else self._on_device(pinned)
        self._pinned[alias.untyped_storage()] = None if alias is pinned else pinned
        return alias.view(dtype)[: torch.Size(shape).numel()].view(tuple(shape))

    def _on_device(self, pinned: Tensor) -> Tensor:
        """Return a tensor of the device that has the memory of these pinned bytes."""
        memory = _DeviceMemory(pinned)
        alias = torch.as_tensor(memory, device=self.device)
        if alias.data_ptr() != pinned.data_ptr():  # torch copies memory that was pinned under another device
            raise RuntimeError(
                f"{self.device} cannot use the host's pinned memory in place, so nothing can be offloaded. Call "
                'torch.cuda.set_device before anything is pinned, or pass offload="none".'
            )
        # The host's allocator knows of copies, but not of kernels that may still use the memory when it is freed.
        weakref.finalize(memory, self.streams.synchronize, self.device).atexit = False
        return alias

    def move(self, tensor: Tensor, outward: bool) -> None:
        """Exchange a tensor's memory for the host's, or for the device's, unless it has that already."""
        if outward != self.is_mapped(tensor) and tensor.is_contiguous():
            with torch.inference_mode(False):
                memory = self.mapped(tensor.shape, tensor.dtype) if outward else torch.empty_like(tensor.data)
                self.start([(memory, tensor.data)], outward).wait()
                tensor.data = memory

    @property
    def mapped_nbytes(self) -> int:
        return sum(pinned_nbytes(storage.nbytes()) for storage in self._pinned)

    @property
    def has_mapped(self) -> bool:
        return bool(self._pinned)

    def is_mapped(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def _direct(self, tensor: Tensor) -> Tensor:
        """Return a mapped tensor as one of the host, so that a copy engine moves it and no kernel does."""
        if (pinned := self._pinned.get(tensor.untyped_storage())) is None:
            return tensor
        return pinned.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _DeviceMemory:
    """Pinned bytes, described as CUDA memory. With unified addressing, a GPU reaches them at the host's address."""

    def __init__(self, pinned: Tensor) -> None:
        self._pinned = pinned
        self.__cuda_array_interface__ = {
            "shape": (pinned.numel(),),
            "typestr": "|u1",
            "data": (pinned.data_ptr(), False),
            "version": 2,
        }


@functools.cache
def link_of(device: torch.device) -> Link:
    return Link(device, None if device.type == "cpu" else torch.get_device_module(device))


def pinned_nbytes(nbytes: int) -> int:
    """Return the host's memory that a pinned tensor takes. Torch rounds it up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if nbytes else 0
