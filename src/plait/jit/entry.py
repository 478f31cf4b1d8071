"""An entry of the trace cache: checking that a trace is valid for a call, and running it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch import tensors as _tensors
from plait._torch.precision import PRECISION_FLAGS
from plait.backends import NAMES
from plait.ir import Source
from plait.jit.effects import AliasGuard, GradGuard
from plait.jit.shapes import ArgumentShapes
from plait.jit.strides import MemoryOrderProgram, in_memory_order
from plait.ops.checks import GuardMiss, guarding
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.capture import Traced, clone_written, unfreeze, write_back
from plait.tracing.core.aliases import has_alias, picker
from plait.tracing.core.gradients import is_apart
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.program import Program
from plait.tracing.guards.snapshot import Snapshot
from plait.tracing.rng.draws import outcome_of, rewound_on
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.precision import flags_read


def metadata_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    with _torch.without_torch_function():  # a subclass may refuse methods that it does not know
        return tuple([(x.shape, x.dtype, x.device, x.requires_grad, x.stride()) for x in tensors])


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    with _torch.without_torch_function():
        return [int(x.storage_offset()) for x in tensors]


def current_modes() -> tuple[Any, ...]:
    """Return the thread's settings that a trace depends on."""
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
        _torch.current_gpu(),
        _torch.is_any_autocast_enabled() and _torch.autocast_dtypes(),
        is_forward,
        is_caught,
        _torch.tool_state(),
    )


