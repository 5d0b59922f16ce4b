"""Work out what a stretch of bytecode computes, without running it.

Only instructions that build a value or set a local variable are followed. Any other one raises `UnprovedError`, so a
Python whose instructions are new here proves less, and nothing that is false.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import dis
import functools
import itertools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

UNKNOWN: Any = object()
# Returns an object's attribute, or UNKNOWN. The flag says whether more than the text of a message depends on it.
LookUp = Callable[[Any, str, bool], Any]

_IDLE = ("NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "PRECALL", "COPY_FREE_VARS", "MAKE_CELL")
_JUMPS = frozenset(dis.hasjrel)
# Each takes some values from the stack, and leaves one.
_BUILDERS = re.compile(
    "BINARY_|UNARY_|BUILD_|FORMAT_|CONVERT_VALUE|TO_BOOL|COMPARE_OP|IS_OP|CONTAINS_OP|GET_ITER|MAKE_FUNCTION|"
    "SET_FUNCTION_ATTRIBUTE|LOAD_CLOSURE"
)
_READS = ("LOAD_", "POP_JUMP_", "JUMP_", "TO_BOOL", "UNARY_NOT", *_IDLE)
_PLAIN = (str, int, float, bool, type(None))


class UnprovedError(Exception):
    """Raised when the code cannot be proved to do nothing but compute a value."""


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One value on the stack. `source` is the text of the expression that computes it."""

    source: str
    value: Any = UNKNOWN
    owner: tuple[Term, str] | None = None  # if it is an attribute
    function: Term | None = None  # if it is the result of a call
    arguments: Sequence[Term] = ()
    keywords: Sequence[str] = ()  # the names of the last arguments
    items: Sequence[Term] = ()  # if it is a tuple
    text: str | None = None  # if it is a string of which only parts are known


_NULL = Term("")  # stands beside the function of a call, on a side that depends on the version


