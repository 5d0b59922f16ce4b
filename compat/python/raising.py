"""Prove, from the bytecode of the running frames, that one side of a branch can do nothing but raise."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from compat.python.bytecode import UNKNOWN, Code, End, Evaluator, LookUp, Term, UnprovedError, code_of

# Python itself catches these, in `hasattr`, in a `for` loop and the like.
_CAUGHT_BY_PYTHON = (AttributeError, StopIteration, StopAsyncIteration)
_FROM_GENERATOR = contextlib.contextmanager(lambda: iter(())).__code__
_GIVE_A_NUMBER = ("item", "sum", "mean", "max", "min", "amax", "amin", "norm", "abs", "numel", "count_nonzero")
_CONSTANT_LOADS = ("LOAD_CONST", "RETURN_CONST")
# For each truth value, where a frame goes on, and what is then on top of its stack.
Sides = dict[bool, tuple[int, list[Term]]]


@dataclasses.dataclass(frozen=True)
class Failure:
    """The exception that a check raises. `place` is its `file:line`."""

    kind: type[Exception]
    arguments: tuple[Any, ...]
    place: str
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_branch: bool = False  # false for torch's assertions, which never keep a model from being captured

    def error(self) -> Exception:
        try:
            error = self.kind(*self.arguments, **self.keywords)
            text = str(error)
        except Exception:  # its constructor needs the values that only the failing call had
            error, text = self.kind.__new__(self.kind), " ".join(map(str, self.arguments))
        where = f"The model's check at {self.place} failed."
        error.args = (f"{text}\n{where}".lstrip(),)
        if type(error).__str__ is not BaseException.__str__:
            error.add_note(where)
        return error


def raising_side(frames: Sequence[types.FrameType], callee: Any, look_up: LookUp) -> tuple[bool, Failure | None] | None:
    """Return the truth value for which a branch only raises and its failure, or None if there is no such value.

    The failure is None if the branch makes no difference, as in `if x.any() and self.strict` with `strict` off.

    Args:
        frames: The frame that asks for a truth value, and its callers up to the model's forward.
        callee: The function that gives the truth value, in case the frame is in a call.
    """
    frame, *callers = frames
    try:
        sides = _sides(frame, callee, look_up)
        while callers and (returned := _returned(frame, sides, look_up)):  # a helper leaves the branch to its caller
            helper, (frame, *callers) = frame.f_code, callers
            outer = _sides(frame, helper, look_up)
            sides = {truth: outer[value] for truth, value in returned.items()}
    except UnprovedError:
        return None
    failures = {truth: _failure(frame, *side, look_up) for truth, side in sides.items()}
    if sum(map(bool, failures.values())) == 1:
        truth, failure = next((truth, failure) for truth, failure in failures.items() if failure)
        return (truth, failure) if all(_lets_through(each, failure.kind, look_up) for each in callers) else None
    return (True, None) if _meet_again(frame, sides, look_up) else None


def message_of(function: Any, look_up: LookUp) -> str:
    """Return the text that a function with no arguments gives, as far as its code shows it."""
    if isinstance(function, types.FunctionType):
        with contextlib.suppress(UnprovedError, ValueError):
            local = inspect.getclosurevars(function).nonlocals
            evaluator = Evaluator(code_of(function.__code__), local, function.__globals__, look_up)
            return str(evaluator.shown(evaluator.run(0, [])[0].stack[-1]))
    return ""


def _evaluator(frame: types.FrameType, look_up: LookUp) -> Evaluator:
    return Evaluator(code_of(frame.f_code), frame.f_locals, _outer(frame), look_up)


def _outer(frame: types.FrameType) -> Mapping[str, Any]:
    return collections.ChainMap(frame.f_globals, frame.f_builtins)


def _sides(frame: types.FrameType, callee: Any, look_up: LookUp) -> Sides:
    code = code_of(frame.f_code)
    at = code.at(frame.f_lasti)
    at += code.instructions[at].opname == "PRECALL"  # once it is specialised, it makes the call itself
    instruction, target = code.instructions[at], code.target(at)
    name = instruction.opname
    if callee is bool and target is not None and ("_IF_TRUE" in name or "_IF_FALSE" in name):
        jumps = "_IF_TRUE" in name
        return {jumps: (target, [Term("...", jumps)] * name.endswith("_OR_POP")), not jumps: (at + 1, [])}
    if name in ("CALL", "CALL_KW"):  # `any` and `max` also ask for truth values, and return something else
        evaluator = _evaluator(frame, look_up)
        function = evaluator.values_before(at, int(instruction.arg or 0) + 2 + (name == "CALL_KW"))[0]
        is_method = inspect.ismethoddescriptor(callee) and function.owner and function.owner[1] == callee.__name__
        called = None if is_method else evaluator.value(function)
        if not (is_method or called is callee or (inspect.isfunction(called) and called.__code__ is callee)):
            raise UnprovedError
    elif callee is not bool:
        raise UnprovedError
    elif name == "COMPARE_OP" and instruction.argrepr.startswith("bool("):  # from Python 3.13 on
        evaluator = _evaluator(frame, look_up)
        end = at - 2 * (code.instructions[at - 1].opname == "COPY")  # a chain keeps its middle operand
        if not any(_is_number(evaluator, evaluator.values_before(end, count)[0]) for count in (1, 2)):
            raise UnprovedError  # two tuples ask for the truth of comparing their items
    elif name not in ("TO_BOOL", "UNARY_NOT"):
        raise UnprovedError
    return {truth: (at + 1, [Term("...", truth != (name == "UNARY_NOT"))]) for truth in (True, False)}


def _returned(frame: types.FrameType, sides: Sides, look_up: LookUp) -> dict[bool, bool]:
    """Return the truth value that the frame returns for each one that it gets, if that is all that it does."""
    evaluator = _evaluator(frame, look_up)
    found = {truth: evaluator.idle_path(*side).returned for truth, side in sides.items()}
    return found if all(type(value) is bool for value in found.values()) and found[True] != found[False] else {}


def _is_number(evaluator: Evaluator, term: Term) -> bool:
    """Return whether a value is a number or a tensor."""
    if term.function:
        return term.function.source == "len" or (term.function.owner or (None, ""))[1] in _GIVE_A_NUMBER
    return hasattr(type(evaluator.value(term)), "__abs__")


def _failure(frame: types.FrameType, start: int, stack: list[Term], look_up: LookUp) -> Failure | None:
    """Return what the code from `start` on raises out of its frame, if it does nothing else on any path."""
    evaluator = _evaluator(frame, look_up)
    try:
        ends = evaluator.run(start, list(stack))
        failure, *others = (_raised(evaluator, end) for end in ends)
    except UnprovedError:
        return None
    code, kind = evaluator.code, failure.kind
    handlers = {code.handler(at) for at in (*evaluator.calls, *(end.at for end in ends))}
    is_one = len(handlers) == 1 and all(other.kind is kind for other in others)
    is_raised = is_one and _leaves(code, ends[0].at, kind, frame.f_locals, _outer(frame), look_up)
    return failure if is_raised and not _is_caught_by_python(frame, kind) else None


def _raised(evaluator: Evaluator, end: End) -> Failure:
    instruction = evaluator.code.instructions[end.at]
    if instruction.opname != "RAISE_VARARGS" or not instruction.arg:
        raise UnprovedError
    raised = end.stack[-instruction.arg]
    kind = evaluator.value(raised.function or raised)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise UnprovedError
    shown, count = list(map(evaluator.shown, raised.arguments)), len(raised.arguments) - len(raised.keywords)
    place = f"{evaluator.code.code.co_filename}:{instruction.positions and instruction.positions.lineno}"
    return Failure(kind, tuple(shown[:count]), place, dict(zip(raised.keywords, shown[count:], strict=True)), True)


def _meet_again(frame: types.FrameType, sides: Sides, look_up: LookUp) -> bool:
    """Return whether both sides of a branch only test plain values, and then come to the same code."""
    evaluator = _evaluator(frame, look_up)
    one, other = (evaluator.idle_path(*side) for side in sides.values())
    return bool(one.places & other.places) or one.returned is other.returned is None


def _is_caught_by_python(frame: types.FrameType, kind: type[Exception]) -> bool:
    ends_a_loop = frame.f_code.co_name == "__getitem__" and issubclass(kind, LookupError)
    return ends_a_loop or issubclass(kind, _CAUGHT_BY_PYTHON)


def _is_torchs(module: Any) -> bool:
    return str(module).partition(".")[0] == "torch"


def _lets_through(frame: types.FrameType, kind: type[Exception], look_up: LookUp) -> bool:
    """Return whether a frame lets an exception from its current call propagate. Torch's own frames catch none."""
    if _is_torchs(frame.f_globals.get("__name__")):
        return True
    code = code_of(frame.f_code)
    at = code.at(frame.f_lasti)
    is_handled = code.handler(at) is not None and not _leaves(code, at, kind, frame.f_locals, _outer(frame), look_up)
    return not is_handled and not _is_caught_by_python(frame, kind)


