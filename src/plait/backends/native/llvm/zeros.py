"""Giving a zero difference its sign back, where that changes a result.

`b - a` is held as `-(a - b)`, which is -0 where it should be 0. The sign would show in a divisor,
a power, a reciprocal square root and both operands of `atan2`.
"""

from plait.backends.native.llvm.text import FunctionBody, constant
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import ADD, BITCAST, COPYSIGN, DIV, POW, SCALE, SQRT

_SIGNED_OPERAND = {DIV: 1, POW: 0, SQRT: 0, COPYSIGN: 1, BITCAST: 0}


def with_positive_zeros(code: FunctionBody, user: Expr, args: list[str], width: int) -> list[str]:
    """Return the values `args` of the operands of `user`, with 0 added to such a difference."""
    if (i := _SIGNED_OPERAND.get(user.op)) is None:
        return args
    x = user.args[i]
    if x.op is not SCALE or x.data >= 0 or x.args[0].op is not ADD:
        return args
    corrected = code.add_elements(args[i], constant(0, x.dtype, width), x.dtype, width)
    return [*args[:i], corrected, *args[i + 1 :]]
