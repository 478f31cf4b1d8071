"""What autograd recorded while a compiled function was traced, which later calls must repeat."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait import _torch
from plait._torch import autograd
from plait.ir import Graph, Node, Value
from plait.ops.foreign import history
from plait.ops.markers import NoGrad
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Storage, Tracer
from plait.tracing.execute.staged import ResultRole
from plait.transforms.stages import cut_at

_SPENT = (
    "Trying to backward through the graph a second time: the compiled function has called "
    "backward() on this result. Pass retain_graph=True to that call if you need another."
)


class History(NamedTuple):
    """The parts of autograd's graph that a caller can observe. Numbers are positions."""

    roles: dict[int, ResultRole]  # of the results that require grad
    unsaved: frozenset[int] = frozenset()  # the operands that autograd did not save
    unfrozen: tuple[int, ...] = ()  # the arguments that the function made require grad
    detached: tuple[int, ...] = ()  # those that it detached in place, or froze
    retained: tuple[int, ...] = ()  # those on which it called `retain_grad`
    spent: tuple[int, ...] = ()  # the results whose graph the function's own `backward` has freed
    counted: tuple[int, ...] = ()  # the written operands whose version counters it incremented
    flags: tuple[tuple[Tensor, bool], ...] = ()  # outer tensors, and their new `requires_grad`
    is_recorded: bool = True  # whether autograd may need to record a call

    @property
    def changes_arguments(self) -> bool:
        """Whether the function changed how autograd treats an argument, or an outer tensor."""
        return bool(self.unfrozen or self.detached or self.retained or self.flags)

    def apply_to_arguments(self, arguments: Sequence[Tensor]) -> None:
        """Leave the caller's tensors as the function left their tracers, after the graph ran."""
        for i in self.detached:
            if arguments[i].is_leaf:
                arguments[i].requires_grad_(False)
            else:
                arguments[i].detach_()
        for i in self.retained:
            arguments[i].retain_grad()
        for x, flag in self.flags:
            x.requires_grad_(flag)

    def mark_spent(self, results: list[Tensor]) -> None:
        """Replace each spent result with one that requires grad and refuses a backward pass."""
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            for i in self.spent:
                results[i] = autograd.error_node(_SPENT, 1)(results[i].requires_grad_())


def spent_results(results: Sequence[Tensor], released: Container[int]) -> tuple[int, ...]:
    """Return the positions of the results through which eager code allows no other backward pass.

    `released` has the numbers of the nodes that a pass has gone through without retaining them.
    """
    return tuple(i for i, y in enumerate(results) if released and _is_spent(y, released))


