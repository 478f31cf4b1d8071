"""The register-blocked inner loop that `matmuls` and `outer_products` share.

A tile of results stays in registers while the loop runs along the summed axis:

    for k in range(depth):
        v[i] = load the vectors of step k
        for each j: s = broadcast scalar j of step k; for each i: tile[i][j] += v[i] * s

Where both factors differ between examples, `s` is a vector too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from plait.backends.native.kernel_ir import I64, ElementType
from plait.backends.native.llvm.buffer_assignment import LINE, BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, vector_type
from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.expr import Expr

# For broadcasts. One would do, but LLVM may load the next early, and then spill a running sum.
SPARE_REGISTERS = 2
_STEPS_AHEAD = 4  # of a prefetch from L2


class Panel(NamedTuple):
    """The operands along one side of a tile. Each moves by `step` bytes along the summed axis."""

    pointers: list[str]
    step: int
    is_broadcast: bool = False  # whether they are scalars in memory
    prefetch_bytes: int = 0  # how many bytes beyond the first operand to prefetch


class Tile:
    """Running sums in registers: `sums[i * count + j]` is a vector of `widths[i]` elements."""

    def __init__(
        self, code: FunctionBody, dtype: ElementType, widths: Sequence[int], count: int
    ) -> None:
        self.code, self.dtype, self.widths, self.count = code, dtype, widths, count
        self.sums = ["zeroinitializer"] * (len(widths) * count)

    @contextmanager
    def loop(self, stop: LlvmValue) -> Iterator[LlvmValue]:
        """Make the `with` block a loop that runs at least once and carries the sums."""
        if stop == 1:
            yield 0
            return
        kinds = [vector_type(self.dtype, width) for width in self.widths for _ in range(self.count)]
        with self.code.loop(stop, carried=list(zip(kinds, self.sums))) as loop:
            self.sums = list(loop.values)
            yield loop.index
            loop.values = self.sums

    def add_products(self, first: Panel, second: Panel, depth: LlvmValue) -> None:
        """Add operand i of `first` times operand j of `second` to each sum, for `depth` steps."""
        code, dtype = self.code, self.dtype
        with self.loop(depth) as k:
            loaded = [
                code.load(code.gep(pointer, k, first.step), dtype, width)
                for pointer, width in zip(first.pointers, self.widths)
            ]
            if second.prefetch_bytes:
                start = code.gep(second.pointers[0], k, second.step)
                code.prefetch(code.gep(start, second.prefetch_bytes))
            for j, pointer in enumerate(second.pointers):
                pointer = code.gep(pointer, k, second.step)
                if second.is_broadcast:
                    scalar = code.load(pointer, dtype)
                    others = {width: code.splat(scalar, dtype, width) for width in self.widths}
                else:
                    if second.step > LINE:  # the hardware prefetcher does not follow long strides
                        _prefetch_to_l1(code, code.gep(pointer, _STEPS_AHEAD, second.step))
                    others = {self.widths[0]: code.load(pointer, dtype, self.widths[0])}
                for i, (vector, width) in enumerate(zip(loaded, self.widths)):
                    terms = (vector, others[width], self.sums[i * self.count + j])
                    self.sums[i * self.count + j] = code.intrinsic("fmuladd", dtype, width, *terms)


def _prefetch_to_l1(code: FunctionBody, pointer: str) -> None:
    code.module.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    code.emit(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")


def tile_shape(
    vectors: int,
    scalars: int,
    registers: int,
    registers_per_vector: int = 1,
    is_streamed: bool = False,
) -> tuple[int, int]:
    """Return the numbers of vectors and scalars per tile that cover the whole most quickly.

    With `is_streamed`, the scalars are vectors too, and come from L2.
    """

    def cycles(shape: tuple[int, int]) -> float:
        """Estimate the time. A tile's step is bound by its FMAs, its loads or FMA latency."""

        def parts(length: int, size: int) -> list[tuple[int, int]]:
            return [(length // size, size), (length % size > 0, length % size)]

        def step(loads: int, broadcasts: int) -> float:
            both = loads + broadcasts
            return max(loads * broadcasts, 1.2 * both, 9) + 0.1 * both + is_streamed * broadcasts

        return sum(
            m * n * step(a * registers_per_vector, b)
            for m, a in parts(vectors, shape[0])
            for n, b in parts(scalars, shape[1])
        )

    shapes = [
        (a, b)
        for a in range(1, 7)
        for b in range(1, 13)
        if a * registers_per_vector * (b + 1) + SPARE_REGISTERS <= registers or (a, b) == (1, 1)
    ]
    return min(shapes, key=cycles)


def byte_offsets(
    buffers: BufferAssignment, buffer: Expr, access: AffineAccess, axes: Sequence[int]
) -> np.ndarray:
    """Return the offset of `access` in its region of memory, with a dimension for each axis."""
    strides = dict(access.strides)
    along = AffineAccess(access.offset, tuple((axis, strides.get(axis, 0)) for axis in axes))
    addresses = along.addresses(buffer.builder) * buffers.element_bytes(buffer)
    return np.asarray(addresses + buffers.base_and_offset(buffer)[1])


def load_from_table(code: FunctionBody, table: str, index: LlvmValue) -> str:
    """Load an entry of a constant table made by `Module.table`."""
    return code.load(code.gep(table, index, 8), I64)
