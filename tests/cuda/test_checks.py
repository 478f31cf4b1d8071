"""A check on CUDA does what eager code does: it raises in Python, or it does not wait."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check, derivative, loop

import plait

RUNNERS = {"uncompiled": lambda f: f, "compiled": plait.compile}
each_runner = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)

# Each takes a table of shape (4, 4), and three indices.
LOOKUPS = {
    "embedding": lambda w, i: F.embedding(i, w),
    "padded_embedding": lambda w, i: F.embedding(i, w, padding_idx=0, scale_grad_by_freq=True),
    "embedding_bag": lambda w, i: F.embedding_bag(i[None], w),
    "index_select": lambda w, i: w.index_select(0, i),
    "gather": lambda w, i: w.gather(1, i[None]),
    "scatter_add": lambda w, i: w.scatter_add(1, i[None], w[:1, :3]),
    "index_add": lambda w, i: w.index_add(0, i, w[:3]),
    "one_hot": lambda w, i: F.one_hot(i, 4) * w[0],
    "cross_entropy": lambda w, i: F.cross_entropy(w[:3], i, label_smoothing=0.1),
    "nll_loss": lambda w, i: F.nll_loss(w[:3], i, weight=w[3].detach()),
    "multi_margin_loss": lambda w, i: F.multi_margin_loss(w[:3], i),
}
OTHERS = {
    "index": lambda w, i: w[i - 2],
    "binary_cross_entropy": lambda w, i: F.binary_cross_entropy(w.sigmoid(), w.detach().sigmoid()),
    "assertion": lambda w, i: torch._assert_async((i >= 0).all()) or w,
    "take": lambda w, i: w.take(i[0]),
    "repeat": lambda w, i: w[:2].repeat_interleave(torch.stack([i[0], 4 - i[0]]), 0, output_size=4),
    "number": lambda w, i: w.index_put((i,), torch.tensor(2.0)) * w,
}


def gradient_of(lookup):
    return lambda w, i: plait.grad(lambda w: lookup(w, i).sin().sum())(w)


def operands():
    return torch.randn(5, 4, 4, device="cuda"), torch.randint(4, (5, 3), device="cuda")


@pytest.mark.parametrize("lookup", (LOOKUPS | OTHERS).values(), ids=LOOKUPS | OTHERS)
def test_lookups_and_losses_do_not_wait(lookup, no_synchronisation):
    gradients, (tables, indices) = plait.compile(plait.vmap(gradient_of(lookup))), operands()
    gradients(tables, indices), gradients(tables, indices)
    with no_synchronisation():
        got = gradients(tables, indices)
    want = [derivative(lambda w, i=i: lookup(w, i).sin().sum())(w) for w, i in zip(tables, indices)]
    check(got, torch.stack(want))


@pytest.mark.device_side_assert
@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_a_bad_index_reaches_no_other_example(lookup, bad):
    tables, indices = operands()
    indices[2, 1] = bad
    with pytest.raises((RuntimeError, IndexError)):
        plait.compile(plait.vmap(gradient_of(lookup)))(tables, indices)


def phase_of_a_singular_vector(x):
    return plait.grad(lambda z: torch.linalg.svd(z)[0].real.sum())(torch.complex(x, x.T * 2))


def assigned(x):
    y = x.clone()
    y[x.argmax() + 3] = 1.0
    return y


# Eager code raises a Python error for each of these, given a matrix of shape (3, 3).
MISTAKES = {
    "scalar_index": lambda x: x[x.argmax() + 3],
    "scalar_index_on_the_cpu": lambda x: x[torch.tensor(3)],
    "assignment_to_a_scalar_index": assigned,
    "negative_deviation": lambda x: torch.normal(x, -x.abs()),
    "sorter": lambda x: torch.searchsorted(x[0], x[1], sorter=x[0].argsort() + 1),
    "cholesky": lambda x: torch.linalg.cholesky(-x @ x.T),
    "phase": phase_of_a_singular_vector,
    "max_steps": lambda x: plait.while_loop(
        lambda y: y.sum() == y.sum(), lambda y: (y,), (x,), max_steps=2
    ),
    "no_root": lambda x: plait.root(lambda y: y * y + 1, x[0], max_steps=2),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_what_raises_in_python_is_no_device_side_assert(mistake):
    xs = torch.randn(2, 3, 3, device="cuda")
    with pytest.raises((RuntimeError, IndexError)) as raised:
        plait.vmap(mistake, randomness="different")(xs)
    assert "assert" not in str(raised.value)
    check(xs.sum().cpu(), xs.cpu().sum())


@each_runner
def test_a_branch_is_not_checked_for_examples_that_skip_it(runner):
    table = torch.randn(4, 2, device="cuda")

    def row(i):
        inside = lambda i: F.embedding(i, table)  # noqa: E731
        return plait.cond((i >= 0) & (i < 4), inside, lambda i: table[0] * 0, (i,))

    rows = runner(plait.vmap(row))
    for numbers in [-1, 2, 9], [7, 8, 9]:
        indices = torch.tensor(numbers, device="cuda")
        check(rows(indices), loop(row, indices))


@each_runner
def test_spare_steps_of_a_loop_are_not_checked(runner):
    def tail(x, start):
        def step(i, total):
            return i + 1, total * x.gather(0, i[None])[0]

        return plait.while_loop(lambda i, _: i < 5, step, (start, x.new_ones(())))[1]

    x, starts = torch.randn(5, device="cuda"), torch.tensor([0, 3, 5], device="cuda")
    got = runner(plait.vmap(plait.grad(tail), in_dims=(None, 0)))(x, starts)
    check(got, torch.stack([derivative(lambda x, i=i: x[i:].prod())(x) for i in (0, 3, 5)]))


def test_constants_in_a_branch_that_is_not_taken_are_not_checked():
    def untaken(x):
        numbers = torch.arange(3, device="cuda")
        return x + numbers.gather(0, numbers * 2) + x[:0].gather(0, numbers)

    x = torch.ones(3, device="cuda")
    check(plait.compile(lambda x: plait.cond(x.sum() < 0, untaken, torch.sin, (x,)))(x), x.sin())


@pytest.mark.filterwarnings("ignore:compile. Python reads a value")
def test_no_kernel_runs_ahead_of_its_guard():
    table, good = torch.randn(5, device="cuda"), torch.zeros(9, dtype=torch.int64, device="cuda")
    look_up = plait.compile(lambda i: table[i].sin() if i.max() < 5 else i * 0.0)
    for _ in range(2):
        check(look_up(good), table[good].sin())
    assert not look_up(good + 7).any()
