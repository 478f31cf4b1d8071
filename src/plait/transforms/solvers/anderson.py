"""Fixed-point iteration with Anderson acceleration, of type II."""

from typing import NamedTuple

import torch

from plait.ir import Value
from plait.ir.sizes import estimate
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.contraction import contract
from plait.ops.convergence import Failure
from plait.ops.layout import expand, reshape
from plait.ops.linalg import Det
from plait.ops.reductions import Extremum
from plait.ops.slicing import concat, narrow, select
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    any_of,
    choose,
    counter,
    dot,
    excess,
    failure,
    is_finite,
    iterate,
    matvec,
    max_norm,
    over,
    pushed,
    scalar,
    solved,
    times,
    truth,
    vecmat,
)
from plait.transforms.solvers.rounding import Precision

MAX_STEPS = 10_000
_MEMORY = 5
# How many steps may pass without a new lowest residual: if each element of it is near its rounding
# error, if all are near the largest one's, and in any case.
_SHORT_PATIENCE, _LONG_PATIENCE, _MOST_PATIENCE = 6, 100, 1000


class _Secants(NamedTuple):
    """The changes between the latest points, latest first. They are a linear model of the function.

    Each pair is scaled so that the change in the residual has size 1.
    """

    images: Value  # the changes in the function's value, in rows
    residuals: Value  # the changes in that value less the point
    gram: Value  # `residuals @ residuals.T`
    cross: Value  # `residuals @ images.T`
    usable: Value  # 1 for each pair since the last failed extrapolation, and else 0

    def updated(self, image: Value, residual: Value, is_usable: Value, keeps: Value) -> "_Secants":
        """Add a pair of changes. The earlier ones stay usable if `keeps`."""
        size = max_norm(residual)
        image, residual = over(image, size), over(residual, size)
        images, residuals = pushed(image, self.images), pushed(residual, self.residuals)
        overlaps = matvec(residuals, residual)
        flags = [p.cast(x, size.dtype) for x in (all_of(is_usable, p.gt(size, 0)), keeps)]
        return _Secants(
            images,
            residuals,
            _bordered(self.gram, overlaps, overlaps),
            _bordered(self.cross, matvec(images, residual), matvec(residuals, image)),
            pushed(flags[0], times(flags[1], self.usable)),
        )

    def _damped(self, matrix: Value) -> Value:
        """Emit the usable part of a matrix of overlaps. Nearly parallel rows need the damping."""
        used = matrix * contract(self.usable, "i", self.usable, "j", "ij")
        damping = (p.absolute(used) + 1) * torch.finfo(used.dtype).eps ** 0.75
        unused = expand(1 - self.usable, used.shape)
        return used + p.identity_matrices(used.type) * (damping + unused)

    def weights(self, residual: Value) -> Value:
        """Emit the combination of the changes in the residual that comes closest to `residual`."""
        return solved(self._damped(self.gram), matvec(self.residuals, residual) * self.usable)

    def attract(self) -> Value:
        """Emit false if the model has a real eigenvalue above 1, as far as two signs can tell."""
        projected = self._damped(self.gram - self.cross)  # of the identity less the Jacobian
        is_latest_stable = p.gt(select(select(projected, 0, 0), 0, 0), 0)
        if self.usable.shape == (1,):
            return is_latest_stable
        return all_of(is_latest_stable, p.gt(Det()(projected), 0))


def _bordered(matrix: Value, row: Value, column: Value) -> Value:
    """Emit `matrix` with a new first row and column, and without its last ones."""
    if (kept := matrix.shape[0] - 1) == 0:
        return reshape(row, (1, 1))
    rest = pushed(narrow(row, 0, 1, kept), narrow(matrix, 1, 0, kept))
    return concat([reshape(column, (kept + 1, 1)), rest], 1)


class _Iterates(NamedTuple):
    trial: Value  # the next point
    is_plain: Value  # whether that is `image`, with no extrapolation
    x: Value  # the latest point that was accepted
    image: Value  # the function's value there
    square: Value  # of the residual there
    secants: _Secants
    lowest: Value  # the lowest `excess` of a residual so far
    idle: Value  # the steps since then
    first_residual: Value
    has_diverged: Value
    steps: Value


