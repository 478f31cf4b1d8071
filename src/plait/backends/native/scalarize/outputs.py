"""How a kernel's results leave it: through a buffer, or as a list of outer products."""

from collections.abc import Iterator

from plait.backends.native.scalarize.buffers import Contents, Piece, Place, flattened, store
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    ACCUMULATE,
    ALLOCATION,
    COPY,
    OUTER_OUTPUT,
    OUTPUT,
    SCALE,
    STORE,
    AllocationData,
    OuterOutputData,
    OutputData,
)
from plait.backends.native.scalarize.sums import outer_terms, product


def exports(
    contents: Contents, number: int, varying: bool, is_summed: bool, direct: bool
) -> Iterator[Expr]:
    """The expressions that write an output. Outer products need `direct` access to its rows."""
    algebra, dtype = contents.algebra, contents.dtype
    staged, matrices = [], []
    for piece in flattened(contents.pieces):
        outer = _as_outer(piece, number, is_summed) if varying and direct else None
        if outer is None:
            staged.append(piece)
        else:
            matrices.append((piece.place.offset, algebra.volume(piece.place.axes)))
            yield outer
    start = 0
    for stop, skipped in [*sorted(matrices), (contents.size, 0)]:
        pieces = [
            Piece(value, Place(place.offset - start, place.strides))
            for value, place, _ in staged
            if start <= place.offset < stop
        ]
        if stop > start:
            covered = sum(algebra.volume(piece.place.axes) for piece in pieces)
            stores = tuple(store(p, varying, ACCUMULATE if is_summed else STORE) for p in pieces)
            packing = AllocationData(stop - start, covered < stop - start and not is_summed)
            pack = algebra.new(ALLOCATION, stores, packing, dtype, 0, varying)
            yield algebra.new(
                OUTPUT, (pack,), OutputData(number, start, is_summed), dtype, 0, varying
            )
        start = stop + skipped


def _as_outer(piece: Piece, number: int, is_summed: bool) -> Expr | None:
    value, place, _ = piece
    algebra = value.algebra
    if len(place.strides) != 2 or value.axes != place.axes:
        return None
    (column, step), (row, pitch) = sorted(place.strides, key=lambda pair: pair[1])
    terms = outer_terms(value)
    if terms is None or (step, pitch) != (1, algebra.lengths[column]):
        return None
    pairs = []
    for factors, summed in terms:
        down = product(x for x in factors if x.axes >> row & 1)
        across = product(x for x in factors if x.axes >> column & 1)
        if rest := [x for x in factors if not x.axes & value.axes]:
            if algebra.volume(down.axes) < algebra.volume(across.axes):
                down = product([*rest, down])
            else:
                across = product([*rest, across])
        if (down.axes | across.axes) & ~value.axes != summed:
            return None
        pairs.append((down, across))
    args = tuple(_in_lanes(x) for pair in _merged_pairs(pairs) for x in pair)
    outer = OuterOutputData(number, place.offset, is_summed, row, column)
    return algebra.new(OUTER_OUTPUT, args, outer, value.dtype, 0, True)


def _merged_pairs(pairs: list[tuple[Expr, Expr]]) -> list[tuple[Expr, Expr]]:
    """Terms that share a factor become one, with the sum of their other factors."""
    for _ in range(2):
        partners: dict[tuple[Expr, int], list[Expr]] = {}
        for x, y in pairs:
            if x.op is SCALE:
                x, y = x.args[0], y.algebra.scale(x.data, y)
            partners.setdefault((x, y.axes), []).append(y)
        pairs = [(x.algebra.add_all(ys, x.dtype), x) for (x, _), ys in partners.items()]
    return pairs


def _in_lanes(x: Expr) -> Expr:
    return x if x.varying else x.algebra.make(COPY, (x,), x.dtype, varying=True)
