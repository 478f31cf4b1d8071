"""Indexing along an axis of symbolic length, which a kernel learns from an operand at run time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.backends.native.kernel_ir import Instruction
from plait.backends.native.scalarize.accesses import AffineAccess, load
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import INPUT
from plait.backends.native.scalarize.registry import scalarizes
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ir import Graph, Node, Type, Value
from plait.ir.sizes import is_symbolic
from plait.ops.axes import AxisLabels
from plait.ops.base import Primitive
from plait.ops.checks import Check, CheckBounds
from plait.ops.constants import Size
from plait.ops.indexing import Gather


@dataclass(frozen=True)
class GatherRows(Primitive):
    """`table[index]`, with the number of rows as a third operand.

    The table is never along the lanes, so it is an input that the kernel reads in place. To the
    kernel it seems to have one row.
    """

    def infer(self, table: Type, index: Type, length: Type) -> Type:
        return Gather(0).infer(table, index)

    def axes(self, table: Type, index: Type, length: Type) -> AxisLabels:
        labels = Gather(0).axes(table, index)
        return AxisLabels([*labels.operands, []], labels.results, labels.operands[0])

    def flops(self, *inputs: Type) -> int:
        return 0

    def run(self, table: Tensor, index: Tensor, length: Tensor) -> Tensor:
        return Gather(0).run(table, index)


@dataclass(frozen=True)
class CheckWithin(Check):
    """`CheckBounds`, with the length as a second operand."""

    def axes(self, *inputs: Type) -> AxisLabels:
        return AxisLabels([range(x.ndim) for x in inputs], [])

    def run(self, index: Tensor, length: Tensor) -> tuple[()]:
        return CheckBounds(int(length)).run(index)


def with_length_operands(graph: Graph) -> Graph:
    """Return `graph` with the ops above for its gathers and checks along symbolic axes."""
    nodes = []
    for node in graph.nodes:
        match node.op, node.inputs:
            case CheckBounds(length), _ if is_symbolic(length):
                op: Primitive = CheckWithin()
            case Gather(0), (table, _) if is_symbolic(length := table.shape[0]):
                op = GatherRows()
            case _:
                nodes.append(node)
                continue
        size = Size(length, torch.int64, node.inputs[0].type.device)
        nodes.append(Node(size, (), (operand := Value(size.infer()),), node.source))
        nodes.append(node._replace(op=op, inputs=(*node.inputs, operand)))
    return Graph(graph.inputs, nodes, graph.outputs)


def _checked(index: Expr, length: Expr) -> Expr:
    """Return an index counted from the front. Bail out, and return 0, if it is out of range."""
    index = (index < 0).where(index + length, index)
    is_outside = (index < 0) | ~(index < length)
    index.builder.bailouts.append(is_outside)
    return is_outside.where(0, index)


@scalarizes(GatherRows)
def scalarize_gather_rows(
    space: IndexSpace,
    instruction: Instruction,
    table: ScalarizedTensor,
    index: ScalarizedTensor,
    length: ScalarizedTensor,
) -> np.ndarray:
    (row, *rest), buffer = space.dense_strides(table.axes), table.array.flat[0].args[0]
    assert buffer.op is INPUT, buffer  # any other buffer would hold only the first row

    def element(access: AffineAccess, position: Expr) -> Expr:
        return load(buffer, access, position * row)

    accesses = space.accesses(instruction.results[0].axes, [0] * len(index.axes) + rest)
    positions = map_elements(_checked, index.array, length.array)
    return map_elements(element, accesses, positions[(..., *[None] * len(rest))])


@scalarizes(CheckWithin)
def scalarize_check_within(
    space: IndexSpace, instruction: Instruction, index: ScalarizedTensor, length: ScalarizedTensor
) -> tuple[()]:
    map_elements(_checked, index.array, length.array)
    return ()
