"""Layout assignment for ATen: a long batch axis goes last where the other axes are short.

ATen's kernels vectorise along the last axis alone. On `[4096, 3, 3]` a broadcast, a sum or a matrix
product runs a scalar loop of three steps, and takes five to ten times as long as on `[3, 3, 4096]`.
XLA calls the second layout batch-minor. This pass finds the connected regions of a graph that can
run in it, and converts each one that gains more than the transposes at its boundary cost.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from plait.ir import Builder, Graph, Node, Value
from plait.ir.sizes import hint
from plait.ops.contraction import Contract, is_low_precision, is_tiny_product, suits_broadcasting
from plait.ops.layout import (
    Broadcast,
    Copy,
    Diagonal,
    Flip,
    Reshape,
    Sum,
    broadcast_in_dim,
    move_axis,
    reduce_sum,
)
from plait.ops.pointwise import Elementwise
from plait.ops.reductions import Extremum
from plait.ops.slicing import Concat, Pad, Slice, Update

_SHORTEST_BATCH = 256
_ALONG_ONE_AXIS = Slice | Pad | Update | Concat
_ALONG_AXES = Sum | Extremum | Flip
_MOVABLE = Elementwise | Broadcast | Reshape | Diagonal | Contract | _ALONG_ONE_AXIS | _ALONG_AXES

# Times in nanoseconds, on one core. Only their ratios matter.
_CALL = 3000
_TRANSPOSE = 1.5  # for each element
_INNER_LOOP, _INNER_SUM = 7, 10  # to start a kernel's innermost loop, and that of a reduction
_SCALAR_PRODUCT, _BLAS_PRODUCT, _BROADCAST_PRODUCT = 2.2, 0.2, 0.4  # for each multiply-add
# An innermost loop of this length runs at full speed.
_FULL_LOOP = 32


def with_batch_minor_layouts(graph: Graph) -> Graph:
    """Return a flat graph with the same values and derivatives, up to the order of sums."""
    regions = _Regions(graph)
    converted = regions.profitable()
    if not converted:
        return graph
    with _Layouts(regions.broadcasts) as builder:
        builder.inputs += graph.inputs
        builder.forms[False].update(zip(graph.inputs, graph.inputs))
        for node in graph.nodes:
            if not node.outputs or node.outputs[0] not in regions.broadcasts:
                builder.add(node, is_minor=bool(node.outputs) and node.outputs[0] in converted)
        return builder.finish([builder.form(y, False) for y in graph.outputs])


def _lengths(x: Value) -> list[int]:
    return [*map(hint, x.shape)]


def _batch_axis(x: Value) -> int | None:
    """Return the axis of `x` that is longer than all others, if it is long enough to count."""
    lengths = _lengths(x)
    longest = max(lengths, default=0)
    is_batch = longest >= _SHORTEST_BATCH and lengths.count(longest) == 1
    return lengths.index(longest) if is_batch else None


def _needs_transpose(x: Value) -> bool:
    """Return whether the elements of `x` lie in another order when its batch axis is last."""
    axis = _batch_axis(x)
    return axis is not None and math.prod(_lengths(x)[axis + 1 :]) > 1


def _is_movable(node: Node) -> bool:
    """Return whether the node has one batch axis, along which it treats positions independently."""
    op, values = node.op, (*node.inputs, *node.outputs)
    if not isinstance(op, _MOVABLE) or op.has_effects or len(node.outputs) != 1:
        return False
    axes = [*map(_batch_axis, values)]
    if all(axis is None for axis in axes) or any(x.type.device.type != "cpu" for x in values):
        return False
    if isinstance(op, Elementwise):
        return True
    if (labels := op.axes(*node.input_types)) is None:
        return False
    each = list(zip([*labels.operands, *labels.results], axes))
    batch, *others = {own[axis] for own, axis in each if axis is not None}
    if others or batch in labels.mixed or any(axis is None and batch in own for own, axis in each):
        return False
    sizes = _product_sizes(node)
    return sizes is None or (
        suits_broadcasting(*sizes[1:]) and not is_low_precision(values[0].dtype)
    )


def _product_sizes(node: Node) -> list[int] | None:
    """For a product of each example's own matrices, return its stack, rows, depth and columns."""
    op = node.op
    if not isinstance(op, Contract) or None in map(_batch_axis, (*node.inputs, *node.outputs)):
        return None
    left, right, result = set(op.left), set(op.right), set(op.result)
    lengths = op.lengths(*map(_lengths, node.inputs))
    if op.result[_batch_axis(node.outputs[0]) or 0] not in left & right:
        return None
    groups = left & right & result, left - right, op.summed, right - left
    return [math.prod(lengths[label] for label in group) for group in groups]


