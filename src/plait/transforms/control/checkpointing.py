"""Checkpointing long scans, so that reverse mode takes memory for about `2 * sqrt(length)` steps.

The VJP of a scan reads its *history*: the carries of every step, stacked. This pass cuts the steps
into segments of about `sqrt(length)`. The scan then keeps only the carries at the start of each
segment, and each scan that read the history computes one segment of it at a time from those. It
runs after batching and differentiation, when the sizes are known, and its result is made of
ordinary scans.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.ir import Builder, Flags, Graph, Node, Type, Value, build_graph, prune_derivative
from plait.ir.sizes import is_symbolic, of_positive
from plait.ir.substitution import env_of
from plait.ops.layout import Broadcast, Reshape
from plait.ops.pointwise import Elementwise
from plait.ops.slicing import Concat, Slice
from plait.transforms.analysis import partial_eval
from plait.transforms.control.base import trim
from plait.transforms.control.scan import Scan
from plait.transforms.derivatives import split_vjp, vjp_graph
from plait.transforms.inputs_outputs import with_own_outputs

# Checkpoints cost one more forward pass. A scan gets them if it has more than this many steps, and
# its history more than this many bytes, for either pair.
_THRESHOLDS = (256, 48 * 2**20), (15, 128 * 2**20)


def with_checkpoints(graph: Graph) -> Graph:
    """Return a flat graph with no large history, or `graph` itself if it has none."""
    if sum(map(_is_whole_scan, graph.nodes)) < 2:
        return graph
    if (env := env_of(graph)) and env.is_exported:  # PyTorch's sizes have no square root
        return graph
    trimmed = trim(graph, (True,) * len(graph.outputs))
    dropped = _dropped_stacks(trimmed)
    if not dropped:
        return graph
    segmented = _Segmenter(trimmed, dropped).rewritten()
    return with_own_outputs(trim(segmented, (True,) * len(graph.outputs)))


def split_vjp_with_checkpoints(graph: Graph, wrt: Flags, of: Flags) -> tuple[Graph, Graph]:
    """Like `split_vjp`, but the residuals of a long scan are its checkpoints."""
    joint = vjp_graph(graph, wrt, of)
    if (segmented := with_checkpoints(joint)) is joint:
        return split_vjp(graph, wrt, of)
    unknown = (False,) * len(wrt) + (True,) * sum(of)
    return partial_eval(segmented, unknown, (False,) * len(of) + (True,) * sum(wrt))


def _is_whole_scan(node: Node) -> bool:
    return isinstance(node.op, Scan) and not node.op.is_segment


def _is_rowwise(node: Node) -> bool:
    """Return whether each row of the node's result needs at most the same row of its operands."""
    if isinstance(node.op, Broadcast):
        return bool(node.op.shape) and 0 not in node.op.dims[1:]
    return isinstance(node.op, Elementwise) and not node.op.has_effects


def _stacked_operands(node: Node) -> Sequence[Value]:
    """Return the operands that a scan or a rowwise node reads row by row."""
    if isinstance(node.op, Scan):
        return node.op.grouped(node.inputs)[1]
    return () if isinstance(node.op, Broadcast) and 0 not in node.op.dims else node.inputs


