"""Writing one pointwise expression or reduction step as LLVM IR, on vectors or on scalars."""

from collections.abc import Callable, Sequence

from plait.backends.native.kernel_ir import BOOL, BYTES, F64, FLOATS, I32, I64, ElementType
from plait.backends.native.llvm.abi import TableEntry, load_entry
from plait.backends.native.llvm.text import FunctionBody, constant, vector_type
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import (
    ABS,
    ADD,
    AND,
    BITCAST,
    CAST,
    CEIL,
    COMPARISONS,
    COPY,
    COPYSIGN,
    DIV,
    EQ,
    FLOOR,
    FMA,
    LE,
    LIBM_IF_LARGE,
    LSHR,
    LT,
    MUL,
    NE,
    OR,
    POW,
    QUOTIENT,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_SUM,
    ROUNDEVEN,
    SCALE,
    SELECT,
    SHL,
    SQRT,
    TRUNC,
    UNFUSED,
    XOR,
    LibmFunction,
    Opcode,
)
from plait.backends.native.target import Target

_INTRINSICS = {
    ABS: "fabs",
    FMA: "fmuladd",
    SQRT: "sqrt",
    FLOOR: "floor",
    CEIL: "ceil",
    TRUNC: "trunc",
    ROUNDEVEN: "roundeven",
    COPYSIGN: "copysign",
}
_BITWISE = {AND: "and", OR: "or", XOR: "xor", SHL: "shl", LSHR: "lshr"}
_FLOAT_PREDICATES = {EQ: "oeq", NE: "une", LT: "olt", LE: "ole"}
_INTEGER_PREDICATES = {EQ: "eq", NE: "ne", LT: "slt", LE: "sle"}
_BOOL_PREDICATES = {EQ: "eq", NE: "ne", LT: "ult", LE: "ule"}


def compare(code: FunctionBody, op: Opcode, a: str, b: str, dtype: ElementType, width: int) -> str:
    """Emit one of the `COMPARISONS` on operands of type `dtype`."""
    if dtype in FLOATS:
        return code.assign(f"fcmp {_FLOAT_PREDICATES[op]} {vector_type(dtype, width)} {a}, {b}")
    predicate = (_BOOL_PREDICATES if dtype == BOOL else _INTEGER_PREDICATES)[op]
    return code.assign(f"icmp {predicate} {vector_type(dtype, width)} {a}, {b}")


def reduction_step(
    code: FunctionBody, op: Opcode, total: str, x: str, dtype: ElementType, width: int
) -> str:
    """Emit the running result of a reduction after `x`. Maxima and minima propagate NaN."""
    if op is REDUCE_SUM:
        return code.add_elements(total, x, dtype, width)
    wins = compare(code, LT, *((total, x) if op is REDUCE_MAX else (x, total)), dtype, width)
    if dtype in FLOATS:
        wins = code.assign(
            f"or {vector_type(BOOL, width)} {wins}, {compare(code, NE, x, x, dtype, width)}"
        )
    return code.select(wins, x, total, dtype, width)


def reduction_identity(op: Opcode, dtype: ElementType, width: int) -> str:
    """Return the constant from which a reduction starts."""
    if op is REDUCE_SUM:
        return constant(0, dtype, width)
    if dtype == BOOL:
        return constant(op is REDUCE_MIN, dtype, width)
    largest = float("inf") if dtype in FLOATS else 2 ** (8 * BYTES[dtype] - 1) - 1
    return constant(largest if op is REDUCE_MIN else -largest - 1, dtype, width)


def write_pointwise(
    code: FunctionBody, x: Expr, args: Sequence[str], width: int, target: Target
) -> str:
    """Emit `x`, given the LLVM values of its arguments, and return its value."""
    op, dtype = x.op, x.dtype
    kind, is_float = vector_type(dtype, width), dtype in FLOATS
    if op is ADD and x.data is UNFUSED:
        return code.assign(f"fadd {kind} {args[0]}, {args[1]}")
    if op is ADD:
        return code.add_elements(args[0], args[1], dtype, width)
    if op is MUL:
        return code.assign(f"{'fmul contract' if is_float else 'mul'} {kind} {args[0]}, {args[1]}")
    if op is SCALE and x.data == -1:
        return code.assign(f"fneg contract {kind} {args[0]}")
    if op is SCALE:
        return code.assign(f"fmul contract {kind} {args[0]}, {constant(x.data, dtype, width)}")
    if op is DIV:
        return code.assign(f"fdiv {kind} {args[0]}, {args[1]}")
    if op is QUOTIENT:
        return code.assign(f"sdiv {kind} {args[0]}, {args[1]}")
    if op is SELECT:
        return code.select(args[0], args[1], args[2], dtype, width)
    if op in COMPARISONS:
        return compare(code, op, args[0], args[1], x.args[0].dtype, width)
    if op is ABS and not is_float:
        negated = code.assign(f"sub {kind} zeroinitializer, {args[0]}")
        return code.intrinsic("smax", dtype, width, args[0], negated)
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], dtype, width, *args)
    if op is POW:
        return _call_libm(code, LibmFunction.POW, args, dtype, width)
    if op is COPY:
        return args[0]
    if op is BITCAST:
        return code.assign(f"bitcast {vector_type(x.args[0].dtype, width)} {args[0]} to {kind}")
    if op is CAST:
        types = x.args[0].dtype, dtype
        is_by_lanes = I64 in types and (types[0] in FLOATS or is_float) and width > 1
        if is_by_lanes and not target.converts_int64_vectors:
            return _cast_through_int32(code, args[0], *types, width)
        return _cast(code, args[0], *types, width)
    if op is LIBM_IF_LARGE:
        return _libm_if_large(code, x, args, width, target.has_fma)
    return code.assign(f"{_BITWISE[op]} {kind} {args[0]}, {args[1]}")


