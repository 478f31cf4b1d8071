"""What `root`, `fixed_point` and `linear_solve` accept, and the errors that they raise."""

import copy
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from counting import Counting
from oracles import check, derivative, loop, weight_grads

import plait

slow = pytest.mark.filterwarnings("ignore:(?s).*right, but slow")


def square_root(a, **options):
    return plait.root(lambda x: x * x - a, torch.ones_like(a), **options)


def test_a_tree_of_mixed_leaves():
    def residual(p):
        z, (real, nothing) = p["z"], p["rest"]
        return {"rest": (real**3 - 8, nothing), "z": z * z.abs() + z.conj() - target}

    target = torch.tensor([3 + 4j], requires_grad=True)
    start = {"z": torch.tensor([2 + 1j]), "rest": (torch.ones(2, 2).float(), None)}
    found = plait.root(residual, start)
    assert list(found) == ["z", "rest"] and found["rest"][1] is None
    check(found["rest"][0], torch.full((2, 2), 2.0).float(), 1e-6)
    check(residual(found)["z"], torch.zeros_like(target), 1e-5)
    (slope,) = torch.autograd.grad((found["z"] * found["z"].abs() + found["z"].conj()).imag, target)
    check(slope, torch.tensor([1j]), 1e-5)


def test_python_numbers_and_empty_tensors():
    check(plait.root(lambda x: x * x - 2, 1), torch.tensor(2.0).sqrt())
    check(plait.root(lambda z: z * z + 1, 1 + 1j), torch.tensor(1j))
    torch.set_default_dtype(torch.float32)
    wide = torch.tensor(2, dtype=torch.float64)
    check(
        plait.grad(lambda a: plait.root(lambda x: x * x - a, 1.0))(wide), 0.5 / wide.sqrt(), 1e-14
    )
    assert plait.fixed_point(torch.cos, torch.zeros(0, 3)).shape == (0, 3)
    assert plait.vmap(square_root)(torch.zeros(0)).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    a = torch.tensor([2.0, 9.0], dtype=dtype)
    check(square_root(a), a.sqrt(), 0.03)
    check(plait.grad(lambda a: square_root(a).sum())(a), 0.5 / a.sqrt(), 0.03)


def test_under_autocast():
    layer, x = torch.nn.Linear(16, 16).float(), torch.randn(16, 16).float()

    def loss():
        return plait.fixed_point(lambda z: (0.5 * layer(z) + x).tanh(), x * 0).square().mean()

    with torch.autocast("cpu"):
        coarse = loss()
    check(weight_grads(coarse, layer), weight_grads(loss(), layer), 0.01)


def test_the_result_may_be_written_to():
    a = torch.tensor([4.0], requires_grad=True)
    square_root(a).mul_(3).backward()
    check(a.grad, torch.tensor([0.75]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_function_that_calls_autograd(mode):
    def force(x):
        return torch.autograd.grad((x.cosh() - pull * x).sum(), x, create_graph=True)[0]

    with mode():
        pull = torch.tensor([0.5, 2.0])
        check(plait.root(force, torch.zeros(2)), pull.asinh())


def test_a_compiled_training_step_with_an_equilibrium_layer():
    def train(layer, solve, wrap):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            solve(
                lambda z: (0.5 * layer(z) + x).tanh(), torch.zeros_like(x)
            ).square().mean().backward()
            optimizer.step()

        for x in batches:
            step(x)
        return list(layer.parameters())

    def unrolled(func, z):
        for _ in range(60):
            z = func(z)
        return z

    layer, batches = torch.nn.Linear(6, 6), [torch.randn(n, 6) for n in (9, 9, 12, 20, 2)]
    want = train(copy.deepcopy(layer), unrolled, lambda fn: fn)
    check(train(copy.deepcopy(layer), plait.fixed_point, lambda fn: fn), want)
    check(train(layer, plait.fixed_point, plait.compile), want)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, c: plait.vmap(lambda a: square_root(c * a))(a),
        lambda a, c: square_root(c * a, linear_solver="dense"),
        lambda a, c: plait.linear_solve(lambda x: x * (c * a).sqrt(), c * a, method="cg"),
        lambda a, c: square_root(c * a, linear_solver="gmres", tol=1e-10 * c),
        lambda a, c: plait.linear_solve(lambda x: x * (c * a).sqrt(), c * a, tol=1e-10 * c),
        lambda a, c: plait.fixed_point(lambda x: (x + c * a / x) / 2, a),
    ],
)
def test_sizes_and_numbers_that_change_need_few_traces(fn):
    counting = Counting(fn)
    for size in range(9, 16):
        a = torch.rand(size) + 1
        check(counting(a, size / 7), (a * size / 7).sqrt())
    assert counting.runs() <= 2


