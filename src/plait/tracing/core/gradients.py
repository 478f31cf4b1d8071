"""`.grad` as an input and an output of a compiled function.

A tensor's `.grad` is another object from call to call, or None. So it is found by its *owner*. When
the function first reaches it, the owner gets a tracer there, which stands for a new operand.
Autograd and the function then use it as in eager code. At the end of the trace the owner gets its
old gradient back, and what was left there becomes a result, which each call assigns.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait.ir.sizes import is_symbolic
from plait.ops.callbacks import history
from plait.tracing.core import subclasses
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.shared_memory import check_at_end
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Layout, Tracer, View, argument_of

_Tensor: Any = Tensor  # for its descriptors
UNFREEZING = "Unfreezing a tensor that the function has used"


class GradSlot(NamedTuple):
    """What a function does with one tensor's `.grad`.

    Numbers are positions among the operands, followed by the results. None is a `.grad` of None.
    """

    owners: tuple[int, ...]  # each operand that is this tensor
    before: int | None
    after: int | None
    is_accumulated: bool  # whether a backward pass may have reached it


class Continuation(NamedTuple):
    """The part of a backward pass that lies in the histories of arguments. Each call runs it."""

    arguments: tuple[int, ...]  # by position
    cotangents: tuple[Any, ...]  # tracers, and once the trace has ended, positions among results
    retains_graph: bool


def is_apart(tensors: Sequence[Tensor], positions: Collection[int]) -> bool:
    """Return whether a backward pass from the `tensors` at `positions` reaches none of the rest."""
    starts = [tensors[i] for i in positions]
    others = {id(x) for i, x in enumerate(tensors) if i not in positions}
    return others.isdisjoint(map(id, [*starts, *leaves_of(starts)]))


def leaves_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the leaves in the histories of `tensors`."""
    return [node.variable for node in history(tensors) if hasattr(node, "variable")]


class Gradients(NamedTuple):
    """The `.grad` attributes that a trace has read or assigned."""

    slots: tuple[GradSlot, ...] = ()
    num_results: int = 0  # how many of the last results are new gradients, and not the function's
    continuations: tuple[Continuation, ...] = ()

    @property
    def operands(self) -> dict[int, int]:
        """The position of each operand that is an old gradient, with that of its owner."""
        return {x.before: x.owners[0] for x in self.slots if x.before is not None}

    @property
    def assignments(self) -> list[tuple[int, int | None]]:
        """For each `.grad` that a call assigns, the positions of its owner and of its new value."""
        return [(x.owners[0], x.after) for x in self.slots if x.after != x.before]


@dataclass
class _OpenSlot:
    holder: Tensor  # the tensor that has the attribute
    old: Tensor | None
    tracer: Tensor | None  # for `old`
    position: int | None  # of `old` among the operands
    is_accumulated: bool = False


