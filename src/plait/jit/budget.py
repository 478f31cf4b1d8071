"""When tracing has stopped paying, and when to try it again.

Each trace is a debt, which cache hits repay. Once the debt is too large, a call that misses the
cache runs uncompiled. Such calls are traced only if they keep coming, and ever more rarely.
"""

import time
from collections.abc import Hashable

from plait.jit.reasons import Cause, Reason

_HITS_PER_TRACE = 50  # that repay it
_MOST_DEBT_PER_SUBJECT = 8
_MOST_DEBT = 16
_MOST_SINGLE_USES = 5  # on consecutive calls, for a known reason
# How often a call must have run uncompiled to be traced. It doubles with each such trace.
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 1024
# A call whose key has been traced in vain waits also until this many times that trace's duration.
_IDLE_FACTOR = 30
_HITS_TO_RECOVER = 200  # in a row
# After each run of this many misses, one more call in a row skips the lookup, up to a limit.
_MISSES_PER_SKIP, _MOST_SKIPS = 32, 12
_MOST_KEYS = 1024


class Budget:
    """The debt of one compiled function."""

    def __init__(self) -> None:
        self.is_spent = False
        self._debts: dict[Hashable, float] = {}  # by cause and subject
        self._single_uses = 0
        self._streak = 0  # of misses, since the budget was spent or the latest hit
        self._patience = _LEAST_PATIENCE
        self._next_attempt = 0.0
        self._misses: dict[
            int, int
        ] = {}  # in a row, by the hash of a key, once the budget is spent

    def repay(self, hits: int) -> None:
        """Count the cache hits that came between the last miss and this one."""
        if not hits:
            return
        self._single_uses, self._streak, share = 0, 0, hits / _HITS_PER_TRACE
        self._debts = {x: debt - share for x, debt in self._debts.items() if debt > share}
        if hits >= _HITS_TO_RECOVER:
            self.is_spent, self._patience, self._misses = False, _LEAST_PATIENCE, {}

    def charge(self, reason: Reason) -> bool:
        """Add a trace to the debt and return True, or return False if that is too large."""
        if reason.cause is Cause.SET_UP:
            return True
        debt = self._debts.get(subject := (reason.cause, reason.subject), 0)
        self._single_uses = self._single_uses + 1 if reason.cause is Cause.SINGLE_USE else 0
        self.is_spent = (
            debt + 1 > _MOST_DEBT_PER_SUBJECT
            or sum(self._debts.values()) + 1 > _MOST_DEBT
            or self._single_uses >= _MOST_SINGLE_USES
        )
        self._debts[subject] = debt + (not self.is_spent)
        return not self.is_spent

    def allows_attempt(self, key: Hashable, was_traced: bool) -> bool:
        """Count a miss after the budget is spent, and return whether to trace it all the same.

        If the key `was_traced` already, only a trace can tell whether the calls have settled.
        """
        self._streak += 1
        if len(self._misses) >= _MOST_KEYS:
            self._misses.clear()
        misses = self._misses[hash(key)] = self._misses.get(hash(key), 0) + 1
        if misses < self._patience or (was_traced and time.monotonic() < self._next_attempt):
            return False
        self._streak = self._streak if was_traced else 0
        self._misses[hash(key)], self._patience = 0, min(2 * self._patience, _MOST_PATIENCE)
        return True

    def lookups_to_skip(self) -> int:
        """Return how many calls to run uncompiled at once. A lookup can cost more than they do."""
        return min(self._streak // _MISSES_PER_SKIP, _MOST_SKIPS)

    def note_trace(self, seconds: float) -> None:
        """Record that a call which was traced has ended, and how long it took."""
        self._next_attempt = time.monotonic() + _IDLE_FACTOR * seconds

    def allows_value_guards(self, key: Hashable) -> bool:
        """Return whether to try entries that must run to find out if they are valid."""
        misses = self._misses.get(hash(key), 0) if self.is_spent else 0
        return misses < 2 or misses % 32 == 0

    def note_hit(self, key: Hashable) -> None:
        """Record that such an entry was valid."""
        if self.is_spent:
            self._misses.pop(hash(key), None)
