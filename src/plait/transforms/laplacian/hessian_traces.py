"""The rewrite that replaces a Hessian by a forward Laplacian if only its trace is used.

The Hessian's users are not changed. They get a broadcast matrix with `laplacian / n` at every
position, which has the same trace and takes no memory. The peephole rewrites then fold them away.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from plait.ir import (
    Builder,
    Flags,
    Graph,
    Node,
    Op,
    Shape,
    Type,
    Value,
    build_graph,
    inline,
    prune,
    rebuilt,
)
from plait.ir.memo import memoised
from plait.ir.sizes import is_symbolic
from plait.ops.constants import zeros
from plait.ops.layout import Broadcast, Copy, Reshape, broadcast_new_dims, reshape
from plait.ops.markers import NoGrad
from plait.ops.slicing import Pad
from plait.transforms.analysis import dependents, pick
from plait.transforms.batching import batch_graph, stacked
from plait.transforms.jacobians import Jacobian
from plait.transforms.laplacian.operator import Laplacian
from plait.transforms.laplacian.trace_detection import reads_only_trace
from plait.transforms.mode_agreement import suits_forward_mode
from plait.transforms.simplify import Call, Composite, GraphPass, Simplifier, simplify


class UserJacobian(Jacobian):
    """A `Jacobian` that the user's program asks for.

    If its body holds another one it may be a Hessian, so it requests the `with_laplacians` pass.
    """

    @property
    def name(self) -> str:
        return "Jacobian"

    @property
    def graph_rewrites(self) -> tuple[GraphPass, ...]:
        return (with_laplacians,) if _depth(self.body) else ()


@memoised
def jacobian_graph(
    graph: Graph, wrt: Flags, of: Flags, reverse: bool, chunk: int | None = None
) -> Graph:
    """Return a graph with one node, which computes what `Jacobian` describes."""
    return build_graph(UserJacobian(graph, wrt, of, reverse, chunk).emit, graph.input_types)


@dataclass(frozen=True)
class Mapped(Composite):
    """A deferred `batch_graph` of `body`.

    It stays unexpanded until `with_laplacians` has seen the users of the Hessians in `body`.
    """

    body: Graph
    batched: Flags
    size: int
    unbatched_outputs: Flags
    chunk: int | None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def graph_rewrites(self) -> tuple[GraphPass, ...]:
        return (with_laplacians,)

    def infer(self, *inputs: Type) -> list[Type]:
        return stacked(
            self.body.output_types, [not flag for flag in self.unbatched_outputs], self.size
        )

    def expand(self, *inputs: Value) -> list[Value]:
        graph = batch_graph(self.body, self.batched, self.size, self.unbatched_outputs, self.chunk)
        return inline(graph, inputs)


@memoised
def deferred_batch_graph(
    graph: Graph, batched: Flags, size: int, unbatched_outputs: Flags, chunk: int | None
) -> Graph:
    """Like `batch_graph`, but a graph that may hold a Hessian is wrapped in a `Mapped` op.

    A trace that is taken outside the `vmap` can then still be detected.
    """
    if _depth(graph) < 2:
        return batch_graph(graph, batched, size, unbatched_outputs, chunk)
    with Builder() as builder:
        inputs = map(builder.input, stacked(graph.input_types, batched, size))
        return builder.finish(Mapped(graph, batched, size, unbatched_outputs, chunk).emit(*inputs))


def _depth(graph: Graph) -> int:
    """Return the nesting depth of the Jacobians in `graph`."""
    ops = [node.op for node in graph.nodes if isinstance(node.op, Call | Mapped | Jacobian)]
    return max((_depth(op.body) + isinstance(op, Jacobian) for op in ops), default=0)


class _KeepJacobians(Simplifier):
    """A simplifier that leaves `Jacobian` and `Mapped` ops unexpanded."""

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Jacobian | Mapped):
            return Builder.emit(self, op, inputs)
        return super()._emit_new(op, inputs)


def _simplify_around_jacobians(graph: Graph) -> Graph:
    return rebuilt(graph, _KeepJacobians())


# The parts of the diagonal that a trace may cover: all of it, or all but the first or the last
# element, which is how a spatial Laplacian leaves out the time coordinate.
_WINDOWS = (slice(None), slice(1, None), slice(None, -1))


@dataclass(frozen=True)
class _Hessian:
    """A candidate for the rewrite: result `at` of a node is a stack of Hessians with `size` rows.

    `replacement` is an op whose matrices have the same sums over the slice `window` of the
    diagonal.
    """

    at: int
    size: int
    window: slice
    replacement: Op


def with_laplacians(graph: Graph) -> Graph:
    """Replace each Hessian of which `graph` reads only the trace by a forward Laplacian."""
    simplified = _simplify_around_jacobians(graph)

    def cheapest(node: Node) -> Node:
        for found in _hessians(node.op):
            if reads_only_trace(simplified, node.outputs[found.at], found.size, found.window):
                return node._replace(op=found.replacement)
        return node

    return Graph(simplified.inputs, map(cheapest, simplified.nodes), simplified.outputs)


def _hessians(op: Op) -> Iterator[_Hessian]:
    """Yield a candidate for each Hessian that `op` returns and each of the `_WINDOWS`."""
    if isinstance(op, Mapped):
        yield from _mapped_hessians(op)
    elif isinstance(op, Jacobian) and _is_single_block(op) and _depth(op.body):
        body = _simplify_around_jacobians(op.body)
        if gradient := _inner_gradient(body, op):
            size = pick(body.input_types, op.wrt)[0].size
            shape = op.infer(*body.input_types)[-1].shape
            for window in _WINDOWS[: 1 if is_symbolic(size) else None]:
                span = None if window == slice(None) else range(size)[window]
                replacement = _with_trace(body, gradient, span, shape)
                yield _Hessian(len(body.outputs), size, window, Call(replacement))


def _inner_gradient(body: Graph, outer: Jacobian) -> Node | None:
    """Return the inner `Jacobian` node if `outer` of it is a Hessian, and otherwise None.

    Both must differentiate with respect to the same variable, and forward mode must be valid.
    """
    (x,), (first_derivative,) = pick(body.inputs, outer.wrt), pick(body.outputs, outer.of)
    producers = {y: node for node in body.nodes for y in node.outputs}
    first_derivative = _origin(first_derivative, producers, not outer.reverse)
    node = producers.get(first_derivative)
    if node is None or not _is_single_block(node.op) or first_derivative is not node.outputs[-1]:
        return None
    inner, varying = node.op, dependents(body, outer.wrt)
    is_second_derivative = (
        tuple(operand in varying for operand in node.inputs) == inner.wrt
        and _origin(node.inputs[inner.wrt.index(True)], producers, not outer.reverse) is x
        and x.type.size > 1
        and pick(node.outputs, inner.of)[0].dtype == x.dtype
        and suits_forward_mode(simplify(inner.body), inner.wrt, inner.of)
    )
    return node if is_second_derivative else None


def _with_trace(body: Graph, gradient: Node, window: range | None, shape: Shape) -> Graph:
    """Return `body` with one more output, which replaces the Hessians.

    It has `shape`, and its matrices have the same sums over `window` of the diagonal, or all of it.
    """
    inner = gradient.op
    (x,) = pick(gradient.inputs, inner.wrt)
    with Builder() as builder:
        length = x.type.size if window is None else len(window)
        if (
            window is None or length == x.type.size
        ):  # the Laplacian op then returns the gradient too
            trace = Laplacian(inner.body, inner.wrt, inner.of).emit(*gradient.inputs)[-1]
            builder.nodes[0] = builder.nodes[0]._replace(outputs=(*gradient.outputs, trace))
        else:
            builder.nodes.append(gradient)
            offset = zeros(x.type.with_shape([len(window)]))
            wrt = (False,) * len(inner.wrt) + (True,)
            laplacian = Laplacian(_with_offset(inner, window), wrt, inner.of)
            trace = laplacian.emit(*gradient.inputs, offset)[-1]
        square = (*trace.shape, x.type.size, x.type.size)
        matrices = reshape(
            broadcast_new_dims(trace / length, square, (trace.ndim, trace.ndim + 1)), shape
        )
    nodes = [new for old in body.nodes for new in (builder.nodes if old is gradient else [old])]
    return Graph(body.inputs, nodes, [*body.outputs, matrices])


def _with_offset(jacobian: Jacobian, window: range) -> Graph:
    """Return the Jacobian's body with one more input, an offset to its variable.

    The offset is added to the elements `window` of the flattened variable.
    """
    types, at = jacobian.body.input_types, jacobian.wrt.index(True)

    def apply(*values: Value) -> list[Value]:
        *inputs, offset = values
        offset = Pad(0, window.start, window.stop, 1, types[at].size)(offset)
        inputs[at] += reshape(offset, types[at].shape)
        return inline(jacobian.body, inputs)

    return build_graph(apply, [*types, types[at].with_shape([len(window)])])


def _mapped_hessians(op: Mapped) -> Iterator[_Hessian]:
    """Yield the candidates among the outputs of a `Mapped` op.

    Any other use of such a Hessian in the body must itself read only the trace.
    """
    body = _simplify_around_jacobians(op.body)
    producers = {y: node for node in body.nodes for y in node.outputs}
    for at, y in enumerate(body.outputs):
        origin = _origin(y, producers)
        if (node := producers.get(origin)) is None:
            continue
        others = prune(body, [*body.outputs[:at], *body.outputs[at + 1 :]])
        for found in _hessians(node.op):
            is_returned = node.outputs[found.at] is origin
            if is_returned and reads_only_trace(others, origin, found.size, found.window):
                nodes = [n._replace(op=found.replacement) if n is node else n for n in body.nodes]
                replacement = replace(op, body=Graph(body.inputs, nodes, body.outputs))
                yield replace(found, at=at, replacement=replacement)


def _is_single_block(op: Op) -> bool:
    """Return whether `op` is a `Jacobian` with one block and no `chunk`."""
    return isinstance(op, Jacobian) and sum(op.wrt) == sum(op.of) == 1 and op.chunk is None


def _origin(value: Value, producers: dict[Value, Node], is_forward: bool = False) -> Value:
    """Return the value that `value` is a reshape or a copy of, or else `value` itself.

    It has the same elements in the same order, and the same derivative. With `is_forward`, the
    search also looks through `NoGrad`, which does not stop forward mode.
    """
    while node := producers.get(value):
        op = node.op
        is_view = isinstance(op, Broadcast) and not op.repeats and sorted(op.dims) == [*op.dims]
        if not (is_view or isinstance(op, Reshape | Copy) or (is_forward and op == NoGrad())):
            break
        value = node.inputs[0]
    return value
