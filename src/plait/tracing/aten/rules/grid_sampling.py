"""The derivatives of `grid_sample`'s backward kernels, which older versions of PyTorch lack."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from plait.ops.callbacks import tracked
from plait.tracing.aten.rules.registry import differentiates

# The codes of `mode` and of `padding_mode` in the operators' arguments.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@differentiates("grid_sampler_2d_backward.default", "grid_sampler_3d_backward.default")
def sampling_backward(grad: Tensor, image: Tensor, grid: Tensor, *settings: Any) -> Any:
    """Return the gradients of `image` and `grid`, computed by differentiable operators."""
    inputs = tracked(image), tracked(grid)
    dtype = torch.promote_types(grid.dtype, torch.float32)  # half precision cannot count pixels
    sampled = _sample(inputs[0].to(dtype), inputs[1].to(dtype), *settings[:3])
    seed = grad.flatten(2).to(dtype)
    return torch.autograd.grad(sampled, inputs, seed, create_graph=True, materialize_grads=True)


def _sample(image: Tensor, grid: Tensor, mode: int, padding: int, is_aligned: bool) -> Tensor:
    """Like `grid_sample`, but return the points along one axis."""
    sizes, points = image.shape[2:], grid.flatten(1, -2)[:, None]
    # The grid's first coordinate goes with the image's last axis.
    coordinates = reversed(points.unbind(-1))
    axes = [_taps(x, size, mode, padding, is_aligned) for x, size in zip(coordinates, sizes)]
    pixels, terms = image.flatten(2), []
    for taps in itertools.product(*axes):
        index: Any = 0
        is_inside: Any = True
        for (position, _), size in zip(taps, sizes):
            is_inside = (position >= 0) & (position < size) & is_inside
            index = index * size + torch.where(is_inside, position, 0).long()
        values = pixels.gather(2, index.expand(-1, pixels.shape[1], -1))
        weight = math.prod(torch.where(is_inside, weight, 0) for _, weight in taps)
        terms.append(torch.where(is_inside, values, 0) * weight)
    return sum(terms[1:], terms[0])


def _taps(
    x: Tensor, size: int, mode: int, padding: int, is_aligned: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the position and the weight of each pixel that a point reads along one axis."""
    x = (x + 1) / 2 * (size - 1) if is_aligned else ((x + 1) * size - 1) / 2
    if mode != _CUBIC:  # which pads each pixel's position, and not the point
        x = _padded(x, size, padding, is_aligned)
    if mode == _NEAREST:
        return [(x.detach().round(), torch.ones_like(x))]
    left = x.detach().floor()
    t = x - left
    if mode == _LINEAR:
        return [(left, 1 - t), (left + 1, t)]
    weights = _far_weight(1 + t), _near_weight(t), _near_weight(1 - t), _far_weight(2 - t)
    return [(_padded(left + i, size, padding, is_aligned), w) for i, w in enumerate(weights, -1)]


# Keys' cubic convolution kernel with a = -3/4, at distances up to 1 and from 1 to 2.
def _near_weight(distance: Tensor) -> Tensor:
    return 1 - distance * distance * (2.25 - 1.25 * distance)


def _far_weight(distance: Tensor) -> Tensor:
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)


def _padded(x: Tensor, size: int, padding: int, is_aligned: bool) -> Tensor:
    """Move positions into the image. As in the kernels, one on its edge has no derivative."""
    if padding == _ZEROS:
        return x
    low, span = (0, size - 1) if is_aligned else (-0.5, size)
    if padding == _REFLECTION and span > 0:
        within_period = (x - low).remainder(2 * span)
        x = low + torch.where(within_period < span, within_period, 2 * span - within_period)
    return torch.where(x <= 0, 0, torch.where(x >= size - 1, size - 1, x))
