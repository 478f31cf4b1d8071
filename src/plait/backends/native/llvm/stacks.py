"""Writing a `StackRoutine`: a function for one item, and the loops that call it."""

from collections.abc import Callable

from plait.backends.native.kernel_ir import BYTES
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.exponential import write_exponential
from plait.backends.native.llvm.order import write_move, write_sort
from plait.backends.native.llvm.qr import write_qr
from plait.backends.native.llvm.substitution import write_substitution
from plait.backends.native.llvm.text import FunctionBody
from plait.backends.native.llvm.vectors import LaneArray
from plait.backends.native.scalarize.exponential import ExponentialRoutine
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.order import MoveRoutine, SortRoutine
from plait.backends.native.scalarize.qr import QrRoutine
from plait.backends.native.scalarize.substitution import SubstitutionRoutine

# A writer takes the routine, the target, and arrays for the workspace, the result and each operand.
_WRITERS: dict[type, Callable[..., None]] = {
    SortRoutine: write_sort,
    MoveRoutine: write_move,
    ExponentialRoutine: write_exponential,
    QrRoutine: write_qr,
    SubstitutionRoutine: write_substitution,
}


def write_stack_routine(code: FunctionBody, buffers: BufferAssignment, x: Expr) -> None:
    """Write the stage that computes `x`, a `ROUTINE` whose data is a `StackRoutine`.

    A block that is wider than a register is taken in parts, so that every vector is one register.
    """
    routine, lanes = x.data, buffers.width if x.varying else 1
    width = min(lanes, buffers.target.vector_bytes // BYTES[x.dtype])
    arrays, sizes = (x, *x.args), (routine.result_size, *routine.operand_sizes)
    starts = [buffers.address(code, each) for each in arrays]
    pitch = width * BYTES[x.dtype]
    workspace = buffers.workspace(code, routine.workspace * pitch, x.varying)
    with code.for_range(routine.items) as item, code.for_range(lanes, step=width) as lane:
        pointers = [
            code.gep(code.gep(start, item, size * buffers.element_bytes(y)), lane, BYTES[y.dtype])
            for y, start, size in zip(arrays, starts, sizes)
        ]
        with code.shared([workspace, *pointers]) as (body, names, _):
            _WRITERS[type(routine)](
                routine,
                buffers.target,
                LaneArray(body, names[0], x.dtype, width, pitch),
                *[
                    LaneArray(body, name, y.dtype, width, buffers.element_bytes(y))
                    for y, name in zip(arrays, names[1:])
                ],
            )
