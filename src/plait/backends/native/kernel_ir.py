"""`KernelIR`: the tensor program that a kernel runs for each example.

Partitioning makes it and scalarization reads it. It holds no batch size, so two batches that are
partitioned alike share a compiled kernel. It is the key of the kernel cache in memory, and its
`repr` is part of the key on disk, so that must be the same in every process.
"""

from enum import StrEnum
from typing import Any, NamedTuple

import torch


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
ELEMENT_TYPES = {
    torch.float32: F32,
    torch.float64: F64,
    torch.int32: I32,
    torch.int64: I64,
    torch.bool: BOOL,
}

# The length that stands for the batch size. An axis of this length lies along the SIMD lanes.
LANES = 0

# A blocked value is in lane order up to the last multiple of this many examples, and then in rows.
# The width of any kernel's block divides it.
BLOCKED_MULTIPLE = 64

# A tensor's axes, as positions in `KernelIR.lengths`.
Axes = tuple[int, ...]


class ValueRef(NamedTuple):
    """One definition or use of a value: its number, a label for each dimension, and its type.

    Within an instruction, dimensions with the same label correspond, as in an einsum. Two
    references to a value may label it differently.
    """

    value: int
    axes: Axes
    dtype: ElementType


class Instruction(NamedTuple):
    """One tensor operation. `kind` is the primitive's class, which selects its scalarization rule.

    It holds `attributes` in place of the op, since an op's fields may include the batch size.
    """

    kind: type
    attributes: tuple[Any, ...]
    operands: tuple[ValueRef, ...]
    results: tuple[ValueRef, ...]


class KernelIR(NamedTuple):
    """A kernel's instructions in order, with its inputs, its outputs and its axes."""

    lengths: tuple[int, ...]  # of each axis
    tangents: tuple[int, ...]  # the axes that index a Jacobian's basis vectors
    inputs: tuple[ValueRef, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[ValueRef, ...]
    summed: tuple[int, ...]  # the output values that are sums over the batch
    # The outputs that the examples scatter to, by position. With each are the positions of the
    # inputs that hold its symbolic lengths.
    scattered: tuple[tuple[int, tuple[int, ...]], ...] = ()
    blocked: tuple[int, ...] = ()  # the input and output values that are laid out in blocks
    by_value: tuple[int, ...] = ()  # the positions of the inputs that are scalars on the host

    def has_lanes(self, ref: ValueRef) -> bool:
        """Return whether the value has a batch dimension."""
        return any(self.lengths[axis] == LANES for axis in ref.axes)

    def around_lanes(self, ref: ValueRef) -> tuple[int, int]:
        """Return `(before, after)` such that the tensor has the shape `[before, batch, after]`.

        For a tensor with no batch dimension, that is 1 and its size.
        """
        before = after = 1
        for axis in ref.axes:
            if self.lengths[axis] == LANES:
                before, after = before * after, 1
            else:
                after *= self.lengths[axis]
        return before, after


class RowScatter(NamedTuple):
    """In place of a `KernelIR`: add each row of a matrix to a table of zeros, at an index.

    Its inputs are the matrix, the indices and the table's number of rows. Its batch is the indices.
    """

    dtype: ElementType
    columns: int
