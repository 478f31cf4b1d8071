"""Definitions of losses and distances, whose PyTorch decompositions have false kinks or NaNs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.ops.callbacks import tracked
from plait.tracing.aten.rules.registry import defines, differentiates

# The logarithm of an impossible path's probability. With -inf, derivatives would be NaN.
_IMPOSSIBLE = -1e30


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
    """Factor `grad` out of the kernel, so that forward mode need not differentiate that."""
    unit = _torch.aten_operator("_ctc_loss_backward.default")(torch.ones_like(grad), *arguments)
    return unit * grad[:, None]


@differentiates("_ctc_loss_backward.default")
def _ctc_gradient(grad: Tensor, log_probs: Tensor, targets: Tensor, *arguments: Any) -> Tensor:
    """Return the kernel's result by differentiable operators, with a step for each frame.

    The kernel adds the probabilities to the true gradient, a term that `log_softmax` cancels.
    """
    frames, lengths, losses, _, blank = arguments[:5]
    log_probs, device = tracked(log_probs), log_probs.device
    if targets.ndim == 1:
        rows = targets[: sum(lengths)].split(lengths)
        targets = torch.stack([F.pad(row, (0, max(lengths) - len(row))) for row in rows])
    frames, lengths = (torch.tensor(x, device=device)[:, None] for x in (frames, lengths))
    is_label = torch.arange(targets.shape[1], device=device) < lengths
    labels = torch.where(is_label, targets.long(), blank)
    is_frame = torch.arange(len(log_probs), device=device)[:, None, None] < frames
    safe = torch.where(is_frame, log_probs, 0).clamp(min=_IMPOSSIBLE)
    total = safe.exp().sum() - _ctc_likelihoods(safe, labels, lengths, is_frame, blank).sum()
    (gradient,) = torch.autograd.grad(total, log_probs, create_graph=True)
    return gradient * torch.where(losses.isinf(), 0, grad)[:, None]


def _ctc_likelihoods(
    log_probs: Tensor, labels: Tensor, lengths: Tensor, is_frame: Tensor, blank: int
) -> Tensor:
    """Return the log-likelihood of each sequence of `labels`, by the forward algorithm."""
    # A path goes through the labels, with a blank before, between and after them.
    states = torch.stack([labels, torch.full_like(labels, blank)], 2).flatten(1)
    states = F.pad(states, (1, 0), value=blank)
    places = torch.arange(states.shape[1], device=states.device)
    may_skip = states != F.pad(states, (2, 0), value=blank)[:, :-2]
    emitted = log_probs.gather(2, states.expand(len(log_probs), -1, -1))
    paths = torch.zeros_like(emitted[0]).masked_fill(places > 0, _IMPOSSIBLE)
    for step, is_running in zip(emitted.unbind(), is_frame.unbind()):
        behind = F.pad(paths, (2, 0), value=_IMPOSSIBLE)
        sources = [paths, behind[:, 1:-1], torch.where(may_skip, behind[:, :-2], _IMPOSSIBLE)]
        paths = torch.where(is_running, torch.stack(sources).logsumexp(0) + step, paths)
    is_final = (places == 2 * lengths) | (places == 2 * lengths - 1)
    return torch.where(is_final, paths, _IMPOSSIBLE).logsumexp(1)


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
