"""Writing small convolutions as sums of shifted slices, which stencil kernels can compute."""

import itertools
import math

from plait.ir import Builder, Graph, Node, Value
from plait.ir.substitution import env_of
from plait.ops.convolution import Convolve, Role
from plait.ops.layout import Copy, expand, reduce_sum, reshape
from plait.ops.pointwise import add_all
from plait.ops.slicing import concat, select, stack
from plait.ops.windows import Window

_MOST_WEIGHTS = 128
_MOST_CHANNELS = 8


def with_shifted_sums(graph: Graph) -> Graph:
    """Return `graph`, with the same values, but with no convolution that has few weights."""
    if not any(map(_is_small, graph.nodes)):
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        if not _is_small(node):
            nodes.append(node)
            continue
        with Builder() as builder:
            builder.source = node.source
            result = _shifted_sum(node)
        nodes += [*builder.nodes, Node(Copy(), (result,), node.outputs, node.source)]
    return Graph(graph.inputs, nodes, graph.outputs)


def _tensors(node: Node) -> dict[Role, Value]:
    return {node.op.result: node.outputs[0], **dict(zip(node.op.operands, node.inputs))}


def _is_small(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Convolve) or set(op.stride) != {1} or env_of([op, node.input_types]):
        return False
    signal, kernel, response = (_tensors(node)[role].type for role in Role)
    is_narrow = max(signal.shape[1], response.shape[1]) <= _MOST_CHANNELS
    return is_narrow and kernel.size <= _MOST_WEIGHTS and signal.size * kernel.size > 0


def _shifted_sum(node: Node) -> Value:
    """Emit a convolution's result, with a product for each weight."""
    op, (signal, kernel, response) = node.op, (_tensors(node)[role] for role in Role)
    settings = op.stride, op.padding, op.dilation
    window = Window(signal.shape[2:], response.shape[2:], kernel.shape[2:], *settings)
    (outs, ins), taps = kernel.shape[:2], range(math.prod(window.size))
    # Each pair of an output and an input channel that has weights, in the kernel's order.
    pairs = [
        (o, o // (outs // op.groups) * ins + i)
        for o, i in itertools.product(*map(range, (outs, ins)))
    ]
    if op.result is not Role.SIGNAL:
        shifted = [window.taps(select(signal, 1, i)) for i in range(signal.shape[1])]
    if op.result is not Role.RESPONSE:
        planes = [select(response, 1, o) for o in range(outs)]
    if op.result is Role.KERNEL:
        dims = tuple(range(planes[0].ndim))
        rows = [[reduce_sum(planes[o] * x, dims) for x in shifted[i]] for o, i in pairs]
        return reshape(_stacked([x for row in rows for x in row]), kernel.shape)
    flat, shape = reshape(kernel, (kernel.type.size,)), (response.shape[0], *response.shape[2:])
    weights = {
        pair: [expand(select(flat, 0, n * len(taps) + tap), shape) for tap in taps]
        for n, pair in enumerate(pairs)
    }
    channels = []
    for own in range(op.shape[1]):
        if op.result is Role.RESPONSE:
            terms = [w * x for o, i in pairs if o == own for w, x in zip(weights[o, i], shifted[i])]
        else:
            products = [[w * planes[o] for w in weights[o, i]] for o, i in pairs if i == own]
            terms = [window.overlaid(each) for each in products]
        channels.append(add_all(terms))
    return stack(channels, 1)  # type: ignore[arg-type]


def _stacked(scalars: list[Value]) -> Value:
    """Emit a vector of scalars, by concatenations that each have few pieces."""
    groups = [stack(scalars[i : i + 16], 0) for i in range(0, len(scalars), 16)]
    return concat(groups, 0)
