import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop, weight_grads
from torch import nn
from transforms.programs import CASES, ONE_SIDED, function_of, largest_value, programs, table

import plait


def dense(fn, x, order=1):
    return derivative(fn, order)(x).reshape(-1, x.numel())


def diagonal(fn, x, order=1):
    return dense(fn, x, order).diagonal().view_as(x)


def summed(fn):
    return lambda x: fn(x).sin().sum()


@pytest.mark.parametrize(("fn", "shape"), CASES.values(), ids=CASES)
def test_sparse_matrices_hold_every_entry(fn, shape):
    x = torch.randn(shape)
    check(plait.sparse_jacobian(fn)(x).to_dense(), dense(fn, x))
    hessian = dense(summed(fn), x, 2)
    check(plait.sparse_hessian(summed(fn))(x).to_dense(), hessian)
    check(plait.hessdiag(summed(fn))(x), hessian.diagonal().view_as(x))


@settings(max_examples=30)
@given(programs, st.integers(2, 5), st.sampled_from([None, 1, 3]))
def test_random_programs_match_the_dense_matrices(program, size, chunk_size):
    fn, x, v = function_of(program), table(size, size).cos(), table(size, size)
    jacobian, hessian = dense(fn, x), dense(summed(fn), x, 2)
    check(plait.jacdiag(fn, chunk_size=chunk_size)(x).flatten(), jacobian.diagonal())
    check(plait.divergence(fn)(x), jacobian.trace())
    check(plait.sparse_jacobian(fn)(x).to_dense(), jacobian)
    check(plait.hessdiag(summed(fn))(x).flatten(), hessian.diagonal())
    check(plait.sparse_hessian(summed(fn))(x).to_dense(), hessian)
    check(plait.hvp(summed(fn), (x,), (v,))[0].flatten(), hessian @ v.flatten())


@settings(max_examples=25)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 3), st.sampled_from([1, 2]), st.booleans())
def test_pattern_of_a_convolution_is_exact(width, stride, dilation, padding, groups, transposed):
    def fn(x):
        convolve = F.conv_transpose2d if transposed else F.conv2d
        weight = table(4, 4 // groups, width, 2)
        return convolve(x, weight, None, stride, (padding, 0), dilation=dilation, groups=groups)

    x = torch.randn(1, 4, 7, 4)
    got, want = plait.sparse_jacobian(fn)(x), dense(fn, x)
    check(got.to_dense(), want)
    assert torch.equal(got.indices(), want.nonzero().T)


def convolutions():
    net = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2), nn.Tanh(), nn.Conv1d(4, 1, 5, padding=2))
    return net, lambda x: net(x[None])[0]


def test_a_band_takes_as_many_passes_as_half_its_width():
    _, field = convolutions()
    assert largest_value(plait.jacdiag(field), torch.randn(500)) == 5 * 4 * 500


def test_dense_diagonal_never_holds_the_jacobian():
    def field(x):
        return (x - x.mean()).softmax(0)

    x = torch.randn(2000)
    check(plait.jacdiag(field)(x), field(x) * (1 - field(x)))
    assert largest_value(plait.jacdiag(field), x) == len(x)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("compiled", [False, True])
def test_weights_get_their_gradient(compiled, chunk_size):
    (net, field), grids = convolutions(), torch.randn(3, 20)
    operator = plait.vmap(plait.jacdiag(field, chunk_size=chunk_size))
    got = (plait.compile(operator) if compiled else operator)(grids)
    want = loop(lambda x: diagonal(field, x), grids)
    check(got, want)
    check(weight_grads(got.square().sum(), net), weight_grads(want.square().sum(), net))


def messages(x, edges):
    source, target = edges
    hidden = (x[:, None] * table(3))[source].tanh()
    return x.new_zeros(len(x), 3).index_add(0, target, hidden).sin().sum(1) * x


def ring(size, step):
    nodes = torch.arange(size)
    return torch.stack([nodes.repeat(2), torch.cat([nodes, (nodes + step) % size])])


@pytest.mark.parametrize("compiled", [False, True])
def test_pattern_follows_a_list_of_edges_as_it_changes(compiled):
    x, edges = torch.randn(24), ring(24, 1)
    operator = plait.jacdiag(lambda x: messages(x, edges))
    assert largest_value(operator, x) == 2 * 48 * 3
    operator = plait.compile(operator) if compiled else operator
    for step in (1, 2, 6):
        edges.copy_(ring(24, step))
        check(operator(x), diagonal(lambda x: messages(x, edges), x))


def test_sparse_adjacency_matrix_gives_its_pattern():
    adjacency = torch.sparse_coo_tensor(ring(24, 1), torch.randn(48), check_invariants=True)

    def field(x):
        return torch.sparse.mm(adjacency, x).tanh() @ table(2, 2)

    x = torch.randn(24, 2)
    check(plait.jacdiag(field)(x), diagonal(field, x))
    assert len(plait.sparse_jacobian(field)(x).values()) == 48 * 4


