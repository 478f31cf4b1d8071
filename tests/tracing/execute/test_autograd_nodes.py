"""A compiled call is linked into autograd's graph as its eager code would be."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import plait


def same_as_eager(experiment):
    """Compare `experiment(wrap)` with and without compiling. Each function is compiled once."""
    compiled = {}

    def compile_once(f):
        return compiled.setdefault(f, plait.compile(f))

    for _ in range(3):  # the first call traces, and the first backward pass changes what is saved
        torch.manual_seed(0)
        expected = experiment(lambda f: f)
        torch.manual_seed(0)
        assert_close(experiment(compile_once), expected)


def leaves(count, *shape):
    return [torch.randn(shape or 3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def grads(tensors):
    return [x.grad for x in tensors]


@contextlib.contextmanager
def saving():
    """Yield a list of the tensors that autograd saves in the block."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved


def two_losses(a, b, shared):
    return (a * shared).sin().sum(), (b * shared).cos().sum()


def test_a_hook_on_an_input_that_the_loss_does_not_reach_is_not_called():
    def experiment(wrap):
        inputs, calls = leaves(3), []
        for i, x in enumerate(inputs):
            x.register_hook(lambda g, i=i: calls.append(i) or g.clamp(-0.1, 0.1))
        wrap(two_losses)(*inputs)[0].backward()
        return grads(inputs), sorted(calls)

    same_as_eager(experiment)


def nested(w, u):
    return w.sin(), (w * u).sin()


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize(("function", "is_late"), [(nested, True), (plait.vmap(nested), False)])
def test_no_hook_runs_for_an_input_of_a_later_result_alone(function, is_late, register):
    (w, u), calls = leaves(2), []
    if not is_late:
        getattr(u, register)(calls.append)
    first, _ = plait.compile(function)(w, u)
    if is_late:
        getattr(u, register)(calls.append)
    first.sum().backward()
    assert not calls and u.grad is None
    assert_close(w.grad, w.cos())


def test_each_loss_has_a_backward_pass_and_an_update_of_its_own():
    def experiment(wrap):
        a, b, shared = leaves(3)
        first, second = wrap(two_losses)(a, b.exp(), shared)
        first.backward()
        with torch.no_grad():
            a -= a.grad
        second.backward()
        return grads([a, b, shared])

    same_as_eager(experiment)


def test_losses_that_are_added_share_one_backward_pass():
    calls = []

    def count(graph, inputs):
        return lambda *args: calls.append(None) or graph(*args)

    inputs = leaves(3)
    sum(plait.aot.aot_function(two_losses, lambda graph, inputs: graph, count)(*inputs)).backward()
    assert len(calls) == 1
    assert_close(grads(inputs), torch.autograd.grad(sum(two_losses(*inputs)), inputs))


def loop_forces(energy):
    def forces(xs):
        rows = [x.clone().requires_grad_() for x in xs]
        energies = [energy(x) for x in rows]
        return (
            torch.stack(torch.autograd.grad(energies, rows, create_graph=True)),
            torch.stack(energies),
        )

    return forces


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("terms", [[0], [1], [0, 1]])
@pytest.mark.parametrize("wrap", [plait.compile, lambda f: f], ids=["compiled", "uncompiled"])
def test_parameters_get_none_or_zeros_as_in_a_loop(wrap, terms, activation):
    """Forces give the last bias None. They give zeros to the bias before a ReLU."""
    net, xs = nn.Sequential(nn.Linear(3, 4), activation(), nn.Linear(4, 1)), torch.randn(5, 3)

    def energy(x):
        return net(x).sum()

    def gradients(forces):
        results = forces(xs)
        loss = sum(results[i].square().sum() for i in terms)
        return torch.autograd.grad(loss, list(net.parameters()), allow_unused=True)

    forces = wrap(plait.vmap(plait.grad_and_value(energy)))
    for _ in range(2):
        assert_close(gradients(forces), gradients(loop_forces(energy)))


def test_a_function_that_returns_none_gives_none():
    class FirstOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * b

        @staticmethod
        def backward(ctx, g):
            return g, None

    def loss(a, b):
        return FirstOnly.apply(a, b).sum()

    def experiment(wrap):
        inputs = leaves(2)
        wrap(loss)(*inputs).backward()
        return grads(inputs)

    same_as_eager(experiment)


def test_a_nested_transform_gives_none_to_autograd_inside_the_function():
    def outer(a, b):
        first, _ = plait.vmap(lambda a, b: (a.sin(), b.sin()))(a, b)
        assert torch.autograd.grad(first.sum(), b, allow_unused=True, retain_graph=True) == (None,)
        return first.sum()

    a, b = torch.randn(2, 3)
    assert_close(plait.grad(outer, (0, 1))(a, b), (a.cos(), torch.zeros(3)))


def features(x):
    """Each result is on the path to the later ones, and so is a value that is not returned."""
    hidden, results = x.exp(), []
    for _ in range(3):
        results.append((hidden * x).tanh())
        hidden = hidden + results[-1]
    return results


@pytest.mark.parametrize("wrap_all", [lambda f: f, plait.compile], ids=["plain", "compiled"])
def test_gradients_by_returned_intermediates_inside_another_transform(wrap_all):
    def sensitivity(function):
        def apply(x):
            results = function(x.detach().requires_grad_())
            return torch.stack(torch.autograd.grad(results[-1].sum(), results))

        return apply

    xs = torch.randn(4, 3)
    mapped = wrap_all(plait.vmap(sensitivity(plait.compile(features))))
    assert_close(mapped(xs), torch.stack([sensitivity(features)(x) for x in xs]))


