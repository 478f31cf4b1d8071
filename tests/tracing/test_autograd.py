"""PyTorch's autograd inside a transform: its calls, its hooks and its checkpoints."""

import functions as fs
import numpy as np
import pytest
import torch
from nestings import check_derivatives, check_outer_autograd
from oracles import check, derivative, loop
from torch import nn
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import plait
from plait import grad, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*right, but slow", "ignore:.*backward hook")


def field(x):
    return (x * x.roll(1)).sin() + x.exp()


def energy(x):
    return field(x).square().sum()


def variable(x):
    return x if x.requires_grad else x.clone().requires_grad_()


def force(x):
    x = variable(x)
    return torch.autograd.grad(energy(x), x, create_graph=True)[0]


def by_backward(x):
    leaf = x.detach().requires_grad_()
    energy(leaf).backward()
    (2 * leaf).backward(torch.ones(3))
    return leaf.grad * x


def batched_cotangents(x):
    x = variable(x)
    rows = torch.autograd.grad(field(x), x, torch.eye(3), create_graph=True, is_grads_batched=True)
    return rows[0].sin().sum(0)


CALLS = {
    "grad": force,
    "backward": by_backward,
    "is_grads_batched": batched_cotangents,
    "jacobian": lambda x: functional.jacobian(field, x, create_graph=True).sum(0),
    "vectorized": lambda x: functional.jacobian(field, x, create_graph=True, vectorize=True)[0],
    "hessian": lambda x: functional.hessian(energy, x, create_graph=True, vectorize=True)[0],
    "vjp": lambda x: functional.vjp(field, x, x.cos(), create_graph=True)[1],
    "jvp": lambda x: functional.jvp(field, x, x.cos(), create_graph=True)[1],
    "hvp": lambda x: functional.hvp(energy, x, x.cos(), create_graph=True)[1],
    "function": lambda x: functional.hessian(lambda x: fs.Recursive.apply(x, 0).sum(), x, True)[0],
    "checkpoint": lambda x: checkpoint(field, x, use_reentrant=False),
}


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("name", CALLS)
def test_calls(name, backend):
    for order in 0, 1:
        check_derivatives(CALLS[name], order, backend)
    check_outer_autograd(CALLS[name], 1, backend)


def test_forward_mode_inside():
    def slopes(x):
        return functional.jacobian(field, x, vectorize=True, strategy="forward-mode")

    def dual(x):
        with torch.autograd.forward_ad.dual_level():
            y = field(torch.autograd.forward_ad.make_dual(x, x.cos()))
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    batch = torch.randn(2, 3)
    check(vmap(slopes)(batch), loop(derivative(field), batch))
    check(vmap(dual)(batch), loop(lambda x: derivative(field)(x) @ x.cos(), batch))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_reaches_the_weights_it_closes_over(reentrant):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())

    def fn(x):
        return checkpoint_sequential(net, 2, x, use_reentrant=reentrant)

    check_derivatives(fn, 2, reference=net)
    batch = torch.randn(2, 3, requires_grad=True)
    got, want = (torch.autograd.grad(y.sum(), net[0].weight) for y in (vmap(fn)(batch), net(batch)))
    check(got, want)


def test_requires_grad_of_lists_and_of_results():
    def flags(xs):
        with torch.no_grad():
            frozen = fs.Identity.apply(xs[0].sin())
        items = [*xs, torch.cat(xs), fs.Identity.apply(xs[1]), fs.Identity.apply(xs[0]), frozen]
        return [x.requires_grad for x in items]

    xs = [torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)]
    assert vmap(flags)(xs) == [True, False, True, False, True, False]


@pytest.mark.parametrize("place", [vmap, lambda f: plait.compile(vmap(f), "aten")])
@pytest.mark.parametrize("is_shared", [False, True])
def test_backward_accumulates_over_examples(place, is_shared):
    def step(x):
        loss = net(torch.ones(3) if is_shared else x).square().sum()
        loss.backward()
        return loss.detach() + x

    net, batch = nn.Linear(3, 2), torch.randn(3, 3)
    mapped = place(step)
    for _ in range(3):
        net.zero_grad()
        want, want_grad = loop(step, batch), net.weight.grad
        net.zero_grad()
        check((mapped(batch), net.weight.grad), (want, want_grad))


