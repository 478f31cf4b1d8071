"""Writing a `LOOP` stage: a loop that runs the stages of the loop's body for each step."""

from collections.abc import Callable, Sequence

from plait.backends.native.kernel_ir import I64
from plait.backends.native.llvm.buffer_assignment import BufferAssignment
from plait.backends.native.llvm.text import FunctionBody, storage_type, vector_type
from plait.backends.native.scalarize.expr import Expr

# A kernel cannot be interrupted, so it bails out of a while loop that may never end. This
# many instructions take a second or two.
_MOST_INSTRUCTIONS = 2**33
_STEP_INSTRUCTIONS = 20  # besides those of the body


def write_loop(
    code: FunctionBody,
    buffers: BufferAssignment,
    loop: Expr,
    stages: Sequence[tuple[Callable[[], None], bool]],
    instructions: int,
) -> None:
    """Write the stage for `loop`.

    For each stage of its body, `stages` has a function that emits it, and whether it is a loop too.
    A step takes as long as about `instructions` do on a CPU.
    """
    length, reverse, *_ = loop.data
    index, done = buffers.loop_index(code, loop.varying), code.new_name()
    with code.loop(length or _MOST_INSTRUCTIONS // (instructions + _STEP_INSTRUCTIONS)) as steps:
        if length is None:
            runs = code.new_name()
            is_valid = code.assign(f"xor i1 {buffers.has_failed(code, loop.varying)}, true")
            goes_on = code.assign(f"and i1 {is_valid}, {_any(code, buffers, loop.data.carries[0])}")
            code.emit(f"br i1 {goes_on}, label %{runs}, label %{done}")
            code.start_block(runs)
        position = code.sub(length - 1, steps.index) if reverse else steps.index
        is_stale = True
        for write_stage, is_loop in stages:
            if is_stale:
                code.store(position, index, I64)
            write_stage()
            is_stale = is_loop
        for carry, update in loop.data.updates.items():
            _copy(code, buffers, update, carry)
    if length is None:
        buffers.bail_out(code, loop.varying, None)
    code.emit(f"br label %{done}")
    code.start_block(done)


def _width(buffers: BufferAssignment, x: Expr) -> int:
    return buffers.width if x.varying else 1


def _any(code: FunctionBody, buffers: BufferAssignment, flag: Expr) -> str:
    """Emit whether the one bool of the allocation `flag` is true in any lane."""
    width = _width(buffers, flag)
    stored = code.load(buffers.address(code, flag), "i8", width)
    test = code.assign(f"icmp ne {vector_type('i8', width)} {stored}, zeroinitializer")
    return code.any(test, width)


def _copy(code: FunctionBody, buffers: BufferAssignment, source: Expr, target: Expr) -> None:
    """Copy one allocation to another, unless they are the same memory."""
    if buffers.base_and_offset(source) != buffers.base_and_offset(target):
        dtype, width = storage_type(source.dtype), _width(buffers, source)
        ends = [(buffers.address(code, x), buffers.element_bytes(x)) for x in (source, target)]
        for i in code.each_element(source.data.size):
            old, new = (code.gep(start, i, pitch) for start, pitch in ends)
            code.store(code.load(old, dtype, width), new, dtype, width)
