"""Grouping tasks into kernels, for one choice of lanes.

Fallback segments and kernels alternate: segment `n` runs just before kernel `n`, and `n` is their
*level*. Each task goes to the earliest level that has its operands. It needs a later kernel than
its producer if it reads what ATen computed from that kernel, a finished sum over the batch, or a
value with the lanes along another dimension.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition.cost_models import costs
from plait.backends.native.partition.tasks import Task, is_row_scatter, size_of
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import hint, is_known_less
from plait.ops.base import is_linear_in
from plait.ops.checks import Check
from plait.ops.constants import Literal, Size
from plait.ops.indexing import Scatter
from plait.ops.layout import Broadcast, Copy, Flip, Reshape, Sum
from plait.ops.pointwise import Pointwise
from plait.ops.slicing import Concat, Pad, Slice

# A kernel computes a uniform operand itself, once per call, if that takes at most this many ns.
_MOST_HOISTED_TIME = 8_000
_MOST_HOISTED_SEEDS_TIME = 60_000  # for one made from a Jacobian's basis, whose zeros then fold
_LARGEST_HOISTED_CHECK = 256
# The linear ops that are worth applying to each term of a sum over the batch. Others would multiply
# the work for each example, or lose digits, as a cast or a running sum of the terms would.
_APPLIED_TO_TERMS = (Pointwise, Sum, Broadcast, Reshape, Copy, Flip, Slice, Pad, Concat)

# A value, and the dimensions of it that lie along the lanes.
Use = tuple[Value, tuple[int, ...]]


@dataclass(frozen=True)
class Lanes:
    """The axis classes that are flattened into a kernel's batch. With none, it is all uniform."""

    classes: frozenset[int] = frozenset()
    batch: Any = 1  # the product of their lengths, which may be symbolic
    order: Axes = ()  # of the classes, if some values have them otherwise or only in part

    def suits(self, task: Task) -> bool:
        """Return whether a kernel with these lanes can compute the task."""
        if not task.allows(self.classes):
            return False
        sides = task.operands + task.results if self.order else ()
        spans = [side[dims[0] : dims[-1] + 1] for side in sides if (dims := self.dims(side))]
        return all(span == self.order for span in spans)

    def dims(self, axes: Axes) -> tuple[int, ...]:
        return tuple(dim for dim, axis in enumerate(axes) if axis in self.classes)

    def reads(self, task: Task) -> list[Use]:
        return [(x, self.dims(axes)) for x, axes in zip(task.node.inputs, task.operands)]

    def writes(self, task: Task) -> list[Use]:
        return [(y, self.dims(axes)) for y, axes in zip(task.node.outputs, task.results)]

    def is_varying(self, task: Task) -> bool:
        """Return whether the task has an axis along the lanes."""
        return not self.classes.isdisjoint(task.lengths)


@dataclass
class Fusion:
    """The tasks of one kernel, in order.

    `duplicated` are cheap producers from a fallback segment, which the kernel computes again for
    its own use and never outputs. `summed` are the values that are sums over the batch.
    """

    lanes: Lanes
    tasks: list[Task] = field(default_factory=list)
    duplicated: set[Task] = field(default_factory=set)
    summed: set[Value] = field(default_factory=set)

    @property
    def own(self) -> list[Task]:
        return [task for task in self.tasks if task not in self.duplicated]

    def boundary(self, needed: set[Value]) -> tuple[list[Use], list[Use]]:
        """Remove the tasks that nothing `needed` depends on, and return the inputs and outputs."""
        outputs = [use for task in self.own for use in self.lanes.writes(task) if use[0] in needed]
        wanted, kept = dict.fromkeys(outputs), []
        for task in reversed(self.tasks):
            written = [use for use in self.lanes.writes(task) if use in wanted]
            if written or task.node.op.has_effects:
                kept.append(task)
                for use in written:
                    del wanted[use]
                wanted.update(dict.fromkeys(self.lanes.reads(task)))
        self.tasks = kept[::-1]
        return list(wanted), outputs


