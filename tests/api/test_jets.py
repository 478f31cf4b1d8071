"""`jet` as its users call it: arguments, nesting, compiling and errors."""

import math

import pytest
import torch
from counting import Counting
from curves import check_jet, line, nested, random_series, stacked_jet
from functions import SMOOTH, Once
from oracles import check, derivative, loop
from torch import nn

import plait


def wave(x):
    return (x * x.flip(0)).sin() / (2 + x.tanh())


def test_two_arguments_along_a_curve():
    """With x = exp(t) and y = t, derivative k of x * y is k at zero."""
    one, zero = torch.ones(()), torch.zeros(())
    value, terms = plait.jet(torch.mul, [one, zero], [[one] * 6, line(one, 6)])
    check([value, *terms], list(torch.arange(7.0)))


def test_a_term_is_a_tree_like_its_primal_and_each_output_has_a_list():
    def fn(point, scale):
        return {"product": point["a"] * point["b"][0] * scale, "rest": (point["a"].exp(),)}

    a, b, one, zero = torch.tensor([0.0, 3.0, 1.0, 0.0])
    first, second = {"a": one, "b": [one]}, {"b": [zero], "a": zero}  # keys in any order
    value, terms = plait.jet(fn, ({"a": a, "b": [b]}, 2 * one), ((first, second), (zero, zero)))
    # The product is 2 t (3 + t).
    check(value, {"product": zero, "rest": (one,)})
    check(terms, {"product": [6 * one, 4 * one], "rest": ([one, one],)})


def test_integer_and_constant_outputs_have_zero_terms():
    x = torch.tensor([1.0, 3.0])
    value, terms = plait.jet(lambda x: (x.argmax(), x > 2, torch.ones(2)), (x,), ((x, x),))
    check(value, (x.argmax(), x > 2, torch.ones(2)))
    check(terms, tuple([torch.zeros_like(y)] * 2 for y in value))


def test_a_series_of_zeros_gives_zeros():
    def terms(x):
        return plait.jet(wave, (x,), ([torch.zeros(3)] * 2,))[1]

    for fn in terms, plait.compile(terms, "aten"):
        check(fn(torch.randn(3)), [torch.zeros(3)] * 2)


@pytest.mark.parametrize(
    "fn",
    [
        wave,
        lambda z: z**3 + z**-1.5 + z.sqrt() * z.log(),
        lambda z: z.abs() * z.conj().exp().real,
        lambda z: torch.linalg.det(z[:, None] ** torch.arange(5) + torch.eye(5)),
    ],
)
def test_complex_curve(fn):
    check_jet(fn, torch.randn(5, dtype=torch.complex128), 3)


@pytest.mark.parametrize(
    ("dtype", "order", "tol"), [(torch.float32, 40, 1e-4), (torch.half, 9, 0.03)]
)
def test_low_precision_holds_where_factorials_would_overflow(dtype, order, tol):
    x = torch.tensor(0.5, dtype=dtype)
    got = stacked_jet(torch.sin, x, line(torch.ones_like(x), order))
    check(got, (0.5 + torch.arange(order + 1) * math.pi / 2).sin().to(dtype), tol)


def written(x):
    x.mul_(2)
    y = torch.zeros(3)
    y[1:] = x[:2].exp()
    return y.add_(x).tanh_()


def partly_without_grad(x):
    with torch.no_grad():
        scale = x.exp()
        y = x.cos()
    return scale * x.sin() + y.add_(x * x) * x.detach()


