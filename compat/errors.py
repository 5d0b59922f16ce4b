"""The exceptions that a capture raises."""

from __future__ import annotations


class CaptureError(RuntimeError):
    """Raised when no route can capture a model, or when the installed torch is too old.

    Args:
        message: The full explanation. For a failed capture it gives each route's reason and what to try.
        reasons: Why each route that was tried failed, by the route's name.
        cause: The reason in one line. It defaults to `message`.

    Attributes:
        reasons: The `reasons` that were given, or an empty dict.
        cause: The `cause` that was given, or else the message.

    Example:
        >>> import torch
        >>> from compat import CaptureError, capture_joint
        >>> class Branching(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x if x.sum() > 0 else -x
        >>> try:
        ...     capture_joint(Branching(), (torch.randn(4),))
        ... except CaptureError as error:
        ...     print(error.reasons["functorch"])
        Python control flow depends on a tensor's value, which a graph cannot follow
    """

    def __init__(self, message: str, reasons: dict[str, str] | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.reasons, self.cause = reasons or {}, cause or message


class UnsupportedError(Exception):
    """Raised when the model does something that a graph cannot represent.

    `advice` says what to do instead. If `final` is set, no other route is tried, since it would only miss the problem.
    """

    def __init__(self, reason: str, advice: str, final: bool = False) -> None:
        super().__init__(reason)
        self.advice, self.final = advice, final
