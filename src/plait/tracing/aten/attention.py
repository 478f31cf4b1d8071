"""Scaled dot-product attention from plain operators, since no fused kernel has a second derivative.

A call from Python is replaced before PyTorch chooses a kernel. The kernels themselves are replaced
too, for calls from TorchScript and C++, and their backward operators for `autograd.grad`.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.ir.errors import UntraceableOperationError
from plait.tracing.aten.dispatch import composes
from plait.tracing.aten.signature import tensors_in
from plait.tracing.aten.size_products import matmul
from plait.tracing.core import subclasses
from plait.tracing.core.modes import Recording, overrides
from plait.tracing.core.trace import Trace


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeat keys or values for the query heads that share them."""
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


def _heads_inside(x: Tensor) -> Tensor:
    """Return `x` with the positions outside the heads in memory, as CUDA's kernels leave it."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _like(query: Tensor, result: Tensor) -> Tensor:
    """Return `result` with the layout that a flash kernel gives it for `query`."""
    if query.is_contiguous():
        return result
    return torch.empty_like(query).copy_(result) if query.is_cpu else _heads_inside(result)


class _Attention(NamedTuple):
    """The arguments of one call. The last two axes of each tensor are position and feature."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    diagonal: Any  # query `i` sees the keys up to `i + diagonal`, or all if this is None
    scale: float | None

    def with_all_heads(self) -> "_Attention":
        key, value = (_repeat_heads(x, self.query) for x in (self.key, self.value))
        return self._replace(key=key, value=value)

    def factor(self) -> float:
        return 1 / math.sqrt(max(self.query.shape[-1], 1)) if self.scale is None else self.scale

    def scores(self) -> Tensor:
        scores = matmul(_widened(self.query) * self.factor(), _widened(self.key).mT)
        mask = self.mask
        if self.diagonal is not None:
            past = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores = scores + torch.where(past.tril(self.diagonal), scores.new_zeros(()), -math.inf)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, scores.new_zeros(()), -math.inf)
        return scores if mask is None else scores + mask.to(scores.dtype)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the result, the `logsumexp` of the scores, and the state for `backward`.

        A kernel's state is the seed of its dropout. Ours is the mask of the weights that are kept.
        """
        call = self.with_all_heads()
        scores, state = call.scores(), self.query.new_zeros((), dtype=torch.int64)
        weights = _torch.safe_softmax(scores, -1)
        if self.dropout:
            weights, state = torch.native_dropout(weights, self.dropout, True)
        return (weights @ _widened(call.value)).to(self.query.dtype), scores.logsumexp(-1), state

    def backward(self, grad: Tensor, state: Tensor | None) -> tuple[Any, ...]:
        """Return the gradients of the query, the key, the value and the mask."""
        call, grad = self.with_all_heads(), _widened(grad)
        query, key, value = map(_widened, call[:3])
        weights = applied = _torch.safe_softmax(call.scores(), -1)
        change = grad @ value.mT
        if self.dropout:
            if state is None or state.dtype != torch.bool:
                raise _unsupported("the dropout of an attention that was computed outside")
            kept = state.to(grad.dtype) * (0 if self.dropout == 1 else 1 / (1 - self.dropout))
            applied, change = weights * kept, change * kept
        change = weights * (change - (change * weights).sum(-1, keepdim=True))
        found = change @ key * self.factor(), change.mT @ query * self.factor(), applied.mT @ grad
        pairs = zip(self[:3], found)
        return (
            *(y.unflatten(-3, (x.shape[-3], -1)).sum(-3).to(x.dtype) for x, y in pairs),
            None if self.mask is None else change.sum_to_size(self.mask.shape).to(self.mask.dtype),
        )


def _unsupported(what: str) -> UntraceableOperationError:
    advice = "Call scaled_dot_product_attention inside the function, with a mask if need be."
    return UntraceableOperationError(located(f"plait cannot trace {what}.", advice))


# Calls from Python


def _has_fused_kernel(call: _Attention, result: Tensor) -> bool:
    """Whether eager code would compute `result` in one kernel."""
    query, mask = call.query, call.mask
    if not query.ndim == result.ndim == 4:
        return False
    if not query.is_cpu:
        return query.is_cuda and query.dtype != torch.float64
    return (
        not call.dropout
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
        and all(
            x.ndim == 4
            and x.shape[:2] == query.shape[:2]
            and x.shape[3] == query.shape[3]
            and x.stride(3) == 1
            for x in call[:3]
        )
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` from plain operators."""
    dtype, device = query.dtype, query.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (x.to(dtype) for x in (query, key, value))
    if not dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype.")
    call = _Attention(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale)
    call = call.with_all_heads() if enable_gqa else call
    with _torch.autocast_off():
        weights = torch.dropout(_torch.safe_softmax(call.scores(), -1), dropout_p, True)
        result = matmul(weights, _widened(call.value)).to(dtype)
    # Code that merges the heads with `view` relies on the layout of a fused kernel's result.
    is_fused = not query.is_contiguous() and _has_fused_kernel(call, result)
    return _like(query, result) if is_fused else result


