"""Bad input: the error has PyTorch's type and phrase, names the line, and changes no state."""

import re

import pytest
import torch
from torch import nn

import plait
from plait import functional_call, grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap

pytestmark = pytest.mark.filterwarnings("ignore:.*batch is split")

x, xs = torch.ones(3), torch.arange(6.0).reshape(2, 3)
z, ints = x.to(torch.complex64), x.long()
sin, add, total = torch.sin, torch.add, torch.sum


class MappedIf(nn.Module):
    def forward(self, x):
        return vmap(lambda x: x if x > 0 else -x)(x)


def jagged():
    return torch.nested.nested_tensor([xs, xs[:1]], layout=torch.jagged)


def linear():
    return nn.Linear(3, 3, dtype=x.dtype)


def tied():
    net = nn.Sequential(linear(), linear())
    net[1].bias = net[0].bias
    return net


def escape():
    kept = []
    vmap(lambda x: kept.append(x.sin()) or x)(xs)
    return kept[0] + 1


def pull_after_a_write():
    weights = x.clone()
    _, vjp_fn = vjp(weights.mul, x)
    weights.add_(1)
    return vjp_fn(x)


def stacking(*models):
    return lambda: plait.stack_module_state(models)


AUX = ": output of function f should be a tuple"
EMPTY = ": Expected f to be a function that has non-empty output"
TENSORS = ": expected f(*primals) to return only tensors"
VJP, JVP = "vjp(f, *primals)", "jvp(f, primals, tangents)"

