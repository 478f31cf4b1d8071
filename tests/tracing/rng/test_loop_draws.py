"""Random numbers in loop bodies, which are made from counters."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch.fx.experimental.proxy_tensor import make_fx

import plait
from plait.ops.random import INCREMENT, RandomBits

# Each sampler, with the distribution whose CDF makes its samples uniform.
CONTINUOUS = {
    "rand": (torch.rand_like, D.Uniform(0, 1)),
    "uniform": (lambda x: torch.empty_like(x).uniform_(-2, 3), D.Uniform(-2, 3)),
    "randn": (lambda x: torch.randn(x.shape, dtype=x.dtype), D.Normal(0, 1)),
    "normal": (lambda x: torch.normal(2, 0.3, x.shape, dtype=x.dtype), D.Normal(2, 0.3)),
    "normal_of_tensors": (lambda x: torch.normal(x + 1, x + 2), D.Normal(1, 2)),
    "log_normal": (lambda x: torch.empty_like(x).log_normal_(), D.LogNormal(1, 2)),
    "exponential": (lambda x: torch.empty_like(x).exponential_(3), D.Exponential(3)),
    "cauchy": (lambda x: torch.empty_like(x).cauchy_(1, 2), D.Cauchy(1, 2)),
}
# Each sampler, with the chance of some of its values.
DISCRETE = {
    "randint": (lambda x: torch.randint(-2, 3, x.shape), dict.fromkeys(range(-2, 3), 0.2)),
    "randint_like": (lambda x: torch.randint_like(x, 2), {0: 0.5, 1: 0.5}),
    "bernoulli": (lambda x: torch.empty_like(x).bernoulli_(0.3), {0: 0.7, 1: 0.3}),
    "certain": (lambda x: torch.empty_like(x).bernoulli_(1.0), {1: 1}),
    "impossible": (lambda x: torch.empty_like(x).bernoulli_(0.0), {0: 1}),
    "dropout": (lambda x: F.dropout(x + 3, 0.25), {0: 0.25, 4: 0.75}),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.25, True)[1], {0: 0.25, 1: 0.75}),
    "geometric": (lambda x: torch.empty_like(x).geometric_(0.4), {1: 0.4, 2: 0.24, 3: 0.144}),
    "permutation": (lambda x: torch.randperm(4)[:1].expand(x.shape), {0: 0.25, 3: 0.25}),
}


def sampling(sampler, steps=20):
    """Return a mapped scan that stacks a sample at each step."""

    def samples(x):
        return plait.scan(lambda x, _: (x, sampler(x)), x, torch.arange(steps))[1]

    return plait.vmap(samples, randomness="different")


def seeded(fn, *args):
    torch.manual_seed(3)
    return fn(*args)


def test_the_bits_are_those_of_splitmix64():
    # The first outputs of the reference implementation, for the seed 1234567.
    want = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    high, low = RandomBits().run(1234567 + torch.arange(1, 4) * INCREMENT)
    assert [a % 2**32 * 2**32 + b % 2**32 for a, b in zip(high.tolist(), low.tolist())] == want


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("sampler", "law"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_samples_have_their_distribution_and_are_uncorrelated(sampler, law, dtype):
    x = sampling(sampler)(torch.zeros(300, 2, 5, dtype=dtype))
    assert x.dtype == dtype
    u = law.cdf(x.double())
    gap = u.flatten().sort().values - torch.linspace(0, 1, u.numel())
    assert gap.abs().max() < 2 / math.sqrt(u.numel())  # Kolmogorov's test, at p = 0.001
    for dim in range(u.ndim):
        covariance = ((u - 0.5) * (u.roll(1, dim) - 0.5)).mean()
        assert abs(12 * covariance) < 6 / math.sqrt(u.numel())


@pytest.mark.parametrize(("sampler", "chances"), DISCRETE.values(), ids=DISCRETE)
def test_discrete_samples_have_their_chances(sampler, chances):
    x = sampling(sampler)(torch.zeros(400, 3))
    assert x.dtype == sampler(torch.zeros(3)).dtype
    for value, chance in chances.items():
        assert (x == value).double().mean() == pytest.approx(chance, abs=0.02 * (0 < chance < 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernels_draw_what_aten_draws(dtype):
    samplers = [pair[0] for name, pair in (CONTINUOUS | DISCRETE).items() if name != "permutation"]
    fn = sampling(lambda x: [sampler(x) for sampler in samplers], steps=3)
    x, fast = torch.zeros(70, 2, dtype=dtype), plait.compile(fn)
    got, want = seeded(fast, x), seeded(fn, x)
    assert torch.equal(got[0], want[0])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def walk(x):
    def step(x, _):
        return x + torch.randn_like(x), None

    return plait.scan(step, x, torch.arange(30))[0]


def escape(x):
    def step(x):
        return (x + torch.randn_like(x),)

    return plait.while_loop(lambda x: x.square().sum() < 9, step, (x,))[0]


@pytest.mark.parametrize("fn", [walk, escape])
def test_a_loop_that_draws_leaves_no_sampling_to_aten(fn):
    fast = plait.compile(plait.vmap(fn, randomness="different"))
    report = plait.explain(fast, torch.zeros(512, 2))
    assert "RandomBits" in report and "RandomBits:" not in report


@pytest.mark.parametrize("fn", [walk, escape])
def test_chunks_and_changing_sizes_do_not_change_the_numbers(fn):
    mapped = plait.vmap(fn, randomness="different")
    chunked, fast = plait.vmap(fn, randomness="different", chunk_size=4), plait.compile(mapped)
    for shape in (9, 2), (11, 3), (6, 4):
        x = torch.zeros(shape, dtype=torch.float64)
        torch.testing.assert_close([seeded(chunked, x), seeded(fast, x)], [seeded(mapped, x)] * 2)


def test_a_bad_parameter_is_pytorchs_error():
    with pytest.raises(RuntimeError, match="std >= 0"):
        sampling(lambda x: torch.empty_like(x).normal_(0, -1))(torch.zeros(2))


def test_a_generator_of_the_users_own_is_the_only_one_that_advances():
    generator, state = torch.Generator(), torch.get_rng_state()
    fn = sampling(lambda x: torch.rand((), generator=generator))
    first, second = fn(torch.zeros(2)), fn(torch.zeros(2))
    assert torch.equal(torch.get_rng_state(), state) and not (first == second).any()


@pytest.mark.parametrize("reverse", [False, True])
def test_drawing_in_blocks_of_steps_changes_no_result_or_gradient(reverse):
    def path(x, drifts):
        def step(x, drift):
            x = x.sin() + drift * torch.randn_like(x)
            return x, x.sum() * torch.rand(())

        last, sums = plait.scan(step, x, drifts, reverse=reverse)
        return last.sum() + sums.cumsum(0).square().sum()

    args = torch.randn(1500, 3, dtype=torch.float64), torch.randn(17, dtype=torch.float64)
    fn = plait.vmap(plait.grad_and_value(path, (0, 1)), (0, None), randomness="different")
    torch.testing.assert_close(seeded(fn, *args), seeded(plait.compile(fn), *args))


def test_a_rate_that_changes_between_compiled_calls_reaches_the_loop():
    def dropped(xs, rate):
        return plait.scan(lambda c, x: (c, torch.dropout(x, rate, True)), xs[0], xs)[1]

    compiled = plait.compile(dropped, "aten")
    for rate in 0.1, 0.2, 0.5, 0.9:
        assert abs((compiled(torch.ones(4, 2500), rate) == 0).double().mean() - rate) < 0.02


def test_a_loop_that_draws_is_recorded_with_a_symbolic_batch():
    mapped = plait.vmap(walk, randomness="different")
    recorded, x = make_fx(mapped, tracing_mode="symbolic")(torch.zeros(3, 2)), torch.zeros(5, 2)
    torch.testing.assert_close(seeded(recorded, x), seeded(mapped, x))
