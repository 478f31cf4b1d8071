"""Rough running times on one core, in nanoseconds. Only their order matters."""

import math

from plait.backends.native.partition import signatures
from plait.backends.native.partition.axes import Task
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.backends.native.scalarize.linalg import LARGEST_UNROLLED
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ops.base import Primitive
from plait.ops.contraction import Contract
from plait.ops.convolution import Convolve, Role

VIEWS = frozenset({"broadcast", "reshape", "slice", "diagonal"})
CONSTANTS = frozenset({"literal", "zero", "basis", "iota", "table"})
FACTORISATIONS = frozenset(signatures.FACTORISATIONS.values())
_SERIAL = FACTORISATIONS | {"gather", "scatter_add", "cumsum", "sum", "contract", "power"}

KERNEL_CALL = 4000.0
INSTRUCTION = 0.25
PRODUCT_INSTRUCTION = 0.18
ATEN_CALL = 2500.0
_ATEN_BYTE = 0.04
_ATEN_PRODUCT = 0.21
_UNFUSABLE_BYTE = 0.25  # such operators run scalar code, or copy to a layout of their own
_SPILLED_BYTE = 0.3
_CACHE_BYTES = 2**20
_LARGEST_SCALAR_TASK = 2**15  # scalar code has one thread, and beyond this ATen has them all
_MOST_CACHED_SCRATCH = 2**22
_MOST_WEIGHT_BYTES = 2**23  # beyond this, each block of examples would wait for the weights


def _bytes(value: Value) -> int:
    return value.type.size * value.dtype.itemsize


def _width(task: Task, target: Target) -> int:
    values = task.node.inputs + task.node.outputs
    return target.vector_bytes // max(4, *[value.dtype.itemsize for value in values])


def blocks(batch: int, width: int) -> float:
    """A few spare lanes are not counted, or nearby batch sizes would get different kernels."""
    return math.ceil(batch / width) if batch < 4 * width else batch / width


def _instructions(task: Task) -> float:
    """For each position that the task visits."""
    if task.kind in VIEWS or task.kind in CONSTANTS:
        return 0
    if task.kind in FACTORISATIONS:
        return 3 * task.node.inputs[0].shape[-1]
    name = task.attributes[0] if task.kind == "pointwise" else task.kind
    if name == "pow" or (name == "power" and task.attributes[0] % 0.5):
        return 300
    if name == "scatter":
        return 2 * math.prod(task.node.inputs[-1].shape[task.attributes[0] :])
    return INSTRUCTION_COUNTS.get(name, 1)


def on_aten(task: Task, target: Target) -> float:
    if not task.kind or task.kind in CONSTANTS:
        return 0
    if task.kind in VIEWS:
        return 0 if task.is_copy else ATEN_CALL / 2
    values = task.node.inputs + task.node.outputs
    moving = _ATEN_BYTE * sum(min(_bytes(x), task.volume * x.dtype.itemsize) for x in values)
    vectors = task.volume / _width(task, target)
    if task.kind == "contract":
        left, right = task.operands
        shared = [axis for axis in task.results[0] if axis in left and axis in right]
        matrices = math.prod(task.lengths[axis] for axis in shared)
        return 3 * ATEN_CALL + 10 * matrices + moving + vectors * _ATEN_PRODUCT
    if task.kind in FACTORISATIONS:
        order = task.node.inputs[0].shape[-1]
        return 6 * ATEN_CALL + task.volume * (200 / order**2 + 5 + order / 4)
    if task.kind in ("gather", "scatter", "scatter_add"):
        return 4 * ATEN_CALL + moving + 2 * task.volume
    return ATEN_CALL + moving + vectors * _instructions(task) * 2 * INSTRUCTION


def unfusable(task: Task, target: Target) -> float:
    """The time of a task that has no native form, or 0."""
    if task.kind:
        return 0
    op, values = task.node.op, task.node.inputs + task.node.outputs
    if isinstance(op, Primitive) and op.is_view:
        return ATEN_CALL / 2
    time = ATEN_CALL + _UNFUSABLE_BYTE * sum(map(_bytes, values))
    if isinstance(op, Contract):  # of complex numbers, or of halves
        time += math.prod(op.lengths(*[x.shape for x in values[:2]]).values()) * _ATEN_PRODUCT / 2
    if isinstance(op, Convolve):
        tensors = dict(zip([*op.operands, op.result], values))
        terms = tensors[Role.RESPONSE].type.size * math.prod(tensors[Role.KERNEL].shape[1:])
        time += terms / _width(task, target) * _ATEN_PRODUCT
    return time


def spilling(scratch_bytes: int) -> float:
    """For each block of examples, as a count of instructions, the waiting for uncached scratch."""
    return max(0, scratch_bytes - _MOST_CACHED_SCRATCH) * _SPILLED_BYTE / PRODUCT_INSTRUCTION


def in_kernel(task: Task, classes: frozenset[int], target: Target) -> float:
    """With the axis `classes` along the lanes. A task that has none of them is scalar code."""
    batch = math.prod(task.lengths.get(axis, 1) for axis in classes)
    width = _width(task, target)
    count = blocks(batch, width) * task.volume / batch * _instructions(task)
    if (
        batch == 1
        and task.kind in FACTORISATIONS
        and task.node.inputs[0].shape[-1] > LARGEST_UNROLLED
    ):
        return math.inf  # the looped routines need lanes
    if not classes and count and task.volume > _LARGEST_SCALAR_TASK:
        return math.inf
    if batch == 1:  # its lanes can lie along a loop
        fills_lanes = max(task.lengths.values(), default=0) >= 32 and task.kind not in _SERIAL
        return count * INSTRUCTION * (0.5 if fills_lanes else 2)
    largest = max(x.type.size for x in task.node.inputs + task.node.outputs)
    if largest / batch * target.vector_bytes > _CACHE_BYTES / 2:
        count *= 1.1 if task.kind == "contract" else 2
    if task.kind != "contract":
        return count * INSTRUCTION
    operands = zip(task.node.inputs, task.operands)
    shared = sum(_bytes(x) for x, axes in operands if classes.isdisjoint(axes))
    if shared > _MOST_WEIGHT_BYTES:
        return math.inf
    # BLAS blocks the weights for the cache. A kernel streams them, for as few as one row.
    sides = zip(task.node.inputs + task.node.outputs, task.operands + task.results)
    weights = [x for x, axes in sides if classes.isdisjoint(axes) and _bytes(x) > _CACHE_BYTES]
    is_streamed = any(task.volume < 4 * batch * x.type.size for x in weights)
    return count * PRODUCT_INSTRUCTION * (1.15 if is_streamed else 1)


def crossing(value: Value, dims: tuple[int, ...], target: Target) -> float:
    """Moving a tensor, whose `dims` are the lanes, into a kernel or out of it."""
    time = _bytes(value) * _ATEN_BYTE
    if not dims:
        return 300 + time
    others = value.type.size / math.prod(value.shape[dim] for dim in dims)
    planes = math.prod(value.shape[: dims[0]])
    is_scattered = planes > 16 and others < 4 * planes and _bytes(value) > _CACHE_BYTES
    is_cached = others * target.vector_bytes < _CACHE_BYTES / 4
    return 500 + time * (1.2 if is_cached and not is_scattered else 4)
