"""The operators that only CUDA has, in terms of those that every device has.

PyTorch's composite operators choose most of these by themselves, and autograd calls their backward
operators. `attention`, `api.recurrent` and `interop.sync_batch_norm` have the others.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.tracing.aten.dispatch import composes
from plait.tracing.core.modes import handles, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import Tracer

aten = torch.ops.aten


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rounded(like: Tensor, *results: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if y is None else y.to(like.dtype) for y in results)


# Recurrent cells. The last result of each is a workspace, which its backward operator reads.


def _gates(x: Tensor, bias: Tensor | None) -> Tensor:
    return _widened(x) if bias is None else _widened(x) + bias


@composes("_thnn_fused_lstm_cell.default")
def _lstm_cell(given: Tensor, kept: Tensor, cell: Tensor, *biases: Any) -> Any:
    gates = (_gates(given, biases[0]) + _gates(kept, biases[1])).chunk(4, 1)
    entering, staying, leaving = (gates[i].sigmoid() for i in (0, 1, 3))
    candidate = gates[2].tanh()
    cell = staying * cell + entering * candidate
    workspace = torch.cat([entering, staying, candidate, leaving], 1)
    return _rounded(given, leaving * cell.tanh(), cell, workspace)


@composes("_thnn_fused_lstm_cell_backward_impl.default")
def _lstm_cell_backward(by_hidden: Any, by_cell: Any, old: Tensor, *saved: Any) -> Any:
    new, workspace, has_bias = saved
    if by_hidden is None and by_cell is None:
        return None, None, None
    by_hidden, by_cell = (0 if x is None else x for x in (by_hidden, by_cell))
    entering, staying, candidate, leaving = _widened(workspace).chunk(4, 1)
    squashed = _widened(new).tanh()
    by_cell = by_cell + by_hidden * leaving * (1 - squashed * squashed)
    parts = [
        aten.sigmoid_backward(by_cell * candidate, entering),
        aten.sigmoid_backward(by_cell * old, staying),
        aten.tanh_backward(by_cell * entering, candidate),
        aten.sigmoid_backward(by_hidden * squashed, leaving),
    ]
    by_gates = torch.cat(parts, 1)
    return _rounded(old, by_gates, by_cell * staying, by_gates.sum(0) if has_bias else None)


@composes("_thnn_fused_gru_cell.default")
def _gru_cell(given: Tensor, kept: Tensor, hidden: Tensor, *biases: Any) -> Any:
    resets, updates, (fresh, recalled) = zip(
        _gates(given, biases[0]).chunk(3, 1), _gates(kept, biases[1]).chunk(3, 1)
    )
    reset, update = torch.add(*resets).sigmoid(), torch.add(*updates).sigmoid()
    candidate = (fresh + reset * recalled).tanh()
    workspace = torch.cat([reset, update, candidate, _widened(hidden), recalled], 1)
    return _rounded(given, candidate + update * (hidden - candidate), workspace)


@composes("_thnn_fused_gru_cell_backward.default")
def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, update, candidate, hidden, recalled = _widened(workspace).chunk(5, 1)
    by_fresh = aten.tanh_backward(grad * (1 - update), candidate)
    by_reset = aten.sigmoid_backward(by_fresh * recalled, reset)
    by_update = aten.sigmoid_backward(grad * (hidden - candidate), update)
    by_gates = [torch.cat([by_reset, by_update, x], 1) for x in (by_fresh, by_fresh * reset)]
    by_biases = [x.sum(0) if has_bias else None for x in by_gates]
    return _rounded(grad, *by_gates, grad * update, *by_biases)


# Sampling on a grid. cuDNN has only bilinear sampling, with zero padding and aligned corners.

composes("cudnn_grid_sampler.default")(lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True))
composes("cudnn_grid_sampler_backward.default")(
    lambda x, grid, grad: aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])
)
composes("cudnn_affine_grid_generator.default")(
    lambda theta, *shape: aten.affine_grid_generator(theta, shape, True)
)
composes("cudnn_affine_grid_generator_backward.default")(
    lambda grad, *shape: aten.affine_grid_generator_backward(grad, shape, True)
)

# CTC. Told that cuDNN does not suit, `ctc_loss` takes PyTorch's own kernel, which can be batched.

for _overload in "default", "Tensor":
    composes(f"_use_cudnn_ctc_loss.{_overload}", f"_use_miopen_ctc_loss.{_overload}")(
        lambda *_: False
    )


@composes("_cudnn_ctc_loss.default", "_cudnn_ctc_loss.Tensor")
def _ctc_loss(scores: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """Return the losses and their gradient. Unlike PyTorch's kernel, cuDNN normalises `scores`."""
    *lengths, blank, _, zeroes_infinity = settings
    operands = scores.log_softmax(-1), targets.to(scores.device, torch.int64), *lengths
    losses, alphas = _torch.aten_operator("_ctc_loss")(*operands, blank, zeroes_infinity)
    backward = _torch.aten_operator("_ctc_loss_backward")
    unit = torch.ones_like(losses)
    return losses, backward(unit, *operands, losses, alphas, blank, zeroes_infinity)


