"""Derivatives of determinants, also of singular and badly scaled matrices."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop

import plait


def leibniz(a):
    """The determinant as a sum over permutations, which autograd can differentiate at any rank."""
    orders = torch.tensor(list(itertools.permutations(range(len(a)))))
    inversions = (orders[:, :, None] > orders[:, None]).triu().sum((1, 2))
    terms = (-1) ** inversions
    for row, columns in zip(a, orders.T):
        terms = terms * row[columns]
    return terms.sum()


def awkward_matrices(size, dtype=torch.float64):
    def of_rank(rank):
        return torch.randn(size, rank, dtype=dtype) @ torch.randn(rank, size, dtype=dtype)

    nearly = [of_rank(max(size - 2, 0)) + gap * of_rank(size) for gap in (1e-3, 1e-6, 1e-12)]
    diagonals = [torch.ones(size), torch.arange(size), torch.arange(size) // 2]
    others = [diagonal.to(dtype).diag() for diagonal in diagonals]
    return torch.stack([*map(of_rank, range(size + 1)), *nearly, *others])


def along_planes(det, a, planes):
    """A real function of two numbers, whose derivatives are those of `det` at `a`."""

    def fn(t):
        value = det(a + (planes * t.sin()[:, None, None]).sum(0))
        return torch.view_as_real(value) if value.is_complex() else value

    return fn


def nested(modes, fn):
    for mode in modes:
        fn = getattr(plait, mode)(fn)
    return fn


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize("shape", [(6, 1), (1, 6)], ids=["rows", "columns"])
@pytest.mark.parametrize("order", [2, 3])
def test_tiny_rows_and_columns_keep_their_digits(order, shape, dtype):
    """Such scales occur in a Slater determinant when one electron is far from all orbitals."""
    scales = torch.tensor([1, 1e-18, 1, 1e-9, 1e5, 1]).view(shape)
    a, *planes = torch.randn(3, 6, 6, dtype=dtype)
    planes, t = torch.stack(planes), torch.zeros(2)
    got = nested(["jacrev"] * order, along_planes(torch.det, a * scales, planes * scales))(t)
    check(got / scales.prod(), derivative(along_planes(leibniz, a, planes), order)(t))


def test_a_graph_recorded_at_regular_matrices_serves_singular_ones():
    matrices, t, planes = awkward_matrices(5), torch.zeros(2), torch.randn(2, 5, 5)
    hessians = plait.vmap(lambda a: plait.hessian(along_planes(torch.det, a, planes))(t))
    recorded = plait.make_fx(lambda a: hessians(a))(torch.randn_like(matrices))
    want = loop(lambda a: derivative(along_planes(leibniz, a, planes), 2)(t), matrices)
    check(recorded(matrices), want)


MODES = [m for n in (1, 2, 3) for m in itertools.product(["jacrev", "jacfwd"], repeat=n)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize("size", [1, 2, 4, 5])
@pytest.mark.sweep
def test_det_at_every_rank_in_every_nesting(size, dtype):
    matrices, t = awkward_matrices(size, dtype), torch.zeros(2)
    planes = torch.randn(2, size, size, dtype=dtype)
    for order, nestings in itertools.groupby(MODES, len):
        want = loop(lambda a, n=order: derivative(along_planes(leibniz, a, planes), n)(t), matrices)
        for modes in nestings:
            got = plait.vmap(lambda a, m=modes: nested(m, along_planes(torch.det, a, planes))(t))
            check(got(matrices), want)


@settings(max_examples=15)
@given(st.integers(5, 6), st.integers(0, 6), st.integers(1, 4), st.integers(0, 100))
def test_derivatives_to_the_fourth_order_along_a_line(size, rank, order, seed):
    torch.manual_seed(seed)
    a, line = torch.randn(size, rank) @ torch.randn(rank, size), torch.randn(1, size, size)
    t = torch.zeros(1)
    got = nested(["jacfwd"] * order, along_planes(torch.det, a, line))(t)
    check(got, derivative(along_planes(leibniz, a, line), order)(t), 1e-6)


@pytest.mark.parametrize("size", [3, 4, 5])
def test_compiled_hessian_and_laplacian_of_a_mixed_batch(size):
    matrices = awkward_matrices(size)
    check(
        plait.compile(plait.vmap(plait.hessian(torch.det)))(matrices),
        loop(derivative(leibniz, 2), matrices),
    )
    want = loop(derivative(leibniz), matrices).square().sum((1, 2)) * 2
    check(plait.compile(plait.vmap(plait.laplacian(lambda a: a.det() ** 2)))(matrices), want)


def test_single_precision_survives_a_nearly_singular_matrix():
    matrices = awkward_matrices(5).float()
    want = loop(derivative(leibniz, 2), matrices.double())
    got = plait.vmap(plait.hessian(torch.det))(matrices)
    assert ((got - want).flatten(1).norm(dim=1) <= 1e-4 * (1 + want.flatten(1).norm(dim=1))).all()


LOGARITHMS = {
    "size": (lambda a: a.slogdet()[1], lambda a: leibniz(a).abs().log()),
    "sign": (lambda a: a.slogdet()[0] * a[0, 0], lambda a: leibniz(a).sgn() * a[0, 0]),
    "logdet": (torch.logdet, lambda a: leibniz(a).log()),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize(("fn", "plain"), LOGARITHMS.values(), ids=LOGARITHMS)
def test_logarithms_in_every_nesting(fn, plain, dtype):
    a, *planes = torch.randn(3, 3, 3, dtype=dtype)
    a, planes, t = a + 4 * torch.eye(3), torch.stack(planes), torch.zeros(2)
    for modes in MODES:
        want = derivative(along_planes(plain, a, planes), len(modes))(t)
        check(nested(modes, along_planes(fn, a, planes))(t), want)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fn", [torch.det, lambda a: a.slogdet()[1]], ids=["det", "slogdet"])
def test_bad_matrices_leave_the_other_examples_alone(fn, compiled):
    matrices = torch.stack([torch.ones(5, 5), torch.randn(5, 5), torch.full((5, 5), torch.nan)])
    operator = plait.vmap(plait.grad_and_value(fn))
    slopes, values = (plait.compile(operator) if compiled else operator)(matrices)
    check(values, loop(fn, matrices))
    check(slopes[1], derivative(fn)(matrices[1]))
