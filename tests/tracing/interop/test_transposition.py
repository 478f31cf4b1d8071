"""Forward mode from a `backward`, whether or not that is linear as written."""

import warnings

import backwards as bs
import pytest
import torch
import torch.nn.functional as F
from backwards import with_backward
from nestings import check_derivatives
from oracles import check, derivative
from torch.autograd import Function

import plait
from plait import jacfwd, jacrev

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")

SOLVERS = [
    bs.conjugate_gradients,
    bs.python_loop,
    bs.while_loop,
    bs.by_norm,
    bs.by_largest,
    bs.by_python_float,
    bs.by_element,
]


@pytest.mark.parametrize("solve", SOLVERS)
def test_jacobian_and_hessian(solve):
    fn, x = bs.implicit(solve), torch.randn(3)
    check(jacfwd(fn)(x), derivative(bs.solved)(x))
    want = derivative(lambda x: bs.solved(x).sin().sum(), 2)(x)
    check(plait.hessian(lambda x: fn(x).sin().sum())(x), want)


def test_every_nesting_to_the_third_order():
    sine = with_backward(lambda g, x: g / g.norm() * x.cos() * g.norm(), torch.sin)
    check_derivatives(lambda x: sine(x * x.roll(1)), 2, "aten", lambda x: (x * x.roll(1)).sin())
    x = torch.randn(3)
    check(jacfwd(jacrev(jacfwd(sine)))(x), derivative(torch.sin, 3)(x))


def test_linearize_and_laplacian():
    fn, (x, v) = bs.implicit(bs.by_largest), torch.randn(2, 3)
    check(plait.linearize(fn, x)[1](v), derivative(bs.solved)(x) @ v)
    want = derivative(lambda x: bs.solved(x).prod(), 2)(x).trace()
    check(plait.laplacian(lambda x: fn(x).prod())(x), want)


@pytest.mark.parametrize("is_foreign", [False, True])
def test_results_of_several_types_that_are_each_normalised(is_foreign):
    def results(x):
        return x.sin().float(), torch.complex(x, x * x)

    class Pair(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return results(torch.from_numpy(x.numpy(force=True)) if is_foreign else x)

        @staticmethod
        def backward(ctx, *cotangents):
            (x,), (a, b) = (
                ctx.saved_tensors,
                [(g / g.norm()).detach() * g.norm() for g in cotangents],
            )
            return a * x.cos() + b.real + 2 * x * b.imag

    x, v = torch.randn(2, 3)
    want = (x.cos() * v).float(), torch.complex(v, 2 * x * v)
    check(plait.jvp(Pair.apply, (x,), (v,))[1], want, 1e-5)


def test_large_basis_is_processed_in_chunks():
    sine = with_backward(lambda g, x: g / g.norm() * x.cos() * g.norm(), torch.sin)
    x, v = torch.randn(2, 4200, dtype=torch.float32)
    check(plait.jvp(sine, (x,), (v,))[1], x.cos() * v, 1e-4)


def masked(g, x):
    g = g.clone()
    g[x < 0] = 0
    return g


def recurrence(g, x):
    return plait.scan(lambda carry, row: (carry * 0.5 + row,) * 2, torch.zeros(()), g)[1]


def detached_recurrence(g, x):
    return plait.scan(lambda carry, row: (carry * 0.5 + row.detach(),) * 2, torch.zeros(()), g)[1]


LINEAR = {
    "masked": masked,
    "filled": lambda g, x: torch.where(x > 0, g, 0.0) + F.pad(g[1:], (0, 1)),
    "detached": lambda g, x: g.detach() * x,
    "opaque": lambda g, x: torch.fft.irfft(torch.fft.rfft(g) * torch.fft.rfft(x), 3),
    "scan": recurrence,
    "cond": lambda g, x: plait.cond(x.sum() > 0, torch.neg, lambda g: g * x, (g,)),
    "function": lambda g, x: with_backward(lambda g, x: -g)(g) * x,
}
NOT_PROVABLY_LINEAR = {
    "finite": lambda g, x: (g * x).nan_to_num(),
    "branch": lambda g, x: plait.cond(g.sum() > 0, lambda g: g * x, lambda g: x * g, (g,)),
    "detached_in_a_loop": detached_recurrence,
    "clipped": lambda g, x: g.clamp(-0.5, 0.5),
    "rectified": lambda g, x: g.relu() * x,
    "normalised": lambda g, x: g / g.norm(),
}


@pytest.mark.parametrize("name", LINEAR | NOT_PROVABLY_LINEAR)
def test_only_a_backward_that_is_not_provably_linear_warns(name):
    fn, x = with_backward((LINEAR | NOT_PROVABLY_LINEAR)[name]), torch.randn(3)
    plait.ir.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = jacfwd(fn)(x)
    check(got, derivative(fn)(x))
    assert ["Given is linear" in str(w.message) for w in caught] == [True] * (name not in LINEAR)


def test_term_without_a_cotangent_is_reported():
    decayed, x = with_backward(lambda g, x: g + 0.1 * x), torch.randn(3)
    with pytest.warns(UserWarning, match="Given may add a term"):
        check(jacfwd(decayed)(x), torch.eye(3))


def test_custom_op():
    @torch.library.custom_op("plait_tests::scaled_sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_autograd(
        lambda ctx, g: g / g.abs().max() * ctx.saved_tensors[0].cos() * g.abs().max(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    check_derivatives(lambda x: sine(x).exp(), 2, reference=lambda x: x.sin().exp())


def test_eager_fallback_does_not_trust_the_derivative_of_a_backward():
    """By Euler's theorem, this one's derivative at `u` maps `u` to the right result."""
    fn, x = with_backward(lambda g, x: (g / g.norm()).detach() * g.norm()), torch.randn(3)
    check(jacfwd(lambda x: fn(x.sin() * bool(x.data_ptr())))(x), x.cos().diag())
