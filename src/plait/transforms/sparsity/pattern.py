"""Sparsity detection: which input elements each element of a value can depend on.

The result holds for all values of the floating-point inputs. It is conservative: where an op's
structure is unknown, each result element depends on every element of the operands.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags, Graph, Node, Shape, Value, prune
from plait.ir.memo import memoised
from plait.ops.convolution import Convolve, Role
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.pointwise import Elementwise, where
from plait.ops.sparse import SparseProduct
from plait.transforms.analysis import dependents, evaluate_constant, influences, pick
from plait.transforms.simplify import simplify
from plait.transforms.sparsity.column_sets import EMPTY, ColumnSets, Indices, without_repeats

_INDEXED = (Gather, ScatterAdd, Scatter, SparseProduct)


@memoised
def index_inputs(graph: Graph, wrt: Flags) -> Flags:
    """Flag the integer inputs that the sparsity pattern depends on, such as a list of edges.

    They are those from which the indices of gathers, scatters and sparse products are computed.
    """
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
) -> tuple[ColumnSets, Indices]:
    """Return a store of column sets, and the id of the set for each row of the Jacobian.

    `graph` is flat, and `known` maps input positions to their values. The rows are the elements of
    the `of` outputs, and the columns those of the `wrt` inputs, flattened and concatenated.
    """
    tracker = _Tracker(graph, wrt, {graph.inputs[i]: tensor for i, tensor in known.items()})
    relevant = influences(graph, of)
    last_use = {x: node for node in graph.nodes for x in node.inputs if x not in graph.outputs}
    with _torch.pristine_dispatcher(), torch.no_grad():
        for node in graph.nodes:
            if not relevant.isdisjoint(node.outputs) and any(
                x in tracker.found for x in node.inputs
            ):
                tracker.propagate(node)
            for x in node.inputs:
                if last_use.get(x) is node:
                    tracker.found.pop(x, None)
    rows = [tracker.ids(y).ravel() for y in pick(graph.outputs, of)]
    return tracker.sets, np.concatenate(rows)


class _Tracker:
    """Abstract interpretation of a graph, with the id of a column set for each element."""

    def __init__(self, graph: Graph, wrt: Flags, known: dict[Value, Tensor]) -> None:
        leaves = pick(graph.inputs, wrt)
        ends = list(itertools.accumulate(x.type.size for x in leaves))
        self.sets = ColumnSets(ends[-1])
        parts = np.split(self.sets.singles, ends[:-1])
        # Each array broadcasts to its value's shape.
        self.found = {x: part.reshape(x.shape) for x, part in zip(leaves, parts)}
        self._graph, self._known = graph, known
        self._unknown = dependents(graph, [x not in known for x in graph.inputs])

    def ids(self, x: Value) -> Indices:
        return np.broadcast_to(self.found.get(x, EMPTY), x.shape)

    def propagate(self, node: Node) -> None:
        # An op that only moves elements is run on the ids themselves. Its zeros are `EMPTY`.
        if node.op.moves_data or (isinstance(node.op, Gather) and self._has_known_indices(node)):
            self.found[node.outputs[0]] = without_repeats(self._moved(node))
            return
        active = [i for i, x in enumerate(node.inputs) if x in self.found and x.type.size]
        for y in node.outputs:
            if y.type.is_differentiable and y.type.size and active:
                contributions = [
                    without_repeats(self._contribution(node, i, y.shape)) for i in active
                ]
                self.found[y] = self._union(contributions)

    def _union(self, contributions: list[Indices]) -> Indices:
        if all(np.array_equal(each, contributions[0]) for each in contributions[1:]):
            return contributions[0]
        return self.sets.union(np.stack(np.broadcast_arrays(*contributions)), (0,))

    def _value(self, x: Value) -> Tensor | None:
        return None if x in self._unknown else evaluate_constant(self._graph, x, self._known)

    def _has_known_indices(self, node: Node) -> bool:
        """Return whether all the node's indices can be computed from the known inputs."""
        return all(index is not None for index in self._index_values(node))

    def _index_values(self, node: Node) -> list[Any]:
        return [self._value(index) for index in _indices(node)]

    def _moved(self, node: Node) -> Indices:
        if isinstance(node.op, Gather):
            return _run_on_ids(node.op, self.ids(node.inputs[0]), *self._index_values(node))
        return _run_on_ids(node.op, *map(self.ids, node.inputs))

    def _contribution(self, node: Node, position: int, shape: Shape) -> Indices:
        """Return the sets that the result, of `shape`, gets from the operand at `position`."""
        op, ids = node.op, self.ids(node.inputs[position])
        if op is where and (mask := self._value(node.inputs[0])) is not None:
            return np.where(mask.numpy() == (position == 1), ids, EMPTY)
        if isinstance(op, Elementwise):
            return ids
        if isinstance(op, Convolve) and Role.KERNEL not in (op.result, op.operands[position]):
            return self._convolved(op, node.inputs[1 - position].shape, ids)
        if isinstance(op, ScatterAdd | Scatter) and self._has_known_indices(node):
            indices = self._index_values(node)
            if isinstance(op, Scatter) and position == 0:
                return _run_on_ids(op, ids, np.full(node.inputs[1].shape, EMPTY), *indices)
            return self._scattered(op.batch_rank, ids, indices, shape)
        if isinstance(op, SparseProduct) and position == 1 and self._has_known_indices(node):
            rows, columns = self._index_values(node)
            return self._scattered(0, _run_on_ids(Gather(0), ids, columns), [rows], shape)
        labels = op.axes(*node.input_types)
        preserved = labels.preserved(position) if labels else {}
        kept = {old: new for old, (new, offset) in preserved.items() if not offset}
        return self._mixed(ids, kept, shape)

    def _mixed(self, ids: Indices, kept: dict[int, int], shape: Shape) -> Indices:
        """Return the union over all axes but the `kept` ones, which map to axes of `shape`."""
        merged = self.sets.union(ids, tuple(d for d in range(ids.ndim) if d not in kept))
        positions = [kept[d] for d in sorted(kept)]
        new = tuple(d for d in range(len(shape)) if d not in positions)
        return np.expand_dims(merged.transpose(np.argsort(positions)), new)

    def _scattered(self, batch_rank: int, ids: Indices, indices: Any, shape: Shape) -> Indices:
        """Return the sets of a scatter-add: the union of the `ids` that go to each position."""
        # Features that all depend on the same elements are scattered only once.
        rest = ids.ndim - indices[0].ndim
        tail = without_repeats(ids).shape[indices[0].ndim :]
        shape = (*shape[: len(shape) - rest], *tail)
        ids = ids[tuple(map(slice, indices[0].shape + tail))]
        positions = np.arange(math.prod(shape)).reshape(shape)
        targets = _run_on_ids(Gather(batch_rank), positions, *indices)
        return self.sets.union_by(targets.ravel(), ids.ravel(), positions.size).reshape(shape)

    def _convolved(self, op: Convolve, kernel: Shape, ids: Indices) -> Indices:
        """Return the sets of a convolution's result.

        It takes the union over each group's channels, then over the window along each spatial axis.
        """
        examples, _, *lengths = ids.shape
        ids = self.sets.union(ids.reshape(examples, op.groups, -1, *lengths), (2,))
        for d, (old, new) in enumerate(zip(lengths, op.shape[2:])):
            positions = np.arange(new)[:, None]
            taps = np.arange(kernel[2 + d]) * op.dilation[d] - op.padding[d]
            if op.result is Role.RESPONSE:
                read, gaps = positions * op.stride[d] + taps, np.zeros_like(positions)
            else:
                read, gaps = np.divmod(positions - taps, op.stride[d])
            inside = (gaps == 0) & (read >= 0) & (read < old)
            rows = np.moveaxis(ids, 2 + d, -1)
            rows = np.broadcast_to(rows, (*rows.shape[:-1], old))
            windows = np.where(inside, rows[..., read * inside], EMPTY)
            ids = np.moveaxis(self.sets.union(windows, (rows.ndim,)), -1, 2 + d)
        return ids if ids.shape[1] == 1 else ids.repeat(op.shape[1] // op.groups, 1)


def _run_on_ids(op: Any, *operands: Any) -> Indices:
    tensors = [x if isinstance(x, Tensor) else _ids_as_tensor(x) for x in operands]
    return op.run(*tensors).numpy()


def _ids_as_tensor(ids: Indices) -> Tensor:
    return torch.from_numpy(np.array(without_repeats(ids))).expand(ids.shape)
