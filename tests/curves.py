"""Derivatives along a curve by nested autograd, and the comparison of `jet` with them."""

import math

import torch
from oracles import check

import plait


def random_series(x, order):
    return [torch.randn_like(x) / 2 for _ in range(order)]


def line(direction, order):
    """The series of a straight line."""
    return [direction, *[torch.zeros_like(direction)] * (order - 1)]


def slope(y, t):
    """The derivative of a real scalar, which can be differentiated again."""
    if not y.requires_grad:
        return torch.zeros_like(y)
    return torch.autograd.grad(y, t, create_graph=True, materialize_grads=True)[0].to(y.dtype)


def nested(fn, x, series):
    """The value and the derivatives of `fn` along the curve, stacked. One element at a time."""
    t = torch.zeros((), dtype=x.real.dtype, requires_grad=True)
    y = fn(
        x + sum(term * math.prod([t / j for j in range(1, k + 2)]) for k, term in enumerate(series))
    )
    parts = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    rows = [list(parts.flatten())]
    for _ in series:
        rows.append([slope(element, t) for element in rows[-1]])
    found = torch.stack([torch.stack(row).view(parts.shape) for row in rows])
    return torch.view_as_complex(found) if y.is_complex() else found


def stacked_jet(fn, x, series):
    """What `nested` returns, by `jet`."""
    value, terms = plait.jet(fn, (x,), (series,))
    return torch.stack([value, *terms])


def check_jet(fn, x, order, reference=None):
    """Compare with nested autograd along a random curve through `x`."""
    series = random_series(x, order)
    check(stacked_jet(fn, x, series), nested(reference or fn, x, series))
