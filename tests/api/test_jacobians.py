"""Jacobians with their values, and holomorphic derivatives, against autograd and closed forms."""

import functools
import itertools
import pickle

import pytest
import torch
from oracles import check, derivative, finite_difference, loop
from tensor_types import Turns, check_alike
from torch.autograd.functional import jacobian

import plait

WRAPS = {"plain": lambda f: f, "compiled": plait.compile}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)

WITH_VALUE = {
    "reverse": plait.jacrev_and_value,
    "reverse in chunks": functools.partial(plait.jacrev_and_value, chunk_size=2),
    "forward": plait.jacfwd_and_value,
    "forward in chunks": functools.partial(plait.jacfwd_and_value, chunk_size=2),
    "forward by columns": functools.partial(plait.jacfwd_and_value, randomness="different"),
}
each_form = pytest.mark.parametrize("form", WITH_VALUE.values(), ids=WITH_VALUE)


def complex_randn(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def holomorphic(transform, fn, **options):
    return transform(fn, holomorphic=True, **options)


def curve(x):
    return x.cumprod(0).sin()


# Jacobians with their values


@each_form
def test_trees_argnums_and_aux(form):
    def pair(x, y):
        return curve(x) * y, (x * y).sum()

    def fn(tree, label, y):
        return list(pair(tree["x"], y)), {"label": label, "twice": 2 * y}

    x, y = torch.randn(3), torch.randn(())
    found, (value, aux) = form(fn, (0, -1), has_aux=True)({"x": x}, "a", y)
    check(found, [({"x": dx}, dy) for dx, dy in jacobian(pair, (x, y))])
    check(value, list(pair(x, y)))
    assert aux == {"label": "a", "twice": 2 * y}


@each_form
def test_jacobian_and_value_are_differentiated_mapped_and_compiled(form):
    def both(x):
        found, value = form(curve)(x)
        return found @ value

    xs = torch.randn(4, 3)
    want = loop(derivative(lambda x: derivative(curve)(x) @ curve(x)), xs)
    check(plait.compile(plait.vmap(plait.jacrev(both)))(xs), want)
    check(loop(derivative(both), xs), want)


@each_form
def test_an_empty_input_still_gives_the_value(form):
    check(form(lambda x: x.sum() + 1)(torch.ones(0)), (torch.ones(0), torch.ones(())))


@each_form
def test_the_function_runs_once_and_its_value_keeps_its_class(form):
    calls, x = [], torch.randn(3)
    _, value = form(lambda x: (calls.append(None), x.sin().as_subclass(Turns))[1])(x)
    check_alike(value, x.sin().as_subclass(Turns))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "form", [plait.jacrev_and_value, functools.partial(plait.jacfwd_and_value, randomness="same")]
)
def test_jacobian_and_value_share_their_draws(form):
    x = torch.randn(4)
    found, value = form(lambda x: x * torch.rand(4))(x)
    check(found @ x, value)


@pytest.mark.filterwarnings("ignore:.*sparse")
@pytest.mark.parametrize("form", [plait.jacrev_and_value, plait.jacfwd_and_value])
def test_value_of_a_function_of_a_sparse_tensor(form):
    a, v = torch.randn(2, 2), torch.randn(2)
    want = jacobian(lambda a: a @ v, a)
    check(form(lambda a: a.to_dense() @ v)(a.to_sparse()), (want, a @ v))
    check(form(lambda a: (a.to_dense() @ v, v), has_aux=True)(a.to_sparse()), (want, (a @ v, v)))


# Holomorphic derivatives


@each_wrap
def test_gradients_to_the_third_order(wrap):
    fn, zs = lambda z: (2j * z).exp(), complex_randn(4)
    for order in 1, 2, 3:
        fn = holomorphic(plait.grad, fn)
        check(wrap(plait.vmap(fn))(zs), (2j) ** order * (2j * zs).exp())


def test_gradient_of_trees_with_value_and_aux():
    def fn(tree, w):
        return (tree["z"] ** 2).sum() * w, w.abs()

    z, w = complex_randn(3), complex_randn()
    got = holomorphic(plait.grad_and_value, fn, argnums=(0, 1), has_aux=True)({"z": z}, w)
    check(got, (({"z": 2 * z * w}, (z**2).sum()), fn({"z": z}, w)))
    assert not got[0][1].is_conj()


