"""A kernel's per-example program: what planning hands to lowering, and the key of both caches.

A form holds no batch size, so one compiled kernel serves every batch.
"""

from enum import StrEnum
from typing import Any, NamedTuple


class ElementType(StrEnum):
    """The element types that kernels compute in. Each is also its own name in LLVM IR."""

    F32 = "float"
    F64 = "double"
    I32 = "i32"
    I64 = "i64"
    BOOL = "i1"


F32, F64, BOOL = ElementType.F32, ElementType.F64, ElementType.BOOL
I32, I64 = ElementType.I32, ElementType.I64
BYTES: dict[str, int] = {F32: 4, F64: 8, I32: 4, I64: 8, BOOL: 1}
FLOATS = (F32, F64)

# The length that stands for the batch size. An axis of this length lies along the SIMD lanes.
LANES = 0

# A tensor's axes, as positions in `Form.lengths`.
Axes = tuple[int, ...]


class ValueRef(NamedTuple):
    """A numbered value, with the names that one definition or one use gives to its axes."""

    value: int
    axes: Axes
    dtype: ElementType


class Instruction(NamedTuple):
    kind: str
    attributes: tuple[Any, ...]
    operands: tuple[ValueRef, ...]
    results: tuple[ValueRef, ...]


class KernelIR(NamedTuple):
    lengths: tuple[int, ...]
    tangents: tuple[int, ...]  # axes along which a Jacobian's seeds lie
    inputs: tuple[ValueRef, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[ValueRef, ...]
    summed: tuple[int, ...]  # the output values that are sums over the batch

    def has_lanes(self, ref: ValueRef) -> bool:
        return any(self.lengths[axis] == LANES for axis in ref.axes)

    def around_lanes(self, ref: ValueRef) -> tuple[int, int]:
        """How many elements the axes before the lanes span, and how many those after them."""
        before = after = 1
        for axis in ref.axes:
            if self.lengths[axis] == LANES:
                before, after = before * after, 1
            else:
                after *= self.lengths[axis]
        return before, after
