"""A derivative must use the vectors that the call returned, whatever their signs."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import plait
from plait import vmap

linalg = torch.linalg


def eigenvectors(a):
    return linalg.eigh(a + a.mT).eigenvectors


def left_vectors(a):
    return linalg.svd(a).U


def scanned(a):
    return plait.scan(lambda count, x: (count + 1, eigenvectors(x)), a[0, 0, 0], a)[1]


def aligned(fn, a, like):
    """Eager `fn(a)`, with the signs of the columns of `like`."""
    vectors = fn(a)
    return vectors * (vectors * like).sum(-2, keepdim=True).sign().detach()


def two_derivatives(y, a, weights):
    (slope,) = torch.autograd.grad((y * weights).sum(), a, create_graph=True)
    return slope, *torch.autograd.grad(slope.sin().sum(), a)


def matrices(count=40):
    return (torch.diag(torch.tensor([3.0, 1.0, 2.0])) + 0.2 * torch.randn(count, 3, 3)).double()


@pytest.mark.parametrize(
    ("fn", "eager"),
    [
        (vmap(left_vectors), left_vectors),
        (vmap(eigenvectors, chunk_size=20), eigenvectors),
        (lambda a: checkpoint(eigenvectors, a, use_reentrant=False), eigenvectors),
        (scanned, eigenvectors),
    ],
    ids=["svd", "chunked", "checkpointed", "scanned"],
)
def test_backward_passes_match_the_returned_vectors(fn, eager):
    compiled, a, weights = plait.compile(fn), matrices().requires_grad_(), matrices()
    want = two_derivatives(aligned(eager, a, compiled(a)), a, weights)
    assert not torch.allclose(compiled(a), eager(a))  # some signs are not LAPACK's
    for _ in range(2):  # the second call saves residuals
        torch.testing.assert_close(torch.autograd.grad(compiled(a), a, weights), want[:1])
    torch.testing.assert_close(two_derivatives(compiled(a), a, weights), want)


@pytest.mark.parametrize("fn", [vmap(eigenvectors), scanned], ids=["mapped", "scanned"])
@pytest.mark.parametrize("is_forward_observed", [True, False])
def test_one_pass_may_run_on_aten(fn, is_forward_observed):
    compiled = plait.compile(fn)
    a, weights = matrices().requires_grad_(), matrices()
    compiled(a)
    modes = [FlopCounterMode(display=False), contextlib.nullcontext()]
    with modes[not is_forward_observed]:
        y = compiled(a)
    with modes[is_forward_observed]:
        got = torch.autograd.grad(y, a, weights)
    torch.testing.assert_close(got, torch.autograd.grad(aligned(eigenvectors, a, y), a, weights))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 2), torch.float32), ((3, 2), torch.float64), ((2, 3), torch.cdouble)]
)
def test_a_recorded_graph_has_the_signs_of_the_kernel(shape, dtype):
    def vectors(a):
        u, _, vh = linalg.svd(a)
        return u[..., :2], vh[..., :2, :], linalg.eigh(a[..., :2, :2]).eigenvectors

    compiled, (a, b) = plait.compile(vectors), torch.randn(2, 20, *shape, dtype=dtype)
    torch.testing.assert_close(make_fx(lambda a: compiled(a))(a)(b), compiled(b), atol=1e-4, rtol=0)


def test_a_tangent_matches_the_returned_vectors():
    with forward_ad.dual_level():
        a = forward_ad.make_dual(matrices(), matrices())
        y = plait.compile(vmap(eigenvectors))(a)
        want = aligned(eigenvectors, a, y)
        torch.testing.assert_close(*[forward_ad.unpack_dual(x).tangent for x in (y, want)])


@pytest.mark.filterwarnings("ignore:compile. Python reads")
def test_python_may_choose_signs():
    def positive(a):
        vector = eigenvectors(a)[:, 0]
        return vector if vector[1] > 0 else -vector

    compiled = plait.compile(positive)
    for a in matrices(4):
        torch.testing.assert_close(compiled(a), positive(a))
    assert "whose results Python reads" in plait.explain(compiled, a)
