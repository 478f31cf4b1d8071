"""A tensor's class, attributes and overrides act in every transform as they do in eager code."""

import copy
import inspect
import pickle

import pytest
import torch
from oracles import check
from tensor_types import (
    Masked,
    Quantized,
    Scaled,
    Turns,
    Wrapped,
    check_alike,
    index_loop,
    plain,
)
from torch import Tensor, nn
from torch.autograd.functional import hessian, jacobian

import plait
from plait.ir import warn_once

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:laplacian")
HELD = Scaled(torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64), 3.0)


@pytest.fixture
def falls_back():
    with pytest.warns(UserWarning, match=r"needs real tensors|so it loops"):
        yield


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent * plain(*ctx.saved_tensors)


class Gain(nn.Parameter):
    def doubled(self):
        return 2 * self


def assigned_class(x):
    y = x * 2
    y.__class__ = Turns
    return y.cos()


# A function to make the argument from plain data, and a function of that argument.
PROGRAMS = {
    "override": (lambda x: x.as_subclass(Turns), lambda x: (x * x).opposite().cos()),
    "number attribute": (lambda x: Scaled(x, 1.5), lambda x: x.sin().exp()),
    "tensor attribute": (lambda x: Scaled(x, torch.arange(3.0)), lambda x: x.flip(0).exp()),
    "captured": (lambda x: x, lambda x: (HELD * x).exp() + plain(HELD.exp())),
    "as_subclass": (lambda x: x, lambda x: x.as_subclass(Turns).cos()),
    "constructor": (
        lambda x: x,
        lambda x: Turns(x).opposite().cos() + Turns([1.0, 2.0, 3.5]).cos(),
    ),
    "_make_subclass": (lambda x: x, lambda x: x * Tensor._make_subclass(Turns, x).cos()),
    "__class__": (lambda x: x, assigned_class),
    "traced attribute": (lambda x: x, lambda x: Scaled(x, x.sum()).exp()),
    "parameter": (lambda x: x, lambda x: x.sin() * Gain(x, False).doubled()),
    "through a Function": (lambda x: Scaled(x, 0.5), lambda x: Square.apply(x).exp()),
    "copy": (lambda x: Scaled(x, 0.5), lambda x: x * copy.deepcopy(x.detach()).exp()),
    "tensor index": (lambda x: Scaled(x, 2.0), lambda x: x[x.argmax()].exp() * plain(x)),
    "write": (lambda x: x.as_subclass(Turns), lambda x: x.clone().mul_(x).cos()),
    "exact type": (lambda x: Scaled(x, 2.0), lambda x: x.sin() * (type(x) is Scaled)),
}
programs = pytest.mark.parametrize(("make", "fn"), PROGRAMS.values(), ids=PROGRAMS)


@programs
def test_vmap(make, fn):
    xs = make(torch.randn(2, 4, 3))
    check_alike(plait.vmap(fn)(xs[0]), index_loop(fn, xs[0]))
    check_alike(
        plait.vmap(plait.vmap(fn), 1, 1)(xs),
        index_loop(lambda x: index_loop(fn, x), xs, dim=1, out_dim=1),
    )


@programs
def test_derivatives(make, fn):
    def total(x):
        return fn(x).sum()

    x, v = torch.randn(2, 3)
    slopes = plain(jacobian(lambda x: plain(fn(make(x))), x))
    curvature = plain(hessian(lambda x: plain(total(make(x))), x))
    check(plain(plait.jacrev(fn)(make(x))), slopes)
    check(plain(plait.hessian(total)(make(x))), curvature)
    check(plain(plait.laplacian(total)(make(x))), curvature.trace())
    value, tangent = plait.jvp(fn, (make(x),), (v,))
    check_alike(value, fn(make(x)))
    check(plain(tangent), slopes @ v)
    value, pullback = plait.vjp(fn, make(x))
    check_alike(value, fn(make(x)))
    check(plain(*pullback(v)), v @ slopes)


@programs
def test_compile(make, fn):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(x).sum(), x)[0]

    compiled = plait.compile(fn, "aten")
    gradients = plait.compile(plait.vmap(plait.grad(lambda x: fn(x).sum())), "aten")
    for xs in map(make, torch.randn(3, 2, 3)):
        check_alike(compiled(xs[0]), fn(xs[0]))
        check(plain(gradients(xs)), plain(index_loop(gradient, xs)))
    x = torch.randn(3, requires_grad=True)
    check(*[torch.autograd.grad(plain(f(make(x))).sum(), x) for f in (compiled, fn)])


@programs
def test_control_flow(make, fn):
    def program(x):
        y = plait.cond(plain(x).sum() > 0, fn, lambda x: fn(x) + 1, (x,))
        carry, ys = plait.scan(lambda c, t: (c * t, fn(c)), x, torch.tensor([0.5, 0.8]))
        last, _ = plait.while_loop(lambda c, i: i < 2, lambda c, i: (c * 0.9, i + 1), (carry, 0))
        return y, ys, fn(last)

    xs = make(torch.randn(4, 3))
    check_alike(plait.vmap(program)(xs), index_loop(program, xs))


