"""`unpack_dual` and `make_dual` inside transforms, against PyTorch's forward mode in eager code."""

import pytest
import torch
from oracles import check, derivative, loop
from torch.autograd.forward_ad import dual_level, make_dual, unpack_dual

import plait
from plait import grad, hessian, jacfwd, jvp, linearize, vmap


def eager_jvp(fn, x, direction):
    with dual_level():
        return tuple(unpack_dual(fn(make_dual(x, direction))))


def triple_slope(x):
    """A sine whose tangent is three times the true one."""
    primal, tangent = unpack_dual(x)
    return primal.sin() if tangent is None else make_dual(primal.sin(), 3 * primal.cos() * tangent)


def between_layers(x):
    return triple_slope(x.exp() * x.sum()).square() + x


def which_have_tangents(x):
    tensors = x, x * 2, x.detach(), torch.ones(3), x > 0, unpack_dual(x).primal, x.new_zeros(3)
    return x * sum(2**i for i, y in enumerate(tensors) if unpack_dual(y).tangent is not None)


def branches_afterwards(x):
    y = triple_slope(x)
    return y * 2 if y.abs().sum() > 0 else y


FUNCTIONS = [between_layers, which_have_tangents, branches_afterwards]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_each_forward_transform_follows_the_given_tangent(fn):
    x, direction = torch.randn(2, 3)
    want = eager_jvp(fn, x, direction)
    check(jvp(fn, (x,), (direction,)), want)
    value, linear = linearize(fn, x)
    check((value, linear(direction)), want)
    jacobian, value = jacfwd(lambda x: (fn(x), fn(x)), has_aux=True)(x)
    check((value, jacobian @ direction), want)


def test_nested_with_vmap_and_compile():
    xs, directions = torch.randn(2, 4, 3)
    want = loop(lambda x, t: eager_jvp(between_layers, x, t)[1], xs, directions)
    compiled = plait.compile(between_layers, "aten")
    compiled(xs[0])  # a trace that saw no tangent
    outside = plait.compile(vmap(lambda x, t: jvp(compiled, (x,), (t,))[1]), "aten")
    for _ in range(2):
        check(outside(xs, directions), want)
        check(jvp(vmap(between_layers), (xs,), (directions,))[1], want)
        check(jvp(compiled, (xs[0],), (directions[0],))[1], want[0])


def test_the_tangent_is_a_value_that_reverse_mode_differentiates():
    x, direction = torch.randn(2, 3)

    def slope(x):
        return jvp(lambda x: (x, unpack_dual(x.sin()).tangent), (x,), (direction,), has_aux=True)[2]

    check(slope(x), x.cos() * direction)
    check(grad(lambda x: slope(x).sum())(x), -x.sin() * direction)


def test_python_reads_the_tangent_under_jvp():
    def fn(x):
        y = between_layers(x)
        return y * unpack_dual(y).tangent.sum().item()

    x, direction = torch.randn(2, 3)
    check(jvp(fn, (x,), (direction,)), eager_jvp(fn, x, direction))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_a_function_that_runs_eagerly_may_print():
    def fn(x):
        return x.sin() if x.data_ptr() and str(x) else x

    check(jacfwd(fn)(torch.zeros(2)), torch.eye(2))


def test_forward_over_reverse_mode():
    def energy(x):
        return triple_slope(x).pow(3).sum()

    def gradient(x):
        return torch.autograd.grad(energy(x), x, create_graph=True)[0]

    x = torch.randn(3, requires_grad=True)
    check(hessian(energy)(x), loop(lambda t: eager_jvp(gradient, x, t)[1], torch.eye(3)).T)


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_dual_tensors_from_outside_keep_their_tangents():
    x, direction = torch.randn(2, 3)
    compiled = plait.compile(between_layers, "aten")
    compiled(x), compiled(x)
    check(eager_jvp(compiled, x, direction), eager_jvp(between_layers, x, direction))
    check(eager_jvp(vmap(triple_slope), x, direction), eager_jvp(triple_slope, x, direction))


def test_a_dual_level_inside_a_transform_is_pytorchs():
    def slope(x):
        return eager_jvp(between_layers, x, torch.ones(3))[1]

    xs = torch.randn(2, 3)
    check(vmap(slope)(xs), loop(slope, xs))
    check(plait.jacrev(slope)(xs[0]), derivative(slope)(xs[0]))


def needs_memory(x):
    x.data_ptr()
    return triple_slope(x)


@pytest.mark.filterwarnings("ignore:This needs real tensors")
@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (jacfwd(triple_slope), "ambiguous"),
        (lambda x: unpack_dual(x).primal.mul_(2), "cannot be changed in place"),
        (lambda x: unpack_dual(x).tangent.mul_(2), "cannot be changed in place"),
        (vmap(lambda x: x * unpack_dual(x).tangent.item()), "has no value here"),
        (lambda x: make_dual(x, x), "already has a forward gradient"),
        (lambda x: make_dual(x.detach(), x[0]), "different size"),
        (grad(lambda x: unpack_dual(x.sin()).tangent.sum()), "cannot differentiate"),
        (needs_memory, "runs eagerly"),
    ],
)
def test_what_has_no_answer_raises(fn, message):
    with pytest.raises(RuntimeError, match=f"(?s){message}.*test_duals.py"):
        jvp(fn, (torch.ones(3),), (torch.ones(3),))


@pytest.mark.parametrize("transform", [lambda f, x: jacfwd(f, has_aux=True)(x), linearize])
def test_a_result_cannot_depend_on_one_of_many_tangents(transform):
    with pytest.raises(NotImplementedError, match="many tangents"):
        transform(lambda x: (x, unpack_dual(x).tangent), torch.ones(3))
