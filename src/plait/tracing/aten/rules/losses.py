"""Definitions of losses and distances, whose PyTorch decompositions have false kinks or NaNs."""

import math
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.tracing.aten.rules.registry import defines


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


@defines("huber_loss.default")
def _huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    gap = x - target
    losses = torch.where(gap.abs() < delta, 0.5 * gap * gap, delta * (gap.abs() - 0.5 * delta))
    return _reduced(losses, reduction)


@defines("smooth_l1_loss.default")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return _reduced((x - target).abs(), reduction)
    return _huber(x, target, reduction, beta) / beta


@defines("binary_cross_entropy.default")
def _cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    """Keep the pointwise part opaque: its backward formula stays finite for a saturated input."""
    operator = _torch.aten_operator("binary_cross_entropy.default")
    losses = operator(x, target.reshape(x.shape), None, 0)
    return _reduced(losses if weight is None else losses * weight, reduction)


@defines("multilabel_margin_loss_forward.default")
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Ignore the labels from the first -1 on, for which PyTorch's decomposition adds a loss."""
    if x.numel() == 0:
        return NotImplemented
    x, labels = torch.atleast_2d(x, target)
    is_label = (labels < 0).cumsum(1) == 0
    classes = torch.arange(x.shape[1], device=x.device)
    is_target = ((labels[:, :, None] == classes) & is_label[:, :, None]).any(1)
    margins = (1 - x.gather(1, labels * is_label)[:, :, None] + x[:, None]).relu()
    counted = torch.where(is_label[:, :, None] & ~is_target[:, None], margins, 0)
    return _reduced(counted.sum((1, 2)) / x.shape[1], reduction), is_target


@defines("_ctc_loss_backward.default")
def _ctc_backward(grad: Tensor, *arguments: Any) -> Tensor:
    """Factor `grad` out of the kernel, which has no derivative. Forward mode then needs none."""
    unit = _torch.aten_operator("_ctc_loss_backward.default")(torch.ones_like(grad), *arguments)
    return unit * grad[:, None]


def _distance(gaps: Tensor, order: float) -> Tensor:
    if gaps.shape[-1] == 0:
        return gaps.sum(-1)
    norm = torch.linalg.vector_norm(gaps, order, -1)
    if order != math.inf:
        return norm
    # These kernels give each largest gap the whole derivative, where a norm shares it.
    result = torch.where(gaps.abs() == norm[..., None], gaps.abs(), 0).sum(-1)
    result.detach().copy_(norm.detach())
    return result


@defines("_cdist_forward")
def _all_distances(a: Tensor, b: Tensor, order: float, _: Any) -> Tensor:
    return _distance(a[..., :, None, :] - b[..., None, :, :], order)


@defines("_pdist_forward")
def _distances_within(x: Tensor, order: float) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distance(x[first] - x[second], order)


@defines("_euclidean_dist")
def _distances_by_product(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT)
    is_zero = squares <= 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
