"""Operators whose result has a length that depends on the data, such as `unique`.

Each concretizes that length and nothing more, so examples that agree on it share a trace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import located
from plait.ops.precision import at_full_precision
from plait.tracing.aten.dispatch import composes
from plait.tracing.aten.masks import size_from
from plait.tracing.aten.rules.scattering import segment_reduce

aten = torch.ops.aten
_assert = _torch.aten_operator("_assert_async.msg")


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the start of each run of equal rows, the run of each row, and each run's length."""
    differs = (rows[1:] != rows[:-1]).any(1)
    is_start = torch.cat([differs.new_ones(min(rows.shape[0], 1)), differs])
    starts = is_start.nonzero()[:, 0]
    return starts, is_start.cumsum(0) - 1, starts.diff(append=starts.new_full((1,), rows.shape[0]))


def _unique(x: Tensor, dim: int | None, sort: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unique values, the inverse indices and the counts."""
    items = x.flatten() if dim is None else x.movedim(dim, 0)
    rows, order = (
        items.detach()[..., None].flatten(1),
        torch.arange(items.shape[0], device=x.device),
    )
    for column in reversed(rows.unbind(1)) if sort else ():
        order = order[column[order].argsort(stable=True)]
    starts, run_of, counts = _runs(rows[order])
    values, inverse = items[order[starts]], run_of.scatter(0, order, run_of)
    if dim is None:
        return values, inverse.view(x.shape), counts
    return values.movedim(0, dim).contiguous(), inverse, counts


def _only_requested(results: tuple[Tensor, ...], *flags: bool) -> tuple[Tensor, ...]:
    """Replace each optional result whose flag is False with an empty tensor, as ATen does."""
    values, *extras = results
    return values, *[x if flag else x.new_zeros(0) for x, flag in zip(extras, flags)]


composes("_unique.default")(lambda x, _, inverse: _only_requested(_unique(x, None, True), inverse))
composes("_unique2.default")(lambda x, _, *flags: _only_requested(_unique(x, None, True), *flags))
composes("unique_dim.default")(lambda x, dim, *_: _unique(x, dim, True))
composes("unique_dim_consecutive.default")(lambda x, dim, *_: _unique(x, dim, False))


@composes("unique_consecutive.default")
def _unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    results = _unique(x, dim, False)
    return _only_requested(results, inverse, counts) if dim is None else results


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise RuntimeError(located(problem))


@composes("bincount.default")
def _bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    is_valid = x.ndim == 1 and not x.is_floating_point() and least >= 0 and (x >= 0).all()
    _require(is_valid, "bincount only supports 1-d non-negative integral inputs.")
    _require(weights is None or weights.shape == x.shape, "bincount needs a weight for each input.")
    x = x.long()
    if weights is None or x.shape[0] == 0:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    length = size_from((x.max() + 1).clamp(min=least)) if x.shape[0] else least
    return weights.new_zeros(length).scatter_add(0, x, weights)


@composes("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, length: int | None) -> Tensor:
    problem = "repeats must be a 1-d tensor of integers, and can not be negative."
    _require(repeats.ndim == 1 and not repeats.is_floating_point(), problem)
    if length is not None and repeats.is_cuda:  # as in eager code, the call then does not wait
        total, is_valid = length, (repeats >= 0).all() & (repeats.sum() == length)
        _assert(is_valid, "repeats can not be negative, and must add up to output_size")
    else:
        _require((repeats >= 0).all(), problem)
        total = size_from(repeats.sum())
        if length is not None and length != total:
            raise RuntimeError(located(f"output_size is {length}, but repeats add up to {total}."))
    places = torch.arange(total, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


@composes("linalg_lstsq.default")
@at_full_precision
def _least_squares(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Any:
    """Solve by the pseudoinverse. Whether there are residuals depends on the matrices' ranks."""
    driver = (driver or ("gelsy" if a.is_cpu else "gels")).lower()
    _require(driver in ("gels", "gelsy", "gelsd", "gelss"), f"lstsq has no driver {driver!r}.")
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    columns, rcond = b[..., None] if is_vector else b, 0.0 if driver == "gels" else rcond
    solution = torch.linalg.pinv(a, rtol=rcond) @ columns
    a = a.expand(*solution.shape[:-2], -1, -1)
    rank, singular = torch.linalg.matrix_rank(a.detach(), rtol=rcond), torch.linalg.svdvals(a)
    errors, nothing = a @ solution - columns, singular.new_zeros(0)
    has_residuals = a.shape[-2] > a.shape[-1] and driver != "gelsy"
    if has_residuals and driver != "gels":
        has_residuals = bool((rank == a.shape[-1]).all())
    return (
        solution[..., 0] if is_vector else solution,
        (errors * errors.conj()).real.sum(-2) if has_residuals else nothing,
        rank.new_zeros(0) if driver == "gels" else rank,
        singular.detach() if driver in ("gelsd", "gelss") else nothing.clone(),
    )


@composes("segment_reduce.default")
def _segment_reduce(x: Tensor, how: str, lengths: Any, _: Any, bounds: Any, *settings: Any) -> Any:
    axis, unsafe, initial = settings
    _require(lengths is not None or bounds is not None, "segment_reduce needs lengths or offsets.")
    if bounds is None:
        is_valid = unsafe or ((lengths >= 0).all() & (lengths.sum(-1) == x.shape[axis]).all())
        _require(is_valid, "segment_reduce: lengths must add up to the size of the axis.")
        bounds = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    else:
        is_valid = (bounds.diff() >= 0).all() & ((bounds >= 0) & (bounds <= x.shape[axis])).all()
        _assert(is_valid, "segment_reduce: offsets must lie within the axis, and never decrease.")
    how = {"amax": "max", "amin": "min"}.get(how, how)
    return segment_reduce(x, how, bounds, axis % x.ndim, initial)


def _with_lengths_as_lists(operator: Any, at: int) -> Callable[..., Any]:
    """Return `operator`, adapted to take tensors for the two lists of lengths at position `at`."""

    def call(*arguments: Any) -> Any:
        lengths = [x.tolist() for x in arguments[at : at + 2]]
        return operator(*arguments[:at], *lengths, *arguments[at + 2 :])

    return call


composes("_ctc_loss.Tensor")(_with_lengths_as_lists(aten._ctc_loss.default, 2))
composes("_ctc_loss_backward.Tensor")(_with_lengths_as_lists(aten._ctc_loss_backward.default, 3))
