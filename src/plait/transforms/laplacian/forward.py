"""The forward Laplacian: propagation of each value's sparse Jacobian `J` and Laplacian `L`.

For `y = f(x)`, the Jacobian is `f'(x) J` and the Laplacian is `f'(x) L + Σ f''(x)[J_n, J_n]`,
summed over the input's elements `n` (arXiv:2307.08214). The sum is called the *Hessian term* here.
Both derivatives of `f` come from its JVP rule. Contractions, elementwise ops and log-determinants
have faster formulas for the Hessian term.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.ir import Flags, Graph, Node, Shape, Value, current_builder, inline, interpret, prune
from plait.ops import pointwise as p
from plait.ops.base import Tangent
from plait.ops.constants import full, or_zeros
from plait.ops.contraction import Contract
from plait.ops.layout import Reshape, Sum, expand, move_axis, reduce_sum, reshape
from plait.ops.linalg import Slogdet, inverse
from plait.transforms.analysis import influences, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.derivatives import jvp_graph
from plait.transforms.laplacian.sparse_jacobians import (
    Delta,
    JacobianTerm,
    combine_terms,
    contract_term,
    inner,
)
from plait.transforms.mode_agreement import masked_roots
from plait.transforms.rewrites.matching import is_zero
from plait.transforms.simplify import build_flat

# The terms of a Jacobian for each operand, or for each result, of a node.
Jacobians = Sequence[list[JacobianTerm]]

# The second derivative of these along a complex tangent `t` is `f''(x) t²`, as for real numbers.
_HOLOMORPHIC = {p.add, p.sub, p.mul, p.div, p.exp, p.log, p.sqrt, p.sin, p.cos, p.tanh, p.sigmoid}


def forward_laplacian(
    graph: Graph, inputs: Sequence[Value], wrt: Flags, of: Flags
) -> tuple[list[Value], list[Value], list[Value]]:
    """Emit a flat graph. Return its outputs, and the Jacobian blocks and Laplacians of `of`."""
    relevant = influences(graph, of)
    seeds, roots = _seeds(graph, wrt), masked_roots(graph, wrt)
    jacobians = dict(seeds)
    laplacians: dict[Value, Tangent] = {}

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        results = node.op.emit(*operands)
        incoming = [jacobians.get(x, []) for x in node.inputs]
        propagated = [laplacians.get(x) for x in node.inputs]
        is_seed = not seeds.keys().isdisjoint(node.outputs)
        if is_seed or relevant.isdisjoint(node.outputs) or not any([*incoming, *propagated]):
            return results
        step = Node(node.op, operands, results, node.source)
        contributions = zip(_node_jvp(step, propagated), _hessian_terms(step, incoming))
        for y, terms, contribution in zip(node.outputs, _jacobians(step, incoming), contributions):
            jacobians[y], laplacians[y] = combine_terms(terms), p.add_all(contribution)
            if y in roots and (varies := _where_operands_vary(y.ndim, incoming, propagated)):
                jacobians[y] = [
                    replace(t, data=_zero_spurious_nans(t.data, varies)) for t in jacobians[y]
                ]
                laplacians[y] = (summed := laplacians[y]) and _zero_spurious_nans(summed, varies)
        return results

    outputs = interpret(graph, inputs, rule)
    chosen, leaves = pick(graph.outputs, of), pick(graph.inputs, wrt)
    return (
        outputs,
        [_block(jacobians.get(y, []), y, x, leaf) for y in chosen for leaf, x in enumerate(leaves)],
        [or_zeros(laplacians.get(y), y.type) for y in chosen],
    )


def _seeds(graph: Graph, wrt: Flags) -> dict[Value, list[JacobianTerm]]:
    """Return the identity Jacobian of each `wrt` input, and of its reshape with the most axes.

    The input axes are those of that reshape, so a flat input that the function unflattens still
    gets a delta for each axis.
    """
    seeds = {}
    for leaf, x in enumerate(pick(graph.inputs, wrt)):
        if x.type.size == 0:
            continue
        views = [n.outputs[0] for n in graph.nodes if isinstance(n.op, Reshape) and x in n.inputs]
        finest = max([x, *views], key=lambda view: sum(n > 1 for n in view.shape))
        deltas = tuple(Delta(axis) for axis, n in enumerate(finest.shape) if n > 1)
        input_shape = tuple(finest.shape[delta.axis] for delta in deltas)
        seed = JacobianTerm(leaf, input_shape, deltas, full(finest.type, 1))
        dense = seed.dense()
        seeds[x] = [replace(dense, data=reshape(dense.data, (*input_shape, *x.shape)))]
        seeds[finest] = [seed]
    return seeds


def _block(terms: list[JacobianTerm], y: Value, x: Value, leaf: int) -> Value:
    """Emit the dense Jacobian of `y` with respect to `x`, of shape `(*y.shape, *x.shape)`."""
    type = y.type.with_shape((*y.shape, *x.shape))
    rows = p.add_all(term.dense().data for term in terms if term.leaf == leaf)
    if rows is not None:
        rows = reshape(move_axis(reshape(rows, (x.type.size, *y.shape)), 0, -1), type.shape)
    return or_zeros(rows, type)


def _where_operands_vary(
    ndim: int, incoming: Jacobians, laplacians: Sequence[Tangent]
) -> Value | None:
    """Emit a mask of where an elementwise op's operands have a nonzero Jacobian or Laplacian."""
    axes = range(ndim)
    squares = [inner(terms, axes, terms, axes, axes) for terms in incoming]
    tests = [p.ne(size, 0) for size in (*squares, *laplacians) if size is not None]
    return functools.reduce(p.bitwise_or, tests) if tests else None


