"""The expressions that write a kernel's outputs.

Most of an output is stored to an allocation, which an `OUTPUT` then copies out. A matrix that is a
sum of outer products, such as a weight gradient, becomes an `OUTER_OUTPUT` instead. That multiplies
the factors straight into the result, so the matrix never takes up scratch for each lane.
"""

from collections.abc import Iterator

from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.buffers import BufferContents, store
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    ACCUMULATE,
    ALLOCATION,
    COPY,
    OUTER_OUTPUT,
    OUTPUT,
    SCALE,
    SCATTER_OUTPUT,
    STORE,
    AllocationData,
    OuterOutputData,
    OutputData,
)
from plait.backends.native.scalarize.pieces import Piece, split_nested_pieces
from plait.backends.native.scalarize.sums import multiply_all, outer_terms


def output_expressions(
    contents: BufferContents, number: int, varying: bool, is_summed: bool, is_contiguous: bool
) -> Iterator[Expr]:
    """Yield the roots that write `contents` to output `number`.

    `is_summed` says that the output is summed over the batch. Outer products are only used if
    `is_contiguous`, which says that the elements of one example, or of the sum, are adjacent.
    """
    builder, dtype = contents.builder, contents.dtype
    if contents.pieces and (scatter := contents.pieces[0].value).op is SCATTER_OUTPUT:
        data = scatter.data._replace(number=number)
        yield builder.create(SCATTER_OUTPUT, scatter.args, data, dtype, 0, True)
        return
    stored, matrices = [], []
    for piece in split_nested_pieces(contents.pieces):
        outer = _as_outer(piece, number, is_summed) if varying and is_contiguous else None
        if outer is None:
            stored.append(piece)
        else:
            matrices.append((piece.access.offset, builder.volume(piece.access.axes)))
            yield outer
    # Each range between two outer products gets an allocation of its own.
    start = 0
    for stop, skipped in [*sorted(matrices), (contents.size, 0)]:
        pieces = [
            Piece(value, AffineAccess(access.offset - start, access.strides))
            for value, access, _ in stored
            if start <= access.offset < stop
        ]
        if stop > start:
            covered = sum(builder.volume(piece.access.axes) for piece in pieces)
            stores = tuple(store(p, varying, ACCUMULATE if is_summed else STORE) for p in pieces)
            data = AllocationData(stop - start, covered < stop - start and not is_summed)
            allocation = builder.create(ALLOCATION, stores, data, dtype, 0, varying)
            yield builder.create(
                OUTPUT, (allocation,), OutputData(number, start, is_summed), dtype, 0, varying
            )
        start = stop + skipped


def _as_outer(piece: Piece, number: int, is_summed: bool) -> Expr | None:
    """Return an `OUTER_OUTPUT` for the piece, if it is a row-major sum of outer products."""
    value, access, _ = piece
    builder = value.builder
    if len(access.strides) != 2 or value.axes != access.axes:
        return None
    (column, step), (row, pitch) = sorted(access.strides, key=lambda pair: pair[1])
    terms = outer_terms(value)
    if terms is None or (step, pitch) != (1, builder.lengths[column]):
        return None
    pairs = []
    for factors, summed in terms:
        left = multiply_all(x for x in factors if x.axes >> row & 1)
        right = multiply_all(x for x in factors if x.axes >> column & 1)
        if rest := [x for x in factors if not x.axes & value.axes]:
            if builder.volume(left.axes) < builder.volume(right.axes):
                left = multiply_all([*rest, left])
            else:
                right = multiply_all([*rest, right])
        if (left.axes | right.axes) & ~value.axes != summed:
            return None
        pairs.append((left, right))
    args = tuple(_as_varying(x) for pair in _merged_pairs(pairs) for x in pair)
    outer = OuterOutputData(number, access.offset, is_summed, row, column)
    return builder.create(OUTER_OUTPUT, args, outer, value.dtype, 0, True)


def _merged_pairs(pairs: list[tuple[Expr, Expr]]) -> list[tuple[Expr, Expr]]:
    """Merge the products that share a factor: `u ⊗ v + u ⊗ w` becomes `u ⊗ (v + w)`."""
    for _ in range(2):  # each pass merges on one side, and swaps the sides
        partners: dict[tuple[Expr, int], list[Expr]] = {}
        for x, y in pairs:
            if x.op is SCALE:
                x, y = x.args[0], y.builder.scale(x.data, y)
            partners.setdefault((x, y.axes), []).append(y)
        pairs = [(x.builder.add_all(ys, x.dtype), x) for (x, _), ys in partners.items()]
    return pairs


def _as_varying(x: Expr) -> Expr:
    return x if x.varying else x.builder.intern(COPY, (x,), x.dtype, varying=True)
