"""Batching rules for opaque operators, grouped by how the operators treat their axes.

A rule takes the operator and its arguments by name, and is traced. Every tensor has the batch axis
in front. The results are reshaped to their types afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.tracing.aten.rules.registry import batches

Arguments = dict[str, Any]


def _map_tensors(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    return {name: change(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}


def _first_tensor(arguments: Arguments) -> Tensor:
    return next(x for x in arguments.values() if isinstance(x, Tensor))


@batches(
    *("mode", "cummax", "cummin", "_logcumsumexp", "_fft_c2c", "_fft_r2c", "_fft_c2r"),
    *("scatter_reduce", "scatter.reduce", "scatter.value_reduce"),
)
def _along_axes(op: Any, arguments: Arguments) -> Any:
    """Batch an operator that works along `dim` and treats every other axis alike."""
    arguments = _map_tensors(arguments, lambda x: x[:, None] if x.ndim == 1 else x)
    rank, dim = _first_tensor(arguments).ndim - 1, arguments["dim"]
    dim = dim % rank + 1 if isinstance(dim, int) else [d % rank + 1 for d in dim]
    return op(**arguments | {"dim": dim})


@batches("linalg_vector_norm", "hash_tensor")
def _reduction(op: Any, arguments: Arguments) -> Any:
    """Like `_along_axes`, for an operator where no `dim` means every axis."""
    every = list(range(max(_first_tensor(arguments).ndim - 1, 1)))
    return _along_axes(op, arguments | {"dim": arguments["dim"] or every})


def _with_backward(*names: str) -> list[str]:
    return [each for name in names for each in (name, f"{name}_backward")]


_RESAMPLERS = _with_backward(
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
)
_POOLS = (
    "avg_pool{}d",
    "_adaptive_avg_pool{}d",
    "adaptive_max_pool{}d",
    "max_pool{}d_with_indices",
)


@batches(
    *_RESAMPLERS,
    *_with_backward(
        *(name.format(rank) for name in (*_POOLS, "grid_sampler_{}d") for rank in "23")
    ),
    *(f"{kind}_pad{rank}d_backward" for kind in ("reflection", "replication") for rank in "123"),
    *("max_unpool2d", "max_unpool3d", "im2col", "col2im"),
)
def _merge_into_images(op: Any, arguments: Arguments) -> Any:
    """Batch an operator on a stack of images or channels, by merging the batch into that axis."""
    arguments = _map_tensors(arguments, lambda x: x.flatten(0, 1))
    if "input_size" in arguments:
        count = _first_tensor(arguments).shape[0]
        arguments["input_size"] = [count, *arguments["input_size"][1:]]
    return op(**arguments)


@batches(*_with_backward("fractional_max_pool2d", "fractional_max_pool3d"))
def _fractional_pool(op: Any, arguments: Arguments) -> Any:
    """Like `_merge_into_images`, but `random_samples` always has an axis for the stack."""
    is_stack = arguments["self"].ndim == len(arguments["kernel_size"]) + 3
    if "random_samples" in arguments and not is_stack:
        return op(**arguments | {"random_samples": arguments["random_samples"].flatten(0, 1)})
    return _merge_into_images(op, arguments)


def _stack_of_matrices(*ranks: int) -> Callable[[Any, Arguments], Any]:
    """Make a rule for operators whose tensors have `ranks` core axes after axes that broadcast."""

    def rule(op: Any, arguments: Arguments) -> Any:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        depth = max(x.ndim - rank for x, rank in zip(tensors.values(), ranks))
        for (name, x), rank in zip(tensors.items(), ranks):
            arguments[name] = x.reshape(x.shape[0], *[1] * (depth + rank - x.ndim), *x.shape[1:])
        return op(**arguments)

    return rule


batches(
    *("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_qr", "geqrf"),
    *("linalg_lu", "linalg_lu_factor_ex", "linalg_ldl_factor_ex"),
    *("triangular_solve", "_cdist_backward"),
    *("linalg_matrix_sqrth", "linalg_polar"),
)(_stack_of_matrices(2, 2, 2, 2))
batches(
    *("lu_unpack", "linalg_lu_solve", "linalg_ldl_solve", "linalg_householder_product", "ormqr")
)(_stack_of_matrices(2, 1, 2))
batches("view.dtype", "_pin_memory")(_stack_of_matrices(0))
batches("linalg_pinv.atol_rtol_tensor")(_stack_of_matrices(2, 0, 0))


@batches("searchsorted.Tensor")
def _search(op: Any, arguments: Arguments) -> Tensor:
    values = arguments["self"]
    if arguments["sorted_sequence"].ndim == 2:
        values = values.reshape(len(values), values.numel() // len(values))
    return op(**arguments | {"self": values})


@batches("nonzero_static")
def _first_nonzeros(op: Any, arguments: Arguments) -> Tensor:
    x, size = arguments["self"], arguments["size"]
    seen = (x != 0).reshape(x.shape[0], x.numel() // x.shape[0]).cumsum(1)
    wanted = torch.arange(1, size + 1, device=x.device).repeat(x.shape[0], 1)
    flat = torch.searchsorted(seen, wanted)[..., None]
    is_found, places = flat < seen.shape[1], [flat[..., :0]]
    for length in reversed(x.shape[1:]):
        places.insert(0, flat % max(length, 1))
        flat = flat // max(length, 1)
    return torch.where(is_found, torch.cat(places, -1), arguments["fill_value"])


@batches("_ctc_loss.default", "_ctc_loss_backward.default")
def _merge_into_sequences(op: Any, arguments: Arguments) -> Any:
    """Merge the batch into the sequences: axis 1 of `log_probs` and its gradient, else axis 0."""
    size, frames = len(arguments["log_probs"]), arguments["log_probs"].transpose(0, 1).flatten(1, 2)
    arguments = _map_tensors(arguments, lambda x: x.flatten(0, 1)) | {"log_probs": frames}
    result = op(**arguments | {key: arguments[key] * size for key in arguments if "lengths" in key})
    if isinstance(result, Tensor):
        return result.unflatten(1, (size, -1)).transpose(0, 1)
    return result
