"""Time plait on a GPU beside torch.func, torch.compile and JAX, and check every answer.

    python benchmarks/gpu.py --save               # as `make gpu` does; rewrites docs/gpu.md
    python benchmarks/gpu.py --minutes 60 --limit 300    # enough for every workload and peer

Each measurement has its own process and an empty cache. Those of a few workloads compile side by
side, and are then timed one at a time. It fails if an answer of plait's is wrong or missing.
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import types
import warnings
from functools import partial

import compare
import numpy as np
import report
import workloads

# "plait.compile" has `backend="native"`, and "plait, Inductor" the default.
CONTENDERS = ["torch.func", "torch.compile", "JAX", "plait, Inductor", "plait.compile"]
REFERENCE = "float64"
LARGE_BATCH = 65536
LARGE_JOBS = {
    f"{name}, {LARGE_BATCH} examples": partial(workloads.JOBS[name], batch=LARGE_BATCH)
    for name in ("kinetic gradients, 2 particles", "cluster Hessians", "Lorenz Jacobians")
}
# Short calls are repeated for this long before each wait, so that, as in a training loop, launches
# overlap the device's work.
BURST_SECONDS = 0.005


def torch_on(device):
    """Return `torch` with factories for `device`. A default device would slow every call."""
    import torch

    xp = types.ModuleType("torch")
    vars(xp).update(vars(torch))
    for name in "arange", "asarray", "eye", "zeros":
        setattr(xp, name, partial(getattr(torch, name), device=device))
    return xp


def library(contender, device, dtype):
    """Return a contender's transforms, arrays and compiler, and a way to wait for a result."""
    if contender == "JAX":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        fx, xp, _ = compare.jax_library(contender, dtype, device)
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")  # PyTorch's has no TF32
        return fx, xp, jax.jit, jax.block_until_ready
    import torch

    fx, _, finish = compare.torch_library(contender)
    if contender.startswith("plait"):
        warnings.filterwarnings("error", "A CUDA kernel of plait's gives way")
        backend = "native" if contender == "plait.compile" else "inductor"
        finish = partial(fx.compile, backend=backend)
    return fx, torch_on(device), finish, lambda _: torch.get_device_module(device).synchronize()


def work(pipe, job, contender, options, cache):
    """Send the results of a first call, and when asked, the `Timing`. Send an error as text."""
    folders = "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
    os.environ.update(dict.fromkeys(folders, cache), TORCHINDUCTOR_COMPILE_THREADS="1")
    try:
        dtype = "float64" if contender == REFERENCE else options.dtype
        fx, xp, finish, wait = library(contender, options.device, dtype)
        fn, shapes = job(fx, xp)
        fn, args = finish(fn), compare.arguments_for(shapes, xp, dtype)
        start = time.perf_counter()
        wait(result := fn(*args))
        first, leaves, times = time.perf_counter() - start, [], []
        compare.map_leaves(
            lambda x: leaves.append(np.asarray(x if contender == "JAX" else x.cpu())), result
        )
        pipe.send(leaves)
        pipe.recv()
        end, calls = time.perf_counter() + options.seconds, 1
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            for _ in range(calls):
                result = fn(*args)
            wait(result)
            times.append((time.perf_counter() - start) / calls)
            calls = math.ceil(BURST_SECONDS / times[-1])
        pipe.send(report.Timing(1e3 * statistics.median(times), first, 0))
    except Exception as error:
        print(f"{contender}: {str(error).strip().splitlines()[:1]}", flush=True)
        pipe.send("fails")


@contextlib.contextmanager
def worker(job, contender, options):
    """Start `work` in a process, and yield the process and the pipe to it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        process = context.Process(target=work, args=(theirs, job, contender, options, cache))
        process.start()
        theirs.close()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()


def answer(process, pipe, deadline):
    """Return a worker's next message. If there is none in time, end the worker and say why."""
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return pipe.recv()
    except EOFError:
        return "fails"
    process.kill()
    return "too slow"


def run(jobs, options, end):
    """Return a row for each job, from each contender to its `Timing` or to why it has none."""
    with contextlib.ExitStack() as stack:
        workers = {
            (name, contender): stack.enter_context(worker(job, contender, options))
            for name, job in jobs.items()
            for contender in (REFERENCE, *options.only)
        }
        deadline = time.monotonic() + options.limit
        first = {key: answer(*each, deadline) for key, each in workers.items()}
        table = {name: {} for name in jobs}
        for (name, contender), (process, pipe) in workers.items():
            cell, want = first[name, contender], first[name, REFERENCE]
            if contender == REFERENCE:
                continue
            if isinstance(cell, list) and isinstance(want, str):
                cell = "unchecked"
            elif isinstance(cell, list) and not compare.agrees(cell, want):
                cell = "wrong"
            elif isinstance(cell, list):
                pipe.send("go")
                cell = answer(process, pipe, min(end, time.monotonic() + options.limit / 4))
            table[name][contender] = cell
            print(f"{name:48}{contender:17}{str(cell).partition('   peak')[0]}", flush=True)
    return table


def provenance(options, skipped):
    import torch

    gpu = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    text = f"Measured by `benchmarks/gpu.py`, in {options.dtype}, on {gpu}, with torch "
    text += f'{torch.__version__}. A first call is "too slow" after {options.limit:.0f} s.'
    return text + f" There was no time for: {'; '.join(skipped)}." * bool(skipped)


def main():
    parser = compare.job_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--minutes", type=float, default=6, help="for the whole run")
    parser.add_argument("--limit", type=float, default=75, help="seconds for a first call")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    parser.add_argument("--save", action="store_true", help="write the tables into the manual")
    parser.set_defaults(seconds=0.2)
    options = parser.parse_args()
    large = {name: job for name, job in LARGE_JOBS.items() if compare.is_chosen(name, options)}
    jobs, table = [*(large | compare.chosen_jobs(options)).items()], {}
    at_once = max(1, min(os.cpu_count(), 18) // len(options.only))
    end = time.monotonic() + 60 * options.minutes
    while jobs and (not table or time.monotonic() + 1.25 * options.limit < end):
        table |= run(dict(jobs[:at_once]), options, end)
        del jobs[:at_once]
    sections = [
        provenance(options, [name for name, _ in jobs]),
        "Milliseconds for one call:",
        report.markdown(table, "milliseconds", CONTENDERS),
        "Seconds for the first call:",
        report.markdown(table, "first_seconds", CONTENDERS),
    ]
    print(*sections, sep="\n\n")
    if options.save:
        report.fill(report.DOCS / "gpu.md", "timings", sections)
    ours = [cell for row in table.values() for c, cell in row.items() if c.startswith("plait")]
    if {"wrong", "fails"} & set(ours):
        sys.exit("plait failed on some workloads")


if __name__ == "__main__":
    main()
