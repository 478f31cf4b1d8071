"""Cutting a graph into kernels and fallback segments, by estimated time.

The search is greedy. It fuses along the best choice of lanes, and then tries other lanes on each
fallback segment that is left. A kernel that does not pay for itself goes back to ATen.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from plait.backends.native.kernel_ir import ELEMENT_TYPES, KernelIR, RowScatter
from plait.backends.native.partition.axes import tangent_axes, tasks_of
from plait.backends.native.partition.cost_models import costs
from plait.backends.native.partition.fusion import Fusion, FusionPass, Lanes, Use
from plait.backends.native.partition.lanes import candidates
from plait.backends.native.partition.layouts import with_blocked_values
from plait.backends.native.partition.outlining import Number, Outline, outline, subgraph
from plait.backends.native.partition.rematerialization import with_recomputation
from plait.backends.native.partition.tasks import Task, indices_of, is_row_scatter
from plait.backends.native.partition.updates import TailPiece, flattened, split_updates
from plait.backends.native.target import Target
from plait.ir import Graph, Node, Source, Value
from plait.ir.sizes import hint
from plait.transforms.rewrites.checks import without_implied_checks

_ATEN_DISCOUNT = 0.92  # on ATen's estimated time, so that ATen wins a close comparison
# A kernel is compiled only if it saves this share of the time of the ops that have no kernel.
_LEAST_SHARE = 0.002
_SHORTEST_BATCH = 16  # with fewer examples, scalar code may be as good as lanes
_LONGEST_BRIDGED = 20_000  # ns of a fallback segment that becomes scalar code between two kernels
_SLOWER = "ATen is faster"
_TWO_SIZES = "the lengths of several of its axes change, and they cannot all be the lanes"

# Returns a kernel's instructions for each example and for each call, or why it cannot be compiled.
CostAnalysis = Callable[[KernelIR], tuple[float, float] | str]


class Kernel(NamedTuple):
    """A part of the graph that is one native call."""

    graph: Graph
    kernel_ir: KernelIR | RowScatter
    batch: Any  # an int or a symbolic size
    numbers: tuple[Number, ...]  # the inputs of `kernel_ir` after those of `graph`
    time: float = 0  # estimated, in nanoseconds
    nodes: tuple[Node, ...] = ()  # for each instruction, to name a check that fails
    protects_aten: bool = False  # whether a later fallback segment may use an index that it checks

    @property
    def table_bytes(self) -> Any:
        """The bytes of the outputs that it scatters to, with a cache line to spare for each."""
        scattered = self.kernel_ir.scattered if isinstance(self.kernel_ir, KernelIR) else ()
        tables = [self.graph.outputs[number] for number, _ in scattered]
        return sum(y.type.size * y.dtype.itemsize + 64 for y in tables)


class FallbackSegment(NamedTuple):
    """A part of the graph that runs on ATen, with the reason for each node that does work."""

    graph: Graph
    reasons: list[tuple[str, str, Source | None]]  # the op's name, why, and the user's line
    time: float


class _Pending(NamedTuple):
    """Tasks that are in no kernel yet, and the choices of lanes that were already tried on them."""

    tasks: list[Task]
    tried: frozenset[frozenset[int]]


def plan(graph: Graph, target: Target, analyse: CostAnalysis) -> list[Kernel | FallbackSegment]:
    """Return the graph's parts in the order they run.

    Their inputs and outputs are values of `graph`, or new values that one part passes to another.
    """
    head, pieces = split_updates(without_implied_checks(graph), target.device)
    flat_kernel = cache(partial(_flat_kernel, target=target, analyse=analyse))
    parts = _plan_along_lanes(head, target, analyse)
    parts += [_tail_part(piece, target, analyse, flat_kernel) for piece in pieces]
    if target.is_gpu:
        return _with_protection(parts)
    # Adjacent kernels run in one native call, so even a tiny one saves a return to Python.
    for i, part in enumerate(parts if len(parts) > 2 else ()):
        is_between = all(isinstance(x, Kernel) for x in (*parts[i - 1 : i], *parts[i + 1 : i + 2]))
        if is_between and isinstance(part, FallbackSegment):
            time = part.time + sum(costs(target).transfer(y, ()) for y in part.graph.outputs)
            if time < _LONGEST_BRIDGED and (kernel := scalar_kernel(part.graph, target, analyse)):
                parts[i] = kernel._replace(time=part.time)
    return with_blocked_values(parts, graph.outputs, target)


def _with_protection(parts: list[Kernel | FallbackSegment]) -> list[Kernel | FallbackSegment]:
    """Set `protects_aten` of each kernel."""
    marked, may_fail = [], False
    for part in reversed(parts):
        if isinstance(part, Kernel):
            part = part._replace(protects_aten=may_fail)
        else:
            may_fail |= any(map(indices_of, part.graph.nodes))
        marked.append(part)
    return marked[::-1]


def _plan_along_lanes(
    graph: Graph, target: Target, analyse: CostAnalysis
) -> list[Kernel | FallbackSegment]:
    tasks = tasks_of(graph, target.device)
    tangents, positions = tangent_axes(tasks), {task: i for i, task in enumerate(tasks)}
    needed = set(graph.outputs)
    least = _LEAST_SHARE * sum(costs(target).unfusable(task) for task in tasks)
    # Parts are decided from last to first, so that the values needed from each are known.
    stack: list[_Pending | Fusion] = [_Pending(tasks, frozenset())]
    decided: list[Kernel | list[Task]] = []
    while stack:
        segment = stack.pop()
        if isinstance(segment, Fusion):
            earlier = [other for other in stack if isinstance(other, Fusion)]
            extended = with_recomputation(segment, earlier, needed, positions, target)
            kernel = _kernel(extended, needed, tangents, target, analyse, least)
            if isinstance(kernel, Kernel):
                decided.append(kernel)
                needed.update(kernel.graph.inputs)
                continue
            for task in segment.own:
                task.reason = kernel
            before = stack.pop()
            assert isinstance(before, _Pending)
            rejected = _own_and_views(segment, set(before.tasks))
            joined = sorted({*before.tasks, *rejected}, key=positions.__getitem__)
            stack.append(_Pending(joined, before.tried))
            continue
        live = _live(segment.tasks, needed)
        if best := _best_split(live, segment.tried, needed, tangents, target):
            lanes, segments = best
            tried = segment.tried | {lanes.classes}
            stack += [s if isinstance(s, Fusion) else _Pending(s, tried) for s in segments]
        elif live:
            needed.update(x for task in live for x in task.node.inputs)
            # A duplicated view can be in both this segment and an earlier one. It is computed here,
            # since its operand may not exist yet in the earlier one.
            needed.difference_update(y for task in live for y in task.node.outputs)
            later = decided.pop() if decided and not isinstance(decided[-1], Kernel) else []
            decided.append(sorted({*live, *later}, key=positions.__getitem__))

    parts: list[Kernel | FallbackSegment] = []
    needed = set(graph.outputs)
    for part in decided:
        for each in (
            [part] if isinstance(part, Kernel) else reversed(_around_scatters(part, target))
        ):
            parts.append(
                each if isinstance(each, Kernel) else _fallback_segment(each, needed, target)
            )
            needed.update(parts[-1].graph.inputs)
    return parts[::-1]


def _around_scatters(tasks: list[Task], target: Target) -> list[Kernel | list[Task]]:
    """Split a fallback segment at each sum of rows into a table, which has a kernel of its own."""
    parts: list[Any] = []
    for task in tasks:
        if kernel := _scatter_kernel(task, target):
            parts.append(kernel)
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(task)
        else:
            parts.append([task])
    return parts


def _scatter_kernel(task: Task, target: Target) -> Kernel | None:
    node = task.node
    if target.is_gpu or not is_row_scatter(node):
        return None
    (picked, index), (rows, *row) = node.inputs, node.op.shape
    scatter = RowScatter(ELEMENT_TYPES[picked.dtype], math.prod(row))
    time = _kernel_time([(x, ()) for x in node.inputs + node.outputs], 0, target)
    graph = Graph(node.inputs, [node], node.outputs)
    return Kernel(graph, scatter, index.type.size, ((rows, index.dtype),), time)


def _tail_part(
    piece: TailPiece,
    target: Target,
    analyse: CostAnalysis,
    flat_kernel: Callable[[Graph], tuple[Outline, list[int], list[int]] | None],
) -> Kernel | FallbackSegment:
    """Return the kernel for an update or for shared scalars, or else their fallback segment."""
    graph, size = piece
    if size is None:
        kernel = scalar_kernel(graph, target, analyse)
    elif found := flat_kernel(flattened(graph)):
        (kernel_ir, _, numbers, nodes), inputs, outputs = found
        graph = Graph(
            [graph.inputs[i] for i in inputs], graph.nodes, [graph.outputs[i] for i in outputs]
        )
        time = sum(costs(target).transfer(x, ()) for x in graph.inputs + graph.outputs)
        kernel = Kernel(graph, kernel_ir, size, numbers, time, nodes)
    else:
        kernel = None
    return kernel or _fallback_segment(tasks_of(graph, target.device), set(graph.outputs), target)


def _flat_kernel(
    update: Graph, target: Target, analyse: CostAnalysis
) -> tuple[Outline, list[int], list[int]] | None:
    """Return a flattened update's kernel, and the positions of its inputs and outputs."""
    tasks = tasks_of(update, target.device)
    summed = {y for task in tasks for y in task.node.outputs if task.lengths and not y.ndim}
    fusion = Fusion(
        Lanes(frozenset(a for task in tasks for a in task.lengths)), tasks, set(), summed
    )
    inputs, outputs = fusion.boundary(set(update.outputs))
    found = outline(fusion, inputs, outputs, frozenset())
    if isinstance(analyse(found.kernel_ir), str):
        return None
    reads = [update.inputs.index(x) for x, _ in found.inputs]
    return found, reads, [update.outputs.index(y) for y, _ in outputs]