def _leaves(
    code: Code, at: int, kind: type[Exception], local: Mapping[str, Any], outer: Mapping[str, Any], look_up: LookUp
) -> bool:
    """Return whether an exception at an instruction passes only `finally`, `except` for others, and harmless `with`."""

    def operand(end: int, since: int) -> tuple[Evaluator, Term]:
        """Return an evaluator, and the value on top of the stack at `end`.

        A variable that may have been assigned from `since` on is treated as unknown.
        """
        stores = (each for each in code.instructions[since:] if each.opname.startswith("STORE_"))
        changed = {name for each in stores for name in (each.argval if type(each.argval) is tuple else [each.argval])}
        evaluator = Evaluator(code, {name: x for name, x in local.items() if name not in changed}, outer, look_up)
        return evaluator, evaluator.values_before(end, 1)[0]

    def following(at: int) -> Iterator[int | None]:
        instruction, name = code.instructions[at], code.instructions[at].opname
        after = code.instructions[at + 1].opname if at + 1 < len(code.instructions) else ""
        if name == "RERAISE":
            yield code.handler(at)
        elif name == "WITH_EXCEPT_START":
            entry = code.first_handled_by(at - 1) - 1
            entry -= 5 * (code.instructions[entry].opname != "BEFORE_WITH")  # 3.14 spells out the call of `__enter__`
            if not _never_swallows(*operand(entry, entry), kind, look_up):
                raise UnprovedError
            yield next(later for later in range(at, at + 6) if code.instructions[later].opname == "RERAISE")
        elif name == "CHECK_EXC_MATCH":
            evaluator, caught = operand(at, at)
            classes = [evaluator.value(each) for each in caught.items or [caught]]
            if not all(isinstance(each, type) and not issubclass(kind, each) for each in classes):
                raise UnprovedError
            yield next(filter(None, map(code.target, range(at, at + 3))))
        elif (name, after) == ("PUSH_EXC_INFO", "POP_TOP") or (name == "POP_EXCEPT" and after != "RERAISE"):
            raise UnprovedError  # a bare `except`, or a `finally` that returns
        elif name.startswith(("RAISE_", "RETURN_", "YIELD_", "CHECK_EG_")):
            raise UnprovedError
        else:
            yield code.target(at)
            yield None if instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")) else at + 1

    waiting, seen = [code.handler(at)], set[int | None]([None])
    try:
        while waiting:
            if (next_at := waiting.pop()) is not None and next_at not in seen:
                seen.add(next_at)
                waiting += following(next_at)
    except UnprovedError:
        return False
    return True