class GradRecorder:
    """The slots of a trace in progress, which has given the function the tracers `arguments`.

    `tracer_for(tensor, shape=None)` adds an operand, and returns its tracer.
    """

    def __init__(
        self, trace: Trace, arguments: Sequence[Tensor], tracer_for: Callable[..., Tensor]
    ) -> None:
        self.trace, self.arguments, self.tracer_for = trace, list(arguments), tracer_for
        self.continuations: list[Continuation] = []
        # By the `id` of each tracer for which `needs_own_leaf`, the caller's tensor.
        self.own_leaves = {
            id(x): operand.tensor
            for x, operand in zip(arguments, trace.bindings.operands)
            if trace.shapes is not None and x.is_leaf and operand.had_history
        }
        self.slots: dict[int, _OpenSlot] = {}  # by the `id` of the holder
        self.is_in_backward = False
        # The real tensors whose `requires_grad` the function has changed, with the first values.
        self.flags: dict[int, tuple[Tensor, bool]] = {}
        self.has_unfrozen = False  # whether it has used one of them before it set the flag
        self.released: set[int] = set()  # the numbers of the nodes that a pass did not retain

    def open(self, holder: Tensor) -> _OpenSlot:
        """Return the slot of `holder`, for which one of the trace's operands must stand."""
        if (slot := self.slots.get(id(holder))) is None:
            owner = self.own_leaves.get(id(holder), holder)
            slot = self.slots[id(holder)] = _OpenSlot(holder, _raw_grad(owner), None, None)
            if slot.old is not None:
                slot.position = len(self.trace.bindings.operands)
                shape = None if owner is holder else Layout.of(holder).type.shape
                holder.grad = slot.tracer = self.tracer_for(slot.old, shape=shape)
        return slot

    def detached(self) -> list[int]:
        """Return the positions of the old gradients that the function detached in place."""
        return [
            x.position
            for x in self.slots.values()
            if x.position is not None and x.old is not None and x.tracer is not None
            if x.old.requires_grad and not x.tracer.requires_grad
        ]

    def tracers(self) -> dict[int, Tensor]:
        """Return the tracers of the old gradients, by their positions among the operands."""
        pairs = [(x.position, x.tracer) for x in self.slots.values()]
        return {i: x for i, x in pairs if i is not None and x is not None}

    def new_gradients(self, known: Sequence[Tensor]) -> list[Tensor]:
        """Return the tracers left in `.grad`, apart from old gradients and the `known`."""
        seen = {*map(id, known), *map(id, self.tracers().values())}
        new = {}
        for slot in self.slots.values():
            if (grad := _raw_grad(slot.holder)) is None or id(grad) in seen:
                continue
            if not _is_dense(grad):
                raise NeedsRealTensors("A .grad that is sparse, or of a tensor subclass,")
            if isinstance(grad, Tracer) and _home(grad) is self.trace:
                new[id(grad)] = grad
            else:
                self.trace.view_of(grad)
        cotangents = {id(x): x for each in self.continuations for x in each.cotangents}
        return [*new.values(), *cotangents.values()]

    def finish(self, arguments: Sequence[Tensor], results: Sequence[Tensor], new: int) -> Gradients:
        """Return the slots, given the trace's tracers. The last results are `new` gradients."""
        if any(map(self.trace.captures, self.own_leaves.values())):
            # The function is then traced again, with fixed sizes.
            raise RuntimeError(
                "An argument with symbolic sizes is also captured, and requires grad"
            )
        if not self.slots and not self.continuations:
            return Gradients()
        operands, old = self.trace.bindings.operands, self.tracers()
        given = [old.get(i, x.tensor) for i, x in enumerate(operands)]
        given[: len(arguments)] = arguments
        # An operand comes before a result that is the same tensor.
        positions = {id(x): i for i, x in reversed([*enumerate([*given, *results])])}
        owners: dict[int, list[int]] = {}
        with _torch.without_torch_function():
            for i, x in enumerate(operands):
                if i not in old:
                    owners.setdefault(id(_chain(x.tensor)[-1]), []).append(i)
        slots = []
        for key, slot in self.slots.items():
            after = None if (grad := _raw_grad(slot.holder)) is None else positions[id(grad)]
            key = id(self.own_leaves[key]) if key in self.own_leaves else key
            slots.append(GradSlot(tuple(owners[key]), slot.position, after, slot.is_accumulated))
        continuations = tuple(
            x._replace(cotangents=tuple(positions[id(y)] - len(operands) for y in x.cotangents))
            for x in self.continuations
        )
        starts, tensors = (
            {i for x in continuations for i in x.arguments},
            [x.tensor for x in operands],
        )
        if starts and (not is_apart(tensors, starts) or any(x.owners[0] in starts for x in slots)):
            raise NeedsRealTensors("Using the .grad of a tensor that an argument was computed from")
        return Gradients(tuple(slots), new, continuations)

    def deferred_flags(self, is_recorded: bool) -> tuple[tuple[Tensor, bool], ...]:
        """Undo the changes to `requires_grad`, and return them, for each call to make at its end.

        If autograd may record the call, which needs the new flags, the trace is not reused instead.
        """
        changed = [(x, not flag) for x, flag in self.flags.values() if x.requires_grad != flag]
        if changed and (is_recorded or self.trace.parent or not all(x.is_leaf for x, _ in changed)):
            self.trace.mark_single_use()
            return ()
        with _torch.without_torch_function():
            for x, flag in changed:
                x.requires_grad_(not flag)
        return tuple(changed)

    def restore(self) -> None:
        """Give each owner its old gradient back, and drop the tracers."""
        self.arguments, self.continuations = [], []
        with _torch.without_torch_function():
            while self.slots:
                slot = self.slots.popitem()[1]
                slot.holder.grad = None if id(slot.holder) in self.own_leaves else slot.old


