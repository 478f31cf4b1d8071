"""Where a kernel of PyTorch's rejects a value, every transform and back end does too."""

import pytest
import torch
import torch.nn.functional as F

import plait
from plait.backends.native.partition import cost


def wide(i):
    return i[:, None].expand(3, 2)


def asserting(x, i):
    torch._assert_async(i[1] >= 0, "negative")
    torch._assert_async(i[1:2] - 4)
    return x


# Each takes a table of 4 rows and 3 indices.
PROGRAMS = {
    "getitem": lambda x, i: x[i],
    "constant_table": lambda x, i: x.sum() + torch.zeros(4)[i],
    "index_put": lambda x, i: x.index_put((i,), x[:3] * 2, accumulate=True),
    "index_select": lambda x, i: x.index_select(0, i.int()),
    "gather": lambda x, i: x.gather(0, wide(i)),
    "take": lambda x, i: x[:, 0].take(i),
    "scatter": lambda x, i: x.scatter(0, wide(i), 1.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, wide(i), x[:3], "sum"),
    "index_add": lambda x, i: torch.zeros(4, 2).index_add_(0, i, x[:3]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "embedding": lambda x, i: F.embedding(i, x),
    "bag_offsets": lambda x, i: F.embedding_bag(torch.arange(3), x, i[1:2] - 1),
    "one_hot": lambda x, i: F.one_hot(i, 4).to(x.dtype) @ x,
    "nll_loss": lambda x, i: F.nll_loss(x[:, 0].expand(3, 4), i),
    "multilabel": lambda x, i: F.multilabel_margin_loss(x[:, 0], F.pad(i, (0, 1), value=-1)),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :3, 0], i[None], 2, 1),
    "probability": lambda x, i: F.binary_cross_entropy(x[:3, 0].sigmoid(), i * 0.3 * x.new_ones(1)),
    "assertion": asserting,
}
GOOD = torch.tensor([0, 1, 2])


def in_a_batch(mapped):
    """Return a function that puts its indices between those of two other examples."""
    return lambda x, i: mapped(x.expand(3, 4, 2), torch.stack([GOOD, i, GOOD]))[1]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_value_is_rejected_exactly_where_eager_code_rejects_it(program, monkeypatch):
    monkeypatch.setattr(cost, "ATEN_CALL", 1e9)  # so that the checks run in kernels
    x = torch.randn(4, 2)

    def total(x, i):
        return program(x, i).sum()

    def beside_dead_code(x, i):
        return plait.grad(lambda scale: scale + total(x, i))(torch.ones(()))

    values = in_a_batch(plait.vmap(total)), in_a_batch(plait.compile(plait.vmap(total)))
    slopes = beside_dead_code, in_a_batch(plait.compile(plait.vmap(beside_dead_code)))
    rejected = 0
    for middle in 1, -1, 4, -5, 3:
        i = torch.tensor([0, middle, 2])
        try:
            want = total(x, i)
        except (IndexError, RuntimeError):
            rejected += 1
            for fn in values + slopes:
                with pytest.raises((IndexError, RuntimeError), match=r"test_preconditions\.py"):
                    fn(x, i)
        else:
            torch.testing.assert_close([fn(x, i) for fn in values], [want] * 2)
            assert [fn(x, i) for fn in slopes] == [1, 1]
    assert rejected


def test_an_assertion_needs_one_element():
    with pytest.raises(RuntimeError, match="ambiguous"):
        plait.vmap(lambda x: torch._assert_async(x > 0) or x)(torch.ones(2, 3))


def test_a_gather_that_runs_needs_no_separate_bounds_check():
    lookup = plait.compile(plait.vmap(lambda x, i: x[i].sin()), backend="aten")
    with torch.profiler.profile() as profile:
        lookup(torch.randn(5, 4), torch.ones(5, 3, dtype=torch.int64))
    names = {event.name for event in profile.events()}
    assert "aten::index" in names and "aten::aminmax" not in names


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.to(torch.uint8).fill_(300.0),
        lambda x: x.long().masked_fill(x > 0, float("-inf")),
        lambda x: x.masked_fill(x > 0, torch.tensor(1j)),
    ],
)
def test_a_filling_that_does_not_fit_is_rejected(fill):
    for fn in fill, plait.vmap(fill), plait.compile(fill):
        with pytest.raises(RuntimeError, match="without overflow"):
            fn(torch.randn(2, 3))


def test_arithmetic_may_overflow():
    def scaled(x):
        return (x * 1e9).masked_fill(x < 0, float("-inf"))

    x = torch.randn(2, 3).half()
    torch.testing.assert_close(plait.vmap(scaled)(x), scaled(x))
