"""The graphs of `root`, `fixed_point` and `linear_solve`, from their traced functions.

Each takes one vector, and the closure as in `closure_conversion.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.ir import Graph, Source, Type, Value, inline, prune
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.convergence import CheckSolve, Failure
from plait.ops.markers import Detach
from plait.transforms.control.closure_conversion import ClosedBody, with_closure
from plait.transforms.simplify import build_flat
from plait.transforms.solvers import anderson, newton
from plait.transforms.solvers.implicit import Implicit
from plait.transforms.solvers.iteration import Solution, applied, failure, is_finite, max_norm
from plait.transforms.solvers.krylov import Krylov, solve_iteratively
from plait.transforms.solvers.linear import LinearSystem, preconditioning, solve_densely

ROOT, FIXED_POINT, LINEAR = "root", "fixed_point", "linear_solve"
# The Jacobian of a contraction is well-conditioned, so GMRES needs few steps and a short memory.
_MOST_DENSE, _MOST_DENSE_FOR_CONTRACTION, _RESTART_FOR_CONTRACTION = 128, 32, 20
# The check of a user's solver must pass what the defaults of SciPy's solvers give.
_LEAST_TOLERANCE_OF_CHECK = 1e-5


class Problem(NamedTuple):
    """A kind of equation, with the user's settings. None is a default."""

    kind: str
    method: str | None  # for its linear systems
    tol: float | None
    max_steps: int | None
    eps: float  # the precision of its function

    def krylov(self, size: int) -> Krylov | None:
        """Return the settings for linear systems in `size` unknowns, or None for the dense one."""
        is_contraction = self.kind == FIXED_POINT
        most = _MOST_DENSE_FOR_CONTRACTION if is_contraction else _MOST_DENSE
        method = self.method or ("dense" if size <= most else "gmres")
        if method == "dense":
            return None
        target, accepted = self.eps**0.8, self.eps**0.5
        if self.kind != LINEAR:
            restart = _RESTART_FOR_CONTRACTION if is_contraction else None
            return Krylov(method, target, max(accepted, self.tol or 0), None, restart)
        tolerances = (target, accepted) if self.tol is None else (self.tol, self.tol)
        return Krylov(method, *tolerances, self.max_steps)


@memoised
def solver_graph(problem: Problem, bodies: tuple[ClosedBody, ...], types: tuple[Type]) -> Graph:
    """Return the graph from the start, or the right-hand side, to a `Solution`.

    `bodies` are the user's function, and any preconditioner. The results have no derivatives.
    """

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        function, *preconditioner = [body.flat(closure) for body in bodies]
        (given,), (kind, _, tol, max_steps, eps) = operands, problem
        krylov = problem.krylov(given.shape[0])
        if kind == ROOT:
            limit = newton.MAX_STEPS if max_steps is None else max_steps
            found = newton.newton(function, closure, given, krylov, tol, limit, eps)
        elif kind == FIXED_POINT:
            limit = anderson.MAX_STEPS if max_steps is None else max_steps
            found = anderson.anderson(applied(function, closure), given, tol, limit, eps)
        elif krylov is None:
            found = solve_densely(function, closure, given, max(eps**0.5, tol or 0))
        else:
            precondition = preconditioning(next(iter(preconditioner), None), closure)
            found = solve_iteratively(applied(function, closure), precondition, given, krylov)
        return [*map(Detach(), found)]

    return with_closure(bodies, types, emit)


@memoised
def verifier_graph(problem: Problem, bodies: tuple[ClosedBody], types: tuple[Type]) -> Graph:
    """Return the graph from the answer of a user's solver to a `Solution`."""

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        (x,), function = operands, bodies[0].flat(closure)
        residual_at = applied(_residual(problem.kind, function), closure)
        residual = residual_at(x)
        size = max_norm(residual)
        if problem.tol is None:
            # The slope tells how large a residual a small error in `x` explains.
            tol = max(problem.eps**0.5, _LEAST_TOLERANCE_OF_CHECK)
            change = max_norm(residual_at(x * (1 + tol)) - residual)
            is_solved = p.le(size, p.where(is_finite(change), change, 0) + tol)
        elif problem.kind == FIXED_POINT:
            is_solved = p.le(size, p.maximum(max_norm(x), 1) * problem.tol)
        else:
            is_solved = p.le(size, problem.tol)
        return [*map(Detach(), Solution(x, failure(is_solved, otherwise=Failure.REJECTED), size))]

    return with_closure(bodies, types, emit)


@memoised
def implicit_graph(
    problem: Problem, source: Source | None, bodies: tuple[ClosedBody, ...], types: tuple[Type, ...]
) -> Graph:
    """Return the graph from a solution, and any right-hand side, to the differentiable solution."""

    def emit(operands: Sequence[Value], closure: Sequence[Value]) -> Sequence[Value]:
        # The checks and prints in these have run already.
        function, *preconditioner = [prune(x.flat(closure), effects=False) for x in bodies]
        residual = _residual(problem.kind, function)
        krylov = problem.krylov(operands[0].shape[0])
        jacobian = LinearSystem(residual, krylov, *preconditioner)
        check = CheckSolve(problem.kind, source, is_derivative=True)
        return Implicit(residual, jacobian, check).emit(*operands, *closure)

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
