"""Choosing which axes of a kernel are unrolled, and which are loops.

Unrolling exposes structural zeros and common subexpressions, but compile time grows with the number
of expressions. So long axes are loops from the start, and more become loops while the kernel is too
large. Sizes are estimated in *entries*: expressions counted as if none were folded or shared.
"""

import math
from collections.abc import Iterator

from plait.backends.native.kernel_ir import LANES, Axes, KernelIR
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.backends.native.scalarize.expr import axes_in
from plait.ops.constants import Basis
from plait.ops.contraction import Contract
from plait.ops.layout import Broadcast, Embed, Reshape
from plait.ops.opaque import ElementwiseAten
from plait.ops.pointwise import Pointwise
from plait.ops.slicing import Concat

_LONGEST_UNROLLED = 12
_LONGEST_UNROLLED_TANGENT = 64
_SHORTEST_LOOPED_HEAD = 6
_SHORTEST_LOOPED_LAYER = 8
_MOST_EXPRESSIONS = 60_000
_MOST_DENSE_ENTRIES = 14_000
_MOST_SPARSE_ENTRIES = 600_000  # most of which are zeros


def loop_choices(kernel_ir: KernelIR) -> Iterator[tuple[int, int]]:
    """Yield ever larger bit sets of looped axes to try, each with a limit on expressions."""
    spans, groups = _spans(kernel_ir), _tied_axes(kernel_ir)

    def estimate(looped: int) -> int:
        return sum(
            count * math.prod(kernel_ir.lengths[axis] for axis in span if not looped >> axis & 1)
            for span, count in spans.items()
        )

    long, tangents = (
        sum(1 << axis for axis in axes) for axes in (_long_axes(kernel_ir), kernel_ir.tangents)
    )
    looped = sum(group for group in groups if not group & ~long)
    is_sparse = any(each.kind in (Basis, Embed) for each in kernel_ir.instructions)
    has_lanes = LANES in kernel_ir.lengths
    bound = _MOST_SPARSE_ENTRIES if is_sparse and has_lanes else _MOST_DENSE_ENTRIES
    # A kernel is worth more compile time the more instructions it fuses, and less with no batch.
    most = min(_MOST_EXPRESSIONS, (15 + len(kernel_ir.instructions)) * (500 if has_lanes else 100))
    while True:
        count = estimate(looped)
        gains = {group: count - estimate(looped | group) for group in groups if not group & looped}
        if max(gains.values(), default=0) < count / 8:
            yield looped, most
            return
        if count <= bound:
            # A long program is worth its compile time only if most of its entries fold away.
            yield looped, min(most, max(_MOST_DENSE_ENTRIES * 2, count // 3))
            bound = count // 3
        # Tangent axes go last, since their zeros are lost in a loop.
        looped |= max(gains, key=lambda group: gains[group] / (2 if group & tangents else 1))


def _tied_axes(kernel_ir: KernelIR) -> list[int]:
    """Return bit sets of the axes that label the same dimension of some value.

    Each set is looped or unrolled as a whole, since otherwise that value would have to be copied.
    """
    groups = [1 << axis for axis in range(len(kernel_ir.lengths))]
    first: dict[int, Axes] = {}
    refs = (ref for each in kernel_ir.instructions for ref in each.operands + each.results)
    for ref in refs:
        for a, b in zip(first.setdefault(ref.value, ref.axes), ref.axes):
            if groups[a] != groups[b]:
                joint = groups[a] | groups[b]
                for axis in axes_in(joint):
                    groups[axis] = joint
    return list(dict.fromkeys(group for group, n in zip(groups, kernel_ir.lengths) if n > 1))


def _spans(kernel_ir: KernelIR) -> dict[frozenset[int], int]:
    """Return, for each set of axes, about how many expressions are made per position of them."""
    spans: dict[frozenset[int], int] = {}
    for kind, attributes, operands, results in kernel_ir.instructions:
        visits = [(ref,) for ref in results or operands]
        count = 0 if kind is Broadcast else 1
        if kind in (Pointwise, ElementwiseAten):
            count = INSTRUCTION_COUNTS.get(attributes[0], 1)
        for refs in [operands + results] if kind is Contract else visits:
            span = frozenset(a for ref in refs for a in ref.axes if kernel_ir.lengths[a] > 1)
            spans[span] = spans.get(span, 0) + count
    return spans


def _long_axes(kernel_ir: KernelIR) -> set[int]:
    """Return the axes that are too long to unroll."""
    long = {
        axis
        for axis, length in enumerate(kernel_ir.lengths)
        if length > (_LONGEST_UNROLLED_TANGENT if axis in kernel_ir.tangents else _LONGEST_UNROLLED)
    }
    # An axis that only flattens or concatenates short axes counts as short too.
    moderate = {a for a, n in enumerate(kernel_ir.lengths) if n <= _LONGEST_UNROLLED_TANGENT}
    # That does not hold for the columns of a matmul, which leaves no zeros and loops over them.
    columns, depths = _weight_axes(kernel_ir, long)
    heads = _head_axes(kernel_ir, columns, depths)
    moderate -= columns | heads
    for kind, _, operands, results in kernel_ir.instructions:
        if kind in (Reshape, Concat):
            sides = [{a for x in side for a in x.axes} for side in (operands, results)]
            for own, other in (sides, sides[::-1]):
                if not (other - own) & long:
                    long -= (own - other) & moderate
    return long | heads | _narrow_layer_axes(kernel_ir, long)


def _weight_axes(kernel_ir: KernelIR, long: set[int]) -> tuple[set[int], set[int]]:
    """Return the `long` axes of uniform matrices with a long sum: the columns, and the summed."""
    columns: set[int] = set()
    depths: set[int] = set()
    for kind, _, operands, results in kernel_ir.instructions:
        for x in operands if kind is Contract else ():
            own = long.intersection(x.axes).difference(kernel_ir.tangents)
            if not kernel_ir.has_lanes(x) and (summed := own.difference(results[0].axes)):
                columns |= own - summed
                depths |= summed
    return columns, depths


def _narrow_layer_axes(kernel_ir: KernelIR, long: set[int]) -> set[int]:
    """Return the short axes of weight gradients whose other axis is `long`.

    Only with both axes looped is such a gradient an outer product. Unrolled, each of its elements
    is a sum in every lane. A kernel with a Jacobian's basis gains more from the zeros.
    """
    if any(each.kind is Basis for each in kernel_ir.instructions):
        return set()
    found: set[int] = set()
    for kind, _, operands, results in kernel_ir.instructions:
        if kind is Contract and any(map(kernel_ir.has_lanes, operands)):
            axes = set(results[0].axes)
            if len(axes) == 2 and axes & long and not kernel_ir.has_lanes(results[0]):
                found |= {a for a in axes if kernel_ir.lengths[a] >= _SHORTEST_LOOPED_LAYER}
    return found


def _head_axes(kernel_ir: KernelIR, columns: set[int], depths: set[int]) -> set[int]:
    """Return the axes of rows that are split into short heads between two matmuls.

    They are the axes along a row, across the heads and along a head. Unrolled, they would expose no
    zeros, and would turn the products of attention into straight-line code.
    """
    splits, merges = [], []
    for kind, _, operands, results in kernel_ir.instructions:
        if kind is Reshape and operands[0].axes and results[0].axes:
            old, new = operands[0].axes[-1], results[0].axes[-1]
            lengths = kernel_ir.lengths[old], kernel_ir.lengths[new]
            is_head = _SHORTEST_LOOPED_HEAD <= lengths[1] <= min(_LONGEST_UNROLLED, lengths[0] // 2)
            if old in columns and is_head:
                splits.append((lengths, {old, *results[0].axes[-2:]}))
            elif new in depths and lengths[0] < lengths[1]:
                merges.append((lengths[::-1], {new, *operands[0].axes[-2:]}))
    both = {lengths for lengths, _ in splits} & {lengths for lengths, _ in merges}
    found = {axis for lengths, axes in splits + merges if lengths in both for axis in axes}
    return {axis for axis in found if kernel_ir.lengths[axis] > 1}