# Normalisation. `layers` has batch norm's forward operators.


@composes("cudnn_batch_norm_backward.default", "miopen_batch_norm_backward.default")
def _batch_norm_backward(x: Tensor, grad: Tensor, *saved: Any) -> Any:
    return aten.native_batch_norm_backward(grad, x, *saved[:5], True, saved[5], [True] * 3)


composes("batch_norm_backward.default")(lambda *xs: aten.native_batch_norm_backward(*xs[:-1]))


@composes("_fused_rms_norm_backward.default")
def _rms_norm_backward(grad: Tensor, x: Tensor, shape: Any, scale: Tensor, *rest: Any) -> Any:
    (weight, wanted), dims = rest, tuple(range(-len(shape), 0))
    scale = scale.reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    unit, by_weight = _widened(x) * scale, None
    by_unit = _widened(grad) if weight is None else _widened(grad) * weight
    by_input = (by_unit - unit * (by_unit * unit).mean(dims, keepdim=True)) * scale
    if weight is not None and wanted[1]:
        by_weight = (grad * unit).sum_to_size(weight.shape).to(weight.dtype)
    return by_input.to(x.dtype) if wanted[0] else None, by_weight


# Dropout


@composes("_fused_dropout.default")
def _dropout(x: Tensor, share: float, generator: Any) -> tuple[Tensor, Tensor]:
    kept = torch.empty_like(x, dtype=torch.uint8).bernoulli_(share, generator=generator)
    return x * kept * (1 / share), kept


composes("_masked_scale.default")(lambda x, kept, scale: x * kept * scale)

# Convolutions and products


def _convolved(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    *window, groups = settings
    return aten.convolution(x, weight, bias, *window, False, [0] * (x.ndim - 2), groups)


@composes("cudnn_convolution.default")
def _convolution(x: Tensor, weight: Tensor, padding: Any, stride: Any, *rest: Any) -> Tensor:
    return _convolved(x, weight, None, stride, padding, *rest[:2])


@composes("cudnn_convolution_transpose.default")
def _transposed_convolution(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    padding, output_padding, stride, dilation, groups = settings[:5]
    return aten.convolution(
        x, weight, None, stride, padding, dilation, True, output_padding, groups
    )


composes("cudnn_convolution_relu.default")(lambda *arguments: F.relu(_convolved(*arguments)))


@composes("cudnn_convolution_add_relu.default")
def _convolution_add_relu(x: Tensor, weight: Tensor, z: Tensor, alpha: Any, *rest: Any) -> Tensor:
    return F.relu(_convolved(x, weight, *rest) + (z if alpha is None else z * alpha))


composes("mm.dtype", "bmm.dtype")(lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


@composes("addmm.dtype", "baddbmm.dtype")
def _add_product(bias: Tensor, a: Tensor, b: Tensor, dtype: Any, beta: Any, alpha: Any) -> Tensor:
    add = torch.addmm if a.ndim == 2 else torch.baddbmm
    return add(bias.to(dtype), a.to(dtype), b.to(dtype), beta=beta, alpha=alpha)


# Streams, and pinned memory. A graph holds for any input, so `pin_memory` must always make a copy.

composes("is_pinned.default")(lambda *_: False)


@handles("record_stream.default")
def _record_stream(trace: Trace, op: Any, args: Any, kwargs: Any) -> None:
    """Pass the call on for a tensor from outside. A graph's own tensors never leave one stream."""
    x, stream = args
    while isinstance(x, Tracer):
        x = x.traced_view.storage.origin
    if x is not None:
        with untraced():
            op(x, stream)
