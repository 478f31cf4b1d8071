"""Conjugate gradients and GMRES, which solve `A x = b` by products with `A` alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from plait.ir import Value
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.convergence import Failure
from plait.ops.layout import reduce_sum, reshape
from plait.ops.linalg import TriangularSolve
from plait.ops.reductions import Cumsum
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    any_of,
    choose,
    counter,
    dot,
    failure,
    is_finite,
    iterate,
    matvec,
    max_norm,
    norm,
    over,
    pushed,
    scalar,
    times,
    vecmat,
)
from plait.transforms.solvers.rounding import Precision, magnified

# GMRES first restarts after few steps, which keeps them cheap. Once a cycle shrinks the residual by
# less than the factor, it keeps as many vectors as have `_BASIS_ELEMENTS` in all.
_SHORT_RESTART, _SHORT_GAIN, _BASIS_ELEMENTS, _LEAST_RESTART = 20, 0.1, 2**20, 30
_LEAST_GAIN = 0.999
# A residual is put down to rounding if it is within a multiple of the estimated error of `A x`,
# and that is at most a share of `b`.
_MOST_ROUNDINGS, _MOST_ROUNDING_SHARE = 4, 0.1

# From a right-hand side, a residual norm to aim for and a number of steps, to an approximate
# solution, the norm that the method's recurrence predicts for its residual, and the steps taken.
_Cycle = Callable[[Value, Value, Value], tuple[Value, Value, Value]]


class Krylov(NamedTuple):
    """The settings of a solve."""

    method: str  # "cg" or "gmres"
    precision: Precision
    max_steps: int | None = None
    is_well_conditioned: bool = False  # whether short restarts are enough


class _Refinement(NamedTuple):
    x: Value
    residual: Value
    size: Value
    steps: Value
    is_done: Value


def solve_iteratively(
    product: VectorFunction,
    preconditioner: VectorFunction,
    b: Value,
    settings: Krylov,
    tol: Value | None = None,
) -> Solution:
    """Emit the solution of `product(x) == b`. Its residual, like `tol`, is relative to `b`."""
    size, precision = max_norm(b), settings.precision
    b = over(b, size)  # so that no inner product overflows or underflows
    b_norm, max_steps = norm(b), settings.max_steps
    limit = counter(b, 10 * b.shape[0] + 10_000 if max_steps is None else max_steps)
    target = b_norm * (precision.coarsest**0.8 if tol is None else tol)
    accepted = b_norm * precision.half if tol is None else target

    def goes_on(state: _Refinement) -> Value:
        return all_of(p.bitwise_not(state.is_done), p.lt(state.steps, limit))

    def refined(first: _Refinement, cycle: _Cycle, gain: float) -> _Refinement:
        """Emit cycles on the true residual, for as long as each shrinks it by the factor `gain`."""

        def step(old: _Refinement, _: Value) -> tuple[_Refinement, Value]:
            change, predicted, steps = cycle(old.residual, target, limit - old.steps)
            x = old.x + change
            residual = b - product(x)
            size = norm(residual)
            is_better, has_arrived = p.lt(size, old.size), p.le(predicted, target)
            # Where the prediction is too low, rounding has taken over.
            is_rounding = any_of(p.le(size, accepted), p.gt(size, old.size * 0.5))
            new = _Refinement(
                choose(is_better, x, old.x),
                choose(is_better, residual, old.residual),
                p.where(is_better, size, old.size),
                old.steps + steps,
                any_of(p.le(size, target), all_of(has_arrived, is_rounding)),
            )
            return new, all_of(goes_on(new), p.lt(size, old.size * gain))

        return iterate(step, first, goes_on(first))

    last = _Refinement(full(b.type, 0), b, b_norm, counter(b, 0), p.le(b_norm, target))
    if settings.method == "cg":
        last = refined(last, partial(_conjugate_gradients, product, preconditioner), _LEAST_GAIN)
    else:
        for restart, gain in _restarts(estimate(b.shape[0]), settings.is_well_conditioned):
            last = refined(last, partial(_gmres, product, preconditioner, restart), gain)
    has_converged = p.le(last.size, accepted)
    if tol is None:
        error = norm(magnified(product, last.x * precision.coarsest))
        is_solvable = p.le(error, b_norm * _MOST_ROUNDING_SHARE)
        is_rounding = all_of(is_solvable, p.le(last.size, error * _MOST_ROUNDINGS))
        has_converged = any_of(has_converged, is_rounding)
    code = failure(
        has_converged,
        (p.bitwise_not(is_finite(size)), Failure.NOT_FINITE),
        (p.ge(last.steps, limit), Failure.STEP_LIMIT),
        otherwise=Failure.CG_STALLED if settings.method == "cg" else Failure.GMRES_STALLED,
    )
    return Solution(times(size, last.x), code, over(last.size, b_norm))


def _restarts(size: int, is_well_conditioned: bool) -> list[tuple[int, float]]:
    """Return the length of a cycle in each phase of GMRES, and the gain that continues it."""
    if is_well_conditioned or size <= _LEAST_RESTART:
        return [(min(size, _SHORT_RESTART if is_well_conditioned else size), _LEAST_GAIN)]
    longest = min(size, max(_LEAST_RESTART, _BASIS_ELEMENTS // size))
    return [(_SHORT_RESTART, _SHORT_GAIN), (longest, _LEAST_GAIN)]


class _Descent(NamedTuple):
    x: Value
    residual: Value
    square: Value
    direction: Value
    energy: Value  # the residual's inner product with its preconditioned self
    steps: Value


def _conjugate_gradients(
    product: VectorFunction, preconditioner: VectorFunction, b: Value, target: Value, budget: Value
) -> tuple[Value, Value, Value]:
    """Emit a `_Cycle` of conjugate gradients."""
    # The residual that the recurrence gives drifts from the true one, so it needs a margin.
    least = target * target * 0.25

    def step(old: _Descent, count: Value) -> tuple[_Descent, Value]:
        image = product(old.direction)
        length = old.energy / dot(old.direction, image)
        # At a breakdown the last iterate stays, so that the error can give its residual.
        is_sound = is_finite(p.absolute(length))
        length = p.where(is_sound, length, 0)
        x, residual = old.x + times(length, old.direction), old.residual - times(length, image)
        z = preconditioner(residual)
        energy = dot(residual, z)
        direction = z + times(energy / old.energy, old.direction)
        new = _Descent(x, residual, dot(residual, residual), direction, energy, count + 1)
        return new, all_of(is_sound, p.gt(new.square, least), p.lt(new.steps, budget))

    z = preconditioner(b)
    first = _Descent(full(b.type, 0), b, dot(b, b), z, dot(b, z), counter(b, 0))
    last = iterate(step, first, all_of(p.gt(norm(b), target), p.gt(budget, 0)))
    return last.x, p.sqrt(last.square), last.steps


class _Subspace(NamedTuple):
    """A Krylov space. Its arrays have the latest step first, and unused rows last.

    With the basis in the rows of `Z`, `A @ Z.T == images.T @ factor`. Each vector of the basis is
    either the residual before its step, scaled, or the step before's image. So `Z` is not kept.
    """

    images: Value  # orthonormal
    factor: Value  # lower triangular
    weights: Value  # what each step took from the residual, as a multiple of its image
    scales: Value  # of the residual in each vector of the basis, or 0 where that is an image
    residual: Value
    size: Value
    following: Value  # the next vector of the basis
    scale: Value  # its entry for `scales`
    steps: Value


def _gmres(
    product: VectorFunction,
    preconditioner: VectorFunction,
    restart: int,
    b: Value,
    target: Value,
    budget: Value,
) -> tuple[Value, Value, Value]:
    """Emit a `_Cycle` of GMRES, of at most `restart` steps, preconditioned on the right.

    This is the adaptive simpler GMRES of Jiránek and Rozložník. It orthogonalizes the images of the
    basis, so it needs none of the Givens rotations, which would be a third level of loops.
    """
    budget = p.minimum(budget, restart)
    zero, nothing = scalar(b, 0), full(b.type.with_shape((restart,)), 0)

    def step(old: _Subspace, count: Value) -> tuple[_Subspace, Value]:
        image = product(preconditioner(old.following))
        first_pass = matvec(old.images, image)
        image = image - vecmat(first_pass, old.images)
        second_pass = matvec(old.images, image)  # one pass of Gram-Schmidt loses orthogonality
        image = image - vecmat(second_pass, old.images)
        is_sound = p.gt(length := norm(image), 0)
        length = p.where(is_sound, length, 1)
        image = over(image, length)
        weight = dot(image, old.residual)
        residual = old.residual - times(weight, image)
        size = norm(residual)
        column = pushed(length, first_pass + second_pass)
        # A residual that has hardly changed would make the basis ill-conditioned.
        has_changed = p.lt(size, old.size * 0.9)
        new = _Subspace(
            pushed(image, old.images),
            pushed(column, pushed(nothing, old.factor), dim=1),
            pushed(weight, old.weights),
            pushed(old.scale, old.scales),
            residual,
            size,
            choose(has_changed, over(residual, size), image),
            p.where(has_changed, 1 / size, 0),
            count + 1,
        )
        return new, all_of(is_sound, p.gt(size, target), p.lt(new.steps, budget))

    size = norm(b)
    first = _Subspace(
        full(b.type.with_shape((restart, *b.shape)), 0),
        p.identity_matrices(b.type.with_shape((restart, restart))),
        nothing,
        nothing,
        b,
        size,
        over(b, size),
        1 / size,
        counter(b, 0),
    )
    last = iterate(step, first, all_of(p.gt(size, target), p.gt(budget, 0)))
    mix = TriangularSolve(upper=False)(last.factor, reshape(last.weights, (restart, 1)))
    mix = reshape(mix, (restart,))
    # The residual before a step is the last one, plus what that step and the later ones took.
    of_residuals = mix * last.scales
    of_images = pushed(zero, p.where(p.eq(last.scales, 0), mix, 0))
    of_images = of_images + last.weights * Cumsum(0, reverse=True)(of_residuals)
    x = vecmat(of_images, last.images) + times(reduce_sum(of_residuals), last.residual)
    return preconditioner(x), last.size, last.steps
