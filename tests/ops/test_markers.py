"""Writes that autograd does not record keep their meaning in every nesting of the two modes."""

import pytest
import torch
import torch.nn.functional as F
from nestings import check_derivatives
from oracles import check
from torch.autograd import forward_ad

import plait


def written_by(write):
    def fn(x):
        y = (x * x.roll(1)).sin().clone()
        with torch.no_grad():
            write(y, x)
        return y.exp() * x

    return fn


# The write does not change the tangent, so both modes have autograd's derivatives.
SAME_TANGENT = {
    "clamp": written_by(lambda y, x: y.clamp_(min=-2)),
    "shift": written_by(lambda y, x: y.add_(0.5)),
    "shift_of_a_view": written_by(lambda y, x: y[1:].sub_(0.5)),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.roll(1).cos(), dim=0),
}


@pytest.mark.parametrize("name", SAME_TANGENT)
def test_second_derivatives(name):
    check_derivatives(SAME_TANGENT[name], 2)


def test_third_derivatives_when_compiled():
    check_derivatives(SAME_TANGENT["shift_of_a_view"], 3, "aten")


@pytest.mark.parametrize(
    "write",
    [lambda y, x: y.mul_(3), lambda y, x: y[0].mul_(x[1]), lambda y, x: y.zero_()],
    ids=["scale", "product", "zero"],
)
def test_gradient_of_a_tangent_that_the_write_changes(write):
    fn, x, direction = written_by(write), torch.randn(3, requires_grad=True), torch.randn(3)
    with forward_ad.dual_level():
        want = forward_ad.unpack_dual(fn(forward_ad.make_dual(x, direction))).tangent
    got = plait.grad_and_value(lambda x: plait.jvp(fn, (x,), (direction,))[1].sum())(x)
    check(got, (torch.autograd.grad(want.sum(), x)[0], want.sum()))
