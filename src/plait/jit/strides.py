"""Running compiled code on transposed or expanded tensors without copying them.

Back ends read and write contiguous memory. So the graph is rewritten to take and return each tensor
with its axes sorted by stride, which makes it contiguous. The permutation moves into the graph,
where a kernel folds it into its indexing.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.ir import Graph, Value, build_graph, inline
from plait.ir.memo import memoised
from plait.ir.sizes import hint
from plait.ir.substitution import map_numbers
from plait.ops.layout import broadcast_in_dim, permute
from plait.tracing.core.tracer import Layout
from plait.tracing.execute.program import Program

# A tensor's axes from the largest stride to the smallest, without those that are expanded. None for
# a tensor that is left as it is.
Order = tuple[int, ...] | None


def _order(layout: Layout | None, may_repeat: bool) -> Order:
    """Return the order that makes `layout` contiguous, or None if it is so already or cannot be.

    Expanded axes are dropped only if `may_repeat`.
    """
    if layout is None:
        return None
    layout = map_numbers(layout, hint)  # any order is right, so it needs no guard
    if layout.type.size < 2:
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
    """Calls a program whose operands and results are in memory order, in place of the original.

    It takes only real tensors with the strides that it was made for, outside forward-mode autograd.
    """

    program: Program
    operands: dict[int, tuple[int, ...]]  # the order of each, by position
    results: dict[int, list[int]]  # the permutation that restores each, by position

    def reordered(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the operands as `program` takes them."""
        given = list(tensors)
        for i, order in self.operands.items():
            x = given[i]
            if len(order) == x.ndim:
                given[i] = x.permute(order)
            else:
                given[i] = x.as_strided([x.shape[d] for d in order], [x.stride(d) for d in order])
        return given

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        results = list(self.program(*self.reordered(tensors)))
        for i, restoring in self.results.items():
            y = results[i].permute(restoring)
            # Autograd forbids some writes to a view.
            results[i] = y if y.requires_grad else y.detach()
        return results


def in_memory_order(
    program: Program,
    operands: Sequence[Tensor],
    results: Sequence[Layout | None],
    skipped: Container[int],
) -> MemoryOrderProgram | None:
    """Specialise `program` for these operands' strides and these results' layouts.

    Returns None if nothing would change. The `skipped` operands may have other strides in later
    calls, so they are left as they are.
    """
    # A gradient has an element for each repeat, so a tensor that requires grad keeps those axes.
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
        Program(graph, program.floats, program.backend, program.primal),
        {i: order for i, order in enumerate(ins) if order is not None},
        {i: [*map(order.index, range(len(order)))] for i, order in enumerate(outs) if order},
    )


@memoised
def _reordered(graph: Graph, ins: tuple[Order, ...], outs: tuple[Order, ...]) -> Graph:
    """Return `graph` with its inputs and outputs in these orders."""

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
