"""Sparse arguments and results, and sparse tensors that are built inside, against eager code."""

import pytest
import torch
from oracles import check, derivative, finite_difference, loop

import plait
from plait import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "error:.*no batching rule")
eagerly = pytest.mark.filterwarnings("ignore:This needs real tensors")
traced = pytest.mark.filterwarnings("error:This needs real tensors")

PLACES = torch.tensor([[2, 0, 1, 0], [1, 3, 1, 3]])  # unsorted, and with a duplicate
STARTS, COLUMNS = torch.tensor([0, 2, 2, 4]), torch.tensor([0, 3, 1, 2])
X = torch.linspace(-1, 1, 8, dtype=torch.float64).view(4, 2)

KINDS = {
    "coo": lambda: torch.randn(3, 4).relu().to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor(PLACES, torch.randn(4), (3, 4)),
    "hybrid": lambda: torch.randn(3, 4).relu().to_sparse(1),
    "csr": lambda: torch.randn(3, 4).relu().to_sparse_csr(),
    "csc": lambda: torch.randn(3, 4).relu().to_sparse_csc(),
    "bsr": lambda: torch.randn(3, 4).relu().to_sparse_bsr((1, 2)),
}
USES = {
    "sparse_mm": lambda a: torch.sparse.mm(a, X),
    "matmul": lambda a: a @ X,
    "vector": lambda a: a @ X[:, 0],
    "from_the_right": lambda a: X.T @ a.t(),
    "addmm": lambda a: torch.addmm(X[0], a, X, beta=2, alpha=3),
    "to_dense": lambda a: (-a * 2).to_dense(),
    "sum": lambda a: a.sum(),
    "values": lambda a: (a.coalesce() if a.is_sparse else a).values(),
    "itself": lambda a: a,
    "transposed": lambda a: a.t(),
    "converted": lambda a: a.to_sparse_csr(),
}


def alike(got, want):
    assert got.layout == want.layout
    check(got.to_dense(), want.to_dense())


def eager_grad(fn, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x), x)[0]


def answers(fn, *args):
    """Return a list with the result of the call, which is empty if PyTorch does not support it."""
    try:
        return [fn(*args)]
    except RuntimeError:
        return []


def loss_of(use):
    return lambda a: USES[use](a).to_dense().sin().sum()


@eagerly
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_autograd(kind):
    a, count = KINDS[kind](), 0
    for loss in map(loss_of, USES):
        for want in answers(eager_grad, loss, a):
            count += 1
            alike(grad(loss)(a), want)
            alike(plait.compile(grad(loss), "aten")(a), want)
            alike(eager_grad(plait.compile(loss, "aten"), a), want)
            check((jacrev(loss)(a), jacfwd(loss)(a)), (want.to_dense(),) * 2)
            for tangent in KINDS[kind](), torch.randn(3, 4):
                slope = (want.to_dense() * tangent.to_dense()).sum()
                check(jvp(loss, (a,), (tangent,)), (loss(a), slope))
    assert count


@eagerly
@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_function_sees_each_new_argument(kind):
    for use in USES.values():
        compiled = plait.compile(use, "aten")
        for a in [KINDS[kind]() for _ in range(3)]:
            for want in answers(use, a):
                alike(compiled(a), want)


@traced
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_one_trace_serves_many_patterns(layout):
    runs = []

    def loss(x, a):
        runs.append(None)
        return (a @ x).sin().sum()

    gradients, xs = plait.compile(vmap(grad(loss), (0, None))), torch.randn(2, 4)
    for dense in *torch.randn(3, 3, 4).relu(), torch.zeros(3, 4):
        check(gradients(xs, dense.to_sparse(layout=layout)), (xs @ dense.T).cos() @ dense)
    assert len(runs) == 1


def test_padding_meets_no_infinity():
    a, x = torch.eye(2, 3).to_sparse(), torch.tensor([1.0, 2.0, torch.inf])
    check(plait.compile(torch.mv, "aten")(a, x), x[:2])


@eagerly
@pytest.mark.parametrize("write", [lambda a: a.mul_(2), lambda a: a.values().mul_(2)])
def test_a_write_reaches_the_argument(write):
    a, compiled = torch.eye(2).to_sparse(), plait.compile(write, "aten")
    for factor in 2, 4, 8:
        compiled(a)
        check(a.to_dense(), factor * torch.eye(2))


BUILDERS = {
    "coo": lambda v, **options: torch.sparse_coo_tensor(PLACES, v, (3, 4), **options),
    "coalesced": lambda v, **options: torch.sparse_coo_tensor(
        PLACES, v, (3, 4), **options
    ).coalesce(),
    "csr": lambda v, **options: torch.sparse_csr_tensor(STARTS, COLUMNS, v, (3, 4), **options),
}


def densely(name, values):
    rows, columns = (torch.tensor([0, 0, 2, 2]), COLUMNS) if name == "csr" else PLACES
    return torch.zeros(3, 4).index_put((rows, columns), values, accumulate=True)


