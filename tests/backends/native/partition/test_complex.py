import pytest
import torch
from backends.native.harness import graph_of, kernels_of
from oracles import check, derivative, loop

import plait
from plait.backends import aten
from plait.backends.native import backend as native
from plait.backends.native.partition.legalization import legalize
from plait.ops import linalg
from plait.ops import pointwise as p
from plait.ops.contraction import matmul
from plait.ops.layout import reduce_sum
from plait.ops.slicing import concat, narrow

FUNCTIONS = {
    **{f.name: f for f in (p.exp, p.log, p.tanh, p.sin, p.cos, p.sign, p.absolute, p.conjugate)},
    **{f"power{n}": p.Power(n) for n in (5, -2)},
    "arithmetic": lambda z: (z * 2j - p.cast(p.real(z), z.dtype)) / (z + 1.5),
    "huge_quotient": lambda z: (z * 1e30 + 1e30) / (z * 2e30),
    "tests": lambda z: p.where(p.bitwise_xor(p.eq(z, p.conj(z)), p.ne(z, 1)), z, -z),
    "layout": lambda z: reduce_sum(concat([narrow(z, 1, 1, 2), z], 1), [1]),
    "product": lambda z: matmul(z, linalg.adjoint(z)),
    "narrowing": lambda z: p.cast(p.cast(-z, torch.complex64), z.dtype),
}


def complex_ops(graph):
    values = ((node.op, x) for node in graph.nodes for x in node.inputs + node.outputs)
    return {op for op, x in values if x.dtype.is_complex}


def check_real_parts(graph, *tensors):
    real = legalize(graph)
    assert {op.name for op in complex_ops(real)} <= {"view_as_real", "view_as_complex"}
    want = aten.build(graph)(*tensors)
    torch.testing.assert_close(aten.build(real)(*tensors), want)
    torch.testing.assert_close(native.build(real)(*tensors), want)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_in_real_parts(function, dtype):
    z = torch.randn(33, 3, 3, dtype=dtype)
    z[0, 0] = torch.tensor([1, 2, 1j])
    check_real_parts(graph_of(function, z), z)


@pytest.mark.usefixtures("always_fuse")
@pytest.mark.parametrize("n", [1, 2, 5])
def test_factorisations_in_real_parts(n):
    def factorisations(a, b):
        solved = [*linalg.Inverse().emit(a), *linalg.Solve().emit(a, b)]
        return [*linalg.Slogdet().emit(a), linalg.Det()(a), *solved]

    a, b = torch.randn(19, n, n, dtype=torch.complex128), torch.randn(19, n, 2) * 1j
    a[::2, 0, 0] *= n == 1
    check_real_parts(graph_of(factorisations, a, b), a, b)


def test_singular_matrices_give_what_lapack_gives():
    def summary(a):
        return [*linalg.Slogdet().emit(a), linalg.Det()(a), linalg.Inverse().emit(a)[1]]

    a = torch.randn(9, 3, 3, dtype=torch.complex128)
    a[1], a[2, :, 1] = 0, 0
    check_real_parts(graph_of(summary, a), a)


def test_an_op_with_no_real_form_stays_complex():
    z = torch.randn(40, 3, dtype=torch.complex128)
    graph = legalize(graph_of(lambda z: p.exp(p.sqrt(z * z + 1j)), z))
    assert p.sqrt in complex_ops(graph)
    torch.testing.assert_close(native.build(graph)(z)[0], (z * z + 1j).sqrt().exp())


def test_large_products_stay_complex():
    z = torch.randn(1500, 1500, dtype=torch.complex128)
    graph = graph_of(matmul, z, z)
    assert not kernels_of(graph)
    assert [len(part.graph.nodes) for part in native.parts(graph)] == [1]


def test_a_complex_wavefunction_is_one_kernel():
    w, xs = torch.randn(2, 3, dtype=torch.complex128), torch.randn(300, 3, 2)

    def log_psi(x):
        sign, logarithm = torch.linalg.slogdet(torch.exp(1j * x.to(w.dtype) @ w))
        return logarithm + (sign.log().imag).sin()

    compiled = plait.compile(plait.vmap(plait.laplacian(log_psi)))
    want = loop(lambda x: derivative(derivative(log_psi))(x).reshape(6, 6).trace(), xs[:5])
    check(compiled(xs)[:5], want)
    assert plait.explain(compiled, xs).count("Native kernel") == 1


def test_results_share_no_memory():
    def aliases(z):
        square = z * z
        return square, torch.view_as_real(square * 1), torch.complex(z.real, z.imag), square + 0

    z = torch.randn(500, 3, dtype=torch.complex64).conj()
    results = plait.compile(aliases)(z)
    torch.testing.assert_close(results, aliases(z))
    assert len({y.untyped_storage().data_ptr() for y in (z, *results)}) == 5
    assert results[0]._base is None
