"""The Taylor-mode pass: each primitive, control flow, special points, and its cost."""

import math

import pytest
import random_programs as rp
import torch
import torch.nn.functional as F
from curves import check_jet, line, nested, random_series, stacked_jet
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.cases import curved, each_case, positive, positive_definite, regular
from oracles import check, derivative, loop

import plait
from plait import ir
from plait.tracing.capture import capture
from plait.transforms.simplify import drop_markers, simplify


def jet_graph(fn, shape, order, then=lambda fn: fn):
    """The flat graph of a jet whose terms are all inputs, under the transform `then`."""
    transformed = then(lambda x, *series: stacked_jet(fn, x, series))
    arguments = [torch.randn(shape) for _ in range(order + 1)]
    return simplify(capture(lambda *xs: ([transformed(*xs)], None), arguments).graph)


def cost(graph):
    """The arithmetic in a graph and its subgraphs. An op with no estimate counts by its size."""

    def of_node(node):
        flops = node.op.flops(*node.input_types)
        own = sum(y.type.size for y in node.outputs) if flops is None else flops
        return own + sum(map(cost, node.op.subgraphs))

    return sum(map(of_node, drop_markers(graph).nodes))


@each_case
def test_primitive_and_its_gradient_match_nested_autograd(core, shape):
    x = torch.randn(shape, requires_grad=True)
    series, weights = random_series(x, 3), torch.randn_like(core(x))

    def fn(x):
        return (curved(core)(x) * weights).sum()

    got, want = stacked_jet(fn, x, series), nested(fn, x, series)
    check(got, want)
    check(*[torch.autograd.grad(terms.sum(), x) for terms in (got, want)])
    ir.check(jet_graph(fn, shape, 3))


programs = st.lists(
    st.tuples(st.sampled_from(list(rp.STEPS)), st.integers(0, 9)), min_size=1, max_size=4
)


@pytest.mark.filterwarnings("ignore:(?s).*right, but slow")
@settings(max_examples=25)
@given(programs, st.integers(1, 4), st.integers(1, 3), st.sampled_from([None, *rp.BACKENDS]))
def test_random_program_matches_a_loop(program, order, width, backend):
    torch.manual_seed(0)
    (xs, w), series = rp.inputs((2, width), 2), torch.randn(order, 2, width) / 2

    def by(method, steps):
        return lambda x: method(lambda x: rp.as_function(program, steps)(x, w).sum(), x, [*series])

    mapped = plait.vmap(by(stacked_jet, rp.STEPS))
    got = (plait.compile(mapped, backend) if backend else mapped)(xs)
    check(got, loop(by(nested, rp.STEPS | rp.PLAIN), xs))


# Control flow


def pendulum(state, push):
    return torch.stack([state[0] + 0.3 * state[1], state[1] - 0.3 * state[0].sin() + push])


def scanned(x):
    def step(carry, push):
        state, total, count = carry
        return (pendulum(state, push * x[0]), total + state.prod(), count + 1), state[0] * count

    (state, total, _), path = plait.scan(step, (x, torch.zeros(()), torch.tensor(0)), x.cos())
    return state * total + path


def unrolled(x):
    state, total, path = x, 0, []
    for count, push in enumerate(x.cos()):
        path.append(state[0] * count)
        state, total = pendulum(state, push * x[0]), total + state.prod()
    return state * total + torch.stack(path)


def grown(x):
    return plait.while_loop(
        lambda y: y.norm() < 2, lambda y: (1.5 * y + (x * y).tanh() / 9,), (x,)
    )[0]


def grown_in_python(x):
    y = x
    while y.norm() < 2:
        y = 1.5 * y + (x * y).tanh() / 9
    return y


BRANCHES = [torch.exp, lambda x: torch.ones(2), lambda x: x / x.flip(0).cos()]


def position(x):
    return (x > 0).sum()


