"""Implicit derivatives, against autograd through a long unrolled iteration."""

import pytest
import random_programs as rp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop, peak_bytes
from torch.autograd import forward_ad

import plait

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")

MIXING = torch.tensor(
    [[0.2, -0.1, 0.05], [0.1, 0.15, -0.2], [-0.05, 0.2, 0.1]], dtype=torch.float64
)


def unrolled(func, z, steps=40):
    for _ in range(steps):
        z = func(z)
    return z


def by_root(method):
    return lambda func, z: plait.root(lambda z: z - func(z), z, linear_solver=method)


def by_fixed_point(method):
    return lambda func, z: plait.fixed_point(func, z, linear_solver=method)


SOLVERS = {
    "root": by_root("dense"),
    "root by gmres": by_root("gmres"),
    "fixed_point": by_fixed_point("dense"),
    "fixed_point by gmres": by_fixed_point("gmres"),
}


def equilibrium(solve):
    return lambda x: solve(lambda z: (MIXING @ z * x.cos() + x).tanh(), torch.zeros(3)).sin()[:2]


@pytest.mark.parametrize(("order", "backend"), [(1, "native"), (2, None)])
@pytest.mark.parametrize("name", ["root", "fixed_point by gmres"])
def test_every_nesting_of_the_two_modes(name, order, backend):
    check_derivatives(equilibrium(SOLVERS[name]), order, backend, equilibrium(unrolled))


def test_every_nesting_of_the_two_modes_in_a_kernel():
    check_derivatives(equilibrium(SOLVERS["root"]), 2, "native", equilibrium(unrolled))


def test_every_nesting_of_the_third_order():
    def fn(solve):
        return lambda x: solve(lambda z: (0.2 * z * x[0] + x[1]).sin(), torch.zeros(()))

    check_derivatives(fn(SOLVERS["root"]), 3, reference=fn(unrolled))


@pytest.mark.parametrize("backend", [None, "aten", "native"])
@pytest.mark.parametrize("name", ["root by gmres", "fixed_point"])
def test_autograd_around_a_mapped_solve(name, backend):
    check_outer_autograd(equilibrium(SOLVERS[name]), 2, backend, equilibrium(unrolled))


@pytest.mark.parametrize("method", ["dense", "cg", "gmres"])
def test_linear_solve_in_its_matrix_and_its_right_hand_side(method):
    def matrix(x):
        skew = 0 if method == "cg" else x.diag().roll(1, 0)
        return x.outer(x) + (2 + x.sin()).diag() + 0.3 * skew

    def fn(x):
        scaled = None if method == "dense" else lambda v: v.cumsum(0).flip(0).cumsum(0).flip(0)
        return plait.linear_solve(matrix(x).mv, x.cos(), method=method, preconditioner=scaled)

    check_derivatives(fn, 2, reference=lambda x: torch.linalg.solve(matrix(x), x.cos()))


# With a jump, a map may have no fixed point.
JUMPS = {name for name in rp.STEPS if name == "where" or name.startswith("integer")}
NAMES = sorted(rp.STEPS.keys() - rp.PLAIN.keys() - JUMPS)
STEPS = st.tuples(st.sampled_from(NAMES), st.integers(0, 9))


@settings(max_examples=12)
@given(
    st.lists(STEPS, min_size=1, max_size=3),
    st.sampled_from(sorted(SOLVERS)),
    st.lists(st.sampled_from(sorted(rp.TRANSFORMS)), min_size=1, max_size=2),
    st.sampled_from([None, None, "aten", "native"]),
)
def test_random_programs_match_the_unrolled_iteration(program, name, nest, backend):
    torch.manual_seed(0)
    body, restricted = rp.as_function(program, rp.STEPS), rp.through(torch.randn(4, 2) / 2)

    def solved(solve):
        return lambda x, w: solve(lambda z: 0.01 * body(x + z, w).tanh(), torch.zeros(2)) * 100

    ours, theirs = solved(SOLVERS[name]), solved(lambda func, z: unrolled(func, z, 16))
    for transform in nest:
        ours, theirs = (restricted(*pair) for pair in zip(rp.TRANSFORMS[transform], (ours, theirs)))
    xs, w = rp.inputs((2, 2), 5)
    mapped = plait.vmap(ours, (0, None))
    check((plait.compile(mapped, backend) if backend else mapped)(xs, w)[-1], theirs(xs[-1], w))


