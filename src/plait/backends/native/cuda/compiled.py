"""The PTX for a `KernelIR`: from memory, else from disk, else from the compiler."""

import json
from functools import lru_cache
from typing import Any

import torch

from plait.backends.native import disk
from plait.backends.native.cuda.codegen import LaunchInfo, generate
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.llvm.binding import llvm, lock, parsed, target_machine
from plait.backends.native.llvm.cache_keys import cache_key, has_only_own_rules
from plait.backends.native.target import Target, gpu

_ANY_GPU = gpu(torch.device("cuda"))


class PtxKernel:
    """A kernel's `info`, which is found at once, and its `ptx`, which is compiled lazily."""

    def __init__(self, kernel_ir: KernelIR) -> None:
        self._key, self._is_storable = cache_key(kernel_ir, _ANY_GPU), has_only_own_rules(kernel_ir)
        self._text = self._ptx = ""
        if stored := disk.read(self._key):
            fields, self._ptx = json.loads(stored)
            self.info = LaunchInfo(*fields)
        else:
            self._text, self.info = generate(kernel_ir, _ANY_GPU)

    @property
    def ptx(self) -> str:
        with lock:
            if not self._ptx:
                self._text, self._ptx = "", to_ptx(self._text, _ANY_GPU)
                if self._is_storable:
                    disk.write(self._key, json.dumps([self.info, self._ptx]).encode())
        return self._ptx


@lru_cache(maxsize=256)
def compiled(kernel_ir: KernelIR) -> PtxKernel:
    """Return the `PtxKernel`, from a cache of the most recently used."""
    return PtxKernel(kernel_ir)


def to_ptx(text: str, target: Target) -> str:
    """Compile LLVM IR to PTX."""
    with lock:
        machine = target_machine(target, opt=2)
        with optimized(text, target, machine) as module:
            return machine.emit_assembly(module)


def optimized(text: str, target: Target, machine: Any) -> Any:
    """Parse LLVM IR and run the standard passes, which move what they can into registers."""
    module, options = parsed(text, target, machine), llvm().create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm().create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
