"""What a compiled function does to its arguments' autograd state reaches the caller."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plait


def same_as_eager(f, experiment):
    compiled = plait.compile(f)
    for _ in range(3):  # the third call takes the fast path
        assert_close(experiment(compiled), experiment(f))


def leaf():
    return torch.arange(3.0, requires_grad=True)


def test_an_argument_retains_its_gradient():
    def f(h):
        h.retain_grad()
        return h.sin()

    def experiment(f):
        h = leaf() * 2
        (f(h) + h).sum().backward()
        return h.grad

    same_as_eager(f, experiment)


def test_an_argument_stays_detached():
    def experiment(f):
        h = leaf() * 2
        return f(h), h.requires_grad

    same_as_eager(lambda h: h.detach_().sin(), experiment)


def test_a_hook_on_an_argument_sees_its_whole_gradient():
    def f(h):
        h.register_hook(lambda g: g.clamp(max=1.5))
        return h.sin()

    def experiment(f):
        h = (x := leaf()) * 2
        (f(h) + h).sum().backward()
        return x.grad

    with pytest.warns(UserWarning, match="A hook on an argument"):
        same_as_eager(f, experiment)


def test_an_argument_keeps_the_gradient_of_a_backward_pass_inside():
    def attack(scale, x):
        x.requires_grad_().sin().sum().backward()
        return x.detach() + scale * x.grad.sign()

    def experiment(f):
        x = torch.arange(3.0)
        return f(torch.tensor(0.1), x), x.grad

    same_as_eager(attack, experiment)


def test_a_compiled_module_runs_its_own_backward_hook():
    compiled, x = plait.compile(nn.Tanh()), leaf()
    compiled.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    compiled(x).sum().backward()
    assert_close(x.grad, x.tanh().square() - 1)


def test_assigning_training_reaches_the_compiled_module():
    compiled = plait.compile(nn.Dropout(1.0))
    compiled.training = False
    assert_close(compiled(torch.ones(3)), torch.ones(3))
