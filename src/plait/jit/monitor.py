"""Watching the calls of a compiled function: counting, logging and warning of its traces."""

import contextlib
import os
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from plait._torch.profiler import is_profiling, profiler_event
from plait.backends.events import duration, logger, timed
from plait.ir import Source, located, user_source, warn_once
from plait.ir.threads import Local
from plait.jit.budget import Budget
from plait.jit.loops import loop_around
from plait.jit.reasons import COMPILED_ANEW, FIRST_CALL, Reason
from plait.tracing.execute.concretization import warn_of_concretization

_MOST_SUBJECTS = 32
_MOST_LOOPS = 256
_MOST_DROPPED = 8  # functions that one loop compiles, calls a few times and drops
_FEW_CALLS = 10


class RunUncompiled(Exception):
    """The call should run the function's Python. `Monitor.run` catches this."""


class _Switches(Local):
    is_eager = False
    is_excused = False  # whether a function around this call has warned that it runs uncompiled


_switches = _Switches()


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Make compiled functions run their Python, on this thread."""
    was_eager, _switches.is_eager = _switches.is_eager, True
    try:
        yield
    finally:
        _switches.is_eager = was_eager


@dataclass
class Tally:
    """What has happened to the calls of one compiled function."""

    calls: int = 0
    uncompiled: int = 0
    seconds: float = 0.0  # in the calls that were traced
    # The number of traces for each cause and subject, and the latest reason and calling line.
    traces: Counter[Hashable] = field(default_factory=Counter)
    latest: dict[Hashable, tuple[Reason, Source | None]] = field(default_factory=dict)

    def add(self, reason: Reason) -> None:
        """Count a trace."""
        subject: Hashable = reason.cause, reason.subject or reason.text
        if subject not in self.traces and len(self.traces) >= _MOST_SUBJECTS:
            subject = None
        self.traces[subject] += 1
        self.latest[subject] = reason, reason.source or user_source()


class Monitor:
    """Decides whether a compiled function traces or runs uncompiled, and tells the user.

    Unless it `may_give_up`, every call that misses the cache is traced.
    """

    def __init__(self, name: str, may_give_up: bool) -> None:
        self.name, self.may_give_up = name, may_give_up
        self.tally, self.budget = Tally(), Budget()
        self._is_disabled = os.environ.get("PLAIT_COMPILE") == "0"
        self._has_warned = False
        self._latest_miss = 0  # the number of that call
        self._reason = FIRST_CALL  # for the latest trace
        self._warnings = 0  # how many had been given, by any code of plait's, when that began

    def run(
        self, compiled: Callable[..., Any], fn: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Return `compiled(args, kwargs)`, or `fn(*args, **kwargs)` if it is to run uncompiled."""
        if _switches.is_eager or self._is_disabled:
            return fn(*args, **kwargs)
        self.tally.calls += 1
        try:
            if not is_profiling():
                return compiled(args, kwargs)
            with profiler_event(f"plait: {self.name}"):
                return compiled(args, kwargs)
        except RunUncompiled:
            self.tally.uncompiled += 1
        was_excused = _switches.is_excused
        try:
            _switches.is_excused = was_excused or self._has_warned
            return fn(*args, **kwargs)
        finally:
            _switches.is_excused = was_excused

    def _admit(
        self, fn: Callable[..., Any], key: Hashable, was_traced: bool, why: Callable[[], Reason]
    ) -> Reason:
        """Count a cache miss. Return the reason to trace it, `why()`, or raise `RunUncompiled`."""
        hits, self._latest_miss = self.tally.calls - self._latest_miss - 1, self.tally.calls
        self.budget.repay(max(hits, 0))
        if self.budget.is_spent:
            if not self.budget.allows_attempt(key, was_traced):
                raise RunUncompiled
            return why()
        reason = why()
        if self.may_give_up and reason is FIRST_CALL:
            self._check_loop(fn)
        if self.may_give_up and not self.budget.charge(reason):
            self._give_up(reason, f"{self.tally.traces.total()} times in {self.tally.calls} calls")
        return reason

    def _check_loop(self, fn: Callable[..., Any]) -> None:
        """Give up if the running loop has compiled this code many times, each for a few calls."""
        if (key := loop_around(fn)) is None:
            return
        if len(_loops) >= _MOST_LOOPS:
            _loops.clear()
        loop = _loops.setdefault(key, _CompilingLoop())
        is_trap = sum(not ref() and x.calls <= _FEW_CALLS for ref, x in loop.made) >= _MOST_DROPPED
        loop.made.append((weakref.ref(self), self.tally))
        if is_trap:
            self._has_warned, loop.has_warned = loop.has_warned, True
            self.budget.is_spent = True
            self._give_up(COMPILED_ANEW, f"{len(loop.made) - 1} times")

    def _give_up(self, reason: Reason, count: str) -> None:
        problem = f"compile: `{self.name}` was traced {count}, because {reason.text}."
        if not self._has_warned:
            logger.info("%s Calls that have no trace run uncompiled.", problem)
        advice = f"Calls that have no trace will run uncompiled. {reason.cause.value}"
        self.warn(problem, advice, reason.source)
        raise RunUncompiled

    def warn(self, problem: str, advice: str, source: Source | None = None) -> None:
        """Warn that the function keeps being traced, unless that has been said."""
        is_known = self._has_warned or _switches.is_excused
        self._has_warned = True
        if not is_known:
            file, line = source = source or user_source() or Source("<plait>", 0)
            warnings.warn_explicit(located(problem, advice, source), UserWarning, file, line)

    def warn_of_value(self, source: Source | None) -> None:
        """Warn that a value which Python read at `source` has changed."""
        if not (self._has_warned or _switches.is_excused):
            warn_of_concretization(source, "compile", "calls, so each needs its own trace")
        self._has_warned = True

    @contextlib.contextmanager
    def tracing(
        self,
        fn: Callable[..., Any],
        key: Hashable,
        was_traced: bool,
        why: Callable[[], Reason],
        is_counted: bool,
    ) -> Iterator[None]:
        """Enclose a call that missed the cache and is traced, or raise `RunUncompiled`.

        `why()` gives the reason. `was_traced` says whether a call with this `key` has been traced.
        """
        self._reason = reason = self._admit(fn, key, was_traced, why) if is_counted else why()
        self.tally.add(reason)
        self._warnings = warn_once.cache_info().misses
        with timed(f"plait: first run of {self.name}") as timing:
            yield
        self.tally.seconds += timing.seconds
        self.budget.note_trace(timing.seconds)

    def log_trace(self, seconds: float, is_single_use: bool) -> None:
        """Record that the function's Python has been traced."""
        logger.info(
            "Traced `%s` in %s, because %s.", self.name, duration(seconds), self._reason.text
        )
        # A fallback that makes a trace single-use, as a batch that splits does, gives its own cure.
        self._has_warned |= is_single_use and warn_once.cache_info().misses > self._warnings


class _CompilingLoop:
    """The latest functions that one loop has compiled from the same code."""

    def __init__(self) -> None:
        self.made: deque[tuple[weakref.ref[Monitor], Tally]] = deque(maxlen=4 * _MOST_DROPPED)
        self.has_warned = False


_loops: dict[Hashable, _CompilingLoop] = {}
