"""Forward mode from a traced `backward`.

A `backward` is a linear function of its cotangents, and its transpose is the JVP. If it is also
linear as written, that transpose is its own VJP. But conjugate gradients, a loop that runs to a
tolerance and `norm * f(g / norm)` are not, and their VJP means nothing at zero. Such a `backward`
is only evaluated, once for each vector of a basis.
"""

from collections.abc import Sequence

import torch

from plait.ir import (
    Builder,
    Flags,
    Graph,
    Node,
    Type,
    Value,
    current_builder,
    inline,
    interpret,
    prune,
    warn_once,
)
from plait.ir.memo import memoised
from plait.ops import pointwise as p
from plait.ops.callback_derivatives import perturbation_for, warn_of_rows
from plait.ops.constants import Iota, zeros
from plait.ops.contraction import contract
from plait.ops.layout import broadcast_in_dim, reduce_sum, reshape
from plait.ops.markers import Detach, Marker, Overwrite
from plait.ops.slicing import concat, select, split
from plait.tracing.interop.linearity import Terms, union
from plait.tracing.interop.rules import Rule, irregular
from plait.transforms.analysis import dependents, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.custom import Custom, Tangents, Values
from plait.transforms.derivatives import vjp_graph
from plait.transforms.jacobians import unit_vector
from plait.transforms.simplify import build_flat, simplify

# The basis is processed in chunks, so that no intermediate has more elements than this.
_MOST_ELEMENTS = 1 << 24


def emit_jvp(name: str, rule: Rule, values: Values, tangents: Tangents) -> Tangents:
    """Emit the tangents of the results of `name`, given its `backward` and its inputs' tangents.

    `values` are the inputs and outputs of the node that holds the rule.
    """
    primals, tangents = [values[i] for i in rule.slots], pick(tangents, rule.found)
    if not any(tangents):
        return [None] * len(rule.given)
    of, source = list(map(bool, tangents)), current_builder().source
    graph = simplify(prune(rule.graph, pick(rule.graph.outputs, of), effects=False))
    terms = union(pick(rule.terms(), of))
    if terms & Terms.NONLINEAR:
        warn_of_rows(name, source)
        return unpick(_by_basis(graph, primals, list(filter(None, tangents))), rule.given)
    if terms & Terms.CONSTANT:
        problem = (
            f"The backward of {name} may add a term that does not depend on its cotangents. "
            "Forward mode leaves that term out."
        )
        warn_once(problem, "Use reverse mode, or give it a jvp method.", source)
    return unpick(_by_vjp(graph, primals, list(filter(None, tangents))), rule.given)


def _by_vjp(graph: Graph, primals: Values, tangents: Values) -> list[Value]:
    """Emit the transpose of a flat graph that is linear in the inputs after its `primals`."""
    wrt = tuple(i >= len(primals) for i in range(len(graph.inputs)))
    cotangents = [zeros(type) for type in pick(graph.input_types, wrt)]

    def transposed(keeps_rules: bool) -> list[Value]:
        vjp = vjp_graph(_without_markers(graph, wrt, keeps_rules), wrt, (True,) * len(tangents))
        vjp = prune(vjp, vjp.outputs[len(tangents) :], effects=False)
        return inline(vjp, [*primals, *cotangents, *tangents])

    plain = transposed(keeps_rules=False)
    try:
        ruled = transposed(keeps_rules=True)
    except NotImplementedError:
        ruled = _by_basis(graph, primals, tangents)
    # A Function that `backward` applies to a cotangent counts by what it computes, which its own
    # rules need not match. They give only the higher derivatives.
    return [a if a is b else Overwrite(detached=True)(Detach()(a), b) for a, b in zip(plain, ruled)]