def _own_and_views(fusion: Fusion, earlier: set[Task]) -> list[Task]:
    """Return the tasks that go to ATen when a kernel is rejected.

    They include the duplicated views of its values, which otherwise run only in a later segment.
    So does a duplicated task that must follow one of its checks, or a private copy that such a
    task reads, unless it is among the `earlier`.
    """
    made: set[Value] = set()
    tasks = []
    for task in fusion.tasks:
        is_later = (task.may_raise or task.is_copy) and task not in earlier
        if task not in fusion.duplicated or is_later or not made.isdisjoint(task.node.inputs):
            made.update(task.node.outputs)
            tasks.append(task)
    return tasks


def _live(tasks: list[Task], needed: set[Value]) -> list[Task]:
    """Return the tasks that have effects or that `needed` depends on."""
    wanted: set[Value] = set()
    kept = []
    for task in reversed(tasks):
        if task.node.op.has_effects or any(y in needed or y in wanted for y in task.node.outputs):
            wanted.update(task.node.inputs)
            kept.append(task)
    return kept[::-1]


def _best_split(
    tasks: list[Task],
    tried: frozenset[frozenset[int]],
    needed: set[Value],
    tangents: frozenset[int],
    target: Target,
) -> tuple[Lanes, list[list[Task] | Fusion]] | None:
    """Return the lanes that save the most time, with their segments, or None if none save any."""
    best, most = None, 0.0
    for lanes, at_most in candidates(tasks, tried, tangents, target):
        if at_most <= 1.15 * most:
            continue
        segments = FusionPass(tasks, lanes, tangents, target).segments(needed)
        wanted, gain = set(needed), 0.0
        for segment in reversed(segments):
            if not isinstance(segment, Fusion):
                wanted.update(x for task in _live(segment, wanted) for x in task.node.inputs)
                continue
            inputs, outputs = segment.boundary(wanted)
            wanted.update(value for value, _ in inputs)
            work = sum(costs(target).in_kernel(task, lanes.classes) for task in segment.tasks)
            gain += max(0, _saving(segment, inputs + outputs, work, target))
        # A later candidate must win clearly. The first is likely the batch, and with any other as
        # the lanes, the batch size becomes part of the code.
        if best and not lanes.classes and hint(best[0].batch) >= _SHORTEST_BATCH:
            gain -= _left_for_scalar_code(segments, *best, target)
        if gain > 1.15 * most:
            best, most = (lanes, segments), gain
    return best


