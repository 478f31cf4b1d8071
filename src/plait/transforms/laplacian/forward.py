"""The forward Laplacian: each value carries its sparse Jacobian and its Laplacian.

For `y = f(x)`, the Jacobian is `f'(x) J` and the Laplacian is `f'(x) L + Σ f''(x)[J_n, J_n]`,
summed over the input's elements `n` (arXiv:2307.08214). Both derivatives of `f` come from its JVP.
Products, pointwise ops and log-determinants have quicker ways to the sum.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.ir import Graph, Node, Shape, Value, current_builder, inline, interpret, prune
from plait.ops import pointwise as p
from plait.ops.base import Tangent
from plait.ops.constants import full, or_zeros
from plait.ops.contraction import Contract
from plait.ops.layout import Reshape, Sum, expand, move_axis, reduce_sum, reshape
from plait.ops.linalg import Slogdet, inverse
from plait.transforms.analysis import Flags, influences, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.derivatives import jvp_graph
from plait.transforms.laplacian.sparse_jacobians import Term, Tie, contract_term, gathered, inner
from plait.transforms.mode_agreement import masked_roots
from plait.transforms.rewrites.matching import is_zero
from plait.transforms.simplify import build_flat

Jacobians = Sequence[list[Term]]

# Their second derivative along a complex tangent is a number times its square.
_HOLOMORPHIC = {p.add, p.sub, p.mul, p.div, p.exp, p.log, p.sqrt, p.sin, p.cos, p.tanh, p.sigmoid}


def forward_laplacian(
    graph: Graph, inputs: Sequence[Value], wrt: Flags, of: Flags
) -> tuple[list[Value], list[Value], list[Value]]:
    """Emit a flat graph. Returns its outputs, then the Jacobian blocks and Laplacians of `of`."""
    useful = influences(graph, of)
    seeds, roots = _seeds(graph, wrt), masked_roots(graph, wrt)
    jacobians = dict(seeds)
    laplacians: dict[Value, Tangent] = {}

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        results = node.op.emit(*operands)
        incoming = [jacobians.get(x, []) for x in node.inputs]
        carried = [laplacians.get(x) for x in node.inputs]
        is_seed = not seeds.keys().isdisjoint(node.outputs)
        if is_seed or useful.isdisjoint(node.outputs) or not any([*incoming, *carried]):
            return results
        step = Node(node.op, operands, results, node.source)
        shares = zip(_push(step, carried), _curvatures(step, incoming))
        for y, terms, share in zip(node.outputs, _jacobians(step, incoming), shares):
            jacobians[y], laplacians[y] = gathered(terms), p.add_all(share)
            if y in roots and (moves := _moves(y.ndim, incoming, carried)):
                jacobians[y] = [replace(t, core=_settled(t.core, moves)) for t in jacobians[y]]
                laplacians[y] = (summed := laplacians[y]) and _settled(summed, moves)
        return results

    outputs = interpret(graph, inputs, rule)
    chosen, leaves = pick(graph.outputs, of), pick(graph.inputs, wrt)
    return (
        outputs,
        [_block(jacobians.get(y, []), y, x, leaf) for y in chosen for leaf, x in enumerate(leaves)],
        [or_zeros(laplacians.get(y), y.type) for y in chosen],
    )


def _seeds(graph: Graph, wrt: Flags) -> dict[Value, list[Term]]:
    """The identity for each leaf. A leaf that gets unflattened takes its directions from that."""
    seeds = {}
    for leaf, x in enumerate(pick(graph.inputs, wrt)):
        if x.type.size == 0:
            continue
        views = [n.outputs[0] for n in graph.nodes if isinstance(n.op, Reshape) and x in n.inputs]
        finest = max([x, *views], key=lambda view: sum(n > 1 for n in view.shape))
        ties = tuple(Tie(axis) for axis, n in enumerate(finest.shape) if n > 1)
        lengths = tuple(finest.shape[tie.axis] for tie in ties)
        seed = Term(leaf, lengths, ties, full(finest.type, 1))
        dense = seed.dense()
        seeds[x] = [replace(dense, core=reshape(dense.core, (*lengths, *x.shape)))]
        seeds[finest] = [seed]
    return seeds


def _block(terms: list[Term], y: Value, x: Value, leaf: int) -> Value:
    type = y.type.with_shape((*y.shape, *x.shape))
    rows = p.add_all(term.dense().core for term in terms if term.leaf == leaf)
    if rows is not None:
        rows = reshape(move_axis(reshape(rows, (x.type.size, *y.shape)), 0, -1), type.shape)
    return or_zeros(rows, type)


def _moves(ndim: int, incoming: Jacobians, laplacians: Sequence[Tangent]) -> Value | None:
    """Where some operand of a pointwise op has a derivative other than zero."""
    axes = range(ndim)
    squares = [inner(terms, axes, terms, axes, axes) for terms in incoming]
    tests = [p.ne(size, 0) for size in (*squares, *laplacians) if size is not None]
    return functools.reduce(p.bitwise_or, tests) if tests else None


def _settled(derivative: Value, moves: Value) -> Value:
    """Zero for the NaN that an infinite slope makes of an operand that does not move."""
    moves = expand(moves, derivative.shape)
    return p.keep_where(p.bitwise_or(moves, p.eq(derivative, derivative)), derivative)


def _derivative(node: Node, *orders: Sequence[Tangent], rows: Shape = ()) -> list[Tangent]:
    """The op's derivative along each of `orders` in turn, mapped over their leading `rows`."""

    def apply(*inputs: Value) -> Sequence[Value]:
        current_builder().source = node.source
        return node.op.emit(*inputs)

    smooth = [y.type.is_differentiable for y in node.outputs]
    graph = build_flat(apply, [x.type for x in node.inputs])
    graph = prune(graph, pick(graph.outputs, smooth), effects=False)
    for tangents in orders:
        wrt = tuple(i < len(tangents) and bool(tangents[i]) for i in range(len(graph.inputs)))
        graph = jvp_graph(graph, wrt, (True,) * sum(smooth))
        graph = prune(graph, graph.outputs[sum(smooth) :], effects=False)
    given = [tangent for tangents in orders for tangent in tangents if tangent is not None]
    for length in reversed(rows):
        graph = batch_graph(graph, (False,) * len(node.inputs) + (True,) * len(given), length)
    results = inline(graph, [*node.inputs, *given])
    return unpick([None if is_zero(y) else y for y in results], smooth)


