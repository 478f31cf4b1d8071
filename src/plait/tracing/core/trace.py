"""A trace in progress: its graph so far, and what each of the graph's inputs stands for."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import Choice
from plait.ir import Builder, Source, Type, Value
from plait.ir.threads import Local
from plait.ops.collectives import Ranks
from plait.ops.markers import NoGrad, NoTangent
from plait.tracing.core.functionalization import memory_key, refresh_alias
from plait.tracing.core.tracer import Layout, Storage, Tracer, View, escaped_error

PYTHON_FLOAT = Type((), torch.float64, torch.device("cpu"))


@dataclass(frozen=True)
class Sharding:
    """How `distributed.vmap` divides its examples, and combines their results."""

    ranks: Ranks | None  # None for a process that works alone
    reduce: str | None


@dataclass
class Batch:
    """The examples of a `vmap` that one trace speaks for."""

    size: int
    randomness: str
    # The examples that have agreed on every value that Python asked for. None means all.
    active: Tensor | None = None
    # After a split: the size of the whole batch, and where in it these examples stand.
    full_size: int = 0
    indices: Tensor | None = None
    # How many random draws this trace has made, and the outcomes that all its traces share.
    draw_count: int = 0
    outcomes: dict[Any, list[Any]] = field(default_factory=dict)
    chunk: int | None = None
    # Whether Python has read a value that could differ between the examples.
    has_concretized: bool = False
    sharding: Sharding | None = None

    @property
    def is_split(self) -> bool:
        return self.active is not None or self.indices is not None


@dataclass
class ControlFlowBody:
    """What sets apart the trace of a branch or of a loop's body."""

    placeholders: int  # the first operands
    # In a loop, where one draw cannot serve all steps: `draw(trace, draw)` gives the outcome.
    draw: Callable[..., Tensor] | None
    # The line that asked for a value that is not known here.
    needed_value_at: Source | None = None


@dataclass
class Operand:
    """A tensor from outside the trace, and the graph input that stands for it inside."""

    tensor: Tensor
    view: View
    value: Value
    is_batched: bool  # whether the input is one row of `tensor`
    had_history: bool

    @property
    def is_written(self) -> bool:
        return self.view.storage.value is not self.value