def _left_for_scalar_code(
    scalar: list[list[Task] | Fusion],
    lanes: Lanes,
    batched: list[list[Task] | Fusion],
    target: Target,
) -> float:
    """Return the part of the `scalar` kernels' saving that the `batched` split would also get.

    It is the time on ATen of the tasks that it leaves, which can become scalar kernels later.
    Those that mix the `lanes` do not count, since they cut its kernels apart.
    """
    left = {task for segment in batched if not isinstance(segment, Fusion) for task in segment}
    fused = [task for segment in scalar if isinstance(segment, Fusion) for task in segment.own]
    return sum(
        costs(target).on_aten(task) for task in fused if task in left and not lanes.is_varying(task)
    )


def _saving(fusion: Fusion, boundary: list[Use], work: float, target: Target) -> float:
    """Return the time that a kernel saves over ATen, if its arithmetic takes the time `work`."""
    distinct = {id(task.original): task for task in fusion.tasks}.values()
    on_aten = sum(costs(target).on_aten(task) for task in distinct)
    return _ATEN_DISCOUNT * on_aten - _kernel_time(boundary, work, target)


def _kernel_time(boundary: list[Use], work: float, target: Target) -> float:
    return (
        costs(target).kernel_call
        + sum(costs(target).transfer(x, dims) for x, dims in boundary)
        + work
    )


