"""`root`, `fixed_point` and `linear_solve`."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy

from plait import _torch
from plait.api.bodies import require_functions
from plait.api.equations import Solver, solve
from plait.api.unknowns import NeedsPromotion, Unknowns
from plait.ir import located
from plait.transforms.solvers.problems import FIXED_POINT, LINEAR, ROOT, Problem

_METHODS = ("cg", "gmres", "dense")
_MOST_STEPS = 2**31 - 2  # steps are counted in 32 bits


@_torch.hidden_from_dynamo
def root(
    func: Callable[[Any], Any],
    x0: Any,
    *,
    solver: Solver | None = None,
    linear_solver: str | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Any:
    """Return the `x` near `x0` at which `func(x)` is zero, or raise a `RuntimeError`.

    The result has derivatives of every order with respect to whatever `func` closes over, by the
    implicit function theorem. They do not pass through the iteration, and `x0` gets none. Random
    numbers in `func`, such as dropout's, are drawn once for the whole solve.

    Args:
        func: Returns a tree with the structure, shapes and dtypes of `x0`.
        x0: A tensor or a tree of them, real or complex. Python numbers become tensors.
        solver: `solver(func, x0)` returns the root. It may be any callable, such as one of SciPy's.
            The default is Newton's method with a line search.
        linear_solver: The `method` of `linear_solve`, for Newton's steps and for the derivatives.
        tol: The largest magnitude that an element of `func(x)` may have. By default the iteration
            goes on until only rounding errors are left.
        max_steps: The most Newton steps for each example. The default is 200.

    Example:
        >>> def square_root(a):
        ...     return plait.root(lambda x: x * x - a, 1.0)
        >>> plait.vmap(plait.grad_and_value(square_root))(torch.tensor([1.0, 4.0]))
        (tensor([0.5000, 0.2500]), tensor([1., 2.]))
    """
    return _solve_nonlinear(ROOT, func, x0, solver, linear_solver, tol, max_steps)


@_torch.hidden_from_dynamo
def fixed_point(
    func: Callable[[Any], Any],
    x0: Any,
    *,
    solver: Solver | None = None,
    linear_solver: str | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Any:
    """Return the `x` at which `func(x) == x`, or raise a `RuntimeError`.

    Its derivatives are as for `root`, so their memory does not grow with the number of steps.

    Args:
        func: Returns a tree with the structure, shapes and dtypes of `x0`.
        x0: The start: a tensor or a tree of them, real or complex. Python numbers become tensors.
        solver: `solver(func, x0)` returns the fixed point. It may be any callable. The default is
            Anderson acceleration, which is guarded so as to end where a plain loop would.
        linear_solver: The `method` of `linear_solve`, for the derivatives.
        tol: The largest magnitude that an element of `func(x) - x` may have. By default the
            iteration goes on until only rounding errors are left.
        max_steps: The most steps for each example. The default is 10,000.

    Example:
        >>> plait.fixed_point(torch.cos, torch.zeros(()))
        tensor(0.7391)
    """
    return _solve_nonlinear(FIXED_POINT, func, x0, solver, linear_solver, tol, max_steps)


@_torch.hidden_from_dynamo
def linear_solve(
    matvec: Callable[[Any], Any],
    b: Any,
    *,
    method: str | None = None,
    preconditioner: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Any:
    """Return the `x` at which `matvec(x) == b`, or raise a `RuntimeError`.

    The result has derivatives of every order with respect to `b` and to whatever `matvec` closes
    over. Each is another solve with the same settings.

    Args:
        matvec: A linear function. Its result has the structure, shapes and dtypes of `b`.
        b: A tensor or a tree of them, real or complex.
        method: `"cg"` for conjugate gradients, which needs a symmetric or Hermitian definite
            matrix, `"gmres"` for restarted GMRES, or `"dense"`, which alone forms the matrix. The
            default is dense for up to 128 real unknowns, and else GMRES.
        preconditioner: A linear function that approximates the inverse of `matvec`, for `"cg"` and
            `"gmres"`. It changes the number of steps, and not the answer or its derivatives.
        tol: The largest Euclidean norm that `matvec(x) - b` may have, relative to that of `b`. The
            default suits the dtype.
        max_steps: The most steps for each example. The default is 10 for each unknown, plus 10,000.

    Example:
        >>> weights = torch.tensor([1.0, 2.0, 4.0])
        >>> plait.linear_solve(lambda x: weights * x, torch.ones(3), method="cg")
        tensor([1.0000, 0.5000, 0.2500])
    """
    functions = {"matvec": matvec}
    if preconditioner is not None:
        functions["preconditioner"] = preconditioner
    require_functions(LINEAR, functions)
    _check_settings(LINEAR, "method", method, tol, max_steps)
    return _solution(LINEAR, "b", b, functions, None, method, tol, max_steps)


def _solve_nonlinear(
    kind: str, func: Any, x0: Any, solver: Any, method: Any, tol: Any, max_steps: Any
) -> Any:
    require_functions(kind, {"func": func} if solver is None else {"func": func, "solver": solver})
    _check_settings(kind, "linear_solver", method, tol, max_steps)
    return _solution(kind, "x0", x0, {"func": func}, solver, method, tol, max_steps)


def _solution(
    kind: str,
    name: str,
    tree: Any,
    functions: dict[str, Callable[[Any], Any]],
    solver: Solver | None,
    method: str | None,
    tol: float | None,
    max_steps: int | None,
) -> Any:
    """Return the solution. `tree` is the argument `name`, which gives the unknowns their type."""
    unknowns = Unknowns(kind, name, tree)
    on_vectors = [unknowns.on_vectors(function, role) for role, function in functions.items()]
    limit = None if max_steps is None else min(int(max_steps), _MOST_STEPS)
    problem = Problem(kind, method, tol is not None, limit, unknowns.eps)
    try:
        if unknowns.vector.numel() == 0:
            return unknowns.unravel(on_vectors[0](unknowns.vector))
        return unknowns.unravel(solve(problem, unknowns, on_vectors, solver, tol))
    except NeedsPromotion as promotion:
        tree = promotion.applied_to(tree)
    return _solution(kind, name, tree, functions, solver, method, tol, max_steps)


def _check_settings(kind: str, option: str, method: Any, tol: Any, max_steps: Any) -> None:
    """Raise if a setting is invalid. `option` is the name of the argument that gives `method`."""
    if method is not None and not (isinstance(method, str) and method in _METHODS):
        problem = f'{kind}: {option} must be "cg", "gmres" or "dense", got {method!r}.'
        raise ValueError(located(problem, "Leave it out to choose by the number of unknowns."))
    if tol is not None and not (isinstance(tol, int | float | numpy.floating) and tol >= 0):
        problem = f"{kind}: tol must be a number that is not negative, got {tol!r}."
        raise ValueError(located(problem, "Leave it out to solve to the precision of the dtype."))
    if max_steps is not None and (not isinstance(max_steps, numbers.Integral) or max_steps < 0):
        problem = f"{kind}: max_steps must be an int that is not negative, got {max_steps!r}."
        raise ValueError(located(problem))
