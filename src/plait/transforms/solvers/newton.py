"""Newton's method with a backtracking line search."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from plait.ir import Graph, Value
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.convergence import Failure
from plait.ops.layout import expand, reduce_sum
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    any_of,
    applied,
    choose,
    excess,
    failure,
    is_finite,
    iterate,
    matvec,
    max_norm,
    scalar,
    solved,
    times,
    truth,
)
from plait.transforms.solvers.krylov import Krylov, solve_iteratively
from plait.transforms.solvers.linear import jacobian_product, value_and_jacobian
from plait.transforms.solvers.rounding import Precision, magnified

MAX_STEPS = 200  # enough for a triple root, to which the method converges only linearly
_MANY_STEPS = 100  # which no simple root takes, unless rounding slows the method down
_ARMIJO = 1e-4
# In a curved valley a full step raises the residual, and yet comes closer. It is accepted if the
# step after it is shorter by the first factor, and the residual grows by at most the second. Only
# the first steps may do so, or a search with no root would wander to its limit.
_SHRINKAGE, _MOST_GROWTH, _UPHILL_STEPS = 0.9, 1e8, 25
# An ill-conditioned problem has solved equations long before it has right digits. It is accepted
# once its steps stop shrinking, if they are at most this share of `x`.
_MOST_UNCERTAINTY = 0.01
# An iterative solve aims to shrink the linearized residual by the first factor, and its step is
# used if it reaches the second.
_FORCING, _LEAST_GAIN = 1e-3, 0.5
# Terms of size 1 that cancel, as in `exp(x) - 1`, hide a root by up to this many epsilons.
_CANCELLATION = 64


class _Search(NamedTuple):
    x: Value  # the latest point that the line search accepted
    step: Value  # Newton's step there, which is subtracted
    length: Value  # the mean magnitude in that step
    fraction: Value  # of the step, to try next
    merit: Value  # the `excess` of the residuals at `x`
    distance: Value  # 0 if `x` is a root in half of its digits, by its residuals and by its step
    error: Value  # the sum of the residuals' rounding errors
    first_residual: Value
    points: Value  # how many were accepted, with the start. As a float it has the others' width.


def newton(
    function: Graph,
    closure: Sequence[Value],
    x0: Value,
    krylov: Krylov | None,
    tol: Value | None,
    max_steps: int,
    precision: Precision,
) -> Solution:
    """Emit a root of `function(x, *closure)` near `x0`. With no `krylov`, solves are dense.

    With no `tol`, it stops when no residual is larger than rounding `x` could make it, a test that
    does not depend on units, and the next step is negligible. If the function's own errors are
    larger, a step fails. A point that is a root in half of its digits is then accepted.

    One loop serves both the method and its line search, so the examples of a batch can be at
    different stages.
    """
    floor = precision.floor(x0)

    def slack(size: Value) -> Value:
        """Emit the error to accept in an unknown of this size."""
        # Far from zero, half of the digits could span a whole period of the function.
        return p.minimum(size, 1) * precision.half + size * precision.noise

    def advance(old: _Search, _: Value) -> tuple[_Search, Value]:
        x = old.x - times(old.fraction, old.step)
        rounding = p.absolute(x) * precision.rounding + expand(floor, x.shape)
        if krylov is None:
            residual, errors, solve = _dense(function, [x, *closure], rounding)
        else:
            residual, errors, solve = _matrix_free(function, [x, *closure], rounding, krylov)
        sizes, tolerances = p.absolute(residual), errors if tol is None else expand(tol, x.shape)
        total, error = reduce_sum(sizes), reduce_sum(errors)
        # An infinite Jacobian would excuse any residual. Only an exact root may have one.
        merit = p.where(is_finite(error), excess(sizes, tolerances), torch.nan)
        merit = p.where(p.eq(total, 0), 0, merit)
        has_fallen = p.lt(merit, old.merit * (1 - old.fraction * _ARMIJO))
        highest = (old.merit + old.error) * _MOST_GROWTH
        is_bounded = p.le(merit, p.where(p.le(old.points, _UPHILL_STEPS), highest, 0))
        may_shrink = all_of(p.eq(old.fraction, 1), is_bounded)
        if krylov is not None:
            # Solved equations would drown out small ones. With none left, the solve takes no step.
            is_open = p.gt(sizes, tolerances)
            if tol is None:
                is_open = any_of(is_open, expand(p.eq(merit, 0), x.shape))
            is_open = all_of(is_open, expand(any_of(has_fallen, may_shrink), x.shape))
            residual = p.where(is_open, residual, 0)
        step = solve(residual)
        length, typical = _mean_magnitude(step), _mean_magnitude(x)
        is_better = any_of(has_fallen, all_of(may_shrink, p.lt(length, old.length * _SHRINKAGE)))
        margins = errors * (precision.half / precision.rounding)
        if krylov is not None:
            margins += expand(max_norm(errors), x.shape)
        distance = excess(p.absolute(step), expand(slack(typical), x.shape)) + excess(
            sizes, margins
        )
        new = _Search(
            choose(is_better, x, old.x),
            choose(is_better, step, old.step),
            p.where(is_better, length, old.length),
            p.where(is_better, 1, old.fraction * 0.5),
            p.where(is_better, merit, old.merit),
            p.where(is_better, distance, old.distance),
            p.where(is_better, error, old.error),
            p.where(p.eq(old.points, 0), total, old.first_residual),
            p.where(is_better, old.points + 1, old.points),
        )
        is_unsolved = p.gt(merit, 0)
        if tol is None:
            is_unsolved = any_of(is_unsolved, p.gt(length, typical * precision.noise + floor))
        can_step = all_of(is_unsolved, is_finite(length), p.le(new.points, max_steps))
        can_backtrack = all_of(
            p.gt(old.merit, 0), p.gt(old.distance, 0), p.gt(old.fraction, precision.eps**2)
        )
        return new, p.where(is_better, can_step, can_backtrack)

    zero, one, infinity = (scalar(x0, number) for number in (0, 1, torch.inf))
    first = _Search(x0, full(x0.type, 0), zero, one, infinity, zero, zero, zero, zero)
    last = iterate(advance, first, truth(x0))
    x, has_started, has_converged = last.x, p.gt(last.points, 0), p.eq(last.merit, 0)
    residual = max_norm(applied(function, closure)(x))
    if tol is None:
        # The step at an exact root is NaN if the Jacobian is singular there.
        is_uncertain = p.gt(last.length, _mean_magnitude(x) * _MOST_UNCERTAINTY + floor * 8)
        hidden = _CANCELLATION * precision.eps
        is_hidden = all_of(
            any_of(p.lt(last.fraction, 1), p.gt(last.points, _MANY_STEPS)),
            p.eq(excess(p.absolute(last.step), slack(p.absolute(x)) + hidden), 0),
            p.le(residual, last.first_residual * precision.half + last.error + hidden),
        )
        has_converged = all_of(
            any_of(
                all_of(has_converged, p.bitwise_not(is_uncertain)),
                p.eq(last.distance, 0),
                is_hidden,
            ),
            has_started,
            p.bitwise_not(precision.has_run_away(x0, x, last.first_residual, last.error)),
        )
        # A multiple root at zero is never quite reached, and would get a huge derivative.
        x = p.where(p.le(p.absolute(x), expand(floor * 8, x.shape)), 0, x)
    no_step = Failure.SINGULAR if krylov is None else Failure.NO_NEWTON_STEP
    code = failure(
        has_converged,
        (p.bitwise_not(has_started), Failure.NOT_FINITE),
        (p.bitwise_not(is_finite(last.length)), no_step),
        (p.gt(last.points, max_steps), Failure.STEP_LIMIT),
        otherwise=Failure.NO_DESCENT,
    )
    return Solution(x, code, residual)


def _mean_magnitude(x: Value) -> Value:
    return reduce_sum(p.absolute(x)) * scalar(x, 1 / x.shape[0])


# Each returns the residual at a point, the error that `rounding` in the unknowns gives to each of
# its elements, and a function that solves with the Jacobian. That gives NaN or inf if it fails.


def _dense(
    function: Graph, point: Sequence[Value], rounding: Value
) -> tuple[Value, Value, VectorFunction]:
    residual, jacobian = value_and_jacobian(function, point)
    return residual, matvec(p.absolute(jacobian), rounding), partial(solved, jacobian)


def _matrix_free(
    function: Graph, point: Sequence[Value], rounding: Value, krylov: Krylov
) -> tuple[Value, Value, VectorFunction]:
    product = jacobian_product(function, point, transposed=False)

    def solve(b: Value) -> Value:
        step, _, residual = solve_iteratively(product, lambda v: v, b, krylov, scalar(b, _FORCING))
        return choose(p.le(residual, _LEAST_GAIN), step, full(b.type, torch.nan))

    # An inexact step spreads some of the largest equation's error over all the others.
    errors = magnified(product, rounding)
    errors += expand(max_norm(errors) * krylov.precision.eps, errors.shape)
    return applied(function, point[1:])(point[0]), errors, solve
