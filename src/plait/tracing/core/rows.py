"""Slicing and stacking *arrays*: tensors of any class, and containers with a shape, as TensorDict.

`vmap` and `scan` compute on plain tensors, but must give what `x[i]` and `torch.stack` do. So these
are called on a few rows, and what they do to those rows' tensors is repeated for the whole batch.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any

import torch
from torch import Tensor

from plait.ir import user_source, warn_once
from plait.tracing.core import subclasses, trees
from plait.tracing.core.aliases import shares_memory
from plait.tracing.core.subclasses import TensorClass, plain
from plait.tracing.core.tracer import Layout

# Makes one row of an array, from as many as it needs of the rows of the plain tensors.
RowBuilder = Callable[[Iterator[Tensor]], Any]
_UNSUPPORTED = (TypeError, NotImplementedError)  # what a class raises for a function it lacks
_ONE_TENSOR = trees.Skeleton([torch.empty(0)], None)


class IrregularRows(Exception):
    """The rows of an array are not made of the rows of its tensors, so only a loop can get them."""


def as_container(leaf: Any) -> Any:
    """Return a view of `leaf` if it is an array but no pytree, as a `TensorDictParams` is."""
    if trees.is_array(leaf) or not hasattr(type(leaf), "unsqueeze"):
        return leaf
    size = getattr(leaf, "batch_size", None)
    return leaf.expand(*size) if isinstance(size, torch.Size) and size else leaf


def with_leading_axes(tree: Any, shape: Sequence[int]) -> trees.Structure:
    """Return the structure of `tree` once each of its tensors has these axes in front."""
    leaves, structure = trees.flatten_to_arrays(tree)
    leaves = [
        x.expand(*shape, *x.shape) if shape and trees.has_batch_shape(x) else x for x in leaves
    ]
    return trees.flatten_to_tensors(trees.unflatten(structure, leaves))[1]


def take_row(array: Any, dim: int, index: int) -> Any:
    """Return what a loop over `dim` gets in step `index`."""
    return array[(*[slice(None)] * (dim % array.ndim), index) if dim else index]


def take_all_rows(array: Any, dim: int) -> Sequence[Any]:
    """Return what a loop over `dim` gets in each step."""
    if subclasses.is_plain(array):
        return array.unbind(dim)  # its backward pass is one operator, and not one for each row
    return [take_row(array, dim, i) for i in range(array.shape[dim])]


def split(array: Any, dim: int) -> tuple[list[Tensor], RowBuilder]:
    """Return the plain tensors that `dim` runs through, with that axis first, and a row's builder.

    Raises `IrregularRows` if the rows differ in more than their slices of those tensors.
    """
    if subclasses.is_plain(array):
        return [array.movedim(dim, 0) if dim else array], next
    dim %= array.ndim
    whole, structure = trees.flatten(array)
    if not array.shape[dim]:
        return _split_blindly(array, dim)
    try:
        leaves, row = trees.flatten(take_row(array, dim, 0))
    except _UNSUPPORTED:
        return _split_blindly(array, dim)
    batches, places = [], []
    for i, position in enumerate(_counterparts(row, structure)):
        leaf, source = leaves[i], whole[position]
        if _is_first_row(leaf, source, dim):
            batches.append(plain(source).movedim(dim, 0))
            places.append(i)
        elif not trees.are_equal(leaf, source):
            raise IrregularRows
    if not batches:
        raise IrregularRows
    # An attribute such as a start time may depend on the index, and equal the array's in row 0.
    shared = _replaced(leaves, places, repeat(None))
    for index in {1, array.shape[dim] - 1} if array.shape[dim] > 1 else ():
        others, other = trees.flatten(take_row(array, dim, index))
        if other != row or not trees.are_equal(_replaced(others, places, repeat(None)), shared):
            raise IrregularRows
    return batches, lambda rows: trees.unflatten(row, _replaced(leaves, places, rows))


def _split_blindly(array: Any, dim: int) -> tuple[list[Tensor], RowBuilder]:
    """Like `split`, where there is no row to learn from. A tensor's rows get its attributes."""
    if not isinstance(array, Tensor):
        row = trees.take_tensors(array.new_zeros(array.shape[:dim] + array.shape[dim + 1 :]))[1]
        return [plain(x).movedim(dim, 0) for x in trees.take_tensors(array)[0]], row.fill
    return [plain(array).movedim(dim, 0)], lambda rows: subclasses.like(array, next(rows))


def _replaced(leaves: Sequence[Any], places: Sequence[int], new: Iterator[Any]) -> list[Any]:
    return [next(new) if i in places else leaf for i, leaf in enumerate(leaves)]


def _is_first_row(row: Any, batch: Any, dim: int) -> bool:
    """Return whether `row` is the view `batch.select(dim, 0)`."""
    if not all(isinstance(x, Tensor) and not subclasses.is_wrapper(x) for x in (row, batch)):
        return False
    row, batch = plain(row), plain(batch)
    if row.ndim != batch.ndim - 1 or dim > row.ndim or not shares_memory(row, batch):
        return False
    first = batch.select(dim, 0)
    return Layout.of(row) == Layout.of(first) and row.storage_offset() == first.storage_offset()