def test_a_gradient_has_the_class_that_autograd_gives():
    for x in Scaled(torch.randn(3), 2.0), Masked(torch.randn(3), torch.ones(3)):
        (want,) = torch.autograd.grad(x.requires_grad_().sin().sum(), x)
        check_alike(plait.grad(lambda x: x.sin().sum())(x), want)


def test_compile_tells_classes_and_attributes_apart():
    runs = []
    compiled, x = (
        plait.compile(lambda x: runs.append(0) or x.exp() + x.cos(), "aten"),
        torch.randn(3),
    )
    scales = [2.0, 3.0, torch.tensor(4.0), torch.tensor(5.0)]
    for given in 3 * [x, x.as_subclass(Turns), *(Scaled(x, scale) for scale in scales)]:
        check_alike(compiled(given), given.exp() + given.cos())
    assert len(runs) == 5


def test_compile_sees_a_new_attribute_of_a_captured_tensor():
    held = Scaled(torch.randn(3), 2.0)
    compiled = plait.compile(lambda x: x * held.exp(), "aten")
    for held.scale in 2.0, 2.0, 2.0, 3.0:
        check(compiled(torch.ones(3)), held.exp())


def test_an_override_runs_once_and_not_again_on_the_graph():
    class Doubling(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return 2 * plain(result) if "sin" in func.__name__ else result

    held, xs = torch.randn(3).as_subclass(Doubling), torch.randn(2, 3)
    check(plait.vmap(lambda x: x * held.sin())(xs), 2 * xs * plain(held).sin())
    check(plait.compile(torch.sin, "aten")(held), 2 * plain(held).sin())


def test_attributes_may_form_a_cycle():
    a, b = torch.randn(2, 3)
    a.partner, b.partner = b, a
    check(plait.compile(lambda x: x.partner * x.partner.partner, "aten")(a), a * b)


def test_copying_the_dict_of_a_plain_tracer_copies_no_values():
    def fn(x):
        y = x.sin()
        y.__dict__.update(x.__dict__)
        return y

    xs = torch.randn(2, 3)
    check(plait.vmap(fn)(xs), xs.sin())


def test_tracing_calls_no_python_operator_of_a_subclass():
    class Affine(Tensor):
        def __mul__(self, other):
            return super().__mul__(other) + 1

        def __getitem__(self, index):
            return super().__getitem__(index).add(1)

    def fn(x):
        return Affine(x)[x.argmax()] + nn.functional.dropout(Affine(x), 1e-30)

    xs = torch.randn(2, 3)
    check_alike(plait.vmap(fn, randomness="same")(xs), index_loop(fn, xs))


def test_a_tensor_that_escapes_keeps_its_class():
    def fn(x):
        made.extend([Scaled(torch.ones(3), 2.0), nn.Linear(3, 1).requires_grad_(False)])
        return x.sum()

    made = []
    plait.grad(fn)(torch.ones(3))
    check_alike(made[0], Scaled(torch.ones(3), 2.0))
    assert type(made[1].weight) is nn.Parameter


@pytest.mark.parametrize(
    "program",
    [
        lambda x: plait.cond(x.sum() > 0, Turns, torch.clone, (x,)).cos(),
        lambda x: plait.scan(lambda c, t: (Scaled(c.exp(), 0.1), t), x, torch.ones(2))[0].exp(),
        lambda x: plait.while_loop(lambda c: c[0] < 1, lambda c: (Turns(c + 1),), (x,))[0].cos(),
    ],
)
def test_a_class_that_depends_on_the_path_runs_as_python(program):
    xs = torch.tensor([[0.3, 0.6], [1.2, -2.1]])
    with pytest.warns(UserWarning, match=r"class|Python reads"):
        check(plait.vmap(program)(xs), index_loop(program, xs))


def test_a_class_with_slots(falls_back):
    class Slotted(Tensor):
        __slots__ = ("gain",)

    x = torch.randn(3).as_subclass(Slotted)
    x.gain = 3.0
    check(plain(plait.grad(lambda x: x.sum() * x.gain)(x)), torch.full((3,), 3.0))
    check(plain(plait.compile(lambda x: x * x.gain, "aten")(x)), 3 * plain(x))


# Wrappers


def test_a_wrapper_is_traced_through_its_inner_tensors():
    def fn(x):
        runs.append(0)
        return (x * held).cumsum(0), x.content.sum()

    runs, held = [], Wrapped(torch.randn(3))
    compiled = plait.compile(plait.vmap(fn, 1, -1), "aten")
    batches = [Wrapped(x) for x in torch.randn(4, 3, 4)]
    got = list(map(compiled, batches))
    assert len(runs) <= 2  # `tree_map` leaves a cycle, so tracers may seem to escape from the first
    check_alike(got, [index_loop(fn, xs, dim=1, out_dim=-1) for xs in batches])


def quantized_loss():
    weight = Quantized(torch.randint(-3, 4, (2, 3)), 0.25)
    return lambda x: torch.mv(weight, x).sin().sum()


def test_a_derivative_is_that_of_the_wrappers_operator_and_not_of_its_rounding():
    loss, xs = quantized_loss(), torch.randn(4, 3)
    want = index_loop(lambda x: jacobian(loss, x), xs)
    assert want.any()
    check(plait.vmap(plait.grad(loss))(xs), want)
    check(plait.compile(plait.vmap(plait.grad(loss)), "aten")(xs), want)
    xs.requires_grad_()
    check(torch.autograd.grad(plait.vmap(loss)(xs).sum(), xs)[0], want)


def test_a_wrapper_that_is_differentiated_runs_eagerly(falls_back):
    def loss(x):
        assert isinstance(x, Wrapped)
        return x.sin().sum()

    xs = torch.randn(2, 3)
    check(plain(plait.grad(loss)(Wrapped(xs[0]))), xs[0].cos())
    check(plain(plait.vmap(plait.grad(loss))(Wrapped(xs))), xs.cos())
    check(plain(plait.jvp(loss, (Wrapped(xs[0]),), (Wrapped(xs[1]),))[1]), xs[0].cos() @ xs[1])
    for transform in plait.vmap, plait.compile:
        leaf = Wrapped(xs).requires_grad_()
        transform(loss)(leaf).sum().backward()
        check(plain(leaf.grad), xs.cos())


class Wrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Wrapped(x.clone()))
    backward = staticmethod(lambda ctx, cotangent: plain(cotangent))


class Unwrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.content.clone())
    backward = staticmethod(lambda ctx, cotangent: Wrapped(cotangent))


def test_a_wrapper_between_two_functions_is_differentiated(falls_back):
    def fn(x):
        return Unwrap.apply(Wrap.apply(x).sin())

    xs = torch.randn(2, 3)
    check(plait.vmap(fn)(xs), xs.sin())
    check(plait.vmap(plait.jacrev(fn))(xs), xs.cos().diag_embed())


def test_a_dispatch_subclass_with_data_of_its_own(falls_back):
    class Swapped(Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            func = torch.ops.aten.cos.default if func is torch.ops.aten.sin.default else func
            with torch.utils._mode_utils.no_dispatch():
                return func(*args, **(kwargs or {}))

    x = torch.randn(3)
    held = Tensor._make_subclass(Swapped, x)
    for got in (
        plait.compile(torch.sin)(held),
        plait.vmap(lambda y: y * held.sin())(torch.ones(1))[0],
        plait.vmap(lambda y: Tensor._make_subclass(Swapped, y).sin())(x),
    ):
        check(got.tolist(), x.cos().tolist())


def test_a_compiled_trace_for_plain_tensors_does_not_serve_a_wrapper(falls_back):
    compiled = plait.compile(lambda x: x * (1 + isinstance(x, Wrapped)), "aten")
    for x, factor in 2 * [(torch.ones(2), 1.0), (Wrapped(torch.ones(2)), 2.0)]:
        check(plain(compiled(x.requires_grad_())), torch.full((2,), factor))


def test_a_subclass_that_escapes_from_vmap_says_so():
    kept = []
    plait.vmap(lambda x: kept.append(Turns(x)) or x)(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="escaped"):
        kept[0] + 1


class Shifting(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + 1 if func in (Tensor.detach, Tensor.reshape, Tensor.to) else result


def test_tensor_from_a_list_calls_no_overrides():
    def fn(x):
        return torch.tensor([x.as_subclass(Shifting)[0], 2.0])

    batch = torch.randn(3, 2)
    check_alike(plait.vmap(fn)(batch), index_loop(fn, batch))


class Squashed(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], plain(args[1]).tanh(), *args[2:])
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("stack", [plait.stack_module_state, plait.combine_state_for_ensemble])
def test_an_ensemble_warns_if_stacking_drops_overrides(stack):
    layer, x = nn.Linear(2, 2, bias=False), torch.randn(2)
    layer.weight = Squashed(torch.randn(2, 2))
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match=r"as_subclass\(Squashed\)"):
        stack([layer, layer])

    def call(weight):
        return plait.functional_call(layer, {"weight": weight.as_subclass(Squashed)}, x)

    check(plait.vmap(call)(plain(layer.weight)[None])[0], layer(x))


def test_patched_functions_keep_their_names_and_signatures():
    plait.vmap(torch.sin)(torch.ones(2))
    assert pickle.loads(pickle.dumps(Tensor.as_subclass)) is Tensor.as_subclass
    assert inspect.getfullargspec(nn.TransformerEncoder.forward).args[:2] == ["self", "src"]
