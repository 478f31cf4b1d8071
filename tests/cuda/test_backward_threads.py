"""Autograd runs a GPU's backward pass on a thread of its own, which has none of plait's state."""

import pytest
import torch
from oracles import check, derivative

import plait


def slope(x):
    with torch.inference_mode(False):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


def accumulated(x):
    with torch.inference_mode(False):
        x = x.detach().requires_grad_()
        x.sin().sum().backward()
        return x.grad


@pytest.mark.parametrize("fn", [slope, accumulated])
def test_a_backward_pass_in_a_trace_stays_on_its_thread(fn):
    xs = torch.randn(4, 3, device="cuda")
    check(plait.vmap(fn)(xs), xs.cos())
    check(plait.compile(fn, "aten")(xs), xs.cos())
    assert torch.autograd.is_multithreading_enabled()


def test_a_backward_pass_knows_the_sizes_of_its_own_call():
    def fn(x):
        return (x[x > 0].sin().sum() * len(x) + x.repeat(2)[1:].cumsum(0).sum()).square()

    compiled = plait.compile(fn, "aten")
    xs = [torch.randn(n, device="cuda", requires_grad=True) for n in (8, 11, 14, 9, 20)]
    losses = [compiled(x) for x in xs]
    for x, got in zip(xs, torch.autograd.grad(sum(losses), xs, create_graph=True)):
        check(got, derivative(fn)(x))
        check(torch.autograd.grad(got.sum(), x, retain_graph=True)[0], derivative(fn, 2)(x).sum(0))
