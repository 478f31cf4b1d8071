"""Time plait beside torch.func, torch.compile, JAX and folx, and check every answer.

    python benchmarks/compare.py --save              # everything; rewrites docs/performance.md
    python benchmarks/compare.py Poisson --only plait.compile,JAX --float64
    python benchmarks/compare.py mesh spline --save  # replaces two rows of the saved results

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
import structured
import workloads

GROUPS = {"dense": workloads.JOBS, "structured": structured.JOBS}
GROWTH = {"batch": [256, 1024, 4096, 16384], "width": [16, 64, 256, 1024]}
GROWING = partial(workloads.kinetic_gradients, particles=2)
MEMORY_LIMIT = 8 << 30
TIME_LIMIT = 150  # seconds
TOLERANCE = 2e-3


def with_dense_operators(library, hessian):
    """Return a library's transforms, plus `jacdiag` and `laplacian` built from dense matrices."""
    fx = types.SimpleNamespace(**vars(library) | {"hessian": hessian})
    fx.jacdiag = lambda f: lambda x: library.jacrev(f)(x).diagonal()
    fx.laplacian = lambda f: lambda x: hessian(f)(x).reshape(math.prod(x.shape), -1).trace()
    return fx


def scan_in_python(step, carry, xs):
    """PyTorch's own `scan` does not compose with `torch.func`, so its users write this loop."""
    import torch

    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def set_jax_cpu_flags():
    # With XLA's library fusions on, JAX 0.10 gets the cluster Hessians wrong, and takes all the
    # machine's memory on the kinetic gradients of 6 particles.
    os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    # Two concurrent batched factorisations deadlock in a pool of two threads.
    os.environ["PJRT_NPROC"] = str(max(3, os.cpu_count()))


def jax_library(contender, dtype, device="cpu"):
    os.environ["JAX_PLATFORMS"] = device
    if device == "cpu":
        set_jax_cpu_flags()
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    fx = with_dense_operators(jax, jax.hessian)
    fx.scan = jax.lax.scan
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
        fx.scan = scan_in_python
    if contender == "torch.compile":  # fullgraph, so that no eager fallback is timed
        return fx, torch, partial(torch.compile, fullgraph=True)
    return fx, torch, fx.compile if contender == "plait.compile" else lambda fn: fn


def map_leaves(fn, tree):
    if isinstance(tree, dict):
        return {key: map_leaves(fn, tree[key]) for key in sorted(tree)}
    return (
        type(tree)(map_leaves(fn, x) for x in tree) if isinstance(tree, list | tuple) else fn(tree)
    )


def arguments_for(shapes, xp, dtype):
    """Return the arrays that a workload describes. They are the same for every library."""
    generator = np.random.default_rng(0)

    def draw(leaf):
        if isinstance(leaf, workloads.Random):
            leaf = leaf.scale * generator.standard_normal(leaf.shape, dtype=np.float32)
        elif isinstance(leaf, structured.Indices):
            leaf = generator.integers(leaf.bound, size=leaf.shape)
        return xp.asarray(leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf)

    return map_leaves(draw, shapes)


def peak_megabytes():
    """Return this process's peak resident memory. `getrusage` would include the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, contender, dtype, seconds):
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= MEMORY_LIMIT:  # keep a tighter one
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    is_jax = contender in ("JAX", "folx")
    fx, xp, finish = jax_library(contender, dtype) if is_jax else torch_library(contender)
    fn, shapes = job(fx, xp)
    fn, args = finish(fn), arguments_for(shapes, xp, dtype)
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


def agrees(got, want):
    return all(abs(a - b).max() <= TOLERANCE * max(abs(b).max(), 1e-6) for a, b in zip(got, want))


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
            if not agrees(got, want):
                row[contender] = "wrong"
        print(f"{name:32}{contender:15}{row[contender]}", flush=True)
    return row


def job_parser(description):
    """Return a parser of the options that choose the workloads and say how to time them."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument(
        "words",
        nargs="*",
        help=f"run only the workloads with one of these in their names, or a group: {list(GROUPS)}",
    )
    parser.add_argument(
        "--float64", dest="dtype", action="store_const", const="float64", default="float32"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent timing each")
    return parser


def is_chosen(name, options, group=None):
    return any(word == group or word in name for word in options.words or [""])


def chosen_jobs(options):
    return {
        name: job
        for group, jobs in GROUPS.items()
        for name, job in jobs.items()
        if is_chosen(name, options, group)
    }


def main():
    parser = job_parser(__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=report.CONTENDERS)
    parser.add_argument("--save", action="store_true", help="update the results in the manual")
    options = parser.parse_args()
    if options.save and options.dtype != "float32":
        parser.error("the saved results are in float32")
    for name, job in chosen_jobs(options).items():
        row = run(name, job, options.only, options)
        if options.save:
            report.save(name, row)
    if options.save and not options.words and set(report.GROWING) <= set(options.only):
        report.plot_growth(
            {
                (what, n): run(
                    f"{what} {n}", partial(GROWING, **{what: n}), report.GROWING, options, False
                )
                for what, sizes in GROWTH.items()
                for n in sizes
            }
        )
    if options.save:
        report.write()


if __name__ == "__main__":
    main()
