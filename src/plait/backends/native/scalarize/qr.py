"""The QR factorisation by Householder reflections, with one matrix in each lane.

`factorise` is written once. For small matrices it runs here on expressions, and its loops are
unrolled. For larger ones `llvm/qr.py` runs it on vectors in memory, and its loops are emitted.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.backends.native.kernel_ir import F32, F64, ElementType, Instruction
from plait.backends.native.scalarize.opcodes import EQ, SQRT
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.stacks import StackRoutine, run_routine, stacked, unstacked
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor
from plait.ir import Node
from plait.ir.sizes import hint
from plait.ops.qr import Qr

_MOST_UNROLLED = 256  # rows times columns of Q times columns of R
_MOST_ELEMENTS = 2**12  # in a factor
# Numbers from the reciprocal of this up to it can be squared and added. Its square, as a factor or
# as a divisor, brings any other into that range.
_SAFE = {F32: 2.0**51, F64: 2.0**409}


@dataclass(frozen=True)
class QrRoutine(StackRoutine):
    """Factorise an `m` by `n` matrix, where Q has `inner` columns.

    An item of the result holds the columns of R and then those of Q, each padded with zeros.
    """

    m: int
    n: int
    inner: int

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return (self.m * self.n,)

    @property
    def result_size(self) -> int:
        return self.pitch * (self.n + self.inner)

    @property
    def accumulators(self) -> int:
        """How many terms of a sum along a column are added at a time, to hide their latency."""
        return 4 if self.m > 16 else 2 if self.m > 8 else 1

    @property
    def pitch(self) -> int:
        """The length of a padded column. A sum that starts at any row ends within it."""
        return self.m + self.accumulators - 1

    @property
    def workspace(self) -> int:
        return self.n

    @property
    def item_instructions(self) -> int:
        return 4 * (self.result_size + 30) * min(self.m, self.n)


class Loops:
    """The loops of `factorise`, unrolled."""

    def range(self, start: Any, stop: Any) -> Iterable[Any]:
        return range(start, stop)

    def sum(self, term: Callable[[Any], Any], start: Any, stop: Any) -> Any:
        """Return the sum of `term(i)` over the rows of a column from `start` on, one or more."""
        return functools.reduce(operator.add, map(term, range(start, stop)))


def factorise(
    loops: Loops, shape: QrRoutine, r: Any, q: Any, weights: Any, dtype: ElementType
) -> None:
    """Overwrite the matrix in `r` with R, and the identity in `q` with Q, as LAPACK's `geqr2` does.

    Reflection `k` is `I - weights[k] v vᵀ`. The vector `v` starts with 1 in row `k`, and the rest
    is kept below the diagonal of `r` until Q is formed.
    """
    m, safe, count = shape.m, _SAFE[dtype], min(shape.m - 1, shape.n)

    def find_reflection(k: Any) -> None:
        head, below = r[k, k], loops.sum(lambda i: abs(r[i, k]), k + 1, m)
        size, is_reduced = abs(head) + below, below.apply(EQ, 0)
        up, down = size.like(safe**2), size.like(safe**-2)
        scale = (size > safe).where(down, (size < 1 / safe).where(up, 1))
        unscale = (size > safe).where(up, (size < 1 / safe).where(down, 1))
        norm = loops.sum(lambda i: _square(r[i, k] * scale), k, m).apply(SQRT)
        diagonal = (head < 0).where(norm, -norm)
        gap = head * scale - diagonal
        weights[k] = is_reduced.where(0, -gap / diagonal)
        factor = is_reduced.where(0, 1 / gap)
        r[k, k] = is_reduced.where(head, diagonal * unscale)
        for i in loops.range(k + 1, m):
            r[i, k] = r[i, k] * scale * factor

    def reflect(k: Any, x: Any, j: Any) -> None:
        change = (x[k, j] + loops.sum(lambda i: r[i, k] * x[i, j], k + 1, m)) * weights[k]
        x[k, j] = x[k, j] - change
        for i in loops.range(k + 1, m):
            x[i, j] = x[i, j] - change * r[i, k]

    for k in loops.range(0, count):
        find_reflection(k)
        for j in loops.range(k + 1, shape.n):
            reflect(k, r, j)
    for step in loops.range(0, count):
        k = count - 1 - step
        for j in loops.range(k, shape.inner):
            reflect(k, q, j)
        zero = r[k, k].like(0)
        for i in loops.range(k + 1, m):
            r[i, k] = zero


def _square(x: Any) -> Any:
    return x * x


def _elements(node: Node) -> int:
    return max(hint(y.shape[-2] * y.shape[-1]) for y in node.outputs)


@scalarizes(
    Qr, limit=SizeLimit(_elements, _MOST_ELEMENTS, "LAPACK is faster on matrices this large")
)
def scalarize_qr(space: IndexSpace, instruction: Instruction, a: ScalarizedTensor) -> Any:
    q_axes, r_axes = (result.axes for result in instruction.results)
    m, n, inner = map(space.extent, (*a.axes[-2:], q_axes[-1]))
    shape = QrRoutine(space.size(a.axes[:-2]), m, n, inner)
    if m * n * inner > _MOST_UNROLLED or space.loops_among((*a.axes[-2:], q_axes[-1])):
        result = run_routine(shape, stacked(space, [a], 2))
        return tuple(
            unstacked(space, result, axes, 2, column * shape.pitch, (1, shape.pitch))
            for axes, column in ((q_axes, n), (r_axes, 0))
        )
    r, q = space.full(a).copy(), np.full(space.shape(q_axes), space.builder.const(0, a.dtype))
    q[..., range(inner), range(inner)] = space.builder.const(1, a.dtype)
    for at in np.ndindex(*r.shape[:-2]):
        factorise(Loops(), shape, r[at], q[at], {}, a.dtype)
    return q, r[..., :inner, :]