@memoised
def _without_markers(graph: Graph, seeds: Flags, keeps_rules: bool) -> Graph:
    """Return the flat `graph` without the markers that change its derivative by the `seeds`."""
    linear = dependents(graph, seeds)

    def rule(node: Node, operands: Values) -> Sequence[Value]:
        op, count = node.op, len(node.outputs)
        if not isinstance(op, Marker) or linear.isdisjoint(node.inputs):
            return op.emit(*operands)
        if isinstance(op, Custom) and keeps_rules:
            if not _has_vjp(op, node, linear):
                raise NotImplementedError
            return op.emit(*operands)
        return [y if x in linear else Detach()(y) for x, y in zip(node.inputs, operands[:count])]

    return build_flat(lambda *inputs: interpret(graph, inputs, rule), graph.input_types)


def _has_vjp(op: Custom, node: Node, linear: set[Value]) -> bool:
    """Return whether the rules give a cotangent for each operand that is in `linear`."""
    wanted = [x in linear and x.type.is_differentiable for x in node.inputs]
    wanted[: op.count] = [False] * op.count
    cotangents = [y if y.type.is_differentiable else None for y in node.outputs]
    with Builder():
        return all(pick(op.vjp(node.inputs, node.outputs, cotangents, wanted), wanted))


def _by_basis(graph: Graph, primals: Values, tangents: Values) -> list[Value]:
    """Emit the transpose of a flat graph that is a linear function, by evaluating it on a basis.

    Each basis vector is a unit vector plus one tiny, dense `shift`. Without the shift, code that
    normalises each row or each cotangent would divide zero by zero.
    """
    likes = graph.input_types[len(primals) :]
    widths = [like.size * (2 if like.dtype.is_complex else 1) for like in likes]
    if not (count := sum(widths)):
        return [zeros(like) for like in likes]
    is_wide = any(like.dtype.to_real() == torch.float64 for like in likes)
    flat = Type((count,), torch.float64 if is_wide else torch.float32, likes[0].device)
    parts = [
        irregular(flat.with_shape((width,))) * perturbation_for(like.dtype)
        for like, width in zip(likes, widths)
    ]
    shift = concat(parts, 0)

    def coordinate(index: Value, shift: Value, *values: Value) -> list[Value]:
        cotangents = _unflattened(unit_vector(flat, index) + shift, likes, widths)
        blocks = inline(graph, [*values[: len(primals)], *cotangents])
        products = [_dot(*pair, flat) for pair in zip(blocks, values[len(primals) :])]
        return [p.add_all(products)]  # type: ignore[list-item]

    operands = [shift, *primals, *tangents]
    index = Type((), torch.int64, flat.device)
    body = build_flat(coordinate, [index, *(x.type for x in operands)])
    batched = (True,) + (False,) * len(operands)
    largest = max(x.type.size for x in dependents(body, batched))
    chunk = max(_MOST_ELEMENTS // largest, 1)
    looped = batch_graph(body, batched, count, chunk=chunk)
    (shifted,) = inline(looped, [Iota(count, flat.device)(), *operands])
    # The basis is I + 1 shiftᵀ, which the Sherman–Morrison formula inverts.
    excess = reduce_sum(shift * shifted) / (reduce_sum(shift) + 1)
    return _unflattened(shifted - broadcast_in_dim(excess, flat.shape, ()), likes, widths)


def _dot(a: Value, b: Value, like: Type) -> Value:
    """Emit the real inner product, with the dtype and the device of `like`."""
    product = contract(p.conj(a), range(a.ndim), b, range(b.ndim), [])
    return p.to_device(p.cast(product, like.dtype), like.device)


def _unflattened(flat: Value, likes: Sequence[Type], widths: Sequence[int]) -> list[Value]:
    """Split a real vector into values of these types. A complex number takes two elements."""
    values = []
    for part, like in zip(split(flat, 0, widths), likes):
        part = p.to_device(p.cast(part, like.dtype.to_real()), like.device)
        if like.dtype.is_complex:
            pairs = reshape(part, (2, like.size))
            part = p.make_complex(select(pairs, 0, 0), select(pairs, 0, 1))
        values.append(reshape(part, like.shape))
    return values
