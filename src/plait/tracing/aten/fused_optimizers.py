"""The fused optimizers' kernels, written with plain operators so that they fuse with the step.

Each takes the kernel's arguments. Any of the numbers may also be a tensor with no axes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.tracing.core.modes import Recording, handles
from plait.tracing.core.trace import Trace

Tensors = Sequence[Tensor]


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _double(number: Any) -> Any:
    """Return a number as the kernels hold it, whatever the dtype of a tensor that it is in."""
    return number.double().reshape(()) if isinstance(number, Tensor) else number


def _store(target: Tensor, new: Tensor, found_inf: Tensor | None) -> None:
    """Write `new` to `target`, unless a gradient scaler has found an overflow."""
    target.copy_(new if found_inf is None else torch.where(found_inf.reshape(()) == 1, target, new))


def _gradient(grad: Tensor, maximize: bool, scale: Tensor | None, found_inf: Any) -> Tensor:
    """Return the direction of ascent. With a `scale`, `grad` is also unscaled in place."""
    slope = _widened(grad)
    if scale is not None:
        slope = slope / scale.reshape(())
        _store(grad, slope, found_inf)
    return -slope if maximize else slope


def _adam(
    is_decoupled: bool,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    maxima: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr, beta1, beta2 = map(_double, (lr, beta1, beta2))
    for i, param in enumerate(params):
        x, step = _widened(param), _double(steps[i])
        slope = _gradient(grads[i], maximize, grad_scale, found_inf)
        if weight_decay != 0 and is_decoupled:
            x = x * (1 - lr * weight_decay)
        elif weight_decay != 0:
            slope = slope + x * weight_decay
        mean = _widened(means[i])
        mean = mean + (slope - mean) * (1 - beta1)
        square = _widened(squares[i]) * beta2 + slope * slope * (1 - beta2)
        _store(means[i], mean, found_inf)
        _store(squares[i], square, found_inf)
        if amsgrad:
            square = torch.maximum(_widened(maxima[i]), square)
            _store(maxima[i], square, found_inf)
        spread = square.sqrt() / (1 - beta2**step).sqrt() + eps
        _store(param, x - mean * (lr / (1 - beta1**step)) / spread, found_inf)


def _sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, param in enumerate(params):
        x, slope = _widened(param), _gradient(grads[i], maximize, grad_scale, found_inf)
        if weight_decay != 0:
            slope = slope + x * weight_decay
        if velocities:
            velocity = slope
            if not is_first_step:
                velocity = _widened(velocities[i]) * momentum + slope * (1 - dampening)
            _store(velocities[i], velocity, found_inf)
            slope = slope + velocity * momentum if nesterov else velocity
        _store(param, x - slope * _double(lr), found_inf)


def _adagrad(
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for i, param in enumerate(params):
        x, slope = _widened(param), _gradient(grads[i], maximize, grad_scale, found_inf)
        if weight_decay != 0:
            slope = slope + x * weight_decay
        total = _widened(sums[i]) + slope * slope
        _store(sums[i], total, found_inf)
        rate = _double(lr) / (1 + (_double(steps[i]) - 1) * lr_decay)
        _store(param, x - slope * rate / (total.sqrt() + eps), found_inf)


# By the name of the operator.
DEFINITIONS: dict[str, Callable[..., None]] = {
    "_fused_adam_": partial(_adam, False),
    "_fused_adamw_": partial(_adam, True),
    "_fused_sgd_": _sgd,
    "_fused_adagrad_": _adagrad,
}


@handles(*(f"{name}.{overload}" for name in DEFINITIONS for overload in ("default", "tensor_lr")))
def _fused_step(trace: Trace, op: Any, args: Any, kwargs: Any) -> None:
    with Recording(trace), torch.no_grad():
        DEFINITIONS[op.overloadpacket.__name__](*args, **kwargs)