@pytest.mark.parametrize("name", SOLVERS)
def test_gradient_of_a_weight_that_the_examples_share(name):
    def loss(solve, batch):
        def layer(w, x):
            return solve(lambda z: (w @ z + x).tanh(), torch.zeros(3))

        return lambda w: batch(lambda x: layer(w, x), xs).square().sum()

    xs = torch.randn(20, 3)
    want = derivative(loss(unrolled, loop))(MIXING)
    ours = plait.grad(loss(SOLVERS[name], lambda fn, xs: plait.vmap(fn)(xs)))
    check([ours(MIXING), plait.compile(ours)(MIXING)], [want, want])


def test_physics_operators_need_no_hessian(recwarn):
    ours, theirs = [lambda x, s=s: equilibrium(s)(x).sum() for s in (SOLVERS["root"], unrolled)]
    x, v = torch.randn(2, 3)
    hessian = derivative(theirs, 2)(x)
    check(plait.laplacian(ours)(x), hessian.trace())
    check(plait.hessdiag(ours)(x), hessian.diag())
    check(plait.linearize(plait.grad(ours), x)[1](v), hessian @ v)
    assert not recwarn.list


@pytest.mark.parametrize("name", ["root", "fixed_point by gmres"])
def test_jet_of_a_solution(name):
    x, v = torch.randn(2, 3)
    t = torch.zeros((), requires_grad=True)
    want = [equilibrium(lambda f, z: unrolled(f, z, 25))(x + t * v).sum()]
    for _ in range(4):
        want += torch.autograd.grad(want[-1], t, create_graph=True)
    series = (v, *[torch.zeros(3)] * 3)
    value, terms = plait.jet(lambda x: equilibrium(SOLVERS[name])(x).sum(), (x,), (series,))
    check([value, *terms], want)


def test_a_solve_inside_the_function_of_another():
    def fn(solve):
        def inner(y, x):
            return solve(lambda z: 0.3 * (z + y).sin() + x, torch.zeros(3))

        return lambda x: solve(lambda y: 0.3 * inner(y, x).cos(), torch.zeros(3))[:1]

    check_derivatives(fn(SOLVERS["root"]), 1, "native", fn(lambda f, z: unrolled(f, z, 22)))


@pytest.mark.parametrize("backend", [None, "native"])
def test_implicit_time_steps_in_a_scan(backend):
    def fn(solve, scan):
        def step(y, _):
            return solve(lambda z: y + 0.1 * (MIXING @ z - z.sin()), y), None

        return lambda y: scan(step, y)[:1]

    ours = fn(SOLVERS["root"], lambda step, y: plait.scan(step, y, length=3)[0])
    theirs = fn(lambda f, z: unrolled(f, z, 14), lambda f, y: unrolled(lambda y: f(y, 0)[0], y, 3))
    check_derivatives(ours, 2 - bool(backend), backend, theirs)


def test_a_branch_that_is_not_taken_need_not_have_a_root():
    def fn(a):
        return plait.cond(a > 0, lambda a: plait.root(lambda x: x * x - a, 1.0), torch.neg, (a,))

    a = torch.tensor([4.0, -1.0, 0.0, 0.25])
    slopes, want = plait.vmap(plait.grad(fn)), torch.tensor([0.25, -1, -1, 1])
    check([slopes(a), plait.compile(slopes)(a)], [want, want])


def test_the_start_gets_no_derivative():
    start = torch.tensor(1.0, requires_grad=True)
    a = torch.tensor(4.0, requires_grad=True)
    plait.root(lambda x: x * x - a, start).backward()
    assert start.grad is None
    assert not plait.root(lambda x: x * x - 4, start).requires_grad
    check(plait.jacfwd(lambda a: plait.root(lambda x: x * x - a, a))(a), a.grad)


