"""The machine code for a `KernelIR`: from memory, else from disk, else from the compiler."""

import struct
from collections.abc import Callable
from functools import lru_cache

from plait.backends.native import disk
from plait.backends.native.cpu import jit
from plait.backends.native.cpu.codegen import KernelInfo, generate
from plait.backends.native.cpu.scatters import generate_scatter
from plait.backends.native.cpu.stencils import generate_stencil
from plait.backends.native.kernel_ir import KernelIR, RowScatter
from plait.backends.native.llvm.cache_keys import cache_key, has_only_own_rules
from plait.backends.native.stencil_ir import StencilIR
from plait.backends.native.target import Target
from plait.ir.threads import cached_property

_HEADER = struct.Struct(f"<{len(KernelInfo._fields)}q")


class CompiledKernel:
    """A kernel's `info`, which is found at once, and its `function`, which is compiled lazily.

    Partitioning needs the `info` of kernels that it may then reject, so LLVM runs only on first
    use.
    """

    def __init__(self, kernel_ir: KernelIR | RowScatter | StencilIR, target: Target) -> None:
        self._target = target
        self._key = cache_key(kernel_ir, target)
        self._is_storable = not isinstance(kernel_ir, KernelIR) or has_only_own_rules(kernel_ir)
        self._source: str | bytes  # LLVM IR, or object code
        if stored := disk.read(self._key):
            self._source, self.info = (
                stored[_HEADER.size :],
                KernelInfo(*_HEADER.unpack_from(stored)),
            )
        elif isinstance(kernel_ir, RowScatter):
            self._source, self.info = generate_scatter(kernel_ir, target)
        elif isinstance(kernel_ir, StencilIR):
            self._source, self.info = generate_stencil(kernel_ir, target)
        else:
            self._source, self.info = generate(kernel_ir, target)

    @cached_property
    def function(self) -> Callable[[bytes], int]:
        """The entry point. It takes the packed table, and returns nonzero for a bailout."""
        code = self._source
        if isinstance(code, str):
            code = self._source = jit.assemble(code, self._target)
            if self._is_storable:
                disk.write(self._key, _HEADER.pack(*self.info) + code)
        return jit.link(code, self._target)


@lru_cache(maxsize=256)
def compiled(kernel_ir: KernelIR | RowScatter | StencilIR, target: Target) -> CompiledKernel:
    """Return the `CompiledKernel`, from a cache of the most recently used."""
    return CompiledKernel(kernel_ir, target)
