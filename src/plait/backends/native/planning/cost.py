"""Rough running times on one core, in nanoseconds. Only their order matters."""

import math

from plait.backends.native.lowering.elementary import OPERATIONS
from plait.backends.native.planning.axes import Task
from plait.backends.native.target import Target
from plait.ir import Value

VIEWS = frozenset({"broadcast", "reshape", "slice", "diagonal"})
CONSTANTS = frozenset({"literal", "zero", "basis", "iota"})
FACTORISATIONS = frozenset({"slogdet", "det", "inverse", "solve", "triangular_solve", "cholesky"})

KERNEL_CALL = 4000.0
INSTRUCTION = 0.25
PRODUCT_INSTRUCTION = 0.18
ATEN_CALL = 2500.0
_ATEN_BYTE = 0.04
_CACHE_BYTES = 2**20
_MOST_WEIGHT_BYTES = 2**23  # beyond this, each block of examples would wait for the weights


def _bytes(value: Value) -> int:
    return value.type.size * value.dtype.itemsize


def _width(task: Task, target: Target) -> int:
    values = task.node.inputs + task.node.outputs
    return target.vector_bytes // max(4, *[value.dtype.itemsize for value in values])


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
    return OPERATIONS.get(name, 1)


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
        return 3 * ATEN_CALL + 10 * matrices + moving + vectors * 0.21
    if task.kind in FACTORISATIONS:
        order = task.node.inputs[0].shape[-1]
        return 6 * ATEN_CALL + task.volume * (200 / order**2 + 5 + order / 4)
    if task.kind in ("gather", "scatter", "scatter_add"):
        return 4 * ATEN_CALL + moving + 2 * task.volume
    return ATEN_CALL + moving + vectors * _instructions(task) * 2 * INSTRUCTION


def in_kernel(task: Task, batch: int, target: Target) -> float:
    """With `batch` examples along the lanes. A batch of 1 is a task that has no lanes."""
    width = _width(task, target)
    count = math.ceil(batch / width) * task.volume / batch * _instructions(task)
    if batch == 1:
        return count * 2 * INSTRUCTION
    if task.kind != "contract":
        return count * INSTRUCTION
    smallest = min(map(_bytes, task.node.inputs))
    return count * PRODUCT_INSTRUCTION * (2 if smallest > _MOST_WEIGHT_BYTES else 1)


def crossing(value: Value, batch: int, target: Target) -> float:
    """Moving a tensor into a kernel's lanes or out of them."""
    block_bytes = _bytes(value) / batch * target.vector_bytes / value.dtype.itemsize
    return 500 + _bytes(value) * _ATEN_BYTE * (1.5 if block_bytes < _CACHE_BYTES else 4)
