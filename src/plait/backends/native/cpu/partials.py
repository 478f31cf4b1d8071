"""Where a slice of the batch keeps its share of a sum over the batch."""

from plait.backends.native.kernel_ir import I64
from plait.backends.native.llvm.abi import WorkerVariable, load_entry, worker_variable
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody


def partial_sums(code: FunctionBody, buffers: BufferAssignment, partial: str, number: int) -> str:
    """Emit the address of the running slice's sums for output `number`.

    They lie in the slice's memory `partial`. The first slice uses the output itself, to which the
    others are added at the end. Nothing clears them, so the first write must not add.
    """
    start = code.load(worker_variable(code, WorkerVariable.SLICE_START), I64)
    tensor = load_entry(code, buffers.output_entry(number), "ptr")
    own = code.gep(partial, buffers.partial_offsets[number])
    return code.select(code.compare("eq", start, 0), tensor, own, "ptr", 1)