def _trailing_run(lengths: Sequence[int], kinds: Sequence[object]) -> int:
    """Return the number of elements in the last axes that are of one kind, which ATen merges."""
    pairs = [(n, kind) for n, kind in zip(lengths, kinds) if n != 1]
    last = itertools.takewhile(lambda pair: pair[1] == pairs[-1][1], reversed(pairs))
    return math.prod(n for n, _ in last)


class _Regions:
    """The connected sets of movable nodes, with estimates of what converting each would save."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.movable = {node.outputs[0]: node for node in graph.nodes if _is_movable(node)}
        # A broadcast is free, so it is in no region. Each reader gets it in its own layout.
        self.broadcasts = {y: x for y, x in self.movable.items() if isinstance(x.op, Broadcast)}
        self.parents = {y: y for y in self.movable if y not in self.broadcasts}
        for y in self.parents:
            for x in map(self._source, self.movable[y].inputs):
                if x in self.parents and _needs_transpose(x):
                    self.parents[self._region(y)] = self._region(x)

    def _region(self, y: Value) -> Value:
        while (parent := self.parents[y]) is not y:
            self.parents[y] = y = self.parents[parent]
        return y

    def _source(self, x: Value) -> Value:
        while x in self.broadcasts:
            (x,) = self.broadcasts[x].inputs
        return x

    def profitable(self) -> set[Value]:
        """Return the results of the nodes to convert."""
        gains: dict[Value, float] = defaultdict(float)
        transposed = set()  # pairs of a region and a value that enters or leaves it
        read_outside = [*self.graph.outputs]
        for node in self.graph.nodes:
            if node.outputs and node.outputs[0] in self.parents:
                gains[region := self._region(node.outputs[0])] += self._gain(node)
                sources = map(self._source, node.inputs)
                transposed |= {(region, x) for x in sources if x not in self.parents}
            elif not node.outputs or node.outputs[0] not in self.broadcasts:
                read_outside += node.inputs
        sources = map(self._source, read_outside)
        transposed |= {(self._region(x), x) for x in sources if x in self.parents}
        for region, x in transposed:
            gains[region] -= _CALL + _needs_transpose(x) * _TRANSPOSE * hint(x.type.size)
        return {y for y in self.parents if gains[self._region(y)] > _CALL}

    def _gain(self, node: Node) -> float:
        """Estimate the time that a node loses to short inner loops in the layout that it has."""
        op, (y,) = node.op, node.outputs
        if sizes := _product_sizes(node):
            _, rows, depth, columns = sizes
            if depth == 1:
                return _loss(y, _INNER_LOOP, max(rows, columns)) * (min(rows, columns) > 1)
            before = _SCALAR_PRODUCT if is_tiny_product(rows, depth, columns) else _BLAS_PRODUCT
            return (before - _BROADCAST_PRODUCT) * math.prod(sizes) - depth * _CALL
        if isinstance(op, Sum | Extremum):
            (x,) = node.inputs
            run = _trailing_run(_lengths(x), [d in op.dims for d in range(x.ndim)])
            return 0 if _batch_axis(x) in op.dims else _loss(x, _INNER_SUM, run)
        if isinstance(op, Concat | Pad | Update):
            pieces = node.inputs if isinstance(op, Concat) else node.inputs[-1:]
            is_inner = op.dim > (_batch_axis(y) or 0)
            runs = [math.prod(_lengths(x)[op.dim :]) for x in pieces]
            return is_inner * sum(_loss(x, _INNER_LOOP, run) for x, run in zip(pieces, runs))
        if isinstance(op, Elementwise):
            return _loss(y, _INNER_LOOP, min(map(self._run, node.inputs), default=_FULL_LOOP))
        return 0

    def _run(self, x: Value) -> int:
        """Return how many elements of `x` an innermost loop can cover, if `x` is a view."""
        match self.movable[x].op if x in self.movable else None:
            case Broadcast(_, dims):
                kinds = [d - dims.index(d) if d in dims else None for d in range(x.ndim)]
                return _trailing_run(_lengths(x), kinds)
            case Slice(dim) if (run := math.prod(_lengths(x)[dim:])) > 1:
                return run
        return _FULL_LOOP


def _loss(x: Value, start: float, run: int) -> float:
    """Return the time to start the innermost loops over `x`, if each covers `run` elements."""
    return start * hint(x.type.size) / run if 0 < run < _FULL_LOOP else 0


class _Layouts(Builder):
    """Builds the new graph. Each old value is converted to the other layout on demand."""

    def __init__(self, broadcasts: dict[Value, Node]) -> None:
        super().__init__()
        self.broadcasts = broadcasts
        # For each answer to "is it batch-minor?", the new value of each old one.
        self.forms: dict[bool, dict[Value, Value]] = {False: {}, True: {}}

    def add(self, node: Node, is_minor: bool) -> None:
        operands = [self.form(x, is_minor) for x in node.inputs]
        self.source = node.source
        results = [_emit_minor(node, operands)] if is_minor else node.op.emit(*operands)
        self.forms[is_minor].update(zip(node.outputs, results))

    def form(self, x: Value, is_minor: bool) -> Value:
        """Return the old value `x` with its batch axis last, or else where it was."""
        axis = _batch_axis(x)
        forms = self.forms[is_minor]
        if x in forms:
            return forms[x]
        if x in self.broadcasts:
            self.add(self.broadcasts[x], is_minor)
        elif axis is None:
            forms[x] = self.forms[not is_minor][x]
        else:
            view = move_axis(self.forms[not is_minor][x], *((axis, -1) if is_minor else (-1, axis)))
            forms[x] = Copy()(view) if _needs_transpose(x) else view
        return forms[x]


def _order(x: Value) -> list[int]:
    """Return the axes of `x`, in the order that they have in the batch-minor layout."""
    axis = _batch_axis(x)
    return sorted(range(x.ndim), key=lambda d: d == axis)


def _emit_minor(node: Node, operands: Sequence[Value]) -> Value:
    """Emit a movable node for batch-minor operands, and return its batch-minor result."""
    op, (y,) = node.op, node.outputs
    shape = tuple(y.shape[d] for d in _order(y))
    if isinstance(op, Elementwise):
        return op(*operands)
    order = _order(node.inputs[0])
    match op:
        case Broadcast(_, dims):
            return broadcast_in_dim(operands[0], shape, [_order(y).index(dims[d]) for d in order])
        case Reshape():
            return Reshape(shape)(*operands)
        case Diagonal():
            return move_axis(op(move_axis(operands[0], -1, 0)), 0, -1)
        case Contract():
            values, labels = (*node.inputs, y), (op.left, op.right, op.result)
            left, right, result = (tuple(k[d] for d in _order(x)) for x, k in zip(values, labels))
            op = Contract(left, right, result, op.precision)
            return _stacked(op, *operands) if _product_sizes(node) is None else op(*operands)
    if isinstance(op, _ALONG_ONE_AXIS):
        return dataclasses.replace(op, dim=order.index(op.dim))(*operands)
    return dataclasses.replace(op, dims=tuple(sorted(map(order.index, op.dims))))(*operands)


def _stacked(op: Contract, a: Value, b: Value) -> Value:
    """Emit a contraction with shared weights, or over the batch, as a stack of matrix products.

    As one product it would have to transpose a batch-minor operand, to bring its axes together.
    """
    if _batch_axis(a) is None:
        return _stacked(dataclasses.replace(op, left=op.right, right=op.left), b, a)
    if op.left[-1] in op.summed:
        stack = op.summed[:-1]
        return reduce_sum(
            dataclasses.replace(op, result=stack + op.result)(a, b), range(len(stack))
        )
    stack = tuple(itertools.takewhile(lambda label: label not in op.right, op.left))
    if not op.summed or _batch_axis(b) is not None:
        return op(a, b)
    shape = (*a.shape[: len(stack)], *b.shape)
    repeated = broadcast_in_dim(b, shape, range(len(stack), len(shape)))
    return dataclasses.replace(op, right=stack + op.right)(a, repeated)
