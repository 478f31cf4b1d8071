"""Newton's method with a backtracking line search."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from plait.ir import Graph, Value
from plait.ops import pointwise as p
from plait.ops.constants import Iota, full
from plait.ops.convergence import Failure
from plait.ops.layout import expand, reduce_sum, reshape
from plait.ops.linalg import Solve
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    any_of,
    applied,
    choose,
    counter,
    failure,
    has_run_away,
    is_finite,
    iterate,
    matvec,
    max_norm,
    scalar,
    times,
)
from plait.transforms.solvers.krylov import Krylov, solve_iteratively
from plait.transforms.solvers.linear import jacobian_product, value_and_jacobian

MAX_STEPS = 200  # enough for a triple root, to which the method converges only linearly
_ARMIJO = 1e-4
# An iterative solve aims to shrink the linearized residual by the first factor, and its step is
# used if it reaches the second.
_FORCING, _LEAST_GAIN = 1e-3, 0.5


class _Search(NamedTuple):
    x: Value  # the latest point that the line search accepted
    step: Value  # Newton's step there, which is subtracted
    fraction: Value  # of the step, to try next
    excess: Value  # the merit of `x`: by how much its residuals exceed their tolerances, in all
    size: Value  # the sum of its residuals' magnitudes and of their rounding errors
    first_size: Value
    points: Value  # how many were accepted, with the start


def newton(
    function: Graph,
    closure: Sequence[Value],
    x0: Value,
    krylov: Krylov | None,
    tol: float | None,
    max_steps: int,
    eps: float,
) -> Solution:
    """Emit a root of `function(x, *closure)` near `x0`. `eps` is the function's precision.

    With no `tol`, it stops when no residual is larger than rounding `x` could make it. That test
    does not depend on the units of the unknowns or of the equations.

    One loop serves both the method and its line search, so the examples of a batch can be at
    different stages. With no `krylov`, the linear systems are solved densely.
    """
    # A root at zero has no rounding error, and is measured against the start.
    least = p.minimum(max_norm(x0), 1) * eps**2

    def is_negligible(step: Value, x: Value) -> Value:
        size = _mean_magnitude(x)
        return p.le(_mean_magnitude(step), p.minimum(size, 1) * eps**0.5 + size * eps**0.75)

    def advance(old: _Search, _: Value) -> tuple[_Search, Value]:
        x = old.x - times(old.fraction, old.step)
        rounding = p.absolute(x) * (4 * eps) + expand(least, x.shape)
        linearize = _dense if krylov is None else _matrix_free
        residual, noise, solve = linearize(function, [x, *closure], rounding, krylov)
        tolerance = noise if tol is None else full(x.type, tol)
        magnitude = p.absolute(residual)
        size = reduce_sum(magnitude) + reduce_sum(noise)
        # An infinite Jacobian would excuse any residual. Only an exact root may have one.
        excess = p.where(is_finite(size), reduce_sum(p.relu(magnitude - tolerance)), torch.nan)
        excess = p.where(p.eq(reduce_sum(magnitude), 0), 0, excess)
        is_better = p.lt(excess, old.excess * (1 - old.fraction * _ARMIJO))
        is_needed = all_of(is_better, p.gt(excess, 0))
        step = solve(residual if krylov is None else choose(is_needed, residual, full(x.type, 0)))
        new = _Search(
            choose(is_better, x, old.x),
            choose(is_better, step, old.step),
            p.where(is_better, 1, old.fraction * 0.5),
            p.where(is_better, excess, old.excess),
            p.where(is_better, size, old.size),
            p.where(p.eq(old.points, 0), size, old.first_size),
            old.points + p.cast(is_better, old.points.dtype),
        )
        can_step = all_of(is_needed, is_finite(_mean_magnitude(step)), p.le(new.points, max_steps))
        # If even a negligible step fails, the function's own rounding errors have taken over.
        is_exhausted = any_of(is_negligible(old.step, old.x), p.lt(old.fraction, eps**2))
        return new, p.where(is_better, can_step, p.bitwise_not(is_exhausted))

    infinity = scalar(x0, torch.inf)
    first = _Search(x0, full(x0.type, 0), scalar(x0, 1), *[infinity] * 3, counter(x0, 0))
    last = iterate(advance, first, full(infinity.type.with_dtype(torch.bool), True))
    has_started = p.gt(last.points, 0)
    has_converged = p.eq(last.excess, 0)
    if tol is None:
        # Terms of size 1 that cancel, as in `exp(x) - 1`, hide a root's last digits near zero.
        has_stalled = any_of(p.lt(last.fraction, 1), p.gt(last.points, MAX_STEPS // 2))
        is_hidden = all_of(has_stalled, p.le(_mean_magnitude(last.step), 64 * eps))
        is_close = all_of(has_started, any_of(is_negligible(last.step, last.x), is_hidden))
        is_lost = has_run_away(x0, last.x, last.first_size, last.size)
        has_converged = all_of(any_of(has_converged, is_close), p.bitwise_not(is_lost))
    no_step = Failure.SINGULAR if krylov is None else Failure.NO_NEWTON_STEP
    code = failure(
        has_converged,
        (p.bitwise_not(has_started), Failure.NOT_FINITE),
        (p.bitwise_not(is_finite(_mean_magnitude(last.step))), no_step),
        (p.gt(last.points, max_steps), Failure.STEP_LIMIT),
        otherwise=Failure.NO_DESCENT,
    )
    return Solution(last.x, code, max_norm(applied(function, closure)(last.x)))


def _mean_magnitude(x: Value) -> Value:
    """Emit a norm that takes fewer instructions than `max_norm`, which must look for NaN."""
    return reduce_sum(p.absolute(x)) * scalar(x, 1 / x.shape[0])


# Each returns the residual at a point, the error that `rounding` in the unknowns gives to each of
# its elements, and a function that solves with the Jacobian. That gives NaN or inf if it fails.


def _dense(
    function: Graph, point: Sequence[Value], rounding: Value, _: Krylov | None
) -> tuple[Value, Value, VectorFunction]:
    residual, jacobian = value_and_jacobian(function, point)

    def solve(b: Value) -> Value:
        return reshape(Solve().emit(jacobian, reshape(b, (*b.shape, 1)))[0], b.shape)

    return residual, matvec(p.absolute(jacobian), rounding), solve


def _matrix_free(
    function: Graph, point: Sequence[Value], rounding: Value, krylov: Krylov | None
) -> tuple[Value, Value, VectorFunction]:
    assert krylov is not None
    product = jacobian_product(function, point, transposed=False)
    settings = krylov._replace(target=_FORCING, accepted=_LEAST_GAIN)

    def solve(b: Value) -> Value:
        step, code, _ = solve_iteratively(product, lambda v: v, b, settings)
        return choose(p.eq(code, 0), step, full(b.type, torch.nan))

    # Irregular weights keep the terms of a row from cancelling, as a stencil's would.
    positions = p.cast(Iota(rounding.shape[0], rounding.type.device)(), rounding.dtype)
    noise = p.absolute(product(rounding * p.cos(positions * 2.4)))
    return applied(function, point[1:])(point[0]), noise, solve
