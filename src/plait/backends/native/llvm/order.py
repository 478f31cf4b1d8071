"""Writing the routines that sort a vector in each lane, and that move elements by its indices."""

from dataclasses import replace

from plait.backends.native.kernel_ir import BYTES, F64, I32, I64
from plait.backends.native.llvm.networks import Comparators, sorting_passes
from plait.backends.native.llvm.vectors import LaneArray, Vector
from plait.backends.native.scalarize.opcodes import LE
from plait.backends.native.scalarize.order import MoveRoutine, SortRoutine
from plait.backends.native.target import Target


def write_sort(
    routine: SortRoutine, target: Target, _: LaneArray, result: LaneArray, source: LaneArray
) -> None:
    """Run the network's passes. Each loops over a table with the byte offsets of its wires."""
    code, dtype = result.code, F64 if routine.words == 1 else I64
    wires = 1 << (target.registers // 2 // routine.words).bit_length() - 1
    for passes in sorting_passes(routine.length, routine.kept, wires):
        for comparators, groups in passes:
            table = code.module.table([wire * result.pitch for group in groups for wire in group])
            size = len(groups[0])
            with (
                code.for_range(len(groups)) as i,
                code.shared([code.gep(table, i, 8 * size), source.pointer, result.pointer]) as call,
            ):
                body, (offsets, *pointers) = call[:2]
                arrays = [replace(result, code=body, pointer=p, dtype=dtype) for p in pointers]
                _write_group(routine, comparators, size, offsets, *arrays)
        source = result


def _write_group(
    routine: SortRoutine,
    comparators: Comparators,
    size: int,
    offsets: str,
    source: LaneArray,
    result: LaneArray,
) -> None:
    code, words = result.code, range(0, routine.result_size, routine.length)

    def wire(array: LaneArray, i: int) -> LaneArray:
        offset = code.assign(f"load volatile i64, ptr {code.gep(offsets, 8 * i)}")
        return replace(array, pointer=code.gep(array.pointer, offset))

    values = [[at[word] for word in words] for at in (wire(source, i) for i in range(size))]
    for i, j in comparators:
        values[i], values[j] = _in_order(values[i], values[j])
    for i, value in enumerate(values):
        at = wire(result, i)
        for word, part in zip(words, value):
            at[word] = part


def _in_order(a: list[Vector], b: list[Vector]) -> tuple[list[Vector], list[Vector]]:
    """Return the smaller and the larger of two words, or of two pairs of a key and a tag."""
    stays = a[0] < b[0]
    if len(a) > 1:
        stays |= a[0].apply(LE, b[0]) & (a[1] < b[1])
    return [stays.where(x, y) for x, y in zip(a, b)], [stays.where(y, x) for x, y in zip(a, b)]


def write_move(
    routine: MoveRoutine,
    target: Target,
    _: LaneArray,
    result: LaneArray,
    source: LaneArray,
    indices: LaneArray,
) -> None:
    """Move one lane at a time. Gather and scatter instructions are no faster, and on AMD slower."""
    code, size = result.code, BYTES[result.dtype]
    if routine.is_scatter and routine.count < routine.length:
        with code.for_range(routine.length) as i:
            result[i] = result.constant(0)
    with code.for_range(routine.count) as i:
        in_order = (source if routine.is_scatter else result).advanced(i)
        indexed, row = result if routine.is_scatter else source, indices.advanced(i).pointer
        for lane in range(result.width):
            index = code.load(code.gep(row, lane, BYTES[I32]), I32)
            picked = indexed.advanced(code.assign(f"zext i32 {index} to i64"))
            ends = [in_order, picked] if routine.is_scatter else [picked, in_order]
            old, new = (code.gep(end.pointer, lane, size) for end in ends)
            bits = code.assign(f"load volatile i{8 * size}, ptr {old}")
            code.emit(f"store volatile i{8 * size} {bits}, ptr {new}")
