"""The trace cache of a compiled function.

Traces are keyed on the arguments' structure and types, and on PyTorch's modes. An entry with the
call's key is reused if its guards hold: the Python state that the function can reach, the types of
the tensors that it captured, and any values that it concretized. Otherwise the function is traced,
unless its `Monitor` has found that tracing does not pay.
"""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from plait.backends import Choice
from plait.backends.events import timed
from plait.ir.exported_sizes import active_env
from plait.ir.threads import new_lock
from plait.jit import reasons
from plait.jit.checking import check_unchanged
from plait.jit.entry import CacheEntry, captured_by, current_modes, metadata_of
from plait.jit.limits import (
    SETTLING_CALLS,
    Obstacle,
    obstacle_in_operands,
    obstacle_to_reuse,
    warn_of_limits,
)
from plait.jit.monitor import Monitor, RunUncompiled
from plait.jit.reasons import Cause, Invocation, Reason
from plait.jit.shapes import ArgumentShapes, SizeHistory
from plait.ops.checks import GuardMiss, guarding
from plait.ops.printing import prints
from plait.tracing.capture import Traced, capture
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.trace import Trace, Traceable, tracing
from plait.tracing.execute.exchanges import exchanging_once
from plait.tracing.execute.paths import KnownPaths
from plait.tracing.guards.code_watcher import Reads
from plait.tracing.guards.snapshot import CallFindings, WatchedCall
from plait.tracing.rng.draws import may_reseed, rewound_on

_MAX_KEYS = 64
_MAX_ENTRIES_PER_KEY = 8
_MAX_WITH_VALUE_GUARDS = 4  # such an entry must run to find out whether it is valid


@dataclass
class _Slot:
    """The entries for one key, and what its latest traces showed."""

    facts: reasons.Facts  # of the latest call that was traced
    entries: list[CacheEntry] = field(default_factory=list)
    is_new: bool = True  # whether no trace has ended yet
    obstacle: Obstacle | None = None  # if the latest trace was valid for one call only
    obstacles: int = 0  # how many traces in a row had one
    reads: Reads = field(default_factory=dict)  # of the latest trace, if it changed what it read
    paths: dict[CacheEntry, KnownPaths] = field(default_factory=dict)  # through each one's `vmap`s