def _zero_spurious_nans(derivative: Value, varies: Value) -> Value:
    """Emit `derivative` with its NaNs set to zero outside the mask `varies`.

    There the operands are constant, so a NaN is an infinite derivative times a zero tangent.
    """
    varies = expand(varies, derivative.shape)
    return p.keep_where(p.bitwise_or(varies, p.eq(derivative, derivative)), derivative)


def _derivative(node: Node, *orders: Sequence[Tangent], rows: Shape = ()) -> list[Tangent]:
    """Emit a directional derivative of the node's op, of order `len(orders)`.

    Each of `orders` holds a tangent or None for each operand. The tangents and the results have
    leading batch axes of lengths `rows`. A result that is zero is returned as None.
    """

    def apply(*inputs: Value) -> Sequence[Value]:
        current_builder().source = node.source
        return node.op.emit(*inputs)

    differentiable = [y.type.is_differentiable for y in node.outputs]
    graph = build_flat(apply, [x.type for x in node.inputs])
    graph = prune(graph, pick(graph.outputs, differentiable), effects=False)
    for tangents in orders:
        wrt = tuple(i < len(tangents) and bool(tangents[i]) for i in range(len(graph.inputs)))
        graph = jvp_graph(graph, wrt, (True,) * sum(differentiable))
        graph = prune(graph, graph.outputs[sum(differentiable) :], effects=False)
    given = [tangent for tangents in orders for tangent in tangents if tangent is not None]
    for length in reversed(rows):
        graph = batch_graph(graph, (False,) * len(node.inputs) + (True,) * len(given), length)
    results = inline(graph, [*node.inputs, *given])
    return unpick([None if is_zero(y) else y for y in results], differentiable)


def _node_jvp(node: Node, tangents: Sequence[Tangent]) -> list[Tangent]:
    return _derivative(node, tangents) if any(tangents) else [None] * len(node.outputs)


