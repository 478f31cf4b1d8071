"""Linear systems whose matrix is the Jacobian of a graph, solved densely or by a Krylov method."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from plait.ir import Flags, Graph, Value, inline
from plait.ops import pointwise as p
from plait.ops.base import VjpOp
from plait.ops.constants import Basis
from plait.ops.contraction import contract
from plait.ops.convergence import Failure
from plait.ops.linalg import inverse
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import derivatives_only
from plait.transforms.derivatives import jvp_graph, vjp_graph
from plait.transforms.jacobians import Jacobian
from plait.transforms.mode_agreement import find_mode_mismatch
from plait.transforms.simplify import build_flat, drop_markers
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    applied,
    dot,
    failure,
    is_finite,
    matvec,
    max_norm,
    norm,
    over,
    vecmat,
)
from plait.transforms.solvers.krylov import Krylov, solve_iteratively
from plait.transforms.solvers.rounding import Precision


def first_input(graph: Graph) -> Flags:
    """Return flags for the inputs of `graph`, of which only the first is set."""
    return (True,) + (False,) * (len(graph.inputs) - 1)


def jacobian_product(function: Graph, point: Sequence[Value], transposed: bool) -> VectorFunction:
    """Return the product with the Jacobian of `function` in its first input, or its transpose."""
    derived = (vjp_graph if transposed else jvp_graph)(function, first_input(function), (True,))
    return lambda v: inline(derivatives_only(derived, 1), [*point, v])[0]


def value_and_jacobian(
    function: Graph, point: Sequence[Value], reverse: bool | None = None
) -> Sequence[Value]:
    """Emit the result of `function`, and its Jacobian in its first input.

    By default that is in forward mode, unless an op is known only by its backward formula.
    """
    wrt = first_input(function)
    if reverse is None:
        mismatch = find_mode_mismatch(function, wrt)
        reverse = mismatch is not None and isinstance(mismatch.op, VjpOp)
    return Jacobian(function, wrt, (True,), reverse).emit(*point)


def checked_inverse(matrix: Value) -> tuple[Value, Value]:
    """Emit the inverse of a matrix, and whether that is nonsingular at working precision.

    Rounding rarely leaves a pivot of exactly zero. The test is on the condition number of the
    determinant, which does not change when rows or columns are scaled.
    """
    result = inverse(matrix)
    condition = contract(p.absolute(result), "ij", p.absolute(matrix), "ji", "")
    return result, p.lt(condition, 0.25 / torch.finfo(matrix.dtype).eps)


def solve_densely(
    operator: Graph, closure: Sequence[Value], b: Value, tol: Value | None, precision: Precision
) -> Solution:
    """Emit the `x` with `operator(x, *closure) == b`, by way of the operator's matrix.

    Its residual, like `tol`, is relative to `b`. With no `tol`, the test is on the backward error.
    """
    (count,), product = b.shape, applied(operator, closure)
    on_rows = batch_graph(operator, first_input(operator), count)
    (columns,) = inline(on_rows, [Basis(count, b.dtype, b.type.device)(), *closure])
    # One inverse serves all examples that share the matrix, and all derivatives. A step of
    # iterative refinement makes up for what it loses against a solve.
    result, is_regular = checked_inverse(columns)
    x = vecmat(b, result)
    x = x + vecmat(b - product(x), result)
    residual, size = b - product(x), max_norm(b)
    if tol is None:
        scale = max_norm(vecmat(p.absolute(x), p.absolute(columns))) + size
        is_accurate = p.le(max_norm(residual), scale * precision.half)
    else:
        is_accurate = p.le(norm(over(residual, size)), norm(over(b, size)) * tol)
    code = failure(
        all_of(is_regular, is_accurate),
        (p.bitwise_not(is_finite(size)), Failure.NOT_FINITE),
        (is_regular, Failure.NOT_LINEAR),
        otherwise=Failure.SINGULAR,
    )
    return Solution(x, code, _relative(residual, b))


def _relative(residual: Value, b: Value) -> Value:
    """Emit a residual's norm over that of `b`. Where a solve has overflowed, it is that of zero."""
    size = max_norm(b)
    ratio = over(norm(over(residual, size)), norm(over(b, size)))
    return p.where(is_finite(ratio), ratio, 1)


