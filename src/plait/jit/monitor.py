"""Watching the calls of a compiled function: counting, logging and warning of its traces."""

import contextlib
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from plait._torch.profiler import is_profiling, profiler_event
from plait.backends.events import duration, logger, timed, totals
from plait.ir import Source, located, user_source, warn_once
from plait.ir.threads import Local
from plait.jit.budget import Budget
from plait.jit.loops import CompilingLoop, record_of, running_loop
from plait.jit.reasons import FIRST_CALL, NEW_OUTER_BATCH, Cause, Reason
from plait.tracing.capture import Traced
from plait.tracing.core.formatting import TEXT_ADVICE, formats_text, outside_loggers
from plait.tracing.execute.concretization import warn_of_concretization
from plait.tracing.execute.exchanges import has_exchanged

_MOST_SUBJECTS = 32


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
    trace_seconds: float = 0.0
    compile_seconds: float = 0.0
    # The number of traces for each cause and subject, and the latest reason and calling line.
    traces: Counter[Hashable] = field(default_factory=Counter)
    latest: dict[Hashable, tuple[Reason, Source | None]] = field(default_factory=dict)

    def add(self, reason: Reason) -> int:
        """Count a trace, and return how many there have been for its subject."""
        subject: Hashable = reason.cause, reason.subject or reason.text
        if subject not in self.traces and len(self.traces) >= _MOST_SUBJECTS:
            subject = None
        self.traces[subject] += 1
        self.latest[subject] = reason, reason.source or user_source()
        return self.traces[subject]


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
        self._values_to_warn = 1  # how many new values one line must read for a warning
        self._changing_read: Source | None = None  # the line to warn of, after the trace
        self._skips = 0  # how many calls will run uncompiled without a look into the cache
        self._made_in = running_loop() if may_give_up else None
        self._loop: CompilingLoop | None = None  # its record, while the first call is traced
        self._batches: deque[tuple[int, ...]] = deque(maxlen=64)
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
            if self._skips > 0:
                self._skips, self._latest_miss = self._skips - 1, self.tally.calls
                raise RunUncompiled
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

    def _admit(self, key: Hashable, was_traced: bool, why: Callable[[], Reason]) -> Reason:
        """Count a cache miss. Return the reason to trace it, `why()`, or raise `RunUncompiled`."""
        hits, self._latest_miss = self.tally.calls - self._latest_miss - 1, self.tally.calls
        self.budget.repay(max(hits, 0))
        if self.budget.is_spent:
            if not self.budget.allows_attempt(key, was_traced):
                self._skips = self.budget.lookups_to_skip()
                raise RunUncompiled
            return why()
        reason = why()
        if self.may_give_up and not self.budget.charge(reason):
            count = f"{self.tally.traces.total()} times in {self.tally.calls} calls"
            problem = f"`{self.name}` was traced {count}, because {reason.text}."
            logger.info("%s Calls that have no trace will run uncompiled.", problem)
            advice = f"Calls that have no trace will run uncompiled. {reason.cause.value}"
            self.warn(f"compile: {problem}", advice, reason.source)
            raise RunUncompiled
        return reason

    def note_batches(self, sizes: tuple[int, ...]) -> None:
        """Count a hit inside uncompiled `vmap`s, which compile for each of their `sizes`."""
        if sizes not in self._batches:
            if self._batches:
                self.tally.add(self._admit(sizes, False, lambda: NEW_OUTER_BATCH))
            self._batches.append(sizes)

    def warn(self, problem: str, advice: str, source: Source | None = None) -> None:
        """Warn that the function keeps being traced, unless that has been said."""
        is_known = self._has_warned or _switches.is_excused
        self._has_warned = True
        if not is_known:
            file, line = source = source or user_source() or Source("<plait>", 0)
            warnings.warn_explicit(located(problem, advice, source), UserWarning, file, line)

    def _warn_of_value(self, source: Source) -> None:
        """Warn that a value which Python reads at `source` keeps changing."""
        if formats_text(source):
            problem = "this line formats a value that changes, so each call needs its own trace."
            self.warn(f"compile: {problem}", TEXT_ADVICE, outside_loggers(source))
        elif not (self._has_warned or _switches.is_excused):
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
    ) -> Iterator[Reason]:
        """Enclose a call that missed the cache and is traced, or raise `RunUncompiled`.

        `why()` gives the reason. `was_traced` says whether a call with this `key` has been traced.
        """
        try:
            self._reason = reason = self._admit(key, was_traced, why) if is_counted else why()
        except RunUncompiled:
            if not has_exchanged():  # eager code would send the call's messages again
                raise
            self._reason = reason = why()
        loop, self._made_in = self._made_in, None
        self._loop = None if loop is None else record_of(loop, fn)
        if self._loop is not None and self._loop.skips_next():
            self.budget.is_spent = self._has_warned = True
            raise RunUncompiled
        compile_seconds = totals.compile_seconds
        count = self.tally.add(reason)
        is_due = reason.cause is Cause.TENSOR_VALUE and count >= self._values_to_warn
        self._changing_read = reason.source if is_due else None
        self._warnings = warn_once.cache_info().misses
        with timed(f"plait: first run of {self.name}") as timing:
            yield reason
        self.tally.compile_seconds += totals.compile_seconds - compile_seconds
        self.budget.note_trace(timing.seconds)

    def note_sizes(self, has_integer_sizes: bool) -> None:
        """Warn of the value that caused this trace, unless the trace may have made a size of it."""
        source, self._changing_read = self._changing_read, None
        if source and not has_integer_sizes:
            self._warn_of_value(source)

    def note_trace(self, traced: Traced, seconds: float, is_fallback: bool) -> None:
        """Record that the function's Python has been traced.

        `is_fallback` says that something in it, other than Python state, forbids reuse.
        """
        logger.info(
            "Traced `%s` in %s, because %s.", self.name, duration(seconds), self._reason.text
        )
        self.tally.trace_seconds += seconds
        if traced.optimizer_states:  # a formula may switch after a few steps, as RAdam's does
            self._values_to_warn = 3
        # Such a fallback, as for code that needs real tensors, may have given its own warning.
        self._has_warned |= is_fallback and warn_once.cache_info().misses > self._warnings
        loop, self._loop, tally = self._loop, None, self.tally
        if loop is not None and not is_fallback:  # the graphs of eager runs are all alike
            loop.note(traced.graph, self, lambda: tally.calls)
            if loop.is_wasteful and not loop.has_warned:
                loop.has_warned = True
                problem = f"compile: `{self.name}` is compiled anew on each iteration of a loop."
                self.warn(
                    problem, "Call plait.compile once, outside the loop, and keep the result."
                )
