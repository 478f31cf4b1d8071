"""Equal polynomials are merged, unless they are equal only after terms cancel."""

import torch
from backends.native.harness import kernels_of
from oracles import check, derivative, loop

import plait
from plait.backends.native.kernel_ir import F32
from plait.backends.native.scalarize.expr import ExprBuilder, reachable
from plait.backends.native.scalarize.opcodes import LOOP_INDEX
from plait.backends.native.scalarize.scalarizer import scalarize
from plait.backends.native.scalarize.value_numbering import representative
from plait.backends.native.schedule.stages import match_matmul


def variables():
    builder = ExprBuilder([5, 5, 5])
    return [builder.intern(LOOP_INDEX, (), F32, axis, 1 << axis) for axis in range(3)]


def test_sums_and_products_match_in_any_order_and_up_to_a_scale():
    a, b, c = variables()
    first = representative((a * a - b * 3) * c)
    assert representative(a * c * a - c * b * 3) is first
    assert representative(c * b * 6 - c * a * a * 2) is first * -2
    assert representative(a * c * a + c * b * 3) is not first


def test_an_exact_difference_keeps_its_spelling():
    a, b, c = variables()
    for rounded, exact in (a * c - b * c, (a - b) * c), (a + c - b, a - b + c):
        representative(rounded)
        assert representative(exact) is exact


def test_terms_that_cancel_do_not_match():
    a, b, c = variables()
    representative(a * c)
    for x in (a * c + b) - b, a * c * b / b, (a + 2**23 - 2**23) * c:
        assert representative(x) is x


def test_a_hessian_multiplies_each_mixed_derivative_once(built):
    first, second = torch.randn(3, 20), torch.randn(20, 21) / 5

    def network(x):
        return ((x @ first).tanh() * (x @ first.cos()).sin() @ second).tanh()

    xs = torch.randn(100, 3)
    got = plait.compile(plait.vmap(plait.jacfwd(plait.jacfwd(network))))(xs)
    check(got[:3], loop(derivative(derivative(network)), xs[:3]))
    (graph,) = built
    found = [x for kernel in kernels_of(graph) for x in reachable(scalarize(kernel.kernel_ir))]
    assert sum(match_matmul(x) is not None for x in found) == 1 + 3 + 6
