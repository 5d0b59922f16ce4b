"""The result of one of the checks that `doctor` runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autoparallel.plans.report.failures import describe_error


class Finding(NamedTuple):
    name: str
    status: str
    text: str

    @property
    def failed(self) -> bool:
        return self.status == "FAILED"

    def __str__(self) -> str:
        return f"{self.status:7} {self.name:18} {self.text}"


class Absent(Exception):
    """Raised by a check whose part is missing, but is one that a working installation may lack."""


def attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Absent as absent:
        return Finding(name, "absent", str(absent))
    except Exception as error:  # a broken installation may raise anything
        return Finding(name, "FAILED", describe_error(error))
