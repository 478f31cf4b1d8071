"""Which elements of the input each element of a value can depend on.

The answer holds for all values of the floating-point inputs. It errs towards "everything".
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.ir import Graph, Node, Shape, Value, prune
from plait.ir.memo import memoised
from plait.ops.convolution import Convolve, Role
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.pointwise import Elementwise, where
from plait.ops.sparse import SparseProduct
from plait.transforms.analysis import Flags, dependents, evaluate_constant, influences, pick
from plait.transforms.simplify import simplify
from plait.transforms.sparsity.column_sets import NOTHING, Indices, Sets, without_repeats

_INDEXED = (Gather, ScatterAdd, Scatter, SparseProduct)


@memoised
def index_inputs(graph: Graph, wrt: Flags) -> Flags:
    """The integer inputs that say where elements go, as a graph's list of edges does."""
    graph = simplify(graph)
    varying = dependents(graph, wrt)
    inexact = dependents(graph, [x.type.is_differentiable for x in graph.inputs])
    indices = [
        index
        for node in graph.nodes
        if isinstance(node.op, _INDEXED) and node.outputs[0] in varying
        for index in _indices(node)
        if index not in inexact
    ]
    read = {x for node in prune(graph, indices, effects=False).nodes for x in node.inputs}
    return tuple(x in read or x in indices for x in graph.inputs)


def _indices(node: Node) -> Sequence[Value]:
    return node.inputs[2 if isinstance(node.op, Scatter | SparseProduct) else 1 :]


def find_pattern(
    graph: Graph, wrt: Flags, of: Flags, known: Mapping[int, Tensor]
) -> tuple[Sets, Indices]:
    """The set of columns for each row of a flat graph's Jacobian, given the `known` inputs.

    Rows and columns count through the flagged outputs and inputs, each flattened.
    """
    tracker = _Tracker(graph, wrt, {graph.inputs[i]: tensor for i, tensor in known.items()})
    useful = influences(graph, of)
    last_use = {x: node for node in graph.nodes for x in node.inputs if x not in graph.outputs}
    with _torch.pristine_dispatcher(), torch.no_grad():
        for node in graph.nodes:
            if not useful.isdisjoint(node.outputs) and any(x in tracker.found for x in node.inputs):
                tracker.follow(node)
            for x in node.inputs:
                if last_use.get(x) is node:
                    tracker.found.pop(x, None)
    rows = [tracker.numbers(y).ravel() for y in pick(graph.outputs, of)]
    return tracker.sets, np.concatenate(rows)


