"""Turn a branch that only raises, and torch's own assertions, into a flag that the graph computes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import symbolic_shapes

from compat.capture.front.constants import Constants
from compat.capture.sizes import SYMBOLIC
from compat.patching import setting
from compat.python.bytecode import UNKNOWN
from compat.python.code import is_user_file
from compat.python.follower import Follower
from compat.python.hooks import HookCall
from compat.python.profiling import paused
from compat.python.raising import Failure, message_of, raising_side

aten = torch.ops.aten
_ASSERTIONS = (torch._assert_async, aten._assert_async, aten._assert_async.default, aten._assert_async.msg)
_EQUAL, _ALLCLOSE = (torch.equal, Tensor.equal), (torch.allclose, Tensor.allclose)
_OPERATORS: dict[Any, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
}
_current: contextvars.ContextVar[Checks | None] = contextvars.ContextVar("checks", default=None)


class Checks:
    """Records the checks of one run of forward with the follower.

    Args:
        mode: The function mode that traces the model. It is off while torch's own code handles a call.
        root: The frame that calls the model.
        move_to: A function that attributes the ops that are traced next to a frame's place in the model.
    """

    def __init__(
        self,
        follower: Follower,
        constants: Constants,
        mode: Any,
        root: types.FrameType,
        move_to: Callable[[types.FrameType], None],
    ) -> None:
        self._follower, self._constants = follower, constants
        self._mode, self._root, self._move_to = mode, root, move_to
        self._meanings: dict[Any, Any] = {}  # the tensor or the input's size that each symbol stands for
        self._refusal: Exception | None = None

    @contextlib.contextmanager
    def active(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Intercept branches on symbolic numbers and calls of `torch._check`, which no function mode sees."""
        sizes: list[Any] = [size for tensor in inputs for size in tensor.shape]
        self._meanings = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
        with contextlib.ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            for kind in SYMBOLIC:
                stack.enter_context(setting(kind, "__bool__", _truth_of_number(kind.__bool__)))
            stack.enter_context(setting(FunctionalTensor, "__bool__", _truth_of_tensor(FunctionalTensor.__bool__)))
            for name in ("_check_with", "_check_tensor_all_with"):
                stack.enter_context(setting(torch, name, _checking(getattr(torch, name))))
            yield
        if self._refusal:  # the model caught it, and took a path that it might not take with real values
            raise self._refusal

    def note_refusal(self, error: Exception, frame: types.FrameType) -> None:
        if self.applies and is_user_file(frame.f_code.co_filename):
            self._refusal = self._refusal or error

    @property
    def applies(self) -> bool:
        """Whether checks are recorded now. A hook that looks at values is called again with real ones instead."""
        return _current.get() is self and not isinstance(self._follower.reader.actor, HookCall)

    @property
    def is_in_the_models_code(self) -> bool:
        modes = torch.overrides._get_current_function_mode_stack()
        return self.applies and torch._C._is_torch_function_enabled() and self._mode in modes

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], caller: types.FrameType) -> Any:
        """Handle a torch function that is part of a check and return its result, or else return `NotImplemented`."""
        if not (args and self.is_traced(args[0]) and self.applies):
            return NotImplemented
        if func is Tensor.__bool__:
            return self.branch(caller, bool, lambda: args[0]) if has_one_element(args[0]) else NotImplemented
        if func in _EQUAL and len(args) == 2 and args[0].shape == args[1].shape:
            return self.branch(caller, func, lambda: args[0].eq(args[1]).all())
        if func in _ALLCLOSE:
            return self.branch(caller, func, lambda: torch.isclose(*args, **kwargs).all())
        if func is torch._assert or func in _ASSERTIONS:
            kind, texts = AssertionError if func is torch._assert else RuntimeError, (*args[1:], *kwargs.values())
            return self.require(args[0], kind, texts[0] if texts else None, caller)
        if func is Tensor.__format__ and not args[1]:  # for a message, where its real value is not known
            return "{a tensor}"
        return NotImplemented

    def note_result(self, func: Any, args: Any, result: Any) -> None:
        """Remember which tensor a new symbol stands for, so that a check on it needs no number on the host."""
        if func is Tensor.item and isinstance(result, SYMBOLIC):
            symbols, wide = result.node.expr.free_symbols, torch.float64 if args[0].is_floating_point() else torch.int64
            if result.node.expr.is_Symbol or (isinstance(result, torch.SymBool) and len(symbols) == 1):
                self._meanings.setdefault(next(iter(symbols)), args[0].detach().reshape(()).to(wide, copy=True))
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            count = result.shape[0]
            if isinstance(count, torch.SymInt) and count.node.expr.is_Symbol:
                self._meanings.setdefault(count.node.expr, args[1].sum())

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._constants.is_traced(value)

    def branch(self, frame: types.FrameType, callee: Any, condition: Callable[[], Any]) -> Any:
        """Record a branch as a check, and return the truth value with which the frame continues.

        Return `NotImplemented` if the branch is not a check.
        """
        found = raising_side(self._frames(frame), callee, self._look_up)
        if found is None:
            return NotImplemented
        raises_if, failure = found
        if failure:
            self._record(condition, raises_if, failure, frame)
        return not raises_if

    def require(self, condition: Any, kind: type[Exception], message: Any, caller: types.FrameType) -> None:
        """Record an assertion that the model makes with one of torch's functions."""
        frames = [frame for frame in self._frames(caller) if is_user_file(frame.f_code.co_filename)] or [caller]
        if frames[0].f_code.co_name == "torch_compilable_check":  # transformers drops the message under a tracer
            given = frames.pop(0).f_locals
            kind, message = given.get("error_type", kind), given.get("msg")
        text = message if isinstance(message, str) else message_of(message, self._look_up)
        failure = Failure(kind, (text,), f"{frames[0].f_code.co_filename}:{frames[0].f_lineno}")
        holds = functools.partial(Tensor.all, condition) if isinstance(condition, Tensor) else lambda: condition
        self._record(holds, False, failure, caller)

    def _record(self, condition: Callable[[], Any], raises_if: bool, failure: Failure, frame: types.FrameType) -> None:
        self._move_to(frame)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            value = condition()
            value = value.reshape(()) if isinstance(value, Tensor) else self._as_tensor(value)
            self._follower.check(value.ne(0) if raises_if else value.eq(0), failure)

    def _as_tensor(self, condition: torch.SymBool) -> Tensor:
        def evaluate(expression: Any) -> Any:
            if expression.is_Integer or expression.is_Float or expression.is_infinite:
                return int(expression) if expression.is_Integer else float(expression)
            if expression.is_Symbol:
                return self._meanings[expression]
            return functools.reduce(_OPERATORS[type(expression)], map(evaluate, expression.args))

        try:
            return evaluate(condition.node.expr)
        except KeyError:  # the graph then computes the condition from Python numbers
            return torch.full((), torch.sym_ite(condition, 1, 0), dtype=torch.int64)

    def _frames(self, frame: types.FrameType | None) -> list[types.FrameType]:
        found = []
        while frame is not None and frame is not self._root:
            found.append(frame)
            frame = frame.f_back
        return found

    def _look_up(self, owner: Any, name: str, decides: bool) -> Any:
        """Return the value of a plain attribute of `owner`, or `UNKNOWN`.

        An attribute that only a message shows (`decides` is false) is left unknown, unless it has a guard anyway.
        """
        if isinstance(owner, types.ModuleType):
            return getattr(owner, name, UNKNOWN)
        value = inspect.getattr_static(owner, name, UNKNOWN)
        if value is UNKNOWN and isinstance(owner, torch.nn.Module):
            return owner._modules.get(name, UNKNOWN)
        if isinstance(value, types.FunctionType):
            return value
        is_plain = value is not UNKNOWN and not hasattr(type(value), "__get__")
        return (
            getattr(owner, name) if is_plain and (decides or self._follower.reader.has_read(owner, name)) else UNKNOWN
        )


