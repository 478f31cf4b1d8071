"""Check memory, scaling and interrupts over runs that are too long for the test suite.

    python tools/long_job.py [calls] [shapes] [training] [graph] [interrupts]

With no arguments it runs every check. The exit status is 1 if any fails. It needs Linux.
"""

import gc
import itertools
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import torch

import plait

MOST_GROWTH_MB = 8
MOST_SLOWDOWN = 1.5  # in time per operation, on a graph four times as long


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def loss(w, x, scale=1.0):
    return (scale * torch.tanh(w @ x)).square().sum()


def variants():
    per_example = plait.vmap(plait.grad(loss), (None, 0))
    return {"eager": per_example, "compiled": plait.compile(per_example)}


def stays_flat(title, job, warm_up, count):
    for i in range(warm_up):
        job(i)
    before = resident_mb()
    for i in range(warm_up, warm_up + count):
        job(i)
    growth = resident_mb() - before
    print(f"{title}: {before:.0f} MB after {warm_up} calls, {growth:+.1f} MB after {count} more")
    return growth < MOST_GROWTH_MB


def calls():
    """Check that memory stays level when every call has new tensors, a new float and a backward."""
    for name, function in variants().items():

        def job(i, function=function):
            w = torch.randn(8, 4, requires_grad=True)
            function(w, torch.randn(256, 4), scale=1 + i / 1000).square().sum().backward()

        yield stays_flat(f"calls, {name}", job, 300, 10_000)


def shapes():
    """Check that memory stays level when no shape repeats. The warm-up fills the bounded caches."""
    for name, function in variants().items():

        def job(i, function=function):
            function(torch.randn(2 + i % 50, 1 + i // 50), torch.randn(16 + i % 97, 1 + i // 50))

        # Each call lowers one new operator, and the cache of those has 8192 entries.
        yield stays_flat(f"shapes, {name}", job, 9000 if name == "eager" else 400, 1500)


def training():
    """Check that memory stays level over compiled steps that train on forces, on random graphs."""
    network = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.SiLU(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)

    def energy(positions, edges):
        return network(positions[edges[0]] - positions[edges[1]]).sum()

    @plait.compile
    def step(positions, edges):
        optimizer.zero_grad()
        error = (plait.grad(energy)(positions, edges) - positions).square().mean()
        error.backward()
        optimizer.step()
        return error.detach()

    def job(i):
        atoms = random.randint(5, 300)
        step(torch.randn(atoms, 3), torch.randint(atoms, (2, random.randint(10, 5000))))
        schedule.step()

    with warnings.catch_warnings(action="error"):  # such as that the step runs uncompiled
        yield stays_flat("training, compiled", job, 500, 10_000)


def chain(x, operations):
    for _ in range(operations // 4):
        x = x + 1e-5 * torch.sin(x * x)
    return x.sum()


def graph():
    """Check a first call's result, and that its time is linear. Graphs this long run on ATen."""
    xs = torch.rand(64, 2, dtype=torch.float64)
    functions = {
        "grad": plait.grad(chain),
        "vmap": lambda xs, **options: plait.vmap(chain)(xs, **options).sum(),
        "compile(vmap(grad))": plait.compile(plait.vmap(plait.grad(chain))),
    }
    for name, function in functions.items():
        function(xs, operations=4)
        costs = []
        for operations in 25_000, 100_000:
            start = time.process_time()
            got = function(xs, operations=operations)
            costs.append((time.process_time() - start) / operations)
            want = chain(leaf := xs.clone().requires_grad_(), operations)
            want = want if name == "vmap" else torch.autograd.grad(want, leaf)[0]
            torch.testing.assert_close(got, want)
            print(f"graph, {name}: {operations} operations at {costs[-1] * 1e6:.0f} µs of CPU time")
        yield costs[1] < MOST_SLOWDOWN * costs[0]


def interrupts():
    """Check results after real signals at random times in tracing, compiling and kernels."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    w, sizes, hits = torch.randn(8, 4), itertools.count(20_000), 0
    for name in itertools.islice(itertools.cycle(variants()), 300):
        function, xs = variants()[name], torch.randn(next(sizes), 4)
        try:
            signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-4, -1))
            for _ in range(20):
                function(w, xs)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            hits += 1
        leaf = w.clone().requires_grad_()
        loss(leaf, xs[-1]).backward()
        torch.testing.assert_close(function(w, xs)[-1], leaf.grad)
    print(f"interrupts: right answers after each of {hits}")
    yield hits > 0


if __name__ == "__main__":
    checks = {check.__name__: check for check in (calls, shapes, training, graph, interrupts)}
    sys.stdout.reconfigure(line_buffering=True)
    random.seed(0)
    torch.manual_seed(0)
    outcomes = [passed for name in sys.argv[1:] or checks for passed in checks[name]()]
    sys.exit(0 if all(outcomes) else 1)
