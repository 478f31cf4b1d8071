"""Comparing a kernel's first results with ATen's, since no test has run the kernel on a GPU."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from plait.ops.base import Runner

_TRIALS = 3
_MOST_NOISE = 16  # times the change in ATen's own results, when its inputs change by rounding


def difference(
    results: Sequence[Tensor], on_aten: Runner, inputs: Sequence[Tensor], tolerance: float
) -> str:
    """Return how `results` differ from `on_aten(*inputs)` by more than rounding, or "".

    An error may be `tolerance` times an output's largest element. A larger one is also accepted if
    ATen's own results are as sensitive, as where terms cancel or a matrix is nearly singular.
    """
    expected = on_aten(*inputs)
    errors = list(map(_largest_error, results, expected))
    limits = [tolerance * _largest(y) if y.is_floating_point() else 0 for y in expected]
    for trial in range(_TRIALS):
        if all(error <= limit for error, limit in zip(errors, limits)):
            return ""
        with contextlib.suppress(Exception):  # a guard or a factorisation may now fail
            noise = map(_largest_error, on_aten(*_perturbed(inputs, trial)), expected)
            limits = [max(limit, _MOST_NOISE * each) for limit, each in zip(limits, noise)]
    wrong = [(error, y) for error, limit, y in zip(errors, limits, expected) if error > limit]
    if not wrong:
        return ""
    error, y = wrong[0]
    return f"a result of shape {list(y.shape)} differs from ATen's by {error:.3g}"


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def _largest_error(got: Tensor, want: Tensor) -> float:
    """Compare where `want` is finite. A kernel keeps a structural zero that ATen makes NaN."""
    if not want.is_floating_point():
        return float((got != want).any())
    errors = (got - want).abs().nan_to_num(torch.inf, torch.inf)
    return float(errors.where(want.isfinite(), 0).max())


def _perturbed(inputs: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Move each float a few places towards zero, which keeps a derived index within its table."""
    generator, moved = torch.Generator().manual_seed(seed), []
    for x in inputs:
        if x.is_floating_point():
            places = torch.randint(8, x.shape, generator=generator, dtype=torch.int8, device="cpu")
            x = x * (1 - places.to(x) * torch.finfo(x.dtype).eps)
        moved.append(x)
    return moved
