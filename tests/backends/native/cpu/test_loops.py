"""Loops whose steps are kernels, and run with no Python between them."""

import functools
import signal
import sys

import plain_control
import pytest
import torch
from oracles import check, derivative, loop

import plait
from plait.backends.native.cpu import loop_driver
from plait.backends.native.partition.loops import LoopTask


@pytest.fixture(autouse=True)
def step_by_step(monkeypatch):
    """Keep loops out of kernels, so that the loop driver runs them."""
    monkeypatch.setattr(LoopTask, "allows", lambda *_: False)


@pytest.fixture
def native_runs(monkeypatch):
    runs, run = [], loop_driver.LoopDriver.run
    monkeypatch.setattr(loop_driver.LoopDriver, "run", lambda *args: runs.append(1) or run(*args))
    monkeypatch.setattr(
        loop_driver, "_INSTRUCTIONS_PER_CALL", 2000
    )  # so that loops pause and go on
    return runs


def recurrence(flow, xs, w, reverse=False):
    def step(carry, x):
        h, previous = carry
        h = flow.cond(x > 0, lambda: (h @ w + x).tanh(), lambda: previous.sin() * x)
        return (h, carry[0]), h.sum()

    (h, _), ys = flow.scan(step, (w[0], w[1]), xs, reverse=reverse)
    return h.sum() + (ys * xs).sum()


def shrinking(flow, xs, w):
    def step(h, left):
        return (h * w[0]).cos() + left, left - 0.1

    return flow.while_loop(lambda h, left: left > 0, step, (w[1], xs[0] + 1))[0].sum()


@pytest.mark.parametrize(
    "case", [recurrence, functools.partial(recurrence, reverse=True), shrinking]
)
@pytest.mark.parametrize(("size", "length"), [(1, 1), (3, 4), (37, 21)])
def test_gradients_match_a_loop(case, size, length, native_runs):
    xs, w = torch.randn(size, length), torch.randn(3, 3)
    xs[0, 0] = 0.55
    ours = plait.vmap(plait.grad_and_value(functools.partial(case, plait), 1), (0, None))
    given = xs.clone(), w.clone()
    slopes, values = plait.compile(ours, "native")(*given)
    check(values, loop(lambda x: case(plain_control, x, w), xs))
    check(slopes, loop(lambda x: derivative(lambda w: case(plain_control, x, w))(w), xs))
    check(given, (xs, w))
    assert len(native_runs) >= 2


def test_a_failed_check_in_a_step_raises(native_runs):
    def walk(table):
        return plait.scan(lambda at, _: (table[at], at), table[0], torch.arange(5))[1]

    compiled = plait.compile(walk, "native")
    assert compiled(torch.tensor([1, 2, 0])).tolist() == [1, 2, 0, 1, 2]
    assert native_runs
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 2, 7]))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timers")
def test_an_endless_loop_can_be_interrupted(native_runs):
    def count_down(x):
        return plait.while_loop(lambda x: x != 0, lambda x: (x - 1,), (x,))[0]

    compiled = plait.compile(count_down, "native")
    assert compiled(torch.tensor(3.0)) == 0 and native_runs
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            compiled(torch.tensor(0.5))
    finally:
        signal.signal(signal.SIGALRM, previous)