def test_dropout_has_one_mask_for_the_whole_solve():
    x = plait.fixed_point(lambda x: torch.dropout(0.25 * x + 1, 0.5, True), torch.zeros(40))
    assert {round(value, 6) for value in x.tolist()} == {0, 4}


def test_make_fx_and_export_record_a_solve():
    class Model(torch.nn.Module):
        def forward(self, a):
            return plait.vmap(plait.grad(square_root))(a)

    a, other = torch.rand(2, 4) + 1
    check(torch.export.export(Model(), (a,)).module()(other), 0.5 / other.sqrt())
    check(plait.make_fx(square_root)(a)(other), other.sqrt())


# Solvers of the user's


def bisection(func, x0):
    def step(bounds, _):
        middle = sum(bounds) / 2
        is_low = func(middle) < 0
        return (
            torch.where(is_low, middle, bounds[0]),
            torch.where(is_low, bounds[1], middle),
        ), None

    return plait.scan(step, (x0 * 0, x0 * 9), length=60)[0][0]


def descent(func, x0):
    x = x0.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([x], tolerance_grad=1e-13, tolerance_change=0, max_iter=50)

    def closure():
        optimizer.zero_grad()
        (loss := func(x).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return x


def python_loop(func, x):
    while func(x).abs() > 1e-12:
        x = x - func(x) / plait.grad(func)(x)
    return x


@slow
@pytest.mark.parametrize(
    "solver",
    [
        bisection,
        descent,
        python_loop,
        scipy.optimize.fsolve,
        scipy.optimize.newton,
        scipy.optimize.root,
    ],
    ids=lambda solver: solver.__name__,
)
def test_a_solver_of_the_users(solver):
    def fn(a):
        return square_root(a, solver=solver)

    a = torch.tensor([2.0, 1.0, 3.0], requires_grad=True)
    check(loop(derivative(fn, 2), a), -0.25 * a**-1.5)
    assert a.grad is None
    mapped = Counting(plait.vmap(plait.jacfwd(plait.grad(fn))))
    for batch in torch.rand(4, 3) + 1:
        check(mapped(batch), -0.25 * batch**-1.5)
    assert mapped.runs() <= 2


def test_a_traceable_solver_needs_no_loop_over_examples(recwarn):
    a = torch.rand(5) + 1
    check(plait.vmap(lambda a: square_root(a, solver=bisection))(a), a.sqrt())
    assert not recwarn.list


@slow
def test_a_solver_that_closes_over_a_mapped_value():
    def fn(a):
        return square_root(a, solver=lambda func, x0: math.sqrt(a.item()))

    a = torch.rand(3) + 1
    check(plait.vmap(plait.grad(fn))(a), 0.5 / a.sqrt())
    exact = plait.vmap(plait.grad(lambda a: square_root(a, solver=lambda func, x0: a.sqrt())))
    check(exact(a), 0.5 / a.sqrt())


def test_the_solver_of_a_fixed_point_gets_the_map_itself():
    a = torch.tensor([0.5, 0.25], requires_grad=True)
    x = plait.fixed_point(lambda x: a * x + 1, torch.zeros(2), solver=scipy.optimize.fixed_point)
    check(torch.autograd.grad(x.sum(), a)[0], (1 - a) ** -2)


def test_a_wrong_answer_of_the_users_solver_raises():
    a = torch.tensor(2.0)
    with pytest.raises(RuntimeError, match=r"did not converge.*no solution.*residual is 0.25"):
        square_root(a, solver=lambda func, x0: 1.5)
    check(square_root(a, solver=lambda func, x0: 1.5, tol=0.3), torch.tensor(1.5))
    with pytest.raises(RuntimeError, match="no solution"):
        plait.root(lambda x: 1e-6 * (x * x + 1), 1.0, solver=lambda func, x0: 0.0)
    with pytest.raises(RuntimeError, match="the solver's answer differs from x0 in structure"):
        square_root(a, solver=lambda func, x0: None)


# Functions that cannot be traced


def test_a_function_that_branches_in_python():
    def fn(a):
        return plait.root(lambda x: x**3 - a if x > 0 else x - a, torch.tensor(-0.5))

    a = torch.tensor([8.0, -3.0])
    with pytest.warns(UserWarning, match="right, but slow"):
        check(loop(derivative(fn, 2), a), torch.tensor([-2 / 9 / 32, 0]))
        check(plait.vmap(plait.jacfwd(plait.grad(fn)))(a), torch.tensor([-2 / 9 / 32, 0]))
        check(plait.compile(plait.vmap(fn))(a), torch.tensor([2.0, -3.0]))


@slow
def test_a_function_in_numpy():
    a, b = np.array([[2.0, 1.0], [1.0, 3.0]]), torch.tensor([3.0, 4.0])
    found = plait.linear_solve(lambda x: torch.from_numpy(a @ x.detach().numpy()), b, method="cg")
    check(found, torch.ones(2))


@slow
def test_a_module_that_updates_its_buffers():
    layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    x = 3 * torch.randn(7, 2)

    def func(z):
        return 0.1 * layer(z) + x

    z = x
    for _ in range(50):
        z = func(z)
    twice = (plait.fixed_point(func, x) + plait.fixed_point(func, x)) / 2
    check(*[weight_grads(y.sin().sum(), layer) for y in (twice, z)])


# Errors


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile])
@pytest.mark.parametrize("chunk_size", [None, 8])
def test_a_failure_names_the_example_the_residual_and_the_line(wrap, chunk_size):
    a = torch.ones(40)
    a[[21, 22]] = -3
    mapped = wrap(plait.vmap(plait.grad(square_root), chunk_size=chunk_size))
    text = r"(?s)root did not converge in example 21 and 1 more: .*residual is 3\..*x \* x - a"
    with pytest.raises(RuntimeError, match=text):
        mapped(a)
    check(mapped(a.abs()), 0.5 / a.abs().sqrt())