def _push(node: Node, tangents: Sequence[Tangent]) -> list[Tangent]:
    return _derivative(node, tangents) if any(tangents) else [None] * len(node.outputs)


def _jacobians(node: Node, incoming: Jacobians) -> Jacobians:
    op = node.op
    if isinstance(op, Contract):
        a, b = node.inputs
        return [
            [contract_term(term, op.left, b, op.right, op.result) for term in incoming[0]]
            + [contract_term(term, op.right, a, op.left, op.result) for term in incoming[1]]
        ]
    if isinstance(op, Sum):
        axes, one = range(node.inputs[0].ndim), full(node.inputs[0].type.with_shape(()), 1)
        kept = [axis for axis in axes if axis not in op.dims]
        return [[contract_term(term, axes, one, (), kept) for term in incoming[0]]]
    if isinstance(op, Slogdet):
        traces = _log_det_changes(node, incoming[0])
        return [
            [replace(term, core=core) for term in traces if (core := part(node, term.core))]
            for part in (_sign_change, lambda _, change: p.real(change))
        ]
    outgoing: list[list[Term]] = [[] for _ in node.outputs]
    for like, cores in _alike(node, incoming):
        rows = tuple(like.lengths[direction] for direction in like.free)
        for terms, core in zip(outgoing, _derivative(node, cores, rows=rows)):
            terms += [replace(like, core=core)] if core else []
    return outgoing


def _log_det_changes(node: Node, terms: list[Term]) -> list[Term]:
    *stack, i, j = range(node.inputs[0].ndim)
    reciprocal = inverse(node.inputs[0])
    return [
        contract_term(term, [*stack, i, j], reciprocal, [*stack, j, i], stack) for term in terms
    ]


def _sign_change(node: Node, change: Value) -> Tangent:
    """What a `change` in the logarithm of a determinant does to its sign."""
    if not change.dtype.is_complex:
        return None
    turn = change - p.cast(p.real(change), change.dtype)
    return turn * expand(node.outputs[0], change.shape)


def _alike(node: Node, incoming: Jacobians) -> list[tuple[Term, list[Tangent]]]:
    """The terms, grouped by the ties that they will have in the result, with a core per operand."""
    groups: dict[Any, tuple[Term, list[Tangent]]] = {}
    for position, terms in enumerate(incoming):
        for term in terms:
            term = _carried(node, position, term)
            _, cores = groups.setdefault((term.leaf, term.ties), (term, [None] * len(incoming)))
            cores[position] = p.add_all([cores[position], term.core])
    return list(groups.values())


