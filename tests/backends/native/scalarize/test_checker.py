"""The checker rejects malformed expressions. `conftest.py` runs it on every kernel of the tests."""

import pytest

from plait.backends.native.kernel_ir import BOOL, F32, F64, I32, I64
from plait.backends.native.scalarize import opcodes as o
from plait.backends.native.scalarize.accesses import AffineAccess, dense_access, load
from plait.backends.native.scalarize.checker import _SPECS, check_expressions
from plait.backends.native.scalarize.expr import ExprBuilder

ROW, COLUMN = 0, 1  # axes, of lengths 3 and 4


def small_kernel():
    """Return, by name, the expressions of a well-formed kernel with most kinds of opcode."""
    builder = ExprBuilder([3, 4])

    def new(op, args, data, dtype=F32, axes=0):
        return builder.create(op, tuple(args), data, dtype, axes, True)

    buffer = new(o.INPUT, [], o.InputData(0, 12))
    column = load(buffer, AffineAccess(0, ((ROW, 4),)))
    row = load(buffer, AffineAccess(3, ((COLUMN, -1),)))
    index = builder.intern(o.LOOP_INDEX, (), I64, ROW, 1 << ROW)
    gathered = load(buffer, AffineAccess(0), index)
    constant = builder.const(0.3, F32)
    product = column * row
    total = builder.intern(o.REDUCE_SUM, (product,), F32, 1 << COLUMN, 1 << ROW)
    scaled, test = total * 2, total < constant
    cast = builder.cast(index, F32)
    bits = builder.intern(o.BITCAST, (cast,), I32)
    libm_data = o.LibmData(o.LibmFunction.SIN, 1e5)
    sine = builder.intern(o.LIBM_IF_LARGE, (scaled, gathered, gathered), F32, libm_data)
    select = test.where(sine, cast)
    routine = new(o.ROUTINE, [buffer], o.RoutineData(o.Routine.CHOLESKY, 9, 3))
    added = select + load(routine, AffineAccess(8))
    store = new(o.STORE, [added], dense_access(added), axes=1 << ROW)
    allocation = new(o.ALLOCATION, [store], o.AllocationData(3, False))
    output = new(o.OUTPUT, [allocation], o.OutputData(0, 0, False))
    outer = new(o.OUTER_OUTPUT, [column, row], o.OuterOutputData(1, 0, False, ROW, COLUMN))
    bailout = builder.intern(o.BAIL_OUT, (bits < 0,), BOOL, 0)
    roots = [output, outer, bailout]
    foreign = ExprBuilder([3, 4]).const(0.3, F32)
    return locals()