def test_each_mode_has_its_own_jacobian_under_no_grad():
    def fn(solve):
        def func(z, x):
            with torch.no_grad():
                hidden = 0.2 * z.sin()
            return (MIXING @ z + x).tanh() + hidden

        return lambda x: solve(lambda z: func(z, x), torch.zeros(3))

    x, v = torch.randn(2, 3)
    check(plait.jacrev(plait.jacrev(fn(SOLVERS["root"])))(x), derivative(fn(unrolled), 2)(x))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        tangents = [fn(solve)(dual) for solve in (SOLVERS["root"], unrolled)]
        check(*[forward_ad.unpack_dual(y).tangent for y in tangents])
    check(plait.jvp(fn(SOLVERS["root"]), (x,), (v,))[1], plait.jvp(fn(unrolled), (x,), (v,))[1])


@pytest.mark.parametrize(
    ("fn", "slope"),
    [
        (lambda a: plait.root(lambda z: z * z - 2 * a, 1.0), 0.5),
        (lambda a: plait.fixed_point(lambda z: z * a / 4 + 1, 1.0), 1.0),
        (lambda a: plait.fixed_point(lambda z: z * a / 4 + 1 if z > 0 else -z, 1.0), 1.0),
        (lambda a: plait.linear_solve(lambda v: (a + 2) * v, a, method="cg"), 0.125),
    ],
)
def test_dual_tensors_in_a_closure(fn, slope):
    with forward_ad.dual_level():
        result = fn(forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0)))
        check(forward_ad.unpack_dual(result).tangent, torch.tensor(slope))


@pytest.mark.parametrize("backend", [None, "native"])
@pytest.mark.parametrize("solve", [by_root(None), by_fixed_point(None)])
def test_an_elementwise_system_with_shared_coefficients(solve, backend):
    def fn(solve):
        def func(z, x):
            return (0.2 * z.view(4, 3) * x.cos() + torch.arange(4)[:, None] * x[0]).sin().flatten()

        return lambda x: solve(lambda z: func(z, x), torch.zeros(12)).view(2, 6).sum(1)

    check_derivatives(fn(solve), 1 if backend else 2, backend, fn(unrolled))


@pytest.mark.parametrize("transform", [plait.jacrev, plait.jacfwd, derivative])
@pytest.mark.parametrize("method", ["cg", "dense"])
def test_a_matvec_that_autograd_sees_in_part_has_no_derivative(transform, method):
    def fn(b):
        return plait.linear_solve(lambda v: 3 * v.detach() + v, b, method=method)

    check(fn(torch.ones(2)), torch.full((2,), 0.25))
    with pytest.raises(RuntimeError, match="sees only a part of matvec"):
        transform(fn)(torch.ones(2))


@pytest.mark.parametrize("method", ["dense", "gmres"])
def test_a_tangent_that_is_not_finite_can_be_masked_out(method):
    def fn(a):
        x = plait.root(lambda x: x + x**3 - a.sqrt(), 1.0, linear_solver=method)
        return torch.where(a > 0, x, 0)

    check(plait.vmap(plait.jacfwd(fn))(torch.tensor([0.0, 4.0])), torch.tensor([0, 1 / 16]))


def test_memory_of_a_gradient_does_not_grow_with_the_steps():
    def peak(slowest):
        rates = slowest * torch.linspace(0, 3.14, 2000).sin()
        gradient = plait.grad(
            lambda b: plait.fixed_point(lambda x: (rates * x + b).flip(0), b).sum()
        )
        check(gradient(torch.ones(2000)), (1 + rates.flip(0)) / (1 - rates * rates.flip(0)))
        return peak_bytes(lambda: gradient(torch.ones(2000)))

    assert peak(0.97) < 1.2 * peak(0.3)


def test_a_backward_pass_does_not_solve_again(capsys):
    def func(x):
        plait.debug.print("step")
        return (a * x).cos()

    a = torch.tensor(0.5, requires_grad=True)
    x = plait.fixed_point(func, 0.0)
    assert capsys.readouterr().out
    x.backward()
    assert not capsys.readouterr().out
    check(a.grad, derivative(lambda a: unrolled(lambda x: (a * x).cos(), torch.zeros(())))(a))
