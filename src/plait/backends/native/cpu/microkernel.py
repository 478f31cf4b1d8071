"""The register-blocked inner loop that `matmuls` and `outer_products` share.

A tile of results stays in registers while the loop runs along the summed axis:

    for k in range(depth):
        v[i] = load the vectors of step k
        for each j: s = broadcast scalar j of step k; for each i: tile[i][j] += v[i] * s
"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import I64, ElementType
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, vector_type
from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.expr import Expr, axes_in

# For broadcasts. One would do, but LLVM may load the next early, and then spill a running sum.
SPARE_REGISTERS = 2


class Panel(NamedTuple):
    """The operands along one side of a tile. Each moves by `step` bytes along the summed axis."""

    pointers: list[str]
    step: int
    widths: Sequence[int] = ()  # of each vector, on the side that has vectors
    prefetch_bytes: int = 0  # how many bytes beyond the first operand to prefetch


def write_tile(
    code: FunctionBody,
    dtype: ElementType,
    vectors: Panel,
    scalars: Panel,
    results: list[list[str]],
    depth: LlvmValue,
    accumulates: bool | str,
) -> None:
    """Store to the address `results[i][j]` the sum over `depth` steps of vector i * scalar j.

    If `accumulates`, which may be a run-time condition, the sum is added to what is there.
    """
    addresses = [(width, at) for width, row in zip(vectors.widths, results) for at in row]
    carried = []
    for width, pointer in addresses:
        kind = vector_type(dtype, width)
        first = code.load(pointer, dtype, width) if accumulates else "zeroinitializer"
        if isinstance(accumulates, str):
            first = code.assign(f"select i1 {accumulates}, {kind} {first}, {kind} zeroinitializer")
        carried.append((kind, first))
    with code.loop(depth, carried=carried) as loop:
        loaded = [
            code.load(code.gep(pointer, loop.index, vectors.step), dtype, width)
            for pointer, width in zip(vectors.pointers, vectors.widths)
        ]
        if scalars.prefetch_bytes:
            first = code.gep(scalars.pointers[0], loop.index, scalars.step)
            code.prefetch(code.gep(first, scalars.prefetch_bytes))
        for j, pointer in enumerate(scalars.pointers):
            scalar = code.load(code.gep(pointer, loop.index, scalars.step), dtype)
            splats = {width: code.splat(scalar, dtype, width) for width in vectors.widths}
            for i, (vector, width) in enumerate(zip(loaded, vectors.widths)):
                at = i * len(scalars.pointers) + j
                terms = (vector, splats[width], loop.values[at])
                loop.values[at] = code.intrinsic("fmuladd", dtype, width, *terms)
    for (width, pointer), total in zip(addresses, loop.values):
        code.store(total, pointer, dtype, width)


def tile_shape(
    vectors: int, scalars: int, registers: int, registers_per_vector: int = 1
) -> tuple[int, int]:
    """Return the numbers of vectors and scalars per tile that cover the whole most quickly."""

    def cycles(shape: tuple[int, int]) -> float:
        """Estimate the time. A tile's step is bound by its FMAs, its loads or FMA latency."""

        def parts(length: int, size: int) -> list[tuple[int, int]]:
            return [(length // size, size), (length % size > 0, length % size)]

        def step(loads: int, broadcasts: int) -> float:
            both = loads + broadcasts
            return max(loads * broadcasts, 1.2 * both, 9) + 0.1 * both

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


def scratch_offsets(
    buffers: BufferAssignment, buffer: Expr, access: AffineAccess, axes: int
) -> list[int]:
    """Return the byte offset in scratch of `access`, at each position of the bit set `axes`."""
    strides = dict(access.strides)
    along = AffineAccess(
        access.offset, tuple((axis, strides.get(axis, 0)) for axis in axes_in(axes))
    )
    addresses = along.addresses(buffer.builder).ravel() * buffers.element_bytes(buffer)
    return (addresses + buffers.base_and_offset(buffer)[1]).tolist()


def load_from_table(code: FunctionBody, table: str, index: LlvmValue) -> str:
    """Load an entry of a constant table made by `Module.table`."""
    return code.load(code.gep(table, index, 8), I64)
