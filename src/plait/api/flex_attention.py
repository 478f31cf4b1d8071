"""`flex_attention` inside a transform, as plain operators with `vmap` over its two callbacks.

Like PyTorch's eager kernel, it computes the whole matrix of scores, and reads only the `mask_mod`
of a block mask.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.mapping import vmap
from plait.ir import located
from plait.tracing.core.modes import before_first_trace
from plait.tracing.core.trace import tracing


def _at_each_position(
    mod: Callable[..., Tensor], shape: Sequence[int], device: Any, *scores: Tensor
) -> Tensor:
    """Return `mod(*score, batch, head, query, key)` at each position of the four axes."""
    for axis in reversed(range(4)):
        mod = vmap(mod, (0,) * len(scores) + tuple(0 if i == axis else None for i in range(4)))
    return mod(*scores, *[torch.arange(length, device=device) for length in shape])


def _create_mask(
    mod_fn: Any, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None
) -> Tensor:
    shape = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    if not _torch.is_score_mod(mod_fn):
        return _at_each_position(mod_fn, shape, device)
    return ~_at_each_position(mod_fn, shape, device, torch.zeros(shape, device=device)).isneginf()


def _attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, scale: float, _: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the attention, and the log-sum-exp and the maximum of its scores, in base 2."""
    dtype, device = query.dtype, query.device
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (x.to(dtype) for x in (query, key, value))
    if key.shape[0] not in (1, query.shape[0]):
        problem = f"Bq and Bkv must broadcast. Got Bq={len(query)} and Bkv={len(key)}"
        raise RuntimeError(located(problem))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    wide = torch.promote_types(dtype, torch.float32)
    with _torch.autocast_off():
        scores = query.to(wide) @ key.to(wide).mT * scale
        is_kept = _at_each_position(mask[-1], scores.shape, device)
        scores = _at_each_position(score_mod, scores.shape, device, scores)
        scores = torch.where(is_kept, scores.to(wide), -math.inf)
        # A row that is all masked has a log-sum-exp of -inf, whose derivative would be NaN.
        is_empty = scores.isneginf().all(-1)
        total = torch.where(is_empty[..., None], 0, scores).logsumexp(-1)
        total = torch.where(is_empty, -math.inf, total)
        result = _torch.safe_softmax(scores, -1).to(dtype) @ value.to(dtype)
        # The result lies in memory as the query does, so that the caller can merge its heads.
        order = [*sorted(range(3), key=lambda axis: -query.stride()[axis]), 3]
        result = result.permute(order).contiguous().movedim((0, 1, 2, 3), order)
        return result, total / math.log(2), scores.amax(-1) / math.log(2)


def _intercept() -> None:
    _torch.intercept_flex_attention(lambda: tracing.trace is not None, _attend, _create_mask, vmap)


before_first_trace(_intercept, _torch.FLEX_ATTENTION)