class Code:
    """The instructions of a code object. The methods identify an instruction by its index in `instructions`."""

    def __init__(self, code: types.CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.code, self.instructions = code, list(bytecode)
        self._offsets = [each.offset for each in self.instructions]
        self._handlers = [(each.start, each.end, each.target) for each in bytecode.exception_entries]
        self._targets = {each.argval for each in self.instructions if each.opcode in _JUMPS}

    def at(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def target(self, at: int) -> int | None:
        """Return where an instruction may jump to."""
        return self.at(self.instructions[at].argval) if self.instructions[at].opcode in _JUMPS else None

    def handler(self, at: int) -> int | None:
        """Return where the code goes on if an instruction raises."""
        offset = self._offsets[at]
        return next((self.at(target) for start, end, target in self._handlers if start <= offset < end), None)

    def first_handled_by(self, handler: int) -> int:
        return self.at(min(start for start, _, target in self._handlers if target == self._offsets[handler]))

    def start_of(self, end: int, count: int) -> int:
        """Return the start of the instructions, with no jump among them, that push the top `count` values for `end`."""
        for at in reversed(range(end)):
            each = self.instructions[at]
            if each.opcode in _JUMPS or self._offsets[at + 1] in self._targets:
                break
            count -= 0 if each.opname == "PRECALL" else _effect(each)
            if count <= 0:
                return at
        raise UnprovedError


@functools.lru_cache(maxsize=256)
def code_of(code: types.CodeType) -> Code:
    return Code(code)


def _effect(instruction: dis.Instruction) -> int:
    if instruction.opname == "CALL":  # Python 3.11 charges the arguments to PRECALL
        return -1 - int(instruction.arg or 0)
    return dis.stack_effect(instruction.opcode, instruction.arg)


class End(NamedTuple):
    """The instruction at which one path stops, and the stack at that point."""

    at: int
    stack: list[Term]


class IdlePath(NamedTuple):
    """The path that some code takes while it only loads and tests known values.

    `places` holds the instructions on it at which the stack is empty. `returned` is what it returns, or `UNKNOWN`.
    """

    places: set[int]
    returned: Any


class _State(NamedTuple):
    stack: list[Term]
    assigned: dict[str, Term]

    def pop(self, count: int = 1) -> list[Term]:
        return [self.stack.pop() if self.stack else Term("...") for _ in range(count)][::-1]

    def copy(self) -> _State:
        return _State(list(self.stack), dict(self.assigned))

    def joined(self, other: _State) -> _State:
        """Return what is known of a place that two paths reach."""

        def either(one: Term | None, another: Term | None) -> Term:
            if one is another and one:
                return one
            return Term("...", function=(one and one.function) or (another and another.function))

        pairs = itertools.zip_longest(reversed(self.stack), reversed(other.stack))
        names = self.assigned.keys() | other.assigned.keys()
        assigned = {name: either(self.assigned.get(name), other.assigned.get(name)) for name in names}
        return _State([either(*pair) for pair in pairs][::-1], assigned)


class Evaluator:
    """Follows one function's code, given the values of its variables.

    Attributes:
        calls: The calls that the paths followed so far make.
    """

    def __init__(self, code: Code, local: Mapping[str, Any], outer: Mapping[str, Any], look_up: LookUp) -> None:
        self.code, self._local, self._outer, self._look_up = code, local, outer, look_up
        self.calls: list[int] = []
        self._keywords: Sequence[str] = ()

    def value(self, term: Term, decides: bool = True) -> Any:
        if term.owner is None:
            return term.value
        owner = self.value(term.owner[0], decides)
        return UNKNOWN if owner is UNKNOWN else self._look_up(owner, term.owner[1], decides)

    def shown(self, term: Term) -> Any:
        """Return a part of a message: its value if that is plain, or else a text with its expression in braces."""
        value = self.value(term, decides=False)
        if type(value) in _PLAIN:
            return value
        return f"{{{term.source}}}" if term.text is None else term.text

    def values_before(self, end: int, count: int) -> list[Term]:
        """Return the top `count` values of the stack that the instruction `end` finds."""
        (found,) = self.run(self.code.start_of(end, count), [], end)
        return [term for term in found.stack[-count:] if term is not _NULL]

    def run(self, start: int, stack: list[Term], stop: int | None = None) -> list[End]:
        """Follow every path from `start` until it raises, returns or comes to `stop`. Loops are not followed."""
        waiting, ends = {start: _State(stack, {})}, []
        while waiting:
            state = waiting.pop(at := min(waiting))
            instruction = self.code.instructions[at]
            if at == stop or instruction.opname in ("RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST"):
                returned = [_constant(instruction.argval)] * (at != stop and instruction.opname == "RETURN_CONST")
                ends.append(End(at, state.stack + returned))
                continue
            for following, after in self._successors(at, state):
                if following <= at and following != stop:
                    raise UnprovedError
                waiting[following] = waiting[following].joined(after) if following in waiting else after
        return ends

    def idle_path(self, start: int, stack: list[Term]) -> IdlePath:
        state, found, at = _State(list(stack), {}), set[int](), start
        with contextlib.suppress(UnprovedError, ValueError):  # ValueError comes from a test of an unknown value
            while at not in found:
                found.update([at] * (not state.stack))
                instruction = self.code.instructions[at]
                if instruction.opname.startswith("RETURN_"):
                    returned = instruction.argval if instruction.opname == "RETURN_CONST" else state.pop()[0].value
                    return IdlePath(found, returned)
                if not instruction.opname.startswith(_READS):
                    break
                ((at, state),) = self._successors(at, state)
        return IdlePath(found, UNKNOWN)

    def _successors(self, at: int, state: _State) -> list[tuple[int, _State]]:
        name, target = self.code.instructions[at].opname, self.code.target(at)
        if target is None:
            self._step(at, state)
            return [(at + 1, state)]
        if name in ("JUMP_FORWARD", "JUMP_BACKWARD"):
            return [(target, state)]
        if "_IF_" not in name:
            raise UnprovedError
        (tested,) = state.pop()
        jumped = state.copy()
        jumped.stack.extend([tested] * name.endswith("_OR_POP"))
        value = self.value(tested)
        if type(value) not in _PLAIN:
            return [(at + 1, state), (target, jumped)]
        holds = value is None if "NONE" in name else bool(value)
        return [(at + 1, state)] if holds == ("_FALSE" in name or "_NOT_" in name) else [(target, jumped)]

    def _step(self, at: int, state: _State) -> None:
        instruction, stack = self.code.instructions[at], state.stack
        name, number, argument = instruction.opname, instruction.arg or 0, instruction.argval
        if name in _IDLE:
            return
        if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF")) and "CLEAR" not in name:
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, argument if len(verbs) > 1 else [argument], strict=True):
                if verb == "STORE":
                    (state.assigned[variable],) = state.pop()
                else:
                    stack.append(state.assigned.get(variable) or Term(variable, self._local.get(variable, UNKNOWN)))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_constant(argument))
        elif name == "LOAD_ASSERTION_ERROR" or (name == "LOAD_COMMON_CONSTANT" and "Assertion" in instruction.argrepr):
            stack.append(Term("AssertionError", AssertionError))
        elif name == "LOAD_GLOBAL":
            stack += [*[_NULL] * (_effect(instruction) - 1), Term(argument, self._outer.get(argument, UNKNOWN))]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            (owner,) = state.pop()
            stack += [Term(f"{owner.source}.{argument}", owner=(owner, argument)), *[_NULL] * _effect(instruction)]
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "KW_NAMES":
            self._keywords = self.code.code.co_consts[number]
        elif name in ("CALL", "CALL_KW"):
            self.calls.append(at)
            keywords, self._keywords = state.pop()[0].value if name == "CALL_KW" else self._keywords, ()
            function, *arguments = (term for term in state.pop(number + 2) if term is not _NULL)
            stack.append(self._called(function, arguments, keywords))
        elif name == "POP_TOP":
            if state.pop()[0].function:  # the call is made for its side effects
                raise UnprovedError
        elif name in ("COPY", "SWAP"):
            first, *rest = state.pop(number)
            stack += [first, *rest, first] if name == "COPY" else [rest[-1], *rest[:-1], first]
        elif _BUILDERS.match(name) or (name in ("LIST_EXTEND", "LIST_APPEND") and number == 1):
            stack.append(self._built(instruction, state.pop(1 - _effect(instruction))))
        else:
            raise UnprovedError

    def _called(self, function: Term, arguments: Sequence[Term], keywords: Sequence[str]) -> Term:
        source = f"{function.source}({', '.join(term.source for term in arguments)})"
        formats = function.owner and function.owner[1] == "format" and self._is_text(function.owner[0])
        text = self.shown(function.owner[0]) if formats and function.owner else None
        if text is None and any(term.text for term in arguments):  # it may wrap or indent the text
            text = " ".join(str(self.shown(term)) for term in arguments)
        return Term(source, function=function, arguments=arguments, keywords=keywords, text=text)

    def _is_text(self, term: Term) -> bool:
        return term.text is not None or type(term.value) is str

    def _built(self, instruction: dis.Instruction, parts: Sequence[Term]) -> Term:
        name, symbol = instruction.opname, instruction.argrepr.removesuffix("=")
        first = parts[0] if parts else _NULL
        if name in ("TO_BOOL", "UNARY_NOT"):
            value = self.value(first)
            truth = bool(value) == (name == "TO_BOOL") if type(value) in _PLAIN else UNKNOWN
            return Term(first.source, truth, function=first.function)
        if name.startswith(("FORMAT_", "CONVERT_VALUE")):
            return Term(first.source, text=str(self.shown(first)))
        if name == "BUILD_STRING" or (name == "BINARY_OP" and symbol == "+" and any(map(self._is_text, parts))):
            text = "".join(str(self.shown(part)) for part in parts)
            return Term(repr(text), text=text)
        if name == "BINARY_OP" and symbol == "%" and self._is_text(first):
            return Term(first.source, text=self.shown(first))
        if name == "BUILD_TUPLE":
            return Term("...", items=parts)
        if name == "BINARY_SUBSCR" or symbol == "[]":
            return Term(f"{first.source}[{parts[1].source}]")
        return Term(f" {instruction.argrepr} ".join(x.source for x in parts) if name == "BINARY_OP" else "...")


def _constant(value: Any) -> Term:
    return Term(repr(value), value, text=value if type(value) is str else None)
