import math

import pytest
import torch
from backends.native.harness import TARGETS, is_one_kernel
from backends.native.random_spectra import check, check_seed, factorise, hard_matrices, traced

from plait.backends.native import backend as native
from plait.backends.native.scalarize import jacobi
from plait.backends.native.scalarize.spectra import Jacobi
from plait.backends.native.sign_rule import SignRule

pytestmark = pytest.mark.usefixtures("always_fuse")


@pytest.fixture
def no_lapack(monkeypatch):
    monkeypatch.setattr(Jacobi, "_by_lapack", lambda *_: pytest.fail("a matrix did not converge"))


@pytest.mark.usefixtures("no_lapack")
@pytest.mark.parametrize("seed", range(8))
def test_errors_are_near_lapacks(seed):
    check_seed(seed, 5, list(TARGETS.values())[seed % 3])


@pytest.mark.usefixtures("no_lapack")
@pytest.mark.parametrize(("form", "rows", "columns"), [("L", 13, 13), ("reduced", 3, 14)])
def test_matrices_with_looped_axes(form, rows, columns):
    check(form, rows, columns, torch.float32)


@pytest.mark.parametrize("form", ["L", "reduced"])
def test_an_example_does_not_depend_on_its_neighbours(form):
    a = hard_matrices(3, 3, torch.float32, form == "L").flatten(0, 1)
    graph, order = traced(lambda a: factorise(a, form), a), torch.randperm(len(a))
    assert is_one_kernel(graph)
    run = native.build(graph)
    for y, shuffled in zip(run(a), run(a[order])):
        assert torch.equal(y[order].view(torch.int32), shuffled.view(torch.int32))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("form", ["L", "reduced"])
def test_a_bad_matrix_gives_what_pytorch_gives(form, bad):
    a = hard_matrices(3, 3, torch.float32, form == "L").flatten(0, 1)
    run = native.build(traced(lambda a: factorise(a, form), a))
    before = run(a)
    a[-1, 1, 0] = bad
    try:
        want = factorise(a, form)
    except torch.linalg.LinAlgError:
        with pytest.raises(torch.linalg.LinAlgError, match=f"Batch element {len(a) - 1}"):
            run(a)
        return
    for y, old, exact in zip(run(a), before, want):
        assert torch.equal(y[:-1], old[:-1])
        torch.testing.assert_close(y[-1], exact[-1], equal_nan=True)


def test_only_a_matrix_that_does_not_converge_goes_to_lapack(monkeypatch):
    monkeypatch.setattr(jacobi, "_MOST_SWEEPS", 1)
    a = torch.diag(torch.arange(6.0)).repeat(23, 1, 1)
    a[:, 1, 0], a[5] = 0.5, torch.randn(6, 6)
    graph = traced(lambda a: list(torch.linalg.eigh(a)), a)
    (values, vectors), want = native.build(graph)(a), torch.linalg.eigh(a)
    torch.testing.assert_close(values, want.eigenvalues)
    assert torch.equal(vectors[5], *SignRule().run(want.eigenvectors[5]))
    a[5] = a[0]
    assert torch.equal(native.build(graph)(a)[1][6:], vectors[6:])


def test_signs_do_not_hang_on_rounding():
    a = torch.tensor([[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]]) + 1e-15 * torch.randn(90, 3, 3)
    u, _, vh = native.build(traced(lambda a: factorise(a, "L"), a))(a)
    torch.testing.assert_close(u, u[0].expand_as(u))
    torch.testing.assert_close(u, vh.mT)