class TraceCache:
    """The traces of one compiled function.

    `backend`, `check` and `dynamic` are the options of `compile`. `name` is the function's.
    """

    def __init__(
        self, backend: Choice, check: bool, dynamic: bool | None = None, name: str = ""
    ) -> None:
        self.backend, self.check, self.dynamic, self.name = backend, check, dynamic, name
        # A user's own compiler must get every graph.
        self.monitor = Monitor(name, may_give_up=isinstance(backend, str))
        self._slots: dict[Hashable, _Slot] = {}
        self.sizes = SizeHistory(False if check else dynamic)
        self._lock = new_lock()
        self._prints = False  # whether a trace has called `debug.print`
        self._single_uses = 0  # how many of the latest graphs in a row were valid for one call only

    @exchanging_once
    def call(
        self,
        key: Hashable,
        body: Traceable,
        arguments: Sequence[Tensor],
        roots: Sequence[Any],
        invocation: Invocation,
    ) -> tuple[Sequence[Tensor], Any, CacheEntry | None]:
        """Run `body` on `arguments`, with a cached trace if one is valid.

        `key` stands for the call's other arguments. All Python state that `body` can read must be
        reachable from `roots` or be global. Returns the two results of `body`, and the entry if
        later calls may use its `matches_quickly` and `run` directly. This must be called inside
        `monitor.run`, since it may raise `RunUncompiled`.
        """
        if active_env() is not None:  # fake tensors and their symbols serve one export only
            traced = capture(body, arguments)
            traced.backend = self.backend
            return traced.run(traced.graph)[0], traced.static, None
        key = (key, self.sizes.generalised(metadata_of(arguments)), current_modes())
        slot, missed, paths = self._slots.get(key), None, None
        # If an outer trace will be reused, the Python must run, so that its guards cover this code.
        outer = tracing.trace
        may_reuse = outer is None or not any(trace.options.is_reused for trace in outer.lineage())
        if outer is not None and may_reuse and self._prints:
            raise RunUncompiled  # a print must know of every `vmap` around it
        for entry in slot.entries if slot and may_reuse else ():
            assert slot is not None
            if entry.has_guards and not self.monitor.budget.allows_value_guards(key):
                continue
            if not entry.holds(arguments):
                continue
            if self.check:
                return *self._trace(slot, body, arguments, roots, entry), None
            if outer is not None:
                self.monitor.note_batches(_batch_sizes(outer))
            if not entry.has_guards:
                is_quick = outer is None and entry.prepare_quick_match(arguments)
                return entry.run(arguments), entry.static, entry if is_quick else None
            if outer is None:
                paths = paths or slot.paths.get(entry)
                try:
                    with guarding(), rewound_on(Exception, entry.draws.values()):
                        results = entry.run(arguments)
                    self.monitor.budget.note_hit(key)
                    slot.entries = [entry, *(x for x in slot.entries if x is not entry)]
                    return results, entry.static, None
                except GuardMiss as miss:
                    (source,) = miss.args
                    is_path = bool(source and paths and paths.reads_at(source))
                    missed = reasons.value_read_at(source, is_path)
                except Exception:
                    # The error may come from a node before a guard that would have failed. If not,
                    # tracing raises it again.
                    continue

        def why() -> Reason:
            if not may_reuse:
                return reasons.NESTED
            reason = missed or self._why_trace(key, invocation, arguments)
            is_nested = outer is not None and reason.cause is Cause.SHAPE
            return reason._replace(cause=Cause.NESTING) if is_nested else reason

        with self.monitor.tracing(invocation.fn, key, slot is not None, why, may_reuse):
            slot = self._slot_for(key, invocation)
            return *self._trace(slot, body, arguments, roots, paths=paths), None

    def _why_trace(self, key: Any, invocation: Invocation, arguments: Sequence[Tensor]) -> Reason:
        with self._lock:
            slots: list[tuple[Any, _Slot]] = [*reversed(self._slots.items())]
        if (slot := self._slots.get(key)) is not None:
            if slot.obstacle is not None:
                return slot.obstacle.reason()
            if not slot.entries:
                return reasons.AFTER_SET_UP
            failures = [x.shapes and x.shapes.mismatch(arguments) for x in slot.entries]
            if all(failures):
                return reasons.size_change(str(failures[0]), slot.facts, invocation.facts())
            fitting = next(x for x, failure in zip(slot.entries, failures) if not failure)
            text = fitting.mismatch_reason()
            if text.startswith("a number in the arguments"):  # the guards do not know its name
                return reasons.number_change(slot.facts, invocation.facts())
            return reasons.state_change(text)
        if not slots:
            return reasons.FIRST_CALL
        if any(other[:-1] == key[:-1] for other, _ in slots):
            return reasons.NEW_MODE
        reason = reasons.difference([slot.facts for _, slot in slots[:16]], invocation.facts())
        if reason.cause is Cause.SHAPE and self.sizes.refusal:
            return reason._replace(text=f"{reason.text}, and {self.sizes.refusal}")
        return reason

    def _slot_for(self, key: Hashable, invocation: Invocation) -> _Slot:
        """Return the slot for `key` as the newest one, and evict the oldest if there are many."""
        facts = invocation.facts()
        with self._lock:
            slot = self._slots[key] = self._slots.pop(key, _Slot(facts))
            if len(self._slots) > _MAX_KEYS:
                del self._slots[next(iter(self._slots))]
        slot.facts = facts
        return slot

    def capture(
        self,
        body: Traceable,
        arguments: Sequence[Tensor],
        call: WatchedCall,
        is_watched: bool = True,
    ) -> tuple[Traced, CallFindings, ArgumentShapes | None]:
        """Trace `body` with symbols for the sizes that have changed. Nothing is cached or run."""
        shapes = self.sizes.shapes(arguments, metadata_of(arguments))
        with call if is_watched else contextlib.nullcontext():
            traced = capture(body, arguments, is_reused=True, shapes=shapes)
        self.sizes.note(shapes)
        found = call.finish(captured_by(traced, len(arguments)), traced.guarded_state)
        return traced, found, shapes

    @undone_if_interrupted
    def _trace(
        self,
        slot: _Slot,
        body: Traceable,
        arguments: Sequence[Tensor],
        roots: Sequence[Any],
        expected: CacheEntry | None = None,
        paths: KnownPaths | None = None,
    ) -> tuple[Sequence[Tensor], Any]:
        """Trace `body`, cache the trace in `slot` if it can be reused, and run it.

        With `check=True`, the new trace is compared with the `expected` entry instead of being
        cached. The new trace covers the `paths` too.
        """
        is_attempt, paths = self.monitor.budget.is_spent, paths or KnownPaths()
        # Watching doubles the time of a trace, and is of use only if the graph can be kept.
        is_watched = is_attempt or self._single_uses < SETTLING_CALLS
        # The walk first sees an object while the function runs, when plait may have changed it for
        # the time being. With the reads of the last trace, it gets there before the call.
        call = WatchedCall(roots, slot.reads)
        with timed(f"plait: trace {self.name}") as timing:
            traced, found, shapes = self.capture(paths.used_by(body), arguments, call, is_watched)
        self._single_uses = self._single_uses + 1 if traced.is_single_use else 0
        self._prints |= prints(traced.graph)
        if expected is not None:
            check_unchanged(expected, traced, len(arguments))
        self.monitor.note_trace(traced, timing.seconds)
        traced.is_single_use |= any(x.is_random for x in traced.draws.values()) and may_reseed(
            call.codes
        )
        slot.obstacle = obstacle = obstacle_to_reuse(traced, found)
        slot.obstacles = slot.obstacles + is_watched if obstacle else 0
        slot.reads = {} if found.is_repeatable else call.codes
        if obstacle and obstacle.cure and slot.obstacles >= obstacle.patience:
            self.monitor.warn(*obstacle.warning())
        traced.is_single_use = obstacle is not None
        # A first call that stores or writes tensors may be initialising something, so is not
        # cached.
        is_steady = is_attempt or not slot.is_new or not traced.has_effects
        # Compiling a graph that runs only once would cost more than it saves.
        traced.backend = self.backend if is_steady and not obstacle else None
        entry, slot.is_new = CacheEntry(traced, arguments, found.snapshot), False
        entry.shapes = shapes if shapes and shapes.layouts else None
        if expected is None and is_steady and not obstacle:
            slot.obstacle = obstacle_in_operands(traced, entry)
            if slot.obstacle is None:
                most = _MAX_KEYS if entry.shapes else _MAX_ENTRIES_PER_KEY
                most = _MAX_WITH_VALUE_GUARDS if entry.has_guards else most
                slot.entries = [entry, *slot.entries][:most]
                slot.paths = {x: slot.paths.get(x, paths) for x in slot.entries}
                warn_of_limits(found, traced, call.reports)
        traced.link_escaped(found.stored(traced.escaped))
        del call, found  # they hold the state as it was before the call
        with traced.undone_on_error():
            if traced.escaped:
                results = traced.run(traced.graph)[0]
                traced.history.apply_to_arguments(traced.operands)
                return results, traced.static
            return entry.run_on(traced.operands), traced.static


def _batch_sizes(trace: Trace) -> tuple[int, ...]:
    """Return the size of each `vmap` around `trace`, if that is not symbolic."""
    sizes = [x.options.batch.full_size for x in trace.lineage() if x.options.batch is not None]
    return tuple([size for size in sizes if type(size) is int])
