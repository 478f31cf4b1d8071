"""PyTorch's tools and the user's modes, around a transform and inside one."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import plait
from plait import grad, hessian, jacfwd, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("error:This needs real tensors")

TRANSFORMS = {
    "jacrev": (jacrev, 1),
    "jacfwd": (jacfwd, 1),
    "hessian": (hessian, 2),
    "compiled": (lambda f: plait.compile(grad(f), "aten"), 1),
}


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class Scaling(TorchFunctionMode):
    """Scales the results of a function that is also a primitive, and of one that is not."""

    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return (
            result * self.factor if func in (torch.sin, F.scaled_dot_product_attention) else result
        )


def make_loss():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return lambda x: net(x).sin().sum()


@pytest.mark.parametrize("tool", [lambda: FlopCounterMode(display=False), ModuleTracker, Passive])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_tool_leaves_derivatives_unchanged(name, tool):
    (transform, order), loss, x = TRANSFORMS[name], make_loss(), torch.randn(3)

    def inside(x):
        with tool():
            return loss(x)

    want = derivative(loss, order)(x)
    with tool():
        check(transform(loss)(x), want)
    check(transform(inside)(x), want)


def test_the_flop_counter_counts_the_whole_batch_and_both_passes():
    layer, xs = nn.Linear(3, 4), torch.randn(5, 3)
    for fn, passes in (
        (layer, 1),
        (plait.compile(layer), 1),
        (grad(lambda x: layer(x).sin().sum()), 2),
    ):
        with FlopCounterMode(display=False) as counter:
            vmap(fn)(xs)
        assert counter.get_total_flops() == passes * 2 * 5 * 3 * 4


def test_a_dispatch_mode_inside_keeps_second_derivatives_and_detach():
    def slope(x):
        with Passive():
            y = (x.tanh() * x.detach()).sum()
            return torch.autograd.grad(y, x, create_graph=True)[0]

    x = torch.randn(3)
    check(jacrev(slope)(x), (-2 * x.tanh() * (1 - x.tanh() ** 2) * x).diag())


def test_a_hook_on_several_gradients_may_watch_the_argument():
    seen = []

    def loss(x):
        y = x.exp()
        register_multi_grad_hook((x, y), seen.extend)
        return y.square().sum()

    x = torch.randn(3)
    check(grad(loss)(x), 2 * (2 * x).exp())
    check(seen, [2 * (2 * x).exp(), 2 * x.exp()])


def attention(x):
    return F.scaled_dot_product_attention(*[torch.sin(x)[None, :, None]] * 3).sum()


@pytest.mark.filterwarnings("ignore:compile. a TorchFunctionMode")
def test_a_function_mode_around_a_transform_acts_once():
    xs, mode, compiled = torch.randn(2, 3), Scaling(), plait.compile(vmap(attention), "aten")
    check(compiled(xs), loop(attention, xs))
    for mode.factor in 2.0, 3.0:
        with mode:
            want = loop(attention, xs)
            check((vmap(attention)(xs), compiled(xs)), (want, want))
            x = xs[0].clone().requires_grad_()
            check(grad(attention)(x), torch.autograd.grad(attention(x), x)[0])
    check(compiled(xs), loop(attention, xs))


def test_a_function_mode_inside_a_transform_acts_once():
    def scaled(x):
        with Scaling():
            return attention(x) + vmap(torch.sin)(x).sum()

    def reference(x):
        with Scaling():
            return attention(x) + torch.sin(x).sum()

    xs = torch.randn(2, 3)
    check(plait.compile(vmap(grad(scaled)), "aten")(xs), loop(derivative(reference), xs))


class Rounding(TorchDispatchMode):
    def __init__(self, is_in_place):
        super().__init__()
        self.round = torch.Tensor.round_ if is_in_place else torch.round

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return self.round(result, decimals=1) if op is torch.ops.aten.sin.default else result


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_are_those_of_the_operator_that_a_mode_replaces(name, is_in_place):
    def fn(x):
        with Rounding(is_in_place):
            y = x.sin()
        return (y * x).exp().sum()

    (transform, order), batch = TRANSFORMS[name], torch.randn(2, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Forward mode through a mode")
        check(vmap(transform(fn))(batch), loop(derivative(fn, order), batch))
