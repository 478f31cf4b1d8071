"""Lowering a whole form, and choosing which of its axes are loops."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from plait.backends.native.kernel_ir import BOOL, LANES, Axes, Instruction, KernelIR, Slot
from plait.backends.native.scalarize import linalg  # noqa: F401
from plait.backends.native.scalarize.buffers import load
from plait.backends.native.scalarize.elementary import OPERATIONS
from plait.backends.native.scalarize.expr import Algebra, Expr, TooLarge, members
from plait.backends.native.scalarize.opcodes import BAIL_OUT, INPUT, InputData
from plait.backends.native.scalarize.outputs import exports
from plait.backends.native.scalarize.rules import RULES
from plait.backends.native.scalarize.tensors import Cells, Space

# Unrolling exposes zeros and repeats, but compile time grows with the number of expressions.
_LONGEST_UNROLLED = 12
_LONGEST_UNROLLED_TANGENT = 64
_MOST_EXPRESSIONS = 60_000
_MOST_DENSE_CELLS = 14_000
_MOST_SPARSE_CELLS = 600_000  # most of which are zeros


def lower(form: KernelIR) -> list[Expr]:
    """The expressions that write the outputs. Raises `TooLarge` if even loops do not tame it."""
    for looped, limit in _loop_choices(form):
        try:
            return _lower(form, Space(Algebra(form.lengths, limit), looped))
        except TooLarge:
            continue
    raise TooLarge


def _lower(form: KernelIR, space: Space) -> list[Expr]:
    algebra = space.algebra
    values: dict[int, Cells] = {}

    def fetch(slot: Slot) -> Cells:
        return space.reshaped(values[slot.value], slot.axes)

    for number, slot in enumerate(form.inputs):
        data = InputData(number, space.size(slot.axes))
        buffer = algebra.new(INPUT, (), data, slot.dtype, 0, form.has_lanes(slot))
        values[slot.value] = space.read(functools.partial(load, buffer), slot.axes, slot.dtype)
    for step in _with_shared_divisors(form.steps):
        results = RULES[step.kind](space, step, *map(fetch, step.operands))
        results = results if type(results) is tuple else (results,)
        for slot, x in zip(step.results, results):
            x = Cells(x, slot.axes, slot.dtype) if isinstance(x, np.ndarray) else x
            values[slot.value] = space.reshaped(x, slot.axes)

    algebra.limit = math.inf
    roots: list[Expr] = []
    for number, slot in enumerate(form.outputs):
        is_summed = slot.value in form.summed
        varying = is_summed or form.has_lanes(slot)
        direct = is_summed or form.around_lanes(slot)[0] == 1
        roots += exports(space.contents(fetch(slot)), number, varying, is_summed, direct)
    for fault in dict.fromkeys(algebra.faults):
        if not fault.is_constant or fault.data:
            roots.append(algebra.make(BAIL_OUT, (fault,), BOOL))
    return roots


def _with_shared_divisors(steps: Sequence[Instruction]) -> Iterator[Instruction]:
    """A Jacobian's rows may share a reciprocal. Other quotients stay exact, for `floor`'s sake."""
    rows: set[int] = set()
    for step in steps:
        are_rows = [slot.value in rows for slot in step.operands]
        if step.kind == "basis" or any(are_rows):
            rows.update(slot.value for slot in step.results)
        is_shared = are_rows == [True, False] and step.attributes == ("div",)
        yield step._replace(kind="shared_division") if is_shared else step


def _loop_choices(form: KernelIR) -> Iterator[tuple[int, int]]:
    """Ever larger sets of looped axes to try, each with the most expressions that it may make."""
    spans, groups = _spans(form), _tied_axes(form)

    def cells(looped: int) -> int:
        return sum(
            count * math.prod(form.lengths[axis] for axis in span if not looped >> axis & 1)
            for span, count in spans.items()
        )

    long, tangents = (sum(1 << axis for axis in axes) for axes in (_long_axes(form), form.tangents))
    looped = sum(group for group in groups if not group & ~long)
    is_sparse = any(step.kind in ("basis", "embed") for step in form.steps)
    has_lanes = LANES in form.lengths
    bound = _MOST_SPARSE_CELLS if is_sparse and has_lanes else _MOST_DENSE_CELLS
    # What a kernel saves grows with its steps, and is far less with no batch to spread them over.
    most = min(_MOST_EXPRESSIONS, (15 + len(form.steps)) * (500 if has_lanes else 100))
    while True:
        count = cells(looped)
        gains = {group: count - cells(looped | group) for group in groups if not group & looped}
        if max(gains.values(), default=0) < count / 8:
            yield looped, most
            return
        if count <= bound:
            # A long program is worth its compile time only if most of its cells folded away.
            yield looped, min(most, max(_MOST_DENSE_CELLS * 2, count // 3))
            bound = count // 3
        # Tangent axes go last, since their zeros are lost in a loop.
        looped |= max(gains, key=lambda group: gains[group] / (2 if group & tangents else 1))


def _tied_axes(form: KernelIR) -> list[int]:
    """Sets of axes that name one dimension of a value. To loop only some would take copies."""
    groups = [1 << axis for axis in range(len(form.lengths))]
    first: dict[int, Axes] = {}
    for slot in (slot for step in form.steps for slot in step.operands + step.results):
        for a, b in zip(first.setdefault(slot.value, slot.axes), slot.axes):
            if groups[a] != groups[b]:
                joint = groups[a] | groups[b]
                for axis in members(joint):
                    groups[axis] = joint
    return list(dict.fromkeys(group for group, n in zip(groups, form.lengths) if n > 1))


def _spans(form: KernelIR) -> dict[frozenset[int], int]:
    """For each set of axes, about how many expressions the steps make for one position."""
    spans: dict[frozenset[int], int] = {}
    for step in form.steps:
        visits = [(slot,) for slot in step.results or step.operands]
        for slots in [step.operands + step.results] if step.kind == "contract" else visits:
            span = frozenset(a for slot in slots for a in slot.axes if form.lengths[a] > 1)
            name = step.attributes[0] if step.kind == "pointwise" else step.kind
            spans[span] = spans.get(span, 0) + (name != "broadcast") * OPERATIONS.get(name, 1)
    return spans


def _long_axes(form: KernelIR) -> set[int]:
    long = {
        axis
        for axis, length in enumerate(form.lengths)
        if length > (_LONGEST_UNROLLED_TANGENT if axis in form.tangents else _LONGEST_UNROLLED)
    }
    # An axis that only lays short ones end to end is short too.
    for step in form.steps:
        if step.kind in ("reshape", "concat"):
            sides = [{a for x in side for a in x.axes} for side in (step.operands, step.results)]
            for own, other in (sides, sides[::-1]):
                if not (other - own) & long:
                    long -= {a for a in own - other if form.lengths[a] <= _LONGEST_UNROLLED_TANGENT}
    return long
