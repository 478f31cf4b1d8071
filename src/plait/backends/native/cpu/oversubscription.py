"""Falling back to one thread for a while when other programs occupy the cores.

OpenMP waits for every thread of a team. If one is descheduled, a call of a tenth of a millisecond
takes a scheduler's time slice, or several. After a call that was slower than one thread would be,
the kernel runs on one thread for some calls, with exponential backoff. The slices of the batch stay
the same, and so do the results.
"""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_LONGEST_BACKOFF = 256  # calls
_SLACK = 1e-4  # seconds


class OversubscriptionMonitor:
    """Times one kernel's calls. Callers may race on it, which affects only the speed."""

    def __init__(self, seconds_alone: float) -> None:
        self._seconds_alone = seconds_alone  # for a unit of work. A guess, until it is measured.
        self._serial_calls_left = 0
        self._next_backoff = 1

    def call(self, run: Callable[[T], int], team: T, alone: T, work: float) -> int:
        """Return `run(team)`, or `run(alone)` if the team has lately been slower than that."""
        start = perf_counter()
        if self._serial_calls_left > 0:
            self._serial_calls_left -= 1
            result = run(alone)
            self._seconds_alone = (perf_counter() - start) / work
            return result
        result = run(team)
        if perf_counter() - start > 1.5 * work * self._seconds_alone + _SLACK:
            self._serial_calls_left = self._next_backoff
            self._next_backoff = min(2 * self._next_backoff, _LONGEST_BACKOFF)
        else:
            self._next_backoff = max(self._next_backoff // 2, 1)
        return result
