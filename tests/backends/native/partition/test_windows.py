"""Convolutions and pooling, legalized to slices."""

import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop
from torch import nn

import plait
from plait.backends import aten, optimize
from plait.backends.native import backend as native
from plait.backends.native.partition.legalization import legalize
from plait.tracing.capture import capture
from plait.transforms.simplify import simplify

few = st.integers(1, 3)


def check_legalized(function, *args):
    """Check the legalized value and VJP, on ATen and in kernels, against autograd."""
    leaves = [x.clone().requires_grad_() for x in args]
    y = function(*leaves)
    cotangent = torch.randn_like(y)
    want = y, *torch.autograd.grad(y, leaves, cotangent)

    def both(cotangent, *args):
        y, pullback = plait.vjp(function, *args)
        return [y, *pullback(cotangent)], None

    graph = legalize(optimize(simplify(capture(both, [cotangent, *args]).graph)))
    assert not [n for n in graph.nodes if n.op.name == "Convolve" or "pool" in n.op.name]
    for build in aten.build, native.build:
        torch.testing.assert_close(build(graph)(cotangent, *args), want, equal_nan=True)


@settings(max_examples=12)
@given(st.integers(1, 3), st.booleans(), few, few, st.integers(0, 2), st.integers(1, 2), few)
def test_convolutions(rank, transposed, size, stride, padding, dilation, groups):
    convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    x = torch.randn(2, 2 * groups, *[7, 5, 6][:rank])
    kernel = torch.randn(2 * groups, 2, *[size, 2, 1][:rank])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    check_legalized(lambda x, kernel: convolve(x, kernel, **options), x, kernel)


@settings(max_examples=12)
@given(st.integers(1, 3), few, few, st.booleans(), st.integers(1, 2), st.booleans())
def test_max_pooling_with_ties_and_nan(rank, size, stride, pads, dilation, ceils):
    pool = getattr(F, f"max_pool{rank}d")
    x = torch.randint(3, (2, 2, *[7, 5, 6][:rank])).double()
    x[0, 0], x[1, 1, 2:4] = -math.inf, math.nan
    padding = pads * (size // 2)
    check_legalized(lambda x: pool(x, size, stride, padding, dilation, ceil_mode=ceils), x)


@settings(max_examples=12)
@given(st.integers(2, 3), few, few, st.booleans(), st.booleans(), st.booleans(), st.none() | few)
def test_average_pooling(rank, size, stride, pads, ceils, counts_padding, divisor):
    pool = getattr(F, f"avg_pool{rank}d")
    options = size, stride, pads * (size // 2), ceils, counts_padding, divisor
    check_legalized(lambda x: pool(x, *options), torch.randn(2, *[7, 5, 6][:rank]))


def test_per_example_gradients_of_a_small_network_are_one_kernel():
    net = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 2), nn.Tanh(), nn.AvgPool2d(3)),
    )
    params, xs = {k: x.detach() for k, x in net.named_parameters()}, torch.randn(200, 1, 1, 8, 8)

    def loss(weight, x):
        return plait.functional_call(net, params | {"0.weight": weight}, x).sum()

    weight, each = params["0.weight"], plait.compile(plait.vmap(plait.grad(loss), (None, 0)))
    check(each(weight, xs)[:4], loop(lambda x: derivative(lambda w: loss(w, x))(weight), xs[:4]))
    text = plait.explain(each, weight, xs)
    assert text.count("Native kernel") == 1 and "no native form" not in text


def test_large_convolutions_stay_whole():
    x, kernel = torch.randn(8, 64, 8, 8), torch.randn(64, 64, 3, 3)
    assert "Convolve has no native form" in plait.explain(plait.compile(F.conv2d), x, kernel)
