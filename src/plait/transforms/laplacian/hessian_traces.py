"""Turning a Hessian of which only the trace is read into a forward Laplacian.

The readers are left as they are. They get a matrix that has the right trace and takes no memory,
the Laplacian divided by `n` at every position, and the usual rewrites fold them away.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from plait.ir import (
    Builder,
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
from plait.ops.constants import zeros
from plait.ops.layout import Broadcast, Copy, Reshape, broadcast_new_dims, reshape
from plait.ops.markers import NoGrad
from plait.ops.slicing import Pad
from plait.transforms.analysis import Flags, dependents, pick
from plait.transforms.batching import batch_graph, stacked
from plait.transforms.jacobians import Jacobian
from plait.transforms.laplacian.operator import Laplacian
from plait.transforms.laplacian.trace_detection import reads_only_trace
from plait.transforms.mode_agreement import suits_forward_mode
from plait.transforms.simplify import Call, Composite, GraphPass, Simplifier, simplify


class UserJacobian(Jacobian):
    """A Jacobian that the user's program takes. Around another one, it may be a Hessian."""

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
    """`batch_graph`, put off until it is known what reads the Hessians in `body`."""

    body: Graph
    batched: Flags
    size: int
    shared: Flags
    chunk: int | None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def graph_rewrites(self) -> tuple[GraphPass, ...]:
        return (with_laplacians,)

    def infer(self, *inputs: Type) -> list[Type]:
        return stacked(self.body.output_types, [not flag for flag in self.shared], self.size)

    def expand(self, *inputs: Value) -> list[Value]:
        graph = batch_graph(self.body, self.batched, self.size, self.shared, self.chunk)
        return inline(graph, inputs)


@memoised
def deferred_batch_graph(
    graph: Graph, batched: Flags, size: int, shared: Flags, chunk: int | None
) -> Graph:
    """Like `batch_graph`, but a Hessian's trace can still be found when it is taken outside."""
    if _depth(graph) < 2:
        return batch_graph(graph, batched, size, shared, chunk)
    with Builder() as builder:
        inputs = map(builder.input, stacked(graph.input_types, batched, size))
        return builder.finish(Mapped(graph, batched, size, shared, chunk).emit(*inputs))


def _depth(graph: Graph) -> int:
    """How deeply Jacobians are nested."""
    ops = [node.op for node in graph.nodes if isinstance(node.op, Call | Mapped | Jacobian)]
    return max((_depth(op.body) + isinstance(op, Jacobian) for op in ops), default=0)


class _Opening(Simplifier):
    """Simplifies all but the Jacobians, which stay whole."""

    def _emit_new(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Jacobian | Mapped):
            return Builder.emit(self, op, inputs)
        return super()._emit_new(op, inputs)


def _opened(graph: Graph) -> Graph:
    return rebuilt(graph, _Opening())


# The directions that a trace may cover: all, or all but a time at either end.
_WINDOWS = (slice(None), slice(1, None), slice(None, -1))


@dataclass(frozen=True)
class _Hessian:
    """Result `at` of a node is a stack of Hessians of `size` rows.

    Those of `stand_in` have the same sums along the part `window` of the diagonal.
    """

    at: int
    size: int
    window: slice
    stand_in: Op


def with_laplacians(graph: Graph) -> Graph:
    """Replace each Hessian of which `graph` reads only the trace by a forward Laplacian."""
    opened = _opened(graph)

    def cheapest(node: Node) -> Node:
        for found in _hessians(node.op):
            if reads_only_trace(opened, node.outputs[found.at], found.size, found.window):
                return node._replace(op=found.stand_in)
        return node

    return Graph(opened.inputs, map(cheapest, opened.nodes), opened.outputs)


def _hessians(op: Op) -> Iterator[_Hessian]:
    if isinstance(op, Mapped):
        yield from _mapped_hessians(op)
    elif isinstance(op, Jacobian) and _is_plain(op) and _depth(op.body):
        body = _opened(op.body)
        if gradient := _inner_gradient(body, op):
            size = pick(body.input_types, op.wrt)[0].size
            shape = op.infer(*body.input_types)[-1].shape
            for window in _WINDOWS:
                stand_in = _with_trace(body, gradient, range(size)[window], shape)
                yield _Hessian(len(body.outputs), size, window, Call(stand_in))


