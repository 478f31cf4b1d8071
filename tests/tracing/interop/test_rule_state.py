"""A `backward` reads its state as it is after the whole forward pass, as in eager code."""

from types import SimpleNamespace

import pytest
import torch
from backwards import with_backward
from oracles import check, derivative, loop

import plait
from plait import grad, jacfwd, vmap

pytestmark = pytest.mark.filterwarnings("ignore:This needs real tensors")

settings = SimpleNamespace(scale=1.0)


def current_scale():
    return settings.scale


scaled = with_backward(lambda g, x: g * current_scale())


def attribute_of_a_global(x):
    settings.scale = 1.0
    y = scaled(x)
    settings.scale = 2.0
    return y


def changed_between_calls(x):
    settings.scale = 1.0
    y = scaled(x)
    settings.scale = 2.0
    return scaled(y) / 2


def closure_variable(x):
    scale = 1.0
    y = with_backward(lambda g, x: g * scale)(x)
    scale = 2.0
    return y


def tensor_written_in_place(x):
    scale = torch.ones(())
    y = with_backward(lambda g, x: g * scale)(x)
    scale += 1
    return y


def note_from_another_backward(x):
    notes = {}
    y = with_backward(lambda g, x: g + notes.get("extra", 0))(x)
    return with_backward(lambda g, x: notes.update(extra=g * 1) or g)(y)


def attribute_of_the_node(x):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * getattr(ctx, "scale", 1.0)

    y = Scaled.apply(x)
    y.grad_fn.scale = 2.0
    return y


@pytest.mark.parametrize(
    "doubles",
    [
        attribute_of_a_global,
        changed_between_calls,
        closure_variable,
        tensor_written_in_place,
        note_from_another_backward,
        attribute_of_the_node,
    ],
)
def test_change_after_the_call(doubles):
    def total(x):
        return doubles(x.sin()).sum()

    def inner_gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(total(x), x)[0]

    batch = torch.randn(2, 3)
    for slope in grad(total), inner_gradient:
        check(vmap(slope)(batch), 2 * batch.cos())
    check(
        derivative(lambda xs: plait.compile(vmap(total), "aten")(xs).sum())(batch), 2 * batch.cos()
    )


@pytest.mark.parametrize("place", [vmap, lambda f: plait.compile(f, "aten")])
@pytest.mark.parametrize("is_inside", [False, True])
def test_change_after_the_transform_has_returned_is_reported(place, is_inside):
    def total(x):
        settings.scale = 1.0
        y = place(scaled)(x)
        settings.scale = 2.0
        return y.sum()

    plait.ir.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="Given may read 'scale', which has changed"):
        (grad if is_inside else derivative)(total)(torch.ones(2))


def test_forward_mode():
    check(jacfwd(closure_variable)(torch.randn(3)), 2 * torch.eye(3))


@pytest.mark.filterwarnings("error")
def test_counts_and_changes_after_the_gradient_keep_the_function_traced():
    calls = SimpleNamespace(count=0)

    def backward(g, x):
        calls.count += 1
        return g * settings.scale

    def steps(x):
        counted = with_backward(backward)
        for settings.scale in 1.0, 2.0:
            x = x - grad(lambda x: counted(counted(x)).sin().sum())(x)
        return x

    def plain(x):
        x = x - x.cos()
        return x - 4 * x.cos()

    batch = torch.randn(2, 3)
    check(vmap(steps)(batch), loop(plain, batch))
