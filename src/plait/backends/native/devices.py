"""What differs between the CPU and a GPU, for the code that plans a graph and runs its parts."""

from collections.abc import Sequence

import torch

from plait.backends.native.cpu import compiled as cpu_code
from plait.backends.native.cpu.launch import launcher
from plait.backends.native.cuda import compiled as gpu_code
from plait.backends.native.cuda.codegen import FIXED_PARAMETERS
from plait.backends.native.cuda.launch import Launcher
from plait.backends.native.cuda.threads import WARP
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.partition import cost
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.scalarize.expr import TooLarge
from plait.backends.native.target import Target, gpu, host
from plait.ir import Value
from plait.ops.base import Runner

_MOST_WORKER_BYTES = 64 * 2**20
_MOST_THREAD_BYTES = 2**17  # of scratch
_MOST_STACK_BYTES = 2**12  # which the driver reserves for every thread that the GPU can hold
_MOST_PARAMETERS = 512  # 4 KB of them
_INSTRUCTIONS_PER_SCRATCH_BYTE = 4
_TOO_LARGE = "one example's values are too large for a kernel's scratch"


def target_for(device: torch.device) -> Target:
    return gpu(device) if device.type == "cuda" else host()


def analyse(target: Target, kernel_ir: KernelIR) -> tuple[float, float] | str:
    """Return a kernel's instructions per example and per call, or why it cannot be used."""
    try:
        return _analyse_on_gpu(kernel_ir) if target.is_gpu else _analyse_on_cpu(kernel_ir, target)
    except TooLarge:
        return "its kernel would take too long to compile"


def _analyse_on_cpu(kernel_ir: KernelIR, target: Target) -> tuple[float, float] | str:
    info = cpu_code.compiled(kernel_ir, target).info
    if info.worker_bytes > _MOST_WORKER_BYTES:
        return _TOO_LARGE
    block = info.block_instructions + cost.spilling(info.worker_bytes)
    return block / info.width, info.uniform_instructions


def _analyse_on_gpu(kernel_ir: KernelIR) -> tuple[float, float] | str:
    if FIXED_PARAMETERS + len(kernel_ir.inputs) + len(kernel_ir.outputs) > _MOST_PARAMETERS:
        return "its kernel would take too many tensors"
    info = gpu_code.compiled(kernel_ir).info
    scratch = info.scratch_bytes / WARP
    if scratch > _MOST_THREAD_BYTES or info.temporary_bytes > _MOST_STACK_BYTES:
        return _TOO_LARGE
    each = info.thread_instructions + scratch * _INSTRUCTIONS_PER_SCRATCH_BYTE
    return each, info.uniform_instructions


def kernel_runner(
    kernels: Sequence[Kernel], inputs: Sequence[Value], outputs: Sequence[Value], target: Target
) -> Runner:
    """Return a function that runs some kernels as one native call. A GPU takes one at a time."""
    if not target.is_gpu:
        return launcher(kernels, inputs, outputs, target)
    (kernel,) = kernels
    return Launcher(kernel, inputs, outputs, target)
