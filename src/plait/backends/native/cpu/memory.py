"""Memory that is reused between calls: scratch, and a pool for large results.

Fresh pages cost a page fault each, which for a large result takes longer than computing it.
"""

import functools
import math
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.backends.native.kernel_ir import ELEMENT_TYPES
from plait.ir import Type
from plait.ir.sizes import code_of, is_symbolic, tuple_code

SMALLEST_POOLED = 128 * 1024
MOST_POOLED_BYTES = 512 * 2**20
_MOST_BLOCKS = 64
_MOST_KEPT_SCRATCH = 64 * 2**20
_ALIGNMENT = 64
_ELEMENTS = {dtype: np.dtype(str(dtype).removeprefix("torch.")) for dtype in ELEMENT_TYPES}


def _aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


class _Scratch(threading.local):
    """The scratch kept between calls. Kernels release the GIL, so each thread has its own."""

    size, address = -1, 0
    block: np.ndarray | None = None


_scratch = _Scratch()


def scratch(size: int) -> tuple[int, object]:
    """Return the address of `size` bytes, and an object to keep alive while they are in use."""
    own = _scratch
    if size <= own.size:
        return own.address, own.block
    block = _aligned_bytes(size)
    if size <= _MOST_KEPT_SCRATCH:
        own.size, own.address, own.block = size, block.ctypes.data, block
    return block.ctypes.data, block


class _OutputPool:
    """Blocks of memory for results, each reused once nothing refers to its last result.

    A tensor's storage keeps alive the NumPy array that it was made from. So a block is free when
    the weak reference to that array is dead.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._lent: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # the latest last

    def array(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        """Return an uninitialised array of `size` bytes, in a free block if one fits.

        Sizes are rounded up by at most an eighth, so that a block also serves similar shapes.
        """
        size += -size % (1 << size.bit_length() - 4)
        with self._lock:
            lent = self._lent
            for i in range(len(lent) - 1, -1, -1):
                if lent[i][0].size == size and lent[i][1]() is None:
                    block = lent.pop(i)[0]
                    break
            else:
                block = _aligned_bytes(size)
                total = size + sum(other.size for other, _ in lent)
                while lent and (total > MOST_POOLED_BYTES or len(lent) >= _MOST_BLOCKS):
                    total -= lent.pop(0)[0].size
            array = np.ndarray(shape, dtype, block)
            if size <= MOST_POOLED_BYTES:
                lent.append((block, weakref.ref(array)))
        return array


_pool = _OutputPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # another thread may have held the lock


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor that nothing else refers to."""
    if (size := math.prod(shape) * dtype.itemsize) < SMALLEST_POOLED:
        return _torch.empty_on_cpu(shape, _fixed_strides(shape), dtype)
    return _pooled(shape, _ELEMENTS[dtype], size)


def allocation_code(type: Type, scope: dict[str, Any]) -> str:
    """Return an expression for `allocate` at the bound sizes. Its names are added to `scope`."""
    name = str(type.dtype).removeprefix("torch.")
    scope.update({"empty": _torch.empty_on_cpu, "pooled": _pooled})
    scope.update({name + "_": type.dtype, f"numpy_{name}": _ELEMENTS[type.dtype]})
    shape, strides = (tuple_code(numbers) for numbers in (type.shape, _strides(type.shape)))
    size = type.size * type.dtype.itemsize
    small = f"empty({shape}, {strides}, {name}_)"
    large = f"pooled({shape}, numpy_{name}, {code_of(size)})"
    if is_symbolic(size):
        return f"{small} if {code_of(size)} < {SMALLEST_POOLED} else {large}"
    return small if size < SMALLEST_POOLED else large


def _strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


_fixed_strides = functools.lru_cache(maxsize=1024)(_strides)


def _pooled(shape: tuple[int, ...], element: np.dtype, size: int) -> Tensor:
    return torch.from_numpy(_pool.array(shape, element, size))
