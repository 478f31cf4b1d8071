"""Choosing the values that a kernel computes again, and does not load from an earlier kernel.

A value with one row for each edge of a graph is larger than the cache, while the table that it was
gathered from is not. Likewise several products of the same factors cost more to store than the
factors do. The best choice is a minimum cut between what is loaded and what is computed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from plait.backends.native.partition.cost_models import costs
from plait.backends.native.partition.fusion import Fusion, Lanes, Use
from plait.backends.native.partition.tasks import Task, size_of
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ops.indexing import Gather

_LEAST_BYTES = 128 * 1024  # smaller values stay in the cache
_MOST_TASKS = 200  # that are considered for one kernel, nearest first
_LARGEST_CACHED_TABLE = 2**20


def with_recomputation(
    fusion: Fusion,
    earlier: Iterable[Fusion],
    needed: set[Value],
    positions: Mapping[Task, int],
    target: Target,
) -> Fusion:
    """Return the fusion with duplicates of those tasks of `earlier` ones that are worth repeating.

    Later parts read the values that are `needed`, so those are stored in any case.
    """
    lanes = fusion.lanes
    producers = {
        use: task
        for other in earlier
        if other.lanes is lanes
        for task in other.tasks
        if len(task.node.outputs) == 1 and task.node.outputs[0] not in other.summed
        for use in lanes.writes(task)
        if not task.node.op.has_effects and not task.node.op.subgraphs
    }
    if not producers:
        return fusion
    inputs = fusion.boundary(needed)[0]
    if not any(use in producers and _bytes(use[0]) >= _LEAST_BYTES for use in inputs):
        return fusion

    import networkx  # the import takes a tenth of a second, and few graphs need it

    # Cutting the edge from `(use, "load")` to `use` loads it, and cutting the edge from "memory" to
    # a task computes that. The other edges have no capacity, which networkx takes as infinite.
    network, own = networkx.DiGraph(), set(fusion.tasks)
    made = {use for task in own for use in lanes.writes(task)}
    network.add_edges_from((("read", use), "kernel") for use in inputs)
    uses, seen = list(inputs), set(inputs) | made
    for count, use in enumerate(uses):
        task = producers.get(use) if count < len(inputs) + _MOST_TASKS else None
        passes = 1 + (use in producers and use[0] not in needed)
        time = passes * costs(target).transfer(*use)
        network.add_edge(task or "memory", ("read", use), capacity=round(time))
        if task:
            network.add_edge("memory", task, capacity=round(_time(task, lanes, target)))
            operands = [x for x in lanes.reads(task) if x not in made]
            network.add_edges_from((("read", x), task) for x in operands)
            uses += [x for x in dict.fromkeys(operands) if x not in seen]
            seen.update(operands)
    _, (_, computed) = networkx.minimum_cut(network, "memory", "kernel")
    added = {x for x in computed if isinstance(x, Task)}
    tasks = sorted(own | added, key=positions.__getitem__)
    return replace(fusion, tasks=tasks, duplicated=fusion.duplicated | added)


def _bytes(value: Value) -> int:
    return size_of(value) * value.dtype.itemsize


def _time(task: Task, lanes: Lanes, target: Target) -> float:
    """Return the time to compute a task again. A gather moves as much as a load of its result."""
    if task.is_a(Gather):
        use: Use = lanes.writes(task)[0]
        is_cached = _bytes(task.node.inputs[0]) <= _LARGEST_CACHED_TABLE
        return costs(target).transfer(*use) * (0.4 if is_cached else 1)
    return min(costs(target).in_kernel(task, lanes.classes, idle=False), 1e15)
