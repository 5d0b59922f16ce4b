"""Functions that a compiler may not look into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree

from compat.compile.boxes import KNOWN, Hollow, register, tensors_of

_library = torch.library.Library("autoparallel", "FRAGMENT")
# These functions read from the device and reseed generators, which a CUDA graph would not repeat.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
_library.define("opaque(str key, Tensor[] tensors) -> Tensor[]", tags=_TAGS)


class Opaque:
    """A pure function that a compiled graph calls without tracing into it.

    `shapes` computes the same results for tensors that hold no data. An instance serves one place in a graph: its
    results have the same sizes in every compiled call.
    """

    def __init__(self, function: Callable[..., Any], shapes: Callable[..., Any]) -> None:
        self._function, self._shapes, self._key = function, shapes, register(self)
        self._promised: list[tuple[torch.Size, tuple[int, ...], dict[str, Any]]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(tensor, FakeTensor | FunctionalTensor) for tensor in (*args, *kwargs.values())):
            return self._function(*args, **kwargs)
        self._arguments = Hollow((args, kwargs))
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        results = torch.ops.autoparallel.opaque(self._key, tensors)
        return self._results.fill(results)

    def promise(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return empty tensors with the sizes and strides of the results. This is the op's fake kernel.

        A compiler may ask again with other strides, and gets the first answer.
        """
        if self._promised is None:
            args, kwargs = self._arguments.fill(tensors)
            results = self._shapes(*args, **kwargs)
            self._results = Hollow(results)
            blanks = map(torch.empty_like, tensors_of(results))
            self._promised = [(x.shape, x.stride(), {"dtype": x.dtype, "device": x.device}) for x in blanks]
        return [torch.empty_strided(shape, stride, **options) for shape, stride, options in self._promised]

    def run_flat(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run the function on real tensors, and return its results as a flat list.

        An operator's results must have the strides that `promise` gave, and share no memory with its arguments. A
        result that breaks this is copied.
        """
        assert self._promised is not None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A CUDA graph is capturing attention, experts or a random op of a parallel module, and would replay "
                'this batch\'s choices for every other. Compile without CUDA graphs: not with mode="reduce-overhead".'
            )
        args, kwargs = self._arguments.fill(tensors)
        results = []
        for result, (shape, stride, _) in zip(tensors_of(self._function(*args, **kwargs)), self._promised, strict=True):
            moved = any(size > 1 and a != b for size, a, b in zip(shape, stride, result.stride(), strict=False))
            shared = any(result.untyped_storage() is tensor.untyped_storage() for tensor in tensors)
            kept = not (moved or shared or result.storage_offset())
            results.append(result if kept else result.new_empty_strided(shape, stride).copy_(result))
        return results


_library.impl("opaque", lambda key, tensors: KNOWN[key].run_flat(tensors), "CompositeExplicitAutograd")
torch.library.register_fake("autoparallel::opaque", lambda key, tensors: KNOWN[key].promise(tensors), lib=_library)
