"""The DTensor subclass, and its conversions to and from plain tensors that do not go through op dispatch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake as is_traced
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from compat.dtensor.collectives import agreed, moved, moved_copy
from compat.dtensor.layouts import Layout, has_own_losses, is_supported, layout_of, layout_under
from compat.dtensor.mirrors import Mirror, note_writes
from compat.dtensor.on_stage import OnStage
from compat.eager.read_only import ReadOnly
from compat.eager.subclasses import insist_on_dispatch, with_math_bits

MIXED = (
    "Got mixed torch.Tensor and DTensor, and the plain tensor differs between the ranks. It must hold the same whole "
    "value on each. If it is this rank's part, wrap it with DTensor.from_local."
)
_UNEQUAL_GRADIENTS = (
    "A DTensor was used as a whole plain tensor, and the ranks' losses give it different gradients. Use it inside the "
    "model, or say how they add up, as in full_tensor(grad_placements=[Partial('avg')] * mesh.ndim)."
)
_ONLY_A_COPY = (
    "This local tensor is a copy, because its view crosses the shards of a DTensor. It cannot be changed in place, or "
    "read after that DTensor has changed. Use the view itself."
)
_VIEW_ATTRIBUTES = ("_mirror", "_view")
_new_wrapper: Any = Tensor._make_wrapper_subclass
_tensor_data: Any = Tensor.data


class _EqualToDTensor(torch._C._TensorMeta):
    """A metaclass whose classes compare equal to `DTensor`.

    Torch compares types with `==` to choose `foreach` kernels, and in `CommDebugMode` and its memory trackers.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is DTensor

    __hash__ = type.__hash__


