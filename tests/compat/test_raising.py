"""Which branches are proved to only raise. Nothing here needs torch, so it runs on any Python."""

import contextlib
import inspect
import sys
import textwrap
import traceback
import types

import pytest

from compat.python.bytecode import UNKNOWN
from compat.python.raising import message_of, raising_side

pytestmark = pytest.mark.quick


def look_up(owner, name, decides):
    return getattr(owner, name, UNKNOWN)


class RefusedError(BaseException):
    pass


class Value:
    """Stands for a tensor whose truth is not known."""

    def __init__(self, found):
        self.found = found

    def __bool__(self):
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        end = next(at for at, frame in enumerate(frames) if frame.f_code is verdicts.__code__)
        self.found.append(found := raising_side(frames[:end], bool, look_up))
        if found is None:
            raise RefusedError
        return not found[0]

    def __abs__(self):
        return self

    def __ge__(self, other):
        return self

    __le__ = __eq__ = __ne__ = __ge__
    __hash__ = None

    def max(self):
        return self


class Quiet:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        return False


class Swallows(Quiet):
    def __exit__(self, *error):
        return error[0] is not None or None


@contextlib.contextmanager
def tidy():
    try:
        yield
    finally:
        len(())


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except ValueError:
        pass


class RangeError(ValueError):
    def __init__(self, name, limit):
        super().__init__(f"{name} is past {limit + 0}")


def inner(t):
    if t:
        raise ValueError("inner")


def is_fine(t):
    return not bool(t)


def verdicts(body):
    """Return what is found for each branch that `body` comes to, or None if one of them is refused."""
    scope, value = dict(globals()), Value([])
    source = f"import contextlib\ndef forward(self, t, n=3):\n{textwrap.indent(body, ' ')}"
    exec(compile(source, "model.py", "exec"), scope)
    with contextlib.suppress(RefusedError):
        scope["forward"](types.SimpleNamespace(on=True, off=False, limit=7, log=[], error=KeyError), value)
    return None if None in value.found else value.found


