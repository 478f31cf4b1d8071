"""`associative_scan`, by the work-efficient prefix algorithm of Ladner and Fischer (1980)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.bodies import (
    call_without_writes,
    format_tree,
    mismatch_error,
    require_functions,
    take_tensors_like,
)
from plait.api.loops import common_length
from plait.ir import Type, located
from plait.ir.sizes import guarded, is_symbolic, unwrap
from plait.tracing.core import trees

_TITLE = "associative_scan"
# A symbolic size that turns out to be 1 would fix the length of `xs`. So the levels that have a
# part of one slice use plain ints, and a trace serves every length that halves to the same ones.
_LONGEST_FIXED = 4


@_torch.hidden_from_dynamo
def associative_scan(
    fn: Callable[[Any, Any], Any], xs: Any, *, dim: int = 0, reverse: bool = False
) -> Any:
    """Return the running combination `[a, fn(a, b), fn(fn(a, b), c), ...]` of the slices of `xs`.

    For `n` slices, `fn` is called at most `2 * log2(n)` times, on fewer than `2 * n` pairs in all.

    Args:
        fn: An associative function, which need not be commutative. It combines many pairs at once:
            both arguments are like `xs`, with a shorter axis `dim`, and so must its result be. It
            must not write to its arguments.
        xs: A tensor, or a container of tensors of one length along `dim`.
        dim: The axis to scan.
        reverse: Whether to start from the last slice. The result is then
            `[..., fn(fn(z, y), x), fn(z, y), z]`, so the first argument covers the later slices.

    Example:
        >>> plait.associative_scan(torch.add, torch.tensor([1, 2, 3, 4]))
        tensor([ 1,  3,  6, 10])
    """
    require_functions(_TITLE, {"fn": fn})
    sequence = _Sequence(fn, xs, dim)
    tensors = sequence.flipped(sequence.tensors) if reverse else sequence.tensors
    if sequence.length < 2:
        return trees.unflatten(sequence.structure, [x.clone() for x in tensors])
    tensors = sequence.prefixes(tensors, sequence.length)
    return trees.unflatten(sequence.structure, sequence.flipped(tensors) if reverse else tensors)


def _index(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, part)


def _sliced(array: Any, axis: int, part: slice) -> Any:
    return array[_index(axis, part)]


class _Sequence:
    """The checked arguments of a scan. Its methods take and return lists like `tensors`."""

    def __init__(self, fn: Callable[[Any, Any], Any], xs: Any, dim: int) -> None:
        self._fn, self._dim = fn, dim
        self._arrays, self._outer = trees.flatten_to_arrays(xs, dim)
        if not self._arrays or not all(map(trees.is_array, self._arrays)):
            names = iter([type(leaf).__name__ for leaf in self._arrays])
            got = trees.describe(self._outer, names)
            problem = f"{_TITLE}: xs must hold at least one tensor, and only tensors, got {got}."
            raise RuntimeError(located(problem, "Close over what is not scanned."))
        advice = "Expand what all slices share to that length."
        self.length = common_length(_TITLE, self._arrays, dim, advice)
        self.tensors, self.structure = trees.flatten_to_tensors(xs)
        self._axes = [dim % x.ndim for x in self._arrays for _ in trees.flatten_to_tensors(x)[0]]

    def flipped(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.flip(axis) for x, axis in zip(tensors, self._axes)]

    def prefixes(self, tensors: list[Tensor], length: int) -> list[Tensor]:
        """Return the running combination of `length` slices."""
        if length <= _LONGEST_FIXED:
            length = guarded(unwrap(length))
        if length < 2:
            return tensors
        half, rest = length // 2, (length - 1) // 2
        # Combining neighbours halves the problem, and its answer is ours at the odd positions.
        left, right = (self._take(tensors, slice(i, 2 * half, 2)) for i in (0, 1))
        odd = self.prefixes(self._combine(left, right, half), half)
        # Each even position but 0 takes one step from the odd position before it.
        even = self._take(tensors, slice(2, length, 2))
        if length > 2:
            even = self._combine(self._take(odd, slice(0, rest)), even, rest)
        return [_interleaved(*parts, length) for parts in zip(tensors, odd, even, self._axes)]

    def _take(self, tensors: Sequence[Tensor], part: slice) -> list[Tensor]:
        return [_sliced(x, axis, part) for x, axis in zip(tensors, self._axes)]

    def _combine(self, left: list[Tensor], right: list[Tensor], length: int) -> list[Tensor]:
        """Call `fn` on two trees of `length` slices, and check that it returns one like them."""
        structure = self._structure_for(length)
        operands = [trees.unflatten(structure, side) for side in (left, right)]
        result = call_without_writes(_TITLE, self._fn, *operands)
        tensors, skeleton = take_tensors_like(result, structure, trees.flatten_to_tensors)
        wanted, types = list(map(Type.of, left)), list(map(Type.of, tensors))
        is_alike = skeleton.structure == structure and all(skeleton.is_tensor)
        if is_alike and all(map(_are_alike, left, tensors)):
            return tensors
        change = "shape or dtype" if is_alike else "structure"
        sides = {
            "arguments": format_tree(trees.Skeleton(left, structure), wanted),
            "result": format_tree(skeleton, types),
        }
        raise mismatch_error(
            f"{_TITLE}: fn's result differs from its arguments in {change}.", sides
        )

    def _structure_for(self, length: int) -> trees.Structure:
        """Return the structure of `length` slices. That of a TensorDict includes its shape."""
        arrays = [
            x if isinstance(x, Tensor) else _sliced(x, self._dim % x.ndim, slice(0, length))
            for x in self._arrays
        ]
        return trees.flatten_to_tensors(trees.unflatten(self._outer, arrays))[1]


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _interleaved(x: Tensor, odd: Tensor, even: Tensor, axis: int, length: int) -> Tensor:
    """Return the first slice of `x`, and then those of `odd` and `even` in turn."""
    # Stacking is faster, except along the last axis. It also needs the parity of the length.
    if axis == x.ndim - 1 or is_symbolic(unwrap(x.shape[axis])):
        x = x.clone()  # autograd cannot differentiate a complex `slice_scatter`
        x[_index(axis, slice(1, length, 2))] = odd
        if length > 2:
            x[_index(axis, slice(2, length, 2))] = even
        return x
    even, half = torch.cat([_sliced(x, axis, slice(0, 1)), even], axis), length // 2
    pairs = torch.stack([_sliced(even, axis, slice(0, half)), odd], axis + 1)
    pairs = pairs.flatten(axis, axis + 1)
    return torch.cat([pairs, _sliced(even, axis, slice(half, None))], axis) if length % 2 else pairs
