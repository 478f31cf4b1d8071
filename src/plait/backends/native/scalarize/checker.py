"""A check that scalar expressions are well formed, for tests and for debugging a pass.

Code generation assumes all of this without looking, and a bad address would corrupt memory.
"""

import functools
import math
import operator
from collections.abc import Collection, Container, Iterable
from types import NoneType
from typing import NamedTuple

from plait.backends.native.kernel_ir import BOOL, BYTES, FLOATS, I32, I64, ElementType
from plait.backends.native.scalarize import opcodes as o
from plait.backends.native.scalarize.accesses import AffineAccess, buffer_size
from plait.backends.native.scalarize.expr import Expr, axes_in, reachable
from plait.backends.native.scalarize.iteration import IterationData
from plait.backends.native.scalarize.stacks import StackRoutine

_ANY = tuple(ElementType)
_INTEGERS = (I32, I64)
_NUMBERS = _INTEGERS + FLOATS
_ROOTS = frozenset({o.OUTPUT, o.OUTER_OUTPUT, o.SCATTER_OUTPUT, o.BAIL_OUT, o.LOOP})
_ROW_COPIES = frozenset({o.GATHER, o.SCATTER, o.SCATTER_OUTPUT})
_EFFECTS = _ROOTS | o.STORES
_MANY = 2**31


class _OpcodeSpec(NamedTuple):
    """The numbers of arguments, the result types and the type of `data` that an opcode allows."""

    arities: Container[int]
    dtypes: Collection[ElementType]
    data: type = NoneType


_SPECS = {
    **dict.fromkeys(o.CONSTANTS, _OpcodeSpec([0], _ANY, object)),
    o.LOOP_INDEX: _OpcodeSpec([0], [I64], int),
    o.BATCH_INDEX: _OpcodeSpec([0], [I64]),
    **dict.fromkeys([o.ADD, o.MUL], _OpcodeSpec([2], _NUMBERS)),
    o.ABS: _OpcodeSpec([1], _NUMBERS),
    o.SCALE: _OpcodeSpec([1], FLOATS, float),
    **dict.fromkeys([o.SQRT, o.FLOOR, o.CEIL, o.TRUNC, o.ROUNDEVEN], _OpcodeSpec([1], FLOATS)),
    **dict.fromkeys([o.DIV, o.POW, o.COPYSIGN], _OpcodeSpec([2], FLOATS)),
    o.FMA: _OpcodeSpec([3], FLOATS),
    o.LIBM_IF_LARGE: _OpcodeSpec([3, 4], FLOATS, o.LibmData),
    **dict.fromkeys(o.COMPARISONS, _OpcodeSpec([2], [BOOL])),
    **dict.fromkeys([o.AND, o.OR, o.XOR], _OpcodeSpec([2], (BOOL, *_INTEGERS))),
    **dict.fromkeys([o.SHL, o.LSHR, o.QUOTIENT], _OpcodeSpec([2], _INTEGERS)),
    o.SELECT: _OpcodeSpec([3], _ANY),
    **dict.fromkeys([o.CAST, o.BITCAST], _OpcodeSpec([1], _NUMBERS)),
    o.COPY: _OpcodeSpec([1], _ANY),
    **dict.fromkeys(o.REDUCTIONS, _OpcodeSpec([1], _ANY, int)),
    o.INPUT: _OpcodeSpec([0], _ANY, o.InputData),
    o.ALLOCATION: _OpcodeSpec(range(_MANY), _ANY, o.AllocationData),
    o.ROUTINE: _OpcodeSpec([1, 2], FLOATS, o.RoutineData),
    **dict.fromkeys([o.LOAD, o.STORE], _OpcodeSpec([1, 2], _ANY, AffineAccess)),
    o.ACCUMULATE: _OpcodeSpec([1], _NUMBERS, AffineAccess),
    o.OUTPUT: _OpcodeSpec([1], _ANY, o.OutputData),
    o.OUTER_OUTPUT: _OpcodeSpec(range(2, _MANY, 2), FLOATS, o.OuterOutputData),
    o.GATHER: _OpcodeSpec([2], _NUMBERS, o.GatherData),
    o.SCATTER: _OpcodeSpec([2], _NUMBERS, o.TableData),
    o.SCATTER_OUTPUT: _OpcodeSpec([2], _NUMBERS, o.ScatterData),
    o.LOOP: _OpcodeSpec(range(_MANY), [BOOL], o.LoopData),
    o.LOOP_BUFFER: _OpcodeSpec([0, 1], _ANY, o.LoopBufferData),
    o.BAIL_OUT: _OpcodeSpec([1], [BOOL], int),
}


def check_expressions(
    roots: Collection[Expr], in_fused_loop: Container[Expr] = (), trip_count: int = 1
) -> None:
    """Raise `TypeError` unless `roots` and all that they depend on obey `opcodes.py`.

    After loop fusion, pass the expressions that run in a fused loop, and its trip count. Their
    accesses may move along one axis of that length, which is not among their own axes.
    """
    for x in roots:
        _require(x.op in _ROOTS, x, "cannot be a root")
    _check_all(reachable(roots), in_fused_loop, trip_count)


