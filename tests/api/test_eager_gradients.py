"""An uncompiled `grad` that keeps meeting new shapes gives what its first, traced calls give."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plait
from plait.tracing.core.tracer import Tracer

SIZES = range(2, 8)


def by_autograd(function, x):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, create_graph=True)[0]


def test_a_new_closure_for_each_graph_is_not_traced_for_long():
    layer, seen = torch.nn.Linear(3, 1), []

    def energy(positions, edges):
        seen.append(isinstance(positions, Tracer))
        return layer(positions[edges[0]] - positions[edges[1]]).tanh().sum()

    for n in SIZES:
        positions, edges = torch.randn(9, 3), torch.randint(9, (2, n))
        got = plait.grad(lambda x, edges=edges: energy(x, edges))(positions)
        want = by_autograd(lambda x, edges=edges: energy(x, edges), positions)
        assert_close(got, want)
        assert_close(*[torch.autograd.grad(y.square().sum(), layer.weight) for y in (got, want)])
    assert seen[::2] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_results_require_grad_only_if_they_lead_to_the_callers_tensors(mode):
    weight = torch.tensor(2.0, requires_grad=True)

    def function(a, b, unused):
        return (a + b).sum() + a.square().sum() + weight, (a * 2, a * weight)

    for n in SIZES:
        a, b, unused = torch.randn(3, n)
        with mode():
            gradients, (value, aux) = plait.grad_and_value(function, (0, 1, 2), True)(a, b, unused)
        assert_close(gradients, (1 + 2 * a, torch.ones(n), torch.zeros(n)))
        assert_close((value, aux), function(a, b, unused))
        is_on = mode is torch.enable_grad
        assert [y.requires_grad for y in (*gradients, value, *aux)] == [0, 0, 0, is_on, 0, is_on]
        assert all(y.is_contiguous() for y in gradients) and weight.grad is None


def test_an_argument_is_distinct_from_the_same_tensor_in_the_closure():
    for n in SIZES:
        x = torch.randn(n, requires_grad=True)
        gradient = plait.grad(lambda y, x=x: (y * x.sin()).sum())(x)
        assert_close(gradient, x.sin())
        assert_close(torch.autograd.grad(gradient.sum(), x)[0], x.cos())


def attended(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3).square().sum()


def attended_by_formula(x):
    return ((x @ x.T / 2).softmax(-1) @ x).square().sum()


@pytest.mark.parametrize("start", [0, 6])
def test_an_operator_with_no_second_derivative_in_autograd_keeps_its_own(start):
    def function(x, attention=attended, start=start):
        return attention(x) if len(x) >= start else x.sin().sum()

    gradient = plait.grad(lambda x: function(x))
    for n in SIZES:
        x = torch.randn(n, 4, requires_grad=True)
        want = by_autograd(lambda x: function(x, attended_by_formula), x)
        assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in (gradient(x), want)])


def test_a_write_to_a_tensor_that_autograd_would_save_keeps_working():
    calls = []

    def function(x):
        calls.append(len(x))
        return x.exp().add_(1).sum()

    for n in SIZES:
        assert_close(plait.grad(function)(x := torch.randn(n)), x.exp())
    assert calls == [*SIZES]


def test_writes_to_outer_tensors_happen_once_for_each_call():
    total = torch.zeros(())
    for n in SIZES:
        plait.grad(lambda x: total.add_(1).detach() * 0 + x.sum())(torch.ones(n))
    assert total == len(SIZES)


def test_bad_input_raises_the_same_errors():
    gradient = plait.grad(lambda x: x.sin().sum(0))
    for n in SIZES:
        assert_close(gradient(x := torch.randn(n)), x.cos())
        with pytest.raises(RuntimeError, match="to return a scalar Tensor"):
            gradient(torch.ones(n, 2))
        with pytest.raises(RuntimeError, match="floating point dtype"):
            gradient(torch.arange(n))


def test_a_compiled_function_inside_stops_being_traced(capsys):
    @plait.compile(backend="aten")
    def inner(x):
        print("ran")
        return x.sin().cumsum(0)

    for n in range(2, 12):
        capsys.readouterr()
        got = plait.grad(lambda x: inner(x).square().sum())(x := torch.randn(n))
        assert_close(got, by_autograd(lambda x: x.sin().cumsum(0).square().sum(), x))
    assert not capsys.readouterr().out
