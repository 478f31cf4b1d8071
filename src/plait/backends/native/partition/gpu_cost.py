"""The GPU's cost model: rough running times, in nanoseconds.

Its figures come from the data sheet of an H100, and not from timings. A thread's instructions run
one after another, so a kernel takes at least as long as one example, however small the batch is.
"""

import math
from functools import partial

import torch

from plait.backends.native.partition.cost import (
    FACTORISATIONS,
    SERIAL,
    bytes_of,
    instructions,
    matrix_order,
)
from plait.backends.native.partition.loops import LoopTask, complex_nodes, inlined, steps_of
from plait.backends.native.partition.routine_costs import ROUTINE_OPS, routine_on_aten
from plait.backends.native.partition.tasks import Task, size_of
from plait.backends.native.scalarize.linalg import LARGEST_UNROLLED
from plait.backends.native.scalarize.spectra import Jacobi
from plait.ir import Graph, Value
from plait.ir.sizes import hint
from plait.ops.contraction import Contract
from plait.ops.convolution import Convolve
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.transforms.control.scan import Recurrence

ATEN_CALL = 6000.0
_LATENCY = 2.0  # of an instruction, in a thread that shares its core with few others
_FULL_BATCH = 50_000  # threads, from which on the GPU's throughput limits a kernel
_BYTE = 0.0004
_CUBLAS_PRODUCT = 0.00005
_SMALLEST_CUBLAS_TILE = 16_384  # products, to which each matrix of a stack is padded
_PRODUCT_INSTRUCTIONS = 2  # in a thread, with the loads of its factors
_SECTOR = 32  # bytes that are moved at once
_STAGE = 300  # for a uniform stage, which reads what the one before wrote to memory
_UNIFORM_THREADS = 128
# The elements of weights beyond which a product is wide, and of a sum over the batch beyond which
# it is a weight gradient. Both are left to cuBLAS.
_MOST_WEIGHTS, _LARGEST_SUMMED_PRODUCT = 4096, 256


def _moving(task: Task) -> float:
    values = task.node.inputs + task.node.outputs
    return _BYTE * sum(min(bytes_of(x), task.volume * x.dtype.itemsize) for x in values)


def _thread_time(count: float, batch: int) -> float:
    """Return the time for `batch` threads that each run `count` instructions."""
    return count * _LATENCY * max(1, batch / _FULL_BATCH)


def _count(task: Task) -> float:
    """Return the instructions for all examples. Those on doubles count twice."""
    if isinstance(task, LoopTask):
        return task.steps * sum(map(_count, inlined(task.body[1:-1])))
    each = _PRODUCT_INSTRUCTIONS if task.is_a(Contract) else instructions(task)
    return task.volume * each * (1 + any(y.dtype == torch.float64 for y in task.node.outputs))


def _is_for_cublas(task: Task, classes: frozenset[int]) -> bool:
    (result,), operands = task.node.outputs, zip(task.node.inputs, task.operands)
    if classes.isdisjoint(task.results[0]):
        return result.ndim > 1 and size_of(result) > _LARGEST_SUMMED_PRODUCT
    return any(classes.isdisjoint(axes) and size_of(x) > _MOST_WEIGHTS for x, axes in operands)


class GpuCosts:
    """The same estimates as those of `CpuCosts`, for a GPU."""

    kernel_call = 8000.0
    shortest_alone = 8192

    def on_aten(self, task: Task) -> float:
        if not task.rule or task.is_constant:
            return 0
        if isinstance(task, LoopTask):  # a step takes at least one launch
            steps = sum(min(self.on_aten(x), _moving(x) + ATEN_CALL / 8) for x in task.body[1:-1])
            return task.steps * (self.kernel_call + ATEN_CALL + steps)
        if task.is_view:
            return 0 if task.is_copy else ATEN_CALL / 4
        moving = _moving(task)
        if task.is_a(Contract):
            left, right = task.operands
            matrices = math.prod(
                task.lengths[a] for a in task.results[0] if a in left and a in right
            )
            products = max(task.volume, matrices * _SMALLEST_CUBLAS_TILE)
            return 2 * ATEN_CALL + moving + products * _CUBLAS_PRODUCT
        if task.is_a(Jacobi):  # it has a kernel of its own, and then waits for the device
            entries = math.prod(task.node.inputs[0].shape[-2:])
            work = _thread_time(entries * instructions(task), task.volume // entries)
            return 6 * ATEN_CALL + 2 * moving + work
        if task.is_a(*FACTORISATIONS, *ROUTINE_OPS):
            return 8 * ATEN_CALL + 8 * moving + 4 * _thread_time(instructions(task), task.volume)
        return ATEN_CALL * (2 if task.is_a(Gather, Scatter, ScatterAdd) else 1) + moving

    def unfusable(self, task: Task) -> float:
        if task.rule:
            return 0
        node = task.node
        time = ATEN_CALL + 2 * _BYTE * sum(map(bytes_of, node.inputs + node.outputs))
        time += routine_on_aten(node, ATEN_CALL)  # cuSOLVER takes small matrices one at a time too
        if isinstance(node.op, Recurrence):
            time += steps_of(node.op) * (self.kernel_call + ATEN_CALL)
        if node.op.subgraphs:
            time += 2 * ATEN_CALL * complex_nodes(Graph((), [node], ()))
        if isinstance(node.op, Contract | Convolve):
            time += ATEN_CALL + hint(node.op.flops(*node.input_types)) * _CUBLAS_PRODUCT
        return time

    def unvectorised(self, task: Task) -> float:
        return 0

    def in_kernel(self, task: Task, classes: frozenset[int], idle: bool = True) -> float:
        if not classes >= task.symbolic.keys():
            return math.inf
        if isinstance(task, LoopTask):
            if classes.isdisjoint(task.lengths):  # one thread runs all of it
                return task.time_in_kernel(lambda x: 2 * _thread_time(_count(x), 1))
            return task.time_in_kernel(partial(self.in_kernel, classes=classes))
        batch, count = math.prod(task.lengths.get(axis, 1) for axis in classes), _count(task)
        if batch == 1:
            if task.is_a(*FACTORISATIONS) and matrix_order(task) > LARGEST_UNROLLED:
                return math.inf  # the looped routines need lanes
            shared = 1 if task.is_a(*SERIAL) and not task.is_a(Contract) else _UNIFORM_THREADS
            threads = min(shared, max(map(size_of, task.node.outputs), default=1))
            return count and _STAGE * (task.volume > 1) + 2 * _thread_time(count / threads, 1)
        if task.is_a(Contract) and _is_for_cublas(task, classes):
            return math.inf
        return _thread_time(count / batch, batch)

    def kernel_work(
        self, tasks: list[Task], classes: frozenset[int], batch: int, each: float, once: float
    ) -> float:
        launches = bool(each and once) + any(
            classes.isdisjoint(x) for y in tasks for x in y.results
        )
        return (
            _thread_time(each, batch) + 2 * _thread_time(once, 1) + launches * self.kernel_call / 2
        )

    def transfer(self, value: Value, dims: tuple[int, ...]) -> float:
        """A warp moves neighbouring examples together, so the elements of a long row cost more."""
        row = hint(math.prod(value.shape[dims[-1] + 1 :])) * value.dtype.itemsize if dims else 0
        return 500 + bytes_of(value) * _BYTE * (2 if row > _SECTOR else 1)