def _carried(node: Node, position: int, term: Term) -> Term:
    """`term` with the ties that it has in the result, and a core for the operand at `position`."""
    labels = node.op.axes(*node.input_types)
    carried = labels.preserved(position) if labels else {}
    term = term.untied(i for i, tie in enumerate(term.ties) if tie and tie.axis not in carried)
    ties = [
        tie and Tie(carried[tie.axis][0], tie.offset - carried[tie.axis][1]) for tie in term.ties
    ]
    return replace(term, ties=tuple(ties))


def _curvatures(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    """The op's second derivative along each direction's tangent, summed over the directions."""
    op = node.op
    if not any(incoming):
        return [None] * len(node.outputs)
    if isinstance(op, Contract):
        mixed = inner(incoming[0], op.left, incoming[1], op.right, op.result)
        return [mixed and mixed * 2]
    is_real = not any(x.dtype.is_complex for x in node.inputs)
    is_holomorphic = op in _HOLOMORPHIC or isinstance(op, p.Power)
    if isinstance(op, p.Elementwise) and (is_real or is_holomorphic):
        return _pointwise_curvatures(node, incoming)
    if isinstance(op, Slogdet):
        return _log_det_curvatures(node, incoming[0])
    varying = {position for position, terms in enumerate(incoming) if terms}
    if any(varying <= set(group) for group in op.linear_in(*node.input_types)):
        return [None] * len(node.outputs)
    return _general_curvatures(node, incoming)


def _pointwise_curvatures(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    axes, count = range(node.outputs[0].ndim), len(incoming)
    if len({x.dtype for x, terms in zip(node.inputs, incoming) if terms}) > 1:
        return _general_curvatures(node, incoming)
    shares: list[Sequence[Tangent]] = [[None] * len(node.outputs)]
    for i, j in itertools.combinations_with_replacement(range(count), 2):
        if overlap := inner(incoming[i], axes, incoming[j], axes, axes):
            weight = full(overlap.type, 1 if i == j else 2)
            first = [weight if k == i else None for k in range(count)]
            second = [overlap if k == j else None for k in range(count)]
            shares.append(_derivative(node, first, second))
    return [p.add_all(column) for column in zip(*shares)]


def _log_det_curvatures(node: Node, terms: list[Term]) -> Sequence[Tangent]:
    """The second derivative of `log det A` along `J` is `-trace((J A⁻¹)²)`."""
    stack = range(node.outputs[0].ndim)
    i, j, k = range(len(stack), len(stack) + 3)
    # Either order of the factors will do, so take the one that keeps a particle's own axis.
    by_column = any(tie and tie.axis == j for term in terms for tie in term.ties)
    own, other = ([k, j], [i, k]) if by_column else ([i, k], [k, j])
    square, reciprocal = [*stack, i, j], inverse(node.inputs[0])
    ratios = [contract_term(t, [*stack, *own], reciprocal, [*stack, *other], square) for t in terms]
    ratios = gathered(ratios)
    trace = inner(ratios, square, ratios, [*stack, j, i], stack)
    if trace is None:
        return [None, None]
    if not trace.dtype.is_complex:
        return [None, -trace]
    # The sign is `exp(iφ)`, which also curves by `-|∇φ|²`.
    turns = [replace(term, core=p.imag_part(term.core)) for term in _log_det_changes(node, terms)]
    speed = or_zeros(inner(turns, stack, turns, stack, stack), node.outputs[1].type)
    bend = p.make_complex(-speed, -p.imag_part(trace))
    return [bend * node.outputs[0], -p.real(trace)]


def _general_curvatures(node: Node, incoming: Jacobians) -> Sequence[Tangent]:
    """With one term for each leaf, a row of the cores holds one direction for each result."""
    placed = [_carried(node, i, term) for i, terms in enumerate(incoming) for term in terms]

    def unified(term: Term) -> Term:
        columns = zip(*[other.ties for other in placed if other.leaf == term.leaf])
        return term.untied(i for i, column in enumerate(columns) if len(set(column)) > 1)

    shares = []
    for like, cores in _alike(node, [[unified(term) for term in terms] for terms in incoming]):
        rows = tuple(like.lengths[direction] for direction in like.free)
        found = _derivative(node, cores, cores, rows=rows)
        shares.append([share and reduce_sum(share, range(len(rows))) for share in found])
    return [p.add_all(column) for column in zip(*shares)]