def _is_spent(y: Tensor, released: Container[int]) -> bool:
    """Return whether each path from `y` to a leaf meets a released node, and one a freed tensor."""
    pending, seen = [y.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                return False
            if _torch.node_number(node) not in released:
                pending += [edge for edge, _ in node.next_functions]
    return not y.retains_grad and any(map(autograd.has_freed_tensors, history([y])))


def read_writes(trace: Trace, tracers: Mapping[int, Tensor]) -> tuple[tuple[int, ...], bool]:
    """Return the written operands whose versions have changed, and whether any may have a history.

    Batch norm and `.data` change no version. `tracers` has those that the function saw in place of
    operands, by position.
    """
    if not trace.options.is_reused:
        return (), True
    counted, has_history = [], False
    with _torch.without_torch_function():
        for i, operand in enumerate(trace.bindings.operands):
            if operand.is_written:
                seen = tracers.get(i, operand.tensor)
                if _torch.version_of(seen) != (0 if i in tracers else operand.version):
                    counted.append(i)
                has_history |= operand.view.storage.is_recorded and seen.grad_fn is not None
    return tuple(counted), has_history


def read_history(
    trace: Trace, arguments: Sequence[Tensor], results: Sequence[Tensor], since: int
) -> History:
    """Return the history of a trace, whose first autograd node has the number `since`.

    `arguments` are the tracers that the function was given. An uncompiled trace needs no history.
    """
    if not (trace.findings.backend or any(x.options.is_reused for x in trace.lineage())):
        return History({})
    operands = trace.bindings.operands
    saved = [x for node in history(results, since) for x in _torch.saved_tensors(node)]
    storages, identities = _storages(saved), set(map(id, saved))
    unsaved = frozenset(
        i
        for i, x in enumerate(operands)
        # The caller cannot reach a draw or a constant, and a written operand is copied anyway.
        if (i < len(arguments) or trace.captures(x.tensor)) and not x.is_written
        if x.view.storage not in storages and id(x.tensor) not in identities
    )
    if not trace.options.is_reused:
        return History({}, unsaved)
    given = [*arguments, *(x.tensor for x in operands[len(arguments) :])]
    positions = {
        id(x): i
        for i, (x, operand) in enumerate(zip(given, operands))
        if not operand.is_written and (i >= len(arguments) or trace.view_of(x) is operand.view)
    }
    roles = {}
    for i, y in enumerate(results):
        if y.requires_grad and id(y) in positions:
            roles[i] = ResultRole(same_as=positions[id(y)])
        elif y.requires_grad and not _is_untracked_view(y):
            positions[id(y)] = len(operands) + i
            storage = trace.view_of(y).storage
            is_reused = storage in _storages(_torch.saved_tensors(y.grad_fn))
            roles[i] = ResultRole(None, y.is_leaf, y.retains_grad, storage in storages, is_reused)
    unfrozen = tuple(
        i
        for i, x in enumerate(arguments)
        if x.requires_grad and x.is_leaf and not operands[i].tensor.requires_grad
        if trace.view_of(x) is operands[i].view
    )
    tracked = {i: x for i, x in enumerate(arguments) if operands[i].tensor.requires_grad}
    if trace.parent is None and any(map(_torch.tensor_hooks, tracked.values())):
        # It must also see the part of the gradient that comes from the caller's uses.
        raise NeedsRealTensors("A hook on an argument")
    detached = tuple(i for i, x in tracked.items() if not x.requires_grad)
    retained = tuple(i for i, x in tracked.items() if x.retains_grad)
    return History(roles, unsaved, unfrozen, detached, retained)


def _storages(tensors: Sequence[Tensor]) -> set[Storage]:
    return {x.traced_view.storage for x in tensors if isinstance(x, Tracer)}


def _is_untracked_view(y: Tensor) -> bool:
    """A view that was made under `no_grad` reports `requires_grad` for its base alone."""
    return y.grad_fn is None and _torch.is_view(y) and _torch.base_of(y).requires_grad


def require_one_stage(trace: Trace, plain: Sequence[Value], roles: dict[int, ResultRole]) -> None:
    """Raise if one result lies on the path to another, for a graph that cannot be cut there.

    That is the case if its derivative replays autograd's whole backward pass. `plain` are the
    values of the results without that derivative.
    """
    graph = Graph([*trace.bindings.floats, *trace.inputs], trace.nodes, plain)
    cuts = {plain[i] for i, role in roles.items() if role.same_as is None}
    if len(cut_at(graph, cuts, 0)) > 1:
        raise NeedsRealTensors(
            "A result that leads to another one, beside a hook or a C++ Function"
        )


def without_early_gradients(trace: Trace, leaves: Sequence[Value]) -> list[Node]:
    """Return the trace's nodes, where each of `leaves` is a constant until it required grad."""
    nodes = list(trace.nodes)
    starts = {x: trace.findings.first_tracked_use.get(x, len(nodes)) for x in leaves}
    marked: list[Node] = []
    for i, node in enumerate(nodes[: max(starts.values(), default=0)]):
        constants = {x: Value(x.type) for x in node.inputs if starts.get(x, 0) > i}
        marked += [Node(NoGrad(), (x,), (y,), node.source) for x, y in constants.items()]
        marked.append(node._replace(inputs=tuple(constants.get(x, x) for x in node.inputs)))
    return marked + nodes[max(starts.values(), default=0) :]
