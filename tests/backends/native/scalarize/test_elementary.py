"""The inline elementary functions, against the C library in higher precision.

Neither the arguments nor the expected values come from ATen, whose kernels differ between CPUs.
"""

import math

import numpy as np
import pytest
import torch
from backends.native.harness import graph_of, is_one_kernel

import plait
from plait.backends.native import backend as native
from plait.ops import pointwise as p

pytestmark = pytest.mark.usefixtures("always_fuse")
for_each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def arguments(dtype):
    """Return edge cases, ordinary numbers, and numbers spread over all bit patterns."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, 0.5, 1, 1.5, 2.5, 88.7, 89, 104, 709.7, 710, 745, 1e7, 1e30, math.pi, math.inf]
    edges = np.array([*edges, info.tiny, info.tiny / 8, info.max / 4, math.nan])
    patterns = np.frombuffer(random.bytes(4000 * info.dtype.itemsize), dtype)
    patterns = patterns[~(abs(patterns) > info.max / 4)]
    ordinary = [random.standard_normal(3000) * scale for scale in (1, 30, 3000)]
    return torch.from_numpy(np.concatenate([edges, -edges, *ordinary, patterns], dtype=dtype))


def assert_accurate(got, reference, inputs, epsilons):
    """Compare with `reference` of the inputs, computed in long double and then rounded."""
    with np.errstate(all="ignore"):
        exact = reference(*[x.numpy().astype(np.longdouble) for x in inputs])
        want = torch.from_numpy(exact.astype(inputs[0].numpy().dtype))
    info = torch.finfo(want.dtype)
    torch.testing.assert_close(got, want, rtol=epsilons * info.eps, atol=info.tiny, equal_nan=True)


def check_primitive(function, reference, epsilons, dtype):
    x = arguments(dtype)
    graph = graph_of(function, x)
    assert is_one_kernel(graph)
    (got,) = native.build(graph)(x)
    assert_accurate(got, reference, [x], epsilons)


def in_double(function):
    """Return a function of `math`, which NumPy lacks, as a function of arrays."""
    return np.vectorize(function, otypes=[float])


# Each function, its reference, and the largest relative error allowed, in machine epsilons.
FUNCTIONS = {
    **{f.name: (f, getattr(np, f.name), 4) for f in (p.exp, p.expm1, p.log, p.log1p)},
    **{f.name: (f, getattr(np, f.name), 4) for f in (p.tanh, p.sin, p.cos)},
    **{f.name: (f, getattr(np, f.name), 0) for f in (p.floor, p.ceil, p.trunc, p.absolute)},
    "sigmoid": (p.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 4),
    "round": (p.rounded, np.rint, 0),
    "sign": (p.sign, lambda x: np.sign(np.nan_to_num(x)), 0),  # 0 for NaN, as in PyTorch
    "relu": (p.relu, lambda x: np.maximum(x, 0), 0),
    "sqrt": (p.sqrt, np.sqrt, 2),
    "rsqrt": (p.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    # As in PyTorch, these two are square roots, which differ from C's `pow` at -0 and -inf.
    "power0.5": (p.Power(0.5), np.sqrt, 6),
    "power-0.5": (p.Power(-0.5), lambda x: 1 / np.sqrt(x), 6),
    "erf": (p.erf, in_double(math.erf), 12),
    "reciprocal_of_difference": (lambda x: 1 / (x * 3 - x * 3 + (x - x)), lambda x: 1 / (x - x), 0),
    "maximum": (
        lambda x: p.maximum(x, 1.0) + p.minimum(-1.0, x),
        lambda x: np.maximum(x, 1) + np.minimum(-1, x),
        0,
    ),
    "pow": (lambda x: p.tensor_power(x, p.floor(x * 0.125)), lambda x: x ** np.floor(x / 8), 2),
}


@for_each_dtype
@pytest.mark.parametrize(("function", "reference", "epsilons"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_function_is_accurate_everywhere(function, reference, epsilons, dtype):
    check_primitive(function, reference, epsilons, dtype)


@for_each_dtype
@pytest.mark.parametrize("exponent", [3, -1, -2, 1.5, -1.5, 0.3, -0.7, 100])
def test_power_is_accurate_for_the_exponent_rounded_to_the_tensors_dtype(exponent, dtype):
    """For a float32 `x`, `x ** 0.3` means `x ** float32(0.3)`.

    The rounding moves the result by 7 epsilons at 1e30. ATen has no one answer: its vector loop
    rounds the exponent, and its scalar loop, which takes the last few elements, does not.
    """
    check_primitive(p.Power(exponent), lambda x: np.power(x, dtype(exponent)), 6, dtype)


def xlogy(x, y):
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


UNARY = {
    **{name: getattr(np, f"arc{name[1:]}") for name in ("atan", "asin", "acos")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("atanh", "asinh", "acosh")},
    "erfc": in_double(math.erfc),
}
BINARY = {"atan2": np.arctan2, "hypot": np.hypot, "xlogy": xlogy, "fmax": np.fmax, "fmin": np.fmin}


@for_each_dtype
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_aten_operator_is_accurate_everywhere(name, dtype, built):
    x = arguments(dtype)
    inputs = [x] if name in UNARY else [x[:60, None], torch.cat([x[:400], x[-400:]])]
    got = plait.compile(getattr(torch, name), "native")(*inputs)
    assert is_one_kernel(built.popitem()[0])
    assert_accurate(got, (UNARY | BINARY)[name], inputs, 6)


@for_each_dtype
@pytest.mark.parametrize("period", [0.1, -3.0, 2 * math.pi, math.inf, 0.0])
@pytest.mark.parametrize("name", ["fmod", "remainder"])
def test_remainders_are_exact(name, period, dtype, built):
    with np.errstate(all="ignore"):
        x = np.concatenate([arguments(dtype), np.arange(-500, 500, dtype=dtype) * period])
        want = torch.from_numpy(getattr(np, name)(x, dtype(period)))
    got = plait.compile(lambda x: getattr(x, name)(period), "native")(torch.from_numpy(x))
    assert is_one_kernel(built.popitem()[0])
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_tie_divides_to_plus_infinity_in_both_orders():
    x = torch.ones(9)
    graph = graph_of(lambda a, b: [1 / (a - b), 1 / (b - a)], x, x)
    for result in native.build(graph)(x, x):
        assert (result == math.inf).all()


def test_a_literal_zero_does_not_absorb_infinity():
    x = torch.tensor([1.0, math.inf, math.nan] * 4)
    times_zero, minus_itself = native.build(graph_of(lambda x: [x * 0, x - x], x))(x)
    want = torch.tensor([0.0, math.nan, math.nan] * 4)
    torch.testing.assert_close(times_zero, want, equal_nan=True)
    torch.testing.assert_close(minus_itself, want, equal_nan=True)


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