def _kernel(
    fusion: Fusion,
    needed: set[Value],
    tangents: frozenset[int],
    target: Target,
    analyse: CostAnalysis,
    least: float,
) -> Kernel | str:
    """Return the kernel if it saves more time than `least`, or else the reason to use ATen."""
    inputs, outputs = fusion.boundary(needed)
    if _saving(fusion, inputs + outputs, 0, target) <= least:
        return "there is too little to fuse it with"
    kernel_ir, inputs, numbers, nodes = outline(fusion, inputs, outputs, tangents)
    analysis = analyse(kernel_ir)
    if isinstance(analysis, str):
        return analysis
    batch, (each, once) = fusion.lanes.batch, analysis
    work = costs(target).kernel_work(fusion.own, fusion.lanes.classes, hint(batch), each, once)
    if (saving := _saving(fusion, inputs + outputs, work, target)) <= least:
        return _SLOWER if saving <= 0 else "a kernel would save too little to be worth compiling"
    graph = subgraph(fusion.tasks, [x for x, _ in inputs], [y for y, _ in outputs])
    time = _kernel_time(inputs + outputs, work, target)
    return Kernel(graph, kernel_ir, batch, numbers, time, nodes)


def scalar_kernel(graph: Graph, target: Target, analyse: CostAnalysis) -> Kernel | None:
    """Return the whole graph as one kernel with no lanes.

    Return None if that is impossible, or slower than returning to Python to run it on ATen.
    """
    fusion = Fusion(Lanes(), tasks_of(graph, target.device))
    if not all(task.allows(frozenset()) for task in fusion.tasks):
        return None
    loss = sum(
        costs(target).in_kernel(x, frozenset()) - costs(target).on_aten(x) for x in fusion.tasks
    )
    if loss > 4 * costs(target).kernel_call:
        return None
    inputs, outputs = fusion.boundary(set(graph.outputs))
    kernel_ir, inputs, numbers, nodes = outline(fusion, inputs, outputs, frozenset())
    if isinstance(analyse(kernel_ir), str) or any(
        y.type.device != target.device for y, _ in outputs
    ):
        return None
    graph = subgraph(fusion.tasks, [x for x, _ in inputs], [y for y, _ in outputs])
    return Kernel(graph, kernel_ir, 1, numbers, nodes=nodes)


def _fallback_segment(tasks: list[Task], needed: set[Value], target: Target) -> FallbackSegment:
    """Return the tasks as a fallback segment, with their `needed` results as its outputs."""
    defined = [y for task in tasks for y in task.node.outputs]
    used = dict.fromkeys(x for task in tasks for x in task.node.inputs)
    inputs = used.keys() - set(defined)
    graph = subgraph(tasks, [x for x in used if x in inputs], [y for y in defined if y in needed])
    reasons = [
        (
            task.node.op.name,
            task.reason or (_TWO_SIZES if len(task.symbolic) > 1 else _SLOWER),
            task.node.source,
        )
        for task in tasks
        if not task.is_view and (task.node.inputs or task.node.op.has_effects)
    ]
    time = sum(
        costs(target).on_aten(task)
        + costs(target).unfusable(task)
        + costs(target).unvectorised(task)
        for task in tasks
    )
    return FallbackSegment(graph, reasons, time)
