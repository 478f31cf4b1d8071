"""Compile each benchmark for CUDA, check it on the stand-in, and count registers with ptxas.

    PYTHONPATH=tests:benchmarks python tests/backends/native/cuda/registers.py

That takes a few minutes, and rewrites the table in docs/gpu.md.
"""

import warnings
from typing import NamedTuple
from unittest import mock

import compare
import report
import stand_in_driver
import torch
import workloads
from backends.native.harness import clear_launchers
from stand_in_driver.ptxas import ARCHITECTURES, Usage, assemble

import plait
from plait.backends.native import backend as native
from plait.backends.native.target import gpu


def elastic_stress(fx, xp, batch=20000):
    """The stress of a corotated solid, which is a gradient through the SVD of a 3 x 3 matrix."""

    def energy(displacement):
        stretch = displacement + xp.diag(xp.asarray([1.5, 1.0, 0.6], dtype=displacement.dtype))
        left, lengths, right = xp.linalg.svd(stretch, full_matrices=False)
        return xp.square(stretch - left @ right).sum() + 2 * xp.square(lengths.prod() - 1)

    return fx.vmap(fx.grad(energy)), (workloads.Random((batch, 3, 3), 0.03),)


JOBS = compare.GROUPS["dense"] | compare.GROUPS["structured"] | {"elastic stress": elastic_stress}


class Row(NamedTuple):
    kernels: int
    usages: list[Usage]  # the most of any kernel, for each architecture

    def cells(self):
        return [str(self.kernels), *(" / ".join(map(str, each)) for each in zip(*self.usages))]


def measure(fn, args):
    """Compile `fn` for CUDA, assert that it agrees with ATen on CPU tensors, and return its row."""
    want, got = [], []
    compare.map_leaves(want.append, plait.compile(fn, "aten")(*args))
    clear_launchers()
    with (
        stand_in_driver.installed() as driver,
        mock.patch.object(native, "target_of", lambda graph: gpu(torch.device("cpu"))),
    ):
        compare.map_leaves(got.append, plait.compile(fn, "native")(*args))
    clear_launchers()
    assert driver.modules and compare.agrees(got, want)
    found = [[assemble(ptx, each) for ptx in driver.modules] for each in ARCHITECTURES]
    return Row(len(driver.modules), [Usage(*map(max, zip(*usages))) for usages in found])


def measure_job(name):
    fn, shapes = JOBS[name](plait, torch)
    return measure(fn, compare.arguments_for(shapes, torch, "float32"))


def table(rows):
    lines = [["", "Kernels", "Registers", "Spilled bytes", "Stack bytes"], ["---", *["--:"] * 4]]
    lines += [[name, *row.cells()] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    warnings.filterwarnings("error", "A CUDA kernel")
    rows = {}
    for name in JOBS:
        rows[name] = measure_job(name)
        print(name, *rows[name].cells(), sep=" | ", flush=True)
    report.fill(report.DOCS / "gpu.md", "registers", [table(rows)])