def test_each_example_may_have_its_own_edges():
    xs, edges = torch.randn(2, 24), torch.stack([ring(24, 1), ring(24, 2)])
    want = loop(lambda x, edges: diagonal(lambda x: messages(x, edges), x), xs, edges)
    check(plait.vmap(plait.jacdiag(messages))(xs, edges), want)


def test_pattern_ignores_values_that_happen_to_be_zero():
    weights, x = torch.eye(20), torch.randn(20)
    operator = plait.compile(plait.jacdiag(lambda x: weights @ x.relu() + x[x.argsort()]), "aten")
    for _ in range(2):
        check(operator(x), diagonal(lambda x: weights @ x.relu() + x[x.argsort()], x))
        weights.normal_()
        x = torch.randn(20)


def test_a_dense_row_leaves_the_others_sparse():
    def constraints(x):
        return torch.cat([x.diff().sin(), x.square().sum()[None]])

    x = torch.randn(30)
    got = plait.sparse_jacobian(constraints)(x)
    check(got.to_dense(), dense(constraints, x))
    assert len(got.values()) == 2 * 29 + 30


def test_trees_and_aux():
    def field(tree, scale):
        return {"b": tree["b"] ** 2 * tree["a"][0], "a": tree["a"].cumsum(0).sin() * scale}, scale

    a, b = torch.randn(3), torch.randn(2, 2)
    want = {"a": 3 * a.cumsum(0).cos(), "b": 2 * b * a[0]}
    check(plait.jacdiag(field, has_aux=True)({"a": a, "b": b}, 3.0), (want, 3.0))
    got, _ = plait.divergence(field, has_aux=True)({"a": a, "b": b}, 3.0)
    check(got, want["a"].sum() + want["b"].sum())


def test_hvp_in_two_arguments():
    x, y, u, v = torch.randn(4, 3)
    got = plait.hvp(lambda x, y: ((x * x * y).sum(), y), (x, y), (u, v), has_aux=True)
    check(got, ((2 * y * u + 2 * x * v, 2 * x * u), y))


@pytest.mark.parametrize("fn", ONE_SIDED.values(), ids=ONE_SIDED)
def test_autograd_decides_where_the_modes_differ(fn):
    x, v = torch.randn(2, 3)
    check(plait.sparse_jacobian(fn)(x).to_dense(), dense(fn, x))
    check(plait.hessdiag(fn)(x), diagonal(fn, x, 2))
    check(plait.hvp(fn, (x,), (v,))[0], dense(fn, x, 2) @ v)


def test_empty_input():
    check(plait.jacdiag(torch.sin)(torch.ones(0, 2)), torch.ones(0, 2))
    assert plait.sparse_jacobian(torch.sin)(torch.ones(0)).shape == (0, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_sparse_matrices_pass_out_of_transforms(compiled):
    fn, xs = CASES["stencil"][0], torch.randn(2, 3, 9, requires_grad=True)
    operator = plait.vmap(plait.vmap(plait.sparse_jacobian(fn)))
    got = (plait.compile(operator) if compiled else operator)(xs)
    want = loop(lambda xs: loop(derivative(fn), xs), xs)
    assert got.is_sparse and len(got.values()) == 6 * 7 * 3
    check(got.to_dense(), want)
    check(*[torch.autograd.grad(y.square().sum(), xs) for y in (got.values(), want)])


def test_sparse_entries_can_be_used_inside_a_transform():
    fn, x = CASES["stencil"][0], torch.randn(9)
    check(plait.jacfwd(lambda x: plait.sparse_jacobian(fn)(x).to_dense())(x), derivative(fn, 2)(x))


X = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: plait.jacdiag(lambda x: x[1:])(X), r"\(3,\), but got \(2,\)"),
        (lambda: plait.divergence(lambda x: (x, x))(X), r"\(3,\), but got \(\(3,\), \(3,\)\)"),
        (lambda: plait.jacdiag(lambda x: x[0])([X]), r"\[\(3,\)\], but got \(3,\)"),
        (lambda: plait.jacdiag(lambda x: x * 1j)(X), "outputs to be real"),
        (lambda: plait.hessdiag(torch.sin)(X), "scalar"),
        (lambda: plait.hvp(torch.sum, X, X), "primals to be a tuple"),
        (lambda: plait.hvp(torch.sum, (X,), (X[1:],)), r"\(\(3,\),\), but got \(\(2,\),\)"),
        (lambda: plait.sparse_jacobian(lambda x: (x, x))(X), "return a Tensor"),
        (lambda: plait.sparse_hessian(lambda x: x[0].sum())([X]), "one Tensor"),
        (lambda: plait.vmap(plait.sparse_jacobian(torch.sin), out_dims=1)(X[None]), "leading axes"),
    ],
)
def test_bad_input_is_named(call, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        call()
