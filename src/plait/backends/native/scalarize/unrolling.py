"""x"""

import math
from collections.abc import Iterator

from plait.backends.native.kernel_ir import LANES, Axes, KernelIR
from plait.backends.native.scalarize.elementary import INSTRUCTION_COUNTS
from plait.backends.native.scalarize.expr import axes_in

_LONGEST_UNROLLED = 12
_LONGEST_UNROLLED_TANGENT = 64
_MOST_EXPRESSIONS = 60_000
_MOST_DENSE_ENTRIES = 14_000
_MOST_SPARSE_ENTRIES = 600_000  # most of which are zeros


def loop_choices(kernel_ir: KernelIR) -> Iterator[tuple[int, int]]:
    """Ever larger sets of looped axes to try, each with the most expressions that it may make."""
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
    is_sparse = any(
        instruction.kind in ("basis", "embed") for instruction in kernel_ir.instructions
    )
    has_lanes = LANES in kernel_ir.lengths
    bound = _MOST_SPARSE_ENTRIES if is_sparse and has_lanes else _MOST_DENSE_ENTRIES
    # What a kernel saves grows with its steps, and is far less with no batch to spread them over.
    most = min(_MOST_EXPRESSIONS, (15 + len(kernel_ir.instructions)) * (500 if has_lanes else 100))
    while True:
        count = estimate(looped)
        gains = {group: count - estimate(looped | group) for group in groups if not group & looped}
        if max(gains.values(), default=0) < count / 8:
            yield looped, most
            return
        if count <= bound:
            # A long program is worth its compile time only if most of its cells folded away.
            yield looped, min(most, max(_MOST_DENSE_ENTRIES * 2, count // 3))
            bound = count // 3
        # Tangent axes go last, since their zeros are lost in a loop.
        looped |= max(gains, key=lambda group: gains[group] / (2 if group & tangents else 1))


def _tied_axes(kernel_ir: KernelIR) -> list[int]:
    """Sets of axes that name one dimension of a value. To loop only some would take copies."""
    groups = [1 << axis for axis in range(len(kernel_ir.lengths))]
    first: dict[int, Axes] = {}
    for ref in (
        ref
        for instruction in kernel_ir.instructions
        for ref in instruction.operands + instruction.results
    ):
        for a, b in zip(first.setdefault(ref.value, ref.axes), ref.axes):
            if groups[a] != groups[b]:
                joint = groups[a] | groups[b]
                for axis in axes_in(joint):
                    groups[axis] = joint
    return list(dict.fromkeys(group for group, n in zip(groups, kernel_ir.lengths) if n > 1))


def _spans(kernel_ir: KernelIR) -> dict[frozenset[int], int]:
    """For each set of axes, about how many expressions the steps make for one position."""
    spans: dict[frozenset[int], int] = {}
    for instruction in kernel_ir.instructions:
        visits = [(ref,) for ref in instruction.results or instruction.operands]
        for slots in (
            [instruction.operands + instruction.results]
            if instruction.kind == "contract"
            else visits
        ):
            span = frozenset(a for ref in slots for a in ref.axes if kernel_ir.lengths[a] > 1)
            name = (
                instruction.attributes[0] if instruction.kind == "pointwise" else instruction.kind
            )
            spans[span] = spans.get(span, 0) + (name != "broadcast") * INSTRUCTION_COUNTS.get(
                name, 1
            )
    return spans


def _long_axes(kernel_ir: KernelIR) -> set[int]:
    long = {
        axis
        for axis, length in enumerate(kernel_ir.lengths)
        if length > (_LONGEST_UNROLLED_TANGENT if axis in kernel_ir.tangents else _LONGEST_UNROLLED)
    }
    # An axis that only lays short ones end to end is short too.
    for instruction in kernel_ir.instructions:
        if instruction.kind in ("reshape", "concat"):
            sides = [
                {a for x in side for a in x.axes}
                for side in (instruction.operands, instruction.results)
            ]
            for own, other in (sides, sides[::-1]):
                if not (other - own) & long:
                    long -= {
                        a for a in own - other if kernel_ir.lengths[a] <= _LONGEST_UNROLLED_TANGENT
                    }
    return long