FUNCTIONS = {
    "written": written,
    "no_grad": partly_without_grad,
    "python_if": lambda x: x.sin() if x.sum() > 0 else x.exp(),
    "mask": lambda x: x[x > x.min()].exp(),
    "autograd_inside": lambda x: torch.autograd.grad(x.sin().prod(), x, create_graph=True)[0],
    **SMOOTH,
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_function_matches_nested_autograd(fn):
    check_jet(fn, torch.randn(3), 3)


def test_a_function_with_only_a_jvp_rule():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            ctx.save_for_forward(y)
            return y

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * ctx.saved_tensors[0]

    check_jet(Exp.apply, torch.randn(3), 4, torch.exp)


def test_a_function_with_one_derivative_has_no_second():
    check_jet(Once.apply, torch.randn(3), 1)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        stacked_jet(Once.apply, torch.randn(3), line(torch.ones(3), 2))


def test_a_backward_hook_is_skipped_with_a_warning():
    def hooked(x):
        y = x.sin()
        y.register_hook(lambda gradient: 2 * gradient)
        return y.exp()

    with pytest.warns(UserWarning, match="runs no backward hooks"):
        check_jet(hooked, torch.randn(3), 2, lambda x: x.sin().exp())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_outer_grad_mode_does_not_stop_the_series(mode):
    net, x, series = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), *[torch.randn(3)] * 2
    want = nested(net, x, line(series, 3))
    with mode():
        got = stacked_jet(net, x, line(series, 3))
    check(got, want.detach())
    assert not got.requires_grad


@pytest.mark.parametrize("backend", [None, "aten", "native"])
def test_autograd_reaches_weights_points_and_terms(backend):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 1))
    xs, direction = torch.randn(2, 2, requires_grad=True), torch.randn(2, requires_grad=True)
    leaves = [xs, direction, *net.parameters()]

    def gradients(terms):
        first = torch.autograd.grad(terms.square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(g.sin().sum() for g in first), leaves)

    mapped = plait.vmap(lambda x: stacked_jet(net, x, line(direction, 3)))
    got = (plait.compile(mapped, backend) if backend else mapped)(xs)
    check(gradients(got), gradients(loop(lambda x: nested(net, x, line(direction, 3)), xs)))


def laplacian_by_autograd(fn):
    return lambda x: derivative(fn, 2)(x).diagonal(0, -2, -1).sum(-1)


def first_slopes(fn):
    return derivative(lambda x: fn(x).flatten()[-1])


