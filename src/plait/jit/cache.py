"""The trace cache of a compiled function.

Traces are keyed on the arguments' structure and types, and on PyTorch's modes. An entry with the
call's key is reused if its guards hold: the Python state that the function can reach, the types of
the tensors that it captured, and any values that it concretized. Otherwise the function is traced,
unless its `Monitor` has found that tracing does not pay.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.backends import Choice
from plait.backends.events import timed
from plait.ir.exported_sizes import active_env
from plait.jit import reasons
from plait.jit.checking import check_unchanged
from plait.jit.entry import CacheEntry, Miss, captured_by, current_modes, metadata_of
from plait.jit.limits import (
    SETTLING_CALLS,
    obstacle_in_operands,
    obstacle_to_reuse,
    warn_of_limits,
)
from plait.jit.monitor import Monitor, RunUncompiled
from plait.jit.reasons import Cause, Reason, UserCall
from plait.jit.shapes import ArgumentShapes, SizeHistory
from plait.jit.slots import Slot, SlotTable
from plait.ops.printing import prints
from plait.tracing.capture import Traced, capture
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.trace import Trace, Traceable, tracing
from plait.tracing.execute.exchanges import exchanging_once
from plait.tracing.execute.paths import KnownPaths
from plait.tracing.guards.snapshot import CallFindings, WatchedCall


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
        self._slots = SlotTable()
        self.sizes = SizeHistory(False if check else dynamic)
        self._prints = False  # whether a trace has called `debug.print`
        self._single_uses = 0  # how many of the latest graphs in a row were valid for one call only

    @exchanging_once
    def call(
        self,
        key: Hashable,
        body: Traceable,
        arguments: Sequence[Tensor],
        roots: Sequence[Any],
        invocation: UserCall,
        tried: Miss | None = None,
    ) -> tuple[Sequence[Tensor], Any, CacheEntry | None]:
        """Run `body` on `arguments`, with a cached trace if one is valid.

        `key` stands for the call's other arguments. All Python state that `body` can read must be
        reachable from `roots` or be global. Returns the two results of `body`, and the entry if
        later calls may use its `matches_quickly` and `run` or `run_guarded` directly. If the caller
        has `tried` one in vain, that does not run again. This must be called inside `monitor.run`,
        since it may raise `RunUncompiled`.
        """
        if active_env() is not None:  # fake tensors and their symbols serve one export only
            traced = capture(body, arguments)
            # A back end's passes keep values only, and the exported program may yet be trained.
            may_train = torch.is_grad_enabled() and any(x.requires_grad for x in traced.operands)
            traced.backend = None if may_train else self.backend
            return traced.run(traced.graph)[0], traced.static, None
        metadata, modes, outer = metadata_of(arguments), current_modes(), tracing.trace
        exact, key = (key, metadata, modes), (key, self.sizes.generalised(metadata), modes)
        # A trace from before some size became symbolic is still valid, and is the faster one.
        keys = [exact, key] if outer is None and metadata != key[1] else [key]
        # If an outer trace will be reused, the Python must run, so that its guards cover this code.
        is_nested = outer is not None and any(x.options.is_reused for x in outer.lineage())
        if outer is not None and not is_nested and self._prints:
            raise RunUncompiled  # a print must know of every `vmap` around it
        missed = paths = None
        for slot, entry in () if is_nested else self._slots.entries(keys):
            is_skipped = entry.has_guards and not self.monitor.budget.allows_value_guards(key)
            if is_skipped or not entry.holds(arguments):
                continue
            if self.check:
                return *self._trace(slot, body, arguments, roots, entry), None
            if not entry.has_guards:
                if outer is not None:
                    self.monitor.note_batches(_batch_sizes(outer))
                is_quick = outer is None and entry.prepare_quick_match(arguments)
                return entry.run(arguments), entry.static, entry if is_quick else None
            if outer is None:
                paths = paths or slot.paths.get(entry)
                outcome = tried if tried and tried.entry is entry else entry.run_guarded(arguments)
                if not isinstance(outcome, Miss):
                    self.monitor.budget.note_hit(key)
                    slot.promote(entry)
                    return outcome, entry.static, entry if entry.may_miss_quickly else None
                if outcome.is_guard:
                    is_path = bool(outcome.source and paths and paths.reads_at(outcome.source))
                    missed = reasons.value_read_at(outcome.source, is_path)

        def why() -> Reason:
            return reasons.NESTED if is_nested else missed or self._why(key, arguments, invocation)

        was_traced = self._slots.get(key) is not None
        with self.monitor.tracing(invocation.fn, key, was_traced, why, not is_nested) as reason:
            slot = self._slots.renewed(key, invocation.facts())
            slot.is_variant = reason.cause in (Cause.SHAPE, Cause.NUMBER)
            return *self._trace(slot, body, arguments, roots, paths=paths), None

    def _why(self, key: Hashable, arguments: Sequence[Tensor], invocation: UserCall) -> Reason:
        """Return why no entry is valid for a call."""
        slot, facts = self._slots.get(key), invocation.facts()
        reason = slot.why_missed(arguments, facts) if slot else self._slots.why_new(key, facts)
        if reason.cause is Cause.SHAPE and tracing.trace is not None:
            return reason._replace(cause=Cause.NESTING)
        if reason.cause is Cause.SHAPE and self.sizes.refusal:
            return reason._replace(text=f"{reason.text}, and {self.sizes.refusal}")
        return reason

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
        slot: Slot,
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
        # What a run that fails has done to Python state can be undone only if it was watched.
        self._single_uses = (
            self._single_uses + 1 if traced.is_single_use and not traced.is_replay else 0
        )
        self._prints |= prints(traced.graph)
        if expected is not None:
            check_unchanged(expected, traced, len(arguments))
        slot.obstacle = obstacle = obstacle_to_reuse(traced, found, call.codes)
        is_fallback = traced.is_single_use or bool(obstacle and not obstacle.cure)
        self.monitor.note_sizes(shapes is not None and shapes.has_integer_sizes)
        self.monitor.note_trace(traced, timing.seconds, is_fallback)
        slot.obstacles = slot.obstacles + is_watched if obstacle else 0
        slot.reads = {} if found.is_repeatable else call.codes
        if obstacle and obstacle.cure and slot.obstacles >= obstacle.patience:
            self.monitor.warn(*obstacle.warning())
        traced.is_single_use = obstacle is not None
        # A first call that stores or writes tensors may be initialising something, so is not
        # cached. One with other sizes or numbers has done that already, unless it fills a cache.
        may_set_up = (
            bool(found.unrepeated(traced.escaped)) if slot.is_variant else traced.has_effects
        )
        is_steady = is_attempt or not (slot.is_new and may_set_up)
        # Compiling a graph that runs only once would cost more than it saves.
        traced.backend = self.backend if is_steady and not obstacle else None
        entry, slot.is_new = CacheEntry(traced, arguments, found.snapshot), False
        entry.shapes = shapes if shapes and shapes.layouts else None
        if expected is None and is_steady and not obstacle:
            slot.obstacle = obstacle_in_operands(traced, entry)
            if slot.obstacle is None:
                slot.keep(entry, paths)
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
    sizes = [x.options.batch.size for x in trace.lineage() if x.options.batch is not None]
    return tuple([size for size in sizes if type(size) is int])
