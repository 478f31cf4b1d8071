"""Graphs for the native back end, and their comparison with ATen."""

import torch

from plait.backends import aten
from plait.backends.native import backend as native
from plait.backends.native import spectra
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import host
from plait.ir import Type, build_graph, memo

# Other widths and register counts on the host's instruction set. LLVM splits what is too wide.
TARGETS = {
    "host": host(),
    "like_avx512": host()._replace(vector_bytes=64, registers=32),
    "like_neon": host()._replace(vector_bytes=16, registers=32),
}


def graph_of(fn, *tensors):
    """The graph of `fn`, a function of IR values that returns one or a list."""

    def listed(*values):
        result = fn(*values)
        return result if isinstance(result, list | tuple) else [result]

    return build_graph(listed, [Type.of(x) for x in tensors])


def clear_launchers():
    """Forget every compiled graph, so that the next call of a kernel is its first."""
    for cache in *memo._caches.members, spectra._kernel:
        cache.cache_clear()


def kernels_of(graph, target=None):
    return [part for part in native.parts(graph, target) if isinstance(part, Kernel)]


def is_one_kernel(graph):
    parts = native.parts(graph)
    working = [part for part in parts if isinstance(part, Kernel) or part.reasons]
    return len(working) == 1 and isinstance(working[0], Kernel)


def assert_matches_aten(graph, tensors, target=None, tolerance=None):
    got, want = native.build(graph, target)(*tensors), aten.build(graph)(*tensors)
    for actual, expected in zip(got, want, strict=True):
        assert actual.is_contiguous()
        if not expected.is_floating_point():
            torch.testing.assert_close(actual, expected)
            continue
        rtol = tolerance or (2e-4 if expected.dtype == torch.float32 else 1e-10)
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=rtol * max(scale, 1), equal_nan=True
        )