def _check_all(
    nodes: Iterable[Expr], in_fused_loop: Container[Expr], trip_count: int | None
) -> None:
    for x in nodes:
        _check_signature(x)
        if x.op is o.LOOP:
            _check_loop(x)
        if x.op is o.LOOP or x.op is o.LOOP_BUFFER:
            continue
        _check_argument_kinds(x)
        _check_argument_types(x)
        _check_data(x)
        _check_axes(x, trip_count if x in in_fused_loop else None)
        _check_varying(x, x in in_fused_loop)
        _check_bounds(x)


def _check_loop(x: Expr) -> None:
    """Check the body, whose accesses may move along one more axis, as those of a fused loop do."""
    known = {*x.args, *x.data.body}
    for y in x.data.body:
        _require(all(arg in known or arg.is_constant for arg in y.args), y, "is not passed in")
        _require(y.varying == x.varying, y, "should be as varying as its loop")
    _check_all(x.data.body, known, x.data.length)


def _require(holds: object, x: Expr, problem: str) -> None:
    if not holds:
        lines = "".join(f"\n  {each}: {each.dtype}" for each in (*x.args[:4], x))
        raise TypeError(f"ill-formed expression: e{x.id} {problem}{lines}")


def _is_iteration(x: Expr) -> bool:
    return x.op is o.ROUTINE and isinstance(x.data, IterationData)


def _check_signature(x: Expr) -> None:
    arities, dtypes, data = _SPECS[x.op]
    if x.op in o.CONSTANTS:
        data = float if x.dtype in FLOATS else bool if x.dtype is BOOL else int
    elif x.op is o.ADD and x.data is o.UNFUSED:
        dtypes, data = FLOATS, str
    elif _is_iteration(x):
        arities, data = [1], IterationData
    elif isinstance(x.data, StackRoutine):
        arities, dtypes, data = [len(x.data.operand_sizes)], _NUMBERS, type(x.data)
    _require(len(x.args) in arities, x, "has the wrong number of arguments")
    _require(isinstance(x.dtype, ElementType) and x.dtype in dtypes, x, "has the wrong result type")
    _require(type(x.data) is data, x, f"should have data of type {data.__name__}")
    _require(all(arg.builder is x.builder for arg in x.args), x, "uses another kernel's expression")
    _require(all(arg.id < x.id for arg in x.args), x, "is not newer than its arguments")


def _check_argument_kinds(x: Expr) -> None:
    for position, arg in enumerate(x.args):
        if x.op is o.ALLOCATION:
            _require(arg.op in o.STORES, x, "should take stores")
        elif x.op is o.OUTPUT:
            _require(arg.op is o.ALLOCATION, x, "should take an allocation")
        elif x.op is o.ROUTINE or x.op in _ROW_COPIES or (x.op is o.LOAD and position == 0):
            _require(arg.op not in _EFFECTS, x, "should take a buffer")
        else:
            _require(arg.op not in _EFFECTS and arg.op not in o.BUFFERS, x, "should take a value")


def _check_argument_types(x: Expr) -> None:
    found = [arg.dtype for arg in x.args]
    if x.op in o.COMPARISONS:
        is_right = found[0] is found[1]
    elif x.op is o.SELECT:
        is_right = found == [BOOL, x.dtype, x.dtype]
    elif x.op is o.CAST:
        is_right = found[0] is not x.dtype
    elif x.op is o.BITCAST:
        is_right = found[0] is not x.dtype and BYTES[found[0]] == BYTES[x.dtype]
    elif x.op is o.LOAD or x.op is o.STORE or x.op in _ROW_COPIES:
        is_right = found in ([x.dtype], [x.dtype, I64])
    elif isinstance(x.data, StackRoutine):
        is_right = found in ([x.dtype], [x.dtype] * 2, [x.dtype, I32])
    else:
        is_right = all(dtype is x.dtype for dtype in found)
    _require(is_right, x, "has an argument of the wrong type")