def _never_swallows(evaluator: Evaluator, manager: Term, kind: type[Exception], look_up: LookUp) -> bool:
    """Return whether a context manager is torch's, or has code that shows that it lets the exception through."""
    made = evaluator.value(manager.function or manager)
    maker = made if manager.function or made is UNKNOWN else type(made)
    if isinstance(maker, type):
        leave = getattr(maker, "__exit__", None)
        return _is_torchs(maker.__module__) or (isinstance(leave, types.FunctionType) and _returns_nothing(leave))
    if getattr(maker, "__code__", None) is not _FROM_GENERATOR or not inspect.isgeneratorfunction(maker.__wrapped__):
        return False
    code, outer = code_of(maker.__wrapped__.__code__), maker.__wrapped__.__globals__
    scope = collections.ChainMap(outer, maker.__wrapped__.__builtins__)
    pauses = [at for at, each in enumerate(code.instructions) if each.opname == "YIELD_VALUE"]
    return _is_torchs(maker.__module__) or all(_leaves(code, at, kind, {}, scope, look_up) for at in pauses)


def _returns_nothing(function: Callable[..., Any]) -> bool:
    instructions = code_of(function.__code__).instructions
    for at, each in enumerate(instructions):
        if each.opname.startswith("RETURN_"):
            load = each if each.opname == "RETURN_CONST" else instructions[at - 1]
            if load.opname not in _CONSTANT_LOADS or load.argval or (load is not each and each.is_jump_target):
                return False
    return True