def _jacobians(node: Node, incoming: Jacobians) -> Jacobians:
    """Emit the Jacobians of the node's results from those of its operands."""
    op = node.op
    if isinstance(op, Contract):
        (a, b), rest = node.inputs, (op.result, op.precision)
        return [
            [contract_term(term, op.left, b, op.right, *rest) for term in incoming[0]]
            + [contract_term(term, op.right, a, op.left, *rest) for term in incoming[1]]
        ]
    if isinstance(op, Sum):
        axes, one = range(node.inputs[0].ndim), full(node.inputs[0].type.with_shape(()), 1)
        kept = [axis for axis in axes if axis not in op.dims]
        return [[contract_term(term, axes, one, (), kept) for term in incoming[0]]]
    if isinstance(op, Slogdet):
        traces = _log_det_jacobian(node, incoming[0])
        return [
            [replace(term, data=data) for term in traces if (data := part(node, term.data))]
            for part in (_det_sign_tangent, lambda _, tangent: p.real(tangent))
        ]
    outgoing: list[list[JacobianTerm]] = [[] for _ in node.outputs]
    for like, operand_data in _group_by_deltas(node, incoming):
        rows = tuple(like.input_shape[input_axis] for input_axis in like.dense_axes)
        for terms, data in zip(outgoing, _derivative(node, operand_data, rows=rows)):
            terms += [replace(like, data=data)] if data else []
    return outgoing


def _log_det_jacobian(node: Node, terms: list[JacobianTerm]) -> list[JacobianTerm]:
    """Emit the Jacobian of `log det A`, which is `trace(A⁻¹ J)`, from the terms of `J`."""
    *stack, i, j = range(node.inputs[0].ndim)
    reciprocal = inverse(node.inputs[0])
    return [
        contract_term(term, [*stack, i, j], reciprocal, [*stack, j, i], stack) for term in terms
    ]


def _det_sign_tangent(node: Node, tangent: Value) -> Tangent:
    """Emit the tangent of a determinant's sign from the `tangent` of its complex logarithm."""
    if not tangent.dtype.is_complex:
        return None
    imaginary = tangent - p.cast(p.real(tangent), tangent.dtype)
    return imaginary * expand(node.outputs[0], tangent.shape)


def _group_by_deltas(node: Node, incoming: Jacobians) -> list[tuple[JacobianTerm, list[Tangent]]]:
    """Group the operands' terms by their leaf and by the deltas that they have in the result.

    Returns for each group one of its terms, and the summed data for each operand, or None.
    """
    groups: dict[Any, tuple[JacobianTerm, list[Tangent]]] = {}
    for position, terms in enumerate(incoming):
        for term in terms:
            term = _with_result_deltas(node, position, term)
            _, operand_data = groups.setdefault(
                (term.leaf, term.deltas), (term, [None] * len(incoming))
            )
            operand_data[position] = p.add_all([operand_data[position], term.data])
    return list(groups.values())


def _with_result_deltas(node: Node, position: int, term: JacobianTerm) -> JacobianTerm:
    """Return a term of the operand at `position` with its deltas moved to the result's axes.

    Deltas on axes that the op mixes are materialized. The data keeps the operand's axes.
    """
    labels = node.op.axes(*node.input_types)
    preserved = labels.preserved(position) if labels else {}
    term = term.densified(
        i for i, delta in enumerate(term.deltas) if delta and delta.axis not in preserved
    )
    deltas = [
        delta and Delta(preserved[delta.axis][0], delta.offset - preserved[delta.axis][1])
        for delta in term.deltas
    ]
    return replace(term, deltas=tuple(deltas))


