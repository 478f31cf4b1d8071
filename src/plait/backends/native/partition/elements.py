"""Which elements of its operands an element of a result is made from, for stencil kernels.

An *index* has an entry for each axis of a value: a fixed position, or `Positions` along an axis of
the kernel's grid. An op that only moves data changes the index, and computes nothing.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from plait.backends.calls import has_symbols
from plait.backends.native.kernel_ir import ELEMENT_TYPES
from plait.backends.native.scalarize.elementary import FLOATING, GENERAL
from plait.backends.native.scalarize.scalarizer import rule_for
from plait.backends.native.stencil_ir import Positions, Run
from plait.ir import Node, Op, Value
from plait.ir.sizes import hint
from plait.ops.constants import Iota, Literal, Zero
from plait.ops.contraction import Contract
from plait.ops.layout import Broadcast, Copy, Flip, Reshape, Sum
from plait.ops.opaque import ElementwiseAten
from plait.ops.pointwise import Cast, Pointwise, Power
from plait.ops.reductions import Extremum
from plait.ops.slicing import Concat, Pad, Slice, Update

MOST_UNROLLED = 32  # terms of a sum, pieces of a concatenation, or elements at one grid point
_SMALLEST_GRID, _LARGEST_GRID_IN_A_LANE = 256, 2048  # elements
_LEAST_OVERLAP = 7 / 8  # the share of an axis that a slice must keep to count as a shift

Index = tuple[int | Positions, ...]


class GridAccess(NamedTuple):
    """The elements of `value` at the index `at`."""

    value: Value
    at: Index


class Term(NamedTuple):
    """Like an `Operation`, but its operands are terms and accesses. It has the dtype `dtype`."""

    kind: str
    data: Any
    operands: tuple[Any, ...]
    dtype: torch.dtype

    def accesses(self) -> Iterator[GridAccess]:
        """Yield the accesses in it, at any depth."""
        for x in self.operands:
            yield from [x] if isinstance(x, GridAccess) else x.accesses()


def is_shift(node: Node) -> bool:
    """Return whether the node cuts a few positions off a long axis of a grid, or adds some."""
    if not isinstance(node.op, Slice | Pad | Update):
        return False
    sizes = [x.type.size for x in (node.inputs[-1], *node.outputs)]
    small, large = sorted(map(hint, sizes))
    return _LEAST_OVERLAP * large <= small < large and large >= _SMALLEST_GRID


def shifts_a_large_grid(op: Op) -> bool:
    """Return whether a loop shifts so many elements that it should be run pass by pass."""
    lengths: dict[int, int] = {}  # of the shifted axes, counted from the last
    for node in (node for graph in op.subgraphs for node in graph.nodes):
        if shifts_a_large_grid(node.op):
            return True
        if is_shift(node):
            (y,), dim = node.outputs, node.op.dim
            lengths[dim - y.ndim] = hint(y.shape[dim])
    return math.prod(lengths.values()) > _LARGEST_GRID_IN_A_LANE


def is_supported(node: Node) -> bool:
    """Return whether a stencil kernel can compute the node."""
    op, types = node.op, [x.type for x in node.inputs + node.outputs]
    if has_symbols(types) or has_symbols(op) or op.has_effects:
        return False
    if not all(x.dtype in ELEMENT_TYPES and x.device.type == "cpu" and x.size for x in types):
        return False
    match op:
        case Pointwise() | ElementwiseAten():
            # A division of integers may bail out, which a stencil kernel cannot do.
            is_float = types[0].dtype.is_floating_point
            has_function = op.name in GENERAL or (is_float and op.name in FLOATING)
            return has_function and not isinstance(rule_for(node), str)
        case Power() | Cast():
            return not isinstance(rule_for(node), str)
        case Broadcast():  # a transpose would be read one element at a time
            dims = [dim for dim in op.dims if op.shape[dim] > MOST_UNROLLED]
            return dims == sorted(dims)
        case Pad() | Update():
            return op.step == 1
        case Concat():
            return len(node.inputs) <= MOST_UNROLLED
        case Sum() | Contract() | Extremum():
            shorter = min(types[-1].size, math.prod(reduced_shape(node)))
            most = MOST_UNROLLED // 2 if isinstance(op, Contract) else MOST_UNROLLED
            return types[-1].dtype != torch.bool and shorter <= most
    return isinstance(op, Slice | Flip | Reshape | Copy | Literal | Zero | Iota)


def _reduced_lengths(node: Node) -> dict[Any, int]:
    """Return the length of each label that a reduction or a `Contract` reduces over."""
    labels = node.op.axes(*node.input_types)
    pairs = (pair for x, own in zip(node.inputs, labels.operands) for pair in zip(own, x.shape))
    return {label: n for label, n in pairs if label not in labels.results[0]}


def reduced_shape(node: Node) -> tuple[int, ...]:
    """Return the lengths of the axes that the node reduces over."""
    return (*_reduced_lengths(node).values(),) if reduction_of(node) else ()


def reduction_of(node: Node) -> str:
    """Return "sum", "maximum" or "minimum" for a node that reduces, and else an empty string."""
    if isinstance(node.op, Extremum):
        return "maximum" if node.op.largest else "minimum"
    return "sum" * isinstance(node.op, Sum | Contract)


def reduces_grid(node: Node) -> bool:
    """Return whether the node reduces a grid, and not a few terms at each point."""
    return math.prod(reduced_shape(node)) > MOST_UNROLLED


def regroups(node: Node) -> bool:
    """Return whether the node splits or merges axes, so that its operand must be in memory."""
    if not isinstance(node.op, Reshape):
        return False
    return [n for n in node.inputs[0].shape if n > 1] != [n for n in node.op.shape if n > 1]


def mapped(at: int | Positions, offset: int, factor: int = 1) -> int | Positions:
    """Return the entry `offset + factor * at` of an index."""
    return offset + factor * at if isinstance(at, int) else at.mapped(offset, factor)


def _replaced(index: Index, dim: int, at: int | Positions) -> Index:
    return (*index[:dim], at, *index[dim + 1 :])


def reduced(terms: Sequence[Any], node: Node) -> Any:
    """Return the node's reduction of some terms or accesses."""
    name, dtype = reduction_of(node), node.outputs[0].dtype
    if name == "sum" and terms[1:]:
        return Term("sum", None, tuple(terms), dtype)
    return functools.reduce(lambda a, b: Term("function", name, (a, b), dtype), terms)


