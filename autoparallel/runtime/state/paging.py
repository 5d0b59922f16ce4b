"""Let code that was written for one device work on whole parameters, of which only a few have memory at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compat.eager.modules import Place
from compat.trees import tensors_in

Tensor = torch.Tensor
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_meta", "requires_grad")
}


@dataclass(eq=False)
class _Page:
    name: str
    whole: Tensor
    places: Sequence[Place]


def release(tensor: Tensor) -> Tensor:
    """Free a tensor's memory. It and its views keep their shapes, and are valid again once it is resized."""
    tensor.untyped_storage().resize_(0)
    return tensor


def check_assigned(name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """Return the tensor if it can take the place of a planned one. With no `dtype`, any dtype will do."""
    if tensor is None or tensor.shape != tuple(shape):
        found = "None" if tensor is None else f"a tensor of shape {tuple(tensor.shape)}"
        raise ValueError(f"init_weights replaces {name}, of shape {tuple(shape)}, by {found}.")
    if dtype not in (None, tensor.dtype):
        raise ValueError(
            f"init_weights makes {name} a {tensor.dtype} tensor, but it was planned as {dtype}. Give it that dtype "
            "before the model is parallelized, or keep its dtype by assigning with copy_."
        )
    return tensor


def _tensors(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value, depth=8) if tensor.layout == torch.strided]


class Pager(TorchFunctionMode):
    """Pages whole parameters in and out of memory as ops use them.

    Before an op reads a released parameter, `fetch(name, whole)` fills it. `store(name, whole)` takes it back.

    The ops are real, so code that branches on values works, and draws the random numbers that it would on one device.
    """

    def __init__(
        self,
        places: Mapping[str, Sequence[Place]],
        fetch: Callable[[str, Tensor], None],
        store: Callable[[str, Tensor], None],
    ) -> None:
        super().__init__()
        self._fetch, self._store = fetch, store
        pages = [_Page(name, found[0][0][found[0][1]].data, found) for name, found in places.items()]
        self._pages = {page.whole.untyped_storage(): page for page in pages}
        self._resident: list[_Page] = []
        self._budget_nbytes = max((page.whole.nbytes for page in pages), default=0)
        self._new_nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(*args, **(kwargs or {}))
        if self._new_nbytes > self._budget_nbytes:
            self._new_nbytes = 0
            self._adopt_assigned(final=False)
        self._load([page for tensor in _tensors((args, kwargs)) if (page := self._page_of(tensor))])
        result = func(*args, **(kwargs or {}))
        self._new_nbytes += sum(tensor.nbytes for tensor in _tensors(result) if not self._page_of(tensor))
        return result

    def finish(self) -> None:
        """Store all that is still in memory. Call it outside the mode."""
        owners: dict[int, str] = {}
        for page in self._pages.values():
            for table, key in page.places:
                if table[key] is not None and owners.setdefault(id(table[key]), page.name) != page.name:
                    raise ValueError(
                        f"init_weights ties {page.name} to {owners[id(table[key])]}, but they were planned as two "
                        "parameters. Tie them before the model is captured."
                    )
        self._adopt_assigned(final=True)
        for page in self._resident:
            self._store(page.name, page.whole)

    def discard(self) -> None:
        """Empty every tensor whose memory was released, since a debugger that printed one would crash."""
        for page in self._pages.values():
            for tensor in (page.whole, *(table.get(key) for table, key in page.places)):
                if tensor is not None and not tensor.untyped_storage().nbytes():
                    tensor.data = tensor.new_empty(0)

    def holds(self, tensor: Tensor) -> bool:
        """Return whether a tensor shares a parameter's memory, which may have been released."""
        return tensor.layout == torch.strided and self._page_of(tensor) is not None

    def _page_of(self, tensor: Tensor) -> _Page | None:
        return self._pages.get(tensor.untyped_storage())

    def _load(self, needed: Sequence[_Page]) -> None:
        missing = [page for page in dict.fromkeys(needed) if page not in self._resident]
        if not missing:
            return
        nbytes = sum(page.whole.nbytes for page in (*self._resident, *missing))
        for page in list(self._resident):
            # NumPy pins the memory that it has seen.
            if nbytes > self._budget_nbytes and page not in needed and page.whole.untyped_storage().resizable():
                self._store(page.name, page.whole)
                self._resident.remove(page)
                nbytes -= release(page.whole).nbytes
        for page in missing:
            page.whole.untyped_storage().resize_(page.whole.nbytes)
            self._fetch(page.name, page.whole)
            self._resident.append(page)

    def _adopt_assigned(self, final: bool) -> None:
        for page in list(self._pages.values()):
            for table, key in page.places:
                tensor = table.get(key)
                if not final and (tensor is None or tensor.dtype != page.whole.dtype):  # it may yet be put right
                    continue
                tensor = check_assigned(page.name, tensor, page.whole.shape, page.whole.dtype)
                if not (self._page_of(tensor) is page and tensor.stride() == page.whole.stride()):
                    self._adopt(page, tensor, final)

    def _adopt(self, page: _Page, tensor: Tensor, final: bool) -> None:
        """Move an assigned tensor into a page. Its own memory is never released: it may be the user's."""
        source = self._page_of(tensor)
        if tensor.is_meta or (source and not final):
            return
        self._load([page, source] if source else [page])  # views of the old value must stay valid
        whole = torch.empty_like(page.whole).copy_(tensor.detach())
        storage, geometry = weakref.ref(tensor.untyped_storage()), (tensor.storage_offset(), tensor.shape)
        stride, empty = tensor.stride(), tensor.new_empty(0)
        if not final:
            tensor.data = whole
            if (shared := storage()) is not None:  # it may yet be written through another name
                tensor.data = empty.set_(shared, *geometry, stride)  # type: ignore[call-overload]
                return
        del self._pages[page.whole.untyped_storage()]
        page.whole, self._pages[whole.untyped_storage()] = whole, page
        for table, key in page.places:
            table[key] = whole if final else tensor
