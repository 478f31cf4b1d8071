"""Reverse mode through a long scan keeps checkpoints in place of the whole history."""

import functools
import math

import plain_control
import pytest
import torch
from oracles import check, derivative, loop

import plait
from plait import backends
from plait.ir import check as check_graph
from plait.ir.sizes import hint
from plait.transforms.control import checkpointing
from plait.transforms.control.scan import Scan

WIDTH = 5


@pytest.fixture
def largest(monkeypatch):
    """Checkpoint every scan of over 8 steps. Return a function for the largest stack since."""
    monkeypatch.setattr(checkpointing, "_THRESHOLDS", [(8, 0)])
    sizes, bind = [0], Scan.bind

    def counting(scan, backend):
        run = bind(scan, backend)

        def counted(*inputs):
            results = run(*inputs)
            sizes.extend(y.numel() for y in results)
            return results

        return counted

    def since():
        found, sizes[1:] = max(sizes), []
        return found

    monkeypatch.setattr(Scan, "bind", counting)
    return since


def oscillator(flow, w, xs, reverse=False):
    def step(state, x):
        before, now = state
        after = (now.roll(1, 0) * w + x).sin() - 0.5 * before
        return (now, after), (after * now).sum()

    (_, last), ys = flow.scan(step, (w.cos(), w), xs, reverse=reverse)
    return last.sum() + (ys * xs).sum()


def arguments(length):
    return torch.rand(WIDTH, dtype=torch.float64), torch.randn(length, dtype=torch.float64)


def bound(length):
    """The elements of a stack of checkpoints or of one segment, or of one number for each step."""
    return max(length, 2 * math.isqrt(length) * WIDTH)


@pytest.mark.parametrize(
    ("length", "reverse", "backend"),
    [
        (36, False, None),
        (47, False, None),
        (53, True, None),
        (40, True, "aten"),
        (47, True, "native"),
    ],
)
def test_gradients_match_a_loop(length, reverse, backend, largest):
    w, xs = arguments(length)
    ours = plait.grad(functools.partial(oscillator, plait, reverse=reverse), (0, 1))
    got = (plait.compile(ours, backend) if backend else ours)(w, xs)
    assert largest() <= bound(length)
    leaves = w.requires_grad_(), xs.requires_grad_()
    check(got, torch.autograd.grad(oscillator(plain_control, *leaves, reverse), leaves))


@pytest.mark.parametrize("outer", [plait.jacfwd, plait.jacrev])
def test_second_derivatives(outer, largest):
    w, xs = arguments(43)

    def slope(flow, gradient, scale):
        return gradient(lambda w: oscillator(flow, w, xs))(scale * w).square().sum()

    one = torch.tensor(1.0, dtype=torch.float64)
    got = outer(functools.partial(slope, plait, plait.grad))(one)
    assert 0 < largest() <= bound(43)
    check(got, derivative(functools.partial(slope, plain_control, derivative))(one))


@pytest.mark.parametrize("is_mapped_first", [False, True])
def test_a_mapped_scan_is_judged_by_its_whole_batch(is_mapped_first, largest, monkeypatch):
    monkeypatch.setattr(checkpointing, "_THRESHOLDS", [(8, 2 * 41 * WIDTH * 8)])
    ws, (_, xs) = torch.rand(3, WIDTH, dtype=torch.float64), arguments(41)
    ours = functools.partial(oscillator, plait, xs=xs)
    if is_mapped_first:
        got = plait.grad(lambda ws: plait.vmap(ours)(ws).sum())(ws)
    else:
        got = plait.vmap(plait.grad(ours))(ws)
    assert 0 < largest() <= 3 * bound(41)
    check(got, loop(derivative(lambda w: oscillator(plain_control, w, xs)), ws))


def test_a_small_history_is_kept(largest, monkeypatch):
    monkeypatch.setattr(checkpointing, "_THRESHOLDS", [(8, 2**20)])
    plait.grad(functools.partial(oscillator, plait))(*arguments(37))
    assert largest() == 37 * WIDTH


@pytest.mark.parametrize("backend", ["aten", "native"])
def test_lengths_that_change(backend, largest, monkeypatch):
    built, build = [], backends.build
    monkeypatch.setattr(backends, "build", lambda *args: built.append(args[0]) or build(*args))
    compiled = plait.compile(plait.grad(functools.partial(oscillator, plait)), backend)
    for length in (3, 4, 5, 17, 25, 26, 2, 101, 197):
        w, xs = arguments(length)
        got = compiled(w, xs)
        assert largest() <= max(bound(length), 8 * WIDTH)
        check(got, derivative(lambda w, xs=xs: oscillator(plain_control, w, xs))(w))
    assert len(built) <= 4
    graph = backends.optimize(built[-1])
    check_graph(graph)
    assert max(hint(y.type.size) for node in graph.nodes for y in node.outputs) <= bound(197)


def test_the_backward_pass_of_a_compiled_call(largest):
    def field(flow, w, xs):
        return flow.scan(lambda h, x: ((h.roll(1, 0) * w + x).sin(), x), w, xs)[0]

    compiled = plait.compile(functools.partial(field, plait), "aten")
    for length in (59, 59, 31, 150, 151):
        w, xs = arguments(length)
        (got,) = torch.autograd.grad(compiled(w.requires_grad_(), xs).square().sum(), w)
        assert 0 < largest() <= bound(length)
        check(got, derivative(lambda w, xs=xs: field(plain_control, w, xs).square().sum())(w))


def test_reverse_mode_through_a_while_loop(largest):
    def settle(flow, w):
        def step(h, count):
            return (h.roll(1, 0) * w).cos(), count + 1

        return flow.while_loop(lambda h, count: count < 45, step, (w, torch.tensor(0)))[0].sum()

    w, _ = arguments(1)
    got = plait.grad(functools.partial(settle, plait))(w)
    assert 0 < largest() <= bound(48)
    check(got, derivative(functools.partial(settle, plain_control))(w))


def test_the_residuals_of_vjp(largest):
    w, xs = arguments(61)
    value, pull_back = plait.vjp(lambda w: oscillator(plait, w, xs), w)
    (got,) = pull_back(torch.ones_like(value))
    assert 0 < largest() <= bound(61)
    check(got, derivative(lambda w: oscillator(plain_control, w, xs))(w))
