"""One pointwise expression as instructions, on vectors or on scalars."""

from collections.abc import Sequence

from plait.backends.native.kernel_ir import BOOL, BYTES, F64, FLOATS, ElementType
from plait.backends.native.llvm.buffer_assignment import Field, field
from plait.backends.native.llvm.text import Code, constant, vector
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
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_SUM,
    ROUNDEVEN,
    SCALE,
    SELECT,
    SHL,
    SQRT,
    TRUNC,
    XOR,
    LibmFunction,
    Opcode,
)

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


def compare(code: Code, op: Opcode, a: str, b: str, dtype: ElementType, width: int) -> str:
    if dtype in FLOATS:
        return code.let(f"fcmp {_FLOAT_PREDICATES[op]} {vector(dtype, width)} {a}, {b}")
    predicate = (_BOOL_PREDICATES if dtype == BOOL else _INTEGER_PREDICATES)[op]
    return code.let(f"icmp {predicate} {vector(dtype, width)} {a}, {b}")


def reduce(code: Code, op: Opcode, total: str, x: str, dtype: ElementType, width: int) -> str:
    """One step of a reduction. A NaN wins a comparison, and then stays."""
    if op is REDUCE_SUM:
        return code.plus(total, x, dtype, width)
    wins = compare(code, LT, *((total, x) if op is REDUCE_MAX else (x, total)), dtype, width)
    if dtype in FLOATS:
        wins = code.let(f"or {vector(BOOL, width)} {wins}, {compare(code, NE, x, x, dtype, width)}")
    return code.select(wins, x, total, dtype, width)


def neutral(op: Opcode, dtype: ElementType, width: int) -> str:
    if op is REDUCE_SUM:
        return constant(0, dtype, width)
    if dtype == BOOL:
        return constant(op is REDUCE_MIN, dtype, width)
    largest = float("inf") if dtype in FLOATS else 2 ** (8 * BYTES[dtype] - 1) - 1
    return constant(largest if op is REDUCE_MIN else -largest - 1, dtype, width)


def compute(code: Code, x: Expr, args: Sequence[str], width: int, has_fma: bool) -> str:
    op, dtype = x.op, x.dtype
    kind, is_float = vector(dtype, width), dtype in FLOATS
    if op is ADD:
        return code.plus(args[0], args[1], dtype, width)
    if op is MUL:
        return code.let(f"{'fmul contract' if is_float else 'mul'} {kind} {args[0]}, {args[1]}")
    if op is SCALE and x.data == -1:
        return code.let(f"fneg contract {kind} {args[0]}")
    if op is SCALE:
        return code.let(f"fmul contract {kind} {args[0]}, {constant(x.data, dtype, width)}")
    if op is DIV:
        return code.let(f"fdiv {kind} {args[0]}, {args[1]}")
    if op is SELECT:
        return code.select(args[0], args[1], args[2], dtype, width)
    if op in COMPARISONS:
        return compare(code, op, args[0], args[1], x.args[0].dtype, width)
    if op is ABS and not is_float:
        negated = code.let(f"sub {kind} zeroinitializer, {args[0]}")
        return code.intrinsic("smax", dtype, width, args[0], negated)
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], dtype, width, *args)
    if op is POW:
        return _lane_by_lane(code, LibmFunction.POW, args, dtype, width)
    if op is COPY:
        return args[0]
    if op is BITCAST:
        return code.let(f"bitcast {vector(x.args[0].dtype, width)} {args[0]} to {kind}")
    if op is CAST:
        return _cast(code, args[0], x.args[0].dtype, dtype, width)
    if op is LIBM_IF_LARGE:
        return _unless_large(code, x, args, width, has_fma)
    return code.let(f"{_BITWISE[op]} {kind} {args[0]}, {args[1]}")


def _cast(code: Code, value: str, old: ElementType, new: ElementType, width: int) -> str:
    widens = BYTES[new] > BYTES[old]
    if old in FLOATS:
        instruction = ("fpext" if widens else "fptrunc") if new in FLOATS else "fptosi"
    elif new in FLOATS:
        instruction = "uitofp" if old == BOOL else "sitofp"
    else:
        instruction = "zext" if old == BOOL else "sext" if widens else "trunc"
    result = code.let(f"{instruction} {vector(old, width)} {value} to {vector(new, width)}")
    # Out of range the result is undefined. Frozen, it is at least one value that can be checked.
    return code.let(f"freeze {vector(new, width)} {result}") if instruction == "fptosi" else result


def _lane_by_lane(
    code: Code, function: LibmFunction, args: Sequence[str], dtype: ElementType, width: int
) -> str:
    """The C library's double-precision `function`, called for each lane."""
    kind, body = f"<{width} x double>", Code(code.module)
    address = field(body, Field[function.name], "ptr")
    with body.loop(width, carried=[(kind, "poison")]) as loop:
        lanes = [
            body.let(f"extractelement {kind} %x{i}, i64 {loop.index}") for i in range(len(args))
        ]
        value = body.let(f"call double {address}({', '.join(f'double {x}' for x in lanes)})")
        loop.values = [
            body.let(f"insertelement {kind} {loop.values[0]}, double {value}, i64 {loop.index}")
        ]
    body.do(f"ret {kind} {loop.values[0]}")
    parameters = "".join(f", {kind} %x{i}" for i in range(len(args)))
    helper = code.module.define(body, f"ptr %table{parameters}", result=kind)

    listed = ""
    for arg in args:
        wide = arg if dtype == F64 else _cast(code, arg, dtype, F64, width)
        listed += f", {kind} {code.let(f'bitcast {vector(F64, width)} {wide} to {kind}')}"
    result = code.let(f"call {kind} {helper}(ptr %table{listed})")
    result = code.let(f"bitcast {kind} {result} to {vector(F64, width)}")
    return result if dtype == F64 else _cast(code, result, F64, dtype, width)


def _unless_large(code: Code, x: Expr, args: Sequence[str], width: int, has_fma: bool) -> str:
    """The inline result, except in lanes with more periods than it can take away exactly."""
    (function, limit), dtype, (inline, size, *operands) = x.data, x.dtype, args
    bound = constant(limit if has_fma else 0.5, dtype, width)
    is_large = compare(code, LT, bound, code.intrinsic("fabs", dtype, width, size), dtype, width)
    some = code.any(is_large, width)
    before, slow, after = code.block, code.name(), code.name()
    rarely = '!prof !{!"branch_weights", i32 1, i32 9999}'
    code.do(f"br i1 {some}, label %{slow}, label %{after}, {rarely}")
    code.start(slow)
    exact = _lane_by_lane(code, function, operands, dtype, width)
    patched = code.select(is_large, exact, inline, dtype, width)
    code.do(f"br label %{after}")
    code.start(after)
    return code.let(f"phi {vector(dtype, width)} [{inline}, %{before}], [{patched}, %{slow}]")
