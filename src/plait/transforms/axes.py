"""Which axes an op carries through without mixing their positions."""

from collections.abc import Iterable

from plait.ir import Node
from plait.ops.cofactors import Cofactors
from plait.ops.convolution import Convolve, Role
from plait.ops.indexing import Gather, Scatter, ScatterAdd
from plait.ops.layout import Broadcast, Copy, Diagonal, Embed, Flip, Reshape, Sum, without
from plait.ops.linalg import MatrixOp
from plait.ops.pointwise import Elementwise
from plait.ops.reductions import Cumsum, Extremum
from plait.ops.slicing import Concat, Pad, Slice, Update
from plait.ops.sparse import SparseProduct
from plait.transforms.rewrites.matching import reshape_groups

# An operand's axis to `(axis, step)`: position `i` reaches only position `i + step` of the result.
Carried = dict[int, tuple[int, int]]


def carried_axes(node: Node, position: int) -> Carried:
    """The carried axes of the operand at `position`. Leaving one out is slow, but never wrong."""
    op, x = node.op, node.inputs[position]
    axes = range(x.ndim)
    if isinstance(op, Elementwise | Copy | Embed):
        return _in_place(axes)
    match op:
        case Broadcast():
            return _moved(zip(axes, op.dims))
        case Reshape() if x.type.size:
            groups = reshape_groups(x.shape, op.shape)
            return _moved((old[0], new[0]) for old, new in groups if len(old) == len(new) == 1)
        case Sum() | Extremum():
            return _moved((axis, i) for i, axis in enumerate(without(axes, op.dims)))
        case Flip():
            return _in_place(without(axes, op.dims))
        case Cumsum():
            return _in_place(without(axes, (op.dim,)))
        case Diagonal() | MatrixOp() | Cofactors():
            return _in_place(axes[:-2])
        case Convolve() if Role.KERNEL not in (op.result, op.operands[position]):
            return _in_place(axes[:1])
        case SparseProduct() if position == 1:
            return _in_place(axes[1:])
        case Update() if position == 0:
            return _in_place(axes)
        case Slice() | Pad() | Update():
            step = -op.start if isinstance(op, Slice) else op.start
            others = _in_place(without(axes, (op.dim,)))
            return others | {op.dim: (op.dim, step)} if op.step == 1 else others
        case Concat():
            start = sum(piece.shape[op.dim] for piece in node.inputs[:position])
            return _in_place(axes) | {op.dim: (op.dim, start)}
        case Scatter() if position == 0:
            return _in_place(axes)
        case Gather() | ScatterAdd() | Scatter():
            indices = node.inputs[2 if isinstance(op, Scatter) else 1 :]
            first = op.shared + len(indices) if isinstance(op, Gather) else indices[0].ndim
            growth = node.outputs[0].ndim - x.ndim
            return _in_place(axes[: op.shared]) | _moved((d, d + growth) for d in axes[first:])
    return {}


def _moved(pairs: Iterable[tuple[int, int]]) -> Carried:
    return {old: (new, 0) for old, new in pairs}


def _in_place(axes: Iterable[int]) -> Carried:
    return {axis: (axis, 0) for axis in axes}
