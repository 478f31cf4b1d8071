"""Scans and while loops that a kernel runs as a whole."""

import plain_control
import pytest
import torch
from backends.native.random_loops import check_random_loop
from oracles import check, derivative, loop

import plait
from plait.backends.native import backend as native
from plait.backends.native.llvm import loops
from plait.backends.native.partition import loop_forms
from plait.backends.native.partition.plan import Kernel
from plait.transforms.control.scan import Recurrence


def assert_loops_are_in_kernels(built):
    parts = [part for graph in built for part in native.parts(graph)]
    holders = [x for x in parts if any(isinstance(n.op, Recurrence) for n in x.graph.nodes)]
    assert holders and all(isinstance(part, Kernel) for part in holders)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 10, 18, 19, 23, 25, 26, 32])
def test_random_scans_agree_with_autograd(seed):
    assert check_random_loop(seed)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_whose_stacks_would_be_large_is_done_in_pieces(reverse, built, monkeypatch):
    def means(flow, start, xs):
        def step(h, x):
            return (h + x).sin(), h.square().mean()

        return flow.scan(step, start, xs, reverse=reverse)

    monkeypatch.setattr(loop_forms, "_MOST_STACKED_BYTES", 2**15)
    start, xs = torch.randn(200), torch.randn(101)
    check(plait.compile(lambda *a: means(plait, *a))(start, xs), means(plain_control, start, xs))
    values = [y for g in built for x in native.parts(g) for n in x.graph.nodes for y in n.outputs]
    assert max(y.type.size for y in values) * 8 <= 2**15


def gated(flow, w, xs):
    def step(h, x):
        gate, update = (torch.cat([h, x]) @ w).chunk(2)
        h = torch.lerp(h, update.tanh(), gate.sigmoid())
        return h, h[0]

    return flow.scan(step, xs.new_zeros(w.shape[1] // 2), xs)[1].square().mean()


def test_per_example_gradients_are_one_kernel_for_any_batch(built):
    w = torch.randn(20, 34) / 4
    gradients = plait.compile(plait.vmap(plait.grad(lambda *a: gated(plait, *a)), (None, 0)))
    for size in 67, 70, 75:
        xs = torch.randn(size, 15, 3)
        want = loop(lambda x: derivative(lambda w: gated(plain_control, w, x))(w), xs[-2:])
        check(gradients(w, xs)[-2:], want)
    assert [type(part) for part in native.parts(next(iter(built)))] == [Kernel]
    assert len(built) <= 2


def filtered(flow, a, ys):
    """The log-likelihood of a Kalman filter, whose covariance is the same for all examples."""

    def step(state, y):
        mean, covariance = a @ state[0], a @ state[1] @ a.T + torch.eye(2)
        gain, error = covariance[0] / (covariance[0, 0] + 1), y - mean[0]
        state = mean + gain * error, covariance - gain[:, None] * covariance[0]
        return state, error**2 / covariance[0, 0]

    return flow.scan(step, (torch.zeros(2), torch.eye(2)), ys)[1].sum()


def test_shared_carries_and_their_cotangents_get_scans_of_their_own(built, always_fuse):
    def total(a, ys):
        return plait.vmap(lambda y: filtered(plait, a, y))(ys).sum()

    a, ys = torch.randn(2, 2) / 2, torch.randn(9, 6)
    want = derivative(lambda a: loop(lambda y: filtered(plain_control, a, y), ys).sum())(a)
    check(plait.compile(plait.grad(total))(a, ys), want)
    assert_loops_are_in_kernels(built)


def test_a_scan_that_is_batched_by_hand_sums_over_the_batch_afterwards(built, always_fuse):
    def loss(flow, table, tokens):
        def step(h, token):
            h = (h @ table[:3] + table[token]).tanh()
            return h, h.square().mean()

        return flow.scan(step, torch.zeros(21, 3), tokens)[1].cumsum(0).sum()

    table, tokens = torch.randn(40, 3), torch.randint(40, (5, 21))
    got = plait.compile(plait.grad(lambda *a: loss(plait, *a)))(table, tokens)
    check(got, derivative(lambda table: loss(plain_control, table, tokens))(table))
    assert_loops_are_in_kernels(built)


def test_a_bad_index_in_a_step_raises(always_fuse):
    def walk(table, start):
        return plait.scan(lambda i, _: (table[i], ()), start, torch.arange(3))[0]

    walks = plait.compile(plait.vmap(walk, (None, 0)))
    table = torch.tensor([1, 2, 3, 4, 9])
    assert walks(table, torch.tensor([0, 1] * 4)).tolist() == [3, 4] * 4
    with pytest.raises(IndexError):
        walks(table, torch.tensor([0] * 7 + [3]))


def test_complex_carries_run_in_parts(built, always_fuse):
    def population(flow, h, pulse):
        def step(state, amplitude):
            return state - 0.1j * ((h[0] + amplitude * h[1]) @ state), state[1].imag

        last, ys = flow.scan(step, h[0, 0], pulse)
        return last[0].abs() + ys.sum()

    h, pulses = torch.randn(2, 3, 3, dtype=torch.complex128), torch.randn(19, 7)
    got = plait.compile(plait.vmap(plait.grad(lambda x: population(plait, h, x))))(pulses)
    check(got, loop(derivative(lambda x: population(plain_control, h, x)), pulses))
    assert_loops_are_in_kernels(built)


def collatz(flow, n):
    def step(n, count):
        return torch.where(n % 2 == 0, n / 2, 3 * n + 1), count + 1

    return flow.while_loop(lambda n, _: n > 1, step, (n, n * 0))[1]


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 10**6), (torch.float32, 500)])
def test_a_while_loop_ends_for_each_example(dtype, limit, built, monkeypatch):
    monkeypatch.setattr(loops, "_MOST_INSTRUCTIONS", limit)  # beyond which ATen takes over
    starts = torch.arange(37, dtype=dtype)
    got = plait.compile(plait.vmap(lambda n: collatz(plait, n)))(starts)
    check(got, loop(lambda n: collatz(plain_control, n), starts))
    assert_loops_are_in_kernels(built)


def test_the_gradient_of_a_mapped_scan_with_a_branch_is_in_a_kernel(built):
    def loss(flow, weight, xs):
        def step(h, x):
            branches = lambda h: (h + weight[0] * x.sqrt()).sin(), lambda h: h * weight[1]
            return flow.cond(x > 0, *branches, (h,)), h

        return flow.scan(step, xs[0], xs)[1].square().sum()

    weight, xs = torch.randn(2), torch.randn(67, 6)
    mapped = plait.vmap(lambda *a: loss(plait, *a), (None, 0))
    got = plait.compile(plait.grad(lambda *a: mapped(*a).sum(), (0, 1)))(weight, xs)
    leaves = weight.requires_grad_(), xs.requires_grad_()
    check(got, torch.autograd.grad(sum(loss(plain_control, weight, x) for x in xs), leaves))
    assert_loops_are_in_kernels(built)