def test_a_failure_under_two_maps_names_both_positions():
    a = torch.ones(2, 3)
    a[1, 2] = -1
    with pytest.raises(RuntimeError, match=r"in example \[1, 2\]"):
        plait.vmap(plait.vmap(square_root))(a)


@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile])
@pytest.mark.parametrize("transform", [plait.grad, plait.jacfwd, derivative])
@pytest.mark.parametrize("method", ["dense", "gmres"])
def test_a_singular_jacobian_at_the_root_has_no_derivative(wrap, transform, method):
    def fn(a):
        return plait.root(lambda x: x**3 - a, 0.0, linear_solver=method)

    assert fn(torch.zeros(())) == 0
    slope = derivative(wrap(fn)) if transform is derivative else wrap(transform(fn))
    with pytest.raises(RuntimeError, match=r"derivative of root did not converge.*singular"):
        slope(torch.zeros(()))


def test_a_double_root_at_zero_has_no_derivative():
    with pytest.raises(RuntimeError, match="singular"):
        plait.grad(square_root)(torch.zeros(()))


def test_a_singular_jacobian_on_the_way_raises():
    with pytest.raises(RuntimeError, match=r"Jacobian is singular.*residual is 4"):
        plait.root(lambda x: x * x - 4, 0.0)


@slow
@pytest.mark.parametrize("wrap", [lambda fn: fn, plait.compile])
def test_a_failure_can_be_caught_inside_a_transform(wrap):
    def safe(a):
        try:
            return square_root(a)
        except RuntimeError:
            return -a

    slopes = wrap(plait.vmap(plait.grad(safe)))
    for a in torch.tensor([[4.0, 1.0], [4.0, -1.0], [-2.0, -1.0], [1.0, 4.0]]):
        check(slopes(a), torch.where(a > 0, 0.5 / a.sqrt(), -1))