@dataclass(eq=False)
class Trace(Builder):
    parent: Trace | None = None
    batch: Batch | None = None
    # Whether the graph will serve later calls, without the Python running again.
    is_reused: bool = False
    # Whether this traces an operator's definition: floats are literals, and nothing has a value.
    is_definition: bool = False

    # How many derivatives the transform takes, and whether in forward mode. A rule uses one up: -1.
    order: int = 0
    is_forward: bool = False
    # Whether the arguments are made to require grad, and whether they should have been.
    arguments_require_grad: bool = False
    needs_tape: bool = False
    # Whether C++ ran operations with autograd off, and whether autograd's record carries hooks.
    has_cpp_no_grad_ops: bool = False
    has_hooks: bool = False

    operands: list[Operand] = field(default_factory=list)
    positions: dict[Value, int] = field(default_factory=dict)  # of the operands, by their inputs
    floats: dict[Value, float] = field(default_factory=dict)
    # The back end of any compiled function called here. It then compiles the whole graph.
    backend: Choice = None
    # Whether Python has read a value, and whether the graph holds for this call only.
    has_guards: bool = False
    is_single_use: bool = False
    # Whether the graph holds a collective at any depth, and how many this trace made itself.
    has_collectives: bool = False
    collectives: int = 0
    # Whether a random operation is an error, and in a reused trace the draw behind each operand.
    forbids_draws: bool = False
    draws: dict[int, Any] = field(default_factory=dict)
    nested: ControlFlowBody | None = None
    # Results of `x[i]` that were written to, and not stored back in `x`.
    written_copies: set[Any] = field(default_factory=set)
    # What the function did that no graph can hold. It runs to its end, to restore any state.
    untraceable_reason: str | None = None
    # What values on demand have computed so far.
    known: dict[Value, Any] = field(default_factory=dict)

    # Tensors that are not operands but were read, each with the version that was seen.
    read_versions: list[tuple[Tensor, int]] = field(default_factory=list)
    # NumPy arrays that were copied into tensors, and outer tensors whose `.grad` was read.
    watched: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__()
        self._captured: dict[int, View] = {}
        self._tracers: list[weakref.ref[Tracer]] = []
        self._writes: list[Storage] = []
        # The counts of nodes, tracers and writes at each call of `held_since`.
        self._marks = [(0, 0, 0)]
        # The operands in each piece of memory, from the first write to any of them.
        self._sharing: dict[Hashable, list[Operand]] = {}
        self._had_forward_mode = _torch.is_forward_mode_enabled()

    def lineage(self) -> Iterator[Trace]:
        """This trace and those around it, innermost first."""
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent

    def mark_single_use(self) -> None:
        for trace in self.lineage():
            trace.is_single_use = True

    def guard_version(self, tensor: Tensor) -> None:
        """Note that operands were computed from `tensor`, so a write to it undoes the trace."""
        if tensor.requires_grad or tensor.is_inference():
            return self.mark_single_use()
        for trace in self.lineage():
            trace.read_versions.append((tensor, _torch.version_of(tensor)))

    def guard_state(self, item: Any) -> None:
        for trace in self.lineage():
            trace.watched.append(item)

    def require_tape(self) -> None:
        """Autograd's record is about to be used, and forward mode starts out without one."""
        for trace in self.lineage():
            if trace.is_forward and not trace.arguments_require_grad:
                trace.needs_tape = True

    def add_operand(self, tensor: Tensor, *, is_batched: bool = False) -> View:
        """A new input that is given `tensor`, or under `vmap` one row of it."""
        if isinstance(tensor, Tracer):
            if tensor.traced_view.storage.trace not in self.lineage():
                raise escaped_error()
            layout = tensor.traced_view.layout
        else:
            layout = Layout.of(tensor)
        if is_batched:
            row = layout.type.with_shape(layout.type.shape[1:])
            layout = layout._replace(type=row, strides=layout.strides[1:])
        value = self.input(layout.type)
        view = View.fresh(self, value, layout, int(tensor.storage_offset()))
        view.storage.origin = tensor
        operand = Operand(tensor, view, value, is_batched, tensor.requires_grad)
        if self._sharing:
            aliases = self._sharing.setdefault(memory_key(tensor), [])
            for other in aliases:
                if other.is_written:
                    refresh_alias(operand, other)
            aliases.append(operand)
        self.positions[value] = len(self.operands)
        self.operands.append(operand)
        return view

    def add_float(self, number: float) -> Value:
        """A Python float as an input, so that a new value of it makes the same graph."""
        value = Value(PYTHON_FLOAT)
        self.floats[value] = number
        return value

    def view_of(self, tensor: Tensor) -> View:
        """What `tensor` is in this trace. One from outside is captured, as an extra input."""
        if type(tensor) is Tracer and tensor.traced_view.storage.trace is self:
            return tensor.traced_view
        view = self._captured.get(id(tensor))
        if view is None:
            view = self._captured[id(tensor)] = self.add_operand(tensor)
        return view

    def captures(self, tensor: Tensor) -> bool:
        """Whether the code reached this very `tensor`, and not a tracer that stands for it."""
        return id(tensor) in self._captured

    def replace_captured(self, tensor: Tensor, alias: Tensor) -> None:
        """Let the input that stood for `tensor` stand for `alias` instead."""
        view = self._captured[id(alias)] = self._captured.pop(id(tensor))
        operand = next(x for x in self.operands if x.view is view)
        operand.tensor = view.storage.origin = alias

    def read(self, tensor: Tensor) -> Value:
        """The value of `tensor` as an operand, under the current grad mode."""
        value = self.view_of(tensor).read()
        if not _torch.is_forward_mode_enabled() and self._stops_tangents():
            (value,) = self.emit(NoTangent(), (value,))
        if torch.is_grad_enabled():
            return value
        if _torch.function_mode_count():  # Python's calls pop the mode, so C++ turned grad off
            self.has_cpp_no_grad_ops = True
            self.require_tape()
        if not tensor.requires_grad:
            return value
        return self.emit(NoGrad(), (value,))[0]

    def _stops_tangents(self) -> bool:
        """Whether the traced code switched forward mode off. A `Function` does so by itself."""
        is_asked = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        return self._had_forward_mode and is_asked and not _torch.has_dual_level()

    def wrap(self, value: Value, layout: Layout | None = None) -> Tracer:
        """A tracer for `value`, in memory of its own."""
        return Tracer.of(View.fresh(self, value, layout or Layout.contiguous(value.type)))

    def note_write(self, view: View) -> None:
        """Bring up to date the operands that share memory with the one that was written."""
        self._writes.append(storage := view.storage)
        if storage.origin is None or not self.operands:
            return
        for operand in () if self._sharing else self.operands:
            self._sharing.setdefault(memory_key(operand.tensor), []).append(operand)
        aliases = self._sharing.get(memory_key(storage.origin), [])
        for written in [x for x in aliases if x.view.storage is storage]:
            for other in aliases:
                if other is not written:
                    refresh_alias(other, written)

    def watch(self, tracer: Tracer) -> None:
        self._tracers.append(weakref.ref(tracer))

    def live_tracers(self) -> list[Tracer]:
        live = self._live_from(0)
        self._tracers, self._marks = list(map(weakref.ref, live)), [(0, 0, 0)]
        return live

    def _live_from(self, start: int) -> list[Tracer]:
        # `become` leaves a tracer of an inner trace in the object that stood for its value.
        found = [ref() for ref in self._tracers[start:]]
        return [x for x in found if type(x) is Tracer and x.traced_view.storage.trace is self]

    def held_since(self, node: int) -> set[Value]:
        """The results of `nodes[node:]` that code may still read, and perhaps other values.

        Autograd keeps a whole loop's tracers alive, so only those that are new enough are asked.
        """
        _, tracers, writes = self._marks[bisect.bisect(self._marks, node, key=lambda x: x[0]) - 1]
        self._marks.append((len(self.nodes), len(self._tracers), len(self._writes)))
        storages = [x.traced_view.storage for x in self._live_from(tracers)] + self._writes[writes:]
        return {storage.value for storage in storages}

    def close(self) -> None:
        """Let go of the operands now: cells point back here, so only the collector would."""
        self.operands, self._captured, self.known, self.parent = [], {}, {}, None
        self.positions, self._sharing, self._writes = {}, {}, []


class _Tracing(Local):
    trace: Trace | None = None


tracing = _Tracing()
