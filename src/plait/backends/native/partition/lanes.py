"""The axes that are worth trying as the lanes of a kernel."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Any

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition.cost_models import costs
from plait.backends.native.partition.fusion import Lanes
from plait.backends.native.partition.tasks import Task
from plait.backends.native.target import Target

_CANDIDATES = 3  # how many axis classes are tried as the lanes
_SHORTEST_TANGENT_LANES = 65  # a shorter tangent axis is unrolled, so that its zeros fold
_LEAST_PAIRED_VOLUME = 2**13


def candidates(
    tasks: list[Task], tried: frozenset[frozenset[int]], tangents: frozenset[int], target: Target
) -> Iterator[tuple[Lanes, float]]:
    """Yield choices of lanes, each with a bound on its saving: the time on ATen of what it covers.

    The axis classes that cover the most time come first, and no lanes at all come last.
    """
    covered: dict[int, float] = {}
    ranks: dict[int, float] = {}
    lengths: dict[int, Any] = {}
    small = 0.0
    excluded = {axis for classes in tried for axis in classes}
    for task in tasks:
        time = costs(target).on_aten(task)
        is_small = task.rule is not None and costs(target).in_kernel(task, frozenset()) < time
        small += time * is_small
        lengths.update(
            {a: task.symbolic.get(a, n) for a, n in task.lengths.items() if a not in task.mixed}
        )
        for axis, length in task.lengths.items():
            shortest = _SHORTEST_TANGENT_LANES if axis in tangents else 2
            is_long = axis in task.symbolic if task.symbolic else length >= shortest
            if is_long and axis not in task.mixed and axis not in excluded:
                covered[axis] = covered.get(axis, 0) + time * (not is_small)
                # A small task counts little, since it can be fused with any choice of lanes.
                weight = (0.2 if is_small else 1) * (1 + math.log2(length) / 50)
                ranks[axis] = ranks.get(axis, 0) + time * weight
    for axis in heapq.nlargest(_CANDIDATES, ranks, key=ranks.__getitem__):
        if axis not in excluded:
            classes = _with_adjacent(axis, tasks, tangents)
            excluded |= classes
            yield (
                Lanes(classes, math.prod(lengths[member] for member in classes)),
                covered[axis] + small,
            )
    if ranks and (pair := _likeliest_pair(tasks, tried, tangents, target)):
        order, time = pair
        yield Lanes(frozenset(order), lengths[order[0]] * lengths[order[1]], order), time + small
    if frozenset() not in tried:
        yield Lanes(), small


def _likeliest_pair(
    tasks: list[Task], tried: frozenset[frozenset[int]], tangents: frozenset[int], target: Target
) -> tuple[Axes, float] | None:
    """Return the two adjacent axes that cover the most time, such as sentences and their tokens.

    They are worth trying as the lanes if the first alone is too short to be shared among threads,
    or if the second is symbolic.
    """
    times: dict[Axes, float] = {}
    for task in tasks:
        pairs = {side[:2] for side in task.operands + task.results if len(side) > 1}
        for pair in pairs:
            is_needed = (
                task.lengths[pair[0]] < costs(target).shortest_alone or pair[1] in task.symbolic
            )
            lanes = Lanes(frozenset(pair), order=pair)
            is_long = min(task.lengths[a] for a in pair) > 1 and task.volume >= _LEAST_PAIRED_VOLUME
            if is_needed and (is_long or len(task.symbolic) > 1) and lanes.suits(task):
                times[pair] = times.get(pair, 0) + costs(target).on_aten(task)
    fresh = [x for x in times.items() if frozenset(x[0]) not in tried and tangents.isdisjoint(x[0])]
    return max(fresh, key=lambda item: item[1], default=None)


def _with_adjacent(axis: int, tasks: list[Task], tangents: frozenset[int]) -> frozenset[int]:
    """Return `axis` and the classes that are always adjacent to it, and so can be flattened."""
    sides = {side for task in tasks for side in task.operands + task.results}
    mixed = {task.mixed for task in tasks}
    model = min(side for side in sides if axis in side)
    classes = {axis}
    for step in (-1, 1):
        dim = model.index(axis)
        while 0 <= dim + step < len(model) and model[dim + step] not in tangents:
            first, second = model[min(dim, dim + step)], model[max(dim, dim + step)]
            touching = [side for side in sides if first in side or second in side]
            if not all((first, second) in itertools.pairwise(side) for side in touching):
                break
            if any(model[dim + step] in axes for axes in mixed):
                break
            dim += step
            classes.add(model[dim])
    return frozenset(classes)