def _check_data(x: Expr) -> None:
    """Check what `data` says about the arguments."""
    if x.op is o.SCALE:
        _require(abs(math.frexp(x.data)[0]) == 0.5, x, "should scale by a power of two")
    elif x.op in o.REDUCTIONS:
        _require(x.data and not x.data & ~x.args[0].axes, x, "should reduce axes of its argument")
    elif x.op is o.LIBM_IF_LARGE:
        count = 2 if x.data.function in (o.LibmFunction.POW, o.LibmFunction.FMOD) else 1
        _require(len(x.args) == 2 + count, x, "has the wrong number of arguments")
    elif _is_iteration(x):
        is_typed = {y.dtype for y in x.data.following} == {x.dtype}
        _require(is_typed and x.data.is_active.dtype is BOOL, x, "has a body of the wrong type")
    elif x.op is o.ROUTINE and isinstance(x.data, o.RoutineData):
        count = 2 if x.data.routine is o.Routine.PERMUTE else 1
        _require(len(x.args) == count, x, "has the wrong number of arguments")
    elif x.op is o.OUTPUT:
        wanted = o.ACCUMULATE if x.data.is_summed else o.STORE
        _require(all(s.op is wanted for s in x.args[0].args), x, f"needs {wanted.name}s only")
    elif x.op is o.OUTER_OUTPUT:
        row, column = 1 << x.data.row, 1 << x.data.column
        found = [arg.axes & (row | column) for arg in x.args]
        _require(found == [row, column] * (len(found) // 2), x, "has a factor on the wrong axis")


def _union(axes: Iterable[int]) -> int:
    return functools.reduce(operator.or_, axes, 0)


def _check_axes(x: Expr, trip_count: int | None) -> None:
    """Check `x.axes`. `trip_count` is that of the fused loop in which `x` runs, if there is one."""
    lengths, inherited = x.builder.lengths, _union(arg.axes for arg in x.args)
    if x.op in o.BUFFERS or x.op in o.STANDALONE:
        wanted = 0
    elif x.op is o.LOOP_INDEX:
        wanted = 1 << x.data
    elif x.op in o.REDUCTIONS:
        wanted = inherited & ~x.data
    elif x.op is o.LOAD:
        wanted = x.data.axes | _union(offset.axes for offset in x.args[1:])
    elif x.op in o.STORES:
        _require(not inherited & ~x.data.axes, x, "has an argument with an axis that it lacks")
        wanted = x.data.axes
    else:
        wanted = inherited
    _require(not wanted >> len(lengths), x, "has an axis that the kernel lacks")
    is_access = x.op is o.LOAD or x.op in o.STORES
    if is_access and [lengths[axis] for axis in axes_in(wanted & ~x.axes)] == [trip_count]:
        wanted &= x.axes
    _require(x.axes == wanted, x, f"should have the axes {list(axes_in(wanted))}")


def _check_varying(x: Expr, is_in_fused_loop: bool) -> None:
    found = [arg.varying for arg in x.args]
    if is_in_fused_loop:
        is_right = x.varying or not any(found)
    elif x.op in (o.BATCH_INDEX, o.COPY, o.ACCUMULATE):
        is_right = x.varying
    elif isinstance(x.data, StackRoutine):
        is_right = set(found) == {x.varying}
    elif (x.op is o.ROUTINE and not _is_iteration(x)) or x.op is o.OUTER_OUTPUT:
        is_right = x.varying and all(found)
    elif x.op in _ROW_COPIES:
        is_right = x.varying and all(found[x.op is o.GATHER :])
    elif x.op is o.ALLOCATION:
        is_right = all(varying == x.varying for varying in found)
    elif x.op is o.INPUT or x.op is o.STORE:  # a uniform value may be stored to every lane
        is_right = x.varying or not any(found)
    else:
        is_right = x.varying == any(found)
    _require(is_right, x, "is wrongly marked as " + ("varying" if x.varying else "uniform"))


def _check_bounds(x: Expr) -> None:
    """Check the affine part of each address. Dynamic offsets are checked at run time."""
    if x.op is o.LOAD:
        _require(_is_within(x.data, x.args[0]), x, "reads outside its buffer")
    elif x.op is o.ALLOCATION:
        for store in x.args:
            _require(_is_within(store.data, x), store, "writes outside its allocation")
    elif x.op in _ROW_COPIES:
        rows, offsets = x if x.op is o.GATHER else x.args[0], x.args[1]
        most = min(buffer_size(rows), buffer_size(offsets) * x.data.columns)
        picked = x.data.picked if x.op is o.SCATTER else x.data.size
        _require(picked <= most, x, "reads outside its buffer")
    elif _is_iteration(x):
        states = x.data.copies * len(x.data.following)
        _require(buffer_size(x.args[0]) >= states, x, "reads outside its buffer")
    elif isinstance(x.data, StackRoutine):
        for arg, size in zip(x.args, x.data.operand_sizes):
            _require(buffer_size(arg) >= x.data.items * size, x, "reads outside its buffer")
    elif x.op is o.ROUTINE:
        routine, size, n, columns = x.data
        matrix = n * (columns or n)
        first = n * n + n * (routine is o.Routine.PERMUTE)  # the pivot rows follow the factors
        holds_operands = buffer_size(x.args[0]) >= first and buffer_size(x.args[-1]) >= matrix
        _require(holds_operands, x, "reads outside its buffer")
        _require(size >= matrix + (n + 1) * (routine is o.Routine.LU), x, "writes outside itself")


def _is_within(access: AffineAccess, buffer: Expr) -> bool:
    reaches = [stride * (buffer.builder.lengths[axis] - 1) for axis, stride in access.strides]
    lowest = access.offset + sum(min(reach, 0) for reach in reaches)
    highest = access.offset + sum(max(reach, 0) for reach in reaches)
    return lowest >= 0 and highest < buffer_size(buffer)
