"""Indexing along axes of symbolic length, which a kernel learns at run time.

Each such length is an extra operand of the instruction, after those of the node. The table is never
along the lanes, so it is used in place, and to the kernel its indexed axes seem to have length 1.
"""

from typing import Any

from plait.ir import Node
from plait.ir.sizes import is_symbolic
from plait.ops.checks import CheckBounds
from plait.ops.indexing import Gather, ScatterAdd


def run_time_lengths(node: Node) -> tuple[Any, ...]:
    """Return the lengths that the node's indices point into, if a kernel takes them as operands."""
    op = node.op
    if isinstance(op, CheckBounds):
        lengths: tuple[Any, ...] = (op.length,)
    elif isinstance(op, Gather | ScatterAdd) and not op.batch_rank:
        table = node.inputs[0] if isinstance(op, Gather) else node.outputs[0]
        lengths = table.shape[: len(node.inputs) - 1]
    else:
        return ()
    return lengths if any(map(is_symbolic, lengths)) else ()