def _counterparts(part: trees.Structure, whole: trees.Structure, start: int = 0) -> list[int]:
    """Return for each leaf of `part` the position of the same entry or attribute in `whole`."""
    ours, theirs = _named_children(part), _named_children(whole)
    if part is None and None in theirs:
        return [start]
    if not ours.keys() <= theirs.keys():
        raise IrregularRows
    if not isinstance(part and part[1], TensorClass) and ours.keys() != theirs.keys():
        raise IrregularRows
    starts = dict(zip(theirs, accumulate(map(trees.count_leaves, theirs.values()), initial=start)))
    return [i for name, x in ours.items() for i in _counterparts(x, theirs[name], starts[name])]


def _named_children(structure: trees.Structure) -> dict[Any, trees.Structure]:
    """Return a node's children by name. A tensor's data has the name None."""
    if structure is None:
        return {None: None}
    kind, context, parts = structure
    if isinstance(context, TensorClass):
        return dict(zip(context.names if context.wrapper else (None, *context.names), parts))
    return {(kind, i): part for i, part in enumerate(parts)}


def stack(row: trees.Skeleton, batches: Sequence[Tensor], size: int, dim: int) -> Any:
    """Return `torch.stack` of `size` arrays like `row`, given their tensors stacked on axis 0."""
    if row.structure is None:
        return batches[0].movedim(0, dim) if dim else batches[0]

    def row_at(index: int) -> Any:
        return row.fill([y[index] if size else y.new_zeros(y.shape[1:]) for y in batches])

    first = row_at(0)
    dim %= first.ndim + 1
    shape = (*first.shape[:dim], size, *first.shape[dim:])
    if not isinstance(first, Tensor):
        model, count = first.unsqueeze(dim).expand(*shape), size
    else:
        try:
            model, count = torch.stack([first, row_at(-1)], dim), 2
        except _UNSUPPORTED:
            if subclasses.is_wrapper(first):
                raise
            return subclasses.like(first, batches[0].movedim(0, dim))
    try:
        return _stacked_like(model, count, first, batches, shape, dim)
    except IrregularRows:
        problem = f"torch.stack does more to a {type(first).__name__} than stack its tensors."
        advice = "So it is called on all the rows. The answer is right, but slow."
        warn_once(problem, advice, user_source())
        return torch.stack([*map(row_at, range(size))], dim)


def _stacked_like(
    model: Any, count: int, first: Any, batches: Sequence[Tensor], shape: Any, dim: int
) -> Any:
    """Return an array of this `shape` like `model`, a stack of `count` rows from `first` on."""
    (leaves, structure), (given, row) = trees.flatten(model), trees.flatten(first)
    rest = iter(batches)
    sources = [next(rest) if isinstance(x, Tensor) else None for x in given]
    for i, position in enumerate(_counterparts(structure, row)):
        leaf, old, batch = leaves[i], given[position], sources[position]
        if trees.are_equal(leaf, old):
            continue
        if batch is None or not isinstance(leaf, Tensor) or leaf.dtype != old.dtype:
            raise IrregularRows
        if leaf.shape != (*old.shape[:dim], count, *old.shape[dim:]):
            raise IrregularRows
        leaves[i] = batch.movedim(0, dim).contiguous() if dim else batch
    if structure is not None and subclasses.is_wrapper(model):
        kind, context, parts = structure
        if any(isinstance(part and part[1], TensorClass) for part in parts):
            raise IrregularRows
        layout = Layout.contiguous(context.wrapper.type.with_shape(shape))
        structure = kind, context._replace(wrapper=layout), parts
    return trees.unflatten(structure, leaves)


def take_row_tensors(arrays: Sequence[Any]) -> tuple[list[Tensor], list[trees.Skeleton]]:
    """Split the leaves of one example's result into their tensors, and a skeleton for each."""
    tensors, skeletons = [], []
    for array in arrays:
        if subclasses.is_plain(array):  # `torch.stack` would drop any attributes
            own, skeleton = [array], _ONE_TENSOR
        else:
            own, skeleton = trees.take_tensors(array)
        tensors += own
        skeletons.append(skeleton)
    return tensors, skeletons


def stack_all(
    skeletons: Sequence[trees.Skeleton], tensors: Sequence[Tensor], size: int, dims: Sequence[Any]
) -> list[Any]:
    """Undo `take_row_tensors`, given stacked tensors. An array whose dim is None is not stacked."""
    arrays, start = [], 0
    for skeleton, dim in zip(skeletons, dims):
        own = tensors[start : (start := start + skeleton.count)]
        is_kept = dim is None or (skeleton.structure is None and not own)
        arrays.append(skeleton.fill(own) if is_kept else stack(skeleton, own, size, dim))
    return arrays
