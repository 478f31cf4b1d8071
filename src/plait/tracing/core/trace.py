"""A trace in progress: its graph so far, and what each of the graph's inputs stands for.

Each transform opens one trace, whose parent is the trace of the transform around it. A tensor that
does not belong to a trace, be it real or a tracer of a parent, becomes an input when it is used.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch.tensors import without_transform_wrappers
from plait.backends import Choice
from plait.ir import Builder, Graph, Shape, Source, Type, Value, located, user_source
from plait.ir.sizes import unwrap
from plait.ir.threads import Local
from plait.ops.anomaly import CheckCotangent, Watched
from plait.ops.collectives import Ranks
from plait.ops.markers import NoGrad, NoTangent
from plait.ops.precision import current_flags
from plait.tracing.core.aliases import AliasIndex
from plait.tracing.core.functionalization import refresh_alias
from plait.tracing.core.shapes import SymbolicShapes, exported_shapes, with_shape
from plait.tracing.core.tracer import (
    Layout,
    Storage,
    Tracer,
    View,
    escaped_error,
    refuse_wrapper_class,
    retire,
    view_if_tracer,
)
from plait.transforms.precision import with_precision

# The type of a graph input that stands for a Python float.
PYTHON_FLOAT = Type((), torch.float64, torch.device("cpu"))

# A function to trace. It takes a tracer for each argument, and returns a list of tensors and one
# static object, which is passed on as it is.
Traceable = Callable[..., tuple[Sequence[Tensor], Any]]


@dataclass(frozen=True)
class Sharding:
    """How `distributed.vmap` divides its examples among ranks, and combines their results."""

    ranks: Ranks | None  # None for a process that works alone
    reduce: str | None


@dataclass
class Batch:
    """The rows of a `vmap` batch for which one trace is valid.

    Concretizing a batched value narrows them. The other rows get a new trace, with a new `Batch`.
    """

    size: int
    randomness: str
    # The positions of the rows that agree on every concretized value. None means all.
    active: Tensor | None = None
    # How many random draws this trace has made, and the outcomes, which all traces of a call share.
    draw_count: int = 0
    outcomes: dict[Any, list[Any]] = field(default_factory=dict)
    chunk: int | None = None
    # Whether Python has read a value that could differ between the rows.
    has_concretized: bool = False
    sharding: Sharding | None = None
    route: Any = None  # in a trace that may be reused, its path so far. See `execute.paths`.

    @property
    def is_split(self) -> bool:
        """Whether the trace is valid for only a part of the user's batch."""
        return self.active is not None


@dataclass
class ControlFlowBody:
    """The extra state of a trace of a `cond` branch or of a loop's body."""

    placeholders: int  # how many of the first operands are arguments, whose values are unknown
    # In a loop, each step needs its own random numbers. `draw(trace, draw)` returns them.
    draw: Callable[..., Tensor] | None
    # The first line that tried to concretize an unknown value.
    needed_value_at: Source | None = None


@dataclass
class Operand:
    """A tensor from outside the trace, and the graph input that stands for it inside."""

    tensor: Tensor
    view: View
    value: Value  # the input
    is_batched: bool  # whether the input is one row of `tensor`
    had_history: bool  # whether `tensor` required grad when it became an operand
    version: int  # of `tensor` at that time

    @property
    def is_written(self) -> bool:
        return self.view.storage.value is not self.value


class TraceOptions(NamedTuple):
    """What a trace is for. It is fixed before tracing starts."""

    batch: Batch | None = None  # under `vmap`
    control_flow: ControlFlowBody | None = None  # for a branch or a loop's body
    # Whether the graph will be used for later calls, without running the Python again.
    is_reused: bool = False
    # Whether this traces the definition of an operator. Floats are then literals, and no value can
    # be concretized.
    is_definition: bool = False
    # How many derivatives the transform takes. The orders of nested traces add up. A derivative
    # rule has -1, because its code already computes one of the derivatives around it.
    order: int = 0
    is_forward: bool = False  # whether it takes them in forward mode
    arguments_require_grad: bool = False  # inside the trace, whatever they do outside
    forbids_draws: bool = False  # whether a random operator is an error
    is_replay: bool = False  # whether it stands for an eager run, and so runs no code of the user's
    shapes: SymbolicShapes | None = None  # for an outermost trace with symbolic sizes


