"""A `while` loop in each lane, for iterative algorithms that would be too long to unroll.

The loop's condition and body are straight-line expressions on a state of floats. They are the data
of a `ROUTINE`, whose one operand is the first state, and which `llvm/iteration.py` writes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.backends.native.scalarize.accesses import AffineAccess, load
from plait.backends.native.scalarize.buffers import BufferContents
from plait.backends.native.scalarize.expr import Expr, ExprBuilder, axes_in, reachable
from plait.backends.native.scalarize.opcodes import INPUT, LOAD, ROUTINE, SCALE, InputData
from plait.backends.native.scalarize.pieces import Piece

_LONGEST_SHORT_STEP = 260  # instructions


class IterationData(NamedTuple):
    """A loop that runs on each of `copies` states, which lie one after another in its buffer.

    `following` and `is_active` are expressions of a builder of their own, in which a `LOAD` reads
    the current state. The other fields are as in `iterate`.
    """

    following: tuple[Expr, ...]
    is_active: Expr
    limit: int
    steps: int
    copies: int

    @property
    def size(self) -> int:
        """The elements of the result. One more state follows the last, as working space."""
        return (self.copies + 1) * len(self.following)

    @property
    def step_instructions(self) -> int:
        return sum(x.op not in (LOAD, SCALE) for x in reachable(self.following))

    @property
    def instructions(self) -> int:
        """About how many instructions the loop takes. Most loops end long before their limit."""
        return self.copies * min(self.limit, 4) * self.steps * self.step_instructions


def is_short_loop(stage: object) -> bool:
    """Return whether a stage is a loop whose steps are too short to hide their own latency."""
    data = stage.data if isinstance(stage, Expr) else None
    return isinstance(data, IterationData) and data.step_instructions <= _LONGEST_SHORT_STEP


def iterate(
    state: Sequence[Expr],
    step: Callable[[list[Expr]], Sequence[Expr]],
    is_active: Callable[[list[Expr]], Expr] | None = None,
    limit: int = 1,
    steps: int = 1,
) -> list[Expr]:
    """Return the state that this loop leaves, whatever the other lanes do:

        for _ in range(limit):
            if is_active and not is_active(state):
                break
            for _ in range(steps):
                state = step(state)

    The state's entries have one float type. They may be uniform, and may have looped axes. The two
    functions may use no expression but those that they are given, so what does not change must be
    in the state too, and is returned as it is. Their instructions run in the order in which they
    are made.
    """
    builder, dtype, count = state[0].builder, state[0].dtype, len(state)
    # With one builder for all of a kernel's loops, equal loops have equal data, and are shared.
    inner: ExprBuilder = builder.memoized(iterate, lambda: ExprBuilder(()))
    memory = inner.intern(INPUT, (), dtype, InputData(0, count))
    current = [load(memory, AffineAccess(i)) for i in range(count)]
    test = is_active(current) if is_active else current[0].like(0) < 1
    following = tuple(step(list(current)))
    assert len(following) == count and all(x.builder is inner for x in (test, *following))

    strides: list[tuple[int, int]] = []
    stride = count
    for axis in reversed(list(axes_in(functools.reduce(operator.or_, [x.axes for x in state])))):
        strides.insert(0, (axis, stride))
        stride *= builder.lengths[axis]
    accesses = [AffineAccess(i, tuple(strides)) for i in range(count)]
    first = BufferContents(builder, dtype, stride, map(Piece, state, accesses)).buffer()
    data = IterationData(following, test, limit, steps, stride // count)
    last = builder.intern(ROUTINE, (first,), dtype, data, 0)
    return [
        x if old is new else load(last, access)
        for x, old, new, access in zip(state, current, following, accesses)
    ]
