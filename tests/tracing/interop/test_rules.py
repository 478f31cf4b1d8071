"""A `backward` counts only where autograd would call it, though plait may give it zeros."""

import backwards as bs
import pytest
import torch
from backwards import with_backward
from oracles import check, derivative, loop

import plait
from plait import grad, jacfwd, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")

decayed = with_backward(lambda g, x: g + 0.1 * x)


def numpy_sine(x):
    return torch.from_numpy(x.numpy(force=True)).sin()


@pytest.fixture(params=[torch.sin, numpy_sine])
def sine(request):
    return with_backward(lambda g, x: g / g.norm() * x.cos() * g.norm(), request.param)


def test_jacobian_with_many_outputs():
    def fn(x):
        return (decayed(x), *(x * k for k in range(5)))

    x = torch.randn(3)
    check(jacrev(fn)(x), derivative(fn)(x))


def test_split_batch():
    def fn(x):
        return decayed(x * weight) if x[0] > 0 else x

    batch, weight = torch.rand(10, 2), torch.randn(2, requires_grad=True)
    batch[3] *= -1
    check(*[torch.autograd.grad(y.sum(), weight) for y in (vmap(fn)(batch), loop(fn, batch))])


def test_branch_that_ignores_the_result(sine):
    def chosen(x):
        return plait.cond(x[0] > 0, lambda x, y: x.exp(), torch.mul, (x, sine(x))).sum()

    def plain(x):
        return (x.exp() if x[0] > 0 else x * x.sin()).sum()

    batch = torch.tensor([[1.0, 2.0], [-1.0, 0.5]])
    want = loop(derivative(plain), batch)
    check(vmap(grad(chosen))(batch), want)
    check(grad(lambda xs: vmap(chosen)(xs).sum())(batch), want)
    for outer in jacrev, jacfwd:
        check(vmap(outer(grad(chosen)))(batch), loop(derivative(plain, 2), batch))


def test_constant_term_beside_a_branch_is_reported():
    with pytest.warns(UserWarning, match="(?s)Given may add a term.*test_rules.py"):
        grad(lambda x: plait.cond(x > 0, torch.neg, torch.exp, (decayed(x),)))(torch.ones(()))


@pytest.mark.parametrize("solve", [bs.while_loop, bs.by_norm])
def test_hessian_at_a_minimum_where_the_cotangent_is_zero(solve):
    x = torch.randn(3)
    target, slopes = bs.solved(x), derivative(bs.solved)(x)
    got = plait.hessian(lambda x: (bs.implicit(solve)(x) - target).square().sum() / 2)(x)
    check(got, slopes.T @ slopes)


class Exp(torch.autograd.Function):
    """Its `backward` detaches whatever does not require grad, as `functional.vjp` does."""

    @staticmethod
    def forward(ctx, x, is_saved):
        y = x.exp()
        ctx.save_for_backward(x, y)
        ctx.y = None if is_saved else y
        return y

    @staticmethod
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        if not x.requires_grad:
            return None, None
        y = y if ctx.y is None else ctx.y
        return torch.autograd.functional.vjp(lambda y: y * y / 2, y, cotangent, True)[1], None


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("outer", [jacfwd, jacrev, lambda fn: derivative(plait.compile(fn))])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_what_has_a_derivative_requires_grad_in_a_backward(outer, inner, is_saved):
    x = torch.randn(3)
    got = outer(inner(lambda x: Exp.apply(x, is_saved).sin().sum()))(x)
    check(got, derivative(lambda x: x.exp().sin().sum(), 2)(x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "backward",
    [lambda g, x: torch.mul(g, 2, out=torch.empty(3)), lambda g, x: 2 * g.requires_grad_(False)],
)
def test_backward_that_refuses_a_cotangent_that_requires_grad(backward):
    doubled = with_backward(backward, lambda x: 2 * x)
    x = torch.randn(3)
    check(plait.hessian(lambda x: doubled(x).sin().sum())(x), (-4 * (2 * x).sin()).diag())


class Frugal(torch.autograd.Function):
    """It computes a gradient only if a tensor requires one, and asks in `forward` or later."""

    @staticmethod
    def forward(ctx, x, asks_early):
        ctx.parts = [x] if not asks_early or x.requires_grad else []
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        slopes = [x.cos() for x in ctx.parts if x.requires_grad]
        return cotangent * sum(slopes), None


@pytest.mark.parametrize("asks_early", [True, False])
@pytest.mark.parametrize("outer", [lambda fn: fn, plait.compile])
def test_forward_mode_through_a_function_that_reads_requires_grad(outer, asks_early):
    batch = torch.randn(2, 3)
    got = outer(vmap(jacfwd(lambda x: Frugal.apply(2 * x, asks_early))))(batch)
    check(got, torch.diag_embed(2 * (2 * batch).cos()))


@pytest.mark.filterwarnings("ignore:compile.*was traced")
def test_a_compiled_function_reads_requires_grad_in_each_forward_pass():
    sine, x = plait.compile(lambda x: Frugal.apply(x, True)), torch.randn(3)
    for _ in range(3):
        check(jacfwd(lambda y: sine(x) + sine(y))(x), x.cos().diag())
