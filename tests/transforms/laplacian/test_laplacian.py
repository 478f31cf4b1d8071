import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop, weight_grads
from torch import nn
from transforms.programs import (
    CASES,
    ONE_SIDED,
    function_of,
    largest_value,
    operations_on,
    programs,
    table,
    two_streams,
)

import plait


def dense_laplacian(fn):
    def laplacian(x):
        second = derivative(fn, 2)(x)
        shape = second.shape[: second.ndim - 2 * x.ndim]
        return second.reshape(*shape, x.numel(), x.numel()).diagonal(0, -2, -1).sum(-1)

    return laplacian


@pytest.mark.parametrize(("fn", "shape"), CASES.values(), ids=CASES)
def test_laplacian_is_the_trace_of_the_hessian(fn, shape):
    batch = torch.randn(2, *shape)
    want = loop(dense_laplacian(fn), batch)
    check(plait.vmap(plait.laplacian(fn))(batch), want)
    check(plait.laplacian(fn, chunk_size=2)(batch[0]), want[0])


@settings(max_examples=60)
@given(programs, st.integers(2, 4), st.sampled_from([0, 12]))
def test_random_programs_match_the_dense_hessian(program, size, absorbed):
    def fn(x):
        return (function_of(program)(x) * table(size, size)).sin().sum()

    x = table(size, size).cos()
    want = fn(x), derivative(fn)(x), dense_laplacian(fn)(x)
    # A limit of 0 keeps sparse terms apart, so small matrices take the path of large ones.
    with mock.patch("plait.transforms.laplacian.sparse_jacobians._MAX_ABSORBED_ROWS", absorbed):
        check(plait.value_grad_laplacian(fn)(x), want)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_trees_in_and_out(chunk_size):
    def fn(tree, scale, y):
        return {"wave": (tree["a"] * y).sin() * scale, "sum": (tree["b"] ** 3).sum() * y}, "aux"

    a, b, y = torch.randn(3), torch.randn(2, 2), torch.randn(())
    operator = plait.laplacian(fn, (0, 2), has_aux=True, chunk_size=chunk_size)
    got, aux = operator({"a": a, "b": b, "unused": torch.ones(0)}, 2.0, y)
    check(got, {"wave": -2 * (a * y).sin() * (y * y + a * a), "sum": 6 * b.sum() * y})
    assert aux == "aux"


def test_plane_wave_has_a_complex_gradient_and_laplacian():
    k, x = torch.randn(3), torch.randn(3)
    wave = torch.exp(1j * (k @ x))
    got = plait.value_grad_laplacian(lambda x: torch.exp(1j * (k @ x)))(x)
    check(got, (wave, 1j * k * wave, -(k @ k) * wave))


def test_laplacian_of_a_laplacian():
    x = torch.randn(3)
    check(plait.laplacian(plait.laplacian(lambda x: (x @ x) ** 3))(x), 840 * (x @ x))


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_get_their_gradient(compiled):
    net, points = nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Linear(7, 1)), torch.randn(5, 2)
    operator = plait.vmap(plait.laplacian(net))
    got = (plait.compile(operator) if compiled else operator)(points)
    want = loop(dense_laplacian(net), points)
    check(weight_grads(got.square().sum(), net), weight_grads(want.square().sum(), net))


def test_many_particles_keep_their_terms_apart():
    x = torch.randn(13, 3)
    check(plait.laplacian(two_streams)(x), dense_laplacian(two_streams)(x))


def test_pair_features_carry_three_tangents_for_each_particle():
    def energy(x):
        return ((x[:, None] - x[None]).sin() @ table(3, 16)).tanh().sum()

    assert largest_value(plait.laplacian(energy), torch.randn(20, 3)) == 3 * 20 * 20 * 16


def test_the_warning_of_a_hessian_names_the_function():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * cotangent * ctx.saved_tensors[0]

    with pytest.warns(match="at Square,"):
        assert plait.laplacian(lambda x: Square.apply(x).sum())(torch.randn(3)) == 6


@pytest.mark.parametrize("fn", ONE_SIDED.values(), ids=ONE_SIDED)
def test_autograd_decides_where_the_modes_differ(fn):
    x = torch.randn(3)
    want = dense_laplacian(fn)(x)
    with contextlib.nullcontext() if fn is ONE_SIDED["detach"] else pytest.warns(match="Hessian"):
        check(plait.value_grad_laplacian(fn)(x), (fn(x), derivative(fn)(x), want))
    check(plait.vmap(lambda x: plait.jacrev(plait.jacrev(fn))(x).trace())(x[None])[0], want)