@dataclass(slots=True)
class TraceBindings:
    """What each input of a trace's graph stands for. The graph takes the floats first."""

    floats: dict[Value, float] = field(default_factory=dict)
    operands: list[Operand] = field(default_factory=list)  # the arguments, then captured tensors
    num_arguments: int = 0
    positions: dict[Value, int] = field(default_factory=dict)  # in `operands`, by input
    # In a reused trace, the `Draw` that makes each random operand, by the operand's position.
    draws: dict[int, Any] = field(default_factory=dict)


@dataclass(slots=True)
class TraceFindings:
    """What tracing has found out about the function so far."""

    # Whether it needs autograd's tape in forward mode, so must be traced again with one.
    needs_tape: bool = False
    # Whether C++ ran operators with grad mode off, as the forward of a C++ Function does.
    has_cpp_no_grad_ops: bool = False
    rule_state: Any = None  # what the rules of Functions have read. See `interop.rule_state`.
    route: Any = None  # of a reused trace: the paths through its `vmap`s. See `execute.paths`.
    has_hooks: bool = False  # whether autograd's tape may have backward hooks
    # The back end of the first compiled function that it called. That compiles the whole graph.
    backend: Choice = None
    has_guards: bool = False  # whether it has concretized a value
    has_read_offset: bool = False  # whether Python has asked for a tensor's `storage_offset`
    depends_on_offsets: bool = False  # whether it has read an offset, or given `as_strided` one
    is_single_use: bool = False  # whether the graph is valid for this call only
    has_collectives: bool = False  # in this trace or in one nested in it
    collective_count: int = 0  # in this trace itself
    # The results of `x[i]` that were written to and not stored back. See `scalar_index`.
    written_copies: set[Any] = field(default_factory=set)
    # Something that it did which no graph can express. The error is raised only when the function
    # returns, so that it can restore any state that it changed.
    untraceable_reason: str | None = None
    # In a reused trace, how many nodes there were when each value was first read requiring grad.
    first_tracked_use: dict[Value, int] = field(default_factory=dict)
    # The `ConcreteValue`s that concretization has computed.
    concrete_values: dict[Value, Any] = field(default_factory=dict)
    # Tensors that operands were computed from outside the graph, each with its version then.
    read_versions: list[tuple[Tensor, int]] = field(default_factory=list)
    # NumPy arrays that were copied into tensors, and real tensors whose `.grad` was read.
    guarded_state: list[Any] = field(default_factory=list)
    mask_sizes: dict[Value, Any] = field(default_factory=dict)  # see `masks.true_count`
    final_checks: list[Any] = field(default_factory=list)  # see `shared_memory.check_at_end`


