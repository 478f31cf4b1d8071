import math

import pytest
import torch
from backends.native.harness import assert_matches_aten, graph_of, is_one_kernel

from plait.backends.native import backend as native
from plait.ops import checks, linalg
from plait.ops.cofactors import Cofactors

pytestmark = pytest.mark.usefixtures("always_fuse")

SIZES = [1, 2, 5, 9, 14]  # unrolled, and looped


def general(a, b):
    solved = [*linalg.Inverse().emit(a), *linalg.Solve().emit(a, b)]
    return [*linalg.Slogdet().emit(a), linalg.Det()(a), *solved]


def definite(a, b):
    solvers = [
        linalg.TriangularSolve(upper, unit) for upper in (True, False) for unit in (True, False)
    ]
    solvers.append(linalg.CholeskySolve())
    return [*linalg.Cholesky().emit(a), *[solver(a, b) for solver in solvers]]


@pytest.mark.parametrize("n", SIZES)
def test_pivoted_factorisations(n):
    a, b = torch.randn(19, n, n), torch.randn(19, n, 3)
    if n > 1:
        a[::2, 0, 0] = 0
    graph = graph_of(general, a, b)
    assert is_one_kernel(graph)
    assert_matches_aten(graph, [a, b], tolerance=1e-8)


@pytest.mark.parametrize("n", SIZES)
def test_cholesky_and_triangular_solves(n):
    a, b = torch.randn(19, n, n, dtype=torch.float32), torch.randn(19, n, 2, dtype=torch.float32)
    a = a @ a.mT / n + torch.eye(n, dtype=torch.float32)
    graph = graph_of(definite, a, b)
    assert is_one_kernel(graph)
    assert_matches_aten(graph, [a, b])


@pytest.mark.parametrize("n", [3, 10])
def test_singular_matrices_do_not_disturb_the_others(n):
    a, b = torch.randn(12, n, n), torch.randn(12, n, 1)
    a[1], a[2, :, 1], a[3, 2], a[4, 1, 1] = 0, 0, a[3, 0], math.nan
    sign, logarithm, det, inverse, info, *_ = native.build(graph_of(general, a, b))(a, b)
    assert sign[1:4].tolist() == det[1:4].tolist() == [0, 0, 0]
    assert logarithm[1:4].tolist() == [-math.inf] * 3
    assert info[:4].tolist() == [0, 1, 2, n]
    assert logarithm[4].isnan()
    torch.testing.assert_close(inverse[5:], torch.linalg.inv(a[5:]))
    torch.testing.assert_close((sign[5:], logarithm[5:]), tuple(torch.linalg.slogdet(a[5:])))


@pytest.mark.parametrize(("n", "order"), [(5, 0), (8, 0), (6, 1), (5, 2)])
def test_cofactors_at_every_rank(n, order):
    a, *directions = torch.randn(order + 1, 11, n, n)
    for rank in range(n):
        a[rank] = a[rank, :, :rank] @ a[10, :rank]
    a[9, :, 0] = 0
    graph = graph_of(Cofactors(), a, *directions)
    assert is_one_kernel(graph)
    assert_matches_aten(graph, [a, *directions], tolerance=1e-9)


@pytest.mark.parametrize("op", [linalg.Inverse(), linalg.Cholesky()], ids=lambda op: op.name)
def test_a_failed_factorisation_raises_pytorchs_error(op):
    def checked(a):
        result, info = op.emit(a)
        checks.CheckInfo("linalg.inv" if op.name == "Inverse" else "linalg.cholesky").emit(info)
        return result

    a = torch.eye(3).repeat(11, 1, 1)
    graph = graph_of(checked, a)
    assert is_one_kernel(graph)
    run = native.build(graph)
    torch.testing.assert_close(run(a)[0], a)
    a[10, 1, 1] = 0
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 10"):
        run(a)
