"""Writing the routines that sort a vector in each lane, and that move elements by its indices.

Each element becomes a *key* that orders as the element does, and a *tag* that holds its index and
its sign. A sorting network orders these pairs. No two are equal, so the sort is stable.

In general a key is an integer, and a comparator takes three comparisons and four selects. The key
and the tag of a float32 are instead the halves of one double, so it takes a minimum and a maximum.
"""

from dataclasses import replace

from plait.backends.native.kernel_ir import BYTES, F32, F64, FLOATS, I32, I64, ElementType
from plait.backends.native.llvm.networks import Comparators, sorting_passes
from plait.backends.native.llvm.text import LlvmValue
from plait.backends.native.llvm.vectors import LaneArray, Vector
from plait.backends.native.scalarize.opcodes import EQ, LE, NE
from plait.backends.native.scalarize.order import MoveRoutine, SortRoutine
from plait.backends.native.target import Target

_QUIET_NAN = {F32: 0x7FC << 20, F64: 0x7FF8 << 48}
_NORMAL = 1 << 20  # added to a double's upper half, so that flushing denormals cannot affect it
_SHUFFLED = 4  # the floats in 16 bytes, within which x86 interleaves by one instruction


def write_sort(
    routine: SortRoutine, target: Target, wires: LaneArray, result: LaneArray, source: LaneArray
) -> None:
    code, n, dtype = result.code, routine.length, result.dtype
    integers = I32 if BYTES[dtype] == 4 else I64
    is_packed = dtype == F32 and result.width >= _SHUFFLED
    wires = replace(wires, dtype=integers)
    with code.for_range(n) as i:
        words = _encoded(routine, source[i], i, integers, is_packed)
        wires[i], wires.advanced(n)[i] = _interleaved(*words) if is_packed else words
    if is_packed:
        doubles = replace(wires, dtype=F64, width=wires.width // 2)
        with code.for_range(2) as half:
            _write_network(routine, target, doubles.advanced(half, n), 1)
    else:
        _write_network(routine, target, wires, 2)
    with code.for_range(routine.kept) as i:
        words = wires[i], wires.advanced(n)[i]
        key, tag = _separated(*words) if is_packed else words
        result[i] = _decoded(routine, key, tag, dtype, is_packed)
        result.advanced(routine.kept)[i] = tag.binary("lshr", 1)


def _encoded(
    routine: SortRoutine, x: Vector, index: LlvmValue, integers: ElementType, is_packed: bool
) -> tuple[Vector, Vector]:
    """Return the key and the tag. A packed key has a sign and a magnitude, as a double does."""
    code, word, last = x.code, x.bitcast(integers), 8 * BYTES[integers] - 1
    doubled = code.mul(index, 2)
    doubled = doubled if integers == I64 else code.assign(f"trunc i64 {doubled} to i32")
    tag = word.holding(code.splat(doubled, integers, x.width))
    if x.dtype not in FLOATS:
        return word.binary("xor", -routine.descending), tag
    size, sign_bit = word & 2**last - 1, -(2**last)
    nan, is_nan_first = _QUIET_NAN[x.dtype], routine.descending != routine.nan_first
    if is_packed:
        key = size.apply(EQ, 0).where(
            _NORMAL, word.binary("add", _NORMAL + sign_bit * routine.descending)
        )
        nan += _NORMAL + sign_bit * is_nan_first
    else:
        negated = size.like(0).binary("sub", size)
        key = (word < 0).where(*((size, negated) if routine.descending else (negated, size)))
        nan *= -1 if is_nan_first else 1
    return x.apply(NE, x).where(nan, key), tag | word.binary("lshr", last)


def _decoded(
    routine: SortRoutine, key: Vector, tag: Vector, dtype: ElementType, is_packed: bool
) -> Vector:
    """Return the bits of the element, though of any NaN only the sign."""
    if dtype not in FLOATS:
        return key.binary("xor", -routine.descending)
    last = 8 * BYTES[dtype] - 1
    if is_packed:
        size = key.binary("sub", _NORMAL) & 2**last - 1
    else:
        size = (key < 0).where(key.like(0).binary("sub", key), key)
    return size | tag.binary("shl", last)


def _shuffled(a: Vector, b: Vector, pattern: list[int]) -> Vector:
    """Shuffle each 16 bytes by a `pattern`, in which 4 to 7 stand for the elements of `b`."""
    starts = range(0, a.width, _SHUFFLED)
    picks = [at + i % _SHUFFLED + i // _SHUFFLED * a.width for at in starts for i in pattern]
    return a.holding(a.code.shuffle(a.text, b.text, a.dtype, a.width, picks))


def _interleaved(key: Vector, tag: Vector) -> tuple[Vector, Vector]:
    """Return two vectors of doubles. A negative double orders its lower half in reverse."""
    lower = tag.binary("xor", key.binary("ashr", 31))
    return _shuffled(lower, key, [0, 4, 1, 5]), _shuffled(lower, key, [2, 6, 3, 7])


def _separated(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Undo `_interleaved`."""
    key, lower = _shuffled(a, b, [1, 3, 5, 7]), _shuffled(a, b, [0, 2, 4, 6])
    return key, lower.binary("xor", key.binary("ashr", 31))


def _write_network(routine: SortRoutine, target: Target, wires: LaneArray, words: int) -> None:
    """Sort wires of one or two `words`. Each pass loops over a table of its wires' byte offsets."""
    code, starts = wires.code, range(0, words * routine.length, routine.length)
    most = 1 << (target.registers // 2 // words).bit_length() - 1
    for comparators, groups in sorting_passes(routine.length, routine.kept, most):
        table = code.module.table([wire * wires.pitch for group in groups for wire in group])
        size = len(groups[0])
        count = str(len(groups))  # as text it is an argument, so equal passes share their code
        with (
            code.shared([table, wires.pointer], [count]) as (body, (first, start), (stop,)),
            body.loop(stop) as loop,
        ):
            offsets, own = (
                body.gep(first, loop.index, 8 * size),
                replace(wires, code=body, pointer=start),
            )
            _write_group(comparators, size, offsets, own, starts)


def _write_group(
    comparators: Comparators, size: int, offsets: str, wires: LaneArray, words: range
) -> None:
    code = wires.code

    def wire(i: int) -> LaneArray:
        offset = code.assign(f"load {code.module.volatile}i64, ptr {code.gep(offsets, 8 * i)}")
        return replace(wires, pointer=code.gep(wires.pointer, offset))

    values = [[at[word] for word in words] for at in map(wire, range(size))]
    for i, j in comparators:
        values[i], values[j] = _in_order(values[i], values[j])
    for at, value in zip(map(wire, range(size)), values):
        for word, part in zip(words, value):
            at[word] = part


def _in_order(a: list[Vector], b: list[Vector]) -> tuple[list[Vector], list[Vector]]:
    """Return the smaller and the larger of two doubles, or of two pairs of a key and a tag."""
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
            bits = code.assign(f"load {code.module.volatile}i{8 * size}, ptr {old}")
            code.emit(f"store {code.module.volatile}i{8 * size} {bits}, ptr {new}")
