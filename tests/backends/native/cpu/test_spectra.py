"""Functions that rest on `eigh` and `svd`, compiled, against a loop with autograd."""

import pytest
import torch

import plait

linalg = torch.linalg


def polar(a):
    u, _, vh = linalg.svd(a, full_matrices=False)
    return (a - u @ vh).abs().square().sum()


def norms(a):
    return sum(linalg.matrix_norm(a, order) for order in (2, -2, "nuc")) + linalg.cond(a).log()


def band(a):
    values, vectors = linalg.eigh(a + a.mH, "U")
    return values[0] + (vectors[:, :1].abs().square().sum(-1) ** 2).sum()


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (polar, (2, 3), torch.float64),
        (norms, (4, 2), torch.float64),
        (band, (2, 2), torch.complex128),
        (lambda a: linalg.pinv(a).sin().sum(), (2, 4), torch.float64),
        (lambda a: linalg.svdvals(a).prod(-1).sum().sin(), (14, 2, 2), torch.float64),
    ],
    ids=["polar", "norms", "band", "pinv", "stack"],
)
def test_gradients_are_fused_with_the_factorisation(fn, shape, dtype):
    a, compiled = torch.randn(200, *shape, dtype=dtype), plait.compile(plait.vmap(plait.grad(fn)))
    want = [torch.autograd.grad(fn(x.requires_grad_()), x)[0] for x in a[:20].clone()]
    torch.testing.assert_close(compiled(a)[:20], torch.stack(want))
    report = plait.explain(compiled, a)
    assert report.count("Native kernel") == 1 and "Jacobi:" not in report
    assert "no native form" not in report


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"atol": 0.5},
        {"rtol": torch.tensor(0.3)},
        {"atol": torch.tensor(0.5), "hermitian": True},
    ],
    ids=str,
)
def test_the_tolerances_of_pinv_and_matrix_rank(options):
    def both(a):
        return linalg.pinv(a, **options), linalg.matrix_rank(a, **options)

    a = torch.randn(50, 3, 3, dtype=torch.float64)
    a[::2, 2], a[::2, :, 2], a[1] = 0, 0, 0
    torch.testing.assert_close(plait.compile(plait.vmap(both))(a), both(a))


@pytest.mark.skipif(not hasattr(linalg, "polar"), reason="it needs PyTorch 2.14")
def test_pytorchs_polar_decomposition():
    a, compiled = torch.randn(50, 3, 2, dtype=torch.complex128), plait.compile(linalg.polar)
    torch.testing.assert_close(tuple(compiled(a)), tuple(linalg.polar(a)))
    assert "no native form" not in plait.explain(compiled, a)


def test_the_batch_size_may_change():
    compiled = plait.compile(plait.vmap(linalg.svdvals))
    for size in 30, 41, 7:
        a = torch.randn(size, 3, 2)
        torch.testing.assert_close(compiled(a), linalg.svdvals(a))


@pytest.mark.parametrize("shape", [(3, 30, 30), (16, 16)])
def test_explain_says_what_is_left_to_lapack(shape):
    a, compiled = torch.randn(shape), plait.compile(linalg.eigvalsh)
    torch.testing.assert_close(compiled(a), linalg.eigvalsh(a))
    assert "this large has no native form" in plait.explain(compiled, a)