def test_training_step_inside_compile():
    def step(net, optimizer, x):
        optimizer.zero_grad()
        net(x).square().sum().backward()
        optimizer.step()

    nets = [nn.Linear(3, 2), nn.Linear(3, 2)]
    nets[1].load_state_dict(nets[0].state_dict())
    batch = torch.randn(4, 3)
    for net, call in zip(nets, [step, plait.compile(step, "aten")]):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for x in batch:
            call(net, optimizer, x)
    check(nets[1].weight, nets[0].weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", [vmap, lambda f: plait.compile(vmap(f), "aten")])
def test_cotangents_of_a_graph_from_outside(place):
    def fn(x):
        return fs.Recursive.apply(field(x), 0)

    def row(cotangent):
        return torch.autograd.grad(y, x, cotangent, create_graph=True)[0]

    rows = place(row)
    for _ in range(2):
        x = torch.randn(3, requires_grad=True)
        y = fn(x)
        got, want = rows(torch.eye(3)), derivative(fn)(x)
        check(got, want)
        check(
            torch.autograd.grad(got.square().sum(), x), torch.autograd.grad(want.square().sum(), x)
        )


@pytest.mark.parametrize("fn", [fs.NumpyBackward.apply, CALLS["checkpoint"]])
def test_cotangents_of_a_graph_that_needs_real_tensors(fn):
    x = torch.randn(3, requires_grad=True)
    y = fn(x)
    got = vmap(lambda v: torch.autograd.grad(y, x, v, create_graph=True)[0])(torch.eye(3))
    want = derivative(fn)(x)
    check(got, want)
    check(*[torch.autograd.grad((rows * x).square().sum(), x) for rows in (got, want)])


def test_gradient_between_batched_tensors_points_to_jacdiag():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"(?s)test_autograd.py.*jacdiag"):
        vmap(lambda y, x: torch.autograd.grad(y, x))(x.square(), x)


def hook_after_use(x):
    y = x.sin()
    z = y * x
    if y.requires_grad:
        y.register_hook(lambda g: g.tanh() * x)
    return z + y.square()


def hook_on_node(x):
    y = x.sin()
    if y.requires_grad:
        y.grad_fn.register_hook(lambda into, out_of: (3 * into[0],))
    return y.exp()


def hook_that_reads_values(x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda g: 2 * g if g.sum() > 0 else g)
    return y.exp()


def hooked_module(register, hook):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    getattr(net[1], register)(hook)
    return net


HOOKS = {
    "tensor": lambda: hook_after_use,
    "node": lambda: hook_on_node,
    "reads_values": lambda: hook_that_reads_values,
    "module": lambda: hooked_module(
        "register_full_backward_hook", lambda _, into, out_of: (into[0].relu() + out_of[0],)
    ),
    "module_pre": lambda: hooked_module(
        "register_full_backward_pre_hook", lambda _, out_of: (out_of[0].sin(),)
    ),
    "module_legacy": lambda: hooked_module(
        "register_backward_hook", lambda _, into, out_of: (2 * into[0],)
    ),
}


@pytest.mark.parametrize("backend", [None, "aten"])
@pytest.mark.parametrize("name", HOOKS)
def test_hooks_edit_gradients(name, backend):
    fn = HOOKS[name]()
    for order in 1, 2:
        check_derivatives(fn, order, backend, modes=[jacrev])
        # Autograd outside makes two passes of a second derivative, and a hook sees each alone.
        if order == 1 or name in ("node", "module_legacy"):
            check_outer_autograd(fn, order, backend)


@pytest.mark.parametrize("name", HOOKS)
def test_training_on_gradients_that_hooks_edited(name):
    fn, weight, batch = HOOKS[name](), torch.randn(3, requires_grad=True), torch.randn(2, 3)

    def score(x):
        return fn(x * weight).square().sum()

    slopes = vmap(grad(score))(batch), loop(derivative(score), batch)
    check(*[torch.autograd.grad(rows.square().sum(), weight) for rows in slopes])


def penalised_gradient(run, hook):
    def score(x):
        y = x.sin()
        y.register_hook(hook)
        return y.pow(3).sum()

    batch = torch.linspace(-2, 2, 6).view(2, 3).requires_grad_()
    total = run(score, batch).sum()
    (slopes,) = torch.autograd.grad(total, batch, create_graph=True)
    return torch.autograd.grad(total + slopes.square().sum(), batch)


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_outer_second_derivative_through_a_hook_is_right_or_refused(chunk_size):
    def mapped(f, batch):
        return vmap(f, chunk_size=chunk_size)(batch)

    check(*[penalised_gradient(run, lambda g: -0.3 * g) for run in (mapped, loop)])
    for hook in torch.tanh, torch.relu, lambda g: g.clamp(-1, 1), lambda g: g + 1:
        with pytest.raises(NotImplementedError, match="non-linear backward hook"):
            penalised_gradient(mapped, hook)


@pytest.mark.parametrize("transform", [jacrev, plait.jacfwd, plait.hessian, plait.laplacian])
def test_chunks_of_an_eager_run_reach_captured_weights(transform):
    weight, x = torch.randn(2, 3, requires_grad=True)[0], torch.randn(3, requires_grad=True)

    def fn(x):
        x.data_ptr()
        return (x * weight).sin() * x.sum()

    want = derivative(fn)(x) if transform in (jacrev, plait.jacfwd) else derivative(fn, 2)(x)
    if transform is plait.laplacian:
        want = want.diagonal(0, 1, 2).sum(1)
    got = transform(fn, chunk_size=2)(x)
    check(
        *[
            torch.autograd.grad(y.square().sum(), (weight, x), retain_graph=True)
            for y in (got, want)
        ]
    )


def test_resizing_an_input_runs_as_eager_code():
    x = torch.zeros(0)
    plait.functionalize(lambda x: x.resize_(3).fill_(2))(x)
    check(x, torch.full((3,), 2.0))


