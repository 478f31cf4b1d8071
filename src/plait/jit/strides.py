"""Compiled code for tensors that are transposed or expanded, without copying them.

Back ends read and write contiguous memory. So the graph takes and gives each tensor with its axes
in the order of its strides, and does the permuting itself, where a kernel gets it for nothing.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.ir import Graph, Value, build_graph, inline
from plait.ir.memo import memoised
from plait.ops.layout import broadcast_in_dim, permute
from plait.tracing.core.tracer import Layout
from plait.tracing.execute.program import Program

# The axes that take up memory, from the outermost. None for a tensor that is left as it is.
Order = tuple[int, ...] | None


def _order(layout: Layout | None, may_repeat: bool) -> Order:
    if layout is None or layout.type.size < 2:
        return None
    shape, strides = layout.type.shape, layout.strides
    axes = [d for d, n in enumerate(shape) if n == 1 or strides[d] or not may_repeat]
    long = sorted((d for d in axes if shape[d] > 1), key=lambda d: -strides[d])
    dense = Layout.contiguous(layout.type.with_shape(shape[d] for d in long)).strides
    if tuple(strides[d] for d in long) != dense:
        return None
    rest = iter(long)
    order = tuple(next(rest) if shape[d] > 1 else d for d in axes)
    return None if order == tuple(range(len(shape))) else order


@dataclass(frozen=True)
class MemoryOrderProgram:
    """Stands for a program, on real tensors with given strides, outside forward-mode autograd."""

    program: Program
    operands: dict[int, tuple[int, ...]]
    results: dict[int, list[int]]  # the permutation that restores each

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        given = list(tensors)
        for i, order in self.operands.items():
            x = given[i]
            if len(order) == x.ndim:
                given[i] = x.permute(order)
            else:
                given[i] = x.as_strided([x.shape[d] for d in order], [x.stride(d) for d in order])
        results = list(self.program(*given))
        for i, restoring in self.results.items():
            y = results[i].permute(restoring)
            results[i] = y if y.requires_grad else y.detach()  # a view forbids some writes
        return results


def in_memory_order(
    program: Program,
    operands: Sequence[Tensor],
    results: Sequence[Layout | None],
    skipped: Container[int],
) -> MemoryOrderProgram | None:
    """None if there is nothing to gain. The `skipped` operands may come with other strides."""
    # A gradient has an entry for each repeat, so a tensor that needs one must keep its shape.
    ins = [
        None if i in skipped or x.is_contiguous() else _order(Layout.of(x), not x.requires_grad)
        for i, x in enumerate(operands)
    ]
    outs = [_order(layout, may_repeat=False) for layout in results]
    if all(order is None for order in (*ins, *outs)):
        return None
    graph = _reordered(
        program.graph,
        (*[None] * len(program.floats), *ins),
        (*outs, *[None] * (len(program.graph.outputs) - len(outs))),
    )
    return MemoryOrderProgram(
        Program(graph, program.floats, program.backend),
        {i: order for i, order in enumerate(ins) if order is not None},
        {i: [*map(order.index, range(len(order)))] for i, order in enumerate(outs) if order},
    )


@memoised
def _reordered(graph: Graph, ins: tuple[Order, ...], outs: tuple[Order, ...]) -> Graph:
    def apply(*inputs: Value) -> list[Value]:
        logical = [
            x if order is None else broadcast_in_dim(x, type.shape, order)
            for x, type, order in zip(inputs, graph.input_types, ins, strict=True)
        ]
        outputs = inline(graph, logical)
        return [y if order is None else permute(y, order) for y, order in zip(outputs, outs)]

    types = [
        type if order is None else type.with_shape(type.shape[d] for d in order)
        for type, order in zip(graph.input_types, ins)
    ]
    return build_graph(apply, types)
