"""The torch function mode that sees each call the model makes while it is traced."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode

from compat.capture.front import checkpointing as checkpoints
from compat.capture.front.checks import Checks
from compat.capture.front.closures import call_higher_order
from compat.capture.front.constants import Constants, require_dense
from compat.capture.front.portable import REPLACEMENTS
from compat.capture.front.recomputation import SecondUpdates
from compat.capture.sizes import SYMBOLIC
from compat.capture.tracer.annotate import Annotator, Origin
from compat.capture.tracer.gradients import tied_to
from compat.eager import autocast
from compat.errors import UnsupportedError
from compat.python.code import is_user_file, is_users, package_of_frame
from compat.python.follower import Follower
from compat.python.profiling import paused
from compat.python.randomness import refuse_generator
from compat.trees import StandIn, tensors_in

_CPU = torch.device("cpu")
_TO_CPU = (Tensor.to, torch.ops.aten.to.device)
_GRAD_MODE_FILES = (torch.autograd.grad_mode.__file__,)
_QUERIES = frozenset(
    [Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, Tensor.is_contiguous, Tensor.is_floating_point]
    + [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")]
)
_IN_PLACE_OPERATORS = ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__ifloordiv__", "__imod__")
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_TRACERS_OWN = {"__get__", "item", *vars(FunctionalTensor)}  # the two tracers see different calls for these
_GRAD = Tensor.grad.__get__  # type: ignore[attr-defined, union-attr]
_OF_MEMORY = {Tensor.is_contiguous: "is_contiguous", Tensor.stride: "stride", _GRAD: "grad"}
_VALUES = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_DETACH = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_LSTM = (torch.lstm, torch.ops.aten.lstm.input)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Interceptor(TorchFunctionMode):
    """Notes each call's place in the model, swaps tensors that are not being traced, and makes calls portable."""

    def __init__(
        self,
        annotator: Annotator,
        constants: Constants,
        redirects: dict[int, Tensor],
        portable: bool,
        follower: Follower,
    ):
        super().__init__()
        self.calls: list[str] = []
        self._follower = follower
        self.module_paths = [""]
        self.custom_backward: str | None = None
        self._annotator, self._constants, self._redirects, self._portable = annotator, constants, redirects, portable
        self._checkpoints = checkpoints.Checkpoints(redirects)
        self.second_updates = SecondUpdates(follower)
        self._root = sys._getframe(1)
        self.checks = Checks(follower, constants, self, self._root, lambda at: annotator.move_to(self._locate(at)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OF_MEMORY and is_users(package_of_frame(sys._getframe(1))):
            self._follower.reader.note_asked(args[0], _OF_MEMORY[func])
        if func is Tensor.data_ptr and package_of_frame(sys._getframe(1)) not in ("torch", "compat"):
            return _Address()
        if func in _QUERIES:
            return func(*args, **(kwargs or {}))
        if isinstance(func, torch._ops.HigherOrderOperator):  # it calls the model's own functions
            return self._handle(func, args, kwargs, sys._getframe(1))
        with paused():
            return self._handle(func, args, kwargs, sys._getframe(1))

    def _handle(self, func: Any, args: Any, kwargs: Any, caller: types.FrameType) -> Any:
        if func == _REQUIRES_GRAD:
            # flex_attention refuses a backward on the CPU for want of a fused kernel, which a trace does not need.
            return caller.f_code.co_name != "_validate_device" and func(*args)
        self._annotator.move_to(place := self._locate(caller))
        if (name := getattr(func, "__name__", "")) not in _TRACERS_OWN:
            self.calls.append(name)
        if func in _VALUES or func in _FROM_DATA:
            for tensor in tensors_in(args if func in _VALUES else [arg for arg in args if not torch.is_tensor(arg)], 5):
                if not self._constants.is_traced(self._redirects.get(id(tensor), tensor)):
                    self._follower.note_values(tensor)
        if kwargs and kwargs.get("generator") is not None:
            if (generator := kwargs["generator"]) is not torch.default_generator:
                raise refuse_generator(self._follower.name_of(generator) or "`generator=`")
            kwargs = kwargs | {"generator": None}
        if func == _GRAD and id(args[0]) in self._follower.reader.originals and is_user_file(caller.f_code.co_filename):
            raise UnsupportedError(
                "forward reads the .grad of a parameter", "Read it in the training loop.", final=True
            )
        if func in _SET_REQUIRES_GRAD:
            self._follower.note_freezing(args[0], [*args[1:], *(kwargs or {}).values(), True][0])
        if func in _DETACH:
            with torch.no_grad():  # what an earlier step left on the module may still have its history
                args = self.swap(args)
        if _writes_to_first(func) and args and isinstance(args[0], Tensor):
            self._constants.refuse_write(self._redirects.get(id(args[0]), args[0]))
        args = self.swap(args)
        kwargs = {name: self.swap(value) for name, value in kwargs.items()} if kwargs else {}
        if place.checkpointed and not self._annotator.replayed:
            call = functools.partial(self._call, func, args, kwargs, caller)
            result = self.second_updates.around(func, call, args, kwargs, caller)
        else:
            result = self._call(func, args, kwargs, caller)
        if isinstance(result, Tensor):
            require_dense(result, "a tensor that forward makes")
        self.checks.note_result(func, args, result)
        self._annotator.after_call()
        return result

    def swap(self, value: Any) -> Any:
        """Return `value` with each tensor replaced by the one that stands for it in the trace."""
        if isinstance(value, Tensor):
            value = self._redirects.get(id(value), value)
            return value if self._constants.is_traced(value) else self._constants.stand_in(value)
        if isinstance(value, StandIn):
            value = value.plain()
        if type(value) in (tuple, list):
            return type(value)([self.swap(item) for item in value])
        return value

    def redirect(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """Return `values` with redirected tensors replaced. Unlike `swap`, this leaves constants as they are.

        It is meant for values that are passed on, not computed with.
        """
        return tuple(self._redirects.get(id(value), value) for value in values)

    def _locate(self, frame: types.FrameType | None) -> Origin:
        source, checkpointed = "", False
        while frame is not None and frame is not self._root:
            filename = frame.f_code.co_filename
            if filename == checkpoints.FILE and checkpoints.runs_region(frame):
                if not checkpointed:
                    self._checkpoints.enter(frame)
                checkpointed = True
            elif not source and is_user_file(filename):
                source = f"{filename}:{frame.f_lineno}"
            frame = frame.f_back
        return self._annotator.replayed or Origin(self.module_paths[-1], source, False, checkpointed)

    def _run_hook(self, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        return tied_to(hook(gradient), [gradient], self._annotator.node_of)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], caller: Any) -> Any:
        if func is torch._C._set_grad_enabled:
            while caller.f_code.co_filename in _GRAD_MODE_FILES:
                caller = caller.f_back
            return func(self._checkpoints.grad_mode(caller, args[0]))
        autocast.follow_flags()
        if isinstance(func, torch._ops.HigherOrderOperator):
            autocast.admit(func)
            return call_higher_order(func, args, kwargs, self.swap)
        if func is Tensor.__bool__ and caller.f_code.co_name == "_detect_is_causal_mask":
            return False  # nn.Transformer reads its mask only for a hint; using the mask itself is always right
        if (result := self.checks.call(func, args, kwargs, caller)) is not NotImplemented:
            return result
        if func in _LSTM:
            return _lstm(func, *args, **kwargs)
        if func == _SET_DATA:
            return _assign_data(*args)
        if func is Tensor.register_hook:
            self.custom_backward = "a tensor hook"
            args = (args[0], functools.partial(self._run_hook, self._follower.tensor_hook(args[1])))
        elif not torch._C._is_fwd_grad_enabled() and caller.f_code.co_filename != checkpoints.FILE:
            # Forward-mode grad is off inside a Function's forward.
            self.custom_backward = "an autograd.Function or a reentrant checkpoint"
        if func is F.interpolate and hasattr(args[0], "from_functional") and _is_static((*args, *kwargs.values())):
            with no_python_dispatcher():  # it would decompose the op into indexing, to keep sizes symbolic
                return func(*args, **kwargs)
        if not self._portable:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        elif func in _TO_CPU and len(args) > 1 and isinstance(args[1], (str, int, torch.device)):
            args = (args[0], _CPU, *args[2:])
        return REPLACEMENTS.get(func, func)(*args, **kwargs)


def _writes_to_first(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _is_static(values: Iterable[Any]) -> bool:
    shapes = (value.shape if isinstance(value, Tensor) else value for value in values)
    sizes = (size for shape in shapes for size in (shape if isinstance(shape, (tuple, list)) else (shape,)))
    return not any(isinstance(size, SYMBOLIC) for size in sizes)


def _lstm(func: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Call the LSTM op, and drop the extra dimension that older torch's decomposition leaves in the final state."""
    output, *state = func(*args, **kwargs)
    return output, *(each.squeeze(1) if each.dim() == 4 else each for each in state)


def _assign_data(target: Tensor, value: Tensor) -> None:
    """Perform `target.data = value` as an in-place copy, because no tracer sees the assignment itself."""
    if (target.shape, target.dtype) != (value.shape, value.dtype):
        raise UnsupportedError(
            "forward assigns a tensor of another shape or dtype to .data",
            "Use a new tensor instead of assigning .data.",
        )
    target.detach().copy_(value.detach())


@functools.cache
def _without_dispatch(function: Any) -> Callable[..., Any]:
    """Return a private copy of a `torch.nn.functional` function that does not dispatch to the function mode again.

    A mode is off while it handles a call, so the calls inside the original would go unseen.
    """
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class _Address:
    """What `data_ptr()` returns for a traced tensor. It only supports `%`, so that a test of its alignment passes.

    Any other use raises, since a Triton or a C kernel would follow a null pointer.
    """

    def __mod__(self, alignment: int) -> int:
        return 0

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "forward uses the address of a tensor, as a Triton or a C kernel does",
            "Wrap the kernel in torch.library.custom_op.",
            final=True,
        )

    __index__ = __int__ = __bool__ = __hash__ = __eq__ = __ne__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __and__ = _refuse