def _inner_gradient(body: Graph, outer: Jacobian) -> Node | None:
    """The Jacobian that `outer` differentiates again, in the same variable and no other."""
    (x,), (slope,) = pick(body.inputs, outer.wrt), pick(body.outputs, outer.of)
    producers = {y: node for node in body.nodes for y in node.outputs}
    slope = _origin(slope, producers, not outer.reverse)
    node = producers.get(slope)
    if node is None or not _is_plain(node.op) or slope is not node.outputs[-1]:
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


def _with_trace(body: Graph, gradient: Node, window: range, shape: Shape) -> Graph:
    """`body`, then matrices of `shape` whose diagonals have the Hessians' sums over `window`."""
    inner = gradient.op
    (x,) = pick(gradient.inputs, inner.wrt)
    with Builder() as builder:
        if len(window) == x.type.size:  # the gradient then comes free
            trace = Laplacian(inner.body, inner.wrt, inner.of).emit(*gradient.inputs)[-1]
            builder.nodes[0] = builder.nodes[0]._replace(outputs=(*gradient.outputs, trace))
        else:
            builder.nodes.append(gradient)
            step = zeros(x.type.with_shape([len(window)]))
            wrt = (False,) * len(inner.wrt) + (True,)
            laplacian = Laplacian(_displaced(inner, window), wrt, inner.of)
            trace = laplacian.emit(*gradient.inputs, step)[-1]
        square = (*trace.shape, x.type.size, x.type.size)
        matrices = reshape(
            broadcast_new_dims(trace / len(window), square, (trace.ndim, trace.ndim + 1)), shape
        )
    nodes = [new for old in body.nodes for new in (builder.nodes if old is gradient else [old])]
    return Graph(body.inputs, nodes, [*body.outputs, matrices])


def _displaced(jacobian: Jacobian, window: range) -> Graph:
    """Its body with one more input, which is added to the `window` of the flattened variable."""
    types, at = jacobian.body.input_types, jacobian.wrt.index(True)

    def apply(*values: Value) -> list[Value]:
        *inputs, step = values
        step = Pad(0, window.start, window.stop, 1, types[at].size)(step)
        inputs[at] += reshape(step, types[at].shape)
        return inline(jacobian.body, inputs)

    return build_graph(apply, [*types, types[at].with_shape([len(window)])])


def _mapped_hessians(op: Mapped) -> Iterator[_Hessian]:
    """The Hessians that the body does nothing with but return."""
    body = _opened(op.body)
    producers = {y: node for node in body.nodes for y in node.outputs}
    for at, y in enumerate(body.outputs):
        origin = _origin(y, producers)
        if (node := producers.get(origin)) is None:
            continue
        others = prune(body, [*body.outputs[:at], *body.outputs[at + 1 :]])
        for found in _hessians(node.op):
            is_returned = node.outputs[found.at] is origin
            if is_returned and reads_only_trace(others, origin, found.size, found.window):
                nodes = [n._replace(op=found.stand_in) if n is node else n for n in body.nodes]
                stand_in = replace(op, body=Graph(body.inputs, nodes, body.outputs))
                yield replace(found, at=at, stand_in=stand_in)


def _is_plain(op: Op) -> bool:
    """Whether `op` is one block, with no bound on its memory."""
    return isinstance(op, Jacobian) and sum(op.wrt) == sum(op.of) == 1 and op.chunk is None


def _origin(value: Value, producers: dict[Value, Node], is_forward: bool = False) -> Value:
    """The first value that has the same elements in the same order, and the same derivative."""
    while node := producers.get(value):
        op = node.op
        is_view = isinstance(op, Broadcast) and not op.repeats and sorted(op.dims) == [*op.dims]
        if not (is_view or isinstance(op, Reshape | Copy) or (is_forward and op == NoGrad())):
            break
        value = node.inputs[0]
    return value
