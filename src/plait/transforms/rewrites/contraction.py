"""Rewrites of contractions, which remove broadcasts and flattened axes from their operands."""

from typing import Any

from plait.ir import Value
from plait.ir.sizes import estimate
from plait.ops.constants import Basis
from plait.ops.contraction import Contract, contract
from plait.ops.layout import Broadcast, Reshape, Sum, broadcast_in_dim, reduce_sum, reshape
from plait.ops.pointwise import add_all, mul
from plait.ops.slicing import Concat, split
from plait.transforms.rewrites.matching import (
    made_by,
    merged_axes,
    number_in,
    rewrites,
    unbroadcast,
)

# Splitting a contraction costs one pass over the result for each piece. It pays if broadcast pieces
# cover at least this many positions of the contracted axis for each piece.
_MIN_SAVED_PER_PIECE = 4


def _arranged(x: Value, labels: Any, target: Any, lengths: dict[int, int]) -> Value:
    """Emit `x`, whose axes have `labels`, permuted and broadcast to the labels `target`."""
    return broadcast_in_dim(x, [lengths[label] for label in target], map(target.index, labels))


def _sides(op: Contract, a: Value, b: Value) -> list[tuple[Value, Any, Value, Any]]:
    """Return `(operand, labels, other operand, other labels)` for each of the two operands."""
    return [(a, op.left, b, op.right), (b, op.right, a, op.left)]


@rewrites(Contract)
def multiply_when_nothing_is_summed(op: Contract, a: Value, b: Value) -> Value | None:
    """Rewrite a contraction with no contracted axis as an elementwise product."""
    if op.summed:
        return None
    lengths = op.lengths(a.shape, b.shape)
    return _arranged(a, op.left, op.result, lengths) * _arranged(b, op.right, op.result, lengths)


@rewrites(Contract)
def drop_unit_labels(op: Contract, a: Value, b: Value) -> Value | None:
    """Contract without the axes of length 1, and add them back to the result."""
    lengths = op.lengths(a.shape, b.shape)
    if 1 not in lengths.values():
        return None
    left, right, result = (
        [label for label in labels if lengths[label] != 1]
        for labels in (op.left, op.right, op.result)
    )
    a, b = reshape(a, map(lengths.__getitem__, left)), reshape(b, map(lengths.__getitem__, right))
    return _arranged(contract(a, left, b, right, result, op.precision), result, op.result, lengths)


@rewrites(Contract)
def contract_before_broadcast(op: Contract, a: Value, b: Value) -> Value | None:
    """Move the broadcast of an operand to the result."""
    lengths = op.lengths(a.shape, b.shape)
    for x, labels, other, other_labels in _sides(op, a, b):
        base, dims = unbroadcast(x)
        if base is x:
            continue
        base_labels = [labels[d] for d in dims]
        broadcast_and_summed = [label for label in op.summed if label not in base_labels]
        if broadcast_and_summed and number_in(base) is not None:
            other = reduce_sum(other, map(other_labels.index, broadcast_and_summed))
            other_labels = [label for label in other_labels if label not in broadcast_and_summed]
        elif broadcast_and_summed:
            # Taking a factor out of a sum could turn inf - inf into inf, so the operand stays
            # broadcast along the contracted axes.
            if len(base_labels) + len(broadcast_and_summed) == len(labels):
                continue
            base, base_labels = (
                _arranged(base, base_labels, base_labels + broadcast_and_summed, lengths),
                base_labels + broadcast_and_summed,
            )
        result = [label for label in op.result if label in base_labels or label in other_labels]
        if x is a:
            product = contract(base, base_labels, other, other_labels, result, op.precision)
        else:
            product = contract(other, other_labels, base, base_labels, result, op.precision)
        return _arranged(product, result, op.result, lengths)
    return None


@rewrites(Contract)
def skip_the_basis(op: Contract, a: Value, b: Value) -> Value | None:
    """Rewrite a contraction with the identity matrix as a relabelling of one axis."""
    for x, labels, other, other_labels in _sides(op, a, b):
        if made_by(x, Basis) and len(op.summed) == 1:
            (free,) = (label for label in labels if label not in op.summed)
            if free not in other_labels:
                renamed = [free if label in op.summed else label for label in other_labels]
                return _arranged(other, renamed, op.result, op.lengths(a.shape, b.shape))
    return None


@rewrites(Contract)
def contract_before_merge(op: Contract, a: Value, b: Value) -> Value | None:
    """Contract with the original axes where PyTorch flattened them to call a matrix product."""
    lengths = op.lengths(a.shape, b.shape)
    parts = {
        labels[dim]: merged
        for x, labels, _, _ in _sides(op, a, b)
        if (node := made_by(x, Reshape))
        for dim, merged in merged_axes(node).items()
        if labels[dim] in op.result
    }
    if not parts:
        return None
    left, right, result = (
        {
            (label, i): n
            for label in labels
            for i, n in enumerate(parts.get(label, [lengths[label]]))
        }
        for labels in (op.left, op.right, op.result)
    )
    a, b = reshape(a, left.values()), reshape(b, right.values())
    product = contract(a, list(left), b, list(right), list(result), op.precision)
    return reshape(product, map(lengths.__getitem__, op.result))


@rewrites(Contract)
def contract_piece_by_piece(op: Contract, a: Value, b: Value) -> Value | None:
    """Split a contraction over a concatenated axis into a sum of one contraction for each piece.

    A layer that reads `cat([x, y.expand(...)])` then multiplies `y` only once.
    """
    for x, labels, other, other_labels in _sides(op, a, b):
        node = made_by(x, Concat)
        if node is None or (label := labels[node.op.dim]) not in op.summed:
            continue
        lengths = [piece.shape[node.op.dim] for piece in node.inputs]
        saved = sum(
            length
            for piece, length in zip(node.inputs, lengths)
            if (made := made_by(piece, Broadcast)) and made.op.repeats
        )
        if estimate(saved) >= _MIN_SAVED_PER_PIECE * len(lengths):
            pairs = zip(node.inputs, split(other, other_labels.index(label), lengths))
            parts = [
                contract(u, labels, v, other_labels, op.result, op.precision) for u, v in pairs
            ]
            return add_all(sorted(parts, key=lambda part: estimate(unbroadcast(part)[0].type.size)))
    return None


@rewrites(Sum)
def contract_a_summed_product(op: Sum, x: Value) -> Value | None:
    """Rewrite `sum(a * b)` with a broadcast operand as a contraction, so `a * b` is not stored."""
    node = made_by(x, mul)
    if node is None or not x.type.is_differentiable:
        return None
    (a, left), (b, right) = map(unbroadcast, node.inputs)
    repeats = any(made.op.repeats for y in node.inputs if (made := made_by(y, Broadcast)))
    summed = [d for d in op.dims if d in left and d in right]
    result = [d for d in range(x.ndim) if d not in summed]
    if not repeats or not summed or not {*left, *right}.issuperset(result):
        return None
    product = contract(a, left, b, right, result)
    return reduce_sum(product, [result.index(d) for d in op.dims if d in result])
