"""Falling back to one thread for a while when other programs occupy the cores.

OpenMP ends a region only when every thread of its team has arrived. If one is descheduled, a call
of a tenth of a millisecond takes a scheduler's time slice, or several. After such a stall all
kernels run on one thread for a while, with exponential backoff. The slices of a batch stay the
same, and so do the results.
"""

from time import perf_counter

_SHORTEST_STALL = 4e-4  # seconds. Waking a thread on an idle core takes less.
_TOLERATED_SHARE = 0.05  # of the time since the last pause, that a stall may take
_LARGEST_BACKOFF = 64  # a pause is at most this many times as long as its stall
_LONGEST_PAUSE = 0.25  # seconds


class OversubscriptionMonitor:
    """Decides whether calls use other threads. Callers may race on it, which affects only speed."""

    def __init__(self) -> None:
        self._pause_ends = 0.0
        self._backoff = 1

    def is_oversubscribed(self) -> bool:
        """Return whether the next call should use one thread."""
        return perf_counter() < self._pause_ends

    def record(self, stall: float) -> None:
        """Note that a call has just waited `stall` seconds for threads that were not running."""
        if stall < _SHORTEST_STALL:
            return
        now = perf_counter()
        is_rare = stall < _TOLERATED_SHARE * (now - self._pause_ends)
        self._backoff = 1 if is_rare else min(4 * self._backoff, _LARGEST_BACKOFF)
        self._pause_ends = now + min(self._backoff * stall, _LONGEST_PAUSE)


monitor = OversubscriptionMonitor()
