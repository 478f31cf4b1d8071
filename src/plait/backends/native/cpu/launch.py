"""Calling a kernel on tensors, on PyTorch's threads."""

import ctypes
import operator
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import aten
from plait.backends.native.cpu import memory
from plait.backends.native.cpu.codegen import KernelInfo
from plait.backends.native.cpu.compiled import CompiledKernel
from plait.backends.native.cpu.oversubscription import OversubscriptionMonitor
from plait.backends.native.llvm.abi import TableEntry
from plait.backends.native.partition.cost import INSTRUCTION
from plait.backends.native.partition.plan import Kernel
from plait.ir import Graph
from plait.ops.base import Runner

_INSTRUCTIONS_PER_THREAD = 60_000  # below this, waking a thread costs more than it saves
_SLICES_PER_THREAD = 8  # or fewer, if clearing and adding their partial sums would be costly
_LONGEST_SUM = 1024  # blocks in one running sum, whose rounding error grows with its length
_MOST_PARTIAL_BYTES = 32 * 2**20
_address = Tensor.data_ptr

# OpenMP's threads do not survive a fork, and the child would wait for them for ever.
_was_forked: list[bool] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _was_forked.append(True))


def address_of(function: Any) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _openmp() -> tuple[int, int]:
    """Return the addresses of two functions in PyTorch's OpenMP runtime, or zeros without one."""
    try:
        library = ctypes.CDLL(_torch.extension_file)
        return address_of(library.GOMP_parallel), address_of(library.omp_get_thread_num)
    except (OSError, AttributeError):
        return 0, 0


@cache
def _functions() -> tuple[int, ...]:
    """Return the table's entries from `TableEntry.PARALLEL` on."""
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    names = [entry.name.lower() for entry in TableEntry if entry >= TableEntry.SIN]
    return *_openmp(), *[address_of(library[name]) for name in names]


def _divide_work(info: KernelInfo, batch: int, available: int) -> tuple[int, int, int]:
    """Return how many slices and threads to use, and how many bytes of memory that takes."""
    blocks = -(-batch // info.width)
    worthwhile = blocks * info.block_instructions // _INSTRUCTIONS_PER_THREAD
    threads = max(1, min(available, blocks, worthwhile)) if all(_openmp()) else 1
    affordable = blocks * info.block_instructions // threads // (4 * info.partial_bytes + 1)
    slices = threads * max(1, min(_SLICES_PER_THREAD, affordable)) if threads > 1 else 1
    if info.partial_bytes:
        for_accuracy = min(blocks // _LONGEST_SUM, _MOST_PARTIAL_BYTES // info.partial_bytes)
        slices = max(slices, for_accuracy // threads * threads)
    slices = min(slices, blocks)
    size = info.shared_bytes + threads * info.worker_bytes + slices * info.partial_bytes
    return slices, threads, size


def table_head(kernel: Kernel, compiled_kernel: CompiledKernel) -> tuple[list[Any], object]:
    """Return a table's entries before the tensors' addresses, and an object to keep alive."""
    available = 1 if _was_forked else torch.get_num_threads()
    slices, threads, size = _divide_work(compiled_kernel.info, kernel.batch, available)
    scratch, holder = memory.scratch(size)
    return [kernel.batch, slices, threads, scratch, 0, *_functions()], holder


def _on_aten(graph: Graph) -> Runner:
    """Return a function that runs a kernel's graph on ATen.

    A kernel may take one value twice, or both take and compute it, with the lanes along different
    axes. A graph must define each value once, so the repeats are dropped.
    """
    positions = {x: i for i, x in enumerate(graph.inputs)}
    nodes = [node for node in graph.nodes if positions.keys().isdisjoint(node.outputs)]
    run = aten.build(Graph(positions, nodes, graph.outputs))
    return lambda *inputs: tuple(
        y.contiguous() for y in run(*[inputs[i] for i in positions.values()])
    )


def launcher(kernel: Kernel, compiled_kernel: CompiledKernel) -> Runner:
    """Return a function that calls the kernel on tensors, and returns new contiguous ones."""
    graph, batch, function = kernel.graph, kernel.batch, compiled_kernel.function
    expected = [(torch.Size(x.shape), x.dtype) for x in graph.inputs]
    allocators = [memory.allocator(y.type) for y in graph.outputs]
    pack_table = struct.Struct(f"{len(TableEntry) + len(expected) + len(allocators)}Q").pack
    functions = _functions()
    info = compiled_kernel.info
    divide_work = cache(lambda available: _divide_work(info, batch, available))
    instructions = info.uniform_instructions + batch / info.width * info.block_instructions
    monitor = OversubscriptionMonitor(instructions * INSTRUCTION * 1e-9)
    # ATen runs for tensors that are not plain memory, and after a bailout, to raise its own error.
    fallback = cache(lambda: _on_aten(graph))
    # A quick test that inputs are laid out like the latest ones that needed no copy.
    matches_latest: Callable[..., bool] | None = None

    def in_plain_memory(inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the inputs as contiguous CPU memory, or None if the kernel cannot take them."""
        nonlocal matches_latest
        plain = []
        for x, (shape, dtype) in zip(inputs, expected, strict=True):
            if x.shape != shape or x.dtype is not dtype or not x.is_cpu:
                return None
            plain.append(
                x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()
            )
            try:
                plain[-1].data_ptr()
            except RuntimeError:  # it has no storage, as under `is_grads_batched`
                return None
        if all(map(operator.is_, plain, inputs)) and len(set(map(id, plain))) == len(plain):
            matches_latest = _torch.likeness_test(plain)
        return plain

    def launch(*inputs: Any) -> tuple[Tensor, ...]:
        matches = matches_latest
        plain = inputs if matches and matches(*inputs) else in_plain_memory(inputs)
        if plain is None:
            return fallback()(*inputs)
        outputs = tuple(map(operator.call, allocators))
        addresses = [*map(_address, plain), *map(_address, outputs)]
        if 0 in addresses:
            return fallback()(*inputs)
        slices, threads, size = divide_work(1 if _was_forked else torch.get_num_threads())
        scratch, _holder = memory.scratch(size)
        if threads == 1:
            bailout = function(pack_table(batch, slices, 1, scratch, 0, *functions, *addresses))
        else:
            rest = scratch, 0, *functions, *addresses
            bailout = monitor.call(
                lambda team: function(pack_table(batch, slices, team, *rest)), threads
            )
        return fallback()(*inputs) if bailout else outputs

    return launch
