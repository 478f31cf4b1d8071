"""`vmap` with the examples divided among the ranks of a `torch.distributed` process group."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, overload

import torch.distributed as dist
from torch import nn

from plait.api.mapping import Randomness, make_vmap
from plait.api.wrapper import F, transform
from plait.api.wrapping import check_chunk_size
from plait.ir import located
from plait.ir.errors import ConcretizationError
from plait.ops.collectives import Ranks
from plait.tracing.core.trace import Sharding, tracing
from plait.tracing.interop.collectives import check_not_sharded

__all__ = ["vmap"]


@overload
def vmap(
    func: nn.Module,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    *,
    chunk_size: int | None = ...,
    reduce: str | None = ...,
    group: Any = ...,
) -> Callable[..., Any]: ...
@overload
def vmap(
    func: F,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    *,
    chunk_size: int | None = ...,
    reduce: str | None = ...,
    group: Any = ...,
) -> F: ...
@transform
def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
    reduce: str | None = None,
    group: Any = None,
) -> Callable[..., Any]:
    """Like `plait.vmap`, but each rank computes its share of the examples.

    Every rank passes the same arguments, and gets the results and the derivatives that one
    process would. With no process group it runs in this process alone. The arguments that are not
    listed here are those of `plait.vmap`.

    Args:
        reduce: `"sum"` or `"mean"` reduces over the examples, so that their own results are never
            sent between ranks. A result whose `out_dims` is None is not reduced.
        group: The process group, by default that of all ranks.

    Example:
        >>> mean_gradient = plait.distributed.vmap(plait.grad(torch.square), reduce="mean")
        >>> mean_gradient(torch.tensor([1.0, 2.0, 3.0]))
        tensor(4.)
    """
    if reduce not in (None, "sum", "mean"):
        problem = f"distributed.vmap: `reduce` should be None, 'sum' or 'mean'. Got {reduce!r}."
        raise ValueError(located(problem))
    check_chunk_size("vmap", chunk_size)
    divided = functools.partial(_divided, group, reduce)
    return make_vmap(func, in_dims, out_dims, randomness, lambda size: chunk_size, divided)


@contextlib.contextmanager
def _divided(group: Any, reduce: str | None) -> Iterator[Sharding]:
    """Yield the sharding of one call, and report an exception in the call to the other ranks."""
    check_not_sharded(tracing.trace, "Another distributed.vmap")
    has_group = group is not None or (dist.is_available() and dist.is_initialized())
    ranks = Ranks.of(group) if has_group and dist.get_world_size(group) != 1 else None
    try:
        yield Sharding(ranks, reduce)
    except Exception as error:
        # A `ConcretizationError` is not a failure: an outer transform catches it and retraces.
        if ranks and not isinstance(error, ConcretizationError):
            ranks.announce(error)
        raise
