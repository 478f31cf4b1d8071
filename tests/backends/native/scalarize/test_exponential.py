import math

import pytest
import torch
from backends.native.harness import TARGETS, graph_of, is_one_kernel, kernels_of

import plait
from plait.backends.native import backend as native
from plait.ops.exponential import MatrixExp

pytestmark = pytest.mark.usefixtures("always_fuse")


def in_kernel(*matrices, target="host"):
    graph = graph_of(MatrixExp(), *matrices)
    assert any("MatrixExp" in str(kernel.graph) for kernel in kernels_of(graph))
    return native.build(graph, TARGETS[target])(*matrices)[0]


def error(got, want):
    """The largest error of any matrix, relative to that matrix's largest element."""
    return ((got - want).abs().amax((-2, -1)) / want.abs().amax((-2, -1))).max()


@pytest.mark.parametrize(
    ("dtype", "n", "directions", "target"),
    [
        (torch.float32, 4, 0, "like_avx512"),
        (torch.float64, 7, 1, "like_neon"),
        (torch.complex64, 3, 2, "host"),
        (torch.complex128, 2, 1, "like_avx512"),
        (torch.float64, 2, 3, "host"),
        (torch.float32, 16, 1, "host"),
    ],
)
def test_derivatives_match_pytorch(dtype, n, directions, target):
    a, *others = torch.randn(1 + directions, 19, n, n, dtype=dtype)
    a = a * torch.logspace(-3, 0.5, 19, dtype=dtype.to_real())[:, None, None]
    want = MatrixExp().run(*[x.to(torch.promote_types(dtype, torch.float64)) for x in (a, *others)])
    assert error(in_kernel(a, *others, target=target), want) < 200 * torch.finfo(dtype).eps


def test_error_is_within_ten_times_that_of_pytorch():
    a = torch.randn(64, 4, 4, dtype=torch.float32)
    grades = torch.logspace(0, 3, 4, dtype=torch.float32)
    rates = a.abs() - torch.diag_embed(a.abs().sum(-1))
    for x in a * 1e-20, a * 0.3, a * 8, (a - a.mT) * 1e3, a * grades / grades[:, None], rates * 50:
        want = torch.matrix_exp(x.double())
        assert error(in_kernel(x), want) <= 10 * error(torch.matrix_exp(x), want) + 1e-7


def test_a_huge_direction_costs_no_accuracy():
    a, direction = torch.randn(2, 19, 3, 3, dtype=torch.float32)
    assert torch.equal(in_kernel(a, direction * 2.0**60), in_kernel(a, direction) * 2.0**60)


def test_an_example_does_not_depend_on_its_neighbours():
    a = torch.randn(64, 4, 4, dtype=torch.float32)
    spoiled = a.clone()
    spoiled[:4, 1, 2] = torch.tensor([math.nan, math.inf, -math.inf, 3e38])
    spoiled[3, 0, 2] = 3e38
    spoiled[4], spoiled[5] = -1e30 * torch.eye(4), 0
    got = in_kernel(spoiled)
    assert got[:4].isnan().all() and not got[4].any() and torch.equal(got[5], torch.eye(4))
    assert torch.equal(got[6:], in_kernel(a)[6:])


def test_a_shared_matrix_and_a_stack_of_them_are_in_the_kernel():
    a = torch.randn(19, 14, 3, 3)
    assert is_one_kernel(graph_of(MatrixExp(), a))
    torch.testing.assert_close(in_kernel(a), torch.matrix_exp(a), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(in_kernel(a[0, 0]), torch.matrix_exp(a[0, 0]), rtol=1e-4, atol=1e-4)


def test_the_hessian_of_a_complex_evolution_is_in_the_kernel():
    terms = torch.randn(2, 3, 3, dtype=torch.complex128)

    def loss(x):
        return torch.matrix_exp(-1j * (x[0] * terms[0] + x[1] * terms[1]))[0, 2].abs() ** 2

    xs = torch.randn(19, 2, dtype=torch.float64)
    hessians = plait.compile(plait.vmap(plait.hessian(loss)))
    torch.testing.assert_close(hessians(xs)[3], torch.autograd.functional.hessian(loss, xs[3]))
    assert "MatrixExp" in (report := plait.explain(hessians, xs)) and "  MatrixExp" not in report
