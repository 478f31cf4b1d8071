"""What compiled code saves for backward, Inductor, user-supplied compilers, and `explain`."""

import pytest
import torch
from oracles import check, derivative, loop, weight_grads
from torch import nn

import plait
from plait import aot

aten = torch.ops.aten


def saved_sizes(fn, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        return fn(*args), sorted(sizes)


def test_a_pointwise_chain_saves_only_its_input():
    def chain(x):
        return x.cos().tanh().mul(3).sigmoid().sin()

    fused, x = plait.memory_efficient_fusion(chain), torch.randn(8, 9, requires_grad=True)
    for _ in range(3):
        y, sizes = saved_sizes(fused, x)
        assert sizes == [72]
        check(torch.autograd.grad(y.sum(), x), torch.autograd.grad(chain(x).sum(), x))


@pytest.mark.parametrize("backend", ["aten", "native"])
def test_wide_products_are_saved_once_there_has_been_a_backward_pass(backend):
    net = nn.Sequential(nn.Linear(40, 50), nn.GELU(), nn.Tanh(), nn.Linear(50, 3), nn.Tanh())
    compiled, x = plait.compile(net, backend), torch.randn(7, 40)
    inputs = [x.numel(), *(p.numel() for p in net.parameters())]
    for intermediates in [], [7 * 50, 7 * 3], [7 * 50, 7 * 3]:
        y, sizes = saved_sizes(compiled, x)
        # The last tanh saves its result, as in eager code.
        assert sizes == sorted([*inputs, y.numel(), *intermediates])
        check(weight_grads(y.square().sum(), net), weight_grads(net(x).square().sum(), net))


def test_a_loss_saves_its_gradients_where_they_are_smaller():
    net, x = nn.Sequential(nn.Linear(20, 20), nn.Tanh()), torch.randn(100, 20)
    loss = plait.compile(lambda x: net(x).square().mean())
    for gradients in [], [20, 400]:
        y, sizes = saved_sizes(loss, x)
        assert sizes == sorted([20, 400, 2000, *gradients])
        check(weight_grads(y.sin(), net), weight_grads(net(x).square().mean().sin(), net))


def test_saved_values_serve_neither_a_second_derivative_nor_other_outputs():
    w = torch.randn(30, 30) / 5

    def fn(x):
        return (x @ w).tanh().sum(), (x @ w).exp().sum()

    compiled, x = plait.compile(fn, "aten"), torch.randn(30, requires_grad=True)
    for output in 0, 0, 1, 1, 0:
        check(*(torch.autograd.grad(f(x)[output], x) for f in (compiled, fn)))
    check(*(derivative(lambda x, f=f: f(x)[0], 2)(x) for f in (compiled, fn)))


def test_inductor_runs_what_it_can_and_aten_the_rest(recwarn):
    def energy(x):
        return plait.cond(x[0] > 0, torch.sin, torch.cos, (x * 2,)).prod()

    def plain(x):
        return (torch.sin if x[0] > 0 else torch.cos)(x * 2).prod()

    xs = torch.randn(2, 6).T
    check(
        plait.compile(plait.vmap(plait.grad(energy)), "inductor")(xs), loop(derivative(plain), xs)
    )
    assert not [w for w in recwarn if "Inductor could not" in str(w.message)]


def recorder(graphs):
    def compiler(graph, example_inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
        return aot.make_boxed_func(graph)

    return compiler


@pytest.mark.parametrize(
    ("partition", "sines_in_backward"),
    [(aot.default_partition, 0), (aot.min_cut_rematerialization_partition, 1)],
)
def test_aot_function_hands_over_both_graphs(partition, sines_in_backward):
    def fn(x, y):
        return (x.sin() * y).exp()

    forward, backward = [], []
    compiled = aot.aot_function(fn, recorder(forward), recorder(backward), partition)
    for _ in range(2):
        x, y = torch.randn(3, requires_grad=True), torch.randn(3)
        got = compiled(x, y)
        check(got, fn(x, y))
        check(torch.autograd.grad(got.sum(), x), torch.autograd.grad(fn(x, y).sum(), x))
    assert (len(forward), len(backward)) == (1, 1)
    assert aten.sin.default in forward[0] and aten.cos.default in backward[0]
    assert backward[0].count(aten.sin.default) == sines_in_backward


def test_aot_module_composes_with_transforms_and_decompositions():
    net, graphs, xs = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), [], torch.randn(4, 2)
    table = {aten.sigmoid.default: lambda x: 1 / (1 + (-x).exp())}
    compiled = aot.aot_module(net, recorder(graphs), decompositions=table)
    check(weight_grads(compiled(xs).sum(), compiled), weight_grads(net(xs).sum(), net))
    check(plait.vmap(plait.hessian(compiled))(xs), loop(derivative(net, 2), xs))
    check(derivative(compiled, 2)(xs[0]), derivative(net, 2)(xs[0]))
    assert aten.exp.default in graphs[0] and not any(aten.sigmoid.default in g for g in graphs)


def test_aot_function_checks_the_values_that_python_read():
    compiled = aot.aot_function(lambda x: x * 2 if x.sum() > 0 else x * x, aot.nop)
    for x in torch.tensor([[1.0], [3.0], [-3.0], [3.0]], requires_grad=True):
        check(compiled(x), x * 2 if x > 0 else x * x)


def test_explain_names_kernels_fallbacks_and_lines():
    def fn(x):
        smooth = (x.tanh() * x.flip(0)).exp()
        return torch.histc(smooth, 3).sum() * smooth

    with pytest.warns(UserWarning, match="no batching rule"):
        text = plait.explain(plait.vmap(fn), torch.randn(2048, 4))
    assert "tanh(" in text and "Native kernel" in text and "2048 along the lanes" in text
    assert "histc.default has no batching rule" in text
    assert text.rstrip().count("return torch.histc(smooth, 3)") >= 1


NESTING = {
    "scan": lambda body, x: plait.scan(lambda c, _: (body(c), None), x, torch.ones(3))[0],
    "cond": lambda body, x: plait.cond(x.sum() > 0, body, torch.neg, (x,)),
    "while_loop": lambda body, x: plait.while_loop(
        lambda i, c: i < 3, lambda i, c: (i + 1, body(c)), (torch.tensor(0), x)
    ),
    "chunks": lambda body, x: plait.vmap(body, chunk_size=2048)(x),
}


@pytest.mark.parametrize("nest", NESTING.values(), ids=NESTING)
def test_explain_looks_inside_loops_and_branches(nest):
    def body(x):
        return torch.special.i0((x.tanh() * x).exp().sin())

    text = plait.explain(lambda x: nest(body, x), torch.randn(4096, 4))
    inside = text.partition("runs this graph inside it")[2]
    assert "Native kernel" in inside and "i0" in inside and "has no native form" in inside


def test_explain_says_why_calls_were_traced_and_writes_nothing():
    beta, count = 0.5, torch.zeros(())
    compiled = plait.compile(lambda x: x * beta, "aten")
    compiled(torch.ones(2))
    compiled(torch.ones(3))
    beta = 0.25
    compiled(torch.ones(3))
    text = plait.explain(compiled, torch.ones(3))
    assert "first call" in text and "shape of `x`" in text
    assert "'beta' went from 0.5 to 0.25" in text
    plait.explain(lambda x: x * count.add_(1), torch.ones(3))
    assert count == 0


def test_explain_shows_the_backward_pass_if_there_can_be_one():
    net, xs = nn.Sequential(nn.Linear(20, 30), nn.Tanh()), torch.randn(256, 20)
    forward, _, backward = plait.explain(net, xs).partition("\nThe backward pass:\n")
    assert "61,440 bytes: float64[256, 30]" in forward
    assert "Native kernel" in backward and "float64[30, 20] = Contract" in backward
    with torch.no_grad():
        assert "\nThe backward pass:\n" not in plait.explain(net, xs)


def inverted(x, index):
    return torch.linalg.inv(x.diag())


def factored(x, index):
    return torch.linalg.cholesky(x.diag())


def picked(x, index):
    return x.exp()[index]


def selected(x, index):
    return x.exp().index_select(0, -index)


@pytest.mark.parametrize("backend", [None, "aten", "native"])
@pytest.mark.parametrize("fn", [inverted, factored, picked, selected])
def test_a_failed_check_names_its_line(fn, backend):
    mapped, xs, indices = plait.vmap(fn), torch.ones(64, 3), torch.zeros(64, 1, dtype=torch.int64)
    mapped = plait.compile(mapped, backend) if backend else mapped
    mapped(xs, indices)
    xs[7], indices[7] = 0, 9
    with pytest.raises((torch.linalg.LinAlgError, IndexError)) as caught:
        mapped(xs, indices)
    assert str(caught.value).count("test_backends.py") == 1
    assert f"test_backends.py:{fn.__code__.co_firstlineno + 1}: return" in str(caught.value)
