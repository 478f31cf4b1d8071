"""One pointwise expression as instructions, on vectors or on scalars."""

from collections.abc import Sequence

from plait.backends.native.kernel_ir import BOOL, BYTES, F64, FLOATS
from plait.backends.native.llvm.buffer_assignment import Field, field
from plait.backends.native.llvm.text import Code, constant, vector
from plait.backends.native.scalarize.expr import COMPARISONS, Expr

_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "roundeven", "copysign")},
}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def compare(code: Code, op: str, a: str, b: str, dtype: str, width: int) -> str:
    if dtype in FLOATS:
        return code.let(f"fcmp {_FLOAT_TESTS[op]} {vector(dtype, width)} {a}, {b}")
    signedness = "" if op in ("eq", "ne") else "u" if dtype == BOOL else "s"
    return code.let(f"icmp {signedness}{op} {vector(dtype, width)} {a}, {b}")


def reduce(code: Code, op: str, total: str, x: str, dtype: str, width: int) -> str:
    """One step of a reduction. A NaN wins a comparison, and then stays."""
    if op == "sum":
        return code.plus(total, x, dtype, width)
    wins = compare(code, "lt", *((total, x) if op == "max" else (x, total)), dtype, width)
    if dtype in FLOATS:
        wins = code.let(
            f"or {vector(BOOL, width)} {wins}, {compare(code, 'ne', x, x, dtype, width)}"
        )
    return code.select(wins, x, total, dtype, width)


def neutral(op: str, dtype: str, width: int) -> str:
    if op == "sum":
        return constant(0, dtype, width)
    if dtype == BOOL:
        return constant(op == "min", dtype, width)
    largest = float("inf") if dtype in FLOATS else 2 ** (8 * BYTES[dtype] - 1) - 1
    return constant(largest if op == "min" else -largest - 1, dtype, width)


def compute(code: Code, x: Expr, args: Sequence[str], width: int, has_fma: bool) -> str:
    op, dtype = x.op, x.dtype
    kind, is_float = vector(dtype, width), dtype in FLOATS
    if op == "add":
        return code.plus(args[0], args[1], dtype, width)
    if op == "mul":
        return code.let(f"{'fmul contract' if is_float else 'mul'} {kind} {args[0]}, {args[1]}")
    if op == "scale" and x.data == -1:
        return code.let(f"fneg contract {kind} {args[0]}")
    if op == "scale":
        return code.let(f"fmul contract {kind} {args[0]}, {constant(x.data, dtype, width)}")
    if op == "div":
        return code.let(f"fdiv {kind} {args[0]}, {args[1]}")
    if op == "select":
        return code.select(args[0], args[1], args[2], dtype, width)
    if op in COMPARISONS:
        return compare(code, op, args[0], args[1], x.args[0].dtype, width)
    if op == "abs" and not is_float:
        negated = code.let(f"sub {kind} zeroinitializer, {args[0]}")
        return code.intrinsic("smax", dtype, width, args[0], negated)
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], dtype, width, *args)
    if op == "pow":
        return _lane_by_lane(code, op, args, dtype, width)
    if op == "repeat":
        return args[0]
    if op == "bitcast":
        return code.let(f"bitcast {vector(x.args[0].dtype, width)} {args[0]} to {kind}")
    if op == "cast":
        return _cast(code, args[0], x.args[0].dtype, dtype, width)
    if op == "unless_large":
        return _unless_large(code, x, args, width, has_fma)
    return code.let(f"{op} {kind} {args[0]}, {args[1]}")


def _cast(code: Code, value: str, old: str, new: str, width: int) -> str:
    widens = BYTES[new] > BYTES[old]
    if old in FLOATS:
        op = ("fpext" if widens else "fptrunc") if new in FLOATS else "fptosi"
    elif new in FLOATS:
        op = "uitofp" if old == BOOL else "sitofp"
    else:
        op = "zext" if old == BOOL else "sext" if widens else "trunc"
    result = code.let(f"{op} {vector(old, width)} {value} to {vector(new, width)}")
    # Out of range the result is undefined. Frozen, it is at least one value that can be checked.
    return code.let(f"freeze {vector(new, width)} {result}") if op == "fptosi" else result


def _lane_by_lane(code: Code, name: str, args: Sequence[str], dtype: str, width: int) -> str:
    """The C library's double-precision function `name`, called for each lane."""
    kind, body = f"<{width} x double>", Code(code.module)
    function = field(body, Field[name.upper()], "ptr")
    with body.loop(width, carried=[(kind, "poison")]) as loop:
        lanes = [
            body.let(f"extractelement {kind} %x{i}, i64 {loop.index}") for i in range(len(args))
        ]
        value = body.let(f"call double {function}({', '.join(f'double {x}' for x in lanes)})")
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
    (name, limit), dtype, (inline, size, *operands) = x.data, x.dtype, args
    bound = constant(limit if has_fma else 0.5, dtype, width)
    is_large = compare(code, "lt", bound, code.intrinsic("fabs", dtype, width, size), dtype, width)
    some = code.any(is_large, width)
    before, slow, after = code.block, code.name(), code.name()
    rarely = '!prof !{!"branch_weights", i32 1, i32 9999}'
    code.do(f"br i1 {some}, label %{slow}, label %{after}, {rarely}")
    code.start(slow)
    exact = _lane_by_lane(code, name, operands, dtype, width)
    patched = code.select(is_large, exact, inline, dtype, width)
    code.do(f"br label %{after}")
    code.start(after)
    return code.let(f"phi {vector(dtype, width)} [{inline}, %{before}], [{patched}, %{slow}]")