def test_gradient_stays_unconjugated_as_shapes_change():
    gradient = holomorphic(plait.grad, lambda z: z.sin().sum())
    for size in range(2, 8):
        check(gradient(z := complex_randn(size)), z.cos())


@each_form
def test_jacobian_matches_differences_in_any_direction(form):
    def fn(z):
        return torch.linalg.solve(matrix + z.diag(), z.tanh() / (3 + z.prod()))[:2]

    matrix = complex_randn(3, 3) + 4 * torch.eye(3)
    z, direction = complex_randn(3) / 2, complex_randn(3)
    found, value = holomorphic(form, fn)(z)
    check((found @ direction, value), (finite_difference(fn, z, direction), fn(z)))


@pytest.mark.parametrize(
    "modes", [*itertools.product(["jacrev", "jacfwd"], repeat=3)], ids="-".join
)
def test_jacobians_nest(modes):
    def fn(z):
        return (z @ w).exp()

    w, zs = complex_randn(2), complex_randn(3, 2)
    want = torch.einsum("n,i,j,k->nijk", fn(zs), w, w, w)
    for mode in modes:
        fn = holomorphic(getattr(plait, mode), fn)
    check(plait.vmap(fn)(zs), want)


@each_wrap
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_hessian_and_its_trace(chunk_size, wrap):
    w, zs = complex_randn(3), complex_randn(4, 3)
    hessian = holomorphic(plait.hessian, lambda z: (z @ w).exp(), chunk_size=chunk_size)
    want = torch.einsum("n,i,j->nij", (zs @ w).exp(), w, w)
    check(wrap(plait.vmap(hessian))(zs), want)
    check(wrap(plait.vmap(lambda z: hessian(z).trace()))(zs), loop(torch.trace, want))


@each_wrap
@pytest.mark.parametrize("transform", [plait.grad, plait.jacrev, plait.jacfwd])
def test_real_losses_of_a_complex_derivative(transform, wrap):
    def loss(slope):
        return lambda z: (slope(z) * (1 + 2j)).real

    slope, z = holomorphic(transform, torch.sin), complex_randn().requires_grad_()
    (want,) = torch.autograd.grad(loss(torch.cos)(z), z)
    check(wrap(plait.grad(loss(slope)))(z), want)
    check(torch.autograd.grad(wrap(loss(slope))(z), z)[0], want)


NAMES = ["grad", "grad_and_value", "jacrev", "jacfwd", "hessian"]
NAMES += ["jacrev_and_value", "jacfwd_and_value"]


@pytest.mark.parametrize("name", NAMES)
def test_pickles_keep_the_option(name):
    z = complex_randn()
    found = pickle.loads(pickle.dumps(holomorphic(getattr(plait, name), torch.exp)))(z)
    check(found, (z.exp(), z.exp()) if name.endswith("value") else z.exp())


def test_transforms_of_a_compiled_function_are_cached_by_the_option():
    compiled, z = plait.compile(torch.exp), complex_randn()
    check(holomorphic(plait.grad, compiled)(z), z.exp())
    with pytest.raises(RuntimeError, match="holomorphic=True if it applies"):
        plait.grad(compiled)(z)


@pytest.mark.filterwarnings("ignore:.*sparse")
@pytest.mark.parametrize("name", NAMES)
def test_what_holomorphic_refuses(name):
    transform, z = getattr(plait, name), complex_randn()
    with pytest.raises(RuntimeError, match=r"inputs to be complex, but leaf 1 is real"):
        holomorphic(transform, lambda pair: pair[0] * pair[1])((z, torch.ones(())))
    with pytest.raises(RuntimeError, match=r"outputs to be complex.*\n.*test_jacobians.py"):
        holomorphic(transform, torch.abs)(z)
    with pytest.raises(RuntimeError, match="does not support sparse"):
        holomorphic(transform, lambda a: a.to_dense().sum())(complex_randn(2).to_sparse())


@each_form
def test_errors_name_the_form_with_a_value(form):
    z = complex_randn(2)
    with pytest.raises(RuntimeError, match="_and_value: Expected all inputs to be real"):
        form(torch.sin)(z)
    with pytest.raises(RuntimeError, match="_and_value: holomorphic=True requires all inputs"):
        holomorphic(form, torch.sin)(z.real)
    with pytest.raises(RuntimeError, match="_and_value: holomorphic=True requires all outputs"):
        holomorphic(form, torch.abs)(z)
    with pytest.raises(ValueError, match="_and_value: `chunk_size`"):
        form(torch.sin, chunk_size=0)
