"""Sparse matrices that a function closes over, against the same matrices made dense."""

import pytest
import torch
from oracles import check, derivative, loop

import plait
from plait import grad, hessian, vmap

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "error:.*no batching rule")

PRODUCTS = {
    "vector": lambda a, x: a @ x[:, 0],
    "matrix": lambda a, x: torch.mm(a, x),
    "from_the_right": lambda a, x: x.T @ a.t(),
    "with_a_bias": lambda a, x: torch.addmm(x[:3], a, x, beta=2, alpha=3),
    "namespace": lambda a, x: torch.sparse.mm(a, x),
    "scaled": lambda a, x: (a * 2) @ x + a.to_dense() @ x,
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_match_the_dense_ones(name, layout):
    dense, xs = torch.randn(3, 4).relu(), torch.randn(3, 4, 2)
    sparse = dense.to_sparse(layout=layout)
    product = PRODUCTS["matrix" if name == "namespace" else name]
    want = loop(derivative(lambda x: product(dense, x).sin().sum(), 2), xs)
    check(vmap(hessian(lambda x: PRODUCTS[name](sparse, x).sin().sum()))(xs), want)


def test_compile_follows_a_write_to_the_matrix():
    dense, xs = torch.randn(3, 4).relu(), torch.randn(2, 4)
    sparse = dense.to_sparse()
    product = plait.compile(vmap(lambda x: sparse @ x))
    for _ in range(4):
        check(product(xs), xs @ dense.T)
        sparse.add_(torch.eye(3, 4).to_sparse())
        dense += torch.eye(3, 4)


def test_autograd_reaches_the_entries():
    entries, xs = torch.randn(3, requires_grad=True), torch.randn(2, 3)
    sparse = torch.sparse_coo_tensor([[0, 1, 1], [2, 0, 1]], entries, (2, 3))
    got = vmap(grad(lambda x: (sparse @ x).sin().sum()))(xs)
    want = loop(derivative(lambda x: (sparse.to_dense() @ x).sin().sum()), xs)
    check(*(torch.autograd.grad(y.square().sum(), entries, retain_graph=True) for y in (got, want)))


@pytest.mark.parametrize("use", [lambda a, x: x + a, lambda a, x: (x.to_sparse() @ a).to_dense()])
def test_other_uses_run_as_eager_code(use):
    sparse, xs = torch.eye(2).to_sparse(), torch.randn(3, 2, 2)
    got = vmap(lambda x: use(sparse, x))(xs)
    check(got, loop(lambda x: use(sparse, x), xs))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_a_jagged_tensor_inside_the_function_runs_as_eager_code():
    jagged = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=torch.jagged)

    def loss(weight):
        return torch.nn.functional.linear(jagged, weight).sin().values().sum()

    weights = torch.randn(2, 4, 3)
    check(vmap(grad(loss))(weights), loop(derivative(loss), weights))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_eager_code_is_held_to_the_randomness_mode():
    def noisy(x):
        return x.to_sparse().to_dense() + torch.rand(())

    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(noisy)(torch.zeros(3, 2))
    assert len(vmap(noisy, randomness="same")(torch.zeros(3, 2)).unique()) == 1
