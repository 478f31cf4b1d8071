"""Containers, grad modes, writes, printing, and PyTorch's own tracers around a transform."""

import collections
import contextlib
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, derivative, loop
from torch import nn

import plait
from plait import functionalize, grad, hessian, jacfwd, jacrev, jvp, linearize, make_fx, vjp, vmap


def energy(x):
    return (x.sin() * x.roll(1)).sum()


# Each is the gradient of a scalar function of a vector.
GRADIENTS = {
    "grad": grad,
    "grad_and_value": lambda f: lambda x: plait.grad_and_value(f)(x)[0],
    "vjp": lambda f: lambda x: vjp(f, x)[1](torch.ones(()))[0],
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "jvp": lambda f: lambda x: vmap(lambda t: jvp(f, (x,), (t,))[1])(torch.eye(len(x))),
    "linearize": lambda f: lambda x: vmap(linearize(f, x)[1])(torch.eye(len(x))),
}
REVERSE = ["grad", "grad_and_value", "vjp", "jacrev"]
every_gradient = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)


# Containers


@dataclasses.dataclass(frozen=True)
class State:
    position: torch.Tensor
    extra: object = None


Pair = collections.namedtuple("Pair", "left right")
CONTAINERS = {
    "dataclass": (State, lambda s: s.position),
    "namedtuple": (lambda x: Pair(None, x), lambda p: p.right),
    "ordered_dict": (lambda x: collections.OrderedDict(a=[x], b=None), lambda d: d["a"][0]),
    "nested": (lambda x: {"s": (State(x), None)}, lambda d: d["s"][0].position),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_containers_go_in_and_come_out(wrap, unwrap):
    xs = torch.randn(4, 3)
    got = vmap(grad(lambda tree: energy(unwrap(tree))))(wrap(xs))
    assert type(got) is type(wrap(xs))
    check(unwrap(got), loop(derivative(energy), xs))
    tangent = jvp(lambda tree: wrap(unwrap(tree).square()), (wrap(xs),), (wrap(xs),))[1]
    check(unwrap(tangent), 2 * xs * xs)


def test_other_leaves_pass_through_vmap_and_aux():
    def fn(state):
        return energy(state.position), {"unit": state.extra, "count": 3, "x": state.position}

    xs = torch.randn(4, 3)
    for aux in vmap(fn)(State(xs, "m"))[1], grad(lambda x: fn(State(x, "m")), has_aux=True)(xs)[1]:
        check(aux.pop("x"), xs)
        assert aux == {"unit": "m", "count": 3}


# Grad modes


@every_gradient
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_a_mode_outside_keeps_the_derivative(gradient, mode):
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(3, requires_grad=True)
    want = derivative(lambda x: energy(net(x)))(x)
    with mode():
        got = gradient(lambda x: energy(net(x)))(x.clone())
    check(got, want)
    assert got.requires_grad == (mode is contextlib.nullcontext)


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mode_inside_makes_a_constant(name, mode):
    def fn(x):
        with mode():
            shift = x**2
        return (x**3 + shift).sum()

    x = torch.randn(3)
    goes_through = mode is torch.no_grad and name not in REVERSE
    check(GRADIENTS[name](fn)(x), 3 * x**2 + 2 * x * goes_through)


@every_gradient
def test_inference_tensors_may_be_closed_over(gradient):
    def loss(w, x):
        return energy(torch.stack([w, x]).prod(0) * scale * x)

    w, xs, scale = torch.randn(3), torch.randn(4, 3), torch.randn(3)
    want = loop(lambda x: derivative(lambda w: loss(w, x))(w), xs)
    with torch.inference_mode():
        w, xs, scale = w.clone(), xs.clone(), scale.clone()
        check(gradient(lambda w: loss(w, xs[0]))(w), want[0])
        check(vmap(lambda x: gradient(lambda w: loss(w, x))(w))(xs), want)


def test_vjp_fn_obeys_the_mode_of_its_own_call():
    x = torch.randn(3, requires_grad=True)
    with torch.no_grad():
        y, vjp_fn = vjp(lambda x: x.exp().sum(), x)
        assert not y.requires_grad and not vjp_fn(y)[0].requires_grad
    check(torch.autograd.grad(vjp_fn(torch.ones(()))[0].sum(), x)[0], x.exp())


def test_linearize_runs_the_function_once():
    calls, x = [], torch.randn(3)
    y, push = linearize(lambda x: calls.append(None) or {"y": x.exp()}, x)
    check((y, push(x), push(2 * x)), tuple({"y": x.exp() * k} for k in (1, x, 2 * x)))
    assert len(calls) == 1


# Writes and escapes


@every_gradient
def test_a_write_to_a_buffer_happens_once(gradient):
    count, x = torch.zeros(()), torch.randn(3)
    check(gradient(lambda x: energy(x) * count.add_(1))(x), derivative(energy)(x))
    assert count == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [lambda: torch.zeros(2), lambda: torch.tensor([0.0, 0.0])])