def _scans_that_read(graph: Graph) -> dict[Value, list[Node]]:
    """Return the scans that read each value row by row, for the values that nothing else needs."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    whole = set(graph.outputs)
    for node in reversed(graph.nodes):
        scans = [node]
        if _is_whole_scan(node):
            carries, rows, constants = node.op.grouped(node.inputs)
            whole.update(carries, constants)
        elif _is_rowwise(node) and whole.isdisjoint(node.outputs) and _stacked_operands(node):
            rows, scans = node.inputs, [scan for y in node.outputs for scan in readers[y]]
        else:
            whole.update(node.inputs)
            continue
        for x in rows:
            readers[x] += scans
    return {x: scans for x, scans in readers.items() if scans and x not in whole}


def _dropped_stacks(graph: Graph) -> set[Value]:
    """Return the stacks to compute segment by segment.

    They are the large histories, and in a higher derivative those histories' cotangents: stacks
    that pass between two scans that both read one of them.
    """
    readers, dropped = _scans_that_read(graph), set[Value]()
    histories: dict[int, set[Value]] = defaultdict(set)  # those that each scan reads, by its `id`
    for node in filter(_is_whole_scan, graph.nodes):
        scan, count = node.op, node.op.carries
        stacks = [(y, row) for y, row in zip(node.outputs, scan.body.outputs) if y in readers]
        stacks = [(y, row) for y, row in stacks if y not in node.outputs[:count]]
        own = [y for y, row in stacks if row in scan.body.inputs[:count]]
        size = sum(y.type.size * y.dtype.itemsize for y in own)
        if any(size > least and scan.length > steps for steps, least in _THRESHOLDS):
            dropped.update(own)
            for y in own:
                for reader in readers[y]:
                    histories[id(reader)].add(y)
        read = histories[id(node)]
        dropped.update(y for y, _ in stacks if all(read & histories[id(x)] for x in readers[y]))
    return dropped


def _segments(length: Any) -> tuple[Any, Any]:
    """Return the number of whole segments and their length. Any steps left over are one more."""
    if is_symbolic(length):
        steps = math.floor(of_positive("sqrt", length))
        return (length - 1) // steps, steps
    root = math.isqrt(length)
    steps = next((n for n in range(root, 3 * root // 2 + 1) if length % n == 0), root)
    return length // steps, steps


def _with_rows(x: Type, *lengths: Any) -> Type:
    """Return the type of a stack with these axes in place of its first."""
    return x.with_shape((*lengths, *x.shape[1:]))


class _Segmenter:
    """Rewrites each scan that makes or reads a `dropped` stack as a scan over segments."""

    def __init__(self, graph: Graph, dropped: set[Value]) -> None:
        self.graph = graph
        self.remade: dict[Value, Node] = {}  # the stacks that each segment computes for itself
        for node in graph.nodes:
            if _is_whole_scan(node):
                self.remade.update((y, node) for y in node.outputs if y in dropped)
            elif _is_rowwise(node):
                rows = _stacked_operands(node)
                if any(x in dropped for x in rows):
                    dropped = dropped.union(node.outputs)
                if not rows or node.outputs[0] in dropped:
                    self.remade.update(dict.fromkeys(node.outputs, node))
        self.dropped = dropped
        self.values: dict[Value, Value] = {}
        # For each scan by its `id`, its carries before each whole segment, and before the rest.
        self.checkpoints: dict[int, tuple[Sequence[Value], Sequence[Value]]] = {}

    def rewritten(self) -> Graph:
        with Builder() as builder:
            self.values.update((x, builder.input(x.type)) for x in self.graph.inputs)
            for node in self.graph.nodes:
                builder.source = node.source
                if self.dropped.isdisjoint(node.inputs + node.outputs):
                    results = node.op.emit(*[self.values[x] for x in node.inputs])
                    self.values.update(zip(node.outputs, results))
                elif isinstance(node.op, Scan):
                    self._emit_scan(node)
            return builder.finish([self.values[y] for y in self.graph.outputs])

    def _upstream(self, node: Node) -> list[Node]:
        """Return the nodes that a segment of this scan must run first, in order."""
        found, todo = set(), [node]
        for each in todo:
            for x in _stacked_operands(each):
                if x in self.remade and id(self.remade[x]) not in found:
                    found.add(id(self.remade[x]))
                    todo.append(self.remade[x])
        return [each for each in self.graph.nodes if id(each) in found]

    def _emit_scan(self, node: Node) -> None:
        scan, count, upstream = node.op, node.op.carries, self._upstream(node)
        nodes = [*upstream, node]
        rows = [*{x: 0 for each in nodes for x in _stacked_operands(each) if x not in self.remade}]
        shared = [*{x: 0 for each in nodes for x in _constants(each)}]
        kept = [y for y in node.outputs[count:] if y not in self.dropped]
        saved = [self.checkpoints[id(each)] for each in upstream if isinstance(each.op, Scan)]
        starts, last_starts = ([x for pair in saved for x in pair[i]] for i in (0, 1))

        def segment(steps: Any, *values: Value) -> list[Value]:
            """Map the carries, `rows`, `starts` and `shared` to the results and a checkpoint."""
            given = iter(values)
            first = [next(given) for _ in range(count)]
            blocks = {x: next(given) for x in rows}
            carries = iter([*[next(given) for _ in starts], *first])
            constants = dict(zip(shared, given))
            for each in nodes:
                op = each.op
                operands = [blocks[x] for x in _stacked_operands(each)]
                operands += [constants[x] for x in _constants(each)]
                if isinstance(op, Scan):
                    body = op.body if each is node else prune_derivative(op.body, op.body.outputs)
                    op = replace(op, body=body, length=steps, is_segment=True)
                    operands[:0] = [next(carries) for _ in range(op.carries)]
                elif isinstance(op, Broadcast):
                    op = replace(op, shape=(steps, *op.shape[1:]))
                results = dict(zip(each.outputs, op.emit(*operands)))
                blocks.update((y, results[y]) for y in each.outputs if y in self.remade)
            return [*[results[y] for y in (*node.outputs[:count], *kept)], *first]

        segments, steps = _segments(scan.length)
        end, stacks = segments * steps, [self.values[x] for x in rows]
        constants, left = [self.values[x] for x in shared], scan.length - end

        def whole_segments(carries: Sequence[Value]) -> Sequence[Value]:
            heads = [x if left == 0 else Slice(0, 0, end)(x) for x in stacks]
            split = [Reshape(_with_rows(x.type, segments, steps).shape)(x) for x in heads] + starts
            types = [x.type for x in carries] + [_with_rows(x.type) for x in split]
            types += [x.type for x in constants]
            body = build_graph(lambda *values: segment(steps, *values), types)
            outer = Scan(body, count, len(split), segments, scan.reverse, is_segment=True)
            return outer.emit(*carries, *split, *constants)

        def rest(carries: Sequence[Value]) -> Sequence[Value]:
            tails = [Slice(0, end, scan.length)(x) for x in stacks]
            return segment(left, *carries, *tails, *last_starts, *constants)

        carries: Sequence[Value] = [self.values[x] for x in node.inputs[:count]]
        found: dict[Any, Sequence[Value]] = {rest: []}
        for part in (
            [whole_segments] if left == 0 else [whole_segments, rest][:: 1 - 2 * scan.reverse]
        ):
            results = part(carries)
            carries, found[part] = results[:count], results[count:]
        self.checkpoints[id(node)] = found[whole_segments][len(kept) :], found[rest][len(kept) :]
        self.values.update(zip(node.outputs, carries))
        for i, y in enumerate(kept):
            head = Reshape(_with_rows(y.type, end).shape)(found[whole_segments][i])
            self.values[y] = head if left == 0 else Concat(0)(head, found[rest][i])


def _constants(node: Node) -> Sequence[Value]:
    """Return the operands of a scan or a rowwise node that are the same for every row."""
    if isinstance(node.op, Scan):
        return node.op.grouped(node.inputs)[2]
    return () if _stacked_operands(node) else node.inputs