class _Tracker:
    def __init__(self, graph: Graph, wrt: Flags, known: dict[Value, Tensor]) -> None:
        leaves = pick(graph.inputs, wrt)
        ends = list(itertools.accumulate(x.type.size for x in leaves))
        self.sets = Sets(ends[-1])
        parts = np.split(self.sets.singles, ends[:-1])
        # Each array broadcasts to its value's shape.
        self.found = {x: part.reshape(x.shape) for x, part in zip(leaves, parts)}
        self._graph, self._known = graph, known
        self._unknown = dependents(graph, [x not in known for x in graph.inputs])

    def numbers(self, x: Value) -> Indices:
        return np.broadcast_to(self.found.get(x, NOTHING), x.shape)

    def follow(self, node: Node) -> None:
        # An op that only moves elements can move the numbers of their sets just as well.
        if node.op.moves_data or (isinstance(node.op, Gather) and self._is_fixed(node)):
            self.found[node.outputs[0]] = without_repeats(self._moved(node))
            return
        active = [i for i, x in enumerate(node.inputs) if x in self.found and x.type.size]
        for y in node.outputs:
            if y.type.is_differentiable and y.type.size and active:
                shares = [without_repeats(self._share(node, i, y.shape)) for i in active]
                self.found[y] = self._union(shares)

    def _union(self, shares: list[Indices]) -> Indices:
        if all(np.array_equal(share, shares[0]) for share in shares[1:]):
            return shares[0]
        return self.sets.union(np.stack(np.broadcast_arrays(*shares)), (0,))

    def _value(self, x: Value) -> Tensor | None:
        return None if x in self._unknown else evaluate_constant(self._graph, x, self._known)

    def _is_fixed(self, node: Node) -> bool:
        return all(index is not None for index in self._index_values(node))

    def _index_values(self, node: Node) -> list[Any]:
        return [self._value(index) for index in _indices(node)]

    def _moved(self, node: Node) -> Indices:
        if isinstance(node.op, Gather):
            return _run(node.op, self.numbers(node.inputs[0]), *self._index_values(node))
        return _run(node.op, *map(self.numbers, node.inputs))

    def _share(self, node: Node, position: int, shape: Shape) -> Indices:
        """What the result depends on by way of one operand."""
        op, numbers = node.op, self.numbers(node.inputs[position])
        if op is where and (mask := self._value(node.inputs[0])) is not None:
            return np.where(mask.numpy() == (position == 1), numbers, NOTHING)
        if isinstance(op, Elementwise):
            return numbers
        if isinstance(op, Convolve) and Role.KERNEL not in (op.result, op.operands[position]):
            return self._convolved(op, node.inputs[1 - position].shape, numbers)
        if isinstance(op, ScatterAdd | Scatter) and self._is_fixed(node):
            indices = self._index_values(node)
            if isinstance(op, Scatter) and position == 0:
                return _run(op, numbers, np.full(node.inputs[1].shape, NOTHING), *indices)
            return self._summed_at(op.batch_rank, numbers, indices, shape)
        if isinstance(op, SparseProduct) and position == 1 and self._is_fixed(node):
            rows, columns = self._index_values(node)
            return self._summed_at(0, _run(Gather(0), numbers, columns), [rows], shape)
        labels = op.axes(*node.input_types)
        preserved = labels.preserved(position) if labels else {}
        kept = {old: new for old, (new, offset) in preserved.items() if not offset}
        return self._mixed(numbers, kept, shape)

    def _mixed(self, numbers: Indices, kept: dict[int, int], shape: Shape) -> Indices:
        """The union over all axes but the `kept` ones, which move to their places in `shape`."""
        merged = self.sets.union(numbers, tuple(d for d in range(numbers.ndim) if d not in kept))
        places = [kept[d] for d in sorted(kept)]
        new = tuple(d for d in range(len(shape)) if d not in places)
        return np.expand_dims(merged.transpose(np.argsort(places)), new)

    def _summed_at(self, shared: int, numbers: Indices, indices: Any, shape: Shape) -> Indices:
        # Features that all depend on the same elements need be scattered only once.
        rest = numbers.ndim - indices[0].ndim
        tail = without_repeats(numbers).shape[indices[0].ndim :]
        shape = (*shape[: len(shape) - rest], *tail)
        numbers = numbers[tuple(map(slice, indices[0].shape + tail))]
        places = np.arange(math.prod(shape)).reshape(shape)
        targets = _run(Gather(shared), places, *indices)
        return self.sets.union_by(targets.ravel(), numbers.ravel(), places.size).reshape(shape)

    def _convolved(self, op: Convolve, kernel: Shape, numbers: Indices) -> Indices:
        """Channels mix within each group, then positions mix along one axis at a time."""
        examples, _, *lengths = numbers.shape
        numbers = self.sets.union(numbers.reshape(examples, op.groups, -1, *lengths), (2,))
        for d, (old, new) in enumerate(zip(lengths, op.shape[2:])):
            places = np.arange(new)[:, None]
            taps = np.arange(kernel[2 + d]) * op.dilation[d] - op.padding[d]
            if op.result is Role.RESPONSE:
                read, gaps = places * op.stride[d] + taps, np.zeros_like(places)
            else:
                read, gaps = np.divmod(places - taps, op.stride[d])
            inside = (gaps == 0) & (read >= 0) & (read < old)
            rows = np.moveaxis(numbers, 2 + d, -1)
            rows = np.broadcast_to(rows, (*rows.shape[:-1], old))
            windows = np.where(inside, rows[..., read * inside], NOTHING)
            numbers = np.moveaxis(self.sets.union(windows, (rows.ndim,)), -1, 2 + d)
        return numbers if numbers.shape[1] == 1 else numbers.repeat(op.shape[1] // op.groups, 1)


def _run(op: Any, *operands: Any) -> Indices:
    tensors = [x if isinstance(x, Tensor) else _as_tensor(x) for x in operands]
    return op.run(*tensors).numpy()


def _as_tensor(numbers: Indices) -> Tensor:
    return torch.from_numpy(np.array(without_repeats(numbers))).expand(numbers.shape)
