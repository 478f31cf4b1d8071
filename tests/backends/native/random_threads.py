"""The random graphs of the other modules, in kernels for CUDA.

    PYTHONPATH=tests python tests/backends/native/random_threads.py 0 2000

That uses the stand-in for the driver, and assembles every kernel with ptxas.
"""

import contextlib
import math
import sys
import types
import warnings
from unittest import mock

import stand_in_driver
import torch
from backends.native.harness import assert_matches_aten
from backends.native.random_graphs import random_graph
from backends.native.random_indexing import random_case
from backends.native.random_loops import check_random_loop
from backends.native.random_routines import random_routines
from stand_in_driver.ptxas import assemble

from plait.backends.native.cuda import codegen, grids
from plait.backends.native.partition import gpu_cost
from plait.backends.native.scalarize.checker import check_expressions
from plait.backends.native.schedule import loop_fusion
from plait.backends.native.target import gpu

_MARGIN, _JUNK = 4096, 0xFF  # bytes around each allocation, and what they hold. It is a NaN.


@contextlib.contextmanager
def fenced_allocations():
    """Fill the launcher's new tensors with junk, and check that no kernel writes around them."""
    blocks = []

    def empty(shape, dtype, device):
        shape = (shape,) if isinstance(shape, int) else shape
        size = math.prod(shape) * dtype.itemsize + 2 * _MARGIN
        blocks.append(torch.full((size,), _JUNK, dtype=torch.uint8, device=device))
        return blocks[-1][_MARGIN:-_MARGIN].view(dtype).view(shape)

    fenced = {"empty": empty, "zeros": lambda *args, **kwargs: empty(*args, **kwargs).zero_()}
    with mock.patch.object(grids, "torch", types.SimpleNamespace(**vars(torch) | fenced)):
        yield
    for block in blocks:
        assert (block[:_MARGIN] == _JUNK).all() and (block[-_MARGIN:] == _JUNK).all()


def _checked(roots, vector_bytes):
    check_expressions(roots)
    return loop_fusion.fuse_loops(roots, vector_bytes)


def check_seed(seed, device="cpu"):
    """Compare one case with ATen. On CPU tensors, the stand-in must be installed."""
    dtype, tolerance = (torch.float32, 3e-3) if seed % 2 else (torch.float64, 1e-8)
    target, kind = gpu(torch.empty(0, device=device).device), seed // 2 % 8
    with (
        fenced_allocations(),
        mock.patch.object(gpu_cost, "ATEN_CALL", 1e9),  # so that even tiny graphs become kernels
        mock.patch.object(loop_fusion, "_LEAST_SAVED_BYTES", 0 if kind == 4 else 2**18),
        mock.patch.object(codegen, "fuse_loops", _checked),
    ):
        if kind < 5:
            graph, tensors = random_graph(seed, dtype, kind == 4, device)
            assert_matches_aten(graph, tensors, target, tolerance)
        elif kind == 5:
            assert_matches_aten(*random_routines(seed, dtype, device), target, tolerance)
        elif kind == 6:
            assert_matches_aten(*random_case(seed, device), target)
        else:
            with torch.device(device):
                check_random_loop(seed, target)


if __name__ == "__main__":
    warnings.filterwarnings("error", "A CUDA kernel")
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        with stand_in_driver.installed() as driver:
            check_seed(seed)
        for ptx in driver.modules:
            assemble(ptx, "sm_90")