@contextlib.contextmanager
def without_checks() -> Iterator[None]:
    """Refuse every branch on a value in this block, whose tensors cannot become outputs of the graph."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def has_one_element(tensor: Tensor) -> bool:
    return symbolic_shapes.statically_known_true(tensor.numel() == 1)


def _truth_of_number(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(number: Any) -> bool:
        try:
            return original(number)
        except symbolic_shapes.GuardOnDataDependentSymNode as error:
            checks = _current.get()
            if checks and checks.is_in_the_models_code:
                with paused():
                    condition = number if isinstance(number, torch.SymBool) else number != 0
                    if (found := checks.branch(sys._getframe(1), bool, lambda: condition)) is not NotImplemented:
                        return found
                    checks.note_refusal(error, sys._getframe(1))
            raise

    return truth


def _truth_of_tensor(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Wrap `FunctionalTensor.__bool__` to record checks. The original calls `item()` and skips the function mode."""

    def truth(tensor: Tensor) -> bool:
        checks = _current.get()
        if checks and checks.is_in_the_models_code:
            with paused():
                found = checks.call(Tensor.__bool__, (checks._mode.swap(tensor),), {}, sys._getframe(1))
            if found is not NotImplemented:
                return found
        try:
            return original(tensor)
        except symbolic_shapes.GuardOnDataDependentSymNode as error:
            if checks:
                checks.note_refusal(error, sys._getframe(1))
            raise

    return truth


def _checking(original: Callable[..., None]) -> Callable[..., None]:
    def check(error_type: Any, cond: Any, message: Any = None) -> None:
        checks = _current.get()
        if type(cond) is not bool and checks and checks.is_in_the_models_code:
            with paused():
                if checks.is_traced(cond) and cond.dtype == torch.bool and original.__name__ != "_check_with":
                    return checks.require(checks._mode.swap(cond), error_type, message, sys._getframe(1))
                is_open = isinstance(cond, torch.SymBool) and not symbolic_shapes.statically_known_true(cond)
                if is_open and symbolic_shapes.free_unbacked_symbols(cond):
                    checks.require(cond, error_type, message, sys._getframe(1))
        return original(error_type, cond, message)  # later code may rely on what torch learns from it

    return check
