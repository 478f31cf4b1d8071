"""Time whole runs whose step is left alone, or wrapped in `torch.compile` or `plait.compile`.

    python benchmarks/training.py                    # the runs of runs.py
    python benchmarks/training.py forces --only plait.compile
    python benchmarks/training.py --runs steps.py    # those of another file in this folder

Each contender gets its own process and an empty kernel cache. The time of a step is the mean over
the second half of the run, so it includes any compilation that recurs. The start-up time is what
the whole run took beyond that rate. A short run in float64 must give eager PyTorch's results and
final state.
"""

import argparse
import importlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from report import rounded

CONTENDERS = ["eager", "torch.compile", "plait.compile"]
CHECKED_STEPS = 30
TIME_LIMIT = 600  # seconds for one process


class Timing(NamedTuple):
    milliseconds: float
    start_seconds: float

    def __str__(self):
        return f"{rounded(self.milliseconds)} ms, after {self.start_seconds:.1f} s"


def run(module, name, contender, dtype, steps):
    """Return the seconds that each step took, and all results and the final state as one array."""
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    step, batches, state = importlib.import_module(module).RUNS[name]()
    if contender != "eager":
        step = importlib.import_module(contender.removesuffix(".compile")).compile(step)
    seconds, results = [], []
    for arguments in itertools.islice(batches, steps):
        start = time.perf_counter()
        results.append(step(*arguments))
        seconds.append(time.perf_counter() - start)
    return seconds, np.concatenate([x.detach().double().flatten() for x in (*results, *state)])


def measure(module, name, contender, steps):
    """Return the `Timing` of a run in float32, and the outcome of a short one in float64."""
    seconds, _ = run(module, name, contender, torch.float32, steps)
    steady = statistics.fmean(seconds[len(seconds) // 2 :])
    timing = Timing(1e3 * steady, max(sum(seconds) - steady * len(seconds), 0))
    return timing, run(module, name, contender, torch.float64, CHECKED_STEPS)[1]


def isolated(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply_async(measure, arguments).get(TIME_LIMIT)


def compare(module, name, contenders, steps):
    """Return a dict from "eager" and each contender to its `Timing`, or to "fails" or "wrong"."""
    timing, want = isolated(module, name, "eager", steps)
    row = {"eager": timing}
    for contender in contenders:
        if contender in row:
            continue
        try:
            timing, got = isolated(module, name, contender, steps)
        except Exception as error:
            print(f"{name}, {contender}: {error!r:.200}", flush=True)
            row[contender] = "fails"
        else:
            is_right = got.shape == want.shape and np.allclose(got, want, rtol=1e-6, atol=1e-8)
            row[contender] = timing if is_right else "wrong"
    return row


def lead(row):
    """Return the speed-up of `plait.compile` over the fastest other contender, as text."""
    times = {name: x.milliseconds for name, x in row.items() if isinstance(x, Timing)}
    ours = times.pop("plait.compile", None)
    return f"**{rounded(min(times.values()) / ours)}x**" if ours else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the runs to time; by default, all")
    parser.add_argument("--runs", default="runs.py", help="the file here that defines RUNS")
    parser.add_argument("--only", type=lambda text: text.split(","), default=CONTENDERS)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    module = Path(options.runs).stem
    columns = list(dict.fromkeys(["eager", *options.only]))
    print("| Run |", " | ".join(columns), "| Lead over the best peer |")
    print("|---|" + "--:|" * (len(columns) + 1), flush=True)
    for name in options.names or importlib.import_module(module).RUNS:
        row = compare(module, name, columns, options.steps)
        print("|", " | ".join(map(str, [name, *row.values(), lead(row)])), "|", flush=True)


if __name__ == "__main__":
    main()
