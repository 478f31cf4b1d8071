"""For one choice of lanes, which tasks go into kernels, and in what order.

Stretch `n` runs before kernel `n`. A new kernel starts when a task needs what ATen computes from
the last one, a finished sum over the batch, or a value with its lanes along another axis.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition import cost
from plait.backends.native.partition.axes import Task
from plait.backends.native.target import Target
from plait.ir import Value

# What does not depend on the example is computed inside the kernel, once, if it is this quick.
_MOST_HOISTED_TIME = 8_000
_MOST_HOISTED_SEEDS_TIME = 60_000
_LARGEST_HOISTED_CHECK = 256

_LINEAR = frozenset({"reshape", "copy", "slice", "pad", "concat", "sum", "flip", "broadcast"})
_MAY_RAISE = frozenset({"", "check", "gather", "scatter", "scatter_add"})

# A value, and the dimensions of it that lie along the lanes.
Use = tuple[Value, tuple[int, ...]]


@dataclass(frozen=True)
class Lanes:
    """Axis classes that are flattened into the batch. With none, a kernel is scalar code."""

    classes: frozenset[int] = frozenset()
    batch: int = 1

    def dims(self, axes: Axes) -> tuple[int, ...]:
        return tuple(dim for dim, axis in enumerate(axes) if axis in self.classes)

    def reads(self, task: Task) -> list[Use]:
        return [(x, self.dims(axes)) for x, axes in zip(task.node.inputs, task.operands)]

    def writes(self, task: Task) -> list[Use]:
        return [(y, self.dims(axes)) for y, axes in zip(task.node.outputs, task.results)]

    def run_through(self, task: Task) -> bool:
        return not self.classes.isdisjoint(task.lengths)


@dataclass
class Fusion:
    """Tasks for one kernel. It may repeat `borrowed` ones, whose results it does not give out."""

    lanes: Lanes
    tasks: list[Task] = field(default_factory=list)
    borrowed: set[Task] = field(default_factory=set)
    summed: set[Value] = field(default_factory=set)

    @property
    def own(self) -> list[Task]:
        return [task for task in self.tasks if task not in self.borrowed]

    def boundary(self, needed: set[Value]) -> tuple[list[Use], list[Use]]:
        """Drop the tasks that are of no use, and return the inputs and the outputs."""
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


class Staging:
    def __init__(
        self, tasks: list[Task], lanes: Lanes, tangents: frozenset[int], target: Target
    ) -> None:
        self.tasks, self.lanes, self.tangents, self.target = tasks, lanes, tangents, target
        self.producers = {y: task for task in tasks for y in task.node.outputs}
        self.kernel_of: dict[Task, int] = {}
        self.stretch_of: dict[Task, int] = {}
        self.borrowable: set[Task] = set()
        self._inside: dict[Use, int] = {}  # the first kernel that can have it with no round trip
        self._outside: dict[Value, int] = {}  # the first stretch that can have the tensor
        self._summing: dict[Value, int] = {}  # the kernel that sums it over the batch
        self._last_effect = (0, 0)  # the first kernel and stretch that come after it
        for task in tasks:
            self._place(task)

    def segments(self, needed: set[Value]) -> list[list[Task] | Fusion]:
        """Stretches and kernels in turn, that between them compute what is `needed`."""
        count = max([*self.kernel_of.values(), *self.stretch_of.values()]) + 1
        self._delay_growth(needed, count)
        members: list[set[Task]] = [set() for _ in range(count)]
        stretches: list[list[Task]] = [[] for _ in range(count)]
        fusions = [Fusion(self.lanes) for _ in range(count)]
        for task, level in self.kernel_of.items():
            members[level].add(task)
        for task, level in self.stretch_of.items():
            stretches[level].append(task)
        order = {task: i for i, task in enumerate(self.tasks)}
        for level, (own, fusion) in enumerate(zip(members, fusions)):
            fusion.borrowed = self._borrowed_by(own)
            fusion.tasks = sorted(own | fusion.borrowed, key=order.__getitem__)
            fusion.summed = {value for value, at in self._summing.items() if at == level}
        return [segment for pair in zip(stretches, fusions) for segment in pair]

    def _place(self, task: Task) -> None:
        lanes, node = self.lanes, task.node
        after = self._last_effect if task.kind in _MAY_RAISE or node.op.has_effects else (0, 0)
        inside = max([after[0], *map(self._first_kernel_with, lanes.reads(task))])
        outside = max([after[1], *[self._outside.get(x, 0) for x in node.inputs]])
        summing = self._continues_sum(task)
        if summing is None and not self._belongs(task):
            self.stretch_of[task] = outside
            self._outside.update(dict.fromkeys(node.outputs, outside))
            if self._can_borrow(task):
                self.borrowable.add(task)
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
        if node.op.has_effects:
            self._last_effect = (level, level + 1)

    def _first_kernel_with(self, use: Use) -> int:
        return self._inside.get(use, self._outside.get(use[0], 0))

    def _is_lowerable(self, task: Task) -> bool:
        return bool(task.kind) and self.lanes.classes.isdisjoint(task.mixed)

    def _belongs(self, task: Task) -> bool:
        """Whether a kernel should be the one to compute `task`."""
        lanes = self.lanes
        if not self._is_lowerable(task) or task.is_copy or task.kind in cost.CONSTANTS:
            return False
        if lanes.classes and not lanes.run_through(task):
            return task.kind == "check" and task.volume <= _LARGEST_HOISTED_CHECK
        if task.kind in cost.VIEWS:
            return self._is_from_kernel(task.node.inputs[0])
        return cost.in_kernel(task, lanes.classes, self.target) < 1.1 * cost.on_aten(
            task, self.target
        )

    def _is_from_kernel(self, value: Value) -> bool:
        while (task := self.producers.get(value)) and task.kind == "broadcast" and task.is_copy:
            value = task.node.inputs[0]
        return task in self.kernel_of and value not in self._summing

    def _can_borrow(self, task: Task) -> bool:
        if not self._is_lowerable(task) or task.kind in _MAY_RAISE - {"gather", "scatter_add"}:
            return False
        if task.kind == "literal":
            return not _depends_on_batch(float(task.attributes[0]), self.lanes.batch)
        if task.kind in cost.VIEWS or task.kind in cost.CONSTANTS:
            return True
        if self.lanes.run_through(task):
            return False
        has_seeds = not self.tangents.isdisjoint(task.lengths)
        limit = _MOST_HOISTED_SEEDS_TIME if has_seeds else _MOST_HOISTED_TIME
        return cost.in_kernel(task, self.lanes.classes, self.target) <= limit

    def _continues_sum(self, task: Task) -> int | None:
        """The kernel in which a linear function of its sums can act on their terms instead."""
        if not self._summing or not task.kind or self.lanes.run_through(task):
            return None
        name = task.attributes[0] if task.kind == "pointwise" else task.kind
        sums = list(task.node.inputs)
        if name in ("mul", "div"):
            if name == "mul" and self._summing.get(sums[0]) is None:
                sums.reverse()
            factor, level = sums.pop(), self._summing.get(sums[0])
            if level is None or not self._is_one_number(factor):
                return None
            return level if self._first_kernel_with((factor, ())) <= level else None
        if name not in _LINEAR and name not in ("add", "sub", "neg"):
            return None
        if name == "broadcast" and task.node.op.repeats:
            return None
        levels = set(map(self._summing.get, sums))
        return levels.pop() if len(levels) == 1 and not task.is_copy else None

    def _is_one_number(self, value: Value) -> bool:
        task = self.producers.get(value)
        if task is not None and task.kind == "broadcast":
            value = task.node.inputs[0]
        return value.type.size == 1

    def _borrowed_by(self, own: Iterable[Task]) -> set[Task]:
        borrowed: set[Task] = set()
        stack = list(own)
        while stack:
            for use in self.lanes.reads(stack.pop()):
                task = self.producers.get(use[0])
                if task in self.borrowable and task not in borrowed and use in self._inside:
                    borrowed.add(task)
                    stack.append(task)
        return borrowed

    def _delay_growth(self, needed: set[Value], count: int) -> None:
        """Move a task to the kernel that uses it, if its operands are the smaller to pass on."""
        deadlines: dict[Value, int] = {}  # the first kernel that uses it
        as_tensor = set(needed)
        for task in reversed(self.tasks):
            outputs = task.node.outputs
            level = min((deadlines.get(y, count) for y in outputs), default=count)
            is_passed_on = not as_tensor.isdisjoint(outputs)
            if task in self.kernel_of:
                if self.kernel_of[task] < level < count and not is_passed_on and self._grows(task):
                    self.kernel_of[task] = level
                level = self.kernel_of[task]
            elif is_passed_on or task not in self.borrowable:
                as_tensor.update(task.node.inputs)
            for use in self.lanes.reads(task):
                deadlines[use[0]] = min(level, deadlines.get(use[0], count))
                if use not in self._inside:
                    as_tensor.add(use[0])

    def _grows(self, task: Task) -> bool:
        if task.kind in _MAY_RAISE or any(y in self._summing for y in task.node.outputs):
            return False
        sources = set()
        for value in task.node.inputs:
            producer = self.producers.get(value)
            is_view = producer is not None and producer.kind == "broadcast"
            sources.add(producer.node.inputs[0] if producer and is_view else value)
        size = sum(x.type.size for x in sources if x.type.size >= self.lanes.batch)
        return size <= sum(y.type.size for y in task.node.outputs)


def _depends_on_batch(number: float, batch: int) -> bool:
    """Whether a literal looks like a mean's divisor. In the code, it would tie it to one batch."""
    if batch < 3 or number == 0 or not math.isfinite(number):
        return False
    size = abs(number)
    multiples = [size / batch] if size >= 1 else [k / size / batch for k in (1, 2)]
    is_common = batch < 16 and size not in (batch, 1 / batch)
    return not is_common and any(0.5 < m < 1e6 and abs(m - round(m)) < 1e-6 for m in multiples)