CONTROL = {
    "cond": (
        lambda x: plait.cond(x[0] > 0, lambda x: x * x[0].sqrt(), torch.sin, (x,)),
        lambda x: x * x[0].sqrt() if x[0] > 0 else x.sin(),
    ),
    "switch": (
        lambda x: plait.switch(position(x), BRANCHES, (x,)),
        lambda x: BRANCHES[position(x)](x),
    ),
    "scan": (scanned, unrolled),
    "while_loop": (grown, grown_in_python),
    "gradient_of_while_loop": (
        plait.grad(lambda x: grown(x).prod()),
        derivative(lambda x: grown_in_python(x).prod()),
    ),
    "chunks": (plait.vmap(torch.sin, chunk_size=1), torch.sin),
}
POINTS = torch.tensor([[0.9, 0.4], [-1.2, 0.7], [-0.6, -0.5]], dtype=torch.float64)


@pytest.mark.parametrize(("fn", "plain"), CONTROL.values(), ids=CONTROL)
def test_control_flow_matches_python(fn, plain):
    xs, series = POINTS.clone().requires_grad_(), [torch.randn(2), torch.zeros(2), torch.randn(2)]
    want = loop(lambda x: nested(plain, x, series), xs)
    outside = plait.vmap(lambda x: stacked_jet(fn, x, series))
    inside = stacked_jet(plait.vmap(fn), xs, [term.expand(3, 2) for term in series]).movedim(0, 1)
    (gradient,) = torch.autograd.grad(want.square().sum(), xs)
    for got in outside(xs), inside:
        check(got, want)
        check(torch.autograd.grad(got.square().sum(), xs)[0], gradient)
    check(plait.compile(outside)(POINTS), want)


def test_tenth_order_through_an_integrator():
    """Each of 50 Euler steps of y' = x y multiplies y by 1 + x / 50."""

    def integrated(x):
        return plait.scan(lambda y, _: (y + x * y / 50, None), torch.ones(()), torch.zeros(50))[0]

    want = [math.perm(50, k) / 50**k * (1 + 0.7 / 50) ** (50 - k) for k in range(11)]
    check(stacked_jet(integrated, torch.tensor(0.7), line(torch.ones(()), 10)), torch.tensor(want))


# Special points


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4.0, 5, 7, 6.5])
@pytest.mark.parametrize("wrap", [lambda e: e, torch.tensor], ids=["number", "tensor"])
def test_power_at_zero(exponent, wrap):
    got = stacked_jet(lambda x: x ** wrap(exponent), torch.zeros(()), line(torch.ones(()), 6))
    check(got, torch.tensor([math.factorial(k) * float(k == exponent) for k in range(7)]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.relu() * x.exp(),
        lambda x: x.relu() ** 3 + x.abs() ** 3,
        lambda x: x.relu().sqrt() + x.relu() ** 1.5,
        lambda x: x.prod() + x.cumprod(0),
        lambda x: F.softplus(x) + x.clamp(0, 1).sin(),
    ],
)
def test_kinks_and_zeros_match_autograd(fn):
    x, series = torch.tensor([-1.0, 0.0, 2.0]), random_series(torch.ones(3), 4)
    got = stacked_jet(fn, x, series)
    assert got.isfinite().all()
    check(got, nested(fn, x, series))


def test_layer_norm_matches_its_formula():
    """PyTorch's own third derivative is wrong."""

    def formula(x):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()

    check_jet(lambda x: F.layer_norm(x, (3,)), torch.randn(3), 4, formula)


def determinant_derivatives(eigenvalues, order):
    """The derivatives of det(a + t I), which is the product of the eigenvalues plus t."""
    coefficients = torch.ones(1)
    for value in eigenvalues:
        coefficients = F.pad(value * coefficients, (0, 1)) + F.pad(coefficients, (1, 0))
    coefficients = F.pad(coefficients, (0, order))
    return torch.stack([coefficients[k] * math.factorial(k) for k in range(order + 1)])