# The expression to damage, its new fields, and the complaint. Arguments are given by name.
DAMAGE = {
    "too_few_arguments": ("product", {"args": ["row"]}, "number of arguments"),
    "an_unpaired_factor": ("outer", {"args": ["column", "row", "row"]}, "number of arguments"),
    "arguments_of_another_libm_function": (
        "sine",
        {"data": o.LibmData(o.LibmFunction.FMOD, 1e5)},
        "number of arguments",
    ),
    "operands_of_another_routine": ("routine", {"args": ["buffer"] * 2}, "number of arguments"),
    "a_comparison_that_gives_a_float": ("test", {"dtype": F32}, "result type"),
    "a_string_for_an_element_type": ("product", {"dtype": "float"}, "result type"),
    "operands_of_another_type": ("product", {"dtype": F64}, "argument of the wrong type"),
    "a_comparison_across_types": ("test", {"args": ["total", "index"]}, "of the wrong type"),
    "a_selection_by_a_float": ("select", {"args": ["sine", "sine", "cast"]}, "of the wrong type"),
    "a_cast_to_the_same_type": ("cast", {"dtype": I64}, "of the wrong type"),
    "a_bitcast_to_another_size": ("bits", {"dtype": I64}, "of the wrong type"),
    "a_float_offset": ("gathered", {"args": ["buffer", "column"]}, "of the wrong type"),
    "an_int_in_a_float_constant": ("constant", {"data": 3}, "data of type float"),
    "data_on_arithmetic": ("product", {"data": 1}, "data of type NoneType"),
    "a_tuple_for_an_access": ("row", {"data": (0, ())}, "data of type AffineAccess"),
    "an_inexact_scale": ("scaled", {"data": 3.0}, "power of two"),
    "a_sum_over_an_absent_axis": ("total", {"args": ["column"]}, "reduce axes of its argument"),
    "stores_in_a_batch_sum": ("output", {"data": o.OutputData(0, 0, True)}, "ACCUMULATEs only"),
    "exchanged_factors": ("outer", {"args": ["row", "column"]}, "on the wrong axis"),
    "arithmetic_on_a_buffer": ("product", {"args": ["buffer", "row"]}, "should take a value"),
    "a_value_in_an_allocation": ("allocation", {"args": ["added"]}, "should take stores"),
    "a_value_as_an_output": ("output", {"args": ["added"]}, "should take an allocation"),
    "a_value_as_a_root": ("outer", {"op": o.LOAD}, "cannot be a root"),
    "an_axis_too_few": ("product", {"axes": 1 << ROW}, r"the axes \[0, 1\]"),
    "a_sum_that_keeps_its_axis": ("total", {"axes": 0b11}, r"the axes \[0\]"),
    "a_load_without_its_offsets_axis": ("gathered", {"axes": 0}, r"the axes \[0\]"),
    "a_buffer_with_an_axis": ("buffer", {"axes": 1}, r"the axes \[\]"),
    "an_unknown_axis": ("index", {"data": 2, "axes": 4}, "axis that the kernel lacks"),
    "a_row_stored_to_one_element": ("store", {"data": AffineAccess(0)}, "axis that it lacks"),
    "a_uniform_product_of_varying_values": ("product", {"varying": False}, "marked as uniform"),
    "a_varying_constant": ("constant", {"varying": True}, "marked as varying"),
    "a_uniform_store_of_a_varying_value": ("store", {"varying": False}, "marked as uniform"),
    "a_uniform_allocation": ("allocation", {"varying": False}, "marked as uniform"),
    "a_uniform_routine": ("routine", {"varying": False}, "marked as uniform"),
    "a_newer_argument": ("product", {"args": ["column", "sine"]}, "not newer"),
    "a_foreign_argument": ("test", {"args": ["total", "foreign"]}, "another kernel"),
    "a_load_past_the_end": ("column", {"data": AffineAccess(4, ((ROW, 4),))}, "reads outside"),
    "a_load_before_the_start": ("row", {"data": AffineAccess(2, ((COLUMN, -1),))}, "reads outside"),
    "a_store_past_the_end": ("allocation", {"data": o.AllocationData(2, False)}, "writes outside"),
    "a_routine_with_a_short_operand": (
        "routine",
        {"data": o.RoutineData(o.Routine.CHOLESKY, 16, 4)},
        "reads outside",
    ),
    "no_room_for_pivots": (
        "routine",
        {"data": o.RoutineData(o.Routine.LU, 9, 3)},
        "writes outside",
    ),
}


@pytest.mark.parametrize(("name", "fields", "complaint"), DAMAGE.values(), ids=DAMAGE)
def test_a_malformed_expression_is_rejected(name, fields, complaint):
    kernel = small_kernel()
    check_expressions(kernel["roots"])
    for field, value in fields.items():
        setattr(kernel[name], field, tuple(map(kernel.get, value)) if field == "args" else value)
    with pytest.raises(TypeError, match=complaint):
        check_expressions(kernel["roots"])


def test_a_store_is_not_a_buffer():
    kernel = small_kernel()
    test = load(kernel["store"], AffineAccess(0)) < 0
    with pytest.raises(TypeError, match="should take a buffer"):
        check_expressions([kernel["builder"].intern(o.BAIL_OUT, (test,), BOOL, 0)])


def test_only_a_fused_loop_of_the_right_length_supplies_an_axis():
    kernel = small_kernel()
    builder, access = kernel["builder"], kernel["column"].data
    element = builder.create(o.LOAD, (kernel["buffer"],), access, F32, 0, True)
    roots = [builder.intern(o.BAIL_OUT, (element < 0,), BOOL, 0)]
    check_expressions(roots, {element}, trip_count=3)
    for in_fused_loop, trip_count in ({element}, 4), ((), 3):
        with pytest.raises(TypeError, match="should have the axes"):
            check_expressions(roots, in_fused_loop, trip_count)


def test_every_opcode_has_an_alias_and_a_specification():
    assert [getattr(o, opcode.name) for opcode in o.Opcode] == list(o.Opcode)
    assert set(_SPECS) == set(o.Opcode)
