"""The trace cache of a compiled function.

Traces are keyed on the arguments' structure and types, and on PyTorch's modes. An entry with the
call's key is reused if its guards hold: the Python state that the function can reach, the types of
the tensors that it captured, and any values that it concretized. Otherwise the function is traced.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.backends import Choice
from plait.ir import Source, located, user_source, warn_once
from plait.ir.threads import new_lock
from plait.jit.entry import CacheEntry, captured_by, current_modes, metadata_of
from plait.ops.checks import GuardMiss, guarding
from plait.tracing.capture import Traced, capture
from plait.tracing.core.aliases import has_alias
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.trace import Traceable, tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.concretization import warn_of_concretization
from plait.tracing.guards.code_watcher import Reads
from plait.tracing.guards.conditions import Difference
from plait.tracing.guards.snapshot import CallFindings, WatchedCall
from plait.tracing.rng.draws import may_reseed, rewound_on
from plait.transforms.inputs_outputs import with_outputs

_MAX_KEYS = 64
_MAX_ENTRIES_PER_KEY = 4
# A function may change its state on its first calls, to set it up. It warns after this many.
_SETTLING_CALLS = 3
_CHANGED_STATE = (
    "compile: the function changes Python state that it reads ({}), so each call needs its own "
    "trace.",
    "The answer is right, but slow. Make the change outside the function, or keep it in a tensor.",
)
_UNGUARDED = (
    "compile: the function reads {}. No guard can see that change, so later calls reuse what this "
    "call read.",
    "If the result depends on it, read it outside the function and pass the value in.",
)
_SLOW_GUARD = (
    "compile: the function reads `{}`, which is so large that checking it slows each call.",
    "Keep it in a tensor, or pass in the part that the function needs.",
)
_CARRIED_STATE = (
    "compile: the function replaces a tensor that it reads, or adds to a list of them, "
    "so each call needs its own trace.",
    "The answer is right, but slow. Update the tensor in place, or pass it in and return it.",
)
_KEPT_TENSOR = (
    "compile: the function stores a tensor outside itself, which later calls will not do.",
    "That tensor will keep this call's value. If you read it, return it or use copy_() instead.",
)
_FUNCTION_MODE = (
    "compile: a TorchFunctionMode must see every call, so each call needs its own trace.",
    "The answer is right, but slow. Enter the mode inside the compiled function.",
)
_HIDDEN_RESULTS = (
    "compile: the function returns tensors inside a {}, so each call needs its own trace.",
    "The answer is right, but slow. Return them in a tuple, a dict or a dataclass.",
)


class TraceCache:
    """The traces of one compiled function.

    `backend`, `check` and `dynamic` are the options of `compile`. `name` is the function's.
    """

    def __init__(
        self, backend: Choice, check: bool, dynamic: bool | None = None, name: str = ""
    ) -> None:
        self.backend, self.check, self.dynamic, self.name = backend, check, dynamic, name
        self._entries: dict[Hashable, list[CacheEntry]] = {}
        self._lock = new_lock()
        # For each key whose latest traces changed the state that they read: how many did so in a
        # row, and what the last one read.
        self._unrepeatable: dict[Hashable, tuple[int, Reads]] = {}
        # For each key, how many of its latest graphs in a row were valid for one call only.
        self._single_use: dict[Hashable, int] = {}
        self._latest_single_uses = 0  # a new key, as for a float that changes, starts from this
        # Why each of the latest traces was made, and the line that called.
        self.history: deque[tuple[str, Source | None]] = deque(maxlen=8)

    def call(
        self, key: Hashable, body: Traceable, arguments: Sequence[Tensor], roots: Sequence[Any]
    ) -> tuple[Sequence[Tensor], Any, CacheEntry | None]:
        """Run `body` on `arguments`, with a cached trace if one is valid.

        `key` stands for the call's other arguments. All Python state that `body` can read must be
        reachable from `roots` or be global. Returns the two results of `body`, and the entry if
        later calls may use its `matches_quickly` and `run` directly.
        """
        key = (key, metadata_of(arguments), current_modes())
        # If an outer trace will be reused, the Python must run, so that its guards cover this code.
        outer = tracing.trace
        may_reuse = outer is None or not any(trace.options.is_reused for trace in outer.lineage())
        for entry in self._entries.get(key, ()) if may_reuse else ():
            if not entry.holds(arguments):
                continue
            if self.check:
                return *self._trace(key, body, arguments, roots, entry), None
            if not entry.has_guards:
                is_quick = outer is None and entry.prepare_quick_match(arguments)
                return entry.run(arguments), entry.static, entry if is_quick else None
            if outer is None:
                try:
                    with guarding(), rewound_on(Exception, entry.draws.values()):
                        return entry.run(arguments), entry.static, None
                except GuardMiss as miss:
                    warn_of_concretization(
                        miss.args[0], "compile", "calls, so each needs its own trace"
                    )
                except Exception:
                    # The error may come from a node before a guard that would have failed. If not,
                    # tracing raises it again.
                    continue
        reason = self._why_trace(key) if may_reuse else "it is part of another compiled function"
        self.history.append((reason, user_source()))
        return *self._trace(key, body, arguments, roots), None

    def _why_trace(self, key: Any) -> str:
        if entries := self._entries.get(key):
            return entries[0].mismatch_reason()
        if key in self._entries:
            return "the trace before it held for one call only"
        latest: Any = next(reversed(list(self._entries)), None)
        if latest is None:
            return "it is the first call"
        if latest[0] != key[0]:
            return "the arguments' structure, or one that is not a tensor, is new"
        for i, (old, new) in enumerate(zip(latest[1], key[1])):
            for name, a, b in zip(
                ("shape", "dtype", "device", "requires_grad", "strides"), old, new
            ):
                if a != b:
                    return f"the {name} of tensor {i} went from {a} to {b}"
        return "the grad mode, autocast, the default dtype or another mode is new"

    @undone_if_interrupted
    def _trace(
        self,
        key: Hashable,
        body: Traceable,
        arguments: Sequence[Tensor],
        roots: Sequence[Any],
        expected: CacheEntry | None = None,
    ) -> tuple[Sequence[Tensor], Any]:
        """Trace `body`, cache the trace if it can be reused, and run it.

        With `check=True`, the new trace is compared with the `expected` entry instead of being
        cached.
        """
        streak, earlier = self._unrepeatable.pop(key, (0, {}))
        # The walk first sees an object while the function runs, when plait may have changed it for
        # the time being. With the reads of the last trace, it gets there before the call.
        call, single_uses = (
            WatchedCall(roots, earlier),
            self._single_use.pop(key, self._latest_single_uses),
        )
        # Watching doubles the time of a trace, and is of use only if the graph can be kept.
        is_watched = single_uses < _SETTLING_CALLS
        with call if is_watched else contextlib.nullcontext():
            traced = capture(body, arguments, is_reused=True)
        self._latest_single_uses = single_uses + 1 if traced.is_single_use else 0
        self._note(self._single_use, key, self._latest_single_uses)
        found = call.finish(captured_by(traced, len(arguments)), traced.guarded_state)
        if expected is not None:
            _check_unchanged(expected, traced, len(arguments))
        traced.is_single_use |= bool(traced.draws) and may_reseed(call.codes)
        # A later call could not put its results into an object that is not a known container.
        if traced.escaped and (holder := traced.static.opaque_leaf()) is not None:
            traced.is_single_use = True
            problem, advice = _HIDDEN_RESULTS
            warn_once(problem.format(type(holder).__name__), advice, user_source())
        if _torch.has_user_function_mode():
            traced.is_single_use = True
            warn_once(*_FUNCTION_MODE, user_source())
        # A trace that changed what it read is wrong for the new state. For the old state, it would
        # not repeat the change.
        if not found.is_repeatable:
            traced.is_single_use = True
            self._note(self._unrepeatable, key, (streak + is_watched, call.codes))
            if found.change is not None and streak + 1 == _SETTLING_CALLS:
                _warn_of_change(found.change, bool(traced.escaped))
        # Compiling a graph that runs only once would cost more than it saves.
        traced.backend = None if traced.is_single_use else self.backend
        # A first call that stores or writes tensors may be initialising something, so is not
        # cached.
        is_steady = key in self._entries or not (traced.escaped or traced.written)
        entry = CacheEntry(traced, arguments, found.snapshot)
        if expected is None:
            is_kept = is_steady and _is_reusable(traced, entry)
            self._keep(key, [entry] if is_kept else [])
            if is_kept:
                _warn_of_limits(found, traced)
        traced.link_escaped(found.stored(traced.escaped))
        del call, found  # they hold the state as it was before the call
        if traced.escaped:
            results = traced.run(traced.graph)[0]
            traced.history.apply_to_arguments(traced.operands)
            return results, traced.static
        return entry.run_on(traced.operands), traced.static

    def _note(self, table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
        with self._lock:
            if len(table) >= _MAX_KEYS:
                table.clear()
            table[key] = value

    def _keep(self, key: Hashable, entries: list[CacheEntry]) -> None:
        """Put `entries` first among those for `key`, and evict the oldest entries and keys."""
        with self._lock:
            self._entries[key] = (entries + self._entries.pop(key, []))[:_MAX_ENTRIES_PER_KEY]
            if len(self._entries) > _MAX_KEYS:
                del self._entries[next(iter(self._entries))]


def _warn_of_change(change: Difference, has_stored_tensors: bool) -> None:
    if has_stored_tensors and isinstance(change.new, Tensor | list | deque):
        return warn_once(*_CARRIED_STATE, user_source())
    problem, advice = _CHANGED_STATE
    warn_once(problem.format(f"`{change.name}`"), advice, user_source())


def _warn_of_limits(found: CallFindings, traced: Traced) -> None:
    """Warn of what later calls that reuse this trace will miss, or will be slow to check."""
    if found.stored(traced.escaped):
        warn_once(*_KEPT_TENSOR, user_source())
    for (problem, advice), names in (_UNGUARDED, found.unguarded), (_SLOW_GUARD, found.slow):
        for name in names:
            warn_once(problem.format(name), advice, user_source())


def _is_reusable(traced: Traced, entry: CacheEntry) -> bool:
    if traced.is_single_use or any(isinstance(x, Tracer) for x in entry.captured):
        return False
    if traced.has_guards and tracing.trace is not None:
        return False  # only an outermost trace is sure to have its guards in its graph
    return not has_alias(traced.operands, traced.written)


def _check_unchanged(entry: CacheEntry, traced: Traced, arguments: int) -> None:
    """Raise if a new trace differs from the cached one, though that one's guards held."""
    if entry.has_guards or traced.has_guards:
        return  # different concretized values may rightly give a different graph
    kept = traced.output_flags([True] * (traced.num_results + len(traced.written)))
    captured = captured_by(traced, arguments)
    if with_outputs(traced.graph, kept) != entry.program.graph:
        change = "the operations that it performs"
    elif repr(traced.floats) != repr(entry.program.floats):
        change = "a Python float"
    elif traced.draws != entry.draws:
        change = "the distribution of a random number"
    elif not all(a is b or _are_equal(a, b) for a, b in zip(captured, entry.captured)):
        change = "a tensor that it reads"
    else:
        return
    raise RuntimeError(
        located(
            f"compile(check=True): the function has changed in a way that no guard saw: {change}.",
            "Pass what changes as an argument, or keep it in a variable or attribute.",
        )
    )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return not isinstance(a, Tracer) and bool(((a == b) | ((a != a) & (b != b))).all())