def _hessian_terms(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    """Emit the Hessian term `Σ f''(x)[J_n, J_n]` for each result of the node."""
    op = node.op
    if not any(incoming):
        return [None] * len(node.outputs)
    if isinstance(op, Contract):
        mixed = inner(incoming[0], op.left, incoming[1], op.right, op.result, op.precision)
        return [mixed and mixed * 2]
    is_real = not any(x.dtype.is_complex for x in node.inputs)
    is_holomorphic = op in _HOLOMORPHIC or isinstance(op, p.Power)
    if isinstance(op, p.Elementwise) and (is_real or is_holomorphic):
        return _elementwise_hessian_terms(node, incoming)
    if isinstance(op, Slogdet):
        return _log_det_hessian_terms(node, incoming[0])
    varying = {position for position, terms in enumerate(incoming) if terms}
    if any(varying <= set(group) for group in op.linear_in(*node.input_types)):
        return [None] * len(node.outputs)
    return _general_hessian_terms(node, incoming)


def _elementwise_hessian_terms(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    """Emit the Hessian term of an elementwise op, `Σ ∂i∂j f · inner(J_i, J_j)` over operands."""
    axes, count = range(node.outputs[0].ndim), len(incoming)
    if len({x.dtype for x, terms in zip(node.inputs, incoming) if terms}) > 1:
        return _general_hessian_terms(node, incoming)
    contributions: list[Sequence[Tangent]] = [[None] * len(node.outputs)]
    for i, j in itertools.combinations_with_replacement(range(count), 2):
        if overlap := inner(incoming[i], axes, incoming[j], axes, axes):
            weight = full(overlap.type, 1 if i == j else 2)
            first = [weight if k == i else None for k in range(count)]
            second = [overlap if k == j else None for k in range(count)]
            contributions.append(_derivative(node, first, second))
    return [p.add_all(column) for column in zip(*contributions)]


def _log_det_hessian_terms(node: Node, terms: list[JacobianTerm]) -> Sequence[Tangent]:
    """Emit the Hessian term of `slogdet`. That of `log det A` is `-Σ trace((J_n A⁻¹)²)`."""
    stack = range(node.outputs[0].ndim)
    i, j, k = range(len(stack), len(stack) + 3)
    # `J A⁻¹` and `A⁻¹ J` give the same trace. Choose the one that keeps the axis with a delta.
    by_column = any(delta and delta.axis == j for term in terms for delta in term.deltas)
    term_labels, inverse_labels = ([k, j], [i, k]) if by_column else ([i, k], [k, j])
    square, reciprocal = [*stack, i, j], inverse(node.inputs[0])
    ratios = [
        contract_term(t, [*stack, *term_labels], reciprocal, [*stack, *inverse_labels], square)
        for t in terms
    ]
    ratios = combine_terms(ratios)
    trace = inner(ratios, square, ratios, [*stack, j, i], stack)
    if trace is None:
        return [None, None]
    if not trace.dtype.is_complex:
        return [None, -trace]
    # The sign is `exp(iφ)`, so its Hessian term has the extra part `-|∇φ|² exp(iφ)`.
    phase_jacobian = [
        replace(term, data=p.imag_part(term.data)) for term in _log_det_jacobian(node, terms)
    ]
    squared_norm = or_zeros(
        inner(phase_jacobian, stack, phase_jacobian, stack, stack), node.outputs[1].type
    )
    sign_factor = p.make_complex(-squared_norm, -p.imag_part(trace))
    return [sign_factor * node.outputs[0], -p.real(trace)]


def _general_hessian_terms(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    """Emit the Hessian term of any op, by a second-order JVP batched over the dense input axes.

    The terms of each leaf are first densified until they have the same deltas. Each element of the
    result then depends on one input element for each row of the data, so no cross terms arise.
    """
    on_result = [
        _with_result_deltas(node, i, term) for i, terms in enumerate(incoming) for term in terms
    ]

    def unified(term: JacobianTerm) -> JacobianTerm:
        columns = zip(*[other.deltas for other in on_result if other.leaf == term.leaf])
        return term.densified(i for i, column in enumerate(columns) if len(set(column)) > 1)

    contributions = []
    for like, operand_data in _group_by_deltas(
        node, [[unified(term) for term in terms] for terms in incoming]
    ):
        rows = tuple(like.input_shape[input_axis] for input_axis in like.dense_axes)
        found = _derivative(node, operand_data, operand_data, rows=rows)
        contributions.append([part and reduce_sum(part, range(len(rows))) for part in found])
    return [p.add_all(column) for column in zip(*contributions)]
