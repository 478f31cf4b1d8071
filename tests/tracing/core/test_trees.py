"""The two ways to take a tree's tensors: for a transform, and for a call of foreign code."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import plait
from plait.tracing.core import trees

Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    item: object


@pytest.mark.parametrize("take", [trees.take_tensors, trees.take_call_tensors])
def test_a_skeleton_builds_its_tree_again(take):
    def tree(a, b, c, other="text"):
        return [a, {"k": Pair(b, None), "j": OrderedDict(z=(c, other))}]

    given = torch.arange(3).unbind()
    tensors, skeleton = take(tree(*given))
    assert tensors == list(given)
    assert skeleton.fill("abc") == tree(*"abc")
    assert skeleton.fill_only("abc") == tree(*"abc", None)


def test_none_is_a_leaf_only_in_a_call():
    tree = (torch.ones(1), None)
    assert trees.take_tensors(tree)[1].is_tensor == [True]
    assert trees.take_call_tensors(tree)[1].is_tensor == [True, False]
    assert not trees.take_call_tensors(tree)[1].has_objects


def test_a_dataclass_is_a_leaf_only_in_a_call():
    box = Box(torch.ones(1))
    assert trees.take_tensors(box)[1].fill([5]) == Box(5)
    tensors, skeleton = trees.take_call_tensors([box])
    assert tensors == []
    assert skeleton.has_objects
    assert skeleton.fill([])[0] is box


def test_a_size_is_a_leaf_in_a_call():
    size = torch.Size([2, 3])
    assert trees.take_call_tensors([size])[1].leaves == [size]


def test_a_function_gets_the_callers_dataclass_and_a_transform_a_copy():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, box):
            seen.append(box)
            return torch.from_numpy(x.numpy() * box.item)

    box, seen, x = Box(2.0), [], torch.ones(1, 3)
    torch.testing.assert_close(plait.vmap(lambda x: Scale.apply(x, box))(x), 2 * x)
    assert {id(each) for each in seen} == {id(box)}
    plait.compile(lambda x, box: seen.append(box) or x)(x, box)
    assert seen[-1] == box
    assert seen[-1] is not box


def test_keys_are_equal_only_for_leaves_that_trace_alike():
    box = Box(1)

    def leaves():
        return [1, 1.0, True, 0.0, -0.0, float("nan"), "1", slice(1), torch.Size([1]), box.__eq__]

    ours, theirs = leaves(), leaves()
    assert list(map(trees.key_of, ours)) == list(map(trees.key_of, theirs))
    assert len(set(map(trees.key_of, ours))) == len(ours)
    assert trees.key_of(box) != trees.key_of(Box(1))


def test_a_context_may_hold_arrays():
    class Grid:
        def __init__(self, values, spacing):
            self.values, self.spacing = values, spacing

    _pytree.register_pytree_node(
        Grid,
        lambda grid: ([grid.values], {"spacing": grid.spacing}),
        lambda values, context: Grid(*values, **context),
    )
    runs = []
    area = plait.compile(lambda g: runs.append(0) or g.values * g.spacing.prod(), "aten")
    for spacing in [1.0, 2.0], [1.0, 2.0], [1.0, 2.0], [1.0, 3.0]:
        assert area(Grid(torch.ones(()), np.array(spacing))) == spacing[1]
    assert len(runs) == 2
