"""A thread's place in the grid, and barriers, as NVPTX's intrinsics."""

from plait.backends.native.llvm.text import FunctionBody

WARP = 32  # threads that run together
BLOCK = 128  # the most threads in a block


def special_register(code: FunctionBody, name: str) -> str:
    """Emit `tid`, `ntid` or `ctaid`: the thread in its block, the block's size, or the block."""
    function = f"i32 @llvm.nvvm.read.ptx.sreg.{name}.x()"
    code.module.declare(function)
    return code.assign(f"zext i32 {code.assign(f'call {function}')} to i64")


def sync_warp(code: FunctionBody) -> None:
    """Emit a barrier that every thread of the warp must reach."""
    code.module.declare("void @llvm.nvvm.bar.warp.sync(i32)")
    code.emit("call void @llvm.nvvm.bar.warp.sync(i32 -1)")


def sync_block(code: FunctionBody) -> None:
    """Emit a barrier that every thread of the block must reach."""
    code.module.declare("void @llvm.nvvm.barrier0()")
    code.emit("call void @llvm.nvvm.barrier0()")


def on_chip_memory(code: FunctionBody, name: str, size: int) -> str:
    """Emit the address of `size` bytes that a block's threads share: CUDA's `__shared__` memory."""
    code.module.add_global(f"@{name} = internal addrspace(3) global [{size} x i8] undef, align 8")
    return code.assign(f"addrspacecast ptr addrspace(3) @{name} to ptr")