def test_a_tensor_made_inside_takes_batched_values_and_is_new_each_time(make):
    def fn(x):
        total = make()
        total[0] += x.sum()
        return total

    xs, fast = torch.randn(4, 3), plait.compile(vmap(fn), backend="aten")
    check([vmap(fn)(xs), fast(xs), fast(xs)], [loop(fn, xs)] * 3)


@every_gradient
def test_an_escaped_tensor_is_its_value(gradient):
    kept, x = [], torch.randn(3)
    gradient(lambda x: kept.append(x.exp()) or energy(x))(x)
    assert type(kept[0]) is torch.Tensor
    check(kept[0], x.exp())


def mutating(x):
    scratch = torch.zeros(2, 3)
    scratch[0] = (x + 1).sin()
    scratch.T[1].add_(x[:2])
    x[1:].mul_(2)
    return scratch.view(-1) * x.sum()


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("outer", [lambda f: f, vmap], ids=["alone", "mapped"])
def test_functionalize_leaves_one_copy_to_the_input(remove, outer):
    xs = torch.randn(4, 3)
    written = xs.clone()
    want = loop(mutating, written)
    if outer is not vmap:
        xs, written, want = xs[0], written[0], want[0]
    fn = outer(functionalize(mutating, remove=remove))
    module = make_fx(fn)(torch.randn_like(xs))
    for run in fn, module:
        given = xs.clone()
        check((run(given), given), (want, written))
    schemas = [n.target._schema for n in module.graph.nodes if hasattr(n.target, "_schema")]
    assert [s.name for s in schemas if s.is_mutable] == ["aten::copy_"]
    views = [s for s in schemas if not s.is_mutable and any(y.alias_info for y in s.returns)]
    assert bool(views) == (remove == "mutations")


def test_functionalize_keeps_derivatives():
    x = torch.randn(3)
    want = derivative(lambda x: mutating(x.clone()))(x)
    fn = functionalize(lambda x: mutating(x.clone()))
    check([derivative(fn)(x), jacrev(fn)(x), jacfwd(fn)(x)], [want] * 3)


# Looking inside


def test_printing_shows_values():
    shown, xs = [], torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    grad(lambda x: shown.append(f"{x * 2} {x.sum():.1f}") or x.sum())(xs[0])
    vmap(lambda x: shown.append((repr(x * 2), repr(xs))) or x)(xs)
    assert shown == ["tensor([2., 4.]) 3.0", (f"mapped({xs * 2!r})", repr(xs))]


def test_debug_unwrap_gives_every_example():
    seen, xs = [], torch.randn(2, 3, 4)

    def fn(x):
        seen.extend([plait.debug_unwrap(x), plait.debug_unwrap(x.exp())])
        return x.sum()

    vmap(vmap(grad(fn)))(xs)
    assert seen[0] is xs is plait.debug_unwrap(xs)
    check(seen[1], xs.exp())


# PyTorch's tracers


@pytest.mark.parametrize("mode", ["real", "fake"])
@pytest.mark.parametrize("inner", [lambda f: f, plait.compile], ids=["plain", "compiled"])
def test_make_fx_holds_for_other_inputs(mode, inner):
    def fn(x, label):
        return nn.functional.cross_entropy(x.roll(1) * x * 0.5, label)

    xs, labels = torch.randn(2, 4, 3), torch.randint(3, (2, 4))
    mapped = inner(vmap(hessian(fn)))
    module = make_fx(lambda x, y: mapped(x, y), tracing_mode=mode)(xs[0], labels[0])
    want = loop(lambda x, y: derivative(lambda x: fn(x, y), 2)(x), xs[1], labels[1])
    check(module(xs[1], labels[1]), want)


def test_constants_are_folded_unseen_by_an_outer_trace():
    scaled = plait.vmap(lambda x: x * torch.ones(()).exp().exp())
    xs = torch.randn(17, 11)
    # An outer trace would mistake constant folding for a concretization, which make_fx refuses.
    module = plait.make_fx(plait.grad(lambda xs: scaled(xs).sum()))(xs)
    check(module(xs), torch.ones_like(xs).exp().exp())


