"""Replacements for the fused kernels of `torch.nn` that cannot be traced as they are.

They make a write that their schema does not declare, read values, or lack derivatives.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import _torch
from plait.tracing.aten.dispatch import composes, compute
from plait.tracing.aten.signature import in_schema_order
from plait.tracing.core.modes import Recording, handles, overrides, untraced
from plait.tracing.core.trace import Trace
from plait.tracing.execute.concretization import concretize

aten = torch.ops.aten
_assert = _torch.aten_operator("_assert_async.msg")

# Normalisation


@composes("_weight_norm_interface_backward.default")
def _weight_norm_backward(cotangent: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    """Return the gradients of `v * g / norms` by `v` and `g`."""
    along = (cotangent * v).sum_to_size(norms.shape) / norms
    return (g / norms * (cotangent - v * (along / norms))).to(v.dtype), along.to(g.dtype)


@handles("native_batch_norm.default", "_native_batch_norm_legit.default")
def _batch_norm(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
    """Trace the update of the running statistics too, a write that autograd is not told about."""
    x, _, _, running_mean, running_variance, training, momentum, eps = args
    # The result does not depend on the momentum, which may change on every call.
    results = compute(trace, aten.native_batch_norm.default, (*args[:6], 0.0, eps), {})
    if training and running_mean is not None:
        with Recording(trace):
            x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
            statistics = torch.var_mean(x, [0, *range(2, x.ndim)])
            for running, new in zip((running_variance, running_mean), statistics):
                running.detach().mul_(1 - momentum).add_(new.to(running.dtype), alpha=momentum)
    return results


def _public_forms(*names: str) -> Iterator[Any]:
    """Yield each way to call these operators: as a `torch` function, a packet or an overload."""
    for name in names:
        packet = _torch.aten_operator(name)
        yield from (getattr(torch, name, packet), packet)
        yield from (getattr(packet, overload) for overload in packet.overloads())


@overrides(
    *_public_forms("native_layer_norm", "native_batch_norm"),
    *_public_forms("_native_batch_norm_legit", "_batch_norm_with_update"),
    *_public_forms("cudnn_batch_norm"),
)
def _with_constant_statistics(trace: Trace, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Detach the statistics that a direct caller gets. Backward formulas get them undetached."""
    result, *statistics = func(*args, **kwargs)
    return result, *[x.detach() for x in statistics]


def _with_reserve(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Append the empty `reserve` tensor that cuDNN's form of the operator returns."""
    return *results, results[0].new_zeros(0, dtype=torch.uint8)


def _normalise(*arguments: Any) -> tuple[Tensor, ...]:
    with _torch.without_torch_function():
        return torch.native_batch_norm(*arguments)


composes("_native_batch_norm_legit.no_stats")(lambda *xs: _normalise(*xs[:3], None, None, *xs[3:]))
composes("cudnn_batch_norm.default")(lambda *xs: _with_reserve(_normalise(*xs)))
composes("miopen_batch_norm.default")(_normalise)
composes("_batch_norm_no_update.default")(
    lambda *xs: _with_reserve(_normalise(*xs[:5], False, *xs[5:]))
)
composes("_batch_norm_with_update.default")(
    lambda *xs: _with_reserve(_normalise(*xs[:5], True, *xs[5:]))
)

# Packed sequences


@handles("_pack_padded_sequence.default")
def _pack(trace: Trace, op: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
    x, lengths, batch_first = in_schema_order(op, args, kwargs)
    lengths, shape, device = concretize(trace, lengths), x.shape[:2], x.device
    with untraced():
        places, sizes = op(torch.arange(shape.numel()).view(shape), lengths, batch_first)
        places = places.to(device)  # once, and not on every call
    with Recording(trace):
        return x.flatten(0, 1)[places], sizes


@overrides(_torch.pad_packed_sequence)
def _unpack(trace: Trace, func: Any, data: Tensor, sizes: Tensor, *settings: Any) -> Any:
    batch_first, padding, length = settings
    sizes = concretize(trace, sizes)
    with untraced():
        places, lengths = func(torch.arange(len(data)), sizes, batch_first, -1, length)
        places = places.to(data.device)
    return torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])[places], lengths


# CTC


@overrides(F.ctc_loss)
def _ctc_loss(trace: Trace, func: Any, *args: Any, **options: Any) -> Tensor:
    """Take the mean here, since under a trace PyTorch cannot divide by lengths on the host.

    It would write numbers to raw memory, and leave a tensor on the CPU beside a GPU's losses.
    """
    if options["reduction"] != "mean":
        return func(*args, **options)
    losses, lengths = func(*args, **options | {"reduction": "none"}), args[3]
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device=losses.device)
    return (losses / lengths.to(losses.device).reshape(losses.shape).clamp(min=1)).mean()


# Bags of embeddings


@composes("_embedding_bag.default", "_embedding_bag_forward_only.default")
def _embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> Any:
    """Reduce the bags, and also return what autograd saves for its backward formula.

    That is each index's bag, each bag's size, and for `max` the rows that were largest.
    """
    by_frequency, mode, _, weights, has_end, padding = settings
    indices, count = indices.long(), offsets.shape[0] - has_end
    lengths = offsets.diff(append=offsets.new_full((1,), indices.shape[0]))
    are_valid = (offsets[:1] == 0).all() & (lengths >= 0).all()
    _assert(are_valid, "offsets must start at 0, never decrease, and end within the input")
    places = torch.arange(indices.shape[0], device=indices.device)
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    kept = torch.where(indices == padding, count, bags)  # padding goes to an extra bag
    sizes = bags.new_zeros(count + 1).scatter_add(0, kept, torch.ones_like(bags))[:count]
    rows = F.embedding(indices, table, scale_grad_by_freq=by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    start, targets = rows.new_zeros(count + 1, rows.shape[1]), kept[:, None].expand(rows.shape)
    if mode != 2:
        sums = start.scatter_add(0, targets, rows)[:count]
        return sums / sizes.clamp(min=1)[:, None] if mode == 1 else sums, bags, sizes, sizes.clone()
    # The first of the largest rows gets the whole derivative. An empty bag reads a row of zeros.
    largest = start.scatter_reduce(0, targets, rows.detach(), "amax", include_self=False)
    chosen = torch.where((rows == largest[kept]) | rows.isnan(), places[:, None], places.shape[0])
    first = torch.full_like(start, places.shape[0], dtype=torch.int64)
    first = first.scatter_reduce(0, targets, chosen, "amin")[:count]
    return F.pad(rows, (0, 0, 0, 1)).gather(0, first), bags, sizes, F.pad(indices, (0, 1))[first]
