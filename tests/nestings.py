"""Checks of a function of one vector under nests of transforms, against a loop with autograd."""

import itertools

import torch
from oracles import check, derivative, loop

import plait


def check_derivatives(fn, order, backend=None, reference=None, modes=(plait.jacrev, plait.jacfwd)):
    """Every nesting of `order` Jacobians, under `vmap`."""
    batch = torch.randn(3, 3)
    want = loop(derivative(reference or fn, order), batch)
    for nesting in itertools.product(modes, repeat=order):
        nested = fn
        for mode in nesting:
            nested = mode(nested)
        mapped = plait.vmap(nested)
        check((plait.compile(mapped, backend) if backend else mapped)(batch), want)


def check_outer_autograd(fn, order, backend=None, reference=None):
    """Autograd's derivatives of the mapped function, in its input and in a captured weight."""
    weight = torch.randn(3, requires_grad=True)

    def slopes(mapped, batch):
        total = mapped(batch).sin().sum()
        for _ in range(order - 1):
            grads = torch.autograd.grad(total, (batch, weight), create_graph=True)
            total = sum(g.sin().sum() for g in grads)
        return torch.autograd.grad(total, (batch, weight))

    mapped = plait.vmap(lambda x: fn(x * weight))
    mapped = plait.compile(mapped, backend) if backend else mapped
    for _ in range(2):
        batch = torch.randn(3, 3, requires_grad=True)
        want = slopes(lambda xs: loop(lambda x: (reference or fn)(x * weight), xs), batch)
        check(slopes(mapped, batch), want)
