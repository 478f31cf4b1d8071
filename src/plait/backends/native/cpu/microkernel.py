"""x"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.backends.native.kernel_ir import I64, ElementType
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, LlvmValue, vector_type
from plait.backends.native.scalarize.accesses import AffineAccess
from plait.backends.native.scalarize.expr import Expr, axes_in

SPARE_REGISTERS = 2


class Panel(NamedTuple):
    """The operands along one side of a tile. Each moves by `step` bytes along the summed axis."""

    pointers: list[str]
    step: int
    widths: Sequence[int] = ()  # of vectors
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
    """`results[i][j]` becomes, or if `adds` gains, the sum of vector i times scalar j."""
    addresses = [(width, at) for width, row in zip(vectors.widths, results) for at in row]
    carried = []
    for width, pointer in addresses:
        kind = vector_type(dtype, width)
        first = code.load(pointer, dtype, width) if accumulates else "zeroinitializer"
        if isinstance(accumulates, str):
            first = code.assign(f"select i1 {accumulates}, {kind} {first}, {kind} zeroinitializer")
        carried.append((kind, first))
    with code.loop(depth, carried=carried) as loop:
        lines = [
            code.load(code.gep(pointer, loop.index, vectors.step), dtype, width)
            for pointer, width in zip(vectors.pointers, vectors.widths)
        ]
        if scalars.prefetch_bytes:
            first = code.gep(scalars.pointers[0], loop.index, scalars.step)
            code.prefetch(code.gep(first, scalars.prefetch_bytes))
        for j, pointer in enumerate(scalars.pointers):
            scalar = code.load(code.gep(pointer, loop.index, scalars.step), dtype)
            splats = {width: code.splat(scalar, dtype, width) for width in vectors.widths}
            for i, (line, width) in enumerate(zip(lines, vectors.widths)):
                at = i * len(scalars.pointers) + j
                terms = (line, splats[width], loop.values[at])
                loop.values[at] = code.intrinsic("fmuladd", dtype, width, *terms)
    for (width, pointer), total in zip(addresses, loop.values):
        code.store(total, pointer, dtype, width)


def tile_shape(
    vectors: int, scalars: int, registers: int, registers_per_vector: int = 1
) -> tuple[int, int]:
    """The quickest counts of vectors and scalars in a tile. A vector fills `each` registers."""

    def cycles(shape: tuple[int, int]) -> float:
        def parts(length: int, size: int) -> list[tuple[int, int]]:
            return [(length // size, size), (length % size > 0, length % size)]

        return sum(
            m
            * n
            * (
                max(a * registers_per_vector * b, 1.2 * (a * registers_per_vector + b), 9)
                + 0.1 * (a * registers_per_vector + b)
            )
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
    """The byte offsets in scratch of `place`, at each position of `axes`."""
    strides = dict(access.strides)
    along = AffineAccess(
        access.offset, tuple((axis, strides.get(axis, 0)) for axis in axes_in(axes))
    )
    addresses = along.addresses(buffer.builder).ravel() * buffers.element_bytes(buffer)
    return (addresses + buffers.base_and_offset(buffer)[1]).tolist()


def load_from_table(code: FunctionBody, table: str, index: LlvmValue) -> str:
    return code.load(code.gep(table, index, 8), I64)
