"""Random operators under every transform. Eager code with the same seed is the oracle."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check
from torch import distributions

import plait
from plait import grad, jacfwd, jacrev, vmap

pytestmark = pytest.mark.filterwarnings("ignore:.*(batch is split|traced again|its own trace)")

# Each takes a tensor of probabilities, and treats its leading axes alike.
FIXED = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float32),
    "randint": lambda x: torch.randint(3, 90, x.shape),
    "normal_of_floats": lambda x: torch.normal(1.0, 2.0, x.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 2, 90),
    "bernoulli_of_float": lambda x: torch.bernoulli(x.detach(), 0.3),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "normal_": lambda x: torch.empty(x.shape).normal_(1, 2),
    "uniform_": lambda x: x.detach().clone().uniform_(-1, 3),
    "exponential_": lambda x: torch.empty_like(x).exponential_(2),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(),
    "geometric_": lambda x: torch.empty_like(x).geometric_(0.2),
    "log_normal_": lambda x: torch.empty_like(x).log_normal_(),
    "random_": lambda x: torch.empty_like(x).random_(5, 50),
    "out": lambda x: torch.rand(x.shape, out=torch.empty(x.shape)),
    "written_afterwards": lambda x: torch.randn(x.shape).mul_(x),
    "dropout": lambda x: F.dropout(x, 0.4),
    "dropout_in_place": lambda x: F.dropout(x * 1, 0.4, inplace=True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.4, training=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.4, True)[0],
    "gumbel_softmax": F.gumbel_softmax,
    "rsample": lambda x: distributions.Normal(x, x.exp()).rsample(),
}
BY_TENSOR = {
    "normal_of_mean": lambda x: torch.normal(x, 2.0),
    "normal_of_std": lambda x: torch.normal(2.0, x),
    "normal_of_both": lambda x: torch.normal(-x, x),
    "bernoulli": torch.bernoulli,
    "bernoulli_float32": lambda x: torch.bernoulli(x.float()),
    "bernoulli_of_tensor": lambda x: torch.empty_like(x).bernoulli_(x),
    "multinomial_one": lambda x: torch.multinomial(x, 1),
    "multinomial_distinct": lambda x: torch.multinomial(x, 4),
    "multinomial_repeated": lambda x: torch.multinomial(x, 30, replacement=True),
    "poisson": lambda x: torch.poisson(20 * x),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 20), x.detach()),
    "gamma": lambda x: distributions.Gamma(x + 1, 2.0).rsample(),
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
}
EVERY = FIXED | BY_TENSOR


def cases(table):
    return pytest.mark.parametrize("fn", table.values(), ids=table)


def seeded(fn, *args, seed=1):
    """The result, and the next number: the generator must be left where eager code leaves it."""
    torch.manual_seed(seed)
    return fn(*args), torch.rand(())


def compiled(fn):
    return plait.compile(fn, backend="aten")


@cases(EVERY)
def test_grad_draws_like_eager(fn):
    def loss(x):
        return (fn(x).double().sin().sum() * x).sum()

    x = torch.rand(20, requires_grad=True)
    want = seeded(lambda: torch.autograd.grad(loss(x), x)[0])
    check(seeded(grad(loss), x), want, 1e-6)


@cases(EVERY)
def test_different_equals_one_eager_draw_for_the_batch(fn):
    x = torch.rand(5, 20)
    check(seeded(vmap(fn, randomness="different"), x), seeded(fn, x))
    check(seeded(vmap(fn, randomness="different", chunk_size=2), x), seeded(fn, x))


@cases(FIXED)
def test_same_equals_each_example_under_one_seed(fn):
    x = torch.rand(5, 20)
    want = torch.stack([seeded(fn, row)[0] for row in x])
    check(seeded(vmap(fn, randomness="same", chunk_size=2), x)[0], want)


@cases(BY_TENSOR)
def test_same_needs_an_unbatched_distribution(fn):
    x = torch.rand(5, 20)
    got = seeded(vmap(lambda _: fn(x[0]), randomness="same"), x)[0]
    check(got, torch.stack([seeded(fn, x[0])[0]] * 5))
    with pytest.raises(RuntimeError, match="same randomness with a batched tensor input"):
        vmap(grad(lambda x: fn(x).double().sum()), randomness="same")(x)


@cases(EVERY)
def test_error_mode_refuses_and_leaves_the_generator(fn):
    x, state = torch.rand(5, 20), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(fn)(x)
    assert torch.equal(torch.get_rng_state(), state)


@cases(EVERY)
def test_compiled_draws_are_fresh_and_follow_the_seed(fn):
    x, fast = torch.rand(5, 20), compiled(vmap(fn, randomness="different"))
    for seed in range(3):
        check(seeded(fast, x, seed=seed), seeded(fn, x, seed=seed))


@pytest.mark.parametrize("backend", ["aten", "auto"])
def test_compiled_noise_is_traced_once_and_shared_with_backward(backend):
    calls = []

    def noisy(x):
        calls.append(None)
        return x * torch.randn_like(x)

    fast, x = plait.compile(noisy, backend=backend), torch.rand(8, requires_grad=True)
    first, second = fast(x), fast(x)
    assert len(calls) == 1 and not torch.equal(first, second)
    check(torch.autograd.grad(first.sum(), x)[0] * x, first)


def test_one_compiled_function_obeys_each_callers_mode():
    fast, x = compiled(lambda x: x + torch.rand(())), torch.zeros(6)
    fast(x[0])
    check(seeded(vmap(lambda x: fast(x), randomness="different"), x), seeded(torch.rand, 6))
    assert len(vmap(lambda x: fast(x), randomness="same")(x).unique()) == 1
    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(lambda x: fast(x))(x)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), max_size=3))
def test_each_different_level_adds_an_axis(levels):
    def fn(x):
        return x + torch.rand(())

    for _, is_different, is_compiled in reversed(levels):
        fn = vmap(
            compiled(fn) if is_compiled else fn, randomness=["same", "different"][is_different]
        )
    x = torch.zeros([size for size, _, _ in levels])
    shape = [size if is_different else 1 for size, is_different, _ in levels]
    for seed in range(2):
        check(seeded(fn, x, seed=seed)[0], x + seeded(torch.rand, shape, seed=seed)[0])


def test_a_split_batch_keeps_its_draws():
    def step(x):
        u = torch.rand(())
        return u if u < 0.1 else -u * torch.rand(())

    u = seeded(torch.rand, (2, 300))[0]
    got = seeded(vmap(step, randomness="different"), torch.zeros(300))[0]
    check(got, torch.where(u[0] < 0.1, u[0], -u[0] * u[1]))


def test_a_split_batch_draws_from_each_examples_own_distribution():
    def count(rate):
        n = torch.poisson(rate) if rate > 100 else torch.poisson(rate + 0)
        return torch.stack([n, n.new_tensor(1.0 if n > rate else 0.0)])

    rates = torch.tensor([1e4, 50.0]).repeat(200)
    counts, is_high = vmap(count, randomness="different")(rates).T
    assert ((counts - rates).abs() < 6 * rates.sqrt()).all()
    assert torch.equal(is_high.bool(), counts > rates) and 0.35 < is_high.mean() < 0.6


def test_a_failed_guard_does_not_draw_again():
    def step(x):
        return x + 1 if torch.rand(()) < 0.3 else x - torch.rand(())

    fast, x = compiled(step), torch.zeros(())
    for seed in range(12):
        check(seeded(fast, x, seed=seed), seeded(step, x, seed=seed))


def test_an_explicit_generator_is_used_on_every_call():
    ours, theirs = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3)
    fast = compiled(vmap(lambda x: x + torch.randn(2, generator=ours), randomness="different"))
    for _ in range(3):
        check(fast(torch.zeros(4)), torch.randn(4, 2, generator=theirs))


def test_seeding_inside_a_compiled_function_happens_on_every_call():
    def fn(x):
        return x + torch.randn(3, generator=torch.Generator().manual_seed(7))

    fast, x = compiled(fn), torch.zeros(3)
    check([fast(x), fast(x)], [fn(x)] * 2)


LOOPS = {
    "scan": lambda x: plait.scan(lambda c, x: (c, x + torch.rand(())), x[0], x)[1],
    "while_loop": lambda x: plait.while_loop(
        lambda i, x: i < len(x),
        lambda i, x: (i + 1, torch.cat([x[1:], torch.rand(1)])),
        (torch.tensor(0), x),
    )[1],
}


@cases(LOOPS)
def test_each_step_example_and_call_has_its_own_draw(fn):
    fast, xs = compiled(vmap(fn, randomness="different")), torch.zeros(2, 3)
    assert len(torch.stack([fast(xs), fast(xs)]).unique()) == 12
    check(seeded(fast, xs), seeded(fast, xs))


def test_permutations():
    got = seeded(vmap(lambda x: torch.randperm(9), randomness="different"), torch.zeros(3))
    check(got, seeded(lambda: torch.stack([torch.randperm(9) for _ in range(3)])))


def test_strides_decide_the_mask_as_in_eager_code():
    x = torch.rand(6, 7).T
    got = seeded(lambda: plait.vjp(lambda x: F.dropout(x), x)[0])
    check(got, seeded(F.dropout, x))
    for order in itertools.permutations(range(3)):
        x = torch.rand(4, 5, 6).permute(order)
        check(seeded(vmap(torch.rand_like, randomness="different"), x), seeded(torch.rand_like, x))


def test_filling_an_input_reaches_the_caller():
    x = torch.zeros(3, 20)
    seeded(vmap(lambda x: x.uniform_(), randomness="different"), x)
    check(x, seeded(torch.rand, 3, 20)[0])


def test_jacobians_of_noise():
    def noisy(x):
        return x.sum() * torch.rand(3)

    x, noise = torch.rand(2), seeded(torch.rand, (2, 3))[0]
    check(seeded(jacrev(noisy, chunk_size=1), x)[0], noise[0, :, None].expand(3, 2))
    check(seeded(jacfwd(noisy, randomness="same"), x)[0], noise[0, :, None].expand(3, 2))
    check(seeded(jacfwd(noisy, randomness="different"), x)[0], noise.T)
    with pytest.raises(RuntimeError, match="randomness error mode"):
        jacfwd(noisy)(x)


@pytest.mark.parametrize(
    "fn", [torch.bernoulli, lambda x: torch.normal(0.0, x), lambda x: torch.multinomial(x, 1)]
)
def test_a_bad_distribution_raises(fn):
    with pytest.raises(RuntimeError, match=r"expects all|invalid multinomial"):
        vmap(fn, randomness="different")(-torch.ones(2, 3))
