"""The costs of sorts, exponentials and QR, in a kernel and on ATen."""

import math

from plait.backends.native.scalarize.exponential import TYPICAL_PRODUCTS
from plait.backends.native.scalarize.order import comparators
from plait.ir import Node
from plait.ir.sizes import hint
from plait.ops.exponential import MatrixExp
from plait.ops.order import ByRank, Put, Take
from plait.ops.qr import Qr

ROUTINE_OPS = (ByRank, Take, Put, MatrixExp, Qr)


def _shape(node: Node) -> list[int]:
    return [max(1, hint(n)) for n in node.inputs[0].shape]


def routine_instructions(node: Node) -> float:
    """Return the instructions for each element of the largest value, for one of `ROUTINE_OPS`."""
    op, shape = node.op, _shape(node)
    if isinstance(op, MatrixExp):
        return TYPICAL_PRODUCTS * shape[-1] * (1 + op.in_parts) * 3 ** (len(node.inputs) - 1)
    if isinstance(op, Qr):
        return 8 * min(shape[-2:]) + 10
    length = shape[op.dim]
    return 10 + 3 * comparators(length, length) if isinstance(op, ByRank) else min(length, 8)


def routine_on_aten(node: Node, call: float) -> float:
    """Return the nanoseconds on ATen, if a simple operator's `call` takes that many.

    It covers `ROUTINE_OPS` and what legalization turns into them, and is 0 for any other node.
    """
    op = node.op
    is_qr = isinstance(op, Qr) or op.name == "aten.linalg_qr.default"
    if not is_qr and not isinstance(op, ROUTINE_OPS):
        return 0
    shape = _shape(node)
    size = math.prod(shape)
    if is_qr:
        return 3 * call + size * min(shape[-2:]) * (0.25 + 350 / math.prod(shape[-2:]))
    if isinstance(op, MatrixExp):
        blocks = 2 ** (len(node.inputs) - 1)
        return 20 * call + size * blocks**2 * (50 + shape[-1] * blocks)
    if isinstance(op, ByRank):
        chosen = hint(op.chosen(shape[op.dim]))
        return 3 * call + size * (3 + 5 * math.log2(chosen + 1) + 20 / shape[op.dim])
    return 2 * call + 3 * size + hint(node.outputs[0].type.size)
