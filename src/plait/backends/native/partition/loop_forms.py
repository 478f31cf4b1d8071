"""Rewriting a loop so that a kernel can run it with a batch along the lanes.

The examples of that batch must not interact in a step, and each result must have the batch axis.
So sums over the batch move behind the loop, and carries that all examples share get a loop of their
own before it.
"""

from collections.abc import Callable
from dataclasses import replace

from plait.backends.native.partition.elements import shifts_a_large_grid
from plait.backends.native.partition.loops import LoopTask
from plait.backends.native.partition.residuals import batch_of, with_saved_residuals
from plait.backends.native.partition.tasks import size_of
from plait.ir import Graph, Node, Value
from plait.ir.sizes import hint, is_symbolic
from plait.transforms.analysis import is_free, outputs_depending_on
from plait.transforms.control.base import both, replace_nodes
from plait.transforms.control.fission import (
    operand_types,
    strip_mined,
    with_epilogue,
    with_invariants_first,
    with_prologue,
)
from plait.transforms.control.running_sums import with_deferred_sums
from plait.transforms.control.scan import Recurrence, Scan
from plait.transforms.inputs_outputs import with_own_outputs
from plait.transforms.simplify import build_flat

_SHORTEST_BATCH, _LONG_BATCH = 4, 16
# Limits on the stacks that rewriting adds to a scan: in all, and for one example.
_MOST_STACKED_BYTES, _MOST_EXAMPLE_BYTES = 2**28, 2**17
_FEWEST_STEPS = 16  # in a piece of a scan
_MOST_SHARED_ELEMENTS = 2**20

# Returns the task for a loop by itself, or None if its body has a node that no kernel can compute.
LoopAnalysis = Callable[[Recurrence], LoopTask | None]


def with_loops_for_kernels(graph: Graph, analyse: LoopAnalysis) -> Graph:
    """Return `graph`, with the same input and output values, and with its loops rewritten."""
    nodes = []
    for node in with_saved_residuals(graph).nodes:
        is_loop = isinstance(node.op, Recurrence) and node.outputs
        rewritten = _rewritten(node.op, analyse) if is_loop else None
        nodes += _spliced(node, rewritten) if rewritten else [node]
    return Graph(graph.inputs, nodes, graph.outputs)


def _spliced(node: Node, graph: Graph) -> list[Node]:
    """Return the nodes of `graph`, between the operands and the results of `node`."""
    graph = with_own_outputs(graph)
    values = dict(zip(graph.inputs + graph.outputs, node.inputs + node.outputs))
    nodes = []
    for op, inputs, outputs, source in graph.nodes:
        results = tuple(values.setdefault(y, Value(y.type)) for y in outputs)
        nodes.append(Node(op, tuple(values[x] for x in inputs), results, source or node.source))
    return nodes


def _each_loop(graph: Graph, rewrite: Callable[[Recurrence], Graph | None]) -> Graph:
    return replace_nodes(graph, lambda n: rewrite(n.op) if isinstance(n.op, Recurrence) else None)


def _alone(loop: Recurrence) -> Graph:
    return build_flat(loop.emit, operand_types(loop))


