"""The iterations themselves: their accuracy at any scale, their failures, and their memory."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, loop, peak_bytes

import plait

DTYPES = [torch.float32, torch.float64]


def assert_accurate(got, want, ulps=64, least=0):
    want = torch.as_tensor(want, dtype=got.dtype)
    tol = ulps * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got, want.expand_as(got), rtol=tol, atol=least * tol)


# Each has a function, a start and the root.
ROOTS = {
    "large": (lambda x: x**3 - 1e12, 1, 1e4),
    "small": (lambda x: x * x - 1e-16, 1, 1e-8),
    "small throughout": (lambda x: (x * 1e9).atan() - 1, 8e-9, math.tan(1) * 1e-9),
    "tiny residual": (lambda x: 1e-20 * (x.exp() - 2), 0, math.log(2)),
    "huge residual": (lambda x: 1e20 * (x.exp() - 2), 0, math.log(2)),
    "overshoots": (lambda x: (x - 1).atan(), 30, 1),
    "flat start": (lambda x: x.exp() - 5, -20, math.log(5)),
    "leaves the domain": (lambda x: x.log() + 3, 10, math.exp(-3)),
    "far and linear": (lambda x: x - 1e12, 0, 1e12),
    "kink": (lambda x: x + 9 * x.relu() - 5, -3, 0.5),
    "concentration": (lambda x: x * 1e14 - 1, 1, 1e-14),
    "curved valley": (
        plait.grad(lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2),
        [-1.2, 1],
        [1, 1],
    ),
    "mixed scales": (lambda x: x * x - x.new_tensor([1e8, 1e-6]), [1, 1], [1e4, 1e-3]),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("func", "start", "want"), ROOTS.values(), ids=ROOTS)
def test_newton_is_accurate_whatever_the_units(func, start, want, dtype):
    assert_accurate(plait.root(func, torch.tensor(start, dtype=dtype)), want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("start", [1, 1e-12, 0])
@pytest.mark.parametrize("func", [torch.sin, lambda x: x**3, lambda x: x.exp() - 1 + 0.1 * x])
def test_newton_finds_a_root_at_zero(func, start, dtype):
    assert_accurate(plait.root(func, torch.tensor(start, dtype=dtype)), 0, least=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["dense", "gmres"])
@pytest.mark.parametrize(
    ("func", "start"),
    [
        (lambda x: x * x + 1, 0.7),
        (lambda x: x * x + 1, 1e4),
        (lambda x: x * x + 1, 0),
        (lambda x: x.sin() + 2, math.pi / 2),
        (lambda x: x.sin() + 2, 1e3),
        (lambda x: x.sqrt() + 1, 0),
        (lambda x: x.sqrt() - 1, -1),
        (lambda x: x.abs() + 1e-3, 1),
        (lambda x: x.sign() + x - 0.5, 1),
        (lambda x: (x * 1e9) ** 2 + 1, 3.3e-9),
        (lambda x: 1 / x, 1),
        (lambda x: x.tanh() - 2, 0),
    ],
)
def test_newton_raises_where_there_is_no_root(func, start, method, dtype):
    with pytest.raises(RuntimeError, match=r"(?s)did not converge.*residual is"):
        plait.root(func, torch.tensor(start, dtype=dtype), linear_solver=method)


@pytest.mark.parametrize("method", [None, "gmres"])
def test_one_equation_without_a_root_among_many_raises(method):
    c = torch.ones(1000, dtype=torch.float32)
    c[0] = -0.01
    with pytest.raises(RuntimeError, match="did not converge"):
        plait.root(lambda x: x * x - c, torch.full_like(c, 0.7), linear_solver=method)


def test_a_large_unknown_does_not_excuse_a_small_one():
    def residual(x):
        return torch.stack([x[0] - 300, (x[1] * 1e4) ** 2 + 1])

    with pytest.raises(RuntimeError, match="did not converge"):
        plait.root(residual, torch.tensor([290, 7e-5]).float())
    _, small = plait.fixed_point(
        lambda x: (x[0] / 2 + 5e5, x[1].cos()), tuple(torch.zeros(2).float())
    )
    assert_accurate(small, 0.7390851332)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile, plait.vmap])
@pytest.mark.parametrize(
    "solve",
    [
        lambda z: plait.root(lambda w: w * w.exp() - z, torch.ones_like(z)),
        lambda z: plait.fixed_point(lambda w: (w * w + z * (-w).exp()) / (w + 1), z.log1p()),
    ],
)
def test_an_elementwise_system_is_solved_element_by_element(solve, wrap, dtype):
    want = torch.logspace(-8, 1.2, 600).view(2, 3, 100)
    z = (want * want.exp()).to(dtype)
    assert_accurate(wrap(solve)(z), want)
    assert_accurate(wrap(plait.grad(lambda z: solve(z).sum()))(z), want / (z * (1 + want)), 200)


def second_difference(u):
    padded = torch.nn.functional.pad(u, (1, 1))
    return (2 * u - padded[2:] - padded[:-2]) * (len(u) + 1) ** 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["dense", "gmres", "cg"])
def test_newton_on_an_ill_conditioned_boundary_value_problem(method, dtype):
    want = torch.linspace(0, math.pi, 202)[1:-1].sin()
    load = (second_difference(want) + want**3).to(dtype)
    start = torch.zeros_like(load)
    got = plait.root(lambda u: second_difference(u) + u**3 - load, start, linear_solver=method)
    assert_accurate(got, want, ulps=20_000, least=1)


def test_newton_goes_on_after_the_residual_has_reached_its_rounding_error():
    def bratu(load, dtype):
        start = torch.zeros(128, dtype=dtype)
        return plait.root(lambda u: second_difference(u) - load * u.exp(), start)

    want = bratu(3.4, torch.float64)
    check(second_difference(want), 3.4 * want.exp())
    check(bratu(3.4, torch.float32), want.float(), 3e-4)
    with pytest.raises(RuntimeError, match="did not converge"):
        bratu(3.52, torch.float32)  # just past the fold


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_newton_in_a_kernel_on_many_hard_examples(dtype):
    def anomaly(mean, eccentricity):
        return plait.root(lambda e: e - eccentricity * e.sin() - mean, mean)

    want, eccentricity = 6 * torch.rand(20_000) + 0.1, 0.99 * torch.rand(20_000)
    args = (want - eccentricity * want.sin()).to(dtype), eccentricity.to(dtype)
    assert_accurate(plait.compile(plait.vmap(anomaly))(*args), want, ulps=1000)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("func", "start", "want"),
    [
        (lambda x: 0.5 * x + 1e-9, 0, 2e-9),
        (lambda x: (x + 1e12 / x) / 2, 1, 1e6),
        (lambda x: 0.99 * x + 1, 0, 100),
        (lambda x: 3 * x + 1, 0, -0.5),
        (lambda x: x.sqrt(), 1e-4, 1),
        (lambda x: 3.2 * x * (1 - x), 0.6, 1 - 1 / 3.2),
    ],
)
def test_anderson_is_accurate_whatever_the_units(func, start, want, dtype):
    assert_accurate(plait.fixed_point(func, torch.tensor(start, dtype=dtype)), want, ulps=500)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "func", [lambda x: x + 0.1, lambda x: x * x + 1, lambda x: x + 2 + x.sin(), lambda x: x.log()]
)
def test_anderson_raises_where_there_is_no_fixed_point(func, dtype):
    with pytest.raises(RuntimeError, match=r"(?s)did not converge.*residual is"):
        plait.fixed_point(func, torch.tensor(0.3, dtype=dtype), max_steps=300)


@settings(max_examples=12)
@given(
    st.sampled_from([2, 7, 60]), st.floats(0.1, 0.95), st.sampled_from(DTYPES), st.integers(0, 9)
)
def test_anderson_converges_on_any_contraction(size, rate, dtype, seed):
    torch.manual_seed(seed)
    w = rate * torch.linalg.qr(torch.randn(size, size))[0].to(dtype)
    xs = torch.randn(200, size, dtype=dtype) * torch.logspace(-3, 1, 200, dtype=dtype)[:, None]
    want = torch.zeros(xs.shape)
    for _ in range(800):
        want = (want @ w.double().T + xs).tanh()
    got = plait.vmap(lambda x: plait.fixed_point(lambda z: (w @ z + x).tanh(), x * 0))(xs)
    assert_accurate(got, want, ulps=500, least=1)


def mixture_means(means):
    """A step of expectation-maximisation, which has a saddle where the two means are equal."""
    data = torch.cat([torch.linspace(-3, 0, 50), torch.linspace(0.2, 3, 50)])
    shares = (-((data[:, None] - means) ** 2) / 2).softmax(1)
    return data @ shares / shares.sum(0)


def power_step(v):
    image = torch.linspace(1, 3, len(v)) * v
    return image / image.norm()


@pytest.mark.parametrize(
    ("func", "start"),
    [
        (lambda m: (1.5 * m).tanh(), 0.1),
        (lambda m: (1.5 * m).tanh(), -1e-6),
        (lambda x: x + 0.5 * x * (1 - x / 1e6), 1.0),
        (mixture_means, [-0.1, 0.1]),
        (power_step, [1, 1, 1, 1, 0.01]),
    ],
)
def test_anderson_ends_where_a_plain_loop_does(func, start):
    want = torch.tensor(start)
    for _ in range(500):
        want = func(want)
    check(plait.fixed_point(func, torch.tensor(start)), want)


def test_anderson_keeps_sinkhorns_scalings_positive():
    for _ in range(3):
        kernel = (-torch.cdist(torch.rand(40, 2), torch.rand(40, 2)).square() / 0.01).exp()
        u = plait.fixed_point(lambda u, k=kernel: 1 / (k @ (1 / (k.T @ u))), torch.ones(40))
        assert u.min() > 0
        check((u[:, None] * kernel / (kernel.T @ u)).sum(1), torch.ones(40))


def test_anderson_conserves_probability():
    chains = (2 * torch.randn(300, 4, 4) + 4 * torch.eye(4)).softmax(1)
    found = plait.vmap(lambda chain: plait.fixed_point(chain.mv, torch.full((4,), 0.25)))(chains)
    check(found, torch.linalg.matrix_power(chains, 2**24).mean(2), 1e-6)


def test_anderson_does_not_stop_at_the_rounding_error_of_a_large_unknown():
    for _ in range(3):
        a, b = 0.97 * torch.linalg.qr(torch.randn(20, 20))[0].float(), torch.randn(20).float()

        def func(x, a=a, b=b):
            return torch.cat([x[:1] / 2 + 5e3, a @ x[1:] + b])

        want = torch.linalg.solve(torch.eye(20) - a, b.double())
        assert_accurate(plait.fixed_point(func, torch.zeros(21).float())[1:], want, 4000, least=1)


def test_a_loose_tol_on_a_slow_contraction():
    moves, rewards = torch.rand(3, 50, 50).softmax(-1), torch.rand(3, 50)

    def bellman(v):
        return (rewards + 0.999 * moves @ v).amax(0)

    v = plait.fixed_point(bellman, torch.zeros(50), tol=1e-3)
    assert (bellman(v) - v).abs().max() <= 1e-3


def test_anderson_takes_fewer_steps_than_plain_iteration():
    rates = torch.linspace(0, 0.95, 50)  # plain iteration needs 650 steps
    check(plait.fixed_point(lambda x: rates * x + 1, rates * 0, max_steps=250), 1 / (1 - rates))


@settings(max_examples=25)
@given(
    st.sampled_from(["cg", "gmres", "dense"]),
    st.sampled_from([1, 2, 9, 40]),
    st.sampled_from([*DTYPES, torch.complex128]),
    st.sampled_from([1e-25, 1, 1e25]),
    st.booleans(),
)
def test_linear_solve_matches_lapack(method, size, dtype, scale, is_mapped):
    torch.manual_seed(0)
    a, b = torch.randn(3, size, size, dtype=dtype), scale * torch.randn(3, size, dtype=dtype)
    b[1] = 0
    a = (
        a @ a.mH + torch.eye(size)
        if method == "cg"
        else torch.linalg.qr(a)[0] + 0.3 * a / size**0.5
    )
    a = a.to(dtype)

    def solve(a, b):
        return plait.linear_solve(a.mv, b, method=method)

    got = plait.vmap(solve)(a, b) if is_mapped else loop(solve, a, b)
    assert_accurate(got / scale, torch.linalg.solve(a, b / scale), ulps=20_000, least=1)


def test_gmres_survives_complete_stagnation():
    b = torch.eye(20)[0]
    check(plait.linear_solve(lambda x: x.roll(1), b, method="gmres"), b.roll(-1))


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_a_residual_that_rounding_explains_is_accepted(method):
    b = torch.rand(300)
    want = torch.linalg.solve(loop(second_difference, torch.eye(300)), b)
    assert_accurate(plait.linear_solve(second_difference, b.float(), method=method), want, 10_000)


def test_gmres_lengthens_its_cycles_on_a_hard_system():
    a, want = torch.randn(200, 200), torch.randn(200)
    check(plait.linear_solve(a.mv, a @ want), want)


def test_gmres_restarts_on_a_large_system():
    want = torch.randn(6000)

    def matvec(x):
        return 2.05 * x - 1.4 * x.roll(1) - 0.6 * x.roll(-1)

    check(plait.linear_solve(matvec, matvec(want)), want)


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_a_preconditioner_saves_steps(method):
    diagonal, b = torch.logspace(0, 6, 300), torch.ones(300)

    def solve(preconditioner):
        options = {"method": method, "preconditioner": preconditioner, "max_steps": 3}
        return plait.linear_solve(lambda x: diagonal * x, b, **options)

    check(solve(lambda x: x / diagonal), 1 / diagonal)
    with pytest.raises(RuntimeError, match="max_steps"):
        solve(None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("method", ["cg", "gmres", "dense"])
@pytest.mark.parametrize("size", [2, 5, 30])
@pytest.mark.sweep
def test_a_matrix_that_is_singular_up_to_rounding_raises(size, method, dtype):
    for _ in range(5):
        factor = torch.randn(size, size - 1, dtype=dtype)
        with pytest.raises(RuntimeError, match=r"(?s)did not converge.*residual.* is \d"):
            plait.linear_solve(
                (factor @ factor.T).mv, torch.randn(size, dtype=dtype), method=method
            )


def test_a_badly_scaled_matrix_is_not_singular():
    scales, a = torch.tensor([1e-20, 1, 1e20]), torch.randn(3, 3)
    check(plait.linear_solve((a * scales).mv, a.sum(1)) * scales, torch.ones(3))


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_memory_of_a_natural_gradient_is_linear_in_the_parameters(method):
    def peak(size):
        xs, params = torch.randn(8, size) / size**0.5, torch.randn(size)

        def scores(params):
            return (xs @ params).tanh()

        def fisher(v):
            _, change = plait.jvp(scores, (params,), (v,))
            return plait.vjp(scores, params)[1](change)[0] + 0.1 * v

        check(fisher(plait.linear_solve(fisher, params, method=method)), params)
        return peak_bytes(lambda: plait.linear_solve(fisher, params, method=method))

    assert peak(100_000) < 11 * peak(10_000)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: plait.root(lambda x: x + x**3 / 4 + (a @ x).sin() - b, torch.zeros(3)),
        lambda a, b: plait.fixed_point(lambda x: (a @ x + b).tanh(), torch.zeros(3)),
        lambda a, b: plait.linear_solve(lambda x: a.T @ (a @ x) + x * b.exp(), b, method="cg"),
        lambda a, b: plait.linear_solve(lambda x: a @ x + x * (1 + b * b), b, method="gmres"),
    ],
)
def test_a_small_mapped_solve_and_its_gradient_are_one_kernel(solve):
    gradients = plait.vmap(plait.grad(lambda b, a: solve(a, b).square().sum()), (0, None))
    args = torch.randn(1001, 3), 0.1 * torch.randn(3, 3)
    compiled = plait.compile(gradients)
    check(compiled(*args), gradients(*args))
    report = plait.explain(compiled, *args)
    assert report.count("Native kernel") == 1 and "ATen" not in report


def test_a_mapped_elementwise_system_runs_in_kernels():
    compiled = plait.compile(plait.vmap(lambda b: plait.root(lambda x: x + x**3 - b, b * 0)))
    want = torch.randn(100, 200)
    check(compiled(want + want**3), want)
    assert "ATen" not in plait.explain(compiled, want)
