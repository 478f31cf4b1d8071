"""Operators whose shapes depend on values, and the loop for an operator with no batching rule."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import check, loop

import plait
from plait import vmap

DYNAMIC = {
    "unique": lambda x: x.unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x: x.view(3, 2).unique(dim=0, return_inverse=True, return_counts=True),
    "runs": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: (x.bincount(), x.bincount(x / 2, minlength=2)),
    "repeat": lambda x: (x.repeat_interleave(x),),
}


@pytest.mark.filterwarnings("ignore:.*reads a value")
@pytest.mark.parametrize("fn", DYNAMIC.values(), ids=DYNAMIC)
@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(0, 2), min_size=6, max_size=6), min_size=1, max_size=3))
def test_dynamic_shapes_match_a_loop(fn, rows):
    def digest(x):
        return torch.stack([(y.flatten() * torch.arange(1, y.numel() + 1)).sum() for y in fn(x)])

    xs = torch.tensor(rows)
    check(vmap(digest)(xs), loop(digest, xs))


@pytest.mark.filterwarnings("error")
def test_examples_with_equal_lengths_stay_together():
    xs = torch.tensor([[1, 1, 2], [0, 3, 0]])
    check(vmap(torch.unique)(xs), loop(torch.unique, xs))
    check(vmap(lambda x: x.bincount(minlength=4))(xs), torch.tensor([[0, 2, 1, 0], [2, 0, 0, 1]]))


def test_compile_follows_a_change_of_length():
    distinct = plait.compile(lambda x: x.unique())
    for values in [1.0, 1, 2], [3.0, 4, 4], [1.0, 2, 3], [5.0, 5, 5]:
        check(distinct(torch.tensor(values)), torch.tensor(values).unique())


def test_an_operator_with_no_rule_loops_and_warns_once():
    xs = torch.randn(3, 7)
    with pytest.warns(UserWarning, match="no batching rule for aten.histc") as caught:
        for rows in xs, xs[:2]:
            check(vmap(lambda x: x.histc(3))(rows), loop(lambda x: x.histc(3), rows))
    assert len(caught) == 1


@pytest.mark.parametrize("bad", [[0, 3, 2], [-1, 2, 4], [0, 2, 5]])
@pytest.mark.parametrize("finish", [lambda fn: fn, plait.compile], ids=["plain", "compiled"])
def test_offsets_of_segments_are_checked(finish, bad):
    def sums(x, offsets):
        return torch.segment_reduce(x, "sum", offsets=offsets)

    mapped, xs = finish(vmap(sums)), torch.randn(2, 4)
    offsets = torch.tensor([[0, 0, 4], [1, 2, 3]])
    check(mapped(xs, offsets), torch.stack([*map(sums, xs, offsets)]))
    with pytest.raises(RuntimeError, match="offsets must lie within the axis"):
        mapped(xs, torch.tensor([[0, 0, 4], bad]))
