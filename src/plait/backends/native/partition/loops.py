"""`LoopTask`: a scan or a while loop that a kernel runs as a whole, for a block of examples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from plait.backends.native.kernel_ir import Axes
from plait.backends.native.partition.tasks import Task, size_of
from plait.ir import Graph, Value
from plait.ir.sizes import hint
from plait.ir.threads import cached_property
from plait.transforms.control.scan import Recurrence, Scan

# A loop with no lanes has one thread. If it has a larger carry, it is better run step by step.
_LARGEST_SCALAR_CARRY = 512
ASSUMED_STEPS = 16  # of a while loop
# What a step costs outside a kernel, in nanoseconds. Not all its tasks can have their best lanes.
_STEP_CALL, _MOVED_BYTE, _STEPPED_SLOWDOWN = 300, 0.08, 2


@dataclass(eq=False)
class LoopTask(Task):
    """A loop, with the tasks of its body between those for its `LoopStart` and its `LoopEnd`.

    It has the classes of all of those. One is `mixed` if the examples along it interact in a step.
    """

    body: list[Task] = field(default_factory=list)
    # For each task of the body, the classes that it mixes, sums over, or finds in another place
    # than its operand's producer put them.
    crossed: dict[Task, frozenset[int]] = field(default_factory=dict)

    def gather_classes(self) -> None:
        """Fill in the loop's classes, from those of its body."""
        defined: dict[Value, Axes] = {}
        for task in self.body:
            if isinstance(task, LoopTask):
                task.gather_classes()
            crossed = set(task.mixed)
            if task not in (self.body[0], self.body[-1]) and task.results:
                crossed.update(set().union(*task.operands).difference(*task.results))
            for x, used in zip(task.node.inputs, task.operands):
                pairs = zip(defined.get(x, used), used)
                crossed.update(axis for pair in pairs if pair[0] != pair[1] for axis in pair)
            defined.update(zip(task.node.outputs, task.results))
            self.crossed[task] = frozenset(crossed)
            self.lengths |= task.lengths
            self.symbolic |= task.symbolic
        self.operands, self.results = self.body[0].operands, self.body[-1].results
        self.mixed = frozenset().union(*self.crossed.values())

    @property
    def steps(self) -> int:
        return steps_of(self.node.op)

    def time_in_kernel(self, time: Callable[[Task], float]) -> float:
        """Return the loop's time in nanoseconds, given that of each task in its kernel."""
        return self.steps * sum(map(time, self.body[1:-1]))

    def time_by_steps(self, time: Callable[[Task], float], call: float) -> float:
        """Return the loop's time if each step is a call of kernels, given the least for each task.

        `call` is the time of a call from Python.
        """
        changing = self.body[0].node.outputs[: self.node.op.carries + self.node.op.slices]
        moved = sum(size_of(x) * x.dtype.itemsize for x in changing + self.body[-1].node.inputs)
        step = _STEP_CALL + moved * _MOVED_BYTE
        return 8 * call + self.steps * step + _STEPPED_SLOWDOWN * self.time_in_kernel(time)

    @cached_property
    def _sides(self) -> set[Axes]:
        return {side for task in inlined(self.body) for side in task.operands + task.results}

    def allows(self, lanes: frozenset[int]) -> bool:
        if not super().allows(lanes):
            return False
        # Each example needs one answer to whether it goes on.
        if not isinstance(self.node.op, Scan) and not lanes.issuperset(self.operands[0]):
            return False
        if lanes.isdisjoint(self.lengths):
            return all(size_of(x) <= _LARGEST_SCALAR_CARRY for x in self.body[-1].node.inputs)
        # A result with no lanes would be taken for a sum over the batch.
        return (
            all(lanes.issubset(side) for side in self.results)
            and any(lanes.issubset(side) for side in self.operands)
            and all(lanes.issubset(side) or lanes.isdisjoint(side) for side in self._sides)
            and all(
                task.allows(lanes)
                for task in self.body
                if isinstance(task, LoopTask) and not lanes.isdisjoint(task.lengths)
            )
        )


def inlined(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield the tasks, with each loop replaced by its start, its body and its end."""
    for task in tasks:
        yield from inlined(task.body) if isinstance(task, LoopTask) else [task]


def complex_nodes(graph: Graph) -> int:
    """Return about how many nodes on complex values run in one call of a graph and its loops."""
    count = 0
    for op, inputs, outputs, _ in graph.nodes:
        if isinstance(op, Recurrence):
            count += steps_of(op) * complex_nodes(op.body)
        else:
            count += any(x.dtype.is_complex for x in inputs + outputs)
    return count


def steps_of(loop: Recurrence) -> int:
    """Return a loop's number of steps, or a guess for a while loop."""
    return hint(loop.length) if isinstance(loop, Scan) else ASSUMED_STEPS
