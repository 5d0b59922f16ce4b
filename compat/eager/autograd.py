"""Access the parts of autograd that have no public API."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from compat.trees import tensors_in

T = TypeVar("T")
TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")  # they note which module runs


class SavedValues:
    """The values that an autograd function keeps for backward, and the tensors that must not change until then.

    A leaf that requires a gradient is never saved with autograd. Under saved-tensor hooks, as in `save_on_cpu` and
    `checkpoint`, autograd would unpack a duplicate of the leaf, and torch removes the leaf's gradient hooks when Python
    frees that duplicate.
    """

    def __init__(self, ctx: Any, values: Sequence[Any], watched: Sequence[Tensor] = ()) -> None:
        self._count = len(values)
        self._others = {at: value for at, value in enumerate(values) if not isinstance(value, Tensor)}
        self._versions = [(tensor, tensor._version) for tensor in watched if _is_trained_leaf(tensor)]
        tensors = (None if at in self._others else value for at, value in enumerate(values))
        ctx.save_for_backward(
            *(each.detach() if each is not None and _is_trained_leaf(each) else each for each in tensors),
            *(tensor for tensor in watched if not _is_trained_leaf(tensor)),
        )

    def unpack(self, ctx: Any) -> list[Any]:
        """Return the values, or raise as autograd does if they were freed or a tensor has changed."""
        for tensor, version in self._versions:
            if tensor._version != version:
                raise RuntimeError(
                    "One of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a parameter or input of shape {list(tensor.shape)}. Call backward before you change it."
                )
        return [self._others.get(at, value) for at, value in enumerate(ctx.saved_tensors[: self._count])]

    def release(self, ctx: Any) -> bool:
        """Drop the references to the values, unless the graph is retained. Return whether they were dropped."""
        retained = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)()
        if retained or not hasattr(ctx, "maybe_clear_saved_tensors"):
            return False
        ctx.maybe_clear_saved_tensors()
        self._others, self._versions = {}, []
        return True


def _is_trained_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


@contextlib.contextmanager
def leaving_checkpoints() -> Iterator[None]:
    """Remove the saved-tensor hooks of each `checkpoint` that an error passes through on its way out of this block.

    Older torches leave them installed for as long as anything refers to the error.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals is vars(torch.utils.checkpoint):
                for generator in filter(inspect.isgenerator, frame.f_locals.values()):
                    if generator.gi_code.co_filename == frame.f_code.co_filename:
                        generator.close()
        raise


def backward_id() -> int:
    """Return a number that tells the running backward from all others, or -1 outside one."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call a function once it has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(function: Any) -> bool:
    """Return whether the running backward reaches a node of the autograd graph."""
    return function is not None and torch._C._will_engine_execute_node(function)


def in_checkpoint() -> bool:
    """Return whether the caller runs inside `torch.utils.checkpoint`, for the first time or again."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(torch.utils.checkpoint):
        frame = frame.f_back
    return frame is not None


def is_to_local(function: Any) -> bool:
    """Return whether a node of the autograd graph is the backward of `DTensor.to_local` or `full_tensor`."""
    return function.name() in ("_ToTorchTensorBackward", "_ToLocalBackward", "ToWholeBackward")


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def gradient_watcher(tensor: Tensor) -> Callable[[], bool]:
    """Return a function that tells, during backward, whether anything needs the gradient of `tensor`."""
    tensor.register_hook(lambda gradient: None).remove()
    hooks, held = tensor._backward_hooks, weakref.ref(tensor)  # the hooks outlive the tensor

    def is_watched() -> bool:
        alive = held()
        is_hooked = any(map(_reads_gradient, (hooks or {}).values()))
        return is_hooked or (alive is not None and (alive.retains_grad or _is_asked_for(alive)))

    return is_watched


def _reads_gradient(hook: Any) -> bool:
    """Return whether a hook may read the gradient that it is given.

    A hook that only notes that backward has begun, as Fabric's does, never names its argument.
    """
    function = hook.func if type(hook) is functools.partial else hook
    if type(function) is not types.FunctionType or hasattr(function, "__wrapped__"):
        return True
    if function.__module__ == torch.autograd.graph.__name__:  # `register_multi_grad_hook` only passes it on
        return getattr(inspect.getclosurevars(function).nonlocals.get("fn"), "__module__", None) not in TRACKERS
    name = next(iter(inspect.signature(hook).parameters), None)
    named = (each.argval if type(each.argval) is tuple else (each.argval,) for each in dis.get_instructions(function))
    return any(name in names or "locals" in names for names in named)


def _is_asked_for(tensor: Tensor) -> bool:
    """Return whether a running `torch.autograd.grad` has `tensor` among its inputs.

    The engine does not say, and on a GPU its caller is in another thread, so this searches every thread's stack.
    """
    # A local variable that held this very frame would be a cycle, and keep the tensor alive.
    return any(
        each is tensor
        for frame in sys._current_frames().values()
        for caller, _ in traceback.walk_stack(frame)
        if caller.f_code is torch.autograd.grad.__code__
        for each in tensors_in(caller.f_locals["inputs"])
    )


class AttributesAndHooks:
    """A parameter's attributes and hooks, which torch loses when it swaps the tensor inside."""

    def __init__(self, tensor: Tensor) -> None:
        self.attributes = {name: value for name, value in vars(tensor).items() if name != "_is_param"}
        self.hooks: Any = tensor._backward_hooks
        self.later_hooks: Any = tensor._post_accumulate_grad_hooks

    def put_on(self, tensor: Tensor) -> None:
        vars(tensor).update(self.attributes)
        if self.hooks is not None:
            tensor._backward_hooks = self.hooks
        if self.later_hooks is not None:
            tensor._post_accumulate_grad_hooks = self.later_hooks


def accumulating_leaves(ctx: Any, names: Sequence[T]) -> dict[T, Tensor]:
    """Return, by name, the function's inputs whose gradient this backward only adds to `.grad`, with no hook."""
    found = {}
    for name, (node, _) in zip(names, ctx.next_functions, strict=True):
        leaf = getattr(node, "variable", None)
        if leaf is not None and not (leaf._backward_hooks or leaf._post_accumulate_grad_hooks):
            with contextlib.suppress(RuntimeError):  # under `torch.autograd.grad`
                if torch._C._will_engine_execute_node(node):
                    found[name] = leaf
    return found