RAISE = "raise ValueError('bad')"
CHECKS = [
    (f"if t: {RAISE}", True, ValueError, "bad"),
    (f"if not t: {RAISE}", False, ValueError, "bad"),
    (f"if t: pass\nelse: {RAISE}", False, ValueError, "bad"),
    (f"if t: return 1\n{RAISE}", False, ValueError, "bad"),
    ("assert t, 'bad'", False, AssertionError, "bad"),
    ("assert t", False, AssertionError, ""),
    ("assert t >= 0 and t <= n, 'bad'", False, AssertionError, "bad"),
    (f"if t.max() >= self.limit: {RAISE}", True, ValueError, "bad"),
    (f"if t.max() != t.max(): {RAISE}", True, ValueError, "bad"),
    (f"if not 0 <= t <= n: {RAISE}", False, ValueError, "bad"),
    (f"if self.on and t: {RAISE}", True, ValueError, "bad"),
    (f"if t and self.on: {RAISE}", True, ValueError, "bad"),
    (f"if t or self.off: {RAISE}", True, ValueError, "bad"),
    (f"if t or t: {RAISE}", True, ValueError, "bad"),
    (f"if bool(t): {RAISE}", True, ValueError, "bad"),
    (f"if not is_fine(t): {RAISE}", True, ValueError, "bad"),
    (f"bad = not t\nif bad: {RAISE}", False, ValueError, "bad"),
    (f"for _ in range(300):\n if bool(t): {RAISE}", True, ValueError, "bad"),
    ("if t: raise self.error", True, KeyError, ""),
    ("if t: raise TypeError('bad') from None", True, TypeError, "bad"),
    ("if t: raise ValueError(f'{t.max():.2f} > {self.limit}, {n}')", True, ValueError, "{t.max()} > 7, 3"),
    ("if t:\n text = 'got ' + str(t)\n raise ValueError(text + '!')", True, ValueError, "got {str(t)}!"),
    ("if t: raise ValueError('got {}'.format(t))", True, ValueError, "got {}"),
    ("if t: raise ValueError('got %d' % t)", True, ValueError, "got %d"),
    ("if t: raise ValueError('a ' + ('b' if len(t) else 'c'))", True, ValueError, "a "),
    ("if t: raise RangeError('t', limit=n)", True, RangeError, "t is past 3"),
    ("if t: raise RangeError('t', t.max())", True, RangeError, "t {t.max()}"),
    ("try: inner(t)\nfinally: self.log.append(1)", True, ValueError, "inner"),
    ("try: inner(t)\nexcept (KeyError, TypeError): pass", True, ValueError, "inner"),
    ("try: pass\nexcept ValueError: pass\nelse: inner(t)", True, ValueError, "inner"),
    (f"with Quiet(), tidy():\n if t: {RAISE}", True, ValueError, "bad"),
    ("manager = Quiet()\nwith manager as found: inner(t)", True, ValueError, "inner"),
    ("with contextlib.nullcontext(): return list(inner(each) for each in [t])", True, ValueError, "inner"),
]
OTHER_BRANCHES = [
    "if t: n += 1",
    "if t and self.on: n = 1",
    "return 1 if t else 2",
    "return t or n",
    "return not t",
    "if is_fine(t): n = 1",
    f"if not any(map(is_fine, [t, 0])): {RAISE}",
    "for _ in [0, 1]:\n if t: break",
    "if t: return 1",
    f"if t: {RAISE}\n{RAISE}",
    f"if t and t: {RAISE}",
    "assert t or t",
    f"if t:\n if len(self.log): {RAISE}",
    f"if t:\n self.log.append(1)\n {RAISE}",
    f"if t:\n self.on = False\n {RAISE}",
    f"global count\nif t:\n count = 1\n {RAISE}",
    f"if t:\n for each in self.log: return each\n {RAISE}",
    f"def g():\n if t:\n  yield\n  {RAISE}\nnext(g())",
    "if t: raise tidy()",
    "if t: raise (KeyError if len(t) else TypeError)",
    "if t: raise SystemExit",
    "if t: raise StopIteration",
    f"if not any([t, True]): {RAISE}",
    f"if (t, 1) == (Value(t.found), 2): {RAISE}",
    f"if t in [Value(t.found)]: {RAISE}",
    f"try:\n if t: {RAISE}\nexcept ValueError: pass",
    f"if t:\n try: {RAISE}\n except Exception: pass",
    f"if t:\n try: text = str(t)\n except Exception: return\n {RAISE}",
    "try: inner(t)\nexcept: pass",
    "try: inner(t)\nexcept KeyError: pass\nexcept Exception: pass",
    "try: inner(t)\nexcept ValueError as error: raise TypeError from error",
    "try: inner(t)\nexcept* ValueError: pass",
    "try: inner(t)\nfinally: return 1",
    "for _ in range(2):\n try: inner(t)\n finally: continue",
    "try:\n with Quiet(): inner(t)\nexcept ValueError: pass",
    "with contextlib.suppress(ValueError): inner(t)",
    "with Swallows(), Quiet(): inner(t)",
    "with Quiet(), Swallows(): inner(t)",
    "with forgiving(): inner(t)",
    "forgiving()(inner)(t)",
    "with (Swallows() if n else Quiet()): inner(t)",
    "manager = Swallows()\nwith manager:\n manager = Quiet()\n inner(t)",
    "with contextlib.ExitStack() as stack: inner(t)",
]


@pytest.mark.parametrize(("body", "truth", "kind", "text"), CHECKS)
def test_a_side_that_only_raises_is_found_with_its_exception(body, truth, kind, text):
    found = verdicts(body)
    assert found
    for side, failure in found:
        error = failure.error()
        assert (side, type(error)) == (truth, kind)
        assert error.args[0].startswith(text)
        assert f" {failure.place} " in str(error)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("body", OTHER_BRANCHES)
def test_a_branch_that_may_do_anything_else_is_refused(body):
    assert verdicts(body) is None


@pytest.mark.parametrize("body", ["{}", "{}\nn += 1", "{}\nreturn t.max()", "for _ in [0]:\n {}"])
@pytest.mark.parametrize("test", ["t", "t.max() >= n"])
def test_a_check_that_a_plain_value_turns_off_checks_nothing(body, test):
    assert [failure for _, failure in verdicts(body.format(f"if {test} and self.off: {RAISE}"))] == [None]


def asserting(t):
    assert t.max() >= 0, "rewritten"


def test_an_assert_that_pytest_has_rewritten_is_a_check():
    ((side, failure),) = verdicts("asserting(t)")
    assert (side, failure.place) == (False, f"{__file__}:{inspect.getsourcelines(asserting)[1] + 1}")
    assert "rewritten" in str(failure.error())


def test_the_text_of_a_lazy_message_is_read_without_calling_it():
    count, log = 3, []
    assert message_of(lambda: f"{count} of {log.append(1)}", look_up) == "3 of {log.append(1)}"
    assert not log
