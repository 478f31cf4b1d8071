"""`chunk_size` changes the peak memory, but not the results."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop, peak_bytes

import plait
from plait import grad, hessian, jacfwd, jacrev, vmap


def field(x):
    return (x.sin() * x.roll(1) + x.sum()).tanh()


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(1, 7), st.sampled_from([jacrev, jacfwd]))
def test_any_chunk_gives_the_jacobian_and_its_gradient(size, chunk, jacobian):
    x = torch.randn(size, requires_grad=True)
    chunked, want = jacobian(field, chunk_size=chunk), derivative(field)
    slope = torch.autograd.grad(want(x).square().sum(), x)[0]
    check(chunked(x), want(x))
    check(torch.autograd.grad(chunked(x).square().sum(), x)[0], slope)
    check(grad(lambda x: chunked(x).square().sum())(x), slope)


@settings(max_examples=12)
@given(st.integers(0, 7), st.integers(1, 8))
def test_any_chunk_gives_the_loop(size, chunk):
    x, w = torch.randn(size, 3), torch.randn(3)
    want = loop(lambda x: field(x * w), x) if size else x, w.exp()
    options = {"func": lambda x, w: (field(x * w), w.exp()), "in_dims": (0, None)}
    check(vmap(**options, out_dims=(0, None), chunk_size=chunk)(x, w), want)
    check(plait.chunk_vmap(**options, out_dims=(0, None), chunks=chunk)(x, w), want)


def two_outputs(x, y):
    return x + y, x.sum(0)


def dense(x, y):
    return (x @ y).tanh(), y


def potential(x, y):
    return (x * y.T).sin().sum().square()


BOUNDED = {
    "jacrev": jacrev(two_outputs, (0, 1), chunk_size=60),
    "jacfwd": jacfwd(two_outputs, (0, 1), chunk_size=60),
    "jacrev_dense": jacrev(dense, (0, 1), chunk_size=30),
    "jacfwd_dense": jacfwd(dense, (0, 1), chunk_size=30),
    "hessian": hessian(potential, (0, 1), chunk_size=30),
    "mapped_jacrev": lambda x, y: vmap(jacrev(dense, chunk_size=20))(x[None], y[None]),
    "vmap": lambda x, y: vmap(lambda s: (s * x).sin() @ y, 0, 1, chunk_size=30)(x.flatten()),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("fn", BOUNDED.values(), ids=BOUNDED)
def test_peak_memory_is_little_more_than_the_result(fn, requires_grad):
    x, y = torch.randn(2, 24, 24, requires_grad=requires_grad)
    result = sum(block.nbytes for block in torch.utils._pytree.tree_leaves(fn(x, y)))
    assert result <= peak_bytes(lambda: fn(x, y)) <= 1.25 * result


def test_grad_frees_as_it_goes():
    def deep(x):
        for _ in range(20):
            x = x.sin()
        return x.sum()

    x = torch.randn(100, 100)
    eager = peak_bytes(lambda: deep(x.detach().requires_grad_()).backward())
    assert peak_bytes(lambda: grad(deep)(x)) <= 1.1 * eager
