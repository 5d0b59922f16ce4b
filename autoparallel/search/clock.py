"""The time that one search for a plan may take."""

from __future__ import annotations

import time

from autoparallel.search.infeasible import out_of_time

# Even a first plan takes a few passes over the graph. So that a short limit, or a busy machine, still gives one for any
# usual model, the search gives up only after it has computed for this long.
_LEAST_CPU_SECONDS = 10.0


class Clock:
    """The time limit of one search, which starts to run when the clock is made."""

    def __init__(self, time_limit: float) -> None:
        self.deadline, self._cpu_deadline = time.monotonic() + time_limit, time.process_time() + _LEAST_CPU_SECONDS

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self) -> None:
        """Raise TimeoutError if it is too late to go on towards a first plan."""
        if self.seconds_left < 0 and time.process_time() > self._cpu_deadline:
            raise out_of_time()
