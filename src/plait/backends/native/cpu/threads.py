"""Dividing a kernel's batch among PyTorch's OpenMP threads."""

import ctypes
import os
from functools import cache, lru_cache
from typing import Any

import torch

from plait import _torch
from plait.backends.native.cpu.codegen import KernelInfo
from plait.backends.native.llvm.abi import TableEntry
from plait.ir.threads import forks

_INSTRUCTIONS_PER_THREAD = 60_000  # below this, waking a thread costs more than it saves
_INSTRUCTIONS_PER_AWAKE_THREAD = 25_000  # and below this, so does passing it cache lines
_SLICES_PER_THREAD = 8  # or fewer, if clearing and adding their partial sums would be costly
_TABLE_BYTES_PER_INSTRUCTION = 4  # that a thread may clear and add, for each of its own work
_LONGEST_SUM = 1024  # blocks in one running sum, whose rounding error grows with its length
_MOST_PARTIAL_BYTES = 32 * 2**20


def address_of(function: Any) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def team_functions() -> tuple[int, ...]:
    """Return the addresses of the functions that a team needs, or zeros if one is missing."""
    try:
        openmp, libc = ctypes.CDLL(_torch.extension_file), _c_library()
        give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else libc.sched_yield
        functions = openmp.GOMP_parallel, openmp.omp_get_thread_num, openmp.omp_get_wtime, give_way
        return tuple(map(address_of, functions))
    except (OSError, AttributeError):
        return 0, 0, 0, 0


def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


@cache
def library_functions() -> tuple[int, ...]:
    """Return the table's entries from `TableEntry.SIN` on."""
    names = [entry.name.lower() for entry in TableEntry if entry >= TableEntry.SIN]
    return tuple(address_of(_c_library()[name]) for name in names)


@lru_cache(maxsize=1024)
def divide_work(
    info: KernelInfo, batch: int, available: int, is_awake: bool = False, table_bytes: int = 0
) -> tuple[int, int, int]:
    """Return how many slices and threads to use, and how many bytes of memory that takes.

    `is_awake` says that the threads are polling for work already, as between a loop's steps.
    `table_bytes` are those of the outputs that it scatters to, which each further slice copies.
    """
    blocks = -(-batch // info.width)
    least = _INSTRUCTIONS_PER_AWAKE_THREAD if is_awake else _INSTRUCTIONS_PER_THREAD
    worthwhile = (
        blocks * info.block_instructions // max(least, table_bytes // _TABLE_BYTES_PER_INSTRUCTION)
    )
    threads = max(1, min(available, blocks, worthwhile)) if all(team_functions()) else 1
    affordable = blocks * info.block_instructions // threads
    # A stolen slice of a loop's step takes its carries to another cache, and back in the next step.
    affordable //= max(4 * (info.partial_bytes + table_bytes), 4 * least * is_awake, 1)
    slices = threads * max(1, min(_SLICES_PER_THREAD, affordable)) if threads > 1 else 1
    if info.partial_bytes:
        for_accuracy = min(blocks // _LONGEST_SUM, _MOST_PARTIAL_BYTES // info.partial_bytes)
        if table_bytes:
            for_accuracy = min(for_accuracy, blocks * info.block_instructions // table_bytes)
        slices = max(slices, for_accuracy // threads * threads)
    slices = min(slices, blocks)
    size = info.shared_bytes + threads * info.worker_bytes + slices * info.partial_bytes
    return slices, threads, size + (slices - 1) * table_bytes


def available_threads() -> int:
    """Return how many threads a kernel may use."""
    # OpenMP's threads do not survive a fork, and the child would wait for them for ever.
    return 1 if forks else torch.get_num_threads()
