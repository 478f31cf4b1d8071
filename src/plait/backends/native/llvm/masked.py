"""Loading and storing some lanes of a vector, without touching the memory of the others.

Lane `i` is at `step * i` elements from the address. The lanes are known at compile time.
"""

from collections.abc import Collection

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.text import FunctionBody, vector_type

_SUFFIXES = {"float": "f32", "double": "f64"}


def mask_of(lanes: Collection[int], width: int) -> str:
    """Return the constant vector of bools that is true in `lanes`."""
    return "<" + ", ".join(f"i1 {int(i in lanes)}" for i in range(width)) + ">"


def load_lanes(
    code: FunctionBody, address: str, step: int, lanes: range, others: str, dtype: str, width: int
) -> str:
    """Return a vector that is loaded in `lanes`, and equal to `others` in the rest."""
    size, kind, is_whole = BYTES.get(dtype, 1), vector_type(dtype, width), len(lanes) == width
    if step == 0 or len(lanes) == 1:
        value = code.splat(code.load(code.gep(address, lanes[0] * step, size), dtype), dtype, width)
        return (
            value if is_whole else code.select(mask_of(lanes, width), value, others, dtype, width)
        )
    if step == 1 and is_whole:
        return code.load(address, dtype, width)
    name, pointer, place = _intrinsic(code, "load", "gather", address, step, dtype, width)
    code.module.declare(f"{kind} {name}({pointer}, i32, <{width} x i1>, {kind})")
    mask = f"<{width} x i1> {mask_of(lanes, width)}"
    return code.assign(
        f"call {kind} {name}({pointer} {place}, i32 {size}, {mask}, {kind} {others})"
    )


def store_lanes(
    code: FunctionBody, value: str, address: str, step: int, lanes: range, dtype: str, width: int
) -> None:
    """Store the `lanes` of a vector."""
    size, kind = BYTES.get(dtype, 1), vector_type(dtype, width)
    if width == 1 or (step == 1 and len(lanes) == width):
        code.store(value, address, dtype, width)
        return
    name, pointer, place = _intrinsic(code, "store", "scatter", address, step, dtype, width)
    code.module.declare(f"void {name}({kind}, {pointer}, i32, <{width} x i1>)")
    mask = f"<{width} x i1> {mask_of(lanes, width)}"
    code.emit(f"call void {name}({kind} {value}, {pointer} {place}, i32 {size}, {mask})")


def _intrinsic(
    code: FunctionBody, dense: str, strided: str, address: str, step: int, dtype: str, width: int
) -> tuple[str, str, str]:
    """Return the name of a masked intrinsic, and the type and the value of its address operand."""
    suffix = f"v{width}{_SUFFIXES.get(dtype, dtype)}"
    if step == 1:
        return f"@llvm.masked.{dense}.{suffix}.p0", "ptr", address
    offsets = ", ".join(f"i64 {step * i}" for i in range(width))
    pointers = code.assign(f"getelementptr {dtype}, ptr {address}, <{width} x i64> <{offsets}>")
    return f"@llvm.masked.{strided}.{suffix}.v{width}p0", f"<{width} x ptr>", pointers
