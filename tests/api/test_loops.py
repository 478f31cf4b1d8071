"""`scan` with `length`, and `while_loop` with `max_steps`, against loops in plain Python."""

import math

import numpy
import plain_control
import pytest
import torch
from nestings import check_derivatives, check_outer_autograd
from oracles import check, loop

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WRAPS = {"plain": lambda f: f, "compiled": plait.compile}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def counted(fn):
    def call(*args):
        call.traces.append(None)
        return fn(*args)

    call.traces = []
    return call


def is_one_kernel(fn, *args):
    report = plait.explain(plait.compile(fn), *args)
    return report.count("Native kernel") == 1 and "ATen" not in report


# scan


def orbit(x, length=4, **options):
    def step(carry, nothing):
        assert nothing is None
        return (carry * x).sin() + x, carry

    return plait.scan(step, x, length=length, **options)


def plain_orbit(x, length=4, dim=0, reverse=False):
    states = [x]
    for _ in range(length):
        states.append((states[-1] * x).sin() + x)
    ys = torch.stack(states)[:-1]
    return states[-1], (ys.flip(0) if reverse else ys).movedim(0, dim)


@each_wrap
@pytest.mark.parametrize("length", [0, 1, numpy.int64(3)])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "dim": -1}], ids=str)
def test_scan_for_a_length(options, length, wrap):
    x = torch.randn(2)
    check(wrap(lambda x: orbit(x, length, **options))(x), plain_orbit(x, length, **options))


@pytest.mark.parametrize(("order", "backend"), [(2, None), (1, "auto")])
def test_derivatives_of_a_scan_for_a_length(order, backend):
    check_derivatives(
        lambda x: orbit(x)[1].sum(0), order, backend, lambda x: plain_orbit(x)[1].sum(0)
    )


@each_wrap
def test_length_may_repeat_that_of_xs(wrap):
    def total(xs):
        return plait.scan(lambda c, x: (c + x, None), torch.zeros(2), xs, length=3, dim=1)[0]

    xs = torch.randn(2, 3)
    check(wrap(total)(xs), xs.sum(1))


def test_lengths_that_change_share_a_trace():
    fn, xs = counted(orbit), torch.randn(3, 2)
    compiled = plait.compile(plait.vmap(fn, (0, None)))
    for length in range(4, 9):
        check(compiled(xs, length)[1], loop(lambda x, n=length: plain_orbit(x, n)[1], xs))
    assert len(fn.traces) == 2
    assert compiled(xs, 0)[1].shape == (3, 0, 2)


def test_each_step_of_a_length_draws_anew():
    def noise(x):
        return plait.scan(lambda c, _: (c, c + torch.rand(())), x, length=5)[1]

    assert len(plait.vmap(noise, randomness="different")(torch.zeros(3)).unique()) == 15


def test_scan_for_a_length_is_one_kernel():
    assert is_one_kernel(
        plait.vmap(plait.grad(lambda x: orbit(x, 50)[1].sum())), torch.ones(256, 3)
    )


# while_loop


def halvings(x, max_steps=5):
    def step(x, n):
        return x / 2, n + 1

    return plait.while_loop(lambda x, n: x > 1, step, (x, 0), max_steps=max_steps)


def square_root(flow, **options):
    def run(x):
        a = x.exp().sum()
        is_far, step = lambda r: (r * r - a).abs() > 1e-3, lambda r: ((r + a / r) / 2,)
        return flow.while_loop(is_far, step, (a,), **options)[0] * x

    return run


NESTS = {
    "loop": lambda f: lambda xs: loop(f, xs),
    "vmap": plait.vmap,
    "compiled vmap": lambda f: plait.compile(plait.vmap(f)),
    "loop of compiled": lambda f: lambda xs: loop(plait.compile(f), xs),
}


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
@pytest.mark.parametrize("is_differentiated", [False, True])
def test_max_steps_is_the_last_step_allowed(is_differentiated, nest):
    def last(x):
        return halvings(x)[0]

    fn, xs = nest(plait.grad(last) if is_differentiated else last), torch.tensor([0.5, 32.0, 3.0])
    check(fn(xs), torch.tensor([1, 1 / 32, 1 / 4]) * (1 if is_differentiated else xs))
    for late in 33.0, math.inf:
        with pytest.raises(
            RuntimeError, match=r"max_steps=5.*\n.*test_loops.py:\d+: return plait.w"
        ):
            fn(torch.tensor([0.5, late, 3.0]))


@each_wrap
def test_max_steps_of_zero(wrap):
    fn = wrap(lambda x: halvings(x, 0)[1])
    assert fn(torch.tensor(1.0)) == 0
    with pytest.raises(RuntimeError, match="max_steps=0"):
        fn(torch.tensor(2.0))


