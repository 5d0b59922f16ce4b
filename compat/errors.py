"""What capture raises."""

from __future__ import annotations


class CaptureError(RuntimeError):
    """No route could capture the model. `reasons` holds each route's reason, and `cause` says it in one line."""

    def __init__(self, message: str, reasons: dict[str, str] | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.reasons, self.cause = reasons or {}, cause or message


class UnsupportedError(Exception):
    """The model does something that a graph cannot honour. If `final`, another route would only overlook it."""

    def __init__(self, reason: str, advice: str, final: bool = False) -> None:
        super().__init__(reason)
        self.advice, self.final = advice, final