RUNTIME_ERRORS = [
    ("int or Tuple", lambda: grad(total, [0])(x)),
    ("must be int", lambda: grad(total, (0.0,))(x)),
    ("must be non-empty", lambda: jacrev(sin, ())(x)),
    ("must be unique", lambda: jacfwd(add, (0, -2))(x, x)),
    ("but only 2 positional inputs", lambda: hessian(add, 2)(x, x)),
    ("grad_and_value(f)(*args)" + AUX, lambda: grad(total, has_aux=True)(x)),
    (VJP + AUX, lambda: vjp(sin, x, has_aux=True)),
    (JVP + AUX, lambda: jvp(lambda x: [x, x], (x,), (x,), has_aux=True)),
    ("to return a Tensor", lambda: grad(lambda x: (x.sum(), x))(x)),
    ("to return a Tensor", lambda: grad(lambda x: 1.0)(x)),
    ("to return a scalar Tensor", lambda: grad(sin)(x)),
    ("real scalar outputs", lambda: grad(total)(z)),
    ("floating point dtype", lambda: grad(total)(ints)),
    ("floating point dtype", lambda: jacfwd(sin)(ints)),
    (VJP + EMPTY, lambda: vjp(lambda x: (), x)),
    (JVP + EMPTY, lambda: jvp(lambda x: [], (x,), (x,))),
    (VJP + TENSORS, lambda: vjp(lambda x: (x, 1), x)),
    (JVP + TENSORS, lambda: jvp(lambda x: (x, "text"), (x,), (x,))),
    ("must be floating-point or complex", lambda: vjp(torch.argmax, x)),
    ("Expected pytree structure", lambda: vjp(sin, x)[1]((x,))),
    ("modified by an inplace operation", pull_after_a_write),
    ("Mismatch in shape", lambda: vjp(sin, x)[1](xs)),
    ("Expected primals to be a tuple", lambda: jvp(sin, x, x)),
    ("same python structure", lambda: jvp(sin, (x,), (x, x))),
    ("only contain Tensors", lambda: jvp(sin, (1.0,), (1.0,))),
    ("at least one Tensor", lambda: jvp(sin, (), ())),
    ("strict=True", lambda: jvp(lambda _: x.sin(), (x,), (x,), strict=True)),
    ("doesn't match the shape", lambda: linearize(sin, x)[1](xs)),
    ("doesn't match the dtype", lambda: linearize(sin, x)[1](x.half())),
    ("same argspec as the primals", lambda: linearize(sin, x)[1](x, x)),
    ("jacrev: Expected all inputs to be real", lambda: jacrev(torch.abs)(z)),
    ("jacfwd: Expected all inputs to be real", lambda: jacfwd(torch.abs)(z)),
    ("jacrev: Expected all outputs to be real", lambda: jacrev(lambda x: x * 1j)(x)),
    ("jacfwd: Expected all outputs to be real", lambda: jacfwd(lambda x: x * 1j)(x)),
    ("dynamic shape", lambda: vmap(lambda x: x[x > 1])(xs)),
    ("may have escaped", escape),
    ("Only allowed values for randomness", lambda: vmap(sin, randomness="fresh")),
    ("Only allowed values for randomness", lambda: jacfwd(sin, randomness=None)),
    ("randomness error mode", lambda: vmap(torch.rand_like)(xs)),
    ("same randomness with a batched tensor input", lambda: vmap(torch.poisson, 0, 0, "same")(xs)),
    ("different inplace randomness", lambda: vmap(lambda _: x.normal_(), 0, 0, "different")(xs)),
    ("Missing key(s)", lambda: functional_call(linear(), {}, x, strict=True)),
    ("Unexpected key(s)", lambda: functional_call(nn.ReLU(), {"w": x}, x, strict=True)),
    ("at least one model", stacking()),
    ("at least one model", lambda: plait.combine_state_for_ensemble([])),
    ("same class", stacking(nn.ReLU(), nn.Tanh())),
    ("same training/eval mode", stacking(nn.ReLU(), nn.ReLU().eval())),
    ("same names and shapes", stacking(nn.Linear(2, 2), nn.Linear(2, 3))),
    ("same .requires_grad", stacking(linear(), linear().requires_grad_(False))),
    ("has buffers", lambda: plait.make_functional(nn.BatchNorm1d(2))),
    ("has buffers", lambda: plait.functional_init(nn.BatchNorm1d)(2)),
    ("invalid argument", lambda: plait.functionalize(sin, remove="views")),
    ("read the value", lambda: plait.make_fx(grad(lambda x: x.sum() * x[0].item()))(x)),
]
VALUE_ERRORS = [
    ("`chunk_size` should be greater than 0", lambda: vmap(sin, chunk_size=0)),
    ("`chunk_size` should be greater than 0", lambda: jacrev(sin, chunk_size=-1)),
    ("`chunk_size` should be greater than 0", lambda: jacfwd(sin, chunk_size=1.5)),
    ("`chunk_size` should be greater than 0", lambda: hessian(sin, chunk_size=0)),
    ("greater than 0", lambda: plait.chunk_vmap(sin, chunks=0)),
    ("must be Tensor", lambda: grad(total)(1.0)),
    ("must be Tensor", lambda: vjp(total, {"x": x, "name": "text"})),
    ("appeared in multiple dictionaries", lambda: functional_call(linear(), [{"bias": x}] * 2, x)),
    ("which are tied", lambda: functional_call(tied(), {"0.bias": x, "1.bias": -x}, x)),
    ("Expected 2 parameters", lambda: plait.make_functional(linear())[0]((x,), x)),
    ("should be > 0", lambda: plait.functional_init(nn.Linear, (0,))(2, 2)),
    ("got no inputs", lambda: vmap(sin)()),
    ("at least one Tensor", lambda: vmap(sin, (None,))(xs)),
    ("same size in the mapped dimension", lambda: vmap(add)(x, xs)),
    ("to be int or a (potentially nested) tuple", lambda: vmap(sin, [0])(xs)),
    ("in_dims is not compatible", lambda: vmap(sin, (0, 0))(xs)),
    ("in_dims is not compatible", lambda: vmap(sin, ({"a": 0},))({"b": xs})),
    ("cannot vmap over non-Tensor", lambda: vmap(add)(xs, 1.0)),
    ("Tensor of dimensionality", lambda: vmap(sin, 2)(xs)),
    ("must only return Tensors", lambda: vmap(lambda x: x[0].item())(xs)),
    ("must be an int, None", lambda: vmap(sin, 0, "first")(xs)),
    ("out_dims is not compatible", lambda: vmap(sin, 0, (0, 0))(xs)),
    ("when out_dim is None", lambda: vmap(sin, 0, None)(xs)),
    ("single '->'", lambda: plait.rearrange(xs, "a b")),
    ("on both sides", lambda: plait.rearrange(xs, "a b -> a c")),
    ("number of dimensions", lambda: plait.rearrange(xs, "a -> a")),
    ("cannot be inferred", lambda: plait.rearrange(xs, "a (b c) -> a b c")),
    ("cannot be split", lambda: plait.rearrange(xs, "a (b c) -> a b c", b=2)),
    ("cannot be nested", lambda: plait.rearrange(xs, "a b -> ((a b))")),
    ("appears twice", lambda: plait.rearrange(xs, "a a -> a")),
]
ROWS = [
    *[(RuntimeError, *row) for row in RUNTIME_ERRORS],
    *[(ValueError, *row) for row in VALUE_ERRORS],
    (IndexError, "Dimension out of range", lambda: vmap(sin, 0, 2)(xs)),
    (NotImplementedError, "nested tensor", lambda: vmap(sin, 2)(jagged())),
    (NotImplementedError, "nested tensor", lambda: grad(total)(jagged())),
    (NotImplementedError, "nested tensor", lambda: jvp(sin, (jagged(),), (jagged(),))),
    (RuntimeError, "torch.export", lambda: torch.export.export(MappedIf(), (x,))),
    (NotImplementedError, "jit.trace", lambda: torch.jit.trace(lambda x: vmap(sin)(x), xs)),
    (TypeError, "Expected a function", lambda: grad(x)),
    (TypeError, "to be an nn.Module", lambda: functional_call(sin, {}, x)),
    (TypeError, "make_functional: Expected module", lambda: plait.make_functional(sin)),
    (ValueError, "Got in_dim=True", lambda: vmap(sin, True)(xs)),
    (RuntimeError, "got a tensor", lambda: vmap(lambda x: plait.cond(x[0] > 0, sin, sin, x))(xs)),
    (TypeError, "to be Tensors", lambda: functional_call(linear(), {"bias": 1.0}, x)),
]


def state():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        torch.overrides.has_torch_function((x,)),
        type(x + 1),
        x.tolist(),
    )


@pytest.mark.parametrize(("kind", "phrase", "call"), ROWS, ids=[row[1] for row in ROWS])
def test_error(kind, phrase, call):
    before = state()
    with pytest.raises(kind, match=re.escape(phrase)) as caught:
        call()
    assert f"{__file__}:" in str(caught.value)
    assert state() == before
