"""Splitting a value along an axis into the pieces from which it was concatenated.

If `x = concat(a, b)` along a looped axis, then `x * w` has the pieces `a * w[:n]` and `b * w[n:]`.
A sum over that axis, or a store, can take each piece by itself. The concatenation is then never
formed, and pieces that are zero, shared or outer products can be simplified. A matrix that was
flattened into the axis is one piece, with its two axes restored.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from plait.backends.native.scalarize.accesses import AffineAccess, dense_access, reindexed
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    ABS,
    ADD,
    ALLOCATION,
    DIV,
    LOAD,
    MUL,
    SCALE,
    UNFUSED,
    Opcode,
)

_MOST_PIECES = 40
_LARGEST_PIECEWISE = 8  # expressions that are rebuilt for each piece
_REBUILT: dict[Opcode, Callable[..., Expr]] = {
    ADD: lambda x, a, b: x.builder.add(a, b, may_cancel=x.data is UNFUSED),
    MUL: lambda _, a, b: a * b,
    DIV: lambda _, a, b: a / b,
    ABS: lambda _, a: abs(a),
    SCALE: lambda x, a: x.builder.scale(x.data, a),
}


class Piece(NamedTuple):
    """A value, and the elements of a buffer or an axis that it fills.

    With a `dynamic_offset`, the address is only known at run time, and the value is added to what
    is there.
    """

    value: Expr
    access: AffineAccess
    dynamic_offset: Expr | None = None


def _concatenated_pieces(x: Expr, axis: int) -> list[Piece] | None:
    """If `x` loads a concatenation or a flattened value along `axis`, return its pieces.

    Their accesses give positions along `axis`.
    """
    if x.op is not LOAD or len(x.args) > 1 or not x.axes >> axis & 1:
        return None
    buffer, others = x.args[0], dict(x.data.strides)
    step = others.pop(axis)
    if buffer.op is ALLOCATION:
        stored = [Piece(store.args[0], store.data, *store.args[1:]) for store in buffer.args]
    elif buffer.axes.bit_count() > x.axes.bit_count():
        stored = [Piece(buffer, dense_access(buffer))]
    else:
        return None
    pieces, lengths = [], x.builder.lengths
    for value, (offset, strides), dynamic_offset in stored:
        # The piece must move like `x` along the other axes, and fit within this one.
        own = [pair for pair in strides if pair not in others.items()]
        start = offset - x.data.offset
        if dynamic_offset or len(strides) - len(own) < len(others) or step < 0 or start < 0:
            return None
        if start % step or any(stride % step for _, stride in own):
            return None
        if start + sum(stride * (lengths[a] - 1) for a, stride in own) >= step * lengths[axis]:
            return None
        pieces.append(
            Piece(value, AffineAccess(start // step, tuple((a, s // step) for a, s in own)))
        )
    return pieces


def pieces_along(x: Expr, axis: int) -> list[Piece] | None:
    """Return the pieces of `x` along `axis`, or None if it cannot be split.

    `x` must be a few arithmetic operations on loads, and those loads that are concatenations must
    be cut at the same positions. `x` is a structural zero wherever no piece lies.
    """
    # Collect the arithmetic that varies along the axis, down to its loads.
    subtree, stack = {x}, [x]
    while stack and len(subtree) <= _LARGEST_PIECEWISE:
        node = stack.pop()
        if node.op is not LOAD and node.op not in _REBUILT:
            return None
        if node.op is not LOAD:
            fresh = {arg for arg in node.args if arg.axes >> axis & 1} - subtree
            subtree |= fresh
            stack += fresh
    loads = [node for node in subtree if node.op is LOAD]
    concatenations = {
        node: found for node in loads if (found := _concatenated_pieces(node, axis)) is not None
    }
    if stack or not concatenations or any(len(node.args) > 1 for node in loads):
        return None
    accesses = {
        piece.access: None
        for node in sorted(concatenations, key=_id)
        for piece in concatenations[node]
    }
    if len(accesses) > _MOST_PIECES or any(access.axes & x.axes for access in accesses):
        return None
    if not accesses:
        return None
    addresses = np.concatenate([access.addresses(x.builder).ravel() for access in accesses])
    if len(concatenations) > 1 and len(np.unique(addresses)) < len(addresses):
        return None
    stored = {(node, p.access): p.value for node, pieces in concatenations.items() for p in pieces}

    def at(access: AffineAccess, node: Expr) -> Expr:
        """Return `node` restricted to the piece at `access`."""
        if node in concatenations:
            return stored.get((node, access), x.builder.zero(node.dtype))
        if node not in subtree:
            return node
        if node.op is LOAD:
            return reindexed(node, {axis: access})
        return _REBUILT[node.op](node, *[at(access, arg) for arg in node.args])

    # No piece lies at -1, so that stands for the gaps, where `x` must be zero.
    if len(addresses) < x.builder.lengths[axis] and not at(AffineAccess(-1), x).is_zero:
        return None
    return [Piece(at(access, x), access) for access in accesses]


def _id(x: Expr) -> int:
    return x.id


def split_nested_pieces(pieces: Sequence[Piece]) -> list[Piece]:
    """Return equivalent pieces, with each that is a concatenation replaced by its own pieces."""
    result = []
    for piece in pieces:
        value, (offset, strides), dynamic_offset = piece
        is_splittable = len(strides) == 1 and not dynamic_offset and value.axes == piece.access.axes
        inner = pieces_along(value, strides[0][0]) if is_splittable else None
        if inner is None or (
            value.op is not LOAD and all(len(p.access.strides) < 2 for p in inner)
        ):
            result.append(piece)
            continue
        step = strides[0][1]
        parts = [
            Piece(part, AffineAccess(offset + at * step, tuple((a, s * step) for a, s in along)))
            for part, (at, along), _ in inner
            if not part.is_zero
        ]
        result += split_nested_pieces(parts)
    return result
