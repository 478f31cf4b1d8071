"""Bodies that draw random numbers, that need Python, or that are wrong."""

import functools

import plain_control
import pytest
import torch
from oracles import check, derivative, loop

import plait

pytestmark = pytest.mark.filterwarnings("ignore:(vmap|compile). Python reads")
backends = pytest.mark.parametrize("backend", [None, "aten", "native"])


def with_backend(fn, backend):
    return plait.compile(fn, backend) if backend else fn


def draws_by_scan(x):
    return plait.scan(lambda c, _: (c, torch.rand(()) * c), x, torch.arange(4))[1]


def draws_by_while(x):
    def step(i, out):
        return i + 1, torch.where(torch.arange(4) == i, torch.rand(()) * x, out)

    return plait.while_loop(lambda i, out: i < 4, step, (0, torch.zeros(4)))[1]


def draws_in_nested_bodies(x):
    def step(c, _):
        return c, plait.cond(c > 0, draws_by_while, lambda c: c.expand(4), (c,))

    return plait.scan(step, x, torch.arange(2))[1].flatten()


def draws_in_a_mapped_body(x):
    def step(i, out):
        drawn = plait.vmap(lambda x: x * torch.rand(()), randomness="different")(x.expand(2))
        return i + 1, torch.cat([out[2:], drawn])

    return plait.while_loop(lambda i, out: i < 2, step, (0, torch.zeros(4)))[1]


samplers = pytest.mark.parametrize(
    "fn", [draws_by_scan, draws_by_while, draws_in_nested_bodies, draws_in_a_mapped_body]
)


@samplers
@backends
@pytest.mark.filterwarnings("error::UserWarning")
def test_draws_are_fresh_at_each_step_example_and_call(fn, backend):
    mapped, xs = with_backend(plait.vmap(fn, randomness="different"), backend), torch.ones(3)
    calls = torch.stack([mapped(xs), mapped(xs)])
    assert len(calls.unique()) == calls.numel()
    torch.manual_seed(0)
    check(mapped(xs), calls[0])


@samplers
def test_same_and_refused_randomness(fn):
    rows = plait.vmap(fn, randomness="same")(torch.ones(3))
    assert len(rows.unique()) == rows.shape[1]
    with pytest.raises(RuntimeError, match="randomness error mode"):
        plait.vmap(fn)(torch.ones(3))


@samplers
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_backward_pass_meets_the_same_draws(fn, chunk_size):
    xs = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    ys = plait.vmap(fn, randomness="different", chunk_size=chunk_size)(xs).sum(1)
    check(torch.autograd.grad(ys.sum(), xs)[0], ys / xs)


def test_a_random_stopping_time_has_its_distribution():
    def trials(n):
        return plait.while_loop(lambda n: torch.rand(()) < 0.75, lambda n: (n + 1,), (n,))[0]

    counts = plait.vmap(trials, randomness="different")(torch.zeros(20_000))
    assert abs(counts.mean() - 3) < 0.1 and abs(counts.var() - 12) < 1


# Python as the fallback


def if_in_a_branch(flow, x):
    return flow.cond(x[0] > 0, lambda x: x.sin() if x[1] > 0 else x * x, torch.exp, (x,))


def item_in_a_scan(flow, x):
    return flow.scan(lambda c, s: (c.roll(int(s > 0)) * s, s), x.exp(), x)[0]


def swallowed_in_a_while(flow, x):
    def step(x):
        try:
            factor = 2 if x[0] > x[1] else 3
        except Exception:
            factor = 1.5
        return (x * factor,)

    return flow.while_loop(lambda x: x.sum() < 9, step, (x.exp(),))[0]


def writes_to_a_closure(flow, x):
    total = x.clone()
    flow.scan(lambda c, s: (c, total.mul_(s).sum()), x, x)
    return total


def returns_a_number(flow, x):
    return x.sin() * flow.cond(x[0] > 0, lambda: 2.0, lambda: 3.0)


def recursive(flow, x):
    return flow.cond(x[0] > 0, lambda x: recursive(flow, x - 0.5).sin(), torch.exp, (x,))


