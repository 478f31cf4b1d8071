"""Rewrites that give each product its true operands, free of repeats and of flattened axes."""

from typing import Any

from plait.ir import Value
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

# Each piece of a split product costs a pass over the result, which so many saved terms repay.
_SAVED_FOR_EACH_PIECE = 4


def _arranged(x: Value, labels: Any, target: Any, lengths: dict[int, int]) -> Value:
    """`x`, whose axes are `labels`, with the axes `target`."""
    return broadcast_in_dim(x, [lengths[label] for label in target], map(target.index, labels))


def _sides(op: Contract, a: Value, b: Value) -> list[tuple[Value, Any, Value, Any]]:
    return [(a, op.left, b, op.right), (b, op.right, a, op.left)]


@rewrites(Contract)
def multiply_when_nothing_is_summed(op: Contract, a: Value, b: Value) -> Value | None:
    if op.summed:
        return None
    lengths = op.lengths(a.shape, b.shape)
    return _arranged(a, op.left, op.result, lengths) * _arranged(b, op.right, op.result, lengths)


@rewrites(Contract)
def drop_unit_labels(op: Contract, a: Value, b: Value) -> Value | None:
    lengths = op.lengths(a.shape, b.shape)
    if 1 not in lengths.values():
        return None
    left, right, result = (
        [label for label in labels if lengths[label] != 1]
        for labels in (op.left, op.right, op.result)
    )
    a, b = reshape(a, map(lengths.__getitem__, left)), reshape(b, map(lengths.__getitem__, right))
    return _arranged(contract(a, left, b, right, result), result, op.result, lengths)


@rewrites(Contract)
def contract_before_broadcast(op: Contract, a: Value, b: Value) -> Value | None:
    lengths = op.lengths(a.shape, b.shape)
    for x, labels, other, other_labels in _sides(op, a, b):
        core, dims = unbroadcast(x)
        if core is x:
            continue
        own = [labels[d] for d in dims]
        repeated_terms = [label for label in op.summed if label not in own]
        if repeated_terms and number_in(core) is not None:
            other = reduce_sum(other, map(other_labels.index, repeated_terms))
            other_labels = [label for label in other_labels if label not in repeated_terms]
        elif repeated_terms:
            # Taking a factor out of a sum would turn inf - inf into inf, so these repeats stay.
            if len(own) + len(repeated_terms) == len(labels):
                continue
            core, own = _arranged(core, own, own + repeated_terms, lengths), own + repeated_terms
        result = [label for label in op.result if label in own or label in other_labels]
        if x is a:
            product = contract(core, own, other, other_labels, result)
        else:
            product = contract(other, other_labels, core, own, result)
        return _arranged(product, result, op.result, lengths)
    return None


@rewrites(Contract)
def skip_the_basis(op: Contract, a: Value, b: Value) -> Value | None:
    """A product with the identity matrix only renames an axis."""
    for x, labels, other, other_labels in _sides(op, a, b):
        if made_by(x, Basis) and len(op.summed) == 1:
            (free,) = (label for label in labels if label not in op.summed)
            if free not in other_labels:
                renamed = [free if label in op.summed else label for label in other_labels]
                return _arranged(other, renamed, op.result, op.lengths(a.shape, b.shape))
    return None


@rewrites(Contract)
def contract_before_merge(op: Contract, a: Value, b: Value) -> Value | None:
    """Keep axes apart where PyTorch flattened them to call a matrix product."""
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
    product = contract(a, list(left), b, list(right), list(result))
    return reshape(product, map(lengths.__getitem__, op.result))


@rewrites(Contract)
def contract_piece_by_piece(op: Contract, a: Value, b: Value) -> Value | None:
    """A layer that reads `cat([own, shared.expand(...)])` need multiply the shared part once."""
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
        if saved >= _SAVED_FOR_EACH_PIECE * len(lengths):
            pairs = zip(node.inputs, split(other, other_labels.index(label), lengths))
            parts = [contract(u, labels, v, other_labels, op.result) for u, v in pairs]
            return add_all(sorted(parts, key=lambda part: unbroadcast(part)[0].type.size))
    return None


@rewrites(Sum)
def contract_a_summed_product(op: Sum, x: Value) -> Value | None:
    """A sum over a product of broadcasts need not hold the whole product."""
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
