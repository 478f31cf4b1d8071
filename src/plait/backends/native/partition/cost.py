"""The cost model: rough running times on one core, in nanoseconds. They are only compared."""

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

_FACTORISATIONS = (MatrixOp, Cofactors)
# In a kernel with no batch, the loops of these are not vectorised.
_SERIAL = (*_FACTORISATIONS, *ROUTINE_OPS, Gather, ScatterAdd, Cumsum, Sum, Contract, Power)

KERNEL_CALL = 4000.0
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


def _bytes(value: Value) -> int:
    return size_of(value) * value.dtype.itemsize


def _order(task: Task) -> int:
    """Return the order of a factorisation's matrices."""
    return task.node.inputs[0].shape[-1]


def _width(task: Task, target: Target) -> int:
    """Return the number of lanes in a vector of the task's widest dtype."""
    values = task.node.inputs + task.node.outputs
    return target.vector_bytes // max(4, *[value.dtype.itemsize for value in values])


def blocks(batch: int, width: int) -> float:
    """Return the number of blocks of `width` examples.

    It is rounded up only for small batches, so that nearby large ones get the same kernels.
    """
    return math.ceil(batch / width) if batch < 4 * width else batch / width


def calls_libm(op: Primitive) -> bool:
    """Return whether a kernel computes the op by a call for each lane."""
    return op.name == "pow" or (isinstance(op, Power) and op.exponent % 0.5 != 0)


def _instructions(task: Task) -> float:
    """Return the instructions for each point of the task's iteration space."""
    op = task.node.op
    if task.is_view or task.is_constant:
        return 0
    if task.is_a(*_FACTORISATIONS):
        return 3 * _order(task)
    if isinstance(op, Jacobi):
        return op.instructions(*task.node.input_types)
    if calls_libm(op):
        return 300
    if task.is_a(*ROUTINE_OPS):
        return routine_instructions(task.node)
    if task.is_a(Scatter):
        return 2 * hint(scattered_positions(task.node))
    return INSTRUCTION_COUNTS.get(op.name, 1)


def on_aten(task: Task, target: Target) -> float:
    """Return the time on ATen of a task that a kernel could compute, and 0 for any other."""
    if not task.rule or task.is_constant:
        return 0
    if isinstance(task, LoopTask):
        return task.time_by_steps(partial(_least_time, target=target), ATEN_CALL)
    if task.is_view:
        return 0 if task.is_copy else ATEN_CALL / 2
    values = task.node.inputs + task.node.outputs
    moving = _ATEN_BYTE * sum(min(_bytes(x), task.volume * x.dtype.itemsize) for x in values)
    vectors = task.volume / _width(task, target)
    if task.is_a(*ROUTINE_OPS):
        return routine_on_aten(task.node, ATEN_CALL)
    if task.is_a(Contract):
        left, right = task.operands
        stack = [axis for axis in task.results[0] if axis in left and axis in right]
        matrices = math.prod(task.lengths[axis] for axis in stack)
        return 3 * ATEN_CALL + 10 * matrices + moving + vectors * _ATEN_PRODUCT
    if task.is_a(Jacobi):  # it has a kernel of its own, of at least one block
        vectors = max(vectors, math.prod(task.node.inputs[0].shape[-2:]))
        return 6 * ATEN_CALL + 2 * moving + vectors * _instructions(task) * INSTRUCTION
    if task.is_a(*_FACTORISATIONS):
        order = _order(task)
        return 6 * ATEN_CALL + task.volume * (200 / order**2 + 5 + order / 4)
    if is_row_scatter(task.node):  # it has a kernel of its own
        return moving + 2 * size_of(task.node.inputs[1])
    if task.is_a(Gather, Scatter, ScatterAdd):
        return 4 * ATEN_CALL + moving + 2 * task.volume
    return ATEN_CALL + moving + vectors * _instructions(task) * 2 * INSTRUCTION


def _least_time(task: Task, target: Target) -> float:
    """Return the task's time on ATen, or in a kernel with the best lanes if that is less."""
    choices = [frozenset(), *[frozenset([axis]) for axis in task.lengths]]
    times = [in_kernel(task, lanes, target) for lanes in choices if task.allows(lanes)]
    return min([on_aten(task, target), *times])