@pytest.mark.parametrize(
    "case",
    [
        if_in_a_branch,
        item_in_a_scan,
        swallowed_in_a_while,
        writes_to_a_closure,
        returns_a_number,
        recursive,
    ],
)
def test_a_body_that_needs_python_gets_it_with_one_warning(case):
    xs = torch.tensor([[0.9, 0.2], [-0.7, 1.1], [0.3, -0.4]])
    ours = plait.jacrev(functools.partial(case, plait))
    want = loop(derivative(functools.partial(case, plain_control)), xs)
    with pytest.warns(UserWarning) as caught:
        check(plait.vmap(ours)(xs), want)
        check(loop(plait.compile(ours, "aten"), xs), want)
    (message,) = [str(w.message) for w in caught if "plain Python" in str(w.message)]
    assert "test_bodies.py" in message


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_body_may_read_a_flag_that_it_closes_over():
    flag = torch.tensor(True)

    def total(xs):
        return plait.scan(lambda c, x: (c + x if flag else c - x, None), 0.0, xs)[0]

    compiled, xs = plait.compile(total, "aten"), torch.randn(3)
    check(compiled(xs), xs.sum())
    flag.fill_(False)
    check(compiled(xs), -xs.sum())


def test_branches_may_differ_in_shape_until_they_are_mapped_or_compiled():
    def size(x):
        return plait.cond(x[0] > 0, lambda x: x.repeat(2), lambda x: x[:1], (x,)).sum()

    x = torch.ones(2)
    check(size(x), torch.tensor(4.0))
    check(plait.grad(size)(-x), torch.tensor([1.0, 0.0]))
    for call in lambda: plait.vmap(size)(x[None]), lambda: plait.compile(size)(x):
        with pytest.raises(RuntimeError, match=r"false_fn: float64\[1\]\n  true_fn: float64\[4\]"):
            call()


# Bad input


def once(step, x):
    return plait.while_loop(lambda i, *_: i < 1, lambda i, x: (i + 1, step(x)), (0, x))


BAD = {
    "branch structure": (
        lambda x: plait.cond(x[0] > 0, lambda: (x, x), lambda: {"a": x}),
        r"(?s)differ in structure(?=.*true_fn: \(float64\[2\], float64\[2\]\))(?=.*{'a': float64)",
    ),
    "carry shape": (lambda x: once(torch.sum, x), r"(?s)before: .*float64\[2\].*after: .*64\[\]"),
    "carry dtype": (lambda x: once(torch.Tensor.float, x), r"(?s)shape or dtype.*after: .*float32"),
    "carry structure": (lambda x: once(lambda x: [x], x), r"(?s)structure.*after: .*\[float64"),
    "scan carry": (lambda x: plait.scan(lambda c, s: (s, s), x, x), "the carry changes in shape"),
    "scan pair": (lambda x: plait.scan(lambda c, s: c, x, x), "must return a pair"),
    "scan lengths": (lambda x: plait.scan(max, x, (x, x[:1])), "one length"),
    "scan dim": (lambda x: plait.scan(max, x, x, dim=1), "no axis"),
    "scan of nothing": (lambda x: plait.scan(max, x, None), "at least one tensor"),
    "wide pred": (lambda x: plait.cond(x > 0, abs, abs, (x,)), r"one element, got bool\[2\]"),
    "wide test": (lambda x: plait.while_loop(lambda x: x > 0, abs, (x,)), "one element"),
    "float index": (lambda x: plait.switch(x[0], [abs], (x,)), "one integer"),
    "bare operand": (lambda x: plait.cond(x[0] > 0, abs, abs, x), r"Write \(x,\)"),
    "no function": (lambda x: plait.cond(x[0] > 0, x, abs), "true_fn must be callable"),
    "written operand": (
        lambda x: plait.cond(x[0] > 0, torch.relu_, abs, (x + 1,)),
        "writes in place to its operand",
    ),
    "written carry": (lambda x: once(torch.relu_, x + 1), "writes in place to its operand"),
}


@pytest.mark.parametrize(("fn", "phrase"), BAD.values(), ids=BAD)
@pytest.mark.parametrize(
    "transform", [lambda fn: lambda x: fn(x[0]), plait.vmap], ids=["eager", "vmap"]
)
def test_bad_input_gets_an_error_that_names_the_line(fn, phrase, transform):
    with pytest.raises(RuntimeError, match=phrase) as caught:
        transform(fn)(torch.ones(3, 2))
    assert "test_bodies.py" in str(caught.value)
    assert type(torch.ones(1) + 1) is torch.Tensor
