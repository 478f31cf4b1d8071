"""The CPU's cost model: rough running times on one core, in nanoseconds. They are only compared."""

import math
from functools import partial

import torch

from plait.backends.native.partition.loops import LoopTask, complex_nodes
from plait.backends.native.partition.routine_costs import (
    ROUTINE_OPS,
    routine_instructions,
    routine_on_aten,
)
from plait.backends.native.partition.tasks import Task, is_row_scatter, size_of
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.backends.native.scalarize.linalg import LARGEST_UNROLLED
from plait.backends.native.scalarize.rules import scattered_positions
from plait.backends.native.scalarize.spectra import Jacobi
from plait.backends.native.target import Target
from plait.ir import Graph, Value
from plait.ir.sizes import hint
from plait.ops.base import Primitive
from plait.ops.cofactors import Cofactors
from plait.ops.contraction import Contract
from plait.ops.convolution import Convolve
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.layout import Sum
from plait.ops.linalg import MatrixOp
from plait.ops.pointwise import Power, where
from plait.ops.reductions import Cumsum
from plait.ops.slicing import Concat, Pad

FACTORISATIONS = (MatrixOp, Cofactors)
# In a kernel with no batch, the loops of these are not vectorised.
SERIAL = (*FACTORISATIONS, *ROUTINE_OPS, Gather, ScatterAdd, Cumsum, Sum, Contract, Power)

INSTRUCTION = 0.25
PRODUCT_INSTRUCTION = 0.18
ATEN_CALL = 2500.0
_ATEN_BYTE = 0.04
_ATEN_PRODUCT = 0.21
_UNFUSABLE_BYTE = 0.25  # operators with no kernel often run scalar code, or copy their operands
_SPILLED_BYTE = 0.3
_CACHE_BYTES = 2**20
_LARGEST_SCALAR_TASK = 2**15  # a kernel with no lanes has one thread, and ATen uses all from here
_MOST_THREADS = 4  # that ATen is assumed to gain from
_STRIDED_ELEMENT = 0.7  # for ATen's loops that are not vectorised
_MOST_CACHED_SCRATCH = 2**22
_MOST_WEIGHT_BYTES = 2**23  # larger weights would come from memory for each block of examples


def bytes_of(value: Value) -> int:
    return size_of(value) * value.dtype.itemsize


def matrix_order(task: Task) -> int:
    """Return the order of a factorisation's matrices."""
    return task.node.inputs[0].shape[-1]


def blocks(batch: int, width: int) -> float:
    """Return the number of blocks of `width` examples.

    It is rounded up only for small batches, so that nearby large ones get the same kernels.
    """
    return math.ceil(batch / width) if batch < 4 * width else batch / width


def calls_libm(op: Primitive) -> bool:
    """Return whether a kernel computes the op by a call for each lane."""
    return op.name == "pow" or (isinstance(op, Power) and op.exponent % 0.5 != 0)


def instructions(task: Task) -> float:
    """Return the instructions for each point of the task's iteration space."""
    op = task.node.op
    if task.is_view or task.is_constant:
        return 0
    if task.is_a(*FACTORISATIONS):
        return 3 * matrix_order(task)
    if isinstance(op, Jacobi):
        return op.instructions(*task.node.input_types)
    if calls_libm(op):
        return 300
    if task.is_a(*ROUTINE_OPS):
        return routine_instructions(task.node)
    if task.is_a(Scatter):
        return 2 * hint(scattered_positions(task.node))
    return INSTRUCTION_COUNTS.get(op.name, 1)


def spilling(scratch_bytes: int) -> float:
    """Return the stall for scratch memory that misses the cache, in instructions per block."""
    return max(0, scratch_bytes - _MOST_CACHED_SCRATCH) * _SPILLED_BYTE / PRODUCT_INSTRUCTION