def unfusable(task: Task, target: Target) -> float:
    """Return the time on ATen of a task that no kernel can compute, and 0 for any other."""
    if task.rule:
        return 0
    node = task.node
    if isinstance(node.op, Primitive) and node.op.is_view:
        return ATEN_CALL / 2
    time = ATEN_CALL + _UNFUSABLE_BYTE * sum(map(_bytes, node.inputs + node.outputs))
    time += routine_on_aten(node, ATEN_CALL)
    if node.op.subgraphs:  # a loop's ops on complex values have no kernels until it is legalized
        time += 2 * ATEN_CALL * complex_nodes(Graph((), [node], ()))
    if isinstance(node.op, Contract | Convolve):
        # A product with no rule is of complex numbers or halves, and does about two at a time.
        width = 2 if isinstance(node.op, Contract) else _width(task, target)
        time += hint(node.op.flops(*node.input_types)) / 2 / width * _ATEN_PRODUCT
    return time


def unvectorised(task: Task) -> float:
    """Return the time that `on_aten` misses for ops that legalization brings, and that are slow."""
    is_slow = task.is_a(Pad, Concat) or task.node.op is where
    return _STRIDED_ELEMENT * task.volume * is_slow


def spilling(scratch_bytes: int) -> float:
    """Return the stall for scratch memory that misses the cache, in instructions per block."""
    return max(0, scratch_bytes - _MOST_CACHED_SCRATCH) * _SPILLED_BYTE / PRODUCT_INSTRUCTION


def idle_factor(task: Task, batch: int, target: Target) -> float:
    """Return how many more threads ATen would use for the task than a kernel has blocks for."""
    grains = task.volume // (_LARGEST_SCALAR_TASK * (8 if task.is_a(Contract) else 1))
    if grains < 1:
        return 1
    threads = min(torch.get_num_threads(), _MOST_THREADS, grains + 1)
    return max(1, threads / math.ceil(batch / _width(task, target)))


def in_kernel(task: Task, classes: frozenset[int], target: Target, idle: bool = True) -> float:
    """Return the task's time in a kernel with the axis `classes` along the lanes.

    A task that has none of the classes is uniform, and runs once for each call. With `idle`, the
    time grows by the `idle_factor`.
    """
    if not classes >= task.symbolic.keys():
        return math.inf
    if isinstance(task, LoopTask):
        return task.time_in_kernel(partial(in_kernel, classes=classes, target=target, idle=idle))
    batch = math.prod(task.lengths.get(axis, 1) for axis in classes)
    width = _width(task, target)
    count = blocks(batch, width) * task.volume / batch * _instructions(task)
    if batch == 1 and task.is_a(*_FACTORISATIONS) and _order(task) > LARGEST_UNROLLED:
        return math.inf  # the looped routines need lanes
    if not classes and count and task.volume > _LARGEST_SCALAR_TASK:
        return math.inf
    if batch == 1:  # uniform code, whose long loops are vectorised
        fills_lanes = max(task.lengths.values(), default=0) >= 32 and not task.is_a(*_SERIAL)
        return count * INSTRUCTION * (0.5 if fills_lanes else 2)
    count *= idle_factor(task, batch, target) if idle else 1
    largest = max(map(size_of, task.node.inputs + task.node.outputs))
    if largest / batch * target.vector_bytes > _CACHE_BYTES / 2:
        count *= 1.1 if task.is_a(Contract) else 2
    if not task.is_a(Contract):
        return count * INSTRUCTION
    operands = zip(task.node.inputs, task.operands)
    uniform_bytes = sum(_bytes(x) for x, axes in operands if classes.isdisjoint(axes))
    if uniform_bytes > _MOST_WEIGHT_BYTES:
        return math.inf
    # BLAS tiles large weights for the cache. A kernel streams them, which costs more if few rows
    # share each pass.
    sides = zip(task.node.inputs + task.node.outputs, task.operands + task.results)
    weights = [x for x, axes in sides if classes.isdisjoint(axes) and _bytes(x) > _CACHE_BYTES]
    is_streamed = any(task.volume < 4 * batch * size_of(x) for x in weights)
    return count * PRODUCT_INSTRUCTION * (1.15 if is_streamed else 1)


def transfer(value: Value, dims: tuple[int, ...], target: Target) -> float:
    """Return the time to move a tensor into a kernel or out of it. Its `dims` are the lanes."""
    time = _bytes(value) * _ATEN_BYTE
    if not dims:
        return 300 + time
    others = size_of(value) / max(1, math.prod(hint(value.shape[dim]) for dim in dims))
    planes = hint(math.prod(value.shape[: dims[0]]))
    is_scattered = planes > 16 and others < 4 * planes and _bytes(value) > _CACHE_BYTES
    is_cached = others * target.vector_bytes < _CACHE_BYTES / 4
    return 500 + time * (1.2 if is_cached and not is_scattered else 4)