def test_make_fx_keeps_draws_random():
    x = torch.zeros(4)
    module = make_fx(vmap(lambda x: x + torch.rand(()), randomness="different"))(x)
    torch.manual_seed(1)
    got = module(x)
    torch.manual_seed(1)
    check(got, torch.rand(4))


def grown(x):
    before, tail = x * 2, x[1:]
    x.add_(1).resize_(6)[4:].fill_(7)
    return before, tail.mul_(3).sum(), x + 1


RESHAPING = {
    "grown": grown,
    "filled": lambda x: x.resize_(10).fill_(2).sum(),
    "folded": lambda x: x.resize_(2, 2).t_()[0].add_(1).sum(),
    "out": lambda x: torch.add(torch.ones(5), 1, out=x.resize_(0)).sum(),
}


@pytest.mark.parametrize("fn", RESHAPING.values(), ids=RESHAPING)
def test_make_fx_records_a_change_to_the_shape_of_an_input(fn):
    module, x = make_fx(plait.functionalize(fn))(torch.zeros(4)), torch.randn(4)
    y = x.clone()
    check((module(x), x), (fn(y), y))


def test_folding_constants_is_no_read_of_a_value_in_the_trace_around_it():
    def fn(x):
        return (x * x).double().sum()

    xs = torch.randn(2, 7, dtype=torch.bfloat16)
    check(make_fx(plait.functionalize(vmap(grad(fn))))(xs)(xs), 2 * xs)


def dynamo(fn):
    return torch.compile(fn, backend="eager")


def between_operators(fn):
    return lambda x: fn(x * 1) * 1


WITH_DYNAMO = {
    "around": lambda: dynamo(vmap(grad(energy))),
    "around_a_caller": lambda: dynamo(lambda xs: vmap(grad(energy))(xs * 1) * 1),
    "around_vjp": lambda: dynamo(lambda xs: vjp(vmap(energy), xs)[1](torch.ones(len(xs)))[0]),
    "around_compile": lambda: dynamo(between_operators(plait.compile(vmap(grad(energy))))),
    "inside": lambda: vmap(grad(dynamo(energy))),
    "between": lambda: vmap(dynamo(grad(energy))),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", WITH_DYNAMO.values(), ids=WITH_DYNAMO)
def test_torch_compile(make):
    fn = make()
    for xs in torch.randn(4, 3), torch.randn(4, 3), torch.randn(5, 3):
        check(fn(xs), loop(derivative(energy), xs))


def test_a_function_first_called_inside_a_transform_is_still_compiled_later():
    graphs, x = [], torch.randn(3)
    fn = torch.compile(lambda x: x.cos().sum(), backend=lambda g, _: graphs.append(g) or g)
    check((grad(fn)(x), fn(x)), (-x.sin(), x.cos().sum()))
    assert len(graphs) == 1


# rearrange


@pytest.mark.parametrize(
    ("pattern", "lengths", "want"),
    [
        ("a b c -> c (a b)", {}, lambda x: x.flatten(0, 1).T),
        ("a b (c d) -> (d a) b c", {"d": 2}, lambda x: torch.cat([x[..., 0::2], x[..., 1::2]])),
        ("... c -> c ...", {}, lambda x: x.movedim(-1, 0)),
        ("a ... -> (...) 1 a ()", {}, lambda x: x.flatten(1).T[:, None, :, None]),
        ("a b c ... -> a b (c ...)", {}, lambda x: x),
    ],
)
def test_rearrange(pattern, lengths, want):
    xs = torch.randn(5, 2, 3, 4)
    check(plait.rearrange(list(xs[0]), pattern, **lengths), want(xs[0]))
    check(vmap(lambda x: plait.rearrange(x, pattern, **lengths))(xs), loop(want, xs))


@settings(max_examples=30)
@given(st.permutations(range(4)), st.integers(0, 4))
def test_rearranging_back_restores_the_tensor(order, cut):
    x, names = torch.randn(2, 3, 1, 4), ["abcd"[i] for i in order]
    joined = f"({' '.join(names[:cut])}) ({' '.join(names[cut:])})"
    y = plait.rearrange(x, f"a b c d -> {joined}")
    check(y.flatten(), x.permute(order).flatten())
    check(plait.rearrange(y, f"{joined} -> a b c d", a=2, b=3, c=1), x)