class CpuCosts:
    """The times of tasks on ATen and in kernels, for a CPU's vector width."""

    kernel_call = 4000.0
    shortest_alone = 64  # a shorter axis is also tried as the lanes together with the next one

    def __init__(self, target: Target) -> None:
        self.target = target

    def _width(self, task: Task) -> int:
        """Return the number of lanes in a vector of the task's widest dtype."""
        values = task.node.inputs + task.node.outputs
        return self.target.vector_bytes // max(4, *[value.dtype.itemsize for value in values])

    def on_aten(self, task: Task) -> float:
        """Return the time on ATen of a task that a kernel could compute, and 0 for any other."""
        if not task.rule or task.is_constant:
            return 0
        if isinstance(task, LoopTask):
            return task.time_by_steps(self._least_time, ATEN_CALL)
        if task.is_view:
            return 0 if task.is_copy else ATEN_CALL / 2
        values = task.node.inputs + task.node.outputs
        moving = _ATEN_BYTE * sum(min(bytes_of(x), task.volume * x.dtype.itemsize) for x in values)
        vectors = task.volume / self._width(task)
        if task.is_a(*ROUTINE_OPS):
            return routine_on_aten(task.node, ATEN_CALL)
        if task.is_a(Contract):
            left, right = task.operands
            stack = [axis for axis in task.results[0] if axis in left and axis in right]
            matrices = math.prod(task.lengths[axis] for axis in stack)
            return 3 * ATEN_CALL + 10 * matrices + moving + vectors * _ATEN_PRODUCT
        if task.is_a(Jacobi):  # it has a kernel of its own, of at least one block
            vectors = max(vectors, math.prod(task.node.inputs[0].shape[-2:]))
            return 6 * ATEN_CALL + 2 * moving + vectors * instructions(task) * INSTRUCTION
        if task.is_a(*FACTORISATIONS):
            order = matrix_order(task)
            return 6 * ATEN_CALL + task.volume * (200 / order**2 + 5 + order / 4)
        if is_row_scatter(task.node):  # it has a kernel of its own
            return moving + 2 * size_of(task.node.inputs[1])
        if task.is_a(Gather, Scatter, ScatterAdd):
            return 4 * ATEN_CALL + moving + 2 * task.volume
        return ATEN_CALL + moving + vectors * instructions(task) * 2 * INSTRUCTION

    def _least_time(self, task: Task) -> float:
        """Return the task's time on ATen, or in a kernel with the best lanes if that is less."""
        choices = [frozenset(), *[frozenset([axis]) for axis in task.lengths]]
        times = [self.in_kernel(task, lanes) for lanes in choices if task.allows(lanes)]
        return min([self.on_aten(task), *times])

    def unfusable(self, task: Task) -> float:
        """Return the time on ATen of a task that no kernel can compute, and 0 for any other."""
        if task.rule:
            return 0
        node = task.node
        if isinstance(node.op, Primitive) and node.op.is_view:
            return ATEN_CALL / 2
        time = ATEN_CALL + _UNFUSABLE_BYTE * sum(map(bytes_of, node.inputs + node.outputs))
        time += routine_on_aten(node, ATEN_CALL)
        if (
            node.op.subgraphs
        ):  # a loop's ops on complex values have no kernels until it is legalized
            time += 2 * ATEN_CALL * complex_nodes(Graph((), [node], ()))
        if isinstance(node.op, Contract | Convolve):
            # A product with no rule is of complex numbers or halves, and does about two at a time.
            width = 2 if isinstance(node.op, Contract) else self._width(task)
            time += hint(node.op.flops(*node.input_types)) / 2 / width * _ATEN_PRODUCT
        return time

    def unvectorised(self, task: Task) -> float:
        """Return the time that `on_aten` misses for the slow ops that legalization brings."""
        is_slow = task.is_a(Pad, Concat) or task.node.op is where
        return _STRIDED_ELEMENT * task.volume * is_slow

    def idle_factor(self, task: Task, batch: int) -> float:
        """Return how many more threads ATen would use for the task than a kernel has blocks for."""
        grains = task.volume // (_LARGEST_SCALAR_TASK * (8 if task.is_a(Contract) else 1))
        if grains < 1:
            return 1
        threads = min(torch.get_num_threads(), _MOST_THREADS, grains + 1)
        return max(1, threads / math.ceil(batch / self._width(task)))

    def in_kernel(self, task: Task, classes: frozenset[int], idle: bool = True) -> float:
        """Return the task's time in a kernel with the axis `classes` along the lanes.

        A task that has none of the classes is uniform, and runs once for each call. With `idle`,
        the time grows by the `idle_factor`.
        """
        if not classes >= task.symbolic.keys():
            return math.inf
        if isinstance(task, LoopTask):
            return task.time_in_kernel(partial(self.in_kernel, classes=classes, idle=idle))
        batch = math.prod(task.lengths.get(axis, 1) for axis in classes)
        width = self._width(task)
        count = blocks(batch, width) * task.volume / batch * instructions(task)
        if batch == 1 and task.is_a(*FACTORISATIONS) and matrix_order(task) > LARGEST_UNROLLED:
            return math.inf  # the looped routines need lanes
        if not classes and count and task.volume > _LARGEST_SCALAR_TASK:
            return math.inf
        if batch == 1:  # uniform code, whose long loops are vectorised
            fills_lanes = max(task.lengths.values(), default=0) >= 32 and not task.is_a(*SERIAL)
            return count * INSTRUCTION * (0.5 if fills_lanes else 2)
        count *= self.idle_factor(task, batch) if idle else 1
        largest = max(map(size_of, task.node.inputs + task.node.outputs))
        if largest / batch * self.target.vector_bytes > _CACHE_BYTES / 2:
            count *= 1.1 if task.is_a(Contract) else 2
        if not task.is_a(Contract):
            return count * INSTRUCTION
        operands = zip(task.node.inputs, task.operands)
        uniform_bytes = sum(bytes_of(x) for x, axes in operands if classes.isdisjoint(axes))
        if uniform_bytes > _MOST_WEIGHT_BYTES:
            return math.inf
        # BLAS tiles large weights for the cache. A kernel streams them, which costs more if few
        # rows share each pass.
        sides = zip(task.node.inputs + task.node.outputs, task.operands + task.results)
        weights = [
            x for x, axes in sides if classes.isdisjoint(axes) and bytes_of(x) > _CACHE_BYTES
        ]
        is_streamed = any(task.volume < 4 * batch * size_of(x) for x in weights)
        return count * PRODUCT_INSTRUCTION * (1.15 if is_streamed else 1)

    def kernel_work(
        self, tasks: list[Task], classes: frozenset[int], batch: int, each: float, once: float
    ) -> float:
        """Return a kernel's time, given its instructions for `each` example and `once` a call."""
        width = self.target.vector_bytes // 4
        work = (each * blocks(batch, width) * width + once) * PRODUCT_INSTRUCTION
        if classes:
            times = [(x, self.in_kernel(x, classes, False)) for x in tasks]
            idle = sum(time * self.idle_factor(x, batch) for x, time in times)
            work *= max(1, idle / (sum(time for _, time in times) + 1))
        return work

    def transfer(self, value: Value, dims: tuple[int, ...]) -> float:
        """Return the time to move a tensor into a kernel or out of it. Its `dims` are the lanes."""
        time = bytes_of(value) * _ATEN_BYTE
        if not dims:
            return 300 + time
        others = size_of(value) / max(1, math.prod(hint(value.shape[dim]) for dim in dims))
        planes = hint(math.prod(value.shape[: dims[0]]))
        is_scattered = planes > 16 and others < 4 * planes and bytes_of(value) > _CACHE_BYTES
        is_cached = others * self.target.vector_bytes < _CACHE_BYTES / 4
        return 500 + time * (1.2 if is_cached and not is_scattered else 4)
