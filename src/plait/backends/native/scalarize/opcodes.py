"""The operations of scalar expressions: their arguments, their `data` and their meaning.

An expression is a value (one number at each position of its axes), a buffer (memory that loads
read), or an effect. A value can also be loaded from, as a buffer laid out over its own axes.
`checker.py` enforces what is written here.
"""

from enum import Enum, auto
from typing import Any, NamedTuple


class Opcode(Enum):
    """What an `Expr` does. Each comment reads `(args; data) meaning`.

    Unless it says otherwise, the arguments and the result have one element type.
    """

    __hash__ = object.__hash__  # `Enum.__hash__` is Python code, and every expression is hashed

    # Values with no arguments.
    CONST = auto()  # (; number) a constant
    STRUCTURAL_CONST = auto()  # (; number) a constant made by AD or padding. Its 0 absorbs NaN.
    LOOP_INDEX = auto()  # (; axis) the position along a looped axis, as int64
    BATCH_INDEX = auto()  # () the example's position in the batch, as int64

    # Arithmetic on integers and floats.
    ADD = auto()  # (a, b[; UNFUSED]) a + b. Unless UNFUSED, it may fuse with a product.
    MUL = auto()  # (a, b) a * b
    ABS = auto()  # (a) |a|
    QUOTIENT = auto()  # (a, b) a / b of integers, rounded towards zero. b must not be 0 or -1.

    # Arithmetic on floats.
    SCALE = auto()  # (a; factor) factor * a, where the factor is a signed power of two
    DIV = auto()  # (a, b) a / b
    FMA = auto()  # (a, b, c) a * b + c, rounded once if the target has the instruction
    SQRT = auto()  # (a) the square root
    POW = auto()  # (a, b) a ** b, by a call of libm for each lane
    FLOOR = auto()  # (a) a rounded down
    CEIL = auto()  # (a) a rounded up
    TRUNC = auto()  # (a) a rounded towards zero
    ROUNDEVEN = auto()  # (a) a rounded to the nearest integer, with ties to even
    COPYSIGN = auto()  # (a, b) |a| with the sign of b
    LIBM_IF_LARGE = auto()  # (a, size, *xs; LibmData) function(*xs) if |size| > limit, else a

    # Comparisons, which give a bool. Only NE is true of a NaN.
    EQ = auto()  # (a, b) a == b
    NE = auto()  # (a, b) a != b
    LT = auto()  # (a, b) a < b
    LE = auto()  # (a, b) a <= b

    # Operations on the bits of integers. The first three also take bools.
    AND = auto()  # (a, b) a & b
    OR = auto()  # (a, b) a | b
    XOR = auto()  # (a, b) a ^ b
    SHL = auto()  # (a, b) a << b
    LSHR = auto()  # (a, b) a >> b, filled with zeros

    # Selection and conversion.
    SELECT = auto()  # (test, a, b) a if the bool `test` is true, else b
    CAST = auto()  # (a) a converted to another element type, which is not bool
    BITCAST = auto()  # (a) the bits of a float as an integer of its size, or the reverse
    COPY = auto()  # (a) a as a varying value that a loop nest computes, and so can put in scratch

    # Reductions. The result lacks the axes in `data`, a bit set.
    REDUCE_SUM = auto()  # (a; axes) the sum of a
    REDUCE_MAX = auto()  # (a; axes) the maximum of a, or NaN if there is one
    REDUCE_MIN = auto()  # (a; axes) the minimum of a, or NaN if there is one

    # Buffers.
    INPUT = auto()  # (; InputData) an input of the kernel
    ALLOCATION = auto()  # (*stores; AllocationData) memory that its STOREs or ACCUMULATEs fill
    ROUTINE = auto()  # (*buffers; RoutineData or IterationData) the result of a looped algorithm
    GATHER = auto()  # (table, offsets; GatherData) the rows of a buffer at int64 offsets
    SCATTER = auto()  # (rows, offsets; TableData) zeros, with the rows added at int64 offsets
    LOOP_BUFFER = auto()  # ([loop]; LoopBufferData) a carry in a step, or any result after the loop

    # A scan or a while loop. Its arguments are all that its body reads from outside.
    LOOP = auto()  # (*values and buffers; LoopData) run the body for each step

    # Reads and writes. The optional offset is an int64 value that is added to the address.
    LOAD = auto()  # (buffer[, offset]; AffineAccess) an element of the buffer
    STORE = auto()  # (a[, offset]; AffineAccess) write a to its allocation. With an offset, add it.
    ACCUMULATE = auto()  # (a; AffineAccess) add a to its allocation, to sum it over the batch

    # The roots of a kernel.
    OUTPUT = auto()  # (allocation; OutputData) copy the allocation to a range of an output
    OUTER_OUTPUT = auto()  # (u, v, u, v, ...; OuterOutputData) write the sum of u ⊗ v to an output
    SCATTER_OUTPUT = auto()  # (rows, offsets; ScatterData) add rows to an output at int64 offsets
    BAIL_OUT = auto()  # (test; instruction) fail if the bool is true anywhere


