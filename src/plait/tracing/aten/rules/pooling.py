"""Decompositions of pooling for native kernels. Other back ends keep these operators opaque.

A *tap* is one offset within the window. It gives a strided slice of the input, of the output's
shape.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from plait.ir import Type, Value
from plait.ops import pointwise as p
from plait.ops.constants import Iota, full
from plait.ops.layout import expand, reshape
from plait.ops.windows import Window
from plait.tracing.aten.rules.registry import decomposes


def _window(rank: int, x: Type, y: Type, size: Any, stride: Any, *settings: Any) -> Window | None:
    """Return the pooling window, or None if the call is empty, not in floats, or too large."""
    fields = [tuple(n) * (rank // len(n)) for n in (size, stride or size, *settings)]
    window = Window(x.shape[-rank:], y.shape[-rank:], *fields)
    # The batch may have been merged into the channels, so those do not count towards the size.
    is_cheap = window.is_small(1) or window.is_stencil
    return window if x.size and x.dtype.is_floating_point and is_cheap else None


def _tap_indices(window: Window, y: Type) -> list[Value]:
    """Return for each tap the flat index of the element that it reads, or -1 in the padding."""
    numbers = reshape(Iota(math.prod(window.lengths), y.device)() + 1, window.lengths)
    return [expand(p.cast(tap, torch.int32) - 1, y.shape) for tap in window.taps(numbers)]


def _max_pool(rank: int, out: Type, x: Value, *settings: Any) -> Any:
    if (window := _window(rank, x.type, out, *settings[:4])) is None:
        return NotImplemented
    best, index = full(out, -math.inf), full(out.with_dtype(torch.int32), -1)
    for tap, place in zip(window.taps(x), _tap_indices(window, out)):
        is_better = p.bitwise_or(p.bitwise_or(p.gt(tap, best), p.ne(tap, tap)), p.lt(index, 0))
        wins = p.bitwise_and(p.ge(place, 0), is_better)
        best, index = p.where(wins, tap, best), p.where(wins, place, index)
    return best, index


def _max_pool_backward(rank: int, out: Type, grad: Value, _: Value, *settings: Any) -> Any:
    if (window := _window(rank, out, grad.type, *settings[:4])) is None:
        return NotImplemented
    index, places = p.cast(settings[-1], torch.int32), _tap_indices(window, grad.type)
    return window.overlaid([p.keep_where(p.eq(index, place), grad) for place in places])


def _divisors(window: Window, y: Type, counts_padding: bool, divisor: int | None) -> Value:
    """Return what average pooling divides each window's sum by."""
    if divisor:
        return full(y, divisor)
    if counts_padding:  # but not what `ceil_mode` adds beyond it
        padded = tuple(n + 2 * pad for n, pad in zip(window.lengths, window.padding))
        window = window._replace(lengths=padded, padding=[0] * len(padded))
    return expand(_sum_of(window.taps(full(y.with_shape(window.lengths), 1))), y.shape)


def _sum_of(taps: Sequence[Value]) -> Value:
    return functools.reduce(p.add, taps)


def _avg_pool(rank: int, out: Type, x: Value, *settings: Any) -> Any:
    if (window := _window(rank, x.type, out, *settings[:3], [1])) is None:
        return NotImplemented
    return _sum_of(window.taps(x)) / _divisors(window, out, *settings[4:])


def _avg_pool_backward(rank: int, out: Type, grad: Value, _: Value, *settings: Any) -> Any:
    if (window := _window(rank, out, grad.type, *settings[:3], [1])) is None:
        return NotImplemented
    share = grad / _divisors(window, grad.type, *settings[4:])
    return window.overlaid([share] * math.prod(window.size))


_RULES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
}
for _name, _rule in _RULES.items():
    for _rank in 2, 3:
        decomposes(f"{_name.format(_rank)}.default")(functools.partial(_rule, _rank))
