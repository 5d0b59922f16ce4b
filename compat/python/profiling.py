"""Report a thread's calls and returns as `sys.setprofile` does, with a switch that is cheap to flip for every op.

From Python 3.12 on, changing the profiling hook rewrites the bytecode of every running frame, so `sys.monitoring`
is used there.
"""

from __future__ import annotations

import contextvars
import re
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

Report = Callable[[types.FrameType, str, Any], None]  # takes the frame, "call", "return" or "c_call", and the argument
# Modules whose functions are busy during a trace, and tell a model nothing but what its arguments hold.
_QUIET = re.compile(r"(compat|sympy|mpmath|torch\.(_\w*[a-z]|fx|nn|overrides|utils\._py\w+))(\.|$)")
_running: contextvars.ContextVar[Profiler | None] = contextvars.ContextVar("profiler", default=None)


class Profiler:
    """Reports the events of the thread that made it, while it is switched on."""

    def __init__(self, report: Report) -> None:
        self._report, self.is_on, self._earlier = report, False, _running.get()
        _running.set(self)

    def switch(self, on: bool) -> None:
        self.is_on = on

    def close(self) -> None:
        _running.set(self._earlier)


class _Hook(Profiler):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._outer: Any = sys.getprofile()
        sys.setprofile(None)

    def switch(self, on: bool) -> None:
        self.is_on = on
        sys.setprofile(self._report if on else None)

    def close(self) -> None:
        """Restore the previous profiler, which works only if it is a function or has an `enable` method."""
        super().close()
        sys.setprofile(self._outer if callable(self._outer) else None)
        if hasattr(self._outer, "enable"):
            self._outer.enable()


class _Monitor(Profiler):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._api: Any = vars(sys)["monitoring"]
        self._thread, self._codes, events = threading.get_ident(), dict[int, types.CodeType](), self._api.events
        self._tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if self._api.get_tool(tool) is None)
        self._api.use_tool_id(self._tool, "autoparallel")
        self._callbacks = {events.PY_START: self._started, events.PY_RETURN: self._returns, events.CALL: self._calls}
        for event, callback in self._callbacks.items():
            self._api.register_callback(self._tool, event, callback)
        self._api.set_events(self._tool, events.PY_START)

    def close(self) -> None:
        super().close()
        self._api.set_events(self._tool, 0)
        for code in self._codes.values():
            self._api.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            self._api.register_callback(self._tool, event, None)
        self._api.free_tool_id(self._tool)

    def _started(self, code: types.CodeType, offset: int) -> Any:
        frame, events = sys._getframe(1), self._api.events
        if id(code) not in self._codes and _QUIET.match(str(frame.f_globals.get("__name__"))):
            return self._api.DISABLE
        if self.is_on and threading.get_ident() == self._thread:
            if id(code) not in self._codes:
                self._codes[id(code)] = code
                self._api.set_local_events(self._tool, code, events.CALL | events.PY_RETURN)
            self._report(frame, "call", None)
        return None

    def _returns(self, code: types.CodeType, offset: int, result: Any) -> None:
        if self.is_on and threading.get_ident() == self._thread:
            self._report(sys._getframe(1), "return", result)

    def _calls(self, code: types.CodeType, offset: int, function: Any, first: Any) -> None:
        if not self.is_on or threading.get_ident() != self._thread:
            return
        if type(function) is types.MethodType:
            function = function.__func__
        elif type(function) is types.MethodDescriptorType and isinstance(first, function.__objclass__):
            function = function.__get__(first, type(first))
        if isinstance(function, types.BuiltinFunctionType):
            self._report(sys._getframe(1), "c_call", function)


def start_profiler(report: Report) -> Profiler:
    return _Monitor(report) if hasattr(sys, "monitoring") else _Hook(report)


class paused:
    """A block in which the running profiler, if there is one, reports nothing."""

    def __enter__(self) -> None:
        profiler = _running.get()
        self._profiler = profiler if profiler and profiler.is_on else None
        if self._profiler:
            self._profiler.switch(False)

    def __exit__(self, *error: Any) -> None:
        if self._profiler:
            self._profiler.switch(True)