def test_tol_and_max_steps():
    a = torch.tensor(1e4)
    assert 1e-3 < (square_root(a, tol=50) ** 2 - a).abs() <= 50
    assert 1e-9 < (plait.fixed_point(torch.cos, 0.0, tol=0.05) - 0.7390851332).abs() < 0.05
    assert square_root(torch.ones(()), max_steps=0) == 1
    with pytest.raises(RuntimeError, match="max_steps"):
        square_root(a, max_steps=2)
    with pytest.raises(RuntimeError, match="max_steps"):
        plait.fixed_point(torch.cos, 0.0, max_steps=2)
    with pytest.raises(RuntimeError, match="max_steps"):
        plait.fixed_point(lambda x: 1e-16 * (1e16 * x).cos(), 0.0, max_steps=2)
    with pytest.raises(RuntimeError, match="larger tol"):
        plait.linear_solve(torch.randn(9, 9).mv, torch.randn(9), method="dense", tol=1e-30)
    with pytest.raises(RuntimeError, match="larger tol"):
        square_root(torch.tensor(2.0), tol=1e-30)


@pytest.mark.parametrize("method", ["cg", "gmres", "dense"])
@pytest.mark.parametrize(
    ("matvec", "b"), [(lambda x: x + 1, [1.0, 3.0]), (lambda x: x, [1, math.nan])]
)
def test_a_linear_solve_of_something_else_raises_or_is_right(matvec, b, method):
    b = torch.tensor(b)
    try:
        x = plait.linear_solve(matvec, b, method=method)
    except RuntimeError as error:
        assert "linear_solve did not converge" in str(error)
    else:
        torch.testing.assert_close(matvec(x), b)


@pytest.mark.parametrize("solve", [plait.root, plait.fixed_point, plait.linear_solve])
@pytest.mark.parametrize(
    ("func", "start", "options", "text"),
    [
        (lambda x: x[:2], torch.ones(3), {}, r"(?s)in shape.*float64\[3\].*float64\[2\]"),
        (lambda x: x[:, None], torch.ones(3), {}, "in shape"),
        (lambda x: x.float(), torch.ones(3), {}, "in dtype"),
        (lambda x: (x,), torch.ones(3), {}, "in structure"),
        (lambda x: {"b": x["a"]}, {"a": torch.ones(3)}, {}, "in structure"),
        (lambda x: 1.0, torch.ones(()), {}, "in structure"),
        (lambda x: x, torch.ones(3, dtype=torch.int64), {}, "floating-point.*int64"),
        (lambda x: x, "one", {}, "floating-point.*str"),
        (lambda x: x, (), {}, "at least one tensor"),
        (torch.ones(3, 3), torch.ones(3), {}, "must be callable"),
        (lambda x: x, torch.ones(3), {"tol": -1}, "tol must be"),
        (lambda x: x, torch.ones(3), {"tol": math.nan}, "tol must be"),
        (lambda x: x, torch.ones(3), {"max_steps": 2.5}, "max_steps must be"),
    ],
)
def test_bad_arguments(solve, func, start, options, text):
    start = plait.tree.map(
        lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x, start
    )
    with pytest.raises((RuntimeError, ValueError), match=text) as error:
        solve(func, start, **options)
    assert "test_solvers.py" in str(error.value)


def test_an_unknown_method():
    with pytest.raises(ValueError, match='method must be "cg", "gmres" or "dense"'):
        plait.linear_solve(torch.neg, torch.ones(2), method="lu")
    with pytest.raises(ValueError, match="linear_solver must be"):
        plait.root(torch.neg, torch.ones(2), linear_solver=torch.linalg.solve)