# Code uses these aliases, since `Opcode.ADD` is several times slower to look up in Python 3.11.
CONST, STRUCTURAL_CONST = Opcode.CONST, Opcode.STRUCTURAL_CONST
LOOP_INDEX, BATCH_INDEX = Opcode.LOOP_INDEX, Opcode.BATCH_INDEX
ADD, MUL, ABS, QUOTIENT = Opcode.ADD, Opcode.MUL, Opcode.ABS, Opcode.QUOTIENT
SCALE, DIV, FMA, SQRT, POW = Opcode.SCALE, Opcode.DIV, Opcode.FMA, Opcode.SQRT, Opcode.POW
FLOOR, CEIL, TRUNC, ROUNDEVEN = Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC, Opcode.ROUNDEVEN
COPYSIGN, LIBM_IF_LARGE = Opcode.COPYSIGN, Opcode.LIBM_IF_LARGE
EQ, NE, LT, LE = Opcode.EQ, Opcode.NE, Opcode.LT, Opcode.LE
AND, OR, XOR, SHL, LSHR = Opcode.AND, Opcode.OR, Opcode.XOR, Opcode.SHL, Opcode.LSHR
SELECT, CAST, BITCAST, COPY = Opcode.SELECT, Opcode.CAST, Opcode.BITCAST, Opcode.COPY
REDUCE_SUM, REDUCE_MAX, REDUCE_MIN = Opcode.REDUCE_SUM, Opcode.REDUCE_MAX, Opcode.REDUCE_MIN
INPUT, ALLOCATION, ROUTINE = Opcode.INPUT, Opcode.ALLOCATION, Opcode.ROUTINE
LOOP, LOOP_BUFFER = Opcode.LOOP, Opcode.LOOP_BUFFER
LOAD, STORE, ACCUMULATE = Opcode.LOAD, Opcode.STORE, Opcode.ACCUMULATE
OUTPUT, OUTER_OUTPUT, BAIL_OUT = Opcode.OUTPUT, Opcode.OUTER_OUTPUT, Opcode.BAIL_OUT
GATHER, SCATTER, SCATTER_OUTPUT = Opcode.GATHER, Opcode.SCATTER, Opcode.SCATTER_OUTPUT

CONSTANTS = frozenset({CONST, STRUCTURAL_CONST})
UNFUSED = "unfused"  # the `data` of an ADD that must not become an FMA
COMPARISONS = frozenset({EQ, NE, LT, LE})
REDUCTIONS = frozenset({REDUCE_SUM, REDUCE_MAX, REDUCE_MIN})
BUFFERS = frozenset({INPUT, ALLOCATION, ROUTINE, GATHER, SCATTER, LOOP_BUFFER})
STORES = frozenset({STORE, ACCUMULATE})
WRITES = STORES | {BAIL_OUT}  # the effects that run inside a loop nest
# Each of these is a stage, with loops of its own.
STANDALONE = frozenset({ROUTINE, GATHER, SCATTER, LOOP, OUTPUT, OUTER_OUTPUT, SCATTER_OUTPUT})


class LibmFunction(Enum):
    """A function of the C library that kernels may call."""

    SIN = auto()
    COS = auto()
    POW = auto()
    FMOD = auto()


class LibmData(NamedTuple):
    """The function to call where inline range reduction is inexact, which is beyond `limit`."""

    function: LibmFunction
    limit: float


class InputData(NamedTuple):
    """An input's position among the kernel's inputs, and its elements for one example."""

    number: int
    size: int


class AllocationData(NamedTuple):
    """An allocation's elements for one example, and whether it is zeroed before its stores run."""

    size: int
    is_zeroed: bool


class GatherData(NamedTuple):
    """The elements that one example gathers: `columns` adjacent ones from each offset."""

    size: int
    columns: int


class TableData(NamedTuple):
    """One example's table of `size` elements, to which `picked` are added: `columns` at a time."""

    size: int
    picked: int
    columns: int


class ScatterData(NamedTuple):
    """The `size` elements that one example adds to output `number`: `columns` at each offset."""

    number: int
    size: int
    columns: int


class Routine(Enum):
    """A matrix algorithm that is written as loops. Its buffers hold matrices in row-major order."""

    LU = auto()  # (a) both triangular factors, each column's pivot row, and the permutation's sign
    PERMUTE = auto()  # (lu, b) b with the row exchanges that LU made
    CHOLESKY = auto()  # (a) the factor, in the lower triangle


class RoutineData(NamedTuple):
    """A routine, the size of its result, and the shape of its last operand."""

    routine: Routine
    size: int
    rows: int
    columns: int = 0  # or 0 for a square matrix

    @property
    def instructions(self) -> int:
        """About how many vector instructions the routine takes."""
        return self.size * self.rows


class LoopData(NamedTuple):
    """A loop's steps, and the allocations that they write. `loops.py` explains them."""

    length: int | None  # or None, to run while the first carry is true in any lane
    reverse: bool
    body: tuple[Any, ...]  # the expressions of a step, with arguments before their users
    carries: tuple[Any, ...]  # allocations among the loop's arguments, which it overwrites
    updates: dict[Any, Any]  # for each carry that changes, the body's allocation of its next value
    stacks: tuple[Any, ...]  # the body's allocations of which each step fills a part


class LoopBufferData(NamedTuple):
    """The elements for one example, and the allocation whose memory this buffer is."""

    size: int
    storage: Any


class OutputData(NamedTuple):
    """The destination of an allocation: output `number`, from element `start` on."""

    number: int
    start: int
    is_summed: bool  # over the batch. If so, every block of examples adds to the allocation.


class OuterOutputData(NamedTuple):
    """The destination of a row-major matrix: output `number`, from element `start` on.

    The left factors vary along the axis `row`, and the right ones along the axis `column`. Their
    other axes are summed over.
    """

    number: int
    start: int
    is_summed: bool  # over the batch
    row: int
    column: int
