"""`plait.tree`: its notion of a tree, its errors, and its use inside transforms."""

import collections
import dataclasses
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import check, derivative, loop
from tensor_types import Scaled, Turns, check_alike

import plait
from plait import tree

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    weight: object
    bias: object = None


DTYPES = [torch.bool, torch.int8, torch.int64, torch.half, torch.float, torch.double, torch.cfloat]
TENSORS = st.builds(
    lambda shape, dtype: torch.randint(100, shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
TREES = st.recursive(
    TENSORS | st.none(),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.builds(Point, parts, parts)
        | st.dictionaries(st.sampled_from("abc"), parts)
    ),
    max_leaves=6,
)


def test_only_three_names_are_public():
    assert tree.__all__ == ["leaves", "map", "ravel"]


def test_leaves_come_from_left_to_right():
    module = torch.nn.Tanh()
    nested = {"z": [1, None, ("two",)], "a": Layer(Point(3.0, module)), "empty": {}}
    assert tree.leaves(nested) == [1, "two", 3.0, module]
    assert tree.leaves(None) == tree.leaves(()) == []


def test_map_keeps_containers_and_none():
    nested = {"z": [1, None, (2,)], "a": Layer(Point(3, "b")), "empty": {}}
    want = {"z": [2, None, (4,)], "a": Layer(Point(6, "bb")), "empty": {}}
    assert repr(tree.map(lambda x: 2 * x, nested)) == repr(want)
    assert tree.map(pytest.fail, None) is None


def test_map_pairs_dicts_by_key():
    first, second = {"a": 1, "b": [{"c": 2, "d": 3}]}, {"b": [{"d": 30, "c": 20}], "a": 10}
    found = tree.map(lambda *xs: sum(xs), first, second, first)
    assert repr(found) == repr({"a": 12, "b": [{"c": 24, "d": 36}]})


def test_later_trees_may_have_anything_at_a_leaf():
    assert tree.map(lambda _, x: x, [1, 2, 3], [None, {"a": (4,)}, 5]) == [None, {"a": (4,)}, 5]


def test_a_tensor_of_any_class_is_one_leaf():
    tagged = torch.ones(2)
    tagged.note = torch.zeros(1)
    given = [torch.nn.Parameter(torch.ones(2)), Scaled(torch.ones(2), torch.ones(())), tagged]
    assert [*map(id, tree.leaves(given))] == tree.map(id, given) == [*map(id, given)]


@given(TREES)
def test_ravel_makes_a_round_trip(nested):
    vector, unravel = tree.ravel(nested)
    leaves = [x for x in torch.utils._pytree.tree_leaves(nested) if x is not None]
    assert vector.tolist() == [number for x in leaves for number in x.flatten().tolist()]
    rebuilt = unravel(vector)
    assert repr(rebuilt) == repr(nested)
    torch.testing.assert_close(rebuilt, nested, rtol=0, atol=0)


def test_ravel_promotes_dtypes_and_converts_numbers():
    vector, unravel = tree.ravel([torch.ones(1).float(), 2, 0.5, True])
    check(vector, torch.tensor([1, 2, 0.5, 1]))
    check(unravel(vector), [torch.ones(1).float(), *map(torch.tensor, (2, 0.5, True))])


def test_a_number_is_not_rounded_to_the_default_dtype():
    torch.set_default_dtype(torch.float32)
    assert tree.ravel([torch.ones(1).double(), 0.1])[0].tolist() == [1, 0.1]


def test_unravel_of_one_dtype_keeps_that_of_the_vector():
    _, unravel = tree.ravel([torch.ones(1), torch.ones(())])
    check(unravel(torch.tensor([1j, 2])), [torch.tensor([1j]), torch.tensor(2 + 0j)])


def test_ravel_restores_classes():
    given = [torch.ones(2).as_subclass(Turns), Scaled(torch.ones(1), 3.0)]
    vector, unravel = tree.ravel(given)
    assert type(vector) is torch.Tensor
    check_alike(unravel(vector), given)


def test_ravel_shares_nothing_with_the_tree():
    x = torch.ones(3)
    vector, unravel = tree.ravel({"x": x, "none": None})
    vector.zero_()
    assert x.tolist() == [1, 1, 1]
    reference = weakref.ref(x)
    del x
    assert reference() is None
    check(pickle.loads(pickle.dumps(unravel))(vector), {"x": torch.zeros(3), "none": None})


def test_autograd_reaches_parameters():
    net = torch.nn.Linear(2, 3)
    vector, unravel = tree.ravel(dict(net.named_parameters()))
    unravel(vector.square())["weight"].sum().backward()
    check((net.weight.grad, net.bias.grad), (2 * net.weight, torch.zeros(3)))


def shuffled(x):
    nested = tree.map(torch.mul, {"a": x[:2], "b": x[2]}, {"b": x[0], "a": x[1:]})
    vector, unravel = tree.ravel([nested, torch.tensor(2), None])
    parts, count, _ = unravel(torch.cat([vector[:3].sin(), vector[3:]]))
    return parts["a"] * parts["b"] * count


def shuffled_by_hand(x):
    return (x[:2] * x[1:]).sin() * (x[2] * x[0]).sin() * 2


@pytest.mark.parametrize("wrap", [lambda f: f, plait.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("mode", [plait.jacrev, plait.jacfwd])
def test_inside_transforms(mode, wrap):
    xs = torch.randn(4, 3)
    got = wrap(plait.vmap(plait.jacfwd(mode(shuffled))))(xs)
    check(got, loop(derivative(shuffled_by_hand, 2), xs))


def test_sizes_and_numbers_that_change_share_a_trace():
    traces = []

    @plait.compile
    def doubled(nested):
        traces.append(None)
        vector, unravel = tree.ravel(nested)
        return unravel(2 * vector)

    for size in range(4, 9):
        x = torch.randn(size, 3)
        check(doubled([x, size / 3]), [2 * x, torch.tensor(2 * size / 3)])
    assert len(traces) == 2


def test_unravel_is_mapped_and_compiled():
    vectors, (_, unravel) = torch.randn(4, 3), tree.ravel(Point(torch.ones(2, 1), torch.ones(())))
    check(plait.compile(plait.vmap(unravel))(vectors), Point(vectors[:, :2, None], vectors[:, 2]))


def unravel_mixed(vector):
    return tree.ravel([torch.ones(2), torch.tensor(1)])[1](vector)


ERRORS = [
    (TypeError, "function comes first", lambda: tree.map([1], abs)),
    (ValueError, r"tree 1: \[\*\]\n  tree 2: \(\*,\)", lambda: tree.map(max, [1], (1,))),
    (ValueError, r"tree 3: \[\*, \*\]", lambda: tree.map(max, [1], [1], [1, 2])),
    (ValueError, r"at \[0\]\['a'\]", lambda: tree.map(max, [{"a": [1]}], [{"a": 1}])),
    (ValueError, r"tree 2: \{'b': \*\}", lambda: tree.map(max, {"a": 1}, {"b": 1})),
    (ValueError, "tree 1: None", lambda: tree.map(max, [None], [1])),
    (TypeError, "leaf 1 is a str", lambda: tree.ravel([1.0, "relu"])),
    (TypeError, "expected a tensor, got list", lambda: unravel_mixed([1.0, 2.0, 3.0])),
    (ValueError, r"shape \(3,\), got \(4,\)", lambda: unravel_mixed(torch.ones(4))),
    (ValueError, "use vmap", lambda: unravel_mixed(torch.ones(3, 3))),
    (TypeError, "must have torch.float64", lambda: unravel_mixed(torch.ones(3).half())),
    (ValueError, r"shape \(0,\)", lambda: tree.ravel({})[1](torch.ones(1))),
]


@pytest.mark.parametrize(("kind", "text", "call"), ERRORS, ids=[row[1] for row in ERRORS])
def test_errors(kind, text, call):
    with pytest.raises(kind, match=text) as caught:
        call()
    assert "test_tree.py:" in str(caught.value)
