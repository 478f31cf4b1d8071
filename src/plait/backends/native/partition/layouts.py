"""Keeping in lane order the values that only pass from one kernel to others with the same lanes.

Such a value needs no transposes. It has the size of the tensor that it stands for, and each
kernel's graph converts it, so that any of the kernels can still bail out to ATen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait.backends.native.kernel_ir import (
    BLOCKED_MULTIPLE,
    BOOL,
    BYTES,
    LANES,
    KernelIR,
    ValueRef,
)
from plait.backends.native.target import Target
from plait.ir import Graph, Node, Type, Value
from plait.ir.sizes import hint
from plait.ops.base import Primitive

_ROW_BYTES = range(16, 2049)  # longer rows may be outer products, which are best written as rows
_LEAST_BATCH = 1024  # fewer examples would not pay for generating the kernels again


@dataclass(frozen=True)
class Relayout(Primitive):
    """Transpose each block of `width` rows of `columns` elements, or with `undo` restore them.

    The rows after the last multiple of `BLOCKED_MULTIPLE` stay as they are.
    """

    width: int
    columns: int
    undo: bool

    def infer(self, x: Type) -> Type:
        return x

    def run(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1)
        end = len(flat) - len(flat) % (BLOCKED_MULTIPLE * self.columns)
        block = (self.columns, self.width) if self.undo else (self.width, self.columns)
        result = flat.clone()
        result[:end] = flat[:end].view(end // (self.width * self.columns), *block).mT.reshape(-1)
        return result.view(x.shape)


def with_blocked_values(
    parts: Sequence[Any], results: Sequence[Value], target: Target
) -> list[Any]:
    """Return the parts of a plan, with blocks in place of rows wherever only kernels see them."""
    layouts: dict[Value, set[int | None]] = {y: {None} for y in results}
    made: dict[Value, int] = {}
    for part in parts:
        for value, columns in _row_lengths(part):
            layouts.setdefault(value, set()).add(columns)
        for node in part.graph.nodes:  # a part may compute again what it also loads
            for y in set(node.outputs).intersection(part.graph.inputs):
                layouts[y].add(None)
        made.update({y: made.get(y, 0) + 1 for y in part.graph.outputs})
    blocked = {
        y: Value(y.type) for y in made if made[y] == len(layouts[y]) == 1 and None not in layouts[y]
    }
    return [_converted(part, blocked, target) for part in parts]


def _refs(part: Any) -> list[tuple[Value, ValueRef]]:
    graph, kernel_ir = part.graph, part.kernel_ir
    return [*zip(graph.inputs, kernel_ir.inputs), *zip(graph.outputs, kernel_ir.outputs)]


def _row_lengths(part: Any) -> list[tuple[Value, int | None]]:
    """Return the part's inputs and outputs, each with its row length if it suits blocks."""
    kernel_ir = getattr(part, "kernel_ir", None)
    if not isinstance(kernel_ir, KernelIR) or hint(part.batch) < _LEAST_BATCH:
        return [(x, None) for x in (*part.graph.inputs, *part.graph.outputs)]

    def columns(ref: ValueRef) -> int | None:
        is_first = bool(ref.axes) and kernel_ir.lengths[ref.axes[0]] == LANES
        before, after = kernel_ir.around_lanes(ref)
        suits = is_first and before == 1 and after * BYTES[ref.dtype] in _ROW_BYTES
        return after if suits and ref.dtype != BOOL else None

    return [(x, columns(ref)) for x, ref in _refs(part)]


def _converted(part: Any, blocked: dict[Value, Value], target: Target) -> Any:
    """Return the kernel with the `blocked` value in place of each input and output that has one."""
    graph = part.graph
    if blocked.keys().isdisjoint((*graph.inputs, *graph.outputs)):
        return part
    refs = {x: ref for x, ref in _refs(part) if x in blocked}

    def relayout(x: Value, undo: bool) -> Node:
        width = target.vector_bytes // x.dtype.itemsize
        op = Relayout(width, part.kernel_ir.around_lanes(refs[x])[1], undo)
        source, result = (blocked[x], x) if undo else (x, blocked[x])
        return Node(op, (source,), (result,), None)

    nodes = [
        *[relayout(x, undo=True) for x in dict.fromkeys(graph.inputs) if x in refs],
        *graph.nodes,
        *[relayout(y, undo=False) for y in graph.outputs if y in refs],
    ]
    inputs, outputs = ([blocked.get(x, x) for x in side] for side in (graph.inputs, graph.outputs))
    numbers = tuple(ref.value for x, ref in _refs(part) if x in blocked)
    kernel_ir = part.kernel_ir._replace(blocked=numbers)
    return part._replace(graph=Graph(inputs, nodes, outputs), kernel_ir=kernel_ir)
