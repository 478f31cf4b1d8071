"""An outermost, uncompiled `vmap` whose batch size keeps changing, against a loop."""

import pytest
import torch
from torch.testing import assert_close

import plait
from plait.transforms.batching import batch_graph


def newton(x):
    a = x.square().sum() + 1
    return plait.while_loop(lambda y: (y * y - a).abs() > 1e-9, lambda y: ((y + a / y) / 2,), (a,))[
        0
    ]


FUNCTIONS = {
    "pointwise": lambda x: (x.sin() * x.flip(0)).sum(),
    "matrices": lambda x: torch.linalg.solve(x.outer(x) + torch.eye(3), x).norm(),
    "convolution": lambda x: torch.conv1d(x[None], x[None, None, :2]).tanh().sum(),
    "sorting": lambda x: x.sort().values.cumprod(0)[x.argmax(0, keepdim=True)].sum(),
    "cond": lambda x: plait.cond(x[0] > 0, lambda: x[0].sqrt(), lambda: x.prod()),
    "while_loop": newton,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients_for_each_size(function):
    calls = []
    for n in 4, 5, 6, 1, 9, 0, 2:
        xs = torch.randn(n, 3, requires_grad=True)
        calls.append((xs, plait.vmap(function)(xs)))
    # Each backward pass comes after calls with other sizes.
    for xs, got in calls:
        assert got.shape == xs.shape[:1]
        if len(xs):
            want = torch.stack([function(x) for x in xs])
            assert_close(got, want)
            assert_close(*[torch.autograd.grad(y.square().sum(), xs) for y in (got, want)])


@pytest.mark.filterwarnings("ignore:vmap. Python reads")
def test_new_sizes_and_new_splits_need_no_new_batching():
    def function(x):
        return x.sum().exp() if x[0] > 0 else x[1]

    for n in range(30, 40):
        misses, xs = batch_graph.cache_info().misses, torch.randn(n, 2)
        assert_close(plait.vmap(function)(xs), torch.stack([function(x) for x in xs]))
    assert batch_graph.cache_info().misses == misses
