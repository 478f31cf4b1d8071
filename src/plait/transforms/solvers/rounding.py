"""Telling a residual that is only rounding error from one that shows a wrong answer."""

from typing import NamedTuple

import torch

from plait.ir import Graph, Value
from plait.ops import pointwise as p
from plait.ops.constants import Iota
from plait.transforms.analysis import dependents
from plait.transforms.solvers.iteration import VectorFunction, all_of, max_norm


class Precision(NamedTuple):
    """The machine epsilons of a problem, and the relative tolerances that follow from them."""

    eps: float  # of the unknowns
    coarsest: float  # of any value that the function computes from them, as under autocast

    @staticmethod
    def of(function: Graph, eps: float) -> "Precision":
        """Return the precision of a flat graph in its first input, whose own is `eps`."""
        values = dependents(function, [True])
        dtypes = {x.dtype for x in values if x.type.is_differentiable}
        return Precision(eps, max(eps, *[torch.finfo(dtype).eps for dtype in dtypes]))

    @property
    def rounding(self) -> float:
        """The error of a short computation. An iteration aims for this."""
        return 4 * self.eps

    @property
    def noise(self) -> float:
        """The error of a long computation. An iteration that has stalled may end with this."""
        return self.coarsest**0.75

    @property
    def half(self) -> float:
        """An error in half of the digits, beyond which no result is accepted."""
        return self.coarsest**0.5

    def floor(self, x0: Value) -> Value:
        """Emit a size that counts as zero. A solution of zero has no scale but the start's."""
        return p.minimum(max_norm(x0), 1) * self.eps**3

    def has_run_away(self, x0: Value, x: Value, first_residual: Value, error: Value) -> Value:
        """Emit whether an iteration has only seemed to converge, by moving far from its start.

        That is so if the rounding `error` of the residual at `x` could hide much of the first one.
        """
        is_far = p.gt(max_norm(x - x0), max_norm(x0) + self.half)
        return all_of(is_far, p.gt(error * min(16, 0.01 / self.eps), first_residual))


def irregular(x: Value, wave: p.Pointwise = p.cos) -> Value:
    """Emit `x` times weights in [-1, 1] with no pattern, so that a row cannot cancel."""
    golden_angle = 2.399963
    return x * wave(p.cast(Iota(x.shape[0], x.type.device)(), x.dtype) * golden_angle)


def magnified(product: VectorFunction, errors: Value) -> Value:
    """Emit an estimate of `|A| @ errors`, from two products with `A`."""
    first, second = (p.absolute(product(irregular(errors, wave))) for wave in (p.cos, p.sin))
    return first + second
