"""Operators on tensors that the function fills or repeats, which a graph holds as broadcasts."""

import pytest
import torch

import plait

PROGRAMS = {
    "floor_divide": lambda x: x * (torch.full((5,), 9) // 4),
    "special": lambda x: x * torch.ones(5).lgamma().exp() + torch.zeros(1).acos(),
    "two_results": lambda x: x * torch.full((5,), 3).double().frexp().mantissa,
    "median": lambda x: x[1].repeat(7).median() + x.repeat(4, 1).median(0).values,
    "nanmedian": lambda x: x * torch.full((6,), 0.25).nanmedian(0).values,
    "tied_distances": lambda x: torch.pdist(x[:, None].repeat(1, 3), torch.inf),
    "deviation": lambda x: x * (x.repeat(7, 1).std(0) > 0),
}


@pytest.mark.parametrize("fn", PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_gradients_match_a_loop(fn):
    xs = torch.randn(16, 5)
    rows = xs.clone().requires_grad_()
    values = torch.stack([fn(x) for x in rows])
    want = values.detach(), *torch.autograd.grad(values.sum(), rows)
    both = plait.vmap(lambda x: (fn(x), plait.grad(lambda x: fn(x).sum())(x)))
    for mapped in both, plait.compile(both):
        torch.testing.assert_close(mapped(xs), want)


def test_the_deviation_of_equal_values_has_no_gradient():
    xs = torch.rand(64, 1).repeat(1, 7)
    for wrap in lambda fn: fn, plait.compile:
        assert not wrap(plait.vmap(plait.grad(torch.std)))(xs).any()


def test_the_gradient_of_a_repeated_value_is_summed_in_its_own_dtype():
    def total(x):
        return (x.repeat(300).half() * 300).float().sum()

    assert plait.grad(total)(torch.ones(1)) == 90_000  # beyond the range of float16
