"""An entry of the trace cache: checking that a trace is valid for a call, and running it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import NAMES
from plait.jit.strides import MemoryOrderProgram, in_memory_order
from plait.tracing.aten.linalg_errors import may_be_caught
from plait.tracing.capture import Traced, clone_written, unfreeze, write_back
from plait.tracing.core.aliases import has_alias
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.program import Program
from plait.tracing.guards.snapshot import Snapshot
from plait.tracing.rng.draws import outcome_of
from plait.transforms.inputs_outputs import with_outputs


def metadata_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    with _torch.without_torch_function():  # a subclass may refuse methods that it does not know
        return tuple([(x.shape, x.dtype, x.device, x.requires_grad, x.stride()) for x in tensors])


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    with _torch.without_torch_function():
        return [int(x.storage_offset()) for x in tensors]


def current_modes() -> tuple[Any, ...]:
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
        self.captured = captured_by(traced, len(arguments))
        # The positions of the written tensors, not counting the draws.
        self.written_operands = [i - sum(j < i for j in self.draws) for i in self.written]
        self.captured_metadata = metadata_of(self.captured)
        # Where the operands lie in their storages, if the function depends on that.
        self.offsets = _offsets([*arguments, *self.captured]) if traced.depends_on_offsets else None
        self._modes: tuple[Any, ...] = ()
        self._tensor_guard: Callable[..., bool] | None = None
        self.is_stale = False  # whether the snapshot failed when it was last checked
        self.patterns: Any = None  # the caller's generated code for the arguments and results

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether the trace is valid for a call that has this entry's key."""
        is_like = not self.captured or metadata_of(self.captured) == self.captured_metadata
        return self._state_holds(arguments) and is_like

    def prepare_quick_match(self, arguments: Sequence[Tensor]) -> bool:
        """Set up `matches_quickly` for arguments like these, for which the trace is valid.

        Returns False if that is not possible for these tensors.
        """
        self._modes = current_modes()
        self._tensor_guard = _torch.likeness_test([*arguments, *self.captured])
        return self._tensor_guard is not None

    def matches_quickly(self, arguments: Sequence[Any]) -> bool:
        """Check all but the arguments' structure, without a key. It is stricter than `holds`."""
        tensor_guard = self._tensor_guard
        return (
            tensor_guard is not None
            and tracing.trace is None
            and tensor_guard(*arguments, *self.captured)
            and current_modes() == self._modes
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


def captured_by(traced: Traced, arguments: int) -> list[Tensor]:
    """Return the operands that are neither among the first `arguments` nor random draws."""
    return [x for i, x in enumerate(traced.operands) if i >= arguments and i not in traced.draws]
