"""Time `jacdiag` by grid size, and `laplacian` by number of electrons.

    python benchmarks/physics.py diagonal     # exits with 1 if growth is worse than linear
    python benchmarks/physics.py laplacian    # beside folx and a dense Hessian; redraws the plot

Times are CPU time, so other work on the machine disturbs them little. The diagonal is in
float32, and the Laplacian in float64.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import resource
import sys
import time

import numpy as np
from compare import jax_library, map_leaves, torch_library
from report import DOCS
from workloads import Random, ferminet_laplacians

POINTS = [500, 5_000, 50_000]
# The allowed growth in cost for ten times the points. It is above 10 because larger grids do not
# fit in the CPU cache. Quadratic growth would be 100.
MOST_GROWTH = 20

ELECTRONS = [4, 8, 16, 32]
WALKERS = 16  # few enough that the dense Hessians fit in memory
CONTENDERS = ["plait.compile", "plait", "folx", "torch.func"]
LABELS = {"torch.func": "torch.func, dense Hessian"}


def isolated(measure, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def measure_diagonal(points, compiled):
    """Return the seconds of the first and the best later call, and the memory growth in bytes."""
    import torch
    from torch import nn

    import plait

    torch.manual_seed(0)
    widths = itertools.pairwise([1, 16, 16, 1])
    net = nn.Sequential(
        *[layer for a, b in widths for layer in (nn.Conv1d(a, b, 5, padding=2), nn.Tanh())]
    ).requires_grad_(False)
    diagonal = plait.compile(plait.jacdiag(net)) if compiled else plait.jacdiag(net)
    diagonal(torch.randn(1, 40))  # warm up, so that code loaded on first use is not counted

    x, times = torch.randn(1, points), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(8):
        start = time.process_time()
        result = diagonal(x)
        times.append(time.process_time() - start)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    y = net(x.requires_grad_())
    for i in (0, points // 3, points - 1):
        (row,) = torch.autograd.grad(y[0, i], x, retain_graph=True)
        torch.testing.assert_close(result[0, i], row[0, i])
    return times[0], min(times[1:]), grown * (1 if sys.platform == "darwin" else 1024)


def diagonal_growth():
    is_linear = True
    for name in ("plait", "plait.compile"):
        rows = []
        for points in POINTS:
            rows.append(isolated(measure_diagonal, points, name != "plait"))
            first, best, grown = rows[-1]
            print(
                f"{name:14}{points:7} points {1e3 * best:9.2f} ms   first call {first:5.2f} s   "
                f"memory {grown / 1e6:6.1f} MB"
            )
        floor = [0, 0, 4e6]  # the allocator hides smaller changes of memory
        growth = np.array(rows[1:]) / np.maximum(rows[:-1], floor)
        is_linear &= bool((growth <= MOST_GROWTH).all())
    return is_linear


def measure_laplacians(contender):
    """Return `(laplacians, best milliseconds per walker)` for each number of electrons."""
    is_jax = contender == "folx"
    fx, xp, finish = jax_library(contender, "float64") if is_jax else torch_library(contender)
    generator, rows = np.random.default_rng(0), []

    def draw(random):
        return xp.asarray(random.scale * generator.standard_normal(random.shape))

    for electrons in ELECTRONS:
        fn, (parameters, _) = ferminet_laplacians(fx, xp, electrons)
        fn, args = finish(fn), map_leaves(draw, (parameters, Random((WALKERS, electrons, 3))))
        answer, times = np.asarray(fn(*args)), []
        while len(times) < 2 or sum(times) < 0.3:
            start = time.process_time()
            fn(*args)
            times.append(time.process_time() - start)
        rows.append((answer, 1e3 * min(times) / WALKERS))
        print(f"{contender:14}{electrons:3} electrons {rows[-1][1]:9.3f} ms a walker", flush=True)
    return rows


def laplacian_growth():
    import matplotlib.pyplot as plt

    answers, costs = {}, {}
    for contender in CONTENDERS:
        answers[contender], costs[contender] = zip(*isolated(measure_laplacians, contender))
        np.testing.assert_allclose(answers[contender], answers[CONTENDERS[0]], 1e-6, 1e-9)

    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    for contender, row in costs.items():
        axes.loglog(ELECTRONS, row, marker="o", label=LABELS.get(contender, contender))
    axes.set_xticks(ELECTRONS, map(str, ELECTRONS))
    axes.set_xticks([], minor=True)
    axes.set(
        xlabel="electrons", ylabel="CPU ms for each walker", title="FermiNet Laplacian, float64"
    )
    axes.legend()
    figure.savefig(DOCS / "laplacian.png", dpi=110)
    return True


def main():
    parts = {"diagonal": diagonal_growth, "laplacian": laplacian_growth}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, which would count as CPU time
    sys.exit(not parts[parser.parse_args().part]())


if __name__ == "__main__":
    main()
