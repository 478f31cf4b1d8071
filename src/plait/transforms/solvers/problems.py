"""The graphs of `root`, `fixed_point` and `linear_solve`, from their traced functions.

Each takes some vectors, any tolerance, and the closure as in `closure_conversion.py`.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from plait.ir import Graph, Source, Type, Value, inline, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.convergence import CheckSolve, Failure
from plait.ops.layout import reshape
from plait.ops.markers import Detach
from plait.ops.reductions import Extremum
from plait.transforms.control.closure_conversion import ClosedBody, with_closure
from plait.transforms.simplify import build_flat
from plait.transforms.solvers import anderson, newton
from plait.transforms.solvers.elementwise import ScalarEquations, scalar_equations
from plait.transforms.solvers.implicit import Implicit
from plait.transforms.solvers.iteration import (
    Solution,
    all_of,
    any_of,
    applied,
    failure,
    is_finite,
    max_norm,
)
from plait.transforms.solvers.krylov import Krylov, solve_iteratively
from plait.transforms.solvers.linear import LinearSystem, preconditioning, solve_densely
from plait.transforms.solvers.rounding import Precision, irregular

Values = Sequence[Value]

ROOT, FIXED_POINT, LINEAR = "root", "fixed_point", "linear_solve"
# The Jacobian of a contraction is well-conditioned, so GMRES soon beats the dense method.
_MOST_DENSE, _MOST_DENSE_FOR_CONTRACTION = 128, 32
_MOST_JOINT = 8  # a larger system is split if it is elementwise
# The check of a user's solver must pass what the defaults of SciPy's solvers give.
_LEAST_TOLERANCE_OF_CHECK = 1e-5


class Problem(NamedTuple):
    """A kind of equation, with the user's settings. None is a default."""

    kind: str
    method: str | None  # for its linear systems
    has_tol: bool  # whether each of its graphs has a tolerance as its last operand
    max_steps: int | None
    eps: float  # the precision of its unknowns

    def krylov(self, function: Graph) -> Krylov | None:
        """Return the settings for linear systems with a Jacobian, or None for the dense method."""
        is_contraction = self.kind == FIXED_POINT
        most = _MOST_DENSE_FOR_CONTRACTION if is_contraction else _MOST_DENSE
        method = self.method or ("dense" if function.inputs[0].shape[0] <= most else "gmres")
        if method == "dense":
            return None
        max_steps = self.max_steps if self.kind == LINEAR else None
        return Krylov(method, Precision.of(function, self.eps), max_steps, is_contraction)

    def split(self, function: Graph) -> ScalarEquations | None:
        """Return `function` as scalar equations, if they should be solved one by one."""
        if self.kind == LINEAR or self.method is not None:
            return None
        equations = scalar_equations(function)
        return equations if equations and function.inputs[0].shape[0] > _MOST_JOINT else None


@memoised
def solver_graph(
    problem: Problem, bodies: tuple[ClosedBody, ...], types: tuple[Type, ...]
) -> Graph:
    """Return the graph from the start, or the right-hand side, to a `Solution`.

    `bodies` are the user's function, and any preconditioner. The results have no derivatives.
    """

    def emit(operands: Values, closure: Values) -> Values:
        function, *others = [body.flat(closure) for body in bodies]
        solve = partial(_solve, problem, next(iter(others), None))
        if (equations := problem.split(function)) is None:
            return [*map(Detach(), solve(function, operands[:1], operands[1:], closure))]
        x, codes, residuals = equations.mapped(solve, operands[:1], operands[1:], closure)
        worst = [Extremum((0,), largest=True)(y) for y in (codes, residuals)]
        return [*map(Detach(), [reshape(x, operands[0].shape), *worst])]

    return with_closure(bodies, types, emit)


def _solve(
    problem: Problem,
    preconditioner: Graph | None,
    function: Graph,
    vectors: Values,
    tols: Values,
    closure: Values,
) -> Solution:
    (given,), tol = vectors, next(iter(tols), None)
    krylov, precision = problem.krylov(function), Precision.of(function, problem.eps)
    if problem.kind == ROOT:
        limit = newton.MAX_STEPS if problem.max_steps is None else problem.max_steps
        return newton.newton(function, closure, given, krylov, tol, limit, precision)
    if problem.kind == FIXED_POINT:
        limit = anderson.MAX_STEPS if problem.max_steps is None else problem.max_steps
        return anderson.anderson(applied(function, closure), given, tol, limit, precision)
    if krylov is None:
        return solve_densely(function, closure, given, tol, precision)
    precondition = preconditioning(preconditioner, closure)
    return solve_iteratively(applied(function, closure), precondition, given, krylov, tol)


@memoised
def verifier_graph(problem: Problem, bodies: tuple[ClosedBody], types: tuple[Type, ...]) -> Graph:
    """Return the graph from the answer of a user's solver, and its start, to a `Solution`."""

    def emit(operands: Values, closure: Values) -> Values:
        (x, x0), function = operands[:2], bodies[0].flat(closure)
        residual_at = applied(_residual(problem.kind, function), closure)
        size = max_norm(residual_at(x))
        if problem.has_tol:
            is_solved = p.le(size, operands[-1])
        else:
            # Either a small error in `x` explains the residual, or that is small and has fallen.
            tol = max(Precision.of(function, problem.eps).half, _LEAST_TOLERANCE_OF_CHECK)
            change = max_norm(residual_at(x + irregular(p.absolute(x) + 1) * tol) - residual_at(x))
            small = p.minimum(max_norm(residual_at(x0)) * 0.01, tol)
            is_solved = any_of(p.le(size, small), all_of(p.le(size, change), is_finite(change)))
        return [*map(Detach(), Solution(x, failure(is_solved, otherwise=Failure.REJECTED), size))]

    return with_closure(bodies, types, emit)


@memoised
def implicit_graph(
    problem: Problem, source: Source | None, bodies: tuple[ClosedBody, ...], types: tuple[Type, ...]
) -> Graph:
    """Return the graph from a solution, and any right-hand side, to the differentiable solution."""
    check, is_linear = CheckSolve(problem.kind, source, is_derivative=True), problem.kind == LINEAR
    # The tolerance of a nonlinear equation says nothing about those of its derivatives.
    has_tol = problem.has_tol and is_linear

    def emit(operands: Values, closure: Values) -> Values:
        vectors, closure = operands[: 1 + is_linear], [*closure, *operands[1 + is_linear :]]
        # The checks and prints in these have run already.
        function, *others = [prune(x.flat(closure), effects=False) for x in bodies]

        def attach(function: Graph, vectors: Values, _: Values, closure: Values) -> Values:
            residual, preconditioner = _residual(problem.kind, function), next(iter(others), None)
            jacobian = LinearSystem(residual, problem.krylov(function), preconditioner, has_tol)
            return Implicit(residual, jacobian, check, is_linear).emit(*vectors, *closure)

        if (equations := problem.split(function)) is None:
            return attach(function, vectors, (), closure)
        return [reshape(equations.mapped(attach, vectors, (), closure)[0], vectors[0].shape)]

    return with_closure(bodies, types, emit)


def _residual(kind: str, function: Graph) -> Graph:
    """Return the graph that is zero at a solution. For a linear system, its second input is `b`."""
    types = function.input_types
    if kind == LINEAR:
        return build_flat(
            lambda x, b, *rest: [inline(function, [x, *rest])[0] - b], [types[0], *types]
        )
    if kind == FIXED_POINT:
        return build_flat(lambda x, *rest: [inline(function, [x, *rest])[0] - x], types)
    return function
