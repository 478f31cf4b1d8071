"""Fixed-point iteration with Anderson acceleration, of type II."""

from typing import NamedTuple

import torch

from plait.ir import Value
from plait.ir.sizes import fixed
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.contraction import contract
from plait.ops.convergence import Failure
from plait.ops.layout import reshape
from plait.ops.linalg import Solve
from plait.transforms.solvers.iteration import (
    Solution,
    VectorFunction,
    all_of,
    any_of,
    choose,
    counter,
    dot,
    failure,
    has_run_away,
    is_finite,
    iterate,
    matvec,
    max_norm,
    over,
    pushed,
    scalar,
    times,
    vecmat,
)

MAX_STEPS = 10_000
_MEMORY = 5
# How many steps may pass without a new lowest residual: near the rounding error, and anywhere.
_PATIENCE_WHEN_CLOSE, _PATIENCE = 6, 1000


class _Iterates(NamedTuple):
    trial: Value  # the next point
    is_plain: Value  # whether that is `image`, with no extrapolation
    x: Value  # the latest point that was accepted
    image: Value  # the function's value there
    image_changes: Value  # between accepted points, in rows, scaled as `residual_changes` are
    residual_changes: Value
    usable: Value  # 1 for each of those rows since the last failed extrapolation, and else 0
    lowest: Value  # the lowest squared residual so far
    idle: Value  # the steps since then
    first_size: Value
    steps: Value


def anderson(
    function: VectorFunction, x0: Value, tol: float | None, max_steps: int, eps: float
) -> Solution:
    """Emit a fixed point of `function`, starting at `x0`. `eps` is the function's precision.

    An extrapolation that does not lower the residual is replaced by a plain step, so the method
    converges wherever `function` is a contraction.
    """
    memory = fixed(x0.shape[0]) if x0.shape[0] < _MEMORY else _MEMORY
    # A fixed point at zero has no rounding error, and is measured against the start.
    least = p.minimum(max_norm(x0), 1) * eps**2

    def is_within_tolerance(size: Value, scale: Value, has_stalled: Value) -> Value:
        if tol is not None:
            return p.le(size, p.maximum(scale, 1) * tol)
        # The function's own rounding errors may be well above those of its result.
        loose = scale * eps ** (2 / 3) + 4 * eps
        return p.le(size, p.where(has_stalled, loose, scale * (4 * eps) + least))

    def advance(old: _Iterates, count: Value) -> tuple[_Iterates, Value]:
        image = function(old.trial)
        residual, old_residual = image - old.trial, old.image - old.x
        square = dot(residual, residual)
        is_kept = any_of(old.is_plain, p.lt(square, dot(old_residual, old_residual)))
        kept_x, kept_image = choose(is_kept, old.trial, old.x), choose(is_kept, image, old.image)
        residual = kept_image - kept_x
        change = residual - old_residual
        length = max_norm(change)
        image_changes = pushed(over(kept_image - old.image, length), old.image_changes)
        residual_changes = pushed(over(change, length), old.residual_changes)
        is_telling = all_of(p.gt(count, 0), p.gt(length, 0))
        usable = pushed(p.cast(is_telling, x0.dtype), times(p.cast(is_kept, x0.dtype), old.usable))
        weights = _least_squares(residual_changes, usable, residual)
        is_lowest, size = p.lt(square, old.lowest), max_norm(residual)
        new = _Iterates(
            kept_image - vecmat(weights, image_changes),
            p.eq(max_norm(weights), 0),
            kept_x,
            kept_image,
            image_changes,
            residual_changes,
            usable,
            p.where(is_lowest, square, old.lowest),
            p.where(is_lowest, 0, old.idle + 1),
            p.where(p.eq(count, 0), size, old.first_size),
            count,
        )
        has_stalled = p.ge(new.idle, _PATIENCE_WHEN_CLOSE)
        is_done = is_within_tolerance(size, max_norm(new.x), has_stalled)
        has_time = all_of(p.lt(count, max_steps), p.lt(new.idle, _PATIENCE))
        return new, all_of(p.bitwise_not(is_done), is_finite(size), has_time)

    true = full(x0.type.with_shape(()).with_dtype(torch.bool), True)
    rows, infinity = full(x0.type.with_shape((memory, *x0.shape)), 0), scalar(x0, torch.inf)
    none, zero = full(x0.type.with_shape((memory,)), 0), counter(x0, 0)
    first = _Iterates(x0, true, x0, x0, rows, rows, none, infinity, zero, infinity, zero)
    last = iterate(advance, first, true)
    size, scale = max_norm(last.image - last.x), max_norm(last.x)
    is_late = p.ge(last.steps, max_steps)
    has_stalled = any_of(is_late, p.ge(last.idle, _PATIENCE_WHEN_CLOSE))
    is_lost = has_run_away(x0, last.x, last.first_size, size + scale * eps)
    code = failure(
        all_of(
            is_within_tolerance(size, scale, has_stalled), is_finite(size), p.bitwise_not(is_lost)
        ),
        (p.bitwise_not(is_finite(size)), Failure.NOT_FINITE),
        (is_late, Failure.STEP_LIMIT),
        otherwise=Failure.NO_CONTRACTION,
    )
    return Solution(last.x, code, size)


def _least_squares(rows: Value, usable: Value, b: Value) -> Value:
    """Emit the weights with which the `usable` ones of `rows` come closest to `b`."""
    gram = contract(rows, "in", rows, "jn", "ij") * contract(usable, "i", usable, "j", "ij")
    # Successive rows are nearly parallel, so the normal equations need damping.
    damping = torch.finfo(b.dtype).eps ** 0.75
    damped = gram + p.identity_matrices(gram.type) * (gram + 1) * damping
    weights, _ = Solve().emit(damped, reshape(matvec(rows, b) * usable, (rows.shape[0], 1)))
    return reshape(weights, rows.shape[:1])
