"""`vmap` and `scan` slice and stack an array as its own `x[i]` and `torch.stack` do."""

import pytest
import torch
from oracles import check
from tensor_types import Labelled, Masked, Scaled, Table, Turns, check_alike, index_loop, plain

import plait

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def table(*shape):
    return Table(shape, point=torch.randn(*shape, 2), weight=torch.randn(shape))


def normalised(rows):
    return Table(rows.shape, share=rows.columns["weight"] / rows.shape.numel())


def masked_sine(x):
    return Masked(torch.where(x.mask, x.sin(), 0), ~x.mask)


@pytest.mark.parametrize(("dim", "out_dim"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(
    ("make", "fn"),
    [
        (lambda: table(2, 2), normalised),
        (lambda: table(3, 2), lambda rows: rows),
        (lambda: torch.randn(3, 2), lambda x: Table([len(x)], square=x[:, None] * x)),
        (lambda: Masked(torch.randn(3, 4), torch.randn(3, 4) > 0), masked_sine),
    ],
)
def test_tensors_that_share_the_axis_are_mapped_together(make, fn, dim, out_dim):
    compiled = plait.compile(plait.vmap(fn, dim, out_dim), "aten")
    for xs in make(), make():
        want = index_loop(fn, xs, dim=dim, out_dim=out_dim)
        check_alike(plait.vmap(fn, dim, out_dim, chunk_size=2)(xs), want)
        check_alike(compiled(xs), want)


def test_nested_maps_remove_and_add_one_axis_each():
    rows = table(3, 2)
    want = index_loop(lambda row: index_loop(normalised, row), rows)
    check_alike(plait.vmap(plait.vmap(normalised))(rows), want)


def test_scan_slices_and_stacks_a_table():
    def program(rows):
        return plait.scan(lambda c, row: (c + row.ndim, normalised(row)), 0, rows)

    rows = table(3, 2)
    want = torch.tensor(3), index_loop(normalised, rows)
    check_alike(program(rows), want)
    check_alike(plait.compile(program, "aten")(rows), want)


def test_a_write_to_a_row_reaches_the_batch():
    xs = Masked(torch.ones(2, 3), torch.ones(2, 3))
    plait.vmap(lambda x: x.mask.add_(x.mul_(2)).sum())(xs)
    check((plain(xs), xs.mask), (torch.full((2, 3), 2.0), torch.full((2, 3), 3.0)))


def test_a_row_has_only_the_attributes_that_indexing_keeps():
    def fn(x):
        return x * getattr(x, "gain", 1)

    for xs in torch.randn(2, 3), Turns(torch.randn(2, 3)):
        xs.gain = 2
        check_alike(plait.vmap(fn)(xs), index_loop(fn, xs))


def test_a_stack_keeps_the_first_rows_attribute_where_the_class_does():
    xs = torch.randn(3, 2)
    check_alike(*[f(lambda x: Scaled(x, x.sum()), xs) for f in (vmapped, index_loop)])


def vmapped(fn, xs):
    return plait.vmap(fn)(xs)


def test_rows_with_python_values_of_their_own_run_in_a_loop():
    def fn(x):
        return Labelled(x * x.labels, -x.labels)

    xs = Labelled(torch.randn(3, 2), [1, 5, 1])
    with pytest.warns(UserWarning, match="rows of a Labelled"):
        check_alike(plait.vmap(fn)(xs), index_loop(fn, xs))
    with pytest.warns(UserWarning, match="torch.stack does more"):
        check_alike(*[f(lambda x: Labelled(x, 7), plain(xs)) for f in (vmapped, index_loop)])


def test_an_empty_batch_keeps_its_class():
    got = plait.vmap(lambda x: x.exp().as_subclass(Turns))(Scaled(torch.ones(0, 3), 2.0))
    assert (type(got), got.shape) == (Turns, (0, 3))
    assert plait.vmap(normalised)(table(0, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Turns(x) if x[0] > 0 else 2 * x,
        lambda x: Labelled(x, x[0].item()),
    ],
)
def test_examples_may_return_different_classes_and_attributes(fn):
    xs = torch.tensor([[1.0, 2.0], [-1.0, 3.0], [1.0, 4.0]])
    with pytest.warns(UserWarning, match="Python reads a value"):
        check_alike(plait.vmap(lambda x: fn(x))(xs), index_loop(fn, xs))


@pytest.mark.parametrize("transform", [plait.jacrev, plait.jacfwd])
def test_a_jacobian_by_a_table_has_the_outputs_axes_in_front(transform):
    got = transform(lambda rows: 2 * rows.columns["weight"])(table(3))
    check_alike(got, Table((3, 3), point=torch.zeros(3, 3, 2), weight=2 * torch.eye(3)))


def test_an_attribute_that_counts_rows_is_not_taken_from_the_first():
    class Series(torch.Tensor):
        def __getitem__(self, index):
            row = super().__getitem__(index)
            row.start = self.start + index
            return row

    xs = Series(torch.ones(3, 2))
    xs.start = 10
    with pytest.warns(UserWarning, match="rows of a Series"):
        check(plait.vmap(lambda x: plain(x).sum() * x.start)(xs), torch.tensor([20.0, 22, 24]))
