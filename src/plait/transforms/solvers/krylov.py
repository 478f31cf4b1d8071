"""Conjugate gradients and GMRES, which solve `A x = b` by products with `A` alone."""

from typing import NamedTuple

from plait.ir import Value
from plait.ir.sizes import estimate, fixed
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

# GMRES keeps as many vectors as have this many elements in all, but never fewer than the minimum.
_BASIS_ELEMENTS, _SHORTEST_RESTART = 2**17, 30


class Krylov(NamedTuple):
    """The settings of a solve. Both tolerances are on `|b - A x| / |b|`."""

    method: str  # "cg" or "gmres"
    target: float  # at which the iteration stops
    accepted: float  # above which it has failed. Rounding can put `target` out of reach.
    max_steps: int | None = None
    restart: int | None = None


def solve_iteratively(
    product: VectorFunction, preconditioner: VectorFunction, b: Value, settings: Krylov
) -> Solution:
    """Emit the solution of `product(x) == b`. Its residual is relative to `b`."""
    size = max_norm(b)
    scaled = over(b, size)  # so that no inner product overflows or underflows
    b_norm = norm(scaled)
    max_steps = settings.max_steps
    limit = counter(b, 10 * b.shape[0] + 1000 if max_steps is None else max_steps)
    method = _conjugate_gradients if settings.method == "cg" else _gmres
    x, residual, steps = method(product, preconditioner, scaled, limit, settings)
    relative = over(residual, b_norm)
    code = failure(
        p.le(relative, settings.accepted),
        (p.bitwise_not(is_finite(size)), Failure.NOT_FINITE),
        (p.ge(steps, limit), Failure.STEP_LIMIT),
        otherwise=Failure.CG_STALLED if settings.method == "cg" else Failure.GMRES_STALLED,
    )
    return Solution(times(size, x), code, relative)


class _Descent(NamedTuple):
    x: Value
    residual: Value
    direction: Value
    energy: Value  # the residual's inner product with its preconditioned self
    steps: Value


def _conjugate_gradients(
    product: VectorFunction,
    preconditioner: VectorFunction,
    b: Value,
    limit: Value,
    settings: Krylov,
) -> tuple[Value, Value, Value]:
    """Emit the solution, the norm of its true residual, and the number of steps."""
    # The residual that the recurrence gives drifts from the true one, so it needs a margin.
    target = dot(b, b) * (settings.target / 2) ** 2

    def step(old: _Descent, count: Value) -> tuple[_Descent, Value]:
        image = product(old.direction)
        length = old.energy / dot(old.direction, image)
        # At a breakdown the last iterate stays, so that the error can give its residual.
        is_sound = is_finite(p.absolute(length))
        length = p.where(is_sound, length, 0)
        residual = old.residual - times(length, image)
        z = preconditioner(residual)
        energy = dot(residual, z)
        direction = z + times(energy / old.energy, old.direction)
        new = _Descent(old.x + times(length, old.direction), residual, direction, energy, count + 1)
        return new, all_of(is_sound, p.gt(dot(residual, residual), target), p.lt(new.steps, limit))

    z = preconditioner(b)
    first = _Descent(full(b.type, 0), b, z, dot(b, z), counter(b, 0))
    last = iterate(step, first, all_of(p.gt(dot(b, b), target), p.gt(limit, 0)))
    return last.x, norm(b - product(last.x)), last.steps


class _Restart(NamedTuple):
    x: Value
    residual: Value
    size: Value
    steps: Value


def _gmres(
    product: VectorFunction,
    preconditioner: VectorFunction,
    b: Value,
    limit: Value,
    settings: Krylov,
) -> tuple[Value, Value, Value]:
    """Emit the solution, the norm of its true residual, and the number of steps."""
    b_norm = norm(b)
    target, accepted = b_norm * settings.target, b_norm * settings.accepted
    restart = settings.restart or max(_SHORTEST_RESTART, _BASIS_ELEMENTS // estimate(b.shape[0]))
    restart = fixed(b.shape[0]) if b.shape[0] < restart else restart

    def step(old: _Restart, _: Value) -> tuple[_Restart, Value]:
        budget = p.minimum(limit - old.steps, restart)
        change, predicted, steps = _cycle(
            lambda z: product(preconditioner(z)), old.residual, target, restart, budget
        )
        x = old.x + preconditioner(change)
        residual = b - product(x)
        size = norm(residual)
        is_better = p.lt(size, old.size)
        new = _Restart(
            choose(is_better, x, old.x),
            residual,
            p.where(is_better, size, old.size),
            old.steps + steps,
        )
        # Where the prediction is too low, rounding has taken over, and another cycle gains little.
        is_done = any_of(p.le(size, target), all_of(p.le(predicted, target), p.le(size, accepted)))
        has_gained = p.lt(size, old.size * 0.999)
        return new, all_of(p.bitwise_not(is_done), has_gained, p.lt(new.steps, limit))

    first = _Restart(full(b.type, 0), b, b_norm, counter(b, 0))
    last = iterate(step, first, all_of(p.gt(b_norm, target), p.gt(limit, 0)))
    return last.x, last.size, last.steps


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


def _cycle(
    product: VectorFunction, b: Value, target: Value, restart: int, budget: Value
) -> tuple[Value, Value, Value]:
    """Emit the minimiser of `|b - A x|` in a Krylov space, that norm, and the number of steps.

    This is the adaptive simpler GMRES of Jiránek and Rozložník. It orthogonalizes the images of the
    basis, so it needs none of the Givens rotations, which would be a third level of loops.
    """
    zero, nothing = scalar(b, 0), full(b.type.with_shape((restart,)), 0)

    def step(old: _Subspace, count: Value) -> tuple[_Subspace, Value]:
        image = product(old.following)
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
    return x, last.size, last.steps
