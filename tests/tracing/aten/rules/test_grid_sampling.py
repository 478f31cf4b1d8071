"""`grid_sample` has derivatives of every order, also where PyTorch has only the first."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plait
from plait.tracing.aten.rules.grid_sampling import sampling_backward

CASES = [(3, "bilinear", "reflection"), (2, "nearest", "border"), (2, "bicubic", "zeros")]


@pytest.mark.parametrize("sizes", [(3, 5), (1, 2), (2, 3, 5)], ids=str)
def test_the_differentiable_backward_agrees_with_the_kernel(sizes):
    rank = len(sizes)
    kernel = getattr(torch.ops.aten, f"grid_sampler_{rank}d_backward")
    image, grid = torch.randn(2, 3, *sizes), 2 * torch.randn(2, *[6] * rank, rank)
    grid[0, 0], grid[0, 1], grid[0, 2] = -1, 1, 0  # edges and centres of pixels
    grad = torch.randn(2, 3, *[6] * rank)
    for settings in itertools.product(range(5 - rank), range(3), [False, True]):
        arguments = grad, image, grid, *settings, [True, True]
        assert_close(sampling_backward(*arguments), kernel(*arguments), msg=str(settings))


def slopes(fn, x):
    """The Jacobian of `fn` by central differences."""
    steps = 1e-6 * torch.eye(len(x))
    return torch.stack([fn(x + step) - fn(x - step) for step in steps], -1) / 2e-6


def warped(rank, mode, padding):
    image, grid = torch.randn(1, 2, *[3] * rank), torch.randn(1, *[2] * rank, rank) * 0.7
    return lambda p: (
        F.grid_sample(image * p[0].exp() + p[1], grid * p[1].cos() + p[2], mode, padding, False)
        .sin()
        .sum()
    )


@pytest.mark.parametrize(("rank", "mode", "padding"), CASES)
def test_mapped_hessians_match_finite_differences(rank, mode, padding):
    fn, points = warped(rank, mode, padding), 0.2 * torch.randn(2, 3)
    gradient = lambda p: torch.autograd.functional.jacobian(fn, p)  # noqa: E731
    want = torch.stack([slopes(gradient, p) for p in points])
    assert_close(plait.vmap(plait.hessian(fn))(points), want, atol=1e-6, rtol=1e-6)


def test_autograd_differentiates_a_transform_of_it():
    fn, point = warped(2, "bilinear", "zeros"), 0.2 * torch.randn(3)
    want = slopes(lambda p: torch.autograd.functional.jacobian(fn, p), point)
    for mode in plait.grad, plait.jacfwd:
        assert_close(torch.autograd.functional.jacobian(mode(fn), point), want, atol=1e-6, rtol=0)