@pytest.mark.parametrize(
    ("operator", "x", "phrase"),
    [
        (plait.laplacian(torch.sum), torch.ones(3, dtype=torch.int64), "torch.int64"),
        (plait.laplacian(torch.sum), torch.ones(3, dtype=torch.complex64), "torch.complex64"),
        (plait.value_grad_laplacian(torch.sin), torch.ones(3), r"shape \(\), but got shape \(3,\)"),
    ],
)
def test_bad_input_is_named(operator, x, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        operator(x)


MASKED_ROOTS = {
    "contact": lambda x: (1 - x.square()).relu() ** 1.5,
    "clamped": lambda x: x.clamp(min=0.0).view(3, 2).sum(1).sqrt(),
    "angle": lambda x: x.clamp(-1, 1).acos(),
}


@pytest.mark.parametrize("root", MASKED_ROOTS.values(), ids=MASKED_ROOTS)
def test_root_of_a_masked_value_is_finite_as_in_autograd(root):
    def fn(x):
        return root(x).sum() + x.sum() ** 3

    x = torch.linspace(-1.5, 2, 6)
    want = dense_laplacian(fn)(x)
    assert want.isfinite()
    check(plait.laplacian(fn)(x), want)
    check(plait.laplacian(fn, chunk_size=2)(x), want)
    check(plait.vmap(lambda x: plait.hessian(fn)(x).trace())(x[None])[0], want)
    check(plait.grad(plait.laplacian(fn))(x), derivative(dense_laplacian(fn))(x))


def test_control_flow_keeps_the_forward_pass(recwarn):
    def fn(x):
        x = plait.cond(x.sum() > 0, torch.sin, lambda x: x * x.flip(0), (x,))
        return plait.scan(lambda s, row: ((s * row).cos(), s), x[0], x)[0]

    def plain(x):
        x = x.sin() if x.sum() > 0 else x * x.flip(0)
        return functools.reduce(lambda s, row: (s * row).cos(), x, x[0])

    xs = torch.rand(2, 3, 2) * torch.tensor([1, -1])[:, None, None]
    check(plait.vmap(plait.laplacian(fn))(xs), loop(dense_laplacian(plain), xs))
    assert not recwarn


# Traces of Hessians

SIZE = 7


def separable(x):
    return (x.sin() * x.mean().cos()).exp().sum()


SECOND = {
    "hessian": plait.hessian,
    "reverse": lambda fn: plait.jacrev(plait.jacrev(fn)),
    "forward": lambda fn: plait.jacfwd(plait.jacfwd(fn)),
    "grad": lambda fn: plait.jacfwd(plait.grad(fn)),
}
TRACES = {
    "trace": lambda h, x: h.trace(),
    "diagonal": lambda h, x: h.diagonal().sum(),
    "einsum": lambda h, x: torch.einsum("ii->", h),
    "unflattened": lambda h, x: h.view(SIZE, 1, SIZE, 1).diagonal(0, 0, 2).sum(),
    "strided": lambda h, x: h.flatten()[:: SIZE + 1].sum(),
    "elements": lambda h, x: sum(h[i, i] for i in range(SIZE)),
    "masked": lambda h, x: (h * torch.eye(SIZE)).sum(),
    "time_first": lambda h, x: h[1:, 1:].trace(),
    "time_last": lambda h, x: h.diagonal()[:-1].sum(),
    "kinetic": lambda h, x: (-0.5 * (h.diag() + x * x) / x[0]).mean(),
}
OTHER_READERS = {
    "whole": lambda h, x: h,
    "sum": lambda h, x: h.sum(),
    "partial": lambda h, x: h[2:, 2:].trace(),
    "weighted": lambda h, x: h.diagonal() @ x,
    "squares": lambda h, x: h.diagonal().square().sum(),
    "corner": lambda h, x: h.trace() + 1e-3 * h[0, 1],
    "flipped": lambda h, x: h.flip(0).trace(),
    "two_masses": lambda h, x: h[0, 0] / 2.0 + h[1:, 1:].trace() / 3.0,
}


@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
@pytest.mark.parametrize("read", TRACES.values(), ids=TRACES)
def test_trace_of_a_hessian_builds_no_hessian(read, second):
    def fn(x):
        return read(second(separable)(x), x)

    x = torch.randn(1, SIZE)
    check(plait.vmap(fn)(x)[0], read(derivative(separable, 2)(x[0]), x[0]))
    # A mask may still be applied to the broadcast matrix that replaces the Hessian.
    assert operations_on(fn, x[0], SIZE**2) <= 2


@pytest.mark.parametrize("read", OTHER_READERS.values(), ids=OTHER_READERS)
def test_other_readers_get_the_true_hessian(read):
    x = torch.randn(2, SIZE)
    want = loop(lambda x: read(derivative(separable, 2)(x), x), x)
    check(plait.vmap(lambda x: read(plait.hessian(separable)(x), x))(x), want)


def test_trace_taken_outside_vmap_builds_no_hessian():
    def fn(x):
        return plait.vmap(plait.hessian(separable))(x).diagonal(0, 1, 2).sum(1)

    x = torch.randn(3, SIZE)
    check(plait.compile(fn, "aten")(x), loop(dense_laplacian(separable), x))
    assert largest_value(fn, x) == x.numel()


def test_inner_gradient_stays_available_and_differentiable():
    def twice(x):
        return (plait.jacrev(separable)(x),) * 2

    def kinetic(x):
        second, slope = plait.jacrev(twice, has_aux=True)(x)
        return second.trace() + slope @ slope

    def plain(x):
        return dense_laplacian(separable)(x) + derivative(separable)(x).square().sum()

    x = torch.randn(SIZE)
    check(plait.grad(kinetic)(x), derivative(plain)(x))
    assert largest_value(kinetic, x) == SIZE


@pytest.mark.parametrize(
    "slope",
    [
        lambda d, x: d(lambda y: (y * x).sin().sum())(x),
        lambda d, x: d(separable)(2 * x),
        lambda d, x: d(separable)(x).flip(0),
    ],
    ids=["closure", "scaled", "flipped"],
)
def test_near_misses_keep_their_meaning(slope):
    x = torch.linspace(-1, 2, 5)
    got = plait.vmap(lambda x: plait.jacrev(lambda x: slope(plait.grad, x))(x).trace())(x[None])
    want = derivative(lambda x: slope(lambda f: lambda y: derivative(f)(y.clone()), x))(x)
    check(got[0], want.trace())