class Trace(Builder):
    """A graph builder that also maps tensors to the graph's values."""

    def __init__(self, parent: Trace | None, options: TraceOptions) -> None:
        super().__init__()
        self.parent, self.options = parent, options
        self.shapes: SymbolicShapes | None = (
            parent.shapes if parent else options.shapes or exported_shapes()
        )
        self.bindings, self.findings = TraceBindings(), TraceFindings()
        # The frame that calls the traced function, until `close`.
        self.frame: FrameType | None = None
        self._captured: dict[int, View] = {}  # by the `id` of the outer tensor
        self._tracers: list[weakref.ref[Tracer]] = []
        self._writes: list[Storage] = []
        # The counts of nodes, tracers and writes at each call of `held_since`.
        self._marks = [(0, 0, 0)]
        # The operands by their memory. It stays empty until one of them is written to.
        self._sharing: AliasIndex[Operand] = AliasIndex()
        self.flags = current_flags()  # those that the graph may expect when it runs
        self._had_forward_mode = _torch.is_forward_mode_enabled()
        self._detects_nan = not options.is_definition and _torch.detects_nan()

    def lineage(self) -> Iterator[Trace]:
        """Yield this trace and the traces around it, innermost first."""
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent

    def mark_single_use(self) -> None:
        """Record that this trace and those around it are valid for this call only."""
        for trace in self.lineage():
            trace.findings.is_single_use = True

    def guard_version(self, tensor: Tensor) -> None:
        """Record that operands were computed from `tensor`, so a write to it forbids reuse."""
        if tensor.requires_grad or tensor.is_inference():
            return self.mark_single_use()
        for trace in self.lineage():
            trace.findings.read_versions.append((tensor, _torch.version_of(tensor)))

    def guard_state(self, item: Any) -> None:
        """Make reuse of the trace depend on an array's contents, or on a tensor's `.grad`."""
        for trace in self.lineage():
            trace.findings.guarded_state.append(item)

    def at_current_precision(self, graph: Graph) -> Graph:
        """Return `graph`, which is called now, with any flags that the function has changed."""
        if self.options.is_definition or (flags := current_flags()) == self.flags:
            return graph
        return with_precision(graph, flags)

    def require_tape(self) -> None:
        """Record that autograd's tape is needed. A forward-mode trace first runs without one."""
        for trace in self.lineage():
            if trace.options.is_forward and not trace.options.arguments_require_grad:
                trace.findings.needs_tape = True

    def add_operand(
        self, tensor: Tensor, *, is_batched: bool = False, shape: Shape | None = None
    ) -> View:
        """Add a graph input for `tensor`, or if `is_batched` for one row of it. Return its view.

        `shape` gives a real tensor symbolic sizes.
        """
        if isinstance(tensor, Tracer):
            outer = tensor.traced_view
            if outer.storage.trace is not self.parent and outer.storage.trace not in self.lineage():
                raise escaped_error()
            layout, offset = outer.layout, outer.offset
        else:
            if _torch.is_inside_torch_transform():
                _refuse_wrapped_tracer(tensor)
            if not self.options.is_replay:
                refuse_wrapper_class(type(tensor))
            at = len(self.bindings.operands)
            position = at if self.parent is None and at < self.bindings.num_arguments else None
            layout = self.shapes.layout_of(tensor, position) if self.shapes else Layout.of(tensor)
            layout = layout if shape is None else with_shape(layout, shape)
            offset = unwrap(tensor.storage_offset())
        if is_batched:
            row = layout.type.with_shape(layout.type.shape[1:])
            layout = Layout(row, layout.strides[1:], layout.is_conj, layout.is_neg)
        value = self.input(layout.type)
        view = View.fresh(self, value, layout, offset)
        view.storage.origin = tensor
        version = _torch.version_of(tensor)
        operand = Operand(tensor, view, value, is_batched, tensor.requires_grad, version)
        if self._sharing:
            for other in self._sharing.sharing(tensor):
                if other.is_written:
                    refresh_alias(operand, other)
            self._sharing.add(tensor, operand)
        self.bindings.positions[value] = len(self.bindings.operands)
        self.bindings.operands.append(operand)
        return view

    def add_float(self, number: float) -> Value:
        """Add a graph input for a Python float, so that another value gives the same graph."""
        value = Value(PYTHON_FLOAT)
        self.bindings.floats[value] = number
        return value

    def view_of(self, tensor: Tensor) -> View:
        """Return the view for `tensor` in this trace. A tensor from outside becomes a new input."""
        view = view_if_tracer(tensor)
        if view is not None and view.storage.trace is self:
            return view
        view = self._captured.get(id(tensor))
        if view is None:
            with _torch.without_torch_function():  # or each attribute would go through the mode
                view = self._captured[id(tensor)] = self.add_operand(tensor)
        return view

    def captures(self, tensor: Tensor) -> bool:
        """Return whether the code used this very `tensor`, and not an argument's tracer for it."""
        return id(tensor) in self._captured

    def replace_captured(self, tensor: Tensor, alias: Tensor) -> None:
        """Make the input that stood for `tensor` stand for `alias` instead."""
        view = self._captured[id(alias)] = self._captured.pop(id(tensor))
        operand = next(x for x in self.bindings.operands if x.view is view)
        operand.tensor = view.storage.origin = alias

    def use(self, tensor: Tensor) -> Value:
        """Return the value of `tensor`, for a node that is about to read it."""
        value = self.view_of(tensor).read()
        if self.options.is_reused and tensor.requires_grad:
            self.findings.first_tracked_use.setdefault(value, len(self.nodes))
        return value

    def read(self, tensor: Tensor) -> Value:
        """Return the value of `tensor` as an operator's input, with markers for the grad modes."""
        value = self.use(tensor)
        if not _torch.is_forward_mode_enabled() and self._stops_tangents():
            (value,) = self.emit(NoTangent(), (value,))
        if torch.is_grad_enabled():
            return self.watched(value) if self._detects_nan and tensor.requires_grad else value
        # PyTorch disables a function mode while the mode handles a call from Python. If one is
        # still enabled, this operator was called from C++.
        if _torch.function_mode_count():
            self.findings.has_cpp_no_grad_ops = True
            self.require_tape()
        if not tensor.requires_grad:
            return value
        return self.emit(NoGrad(), (value,))[0]

    def watched(self, value: Value) -> Value:
        """Return `value`. In anomaly mode, reverse mode checks this use's cotangent for NaN."""
        if not (self._detects_nan and value.type.is_differentiable):
            return value
        *inner, outermost = self.lineage()
        always = not outermost._detects_nan and any(
            x._detects_nan and x.options.order > 0 and not x.options.is_forward for x in inner
        )
        return self.emit(Watched(CheckCotangent(user_source(), always)), (value,))[0]

    def _stops_tangents(self) -> bool:
        """Return whether the traced code turned forward mode off, rather than a `Function`."""
        is_asked = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        return self._had_forward_mode and is_asked and not _torch.has_dual_level()

    def wrap(self, value: Value, layout: Layout | None = None) -> Tracer:
        """Return a tracer for `value`, with a new storage."""
        return Tracer.of(View.fresh(self, value, layout or Layout.contiguous(value.type)))

    def note_write(self, view: View) -> None:
        """Record a write to `view`, and update the other operands that share its memory."""
        self._writes.append(storage := view.storage)
        if storage.origin is None or not self.bindings.operands:
            return
        for operand in () if self._sharing else self.bindings.operands:
            self._sharing.add(operand.tensor, operand)
        aliases = self._sharing.sharing(storage.origin)
        for written in [x for x in aliases if x.view.storage is storage]:
            for other in aliases:
                if other is not written:
                    refresh_alias(other, written)

    def watch(self, tracer: Tracer) -> None:
        """Keep a weak reference to a tracer of this trace, for `live_tracers`."""
        self._tracers.append(weakref.ref(tracer))

    def live_tracers(self) -> list[Tracer]:
        """Return the tracers of this trace that something still refers to."""
        live = self._live_from(0)
        self._tracers, self._marks = list(map(weakref.ref, live)), [(0, 0, 0)]
        return live

    def _live_from(self, start: int) -> list[Tracer]:
        # `materialize` swaps two objects' contents, so one may no longer be a tracer of this trace.
        found = [x for ref in self._tracers[start:] if (x := ref()) is not None]
        return [x for x in found if isinstance(x, Tracer) and x.traced_view.storage.trace is self]

    def held_since(self, node: int) -> set[Value]:
        """Return a set that includes each result of `nodes[node:]` that code may still read.

        Autograd keeps all the tracers of a loop alive. To keep the cost of a call small, this looks
        only at tracers and writes that are recent enough to hold such a result.
        """
        _, tracers, writes = self._marks[bisect.bisect(self._marks, node, key=lambda x: x[0]) - 1]
        self._marks.append((len(self.nodes), len(self._tracers), len(self._writes)))
        storages = [x.traced_view.storage for x in self._live_from(tracers)] + self._writes[writes:]
        return {storage.value for storage in storages}

    def close(self) -> None:
        """Drop the references to tensors and frames, so that they are freed at once.

        They are part of reference cycles, which only the garbage collector would free.
        """
        for tracer in self._live_from(0):
            retire(tracer)
        self.findings.final_checks, self.findings.mask_sizes = [], {}
        self.bindings.operands, self.bindings.positions = [], {}
        self.findings.concrete_values, self.parent, self.frame = {}, None, None
        self._captured, self._sharing, self._writes = {}, AliasIndex(), []


def _refuse_wrapped_tracer(tensor: Tensor) -> None:
    """Raise if `torch.func` has wrapped a tracer, which the trace would take for a constant."""
    if isinstance(without_transform_wrappers(tensor), Tracer):
        problem = "plait cannot trace this function inside a transform of torch.func."
        raise NotImplementedError(located(problem, "Use plait for the outer transform too."))


class _Tracing(Local):
    """The innermost trace of this thread, if any."""

    trace: Trace | None = None


tracing = _Tracing()