_recorders: dict[int, GradRecorder] = {}  # by the `id` of the trace


@contextlib.contextmanager
def recording(
    trace: Trace, arguments: Sequence[Tensor], tracer_for: Callable[..., Tensor]
) -> Iterator[GradRecorder]:
    """Record what a block does with `.grad`, if `trace` is reused, and undo it at the end."""
    recorder = GradRecorder(trace, arguments, tracer_for)
    try:
        if trace.options.is_reused:
            _recorders[id(trace)] = recorder
        yield recorder
    finally:
        _recorders.pop(id(trace), None)
        recorder.restore()


def recorders_of(trace: Trace) -> list[GradRecorder]:
    """Return the recorders of `trace` and the traces around it, or none if one has no recorder."""
    found = [_recorders.get(id(level)) for level in trace.lineage()]
    return [] if None in found else [x for x in found if x]


def needs_own_leaf(view: View, argument: Tensor) -> bool:
    """Return whether the tracer for a leaf must itself be a leaf, and hold the `.grad` meanwhile.

    That is so if it has symbolic sizes, which autograd would compare with those of `argument`.
    """
    trace = view.storage.trace
    if trace.shapes is None or trace.parent is not None or not trace.options.is_reused:
        return False
    is_plain = argument.is_leaf and not _torch.has_gradient_hooks(argument)
    has_dense_grad = is_plain and (argument.grad is None or _is_dense(argument.grad))
    return has_dense_grad and any(map(is_symbolic, view.layout.type.shape))


def holder_of(x: Tensor) -> Tensor:
    """Return the tensor that has the `.grad` of `x`: the caller's, if `x` is for an argument."""
    with _torch.without_torch_function():
        return _chain(x)[-1]


def open_slots(trace: Trace, x: Tensor, *, is_accumulated: bool = False) -> bool:
    """Make the `.grad` of `x` an input of each compiled function that `x` comes into.

    Returns False if no tracer can stand for `x` or for its gradient.
    """
    with _torch.without_torch_function():
        chain = _chain(x)
        holder, levels = chain[-1], list(trace.lineage())
        if isinstance(holder, Tracer) and _home(holder) in levels:
            if (home := _recorders.get(id(_home(holder)))) and id(holder) in home.own_leaves:
                home.open(holder).is_accumulated |= is_accumulated
            del levels[levels.index(_home(holder)) :]
        if not any(id(level) in _recorders for level in levels):
            return True
        if not _is_dense(holder) or not ((grad := _raw_grad(holder)) is None or _is_dense(grad)):
            return False
        seen = []  # by each level: the first of the chain that is not from a trace inside it
        for level in levels:
            seen.append(chain[0])
            if isinstance(chain[0], Tracer) and _home(chain[0]) is level:
                del chain[0]
        for level, operand in reversed([*zip(levels, seen)]):
            if recorder := _recorders.get(id(level)):
                level.view_of(operand)
                recorder.open(holder).is_accumulated |= is_accumulated
    return True