def test_lazy_module_takes_its_shape_in_a_transform():
    layer = nn.LazyLinear(2)
    check(jacrev(layer)(torch.randn(3)), layer.weight)


def test_vmap_rule_reduces_the_rows_of_a_batched_backward_pass():
    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, row):
            return row[None]

        @staticmethod
        def vmap(info, in_dims, rows):
            return rows, None

    x, grams = torch.randn(3, requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda g: grams.append((rows := Rows.apply(g)) @ rows.T))
    z = y.cumsum(0)
    vmap(lambda v: torch.autograd.grad(z, x, v, retain_graph=True))(torch.eye(3))
    check(grams, [torch.ones(3, 3).tril() @ torch.ones(3, 3).triu()])


def weighted_edges(x):
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    matrix = torch.sparse_coo_tensor(edges, x, (3, 3), check_invariants=True)
    return torch.sparse.mm(matrix, x[:, None].sin())


def write_to_an_array(x):
    array = np.zeros(3)
    torch.from_numpy(array).add_(x.detach())
    return x * torch.tensor(array)


def new_data(x):
    scale = torch.zeros(1)
    scale.data = 2 * x.detach()
    return x * scale


@pytest.mark.parametrize("fn", [weighted_edges, write_to_an_array, new_data])
def test_what_no_tracer_can_stand_for_runs_as_eager_code(fn):
    batch = torch.randn(2, 3)
    check(vmap(fn)(batch), loop(fn, batch))
    for mode in jacrev, plait.jacfwd:
        check(vmap(mode(fn))(batch), loop(derivative(fn), batch))


def write_through_a_row(x):
    table = x.outer(x)
    table[x.argmax()][0] = 5
    return table


def row_sees_a_later_write(x):
    table = x.outer(x)
    row = table[x.argmax()]
    table += x
    return row


@pytest.mark.parametrize("fn", [write_through_a_row, row_sees_a_later_write])
def test_row_at_a_scalar_tensor_index_is_a_view(fn):
    batch = torch.randn(4, 3)
    check(vmap(fn)(batch), loop(fn, batch))
    check(vmap(jacrev(fn))(batch), loop(derivative(fn), batch))


def test_adding_at_a_scalar_tensor_index_is_traced_once():
    calls = []

    def fn(x):
        calls.append(None)
        table, i = x.outer(x), x.argmax()
        table[i] += x
        table[1:, i] *= 2
        table[x.argmin()] = table[i]
        return table

    batch = torch.randn(4, 3)
    got = vmap(fn)(batch)
    assert len(calls) == 1
    check(got, loop(fn, batch))


def test_export_records_a_transform():
    class Slopes(nn.Module):
        def forward(self, batch):
            return vmap(jacrev(field))(batch)

    exported, batch = torch.export.export(Slopes(), (torch.randn(2, 3),)), torch.randn(2, 3)
    check(exported.module()(batch), loop(derivative(field), batch))


def test_eager_run_draws_what_eager_code_draws():
    def fn(x):
        y = x * torch.randn(3)
        y.data_ptr()
        return y.sin()

    x, results = torch.randn(3), []
    for transform in jacrev, derivative:
        torch.manual_seed(0)
        results.append(transform(fn)(x))
    check(*results)


def with_swapped_weight(net, x):
    old = net.weight.data
    net.weight.data = 2 * old
    y = net(x)
    net.weight.data = old
    return y


def with_frozen_weight(net, x):
    net.weight.requires_grad = False
    y = net(x)
    net.weight.requires_grad_()
    return y + net.weight.sum()


@pytest.mark.parametrize("fn", [with_swapped_weight, with_frozen_weight])
def test_parameter_that_is_changed_and_put_back(fn):
    net, batch = nn.Linear(3, 2), torch.randn(4, 3)
    weight = net.weight.detach().clone()
    results = vmap(fn, (None, 0))(net, batch), loop(lambda x: fn(net, x), batch)
    check(*results)
    check(*[torch.autograd.grad(y.sum(), net.weight) for y in results])
    check(net.weight.detach(), weight)


def test_hooks_count_no_path_twice():
    weight = torch.randn(3, requires_grad=True)
    weight.register_hook(lambda g: 2 * g)

    def total(run):
        doubled, batch = 2 * weight, weight * torch.arange(6.0).view(2, 3)
        result = run(lambda x: hook_after_use(x * doubled + weight), batch)
        return torch.autograd.grad(result.sum(), weight)

    check(total(lambda f, batch: vmap(f)(batch)), total(loop))


@pytest.mark.parametrize("place", [lambda f: f, lambda f: plait.compile(f, "aten")])
def test_hook_can_keep_the_gradient_it_sees(place):
    net, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
    net[1].register_full_backward_hook(lambda _, into, out_of: seen.append(into[0]))
    slope = place(grad(lambda x: net(x).sum()))
    for x in torch.randn(3, 3):
        seen.clear()
        slope(x)
        derivative(net)(x)
        got, want = seen
        check(got, want)
