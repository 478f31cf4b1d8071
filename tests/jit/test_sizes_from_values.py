"""Sizes that pass through Python's numbers or come from a tensor's value, against eager code."""

import math

import pytest
import torch
import torch.nn.functional as F
from size_programs import Counted, slope
from torch.testing import assert_close

import plait

GRAPHS = [(19, 5), (21, 7), (23, 4), (25, 9), (22, 6), (30, 11)]


def molecules(atoms, graphs):
    return torch.randn(atoms, 3), (torch.arange(atoms) % graphs).sort().values


def pooled(count):
    def fn(x, batch):
        x = x.detach().requires_grad_()
        n = count(batch)
        y = x.new_zeros((n, 3)).index_add(0, batch, x).sin() / n
        return y.detach(), slope(y, x).detach()

    return fn


def traces_for(fn, calls):
    counted = Counted(fn)
    compiled = plait.compile(counted, "aten")
    for sizes in calls:
        given = molecules(*sizes)
        assert_close(compiled(*given), fn(*given))
    return counted.runs()


AS_SIZES = [
    pooled(lambda batch: batch.max().item() + 1),
    pooled(lambda batch: int(batch.max()) + 1),
    pooled(lambda batch: batch.max() + 1),
    lambda x, batch: x.new_zeros(3, batch.max().item() + 1).index_add(1, batch, x.T),
    lambda x, batch: F.one_hot(batch).to(x.dtype).T @ x,
    lambda x, batch: x[: batch.max()].sum(0) + torch.arange(batch.max()).sum(),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("fn", AS_SIZES)
def test_an_integer_from_a_tensor_becomes_a_symbolic_size(fn):
    assert traces_for(fn, GRAPHS) <= 3


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("fn", AS_SIZES)
def test_it_may_be_all_that_changes_and_may_be_small(fn):
    assert traces_for(fn, [(12, graphs) for graphs in (5, 7, 2, 1, 4, 9, 2)]) <= 5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, batch: x * sum(range(batch.max().item())),
        lambda x, batch: x * [1, 2, 3][int(batch.max()) % 3],
        lambda x, batch: x * int(5 - batch.max()) + x[5 - batch.max() :].sum(),
        lambda x, batch: (x.new_ones(n := int(batch.max())), n, isinstance(n, int)),
        lambda x, batch: plait.vmap(lambda b: torch.ones(int(b) + 2).sum())(batch),
    ],
)
def test_any_other_use_of_it_is_guarded(fn):
    traces_for(fn, GRAPHS)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, _: x / math.sqrt(len(x)) + math.log(x.shape[0]) + float(x.shape[0]),
        lambda x, _: x[: int(0.3 * len(x))],
        lambda x, _: x / torch.tensor(len(x)) + torch.tensor([len(x), 0.5, 1 / len(x)]),
        lambda x, _: torch.as_tensor(x.shape),
        lambda x, _: x * sum(range(len(x) // 16)),
    ],
)
def test_pythons_own_functions_of_a_size_need_no_trace(fn):
    assert traces_for(fn, GRAPHS) == 2


def test_a_function_of_a_size_raises_outside_its_domain():
    compiled = plait.compile(lambda x: x * math.sqrt(len(x) - 4), "aten")
    for n in 9, 8, 4:
        assert_close(compiled(torch.ones(n)), torch.full((n,), math.sqrt(n - 4)))
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        compiled(torch.ones(3))
