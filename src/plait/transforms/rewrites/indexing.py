"""Rewrites of gathers and scatters, so that each index moves as long a row as possible."""

from plait.ir import Value
from plait.ops.indexing import Gather, ScatterAdd
from plait.ops.layout import Broadcast, broadcast_in_dim, permute, without
from plait.transforms.rewrites.matching import rewrites, unbroadcast


@rewrites(Gather, ScatterAdd, after=[Broadcast])
def index_whole_rows(op: Gather | ScatterAdd, x: Value, *indices: Value) -> Value | None:
    """Move each batch axis along which the indices only repeat to the end, into the rows.

    `torch.gather` and `scatter_add` are given an index that is expanded along the features.
    """
    sources = [unbroadcast(index) for index in indices]
    shape, batch = indices[0].shape, range(op.batch_rank)
    repeated = [dim for dim in batch if not any(dim in dims for _, dims in sources)]
    if not repeated:
        return None
    kept, rank = without(range(len(shape)), repeated), op.batch_rank - len(repeated)
    narrowed = [
        broadcast_in_dim(source, without(shape, repeated), [kept.index(dim) for dim in dims])
        for source, dims in sources
    ]
    order = [*without(range(x.ndim), repeated), *repeated]
    if isinstance(op, Gather):
        y = Gather(rank)(permute(x, order), *narrowed)
    else:
        table = (*without(op.shape, repeated), *[op.shape[dim] for dim in repeated])
        y = ScatterAdd(rank, table)(permute(x, order), *narrowed)
    return broadcast_in_dim(
        y,
        (shape + x.shape[op.batch_rank + len(indices) :]) if isinstance(op, Gather) else op.shape,
        [*without(range(y.ndim), repeated), *repeated],
    )


@rewrites(ScatterAdd, after=[Broadcast])
def scatter_before_broadcast(op: ScatterAdd, picked: Value, *indices: Value) -> Value | None:
    """Scatter only once along each axis of the rows that repeats, as in a count of neighbours."""
    source, dims = unbroadcast(picked)
    repeated = [dim for dim in range(indices[0].ndim, picked.ndim) if dim not in dims]
    if not repeated:
        return None
    kept = without(range(picked.ndim), repeated)
    rows = broadcast_in_dim(source, without(picked.shape, repeated), [*map(kept.index, dims)])
    absent = [dim + len(op.shape) - picked.ndim for dim in repeated]
    table = ScatterAdd(op.batch_rank, without(op.shape, absent))(rows, *indices)
    return broadcast_in_dim(table, op.shape, without(range(len(op.shape)), absent))
