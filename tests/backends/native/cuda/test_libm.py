"""The functions that a thread computes itself, against NumPy's, which are the C library's."""

import itertools
import math

import numpy as np
import pytest
import torch

import plait
from plait.backends.native.partition import gpu_cost

EDGES = [0, 5e-324, 1e-310, 0.5, 1 - 2**-53, 1, 2, 2.5, 3, 2**53 + 2, 1e308, math.inf, math.nan]
EDGE_PAIRS = np.array([*itertools.product([*EDGES, *[-x for x in EDGES]], repeat=2)]).T
rng = np.random.default_rng(0)


@pytest.fixture
def in_kernel(driver, monkeypatch):
    monkeypatch.setattr(gpu_cost, "ATEN_CALL", 1e9)

    def run(fn, *arrays):
        result = plait.compile(fn, "native")(*map(torch.tensor, arrays))
        assert len(driver.launches) == 1
        return result.numpy()

    return run


def any_magnitude(count, lowest=-1070, highest=1023):
    return rng.uniform(-2, 2, count) * 2.0 ** rng.integers(lowest, highest, count)


def assert_within(places, got, want):
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    errors = abs(got[is_finite] - want[is_finite]) / abs(np.spacing(want[is_finite]))
    assert errors.max() <= places


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize(("dtype", "highest"), [(np.float32, 127), (np.float64, 1023)])
def test_sines_of_any_angle(in_kernel, name, dtype, highest):
    x = np.append(any_magnitude(4000, 10, highest), [7.7291789e28, math.inf, math.nan])
    x = x.astype(dtype)
    want = [getattr(math, name)(a) if math.isfinite(a) else math.nan for a in x]
    assert_within(3, in_kernel(getattr(torch, name), x), np.array(want, dtype))


def test_the_double_that_is_nearest_to_a_right_angle(in_kernel):
    x = np.full(4, 6381956970095103 * 2.0**797)  # glibc's cosine of it is 8 places out
    assert_within(2, in_kernel(torch.cos, x), np.full(4, -4.687165924254628e-19))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers(in_kernel, dtype):
    # Bases near 1 with huge exponents need the most digits of the logarithm.
    bases = np.hstack([abs(any_magnitude(2000)), 1 + any_magnitude(2000, -40, -1)]).astype(dtype)
    bound = math.log(np.finfo(dtype).max)
    exponents = rng.uniform(-bound, bound, len(bases)) / np.log(bases.astype(float))
    whole = [rng.uniform(-9, 9, 500), rng.integers(-30, 30, 500)]
    x, y = np.hstack([[bases, exponents], whole, EDGE_PAIRS]).astype(dtype)
    got, want = in_kernel(torch.pow, x, y), np.power(x.astype(float), y).astype(dtype)
    assert_within(3, got, want)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(in_kernel, dtype):
    limits = np.finfo(dtype).minexp - 20, np.finfo(dtype).maxexp - 1
    a, b = np.hstack([any_magnitude(4000, *limits).reshape(2, -1), EDGE_PAIRS]).astype(dtype)
    np.testing.assert_array_equal(in_kernel(torch.fmod, a, b), np.fmod(a, b))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_is_exact_for_any_divisor(in_kernel, dtype):
    info = np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 2000)) >> rng.integers(0, info.bits, (2, 2000))
    a, b = np.append(a, [info.min, info.max, 5]), np.append(b + (b == 0), [1, -1, info.min])
    a, b = a.astype(dtype), b.astype(dtype)
    got = in_kernel(lambda a, b: torch.stack([a // b, a % b, a.fmod(b)], 1), a, b)
    np.testing.assert_array_equal(got.T, [a // b, a % b, np.fmod(a, b)])