def with_eigenvalues(size, rank):
    eigenvalues, (q, _) = (
        F.pad(torch.rand(rank) + 0.5, (0, size - rank)),
        torch.linalg.qr(torch.randn(size, size)),
    )
    return q @ eigenvalues.diag() @ q.T, eigenvalues


@pytest.mark.parametrize(
    ("size", "rank", "order"),
    [(3, 1, 5), (5, 0, 6), (6, 5, 8), (10, 4, 8), (12, 12, 8), (12, 11, 8), (12, 10, 3)],
)
def test_determinant_at_any_rank(size, rank, order):
    a, eigenvalues = with_eigenvalues(size, rank)
    got = stacked_jet(torch.det, a, line(torch.eye(size), order))
    check(got, determinant_derivatives(eigenvalues, order))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradient_of_the_jet_of_a_large_determinant(dtype):
    a = regular(torch.randn(11, 11, dtype=dtype)).div(4).requires_grad_()
    series = random_series(a, 4)
    got, want = stacked_jet(torch.det, a, series), nested(torch.det, a, series)
    check(got, want)
    check(*[torch.autograd.grad(terms.abs().sum(), a) for terms in (got, want)])


@pytest.mark.parametrize("size", [5, 11])
def test_hessian_of_a_determinant(size):
    direction = torch.randn(size, size)

    def product(a):
        return plait.hvp(torch.det, (a,), (direction,))[0].sum()

    def plain(a):
        return (derivative(lambda a: derivative(torch.det)(a).sum())(a) * direction).sum()

    check_jet(product, regular(torch.randn(size, size)) / 4, 4, plain)


def test_a_large_determinant_that_lacks_two_ranks_raises():
    with pytest.raises(RuntimeError, match="two singular values too near to zero"):
        stacked_jet(torch.det, with_eigenvalues(12, 10)[0], line(torch.eye(12), 5))


# Cost

QUADRATIC = {
    "pow": lambda x: x**3 + positive(x) ** 2.5 + positive(x) ** -1.5 + 2**x,
    "div": lambda x: x / x.T,
    "roots": lambda x: x.sqrt() + x.rsqrt() + x.log(),
    "tanh": torch.tanh,
    "sin": torch.sin,
    "erf": torch.erf,
    "atan": torch.atan,
    "softmax": lambda x: x.softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "matmul": lambda x: x @ x.T,
    "solve": lambda x: torch.linalg.solve(x, x.T),
    "cholesky": lambda x: torch.linalg.cholesky(positive_definite(x)),
    "det": torch.det,
    "slogdet": lambda x: torch.linalg.slogdet(x)[1],
    "eigh": lambda x: torch.linalg.eigh(x)[1],
    "function": lambda x: rp.STEPS["function"](x, x.T, None),
    "cond": lambda x: plait.cond(x.sum() > 0, torch.tanh, torch.exp, (x,)),
    "scan": lambda x: plait.scan(lambda y, row: ((y * row).tanh(), None), x[0], x)[0],
    "while_loop": grown,
}


@pytest.mark.parametrize("fn", QUADRATIC.values(), ids=QUADRATIC)
def test_doubling_the_order_costs_at_most_five_times_as_much(fn):
    low, middle, high = (cost(jet_graph(fn, (6, 6), order)) for order in (4, 8, 16))
    assert middle <= 5 * low and high <= 5 * middle


def test_zeros_that_the_function_makes_cost_nothing():
    def on_a_line(jet):
        return lambda x, first, *rest: jet(x, first, *map(torch.zeros_like, rest))

    general, straight = (jet_graph(torch.exp, (50,), 8, then) for then in (lambda f: f, on_a_line))
    assert cost(straight) < cost(general) / 3


def test_the_gradient_of_an_elementwise_jet_costs_one_more_product():
    def gradients(jet):
        def loss(xs):
            return jet(*xs)[-1].sum()

        return lambda *xs: torch.stack(plait.grad(loss)(xs))

    value, gradient = (jet_graph(torch.tanh, (50,), 8, then) for then in (lambda f: f, gradients))
    assert cost(gradient) < 1.5 * cost(value)
