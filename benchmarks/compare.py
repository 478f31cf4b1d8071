"""Time plait beside torch.func, torch.compile, JAX and folx, and check every answer.

    python benchmarks/compare.py                     # everything; rewrites docs/performance.md
    python benchmarks/compare.py Poisson --only plait.compile,JAX --float64

Each measurement runs in its own process, with a memory limit and an empty kernel cache. The script
needs Linux.
"""

import argparse
import math
import multiprocessing
import os
import re
import resource
import statistics
import tempfile
import time
import types
from functools import partial
from pathlib import Path

import numpy as np
import report
from workloads import JOBS, Random, kinetic_gradients

CONTENDERS = ["torch.func", "torch.compile", "JAX", "folx", "plait", "plait.compile"]
GROWTH = {"batch": [256, 1024, 4096, 16384], "width": [16, 64, 256, 1024]}
GROWING = partial(kinetic_gradients, particles=2)
MEMORY_LIMIT = 8 << 30
TIME_LIMIT = 150  # seconds
TOLERANCE = 2e-3


def with_dense_operators(library, hessian):
    """Return a library's transforms, plus `jacdiag` and `laplacian` built from dense matrices."""
    fx = types.SimpleNamespace(**vars(library) | {"hessian": hessian})
    fx.jacdiag = lambda f: lambda x: library.jacrev(f)(x).diagonal()
    fx.laplacian = lambda f: lambda x: hessian(f)(x).reshape(math.prod(x.shape), -1).trace()
    return fx


def jax_library(contender, dtype):
    # With XLA's library fusions on, JAX 0.10 gets the cluster Hessians wrong, and takes all the
    # machine's memory on the kinetic gradients of 6 particles.
    os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    # Two concurrent batched factorisations deadlock in a pool of two threads.
    os.environ["PJRT_NPROC"] = str(max(3, os.cpu_count()))
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    fx = with_dense_operators(jax, jax.hessian)
    if contender == "folx":
        import folx

        fx.laplacian = lambda f: lambda x: folx.forward_laplacian(f, 6)(x).laplacian

    def finish(fn):
        compiled = jax.jit(fn)
        return lambda *args: jax.block_until_ready(compiled(*args))

    return fx, jax.numpy, finish


def torch_library(contender):
    import torch

    if contender.startswith("plait"):
        import plait as fx
    else:  # torch.func's forward mode is wrong through determinants, and does not compile
        fx = with_dense_operators(torch.func, lambda f: torch.func.jacrev(torch.func.jacrev(f)))
        fx.jacfwd = fx.jacrev if contender == "torch.compile" else fx.jacfwd
    if contender == "torch.compile":  # fullgraph, so that no eager fallback is timed
        return fx, torch, partial(torch.compile, fullgraph=True)
    return fx, torch, fx.compile if contender == "plait.compile" else lambda fn: fn


def map_leaves(fn, tree):
    if isinstance(tree, dict):
        return {key: map_leaves(fn, tree[key]) for key in sorted(tree)}
    return (
        type(tree)(map_leaves(fn, x) for x in tree) if isinstance(tree, list | tuple) else fn(tree)
    )


def peak_megabytes():
    """Return this process's peak resident memory. `getrusage` would include the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, contender, dtype, seconds):
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= MEMORY_LIMIT:  # keep a tighter one
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    is_jax = contender in ("JAX", "folx")
    fx, xp, finish = jax_library(contender, dtype) if is_jax else torch_library(contender)
    fn, shapes = job(fx, xp)
    generator = np.random.default_rng(0)

    def draw(random: Random):
        numbers = random.scale * generator.standard_normal(random.shape, dtype=np.float32)
        return xp.asarray(numbers.astype(dtype))

    fn, args = finish(fn), map_leaves(draw, shapes)
    start = time.perf_counter()
    result = fn(*args)
    first, leaves, times = time.perf_counter() - start, [], []
    map_leaves(lambda leaf: leaves.append(np.array(leaf.numpy() if not is_jax else leaf)), result)
    del result
    while seconds and (len(times) < 3 or sum(times) < seconds):
        start = time.perf_counter()
        fn(*args)
        times.append(time.perf_counter() - start)
    return leaves, report.Timing(1e3 * statistics.median(times or [first]), first, peak_megabytes())


def isolated(*arguments):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with context.Pool(1) as pool:  # exiting the block kills a worker that timed out
            return pool.apply_async(measure, arguments).get(TIME_LIMIT)


def run(name, job, contenders, options, is_checked=True):
    """Return a dict from each contender to its `Timing`, or to "fails" or "wrong"."""
    want = isolated(job, "torch.func", "float64", 0)[0] if is_checked else []
    row = {}
    for contender in contenders:
        if contender == "folx" and "Laplacian" not in name:
            continue
        try:
            got, row[contender] = isolated(job, contender, options.dtype, options.seconds)
        except Exception as error:
            print(f"{contender}: {str(error).strip().splitlines()[:1]}")
            row[contender] = "fails"
        else:
            if not all(
                abs(a - b).max() <= TOLERANCE * max(abs(b).max(), 1e-6) for a, b in zip(got, want)
            ):
                row[contender] = "wrong"
        print(f"{name:32}{contender:15}{row[contender]}", flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the jobs whose names have one of these")
    parser.add_argument("--only", type=lambda text: text.split(","), default=CONTENDERS)
    parser.add_argument(
        "--float64", dest="dtype", action="store_const", const="float64", default="float32"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent timing each")
    options = parser.parse_args()
    names = [name for name in JOBS if any(word in name for word in options.words or [""])]
    table = {name: run(name, JOBS[name], options.only, options) for name in names}
    if options.words or options.only != CONTENDERS or options.dtype != "float32":
        return
    growth = {
        (what, n): run(f"{what} {n}", partial(GROWING, **{what: n}), report.GROWING, options, False)
        for what, sizes in GROWTH.items()
        for n in sizes
    }
    report.write(table, growth)


if __name__ == "__main__":
    main()
