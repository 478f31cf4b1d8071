"""Functionalization: turning an in-place write into a new value for the storage that it changes.

A tracer is a `Storage` and a path of view ops. A write to a view runs that path backwards, to
scatter the new elements into the storage's value. Other views replay their paths when they are next
read. For example, `x[0].add_(1)` gives the storage of `x` the value `Update(x, x[0] + 1)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from plait.ir import Graph, Node, Type, Value, build_graph, inline, located
from plait.ir.errors import UntraceableError, UntraceableOperationError
from plait.ir.sizes import hint
from plait.ops import pointwise as p
from plait.ops.constants import Iota, full, positions
from plait.ops.indexing import Gather, Scatter
from plait.ops.layout import Broadcast, Diagonal, Reshape, reshape
from plait.ops.markers import Detach, NoGrad, Overwrite
from plait.ops.slicing import Slice, Update, concat, select, split, stack
from plait.tracing.core.aliases import bytes_between
from plait.tracing.core.tracer import Layout, View, ViewStep
from plait.transforms.simplify import Composite, simplify

DETACH, NO_GRAD = ViewStep(Detach(), name="detach"), ViewStep(NoGrad(), name="no_grad")

# The inverses of the view steps that do more than select elements. Each takes the old value of the
# step's input and the new value of its result, and returns the new value of its input.
_INVERSES: dict[str, Callable[[Value, Value], Value]] = {
    "detach": lambda old, new: Overwrite(detached=True)(new, old),
    "no_grad": lambda old, new: Overwrite(detached=False)(new, old),
    "_conj": lambda old, new: p.conj(new),
    "_neg_view": lambda old, new: -new,
    "view_as_real": lambda old, new: p.make_complex(select(new, -1, 0), select(new, -1, 1)),
    "view_as_complex": lambda old, new: stack([p.real(new), p.imag_part(new)], -1),
}


def write(view: View, new: Value, *, is_hidden: bool) -> None:
    """Make `new` the value of `view`.

    A write that `is_hidden` from autograd, as under `no_grad`, keeps the view's old derivative.
    """
    storage = view.storage
    if storage.is_borrowed:
        problem = "In a trace, a tensor that shares memory with a NumPy array is read-only."
        raise UntraceableError(located(problem, "Clone the tensor before writing to it."))
    if any(stride == 0 and n > 1 for n, stride in zip(view.layout.type.shape, view.layout.strides)):
        problem = (
            "More than one element of the written-to tensor refers to a single memory location."
        )
        raise RuntimeError(located(problem, "Clone the tensor before writing to it."))
    path = (*view.path, NO_GRAD) if is_hidden else view.path
    storage.is_recorded |= DETACH not in path and NO_GRAD not in path
    storage.value = storage.trace.emit(_UpdateView(path), (storage.value, new))[0] if path else new
    storage.trace.note_write(view)


@dataclass(frozen=True)
class _UpdateView(Composite):
    """Returns `base`, changed so that the view at the end of `path` equals `new`."""

    path: tuple[ViewStep, ...]

    def infer(self, base: Type, new: Type) -> Type:
        return base

    def expand(self, base: Value, new: Value) -> Value:
        return _update_view(self.path, base, new)


def _apply_path(path: Sequence[ViewStep], base: Value) -> Value:
    for step in path:
        base = step.op.emit(base)[step.result]
    return base


def _update_view(path: Sequence[ViewStep], base: Value, new: Value) -> Value:
    """Emit the expansion of `_UpdateView`."""
    for i, step in enumerate(path):
        if step.name in _INVERSES:
            old = _apply_path(path[:i], base)
            inner = _update_view(path[i + 1 :], _apply_path([step], old), new)
            return _update_view(path[:i], base, _INVERSES[step.name](old, inner))
    if not path:
        return new
    if new.dtype != base.dtype:
        problem = "plait does not support a write through a view of another dtype."
        raise UntraceableOperationError(located(problem, "Write to a clone of the view."))
    chain = simplify(build_graph(lambda x: [_apply_path(path, x)], [base.type]))
    if all(map(_is_invertible, chain.nodes)):
        return _invert_chain(chain, base, new)
    # In general, apply the view to a table of positions, and scatter to the ones that it selects.
    places = reshape(Iota(base.type.size, base.type.device)(), base.shape)
    [chosen] = inline(chain, [places])  # a view only moves elements, so any dtype will do
    return reshape(Scatter(0)(reshape(base, [base.type.size]), new, chosen), base.shape)


def _is_invertible(node: Node) -> bool:
    op = node.op
    if isinstance(op, Diagonal):  # kernels fold a small mask, but on ATen a scatter is quicker
        return hint(node.outputs[0].shape[-1]) <= 32
    return isinstance(op, Reshape | Slice) or (isinstance(op, Broadcast) and not op.repeats)


def _invert_chain(chain: Graph, base: Value, new: Value) -> Value:
    """Invert reshapes, permutations, slices and diagonals in turn, with no table of positions."""
    olds = [base]
    for node in chain.nodes[:-1]:
        olds.append(node.op(olds[-1]))
    for (op, *_), old in zip(reversed(chain.nodes), reversed(olds)):
        if isinstance(op, Slice):
            new = Update(op.dim, op.start, op.stop, op.step)(old, new)
        elif isinstance(op, Diagonal):
            is_on = p.eq(positions(old.type, -2), positions(old.type, -1))
            new = p.where(is_on, op.transpose(new, old.type), old)
        else:
            new = op.transpose(new, old.type)
    return new


def addresses(layout: Layout, offset: int) -> Value:
    """Return the position in storage of each element of a tensor with this layout and offset."""
    like = layout.type.with_dtype(torch.int64)
    result = full(like, offset)
    for dim, stride in enumerate(layout.strides):
        result = result + positions(like, dim) * stride
    return result


@dataclass(frozen=True)
class ThroughStorage(Composite):
    """Writes the operands to one flat storage, in order, and reads `target` from it.

    Each source and the target is a layout with its storage offset. This op implements `as_strided`,
    and writes to operands that overlap.
    """

    sources: tuple[tuple[Layout, int], ...]
    target: tuple[Layout, int]

    def infer(self, *operands: Type) -> Type:
        return self.target[0].type

    def expand(self, *operands: Value) -> Value:
        size = max(offset + layout.span() for layout, offset in (*self.sources, self.target))
        elements = concat([reshape(x, [x.type.size]) for x in operands], 0)
        order = positions(elements.type, 0)
        # Which element lies at each address. An address that holds none gets an index out of
        # bounds.
        owners = full(order.type.with_shape([size]), order.type.size)
        for source, part in zip(self.sources, split(order, 0, [x.type.size for x in operands])):
            owners = Scatter(0)(owners, reshape(part, source[0].type.shape), addresses(*source))
        return Gather(0)(elements, Gather(0)(owners, addresses(*self.target)))


def refresh_alias(stale: Any, written: Any) -> None:
    """Make the `Operand` `stale` see a write to `written`, which shares its memory."""
    old, new = stale.view.storage, written.view.storage
    strides = [x.tensor.stride(0) if x.is_batched else None for x in (stale, written)]
    shift, rest = divmod(bytes_between(stale.tensor, written.tensor), old.base.type.dtype.itemsize)
    if old.base.type.dtype != new.base.type.dtype or rest or strides[0] != strides[1]:
        problem = "This write changes a tensor that the function also sees in another arrangement."
        raise NotImplementedError(located(problem, "Pass a clone of one of the two."))
    places = (old.base, old.offset + max(-shift, 0)), (new.base, new.offset + max(shift, 0))
    if places[0] == places[1] and stale.tensor is written.tensor:
        old.value, old.is_recorded = new.value, old.is_recorded or new.is_recorded
    elif all(a + x.span() > b for (x, a), (_, b) in (places, places[::-1])):
        (old.value,) = old.trace.emit(ThroughStorage(places, places[0]), (old.value, new.value))
        old.is_recorded |= new.is_recorded