def anderson(
    function: VectorFunction, x0: Value, tol: Value | None, max_steps: int, precision: Precision
) -> Solution:
    """Emit a fixed point of `function`, starting at `x0`.

    Unguarded, the method finds any root of `function(x) - x`, where a plain loop finds one that
    attracts. So an extrapolation is replaced by a plain step if it heads for a point that repels,
    or if it fails to lower the residual.
    """
    memory, floor = min(_MEMORY, estimate(x0.shape[0])), precision.floor(x0)

    def merit(x: Value, residual: Value, relative: float) -> Value:
        """Emit the `excess` of a residual over `tol`, or else over a `relative` error in `x`."""
        if tol is not None:
            return excess(p.absolute(residual), expand(tol, x.shape))
        # An element near zero inherits the others' errors, but a large one must not hide the rest.
        least = p.minimum(max_norm(x), 1) * relative + floor
        return excess(p.absolute(residual), p.absolute(x) * relative + expand(least, x.shape))

    def has_settled(state: _Iterates) -> Value:
        """Emit whether the residual has stopped falling, at a size that rounding errors explain."""
        residual = state.image - state.x
        is_small = p.eq(merit(state.x, residual, precision.noise), 0)
        has_paused = any_of(p.ge(state.idle, _SHORT_PATIENCE), p.ge(state.steps, max_steps))
        if tol is not None:
            return is_small
        # The absolute part is for terms of size 1 that cancel. A steady drift is no such noise.
        size, noise = max_norm(residual), max_norm(state.x) * precision.noise
        is_steady = any_of(
            p.lt(size * 2, state.first_residual), p.le(max_norm(state.x - x0), noise * 8)
        )
        is_hidden = all_of(p.le(size, noise + precision.eps), is_steady)
        return any_of(
            all_of(is_small, has_paused), all_of(is_hidden, p.ge(state.idle, _LONG_PATIENCE))
        )

    def advance(old: _Iterates, count: Value) -> tuple[_Iterates, Value]:
        image = function(old.trial)
        square = dot(image - old.trial, image - old.trial)
        is_kept = any_of(old.is_plain, p.lt(square, old.square))
        x, image = choose(is_kept, old.trial, old.x), choose(is_kept, image, old.image)
        residual = image - x
        changes = image - old.image, residual - (old.image - old.x)
        secants = old.secants.updated(*changes, p.gt(count, 0), is_kept)
        size, surplus = max_norm(residual), merit(x, residual, precision.rounding)
        first_residual = p.where(p.eq(count, 0), size, old.first_residual)
        # Where the plain loop has no answer, any fixed point will do.
        has_diverged = any_of(old.has_diverged, p.gt(size * precision.eps, first_residual))
        weights = secants.weights(residual)
        is_bold = all_of(any_of(secants.attract(), has_diverged), p.gt(max_norm(weights), 0))
        drop = vecmat(choose(is_bold, weights, full(weights.type, 0)), secants.images)
        share = p.where(has_diverged, 1, _share_that_stays_positive(x, image, drop))
        is_lowest = p.lt(surplus, old.lowest)
        new = _Iterates(
            image - times(share, drop),
            p.bitwise_not(is_bold),
            x,
            image,
            p.where(is_kept, square, old.square),
            secants,
            p.where(is_lowest, surplus, old.lowest),
            p.where(is_lowest, 0, old.idle + 1),
            first_residual,
            has_diverged,
            count,
        )
        has_time = all_of(p.lt(count, max_steps), p.lt(new.idle, _MOST_PATIENCE))
        is_open = all_of(p.gt(surplus, 0), p.bitwise_not(has_settled(new)))
        return new, all_of(is_open, is_finite(size), has_time)

    rows, square, flags = (
        full(x0.type.with_shape(shape), 0)
        for shape in [(memory, *x0.shape), (memory, memory), (memory,)]
    )
    true, infinity, zero = truth(x0), scalar(x0, torch.inf), counter(x0, 0)
    secants = _Secants(rows, rows, square, square, flags)
    false = p.bitwise_not(true)
    first = _Iterates(x0, true, x0, x0, infinity, secants, infinity, zero, infinity, false, zero)
    last = iterate(advance, first, true)
    size, error = max_norm(last.image - last.x), max_norm(last.x) * precision.eps
    has_converged = all_of(
        any_of(p.eq(last.lowest, 0), has_settled(last)),
        is_finite(size),
        p.bitwise_not(precision.has_run_away(x0, last.x, last.first_residual, error)),
    )
    code = failure(
        has_converged,
        (p.bitwise_not(is_finite(size)), Failure.NOT_FINITE),
        (p.ge(last.steps, max_steps), Failure.STEP_LIMIT),
        otherwise=Failure.NO_CONTRACTION,
    )
    return Solution(last.x, code, size)


def _share_that_stays_positive(x: Value, image: Value, drop: Value) -> Value:
    """Emit how much of `drop` to subtract from `image`: all, unless the iterates stay positive.

    Many functions are meant for such points. Shortening the whole step, and not single elements,
    keeps any sum that the function conserves.
    """
    is_positive = p.ge(Extremum((0,), largest=False)(p.minimum(x, image)), 0)
    worst = Extremum((0,), largest=True)(p.where(p.gt(image, 0), drop / image, 0))
    return p.where(all_of(is_positive, p.gt(worst, 1)), 0.9 / worst, 1)
