"""PyTorch's fixed distributions, as pointwise functions of random bits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from plait.ir import Value
from plait.ir.sizes import hint
from plait.ops import pointwise as p

_MOST_INTEGERS = 2**32  # in a range. A float64 sample would favour some of a wider one.


class Bits:
    """A source of random values of one shape. `more()` emits two new values of 32 random bits."""

    def __init__(self, more: Callable[[], tuple[Value, ...]]) -> None:
        self._more = more
        self._left: list[Value] = []

    def integers(self, width: int) -> Value:
        """Return int32 values of `width` random bits, which is at most 31."""
        self._left = self._left or list(self._more())
        return p.bitwise_and(self._left.pop(), 2**width - 1)

    def key(self) -> Value:
        """Return int64 values of 64 random bits."""
        high, low = (p.cast(x, torch.int64) for x in self._more())
        return high * 2**32 + low

    def uniform(self, dtype: torch.dtype, is_open: bool = False) -> Value:
        """Return samples from [0, 1), or from (0, 1) if `is_open`, in float64 or else float32."""
        if dtype == torch.float64:
            high, low = (p.cast(self.integers(n), dtype) for n in (26, 27 - is_open))
            width, x = 53 - is_open, high * 2.0 ** (27 - is_open) + low
        else:
            width = 24 - is_open
            x = p.cast(self.integers(width), torch.float32)
        return (x + 0.5 if is_open else x) * 2.0**-width


# Returns a sample for a result of this dtype, to which the caller casts it.
Distribution = Callable[[Bits, torch.dtype], Value]


def _uniform(low: Any, high: Any, bits: Bits, dtype: torch.dtype) -> Value:
    x = bits.uniform(dtype)
    if (low, high) == (0, 1):
        return x
    x = x * (high - low) + low
    return p.where(p.lt(x, high), x, low)  # rounding may have reached `high`


def _normal(mean: Any, std: Any, bits: Bits, dtype: torch.dtype) -> Value:
    """Return one sample of a Box-Muller pair."""
    radius = p.sqrt(p.log(bits.uniform(dtype, is_open=True)) * -2.0)
    x = radius * p.cos(bits.uniform(dtype, is_open=True) * math.pi)
    return x if (mean, std) == (0, 1) else x * std + mean


def _log_normal(mean: Any, std: Any, bits: Bits, dtype: torch.dtype) -> Value:
    return p.exp(_normal(mean, std, bits, dtype))


def _exponential(rate: Any, bits: Bits, dtype: torch.dtype) -> Value:
    return p.log(bits.uniform(dtype, is_open=True)) / -rate


def _cauchy(median: Any, sigma: Any, bits: Bits, dtype: torch.dtype) -> Value:
    angle = bits.uniform(dtype, is_open=True) * math.pi
    return p.cos(angle) / p.sin(angle) * sigma + median


def _geometric(chance: Any, bits: Bits, dtype: torch.dtype) -> Value:
    return p.floor(_exponential(-math.log1p(-chance), bits, torch.float64)) + 1


def _bernoulli(chance: Any, bits: Bits, dtype: torch.dtype) -> Value:
    return p.le(bits.integers(31), round(float(chance) * 2**31) - 1)


def _integer(low: Any, high: Any, bits: Bits, dtype: torch.dtype) -> Value:
    return p.cast(bits.uniform(torch.float64) * (high - low), torch.int64) + low


def distribution_of(name: str, given: dict[str, Any]) -> Distribution | None:
    """Return the distribution of the ATen operator `name` with these arguments, if it is known."""
    get = given.get
    match name.removesuffix("_").removesuffix("_like").removesuffix("_functional"):
        case "rand" | "uniform":
            return partial(_uniform, get("from", 0), get("to", 1))
        case "randn" | "normal":
            return partial(_normal, get("mean", 0), get("std", 1))
        case "log_normal":
            return partial(_log_normal, get("mean", 1), get("std", 2))
        case "exponential":
            return partial(_exponential, get("lambd", 1))
        case "cauchy":
            return partial(_cauchy, get("median", 0), get("sigma", 1))
        case "geometric":
            return partial(_geometric, given["p"])
        case "bernoulli":
            return partial(_bernoulli, get("p", 0.5))
        case "native_dropout":
            return lambda bits, dtype: _bernoulli(1 - given["p"], bits, dtype)
        case "randint" if hint(given["high"] - get("low", 0)) <= _MOST_INTEGERS:
            return partial(_integer, get("low", 0), given["high"])
    return None