@each_wrap
def test_the_body_never_runs_past_max_steps(wrap):
    def search(table):
        return plait.while_loop(
            lambda i, total: total < 10,
            lambda i, total: (i + 1, total + table[i]),
            (0, 0.0),
            max_steps=3,
        )

    with pytest.raises(RuntimeError, match="max_steps"):  # and no IndexError
        wrap(plait.vmap(search))(torch.ones(2, 3))


def test_a_loop_whose_result_is_unused_still_raises():
    with pytest.raises(RuntimeError, match="max_steps"):
        plait.compile(plait.vmap(lambda x: (halvings(x), x)[1]))(torch.tensor([1.0, math.inf]))


@each_wrap
def test_a_branch_not_taken_does_not_raise(wrap):
    def guarded(x):
        return plait.cond(x < 100, lambda x: halvings(x)[0], torch.neg, (x,))

    slopes = wrap(plait.vmap(plait.grad(guarded)))
    assert slopes(torch.tensor([4.0, 1e9, math.inf])).tolist() == [0.25, -1, -1]
    assert slopes(torch.tensor([1e3, 1e9, math.inf])).tolist() == [-1, -1, -1]
    with pytest.raises(RuntimeError, match="max_steps"):
        slopes(torch.tensor([4.0, 1e9, 99.0]))


@each_wrap
def test_a_finished_example_of_an_outer_loop_does_not_raise(wrap):
    def total(x):
        def step(x, count):
            return 8 * x, count + halvings(x)[1]

        return plait.while_loop(lambda x, _: x < 30, step, (x, 0), max_steps=3)[1]

    assert wrap(plait.vmap(total))(torch.tensor([0.25, 16.0, 1e6])).tolist() == [5, 4, 0]


def test_a_random_condition_is_drawn_once_for_each_step():
    def tosses(x):
        return plait.while_loop(lambda n: torch.rand(()) < 0.5, lambda n: n + 1, (x,), max_steps=99)

    counts = plait.vmap(tosses, randomness="different")(torch.zeros(2000))[0]
    assert 0.9 < counts.mean() < 1.1


def test_max_steps_in_a_loop_that_needs_python():
    def count(x):
        return plait.while_loop(lambda x: bool(x > 1), lambda x: x / 2, (x,), max_steps=2)[0]

    with pytest.warns(UserWarning, match="plain Python"):
        assert plait.grad(count)(torch.tensor(4.0)) == 0.25
    with pytest.raises(RuntimeError, match="max_steps=2"):
        plait.grad(count)(torch.tensor(5.0))


@pytest.mark.parametrize(("order", "backend"), [(2, None), (1, "auto")])
def test_derivatives_with_max_steps(order, backend):
    check_derivatives(square_root(plait, max_steps=20), order, backend, square_root(plain_control))


def test_plain_autograd_with_max_steps():
    check_outer_autograd(square_root(plait, max_steps=20), 2, reference=square_root(plain_control))


def test_limits_that_change_share_a_trace():
    fn, xs = counted(halvings), torch.tensor([8.0, 2.0])
    compiled = plait.compile(plait.vmap(fn, (0, None)))
    assert all(compiled(xs, limit)[1].tolist() == [3, 1] for limit in range(3, 8))
    with pytest.raises(RuntimeError, match="max_steps"):
        compiled(xs, 2)
    assert len(fn.traces) == 2


def test_a_loop_with_max_steps_is_one_kernel():
    assert is_one_kernel(plait.vmap(halvings), 30 * torch.rand(256))


ERRORS = {
    "or length must be given": lambda x: orbit(x, None),
    "length must be an int that is at least 0, or None, got -1": lambda x: orbit(x, -1),
    "length must be an int .* got float": lambda x: orbit(x, 2.0),
    "dim must be an int": lambda x: orbit(x, dim=None),
    "length=3 differs from that of xs along dim=0, 2": lambda x: plait.scan(max, x, x, length=3),
    "length is 0 and fn cannot be traced": lambda x: plait.scan(
        lambda c, _: (c, c.tolist()), x, length=0
    ),
    "max_steps must be an int .* got -1": lambda x: halvings(x, -1),
    "max_steps must be an int .* got bool": lambda x: halvings(x, True),
    "max_steps must be an int .* got Tensor": lambda x: halvings(x, x.long()),
    "writes in place": lambda x: plait.while_loop(
        lambda x: x.sub_(1).sum() > 0, torch.neg, (x.clone(),), max_steps=5
    ),
}


@each_wrap
@pytest.mark.parametrize("text", ERRORS)
def test_errors(text, wrap):
    with pytest.raises(RuntimeError, match=f"{text}.*\n.*test_loops.py:"):
        wrap(ERRORS[text])(torch.ones(2))
