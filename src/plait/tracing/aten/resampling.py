"""`F.interpolate` on symbolic sizes. PyTorch's own path to the kernels takes only fixed ones."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ir import Type
from plait.ir.sizes import hint, is_symbolic, unwrap
from plait.tracing.core.modes import overrides, untraced
from plait.tracing.core.symints import SYMBOLIC_TYPES
from plait.tracing.core.trace import Trace

_OPERATORS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "bicubic", "trilinear")},
}


@overrides(F.interpolate)
def _interpolate(trace: Trace, func: Any, x: Tensor, **options: Any) -> Tensor:
    rank, mode, has_size = x.ndim - 2, options["mode"], options["size"] is not None
    given = options["size"] if has_size else options["scale_factor"]
    numbers = list(given) if isinstance(given, list | tuple) else [given] * rank
    kinds = {int, *SYMBOLIC_TYPES} if has_size else {int, float}
    is_plain = mode in _OPERATORS and kinds.issuperset(map(type, numbers))
    if not is_plain or not any(map(is_symbolic, (Type.of(x).size, *map(unwrap, numbers)))):
        return func(x, **options)
    _check_arguments(Type.of(x), options, [hint(unwrap(n)) for n in numbers])
    size, scales = numbers, list[Any]([None] * rank)
    if not has_size:
        size = [*map(_scaled, x.shape[2:], numbers)]
        scales = scales if options["recompute_scale_factor"] else [*map(float, numbers)]
    name = f"{_OPERATORS[mode]}{rank}d"
    operator = getattr(torch.ops.aten, f"_{name}_aa" if options["antialias"] else name).default
    corners = [] if mode.startswith("nearest") else [bool(options["align_corners"])]
    return operator(x, size, *corners, *scales)


def _check_arguments(type: Type, options: dict[str, Any], numbers: list[Any]) -> None:
    """Raise what PyTorch does for the bound sizes. `numbers` has the size or else the scales."""
    name = "scale_factor" if options["size"] is None else "size"
    with untraced():
        blank = torch.zeros([*map(hint, type.shape)], dtype=type.dtype, device=type.device)
        F.interpolate(blank, **dict[str, Any](options, **{name: numbers}))


def _scaled(length: Any, scale: float) -> Any:
    return length * int(scale) if scale == int(scale) else math.floor(length * scale)