class ExactDTensor(DTensor, metaclass=_EqualToDTensor):
    """A DTensor whose ops give the result of the whole tensor, or raise. Their results are ExactDTensors too.

    Files that `torch.save` wrote name this class, so it must keep its name and its module.
    """

    def __init_subclass__(cls) -> None:
        insist_on_dispatch(cls)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with with_math_bits():
            return _dispatch.handler_of(func)(func, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _tensor_data.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """Take `new`'s values and keep the placements. The two share memory if they are laid out alike."""
        ours, new = layout_of(self), new.detach()
        if isinstance(new, DTensor):
            new = supported(new, ours)
            local, theirs = new._local_tensor, layout_of(new)
        else:
            local, theirs = agreed(new, ours.mesh, MIXED), ours.replicated(new.shape)
        layout = theirs.with_splits(*ours.arrangement) if new.ndim == self.ndim and not ours.is_pending else theirs
        is_shared = isinstance(new, DTensor) and not isinstance(new, GatheredView) and new.is_contiguous()
        if not (is_shared and layout.arrangement == theirs.arrangement):
            local = moved_copy(local, theirs, layout)
        become(self, wrap(local, layout))

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if torch.is_grad_enabled() and self.requires_grad:
            return _ToLocal.apply(self, grad_placements)
        return self._handed_out()

    def _handed_out(self) -> Tensor:
        return self._local_tensor.detach()

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        return ToWhole.apply(self, grad_placements)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **kwargs: Any) -> DTensor:
        if any(isinstance(each, OnStage) for each in (*self.placements, *(placements or ()))):
            return _between_stages(self, device_mesh, placements, kwargs)
        result = _AsStock.apply(self.resolve_conj().resolve_neg()).redistribute(device_mesh, placements, **kwargs)
        if isinstance(self, GatheredView) and result.placements == self.placements and result.dtype == self.dtype:
            return self
        return _AsExact.apply(result) if all(map(is_supported, result.placements)) else result

    def tolist(self) -> Any:
        return whole_of(self).tolist()

    # `torch.tensor([norm, ...])` calls these with dispatch to subclasses switched off.
    def __float__(self) -> float:
        return float(whole_of(self))

    def __int__(self) -> int:
        return int(whole_of(self))

    def __index__(self) -> int:
        return whole_of(self).__index__()

    def numpy(self, *, force: bool = False) -> Any:
        if not layout_of(self).is_replicated:
            raise RuntimeError("A numpy array cannot share a sharded tensor's memory. Call full_tensor() first.")
        return self.to_local().numpy(force=force)

    def _refuse_memory_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A DTensor has no memory of its own to hand out. Use full_tensor() or to_local().")

    __dlpack__ = apply_ = map_ = map2_ = _refuse_memory_access  # they would crash the process

    def __format__(self, format_spec: str) -> str:
        return repr(self).__format__(format_spec) if self.ndim or self.is_meta else format(self.item(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # it raises
        other = memo[id(self)] = self._copied(memo)
        attributes = {name: value for name, value in vars(self).items() if name not in _VIEW_ATTRIBUTES}
        vars(other).update(copy.deepcopy(attributes, memo))
        other.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return other

    def _copied(self, memo: dict[int, Any]) -> ExactDTensor:
        return wrap_view(copy.deepcopy(self._local_tensor, memo), layout_of(self), self, None)

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        if layout_of(self).is_pending:
            raise ValueError(f"{fqn} is a pending sum, which a checkpoint cannot hold. Save its clone().")
        return _at_home(self).__create_write_items__(fqn, _at_home(object)) if layout_of(self).is_here else []

    def __create_chunk_list__(self) -> Any:
        return _at_home(self).__create_chunk_list__() if layout_of(self).is_here else []

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> DTensor:  # type: ignore[override]
        stock = DTensor.__tensor_unflatten__(*args)
        return of_class(ExactDTensor, stock._local_tensor, stock._spec).requires_grad_(stock.requires_grad)


class GatheredView(ExactDTensor):
    """A view that crosses shards, such as `p[:4]` of a tensor that is split by rows. Every rank holds all of it."""

    _mirror: Mirror
    _view: Tensor  # a view of the mirror's whole tensor

    @property  # type: ignore[override]
    def _local_tensor(self) -> Tensor:
        self._mirror.refresh()
        return self._view

    @_local_tensor.setter
    def _local_tensor(self, view: Tensor) -> None:
        self._view = view

    def _handed_out(self) -> Tensor:
        return ReadOnly(self._local_tensor, _ONLY_A_COPY, self._mirror.is_outdated)

    def _copied(self, memo: dict[int, Any]) -> ExactDTensor:
        return wrap(self._local_tensor.clone(), layout_of(self))

    @property
    def __tensor_flatten__(self) -> Any:  # type: ignore[override]
        """Torch's flattening method, hidden from `torch.compile` unless the view is being traced.

        Compiled graphs do not know about mirrors, so the code that uses the view then runs uncompiled.
        """
        if not is_traced(self._view):
            raise AttributeError("A view that crosses the shards of a DTensor cannot be an input of a graph.")
        return super().__tensor_flatten__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copied({}).requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _at_home(tensor: DTensor) -> DTensor:
    """Return the tensor as the stage that holds it sees it, in torch's own class and placements."""
    return of_class(DTensor, tensor._local_tensor, layout_of(tensor).at_home.spec(tensor.dtype, tensor.stride()))


def _between_stages(tensor: ExactDTensor, mesh: Any, placements: Any, options: dict[str, Any]) -> DTensor:
    """Run a `redistribute` from or to an `OnStage`. Torch does the part of it that has none."""
    source = layout_of(tensor)
    if placements is None:
        raise RuntimeError("placements is needed for redistribute!")
    if tuple(placements) == source.placements and mesh in (None, source.mesh) and not options.get("forward_dtype"):
        return tensor
    stock = [Replicate() if isinstance(each, OnStage) else each for each in placements]
    result = _Moved.apply(tensor, source.at_home).redistribute(mesh, stock, **options)
    if stock == list(placements):
        return result
    return _Moved.apply(result, layout_under(source.mesh, source.shape, placements))


def of_class(cls: type[DTensor], local: Tensor, spec: Any, offset: Any = 0) -> Any:
    shape, stride, _ = spec.tensor_meta
    tensor = _new_wrapper(cls, shape, stride, offset, dtype=local.dtype, device=local.device)
    tensor._spec, tensor._local_tensor = spec, local
    return tensor


def wrap(local: Tensor, layout: Layout) -> ExactDTensor:
    """Return the contiguous tensor of which `local` is this rank's part, outside autograd."""
    return of_class(ExactDTensor, local.contiguous(), layout.spec(local.dtype))


def wrap_view(local: Tensor, layout: Layout, geometry: Tensor, mirror: Mirror | None) -> ExactDTensor:
    """Return a tensor that has the strides and the storage offset of `geometry`, and `local`'s own memory."""
    spec = layout.spec(local.dtype, geometry.stride())
    tensor = of_class(GatheredView if mirror else ExactDTensor, local, spec, geometry.storage_offset())
    if mirror:
        tensor._mirror = mirror
    return _with_bits_of(local, tensor)


def _with_bits_of(local: Tensor, tensor: ExactDTensor) -> ExactDTensor:
    """Mark `tensor` as a lazy conjugate or negation if `local` is one, so that torch resolves it where it must."""
    torch._C._set_conj(tensor, local.is_conj())
    torch._C._set_neg(tensor, local.is_neg())
    return tensor


def alias_of(tensor: ExactDTensor) -> ExactDTensor:
    """Return another tensor with the same memory and geometry, outside autograd."""
    if isinstance(tensor, GatheredView):
        return wrap_view(tensor._view, layout_of(tensor), tensor, tensor._mirror)
    local = tensor._local_tensor
    return _with_bits_of(local, of_class(ExactDTensor, local, tensor._spec, tensor.storage_offset()))


def mirror_of(tensor: Tensor) -> Mirror | None:
    return tensor._mirror if isinstance(tensor, GatheredView) else None


def become(tensor: DTensor, other: DTensor) -> None:
    """Give `tensor` the shape, the layout and the memory of `other`."""
    _tensor_data.__set__(tensor, other)
    for name in _VIEW_ATTRIBUTES:
        vars(tensor).pop(name, None)
    tensor.__class__ = type(other)
    vars(tensor).update(vars(other))
    tensor._spec, tensor._local_tensor = other._spec, other._local_tensor


def read_only(tensor: Tensor, complaint: str, is_outdated: Callable[[], bool]) -> Tensor:
    """Return a plain tensor or a DTensor as a `ReadOnly` one, outside autograd."""
    if isinstance(tensor, DTensor):
        return wrap(ReadOnly(tensor._local_tensor, complaint, is_outdated), layout_of(tensor))
    return ReadOnly(tensor.detach(), complaint, is_outdated)


def whole_of(tensor: DTensor) -> Tensor:
    layout = layout_of(tensor)
    return moved(tensor._local_tensor, layout, layout.replicated())


def laid_out(tensor: Tensor, layout: Layout) -> DTensor:
    """Return `tensor` if it has the layout, and otherwise a copy that does. A plain one is the same on all ranks."""
    if tuple(tensor.shape) != layout.shape:
        raise ValueError(f"Expected a tensor of shape {layout.shape}, but got one of shape {tuple(tensor.shape)}.")
    if not (isinstance(tensor, DTensor) and tensor.device_mesh == layout.mesh):
        return wrap(moved_copy(plain(tensor), layout.replicated(), layout), layout)
    if type(tensor) is ExactDTensor and layout_of(tensor) is layout:
        return tensor
    source = layout_of(tensor := supported(tensor, layout))
    local = tensor._local_tensor
    return wrap(local if source.arrangement == layout.arrangement else moved_copy(local, source, layout), layout)


def after_write(tensor: Tensor) -> None:
    """Let everything that views the same tensor see what was written to its local tensor. Every rank calls this."""
    if isinstance(tensor, GatheredView):
        tensor._mirror.write_back()
    elif isinstance(tensor, DTensor):
        note_writes([tensor._local_tensor])


def supported(tensor: DTensor, like: Layout) -> DTensor:
    """Return `tensor` with placements that a `Layout` can describe, replicating it if it has others.

    Raise if it is not on the mesh of `like`.
    """
    if tensor.device_mesh is not like.mesh and tensor.device_mesh != like.mesh:
        raise RuntimeError(f"The DTensors of an op must share a mesh, but got {like.mesh} and {tensor.device_mesh}.")
    if isinstance(tensor, ExactDTensor) or all(map(is_supported, tensor.placements)):
        return tensor
    detached: Any = tensor.detach()
    return detached.redistribute(placements=[Replicate()] * like.mesh.ndim)


def agreed_gradient(layout: Layout, gradient: Tensor) -> DTensor:
    """Return the gradient of a tensor with `layout`, given that of its whole, which every rank must have alike.

    Where each rank has a loss of its own, their gradients are averaged instead.
    """
    if has_own_losses(layout.mesh) and not (isinstance(gradient, DTensor) and layout.shape):
        return _declared_gradient(layout, plain(gradient), [Partial("avg")] * layout.mesh.ndim)
    return FromWhole.apply(plain(gradient), layout, _UNEQUAL_GRADIENTS)


def _declared_gradient(layout: Layout, local: Tensor, placements: Sequence[Placement]) -> DTensor:
    """Return the gradient of a tensor with `layout`, given this rank's part of it under `grad_placements`."""
    for axis, placement in enumerate(placements):
        local = local / layout.mesh.size(axis) if placement == Partial("avg") else local
    sums = [Partial() if placement == Partial("avg") else placement for placement in placements]
    source = layout_under(layout.mesh, layout.shape, sums)
    if len(placements) != layout.mesh.ndim or tuple(local.shape) != source.local_shape:
        raise ValueError(f"A gradient of shape {tuple(local.shape)} does not fit the grad_placements {placements}.")
    return _FromLocal.apply(local, source, layout)


class ToWhole(torch.autograd.Function):
    """Gathers a DTensor into a plain tensor.

    Together with `FromWhole` it can be differentiated any number of times, unlike `full_tensor` in older torch.
    """

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: Sequence[Placement] | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.placements = layout_of(tensor).summed(), placements
        whole = whole_of(tensor)
        return whole.clone() if whole is tensor._local_tensor else whole.contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        if ctx.placements is None:
            return agreed_gradient(ctx.layout, gradient), None
        return _declared_gradient(ctx.layout, gradient, ctx.placements), None


class FromWhole(torch.autograd.Function):
    """Shards a plain tensor. If `complaint` is given, it raises that message when the ranks' tensors differ."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: Layout, complaint: str | None) -> DTensor:
        whole = agreed(whole, layout.mesh, complaint) if complaint else whole
        return wrap(moved_copy(whole, layout.replicated(), layout), layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return plain(gradient), None, None


def plain(tensor: Tensor) -> Tensor:
    """Return a DTensor's full tensor, differentiably, and a plain tensor as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ExactDTensor, placements: Sequence[Placement] | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.placements = layout_of(tensor).summed(), placements
        local = tensor._handed_out()
        return local.view_as(local)  # so that autograd refuses to change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        return _declared_gradient(ctx.layout, gradient, ctx.placements or ctx.layout.placements), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, source: Layout, target: Layout) -> DTensor:
        ctx.placements = source.summed().placements
        return wrap(local.detach() if source.equals(target) else moved_copy(local, source, target), target)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return gradient.redistribute(placements=ctx.placements).to_local(), None, None


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, target: Layout) -> DTensor:
        ctx.layout = layout_of(tensor).summed()
        return wrap(moved_copy(tensor._local_tensor, layout_of(tensor), target), target)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        return _Moved.apply(supported(gradient, ctx.layout), ctx.layout), None


class _AsStock(torch.autograd.Function):
    """Converts a tensor to torch's own `DTensor` class, with the same local tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> DTensor:
        return of_class(DTensor, tensor._local_tensor, copy.copy(tensor._spec), tensor.storage_offset())

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> DTensor:
        return _AsExact.apply(gradient)


class _AsExact(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> DTensor:
        local = tensor._local_tensor
        local = local.wait() if hasattr(local, "wait") else local
        return wrap_view(local, layout_of(tensor), tensor, None)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> DTensor:
        return _AsStock.apply(gradient)


insist_on_dispatch(ExactDTensor)
torch.serialization.add_safe_globals([ExactDTensor])

from compat.dtensor import dispatch as _dispatch  # noqa: E402  (its handlers make tensors of these classes)