class LinearSystem(NamedTuple):
    """The Jacobian of a flat graph in its first input, or its transpose, and how to solve with it.

    In each method, `point` holds the inputs of `function`.
    """

    function: Graph
    krylov: Krylov | None  # None is the dense method
    preconditioner: Graph | None = None  # of a vector, and of the last inputs of `function`
    has_tol: bool = False  # whether its last input is the tolerance of a Krylov method
    is_transposed: bool = False

    def product(self, point: Sequence[Value]) -> VectorFunction:
        return jacobian_product(self.function, point, self.is_transposed)

    def solve(self, b: Value, point: Sequence[Value]) -> Solution:
        """Emit the solution for the right-hand side `b`. If that has a NaN, so has the solution."""
        if self.krylov is None:
            reverse = self.is_transposed and not _modes_agree(self.function)
            _, matrix = value_and_jacobian(self.function, point, reverse)
            result, is_regular = checked_inverse(matrix)
            x = vecmat(b, result) if self.is_transposed else matvec(result, b)
            image = vecmat(x, matrix) if self.is_transposed else matvec(matrix, x)
            code = failure(is_regular, otherwise=Failure.SINGULAR)
            return Solution(x, code, _relative(b - image, b))
        preconditioner = preconditioning(self.preconditioner, point)
        tol = point[-1] if self.has_tol else None
        product = self.product(point)
        x, code, residual = solve_iteratively(product, preconditioner, b, self.krylov, tol)
        # A tangent that is not finite may yet be masked out, as in autograd.
        return Solution(x, p.where(p.eq(code, int(Failure.NOT_FINITE)), 0, code), residual)

    def is_faithful(self, point: Sequence[Value]) -> Value:
        """For the function `matvec(x) - b`, emit whether its Jacobian acts on `x` as `matvec` does.

        It does not if part of `matvec` is detached. The derivatives would then be another system's.
        """
        x, b = point[:2]
        image = inline(self.function, point)[0] + b
        u, v = (image, x) if self.is_transposed else (x, image)
        u_size, v_size = max_norm(u), max_norm(v)
        found, v = self.product(point)(over(u, u_size)), over(v, v_size)
        want = dot(over(image, u_size), over(image, v_size))
        margin = norm(found) * norm(v) * Precision.of(self.function, 0).coarsest ** (1 / 3)
        return p.bitwise_not(p.gt(p.absolute(dot(found, v) - want), margin))

    def transposed(self, function: Graph) -> "LinearSystem":
        """Return the system that reverse mode gives for `function`, which has this Jacobian."""
        preconditioner = self.preconditioner
        if preconditioner is not None and self.krylov and self.krylov.method == "gmres":
            preconditioner = _transposed_graph(drop_markers(preconditioner))
        if _modes_agree(self.function):  # all orders then share one matrix
            return self._replace(
                preconditioner=preconditioner, is_transposed=not self.is_transposed
            )
        return LinearSystem(function, self.krylov, preconditioner, self.has_tol, True)


def preconditioning(graph: Graph | None, values: Sequence[Value]) -> VectorFunction:
    """Return a preconditioner, whose closure is the last of `values`. None is the identity."""
    if graph is None:
        return lambda v: v
    return applied(graph, values[len(values) + 1 - len(graph.inputs) :])


def _modes_agree(function: Graph) -> bool:
    return find_mode_mismatch(function, first_input(function)) is None


def _transposed_graph(linear: Graph) -> Graph:
    """Return the transpose of a graph that is linear in its first input."""
    derived = derivatives_only(vjp_graph(linear, first_input(linear), (True,)), 1)
    return build_flat(lambda v, *rest: inline(derived, [v, *rest, v]), linear.input_types)