@overrides(F.scaled_dot_product_attention)
def _attention(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    # A subclass with rules of its own, such as a CausalBias, has had the call already.
    if any(map(subclasses.is_wrapper, tensors_in([*args, *kwargs.values()]))):
        return func(*args, **kwargs)
    args = tuple(subclasses.plain(x) if isinstance(x, Tensor) else x for x in args)
    return _attend(*args, **kwargs)


@overrides(F.multi_head_attention_forward)
def _multi_head_attention(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep the function mode on inside the call, so that it sees the attention there."""
    with Recording(trace):
        return _torch.call_past_overrides(func, args, kwargs)


# The kernels. Where the lengths differ, CUDA's flash attention aligns its causal mask with the last
# key, and the others with the first.

_FIRST_KEY, _LAST_KEY = 1, 2  # as the memory-efficient kernel numbers them


def _call(inputs: Any, mask: Any, dropout: float, alignment: int, scale: Any) -> _Attention:
    query, key, value = inputs
    diagonal = key.shape[-2] - query.shape[-2] if alignment == _LAST_KEY else 0
    return _Attention(query, key, value, mask, dropout, diagonal if alignment else None, scale)


@composes("_scaled_dot_product_flash_attention_for_cpu.default")
def _on_cpu(*arguments: Any) -> Any:
    *inputs, _, causal, mask, scale = arguments
    result, sums, _ = _call(inputs, mask, 0.0, causal * _FIRST_KEY, scale).forward()
    return _like(inputs[0], result), sums


@composes("_scaled_dot_product_flash_attention_for_cpu_backward.default")
def _on_cpu_backward(grad: Tensor, *arguments: Any) -> Any:
    *inputs, _, _, _, causal, mask, scale = arguments
    return _call(inputs, mask, 0.0, causal * _FIRST_KEY, scale).backward(grad, None)[:3]


def _flash_results(call: _Attention, wants_weights: bool) -> tuple[Any, ...]:
    if wants_weights:
        raise _unsupported("the debug mask of a fused attention")
    result, sums, state = call.forward()
    lengths = call.query.shape[2], call.key.shape[2]
    unused = result.new_zeros((), dtype=torch.int64), result.new_zeros(0)
    return _like(call.query, result), sums, None, None, *lengths, state, *unused


@composes("_scaled_dot_product_flash_attention.default")
def _flash(*arguments: Any) -> Any:
    *inputs, dropout, causal, wants_weights, scale = arguments
    return _flash_results(_call(inputs, None, dropout, causal * _LAST_KEY, scale), wants_weights)


@composes("_scaled_dot_product_flash_attention_backward.default")
def _flash_backward(grad: Tensor, *arguments: Any) -> Any:
    *_, dropout, causal, state, _, scale = arguments
    return _call(arguments[:3], None, dropout, causal * _LAST_KEY, scale).backward(grad, state)[:3]


@composes("_scaled_dot_product_cudnn_attention.default")
def _cudnn(*arguments: Any) -> Any:
    *inputs, mask, _, dropout, causal, wants_weights, scale = arguments
    call = _call(inputs, mask, dropout, causal * _FIRST_KEY, scale)
    result, sums, *rest = _flash_results(call, wants_weights)
    return result, sums[..., None], *rest


@composes("_scaled_dot_product_cudnn_attention_backward.default")
def _cudnn_backward(grad: Tensor, *arguments: Any) -> Any:
    *inputs, _, _, state, _, mask, _, _, _, _, dropout, causal, scale = arguments
    return _call(inputs, mask, dropout, causal * _FIRST_KEY, scale).backward(grad, state)[:3]


def _efficient_results(call: _Attention, wants_sums: bool) -> tuple[Tensor, ...]:
    result, sums, state = call.forward()
    sums = F.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf) if wants_sums else sums[..., :0]
    return _heads_inside(result), sums, state, result.new_zeros((), dtype=torch.int64)


@composes("_scaled_dot_product_efficient_attention.default")
def _efficient(*arguments: Any) -> Any:
    *inputs, mask, wants_sums, dropout, causal, scale = arguments
    return _efficient_results(_call(inputs, mask, dropout, causal * _FIRST_KEY, scale), wants_sums)


@composes("_scaled_dot_product_efficient_attention_backward.default")
def _efficient_backward(grad: Tensor, *arguments: Any) -> Any:
    *inputs, mask, _, _, state, _, dropout, wanted, causal, scale = arguments
    *found, by_mask = _call(inputs, mask, dropout, causal * _FIRST_KEY, scale).backward(grad, state)
    return *found, by_mask if wanted[3] else None


# These four take positions before heads. `CausalBias` and xFormers call them.


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _require_plain(*options: Any) -> None:
    if any(isinstance(x, Tensor) or x not in (None, -1) for x in options):
        raise _unsupported("a fused attention with packed sequences, a window or ALiBi")


@composes("_flash_attention_forward.default")
def _flash_by_position(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    starts, _, _, _, dropout, causal, wants_weights, scale, *options = arguments
    _require_plain(starts, *options[:5])
    call = _call(_swapped(query, key, value), None, dropout, causal * _LAST_KEY, scale)
    result, sums, *_, state, offset, weights = _flash_results(call, wants_weights)
    return *_swapped(result), sums, state, offset, weights


@composes("_flash_attention_backward.default")
def _flash_by_position_backward(*arguments: Any) -> Any:
    grad, *inputs = _swapped(*arguments[:4])
    starts, _, _, _, dropout, causal, state, _, scale, *options = arguments[6:]
    _require_plain(starts, *options)
    found = _call(inputs, None, dropout, causal * _LAST_KEY, scale).backward(grad, state)
    return tuple(_swapped(*found[:3]))


@composes("_efficient_attention_forward.default")
def _efficient_by_position(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    mask, starts, _, _, _, dropout, alignment, wants_sums, scale, *options = arguments
    _require_plain(starts, options[0], options[1] or None)
    call = _call(_swapped(query, key, value), mask, dropout, alignment, scale)
    result, *rest = _efficient_results(call, wants_sums)
    return *_swapped(result), *rest, query.shape[1], key.shape[1]


@composes("_efficient_attention_backward.default")
def _efficient_by_position_backward(*arguments: Any) -> Any:
    grad, *inputs = _swapped(*arguments[:4])
    mask, _, starts, *_, dropout, state, _, alignment, wants_mask, scale, _, window = arguments[
        4:19
    ]
    _require_plain(starts, window or None)
    *found, by_mask = _call(inputs, mask, dropout, alignment, scale).backward(grad, state)
    return *_swapped(*found), by_mask if wants_mask else None


# The fast paths that scripted `MultiheadAttention` and `TransformerEncoderLayer` take in inference


@composes("_native_multi_head_attention.default")
def _fused_multi_head(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    _, heads, weight, bias, out_weight, out_bias, mask, wants_weights, averages, kind = arguments
    query, key, value = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    scores = _Attention(query, key, value, None, 0.0, None, None).scores()
    if mask is not None:  # a mask of kind 1 marks padded keys
        scores = scores.masked_fill((mask[:, None, None] if kind == 1 else mask) != 0, -math.inf)
    weights = scores.softmax(-1).to(value.dtype)
    result = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages else weights) if wants_weights else None


@composes("_transformer_encoder_layer_fwd.default")
def _fused_encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    uses_gelu, norm_first, eps, *weights, mask, kind = arguments[6:]

    def attend(x: Tensor) -> Tensor:
        return _fused_multi_head(x, x, x, *arguments[:6], mask, False, False, kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *weights[4:6])), *weights[6:])

    for block, (scale, shift) in (attend, weights[:2]), (feed_forward, weights[2:4]):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], scale, shift, eps)
    return x
