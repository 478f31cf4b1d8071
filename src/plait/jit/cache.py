"""The trace cache of a compiled function.

Traces are keyed on the arguments' structure and types, and on PyTorch's modes. An entry with the
call's key is reused if its guards hold: the Python state that the function can reach, the types of
the tensors that it captured, and any values that it concretized. Otherwise the function is traced.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import NAMES, Choice
from plait.ir import Source, located, user_source, warn_once
from plait.ir.threads import new_lock
from plait.jit.strides import MemoryOrderProgram, in_memory_order
from plait.ops.checks import GuardMiss, guarding
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.capture import Traced, capture, clone_written, unfreeze, write_back
from plait.tracing.core.aliases import has_alias
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.trace import Traceable, tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.concretization import warn_of_concretization
from plait.tracing.execute.program import Program
from plait.tracing.guards.code_watcher import Reads
from plait.tracing.guards.conditions import Difference
from plait.tracing.guards.snapshot import CallFindings, Snapshot, WatchedCall
from plait.tracing.rng.draws import may_reseed, outcome_of, rewound_on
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


def _metadata(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    with _torch.without_torch_function():  # a subclass may refuse methods that it does not know
        return tuple([(x.shape, x.dtype, x.device, x.requires_grad, x.stride()) for x in tensors])


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    with _torch.without_torch_function():
        return [int(x.storage_offset()) for x in tensors]


def _modes() -> tuple[Any, ...]:
    """Return the thread's settings that a trace depends on."""
    autocast = _torch.is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )
    # In forward mode, code that calls autograd may conclude from `requires_grad` that no derivative
    # is wanted, and take another path. In a `try`, a factorisation must raise while it is traced.
    is_forward = is_caught = False
    if (outer := tracing.trace) is not None:
        is_forward = any(trace.options.is_forward for trace in outer.lineage())
        is_caught = may_be_caught(outer)
    device = _torch.default_device() if _torch.function_mode_count() else None
    dtype = torch.get_default_dtype()
    return (
        torch.is_grad_enabled(),
        dtype,
        device,
        autocast,
        is_forward,
        is_caught,
        _torch.tool_state(),
    )


class CacheEntry:
    """A trace that is ready to run, with the guards that say which calls it is valid for."""

    def __init__(self, traced: Traced, arguments: Sequence[Tensor], snapshot: Snapshot) -> None:
        kept = traced.output_flags([True] * (traced.num_results + len(traced.written)))
        self.program = traced.program(with_outputs(traced.graph, kept))
        self.strided = memory_order_program(self.program, traced)
        self.num_results, self.written = traced.num_results, traced.written
        self.static = traced.static
        self.has_guards = traced.has_guards
        self.snapshot = snapshot
        self.draws, self.history = traced.draws, traced.history
        self._has_effects = bool(self.written) or self.history.changes_arguments
        self.read_versions = traced.read_versions
        self.captured = _captured(traced, len(arguments))
        # The positions of the written tensors, not counting the draws.
        self.written_operands = [i - sum(j < i for j in self.draws) for i in self.written]
        self.captured_metadata = _metadata(self.captured)
        # Where the operands lie in their storages, if the function depends on that.
        self.offsets = _offsets([*arguments, *self.captured]) if traced.depends_on_offsets else None
        self._modes: tuple[Any, ...] = ()
        self._tensor_guard: Callable[..., bool] | None = None
        self.is_stale = False  # whether the snapshot failed when it was last checked
        self.patterns: Any = None  # the caller's generated code for the arguments and results

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether the trace is valid for a call that has this entry's key."""
        is_like = not self.captured or _metadata(self.captured) == self.captured_metadata
        return self._state_holds(arguments) and is_like

    def prepare_quick_match(self, arguments: Sequence[Tensor]) -> bool:
        """Set up `matches_quickly` for arguments like these, for which the trace is valid.

        Returns False if that is not possible for these tensors.
        """
        self._modes = _modes()
        self._tensor_guard = _torch.likeness_test([*arguments, *self.captured])
        return self._tensor_guard is not None

    def matches_quickly(self, arguments: Sequence[Any]) -> bool:
        """Check all but the arguments' structure, without a key. It is stricter than `holds`."""
        tensor_guard = self._tensor_guard
        return (
            tensor_guard is not None
            and tracing.trace is None
            and tensor_guard(*arguments, *self.captured)
            and _modes() == self._modes
            and self._state_holds(arguments)
        )

    def _state_holds(self, arguments: Sequence[Tensor]) -> bool:
        self.is_stale = is_stale = not self.snapshot.holds()
        if is_stale:
            return False
        if self.offsets and self.offsets != _offsets([*arguments, *self.captured]):
            return False
        if self.read_versions and any(
            _torch.version_of(x) != seen for x, seen in self.read_versions
        ):
            return False
        return not self.written or not self.writes_to_an_alias(arguments)

    def writes_to_an_alias(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether a tensor that the trace writes to shares memory with another operand."""
        return has_alias([*arguments, *self.captured], self.written_operands)

    def mismatch_reason(self) -> str:
        """Return, for `explain`, why the trace was not valid for a call with its key."""
        if not self.snapshot.holds():
            return self.snapshot.change()
        if self.offsets:
            return "the function depends on storage offsets, which may have changed"
        if self.has_guards:
            return "a value that Python read from a tensor changed"
        return "a tensor that it captures changed its shape, or one that it writes to is aliased"

    def run(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the results for these arguments, with new random draws, and make the writes."""
        if not (self.draws or self.strided or self._has_effects):
            return self.program(*arguments, *self.captured)
        operands = [*arguments, *self.captured]
        for position, draw in self.draws.items():
            operands.insert(position, outcome_of(tracing.trace, draw))
        return self.run_on(operands)

    def run_on(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Like `run`, but given all the operands: the arguments, captured tensors and draws."""
        if not self._has_effects:
            return self._runnable()(*operands)
        unfreeze(operands, self.history.unfrozen)
        outputs = self._runnable()(*clone_written(operands, self.written))
        write_back(operands, self.written, outputs[self.num_results :])
        self.history.apply_to_arguments(operands)
        return outputs[: self.num_results]

    def _runnable(self) -> Callable[..., Sequence[Tensor]]:
        if self.strided is None or tracing.trace or _torch.has_dual_level():
            return self.program
        return self.program if _torch.dispatch_mode_count() else self.strided


def memory_order_program(program: Program, traced: Traced) -> MemoryOrderProgram | None:
    """Return a variant of `program` that avoids copying strided tensors, or None.

    It may replace `program` only outside any trace, dispatch mode and forward-mode autograd.
    """
    if type(program) is not Program:
        return None
    if program.backend not in NAMES or any(isinstance(x, Tracer) for x in traced.operands):
        return None
    skipped = {*traced.written, *traced.draws}
    with _torch.without_torch_function():
        return in_memory_order(program, traced.operands, traced.layouts, skipped)


def _captured(traced: Traced, arguments: int) -> list[Tensor]:
    """Return the operands that are neither among the first `arguments` nor random draws."""
    return [x for i, x in enumerate(traced.operands) if i >= arguments and i not in traced.draws]


class TraceCache:
    """The traces of one compiled function."""

    def __init__(self, backend: Choice, check: bool) -> None:
        self.backend, self.check = backend, check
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
        key = (key, _metadata(arguments), _modes())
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
        found = call.finish(_captured(traced, len(arguments)), traced.guarded_state)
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
    captured = _captured(traced, arguments)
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
