"""The zeros that `nn.TransformerEncoder` leaves at padded positions when it takes its fast path.

That path drops the padding by way of a nested tensor. PyTorch never takes it under a function mode.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from plait import _torch
from plait.tracing.core.modes import before_first_trace
from plait.tracing.core.trace import tracing


def _takes_fast_path(encoder: Any, src: Tensor) -> bool:
    """Return whether eager code would, given a padding mask at the end of each row and no other."""
    first = encoder.layers[0]
    is_enabled = getattr(encoder, "use_nested_tensor", False) and not torch.is_autocast_enabled()
    if not is_enabled or not torch.backends.mha.get_fastpath_enabled() or first.training:
        return False
    parts = first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    tensors += [x for part in parts for x in (part.weight, part.bias) if x is not None]
    return (
        src.ndim == 3
        and not src.is_nested
        and not _torch.has_user_function_mode()
        and _torch.default_device() is None  # that is a function mode too
        and all(
            type(x) is Tensor or x.__torch_function__ is _torch.no_torch_function for x in tensors
        )
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


def _forward(
    original: Any,
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    padding = src_key_padding_mask
    # Without these two, PyTorch's code neither reads the mask's values nor applies the last norm.
    layers = copy.copy(encoder)
    vars(layers).update(use_nested_tensor=False, norm=None)
    if mask is not None or padding is None or not _takes_fast_path(encoder, src):
        result = original(layers, src, mask, padding, is_causal)
    else:
        given = padding != 0
        is_dropped = torch.arange(src.shape[1], device=src.device) >= (~given).sum(1, keepdim=True)
        if getattr(encoder, "mask_check", True):
            is_fast = (is_dropped == given).all()
        else:
            is_fast = given.new_ones(())
        dropped = (
            torch.where(is_dropped, -math.inf, 0) if padding.is_floating_point() else is_dropped
        )
        is_zero = (is_fast & is_dropped)[..., None]
        padding = torch.where(is_fast, dropped.to(padding.dtype), padding)
        result = original(layers, src.masked_fill(is_zero, 0), None, padding, is_causal)
        result = result.masked_fill(is_zero, 0)
    return result if encoder.norm is None else encoder.norm(result)


@before_first_trace
def _intercept() -> None:
    _torch.redirect(nn.TransformerEncoder.forward, lambda: tracing.trace is not None, _forward)
