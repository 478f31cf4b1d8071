"""Functions whose `backward` is a linear function of its cotangents, but not linear as written."""

import torch
from torch.autograd import Function

import plait


def with_backward(backward, forward=torch.clone):
    """A Function of one tensor, whose `backward` gets the cotangent and that tensor."""

    class Given(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, cotangent):
            return backward(cotangent, *ctx.saved_tensors)

    return Given.apply


def system(x):
    """A positive definite matrix that depends on `x`."""
    return torch.diag(2 + x.sin()) + 0.25 * torch.outer(x.cos(), x.cos()) / len(x)


def conjugate_gradients(a, b):
    x, r, p = torch.zeros_like(b), b, b
    for _ in b:
        step = (r @ r) / (p @ a @ p)
        x, new = x + step * p, r - step * (a @ p)
        r, p = new, new + (new @ new) / (r @ r) * p
    return x


def python_loop(a, b):
    x = torch.zeros_like(b)
    while (r := b - a @ x).norm() > 1e-13:
        x = x + r / a.diagonal()
    return x


def while_loop(a, b):
    def step(x):
        return (x + (b - a @ x) / a.diagonal(),)

    return plait.while_loop(lambda x: (b - a @ x).norm() > 1e-13, step, (torch.zeros_like(b),))[0]


def by_norm(a, b):
    return torch.linalg.solve(a, b / b.norm()) * b.norm()


def by_largest(a, b):
    scale = b.abs().max().detach()
    return torch.linalg.solve(a, b / scale) * scale


def by_python_float(a, b):
    scale = float(b.detach().abs().max()) or 1.0
    return torch.linalg.solve(a, b / scale) * scale


def by_element(a, b):
    """Each element has a scale of its own, as each row has in a batched solver."""
    return torch.linalg.solve(a, b / b.abs() * b.abs())


def solved(x):
    """What each Function here computes."""
    return torch.linalg.solve(system(x), x.cos())


def implicit(solve):
    """`solved`, by a Function whose backward solves the adjoint system with `solve`."""

    class Implicit(Function):
        @staticmethod
        def forward(ctx, a, b):
            x = torch.linalg.solve(a, b)
            ctx.save_for_backward(a, x)
            return x

        @staticmethod
        def backward(ctx, cotangent):
            a, x = ctx.saved_tensors
            adjoint = solve(a, cotangent)
            return -torch.outer(adjoint, x), adjoint

    return lambda x: Implicit.apply(system(x), x.cos())