@traced
@pytest.mark.parametrize("check_invariants", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_matrix_that_is_built_inside_is_traced(name, check_invariants):
    def loss(a):
        return (a @ X).sin().sum() + (X.T @ a.t()).cos().sum() * a.to_dense()[0, 3] + a.sum() ** 2

    def sparse(v):
        return loss(BUILDERS[name](v.exp(), check_invariants=check_invariants))

    vs = torch.randn(2, 4)
    want = loop(derivative(lambda v: loss(densely(name, v.exp())), 2), vs)
    check(plait.compile(vmap(hessian(sparse)), "aten")(vs), want)


def test_broken_invariants_raise_in_a_later_call():
    @plait.compile
    def build(columns):
        return torch.sparse_csr_tensor(STARTS, columns, X[:, 0], (3, 4), check_invariants=True) @ X

    build(COLUMNS), build(COLUMNS)
    with pytest.raises(RuntimeError, match="col_indices"):
        build(COLUMNS + 1)


@eagerly
@pytest.mark.parametrize("name", BUILDERS)
def test_a_sparse_result(name):
    def build(v):
        runs.append(None)
        return BUILDERS[name](v.exp())

    runs, (v, direction), weights = [], torch.randn(2, 4), torch.randn(3, 4)
    jacobian = derivative(lambda v: densely(name, v.exp()))(v)
    matrix, pullback = vjp(build, v)
    assert len(runs) == 2 and not matrix.requires_grad  # a trace, and one eager run
    alike(matrix, build(v))
    check(
        pullback(weights.to_sparse(layout=matrix.layout))[0],
        (weights[..., None] * jacobian).sum((0, 1)),
    )
    check((jacrev(build)(v), jacfwd(build)(v)), (jacobian, jacobian))
    alike(jvp(build, (v,), (direction,))[1], (jacobian @ direction).to_sparse(layout=matrix.layout))
    compiled = plait.compile(build, "aten")
    for x in v, direction, v:
        alike(compiled(x), build(x))
    total = eager_grad(lambda v: (compiled(v).to_dense() * weights).sum(), v)
    check(total, (weights[..., None] * jacobian).sum((0, 1)))


@eagerly
@pytest.mark.parametrize("in_dim", [0, 1])
def test_vmap_over_a_sparse_batch(in_dim):
    dense = torch.randn(3, 3, 4).relu()
    rows, loss = [x.to_sparse() for x in dense.unbind(in_dim)], loss_of("sparse_mm")
    alike(
        vmap(grad(loss), in_dim)(dense.to_sparse()),
        torch.stack([eager_grad(loss, a) for a in rows]),
    )
    alike(vmap(BUILDERS["coo"])(dense[0]), loop(BUILDERS["coo"], dense[0]))


@eagerly
def test_higher_derivatives_by_a_sparse_argument():
    a, loss = KINDS["coo"](), loss_of("sparse_mm")
    tangent = torch.randn(3, 4).sparse_mask(a)
    want = finite_difference(lambda a: eager_grad(loss, a.coalesce()).to_dense(), a, tangent)
    check(jvp(grad(loss), (a,), (tangent,))[1].to_dense(), want)
    check((hessian(loss)(a) * tangent.to_dense()).sum((2, 3)), want)


def test_sparse_seeds_of_a_dense_function():
    x, seed = torch.randn(3, 4), KINDS["csr"]()
    want = x.cos() * seed.to_dense()
    check(vjp(torch.sin, x)[1](seed)[0], want)
    check((jvp(torch.sin, (x,), (seed,))[1], plait.linearize(torch.sin, x)[1](seed)), (want, want))


@eagerly
@pytest.mark.parametrize("use", [torch.mm, torch.sparse.mm])
@pytest.mark.parametrize("kind", ["coo", "uncoalesced", "csr"])
def test_autograd_reaches_a_captured_leaf(kind, use):
    a, xs = KINDS[kind](), torch.randn(2, 4, 2)
    got = eager_grad(lambda a: vmap(lambda x: use(a, x))(xs).sin().sum(), a)
    alike(got, eager_grad(lambda a: loop(lambda x: use(a, x), xs).sin().sum(), a))


def test_a_matrix_that_the_function_keeps_is_real_afterwards():
    kept = []

    def loss(x):
        if not kept:
            kept.append(BUILDERS["coalesced"](torch.ones(4)))
        return (kept[0] @ x).sum()

    for _ in range(2):
        check(grad(loss)(X[:, 0]), torch.tensor([0.0, 2, 0, 2]))
    check(kept[0].values(), torch.tensor([2.0, 1, 1]))
    assert type(kept[0]) is torch.Tensor


@eagerly
def test_per_example_gradients_by_a_compressed_matrix_are_stacked_in_coo_form():
    a, xs = KINDS["csr"](), torch.randn(2, 4, 2)

    def loss(a, x):
        return torch.sparse.mm(a, x).sin().sum()

    want = loop(lambda x: eager_grad(lambda a: loss(a, x), a).to_sparse_coo(), xs)
    alike(vmap(grad(loss), (None, 0))(a, xs), want)


@eagerly
def test_a_module_with_a_sparse_parameter_is_made_functional():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return torch.sparse.mm(self.weight, x).sin().sum()

    layer = Layer()
    layer.weight = torch.nn.Parameter(KINDS["coo"]())
    fn, params = plait.make_functional(layer)
    alike(grad(fn)(params, X)[0], *torch.autograd.grad(layer(X), layer.weight))


@traced
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_matrix_with_many_entries(layout):
    dense, x = torch.randn(60, 50).relu().index_fill(0, torch.tensor([0, 7]), 0), torch.randn(50)
    gradient = plait.compile(grad(lambda x, a: (a @ x).sin().sum()), "aten")
    check(gradient(x, dense.to_sparse(layout=layout)), (dense @ x).cos() @ dense)


@eagerly
@pytest.mark.parametrize("transform", [hessian, lambda f: jacrev(jacrev(f))])
def test_an_eager_run_has_the_second_derivative_that_pytorchs_constructor_drops(transform):
    def sparse(v):
        a = BUILDERS["coo"](v.exp())
        return a.coalesce().values().sin().sum() + (a @ X).cos().sum()

    def dense(v):
        a = densely("coo", v.exp())
        return a.sin().sum() + (a @ X).cos().sum()

    v = torch.randn(4)
    check(transform(sparse)(v), derivative(dense, 2)(v))