class Elements:
    """Expands accesses of the values that the `producers` compute, one node at a time."""

    def __init__(self, producers: Mapping[Value, Node]) -> None:
        self._producers = producers
        self._located: dict[GridAccess, GridAccess] = {}

    def locate(self, value: Value, index: Index) -> GridAccess:
        """Return the same elements in the earliest value that holds them all."""
        access = GridAccess(value, tuple(0 if n == 1 else at for n, at in zip(value.shape, index)))
        if access not in self._located:
            self._located[access] = self._source(*access) or access
        return self._located[access]

    def _source(self, value: Value, index: Index) -> GridAccess | None:
        node = self._producers.get(value)
        if node is None or regroups(node):
            return None
        match op := node.op:
            case Slice():
                index = _replaced(index, op.dim, mapped(index[op.dim], op.start, op.step))
            case Flip():
                for dim in op.dims:
                    index = _replaced(index, dim, mapped(index[dim], value.shape[dim] - 1, -1))
            case Broadcast():
                index = tuple(index[dim] for dim in op.dims)
            case Reshape():
                long = iter([at for at, n in zip(index, value.shape) if n > 1])
                index = tuple(next(long) if n > 1 else 0 for n in node.inputs[0].shape)
            case Concat() | Pad() | Update():
                (_, first), *others = self._pieces(node, index)
                return None if others else first
            case _ if not isinstance(op, Copy):
                return None
        return self.locate(node.inputs[0], index)

    def _pieces(self, node: Node, index: Index) -> list[tuple[Any, GridAccess | None]]:
        """Return the pieces of a `Concat`, `Pad` or `Update` that `index` reads, and where.

        None stands for zeros. Pieces of one value, as in a roll, are joined into one access.
        """
        op, windows = node.op, list[tuple[Value | None, int, int, int]]()
        if isinstance(op, Concat):
            ends = itertools.accumulate((x.shape[op.dim] for x in node.inputs), initial=0)
            windows += [(x, a, b, a) for x, (a, b) in zip(node.inputs, itertools.pairwise(ends))]
        else:
            base = node.inputs[0] if isinstance(op, Update) else None
            start, stop = op.start, op.start + node.inputs[-1].shape[op.dim]
            windows += [(node.inputs[-1], start, stop, start), (base, 0, start, 0)]
            windows += [(base, stop, node.outputs[0].shape[op.dim], 0)]
        at, pieces = index[op.dim], list[tuple[Any, GridAccess | None]]()
        for x, start, stop, origin in windows:
            own = at if isinstance(at, int) else at.within(start, stop)
            if not (start <= own < stop if isinstance(own, int) else own.runs):
                continue
            inside = _replaced(index, op.dim, mapped(own, -origin))
            access = None if x is None else self.locate(x, inside)
            for i, (other, earlier) in enumerate(pieces):
                if joined := access and earlier and _joined(earlier, other, access, own):
                    pieces[i] = Positions.of(other.axis, [*other.runs, *own.runs]), joined  # type: ignore[union-attr]
                    break
            else:
                pieces.append((own, access))
        return pieces

    def define(self, access: GridAccess) -> Any:
        """Return the term or the access that gives these elements, without reading them."""
        located = self.locate(*access)
        is_elsewhere = located.value is not access.value or regroups(self._producers[access.value])
        return located if is_elsewhere else self.expand(located)

    def expand(self, access: GridAccess) -> Any:
        """Return the term for a located access of a value that is computed at each point."""
        (value, index), dtype = access, access.value.dtype
        node = self._producers[value]
        match op := node.op:
            case Literal():
                return Term("literal", op.text, (), dtype)
            case Zero():
                return Term("zero", None, (), dtype)
            case Iota() if isinstance(index[0], int):
                return Term("literal", repr(index[0]), (), dtype)
            case Iota():
                return Term("position", index[0], (), dtype)
            case Concat() | Pad() | Update():
                *pieces, (_, last) = sorted(self._pieces(node, index), key=lambda x: x[1] is None)
                term: Any = last or Term("zero", None, (), dtype)
                for where, piece in pieces:
                    if piece is not None:
                        spans = [Run(run.start, run.stop, 0, 1) for run in where.runs]
                        test = Term("covers", Positions.of(where.axis, spans), (), torch.bool)
                        term = Term("function", "where", (test, piece, term), dtype)
                return term
            case Sum() | Contract() | Extremum():
                others = itertools.product(*map(range, reduced_shape(node)))
                return reduced([self.reduction_term(node, index + at) for at in others], node)
        operands = tuple(self.locate(x, index) for x in node.inputs)
        if isinstance(op, Power):
            return Term("power", op.exponent, operands, dtype)
        kind, data = ("cast", None) if isinstance(op, Cast) else ("function", op.name)
        return Term(kind, data, operands, dtype)

    def reduction_term(self, node: Node, index: Index) -> Any:
        """Return a reduction's term. `index` is for the result's axes, and then the others."""
        labels = node.op.axes(*node.input_types)
        at = dict(zip([*labels.results[0], *_reduced_lengths(node)], index))
        factors = tuple(
            self.locate(x, tuple(at[label] for label in own))
            for x, own in zip(node.inputs, labels.operands)
        )
        return Term("function", "mul", factors, node.inputs[0].dtype) if factors[1:] else factors[0]


def _joined(a: GridAccess, where_a: Any, b: GridAccess, where_b: Any) -> GridAccess | None:
    """Return one access for two that are read at different places along an axis, or None."""
    if a.value is not b.value:
        return None
    index = a.at
    for dim, pair in enumerate(zip(a.at, b.at)):
        if pair[0] == pair[1]:
            continue
        if index is not a.at:
            return None
        runs: list[Run] = []
        for at, where in zip(pair, (where_a, where_b)):
            if isinstance(at, int):
                runs += [Run(run.start, run.stop, at, 0) for run in where.runs]
            elif at.axis == where.axis:
                runs += at.runs
            else:
                return None
        index = _replaced(index, dim, Positions.of(where_a.axis, runs))
    axes = [at.axis for at in index if not isinstance(at, int)]
    return GridAccess(a.value, index) if len(set(axes)) == len(axes) else None
