import math

import numpy as np
import pytest
import torch
from backends.native.harness import graph_of, is_one_kernel

import plait
from plait.backends import aten
from plait.backends.native import backend as native
from plait.ops import pointwise as p

pytestmark = pytest.mark.usefixtures("always_fuse")

# Each function, with the largest error allowed, in units in the last place.
FUNCTIONS = {
    **{f.name: (f, 4) for f in (p.exp, p.expm1, p.log, p.log1p, p.tanh, p.sin, p.cos, p.sigmoid)},
    **{f.name: (f, 0) for f in (p.floor, p.ceil, p.rounded, p.trunc, p.sign, p.absolute, p.relu)},
    **{f.name: (f, 2) for f in (p.sqrt, p.rsqrt)},
    "erf": (p.erf, 12),
    **{f"power{n}": (p.Power(n), 6) for n in (3, -1, -2, 0.5, -0.5, 1.5, -1.5, 0.3, -0.7, 100)},
    "reciprocal_of_difference": (lambda x: 1 / (x * 3 - x * 3 + (x - x)), 0),
    "maximum": (lambda x: p.maximum(x, 1.0) + p.minimum(-1.0, x), 0),
    "pow": (lambda x: p.tensor_power(x, p.floor(x * 0.125)), 2),
}
DTYPES = {"float32": (torch.float32, torch.int32), "float64": (torch.float64, torch.int64)}


def arguments(dtype, integer):
    """Edge cases, ordinary numbers, and numbers spread over all bit patterns."""
    info, bits = torch.finfo(dtype), torch.iinfo(integer)
    edges = [0, 0.5, 1, 1.5, 2.5, 88.7, 89, 104, 709.7, 710, 745, 1e7, 1e30, math.pi, math.inf]
    edges = torch.tensor([*edges, info.tiny, info.tiny / 8, info.max / 4, math.nan], dtype=dtype)
    patterns = torch.randint(bits.min, bits.max, (4000,), dtype=integer).view(dtype)
    patterns = patterns[~(patterns.abs() > info.max / 4)]
    ordinary = [torch.randn(3000, dtype=dtype) * scale for scale in (1, 30, 3000)]
    return torch.cat([edges, -edges, *ordinary, patterns])


@pytest.mark.parametrize(("dtype", "integer"), DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize(("function", "ulps"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_function_matches_pytorch_everywhere(function, ulps, dtype, integer):
    x = arguments(dtype, integer)
    graph = graph_of(function, x)
    assert is_one_kernel(graph)
    (got,), (want,) = native.build(graph)(x), aten.build(graph)(x)
    info = torch.finfo(dtype)
    torch.testing.assert_close(got, want, rtol=ulps * info.eps, atol=info.tiny, equal_nan=True)


def on_pairs(function):
    return lambda x: function(x[:60, None], torch.cat([x[:400], x[-400:]]))


OPERATORS = {
    **{f.__name__: f for f in (torch.atan, torch.asin, torch.acos, torch.erfc)},
    **{f.__name__: f for f in (torch.atanh, torch.asinh, torch.acosh)},
    **{f.__name__: on_pairs(f) for f in (torch.atan2, torch.hypot, torch.xlogy)},
    **{f.__name__: on_pairs(f) for f in (torch.fmax, torch.fmin)},
}


@pytest.mark.parametrize(("dtype", "integer"), DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)
def test_aten_operator_matches_pytorch_everywhere(function, dtype, integer, built):
    x, info = arguments(dtype, integer), torch.finfo(dtype)
    got = plait.compile(function, "native")(x)
    assert is_one_kernel(built.popitem()[0])
    torch.testing.assert_close(got, function(x), rtol=6 * info.eps, atol=info.tiny, equal_nan=True)


@pytest.mark.parametrize(("dtype", "integer"), DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("period", [0.1, -3.0, 2 * math.pi, math.inf, 0.0])
@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_remainders_are_exact(name, period, dtype, integer, built):
    x = torch.cat([arguments(dtype, integer), torch.arange(-500, 500, dtype=dtype) * period])
    got = plait.compile(lambda x: getattr(x, name)(period), "native")(x)
    assert is_one_kernel(built.popitem()[0])
    with np.errstate(all="ignore"):  # PyTorch's vector code gives NaN for huge quotients
        want = getattr(np, name)(x.numpy(), x.numpy().dtype.type(period))
    torch.testing.assert_close(got, torch.from_numpy(want), rtol=0, atol=0, equal_nan=True)


def test_a_tie_divides_to_plus_infinity_in_both_orders():
    x = torch.ones(9)
    graph = graph_of(lambda a, b: [1 / (a - b), 1 / (b - a)], x, x)
    for result in native.build(graph)(x, x):
        assert (result == math.inf).all()


def test_a_literal_zero_does_not_absorb_infinity():
    x = torch.tensor([1.0, math.inf, math.nan] * 4)
    times_zero, minus_itself = native.build(graph_of(lambda x: [x * 0, x - x], x))(x)
    torch.testing.assert_close(times_zero, x * 0, equal_nan=True)
    torch.testing.assert_close(minus_itself, x - x, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_and_masks(dtype):
    def function(a, b):
        mask = p.bitwise_and(p.gt(a, b), p.bitwise_not(p.eq(a, 3)))
        mixed = p.where(mask, a * b - a * 2, p.absolute(-b) + p.bitwise_xor(a, b))
        return [mask, mixed, p.cast(p.cast(mixed, torch.float32) / 4, dtype), p.Power(3)(a)]

    a, b = torch.randint(-9, 9, (2, 37, 5), dtype=dtype)
    mask = (a > b) & (a != 3)
    mixed = torch.where(mask, a * b - a * 2, b.abs() + (a ^ b))
    got = native.build(graph_of(function, a, b))(a, b)
    torch.testing.assert_close(got, (mask, mixed, (mixed / 4).to(dtype), a**3))


def test_quotients_beside_a_jacobian_stay_exact():
    def steps(x):
        return x / 49 * (x / 49).floor()

    xs = 49 * torch.arange(300.0).reshape(100, 3)
    jacobians = plait.compile(plait.vmap(plait.jacfwd(steps)), "native")(xs)
    torch.testing.assert_close(jacobians, torch.diag_embed(xs / 49**2))