class CacheEntry:
    """A trace that is ready to run, with the guards that say which calls it is valid for.

    A call's *tensors* are its arguments, then the captured tensors, then the old gradients. With
    the random draws, and in the order of the graph's inputs, they are its operands.
    """

    def __init__(self, traced: Traced, arguments: Sequence[Tensor], snapshot: Snapshot) -> None:
        kept = traced.output_flags([True] * (traced.num_results + len(traced.written)))
        self.program = traced.program(with_outputs(traced.graph, kept))
        self.strided = memory_order_program(self.program, traced)
        self.num_results, self.written = traced.num_results, traced.written
        self.static = traced.static
        self.has_guards = traced.has_guards
        self.snapshot = snapshot
        self.draws, self.history = traced.draws, traced.history
        self.read_versions = traced.read_versions
        self.captured = captured_by(traced, len(arguments))
        self._set_up_effects(traced, len(arguments))
        tensors = [traced.operands[i] for i in self._places if i not in self.draws]
        self.captured_metadata = metadata_of(self.captured)
        # Where the tensors lie in their storages, if the function depends on that.
        self.offsets = _offsets(tensors) if traced.depends_on_offsets else None
        # What the function does to these flags, and so the graph, depends on how it found them.
        names = flags_read(traced.graph)
        self._flags = [(PRECISION_FLAGS[k].read, value) for k, value in traced.flags if k in names]
        self._has_rare_guards = bool(self.offsets or self.read_versions or self._continued)
        self._modes: tuple[Any, ...] = ()
        self._tensor_guard: Callable[..., bool] | None = None
        self.shapes: ArgumentShapes | None = None  # if the key leaves some sizes open
        self.is_stale = False  # whether the snapshot failed when it was last checked
        self.patterns: Any = None  # the caller's generated code for the arguments and results

    def _set_up_effects(self, traced: Traced, arguments: int) -> None:
        gradients, history = traced.gradients, traced.history
        late = dict.fromkeys([*sorted(gradients.operands), *traced.draws])
        order = [*(i for i in range(len(traced.operands)) if i not in late), *late]
        self._places = places = {i: at for at, i in enumerate(order)}  # of each operand
        self._in_order = picker([places[i] for i in range(len(order))])
        self._written_among = picker([*self.written])
        tensors = [traced.operands[i] for i in order if i not in traced.draws]
        self._grads = GradGuard(gradients, places, tensors, arguments) if gradients.slots else None
        self._continued = {i for each in gradients.continuations for i in each.arguments}
        self._surroundings = traced.surroundings
        # Under `vmap`, each example would have to accumulate or communicate.
        self._is_outermost_only = (
            bool(self._continued)
            or traced.surroundings.is_exchanging
            or any(slot.is_accumulated for slot in gradients.slots)
        )
        self._aliases = None
        if self.written:
            fixed = range(arguments, arguments + len(self.captured))
            read = [places[i] for i in _operands_read(traced) if i not in traced.draws]
            self._aliases = AliasGuard(tensors, [places[i] for i in self.written], read, fixed)
        self._delivery = traced.delivery
        self._has_effects = self._is_outermost_only or bool(
            self.written or gradients.slots or history.changes_arguments or history.spent
        )

    @property
    def knows_its_aliases(self) -> bool:
        """Whether a guard can tell if a call's written tensors overlap as the traced ones did."""
        return self._aliases is None or self._aliases.overlaps is not None

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether the trace is valid for a call that has this entry's key."""
        # Calls that alternate between traces with guards in their graphs all come here.
        is_quick = self.has_guards and tracing.trace is None
        if is_quick and self.matches_quickly(arguments):
            return True
        if not self._holds_in_full(arguments):
            return False
        if is_quick:
            self.prepare_quick_match(arguments)
        return True

    def _holds_in_full(self, arguments: Sequence[Tensor]) -> bool:
        if self.shapes is not None and not self.shapes.bind(arguments):
            return False
        if self._is_outermost_only and tracing.trace is not None:
            return False
        tensors = self._guarded_tensors(arguments)
        return (
            self._state_holds()
            and tensors is not None
            and metadata_of(self.captured) == self.captured_metadata
            and (self._grads is None or self._grads.has_layouts(tensors))
            and self._rare_guards_hold(tensors)
            and (self._aliases is None or self._aliases.holds(tensors))
        )

    def prepare_quick_match(self, arguments: Sequence[Tensor]) -> bool:
        """Set up `matches_quickly` for arguments like these, for which the trace is valid.

        Returns False if that is not possible for these tensors.
        """
        self._modes = current_modes()
        tensors = self._tensors_of(arguments)
        self._tensor_guard = (
            self.shapes.test(tensors) if self.shapes else _torch.likeness_test(tensors)
        )
        return self._tensor_guard is not None

    def matches_quickly(self, arguments: Sequence[Any]) -> bool:
        """Check all but the arguments' structure, without a key. It is stricter than `holds`."""
        tensor_guard = self._tensor_guard
        if tensor_guard is None or tracing.trace is not None:
            return False
        tensors = self._guarded_tensors(arguments) if self._grads else [*arguments, *self.captured]
        return (
            tensors is not None
            and tensor_guard(*tensors)
            and current_modes() == self._modes
            and self._state_holds()
            and (not self._has_rare_guards or self._rare_guards_hold(tensors))
            and (self._aliases is None or self._aliases.holds_for_plain(tensors))
        )

    def _tensors_of(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*arguments, *self.captured]
        return tensors + self._grads.read(tensors) if self._grads else tensors

    def _guarded_tensors(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the call's tensors, or None if the owners of gradients are not as they were."""
        tensors = [*arguments, *self.captured]
        return self._grads.completed(tensors) if self._grads else tensors

    def _state_holds(self) -> bool:
        for read, value in self._flags:
            if read() != value:
                return False
        self.is_stale = is_stale = not self.snapshot.holds()
        return not is_stale

    def _rare_guards_hold(self, tensors: Sequence[Tensor]) -> bool:
        if self.offsets and self.offsets != _offsets(tensors):
            return False
        if self._continued and not is_apart(tensors, self._continued):
            return False
        return all(_torch.version_of(x) == seen for x, seen in self.read_versions)

    def writes_to_an_alias(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether a tensor that the trace writes to shares memory with another operand."""
        written = self._aliases.written if self._aliases else ()
        return has_alias(self._tensors_of(arguments), written)

    def mismatch_reason(self) -> str:
        """Return, for `explain`, why the trace was not valid for a call with its key."""
        if not self.snapshot.holds():
            return self.snapshot.change()
        if any(read() != value for read, value in self._flags):
            return "the precision of matrix products or convolutions changed"
        if self._grads and (reason := self._grads.mismatch):
            return reason
        if any(x.requires_grad != was[3] for x, was in zip(self.captured, self.captured_metadata)):
            return "a tensor that it captures was frozen or unfrozen"
        if self.offsets:
            return "the function depends on storage offsets, which may have changed"
        if self.has_guards:
            return "a value that Python read from a tensor changed"
        return "a tensor that it captures changed its shape, or one that it writes to is aliased"

    def run(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the results for these arguments, with new random draws, and make the writes."""
        if not (self.draws or self.strided or self._has_effects):
            return self.program(*arguments, *self.captured)
        if self._surroundings.before:
            self._surroundings.begin()
        tensors = self._tensors_of(arguments)
        for draw in self.draws.values():
            tensors.append(outcome_of(tracing.trace, draw))
        return self.run_on(self._in_order(tensors))

    def run_guarded(self, arguments: Sequence[Tensor]) -> "Sequence[Tensor] | Miss":
        """Like `run`, but check the guards in the graph. A `Miss` leaves everything as it was."""
        try:
            with guarding():
                if not self.draws:
                    return self.run(arguments)
                with rewound_on(Exception, self.draws.values()):
                    return self.run(arguments)
        except GuardMiss as miss:
            return Miss(self, True, *miss.args)
        except Exception:
            # The error may come from a node before a guard that would have failed. If not, tracing
            # raises it again.
            return Miss(self, False)

    @property
    def may_miss_quickly(self) -> bool:
        """Whether a caller may use `matches_quickly` and `run_guarded`, outside the cache."""
        return self._tensor_guard is not None and not self._surroundings.is_exchanging

    def run_on(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Like `run`, but given all the operands."""
        if not self._has_effects:
            return self._runnable()(*operands)
        count, history = self.num_results, self.history
        is_observed = tracing.trace or _torch.has_dual_level() or _torch.dispatch_mode_count()
        if history.is_recorded or is_observed:
            unfreeze(operands, history.unfrozen)
            outputs = self._runnable()(*clone_written(operands, self.written))
            self._delivery.continue_backward(operands, outputs)
            write_back(operands, self.written, outputs[count:])
        else:
            was_enabled = torch.is_grad_enabled()
            try:  # `no_grad` takes longer
                _tensors.set_grad_mode(False)
                outputs = self._run_unrecorded(operands)
            finally:
                _tensors.set_grad_mode(was_enabled)
            if self._continued:
                self._delivery.continue_backward(operands, outputs)
            if self.written:
                _tensors.write_all(self._written_among(operands), outputs[count:])
        if history.changes_arguments:
            history.apply_to_arguments(operands)
        return self._delivery.deliver(operands, outputs[:count])

    def _run_unrecorded(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.strided(*operands) if self.strided else self.program.run(operands)

    def _runnable(self) -> Callable[..., Sequence[Tensor]]:
        if self.strided is None or tracing.trace or _torch.has_dual_level():
            return self.program
        return self.program if _torch.dispatch_mode_count() else self.strided


class Miss(NamedTuple):
    """A run of an entry that was abandoned, at the guard for the line `source` or at an error."""

    entry: CacheEntry
    is_guard: bool
    source: Source | None = None


def _operands_read(traced: Traced) -> list[int]:
    """Return the positions of the operands whose values the graph needs."""
    graph = traced.graph
    used = {x for node in graph.nodes for x in node.inputs}.union(graph.outputs)
    return [i for i, x in enumerate(graph.inputs[len(traced.floats) :]) if x in used]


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


def captured_by(traced: Traced, arguments: int) -> list[Tensor]:
    """Return the operands after the first `arguments`, without random draws and old gradients."""
    others = {*traced.draws, *traced.gradients.operands}
    return [x for i, x in enumerate(traced.operands) if i >= arguments and i not in others]
