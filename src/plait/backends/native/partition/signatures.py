"""Each primitive as a kernel sees it: a kind of step, and a label on every axis.

Axes with one label correspond position by position, as in an einsum. This is the only module of
the back end that knows the primitives' classes.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from plait.backends.native.kernel_ir import BOOL, F32, F64, I32, I64
from plait.backends.native.scalarize import elementary
from plait.backends.native.scalarize.linalg import LARGEST_UNROLLED
from plait.backends.native.scalarize.opcodes import EQ, LT, NE
from plait.ir import Node, Shape
from plait.ops import checks, constants, indexing, layout, linalg, pointwise, reductions, slicing
from plait.ops.cofactors import Cofactors
from plait.ops.contraction import Contract
from plait.ops.opaque import ElementwiseAten
from plait.transforms.control.base import Control

ELEMENT_TYPES = {
    torch.float32: F32,
    torch.float64: F64,
    torch.int32: I32,
    torch.int64: I64,
    torch.bool: BOOL,
}

_LARGEST_MATRIX = 48
_LONGEST_CUMSUM = 128
_MOST_SCATTERED = 16
LARGEST_TABLE = 256

FACTORISATIONS = {
    linalg.Slogdet: "slogdet",
    linalg.Det: "det",
    Cofactors: "cofactors",
    linalg.Inverse: "inverse",
    linalg.Solve: "solve",
    linalg.TriangularSolve: "triangular_solve",
    linalg.Cholesky: "cholesky",
    linalg.CholeskySolve: "cholesky_solve",
}

Labels = Sequence[Hashable]


class Signature(NamedTuple):
    kind: str
    attributes: tuple[Any, ...]
    operands: Sequence[Labels]
    results: Sequence[Labels]
    mixed: Iterable[Hashable] = ()  # labels whose positions meet, so that they cannot be lanes


def signature(node: Node) -> Signature | str:
    """How a kernel computes `node`, or else why none can."""
    if isinstance(node.op, Control):
        return "it calls the kernels of its own graphs"
    for value in node.inputs + node.outputs:
        if value.type.device.type != "cpu":
            return f"kernels do not run on {value.type.device}"
        if value.dtype not in ELEMENT_TYPES:
            return f"kernels do not compute in {value.dtype}"
        if value.type.size == 0:
            return "a tensor is empty"
    found = _elementwise(node) or _structural(node) or _reducing(node) or _indexed(node)
    return found or _factorising(node) or f"{node.op.name} has no native form"


def _renamed(axes: Labels, dim: int, label: Hashable) -> Labels:
    return [*axes[:dim], label, *axes[dim + 1 :]]


def _elementwise(node: Node) -> Signature | None:
    op, values = node.op, node.inputs + node.outputs
    is_float = bool(values) and values[0].dtype.is_floating_point
    is_plain = len({value.dtype for value in values}) == 1
    kind: tuple[Any, ...]
    match op:
        case pointwise.Pointwise() if op.name in elementary.GENERAL:
            kind = ("pointwise", op.name)
        case pointwise.Pointwise() if op.name in elementary.FLOATING and is_float:
            kind = ("pointwise", op.name)
        case ElementwiseAten() if op.name in elementary.FLOATING and is_float and is_plain:
            kind = ("pointwise", op.name)
        case pointwise.Power() if is_float or op.exponent in range(64):
            kind = ("power", op.exponent)
        case pointwise.Cast():
            kind = ("cast",)
        case layout.Copy():
            kind = ("copy",)
        case checks.CheckInfo():
            kind = ("check", NE)
        case checks.CheckIndex():
            kind = ("check", LT)
        case checks.Guard():
            kind = ("check", EQ)
        case constants.Literal():
            kind = ("literal", repr(op.value if is_float else int(op.value.real)))
        case constants.Zero():
            kind = ("zero",)
        case constants.Basis():
            kind = ("basis",)
        case constants.Iota():
            kind = ("iota",)
        case _:
            return None
    axes = range(values[0].ndim)
    return Signature(kind[0], kind[1:], [axes] * len(node.inputs), [axes] * len(node.outputs))


def _structural(node: Node) -> Signature | None:
    op = node.op
    axes: Labels = range(node.outputs[0].ndim if node.outputs else 0)
    match op:
        case constants.Constant():
            if op.tensor.numel() > LARGEST_TABLE:
                return None
            numbers = op.tensor.flatten().tolist()
            texts = tuple(repr(x if isinstance(x, float) else int(x)) for x in numbers)
            return Signature("table", texts, [], [axes], axes)
        case layout.Broadcast():
            return Signature("broadcast", (), [op.dims], [axes])
        case layout.Reshape():
            old = _surviving_axes(node.inputs[0].shape, op.shape)
            return Signature("reshape", (), [old], [axes], set(old) ^ set(axes))
        case layout.Flip():
            return Signature("flip", op.dims, [axes], [axes], op.dims)
        case layout.Diagonal():
            return Signature("diagonal", (), [[*axes, "twin"]], [axes], (axes[-1], "twin"))
        case layout.Embed():
            return Signature("embed", (), [axes[:-1]], [axes], axes[-2:])
        case slicing.Slice() | slicing.Pad() | slicing.Update():
            window = _renamed(axes, op.dim, "window")
            operands = [axes, window] if isinstance(op, slicing.Update) else [window]
            attributes = (op.dim, op.start, op.step)
            return Signature(op.name.lower(), attributes, operands, [axes], (op.dim, "window"))
        case slicing.Concat():
            pieces = [("piece", i) for i in range(len(node.inputs))]
            operands = [_renamed(axes, op.dim, piece) for piece in pieces]
            return Signature("concat", (op.dim,), operands, [axes], (op.dim, *pieces))
    return None


def _surviving_axes(old: Shape, new: Shape) -> Labels:
    """For each old axis, the new one that a reshape turns it into, or else a label of its own."""

    def spans(shape: Shape) -> Iterable[tuple[int, int]]:
        return zip(itertools.accumulate(shape, int.__mul__), shape)

    dims = {span: dim for dim, span in enumerate(spans(new)) if span[1] > 1}
    return [dims.get(span, ("old", dim)) for dim, span in enumerate(spans(old))]


def _reducing(node: Node) -> Signature | str | None:
    op = node.op
    axes = range(node.inputs[0].ndim if node.inputs else 0)
    match op:
        case Contract():
            mixed = op.summed if node.inputs[0].dtype == torch.bool else ()
            return Signature("contract", (), [op.left, op.right], [op.result], mixed)
        case layout.Sum():
            mixed = op.dims if node.inputs[0].dtype == torch.bool else ()
            return Signature("sum", (), [axes], [layout.without(axes, op.dims)], mixed)
        case reductions.Extremum():
            kept = layout.without(axes, op.dims)
            return Signature("extremum", (op.largest,), [axes], [kept], op.dims)
        case reductions.ArgExtremum():
            kept = layout.without(axes, [op.dim])
            return Signature("arg_extremum", (op.dim, op.largest), [axes], [kept], [op.dim])
        case reductions.Cumsum():
            if node.inputs[0].shape[op.dim] > _LONGEST_CUMSUM:
                return "the running sum is too long to unroll"
            return Signature("cumsum", (op.dim, op.reverse), [axes], [axes], [op.dim])
    return None


def _indexed(node: Node) -> Signature | str | None:
    op = node.op
    if not isinstance(op, indexing.Gather | indexing.ScatterAdd | indexing.Scatter):
        return None
    count = len(node.inputs) - (2 if isinstance(op, indexing.Scatter) else 1)
    index = range(node.inputs[-1].ndim)
    indexed = [("indexed", i) for i in range(count)]
    table_rank = (node.inputs if isinstance(op, indexing.Gather) else node.outputs)[0].ndim
    rest = [("rest", i) for i in range(table_rank - op.batch_rank - count)]
    table, picked = [*index[: op.batch_rank], *indexed, *rest], [*index, *rest]
    indices: list[Labels] = [index] * count
    if isinstance(op, indexing.Gather):
        return Signature("gather", (op.batch_rank,), [table, *indices], [picked], indexed)
    mixed = [*indexed, *index[op.batch_rank :]]
    if node.outputs[0].dtype == torch.bool and isinstance(op, indexing.ScatterAdd):
        return None
    if isinstance(op, indexing.ScatterAdd):
        return Signature("scatter_add", (op.batch_rank,), [picked, *indices], [table], mixed)
    if math.prod(node.inputs[-1].shape[op.batch_rank :]) > _MOST_SCATTERED:
        return "it writes at too many positions"
    return Signature("scatter", (op.batch_rank,), [table, picked, *indices], [table], mixed)


def _factorising(node: Node) -> Signature | str | None:
    kind = FACTORISATIONS.get(type(node.op))
    if kind is None or not node.inputs[0].dtype.is_floating_point:
        return None
    largest = LARGEST_UNROLLED if kind == "cofactors" else _LARGEST_MATRIX
    if max(x.shape[-1] for x in node.inputs) > largest:
        return "LAPACK is faster on matrices this large"
    stack = range(node.inputs[0].ndim - 2)
    other = [*stack, "row", "column" if kind == "cofactors" else "side"]
    operands = [[*stack, "row", "column"], *[other] * (len(node.inputs) - 1)]
    results = [operands[-1][: y.ndim] for y in node.outputs]
    attributes = tuple(node.op.attributes().values())
    return Signature(kind, attributes, operands, results, ("row", "column", "side"))
