"""A kernel's grids, memory and parameters, and the generated Python that starts it."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.backends.calls import symbols_of
from plait.backends.native.cuda.codegen import (
    EXAMPLES,
    FIXED_PARAMETERS,
    SUMS,
    UNIFORM,
    LaunchInfo,
)
from plait.backends.native.cuda.outputs import PARTIAL_BYTES
from plait.backends.native.cuda.threads import BLOCK, WARP
from plait.backends.native.kernel_ir import KernelIR
from plait.backends.native.launching import LayoutCheck, packed_number
from plait.backends.native.llvm.buffer_assignment import rounded_up
from plait.backends.native.partition.plan import Kernel
from plait.ir import Value
from plait.ir.sizes import SCOPE, code_of, compiled, tuple_code
from plait.ir.substitution import env_of

_MOST_SCRATCH_BYTES = 2**29  # a batch that needs more takes several launches
_LARGEST_SPREAD_BATCH = 8192  # up to which each warp is a block, so that more cores have work
_PREPARED_CALLS = 1024

# Starts an entry, given its name, the blocks, the threads in each, and `cuLaunchKernel`'s pointers.
Start = Callable[[str, int, int, int], None]
Enqueue = Callable[..., tuple[Tensor, ...] | None]


class _PreparedLaunch(NamedTuple):
    """All of a call that depends only on the sizes."""

    shapes: list[tuple[int, ...]]  # of the outputs
    batch: int
    numbers: list[bytes]
    scratch: int  # its offset in the memory, which starts with the uniform values
    partial: int  # likewise, of the partial sums
    memory_bytes: int
    grids: list[tuple[str, int, int, int]]  # the entry, the first example, blocks and threads


def enqueuer(
    kernel: Kernel, info: LaunchInfo, inputs: Sequence[Value], device: torch.device
) -> Enqueue:
    """Return `enqueue(start, flags, *tensors)`, which starts the kernel and returns its outputs.

    `tensors` are for `inputs`, and `flags` are the two addresses for failures. It returns None if a
    tensor is empty or is not plain memory. Two threads must not call it at once.
    """
    graph, kernel_ir, types = kernel.graph, kernel.kernel_ir, [x.type for x in inputs]
    assert isinstance(kernel_ir, KernelIR)
    sizes = [types, graph.output_types, kernel.batch, kernel.numbers]
    env, count = env_of(sizes), FIXED_PARAMETERS + len(kernel_ir.inputs) + len(graph.outputs)
    shapes = [", ".join(tuple_code(x.shape) for x in side) for side in (inputs, graph.outputs)]
    numbers = ", ".join(code_of(number) for number, _ in kernel.numbers)
    evaluate = compiled(f"([{shapes[0]}], [{shapes[1]}], {code_of(kernel.batch)}, [{numbers}])")

    @lru_cache(_PREPARED_CALLS)
    def prepared(*values: int) -> _PreparedLaunch | None:
        given, made, batch, scalars = evaluate(env.bound.values if env else ())
        if not all(map(math.prod, [(batch,), *given, *made])):
            return None
        packed = [packed_number(x, dtype) for x, (_, dtype) in zip(scalars, kernel.numbers)]
        return _PreparedLaunch(made, batch, packed, *_memory_and_grids(info, batch))

    words = (ctypes.c_uint64 * count)()
    pointers = (ctypes.c_uint64 * count)(*(ctypes.addressof(words) + 8 * i for i in range(count)))
    formats = ["8s" if i - FIXED_PARAMETERS in kernel_ir.by_value else "Q" for i in range(count)]
    layout = LayoutCheck(types)
    scope: dict[str, Any] = {
        **SCOPE,
        **{f"dtype{i}": y.dtype for i, y in enumerate(graph.outputs)},
        "bound": env and env.bound,
        "layout": layout,
        "prepared": prepared,
        "empty": torch.empty,
        "zeros": torch.zeros,
        "uint8": torch.uint8,
        "device": device,
        "packed_number": packed_number,
        "pack_into": struct.Struct("".join(formats)).pack_into,
        "words": words,
        "pointers": pointers,
    }
    xs, ys = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(len(graph.outputs))]
    given, results = ("".join(name + ", " for name in names) for names in (xs, ys))
    operands = "".join(
        f"packed_number({x}.item(), {x}.dtype), "
        if i in kernel_ir.by_value
        else f"{x}.data_ptr(), "
        for i, x in enumerate(xs[inputs.index(value)] for value in graph.inputs)
    )
    allocators = ["zeros" if i in dict(kernel_ir.scattered) else "empty" for i in range(len(ys))]
    lines = [
        *["s = bound.values"] * bool(env),
        f"call = prepared({', '.join(f's[{i}]' for i in symbols_of(sizes))})",
        "if call is None: return None",
        f"if not ({' and '.join([f'layout.matches({given})', *layout.size_tests(xs)])}):",
        f" if (plain := layout.in_plain_memory(({given}))) is None: return None",
        f" [{given}] = plain",
        f"if 0 in (operands := ({operands})): return None",
        "shapes, batch, numbers, scratch, partial, size, grids = call",
        *[
            f"{y} = {allocate}(shapes[{i}], dtype=dtype{i}, device=device)"
            for i, (y, allocate) in enumerate(zip(ys, allocators))
        ],
        # PyTorch gives this memory again only to later work on the same stream.
        "at = size and (memory := empty(size, dtype=uint8, device=device)).data_ptr()",
        "pack_into(words, 0, 0, batch, at, at + scratch, at + partial, *flags, *operands,",
        f" *numbers, {''.join(y + '.data_ptr(), ' for y in ys)})",
        "for name, words[0], blocks, threads in grids:",
        f" start(name, blocks, threads, {ctypes.addressof(pointers)})",
        f"return ({results})",
    ]
    code = "\n ".join([f"def enqueue(start, flags, {given}):", *lines])
    exec(compile(code, "<plait kernel>", "exec"), scope)
    return scope["enqueue"]


def _memory_and_grids(
    info: LaunchInfo, batch: int
) -> tuple[int, int, int, list[tuple[str, int, int, int]]]:
    """Return the last four fields of a `_PreparedLaunch`."""
    warps, warps_per_block = -(-batch // WARP), BLOCK // WARP
    chunk = BLOCK * max(1, _MOST_SCRATCH_BYTES // max(1, warps_per_block * info.scratch_bytes))
    scratch = rounded_up(info.shared_bytes, 4 * WARP) * (UNIFORM in info.entries)
    partial = scratch + min(warps, chunk // WARP) * info.scratch_bytes
    threads = WARP if batch <= _LARGEST_SPREAD_BATCH else BLOCK
    grids = [
        (UNIFORM, 0, 1, BLOCK),
        *[
            (EXAMPLES, first, -(-min(chunk, batch - first) // threads), threads)
            for first in range(0, batch, chunk)
        ],
        (SUMS, 0, info.summed_elements, BLOCK),
    ]
    size = partial + warps * info.summed_elements * PARTIAL_BYTES
    return scratch, partial, size, [grid for grid in grids if grid[0] in info.entries]
