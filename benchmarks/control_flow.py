"""Time branches and loops over 4096 examples against a Python loop with autograd.

    python benchmarks/control_flow.py

It measures CPU time on one thread, with an empty kernel cache. Every call gets new data, and
results are checked against the loop's.
"""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import plait
from plait.backends.native import disk

EXAMPLES = 4096


def kepler(mean: Tensor, while_loop: Callable) -> Tensor:
    """Solve Kepler's equation by Newton's method. The trip count depends on `mean`."""
    eccentricity = 0.95

    def residual(angle: Tensor) -> Tensor:
        return angle - eccentricity * angle.sin() - mean

    def step(angle: Tensor) -> tuple[Tensor]:
        return (angle - residual(angle) / (1 - eccentricity * angle.cos()),)

    start = torch.full_like(mean, torch.pi)
    return while_loop(lambda angle: residual(angle).abs() > 1e-12, step, (start,))[0]


def python_while(test: Callable, step: Callable, state: tuple) -> tuple:
    while test(*state):
        state = step(*state)
    return state


def two_ifs(x: Tensor) -> Tensor:
    y = x.square().sum().sqrt() if x[0] > 0 else x.sin().sum()
    return y.tanh() if x[1] > x[2] else y * y


def gradient_loop(fn: Callable) -> Callable:
    def run(xs: Tensor) -> Tensor:
        rows = [x.clone().requires_grad_() for x in xs]
        return torch.stack([torch.autograd.grad(fn(x), x)[0] for x in rows])

    return run


def timed(fn: Callable, *args: Tensor) -> tuple[float, Tensor]:
    start = time.process_time()
    result = fn(*args)
    return time.process_time() - start, result


def compare(title: str, ours: Callable, loop: Callable, data: Callable[[], Tensor]) -> None:
    first, _ = timed(ours, data())
    ours_times, loop_times = [], []
    for _ in range(3):
        ours_times += [timed(ours, data())[0] for _ in range(10)]
        xs = data()
        seconds, want = timed(loop, xs)
        loop_times.append(seconds)
        torch.testing.assert_close(ours(xs), want)
    fast, slow = statistics.median(ours_times), statistics.median(loop_times)
    print(
        f"{title:42} {fast * 1e3:7.2f} ms, loop {slow * 1e3:6.0f} ms: {slow / fast:5.0f} times as "
        f"fast (first call {first:.2f} s)"
    )


def scan_of(length: int) -> None:
    weight, xs = torch.randn(4, 4) / 3, torch.randn(EXAMPLES, length, 1)

    def step(state: Tensor, x: Tensor) -> tuple[Tensor, None]:
        return (state @ weight + x).tanh(), None

    def last(xs: Tensor) -> Tensor:
        return plait.scan(step, torch.zeros(4), xs)[0].sum()

    compiled = plait.compile(plait.vmap(plait.grad(last)))
    (first, got), (later, _) = timed(compiled, xs), timed(compiled, xs)
    torch.testing.assert_close(got[:2], gradient_loop(last)(xs[:2]))
    title = f"gradient of a {length}-step scan, compiled"
    print(f"{title:42} {later * 1e3:7.2f} ms, first call {first:.2f} s")


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "vmap: Python reads a value")
    print(f"{EXAMPLES} examples, float64, one thread")
    compare(
        "gradient of a Newton solver, compiled",
        plait.compile(plait.vmap(plait.grad(lambda mean: kepler(mean, plait.while_loop)))),
        gradient_loop(lambda mean: kepler(mean, python_while)),
        lambda: torch.rand(EXAMPLES) * 3,
    )
    compare(
        "gradient of two Python ifs, not compiled",
        plait.vmap(plait.grad(two_ifs)),
        gradient_loop(two_ifs),
        lambda: torch.randn(EXAMPLES, 3),
    )
    compare(
        "value of two Python ifs, not compiled",
        plait.vmap(two_ifs),
        lambda xs: torch.stack([two_ifs(x) for x in xs]),
        lambda: torch.randn(EXAMPLES, 3),
    )
    scan_of(1000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        disk.folder = lambda: Path(folder)
        main()