class FusionPass:
    """Assigns each task to a kernel or a fallback segment. `segments` returns the result."""

    def __init__(
        self, tasks: list[Task], lanes: Lanes, tangents: frozenset[int], target: Target
    ) -> None:
        self.tasks, self.lanes, self.tangents, self.costs = tasks, lanes, tangents, costs(target)
        self.producers = {y: task for task in tasks for y in task.node.outputs}
        self.kernel_of: dict[Task, int] = {}
        self.fallback_of: dict[Task, int] = {}
        self.duplicable: set[Task] = set()
        # The first kernel that can compute it, and so need not load it.
        self._inside: dict[Use, int] = {}
        self._outside: dict[Value, int] = {}  # the first level at which it is a tensor in memory
        self._summing: dict[Value, int] = {}  # the kernel that sums it over the batch
        self._scattered: set[Value] = set()  # those sums that a scatter makes
        self._last_effect = (0, 0)  # the first kernel and fallback segment after the last effect
        for task in tasks:
            self._place(task)

    def segments(self, needed: set[Value]) -> list[list[Task] | Fusion]:
        """Return fallback segments and kernels in turn, which together compute what is `needed`."""
        count = max([*self.kernel_of.values(), *self.fallback_of.values()]) + 1
        self._delay_growth(needed, count)
        self._delay_copies()
        members: list[set[Task]] = [set() for _ in range(count)]
        fallbacks: list[list[Task]] = [[] for _ in range(count)]
        fusions = [Fusion(self.lanes) for _ in range(count)]
        for task, level in self.kernel_of.items():
            members[level].add(task)
        for task, level in self.fallback_of.items():
            fallbacks[level].append(task)
        order = {task: i for i, task in enumerate(self.tasks)}
        for level, (own, fusion) in enumerate(zip(members, fusions)):
            fusion.duplicated = self._duplicates_for(own, level)
            fusion.tasks = sorted(own | fusion.duplicated, key=order.__getitem__)
            fusion.summed = {value for value, at in self._summing.items() if at == level}
        return [segment for pair in zip(fallbacks, fusions) for segment in pair]

    def _place(self, task: Task) -> None:
        """Put the task at the earliest level that its operands and earlier effects allow."""
        lanes, node = self.lanes, task.node
        after = self._last_effect if task.may_raise or node.op.has_effects else (0, 0)
        inside = max([after[0], *map(self._first_kernel_with, lanes.reads(task))])
        outside = max([after[1], *[self._outside.get(x, 0) for x in node.inputs]])
        summing = self._continues_sum(task)
        if summing is None and not self._should_fuse(task):
            self.fallback_of[task] = outside
            self._outside.update(dict.fromkeys(node.outputs, outside))
            if self._can_duplicate(task):
                self.duplicable.add(task)
                self._inside.update(dict.fromkeys(lanes.writes(task), inside))
            if node.op.has_effects:
                self._last_effect = (outside, outside)
            return
        level = self.kernel_of[task] = inside if summing is None else summing
        for value, dims in lanes.writes(task):
            self._outside[value] = level + 1
            if lanes.classes and not dims:
                self._summing[value] = level
            else:
                self._inside[value, dims] = level
        if task.scatters_across(lanes.classes):
            self._scattered.update(node.outputs)
        if node.op.has_effects:
            self._last_effect = (level, level + 1)

    def _first_kernel_with(self, use: Use) -> int:
        return self._inside.get(use, self._outside.get(use[0], 0))

    def _should_fuse(self, task: Task) -> bool:
        """Return whether the task belongs to a kernel, and not to a fallback segment."""
        lanes = self.lanes
        if not self.lanes.suits(task) or task.is_copy or task.is_constant:
            return False
        if lanes.classes and not lanes.is_varying(task):
            return task.is_a(Check) and task.volume <= _LARGEST_HOISTED_CHECK
        if task.is_view:
            return self._is_from_kernel(task.node.inputs[0])
        if task.scatters_across(lanes.classes):  # rows that are in memory need no transposes
            return not is_row_scatter(task.node) or self._is_from_kernel(task.node.inputs[0])
        return self.costs.in_kernel(task, lanes.classes) < 1.1 * self.costs.on_aten(task)

    def _is_from_kernel(self, value: Value) -> bool:
        while (task := self.producers.get(value)) and task.is_a(Broadcast) and task.is_copy:
            value = task.node.inputs[0]
        return task in self.kernel_of and value not in self._summing

    def _can_duplicate(self, task: Task) -> bool:
        """Return whether a task of a fallback segment is cheap enough for kernels to repeat."""
        # A scatter would be a select over its whole table for each index.
        if not self.lanes.suits(task) or task.node.op.has_effects or task.is_a(Scatter):
            return False
        if task.is_view or task.is_constant:
            return True
        if self.lanes.is_varying(task):
            return False
        has_seeds = not self.tangents.isdisjoint(task.lengths)
        limit = _MOST_HOISTED_SEEDS_TIME if has_seeds else _MOST_HOISTED_TIME
        return self.costs.in_kernel(task, self.lanes.classes) <= limit

    def _continues_sum(self, task: Task) -> int | None:
        """Return the kernel that can apply the task to each term of its sums over the batch.

        That needs a task that is linear in sums of one kernel. For any other, return None.
        """
        if (
            not self._summing
            or not task.rule
            or task.is_copy
            or task.symbolic
            or self.lanes.is_varying(task)
        ):
            return None
        node = task.node
        levels = [self._summing.get(x) for x in node.inputs]
        if not self._scattered.isdisjoint(node.inputs):  # their terms never form a whole table
            return None
        if task.is_a(*_APPLIED_TO_TERMS) and is_linear_in(node, range(len(levels))):
            repeats = task.is_a(Broadcast) and node.op.repeats
            return levels[0] if len(set(levels)) == 1 and not repeats else None
        if not task.is_a(Pointwise) or len(levels) != 2:
            return None
        position = int(levels[0] is None)  # a sum, multiplied or divided by one number
        level, factor = levels[position], node.inputs[1 - position]
        if level is None or not is_linear_in(node, [position]) or not self._is_ordinary(factor):
            return None
        return level if self._first_kernel_with((factor, ())) <= level else None

    def _is_ordinary(self, factor: Value) -> bool:
        """Return whether `factor` is a literal or a size that is finite and not zero.

        Any other might make terms of both signs infinite, and their sum NaN.
        """
        task = self.producers.get(self._unbroadcast(factor))
        if task is not None and task.is_a(Size):
            return is_known_less(0, task.node.op.number)
        return task is not None and task.is_a(Literal) and 0 < abs(task.node.op.value) < math.inf

    def _unbroadcast(self, value: Value) -> Value:
        """Return the operand of the broadcast that makes `value`, or else `value` itself."""
        task = self.producers.get(value)
        return task.node.inputs[0] if task and task.is_a(Broadcast) else value

    def _duplicates_for(self, own: Iterable[Task], level: int) -> set[Task]:
        """Return the producers that the kernel at `level`, with these tasks, computes again.

        A result of an earlier kernel is worked on again only in the next one. Each step of a
        recurrence would otherwise repeat all the steps before it.
        """
        duplicated: set[Task] = set()
        stack = list(own)
        while stack:
            for use in self.lanes.reads(stack.pop()):
                task = self.producers.get(use[0])
                if task not in self.duplicable or task in duplicated or use not in self._inside:
                    continue
                if task.is_view or not 0 < self.fallback_of[task] < level:
                    duplicated.add(task)
                    stack.append(task)
        return duplicated

    def _delay_growth(self, needed: set[Value], count: int) -> None:
        """Move a task to the first kernel that reads it, if that stores less between kernels."""
        first_use: dict[Value, int] = {}  # the first kernel that reads it
        as_tensor = set(needed)
        for task in reversed(self.tasks):
            outputs = task.node.outputs
            level = min((first_use.get(y, count) for y in outputs), default=count)
            is_passed_on = not as_tensor.isdisjoint(outputs)
            if task in self.kernel_of:
                if self.kernel_of[task] < level < count and not is_passed_on and self._grows(task):
                    self.kernel_of[task] = level
                level = self.kernel_of[task]
            elif is_passed_on or task not in self.duplicable:
                as_tensor.update(task.node.inputs)
            for use in self.lanes.reads(task):
                first_use[use[0]] = min(level, first_use.get(use[0], count))
                if use not in self._inside:
                    as_tensor.add(use[0])

    def _delay_copies(self) -> None:
        """Move each private copy to its reader's fallback segment, so that both can fuse."""
        for task in reversed(self.tasks):
            for x in task.node.inputs if task in self.fallback_of else ():
                if (producer := self.producers.get(x)) and producer.is_copy:
                    self.fallback_of[producer] = self.fallback_of[task]

    def _grows(self, task: Task) -> bool:
        """Return whether the task can be delayed, and its results are as large as its operands."""
        if task.may_raise or any(y in self._summing for y in task.node.outputs):
            return False
        sources = set(map(self._unbroadcast, task.node.inputs))
        size = sum(n for n in map(size_of, sources) if n >= hint(self.lanes.batch))
        return size <= sum(map(size_of, task.node.outputs))