def _rewritten(loop: Recurrence, analyse: LoopAnalysis) -> Graph | None:
    """Return a graph with the loop's values, or None to keep the loop."""
    if (isinstance(loop, Scan) and not hint(loop.length)) or shifts_a_large_grid(loop):
        return None
    # An invariant that raises must not run before a while loop that takes no step.
    once = loop.hoist_invariants()[0]
    if not isinstance(loop, Scan) and any(n.op.may_raise(*n.input_types) for n in once.nodes):
        return None
    hoisted = with_invariants_first(loop)
    is_batched = True

    def deferred(batch_sums: bool) -> Graph:
        return _each_loop(
            hoisted, lambda x: with_deferred_sums(x, batch_sums) if isinstance(x, Scan) else None
        )

    def for_kernel(inner: Recurrence) -> Graph | None:
        nonlocal is_batched
        inner = replace(inner, body=with_loops_for_kernels(inner.body, analyse))
        task = analyse(inner)
        split = _around_batch(task, analyse) if task else None
        is_batched &= split is not None
        return split or (_alone(inner) if task and task.allows(frozenset()) else None)

    # The loops among the invariants come first, and are rewritten as well.
    batched = _each_loop(deferred(True), for_kernel)
    rewritten = batched if is_batched else _each_loop(deferred(False), for_kernel)
    if not isinstance(loop, Scan):
        return rewritten
    # The stacks that the rewrites add must stay small, so a long scan is done in pieces.
    added = _stacked_bytes(rewritten) - _stacked_bytes(_alone(loop))
    room = _MOST_STACKED_BYTES
    room = min(room, _MOST_EXAMPLE_BYTES * batch_of(loop)) if is_batched else room
    steps = max(hint(loop.length) * room // max(added, 1), _FEWEST_STEPS)
    if hint(loop.length) < 2 * steps:
        return rewritten
    if is_symbolic(loop.length):
        return rewritten if added <= _MOST_STACKED_BYTES else None
    return with_loops_for_kernels(strip_mined(loop, steps), analyse)


def _stacked_bytes(graph: Graph) -> int:
    """Return the size of the stacks that the graph's scans make."""
    scans = [node for node in graph.nodes if isinstance(node.op, Scan)]
    return sum(size_of(y) * y.dtype.itemsize for x in scans for y in x.outputs[x.op.carries :])


def _around_batch(task: LoopTask, analyse: LoopAnalysis) -> Graph | None:
    """Return the loop split so that its likeliest batch axis can be the lanes, or None."""
    loop = task.node.op
    if not isinstance(loop, Scan):
        return _alone(loop)
    steps = {side[0] for side in loop.grouped(task.operands)[1] + task.results[loop.carries :]}
    axes = {axis for side in task.operands for axis in side} - steps
    crossed = frozenset().union(*task.crossed.values())

    def rank(axis: int) -> tuple[bool, bool, int, int]:
        length = task.lengths[axis]
        return axis in task.symbolic, axis not in crossed and length >= _LONG_BATCH, length, -axis

    for axis in sorted(axes, key=rank, reverse=True):
        if task.lengths[axis] < _SHORTEST_BATCH and axis not in task.symbolic:
            continue
        if axis not in crossed:
            flags = [[axis in side for side in sides] for sides in (task.operands, task.results)]
            if any(flags[1]):
                is_split = not all(flags[1]) or _has_shared_work(task, axis)
                return with_prologue(loop, *flags) if is_split else _alone(loop)
        elif split := _with_crossings_last(task, axis):
            return _each_loop(
                split, lambda x: _around_batch(found, analyse) if (found := analyse(x)) else None
            )
    return None


def _has_shared_work(task: LoopTask, axis: int) -> bool:
    """Return whether a step computes some small values that are the same all along `axis`."""
    shared = [x for x in task.body[1:-1] if axis not in x.lengths and not is_free(x.node)]
    size = sum(size_of(y) for x in shared for y in x.node.outputs)
    return 0 < size * task.steps <= _MOST_SHARED_ELEMENTS


def _with_crossings_last(task: LoopTask, axis: int) -> Graph | None:
    """Return the scan with its sums along `axis` moved behind it, if that is possible.

    Carries that need such a value get a later scan, as the cotangents of shared carries do.
    """
    scan, body = task.node.op, task.node.op.body
    crossing = [each for each, classes in task.crossed.items() if axis in classes]
    # For the segments of a checkpointed scan, the values to stack would be its whole history.
    has_segments = scan.is_segment and any(isinstance(each, LoopTask) for each in task.body)
    if has_segments or task.body[0] in crossing or task.body[-1] in crossing:
        return None
    if any(axis in each.mixed for each in crossing if not isinstance(each, LoopTask)):
        return None  # a shift or a gather along it, as on a grid, suggests that it is no batch
    starts, moved = {y for each in crossing for y in each.original.outputs}, set[Value]()
    for node in body.nodes:
        if not starts.isdisjoint(node.outputs) or not moved.isdisjoint(node.inputs):
            if node.op.has_effects:
                return None
            moved.update(node.outputs)
    flags = [y in moved for y in body.outputs[: scan.carries]]
    if not any(flags):
        return with_epilogue(scan, moved) if moved else None
    flags += [False] * (len(body.inputs) - scan.carries)
    inputs, outputs = scan.propagate_flags(tuple(flags), outputs_depending_on)
    is_batched = [axis in side for side in task.operands[: scan.carries]]
    return (
        None
        if any(both(inputs, is_batched)) or all(outputs)
        else with_prologue(scan, inputs, outputs)
    )