def open_leaves(recorders: Sequence[GradRecorder], leaves: Sequence[Tensor]) -> bool:
    """Like `open_slots`, for leaves that a backward pass reaches, perhaps through arguments."""
    with _torch.without_torch_function():
        grads = [x for x in map(_raw_grad, leaves) if x is not None]
        if not all(map(_is_dense, (*leaves, *grads))):
            return False
        for recorder in reversed(recorders):
            trace = recorder.trace
            outer = list(trace.lineage())[1:]
            known = {id(_chain(x.tensor)[-1]) for x in trace.bindings.operands}
            for leaf in leaves:
                is_own = id(leaf) in recorder.own_leaves
                if is_own or not isinstance(leaf, Tracer) or _home(leaf) in outer:
                    if not is_own and id(leaf) not in known:
                        trace.view_of(leaf)
                    recorder.open(leaf).is_accumulated = True
    return True


def note_requires_grad(trace: Trace, x: Tensor) -> None:
    """Record that the function has changed `requires_grad` of the real tensor `x`.

    A graph's input has only one such flag. So a tensor that has been used can be unfrozen only if
    autograd will not record the call, as is usual for a step that trains two networks in turn.
    """
    for level in trace.lineage():
        if recorder := _recorders.get(id(level)):
            recorder.flags.setdefault(id(x), (x, not x.requires_grad))
    if x.requires_grad and any(level.captures(x) for level in trace.lineage()):
        if (recorders := recorders_of(trace)) and open_slots(trace, x, is_accumulated=True):
            for recorder in recorders:
                recorder.has_unfrozen = True
        else:
            trace.findings.untraceable_reason = UNFREEZING


def _chain(x: Tensor) -> list[Tensor]:
    """Return `x`, and the tensors that it stands for as long as it has no `.grad` of its own."""
    chain = [x]
    while isinstance(x, Tracer) and not x.retains_grad and not (x.is_leaf and x.requires_grad):
        if (argument := argument_of(x)) is None:
            break
        chain.append(x := argument)
    return chain


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested and not subclasses.is_wrapper(x)


def _raw_grad(x: Tensor) -> Tensor | None:
    """Return the `.grad` of `x`, without the warning for a tensor that is no leaf."""
    with _torch.without_torch_function():
        if x.is_leaf or x.retains_grad:
            return x.grad
        with warnings.catch_warnings(action="ignore"):
            return x.grad


def _home(x: Any) -> Trace:
    view: View = x.traced_view
    return view.storage.trace


@overrides(_Tensor.grad.__get__)
def _get_grad(trace: Trace, func: Any, x: Tensor) -> Any:
    holder = holder_of(x)
    if not open_slots(trace, x):
        if holder is x:
            trace.guard_state(x)
        else:
            trace.mark_single_use()
    with _torch.without_torch_function():
        return func(holder)


@overrides(_Tensor.grad.__set__, _Tensor.grad.__delete__)
def _set_grad(trace: Trace, func: Any, x: Tensor, *new: Any) -> None:
    holder = holder_of(x)
    is_recorded = open_slots(trace, x) and id(trace) in _recorders
    if not is_recorded and not (isinstance(holder, Tracer) and _home(holder) is trace):
        check_at_end(trace, _OuterGrad(trace, holder))
    with _torch.without_torch_function():
        func(holder, *new)


@overrides(Tensor.retain_grad)
def _retain_grad(trace: Trace, func: Any, x: Tensor) -> None:
    if isinstance(x, Tracer) and x.is_leaf:  # it does nothing, so guard that this is a leaf
        open_slots(trace, x, is_accumulated=True)
    func(x)


class _OuterGrad:
    """Replaces a tracer that a transform left in a real `.grad` with a copy that is written to.

    Unlike other escaped tracers it cannot get its value later, because C++ holds its contents.
    """

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        self.trace, self.tensor = trace, tensor

    def problem(self) -> None:
        self.trace.mark_single_use()
        with _torch.without_torch_function():
            grad = self.tensor.grad
            is_real = not isinstance(self.tensor, Tracer)
            if is_real and isinstance(grad, Tracer) and _home(grad) is self.trace:
                with untraced():
                    self.tensor.grad = real = torch.zeros_like(self.tensor)
                real.copy_(grad)
