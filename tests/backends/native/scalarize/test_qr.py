import math

import pytest
import torch
from backends.native.harness import TARGETS, graph_of, is_one_kernel

import plait
from plait.backends.native import backend as native
from plait.ops.qr import Qr

pytestmark = pytest.mark.usefixtures("always_fuse")


def in_kernel(a, is_complete=False, target="host"):
    graph = graph_of(Qr(is_complete).emit, a)
    assert is_one_kernel(graph)
    return native.build(graph, TARGETS[target])(a)


@pytest.mark.parametrize(
    ("shape", "is_complete", "dtype", "target"),
    [
        ((3, 3), False, torch.float32, "like_neon"),
        ((2, 4, 2), True, torch.float64, "host"),
        ((2, 5), False, torch.float64, "like_avx512"),
        ((1, 3), False, torch.float32, "host"),
        ((2, 20, 3), False, torch.float32, "like_avx512"),
        ((9, 5), True, torch.float64, "like_neon"),
        ((7, 16), False, torch.float64, "host"),
    ],
)
def test_factors_have_the_signs_of_lapack(shape, is_complete, dtype, target):
    a = torch.randn(19, *shape, dtype=dtype)
    a[0], a[1], a[2, ..., 0, 0] = 0, a[1].triu(), -0.0
    tolerance = 1000 * torch.finfo(dtype).eps
    got, want = in_kernel(a, is_complete, target), Qr(is_complete).run(a)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("n", [3, 9])
def test_rank_deficient_and_badly_scaled_matrices_are_factorised_stably(n):
    a = torch.randn(32, n, n, dtype=torch.float32)
    a[:8, :, 1], a[8:12, :, 0] = a[:8, :, 0], 0
    a[12:20] *= torch.logspace(-36, 36, n, dtype=a.dtype)
    a[20:28] *= torch.logspace(30, -30, n, dtype=a.dtype)[:, None]
    q, r = (x.double() for x in in_kernel(a))
    assert (q.mT @ q - torch.eye(n)).abs().max() < 2e-6 and not r.tril(-1).any()
    assert ((q @ r - a).norm(dim=1) <= 2e-6 * a.double().norm(dim=1)).all()

    spoiled = a.clone()
    spoiled[30, 1, 1] = math.nan
    for got, clean, want in zip(in_kernel(spoiled), (q, r), torch.linalg.qr(spoiled)):
        assert torch.equal(got[:30].double(), clean[:30])
        torch.testing.assert_close(got[30], want[30], equal_nan=True)


@pytest.mark.parametrize("shape", [(4, 3), (2, 3)])
def test_gradients_stay_in_the_kernel(shape):
    def loss(a):
        q, r = torch.linalg.qr(a)
        return q.sin().sum() + r.exp().sum()

    a = torch.randn(19, *shape, dtype=torch.float64, requires_grad=True)
    gradients = plait.compile(plait.vmap(plait.grad(loss)))
    torch.testing.assert_close(gradients(a.detach()), torch.autograd.grad(loss(a), a)[0])
    assert "ATen" not in plait.explain(gradients, a.detach())


def test_modes_without_a_derivative_are_in_the_kernel_and_refuse_one():
    def factors(a):
        return *torch.linalg.qr(a, "r"), *torch.linalg.qr(a, "complete")

    a, compiled = torch.randn(19, 3, 2, dtype=torch.float64), plait.compile(plait.vmap(factors))
    torch.testing.assert_close(compiled(a)[1:], factors(a)[1:])
    assert "no native form" not in plait.explain(compiled, a)
    for i in 1, 2:
        with pytest.raises((RuntimeError, NotImplementedError), match=r"derivative|differentiable"):
            plait.grad(lambda x, i=i: factors(x)[i].sum())(a[0])