def _cast(code: FunctionBody, value: str, old: ElementType, new: ElementType, width: int) -> str:
    widens = BYTES[new] > BYTES[old]
    if old in FLOATS:
        instruction = ("fpext" if widens else "fptrunc") if new in FLOATS else "fptosi"
    elif new in FLOATS:
        instruction = "uitofp" if old == BOOL else "sitofp"
    else:
        instruction = "zext" if old == BOOL else "sext" if widens else "trunc"
    result = code.assign(
        f"{instruction} {vector_type(old, width)} {value} to {vector_type(new, width)}"
    )
    # Out of range, `fptosi` gives poison. Frozen, it is one value that a bounds check can test.
    return (
        code.assign(f"freeze {vector_type(new, width)} {result}")
        if instruction == "fptosi"
        else result
    )


def _cast_through_int32(
    code: FunctionBody, value: str, old: ElementType, new: ElementType, width: int
) -> str:
    """Emit a cast between floats and `I64`, by the vector instructions for `I32` where it fits."""
    narrow = _cast(code, value, old, I32, width)
    if old == I64:
        misfits = compare(code, NE, value, _cast(code, narrow, I32, I64, width), I64, width)
    else:
        size = code.intrinsic("fabs", old, width, value)
        limit = constant(2.0**31 - 128, old, width)
        misfits = code.assign(f"fcmp ugt {vector_type(old, width)} {size}, {limit}")
    return _unless_any(
        code,
        misfits,
        _cast(code, narrow, I32, new, width),
        lambda: _cast(code, value, old, new, width),
        new,
        width,
    )


def _unless_any(
    code: FunctionBody,
    mask: str,
    usual: str,
    otherwise: Callable[[], str],
    dtype: ElementType,
    width: int,
) -> str:
    """Emit `usual`, or in the rare case that a lane of `mask` is set, what `otherwise` emits."""
    some = code.any(mask, width)
    before, slow, after = code.block, code.new_name(), code.new_name()
    rarely = '!prof !{!"branch_weights", i32 1, i32 9999}'
    code.emit(f"br i1 {some}, label %{slow}, label %{after}, {rarely}")
    code.start_block(slow)
    rare = otherwise()
    code.emit(f"br label %{after}")
    code.start_block(after)
    return code.assign(f"phi {vector_type(dtype, width)} [{usual}, %{before}], [{rare}, %{slow}]")


def _call_libm(
    code: FunctionBody, function: LibmFunction, args: Sequence[str], dtype: ElementType, width: int
) -> str:
    """Emit a call of libm's double-precision `function` for each lane."""
    wide = [arg if dtype == F64 else _cast(code, arg, dtype, F64, width) for arg in args]
    if own := code.module.own_math_function(function.name):
        listed = ", ".join(f"double {x}" for x in wide)
        result = code.assign(f"call double {own}({listed}) noinline")
    else:
        result = _call_for_each_lane(code, function, wide, width)
    return result if dtype == F64 else _cast(code, result, F64, dtype, width)


def _call_for_each_lane(
    code: FunctionBody, function: LibmFunction, args: Sequence[str], width: int
) -> str:
    kind, body = f"<{width} x double>", FunctionBody(code.module)
    address = load_entry(body, TableEntry[function.name], "ptr")
    with body.loop(width, carried=[(kind, "poison")]) as loop:
        lanes = [
            body.assign(f"extractelement {kind} %x{i}, i64 {loop.index}") for i in range(len(args))
        ]
        value = body.assign(f"call double {address}({', '.join(f'double {x}' for x in lanes)})")
        loop.values = [
            body.assign(f"insertelement {kind} {loop.values[0]}, double {value}, i64 {loop.index}")
        ]
    body.emit(f"ret {kind} {loop.values[0]}")
    parameters = "".join(f", {kind} %x{i}" for i in range(len(args)))
    helper = code.module.define(body, f"ptr %table{parameters}", result=kind)

    listed = ""
    for arg in args:
        listed += f", {kind} {code.assign(f'bitcast {vector_type(F64, width)} {arg} to {kind}')}"
    result = code.assign(f"call {kind} {helper}(ptr %table{listed})")
    return code.assign(f"bitcast {kind} {result} to {vector_type(F64, width)}")


def _libm_if_large(
    code: FunctionBody, x: Expr, args: Sequence[str], width: int, has_fma: bool
) -> str:
    """Emit a rarely taken branch that replaces the inline result by libm's in large lanes."""
    (function, limit), dtype, (inline, size, *operands) = x.data, x.dtype, args
    # Inline range reduction is exact only with a true FMA. Without one, nearly all lanes call libm.
    bound = constant(limit if has_fma else 0.5, dtype, width)
    is_large = compare(code, LT, bound, code.intrinsic("fabs", dtype, width, size), dtype, width)

    def patched() -> str:
        exact = _call_libm(code, function, operands, dtype, width)
        return code.select(is_large, exact, inline, dtype, width)

    return _unless_any(code, is_large, inline, patched, dtype, width)