STEPS = torch.tensor([[0.5, -1.0], [0.2, 0.3]], dtype=torch.float64)
# Each transform, and the same by autograd.
TRANSFORMS = {
    "jet": (
        lambda f: lambda x: stacked_jet(f, x, [*STEPS]),
        lambda f: lambda x: nested(f, x, STEPS),
    ),
    "grad": (lambda f: plait.grad(lambda x: f(x).flatten()[-1]), first_slopes),
    "jacfwd": (plait.jacfwd, derivative),
    "chunked_jacrev": (lambda f: plait.jacrev(f, chunk_size=1), derivative),
    "laplacian": (plait.laplacian, laplacian_by_autograd),
    "vmap": (
        lambda f: lambda x: plait.vmap(f)(x * STEPS),
        lambda f: lambda x: loop(f, x * STEPS),
    ),
    "compile": (lambda f: plait.compile(f, "native"), lambda f: f),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_nests_inside_and_outside(name):
    x, pairs = torch.randn(2), list(zip(TRANSFORMS["jet"], TRANSFORMS[name]))
    check(*[jet(other(wave))(x) for jet, other in pairs])
    check(*[other(jet(wave))(x) for jet, other in pairs])


def test_vmap_over_directions_and_python_branches():
    def fn(x):
        return wave(x) if x[0] > 0 else x.exp()

    xs, directions = torch.tensor([[1.0, 2.0], [-1.0, 0.5]]), torch.randn(2, 2)
    want = loop(lambda x, v: nested(fn, x, line(v, 3)), xs, directions)
    check(plait.vmap(lambda v: stacked_jet(fn, xs[0], line(v, 3)))(directions)[0], want[0])
    with pytest.warns(UserWarning, match="reads a value"):
        check(plait.vmap(lambda x, v: stacked_jet(fn, x, line(v, 3)))(xs, directions), want)


def test_one_trace_serves_all_sizes():
    def fn(x):
        return x.softmax(0) / x.square().mean()

    counted = Counting(lambda x: stacked_jet(fn, x, line(torch.ones_like(x), 3)), dynamic=True)
    for size in 3, 4, 6:
        x = torch.randn(size)
        check(counted(x), nested(fn, x, line(torch.ones(size), 3)))
    assert counted.runs() == 1


def test_a_solution_has_the_series_of_its_closed_form():
    def cube_root(a):
        return plait.root(lambda x: x**3 - a.exp(), torch.ones(2))

    def solution(a):
        return plait.linear_solve(lambda v: v + a * (a @ v), a.sin())

    x = torch.randn(2)
    check_jet(cube_root, x, 6, lambda a: (a / 3).exp())
    check_jet(solution, x, 4, lambda a: a.sin() - a * (a @ a.sin()) / (1 + a @ a))


def test_no_grad_in_an_equation_warns():
    def solution(a):
        def residual(x):
            with torch.no_grad():
                scale = a.exp()
            return x * scale - a

        return plait.root(residual, torch.ones(2))

    with pytest.warns(UserWarning, match="Use detach"):
        stacked_jet(solution, torch.randn(2), line(torch.ones(2), 2))


def test_the_arguments_are_left_unchanged():
    x = torch.randn(3)
    series = random_series(x, 2)
    copies = [each.clone() for each in (x, *series)]
    for result in plait.jet(lambda x: x, (x,), (series,))[1]:
        result.zero_()
    plait.jet(written, (x,), (series,))
    check([x, *series], copies)


X = torch.ones(2, dtype=torch.float64)
BAD_CALLS = {
    "primals to be a tuple": (X, ((X,),)),
    "series to be a tuple": ((X,), X),
    "at least one primal": ((), ()),
    "at least one Tensor": (({},), (({},),)),
    "one series for each of 1 primals, got 2": ((X,), (X, X)),
    r"series\[0\] to be a tuple of terms": ((X,), (X,)),
    r"same length, got the lengths \[2, 1\]": ((X, X), ((X, X), (X,))),
    "they are empty": ((X,), ((),)),
    r"primals\[0\] of floating point dtype": ((X.long(),), ((X,),)),
    r"primals\[0\] to hold only tensors, got float": ((1.0,), ((X,),)),
    r"series\[0\]\[1\] to hold only tensors, got float": ((X,), ((X, 0.0),)),
    "only dense tensors": ((X.to_sparse(),), ((X,),)),
    r"series\[0\]\[0\] to have the structure .* \{'a': \*\}, but got \*": (({"a": X},), ((X,),)),
    r"structure of its primal, \*, but got \(\*,\)": ((X,), (((X,),),)),
    r"but got \{'b': \*\}": (({"a": X},), (({"b": X},),)),
    r"series\[0\]\[1\] has the shape \(1,\), but its primal .* \(2,\)": ((X,), ((X, X[:1]),)),
    "has the dtype torch.float32": ((X,), ((X.float(),),)),
    "has the device meta": ((X,), ((X.to("meta"),),)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_raise_before_the_function_runs(message):
    with pytest.raises(RuntimeError, match=message):
        plait.jet(lambda *_: pytest.fail("it ran"), *BAD_CALLS[message])


@pytest.mark.parametrize(("output", "message"), [((), "non-empty"), ((X, 1.0), "only tensors")])
def test_bad_outputs_raise(output, message):
    with pytest.raises(RuntimeError, match=message):
        plait.jet(lambda _: output, (X,), ((X,),))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
@pytest.mark.parametrize(("fn", "message"), [(X, "a function"), (torch.Tensor.to_sparse, "dense")])
def test_bad_functions_raise(fn, message):
    with pytest.raises(RuntimeError, match=message):
        plait.jet(fn, (X,), ((X,),))