def test_a_large_value_between_two_results_is_not_materialized():
    def clipped(weight, xs):
        rows = plait.vmap(plait.grad(lambda w, x: (w @ x).sin().sum()), (None, 0))(weight, xs)
        norms = rows.flatten(1).norm(dim=1)
        return (rows / norms[:, None, None]).sum(0), norms

    (weight,), xs = leaves(1, 256, 256), torch.randn(128, 256, dtype=torch.float64)
    with saving() as saved:
        total, norms = plait.compile(clipped)(weight, xs)
    assert max(x.numel() for x in saved) == weight.numel()
    expected = clipped(weight, xs)
    assert_close(total, expected[0])
    rows = plait.vmap(plait.grad(lambda w, x: (w @ x).sin().sum()), (None, 0))(weight, xs)
    assert_close(torch.autograd.grad(total.sum(), norms)[0], -rows.sum((1, 2)) / norms**2)


def test_a_hook_beside_a_returned_intermediate_runs_eagerly():
    def model(x):
        hidden = x.sin()
        hidden.register_hook(lambda g: 2 * g)
        return hidden.square().sum(), hidden

    (x,) = leaves(1)
    with pytest.warns(UserWarning, match="needs real tensors"):
        total, hidden = plait.compile(model)(x)
    assert_close(torch.autograd.grad(total, hidden)[0], 4 * hidden)


def test_gradients_by_stored_tensors():
    net, stored = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), {}
    net[1].register_forward_hook(lambda module, inputs, output: stored.update(hidden=output))

    def model(x):
        stored["input"] = x = x.detach().requires_grad_()
        return net(x).sin().sum()

    def saliency(model, x):
        loss = model(x) + stored["hidden"].square().sum()
        return torch.autograd.grad(loss, [stored["input"], stored["hidden"], net[0].weight])

    compiled, x = plait.compile(model), torch.randn(4, 3)
    assert_close(saliency(compiled, x), saliency(model, x))
    for _ in range(3):
        assert_close(saliency(compiled, x), saliency(model, x))


def unfreezing(x):
    before = x.sin()
    x.requires_grad_()
    return (before * x.cos()).sum()


def returning_leaf(x):
    x = x.clone()
    return unfreezing(x), x


def test_an_argument_requires_grad_from_the_line_that_says_so():
    def experiment(wrap):
        x = torch.randn(3)
        wrap(unfreezing)(x).backward()
        return x.grad

    same_as_eager(experiment)


def test_a_returned_leaf_requires_grad_from_the_line_that_says_so():
    def experiment(wrap):
        total, x = wrap(returning_leaf)(torch.randn(3))
        total.backward()
        return x.grad

    same_as_eager(experiment)


def test_grad_mode_that_is_turned_on_inside_reaches_the_parameters():
    (weight,) = leaves(1)

    def model(x):
        with torch.enable_grad():
            return (weight * x).sin().sum(), (weight * x).sum().detach()

    def experiment(wrap):
        with torch.no_grad():
            tracked, plain = wrap(model)(torch.randn(3))
        return torch.autograd.grad(tracked, weight), plain.requires_grad

    same_as_eager(experiment)


def overwrite(x, how):
    if how == "numpy":
        x.detach().numpy()[:] = 1
    elif how == "data":
        x.data.fill_(1)
    else:
        x.detach().fill_(1)


def shifted(w, x):
    return (w + x).sin().sum() + (w * x.clone()).sum()


@pytest.mark.parametrize("how", ["in place", "data", "numpy"])
@pytest.mark.parametrize("changed", [0, 1])
def test_an_input_that_eager_code_does_not_save_may_change(changed, how):
    def experiment(wrap):
        (w,), x = leaves(1), torch.from_numpy(np.arange(3.0))
        loss = wrap(shifted)(w, x)
        overwrite((w, x)[changed], how)
        (slope,) = torch.autograd.grad(loss, w, create_graph=True)
        return slope, torch.autograd.grad(slope.sum() + loss, w)

    same_as_eager(experiment)


def scanned(w, x):
    return plait.scan(lambda carry, row: ((carry + row).sin(), carry), w, x)[0]


def branched(w, x):
    return plait.cond(x.sum() < 100, lambda x: (w + x).sin(), lambda x: w + x, (x,))


@pytest.mark.parametrize("model", [scanned, branched])
def test_an_operand_of_control_flow_may_change(model):
    (w,), x = leaves(1), torch.randn(4, 3, dtype=torch.float64)
    expected = torch.autograd.grad(model(w, x).sum(), w)
    loss = plait.compile(model)(w, x).sum()
    overwrite(x, "numpy")
    assert_close(torch.autograd.grad(loss, w), expected)


def test_an_input_that_eager_code_saves_may_not_change():
    (w,), x = leaves(1), torch.ones(3, dtype=torch.float64)
    loss = plait.compile(lambda w, x: (w * x).sin().sum())(w, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def lookup(table, head, rows):
    return (table[rows] @ head).sin().sum()


def distil(teacher, head, rows):
    with torch.no_grad():
        target = (teacher.T @ teacher[:, 0]).tanh()
    return (target * head).sin().sum()


@pytest.mark.parametrize("model", [lookup, distil])
def test_a_large_unsaved_input_may_change_and_is_not_copied(model):
    def experiment(wrap):
        (table,), (head,), rows = leaves(1, 20_000, 8), leaves(1, 8), torch.tensor([3, 5, 3])
        table.data /= 100
        with saving() as saved:
            loss = wrap(model)(table, head, rows)
        assert all(x.numel() < 100 or x.data_ptr() == table.data_ptr() for x in saved)
        overwrite(table, "data")
        loss.backward()
        return grads([table, head])

    same_as_eager(experiment)
