"""Lowering a whole form, and choosing which of its axes are loops."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait.backends.native.form import BOOL, Form, Slot
from plait.backends.native.lowering import linalg  # noqa: F401  (adds its rules)
from plait.backends.native.lowering.buffers import load
from plait.backends.native.lowering.cells import Cells, Space
from plait.backends.native.lowering.expr import Algebra, Expr, TooLarge
from plait.backends.native.lowering.outputs import exports
from plait.backends.native.lowering.rules import RULES
from plait.backends.native.lowering.elementary import OPERATIONS

# Unrolling exposes zeros and repeats, but compile time grows with the number of expressions.
_LONGEST_UNROLLED = 12
_LONGEST_UNROLLED_TANGENT = 64
_MOST_EXPRESSIONS = 70_000
_MOST_CELLS = 1_500_000  # zeros included


class Input(NamedTuple):
    number: int
    size: int


def lower(form: Form) -> list[Expr]:
    """The expressions that write the outputs. Raises `TooLarge` if even loops do not tame it."""
    for looped in _loop_choices(form):
        try:
            return _lower(form, Space(Algebra(form.lengths, _MOST_EXPRESSIONS), looped))
        except TooLarge:
            continue
    raise TooLarge


def _lower(form: Form, space: Space) -> list[Expr]:
    algebra = space.algebra
    values: dict[int, Cells] = {}

    def fetch(slot: Slot) -> Cells:
        return space.reshaped(values[slot.value], slot.axes)

    for number, slot in enumerate(form.inputs):
        data = Input(number, space.size(slot.axes))
        buffer = algebra.new("input", (), data, slot.dtype, 0, form.has_lanes(slot))
        values[slot.value] = space.read(functools.partial(load, buffer), slot.axes, slot.dtype)
    for step in form.steps:
        results = RULES[step.kind](space, step, *map(fetch, step.operands))
        results = results if type(results) is tuple else (results,)
        for slot, x in zip(step.results, results):
            x = Cells(x, slot.axes, slot.dtype) if isinstance(x, np.ndarray) else x
            values[slot.value] = space.reshaped(x, slot.axes)

    algebra.limit = math.inf
    roots = []
    for number, slot in enumerate(form.outputs):
        is_summed = slot.value in form.summed
        varying = is_summed or form.has_lanes(slot)
        direct = is_summed or form.around_lanes(slot)[0] == 1
        roots += exports(space.contents(fetch(slot)), number, varying, is_summed, direct)
    for fault in dict.fromkeys(space.faults):
        if not fault.is_constant or fault.data:
            roots.append(algebra.make("fault", (fault,), BOOL))
    return roots


def _loop_choices(form: Form) -> Iterator[int]:
    """Sets of looped axes to try, each with well under half the cells of the one before."""
    spans = _spans(form)

    def cells(looped: int) -> int:
        return sum(
            count * math.prod(form.lengths[axis] for axis in span if not looped >> axis & 1)
            for span, count in spans.items()
        )

    looped = sum(1 << axis for axis in _long_axes(form))
    bound = _MOST_CELLS if form.tangents else _MOST_EXPRESSIONS
    while True:
        rest = [a for a, n in enumerate(form.lengths) if n > 1 and not looped >> a & 1]
        if cells(looped) <= bound or not rest:
            yield looped
            bound = cells(looped) // 3
        # Tangent axes go last, since their zeros are lost in a loop.
        gains = {
            a: (cells(looped) - cells(looped | 1 << a)) / (1 + (a in form.tangents)) for a in rest
        }
        if not any(gains.values()):
            return
        looped |= 1 << max(gains, key=gains.__getitem__)


def _spans(form: Form) -> dict[frozenset[int], int]:
    """For each set of axes, about how many expressions the steps make for one position."""
    spans: dict[frozenset[int], int] = {}
    for step in form.steps:
        slots = step.operands + step.results if step.kind == "contract" else None
        for slots in [slots] if slots else [(x,) for x in step.results or step.operands]:
            span = frozenset(a for slot in slots for a in slot.axes if form.lengths[a] > 1)
            name = step.attributes[0] if step.kind == "pointwise" else step.kind
            spans[span] = spans.get(span, 0) + OPERATIONS.get(name, 1)
    return spans


def _long_axes(form: Form) -> set[int]:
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
