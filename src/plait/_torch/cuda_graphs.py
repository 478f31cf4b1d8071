"""Capturing CUDA graphs, and telling whether one is being captured."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_C: Any = torch._C


def is_capturing() -> bool:
    """Return whether the current stream records its kernels, so the host cannot wait for them."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def capture_cuda_graph(function: Callable[[], T]) -> tuple[Any, T] | None:
    """Capture `function` on the current stream, which must not be the default one.

    Returns the `CUDAGraph` and the function's result, or None if the capture failed. Unlike
    `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache.
    """
    pool = torch.cuda.graph_pool_handle()
    try:
        return _capture(function, pool)
    except RuntimeError:  # a kernel waited for the device, or there is no memory for the pool
        pass
    # If `capture_end` raises, PyTorch 2.11 leaves the allocator and the generator in their
    # capturing states, and every later random operator fails. A capture that succeeds resets the
    # generator.
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with contextlib.suppress(RuntimeError):
        _capture(lambda: torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle())
    return None


def _capture(function: Callable[[], T], pool: Any) -> tuple[Any, T]:
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a CUDA call on another thread, such as a data loader's, fails a capture.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, function()
    finally:
        graph.capture_end()
